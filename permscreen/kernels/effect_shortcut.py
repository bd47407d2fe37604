"""A moderate log fold change of counts against a much larger pool, from the treated samples alone.

Such a pair barely moves the other coefficients of the full GLM, so they stay at the pool's fit and only the effect is
solved for. To first order, refitting a group's intercept gives its treated samples the weight h = n / (n + k), with n
comparison and k treated samples in the group. Each approximation is checked, and a pair that fails gets the full fit.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.algebra import Floats, dot, sum_values
from permscreen.kernels.effect_rows import FIXED_VARIANCE, PoolSummary
from permscreen.kernels.families import exp
from permscreen.kernels.jit import jit_allocating, jit_no_alloc, jit_optimized
from permscreen.kernels.likelihood import GlmData, GlmFit
from permscreen.kernels.pairs import Indices

MAX_TREATED_FRACTION = 0.06
"""Of a group's samples, on average over the treated ones."""
MAX_EFFECT = 0.7
MAX_STEP = 0.05
MAX_STEPS = 3
MAX_SLOPE_SHARE = 0.03
"""The part of the effect's variance that may come from the slopes."""
MAX_CONCENTRATION = 0.3
"""Above this, an outlier dominates the score, and would move the slopes and the dispersion too."""
MAX_BIAS = 0.05
"""In standard errors: the bound on each neglected term."""
MEAN, SCORE, CURVATURE, POOL_VARIANCE, COVARIATES = range(5)
"""The rows of the buffer."""


class TreatedGroups(NamedTuple):
    """One entry for each treated sample."""

    groups: NDArray[np.int32]
    weights: Floats
    """h."""
    counts: NDArray[np.float32]
    """k."""


@jit_allocating
def compute_intercept_variances(summary: PoolSummary, fit: GlmFit, bounds: Indices) -> Floats:
    """Return the sandwich variance of each group's intercept in the pool's `fit`; 0 for an empty group."""
    variances = np.zeros(len(bounds) - 1)
    for group in range(len(variances)):
        information = 0.0
        for sample in range(np.uint64(bounds[group]), np.uint64(bounds[group + 1])):
            information += fit.weight[sample]
        if information > 0:
            variances[group] = summary.values[FIXED_VARIANCE, group] / information**2
    return variances


@jit_optimized
def _predict_means(
    data: GlmData, fit: GlmFit, centers: Floats, samples: Indices, groups: NDArray[np.int32], buffer: Floats
) -> None:
    """Write the samples' means under `fit`, and their covariates less the pool's `centers` of their group."""
    mean = buffer[MEAN, : len(samples)]
    for i in range(len(samples)):
        mean[i] = fit.intercepts[np.uint32(groups[i])]
    for j in range(len(data.z)):
        covariate = data.z[j]
        centered = buffer[COVARIATES + j]
        for i in range(len(samples)):
            value = covariate[np.uint64(samples[i])]
            mean[i] += fit.slopes[j] * value
            centered[i] = value - centers[np.uint32(groups[i]), j]
    for i in range(len(mean)):
        mean[i] = exp(mean[i])


@jit_optimized
def _evaluate_effect(y: Floats, weights: Floats, dispersion: float, effect: float, buffer: Floats) -> None:
    """Write each sample's score and observed curvature at `effect`. Half a count is spread over the samples."""
    fold_change = math.exp(effect)
    pseudocount = 0.5 / len(y)
    means = buffer[MEAN]
    score = buffer[SCORE]
    curvature = buffer[CURVATURE]
    for i in range(len(y)):
        mean = means[i] * fold_change
        inverse = 1 / (1 + dispersion * mean)
        score[i] = weights[i] * (y[i] + pseudocount - mean) * inverse
        curvature[i] = weights[i] * mean * (1 + dispersion * (y[i] + pseudocount)) * inverse * inverse


