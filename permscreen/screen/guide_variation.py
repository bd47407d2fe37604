"""Estimation of guide-to-guide variation by weighted moments.

Each guide is modelled as shifting each response by an independent N(0, τ²) effect: on the natural log scale for
counts, and in residual standard deviations otherwise. Guides that should be interchangeable form a guide set, such as
the control guides, or the guides of one target. τ² is the variance of the effects within sets, minus their sampling
variance.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from permscreen.screen.analysis import Floats, Ints

type Mask = NDArray[np.bool_]

DETECTION_Z = 3.0
"""An estimate of τ² is replaced by 0 unless it is this many standard errors above 0."""
MARGIN_Z = 1.0
"""A detected τ² is raised by this many standard errors. Tests treat it as known, but an uncertain variance gives the
statistic heavier tails, as in Student's t."""
OUTLIER_Z = 4.0
"""A larger standardized deviation is a real effect of one guide on one response, and is excluded."""
ACTIVE_GUIDE_Z = 3.0
"""A targeting guide is excluded if its own estimate of τ² is this many standard errors above the median guide's."""
MAX_SET_EFFECT = 0.4
"""A response is excluded from a set whose mean effect on it is larger, because the null fit does not describe it."""
MIN_SETS_TO_RANK = 6
"""With at least this many targets, only the less active half of them is used."""
MAX_ITERATIONS = 20
CONVERGENCE_TOLERANCE = 0.01


@dataclass(frozen=True, eq=False)
class GuideEffects:
    """The estimated effect of each guide on each response. Arrays are (guides, responses) unless stated otherwise."""

    guide_sets: Ints
    """(guides,): the set of each guide, numbered from 0 in non-decreasing order."""
    sample_counts: Ints
    """(guides,)."""
    effects: Floats
    sandwich_variances: Floats
    """The sampling variances of `effects`, from the residuals within each guide. They are unbiased but noisy."""
    model_variances: Floats
    """The same variances under the null model. Weights use these, so that they are independent of the noise."""
    is_usable: Mask
    squared_correlations: Floats
    """(responses, responses), of the residuals."""

    def sum_within_sets(self, values: Floats) -> Floats:
        """Return, for each guide, the sum of the rows of `values` over its set."""
        starts = np.flatnonzero(np.diff(self.guide_sets, prepend=-1))
        return np.add.reduceat(values, starts)[self.guide_sets]

    def average_within_sets(self, values: Floats, weights: Floats) -> Floats:
        """Return, for each guide, the weighted mean of the rows of `values` over its set."""
        return self.sum_within_sets(weights * values) / self.sum_within_sets(weights)

    def exclude_active_sets(self, is_control: Mask) -> Self:
        """Exclude the more active half of the targets, whose guides also differ in efficacy.

        A set's mean effect is independent of the differences within it, so this selection does not bias τ.
        """
        if len(np.unique(self.guide_sets[~is_control])) < MIN_SETS_TO_RANK:
            return self
        precisions = 1 / self.model_variances
        means = self.average_within_sets(self.effects, precisions)
        activity = np.mean((means - np.median(means, axis=0)) ** 2 * self.sum_within_sets(precisions), axis=1)
        is_kept = is_control | (activity <= np.median(activity[~is_control]))
        return replace(self, is_usable=self.is_usable & is_kept[:, None])


@dataclass(frozen=True, eq=False)
class VarianceTerms:
    """Each guide's terms in the estimate τ² = Σ excess / Σ weight. Arrays are (guides,)."""

    excess: Floats
    weight: Floats
    null_variance: Floats
    """The variance of `excess` if τ = 0."""

    def estimate_variances(self, is_included: Mask) -> Floats:
        """Return τ² plus its margin from the guides in each row of `is_included` (estimates, guides), or 0."""
        excess = is_included @ self.excess
        weight = is_included @ self.weight
        null_variance = is_included @ self.null_variance
        is_detected = excess > DETECTION_Z * np.sqrt(null_variance)
        margin = MARGIN_Z * np.sqrt(_compute_excess_variance(weight, null_variance))
        return np.divide(excess + margin, weight, out=np.zeros(len(excess)), where=is_detected)


def _compute_excess_variance(weight: Floats, null_variance: Floats) -> Floats:
    """Return the larger of two lower bounds: the variance for independent responses, and the variance if τ = 0."""
    return np.maximum(2 * weight, null_variance)


