"""The studentized score from sums of rows, for `LANES` permutations at once (Ai and Niu, equations 5 to 7).

Over a pair's samples let A = Z′WZ, C = Z′diag(u)Z and g = Z′ε. With sums over the treated samples,

    θ = A⁻¹ Σ x·W·z,    N = Σ x·ε − θ′g,    ΣR² = Σ x²·u − 2θ′ Σ x·u·z + θ′Cθ,    T = N / √(ΣR² − N²/n).

z is centred on its W-weighted mean m in each group, which leaves one θ for each group's intercept and a
p x p system for the slopes. `score_setup` computes the parts that do not depend on the permutation.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.algebra import Floats
from permscreen.kernels.draws import Picks, allocate_picks
from permscreen.kernels.jit import jit_allocating, jit_inline, jit_optimized
from permscreen.kernels.pairs import Indices, Pair
from permscreen.kernels.score_rows import COVARIATES, RESIDUAL, SQUARED, VARIANCE, WEIGHT
from permscreen.kernels.vectors import LANES, ROW_CHUNK, fill_vector, fma, load_vector, store_vector, sum_rows

type Float32Array = NDArray[np.float32]

VARIANCE_TOLERANCE = 2e-5
"""A variance below this fraction of its positive terms is float32 rounding error, and is treated as zero."""
MAX_BLOCKS = 8
"""The maximum number of blocks of `LANES` permutations that are evaluated together."""

INTERCEPT_INVERSE_A, INTERCEPT_G, INTERCEPT_C, MEANS = range(4)
"""The columns of `ScoreStatistic.group_terms`. From MEANS on come p values of m, then p of Σ u·(z − m)."""
SLOPE_INVERSE_A, SLOPE_C, SLOPE_G = range(3)
"""The matrices of `ScoreStatistic.slope_terms`. g is the first row of its matrix."""
SCORE, POSITIVE, NEGATIVE, SLOPE_TERMS = range(4)
"""The rows of a block of `ScoreStatistic.workspace`: N, and ΣR² = POSITIVE − 2·NEGATIVE. From SLOPE_TERMS on come
p rows each of Σ x·W·(z − m), of C's cross term minus Σ x·u·(z − m), and of θ; then the current sum of rows."""


class ScoreStatistic(NamedTuple):
    """The values that all permutations of one pair share, and their workspace."""

    rows: Float32Array
    """`ScoreTable.rows`."""
    weights: Float32Array
    """(slots, width): the standardized x of each treated slot, and x² in column SQUARED."""
    group_ends: Indices
    """(groups,): the end of each group's range of slots."""
    group_terms: Float32Array
    """(groups, MEANS + 2p)."""
    slope_terms: Float32Array
    """(3, max(p, 1), p)."""
    inverse_n: float
    """1/n for empirical studentization; 0 for information studentization, whose variance is not centred."""
    workspace: Float32Array
    """(MAX_BLOCKS, SLOPE_TERMS + 3p + width, LANES)."""


@jit_inline
def get_lane_variance(workspace: Float32Array, lane: int) -> float:
    """Return ΣR² of one permutation, from a block of the workspace after `evaluate_permutations`."""
    return np.float64(workspace[POSITIVE, lane]) - 2 * np.float64(workspace[NEGATIVE, lane])


@jit_inline
def _add_group(statistic: ScoreStatistic, group: int, picks: NDArray[np.uint32], workspace: Float32Array) -> None:
    """Sum the rows that `picks` selects in one group, and add the terms of that group's intercept to `workspace`."""
    slope_count = statistic.slope_terms.shape[2]
    terms = statistic.group_terms[group]
    sums = workspace[SLOPE_TERMS + 3 * slope_count :]
    first_slot = statistic.group_ends[group - 1] if group else 0
    for column in range(0, statistic.rows.shape[1], ROW_CHUNK):
        sum_rows(statistic.rows, column, picks, statistic.weights, first_slot, statistic.group_ends[group], sums)

    weight = load_vector(sums, WEIGHT * LANES)
    variance = load_vector(sums, VARIANCE * LANES)
    intercept = weight * terms[INTERCEPT_INVERSE_A]
    score = load_vector(sums, RESIDUAL * LANES) - intercept * terms[INTERCEPT_G]
    positive = fma(intercept * intercept, terms[INTERCEPT_C], load_vector(sums, SQUARED * LANES))
    store_vector(workspace, SCORE * LANES, load_vector(workspace, SCORE * LANES) + score)
    store_vector(workspace, POSITIVE * LANES, load_vector(workspace, POSITIVE * LANES) + positive)
    store_vector(workspace, NEGATIVE * LANES, fma(intercept, variance, load_vector(workspace, NEGATIVE * LANES)))
    for j in range(slope_count):
        moment_offset = (SLOPE_TERMS + j) * LANES
        cross_offset = (SLOPE_TERMS + slope_count + j) * LANES
        mean = terms[np.uint64(MEANS + j)]
        weight_moment = fma(weight, -mean, load_vector(sums, (COVARIATES + j) * LANES))
        store_vector(workspace, moment_offset, load_vector(workspace, moment_offset) + weight_moment)
        variance_moment = fma(variance, -mean, load_vector(sums, (COVARIATES + slope_count + j) * LANES))
        cross = fma(intercept, terms[np.uint64(MEANS + slope_count + j)], load_vector(workspace, cross_offset))
        store_vector(workspace, cross_offset, cross - variance_moment)


