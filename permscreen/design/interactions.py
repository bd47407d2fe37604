"""`interactions`: the effect of two targets together, minus the sum of their separate effects."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd

from permscreen.design import names
from permscreen.design.additional_tables import TableDesign, TableInputs
from permscreen.design.differences import (
    assemble_difference_table,
    attach_differences,
    get_group_status,
    sum_guide_fractions,
    validate_difference_settings,
)
from permscreen.design.factors import split_by_level, take_first_by_level
from permscreen.design.guide_index import GuideIndex, build_guide_index
from permscreen.design.guide_variation import compute_guide_fractions
from permscreen.design.pairs.requested import RequestedPairs
from permscreen.design.pairs.selection import MAX_PAIRS
from permscreen.design.perturbations.membership import MembershipMatrix
from permscreen.design.plan import Subset
from permscreen.design.screen_setup import set_up_screen
from permscreen.design.shared import DesignSetup, group_all_pairs
from permscreen.design.target_combinations import (
    MIN_SHARED_CELLS,
    Combination,
    SingleTargets,
    create_observed_combinations,
    draw_null_combinations,
    find_frequent_pairs,
    find_single_targets,
    resolve_listed_combinations,
)
from permscreen.errors import InputError
from permscreen.screen.analysis import DifferenceDesign, Floats, Ints
from permscreen.screen.status import Status

MAX_COMBINATIONS = 100_000


def plan_interactions(inputs: TableInputs) -> TableDesign | None:
    """Return the table `interactions`: each combination, or its negative control, with the responses of its targets."""
    config = inputs.setup.config
    if config.interactions is None or config.perturbations is None:
        return None
    validate_difference_settings(config, "interactions")
    setup = _include_all_cells(inputs.setup)
    targets = find_single_targets(setup, inputs.resolver.genes)
    responses = _ResponseSelector(inputs, targets)
    combinations, notes = _select_combinations(setup, targets, responses)
    response_codes = responses.select_codes(combinations)

    assert inputs.plan.guide_variation is not None
    guide_sd = inputs.plan.guide_variation["sd"]
    index = None
    if inputs.controls is not None:
        combinations, targets = draw_null_combinations(combinations, targets, setup)
        notes.append("The negative controls of the interactions pair a real target with a random group of cells.")
    elif guide_sd and config.perturbations.moi == "low":  # At high MOI, singles and doubles have the same guides.
        index = build_guide_index(setup.shared.comparison, is_low_moi=True)

    labels = pd.Index([combination.label for combination in combinations], dtype=str)
    shared_cells = list(map(targets.find_shared_cells, combinations))
    comparison = replace(
        setup.shared.comparison,
        candidates=MembershipMatrix.from_members(list(labels), shared_cells, len(setup.is_included)),
        target_guides=MembershipMatrix.create_empty(labels),
        is_control=np.zeros(len(labels), bool),
        candidate_pools=targets.pools[[combination.treated for combination in combinations]],
        is_continuous=np.zeros(len(labels), bool),
    )
    setup = replace(setup, shared=replace(setup.shared, comparison=comparison), group_pairs=group_all_pairs)
    converter = _InteractionConverter(
        targets, dict(zip(labels, combinations, strict=True)), config.min_cells, index, guide_sd
    )
    requested = responses.build_pairs(labels, response_codes)
    table = assemble_difference_table("interactions", inputs, setup, requested, converter.convert_subset)
    return replace(table, notes=tuple(notes))


def _include_all_cells(setup: DesignSetup) -> DesignSetup:
    """Return `setup` with the cells that `multiple: drop` excludes, and at high MOI with all cells as the pool."""
    options = setup.config.perturbations
    assert options is not None
    if options.moi == "high":
        comparison = replace(setup.shared.comparison, cell_pools=np.where(setup.is_included, 0, -1))
        return replace(setup, shared=replace(setup.shared, comparison=comparison))
    if options.multiple != "drop" or (options.column and not options.separator and not options.guide_table):
        return setup
    config = setup.config.model_copy(update={"perturbations": options.model_copy(update={"multiple": "each"})})
    return set_up_screen(config, setup.columns.dataset)


def _select_combinations(
    setup: DesignSetup, targets: SingleTargets, responses: _ResponseSelector
) -> tuple[list[Combination], list[str]]:
    """Return the combinations that the config requests, and notes for the user."""
    config = setup.config
    if isinstance(config.interactions, list):
        return resolve_listed_combinations(config.interactions, targets), []
    min_cell_count = max(MIN_SHARED_CELLS, config.min_cells)
    pairs, rare_count = find_frequent_pairs(targets, responses.requested_targets, min_cell_count)
    if not len(pairs):
        raise InputError(
            f"interactions: no two of the requested targets occur together in {min_cell_count:,} or more cells. If "
            "labels join two targets, as in A+B, set `perturbations.separator`. Otherwise remove `interactions`."
        )
    if len(pairs) > MAX_COMBINATIONS:
        raise InputError(
            f"interactions: `all` gives {len(pairs):,} combinations, and the limit is {MAX_COMBINATIONS:,}. "
            "List the combinations, or set `pairs.targets`."
        )
    note = f"Combinations with fewer than {min_cell_count:,} cells, which `interactions: all` omits: {rare_count:,}."
    return create_observed_combinations(pairs, targets, setup), [note] if rare_count else []


class _ResponseSelector:
    """Gives a combination the responses that are requested for either target, or all if there are none."""

    def __init__(self, inputs: TableInputs, targets: SingleTargets) -> None:
        requested = inputs.requested
        options = inputs.setup.config.pairs
        self._labels = requested.labels["response"]
        self._indices = inputs.resolver.genes.find_indices(self._labels.categories).astype(np.int32)
        self._ambiguous_names = requested.ambiguous_names
        self._all_codes = self._drop_aliases(pd.unique(self._labels.codes))
        self._codes_by_target: dict[int, list[Ints]] = defaultdict(list)

        target_labels = requested.labels["target"]
        has_own_responses = bool(options.file or options.inline or options.cis)
        rows_by_label = dict(enumerate(split_by_level(target_labels.codes))) if has_own_responses else {}
        candidates = inputs.resolver.find_candidates(target_labels.categories)
        for code in np.flatnonzero(candidates >= 0).tolist():
            parts = targets.split_label(inputs.resolver.comparison.candidates.names[candidates[code]])
            codes = self._labels.codes[rows_by_label.get(code, slice(0))]
            for target in targets.cells.names.get_indexer(pd.Index(parts)).tolist():
                self._codes_by_target[target].append(codes)
        self.requested_targets = np.array(sorted(self._codes_by_target.keys() - {-1}), np.intp)

    def _drop_aliases(self, codes: Ints) -> Ints:
        """Return the first of `codes` for each response of the data, and all that match none."""
        indices = self._indices[codes]
        return codes[(indices < 0) | ~pd.Index(indices).duplicated()]

    def select_codes(self, combinations: list[Combination]) -> list[Ints]:
        """Return the responses of each combination, as codes of the requested labels."""
        selections = []
        for combination in combinations:
            parts = self._codes_by_target[combination.treated] + self._codes_by_target[combination.modifier]
            codes = np.unique(np.concatenate([self._all_codes[:0], *parts]))
            selections.append(self._drop_aliases(codes) if len(codes) else self._all_codes)
        if (pair_count := sum(map(len, selections))) > MAX_PAIRS:
            raise InputError(
                f"interactions: {pair_count:,} pairs are requested, and the limit is {MAX_PAIRS:,}. "
                "List fewer combinations, or set `pairs.min_mean`."
            )
        return selections

    def build_pairs(self, labels: pd.Index, response_codes: list[Ints]) -> RequestedPairs:
        """Return each of the combinations `labels` with its entry of `response_codes`."""
        exposures = np.repeat(np.arange(len(labels), dtype=np.int32), list(map(len, response_codes)))
        codes = np.concatenate(response_codes)
        columns = {
            "target": names.make_categorical(exposures, labels),
            "response": names.make_categorical(codes, self._labels.categories),
        }
        return RequestedPairs(columns, exposures, self._indices[codes], self._ambiguous_names)


@dataclass(frozen=True, eq=False)
class _InteractionConverter:
    targets: SingleTargets
    combinations: dict[str, Combination]
    min_cells: int
    index: GuideIndex | None
    """None if guide variation does not apply."""
    guide_sd: float

    def convert_subset(self, subset: Subset, depths: Floats | None) -> tuple[Subset, list[Status]]:
        analysis = subset.analysis
        combinations = [self.combinations[exposure.name] for exposure in analysis.exposures]
        indices = [(combination.treated, combination.modifier) for combination in combinations]
        used_targets, set_indices = np.unique(np.array(indices, np.intp).reshape(-1, 2), return_inverse=True)
        row_samples = np.full(len(self.targets.target_counts), -1)
        row_samples[subset.cells] = np.arange(len(subset.cells)) if subset.unit is None else subset.unit
        target_counts = self.targets.target_counts[subset.cells]
        target_names = self.targets.cells.names
        design = DifferenceDesign(
            sample_sets=tuple(
                np.setdiff1d(row_samples[self.targets.cells.get_members(target)], -1) for target in used_targets
            ),
            treated_sets=set_indices[:, 0],
            modifier_sets=set_indices[:, 1],
            stream_names=tuple(" ".join(["interaction", *target_names[list(pair)]]) for pair in indices),
            is_first_side=np.zeros(analysis.sample_count, bool),
            target_counts=target_counts if subset.unit is None else take_first_by_level(target_counts, subset.unit),
            depths=depths,
        )

        fractions = None if self.index is None else compute_guide_fractions(self.index, subset)

        def sum_squared_fractions(samples: Ints) -> float:
            if fractions is None or not len(samples):
                return 0.0
            return float(np.sum((sum_guide_fractions(fractions, samples) / len(samples)) ** 2))

        sum_pool = cache(lambda pool: sum_squared_fractions(analysis.pools[pool]))
        statuses = []
        guide_variances = np.zeros(len(combinations))
        for entry, (exposure, combination) in enumerate(zip(analysis.exposures, combinations, strict=True)):
            groups = [exposure.treated]
            for set_index in set_indices[entry]:
                singles = np.setdiff1d(design.sample_sets[set_index], exposure.treated, assume_unique=True)
                groups.append(singles[design.target_counts[singles] <= 1])
            has_one_pool = self.targets.pools[combination.treated] == self.targets.pools[combination.modifier]
            statuses.append(get_group_status(subset, groups, self.min_cells) if has_one_pool else Status.NO_INFORMATION)
            guide_variances[entry] = sum(map(sum_squared_fractions, groups)) + sum_pool(exposure.pool)
        return attach_differences(subset, design, self.guide_sd**2 * guide_variances), statuses
