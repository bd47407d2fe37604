"""Exponential tilting of the permutations of a binary X.

A tilt weights each permutation by exp(λ·G), with the gain G = N − c·V. For c = t / 2√V₀, the half-plane
G ≥ t·√V₀ / 2 is tangent to the event N ≥ t·√V at V = V₀. The tilted treated set of a block has a probability
proportional to the product of its samples' odds, so its normalizing constant is an elementary symmetric polynomial.
"""

import math
from typing import NamedTuple

import numpy as np

from permscreen.kernels.algebra import Floats
from permscreen.kernels.families import exp
from permscreen.kernels.jit import jit_allocating, jit_inline, jit_no_alloc, jit_optimized
from permscreen.kernels.tail_problem import (
    DRAWN_COUNT,
    FIRST_SAMPLE,
    MAX_BLOCK_SLOTS,
    MAX_SMALL_PAIR_BLOCK_SLOTS,
    SAMPLE_COUNT,
    SCORE,
    SLOPE,
    TailProblem,
)
from permscreen.kernels.vectors import WIDE_LANES, Vector, fill_vector, fma, load_vector, store_vector

MAX_LOG_PRODUCT = 480.0
"""The largest absolute log product of a small set's odds. It leaves room in a float64 for the number of sets."""
MAX_LOG_ODDS = 100.0
"""The same for one sample of a large set."""
DIFFERENCE_STEP = 1e-3
"""The step of the finite differences, in units of 1 / √V₀ for N and 1 / V₀ for V."""
SCORE_DIRECTIONS = np.array([0.0, 1.0, -1.0, 0.0, 0.0, 1.0, -1.0, 0.0])
VARIANCE_DIRECTIONS = np.array([0.0, 0.0, 0.0, 1.0, -1.0, 1.0, -1.0, 0.0])
"""Each vector lane evaluates the generating function one step from the tilt, in these directions."""


class Tilt(NamedTuple):
    """The weight exp(strength·(N − slope·V))."""

    strength: float
    slope: float
    tangent_variance: float
    """V₀."""


class TiltedMoments(NamedTuple):
    """The cumulant generating function of (N, V) at a tilt, with its derivatives."""

    log_normalizer: float
    """log E[exp(λ·G)] over all permutations."""
    mean_score: float
    mean_variance: float
    score_score: float
    score_variance: float
    variance_variance: float
    """The last three are the tilted covariances of N and V."""


@jit_inline
def make_tilt(strength: float, threshold: float, tangent_variance: float) -> Tilt:
    """Return the tilt toward the tangent of N = `threshold`·√V at V = `tangent_variance`."""
    return Tilt(strength, threshold / (2 * math.sqrt(tangent_variance)), tangent_variance)


@jit_inline
def compute_gain_variance(moments: TiltedMoments, slope: float) -> float:
    """Return the tilted variance of N − `slope`·V."""
    return moments.score_score - slope * (2 * moments.score_variance - slope * moments.variance_variance)


@jit_no_alloc
def _find_large_set_reference(gains: Floats, drawn_count: int) -> float:
    """Return a value near the largest `drawn_count` of `gains`, whose subtraction keeps products of odds in range."""
    reference = -np.inf
    while True:
        total = 0.0
        count = 0
        for gain in gains:
            total += gain if gain > reference else 0.0
            count += gain > reference
        if count < drawn_count or not total / count > reference:
            return reference + math.log(len(gains) / drawn_count)
        reference = total / count


@jit_no_alloc
def _find_order_statistic(gains: Floats, rank: int) -> float:
    """Return the `rank`-th largest of `gains`."""
    value = np.inf
    count = 0
    for _ in range(rank):
        limit = value
        value = -np.inf
        for gain in gains:
            value = max(value, gain) if gain < limit else value
        for gain in gains:
            count += gain == value
        if count >= rank:
            break
    return value


@jit_inline
def _rescale_gains(gains: Floats, drawn_count: int) -> float:
    """Shift and clip `gains` so that products of odds stay in range. Return what that removes from a set's total.

    Clipping affects only samples that are almost never drawn, or almost always.
    """
    excess = 0.0
    if drawn_count > MAX_BLOCK_SLOTS:
        limit = MAX_LOG_ODDS
        reference = _find_large_set_reference(gains, drawn_count)
    else:
        limit = MAX_LOG_PRODUCT / drawn_count
        reference = -np.inf
        for gain in gains:
            reference = max(reference, gain)
        close_count = 0
        for i in range(len(gains) if drawn_count > 1 else 0):
            close_count += gains[i] > reference - limit
        if drawn_count > 1 and close_count < drawn_count:
            reference = _find_order_statistic(gains, drawn_count)
            for i in range(len(gains)):
                excess += max(gains[i] - reference - limit, 0.0)
                gains[i] = min(gains[i], reference + limit)
        else:
            reference -= limit
    for i in range(len(gains)):
        gains[i] = max(gains[i] - reference, -limit)
    return drawn_count * reference + excess


