"""Filling the store in rounds, from whatever it already holds, until the discoveries are settled.

Each round repeats a pass over the responses that it visits, so there are few: one that observes every pair, one that
draws to a little past the forecast horizon, and more only for pairs or targets that fell short of it. Forecasts
decide how much work is done, and never a result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from permscreen.execution.executor import TaskExecutor
from permscreen.execution.fdr_groups import FdrGroup, compute_deciding_p_values, iter_fdr_groups, iter_final_groups
from permscreen.execution.partition import iter_slices
from permscreen.execution.result_store import ResultStore, TaskResult
from permscreen.execution.target_tracker import TargetRound, TargetTracker, merge_target_values
from permscreen.execution.weighting import compute_weights
from permscreen.execution.worker import NEVER, NO_TEST, Span, Task, TaskOutput
from permscreen.kernels.losses import PermutationState, create_permutation_state
from permscreen.screen.analysis import Floats, Ints
from permscreen.screen.methods.registry import get_side
from permscreen.screen.status import Status
from permscreen.screen.stopping import Weights, find_discoveries

FIRST_ROUND_HORIZONS = 2.5
"""The limit of the first round, in earliest horizons: enough to tell most discoveries from null pairs."""
COUNTED_MARGIN = 1.1
APPROXIMATED_MARGIN = 1.25
"""The factor by which a horizon may be off, when it is forecast from losses or from the observed scores."""
SHARD_MARGIN = 1.1
LEARNED_WEIGHT_MARGIN = 1.8
"""Further factors for a shard, which sees only its own pairs, and learns weights from its own responses."""


@dataclass(frozen=True, eq=False, kw_only=True)
class RoundSpec:
    """The work of one round. The horizons have an entry for each BH group, and are divided by each pair's weight."""

    targets: TargetRound
    is_first_visit: bool = False
    draw_horizons: Floats | None = None
    """Running pairs draw up to these. 0 leaves a group as it is."""
    refine_horizons: Floats | None = None
    """Pairs that reach these get their tail and their improvement in fit."""


