"""Negative controls for `calibrate`: a null group for each real target, matched to it and paired with its responses."""

from dataclasses import dataclass, replace

import numpy as np

from permscreen.design import names
from permscreen.design.control_groups import ControlGroup, draw_guide_groups, draw_random_groups
from permscreen.design.guide_index import GuideIndex
from permscreen.design.pairs.requested import RequestedPairs, make_constant_labels
from permscreen.design.pairs.selection import NEGATIVE_CONTROL, POSITIVE_CONTROL
from permscreen.design.perturbations.comparison import Comparison
from permscreen.design.perturbations.membership import MembershipMatrix
from permscreen.screen.analysis import Ints
from permscreen.screen.random_streams import create_generator

GUIDE_GROUPS = "guides"
RANDOM_GROUPS = "random"
MIN_CONTROL_GUIDES = 2
PAIR_LABELS = ("target", "guide", "response", "pair_type")


@dataclass(frozen=True, eq=False)
class NegativeControls:
    """Replacements for the comparison, the guide index and the pairs of a design. The candidates are the groups."""

    comparison: Comparison
    guide_index: GuideIndex
    pairs: RequestedPairs
    kind: str
    """GUIDE_GROUPS or RANDOM_GROUPS."""
    sizes: dict[str, dict[str, float]]
    """For `cells` and, if the groups are guides, `guides`: the median count in the `targets` and in the `groups`."""


def select_testable_pairs(comparison: Comparison, pairs: RequestedPairs) -> RequestedPairs:
    """Return the pairs that have cells and a response. Positive controls are kept only if there are no others."""
    has_cells = np.append(comparison.candidates.sizes > 0, False)
    is_kept = has_cells[np.maximum(pairs.exposure_indices, -1)] & (pairs.response_indices >= 0)
    if "pair_type" in pairs.labels:
        is_discovery = is_kept & (pairs.labels["pair_type"] != POSITIVE_CONTROL)
        is_kept = is_discovery if is_discovery.any() else is_kept
    return pairs if is_kept.all() else pairs[is_kept]


def build_negative_controls(
    comparison: Comparison, index: GuideIndex, pairs: RequestedPairs, sample_ids: Ints | None, seed: int
) -> NegativeControls:
    """Replace each target of `pairs` by a group of control guides or, if there are too few, of random samples.

    Parameters
    ----------
    pairs : RequestedPairs
        The result of `select_testable_pairs`.
    sample_ids : (cells,) array or None
        The pseudobulk sample of each cell. Samples are drawn whole and at random.
    """
    targets = np.flatnonzero(np.bincount(pairs.exposure_indices))
    control_pools = index.control_pools[index.is_control & (index.cells.sizes > 0)]
    guide_counts = np.bincount(control_pools, minlength=comparison.candidate_pools.max() + 1)
    uses_guides = sample_ids is None and guide_counts[comparison.candidate_pools[targets]].min() >= MIN_CONTROL_GUIDES
    if uses_guides:
        groups = draw_guide_groups(comparison, index, targets, seed)
    else:
        groups = draw_random_groups(comparison, targets, sample_ids, seed)

    # Targets that received the same guides share the first such group.
    labels = names.to_text([group.name for group in groups])
    first_indices = np.unique(labels.codes, return_index=True)[1]
    distinct_groups = [groups[position] for position in first_indices]
    group_indices = np.zeros(len(comparison.candidates), np.int32)
    group_indices[targets] = labels.codes
    exposure_indices = group_indices[pairs.exposure_indices]
    group_pairs = RequestedPairs(
        {
            "target": names.make_categorical(exposure_indices, labels.categories),
            "response": pairs.labels["response"],
            "pair_type": make_constant_labels(NEGATIVE_CONTROL, len(pairs)),
        }
        # Columns of the pairs file, such as prior weights, are those of the real pairs.
        | {name: column for name, column in pairs.labels.items() if name not in PAIR_LABELS},
        exposure_indices,
        pairs.response_indices,
    )

    group_comparison = _build_group_comparison(comparison, targets[first_indices], distinct_groups, seed)
    group_guides = MembershipMatrix.from_members(
        [group.name for group in distinct_groups], [group.guides for group in distinct_groups], len(index.cells)
    )
    sizes = {"cells": _compare_medians(comparison.candidates.sizes[targets], group_comparison.candidates.sizes)}
    if uses_guides:
        target_guide_counts = np.array([group.target_guide_count for group in groups])
        sizes["guides"] = _compare_medians(target_guide_counts, group_guides.sizes)
    return NegativeControls(
        group_comparison,
        replace(index, candidate_guides=group_guides),
        group_pairs.drop_duplicates() if len(distinct_groups) < len(groups) else group_pairs,
        GUIDE_GROUPS if uses_guides else RANDOM_GROUPS,
        sizes,
    )


def _compare_medians(target_counts: Ints, group_counts: Ints) -> dict[str, float]:
    return {"targets": float(np.median(target_counts)), "groups": float(np.median(group_counts))}


def _build_group_comparison(comparison: Comparison, targets: Ints, groups: list[ControlGroup], seed: int) -> Comparison:
    """Return `comparison` with `groups` as its candidates. Doses are resampled from each group's entry of `targets`."""
    candidates = MembershipMatrix.from_members(
        [group.name for group in groups], [group.cells for group in groups], len(comparison.cell_pools)
    ).filter_rows(comparison.cell_pools >= 0)
    if comparison.is_continuous[targets].any():
        doses = [
            create_generator(seed, "negative dose", group.name).choice(comparison.candidates.get_values(target), size)
            for group, target, size in zip(groups, targets, candidates.sizes, strict=True)
        ]
        candidates = candidates.with_values(np.concatenate(doses))
    return replace(
        comparison,
        candidates=candidates,
        target_guides=MembershipMatrix.create_empty(candidates.names),
        is_control=np.zeros(len(candidates), bool),
        candidate_pools=comparison.candidate_pools[targets],
        is_continuous=comparison.is_continuous[targets],
    )
