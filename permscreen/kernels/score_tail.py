"""Tail p-values of the score statistic whose residual of X is refitted in each permutation (Algorithm 2)."""

import math

import numpy as np

from permscreen.kernels.draws import allocate_picks, create_shuffler, draw_permutations
from permscreen.kernels.jit import jit_allocating
from permscreen.kernels.losses import ABSOLUTE, BOTH, LEFT
from permscreen.kernels.pairs import Pair
from permscreen.kernels.score_gradient import linearize_statistic
from permscreen.kernels.score_statistic import (
    ScoreStatistic,
    evaluate_observed,
    evaluate_permutations,
    get_lane_variance,
)
from permscreen.kernels.tail import (
    MAX_RANKING_TAIL,
    MIN_P_VALUE,
    compute_variance_range,
    convert_threshold,
    relax_threshold,
    sample_tail,
)
from permscreen.kernels.tail_problem import build_tail_problem
from permscreen.kernels.vectors import LANES

MAX_VARIANCE_RATIO = 2.25
"""If the observed V exceeds a typical one by this factor, a linearization at one does not describe the other."""


@jit_allocating
def _draw_typical_permutation(statistic: ScoreStatistic, pair: Pair, key: np.uint64) -> Pair:
    """Return the permutation of `pair` with the median V among `LANES` uniform ones."""
    width = statistic.rows.shape[1]
    workspace = statistic.workspace[0]
    picks = allocate_picks(1, len(pair.treated))
    draw_permutations(create_shuffler(pair.strata), key, 0, width, picks[0])
    evaluate_permutations(statistic, picks, np.empty(LANES))
    median_lane = 0
    for lane in range(LANES):
        rank = 0
        for other in range(LANES):
            rank += (get_lane_variance(workspace, other), other) < (get_lane_variance(workspace, lane), lane)
        if rank == LANES // 2:
            median_lane = lane
    treated = np.empty(len(pair.treated), np.int64)
    for slot in range(len(treated)):
        treated[slot] = picks[0, slot, median_lane] // width
    return Pair(pair.strata, treated, pair.doses, pair.extra)


@jit_allocating
def sample_tail_probability(
    statistic: ScoreStatistic, pair: Pair, side: int, key: np.uint64, has_doses: bool | None, null_scale: float
) -> float:
    """Return the p-value that unlimited permutations would give, or NaN if no estimate is reliable.

    Parameters
    ----------
    statistic : ScoreStatistic
    pair : Pair
    side : int
        A value of `losses.SIDES`. `BOTH` doubles the smaller tail.
    key : uint64
        The exposure's random stream.
    has_doses : True or None
        None for a binary X, which omits the code for doses from compilation.
    null_scale : float
        Divides the observed T, unless that would lower the p-value.
    """
    doses = np.empty(len(pair.doses))
    for slot in range(len(doses)):
        doses[slot] = statistic.weights[slot, 0]
    typical_pair = _draw_typical_permutation(statistic, pair, ~key)
    evaluate_observed(statistic, typical_pair)
    typical_variance = get_lane_variance(statistic.workspace[0], 0)
    typical_terms = linearize_statistic(statistic, typical_pair, has_doses)
    observed = evaluate_observed(statistic, pair)
    observed_variance = get_lane_variance(statistic.workspace[0], 0)
    observed_terms = linearize_statistic(statistic, pair, has_doses)

    direction = -1 if side == LEFT or (side == ABSOLUTE and observed < 0) else 1
    if side == BOTH:  # T is not centered on 0 if the strata predict both X and the residuals.
        problem = build_tail_problem(pair.strata, typical_terms, doses, direction, has_doses)
        center = problem.mean_score / math.sqrt(problem.mean_variance)
        direction = 1 if convert_threshold(observed, statistic.inverse_n) > center else -1
    bound = relax_threshold(min(direction * observed, direction * observed / null_scale))
    threshold = convert_threshold(bound, statistic.inverse_n)
    total = 0.0
    for is_opposite_tail in range(2 if side == ABSOLUTE else 1):
        tail = np.nan
        for start in range(2 if observed_variance > MAX_VARIANCE_RATIO * typical_variance else 1):
            problem = build_tail_problem(
                pair.strata, typical_terms if start else observed_terms, doses, direction, has_doses
            )
            variance = typical_variance if start else observed_variance
            variance_range = compute_variance_range(problem, variance)
            for _ in range(2):
                estimate = sample_tail(problem, threshold, variance_range, ~key, statistic, direction, bound, has_doses)
                if not np.isnan(estimate):
                    break
                # Far from its origin, the linearized V can show a mode that T lacks, and draw all tilts to it.
                variance_range = (variance / MAX_VARIANCE_RATIO, variance * MAX_VARIANCE_RATIO)
            tail = estimate if np.isnan(tail) or estimate > tail else tail
        if np.isnan(tail) and is_opposite_tail and total < MAX_RANKING_TAIL:
            tail = total  # No permutation may reach −T if T is near its maximum. Such a p-value only ranks hits.
        total += 2 * tail if side == BOTH else tail
        direction = -direction
    return np.nan if np.isnan(total) else min(max(total, MIN_P_VALUE), 1.0)