class RoundScheduler:
    """Runs the rounds of one job.

    Parameters
    ----------
    pair_indices
        The pairs of the job, in the order of `select_shard_pairs`.
    record_result
        Adds the rows for some pairs to `store`.
    is_partial
        Whether the job is one of several shards.
    """

    def __init__(
        self,
        store: ResultStore,
        executor: TaskExecutor,
        pair_indices: Ints,
        record_result: Callable[[Ints, TaskResult], None],
        *,
        is_partial: bool = False,
    ) -> None:
        self._store = store
        self._executor = executor
        self.pair_indices = pair_indices
        self._record_result = record_result
        self._plan = executor.context.plan
        self._stopping = executor.worker.stopping
        self._improvement_pairs = executor.settings.improvement.pairs
        self._group_count = int(self._plan.pairs.fdr_group.max()) + 1
        self._learns_weights = bool(self._plan.multiple_testing.learned_blocks)
        self._margin = 1.0
        if is_partial:
            self._margin = SHARD_MARGIN * (LEARNED_WEIGHT_MARGIN if self._learns_weights else 1.0)
        self.tracker = TargetTracker(self._plan, store, pair_indices, self._stopping)
        self.weights: Weights = np.broadcast_to(np.float32(1), len(self._plan.pairs))

    def run_rounds(self) -> None:
        """Compute all that the store lacks. Afterwards `weights` and `tracker` hold their final values."""
        no_targets = TargetRound.from_limits(np.zeros(self.tracker.target_count, np.int64))
        unvisited = self._select_pairs(lambda pairs: ~self._store.states.has_pairs(pairs))
        pilot = self.tracker.plan_pilot() if len(unvisited) == len(self.pair_indices) else no_targets
        self._run_round("Testing", unvisited, RoundSpec(targets=pilot, is_first_visit=True))
        del unvisited
        self._continue_round("Testing targets", RoundSpec(targets=self.tracker.plan_pilot()))
        self.weights = compute_weights(self._plan, self._store, self.pair_indices, self.tracker)
        while self._continue_round("Permuting", self._plan_continuation()):
            pass
        final_spec = RoundSpec(targets=no_targets, refine_horizons=np.zeros(self._group_count))
        self._run_round("Refining the hits", self._find_unrefined_hits(), final_spec)

    def _select_pairs(self, is_selected: Callable[[Ints], NDArray[np.bool_]]) -> Ints:
        parts = (self.pair_indices[rows] for rows in iter_slices(len(self.pair_indices)))
        return np.concatenate([self.pair_indices[:0], *(pairs[is_selected(pairs)] for pairs in parts)])

    def _continue_round(self, title: str, spec: RoundSpec) -> bool:
        """Run `spec` on the pairs that it has work for, and return whether it had any."""
        if spec.draw_horizons is None and not spec.targets.limits.any():
            return False

        def has_work(pairs: Ints) -> NDArray[np.bool_]:
            return (self._get_limits(spec, pairs) != NO_TEST) | (self.tracker.get_pair_limits(spec.targets, pairs) > 0)

        self._run_round(title, self._select_pairs(has_work), spec)
        return True

    def _run_round(self, title: str, pair_indices: Ints, spec: RoundSpec) -> None:
        def record_output(output: TaskOutput) -> None:
            merge_target_values(spec.targets.values[:, output.target_columns], output.target_values)
            self._record_result(output.pairs, output.rows)

        self._executor.run_tasks(title, pair_indices, partial(self.create_task, spec), record_output)
        if spec.targets.limits.any():
            rows = self.tracker.build_rows(spec.targets)
            self._record_result(rows["pair"], {"target_draws": rows})

    def _plan_continuation(self) -> RoundSpec:
        """Return the round for the pairs and targets that are short of their horizons."""
        stopping = self._stopping
        draw_horizons = np.zeros(self._group_count)
        refine_horizons = np.full(self._group_count, np.inf)
        for group in iter_fdr_groups(self._store, self._plan.pairs, self.weights):
            horizon = stopping.find_horizon(group.draws, group.loss_counts, group.weights)
            if self._has_short_pairs(group, horizon):
                margin = self._margin * (COUNTED_MARGIN if group.draws.all() else APPROXIMATED_MARGIN)
                forecast = self._forecast_horizon(group)
                draw_horizons[group.number] = forecast * margin
                refine_horizons[group.number] = forecast / margin
        return RoundSpec(
            targets=self.tracker.plan_continuation(min(self._margin, SHARD_MARGIN)),
            draw_horizons=draw_horizons if draw_horizons.any() else None,
            refine_horizons=refine_horizons,
        )

    def _has_short_pairs(self, group: FdrGroup, horizon: float) -> bool:
        for rows in iter_slices(len(group.pairs)):
            is_short = group.draws[rows] < self._stopping.get_pair_horizons(horizon, group.weights[rows])
            if (is_short & self._stopping.is_running(group.loss_counts[rows])).any():
                return True
        return False

    def _forecast_horizon(self, group: FdrGroup) -> float:
        """Return t* if each running pair went on losing at its rate so far, or at the rate that its score implies."""
        stopping = self._stopping
        late_times = []
        late_weights = []
        for rows in iter_slices(len(group.pairs)):
            draws = group.draws[rows]
            with np.errstate(divide="ignore", invalid="ignore"):
                stop_times = draws * (stopping.losses / group.loss_counts[rows])
                if len(self._store.scores):
                    is_undrawn = draws == 0
                    stop_times[is_undrawn] = stopping.losses / self._approximate_tails(group.pairs[rows][is_undrawn])
            is_late = ~(stop_times <= stopping.earliest_horizon)
            late_times.append(np.nan_to_num(stop_times[is_late], nan=np.inf))
            late_weights.append(group.weights[rows][is_late])
        forecast = stopping.solve_horizon(np.concatenate(late_times), np.concatenate(late_weights), len(group.pairs))
        return max(forecast, stopping.find_horizon(group.draws, group.loss_counts, group.weights), 1.0)

    def _approximate_tails(self, pairs: Ints) -> Floats:
        """Return the probability of a loss by the normal approximation."""
        scores = self._store.scores["score"][pairs].astype(np.float64)
        match get_side(self._executor.settings):
            case "left":
                return ndtr(scores)
            case "right":
                return ndtr(-scores)
        return ndtr(-np.abs(scores)) * (2 / self._stopping.sides)

    def _find_unrefined_hits(self) -> Ints:
        """Return the discoveries that lack their tail or their improvement in fit."""
        store = self._store
        is_pending = np.zeros(len(self._plan.pairs), bool)
        for group in iter_final_groups(store, self._plan.pairs, self.weights, self._stopping):
            p_values = compute_deciding_p_values(group, store, self._stopping) / group.weights
            hits = group.pairs[find_discoveries(p_values, self._stopping.fdr * self._margin)]
            has_improvement = store.improvement.has_pairs(hits) | ~self._allows_improvement(hits)
            is_pending[hits] = ~(store.tails.has_pairs(hits) & has_improvement)
        return self._select_pairs(lambda pairs: is_pending[pairs])

    def _allows_improvement(self, pairs: Ints) -> NDArray[np.bool_]:
        return (pairs < self._plan.pairs.main_rows.stop) & (self._improvement_pairs != "none")

    def _get_limits(self, spec: RoundSpec, pairs: Ints) -> NDArray[np.int64]:
        """Return the number of draws that each of `pairs` is to reach in the round, or `NO_TEST`."""
        stopping = self._stopping
        if spec.is_first_visit:
            return self._get_first_limits(pairs)
        if spec.draw_horizons is None:
            return np.full(len(pairs), NO_TEST)
        states = self._store.states
        horizons = spec.draw_horizons[self._plan.pairs.fdr_group[pairs]]
        limits = stopping.get_pair_horizons(horizons, self.weights[pairs])
        is_running = (states["status"][pairs] == Status.TESTED) & stopping.is_running(states["losses"][pairs])
        return np.where(is_running & (horizons > 0) & (states["draws"][pairs] < limits), limits, NO_TEST)

    def _get_first_limits(self, pairs: Ints) -> NDArray[np.int64]:
        stopping = self._stopping
        if not stopping.losses:
            return np.full(len(pairs), stopping.max_draws)
        limit = min(int(FIRST_ROUND_HORIZONS * stopping.earliest_horizon), stopping.max_draws)
        # Pairs whose weights are learned are visited again in any case, and their scores forecast the horizon.
        return np.where(self._plan.multiple_testing.is_pooled[pairs] & self._learns_weights, 0, limit)

    def _get_refinement_starts(self, spec: RoundSpec, pairs: Ints) -> tuple[Ints, Ints]:
        """Return `Task.tail_from` and `Task.improvement_from`."""
        never = np.full(len(pairs), NEVER)
        if spec.is_first_visit:
            always = np.zeros(len(pairs), np.int64)
            needs_improvement = self._allows_improvement(pairs) & (self._improvement_pairs == "all")
            return never if self._stopping.max_draws else always, np.where(needs_improvement, always, never)
        if spec.refine_horizons is None:
            return never, never
        horizons = spec.refine_horizons[self._plan.pairs.fdr_group[pairs]]
        # A pair that the round does not test has no draws in its task, so only a horizon of 0 refines it.
        starts = np.where(horizons > 0, self._stopping.get_pair_horizons(horizons, self.weights[pairs]), 0)
        needs_improvement = ~self._store.improvement.has_pairs(pairs) & self._allows_improvement(pairs)
        return np.where(self._store.tails.has_pairs(pairs), NEVER, starts), np.where(needs_improvement, starts, NEVER)

    def _restore_state(self, pairs: Ints, limits: Ints) -> PermutationState:
        state = create_permutation_state(len(pairs), self._stopping.losses)
        history = self._store.history
        entries = np.flatnonzero((limits != NO_TEST) & history.has_pairs(pairs))
        if len(entries):
            state.draws[entries] = self._store.states["draws"][pairs[entries]]
            state.left[entries] = history.get_column("left", pairs[entries])
            state.right[entries] = history.get_column("right", pairs[entries])
            state.loss_times[entries] = history.get_column("loss_times", pairs[entries])
        return state

    def create_task(self, spec: RoundSpec, pairs: Ints, spans: list[Span]) -> Task:
        """Return the work of round `spec` on `pairs`."""
        limits = self._get_limits(spec, pairs)
        tail_from, improvement_from = self._get_refinement_starts(spec, pairs)
        targets = self._plan.multiple_testing.get_targets(self._plan.pairs, pairs)
        columns = slice(int(spec.targets.starts[targets.min()]), int(spec.targets.starts[targets.max() + 1]))
        return Task(
            pairs=pairs,
            exposures=self._plan.pairs.exposure_index[pairs],
            spans=spans,
            state=self._restore_state(pairs, limits),
            limits=limits,
            is_first_visit=spec.is_first_visit,
            tail_from=tail_from,
            improvement_from=improvement_from,
            target_limits=self.tracker.get_pair_limits(spec.targets, pairs),
            target_starts=spec.targets.starts[targets] - columns.start,
            target_columns=columns,
        )