@jit_optimized
def _sum_pool_variance(treated: TreatedGroups, intercept_variances: Floats, buffer: Floats) -> float:
    """Return the variance that the intercepts add to the score."""
    terms = buffer[POOL_VARIANCE, : len(treated.groups)]
    for i in range(len(terms)):
        terms[i] = buffer[CURVATURE, i] * treated.counts[i] * intercept_variances[np.uint32(treated.groups[i])]
    return dot(terms, buffer[CURVATURE])


@jit_optimized
def _sum_absorbed_score(treated: TreatedGroups, buffer: Floats) -> float:
    """Return Σ score² / (n + k). Times the dispersion, it is the score that the intercepts absorb at second order."""
    terms = buffer[POOL_VARIANCE, : len(treated.groups)]
    for i in range(len(terms)):
        terms[i] = buffer[SCORE, i] * (1 - treated.weights[i]) / treated.counts[i]
    return dot(terms, buffer[SCORE])


@jit_optimized
def _compute_concentration(score: Floats, squares: Floats) -> float:
    """Return Σ score⁴ / (Σ score²)², the inverse of the effective number of samples behind the variance."""
    for i in range(len(score)):
        squares[i] = score[i] * score[i]
    return dot(squares, squares) / dot(score, score) ** 2


@jit_no_alloc
def fit_moderate_effect(
    data: GlmData,
    fit: GlmFit,
    summary: PoolSummary,
    intercept_variances: Floats,
    samples: Indices,
    treated: TreatedGroups,
    y: Floats,
    is_inside: bool,
    buffer: Floats,
) -> tuple[float, float]:
    """Return the log fold change and its sandwich standard error, or NaN if the approximation may be inaccurate.

    Parameters
    ----------
    fit, summary, intercept_variances
        Of the pool.
    samples, y : ndarray of shape (treated,)
        The treated samples and their counts.
    is_inside
        Whether the pool contains them.
    buffer : ndarray of shape (COVARIATES + covariates, at least treated)
    """
    count = len(samples)
    weight_sum = dot(treated.weights, treated.weights)
    if weight_sum < count * (1 - MAX_TREATED_FRACTION) ** 2:
        return np.nan, np.nan
    _predict_means(data, fit, summary.means, samples, treated.groups, buffer)
    score = buffer[SCORE, :count]
    curvature = buffer[CURVATURE, :count]
    effect = null_score = information = 0.0
    step = np.inf
    for iteration in range(MAX_STEPS):
        _evaluate_effect(y, treated.weights, fit.family.square, effect, buffer)
        information = sum_values(curvature)
        step = sum_values(score) / information
        if iteration == 0:
            null_score = step * information
        effect += math.log1p(max(step, -0.9))
        if abs(step) < MAX_STEP or not abs(effect) < MAX_EFFECT:
            break
    if not (abs(step) < MAX_STEP and abs(effect) < MAX_EFFECT):
        return np.nan, np.nan
    if not _compute_concentration(score, buffer[POOL_VARIANCE, :count]) < MAX_CONCENTRATION:
        return np.nan, np.nan

    slope_share = 0.0  # The whitened covariates are nearly uncorrelated under the pool's weights too.
    for j in range(len(data.z)):
        slope_share += dot(curvature, buffer[COVARIATES + j]) ** 2 / (summary.information[j, j] * information)
    squares = dot(score, score) - 2 * step * dot(score, curvature) + step * step * dot(curvature, curvature)
    variance = squares * count / (count - 1) + _sum_pool_variance(treated, intercept_variances, buffer)
    error = math.sqrt(variance * (1 + slope_share)) / (information * (1 + step / 2))
    # Treated samples inside the pool have pulled its fit towards themselves.
    pull = null_score / (summary.total_information - information) if is_inside else 0.0
    bias = (abs(pull) + slope_share * is_inside) * abs(effect)
    absorbed = fit.family.square * _sum_absorbed_score(treated, buffer) / information
    if not (slope_share < MAX_SLOPE_SHARE and max(bias, absorbed) < MAX_BIAS * error):
        return np.nan, np.nan
    return effect + pull, error
