"""The parts of a pair's score statistic that are computed once. The notation is that of `score_statistic`."""

from typing import NamedTuple

import numpy as np

from permscreen.kernels.algebra import (
    Floats,
    center_first_moments,
    center_second_moments,
    compute_group_means,
    compute_quadratic_form,
    dot,
    factorize_cholesky,
    solve_cholesky,
)
from permscreen.kernels.draws import allocate_aligned
from permscreen.kernels.jit import jit_allocating, jit_no_alloc, jit_optimized
from permscreen.kernels.pairs import Indices, Pair, count_pair_samples
from permscreen.kernels.score_rows import RESIDUAL, SQUARED, VARIANCE, WEIGHT, ScoreSums, ScoreTable, extract_moments
from permscreen.kernels.score_statistic import (
    INTERCEPT_C,
    INTERCEPT_G,
    INTERCEPT_INVERSE_A,
    MAX_BLOCKS,
    MEANS,
    SLOPE_C,
    SLOPE_G,
    SLOPE_INVERSE_A,
    SLOPE_TERMS,
    Float32Array,
    ScoreStatistic,
    get_lane_variance,
)
from permscreen.kernels.vectors import LANES, ROW_CHUNK


class LackOfFit(NamedTuple):
    """The distance between a response's null fit and the fit on a pair's own samples."""

    distance: float
    """g′A⁻¹g."""
    expected_distance: float
    """tr(A⁻¹C): the mean of `distance` if the null fit is unbiased on the pair's samples."""
    rank: int
    total_weight: float
    """ΣW."""


@jit_no_alloc
def _compute_dose_standardization(pair: Pair) -> tuple[float, float]:
    """Return the shift and the scale that map x into [-1, 1]. They reduce float32 error and do not change T.

    x is shifted only if every sample has a slot, because the others must keep x = 0.
    """
    shift = 0.0
    if len(pair.doses) == count_pair_samples(pair):
        for dose in pair.doses:
            shift += dose / len(pair.doses)
    scale = 0.0
    for dose in pair.doses:
        scale = max(scale, abs(dose - shift))
    return shift, scale


@jit_optimized
def _fill_slot_weights(pair: Pair, weights: Float32Array) -> None:
    shift, scale = _compute_dose_standardization(pair)
    for slot in range(len(pair.doses)):
        x = (pair.doses[slot] - shift) / scale
        row = weights[slot]
        for start in range(0, len(row), ROW_CHUNK):
            for column in range(ROW_CHUNK):
                row[np.uint64(start + column)] = x
        row[SQUARED] = x * x


@jit_allocating
def build_statistic(
    table: ScoreTable, pair: Pair, sums: ScoreSums, group_ends: Indices, ridge: Floats
) -> tuple[ScoreStatistic, LackOfFit]:
    """Compute A⁻¹, C and g for a pair, and the lack of fit of `table.fit` on its samples.

    Parameters
    ----------
    sums, group_ends
        The result of `compute_pair_sums`.
    ridge : (p, p) array
        A diagonal penalty on the slopes, added to A.
    """
    group_count = len(group_ends)
    slope_count = len(ridge)
    g = extract_moments(sums, RESIDUAL)
    a = extract_moments(sums, WEIGHT)
    c = extract_moments(sums, VARIANCE)

    means = np.empty((group_count, slope_count))
    cholesky = np.empty((slope_count, slope_count))
    slopes = np.zeros((3, max(slope_count, 1), slope_count))
    compute_group_means(a.first, means)
    center_second_moments(a, means, cholesky)
    center_second_moments(c, means, slopes[SLOPE_C, :slope_count])
    center_first_moments(g.first, means, slopes[SLOPE_G, 0])
    for j in range(slope_count):
        cholesky[j, j] += ridge[j, j]
    factorize_cholesky(cholesky, a.second, slope_count)
    expected_distance = 0.0
    rank = group_count
    for j in range(slope_count):
        slopes[SLOPE_INVERSE_A, j, j] = 1.0
        solve_cholesky(cholesky, slopes[SLOPE_INVERSE_A, j])
        expected_distance += dot(slopes[SLOPE_INVERSE_A, j], slopes[SLOPE_C, j])
        rank += cholesky[j, j] > 0
    distance = compute_quadratic_form(slopes[SLOPE_INVERSE_A, :slope_count], slopes[SLOPE_G, 0])
    slope_terms = np.empty(slopes.shape, np.float32)
    for i in range(slopes.size):
        slope_terms.flat[i] = slopes.flat[i]

    group_terms = np.empty((group_count, MEANS + 2 * slope_count), np.float32)
    total_weight = 0.0
    for group in range(group_count):
        terms = group_terms[group]
        terms[INTERCEPT_INVERSE_A] = 1 / a.first[group, 0]
        terms[INTERCEPT_G] = g.first[group, 0]
        terms[INTERCEPT_C] = c.first[group, 0]
        for j in range(slope_count):
            terms[MEANS + j] = means[group, j]
            terms[MEANS + slope_count + j] = c.first[group, j + 1] - c.first[group, 0] * means[group, j]
        distance += g.first[group, 0] ** 2 / a.first[group, 0]
        expected_distance += c.first[group, 0] / a.first[group, 0]
        total_weight += a.first[group, 0]

    width = table.rows.shape[1]
    weights = allocate_aligned(len(pair.doses), width)
    _fill_slot_weights(pair, weights)
    block_height = SLOPE_TERMS + 3 * slope_count + width
    workspace = allocate_aligned(MAX_BLOCKS * block_height, LANES).reshape(MAX_BLOCKS, block_height, LANES)
    inverse_n = 0.0 if table.information_scale > 0 else 1 / count_pair_samples(pair)
    statistic = ScoreStatistic(table.rows, weights, group_ends, group_terms, slope_terms, inverse_n, workspace)
    squared_unit = table.residual_unit**2
    return statistic, LackOfFit(distance * squared_unit, expected_distance * squared_unit, rank, total_weight)


@jit_no_alloc
def compute_information(statistic: ScoreStatistic, pair: Pair, residual_unit: float) -> float:
    """Return (ν′Wν)² / ΣR², the inverse sandwich variance of the coefficient of x.

    It reads the workspace, so the last evaluation of `statistic` must be `evaluate_observed` on `pair`.
    """
    workspace = statistic.workspace[0]
    slope_count = statistic.slope_terms.shape[2]
    curvature = 0.0  # ν′Wν = Σ x²·W − θ′ Σ x·W·z
    first_slot = 0
    for group in range(len(statistic.group_ends)):
        weight_sum = 0.0
        for slot in range(first_slot, statistic.group_ends[group]):
            x = np.float64(statistic.weights[slot, 0])
            weight = statistic.rows[pair.treated[slot], WEIGHT]
            weight_sum += x * weight
            curvature += x * x * weight
        curvature -= weight_sum**2 * statistic.group_terms[group, INTERCEPT_INVERSE_A]
        first_slot = statistic.group_ends[group]
    for j in range(slope_count):
        curvature -= workspace[SLOPE_TERMS + j, 0] * workspace[SLOPE_TERMS + 2 * slope_count + j, 0]
    _, dose_scale = _compute_dose_standardization(pair)
    return (curvature * dose_scale / residual_unit) ** 2 / get_lane_variance(workspace, 0)
