"""Pseudobulk samples: wells, animals and donors, whose cells were treated together and are not independent."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from permscreen.config.schema import PerturbationOptions
from permscreen.design.cells import CellFilter
from permscreen.design.columns import ColumnResolver
from permscreen.design.covariates import CovariateTerm, encode_factor
from permscreen.design.factors import (
    Mask,
    average_by_level,
    count_levels,
    cross_factors,
    is_constant_within,
    sum_by_level,
    take_first_by_level,
    varies_within,
)
from permscreen.design.grouping import encode_memberships
from permscreen.design.perturbations.comparison import Comparison
from permscreen.design.reference_genes import ReferenceResponses
from permscreen.design.sample_strata import TreatmentLayout, build_sample_strata, is_block, keeps_comparisons
from permscreen.design.size_factors import estimate_log_composition_factors
from permscreen.design.strata import Strata, build_explicit_strata
from permscreen.errors import InputError, format_name_list
from permscreen.screen.analysis import Floats, Ints

KEY = "perturbations.unit"
MIN_SAMPLES_PER_STRATUM_LEVEL = 2
MIN_SAMPLES_PER_COVARIATE_LEVEL = 4
"""The mean size of the levels of an automatic factor: one that may become a stratum, and one that may not."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PseudobulkSpec:
    """How the cells of a screen are aggregated. Arrays cover all rows of the data."""

    unit_terms: list[CovariateTerm]
    """A factor for each column of `perturbations.unit`."""
    comparison: Comparison
    """That of the real targets, so that negative controls get the same strata."""
    library_size_term: str
    """The name of the covariate that is the log of a cell's library size."""
    uses_offset: bool
    """Whether the link is the log. Under other links the library size of counts is a covariate."""
    reference: ReferenceResponses | None
    """The genes that correct library sizes for composition; None to use them as given."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PseudobulkSamples:
    """The samples of one analysis. All fields but `unit` have a row for each sample."""

    unit: Ints
    """The sample of each cell."""
    terms: list[CovariateTerm]
    strata: Strata
    library_size: Floats | None
    offset: Floats | None


def has_sample_units(options: PerturbationOptions) -> bool:
    """Return whether `perturbations.unit` names samples, and not cells."""
    return options.unit not in ([], ["cell"])


def encode_treatments(comparison: Comparison) -> Ints:
    """Return a code for each cell's set of targets; 0 for cells with no target."""
    candidates = comparison.candidates
    is_target = (candidates.entry_columns < comparison.target_count) & ~comparison.is_control[candidates.entry_columns]
    return encode_memberships(candidates.filter_entries(is_target))


def read_unit_terms(options: PerturbationOptions, columns: ColumnResolver, cells: Ints) -> list[CovariateTerm]:
    """Return the columns of `perturbations.unit` as factors. Raise InputError if one is missing in `cells`."""
    terms = [CovariateTerm(name, levels=encode_factor(columns.get_column(name, KEY))) for name in options.unit]
    for term in terms:
        fix = "Fill it in, or leave them out with `cells`."
        columns.validate_rows(term.factor >= 0, cells, f"{KEY}: {term.name!r} is missing", fix)
    return terms


def filter_small_samples(
    unit_terms: list[CovariateTerm], by: dict[str, pd.Categorical], is_included: Mask, min_cell_count: int
) -> CellFilter:
    """Return the filter of `perturbations.min_cells_per_unit`. A sample is counted within each level of `by`."""
    samples = cross_factors(*(term.factor for term in unit_terms), *(values.codes for values in by.values()))
    sizes = np.bincount(samples, is_included)
    small_count = np.count_nonzero((sizes > 0) & (sizes < min_cell_count))
    reason = (
        f"in {small_count:,} {'sample' if small_count == 1 else 'samples'} of under {min_cell_count:,} cells "
        "(`perturbations.min_cells_per_unit`)"
    )
    return reason, sizes[samples] >= min_cell_count


def validate_sample_labels(
    unit_terms: list[CovariateTerm], comparison: Comparison, columns: ColumnResolver, cells: Ints
) -> None:
    """Raise InputError if the `cells` of one sample differ in their treatment."""
    samples = cross_factors(*(term.factor[cells] for term in unit_terms))
    treatments = cross_factors(encode_treatments(comparison), comparison.cell_pools)[cells]
    mixed_cells = cells[varies_within(samples, treatments)]
    if len(mixed_cells):
        name = format_name_list(columns.get_column(term.name, KEY).iloc[mixed_cells[0]] for term in unit_terms)
        raise InputError(
            f"{KEY}: the sample {name} holds cells with different labels. List all the columns that together name "
            "what was treated as one, as in `unit: [plate, well]` or `unit: [donor, drug]`."
        )


