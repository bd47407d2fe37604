"""Sums over the treated samples of a response, for guide agreement, guide efficacy and responder scores.

A segment is the samples of one pool in one stratum. Residuals have a mean square of 1, in the order of `SampleOrder`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.jit import jit_kernel, jit_no_alloc

type Floats = NDArray[np.float64]
type Indices = NDArray[np.int64]

TOTAL, SQUARES = range(2)
"""The columns of segment sums."""
CONCORDANT_COUNT, REST_SCORE, TOP_EXCESS = range(3)
"""The columns that `compare_guides` returns."""
PROJECTION, SIGNAL, WEIGHT_SQUARES, RESPONSE_COUNT = range(4)
"""The columns of `SignatureSums.guides`."""
FOLD_COUNT = 5
SIGNATURE_THRESHOLD = 2.5
"""A response's weight in a signature is its z-score, soft-thresholded at this value."""
MAX_RESIDUAL = 4.0
"""Residuals are clipped in a cell's score, so that one count of a sparse gene does not dominate it."""


class TreatedLayout(NamedTuple):
    """The treated samples of some exposures. An entry is one of them, in a stratum that has comparison samples."""

    segment_bounds: Indices
    bounds: Indices
    """Exposure i has the entries `bounds[i]` to `bounds[i + 1]`, sorted by segment."""
    positions: Indices
    segments: Indices
    is_inside: NDArray[np.bool_]
    """Whether the sample is part of its segment, as at high MOI."""
    comparison_counts: Indices
    """The untreated samples in the entry's segment."""
    guide_bounds: Indices
    """Exposure i has the guides `guide_bounds[i]` to `guide_bounds[i + 1]`."""
    member_bounds: Indices
    members: Indices
    """The entries of each guide, counted from its exposure's first."""


class SignatureSums(NamedTuple):
    """The state that `add_response` updates, with its constants."""

    folds: Indices
    reference_bounds: Indices
    reference_positions: Indices
    """For each exposure, the comparison samples whose scores give the null distribution."""
    reference_segments: Indices
    shared_variances: Floats
    """For each exposure, the covariance of two centered treated samples, which the comparison means cause."""
    scores: Floats
    reference_scores: Floats
    fold_squares: Floats
    """(exposures, folds): the sum of the squared weights."""
    guides: Floats


@jit_kernel
def sum_segments(values: Floats, bounds: Indices) -> Floats:
    """Return the sum and the sum of squares of each segment, with shape (segments, 2)."""
    sums = np.empty((len(bounds) - 1, 2))
    for segment in range(len(sums)):
        total = 0.0
        squares = 0.0
        for position in range(bounds[segment], bounds[segment + 1]):
            total += values[position]
            squares += values[position] ** 2
        sums[segment, TOTAL] = total
        sums[segment, SQUARES] = squares
    return sums


@jit_kernel
def center_treated(
    layout: TreatedLayout, exposure: int, values: Floats, sums: Floats, means: Floats, out: Floats
) -> None:
    """Write the comparison mean of the exposure's segments to `means`, and its entries less that mean to `out`."""
    start = layout.bounds[exposure]
    stop = layout.bounds[exposure + 1]
    for entry in range(start, stop):
        out[entry - start] = values[layout.positions[entry]]
    inside_total = 0.0
    for entry in range(start, stop):
        segment = layout.segments[entry]
        inside_total += out[entry - start] * layout.is_inside[entry]
        if entry + 1 == stop or layout.segments[entry + 1] != segment:
            means[segment] = (sums[segment, TOTAL] - inside_total) / layout.comparison_counts[entry]
            inside_total = 0.0
    for entry in range(start, stop):
        out[entry - start] -= means[layout.segments[entry]]


@jit_no_alloc
def _sum_guide(layout: TreatedLayout, guide: int, centered: Floats) -> tuple[int, float, float]:
    total = 0.0
    squares = 0.0
    for member in range(layout.member_bounds[guide], layout.member_bounds[guide + 1]):
        total += centered[layout.members[member]]
        squares += centered[layout.members[member]] ** 2
    return layout.member_bounds[guide + 1] - layout.member_bounds[guide], total, squares


