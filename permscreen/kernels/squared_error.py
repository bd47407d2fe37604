"""The improvement in mean squared error of one pair (Hudson 2023, Example 1 and §7).

The basis at sample i is h_i = ν_i·b_i, scaled so that the mean of hh′ is the identity. Either every sample of the
pair is listed, with ν absorbed in b, or the treated samples are followed by a weighted subsample of the comparison
samples, which estimates their part of each variance.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.improvement_interval import BootstrapSpec, FitSummary, compute_interval
from permscreen.kernels.jit import jit_allocating, jit_kernel
from permscreen.kernels.moments import add_combination, add_weighted_gram, add_weighted_sums
from permscreen.kernels.smoothness import SmoothnessRule, maximize_improvement

type Floats = NDArray[np.float64]
type Singles = NDArray[np.float32]
type Ints = NDArray[np.int64]

GRAM_ROUNDING = 1e-6
"""The relative rounding error of a float32 Gram matrix. It is added to variances, so that none rounds to zero."""


class BasisRows(NamedTuple):
    """The listed samples of one exposure. Vectors have one entry for each."""

    basis: Singles
    """b, of shape (directions, padded samples)."""
    nu: Floats
    sampling_weights: Floats
    shifts: Floats
    """ε = residual − shift·τ, where τ is the effect: ê if Y was fitted on the comparison samples only, else zero."""


class ResidualRows(NamedTuple):
    """One response at the listed samples, scaled so that the pair's residuals have a mean square of 1."""

    residuals: Floats
    stratum_variances: Floats
    """The mean squared residual in each listed sample's stratum. Empty if X is not exchangeable under the null."""
    score: Floats
    """c: the mean of ε·h over all samples of the pair."""
    sample_count: int
    degrees_of_freedom: float


class SummarizedRows(NamedTuple):
    """The treated samples of a binary exposure, sorted by stratum, then the subsample; and the fit ê of X."""

    treated_count: int
    features: Singles
    """Shape (features, padded listed samples)."""
    groups: Ints
    strata: Ints
    stratum_sizes: Floats
    """The number of samples in each of `strata`: the pair's for a treated sample, and the pool's for the others."""
    propensity_coefficients: Floats
    """The intercept of each group, then the slope of each feature."""
    vectors: Floats
    """Shape (directions, effect functions): b = vectors·g."""
    is_in_pool: bool
    sample_count: int


class PoolFit(NamedTuple):
    """The regression of one response on the covariates in a pool, and the sums of its residuals r."""

    intercepts: Floats
    negated_slopes: Floats
    moments: Floats
    """Shape (groups + features, effect functions): Σ r·g in each group, then Σ r·feature·g."""
    stratum_squares: Floats
    """Σ r² in each stratum."""
    sum_of_squares: float
    parameter_count: float


@jit_allocating
def _compute_score_covariance(rows: BasisRows, response: ResidualRows) -> Floats:
    """Return the lower triangle of the multiplier covariance of c, followed by a row and a column of zeros."""
    size = len(response.score)
    weights = np.empty(len(rows.nu))
    for i in range(len(weights)):
        product = rows.nu[i] * response.residuals[i]
        weights[i] = rows.sampling_weights[i] * product * product
    covariance = np.zeros((size + 1, size + 1))
    add_weighted_gram(rows.basis, weights, size, size, covariance)
    for j in range(size):
        covariance[j, j] *= 1 + GRAM_ROUNDING
        for k in range(j + 1):
            centered = covariance[j, k] / response.sample_count - response.score[j] * response.score[k]
            covariance[j, k] = centered / response.degrees_of_freedom
    return covariance


@jit_allocating
def _compute_pooled_covariance(rows: BasisRows, response: ResidualRows) -> Floats:
    """Return the lower triangle of the covariance of c when each ε² is replaced by the mean of its stratum."""
    size = len(response.score)
    weights = np.empty(len(rows.nu))
    for i in range(len(weights)):
        weights[i] = rows.sampling_weights[i] * rows.nu[i] * rows.nu[i] * response.stratum_variances[i]
    covariance = np.zeros((size, size))
    add_weighted_gram(rows.basis, weights, size, size, covariance)
    for j in range(size):
        for k in range(j + 1):
            covariance[j, k] /= response.sample_count * response.degrees_of_freedom
    return covariance