def aggregate_cells(
    spec: PseudobulkSpec,
    cells: Ints,
    terms: list[CovariateTerm],
    strata_factors: list[CovariateTerm] | None,
    library_size: Floats | None,
    notes: list[str],
) -> PseudobulkSamples:
    """Aggregate `cells` into samples, and choose the samples' covariates and strata.

    Parameters
    ----------
    cells
        Row indices in the data.
    terms, strata_factors
        Over `cells`. `strata_factors` is None for `resampling.strata: auto`.
    library_size
        Over `cells`; None unless the responses are counts.
    notes
        Messages for the user are appended to it.
    """
    unit_terms = [term[cells] for term in spec.unit_terms]
    unit = cross_factors(*(term.factor for term in unit_terms))
    layout = _build_treatment_layout(spec.comparison, cells, unit)
    sample_terms = []
    for term in terms:
        if library_size is not None and term.name == spec.library_size_term:
            continue
        if term.is_automatic and not _is_usable_batch(term, unit, layout, may_stratify=strata_factors is None):
            notes.append(f"`covariates: auto` does not use {term.name!r} with samples as the units.")
        else:
            sample_terms.append(_aggregate_term(term, unit))

    sizes = np.bincount(unit).astype(np.float64)
    if library_size is not None:
        sizes = _compute_size_factors(spec, cells, unit, sum_by_level(library_size, unit))
    if strata_factors is None:
        no_strata = np.zeros(len(sizes), np.int64)
        blocks = [_aggregate_term(term, unit) for term in unit_terms]
        blocks = [
            term
            for term in blocks
            if keeps_comparisons(cross_factors(term.factor), no_strata, layout) and is_block(term, layout)
        ]
        sample_terms = _add_distinct_factors(sample_terms, blocks)
        strata = build_sample_strata(sample_terms, sizes, layout)
    else:
        blocks = [_aggregate_term(term, unit) for term in strata_factors]
        sample_terms = _add_distinct_factors(sample_terms, blocks)
        strata = build_explicit_strata(blocks, len(sizes))

    offset = None
    if library_size is not None and spec.uses_offset:
        offset = np.log(sizes)
    elif library_size is not None:
        sample_terms.insert(0, CovariateTerm(spec.library_size_term, values=np.log(sizes)[:, None]))
    return PseudobulkSamples(
        unit=unit,
        terms=sample_terms,
        strata=strata,
        library_size=None if library_size is None else sizes,
        offset=offset,
    )


def _build_treatment_layout(comparison: Comparison, cells: Ints, unit: Ints) -> TreatmentLayout:
    row_samples = np.full(len(comparison.cell_pools), -1)
    row_samples[cells] = unit
    treated = {}
    for target in np.flatnonzero(~comparison.is_control[: comparison.target_count]).tolist():
        samples = row_samples[comparison.candidates.get_members(target)]
        if (samples >= 0).any():
            treated[target] = np.unique(samples[samples >= 0])
    sample_pools = take_first_by_level(comparison.cell_pools[cells], unit)
    return TreatmentLayout(list(treated.values()), comparison.candidate_pools[list(treated)], sample_pools)


def _compute_size_factors(spec: PseudobulkSpec, cells: Ints, unit: Ints, library_sizes: Floats) -> Floats:
    if spec.reference is None:
        return library_sizes
    columns = spec.reference.columns
    counts = np.column_stack([sum_by_level(columns[gene][cells], unit) for gene in spec.reference.indices.tolist()])
    return library_sizes * np.exp(estimate_log_composition_factors(counts, library_sizes))


def _is_usable_batch(term: CovariateTerm, unit: Ints, layout: TreatmentLayout, *, may_stratify: bool) -> bool:
    """Samples are few, so of the automatic terms they keep only factors whose levels hold several samples."""
    if not (term.is_factor and is_constant_within(unit, term.factor)):
        return False
    min_level_size = MIN_SAMPLES_PER_STRATUM_LEVEL if may_stratify else MIN_SAMPLES_PER_COVARIATE_LEVEL
    has_large_levels = min_level_size * len(np.unique(term.factor)) <= count_levels(unit)
    return has_large_levels and is_block(_aggregate_term(term, unit), layout)


def _add_distinct_factors(terms: list[CovariateTerm], factors: list[CovariateTerm]) -> list[CovariateTerm]:
    """Return `terms`, followed by those of `factors` that split the samples in a new way."""
    terms = list(terms)
    for factor in factors:
        if not any(term.is_factor and is_constant_within(cross_factors(term.factor), factor.factor) for term in terms):
            terms.append(factor)
    return terms


def _aggregate_term(term: CovariateTerm, unit: Ints) -> CovariateTerm:
    """Return `term` over samples: numbers are averaged, and a factor must be constant within each sample."""
    if term.levels is not None:
        if not is_constant_within(unit, term.levels):
            raise InputError(
                f"{term.name!r} varies within the samples of `{KEY}`, so it cannot be a covariate or stratum of "
                "theirs. Remove it, or add it to `unit` or `by`."
            )
        term = replace(term, levels=take_first_by_level(term.levels, unit))
    if term.values is not None:
        means = np.column_stack([average_by_level(column, unit) for column in term.values.T])
        # Rounding to float32 removes the summation error, so that a constant stays constant.
        term = replace(term, values=means.astype(np.float32).astype(np.float64))
    return term