@jit_no_alloc
def _score_kept_entries(
    layout: TreatedLayout, exposure: int, residual: Floats, sums: Floats, is_kept: NDArray[np.bool_]
) -> tuple[float, float, float]:
    """Return N, V and the permutation variance of N of the centered score test, with only the kept treated samples."""
    start = layout.bounds[exposure]
    stop = layout.bounds[exposure + 1]
    numerator = variance = null_variance = 0.0
    count = total = squares = inside_total = inside_squares = 0.0
    for entry in range(start, stop):
        segment = layout.segments[entry]
        value = residual[layout.positions[entry]]
        count += is_kept[entry - start]
        total += value * is_kept[entry - start]
        squares += value**2 * is_kept[entry - start]
        inside_total += value * layout.is_inside[entry]
        inside_squares += value**2 * layout.is_inside[entry]
        if entry + 1 < stop and layout.segments[entry + 1] == segment:
            continue
        if count:
            size = count + layout.comparison_counts[entry]
            fraction = count / size
            all_total = sums[segment, TOTAL] - inside_total + total
            all_squares = sums[segment, SQUARES] - inside_squares + squares
            numerator += total - fraction * all_total
            variance += (1 - 2 * fraction) * squares + fraction**2 * all_squares
            null_variance += fraction * (1 - fraction) * (size * all_squares - all_total**2) / (size - 1)
        count = total = squares = inside_total = inside_squares = 0.0
    return numerator, variance, null_variance


@jit_kernel
def compare_guides(
    layout: TreatedLayout,
    exposures: Indices,
    residual: Floats,
    sums: Floats,
    exposure_variances: Floats,
    guide_variance: float,
) -> Floats:
    """Return a row for each of `exposures`. Its two z-scores are positive in the direction of the exposure's effect.

    The top guide has the largest z-score in that direction. `REST_SCORE` is the score without its samples, and
    `TOP_EXCESS` compares its samples with the rest. Both are NaN if it has all the samples. `exposure_variances`
    (exposures,) and `guide_variance` are what guide variation adds to the mean residual of an exposure and of a guide.
    """
    out = np.full((len(exposures), 3), np.nan)
    means = np.empty(len(sums))
    for row, exposure in enumerate(exposures):
        count = layout.bounds[exposure + 1] - layout.bounds[exposure]
        centered = np.empty(count)
        center_treated(layout, exposure, residual, sums, means, centered)
        total = squares = 0.0
        for value in centered:
            total += value
            squares += value**2
        sign = 1.0 if total > 0 else -1.0
        top_guide = concordant_count = 0
        top_score = -np.inf
        size_squares = size_total = 0.0
        for guide in range(layout.guide_bounds[exposure], layout.guide_bounds[exposure + 1]):
            size, guide_total, _ = _sum_guide(layout, guide, centered)
            concordant_count += sign * guide_total > 0
            size_squares += size**2
            size_total += size
            if size and sign * guide_total / np.sqrt(size) > top_score:
                top_score = sign * guide_total / np.sqrt(size)
                top_guide = guide
        out[row, CONCORDANT_COUNT] = concordant_count
        if not size_total:
            continue
        top_size, top_total, _ = _sum_guide(layout, top_guide, centered)
        if top_size >= min(count, size_total):
            continue
        is_kept = np.ones(count, np.bool_)
        for member in range(layout.member_bounds[top_guide], layout.member_bounds[top_guide + 1]):
            is_kept[layout.members[member]] = False
        numerator, variance, null_variance = _score_kept_entries(layout, exposure, residual, sums, is_kept)
        rest_concentration = (size_squares - top_size**2) / (size_total - top_size) ** 2
        added = exposure_variances[row] + guide_variance * (rest_concentration - size_squares / size_total**2)
        # The mixture of variances is that of `centered_statistic.compute_score_variance`.
        score_variance = (2 * null_variance + variance) / 3 * (1 + max(added, 0.0) * null_variance)
        out[row, REST_SCORE] = sign * numerator / np.sqrt(score_variance)
        rest_size = count - top_size
        spread = (squares - total**2 / count) / (count - 1)
        excess_variance = spread * (1 / top_size + 1 / rest_size) + guide_variance * (1 + rest_concentration)
        out[row, TOP_EXCESS] = (
            sign * (top_total / top_size - (total - top_total) / rest_size) / np.sqrt(excess_variance)
        )
    return out