@jit_optimized
def compute_odds(problem: TailProblem, tilt: Tilt) -> float:
    """Write each sample's odds to `problem.odds`, and return the log of the factor that their scaling omits."""
    odds = problem.odds
    score = problem.terms[SCORE]
    slope = problem.terms[SLOPE]
    for i in range(len(odds)):
        odds[i] = tilt.strength * (score[i] - tilt.slope * slope[i])
    log_factor = tilt.strength * (problem.score_offset - tilt.slope * problem.variance_offset)
    for index in range(len(problem.blocks)):
        block = problem.blocks[index]
        gains = odds[block[FIRST_SAMPLE] : block[FIRST_SAMPLE] + block[SAMPLE_COUNT]]
        if block[DRAWN_COUNT]:
            log_factor += _rescale_gains(gains, block[DRAWN_COUNT])
    for i in range(len(odds)):
        odds[i] = exp(odds[i])
    return log_factor


@jit_inline
def _perturb_odds(problem: TailProblem, sample: np.uint64, score_steps: Vector, variance_steps: Vector) -> Vector:
    """Return a sample's odds in each lane, to second order in the step."""
    change = fma(score_steps, problem.terms[SCORE, sample], variance_steps * problem.terms[SLOPE, sample])
    return fma(change, fma(change, 0.5, 1.0), 1.0) * problem.odds[sample]


@jit_optimized
def _sum_set_products(problem: TailProblem, score_step: float, variance_step: float, sums: Floats) -> float:
    """Return the log of the mean product of a treated set's odds.

    `sums` is a buffer of one vector for each drawn sample, and one more. Its first vector receives each lane's mean
    relative to lane 0.
    """
    score_steps = load_vector(SCORE_DIRECTIONS, 0) * score_step
    variance_steps = load_vector(VARIANCE_DIRECTIONS, 0) * variance_step
    zeros = fill_vector(sums, 0.0)
    ratios = fill_vector(sums, 1.0)
    log_mean = 0.0
    for index in range(len(problem.blocks)):
        start = problem.blocks[index, FIRST_SAMPLE]
        sample_count = problem.blocks[index, SAMPLE_COUNT]
        drawn_count = problem.blocks[index, DRAWN_COUNT]
        if drawn_count == 0:
            continue
        # Vector j holds the total odds of the sets of j samples so far. That of single samples stays in a register.
        singles = zeros
        for j in range(2, drawn_count + 1):
            store_vector(sums, j * WIDE_LANES, zeros)
        for i in range(sample_count):
            odds = _perturb_odds(problem, np.uint64(start + i), score_steps, variance_steps)
            smaller = singles
            for j in range(2, min(drawn_count, i + 1) + 1):
                previous = load_vector(sums, j * WIDE_LANES)
                store_vector(sums, j * WIDE_LANES, fma(odds, smaller, previous))
                smaller = previous
            singles += odds
        store_vector(sums, WIDE_LANES, singles)
        total = sums[np.uint64(drawn_count * WIDE_LANES)]
        ratios *= load_vector(sums, drawn_count * WIDE_LANES) * (1 / total)
        set_count = 1.0
        for j in range(drawn_count):
            set_count *= (sample_count - j) / (j + 1)
        log_mean += math.log(total / set_count)
    store_vector(sums, 0, ratios)
    return log_mean


@jit_allocating
def compute_tilted_moments(problem: TailProblem, tilt: Tilt) -> TiltedMoments:
    """Return the exact moments of (N, V) under `tilt`, by central differences. Also fills `problem.odds`."""
    score_step = DIFFERENCE_STEP / math.sqrt(tilt.tangent_variance)
    variance_step = DIFFERENCE_STEP / tilt.tangent_variance
    lanes = np.empty((MAX_SMALL_PAIR_BLOCK_SLOTS + 2) * WIDE_LANES)
    log_normalizer = compute_odds(problem, tilt) + _sum_set_products(problem, score_step, variance_step, lanes)
    for lane in range(WIDE_LANES):
        lanes[lane] = math.log(lanes[lane])
    score_difference = lanes[1] + lanes[2]
    variance_difference = lanes[3] + lanes[4]
    return TiltedMoments(
        log_normalizer,
        problem.score_offset + (lanes[1] - lanes[2]) / (2 * score_step),
        problem.variance_offset + (lanes[3] - lanes[4]) / (2 * variance_step),
        score_difference / score_step**2,
        (lanes[5] + lanes[6] - score_difference - variance_difference) / (2 * score_step * variance_step),
        variance_difference / variance_step**2,
    )
