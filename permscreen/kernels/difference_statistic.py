"""The statistic for the difference between an exposure's effects on two sides: conditions, or backgrounds.

On each side, the treated and comparison samples of every stratum are reduced to two Mantel-Haenszel totals R, whose
ratio (or, under the identity link, difference) estimates the effect whatever the strata's means are. Each of the four
totals has a variance of its own, from its residuals. Under the log link the statistic is the signed root of the
negative binomial deviance of the four totals from equal ratios; under the identity link it is Welch's.
"""

import math

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.jit import jit_inline, jit_no_alloc

type Floats = NDArray[np.float64]

COUNT, Y, M, YY, YM, MM, POISSON_M, MOMENT_COUNT = range(8)
"""The sums over a group of 1, y, m, y², ym, m² and wm. Here y and m are the response and its null mean, times w."""
TOTAL, EXPOSURE, VARIANCE, DEGREES_OF_FREEDOM, UNIT, SHAPE, DISPERSION, EXPECTED, GROUP_FIELD_COUNT = range(9)
"""The columns of the table of groups. Under the log link, a total with mean r has variance UNIT·r + DISPERSION·r².
SHAPE is about 1 / samples, and converts a sample's dispersion to the total's. EXPECTED is r under the null."""
GROUP_COUNT = 4
"""Treated and comparison on the first side, then on the second."""

PRIOR_DEGREES_OF_FREEDOM = 20.0
"""The weight of the pooled dispersion, for a group whose own estimate is lower."""
MIN_DISPERSION = 1e-12
MIN_RESIDUAL_FRACTION = 1e-9
MAX_ITERATIONS = 60
TOLERANCE = 1e-10


@jit_inline
def get_group_sign(group: int) -> float:
    """Return the sign of a group in the difference of effects."""
    return 1.0 if group == 0 or group == GROUP_COUNT - 1 else -1.0


@jit_no_alloc
def _sum_side(treated: Floats, totals: Floats, groups: Floats) -> None:
    """Write TOTAL, EXPOSURE, UNIT and SHAPE of one side's two `groups`, from moments of shape (strata, moments)."""
    for group in range(2):
        for field in range(GROUP_FIELD_COUNT):
            groups[group, field] = 0.0
    exposure = 0.0
    for stratum in range(len(totals)):
        treated_share = treated[stratum, M] / totals[stratum, M]
        comparison_share = 1 - treated_share
        exposure += comparison_share * treated[stratum, M]
        groups[0, TOTAL] += comparison_share * treated[stratum, Y]
        groups[0, UNIT] += comparison_share**2 * treated[stratum, POISSON_M]
        groups[0, SHAPE] += comparison_share**2 * treated[stratum, MM]
        groups[1, TOTAL] += treated_share * (totals[stratum, Y] - treated[stratum, Y])
        groups[1, UNIT] += treated_share**2 * (totals[stratum, POISSON_M] - treated[stratum, POISSON_M])
        groups[1, SHAPE] += treated_share**2 * (totals[stratum, MM] - treated[stratum, MM])
    for group in range(2):
        groups[group, EXPOSURE] = exposure
        groups[group, UNIT] /= exposure
        groups[group, SHAPE] /= exposure**2


@jit_inline
def _add_residuals(group: Floats, squares: float, count: float, leverage: float) -> None:
    degrees_of_freedom = max(count - leverage, MIN_RESIDUAL_FRACTION)
    group[VARIANCE] += max(squares, 0.0) * count / degrees_of_freedom
    group[DEGREES_OF_FREEDOM] += degrees_of_freedom


@jit_no_alloc
def _sum_residuals(treated: Floats, totals: Floats, is_log: bool, groups: Floats) -> None:
    """Write each total's HC2 variance, around an intercept for each stratum and the side's own effect."""
    exposure = groups[0, EXPOSURE]
    difference = (groups[0, TOTAL] - groups[1, TOTAL]) / exposure
    treated_rate = max(groups[0, TOTAL], 0.0) + MIN_RESIDUAL_FRACTION * groups[0, UNIT]
    comparison_rate = max(groups[1, TOTAL], 0.0) + MIN_RESIDUAL_FRACTION * groups[1, UNIT]
    for stratum in range(len(totals)):
        own = treated[stratum]
        total = totals[stratum]
        share = own[M] / total[M]
        if is_log:
            scale = 1 / (treated_rate * own[M] + comparison_rate * (total[M] - own[M]))
            fitted_share = treated_rate * own[M] * scale
            treated_fit = total[Y] * treated_rate * scale
            comparison_fit = total[Y] * comparison_rate * scale
        else:
            fitted_share = share
            comparison_fit = total[Y] / total[M] - difference * share
            treated_fit = comparison_fit + difference
        information_share = (1 - share) * own[M] / exposure
        squares = own[YY] - 2 * treated_fit * own[YM] + treated_fit**2 * own[MM]
        leverage = fitted_share + (1 - fitted_share) * information_share
        _add_residuals(groups[0], (1 - share) ** 2 * squares, own[COUNT], leverage)
        squares = total[YY] - own[YY] - 2 * comparison_fit * (total[YM] - own[YM])
        squares += comparison_fit**2 * (total[MM] - own[MM])
        leverage = 1 - fitted_share + fitted_share * information_share
        _add_residuals(groups[1], share**2 * squares, total[COUNT] - own[COUNT], leverage)


