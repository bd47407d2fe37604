"""The tested pairs of each BH group, as the store has them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from permscreen.design.plan import PlannedPairs
from permscreen.execution.result_store import ResultStore
from permscreen.screen.analysis import Floats, Ints
from permscreen.screen.status import Status
from permscreen.screen.stopping import StoppingRule, Weights, count_losses_until


class FdrGroup(NamedTuple):
    """Arrays have one entry for each tested pair of the group."""

    number: int
    pairs: Ints
    draws: Ints
    loss_counts: Ints
    weights: Weights


def iter_fdr_groups(store: ResultStore, pairs: PlannedPairs, weights: Weights) -> Iterator[FdrGroup]:
    """Yield the groups that have a tested pair in `store`. `weights` has an entry for each pair of the plan."""
    if not len(store.states):
        return
    is_tested = store.states.has_pairs(slice(None)) & (store.states["status"] == Status.TESTED)
    for number in range(pairs.fdr_group.max() + 1):
        members = np.flatnonzero(is_tested & (pairs.fdr_group == number)).astype(np.uint32)
        if len(members):
            yield FdrGroup(
                number, members, store.states["draws"][members], store.states["losses"][members], weights[members]
            )


def iter_final_groups(
    store: ResultStore, pairs: PlannedPairs, weights: Weights, stopping: StoppingRule
) -> Iterator[FdrGroup]:
    """Yield the groups with each pair as it stood at its stopping time or its horizon, whichever came first."""
    for group in iter_fdr_groups(store, pairs, weights):
        horizon = stopping.find_horizon(group.draws, group.loss_counts, group.weights)
        late = np.flatnonzero(group.draws > stopping.earliest_horizon)
        horizons = stopping.get_pair_horizons(horizon, group.weights[late])
        is_past = group.draws[late] > horizons
        if is_past.any():
            past = late[is_past]
            loss_times = store.history.get_column("loss_times", group.pairs[past])
            group.loss_counts[past] = count_losses_until(horizons[is_past], loss_times)
            group.draws[past] = horizons[is_past]
        yield group


def compute_deciding_p_values(group: FdrGroup, store: ResultStore, stopping: StoppingRule) -> Floats:
    """Return the unweighted p-values that decide the discoveries."""
    if stopping.max_draws:
        return stopping.compute_p_values(group.draws, group.loss_counts)
    return store.tails.get_column("p_value", group.pairs)