@jit_inline
def _add_slopes(slope_terms: Float32Array, workspace: Float32Array) -> None:
    """Solve for the slopes θ, and add their terms to N and ΣR² in `workspace`."""
    slope_count = slope_terms.shape[2]
    zero = fill_vector(workspace, 0.0)
    moment_offset = SLOPE_TERMS * LANES
    cross_offset = (SLOPE_TERMS + slope_count) * LANES
    theta_offset = (SLOPE_TERMS + 2 * slope_count) * LANES
    for j in range(slope_count):
        theta = zero
        for k in range(slope_count):
            theta = fma(load_vector(workspace, moment_offset + k * LANES), slope_terms[SLOPE_INVERSE_A, j, k], theta)
        store_vector(workspace, theta_offset + j * LANES, theta)

    score = load_vector(workspace, SCORE * LANES)
    positive = load_vector(workspace, POSITIVE * LANES)
    negative = load_vector(workspace, NEGATIVE * LANES)
    for j in range(slope_count):
        theta = load_vector(workspace, theta_offset + j * LANES)
        c_theta = zero
        for k in range(slope_count):
            c_theta = fma(load_vector(workspace, theta_offset + k * LANES), slope_terms[SLOPE_C, j, k], c_theta)
        score -= theta * slope_terms[SLOPE_G, 0, j]
        positive = fma(theta, c_theta, positive)
        negative -= theta * load_vector(workspace, cross_offset + j * LANES)
    store_vector(workspace, SCORE * LANES, score)
    store_vector(workspace, POSITIVE * LANES, positive)
    store_vector(workspace, NEGATIVE * LANES, negative)


@jit_optimized
def evaluate_permutations(statistic: ScoreStatistic, picks: Picks, out: Floats) -> None:
    """Compute T for blocks of permutations. Their intermediate terms stay in `statistic.workspace`.

    Parameters
    ----------
    picks : (blocks, slots, LANES) uint32 array
        The offset in `statistic.rows` of the sample that fills each treated slot. At most MAX_BLOCKS blocks.
    out : float64 array of at least blocks * LANES
        Output: T, or NaN where its variance is zero.
    """
    for block in range(len(picks)):
        workspace = statistic.workspace[block]
        for row in range(SLOPE_TERMS + 2 * statistic.slope_terms.shape[2]):
            store_vector(workspace, row * LANES, fill_vector(workspace, 0.0))
    # Groups are the outer loop, so that a group's rows stay in cache for all blocks.
    for group in range(len(statistic.group_ends)):
        for block in range(len(picks)):
            _add_group(statistic, group, picks[block], statistic.workspace[block])
    for block in range(len(picks)):
        workspace = statistic.workspace[block]
        block_out = out[block * LANES :]
        _add_slopes(statistic.slope_terms, workspace)
        for lane in range(LANES):
            score = np.float64(workspace[SCORE, lane])
            variance = get_lane_variance(workspace, lane) - score * score * statistic.inverse_n
            is_defined = variance > VARIANCE_TOLERANCE * workspace[POSITIVE, lane]
            block_out[lane] = score / np.sqrt(variance) if is_defined else np.nan


@jit_allocating
def evaluate_observed(statistic: ScoreStatistic, pair: Pair) -> float:
    """Return the observed T. It uses the arithmetic of the permuted values, so that ties stay ties."""
    picks = allocate_picks(1, len(pair.treated))
    for slot in range(len(pair.treated)):
        store_vector(picks, slot * LANES, fill_vector(picks, pair.treated[slot] * statistic.rows.shape[1]))
    out = np.empty(LANES)
    evaluate_permutations(statistic, picks, out)
    return out[0]
