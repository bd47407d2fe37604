"""Whether the guides of a hit agree, and each guide's effect on its target's own gene."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from permscreen.kernels.glm import GlmFit
from permscreen.kernels.summaries import (
    CONCORDANT_COUNT,
    REST_SCORE,
    TOP_EXCESS,
    TreatedLayout,
    center_treated,
    sum_segments,
)
from permscreen.screen.analysis import Floats
from permscreen.screen.summaries.layout import sum_by_guide

SINGLE_GUIDE_LEVEL = 0.01
"""The level of both tests behind `single_guide`, and so about the rate of each kind of error."""
PSEUDOCOUNT = 0.5
"""Keeps the log fold change of a complete knockdown finite."""


class GuideAgreement(NamedTuple):
    """One entry for each hit. The counts are NaN where the target's guides are unknown."""

    guide_counts: Floats
    concordant_counts: Floats
    p_without_top_guide: Floats
    is_single_guide: NDArray[np.bool_]


def decide_agreement(comparisons: Floats, guide_counts: Floats, *, is_two_sided: bool) -> GuideAgreement:
    """Return the agreement of hits, from their rows of `compare_guides`.

    A hit rests on one guide if the others do not show the effect, and that guide's effect exceeds theirs. The first
    condition alone would flag most weak hits. The second is Bonferroni-corrected for the choice of the top guide.
    """
    p_values = np.minimum(ndtr(-comparisons[:, REST_SCORE]) * (2 if is_two_sided else 1), 1)
    p_values = np.maximum(p_values, 1e-300)
    is_heterogeneous = ndtr(-comparisons[:, TOP_EXCESS]) * guide_counts <= SINGLE_GUIDE_LEVEL
    is_single_guide = is_heterogeneous & (p_values > SINGLE_GUIDE_LEVEL)
    return GuideAgreement(guide_counts, comparisons[:, CONCORDANT_COUNT], p_values, is_single_guide)


def estimate_guide_effects(
    layout: TreatedLayout, exposure: int, y: Floats, fit: GlmFit, *, is_fold_change: bool
) -> Floats:
    """Return the effect of each guide of `exposure` on the response `y`, whose null fit is `fit`.

    A log2 fold change is that of the guide's total over its expectation: the fitted means, scaled in each stratum to
    the total of the comparison samples. Any other effect is one Newton step from the null fit.
    """
    positions = layout.positions[layout.bounds[exposure] : layout.bounds[exposure + 1]]
    segments = layout.segments[layout.bounds[exposure] : layout.bounds[exposure + 1]]

    def get_comparison_means(values: Floats) -> Floats:
        sums = sum_segments(values, layout.segment_bounds)
        means = np.empty(len(sums))
        center_treated(layout, exposure, values, sums, means, np.empty(len(positions)))
        return means[segments]

    with np.errstate(divide="ignore", invalid="ignore"):
        if not is_fold_change:
            centered = fit.residual[positions] - get_comparison_means(fit.residual)
            return sum_by_guide(layout, exposure, centered) / sum_by_guide(layout, exposure, fit.weight[positions])
        ratios = np.nan_to_num(get_comparison_means(y) / get_comparison_means(fit.mean))
        expected = sum_by_guide(layout, exposure, fit.mean[positions] * ratios)
        observed = sum_by_guide(layout, exposure, y[positions])
        observed = np.where(observed > 0, observed, PSEUDOCOUNT * expected / (expected + PSEUDOCOUNT))
        return np.where(expected > 0, np.log2(observed / expected), np.nan)
