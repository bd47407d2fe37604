"""The BH weight of each pair, from the scores in the store or from the user's prior."""

from collections.abc import Iterator

import numpy as np

from permscreen.design.plan import Plan
from permscreen.execution.partition import iter_slices
from permscreen.execution.result_store import ResultStore
from permscreen.execution.target_tracker import TargetTracker
from permscreen.screen.analysis import Ints
from permscreen.screen.methods.registry import get_side
from permscreen.screen.random_streams import derive_stream_key
from permscreen.screen.status import Status
from permscreen.screen.stopping import Weights
from permscreen.screen.weights import FOLD_COUNT, ScreenScores, learn_weights


def compute_weights(plan: Plan, store: ResultStore, pair_indices: Ints, tracker: TargetTracker) -> Weights:
    """Return the weight of every pair of the plan, learned from the job's `pair_indices`, which must be visited.

    In a shard these are forecasts from the shard's responses, and decide only how much it draws.
    """
    testing = plan.multiple_testing
    if testing.weight_source == "none" or not len(pair_indices):
        return np.broadcast_to(np.float32(1), len(plan.pairs))
    weights = store.allocator.allocate_filled(len(plan.pairs), 1, np.float32)
    if testing.prior_weights is not None:
        tested = pair_indices[store.states["status"][pair_indices] == Status.TESTED]
        groups = plan.pairs.fdr_group[tested]
        priors = testing.prior_weights[tested]
        weights[tested] = priors * np.bincount(groups)[groups] / np.bincount(groups, priors)[groups]
    for subset_index, group in testing.learned_blocks:
        _learn_block(plan, store, pair_indices, subset_index, group, tracker, weights)
    return weights


def _learn_block(
    plan: Plan,
    store: ResultStore,
    pair_indices: Ints,
    subset_index: int,
    group: int,
    tracker: TargetTracker,
    out: Weights,
) -> None:
    """Arrange the scores of one subset and BH group as a targets x responses matrix, and write their weights."""
    pairs = plan.pairs

    def iter_block_pairs() -> Iterator[Ints]:
        for rows in iter_slices(len(pair_indices)):
            indices = pair_indices[rows]
            is_member = (pairs.subset_index[indices] == subset_index) & (pairs.fdr_group[indices] == group)
            indices = indices[is_member & plan.multiple_testing.is_pooled[indices]]
            if len(indices):
                yield indices[store.scores["information"][indices] > 0]

    analysis = plan.subsets[subset_index].analysis
    has_exposure = np.zeros(len(analysis.exposures), bool)
    has_response = np.zeros(len(plan.dataset.var), bool)
    for indices in iter_block_pairs():
        has_exposure[pairs.exposure_index[indices]] = True
        has_response[pairs.response_index[indices]] = True
    if np.count_nonzero(has_response) < FOLD_COUNT:
        return
    row_of = np.cumsum(has_exposure) - 1
    column_of = np.cumsum(has_response) - 1

    def locate_pairs(indices: Ints) -> tuple[Ints, Ints]:
        return row_of[pairs.exposure_index[indices]], column_of[pairs.response_index[indices]]

    scores, information = store.allocator.allocate_array((2, row_of[-1] + 1, column_of[-1] + 1), np.float32)
    for indices in iter_block_pairs():
        positions = locate_pairs(indices)
        scores[positions] = store.scores["score"][indices]
        information[positions] = store.scores["information"][indices]
    screen = ScreenScores(
        scores=scores,
        information=information,
        gene_folds=_assign_folds(plan.dataset.var.index[has_response].tolist()),
        treated=[analysis.exposures[index].treated for index in np.flatnonzero(has_exposure)],
        degrees_of_freedom=tracker.estimate_degrees_of_freedom(subset_index),
    )
    weights = learn_weights(screen, plan.config.fdr, get_side(plan.config))
    for indices in iter_block_pairs():
        out[indices] = weights[locate_pairs(indices)]


def _assign_folds(names: list[str]) -> Ints:
    """Return folds of equal size. They depend on the names alone, so that the seed does not change the weights."""
    keys = np.array([derive_stream_key(0, "fold", name) for name in names])
    return np.argsort(np.argsort(keys, kind="stable")) % FOLD_COUNT
