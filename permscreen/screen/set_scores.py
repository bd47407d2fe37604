"""The score of a gene set in each sample: the sum of its genes' standardized null residuals.

The score is tested as one Gaussian response. Permuting samples keeps the correlation between the genes. The sum is
scaled so that a shift in the score is a weighted mean of the genes' effects.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from permscreen.config.settings import Settings
from permscreen.kernels.score import is_too_sparse
from permscreen.screen.analysis import Analysis, Floats, Ints, Response
from permscreen.screen.guide_information import compute_sample_information
from permscreen.screen.models.glm import compute_null_fitted_values

MIN_COUNT_VARIANCE = 0.05
"""The residuals of a rarer gene are scaled as if they had this variance, or its few counts would be outliers."""
MIN_RELATIVE_VARIANCE = 1e-16
MIN_WEIGHT = 1e-12
MIN_DEGREES_OF_FREEDOM = 3
DETECTION_LEVEL = 0.05
"""Where the genes show no guide variation, a set's own must be significant at this level."""
MARGIN_LEVEL = 0.01
"""An estimated guide variance is inflated so that a two-sided test at this level is Student's t test."""

GENE_COUNT, SENSITIVITY, GUIDE_SENSITIVITY, VARIANCE = range(4)
"""The entries of `ScoreSum.totals`: the number of genes; the shift in the sum from a unit effect on every gene; the
variance that independent guide effects of unit SD add to it; and its variance if the genes were independent."""
TOTAL_COUNT = 4


class ScoreSum(NamedTuple):
    """The standardized residuals of some genes, summed. Sums of disjoint sets add entry by entry."""

    values: NDArray[np.floating]
    totals: Floats


@dataclass(frozen=True, eq=False, kw_only=True)
class GuideSamples:
    """Guides that differ only by guide variation within their group: the control guides, or those of one target."""

    samples: Ints
    """Sorted by guide."""
    sample_counts: Ints
    """(guides,)."""
    groups: Ints
    """(guides,), numbered from 0."""
    is_control: NDArray[np.bool_]
    """(groups,)."""


def standardize_residuals(
    analysis: Analysis, settings: Settings, response: Response, guide_sd: float
) -> ScoreSum | None:
    """Return one gene's term of a score, or None if the gene is constant or has too few non-zero values."""
    y = response.y
    if not np.ptp(y) or is_too_sparse(np.count_nonzero(y), len(y), settings.test.min_nonzero):
        return None
    fit = compute_null_fitted_values(analysis, settings, response)
    mean_weight = fit.weight.mean()
    residual = fit.residual
    if analysis.cell_counts is not None:  # Working residuals have the same mean in samples of any size.
        residual = residual * mean_weight / np.maximum(fit.weight, MIN_WEIGHT)
    variance = np.mean(residual**2)
    if not variance > MIN_RELATIVE_VARIANCE * mean_weight**2 * np.mean(y**2):
        return None
    divisor = np.sqrt(variance if analysis.library_size is None else max(variance, MIN_COUNT_VARIANCE))
    information = compute_sample_information(analysis, response) if guide_sd else 0.0
    term_variance = variance / divisor**2
    totals = np.array([1.0, mean_weight / divisor, information * term_variance, term_variance])
    return ScoreSum((residual / divisor).astype(np.float32), totals)


def scale_score(score: ScoreSum, *, is_ratio: bool) -> Floats:
    """Return the score in the units of the effects. If `is_ratio`, it is expression relative to the null fit."""
    if not score.totals[GENE_COUNT]:
        return np.zeros(len(score.values))
    return score.values.astype(np.float64) / score.totals[SENSITIVITY] + is_ratio


def estimate_set_guide_variance(score: ScoreSum, guide_sd: float, guides: GuideSamples | None) -> float:
    """Return the variance of guide effects on a score, relative to the variance of the score.

    A guide may shift a whole pathway, which the genes' `guide_sd` does not show. So the variance is estimated from
    the scores of `guides`, and is at least what independent effects on the genes give. With too few `guides`, guide
    effects are assumed to be correlated as the residuals are.
    """
    variance = float(score.values.var(dtype=np.float64))
    if not (score.totals[GENE_COUNT] and variance > 0):
        return 0.0
    independent_variance = guide_sd**2 * score.totals[GUIDE_SENSITIVITY]
    estimate = None if guides is None else _estimate_between_variance(score, guides, is_detected=guide_sd > 0)
    if estimate is None:
        return float(independent_variance / min(variance, score.totals[VARIANCE]))
    return float(max(independent_variance, estimate) / variance)


def _estimate_between_variance(score: ScoreSum, guides: GuideSamples, *, is_detected: bool) -> float | None:
    """Return the variance between guides by a one-way analysis of variance, with its margin; None if too few."""
    from scipy.special import fdtrc, ndtri, stdtrit

    values = score.values[guides.samples]
    counts = guides.sample_counts
    sample_guides = np.repeat(np.arange(len(counts)), counts)
    means = np.bincount(sample_guides, values) / counts
    group_counts = np.bincount(guides.groups, counts)
    group_means = np.bincount(guides.groups, counts * means) / group_counts
    is_group_used = _select_inactive_groups(group_means, guides.is_control)
    is_used = is_group_used[guides.groups]
    between_df = np.count_nonzero(is_used) - np.count_nonzero(is_group_used)
    if between_df < MIN_DEGREES_OF_FREEDOM:
        return None
    used_counts = counts * is_used
    within_df = used_counts.sum() - np.count_nonzero(is_used)
    between = used_counts @ (means - group_means[guides.groups]) ** 2 / between_df
    within = is_used[sample_guides] @ (values - means[sample_guides]) ** 2 / within_df
    if not between > within > 0:
        return 0.0
    if not is_detected and fdtrc(between_df, within_df, between / within) > DETECTION_LEVEL:
        return 0.0
    typical_count = used_counts @ (1 - counts / group_counts[guides.groups]) / between_df
    margin = (stdtrit(between_df, MARGIN_LEVEL / 2) / ndtri(MARGIN_LEVEL / 2)) ** 2
    return float(margin * (between - within) / typical_count)


def _select_inactive_groups(group_means: Floats, is_control: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Select the controls and the less active half of the targets. The guides of the others also differ in efficacy.

    A group's mean is independent of the differences within it, so this selection does not bias their variance.
    """
    center = np.median(group_means[is_control] if is_control.any() else group_means)
    targets = np.flatnonzero(~is_control)
    is_selected = is_control.copy()
    is_selected[targets[np.argsort(np.abs(group_means[targets] - center), kind="stable")[: len(targets) // 2]]] = True
    return is_selected
