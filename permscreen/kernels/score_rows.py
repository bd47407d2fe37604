"""The per-sample rows of the score statistic, and their sums over a pair.

Let u be the weight of a sample in the variance: ε² for empirical studentization, and proportional to W for
information studentization. The sample's row is (ε, W, u, u, W·z, u·z). The statistic of a permutation depends only on
the sum of the treated samples' rows, weighted by x (by x² for the second u).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.algebra import Floats, Moments, add_first_moments, add_second_moments, dot
from permscreen.kernels.draws import SHARED, SIZE, SLOTS, allocate_aligned
from permscreen.kernels.glm import GlmData, GlmFit
from permscreen.kernels.jit import jit_allocating, jit_inline, jit_kernel, jit_no_alloc, jit_optimized
from permscreen.kernels.pairs import GROUP, STRATUM, Indices, Pair, Pool, gather_values
from permscreen.kernels.vectors import ROW_CHUNK, WIDE_LANES, load_vector, store_vector

RESIDUAL, WEIGHT, VARIANCE, SQUARED, COVARIATES = range(5)
"""The columns of a row. The first three are also terms of `ScoreSums.first`."""
NONZERO = 3
"""The last term of `ScoreSums.first`: the number of non-zero responses."""
TERM_COUNT = 4


class ScoreSums(NamedTuple):
    """Weighted moments of the p covariates, by stratum or by group."""

    first: Floats
    """(parts, TERM_COUNT, 1 + p): Σw and Σw·z for w = ε, W and u; then the non-zero count."""
    second: Floats
    """(parts, 2, p, p), or (1, 2, p, p) for all parts together: Σw·zz′ for w = W and u."""


class ScoreTable(NamedTuple):
    """The rows of one response over one pool."""

    frame: GlmData
    fit: GlmFit
    rows: NDArray[np.float32]
    """(pool size + capacity, width): the pool's rows, then a buffer for the treated samples outside the pool."""
    sums: ScoreSums
    """The pool's sums by stratum."""
    residual_unit: float
    """The root mean square of ε. Rows hold ε divided by it, which keeps them within the range of float32."""
    information_scale: float
    """u / W for information studentization; 0 for empirical studentization."""


@jit_no_alloc
def accumulate_terms(z: Floats, start: int, terms: Floats, first: Floats, second: Floats) -> None:
    """Add consecutive samples to one part of a `ScoreSums`.

    Parameters
    ----------
    z : (p, samples) array
        Covariates. The added samples begin at column `start`.
    terms : (TERM_COUNT, added samples) array
        ε, W, u and the non-zero indicator.
    first, second : (TERM_COUNT, 1 + p) and (2, p, p) arrays
        The part, updated in place.
    """
    for term in range(TERM_COUNT):
        covariate_count = 0 if term == NONZERO else len(z)
        add_first_moments(z[:covariate_count], start, terms[term], first[term])
        if WEIGHT <= term <= VARIANCE:
            add_second_moments(z, start, terms[term], second[term - WEIGHT])


@jit_allocating
def extract_moments(sums: ScoreSums, term: int) -> Moments:
    """Return the moments weighted by `term`: WEIGHT, VARIANCE, or RESIDUAL, which has first moments only."""
    first = np.empty((len(sums.first), sums.first.shape[2]))
    for part in range(len(first)):
        for column in range(first.shape[1]):
            first[part, column] = sums.first[part, term, column]
    return Moments(first, sums.second[0, max(term - WEIGHT, 0)])


@jit_optimized
def _add_samples(
    table: ScoreTable, z: Floats, start: int, terms: Floats, first: Floats, second: Floats, first_row: int
) -> None:
    """Write the rows of consecutive samples from `first_row` on, and add the samples to `first` and `second`.

    The arguments are those of `accumulate_terms`, but `terms` is a buffer that holds ε, W, any value and y on entry.
    """
    covariate_count = len(z)
    rows = table.rows[first_row:]
    residual = terms[RESIDUAL]
    weight = terms[WEIGHT]
    variance = terms[VARIANCE]
    nonzero = terms[NONZERO]
    for i in range(len(residual)):
        residual[i] *= 1 / table.residual_unit
        variance[i] = table.information_scale * weight[i] if table.information_scale > 0 else residual[i] * residual[i]
        nonzero[i] = nonzero[i] != 0
    for i in range(len(residual)):
        rows[i, RESIDUAL] = residual[i]
        rows[i, WEIGHT] = weight[i]
        rows[i, VARIANCE] = variance[i]
        rows[i, SQUARED] = variance[i]
    for j in range(covariate_count):
        covariate = z[j, start:]
        weight_column = np.uint64(COVARIATES + j)
        variance_column = np.uint64(COVARIATES + covariate_count + j)
        for i in range(len(residual)):
            rows[i, weight_column] = weight[i] * covariate[i]
            rows[i, variance_column] = variance[i] * covariate[i]
    accumulate_terms(z, start, terms, first, second)


@jit_no_alloc
def _estimate_scale(fit: GlmFit) -> float:
    """Return the GLM's scale parameter: 1 for discrete families, and Pearson's estimate for the others."""
    if fit.family.linear != 0:
        return 1.0
    scale = 0.0
    for i in range(len(fit.residual)):
        scale += fit.residual[i] ** 2 / fit.weight[i] / len(fit.residual)
    return scale


