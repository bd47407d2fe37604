"""The observed statistic of the centered score test, and the terms that its permutations share.

With f the treated fraction of a sample's stratum and ε its null residual,

    N = Σ (x − f)·ε,    V = Σ (x − f)²·ε²,    T = N / √(V − N²/n).

Permutation within strata leaves f unchanged, so a draw needs only Σ ε and Σ (1 − 2f)·ε² over its treated samples.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.centered_design import (
    FIRST_TREATED,
    OUTSIDE_COUNT,
    POOL_COUNT,
    SEGMENT,
    STRATUM_GROUPS,
    TREATED_COUNT,
    CenteredDesign,
)
from permscreen.kernels.guide_variation import adjust_for_skew, compute_null_scale
from permscreen.kernels.jit import jit_inline, jit_kernel, jit_no_alloc, jit_optimized
from permscreen.kernels.score import is_too_sparse
from permscreen.kernels.status_codes import NO_INFORMATION, TESTED, TOO_FEW_COUNTS
from permscreen.kernels.ties import compute_tie_scale, count_missing_nonzero

type Floats = NDArray[np.float64]

NONZERO, SQUARES, TOTAL, SLOPES = range(4)
"""The columns of a row of sums: the number of non-zero responses, Σε², Σε, and then Σε·z for each covariate."""
ROUNDING = 2e-5
"""A variance below this fraction of the terms that it is the difference of is zero in float32."""
MISFIT_CHI_SQUARE = 25.0
MISFIT_SLOPE = 0.1
MISFIT_OFFSET = 0.4
"""The null fit misses a pair's samples if a score of theirs exceeds its expectation by `MISFIT_CHI_SQUARE`, and amounts
to this trend within strata, or this offset: on the log scale, or in standard deviations of a sample. An offset does not
bias N, and only dilutes V."""


class CenteredResponse(NamedTuple):
    """One response, in the order of `SampleOrder`."""

    residual: NDArray[np.float32]
    """ε scaled to a mean square of 1, followed by one 0."""
    y: Floats
    z: NDArray[np.float32]
    """(covariates, samples), centered within strata and scaled to unit variance."""
    information_scale: float
    """Converts the null variance of N to the information about an effect."""
    is_log_linear: bool


class ObservedPairs(NamedTuple):
    """One entry for each pair."""

    status: NDArray[np.uint8]
    is_misfit: NDArray[np.bool_]
    statistic: Floats
    """T divided by `null_scale`."""
    null_scale: Floats
    score: Floats
    """N standardized by `compute_score_variance`, guide variation included."""
    information: Floats
    """The inverse null variance of the effect, guide variation included."""
    center: Floats
    """Σ f·ε."""
    constant: Floats
    """Σ f²·ε²."""
    null_variance: Floats
    """The variance of N over permutations."""
    sample_count: Floats


@jit_inline
def compute_score_variance(variance: float, null_variance: float) -> float:
    """Return the variance by which N becomes close to a standard normal score.

    For sparse counts N / √V is skewed to the left, and N / √`null_variance` to the right. This mixture cancels the
    skewness to first order, as the signed root of the deviance does.
    """
    return (2 * null_variance + variance) / 3


@jit_optimized
def _sum_segment(response: CenteredResponse, start: int, stop: int, sums: Floats) -> None:
    nonzero_count = 0
    squares = 0.0
    total = 0.0
    for sample in range(np.uint64(start), np.uint64(stop)):
        residual = np.float64(response.residual[sample])
        nonzero_count += response.y[sample] != 0
        squares += residual * residual
        total += residual
    sums[NONZERO] = nonzero_count
    sums[SQUARES] = squares
    sums[TOTAL] = total
    for covariate in range(len(response.z)):
        total = 0.0
        for sample in range(np.uint64(start), np.uint64(stop)):
            total += np.float64(response.residual[sample]) * response.z[covariate, sample]
        sums[SLOPES + covariate] = total


@jit_inline
def sum_treated(
    design: CenteredDesign, residual: NDArray[np.float32], block: NDArray[np.int32], start: int, stop: int
) -> tuple[float, float]:
    """Return Σε and Σε² over the treated samples `start` to `stop` of one block."""
    total = 0.0
    squares = 0.0
    for index in range(np.uint64(block[FIRST_TREATED] + start), np.uint64(block[FIRST_TREATED] + stop)):
        value = np.float64(residual[np.uint32(design.treated[index])])
        total += value
        squares += value * value
    return total, squares


@jit_optimized
def _add_outside_slopes(design: CenteredDesign, response: CenteredResponse, exposure: int, sums: Floats) -> None:
    """Add Σε·z over the outside samples. This pass has no branches, so it also brings their residuals into cache."""
    start = np.uint64(design.treated_bounds[exposure])
    stop = np.uint64(design.treated_bounds[exposure + 1])
    for covariate in range(len(design.outside_z)):
        values = design.outside_z[covariate]
        total = np.float32(0.0)
        for index in range(start, stop):
            total += response.residual[np.uint32(design.treated[index])] * values[index]
        sums[SLOPES + covariate] += total


@jit_no_alloc
def _count_treated_nonzero(design: CenteredDesign, y: Floats, exposure: int, needs_total: bool) -> tuple[int, int, int]:
    """Return the non-zero treated samples, those of them outside the pool, and all treated samples.

    Without `needs_total`, counting ends with the first block that has a non-zero sample.
    """
    nonzero_count = outside_count = treated_count = 0
    for index in range(design.group_bounds[exposure, 0], design.group_bounds[exposure, STRATUM_GROUPS]):
        block = design.blocks[index]
        treated_count += block[TREATED_COUNT]
        for rank in range(block[TREATED_COUNT]):
            is_nonzero = y[design.treated[block[FIRST_TREATED] + rank]] != 0
            nonzero_count += is_nonzero
            outside_count += is_nonzero & (rank < block[OUTSIDE_COUNT])
        if nonzero_count and not needs_total:
            break
    return nonzero_count, outside_count, treated_count


@jit_optimized
def _sum_blocks(
    design: CenteredDesign, residual: NDArray[np.float32], segment_sums: Floats, exposure: int, sums: Floats
) -> tuple[float, float, float, float, float, int]:
    """Add the pair's samples to `sums`, except for the outside samples' slopes and non-zero counts.

    Return N, V, Σ f·ε, Σ f²·ε², the null variance of N, and n.
    """
    treated_total = treated_squares = center = constant = null_variance = 0.0
    all_total = all_squares = 0.0
    sample_count = 0
    bounds = design.group_bounds[exposure]
    for index in range(np.uint64(bounds[0]), np.uint64(bounds[STRATUM_GROUPS])):
        block = design.blocks[index]
        segment = np.uint32(block[SEGMENT])
        outside_total, outside_squares = sum_treated(design, residual, block, 0, block[OUTSIDE_COUNT])
        inside_total, inside_squares = sum_treated(design, residual, block, block[OUTSIDE_COUNT], block[TREATED_COUNT])
        total = segment_sums[segment, TOTAL] + outside_total
        squares = segment_sums[segment, SQUARES] + outside_squares
        size = block[POOL_COUNT] + block[OUTSIDE_COUNT]
        fraction = design.block_fractions[index, 0]
        center += fraction * total
        constant += fraction * fraction * squares
        null_variance += design.block_fractions[index, 1] * (size * squares - total * total)
        treated_total += outside_total + inside_total
        treated_squares += (outside_squares + inside_squares) * (1 - 2 * fraction)
        sample_count += size
        all_total += total
        all_squares += squares
    for column in range(len(sums)):
        total = 0.0
        if column == NONZERO or column >= SLOPES:
            for index in range(np.uint64(bounds[0]), np.uint64(bounds[STRATUM_GROUPS])):
                total += segment_sums[np.uint32(design.blocks[index, SEGMENT]), np.uint64(column)]
        sums[column] += total
    sums[TOTAL] += all_total
    sums[SQUARES] += all_squares
    return treated_total - center, treated_squares + constant, center, constant, null_variance, sample_count


@jit_no_alloc
def _is_misfit(sums: Floats, sample_count: int, information_scale: float) -> bool:
    """Return whether the response's null fit misses the pair's samples. It does not depend on their labels."""
    information = min(sample_count, information_scale * sums[SQUARES])
    if sums[TOTAL] ** 2 / sums[SQUARES] - 1 > max(MISFIT_CHI_SQUARE, MISFIT_OFFSET**2 * information):
        return True
    excess = 0.0
    for column in range(SLOPES, len(sums)):
        excess += sums[column] ** 2 / sums[SQUARES] - 1
    return excess > max(MISFIT_CHI_SQUARE, MISFIT_SLOPE**2 * information)


@jit_kernel
def observe_pairs(
    design: CenteredDesign,
    response: CenteredResponse,
    exposures: NDArray[np.int64],
    guide_variances: Floats,
    corrects_ties: NDArray[np.bool_],
    min_nonzero: int,
    side: int,
    out: ObservedPairs,
) -> None:
    """Fill entry i of `out` for `exposures[i]`. `guide_variances` and `corrects_ties` cover all exposures."""
    segment_sums = np.empty((len(design.segments), SLOPES + len(response.z)))
    for segment in range(len(design.segments)):
        _sum_segment(response, design.segments[segment, 0], design.segments[segment, 1], segment_sums[segment])
    sums = np.empty(segment_sums.shape[1])
    for entry, exposure in enumerate(exposures):
        sums.fill(0.0)
        if design.has_outside[exposure]:
            _add_outside_slopes(design, response, exposure, sums)
        total, variance, center, constant, null_variance, sample_count = _sum_blocks(
            design, response.residual, segment_sums, exposure, sums
        )
        inside_bound = design.treated_bounds[exposure + 1] - design.treated_bounds[exposure]
        needs_total = sums[NONZERO] <= max(min_nonzero, 0 if design.has_outside[exposure] else inside_bound)
        treated_nonzero, outside_nonzero, treated_count = _count_treated_nonzero(
            design, response.y, exposure, needs_total
        )
        sums[NONZERO] += outside_nonzero
        spread = variance - total * total / max(sample_count, 1)
        if sample_count and is_too_sparse(sums[NONZERO], sample_count, min_nonzero):
            out.status[entry] = TOO_FEW_COUNTS
            continue
        if not (spread > ROUNDING * (variance + constant) and null_variance > ROUNDING * constant):
            out.status[entry] = NO_INFORMATION
            continue
        information = response.information_scale * null_variance
        inflation = 1 + guide_variances[exposure] * information
        statistic = total / np.sqrt(spread)
        out.status[entry] = TESTED
        out.is_misfit[entry] = _is_misfit(sums, sample_count, response.information_scale)
        # T is studentized by V, so guide effects are too.
        robust_information = information * null_variance / variance
        guide_variance = guide_variances[exposure]
        if response.is_log_linear:
            guide_variance = adjust_for_skew(guide_variance, robust_information, statistic)
        out.null_scale[entry] = compute_null_scale(guide_variance, robust_information, statistic, side)
        if corrects_ties[exposure]:
            missing_count = count_missing_nonzero(treated_nonzero, sums[NONZERO], treated_count, sample_count)
            out.null_scale[entry] *= compute_tie_scale(missing_count, statistic, side)
        out.statistic[entry] = statistic / out.null_scale[entry]
        out.score[entry] = total / np.sqrt(compute_score_variance(variance, null_variance) * inflation)
        out.information[entry] = information / inflation
        out.center[entry] = center
        out.constant[entry] = constant
        out.null_variance[entry] = null_variance
        out.sample_count[entry] = sample_count
