"""The final p-values, q-values and discoveries of all pairs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from permscreen.design.plan import PlannedPairs
from permscreen.execution.fdr_groups import FdrGroup, compute_deciding_p_values, iter_final_groups
from permscreen.execution.result_store import ResultStore
from permscreen.io.writers import MIN_P_VALUE, SIGNIFICANT_DIGITS, round_to_significant_digits
from permscreen.screen.analysis import Floats, Ints
from permscreen.screen.stopping import StoppingRule, Weights, compute_q_values, find_discoveries


@dataclass(frozen=True, kw_only=True)
class Decisions:
    """Arrays have an entry for each pair of the plan; floats are NaN for a pair that is not tested."""

    p_value: Floats
    weight: NDArray[np.float32]
    q_value: Floats
    significant: NDArray[np.bool_]
    p_permutation: Floats
    n_permutations: Ints
    thresholds: list[float]
    """For each BH group, the largest p-value / weight that is a discovery, or that would be the first."""
    blocked_counts: list[int]
    """For each BH group, the pairs that are no discoveries, but might be with more draws than the config allows."""


def decide_discoveries(pairs: PlannedPairs, store: ResultStore, weights: Weights, stopping: StoppingRule) -> Decisions:
    """Apply BH to each group of a complete store."""
    allocator = store.allocator
    group_count = int(pairs.fdr_group.max()) + 1
    decisions = Decisions(
        p_value=allocator.allocate_filled(len(pairs), np.nan),
        weight=allocator.allocate_filled(len(pairs), np.nan, np.float32),
        q_value=allocator.allocate_filled(len(pairs), np.nan),
        significant=allocator.allocate_array((len(pairs),), bool),
        p_permutation=allocator.allocate_filled(len(pairs), np.nan),
        n_permutations=allocator.allocate_array((len(pairs),), np.int64),
        thresholds=[stopping.fdr] * group_count,
        blocked_counts=[0] * group_count,
    )
    members = [
        _decide_group(group, store, stopping, decisions) for group in iter_final_groups(store, pairs, weights, stopping)
    ]
    for indices in members:
        weighted = decisions.p_value[indices]
        weighted /= decisions.weight[indices]
        decisions.q_value[indices] = adjust_q_for_rounding(compute_q_values(weighted), stopping.fdr)
    return decisions


def _decide_group(group: FdrGroup, store: ResultStore, stopping: StoppingRule, out: Decisions) -> Ints:
    """Fill in all but the q-values, and return the group's pairs."""
    p_values = compute_deciding_p_values(group, store, stopping)
    is_hit = find_discoveries(p_values / group.weights, stopping.fdr)
    out.significant[group.pairs] = is_hit
    out.n_permutations[group.pairs] = group.draws
    out.weight[group.pairs] = group.weights
    out.thresholds[group.number] *= max(int(is_hit.sum()), 1) / len(p_values)
    if stopping.max_draws:
        out.p_permutation[group.pairs] = p_values
        is_undecided = (group.draws == stopping.max_draws) & (group.loss_counts < max(stopping.losses, 1))
        out.blocked_counts[group.number] = int(np.count_nonzero(is_undecided & ~is_hit))
        # Lowering only the p-values of discoveries leaves BH's set unchanged.
        tails = store.tails.get_column_or_nan("p_value", group.pairs[is_hit])
        plain_estimates = stopping.estimate_p_values(group.draws[is_hit], group.loss_counts[is_hit])
        p_values[is_hit] = np.minimum(p_values[is_hit], np.where(np.isnan(tails), plain_estimates, tails))
    out.p_value[group.pairs] = np.maximum(p_values, MIN_P_VALUE, out=p_values)
    return group.pairs


def adjust_q_for_rounding(q_values: Floats, fdr: float) -> Floats:
    """Move by one printed digit, in place, the q-values that rounding would carry across `fdr`."""
    step = fdr * 10.0 ** (1 - SIGNIFICANT_DIGITS)
    near = np.flatnonzero((q_values > fdr - step) & (q_values < fdr + step))
    crossing = near[(round_to_significant_digits(q_values[near]) <= fdr) != (q_values[near] <= fdr)]
    q_values[crossing] = np.where(q_values[crossing] <= fdr, fdr - step, fdr + step)
    return q_values
