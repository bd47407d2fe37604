"""Cells and guides projected on a target's signature, which is learned from its other cells or its other guides."""

from typing import NamedTuple

import numpy as np

from permscreen.kernels.summaries import (
    FOLD_COUNT,
    PROJECTION,
    RESPONSE_COUNT,
    SIGNAL,
    WEIGHT_SQUARES,
    SignatureSums,
    TreatedLayout,
)
from permscreen.screen.analysis import Floats, Ints
from permscreen.screen.summaries.layout import concatenate_indices, sum_by_guide

MAX_REFERENCE_CELLS = 500
MIN_SCORED_CELLS = 2 * FOLD_COUNT
MIN_SIGNAL_SCORE = 3.0
"""An efficacy or a responder fraction is a ratio, whose denominator must be this many standard errors above 0."""
NULL_SIGNAL_VARIANCE = 0.02
"""The variance of the term that a response with no effect adds to `SIGNAL`."""


class Responders(NamedTuple):
    """The responders of one target. NaN marks what its signature is too weak to give."""

    scores: Floats
    """For each entry, in standard deviations of the comparison cells' scores, from their mean."""
    fraction: float
    guide_fractions: Floats


def create_signature_sums(layout: TreatedLayout, exposures: Ints) -> SignatureSums:
    """Return sums of zero, for `add_response` on `exposures` of `layout`."""
    exposure_count = len(layout.bounds) - 1
    references = [np.empty(0, np.int64)] * exposure_count
    shared_variances = np.zeros(exposure_count)
    for exposure in exposures:
        entries = slice(*layout.bounds[exposure : exposure + 2])
        segments, first_entries, sizes = np.unique(layout.segments[entries], return_index=True, return_counts=True)
        pair_counts = sizes * (sizes - 1) / layout.comparison_counts[entries][first_entries]
        shared_variances[exposure] = pair_counts.sum() / max(sizes.sum() * (sizes.sum() - 1), 1)
        references[exposure] = np.setdiff1d(_select_evenly(layout, segments), layout.positions[entries])
    reference_bounds, reference_positions = concatenate_indices(references)
    return SignatureSums(
        folds=np.arange(len(layout.positions)) % FOLD_COUNT,
        reference_bounds=reference_bounds,
        reference_positions=reference_positions,
        reference_segments=np.searchsorted(layout.segment_bounds, reference_positions, "right") - 1,
        shared_variances=shared_variances,
        scores=np.zeros(len(layout.positions)),
        reference_scores=np.zeros(len(reference_positions)),
        fold_squares=np.zeros((exposure_count, FOLD_COUNT)),
        guides=np.zeros((layout.guide_bounds[-1], 4)),
    )


def _select_evenly(layout: TreatedLayout, segments: Ints) -> Ints:
    """Return up to `MAX_REFERENCE_CELLS` evenly spaced positions in `segments`."""
    stops = np.cumsum(layout.segment_bounds[segments + 1] - layout.segment_bounds[segments])
    count = min(MAX_REFERENCE_CELLS, stops[-1])
    ranks = np.arange(count) * stops[-1] // count
    indices = np.searchsorted(stops, ranks, "right")
    return layout.segment_bounds[segments[indices] + 1] - (stops[indices] - ranks)


def compute_efficacies(sums: SignatureSums) -> Floats:
    """Return each guide's projection over that of its sibling guides; NaN where they have no clear signature."""
    guides = sums.guides
    noise = np.sqrt(guides[:, WEIGHT_SQUARES]) + np.sqrt(NULL_SIGNAL_VARIANCE * guides[:, RESPONSE_COUNT])
    is_clear = guides[:, SIGNAL] > MIN_SIGNAL_SCORE * noise
    return np.divide(guides[:, PROJECTION], guides[:, SIGNAL], out=np.full(len(guides), np.nan), where=is_clear)


def estimate_responders(layout: TreatedLayout, sums: SignatureSums, exposure: int) -> Responders:
    """Return the scores and the responder fractions of `exposure`.

    If a fraction π of the cells is shifted by δ, the scores have the mean πδ and the variance 1 + π(1 − π)δ². These
    moments give π and δ, and a guide's fraction is its mean score over δ.
    """
    entries = slice(*layout.bounds[exposure : exposure + 2])
    references = np.arange(*sums.reference_bounds[exposure : exposure + 2])
    norms = np.sqrt(np.where(sums.fold_squares[exposure] > 0, sums.fold_squares[exposure], np.nan))
    scores = sums.scores[entries] / norms[sums.folds[entries]]
    null_scores = sums.reference_scores[references] / norms[references % FOLD_COUNT]
    guide_sizes = sum_by_guide(layout, exposure, np.ones(len(scores)))
    unknown = Responders(np.full(len(scores), np.nan), np.nan, np.full(len(guide_sizes), np.nan))
    if len(null_scores) < MIN_SCORED_CELLS or not null_scores.std() > 0:
        return unknown
    # Centering shrinks the variance of a comparison cell, and inflates that of a treated one.
    inverse_count = np.mean(1 / np.maximum(layout.comparison_counts[entries], 2))
    null_sd = null_scores.std(ddof=1) * np.sqrt((1 + inverse_count) / (1 - inverse_count))
    scores = (scores - null_scores.mean()) / null_sd
    mean = scores.mean()
    variance = scores.var(ddof=1)
    if mean <= MIN_SIGNAL_SCORE * np.sqrt(variance / len(scores) + 1 / len(null_scores)):
        return unknown._replace(scores=scores)
    shift = mean + max(variance - 1, 0) / mean
    guide_means = sum_by_guide(layout, exposure, scores) / np.where(guide_sizes > 0, guide_sizes, np.nan)
    return Responders(scores, float(mean / shift), np.clip(guide_means / shift, 0, 1))
