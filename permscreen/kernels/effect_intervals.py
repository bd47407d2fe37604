"""The variance of a fitted effect, and its profile-likelihood interval."""

import math

import numpy as np

from permscreen.kernels.algebra import compute_quadratic_form, dot
from permscreen.kernels.effect_fit import EFFECT_FIXED, EffectFit, fit_rows
from permscreen.kernels.effect_rows import (
    CHANGE,
    CURVATURE,
    ETA,
    EXCESS_VARIANCE,
    FIXED_VARIANCE,
    FREQUENCY,
    LEVERAGE,
    MEAN,
    RESIDUAL,
    SENSITIVITY,
    STEP,
    PoolSummary,
    RowCounts,
    Workspace,
    Y,
)
from permscreen.kernels.families import GlmFamily, compute_count_log_likelihood, exp, replace_dispersion
from permscreen.kernels.jit import jit_no_alloc, jit_optimized

MAX_PROFILE_ITERATIONS = 20
PROFILE_TOLERANCE = 0.03
"""In the square root of the deviance."""
MAX_MARGIN_FACTOR = 3.0
"""The largest factor by which one iteration changes the distance from the estimate to a bound."""


@jit_optimized
def compute_robust_variances(workspace: Workspace, counts: RowCounts, summary: PoolSummary) -> tuple[float, float]:
    """Return the parts of the effect's sandwich variance that come from the treated and the comparison samples."""
    values = workspace.values
    leverage = values[LEVERAGE]
    residual = values[RESIDUAL]
    curvature = values[CURVATURE]
    step = values[STEP]
    influence = values[EXCESS_VARIANCE, : counts.total]
    for i in range(counts.observed):
        influence[i] = leverage[i] * (residual[i] - curvature[i] * step[i])
    treated = influence[: counts.treated]
    observed = influence[counts.treated : counts.observed]
    comparison_variance = dot(observed, observed)
    if counts.total > counts.observed:
        summarized = influence[counts.observed :]
        fixed_variance = values[FIXED_VARIANCE, counts.observed :]
        leverage = leverage[counts.observed :]
        for i in range(len(summarized)):
            summarized[i] = leverage[i] * fixed_variance[i]
        sensitivity = workspace.coefficients[SENSITIVITY, : len(summary.score)]
        comparison_variance += dot(summarized, leverage) + compute_quadratic_form(summary.variance, sensitivity)
        pool_groups = workspace.samples[counts.summary_start :]
        leverage = values[LEVERAGE, counts.summary_start : counts.total]
        for j in range(len(sensitivity)):
            cross = 0.0
            for i in range(len(leverage)):
                cross += leverage[i] * summary.variance_cross[np.uint64(pool_groups[i]), j]
            comparison_variance += 2 * sensitivity[j] * cross
    return dot(treated, treated), max(comparison_variance, 0.0)


@jit_no_alloc
def approximate_profile_margin(count: float, other_count: float, quantile: float, sign: float) -> float:
    """Return the distance from the estimate to a bound of the log ratio of two Poisson counts.

    The bound is where the profile deviance is `quantile`², on the side of `sign` for `count`.
    """
    total = count + other_count
    fraction = count / total
    margin = sign * quantile / math.sqrt(fraction * other_count)
    for _ in range(MAX_PROFILE_ITERATIONS):
        growth = fraction * (exp(margin) - 1)
        root = math.sqrt(2 * (total * math.log1p(growth) - count * margin))
        margin += (quantile - root) * root / (total * (growth + fraction) / (1 + growth) - count)
        if abs(root - quantile) < PROFILE_TOLERANCE:
            break
    return margin


@jit_no_alloc
def compute_log_likelihood(workspace: Workspace, counts: RowCounts, summary: PoolSummary, family: GlmFamily) -> float:
    """Return the log-likelihood of a discrete family at the last evaluation, up to a constant."""
    values = workspace.values
    log_likelihood = 0.0
    for i in range(counts.total):
        frequency = 1.0 if i < counts.observed else values[FREQUENCY, i]
        log_likelihood += frequency * compute_count_log_likelihood(family, values[Y, i], values[MEAN, i])
    if counts.total > counts.observed:
        change = workspace.coefficients[CHANGE, : len(summary.score)]
        log_likelihood += dot(summary.score, change) - compute_quadratic_form(summary.information, change) / 2
    return log_likelihood


@jit_no_alloc
def find_profile_margin(
    workspace: Workspace,
    counts: RowCounts,
    summary: PoolSummary,
    fit: EffectFit,
    max_log_likelihood: float,
    margin: float,
    quantile: float,
) -> float:
    """Return the distance from `fit.effect` at which the profile deviance is `quantile`², or NaN if there is none.

    The secant method starts from `margin`, whose sign selects the bound. It overwrites the fit in `workspace`.
    """
    p = len(summary.score)
    family = replace_dispersion(fit.family, fit.family.square, estimate_dispersion=False)
    change = workspace.coefficients[CHANGE]
    previous_margin = 0.0
    previous_root = 0.0
    for _ in range(MAX_PROFILE_ITERATIONS):
        shift = fit.effect + margin - change[p]
        change[p] += shift
        for i in range(counts.treated):
            workspace.values[ETA, i] += shift * workspace.design[i, p]
        fit_rows(workspace, counts, summary, family, EFFECT_FIXED)
        root = math.sqrt(2 * max(max_log_likelihood - compute_log_likelihood(workspace, counts, summary, family), 0.0))
        if not abs(root - previous_root) > 0:
            return np.nan
        factor = 1 + (quantile - root) * (1 - previous_margin / margin) / (root - previous_root)
        previous_margin = margin
        previous_root = root
        margin *= min(max(factor, 1 / MAX_MARGIN_FACTOR), MAX_MARGIN_FACTOR)
        if abs(root - quantile) < PROFILE_TOLERANCE:
            break
    return margin