@jit_inline
def _estimate_own_dispersion(group: Floats) -> tuple[float, float]:
    """Return the dispersion of one sample, and its weight: the degrees of freedom, discounted for low counts."""
    if group[TOTAL] <= MIN_RESIDUAL_FRACTION * group[UNIT]:
        return 0.0, 0.0
    sample_mean = group[TOTAL] * group[SHAPE]
    dispersion = (group[VARIANCE] - group[UNIT] * group[TOTAL]) / (group[TOTAL] * sample_mean)
    return dispersion, group[DEGREES_OF_FREEDOM] * (sample_mean / (sample_mean + group[UNIT])) ** 2


@jit_no_alloc
def _estimate_dispersions(groups: Floats) -> None:
    """Write DISPERSION. A group with few counts says little about its own, so a low estimate is shrunk upward."""
    weighted_sum = 0.0
    weight_sum = MIN_DISPERSION
    for group in range(GROUP_COUNT):
        dispersion, weight = _estimate_own_dispersion(groups[group])
        weighted_sum += weight * dispersion
        weight_sum += weight
    pooled = weighted_sum / weight_sum
    for group in range(GROUP_COUNT):
        dispersion, weight = _estimate_own_dispersion(groups[group])
        shrunk = (weight * dispersion + PRIOR_DEGREES_OF_FREEDOM * pooled) / (weight + PRIOR_DEGREES_OF_FREEDOM)
        groups[group, DISPERSION] = max(max(dispersion, shrunk) * groups[group, SHAPE], MIN_DISPERSION)


@jit_no_alloc
def _fit_equal_ratios(groups: Floats, direction: float) -> None:
    """Write EXPECTED, the null fit r = (R − s·λ·UNIT) / (1 + s·λ·DISPERSION), with s the sign times `direction`.

    The Lagrange multiplier λ makes the two ratios equal. It is found by Newton's method within a bracket.
    """
    low = 0.0
    high = np.inf
    for group in range(GROUP_COUNT):
        is_lowered = direction * get_group_sign(group) > 0
        high = min(high, groups[group, TOTAL] / groups[group, UNIT] if is_lowered else 1 / groups[group, DISPERSION])
    multiplier = 0.0
    for _ in range(MAX_ITERATIONS):
        lowered = 1.0
        raised = 1.0
        lowered_slope = 0.0
        raised_slope = 0.0
        for group in range(GROUP_COUNT):
            sign = direction * get_group_sign(group)
            divisor = 1 + sign * multiplier * groups[group, DISPERSION]
            mean = (groups[group, TOTAL] - sign * multiplier * groups[group, UNIT]) / divisor
            slope = (groups[group, UNIT] + groups[group, DISPERSION] * mean) / divisor
            groups[group, EXPECTED] = mean
            if sign > 0:
                lowered_slope = lowered_slope * mean + lowered * slope
                lowered *= mean
            else:
                raised_slope = raised_slope * mean + raised * slope
                raised *= mean
        if abs(lowered - raised) <= TOLERANCE * raised:
            return
        if lowered > raised:
            low = multiplier
        else:
            high = multiplier
        multiplier += (lowered - raised) / (lowered_slope + raised_slope)
        if not low < multiplier < high:
            multiplier = (low + high) / 2


@jit_inline
def _compute_deviance(group: Floats) -> float:
    total = group[TOTAL]
    mean = group[EXPECTED]
    unit = group[UNIT]
    dispersion = group[DISPERSION]
    if total == mean:
        return 0.0
    log_ratio = math.log1p(dispersion * (total - mean) / (unit + dispersion * mean))
    count_term = total / unit * (math.log(total / mean) - log_ratio) if total > 0 else 0.0
    return 2 * (count_term - log_ratio / dispersion)


@jit_no_alloc
def compute_difference_statistic(
    treated: Floats, totals: Floats, first_side_count: int, is_log: bool, variance_scale: float, groups: Floats
) -> float:
    """Return the statistic, which is positive if the effect is larger on the first side.

    Parameters
    ----------
    treated, totals : ndarray of shape (strata, MOMENT_COUNT)
        The moments of the treated samples, and of all samples. Every stratum has both treated and comparison samples.
    first_side_count : int
        The number of leading strata that belong to the first side.
    variance_scale : float
        Multiplies the residual variances, to allow for the fitted slopes.
    groups : ndarray of shape (GROUP_COUNT, GROUP_FIELD_COUNT)
        Output.
    """
    for side in range(2):
        start = side * first_side_count
        stop = len(totals) if side else first_side_count
        _sum_side(treated[start:stop], totals[start:stop], groups[2 * side :])
        _sum_residuals(treated[start:stop], totals[start:stop], is_log, groups[2 * side :])
    for group in range(GROUP_COUNT):
        groups[group, VARIANCE] *= variance_scale
    if not is_log:
        difference = 0.0
        variance = 0.0
        for group in range(GROUP_COUNT):
            difference += get_group_sign(group) * groups[group, TOTAL] / groups[group, EXPOSURE]
            variance += groups[group, VARIANCE] / groups[group, EXPOSURE] ** 2
        return difference / math.sqrt(variance)

    for group in range(GROUP_COUNT):
        if groups[group, TOTAL] <= MIN_RESIDUAL_FRACTION * groups[group, UNIT]:  # The rounding error of a difference.
            groups[group, TOTAL] = 0.0
    _estimate_dispersions(groups)
    direction = 1.0 if groups[0, TOTAL] * groups[3, TOTAL] >= groups[1, TOTAL] * groups[2, TOTAL] else -1.0
    _fit_equal_ratios(groups, direction)
    deviance = 0.0
    for group in range(GROUP_COUNT):
        deviance += _compute_deviance(groups[group])
    return direction * math.sqrt(max(deviance, 0.0))
