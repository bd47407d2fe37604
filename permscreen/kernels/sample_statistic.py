"""The statistic of a pair whose samples are wells, animals or donors.

Samples of unequal size have score residuals ε of unequal variance, so those are not exchangeable. Their Pearson
residuals u = ε/√W nearly are. With ν the least-squares residual of X on the strata and the covariates,

    T = ν′u / (‖ν‖·s),

where s² is the residual variance of u on the same. ‖ν‖ is recomputed for every permutation.
"""

import math
from typing import NamedTuple

import numpy as np

from permscreen.kernels.algebra import RANK_TOLERANCE, Floats, dot
from permscreen.kernels.draws import SIZE, START
from permscreen.kernels.families import GlmFamily, compute_variance, is_count
from permscreen.kernels.glm import fit_glm, make_zero_penalty
from permscreen.kernels.jit import jit_allocating, jit_no_alloc, jit_optimized
from permscreen.kernels.likelihood import GlmData, GlmFit
from permscreen.kernels.pairs import Indices, Pair

VARIANCE_COMPONENT_ITERATIONS = 3
MIN_RELATIVE_RESIDUAL = 1e-8
"""Residuals below this fraction of the response are rounding or convergence error."""


class SampleStatistic(NamedTuple):
    """What all permutations of one pair share."""

    rows: Floats
    """Shape (samples, 1 + rank): u/s, then an orthonormal basis of the covariates; all centered within strata."""
    exposure_sum_of_squares: float
    """Of X within strata."""
    degrees_of_freedom: int
    """Of s². It is 0 if the response leaves no residual to test."""
    information: float
    """The inverse sampling variance of the coefficient of X."""


@jit_allocating
def _estimate_precisions(fit: GlmFit, cell_counts: Floats) -> Floats:
    """Return 1 / (between + within / cells), fitted to the squared Pearson residuals by weighted least squares."""
    precisions = np.ones(len(cell_counts))
    for _ in range(VARIANCE_COMPONENT_ITERATIONS):
        sums = np.zeros(5)
        for i in range(len(cell_counts)):
            weight = precisions[i] ** 2
            inverse_size = 1 / cell_counts[i]
            square = fit.residual[i] ** 2 / fit.weight[i]
            sums[0] += weight
            sums[1] += weight * inverse_size
            sums[2] += weight * inverse_size**2
            sums[3] += weight * square
            sums[4] += weight * square * inverse_size
        determinant = sums[0] * sums[2] - sums[1] ** 2
        if not (determinant > RANK_TOLERANCE * sums[0] * sums[2] and sums[3] > 0):
            break
        between = max(sums[2] * sums[3] - sums[1] * sums[4], 0.0)
        within = max(sums[0] * sums[4] - sums[1] * sums[3], 0.0)
        for i in range(len(cell_counts)):
            precisions[i] = (between + within * sums[1] / sums[0]) / (between + within / cell_counts[i])
    return precisions


@jit_allocating
def fit_sample_model(data: GlmData, cell_counts: Floats, family: GlmFamily, group_count: int) -> GlmFit:
    """Fit the null model and its variance to a pair's samples, which hold `cell_counts` cells.

    Counts are sums over cells, and the family describes how their variance grows. Other responses are means over
    cells, and are weighted by their estimated precision.
    """
    penalty = make_zero_penalty(len(data.z))
    fit = fit_glm(data, family, group_count, penalty)
    if is_count(family):
        return fit
    precisions = _estimate_precisions(fit, cell_counts)
    return fit_glm(GlmData(data.z, data.y, data.runs, precisions, data.offset), family, group_count, penalty)


@jit_no_alloc
def _project_out(strata: Indices, basis: Floats, values: Floats) -> None:
    """Center `values` within strata, and remove its components along the orthonormal rows of `basis`."""
    for stratum in range(len(strata)):
        segment = values[strata[stratum, START] : strata[stratum, START] + strata[stratum, SIZE]]
        total = 0.0
        for value in segment:
            total += value
        for i in range(len(segment)):
            segment[i] -= total / len(segment)
    for j in range(len(basis)):
        coefficient = dot(basis[j], values)
        for i in range(len(values)):
            values[i] -= coefficient * basis[j, i]


