"""The expected time and memory of a run, from a timed pilot on a few of its pairs."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter, process_time, thread_time
from typing import NamedTuple

import numpy as np

from permscreen.execution.context import RunContext
from permscreen.execution.executor import TaskExecutor
from permscreen.execution.memory import MIN_RESPONSE_BYTES, estimate_unlisted_pair_bytes
from permscreen.execution.partition import find_span_bounds, select_shard_pairs
from permscreen.execution.progress import format_duration
from permscreen.execution.resources import format_size
from permscreen.execution.worker import create_effect_estimator, create_improvement_estimator
from permscreen.kernels.losses import create_permutation_state
from permscreen.screen.analysis import Ints, Response
from permscreen.screen.methods import create_method
from permscreen.screen.methods.base import PairwiseMethod
from permscreen.screen.methods.centered import CenteredScoreTest
from permscreen.screen.status import Status
from permscreen.screen.stopping import StoppingRule

PILOT_RESPONSES = 15
PILOT_SECONDS = 1.0
MAX_PILOT_PAIRS = 100
MAX_PILOT_DRAWS = 1024
MEASURABLE_SECONDS = 0.02
# No pilot can measure these, so they are those of a typical screen.
HIT_FRACTION = 0.02
VISITS_PER_RESPONSE = 2
FULL_READ_FACTOR = 1.5
"""The time to read all responses, relative to reading a few."""
TARGET_TEST_FACTOR = 1.8
"""The time of the draws with the target test, relative to that of the pairs alone."""
START_SECONDS = 1.2
REPORT_SECONDS = 1.2
TABLE_SECONDS_PER_PAIR = 3e-6
BYTES_PER_COUNT = 4
MAX_QUICK_PAIRS = 2_000_000
"""A run with a compiled method and fewer pairs ends before an estimate would be of use."""
MIN_LOGGED_SECONDS = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CostEstimate:
    seconds: float
    memory: int
    jobs: int

    def __str__(self) -> str:
        cores = f"{self.jobs} core{'s' * (self.jobs > 1)}"
        duration = format_duration(self.seconds)
        return f"A run should take about {duration} on {cores}, and {format_size(self.memory)} of memory."


class StepCosts(NamedTuple):
    """CPU seconds for one visit of a response, and for one pair."""

    visit: float
    observation: float
    draws: float
    tail: float
    improvement: float


def estimate_run_cost(context: RunContext) -> CostEstimate:
    """Return the cost of a whole run. It reads a few responses, which for a CSR file is one pass over it."""
    planning_seconds = perf_counter() - context.start_time
    plan = context.plan
    pair_indices = select_shard_pairs(plan.pairs)
    scale = 1 + plan.design.unlisted_pair_count / len(plan.pairs)
    with TaskExecutor(context, context.settings, len(pair_indices), context.work_directory) as executor:
        samples = _sample_responses(executor, pair_indices)
        read_seconds = _measure_seconds(executor.load_responses, np.concatenate(samples), clock=process_time)
        nonzero_count = np.mean([np.count_nonzero(_read_response(executor, pairs).y) for pairs in samples])
        testing_seconds = FULL_READ_FACTOR * read_seconds + scale * _estimate_testing_seconds(executor, pair_indices)
        analysis = plan.subsets[plan.pairs.subset_index[pair_indices[0]]].analysis
        setup_seconds = len(plan.subsets) * _measure_seconds(create_method, analysis, context.settings)
    budget = executor.budget
    response_count = np.count_nonzero(np.bincount(plan.pairs.response_index[pair_indices]))
    response_bytes = min(int(scale * nonzero_count * response_count * BYTES_PER_COUNT), budget.response_bytes)
    writing_seconds = scale * len(plan.pairs) * TABLE_SECONDS_PER_PAIR + REPORT_SECONDS * context.config.report
    seconds = START_SECONDS + planning_seconds + setup_seconds + testing_seconds / budget.jobs + writing_seconds
    memory = budget.required_bytes - MIN_RESPONSE_BYTES + response_bytes + estimate_unlisted_pair_bytes(context)
    return CostEstimate(seconds, memory, budget.jobs)


def log_time_estimate(executor: TaskExecutor, pair_indices: Ints) -> None:
    """Log how long a slow job will take."""
    if not log.isEnabledFor(logging.INFO):
        return
    subset_index = int(executor.context.plan.pairs.subset_index[pair_indices[0]])
    method = executor.worker.get_estimator(create_method, subset_index)
    if len(pair_indices) > MAX_QUICK_PAIRS or method.holds_gil or isinstance(method, PairwiseMethod):
        executor.load_responses(pair_indices)
        seconds = _estimate_testing_seconds(executor, pair_indices) / executor.worker_count
        if seconds > MIN_LOGGED_SECONDS:
            log.info(f"Testing {len(pair_indices):,} pairs should take about {format_duration(seconds)}.")


def predict_horizon(stopping: StoppingRule, pair_count: int) -> int:
    """Return t* if `HIT_FRACTION` of the pairs are discoveries."""
    if not stopping.losses:
        return stopping.max_draws
    discovery_fraction = max(HIT_FRACTION, 1 / pair_count)
    return int(min(stopping.sides * stopping.losses / (stopping.fdr * discovery_fraction), stopping.max_draws))


def predict_draw_count(stopping: StoppingRule, pair_count: int) -> float:
    """Return the draws of all pairs. The discoveries take h·m/q between them; a null pair takes h·(1 + ln(t*/h))."""
    horizon = predict_horizon(stopping, pair_count)
    if not stopping.losses:
        return pair_count * horizon
    losses = stopping.sides * stopping.losses
    null_draws = losses * (1 + math.log(max(horizon / losses, 1)))
    return pair_count * min(HIT_FRACTION * horizon + null_draws, stopping.max_draws)


def _estimate_testing_seconds(executor: TaskExecutor, pair_indices: Ints) -> float:
    pairs = executor.context.plan.pairs
    samples = _sample_responses(executor, pair_indices)
    _measure_costs(executor, samples[0][:1], 1, new_draw_fraction=1.0, max_draws=1)  # loads the kernels
    # A method may keep a target's draws for its other responses, so only some of the draws are new.
    exposure_count = np.count_nonzero(np.bincount(pairs.exposure_index[pair_indices]))
    new_draw_fraction = min(VISITS_PER_RESPONSE * exposure_count / len(pair_indices), 1)
    measurements = []
    start_time = thread_time()
    for sample in samples:
        measurements.append(_measure_costs(executor, sample, len(pair_indices), new_draw_fraction, MAX_PILOT_DRAWS))
        if thread_time() - start_time > PILOT_SECONDS:
            break
    costs = StepCosts(*np.mean(measurements, axis=0))
    tail_fraction = HIT_FRACTION if executor.worker.stopping.max_draws else 1
    improvement_fraction = {"none": 0, "significant": HIT_FRACTION, "all": 1}[executor.settings.improvement.pairs]
    pair_seconds = (
        costs.observation + costs.draws + tail_fraction * costs.tail + improvement_fraction * costs.improvement
    )
    visit_count = VISITS_PER_RESPONSE * (len(find_span_bounds(pairs, pair_indices)) - 1)
    return visit_count * costs.visit + len(pair_indices) * pair_seconds


def _sample_responses(executor: TaskExecutor, pair_indices: Ints) -> list[Ints]:
    """Return the pairs of each of a few responses."""
    bounds = find_span_bounds(executor.context.plan.pairs, pair_indices)
    spans = np.random.default_rng(0).permutation(len(bounds) - 1)[:PILOT_RESPONSES]
    return [pair_indices[bounds[span] : bounds[span + 1]] for span in spans]


def _read_response(executor: TaskExecutor, pairs: Ints) -> Response:
    [(_, spans)] = executor.split_pairs(pairs[:1])
    return Response(spans[0].name, next(executor.iter_responses(spans)))


def _measure_costs(
    executor: TaskExecutor, pairs: Ints, pair_count: int, new_draw_fraction: float, max_draws: int
) -> StepCosts:
    """Time the `pairs` of one response, on as few pairs and draws as can be measured."""
    plan = executor.context.plan
    worker = executor.worker
    subset_index = int(plan.pairs.subset_index[pairs[0]])
    method = worker.get_estimator(create_method, subset_index)
    effects = worker.get_estimator(create_effect_estimator, subset_index)

    def run_test(exposures: Ints, limit: int, max_losses: int = 0) -> Ints:
        state = create_permutation_state(len(exposures), max_losses)
        method.run_permutations(response, exposures, state, limit)
        return exposures[state.status == Status.TESTED]

    start_time = thread_time()
    response = _read_response(executor, pairs)
    exposures = np.random.default_rng(0).permutation(plan.pairs.exposure_index[pairs])
    effects.estimate_effects(response, run_test(exposures[:1], 0))
    visit_seconds = thread_time() - start_time
    single_seconds = _measure_seconds(run_test, exposures[:1], 0)
    is_centered = isinstance(method, CenteredScoreTest)
    if not is_centered:  # the centered test is fast, and shares work between all pairs of a response
        exposures = exposures[: int(np.clip(MEASURABLE_SECONDS / (4 * single_seconds + 1e-9), 1, MAX_PILOT_PAIRS))]
    exposures = np.sort(exposures)
    tested = run_test(exposures, 0)
    if not len(tested):
        return StepCosts(visit_seconds, 0, 0, 0, 0)
    observation_seconds = _measure_seconds(run_test, exposures, 0)

    if is_centered:  # its draws get cheaper with their number, so it is timed up to the horizon
        horizon = min(predict_horizon(worker.stopping, pair_count), max_draws**2)
        draw_seconds = _measure_seconds(run_test, exposures, horizon, worker.stopping.losses)
        if horizon and not worker.stopping.losses:  # without early stopping, every draw past the timed ones is made
            draw_seconds *= worker.stopping.max_draws / horizon
        draw_seconds *= TARGET_TEST_FACTOR if plan.multiple_testing.is_target_tested.any() else 1
    else:
        limit = min(getattr(method, "block_size", MAX_PILOT_DRAWS // 4), worker.stopping.max_draws, max_draws)
        draw_seconds = predict_draw_count(worker.stopping, pair_count) / pair_count
        draw_seconds *= _measure_draw(
            lambda limit: _measure_seconds(run_test, exposures, limit) - observation_seconds,
            limit,
            max_draws,
            new_draw_fraction,
        )

    refined = tested[:2]
    improvement_seconds = 0.0
    if executor.settings.improvement.pairs != "none" and pairs[0] < plan.pairs.main_rows.stop:
        improvement = worker.get_estimator(create_improvement_estimator, subset_index)
        improvement_seconds = _measure_seconds(improvement.estimate_pairs, response, refined)
    return StepCosts(
        visit=max(visit_seconds - single_seconds, 0),
        observation=(observation_seconds + _measure_seconds(effects.estimate_effects, response, tested))
        / len(exposures),
        draws=draw_seconds / len(exposures),
        tail=_measure_seconds(method.estimate_tail_p_values, response, refined) / len(refined),
        improvement=improvement_seconds / len(refined),
    )


def _measure_draw(measure: Callable[[int], float], limit: int, max_draws: int, new_draw_fraction: float) -> float:
    """Return the seconds of one draw. `measure(limit)` times that many; a second call reuses cached draws."""
    if not limit:
        return 0.0
    while (new_seconds := measure(limit)) < MEASURABLE_SECONDS and limit < max_draws:
        limit *= 4
    cached_seconds = new_seconds if new_draw_fraction == 1 else measure(limit)
    return max(new_draw_fraction * new_seconds + (1 - new_draw_fraction) * cached_seconds, 0) / limit


def _measure_seconds(
    function: Callable[..., object], *arguments: object, clock: Callable[[], float] = thread_time
) -> float:
    start_time = clock()
    function(*arguments)
    return clock() - start_time
