"""The saddlepoint approximation to P(N ≥ t·√V) for a binary X.

Newton's method finds the tilt whose mean lies on the boundary N = t·√V and whose half-plane is tangent there. The tail
is then Barndorff-Nielsen's Φ(−w − log(u/w)/w), where w²/2 is the rate at that point, and u is λ·SD(G) corrected for
the curvature of the boundary.
"""

import math

import numpy as np

from permscreen.kernels.jit import jit_allocating, jit_no_alloc
from permscreen.kernels.tail_problem import DRAWN_COUNT, FIRST_SAMPLE, SAMPLE_COUNT, SCORE, SLOPE, TailProblem
from permscreen.kernels.tilt import Tilt, compute_gain_variance, compute_tilted_moments, make_tilt

DEEP_RATE = 21.0
"""Above this rate the tail is below about 1e-10, and only ranks hits."""
MIN_DRAWN_COUNT = 12
MAX_ITERATIONS = 16
MAX_STRENGTH_FACTOR = 2.0
MAX_LOG_VARIANCE_STEP = 1.0
STRENGTH_TOLERANCE = 0.1
LOG_VARIANCE_TOLERANCE = 0.12
"""The last Newton step, which is applied to the rate by a quadratic model, is within these two relative changes."""
MIN_CURVATURE_FACTOR = 0.25
"""Below this the rate is so flat along the boundary that no single point describes the tail."""
MIN_ROOT = 1.0
MIN_ROOT_RATIO = 0.55
MIN_DEEP_ROOT_RATIO = 0.2
"""The smallest w and u/w. A small ratio means that the tilt is near the most extreme permutation."""
MAX_VARIANCE_RATIO = 2.5
"""The boundary can have a second mode if V grows by this factor from its mean to the saddlepoint, or from there to
its observed value: large residuals then reach the threshold both by their presence and by their absence."""
MAX_IGNORED_SPAN = 0.4
"""A lattice with this span in λ·G changes a tail by at most 1.22 times."""
MIN_SMOOTHING = 0.1
"""Noise with this variance, in squared spans, hides a lattice: it damps its first harmonic to 0.14."""
MAX_TIE_FRACTION = 0.05
MIN_LATTICE_SAMPLES = 256
"""The lattice check reads at least this many samples before it can stop early."""


@jit_no_alloc
def _is_lattice(problem: TailProblem, tilt: Tilt) -> bool:
    """Return whether λ·G is so discrete that a continuous approximation fails, as for a sparse gene.

    The span is the gap in gain between samples with positive and negative scores. Ties, or little variance within
    those two classes, make a lattice. `problem.odds` must belong to `tilt`.
    """
    score = problem.terms[SCORE]
    slope = problem.terms[SLOPE]
    within_variance = 0.0
    gap_total = 0.0
    gap_weight = 0.0
    tie_count = 0
    stop = 0
    for index in range(len(problem.blocks)):
        block = problem.blocks[index]
        start = block[FIRST_SAMPLE]
        stop = start + block[SAMPLE_COUNT]
        weight = 0.0
        total = 0.0
        squares = 0.0
        positive_weight = 0.0
        positive_total = 0.0
        for i in range(start, stop):
            gain = tilt.strength * (score[i] - tilt.slope * slope[i])
            odds = problem.odds[i]
            weight += odds
            total += odds * gain
            squares += odds * gain * gain
            positive_weight += odds * (score[i] > 0)
            positive_total += odds * gain * (score[i] > 0)
            tie_count += i > start and score[i] == score[i - 1]
        fraction = positive_weight / weight
        mixing = fraction * (1 - fraction)
        gap = abs(positive_total - fraction * total) / weight / mixing if mixing > 0 else 0.0
        multiplicity = block[DRAWN_COUNT] * (1 - block[DRAWN_COUNT] / block[SAMPLE_COUNT])
        within_variance += multiplicity * (squares / weight - (total / weight) ** 2 - mixing * gap * gap)
        gap_total += multiplicity * mixing * gap
        gap_weight += multiplicity * mixing
        if stop >= MIN_LATTICE_SAMPLES and gap_weight > 1 and within_variance > (gap_total / gap_weight) ** 2:
            break
    span = gap_total / gap_weight
    is_smooth = within_variance > MIN_SMOOTHING * span * span and tie_count < MAX_TIE_FRACTION * stop
    return not (span < MAX_IGNORED_SPAN or is_smooth)