@jit_no_alloc
def _sum_weighted_squares(strata: Indices, x: Floats, weight: Floats) -> float:
    """Return Σ W·(x − m)², where m is the weighted mean of x in the stratum."""
    total = 0.0
    for stratum in range(len(strata)):
        weight_sum = 0.0
        weighted_sum = 0.0
        for i in range(strata[stratum, START], strata[stratum, START] + strata[stratum, SIZE]):
            weight_sum += weight[i]
            weighted_sum += weight[i] * x[i]
            total += weight[i] * x[i] ** 2
        total -= weighted_sum**2 / weight_sum
    return total


@jit_allocating
def build_sample_statistic(data: GlmData, fit: GlmFit, pair: Pair) -> SampleStatistic:
    """Return the statistic of `pair`, whose samples are all those of `data`, from their null `fit`."""
    sample_count = len(data.y)
    basis = np.empty_like(data.z)
    rank = 0
    for j in range(len(data.z)):
        column = basis[rank]
        for i in range(sample_count):
            column[i] = data.z[j, i]
        _project_out(pair.strata, basis[:rank], column)
        sum_of_squares = dot(column, column)
        if sum_of_squares > RANK_TOLERANCE * sample_count:  # z has unit variance.
            for i in range(sample_count):
                column[i] /= math.sqrt(sum_of_squares)
            rank += 1

    pearson = np.empty(sample_count)
    response_scale = 0.0
    for i in range(sample_count):
        pearson[i] = fit.residual[i] / math.sqrt(fit.weight[i])
        response_scale += data.y[i] ** 2 / compute_variance(fit.family, fit.mean[i])
    _project_out(pair.strata, basis[:rank], pearson)
    degrees_of_freedom = sample_count - len(pair.strata) - rank
    if degrees_of_freedom < 1 or not dot(pearson, pearson) > MIN_RELATIVE_RESIDUAL**2 * response_scale:
        return SampleStatistic(np.empty((0, 0)), 0.0, 0, 0.0)
    variance = dot(pearson, pearson) / degrees_of_freedom
    rows = np.empty((sample_count, 1 + rank))
    for i in range(sample_count):
        rows[i, 0] = pearson[i] / math.sqrt(variance)
        for j in range(rank):
            rows[i, 1 + j] = basis[j, i]

    x = np.zeros(sample_count)
    for slot in range(len(pair.treated)):
        x[pair.treated[slot]] = pair.doses[slot]
    information = _sum_weighted_squares(pair.strata, x, fit.weight) / variance
    _project_out(pair.strata, basis[:0], x)
    return SampleStatistic(rows, dot(x, x), degrees_of_freedom, information)


@jit_optimized
def sum_picked_rows(rows: Floats, doses: Floats, picks: Indices, sums: Floats) -> None:
    """Write Σ dose·row to `sums`, of shape (permutations, columns). `picks` has shape (treated, permutations)."""
    for permutation in range(len(sums)):
        for column in range(rows.shape[1]):
            total = 0.0
            for slot in range(len(doses)):
                total += doses[slot] * rows[np.uint64(picks[slot, permutation]), column]
            sums[permutation, column] = total


@jit_optimized
def studentize_sums(statistic: SampleStatistic, sums: Floats, out: Floats) -> None:
    """Write T for each row of `sums` to `out`; NaN where the covariates explain all of X."""
    min_variance = RANK_TOLERANCE * statistic.exposure_sum_of_squares
    for permutation in range(len(sums)):
        variance = statistic.exposure_sum_of_squares
        for column in range(1, sums.shape[1]):
            variance -= sums[permutation, column] ** 2
        out[permutation] = sums[permutation, 0] / math.sqrt(variance) if variance > min_variance else np.nan
