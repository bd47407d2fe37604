"""Set-up of a screen: its perturbations, included cells, samples and covariates."""

from dataclasses import replace

import numpy as np

from permscreen.config import Config
from permscreen.design import pseudobulk
from permscreen.design.cells import (
    apply_filters,
    evaluate_filters,
    format_excluded_counts,
    read_by_columns,
)
from permscreen.design.columns import GUIDE_COUNT, ColumnResolver
from permscreen.design.covariates import KEY, CovariateTerm
from permscreen.design.factors import cross_factors
from permscreen.design.normalization import can_estimate_composition
from permscreen.design.perturbations.calls import PerturbationCalls
from permscreen.design.perturbations.comparison import apply_doses
from permscreen.design.perturbations.resolve import resolve_perturbations
from permscreen.design.reference_genes import ReferenceResponses
from permscreen.design.screen_covariates import ScreenCells, resolve_screen_covariates
from permscreen.design.shared import (
    COUNT_FAMILIES,
    DesignSetup,
    SharedDesign,
    read_strata_factors,
    resolve_family,
    restrict_comparison,
)
from permscreen.design.table import OTHER_EXPOSURES
from permscreen.errors import InputError
from permscreen.io.categorical_responses import list_missing_level_filters
from permscreen.io.dataset import Dataset


def set_up_screen(config: Config, dataset: Dataset) -> DesignSetup:
    """Resolve everything about a screen that does not depend on the requested pairs."""
    assert config.perturbations is not None
    if OTHER_EXPOSURES in config.covariates:
        raise InputError(f"{KEY}: `{OTHER_EXPOSURES}` goes only with `data.table`.")
    has_scores = config.data.responses is not None and not dataset.is_counts
    config, dataset = resolve_family(config, dataset, default_to_gaussian=has_scores)
    columns = ColumnResolver(dataset, config.data.library_size)
    reference = ReferenceResponses(dataset)

    assert config.perturbations is not None
    perturbations = resolve_perturbations(config.perturbations, columns)
    columns.notes.extend(perturbations.notes)
    options = perturbations.options
    config = config.model_copy(update={"perturbations": options})
    columns = _add_guide_count(columns, perturbations.calls)

    by, by_filters = read_by_columns(config.by, columns)
    filters = [*evaluate_filters(config.cells, columns), *perturbations.cell_filters, *by_filters]
    filters += list_missing_level_filters(dataset.categorical_responses)
    if config.cells.min_umis is None:
        filters.insert(0, ("as empty droplets", ~dataset.empty_droplets))
    is_included, excluded_counts = apply_filters(len(dataset.obs), filters)
    unit_terms = []
    if pseudobulk.has_sample_units(options):
        unit_terms = pseudobulk.read_unit_terms(options, columns, np.flatnonzero(is_included))
        filters.append(pseudobulk.filter_small_samples(unit_terms, by, is_included, options.min_cells_per_unit))
        is_included, excluded_counts = apply_filters(len(dataset.obs), filters)
    cells = np.flatnonzero(is_included)
    comparison = restrict_comparison(perturbations.comparison, is_included)
    if not (comparison.cell_pools >= 0).any():
        raise InputError(
            f"No control cell is left. Cells left out: {format_excluded_counts(excluded_counts)}. "
            "Keep the controls. To test only some targets, name them under `pairs.targets`."
        )
    if options.dose:
        comparison = apply_doses(comparison, options.dose, columns, is_included)
    if excluded_counts:
        columns.notes.append(f"Cells left out: {format_excluded_counts(excluded_counts)}.")

    if unit_terms:
        pseudobulk.validate_sample_labels(unit_terms, comparison, columns, cells)
    sample_ids = cross_factors(*(term.factor for term in unit_terms)) if unit_terms else None
    screen = ScreenCells(
        config=config, comparison=comparison, reference=reference, cells=cells, by=by, sample_ids=sample_ids
    )
    covariates = resolve_screen_covariates(screen, columns)
    strata_factors = read_strata_factors(config, columns)
    for term in covariates.terms + (strata_factors or []):
        columns.validate_rows(
            term.find_complete_rows(),
            cells,
            f"The covariate {term.name!r} is missing or infinite",
            "Fill it in, leave them out with `cells`, or do without it.",
        )
    shared = SharedDesign(
        comparison=comparison,
        terms=covariates.terms,
        strata_factors=strata_factors,
        has_counts=config.test.family in COUNT_FAMILIES,
        rows_are_cells=True,
        library_size=covariates.library_size,
        depth=covariates.depth,
        sample_ids=sample_ids,
    )
    if unit_terms:
        shared = _add_pseudobulk_spec(shared, config, unit_terms, columns, reference)
    return DesignSetup(
        config=config,
        columns=columns,
        shared=shared,
        reference=reference,
        is_included=is_included,
        excluded_counts=excluded_counts,
        by=by,
        guide_table=perturbations.calls.guide_table,
        group_pairs=covariates.group_pairs,
        alternative_covariates=covariates.alternative_covariates,
    )


def _add_guide_count(columns: ColumnResolver, calls: PerturbationCalls) -> ColumnResolver:
    """Provide the number of called guides per cell, unless the data has a column of that name."""
    if columns.resolve_name(GUIDE_COUNT) in columns.obs.columns:
        return columns
    return columns.with_overrides({GUIDE_COUNT: (calls.guides if len(calls.guides) else calls.targets).count_per_row()})


def _add_pseudobulk_spec(
    shared: SharedDesign,
    config: Config,
    unit_terms: list[CovariateTerm],
    columns: ColumnResolver,
    reference: ReferenceResponses,
) -> SharedDesign:
    has_library_size = shared.library_size is not None
    is_automatic = config.data.normalization == "auto"
    corrects_composition = has_library_size and is_automatic and can_estimate_composition(columns, reference)
    spec = pseudobulk.PseudobulkSpec(
        unit_terms=unit_terms,
        comparison=shared.comparison,
        library_size_term=f"log({columns.library_size_name})" if has_library_size else "log(cells)",
        uses_offset=config.test.link in (None, "log"),
        reference=reference if corrects_composition else None,
    )
    if shared.has_counts and spec.uses_offset:
        columns.notes.append(f"Counts are summed within each sample, with {spec.library_size_term} as an offset.")
    return replace(shared, pseudobulk=spec)
