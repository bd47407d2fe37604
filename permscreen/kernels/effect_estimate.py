"""The effect of one pair from its rows, with a sandwich or a profile-likelihood interval."""

import math
from typing import NamedTuple

import numpy as np

from permscreen.kernels.algebra import Floats, compute_quadratic_form, dot, fill_zeros, sum_values
from permscreen.kernels.effect_fit import ALL_COEFFICIENTS, EFFECT_ONLY, EffectFit, evaluate_rows, fit_rows
from permscreen.kernels.effect_intervals import (
    approximate_profile_margin,
    compute_log_likelihood,
    compute_robust_variances,
    find_profile_margin,
)
from permscreen.kernels.effect_rows import (
    CHANGE,
    COEFFICIENT_STEP,
    CURVATURE,
    ETA,
    FIXED_VARIANCE,
    GROUP_CURVATURE,
    LEVERAGE,
    RESIDUAL,
    SENSITIVITY,
    STEP,
    WEIGHT,
    PoolSummary,
    RowCounts,
    Workspace,
)
from permscreen.kernels.families import (
    LOG,
    GlmFamily,
    has_unitless_link,
    is_count,
    is_discrete,
    replace_dispersion,
)
from permscreen.kernels.jit import jit_no_alloc, jit_optimized

NONZERO_COUNT, COMPARISON_MEAN, EFFECT, STANDARD_ERROR, LOWER_BOUND, UPPER_BOUND, POOL_MODE = range(7)
"""The columns of the output."""
MIN_INFORMATIVE_COUNT = 5
"""A side with fewer non-zero samples cannot estimate its own variance."""
MAX_UNCORRECTED_BIAS = 0.06
"""In standard errors."""
MAX_POOL_SHIFT = 0.1
"""The summary is accurate while the fit moves the pool's mean η by less than this."""
MAX_CLOSED_FORM_COUNT = 12.0
MIN_CLOSED_FORM_OTHER_COUNT = 30.0
"""A profile interval is that of two Poisson counts if one is below the first bound and the other above the second."""
MIN_VARIANCE = 1e-6


class PairCounts(NamedTuple):
    """The sizes and totals of a pair's two sides."""

    treated: int
    inside: int
    """Treated samples that belong to the pool."""
    comparison: int
    treated_total: float
    comparison_total: float
    is_binary: bool
    is_sparse: bool
    """Whether a side has too few non-zero samples for a sandwich variance."""


@jit_no_alloc
def _initialize_fit(workspace: Workspace, counts: RowCounts, family: GlmFamily, p: int, is_binary: bool) -> None:
    """Complete the rows of frequency −1, and start a log fold change of counts at a ratio of weighted means."""
    values = workspace.values
    fill_zeros(workspace.coefficients)
    evaluate_rows(values, family, counts.observed, counts.observed)
    for i in range(counts.observed, counts.summary_start):
        values[FIXED_VARIANCE, i] = -(values[RESIDUAL, i - counts.observed] ** 2)
    if is_binary and is_count(family) and family.link == LOG:
        effect = _match_mean(values, 0, counts.treated) - _match_mean(values, counts.treated, counts.observed)
        workspace.coefficients[CHANGE, p] = effect


@jit_optimized
def _match_mean(values: Floats, start: int, stop: int) -> float:
    """Shift η of rows `start` to `stop` so that their weighted means of Y and μ agree, and return the shift."""
    if start == stop:
        return 0.0
    shift = math.log1p(sum_values(values[RESIDUAL, start:stop]) / sum_values(values[WEIGHT, start:stop]))
    eta = values[ETA, start:stop]
    for i in range(len(eta)):
        eta[i] += shift
    return shift


@jit_optimized
def _is_summary_accurate(
    workspace: Workspace, counts: RowCounts, summary: PoolSummary, pair: PairCounts, fit: EffectFit, error: float
) -> bool:
    """Return whether the fit stayed in the range that the summary describes. `error` is the standard error."""
    values = workspace.values
    shift = 0.0
    pool_variance = 0.0
    curvature = values[CURVATURE, counts.summary_start : counts.total]
    eta = values[ETA, counts.summary_start :]
    step = values[STEP, counts.summary_start :]
    leverage = values[LEVERAGE, counts.summary_start :]
    pool_groups = workspace.samples[counts.summary_start :]
    for i in range(len(curvature)):
        shift += curvature[i] * (eta[i] + step[i] - summary.values[ETA, np.uint64(pool_groups[i])])
        pool_variance += curvature[i] * leverage[i] * leverage[i]
    is_unitless = has_unitless_link(fit.family)
    if pair.inside and counts.summary_start == counts.observed:
        bias = pool_variance / fit.model_variance * (math.expm1(abs(fit.effect)) if is_unitless else abs(fit.effect))
        if not bias + pool_variance / fit.model_variance * error < MAX_UNCORRECTED_BIAS * error:
            return False
    change = workspace.coefficients[SENSITIVITY, : len(summary.score)]  # No longer needed, so it serves as a buffer.
    for j in range(len(change)):
        change[j] = workspace.coefficients[CHANGE, j] + workspace.coefficients[COEFFICIENT_STEP, j]
    # The quadratic omits about half the mean square change of η. Covariates are whitened, so the unweighted mean
    # square also detects a change in a direction in which the pool has no counts.
    mean_square = compute_quadratic_form(summary.information, change) / summary.total_information
    mean_square = max(mean_square, dot(change, change))
    unit = 1.0 if is_unitless else math.sqrt(summary.total_variance * pair.comparison) / summary.total_information
    is_shift_small = abs(shift) / summary.total_information < MAX_POOL_SHIFT * unit
    return is_shift_small and mean_square < MAX_POOL_SHIFT * error * unit


