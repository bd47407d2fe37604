"""A mixture of tilts that covers the event N ≥ t·√V.

With few treated samples or heavy-tailed residuals, very different values of V contribute to the event. The range of V
is therefore split into intervals. The half-plane through the ends of an interval's boundary contains its part of the
event, and so has a Chernoff bound on that part. Branch and bound refines the intervals whose bounds are largest.
"""

import math

import numpy as np

from permscreen.kernels.algebra import Floats
from permscreen.kernels.dose_tilt import DoseTilt, apply_dose_tilt
from permscreen.kernels.jit import jit_allocating, jit_no_alloc
from permscreen.kernels.tail_problem import TailProblem
from permscreen.kernels.tilt import Tilt, compute_gain_variance, compute_tilted_moments

STRENGTH, GAIN_SLOPE, TANGENT_VARIANCE, LOG_NORMALIZER, RATE, SCALED_SD = range(6)
"""The columns of a table of tilts: the fields of `Tilt`, log E[exp(λ·G)], −log of the Chernoff bound, and λ·SD(G)."""
HALF_WIDTH, NEXT_STRENGTH, LOWER_STRENGTH, UPPER_STRENGTH, REMAINING_ITERATIONS, IS_FINAL = range(6, 12)
"""The columns of the search: half of the interval's width in log V, and the state of Newton's method for λ."""
MAX_RATE_EXCESS = 4.0
"""An interval is negligible if its rate exceeds the smallest final one by this much."""
MAX_RATE = 720.0
"""Beyond this, the bound underflows."""
INITIAL_INTERVAL_COUNT = 4
MAX_INTERVAL_COUNT = 64
MAX_ITERATIONS = 14
MEAN_TOLERANCE = 0.5
"""The distance from a tilt's mean to its half-plane, in standard deviations."""
MAX_STRENGTH_FACTOR = 3.0
MAX_GAP = 0.6
"""The largest distance between a final half-plane and the boundary, in λ·G."""
MAX_HALF_WIDTH = 0.7
MIN_HALF_WIDTH = 0.02
MAX_INITIAL_THRESHOLD = 8.0


@jit_allocating
def compute_gain_moments(
    problem: TailProblem, tilt: Tilt, doses: DoseTilt, has_doses: bool | None
) -> tuple[float, float, float]:
    """Prepare draws from `tilt`, and return its log normalizer, and the mean and the variance of G."""
    if has_doses is not None:
        return apply_dose_tilt(problem, tilt, doses)
    moments = compute_tilted_moments(problem, tilt)
    mean_gain = moments.mean_score - tilt.slope * moments.mean_variance
    return moments.log_normalizer, mean_gain, compute_gain_variance(moments, tilt.slope)


@jit_no_alloc
def _initialize_interval(row: Floats, threshold: float, variance: float, half_width: float, strength: float) -> None:
    """Set `row` to the untilted state of the interval around `variance`, with `strength` as the first guess."""
    for column in range(len(row)):
        row[column] = 0.0
    row[GAIN_SLOPE] = min(threshold, threshold / math.cosh(half_width / 2)) / (2 * math.sqrt(variance))
    row[TANGENT_VARIANCE] = variance
    row[HALF_WIDTH] = half_width
    row[NEXT_STRENGTH] = strength
    row[UPPER_STRENGTH] = np.inf
    row[REMAINING_ITERATIONS] = MAX_ITERATIONS