def estimate_guide_effects(
    residuals: Floats, weights: Floats, sample_counts: Ints, guide_sets: Ints, *, are_counts: bool
) -> GuideEffects:
    """Estimate each guide's effects by one Newton step from the null fits.

    Parameters
    ----------
    residuals, weights : (responses, samples) arrays
        ε and W of each response's null fit. The samples of each guide are consecutive, and no response is constant.
    sample_counts : (guides,) array
        The number of samples of each guide, at least 2.
    guide_sets : (guides,) array
        See `GuideEffects.guide_sets`. Each set has at least two guides.
    are_counts : bool
        Whether the fits have the log link. Otherwise effects are divided by the residual standard deviation.
    """
    starts = np.cumsum(sample_counts) - sample_counts
    total_weights = np.add.reduceat(weights, starts, axis=1)
    effects = np.add.reduceat(residuals, starts, axis=1) / total_weights
    within_residuals = residuals - weights * np.repeat(effects, sample_counts, axis=1)
    squares = np.add.reduceat(within_residuals**2, starts, axis=1) * sample_counts / (sample_counts - 1)
    scales = np.maximum(squares.sum(axis=1) / total_weights.sum(axis=1), np.finfo(np.float32).tiny)[:, None]
    standardized = (within_residuals / np.sqrt(scales * total_weights.sum(axis=1, keepdims=True))).astype(np.float32)
    covariances = (standardized @ standardized.T).astype(np.float64)
    variances = np.maximum(covariances.diagonal(), np.finfo(np.float32).tiny)
    unit = 1.0 if are_counts else np.sqrt(scales)
    guides = GuideEffects(
        guide_sets,
        sample_counts,
        effects=(effects / unit).T,
        sandwich_variances=(squares / (total_weights * unit) ** 2).T,
        model_variances=(scales / total_weights / unit**2).T,
        is_usable=np.ones(effects.T.shape, bool),
        squared_correlations=covariances**2 / np.outer(variances, variances),
    )
    set_effects = guides.average_within_sets(guides.effects, 1 / guides.model_variances)
    is_usable = np.abs(set_effects) <= MAX_SET_EFFECT
    # A count effect is a ratio minus 1. Relative to the set's own level, differences are log fold changes.
    levels = np.where(is_usable & are_counts, 1 + set_effects, 1.0)
    return replace(
        guides,
        effects=set_effects + (guides.effects - set_effects) / levels,
        sandwich_variances=guides.sandwich_variances / levels**2,
        is_usable=is_usable,
    )


def fit_variance_terms(guides: GuideEffects, is_control: Mask) -> VarianceTerms:
    """Solve the moment equation for τ², excluding real effects as outliers.

    The weights are those of restricted maximum likelihood, 1 / (sampling variance + τ²)². They and the outliers
    depend on τ², so the equation is iterated from τ² = 0.

    Parameters
    ----------
    is_control : (guides,) bool array
        Control guides lose only outlying responses. Other guides are excluded whole if they are active.
    """
    variance = 0.0
    is_included = guides.is_usable
    for _ in range(MAX_ITERATIONS):
        total_variances = guides.model_variances + variance
        # The tiny weight of excluded entries defines the mean of a set in which all are excluded.
        centres = guides.average_within_sets(guides.effects, (is_included + 1e-9) / total_variances)
        fractions = 1 / total_variances / guides.sum_within_sets(1 / total_variances)
        is_included = guides.is_usable & (
            (guides.effects - centres) ** 2 <= OUTLIER_Z**2 * (1 - fractions) * total_variances
        )
        terms = _compute_terms(guides, is_included, variance)
        is_active = _find_active_guides(terms) & ~is_control
        if is_active.any():
            is_included &= ~is_active[:, None]
            terms = _compute_terms(guides, is_included, variance)
        previous = variance
        variance = max(terms.excess.sum() / terms.weight.sum(), 0.0) if terms.weight.any() else 0.0
        if abs(variance - previous) <= CONVERGENCE_TOLERANCE * variance:
            break
    return terms


def _compute_terms(guides: GuideEffects, is_included: Mask, variance: float) -> VarianceTerms:
    """Compare each included effect's squared deviation from the mean of its set with its sampling variance."""
    is_included = is_included & (guides.sum_within_sets(is_included.astype(np.float64)) > 1)
    precisions = is_included / (guides.model_variances + variance)
    fractions = np.divide(
        precisions, guides.sum_within_sets(precisions), out=np.zeros_like(precisions), where=is_included
    )

    def compute_deviation_variance(variances: Floats) -> Floats:
        return (1 - 2 * fractions) * variances + guides.sum_within_sets(fractions**2 * variances)

    deviations = guides.effects - guides.sum_within_sets(fractions * guides.effects)
    excess = precisions**2 * (deviations**2 - compute_deviation_variance(guides.sandwich_variances))
    coefficients = np.maximum(compute_deviation_variance(np.ones_like(precisions)), 0)
    # Correlated responses have correlated squared deviations, and the sandwich variances add noise of their own.
    null_sds = precisions**2 * guides.model_variances * np.sqrt(2 * coefficients)
    null_variance = np.vecdot(null_sds @ guides.squared_correlations, null_sds)
    null_variance *= guides.sample_counts / (guides.sample_counts - 1)
    return VarianceTerms(excess.sum(axis=1), (precisions**2 * coefficients).sum(axis=1), null_variance)


def _find_active_guides(terms: VarianceTerms) -> Mask:
    """Return which guides have an estimate of τ² far above that of the median guide."""
    has_terms = terms.weight > 0
    is_active = np.zeros(len(has_terms), bool)
    if has_terms.any():
        weights = terms.weight[has_terms]
        estimates = terms.excess[has_terms] / weights
        variances = _compute_excess_variance(weights, terms.null_variance[has_terms]) / weights**2
        is_active[has_terms] = estimates > max(np.median(estimates), 0) + ACTIVE_GUIDE_Z * np.sqrt(variances)
    return is_active
