"""The work of one task, in a thread, a process or a Dask worker."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from threading import Lock
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from permscreen.config.settings import Settings
from permscreen.execution.result_store import PairRows, TaskResult
from permscreen.kernels.centered_test import TargetDraws
from permscreen.kernels.losses import PermutationState
from permscreen.screen.analysis import Analysis, Floats, Ints, Response
from permscreen.screen.effects import EffectEstimator
from permscreen.screen.methods import create_method
from permscreen.screen.methods.centered import CenteredScoreTest
from permscreen.screen.set_effects import SetRatioEstimator
from permscreen.screen.status import Status
from permscreen.screen.stopping import StoppingRule

if TYPE_CHECKING:
    from permscreen.screen.improvement.estimator import ImprovementEstimator
    from permscreen.screen.methods.difference import DifferenceTest

NEVER = np.iinfo(np.int64).max
NO_TEST = -1
"""The limit of a pair whose state a task leaves as it is."""
MAX_CACHED_ESTIMATORS = 48


class Span(NamedTuple):
    """Consecutive pairs of a task that share a subset and a response."""

    subset_index: int
    response_index: int
    name: str
    rows: slice
    guide_scale: float = 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Task:
    """Some pairs, their state, and the work for each. Arrays have one entry for each pair."""

    pairs: Ints
    exposures: Ints
    spans: list[Span]
    state: PermutationState
    limits: NDArray[np.int64]
    """The number of draws to reach, or `NO_TEST`."""
    is_first_visit: bool
    """Whether effects and scores are computed."""
    tail_from: Ints
    improvement_from: Ints
    """A tested pair that ends with at least this many draws gets its tail, or its improvement in fit."""
    target_limits: NDArray[np.int64]
    target_starts: NDArray[np.int64]
    target_columns: slice
    """The round's columns of target draws that this task adds to. `target_starts` count from its start."""


class TaskOutput(NamedTuple):
    """What a task computed."""

    pairs: Ints
    rows: TaskResult
    target_columns: slice
    target_values: NDArray[np.uint32]


def create_effect_estimator(analysis: Analysis, settings: Settings) -> EffectEstimator | DifferenceTest:
    """Return the estimator of the effects, or of the differences of effects, of `analysis`."""
    if analysis.set_score == "ratio":
        return SetRatioEstimator(analysis, settings)
    if analysis.differences is None:
        return EffectEstimator(analysis, settings)
    from permscreen.screen.methods.difference import DifferenceTest

    return DifferenceTest(analysis, settings)


def create_improvement_estimator(analysis: Analysis, settings: Settings) -> ImprovementEstimator:
    """Return the estimator of the improvement table, which is imported only if a run needs it."""
    from permscreen.screen.improvement.estimator import ImprovementEstimator

    return ImprovementEstimator(analysis, settings)


def get_analysis_settings(analysis: Analysis, settings: Settings) -> Settings:
    """Return `settings`, with the Gaussian family if the responses of `analysis` are scores of gene sets."""
    if analysis.set_score is None:
        return settings
    test = settings.test.model_copy(update={"family": "gaussian", "link": None, "dispersion": "auto"})
    return settings.model_copy(update={"test": test})