@jit_allocating
def _improve_strength(problem: TailProblem, doses: DoseTilt, has_doses: bool | None, row: Floats) -> None:
    """Take one safeguarded Newton step toward the λ that puts the tilted mean of G on the half-plane of `row`."""
    bound = row[GAIN_SLOPE] * row[TANGENT_VARIANCE]
    if problem.mean_score - row[GAIN_SLOPE] * problem.mean_variance >= bound:
        row[REMAINING_ITERATIONS] = 0
        return
    strength = row[NEXT_STRENGTH]
    tilt = Tilt(strength, row[GAIN_SLOPE], row[TANGENT_VARIANCE])
    log_normalizer, mean_gain, gain_variance = compute_gain_moments(problem, tilt, doses, has_doses)
    rate = strength * bound - log_normalizer
    gain_sd = math.sqrt(max(gain_variance, 0.0))
    deficit = bound - mean_gain
    row[REMAINING_ITERATIONS] -= 1
    if rate > row[RATE]:
        row[STRENGTH] = strength
        row[LOG_NORMALIZER] = log_normalizer
        row[RATE] = rate
        row[SCALED_SD] = strength * gain_sd
        row[LOWER_STRENGTH if deficit > 0 else UPPER_STRENGTH] = strength
        if abs(deficit) <= MEAN_TOLERANCE * gain_sd:
            row[REMAINING_ITERATIONS] = 0
    else:  # The rate is concave in λ, so its maximum is on the side of the best value so far.
        row[LOWER_STRENGTH if strength < row[STRENGTH] else UPPER_STRENGTH] = strength
    strength = min(strength + deficit / (gain_sd * gain_sd), MAX_STRENGTH_FACTOR * strength)
    if not row[LOWER_STRENGTH] < strength < row[UPPER_STRENGTH]:
        upper = min(row[UPPER_STRENGTH], MAX_STRENGTH_FACTOR * row[NEXT_STRENGTH])
        strength = max(math.sqrt(row[LOWER_STRENGTH] * upper), upper / MAX_STRENGTH_FACTOR)
    row[NEXT_STRENGTH] = strength


@jit_allocating
def find_tilts(
    problem: TailProblem, threshold: float, variance_range: tuple[float, float], doses: DoseTilt, has_doses: bool | None
) -> Floats:
    """Return a table with the tilt of each interval of V. Those with a negligible bound are not optimized.

    Parameters
    ----------
    problem : TailProblem
    threshold : float
        t.
    variance_range : tuple of float
        The smallest and the largest V to cover.
    doses : DoseTilt
    has_doses : True or None
        None for a binary X, which omits the code for doses from compilation.
    """
    table = np.empty((MAX_INTERVAL_COUNT, IS_FINAL + 1))
    min_variance, max_variance = variance_range
    half_width = math.log(max_variance / min_variance) / (2 * INITIAL_INTERVAL_COUNT)
    initial_root = max(min(abs(threshold), MAX_INITIAL_THRESHOLD), 1.0)
    count = INITIAL_INTERVAL_COUNT
    for index in range(count):
        variance = min_variance * math.exp((2 * index + 1) * half_width)
        _initialize_interval(table[index], threshold, variance, half_width, initial_root / math.sqrt(variance))
    max_rate = MAX_RATE
    while True:
        best = -1
        for index in range(count):
            if not table[index, IS_FINAL] and table[index, RATE] < (max_rate if best < 0 else table[best, RATE]):
                best = index
        if best < 0:
            return table[:count]
        row = table[best]
        variance = row[TANGENT_VARIANCE]
        half_width = row[HALF_WIDTH]
        gap = row[STRENGTH] * abs(threshold) * math.sqrt(variance) * (1 - 1 / math.cosh(half_width / 2))
        is_narrow = half_width < MIN_HALF_WIDTH or (half_width < MAX_HALF_WIDTH and gap < MAX_GAP)
        if row[REMAINING_ITERATIONS] > 0:
            _improve_strength(problem, doses, has_doses, row)
        elif is_narrow or count == MAX_INTERVAL_COUNT:
            row[IS_FINAL] = True
            max_rate = min(max_rate, row[RATE] + MAX_RATE_EXCESS)
        else:
            strength = row[STRENGTH] if row[STRENGTH] > 0 else initial_root / math.sqrt(variance)
            factor = math.exp(half_width / 2)
            _initialize_interval(row, threshold, variance / factor, half_width / 2, strength * math.sqrt(factor))
            _initialize_interval(table[count], threshold, variance * factor, half_width / 2, strength)
            count += 1
