"""The draws of the target test, which every task of a round adds to.

A round draws for a target from draw 1, over all the job's pooled pairs of that target. When it ends, the totals are
stored on the first of those pairs, with the number of pairs that they cover. A merge adds the rows of its shards. A
target whose rows do not cover all its pairs, as after an interrupted round, is drawn for again.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from permscreen.design.plan import Plan
from permscreen.execution.partition import iter_slices
from permscreen.execution.result_store import PairRows, ResultStore
from permscreen.kernels.centered_test import MAXIMUM, SUM
from permscreen.kernels.staged_losses import count_stored_values
from permscreen.screen.analysis import Floats, Ints
from permscreen.screen.stopping import StoppingRule
from permscreen.screen.target_test import (
    PILOT_DRAWS,
    Impact,
    ScoreTotals,
    TargetValues,
    compute_score_terms,
    create_target_rule,
    decide_targets,
    estimate_degrees_of_freedom,
    estimate_impact,
    plan_target_draws,
)


@dataclass(frozen=True, eq=False)
class TargetRound:
    """The draws that one round makes. Target i has the columns `starts[i]` to `starts[i + 1]` of `values`."""

    limits: NDArray[np.int64]
    starts: NDArray[np.int64]
    values: NDArray[np.uint32]

    @classmethod
    def from_limits(cls, limits: NDArray[np.int64]) -> TargetRound:
        """Return a round with totals of zero."""
        lengths = [1 + count_stored_values(limit) if limit else 0 for limit in limits.tolist()]
        starts = np.cumsum([0, *lengths])
        return cls(limits, starts, np.zeros((2, starts[-1]), np.uint32))


@dataclass(frozen=True, eq=False)
class TargetResults:
    """One entry for each target of the plan; NaN for one that is not tested."""

    p_values: Floats
    q_values: Floats
    impact: Impact


def merge_target_values(total: TargetValues, part: TargetValues) -> None:
    """Add the terms of more responses to `total`, in place."""
    total[SUM] += part[SUM]
    np.maximum(total[MAXIMUM], part[MAXIMUM], out=total[MAXIMUM])


class TargetTracker:
    """Plans the target draws of one job, and reads their results from its store."""

    def __init__(self, plan: Plan, store: ResultStore, pair_indices: Ints, pair_rule: StoppingRule) -> None:
        self._plan = plan
        self._testing = plan.multiple_testing
        self._store = store
        self._pair_indices = pair_indices
        self._rule = create_target_rule(pair_rule, int(np.count_nonzero(self._testing.is_pooled)))
        self.target_count = len(self._testing.is_target_tested)
        self._pair_counts = np.zeros(self.target_count, np.int64)
        self._first_pairs = np.full(self.target_count, len(plan.pairs), np.uint32)
        for rows in iter_slices(len(pair_indices)):
            pairs, targets = self._select_pooled(pair_indices[rows])
            self._pair_counts += np.bincount(targets, minlength=self.target_count)
            np.minimum.at(self._first_pairs, targets, pairs)

    def _select_pooled(self, pairs: Ints) -> tuple[Ints, Ints]:
        pooled = pairs[self._testing.is_pooled[pairs]]
        return pooled, self._testing.get_targets(self._plan.pairs, pooled)

    def get_pair_limits(self, target_round: TargetRound, pairs: Ints) -> NDArray[np.int64]:
        """Return the number of target draws that each of `pairs` contributes to."""
        targets = self._testing.get_targets(self._plan.pairs, pairs)
        return target_round.limits[targets] * self._testing.is_pooled[pairs]

    def plan_pilot(self) -> TargetRound:
        """Return the round that gives `PILOT_DRAWS` draws to each target that needs them and has none."""
        is_needed = self._testing.is_target_tested.copy()
        first_targets = self._testing.first_targets
        for subset_index, _ in self._testing.learned_blocks:
            is_needed[first_targets[subset_index] : first_targets[subset_index + 1]] = True
        is_needed[list(self._collect_values())] = False
        return TargetRound.from_limits(PILOT_DRAWS * (is_needed & (self._pair_counts > 0)).astype(np.int64))

    def plan_continuation(self, margin: float) -> TargetRound:
        """Return the round for the tested targets that are short of their horizon. `margin` scales their limits."""
        limits = np.zeros(self.target_count, np.int64)
        targets, values = self._collect_tested()
        if len(targets):
            totals = ScoreTotals(*self._score_totals[:, targets])
            limits[targets] = plan_target_draws(values, totals, self._rule, margin)
        return TargetRound.from_limits(limits)

    def build_rows(self, target_round: TargetRound) -> PairRows:
        """Return the rows that store a finished round. They also clear the earlier rows of its targets."""
        targets = np.flatnonzero(target_round.limits)
        stored_pairs, stored_targets = self._select_pooled(self._store.target_draws.list_pairs())
        cleared = np.setdiff1d(stored_pairs[target_round.limits[stored_targets] > 0], self._first_pairs[targets])
        starts = target_round.starts
        values = [target_round.values[:, starts[target] : starts[target + 1]].tobytes() for target in targets]
        return {
            "pair": np.r_[self._first_pairs[targets], cleared].astype(np.uint32),
            "pair_count": np.r_[self._pair_counts[targets], np.zeros(len(cleared), np.int64)],
            "values": np.array(values + [b""] * len(cleared), object),
        }

    def estimate_degrees_of_freedom(self, subset_index: int) -> float:
        """Return the degrees of freedom of the null sum of squared scores of one subset's targets."""
        start, stop = self._testing.first_targets[subset_index : subset_index + 2]
        values = self._collect_values()
        return estimate_degrees_of_freedom([values[target] for target in range(start, stop) if target in values])

    def compute_results(self) -> TargetResults:
        """Return the decisions and effect sizes of a job that holds all pairs."""
        columns = np.full((2 + len(Impact._fields), self.target_count), np.nan)
        targets, values = self._collect_tested()
        if len(targets):
            totals = ScoreTotals(*self._score_totals[:, targets])
            columns[:2, targets] = decide_targets(values, self._rule)
            columns[2:, targets] = estimate_impact(totals, estimate_degrees_of_freedom(values))
        return TargetResults(columns[0], columns[1], Impact(*columns[2:]))

    def _collect_tested(self) -> tuple[Ints, list[TargetValues]]:
        """Return the targets that are tested and have an informative pair, with their draws."""
        if not self._testing.is_target_tested.any():
            return np.empty(0, np.intp), []
        values = self._collect_values()
        targets = np.flatnonzero(self._testing.is_target_tested & (ScoreTotals(*self._score_totals).pair_count > 0))
        return targets, [values[target] for target in targets.tolist()]

    def _collect_values(self) -> dict[int, TargetValues]:
        """Return the draws of each target whose stored rows cover all the job's pairs, as far as all rows reach."""
        table = self._store.target_draws
        if not len(table):
            return {}
        pairs, targets = self._select_pooled(table.list_pairs())
        pair_counts = table.get_column("pair_count", pairs)
        is_complete = np.bincount(targets, pair_counts, self.target_count) == self._pair_counts
        is_used = is_complete[targets] & (pair_counts > 0)
        totals: dict[int, TargetValues] = {}
        for target, data in zip(targets[is_used].tolist(), table.get_column("values", pairs[is_used]), strict=True):
            part = np.frombuffer(data, np.uint32).reshape(2, -1)
            if target in totals:
                length = min(part.shape[1], totals[target].shape[1])
                total = totals[target][:, :length].copy()
                merge_target_values(total, part[:, :length])
                part = total
            totals[target] = part
        return totals

    @cached_property
    def _score_totals(self) -> Floats:
        """The fields of `ScoreTotals` for all targets. All the job's pairs must have been visited."""
        totals = np.zeros((len(ScoreTotals._fields), self.target_count))
        treated_counts = np.concatenate([subset.treated_counts for subset in self._plan.subsets])
        for rows in iter_slices(len(self._pair_indices)):
            pairs, targets = self._select_pooled(self._pair_indices[rows])
            if len(pairs):
                scores = self._store.scores["score"][pairs]
                terms = compute_score_terms(scores, self._store.scores["information"][pairs], treated_counts[targets])
                totals += [np.bincount(targets, term, self.target_count) for term in terms]
        return totals
