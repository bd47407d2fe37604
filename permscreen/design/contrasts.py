"""`contrast`: each pair's effect in one level of a column, minus its effect in another."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd
from scipy import sparse

from permscreen.config.schema import ContrastOptions
from permscreen.design import names
from permscreen.design.additional_tables import TableDesign, TableInputs
from permscreen.design.covariates import CovariateTerm
from permscreen.design.differences import (
    assemble_difference_table,
    attach_differences,
    get_group_status,
    sum_guide_fractions,
    validate_difference_settings,
)
from permscreen.design.factors import Mask, cross_factors, take_first_by_level
from permscreen.design.guide_index import GuideIndex, build_guide_index
from permscreen.design.guide_selection import MIN_CONTROL_GUIDES
from permscreen.design.guide_variation import (
    NOT_ESTIMABLE,
    GuideVariation,
    compute_guide_fractions,
    get_exposure_sds,
    get_own_guides,
    resolve_guide_variation,
)
from permscreen.design.negative_controls import RANDOM_GROUPS
from permscreen.design.perturbations.membership import MembershipMatrix
from permscreen.design.plan import Subset
from permscreen.design.pseudobulk import filter_small_samples
from permscreen.design.shared import DesignSetup, restrict_comparison
from permscreen.errors import InputError, suggest_names
from permscreen.screen.analysis import DifferenceDesign, Floats
from permscreen.screen.status import Status


def plan_contrasts(inputs: TableInputs) -> TableDesign | None:
    """Return the table `contrasts`: the requested pairs, or their negative controls, for each other level of `by`."""
    config = inputs.setup.config
    if config.contrast is None or config.perturbations is None:
        return None
    validate_difference_settings(config, "contrast")
    is_first, is_second = _read_levels(config.contrast, inputs.setup)
    setup, notes = _restrict_to_levels(inputs.setup, config.contrast, is_first, is_second)

    index = build_guide_index(inputs.setup.shared.comparison, is_low_moi=config.perturbations.moi == "low")
    assert inputs.plan.guide_variation is not None
    shared_sd = inputs.plan.guide_variation["sd"]
    variation = resolve_guide_variation(setup, _split_control_guides(index, is_first, is_second))
    if variation.guides is None or len(variation.guides) < 2 * MIN_CONTROL_GUIDES:
        # Targeting guides cannot replace the controls here, because their differences are the signal.
        variation = GuideVariation(shared_sd, NOT_ESTIMABLE)
    if variation.sd:
        source = "as for the main results" if variation.guides is None else "estimated from the control guides"
        notes.append(
            f"The contrasts allow for guide effects that are specific to one level, with an SD of {variation.sd:.2g}, "
            f"{source} (`perturbations.guide_variation`)."
        )
    controls = inputs.controls
    if controls is not None:
        comparison = restrict_comparison(controls.comparison, setup.is_included)
        setup = replace(setup, shared=replace(setup.shared, comparison=comparison))
    converter = _ContrastConverter(
        is_first=is_first,
        min_cells=config.min_cells,
        index=index if controls is None else controls.guide_index,
        variation=None if controls is not None and controls.kind == RANDOM_GROUPS else variation,
        shared_sd=shared_sd,
        counts_comparison_guides=index.is_low_moi or config.perturbations.compare_with == "control",
        holds_out=controls is not None,
    )
    requested = inputs.requested if controls is None else controls.pairs
    table = assemble_difference_table("contrasts", inputs, setup, requested, converter.convert_subset)
    if controls is None and not (table.pairs.status == Status.TESTED).any():
        raise InputError(
            f"contrast: no target has enough cells in both levels of {config.contrast.column!r}. Each level needs two "
            f"treated samples, and `min_cells` ({config.min_cells:,}) treated cells."
        )
    return replace(table, notes=tuple(notes))


def _read_levels(options: ContrastOptions, setup: DesignSetup) -> tuple[Mask, Mask]:
    """Return the rows of each of the two levels."""
    column = setup.columns.get_column(options.column, "contrast.column")
    values = names.to_levels(column)
    levels = [level.capitalize() for level in options.levels] if pd.api.types.is_bool_dtype(column) else options.levels
    for level in levels:
        if level not in values.categories:
            raise InputError(
                f"contrast.levels: the column {options.column!r} has no value {level!r}. "
                + suggest_names(level, values.categories)
            )
    return values.codes == values.categories.get_loc(levels[0]), values.codes == values.categories.get_loc(levels[1])


def _restrict_to_levels(
    setup: DesignSetup, options: ContrastOptions, is_first: Mask, is_second: Mask
) -> tuple[DesignSetup, list[str]]:
    """Return `setup` on the cells of the two levels, with the level as its first covariate, and notes for the user."""
    shared = setup.shared
    column = setup.columns.resolve_name(options.column)
    by = {name: values for name, values in setup.by.items() if setup.columns.resolve_name(name) != column}
    term = CovariateTerm(options.column, levels=is_first.astype(np.int64))
    is_included = setup.is_included & (is_first | is_second)
    notes = []
    if shared.pseudobulk is not None and shared.sample_ids is not None and setup.config.perturbations is not None:
        unit_terms = [*shared.pseudobulk.unit_terms, term]
        min_cell_count = setup.config.perturbations.min_cells_per_unit
        reason, is_large = filter_small_samples(unit_terms, by, is_included, min_cell_count)
        if small_count := np.count_nonzero(is_included & ~is_large):
            notes.append(f"Cells left out of the contrasts: {small_count:,} {reason}.")
        is_included = is_included & is_large
        shared = replace(
            shared,
            sample_ids=cross_factors(shared.sample_ids, term.factor),
            pseudobulk=replace(shared.pseudobulk, unit_terms=unit_terms),
        )
    comparison = restrict_comparison(shared.comparison, is_included)
    for level, is_level in zip(options.levels, (is_first, is_second), strict=True):
        if not (comparison.cell_pools[is_level] >= 0).any():
            raise InputError(
                f"contrast.levels: no analysed cell with {options.column} = {level!r} is among the "
                f"{comparison.description}, so no effect can be estimated there. Name two levels that have them."
            )
    shared = replace(
        shared,
        comparison=comparison,
        terms=[term, *shared.terms],
        strata_factors=None if shared.strata_factors is None else [term, *shared.strata_factors],
    )
    return replace(setup, shared=shared, by=by, is_included=is_included), notes


def _split_control_guides(index: GuideIndex, is_first: Mask, is_second: Mask) -> GuideIndex:
    """Return an index with a copy of each guide for each level. Only the copies of control guides have cells."""
    guides = np.tile(np.arange(len(index.cells)), 2)
    candidate_guides = sparse.csc_array(sparse.vstack([index.candidate_guides.matrix] * 2))
    cells = index.cells.filter_entries(index.is_control[index.cells.entry_columns])
    return replace(
        index,
        cells=cells.filter_rows(is_first) + cells.filter_rows(is_second),
        candidate_guides=MembershipMatrix(index.candidate_guides.names, candidate_guides),
        control_pools=np.where(index.is_control[guides], guides, -1),
        targets=guides,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class _ContrastConverter:
    is_first: Mask
    min_cells: int
    index: GuideIndex
    variation: GuideVariation | None
    """Of a guide's effect in one level alone. None if the exposures have no guides of their own."""
    shared_sd: float
    """Of a guide's effect in both levels. It cancels to the extent that both have the same guides."""
    counts_comparison_guides: bool
    holds_out: bool

    def convert_subset(self, subset: Subset, depths: Floats | None) -> tuple[Subset, list[Status]]:
        exposures = subset.analysis.exposures
        is_first = self.is_first[subset.cells]
        if subset.unit is not None:
            is_first = take_first_by_level(is_first, subset.unit).astype(bool)
        design = DifferenceDesign(
            sample_sets=(*(exposure.treated for exposure in exposures), np.empty(0, np.intp)),
            treated_sets=np.arange(len(exposures)),
            modifier_sets=np.full(len(exposures), len(exposures)),
            stream_names=tuple(f"contrast {exposure.name}" for exposure in exposures),
            is_first_side=is_first,
            target_counts=np.zeros(len(is_first), np.int64),
            depths=depths,
        )
        statuses = [
            get_group_status(subset, [samples[is_first[samples]], samples[~is_first[samples]]], self.min_cells)
            for samples in design.sample_sets[:-1]
        ]
        return attach_differences(subset, design, self._compute_guide_variances(subset, is_first)), statuses

    def _compute_guide_variances(self, subset: Subset, is_first: Mask) -> Floats:
        """Return τ²·(|d₁|² + |d₂|²) + σ²·|d₁ − d₂|², where d is each guide's treated minus its comparison fraction."""
        analysis = subset.analysis
        variances = np.zeros(len(analysis.exposures))
        if self.variation is None or not (self.variation.sd or self.shared_sd) or not len(variances):
            return variances
        fractions = compute_guide_fractions(self.index, subset)
        own_guides = get_own_guides(self.index, analysis.exposures)
        copies = sparse.csr_array(sparse.hstack([own_guides] * 2))
        level_sds = get_exposure_sds(self.variation, copies, holds_out=self.holds_out)
        if self.variation.guides is not None:  # The level's own effect takes one guide's degree of freedom.
            level_sds = level_sds / np.sqrt(1 - 2 / len(self.variation.guides))

        @cache
        def sum_pool(pool: int, is_first_side: bool) -> tuple[Floats, int]:
            samples = np.flatnonzero((analysis.pool == pool) & (is_first == is_first_side))
            return sum_guide_fractions(fractions, samples), len(samples)

        for entry, exposure in enumerate(analysis.exposures):
            # At high MOI the other guides of a cell are part of the sampling variance.
            is_counted = self.index.is_low_moi | (self.index.is_control & self.counts_comparison_guides)
            is_counted[own_guides[[entry]].indices] = True
            differences = []
            for is_first_side in (True, False):
                treated = exposure.treated[is_first[exposure.treated] == is_first_side]
                inside = treated[analysis.pool[treated] == exposure.pool]
                totals, count = sum_pool(exposure.pool, is_first_side)
                comparison = (totals - sum_guide_fractions(fractions, inside)) / max(count - len(inside), 1)
                differences.append(sum_guide_fractions(fractions, treated) / max(len(treated), 1) - comparison)
            first, second = np.array(differences)[:, is_counted]
            variances[entry] = level_sds[entry] ** 2 * np.sum(first**2 + second**2)
            variances[entry] += self.shared_sd**2 * np.sum((first - second) ** 2)
        return variances