class Worker:
    """Holds the test and the estimators of each analysis. They are set up on first use, and shared by threads."""

    def __init__(self, analyses: Sequence[Analysis], settings: Settings) -> None:
        self.stopping = StoppingRule.from_settings(settings)
        self._lock = Lock()
        self._create = lru_cache(MAX_CACHED_ESTIMATORS)(
            lambda factory, index: factory(analyses[index], get_analysis_settings(analyses[index], settings))
        )

    def get_estimator[T](self, factory: Callable[[Analysis, Any], T], subset_index: int) -> T:
        """Return `factory(analysis, settings)` for one subset, from a cache."""
        with self._lock:
            return cast(T, self._create(factory, subset_index))

    def run_task(self, task: Task, values: Iterator[Floats]) -> TaskOutput:
        """Do `task`. `values` yields the response of each span."""
        target_values = np.zeros((2, task.target_columns.stop - task.target_columns.start), np.uint32)
        parts: dict[str, list[PairRows]] = defaultdict(list)
        for span, y in zip(task.spans, values, strict=True):
            response = Response(span.name, y, span.guide_scale)
            state = PermutationState._make(column[span.rows] for column in task.state)
            for name, rows in self._test_span(task, span, response, state, target_values):
                parts[name].append(rows)
            for name, rows in self._describe_span(task, span, response, state):
                parts[name].append(rows)
        result = {name: concatenate_rows(rows) for name, rows in parts.items()}
        return TaskOutput(task.pairs, result | self._collect_states(task), task.target_columns, target_values)

    def _test_span(
        self, task: Task, span: Span, response: Response, state: PermutationState, target_values: NDArray[np.uint32]
    ) -> Iterator[tuple[str, PairRows]]:
        limits = task.limits[span.rows]
        targets = TargetDraws(task.target_limits[span.rows], task.target_starts[span.rows], target_values)
        if (limits == NO_TEST).all() and not targets.limits.any():
            return
        method = self.get_estimator(create_method, span.subset_index)
        if not isinstance(method, CenteredScoreTest):
            method.run_to_limits(response, task.exposures[span.rows], state, limits)
            return
        observed = method.run_with_targets(
            response, task.exposures[span.rows], state, limits, targets, is_forecast=not task.is_first_visit
        )
        if task.is_first_visit:
            scores = {"score": np.nan_to_num(observed.score), "information": np.nan_to_num(observed.information)}
            yield "scores", _compact_rows(task.pairs[span.rows], scores)

    def _describe_span(
        self, task: Task, span: Span, response: Response, state: PermutationState
    ) -> Iterator[tuple[str, PairRows]]:
        pairs = task.pairs[span.rows]
        exposures = task.exposures[span.rows]
        is_tested = state.status == Status.TESTED.value
        if task.is_first_visit and is_tested.any():
            estimator = self.get_estimator(create_effect_estimator, span.subset_index)
            yield "effects", _compact_rows(pairs[is_tested], estimator.estimate_effects(response, exposures[is_tested]))
        needs_tail = is_tested & (state.draws >= task.tail_from[span.rows])
        if needs_tail.any():
            method = self.get_estimator(create_method, span.subset_index)
            p_values = method.estimate_tail_p_values(response, exposures[needs_tail])
            if self.stopping.max_draws == 0:  # asymptotic: the tail is the only p-value
                state.status[np.flatnonzero(needs_tail)[np.isnan(p_values)]] = Status.NO_INFORMATION
            yield "tails", {"pair": pairs[needs_tail], "p_value": p_values}
        needs_improvement = is_tested & (state.draws >= task.improvement_from[span.rows])
        if needs_improvement.any():
            improvement = self.get_estimator(create_improvement_estimator, span.subset_index)
            columns = improvement.estimate_pairs(response, exposures[needs_improvement])
            yield "improvement", {"pair": pairs[needs_improvement], **columns}

    def _collect_states(self, task: Task) -> TaskResult:
        state = task.state
        is_updated = task.limits != NO_TEST
        states: PairRows = {
            "pair": task.pairs,
            "status": state.status,
            "statistic": state.statistic.astype(np.float32),
            "draws": state.draws,
            "losses": np.minimum(state.left, state.right).astype(np.uint32),
        }
        result = {"states": {name: column[is_updated] for name, column in states.items()}}
        if self.stopping.losses:
            # Most pairs stop before any possible horizon, and are then final.
            is_open = self.stopping.is_running(states["losses"]) | (state.draws > self.stopping.earliest_horizon)
            is_kept = is_updated & is_open & (state.draws > 0)
            history = {"pair": task.pairs, "left": state.left, "right": state.right, "loss_times": state.loss_times}
            result["history"] = {name: column[is_kept] for name, column in history.items()}
        return result


def concatenate_rows(parts: Sequence[Mapping[str, NDArray[Any]]]) -> PairRows:
    """Join tables that have the same columns."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _compact_rows(pairs: Ints, columns: Mapping[str, Floats]) -> PairRows:
    """Every pair has these columns, and tables print fewer digits than a float32 holds."""
    return {"pair": pairs} | {name: column.astype(np.float32) for name, column in columns.items()}
