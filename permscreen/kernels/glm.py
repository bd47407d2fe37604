"""Fit a GLM with an intercept for each group, by Newton's method."""

from typing import NamedTuple

import numpy as np

from permscreen.kernels.algebra import (
    Floats,
    add_first_moments,
    center_first_moments,
    center_second_moments,
    compute_group_means,
    dot,
    factorize_cholesky,
    solve_cholesky,
)
from permscreen.kernels.families import (
    LOG,
    MIN_MEAN,
    GlmFamily,
    compute_initial_predictor,
    exp,
    has_unitless_link,
    is_count,
    is_discrete,
    replace_dispersion,
)
from permscreen.kernels.jit import jit_allocating, jit_kernel, jit_no_alloc
from permscreen.kernels.likelihood import (
    CHUNK_SIZE,
    EXCESS_VARIANCE,
    SQUARED_RESIDUAL,
    SQUARED_WEIGHT,
    Derivatives,
    GlmData,
    GlmFit,
    allocate_derivatives,
    evaluate_likelihood,
)

__all__ = ["CHUNK_SIZE", "GlmData", "GlmFit"]

MAX_ITERATIONS = 100
TOLERANCE_PER_SAMPLE = 5 * MIN_MEAN
"""Gives the score statistic to 1e-4. Each sample whose mean is at `MIN_MEAN` adds that much to every decrement."""
MAX_STEP = 4.0
"""The largest change of a coefficient in one iteration, under a unitless link."""
MAX_DISPERSION = 1e3
MAX_DISPERSION_UPDATES = 12
DISPERSION_TOLERANCE = 0.005
"""The dispersion is updated while that changes the weights by more than this fraction."""
LARGE_FIT_DISPERSION_TOLERANCE = 0.02
LARGE_FIT_TOLERANCE_PER_COEFFICIENT = 0.05**2
"""In squared standard errors. For large fits that estimate the dispersion, whose weights are approximate anyway."""
SUBSAMPLE_STRIDE = 16
MIN_SUBSAMPLE_SIZE = 500
MIN_SUBSAMPLE_NONZERO_PER_SLOPE = 20
SUBSAMPLE_TOLERANCE = 10.0
EMPTY_GROUP_MEAN = 0.5
"""Inside the range of every family."""


class Penalty(NamedTuple):
    """Adds linear′β − β′·matrix·β/2 to the log-likelihood: a ridge, or a quadratic summary of other samples."""

    matrix: Floats
    linear: Floats


@jit_allocating
def make_zero_penalty(covariate_count: int) -> Penalty:
    """Return the penalty of an unpenalized fit."""
    return Penalty(np.zeros((covariate_count, covariate_count)), np.zeros(covariate_count))


@jit_no_alloc
def _solve_newton_step(fit: GlmFit, derivatives: Derivatives, penalty: Penalty, free_count: int, step: Floats) -> None:
    """Write the change of the slopes, then of the intercepts, to `step`, and factorize the curvature into `fit`."""
    score = derivatives.score
    curvature = derivatives.curvature
    p = len(fit.slopes)
    slope_step = step[:p]
    compute_group_means(curvature.first, fit.covariate_means)
    center_second_moments(curvature, fit.covariate_means, fit.cholesky)
    center_first_moments(score, fit.covariate_means, slope_step)
    for j in range(p):
        slope_step[j] += penalty.linear[j] - dot(penalty.matrix[j], fit.slopes)
        for k in range(p):
            fit.cholesky[j, k] += penalty.matrix[j, k]
    factorize_cholesky(fit.cholesky, curvature.second, free_count)
    solve_cholesky(fit.cholesky, slope_step)
    for group in range(len(score)):
        information = curvature.first[group, 0]
        step[p + group] = 0.0
        if information > 0 and abs(fit.intercepts[group]) < np.inf:
            step[p + group] = score[group, 0] / information - dot(fit.covariate_means[group], slope_step)


@jit_no_alloc
def _compute_directional_derivative(fit: GlmFit, score: Floats, penalty: Penalty, step: Floats) -> float:
    """Return the derivative of the penalized log-likelihood along `step`."""
    p = len(fit.slopes)
    value = 0.0
    for j in range(p):
        value += step[j] * (penalty.linear[j] - dot(penalty.matrix[j], fit.slopes))
    for group in range(len(score)):
        value += score[group, 0] * step[p + group] + dot(score[group, 1:], step)
    return value


