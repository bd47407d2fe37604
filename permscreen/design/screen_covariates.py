"""The covariates and the library size of a screen, with the choices that `auto` makes from the data."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from permscreen.config import Config
from permscreen.design import names, normalization
from permscreen.design.batches import build_allocation, detect_batches
from permscreen.design.columns import GUIDE_COUNT, ColumnResolver
from permscreen.design.covariates import AUTO, KEY, CovariateTerm, select_automatic_terms
from permscreen.design.factors import (
    count_levels,
    cross_factors,
    is_constant_within,
    take_first_by_level,
)
from permscreen.design.grouping import (
    ExpressionProbe,
    GroupingColumn,
    encode_memberships,
    find_grouping_columns,
    validate_cell_level_treatment,
)
from permscreen.design.overlap import OverlapGrouper, plan_guide_count
from permscreen.design.perturbations.comparison import Comparison
from permscreen.design.pseudobulk import encode_treatments
from permscreen.design.reference_genes import ReferenceResponses
from permscreen.design.shared import (
    COUNT_FAMILIES,
    PairGrouper,
    get_response_sources,
    group_all_pairs,
    read_covariates,
)
from permscreen.design.strata import build_automatic_strata
from permscreen.screen.analysis import Floats, Ints
from permscreen.screen.models.sample_order import center_within_groups

MAX_COUNT_RESIDUAL_FRACTION = 0.3
"""A column that leaves less of the variance of the guide count unexplained is a measure of that count."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ScreenCells:
    """The analysed cells of a screen. `by` and `sample_ids` cover all rows of the data."""

    config: Config
    comparison: Comparison
    reference: ReferenceResponses
    cells: Ints
    by: dict[str, pd.Categorical]
    sample_ids: Ints | None

    def cross_with_by(self, terms: list[CovariateTerm]) -> Ints:
        """Return the `by` columns crossed with the factors among `terms`, over the analysed cells."""
        factors = [values.codes for values in self.by.values()] + [term.factor for term in terms if term.is_factor]
        return cross_factors(np.zeros(len(self.cells), np.int64), *(factor[self.cells] for factor in factors))


@dataclass(frozen=True, eq=False, kw_only=True)
class ScreenCovariates:
    terms: list[CovariateTerm]
    library_size: Floats | None
    depth: Floats | None
    """The library size, or else the number of genes detected."""
    group_pairs: PairGrouper
    alternative_covariates: tuple[str, ...]


def resolve_screen_covariates(screen: ScreenCells, columns: ColumnResolver) -> ScreenCovariates:
    """Resolve `covariates` and `data.normalization`. The result does not depend on the requested pairs."""
    config = screen.config
    options = config.perturbations
    assert options is not None
    cells = screen.cells
    is_automatic = AUTO in config.covariates
    response_sources = get_response_sources(config, columns.dataset)
    normalizes = config.data.normalization == "auto" and columns.library_size_name not in response_sources
    if normalizes:
        columns = normalization.exclude_dominant_genes(columns, screen.reference, cells)

    automatic_texts = select_automatic_terms(columns, cells) if is_automatic else []
    terms = read_covariates(config, config.covariates, automatic_texts, columns, cells)
    batch_terms, alternatives = _examine_grouping_columns(screen, columns, terms)
    strata = screen.cross_with_by(terms + batch_terms)

    group_pairs: PairGrouper = group_all_pairs
    count_terms = []
    if is_automatic and screen.sample_ids is None and (options.moi == "high" or options.multiple == "each"):
        total_counts = None
        if options.moi == "high":
            adjustment = plan_guide_count(screen.comparison, columns, cells, strata)
            texts = [text for text in adjustment.term_texts if text not in config.covariates]
            count_terms = read_covariates(config, [AUTO], texts, columns, cells)
            total_counts = adjustment.total_counts
        group_pairs = OverlapGrouper(screen.comparison, cells, strata, total_counts, columns.notes).group_pairs

    has_counts = config.test.family in COUNT_FAMILIES
    if normalizes and has_counts and screen.sample_ids is None:
        corrected = _correct_composition(screen, columns, terms + batch_terms)
        if corrected is not columns:
            columns = corrected
            terms = read_covariates(config, config.covariates, automatic_texts, columns, cells)

    library_size = None
    depth = None
    # Strata of depth would hold a response constant if that response is the measure of depth.
    if columns.library_size_name not in response_sources:
        library_size = columns.get_library_size(cells)
        depth = library_size
        if library_size is None and has_counts:
            columns.notes.append(
                "The file has too few genes for their sum to measure depth, so no library size is assumed. "
                "`data.library_size` names a column with the total over all genes."
            )
        if library_size is None and any(term.name == f"log({columns.genes_detected_name})" for term in terms):
            depth = columns.get_numeric(columns.genes_detected_name, KEY)
    return ScreenCovariates(
        terms=terms + batch_terms + count_terms,
        library_size=library_size,
        depth=depth,
        group_pairs=group_pairs,
        alternative_covariates=alternatives,
    )