@jit_kernel
def build_score_table(data: GlmData, fit: GlmFit, pool: Pool, capacity: int, use_information: bool) -> ScoreTable:
    """Compute the rows and the stratum sums of a pool.

    Parameters
    ----------
    data, fit
        A response and its null fit, over samples that include `pool`.
    capacity : int
        The largest number of treated samples outside the pool that a pair can have.
    use_information : bool
        True for information studentization, False for empirical studentization.
    """
    covariate_count = len(data.z)
    stratum_count = len(pool.group_of_stratum)
    bounds = pool.bounds
    sum_of_squares = dot(fit.residual, fit.residual)
    residual_unit = np.sqrt(sum_of_squares / len(data.y)) if sum_of_squares > 0 else 1.0
    scale = _estimate_scale(fit) if use_information else 0.0

    used_width = COVARIATES + 2 * covariate_count
    width = (used_width + ROW_CHUNK - 1) // ROW_CHUNK * ROW_CHUNK
    rows = allocate_aligned(bounds[-1] - bounds[0] + capacity, width)
    if width > used_width:  # The padding is summed too, and uninitialized denormals would be slow.
        rows.fill(0)
    sums = ScoreSums(
        np.zeros((stratum_count, TERM_COUNT, covariate_count + 1)),
        np.zeros((stratum_count, 2, covariate_count, covariate_count)),
    )
    table = ScoreTable(data, fit, rows, sums, residual_unit, scale / residual_unit**2)
    for stratum in range(stratum_count):
        start = bounds[stratum]
        terms = np.empty((TERM_COUNT, bounds[stratum + 1] - start))
        residual = fit.residual[start:]
        weight = fit.weight[start:]
        y = data.y[start:]
        for i in range(terms.shape[1]):
            terms[RESIDUAL, i] = residual[i]
            terms[WEIGHT, i] = weight[i]
            terms[NONZERO, i] = y[i]
        _add_samples(table, data.z, start, terms, sums.first[stratum], sums.second[stratum], start - bounds[0])
    return table


@jit_inline
def _add_array(source: Floats, out: Floats) -> None:
    """Add `source` to `out`. Both are contiguous and have the same size."""
    vectorized_size = source.size // WIDE_LANES * WIDE_LANES
    for i in range(0, vectorized_size, WIDE_LANES):
        store_vector(out, i, load_vector(out, i) + load_vector(source, i))
    for i in range(source.size - vectorized_size):
        out.flat[vectorized_size + i] += source.flat[vectorized_size + i]


@jit_optimized
def _add_strata(strata: Indices, source: ScoreSums, first: Floats, second: Floats) -> None:
    """Add the parts of `source` that the rows of `strata` name to `first` and `second`."""
    for index in range(len(strata)):
        stratum = np.uint64(strata[index, STRATUM])
        _add_array(source.first[stratum], first)
        _add_array(source.second[stratum], second)


@jit_no_alloc
def _add_groups(
    table: ScoreTable, pool: Pool, pair: Pair, extra_z: Floats, buffer: Floats, sums: ScoreSums, group_ends: Indices
) -> None:
    """Fill `sums` and `group_ends`. `extra_z` has the covariates of `pair.extra`, and `buffer` holds their terms."""
    strata = pair.strata
    group = 0
    slot_count = 0
    first_stratum = 0
    extra_start = 0
    extra_stop = 0
    for index in range(len(strata)):
        slot_count += strata[index, SLOTS]
        extra_stop += strata[index, SIZE] - strata[index, SHARED]
        if index + 1 < len(strata) and strata[index + 1, GROUP] == strata[index, GROUP]:
            continue
        _add_strata(strata[first_stratum : index + 1], table.sums, sums.first[group], sums.second[0])
        samples = pair.extra[extra_start:extra_stop]
        terms = buffer[: TERM_COUNT * len(samples)].reshape(TERM_COUNT, len(samples))
        gather_values(table.fit.residual, samples, terms[RESIDUAL])
        gather_values(table.fit.weight, samples, terms[WEIGHT])
        gather_values(table.frame.y, samples, terms[NONZERO])
        first_row = pool.bounds[-1] - pool.bounds[0] + extra_start
        _add_samples(table, extra_z, extra_start, terms, sums.first[group], sums.second[0], first_row)
        group_ends[group] = slot_count
        group += 1
        extra_start = extra_stop
        first_stratum = index + 1


@jit_allocating
def compute_pair_sums(table: ScoreTable, pool: Pool, pair: Pair) -> tuple[ScoreSums, Indices]:
    """Sum the terms over a pair's samples, and write the rows of `pair.extra` to the buffer in `table.rows`.

    Returns
    -------
    sums : ScoreSums
        First moments for each group that the pair has, and second moments for all groups together.
    group_ends : (groups,) int64 array
        The end of each group's range of treated slots.
    """
    covariate_count = len(table.frame.z)
    group_count = 1
    for index in range(1, len(pair.strata)):
        group_count += pair.strata[index, GROUP] != pair.strata[index - 1, GROUP]
    sums = ScoreSums(
        np.zeros((group_count, TERM_COUNT, covariate_count + 1)),
        np.zeros((1, 2, covariate_count, covariate_count)),
    )
    group_ends = np.empty(group_count, np.int64)
    extra_z = np.empty((covariate_count, len(pair.extra)))
    for j in range(covariate_count):
        gather_values(table.frame.z[j], pair.extra, extra_z[j])
    _add_groups(table, pool, pair, extra_z, np.empty(TERM_COUNT * len(pair.extra)), sums, group_ends)
    return sums, group_ends