@jit_no_alloc
def _set_coefficients(fit: GlmFit, origin: Floats, step: Floats, step_size: float) -> None:
    p = len(fit.slopes)
    for j in range(p):
        fit.slopes[j] = origin[j] + step_size * step[j]
    for group in range(len(fit.intercepts)):
        fit.intercepts[group] = origin[p + group] + step_size * step[p + group]


@jit_no_alloc
def _limit_step_size(family: GlmFamily, step: Floats) -> float:
    largest_change = 0.0
    for change in step:
        largest_change = max(largest_change, abs(change))
    return MAX_STEP / largest_change if has_unitless_link(family) and largest_change > MAX_STEP else 1.0


@jit_allocating
def _iterate_newton(
    data: GlmData,
    family: GlmFamily,
    intercepts: Floats,
    slopes: Floats,
    penalty: Penalty,
    free_count: int,
    tolerance: float,
    dispersion_tolerance: float,
    takes_last_step: bool,
) -> GlmFit:
    """`run_newton`. Without `takes_last_step`, the fitted values are exactly those of the coefficients."""
    p = len(slopes)
    group_count = len(intercepts)
    mean = np.empty(len(data.y))
    residual = np.empty(len(data.y))
    weight = np.empty(len(data.y))
    covariate_means = np.zeros((group_count, p))
    cholesky = np.zeros((p, p))
    derivatives = allocate_derivatives(group_count, p)
    scale_sums = derivatives.scale_sums
    origin = np.zeros(p + group_count)
    step = np.zeros(p + group_count)
    step_size = 0.0
    decrement = 0.0
    for iteration in range(MAX_ITERATIONS + 1):
        fit = GlmFit(family, intercepts, slopes, mean, residual, weight, covariate_means, cholesky)
        evaluate_likelihood(data, fit, derivatives, with_sums=True)
        if iteration == MAX_ITERATIONS:
            break
        is_last = iteration + 1 == MAX_ITERATIONS
        if step_size > 0 and not _compute_directional_derivative(fit, derivatives.score, penalty, step) > -decrement:
            # Backtrack: the step overshot the maximum, or left the family's range.
            step_size = 0.0 if is_last else step_size / 2
            _set_coefficients(fit, origin, step, step_size)
            continue

        _solve_newton_step(fit, derivatives, penalty, free_count, step)
        decrement = _compute_directional_derivative(fit, derivatives.score, penalty, step)
        information = 0.0
        for j in range(p):
            origin[j] = slopes[j]
        for group in range(group_count):
            origin[p + group] = intercepts[group]
            information += derivatives.curvature.first[group, 0]
        if family.estimate_dispersion and iteration < MAX_DISPERSION_UPDATES:
            dispersion = min(max(scale_sums[EXCESS_VARIANCE] / scale_sums[SQUARED_WEIGHT], 0.0), MAX_DISPERSION)
            if abs(dispersion - family.square) * scale_sums[SQUARED_WEIGHT] > dispersion_tolerance * information:
                family = replace_dispersion(family, dispersion, estimate_dispersion=True)
                decrement = np.inf  # The objective changes, so only a mean out of range can reject this step.
        scale = 1.0 if is_discrete(family) else scale_sums[SQUARED_RESIDUAL] / information
        has_converged = not decrement > tolerance * scale
        step_size = _limit_step_size(family, step)
        if not is_last and (takes_last_step or not has_converged):
            _set_coefficients(fit, origin, step, step_size)
        if has_converged:
            break
    family = replace_dispersion(family, family.square, estimate_dispersion=False)
    return GlmFit(family, intercepts, slopes, mean, residual, weight, covariate_means, cholesky)


@jit_allocating
def run_newton(
    data: GlmData,
    family: GlmFamily,
    intercepts: Floats,
    slopes: Floats,
    penalty: Penalty,
    free_count: int,
    tolerance: float,
) -> GlmFit:
    """Maximize the penalized likelihood by Newton's method with step halving.

    Parameters
    ----------
    data : GlmData
    family : GlmFamily
        With `estimate_dispersion`, the dispersion is re-estimated by weighted moments between steps.
    intercepts : ndarray of shape (groups,)
    slopes : ndarray of shape (p,)
        Starting values, updated in place.
    penalty : Penalty
    free_count : int
        Slopes from this index on are held fixed.
    tolerance : float
        The last step is one whose squared length in standard errors (the Newton decrement) is below this.

    Returns
    -------
    GlmFit
        μ, ε and W are those before the last step. If the maximum is on the boundary of the family's range, the fit
        is the last iterate inside it.
    """
    return _iterate_newton(
        data, family, intercepts, slopes, penalty, free_count, tolerance, DISPERSION_TOLERANCE, takes_last_step=True
    )