def _examine_grouping_columns(
    screen: ScreenCells, columns: ColumnResolver, terms: list[CovariateTerm]
) -> tuple[list[CovariateTerm], tuple[str, ...]]:
    """Check for treated samples, and return the batches that `auto` adds and the columns that it leaves out."""
    config = screen.config
    options = config.perturbations
    assert options is not None
    cells = screen.cells
    is_automatic = AUTO in config.covariates
    if options.unit and not is_automatic:
        return [], ()
    label_sources = [options.column, options.guide_column, options.versus, options.dose]
    ignored = {columns.resolve_name(name) for name in label_sources if name}
    ignored |= {columns.library_size_name, columns.genes_detected_name, columns.guide_count_name}
    ignored |= get_response_sources(config, columns.dataset)
    grouping_columns = find_grouping_columns(
        columns, cells, [name for name in ignored if not names.is_sample_column_name(name)]
    )
    if not grouping_columns:
        return [], ()

    has_counts = config.test.family in COUNT_FAMILIES
    probe = ExpressionProbe(screen.reference, cells, columns.get_library_size(cells) if has_counts else None)
    ignored |= {source for term in terms for source in term.sources} | set(map(columns.resolve_name, options.unit))
    candidates = [column for column in grouping_columns if column.may_be_factor and column.name not in ignored]
    treatments = encode_treatments(screen.comparison)[cells]
    guides = treatments
    if any(not names.is_sample_column_name(column.name) for column in grouping_columns) or candidates:
        guides = cross_factors(encode_memberships(screen.comparison.candidates)[cells])
    if not options.unit:
        validate_cell_level_treatment(grouping_columns, treatments, guides, probe)
    if not is_automatic or not candidates:
        return [], ()

    for levels in columns.dataset.categorical_responses.values():
        candidates = [column for column in candidates if not _relabels_response(column, levels.codes[cells])]
    if options.moi == "high":
        guide_counts = columns.get_numeric(GUIDE_COUNT, KEY)[cells]
        candidates = [column for column in candidates if not _measures_guide_count(column, guide_counts)]
    units = np.arange(len(cells))
    if screen.sample_ids is not None:
        samples = cross_factors(screen.sample_ids[cells])
        units = take_first_by_level(units, samples)
        candidates = [column for column in candidates if is_constant_within(samples, column.levels)]
    allocation = build_allocation(screen.comparison, cells, units, treatments, guides)
    detected = detect_batches(candidates, allocation, screen.cross_with_by(terms), probe, columns.notes)
    batch_terms = [column.to_term(cells, len(columns.obs)) for column in detected.batches]
    return batch_terms, tuple(detected.possible_effects)


def _relabels_response(column: GroupingColumn, response_levels: Ints) -> bool:
    """Return whether `column` is a finer or coarser version of a categorical response, and so would absorb it."""
    levels = cross_factors(response_levels)
    is_nested = is_constant_within(column.levels, levels) or is_constant_within(levels, column.levels)
    return is_nested and not column.is_technical_name


def _measures_guide_count(column: GroupingColumn, guide_counts: Floats) -> bool:
    """Return whether `column` is the guide count under another name. As a batch, it would be a collider."""
    if column.is_technical_name:
        return False
    residual_variance = center_within_groups(guide_counts, column.levels).var()
    is_proxy = count_levels(column.levels) > 2 and residual_variance < MAX_COUNT_RESIDUAL_FRACTION * guide_counts.var()
    return bool(is_proxy) or is_constant_within(cross_factors(np.nan_to_num(guide_counts)), column.levels)


def _correct_composition(screen: ScreenCells, columns: ColumnResolver, terms: list[CovariateTerm]) -> ColumnResolver:
    if not normalization.can_estimate_composition(columns, screen.reference):
        return columns
    assert screen.config.perturbations is not None
    comparison = screen.comparison
    cells = screen.cells
    library_size = columns.get_library_size(cells)
    assert library_size is not None

    # A treated cell is compared with its target's pool, within its level of `by`.
    pools = comparison.cell_pools.copy()
    pools[comparison.candidates.matrix.indices] = comparison.candidate_pools[comparison.candidates.entry_columns]
    by_levels = np.zeros(len(pools), np.int64)
    by_levels[cells] = screen.cross_with_by([])
    blocks = cross_factors(by_levels[cells], pools[cells])
    factors = [replace(term, levels=cross_factors(blocks, term.factor[cells])) for term in terms if term.is_factor]
    is_comparison = comparison.cell_pools >= 0
    batch_strata = build_automatic_strata(
        [CovariateTerm("blocks", blocks), *factors], is_comparison[cells] - 1, library_size[cells], are_cells=True
    )
    strata = np.full(len(pools), -1)
    strata[cells] = cross_factors(blocks, batch_strata.levels)
    per_guide = screen.config.perturbations.level == "guide"
    groups = normalization.group_treated_cells(comparison, by_levels, per_guide=per_guide)
    return normalization.correct_composition(columns, screen.reference, groups, strata, is_comparison)