@jit_allocating
def approximate_tail(problem: TailProblem, threshold: float, observed_variance: float) -> float:
    """Return P(N ≥ `threshold`·√V), or NaN where the approximation is unreliable. It can underflow to 0."""
    drawn_count = 0
    for index in range(len(problem.blocks)):
        drawn_count += problem.blocks[index, DRAWN_COUNT]
    if drawn_count < MIN_DRAWN_COUNT or not threshold > 0:
        return np.nan
    tilt = make_tilt(threshold / math.sqrt(observed_variance), threshold, observed_variance)
    if observed_variance > problem.mean_variance:
        tilt = make_tilt(threshold / math.sqrt(problem.mean_variance), threshold, problem.mean_variance)
    for _ in range(MAX_ITERATIONS):
        moments = compute_tilted_moments(problem, tilt)
        variance = moments.mean_variance
        if not variance > 0:
            break
        # Solve N = t·√V and V = V₀ for λ and log V₀. The tilt's coefficient of V has the derivative λ·c/2 in log V₀.
        boundary_slope = threshold / (2 * math.sqrt(variance))
        boundary_error = moments.mean_score - threshold * math.sqrt(variance)
        tangent_error = math.log(variance / tilt.tangent_variance)
        coefficient_slope = tilt.strength * tilt.slope / 2
        variance_by_strength = moments.score_variance - tilt.slope * moments.variance_variance
        boundary_by_strength = moments.score_score - tilt.slope * moments.score_variance
        boundary_by_strength -= boundary_slope * variance_by_strength
        boundary_by_tangent = coefficient_slope * (moments.score_variance - boundary_slope * moments.variance_variance)
        tangent_by_strength = variance_by_strength / variance
        tangent_by_tangent = coefficient_slope * moments.variance_variance / variance - 1
        curvature_factor = boundary_by_tangent * tangent_by_strength / boundary_by_strength - tangent_by_tangent
        tangent_step = tangent_error - tangent_by_strength * boundary_error / boundary_by_strength
        tangent_step /= max(curvature_factor, MIN_CURVATURE_FACTOR)
        tangent_step = min(max(tangent_step, -MAX_LOG_VARIANCE_STEP), MAX_LOG_VARIANCE_STEP)
        strength_step = -(boundary_error + boundary_by_tangent * tangent_step) / boundary_by_strength
        strength_factor = min(max(1 + strength_step / tilt.strength, 1 / MAX_STRENGTH_FACTOR), MAX_STRENGTH_FACTOR)
        next_tilt = make_tilt(
            tilt.strength * strength_factor, threshold, tilt.tangent_variance * math.exp(tangent_step)
        )
        if abs(strength_factor - 1) < STRENGTH_TOLERANCE and abs(tangent_step) < LOG_VARIANCE_TOLERANCE:
            # The rate of the next tangent half-plane: its Chernoff bound, by the quadratic model around this tilt.
            bound = threshold * math.sqrt(next_tilt.tangent_variance) / 2
            score_change = next_tilt.strength - tilt.strength
            variance_change = tilt.strength * tilt.slope - next_tilt.strength * next_tilt.slope
            rate = next_tilt.strength * bound - moments.log_normalizer
            rate -= score_change * (moments.mean_score + score_change * moments.score_score / 2)
            rate -= variance_change * (variance + variance_change * moments.variance_variance / 2)
            rate -= score_change * variance_change * moments.score_variance
            root = math.sqrt(2 * max(rate, 0.0))
            scaled_sd = tilt.strength * math.sqrt(compute_gain_variance(moments, tilt.slope) * curvature_factor)
            is_regular = root > MIN_ROOT
            is_regular &= scaled_sd > (MIN_ROOT_RATIO if rate < DEEP_RATE else MIN_DEEP_ROOT_RATIO) * root
            is_regular &= max(variance / problem.mean_variance, observed_variance / variance) < MAX_VARIANCE_RATIO
            if not is_regular or (
                rate < DEEP_RATE and (curvature_factor < MIN_CURVATURE_FACTOR or _is_lattice(problem, tilt))
            ):
                break
            return math.erfc((root + math.log(scaled_sd / root) / root) / math.sqrt(2)) / 2
        tilt = next_tilt
    return np.nan