@jit_allocating
def _add_influence_moments(rows: BasisRows, response: ResidualRows, coefficients: Floats, covariance: Floats) -> float:
    """Fill the last row of `covariance`, and return the mean of ε².

    By Lemma 1 the influence function of the fit f = ν·τ is u = ε² − (ε − f)².
    """
    size = len(coefficients)
    effects = np.zeros(len(rows.nu))
    add_combination(rows.basis, coefficients, effects)
    weights = np.empty(len(effects))
    influence_squares = 0.0
    shifted_squares = 0.0
    for i in range(len(effects)):
        fitted = rows.nu[i] * effects[i]
        shift = rows.shifts[i] * effects[i]
        epsilon = response.residuals[i] - shift
        influence = (2 * epsilon - fitted) * fitted
        influence_squares += rows.sampling_weights[i] * influence * influence
        shifted_squares += rows.sampling_weights[i] * shift * shift
        weights[i] = rows.sampling_weights[i] * influence * rows.nu[i] * epsilon

    count = response.sample_count
    mean = 0.0
    for j in range(size):
        mean += (2 * response.score[j] - coefficients[j]) * coefficients[j]
    last_row = covariance[size]
    add_weighted_sums(rows.basis, weights, 0, len(weights), last_row[:size])
    for j in range(size):
        last_row[j] = (last_row[j] / count - mean * response.score[j]) / response.degrees_of_freedom
    last_row[size] = max(influence_squares / count - mean * mean, 0.0) / response.degrees_of_freedom
    return 1 - shifted_squares / count


@jit_kernel
def compute_score_covariance(rows: BasisRows, response: ResidualRows) -> Floats:
    """Return the lower triangle of the multiplier covariance of c."""
    return _compute_score_covariance(rows, response)[:-1, :-1].copy()


@jit_kernel
def estimate_squared_error(
    rows: BasisRows, response: ResidualRows, rule: SmoothnessRule, bootstrap: BootstrapSpec
) -> tuple[float, ...]:
    """Return the estimate of Ψ, its two limits, the p-value and the null fit's error, on the scale of `response`."""
    covariance = _compute_score_covariance(rows, response)
    statistic, coefficients = maximize_improvement(response.score, covariance, rule)
    null_error = _add_influence_moments(rows, response, coefficients, covariance)
    is_pooled = bootstrap.use_pooled_draws and len(response.stratum_variances) > 0
    pooled_covariance = _compute_pooled_covariance(rows, response) if is_pooled else np.zeros((0, 0))
    fit = FitSummary(response.score, statistic, statistic, covariance, pooled_covariance, response.sample_count)
    value, low, high, p_value = compute_interval(fit, rule, bootstrap)
    return value, low, high, p_value, null_error


@jit_kernel
def sum_pool_moments(features: Singles, residuals: Floats, group_bounds: Ints, effect_count: int) -> Floats:
    """Return `PoolFit.moments` for `residuals` of order 1. The effect functions g are the leading features."""
    group_count = len(group_bounds) - 1
    moments = np.zeros((group_count + len(features), effect_count))
    for group in range(group_count):
        add_weighted_sums(features, residuals, group_bounds[group], group_bounds[group + 1], moments[group])
    gram = moments[group_count:]
    add_weighted_gram(features, residuals, len(features), effect_count, gram)
    for j in range(effect_count):
        for k in range(j):
            gram[k, j] = gram[j, k]
    return moments


@jit_kernel
def compute_summarized_residuals(
    design: SummarizedRows, rows: BasisRows, pool: PoolFit, y: Floats
) -> tuple[Floats, Floats, Floats, float]:
    """Return the first three fields of `ResidualRows`, and the mean square by which they were scaled.

    The score is exact: Σ (x − ê)·r·g is the treated samples' term, minus `pool.moments` weighted by the coefficients
    of ê. `y` is the response at the listed samples.
    """
    residuals = np.empty(len(y))
    for i in range(len(y)):
        residuals[i] = y[i] - pool.intercepts[design.groups[i]]
    add_combination(design.features, pool.negated_slopes, residuals)

    variances = np.empty(len(y))
    for i in range(design.treated_count, len(y)):
        variances[i] = pool.stratum_squares[design.strata[i]] / design.stratum_sizes[i]
    sum_of_squares = pool.sum_of_squares
    start = 0
    while start < design.treated_count:
        stop = start
        outside_squares = 0.0
        while stop < design.treated_count and design.strata[stop] == design.strata[start]:
            outside_squares += 0.0 if design.is_in_pool else residuals[stop] * residuals[stop]
            stop += 1
        sum_of_squares += outside_squares
        for i in range(start, stop):
            variances[i] = (pool.stratum_squares[design.strata[i]] + outside_squares) / design.stratum_sizes[i]
        start = stop

    mean_square = sum_of_squares / design.sample_count
    scale = 1 / np.sqrt(mean_square)
    weights = np.empty(len(y))
    for i in range(len(y)):
        residuals[i] *= scale
        variances[i] /= mean_square
        weights[i] = (1 - rows.shifts[i]) * residuals[i] / design.sample_count
    score = np.zeros(len(design.vectors))
    add_weighted_sums(rows.basis, weights, 0, design.treated_count, score)
    for k in range(pool.moments.shape[1]):
        pool_sum = 0.0
        for j in range(len(pool.moments)):
            pool_sum += design.propensity_coefficients[j] * pool.moments[j, k]
        for j in range(len(score)):
            score[j] -= design.vectors[j, k] * pool_sum * (scale / design.sample_count)
    return residuals, variances, score, mean_square