@jit_allocating
def compute_initial_intercepts(data: GlmData, family: GlmFamily, group_count: int) -> Floats:
    """Return g(mean of y) for each group, allowing for the offset of a log link. It is final for all-zero groups."""
    sums = np.zeros((group_count, 2))
    for run in range(len(data.runs)):
        start = data.runs[run, 0]
        stop = data.runs[run, 1]
        group = data.runs[run, 2]
        add_first_moments(data.z[:0], start, data.y[start:stop], sums[group])
        if len(data.offset) and family.link == LOG:
            for i in range(start, stop):
                sums[group, 1] += exp(data.offset[i])
        else:
            sums[group, 1] += stop - start
    intercepts = np.empty(group_count)
    for group in range(group_count):
        mean = sums[group, 0] / sums[group, 1] if sums[group, 1] else EMPTY_GROUP_MEAN
        intercepts[group] = compute_initial_predictor(family, mean)
    return intercepts


@jit_allocating
def _take_subsample(data: GlmData, intercepts: Floats) -> GlmData:
    """Return every `SUBSAMPLE_STRIDE`-th sample as one group, with `intercepts` moved into the offset."""
    size = 0
    for run in range(len(data.runs)):
        size += (data.runs[run, 1] - data.runs[run, 0]) // SUBSAMPLE_STRIDE
    z = np.empty((len(data.z), size))
    y = np.empty(size)
    offset = np.empty(size)
    index = 0
    for run in range(len(data.runs)):
        for i in range(data.runs[run, 0] + SUBSAMPLE_STRIDE - 1, data.runs[run, 1], SUBSAMPLE_STRIDE):
            for j in range(len(z)):
                z[j, index] = data.z[j, i]
            y[index] = data.y[i]
            offset[index] = intercepts[data.runs[run, 2]] + (data.offset[i] if len(data.offset) else 0.0)
            index += 1
    runs = np.zeros((1, 3), np.int64)
    runs[0, 1] = size
    return GlmData(z, y, runs, np.empty(0), offset)


@jit_no_alloc
def _is_informative_subsample(subsample: GlmData) -> bool:
    nonzero_count = 0
    for value in subsample.y:
        nonzero_count += value != 0
    return nonzero_count >= MIN_SUBSAMPLE_NONZERO_PER_SLOPE * max(len(subsample.z), 1)


@jit_kernel
def fit_glm(data: GlmData, family: GlmFamily, group_count: int, penalty: Penalty) -> GlmFit:
    """Fit y on z with `group_count` intercepts.

    A large log-linear fit of counts starts from the slopes and the dispersion of a subsample, and then usually takes
    two passes over all samples.

    Returns
    -------
    GlmFit
        `compute_fitted_values` reproduces its μ, ε and W from its coefficients, bit for bit.
    """
    p = len(data.z)
    intercepts = compute_initial_intercepts(data, family, group_count)
    slopes = np.zeros(p)
    tolerance = TOLERANCE_PER_SAMPLE * len(data.y)
    dispersion_tolerance = DISPERSION_TOLERANCE
    if family.link == LOG and is_count(family) and len(data.y) >= SUBSAMPLE_STRIDE * MIN_SUBSAMPLE_SIZE:
        subsample = _take_subsample(data, intercepts)
        if len(subsample.y) >= MIN_SUBSAMPLE_SIZE and _is_informative_subsample(subsample):
            shift = np.zeros(1)
            start = run_newton(subsample, family, shift, slopes, make_zero_penalty(p), p, SUBSAMPLE_TOLERANCE)
            for group in range(group_count):
                intercepts[group] += shift[0]
            family = replace_dispersion(family, start.family.square, family.estimate_dispersion)
            if family.estimate_dispersion:
                tolerance += LARGE_FIT_TOLERANCE_PER_COEFFICIENT * (group_count + p)
                dispersion_tolerance = LARGE_FIT_DISPERSION_TOLERANCE
    return _iterate_newton(
        data, family, intercepts, slopes, penalty, p, tolerance, dispersion_tolerance, takes_last_step=False
    )


@jit_kernel
def compute_fitted_values(data: GlmData, fit: GlmFit) -> None:
    """Write μ, ε and W at the coefficients of `fit` to its arrays, in one pass."""
    evaluate_likelihood(data, fit, allocate_derivatives(len(fit.intercepts), len(fit.slopes)), with_sums=False)