@jit_no_alloc
def _compute_standard_error(
    workspace: Workspace, counts: RowCounts, summary: PoolSummary, pair: PairCounts, fit: EffectFit
) -> tuple[float, int]:
    """Return the standard error of the effect, and its degrees of freedom."""
    sample_count = pair.treated + pair.comparison
    residual_freedom = sample_count
    for j in range(len(summary.score) + 1):
        residual_freedom -= workspace.matrices[1, j, j] > 0
    for curvature in workspace.group_values[GROUP_CURVATURE, : counts.groups]:
        residual_freedom -= curvature > 0
    if pair.is_sparse:
        scale = 1.0
        if not is_discrete(fit.family):
            values = workspace.values
            scale = 0.0
            for i in range(counts.observed):
                residual = values[RESIDUAL, i] - values[CURVATURE, i] * values[STEP, i]
                scale += residual * residual / values[WEIGHT, i] / residual_freedom
        return math.sqrt(fit.model_variance * scale), residual_freedom
    # Each side loses one degree of freedom to its mean, as in Welch's test.
    variance, comparison_variance = compute_robust_variances(workspace, counts, summary)
    variance *= pair.treated / (pair.treated - 1)
    if pair.comparison > 1:
        variance += comparison_variance * pair.comparison / (pair.comparison - 1)
    comparison_freedom = pair.comparison - 1 if pair.comparison >= MIN_INFORMATIVE_COUNT else residual_freedom
    degrees_of_freedom = min(pair.treated - 1, comparison_freedom, residual_freedom)
    return math.sqrt(variance * (sample_count - 2) / residual_freedom), degrees_of_freedom


@jit_no_alloc
def _write_profile_bounds(
    workspace: Workspace,
    counts: RowCounts,
    summary: PoolSummary,
    pair: PairCounts,
    fit: EffectFit,
    quantile: float,
    out: Floats,
) -> None:
    """Replace the Wald bounds in `out` by those of the profile likelihood."""
    if pair.is_binary and is_count(fit.family) and fit.family.link == LOG:
        # The other count is chosen to match the information, and so covers the dispersion and the covariates.
        count = min(pair.treated_total, pair.comparison_total) + 0.5
        variance = fit.model_variance
        values = workspace.values
        for i in range(counts.total):  # The last step multiplies each curvature by about 1 + step.
            variance -= values[CURVATURE, i] * values[STEP, i] * values[LEVERAGE, i] ** 2
        other_count = 1 / max(variance - 1 / count, MIN_VARIANCE)
        orientation = 1.0 if pair.treated_total <= pair.comparison_total else -1.0
        for column in range(LOWER_BOUND, UPPER_BOUND + 1):
            sign = orientation if column == UPPER_BOUND else -orientation
            out[column] = fit.effect + orientation * approximate_profile_margin(count, other_count, quantile, sign)
        if count < MAX_CLOSED_FORM_COUNT and other_count > MIN_CLOSED_FORM_OTHER_COUNT:
            return
    family = replace_dispersion(fit.family, fit.family.square, estimate_dispersion=False)
    fit = fit_rows(workspace, counts, summary, family, ALL_COEFFICIENTS)
    maximum = compute_log_likelihood(workspace, counts, summary, family)
    for column in range(LOWER_BOUND, UPPER_BOUND + 1):
        margin = out[column] - out[EFFECT]
        out[column] = fit.effect + find_profile_margin(workspace, counts, summary, fit, maximum, margin, quantile)


@jit_no_alloc
def write_wald_interval(effect: float, error: float, quantile: float, out: Floats) -> None:
    out[EFFECT] = effect
    out[STANDARD_ERROR] = error
    out[LOWER_BOUND] = effect - quantile * error
    out[UPPER_BOUND] = effect + quantile * error


@jit_no_alloc
def estimate_effect(
    workspace: Workspace,
    counts: RowCounts,
    summary: PoolSummary,
    pair: PairCounts,
    family: GlmFamily,
    quantiles: Floats,
    out: Floats,
) -> bool:
    """Write the effect of the rows in `workspace` and its interval. Return False if the summary is inaccurate."""
    _initialize_fit(workspace, counts, family, len(summary.score), pair.is_binary)
    fit = fit_rows(workspace, counts, summary, family, EFFECT_ONLY)
    error, degrees_of_freedom = _compute_standard_error(workspace, counts, summary, pair, fit)
    if counts.total > counts.observed and not (
        fit.has_converged and _is_summary_accurate(workspace, counts, summary, pair, fit, error)
    ):
        return False
    if fit.model_variance > 0 and degrees_of_freedom >= 1:
        quantile = quantiles[min(degrees_of_freedom, len(quantiles) - 1)]
        write_wald_interval(fit.effect, error, quantile, out)
        if pair.is_sparse and is_discrete(family):
            _write_profile_bounds(workspace, counts, summary, pair, fit, quantile, out)
    return True