@jit_no_alloc
def _learn_weight(count: float, total: float, squares: float, added_variance: float) -> tuple[float, float]:
    """Return a response's weight in the signature of `count` training samples, and the variance of their mean."""
    variance = (2 + squares / count) / 3 / count + added_variance
    score = total / count / np.sqrt(variance)
    return np.sign(score) * max(abs(score) - SIGNATURE_THRESHOLD, 0.0), variance


@jit_kernel
def add_response(
    layout: TreatedLayout, exposures: Indices, residual: Floats, sums: Floats, guide_variance: float, out: SignatureSums
) -> None:
    """Add one response to the cell scores and the guide projections of `exposures`.

    A weight is learned from the other folds, or the other guides. By Stein's lemma, noise with covariance c with the
    training mean adds c / SD to the expected product with a non-zero weight, and that is subtracted.
    """
    means = np.empty(len(sums))
    centered = np.empty(len(layout.positions))
    fold_sums = np.empty((FOLD_COUNT, 3))
    weights = np.empty(FOLD_COUNT)
    biases = np.empty(FOLD_COUNT)
    for exposure in exposures:
        start = layout.bounds[exposure]
        count = layout.bounds[exposure + 1] - start
        shared = out.shared_variances[exposure]
        center_treated(layout, exposure, residual, sums, means, centered)
        fold_sums.fill(0.0)
        total = squares = 0.0
        for index in range(count):
            fold = out.folds[start + index]
            fold_sums[fold, 0] += 1
            fold_sums[fold, 1] += centered[index]
            fold_sums[fold, 2] += centered[index] ** 2
            total += centered[index]
            squares += centered[index] ** 2
        has_weight = False
        for fold in range(FOLD_COUNT):
            size = count - fold_sums[fold, 0]
            weight, variance = _learn_weight(size, total - fold_sums[fold, 1], squares - fold_sums[fold, 2], shared)
            weights[fold] = weight
            biases[fold] = shared / np.sqrt(variance) if weight else 0.0
            out.fold_squares[exposure, fold] += weight**2
            has_weight |= weight != 0
        if has_weight:
            for index in range(count):
                fold = out.folds[start + index]
                value = min(max(centered[index], -MAX_RESIDUAL), MAX_RESIDUAL)
                out.scores[start + index] += weights[fold] * value - biases[fold]
            for index in range(out.reference_bounds[exposure], out.reference_bounds[exposure + 1]):
                value = residual[out.reference_positions[index]] - means[out.reference_segments[index]]
                out.reference_scores[index] += weights[index % FOLD_COUNT] * min(
                    max(value, -MAX_RESIDUAL), MAX_RESIDUAL
                )

        sibling_count = layout.guide_bounds[exposure + 1] - layout.guide_bounds[exposure] - 1
        for guide in range(layout.guide_bounds[exposure], layout.guide_bounds[exposure + 1]):
            guide_size, guide_total, guide_squares = _sum_guide(layout, guide, centered)
            if not (sibling_count and 0 < guide_size < count):
                continue
            size = float(count - guide_size)
            added = shared + guide_variance / sibling_count
            weight, variance = _learn_weight(size, total - guide_total, squares - guide_squares, added)
            out.guides[guide, RESPONSE_COUNT] += 1
            if weight:
                error = np.sqrt(variance)
                out.guides[guide, PROJECTION] += (weight * guide_total / guide_size - shared / error) / error
                out.guides[guide, SIGNAL] += weight * (total - guide_total) / size / error - 1
                out.guides[guide, WEIGHT_SQUARES] += weight**2
