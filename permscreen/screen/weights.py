"""Cross-fitted weights for BH (Genovese, Roeder and Wasserman 2006; Ignatiadis and Huber 2021).

Genes are split into folds. The weights of a fold average 1, and depend on each target's scores in the other folds
only. Each pair gets a prior for its score; its weight in each tail is proportional to the p-value at which the
likelihood ratio of that prior reaches one common bound, which maximizes the expected number of discoveries.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from permscreen.screen.analysis import Floats, Ints
from permscreen.screen.stopping import find_discoveries
from permscreen.screen.target_test import AnyFloats, approximate_p_values, compute_response_weights
from permscreen.screen.weight_prediction import find_independent_targets, predict_effects, validate_predictions

type Mask = NDArray[np.bool_]

FOLD_COUNT = 5
MIN_WEIGHT = 0.1
EFFECT_VARIANCES = np.array([0.0, 0.1, 0.25, 0.6, 1.5]) ** 2
"""The components of a target's prior: normal effects, on the natural log scale."""
BASE_MIXTURE = np.array([0.96, 0.01, 0.01, 0.01, 0.01])
PRIOR_PAIRS = 30.0
"""A mixture is shrunk towards the one above it (target, screen, `BASE_MIXTURE`) as if by this many pairs."""
EM_ITERATIONS = 15
PREDICTION_ERROR = 0.3
"""The SD of a predicted score, relative to its size."""
NULL_DECAY = 1.0
"""The log prior probability of no effect falls by this for each unit of the predicted score."""
GATE_LEVEL = 0.02
"""The FDR at which targets count as active. The χ² approximation behind it is liberal, so it is strict."""
MIN_ACTIVE_FOR_PREDICTION = 2
THRESHOLDS = np.array([1.28, 1.9, 2.5, 3.2, 3.9, 5.0])
"""The scores at which likelihood ratios are tabulated. The first bounds a discovery's one-sided p-value near 0.1."""
NULL_FRACTION_MARGIN = 1.5
MIN_NULL_FRACTION = 0.75
"""The estimate is usually lower. The bound leaves slack for correlated genes, and keeps doubtful signs out."""
INFORMATION_BINS = 32
MAX_SAMPLED_PAIRS = 10_000
BATCH_PAIRS = 2**15
BISECTION_STEPS = 12
MAX_LOG_RATIO = 14.0


class ScreenScores(NamedTuple):
    """The observed scores of one analysis. Matrices have shape (targets, genes), and are 0 for untested pairs."""

    scores: NDArray[np.float32]
    information: NDArray[np.float32]
    gene_folds: Ints
    treated: Sequence[Ints]
    """The treated cells of each target."""
    degrees_of_freedom: float
    """Of a null target's weighted sum of squared scores, as a χ²: fewer than its genes where those are correlated."""


class NullEvidence(NamedTuple):
    """Sums of the weights of the tested pairs' tails."""

    total: Any
    opposite: Any
    """Over the tails whose score has the other sign, as half of the null scores do."""
    squares: Any


class Prior(NamedTuple):
    """The distribution of the scores of some pairs: a mixture of normals around `mean`."""

    mean: AnyFloats
    information: AnyFloats
    mixture: AnyFloats
    """(pairs, components)."""

    def select_pairs(self, pairs: Ints | slice) -> Prior:
        return Prior(self.mean[pairs], self.information[pairs], self.mixture[pairs])


def learn_weights(screen: ScreenScores, fdr: float, side: str) -> NDArray[np.float32]:
    """Return the weight of each pair in the direction of its score, with shape (targets, genes).

    Over the tested pairs of a fold and the tails of `side`, the weights average 1 divided by the fraction of the
    other folds' weight that lies on null pairs. BH would otherwise leave that much of its error budget unused.
    """
    weights = np.ones_like(screen.scores)
    response_weights = compute_response_weights(screen.information)
    folds = (screen.gene_folds[:, None] == np.arange(FOLD_COUNT)).astype(np.float32)
    expected = response_weights @ folds
    observed = (response_weights * screen.scores**2) @ folds
    del response_weights
    null_evidence = np.zeros((FOLD_COUNT, len(NullEvidence._fields)))
    for fold in np.unique(screen.gene_folds):
        others = np.arange(FOLD_COUNT) != fold
        is_active = _find_active_targets(observed[:, others].sum(axis=1), expected[:, others].sum(axis=1), screen)
        is_held_out = screen.gene_folds == fold
        weights[:, is_held_out], null_evidence[fold] = _weigh_fold(screen, is_active, is_held_out, fdr, side)
    null_fractions = _estimate_null_fractions(NullEvidence(*(null_evidence.sum(axis=0) - null_evidence).T))
    weights *= (1 / null_fractions - MIN_WEIGHT)[screen.gene_folds].astype(np.float32)
    weights += MIN_WEIGHT
    return weights


def _estimate_null_fractions(evidence: NullEvidence) -> Floats:
    """Return the weighted form of Storey's estimate with λ = 1/2, raised by `NULL_FRACTION_MARGIN` standard errors."""
    fractions = (2 * evidence.opposite + NULL_FRACTION_MARGIN * np.sqrt(evidence.squares) + 1) / (evidence.total + 1)
    return np.clip(fractions, MIN_NULL_FRACTION, 1)


def _find_active_targets(observed: Floats, expected: Floats, screen: ScreenScores) -> Mask:
    degrees_of_freedom = screen.degrees_of_freedom * (1 - 1 / FOLD_COUNT)
    ratio = np.divide(observed, expected, out=np.zeros(len(observed)), where=expected > 0)
    return find_discoveries(approximate_p_values(ratio, degrees_of_freedom), GATE_LEVEL)


def _weigh_fold(
    screen: ScreenScores, is_active: Mask, is_held_out: Mask, fdr: float, side: str
) -> tuple[Floats, NullEvidence]:
    """Return the relative level of each held-out pair in the direction of its score. All tails average 1."""
    information = screen.information[:, is_held_out]
    is_tested = information > 0
    if not is_tested.any():
        return np.ones(information.shape), NullEvidence(0, 0, 0)
    active = _fit_active_prior(screen, is_active, is_held_out)
    inactive, bins = _fit_inactive_prior(screen, is_active, is_held_out)
    bin_counts = np.bincount(bins[is_tested[~is_active]], minlength=INFORMATION_BINS)
    signs = {"left": (-1,), "right": (1,)}.get(side, (-1, 1))
    log_bound = _find_log_bound(active, inactive, bin_counts, signs, fdr / MIN_NULL_FRACTION)

    levels = np.zeros((len(signs), *information.shape), np.float32)
    for tail, sign in enumerate(signs):
        levels[tail, is_active] = _compute_levels(active, sign, log_bound).reshape(-1, information.shape[1])
        levels[tail, ~is_active] = _compute_levels(inactive, sign, log_bound)[bins]
    if side == "absolute":
        levels[:] = levels.mean(axis=0)
    levels /= levels[:, is_tested].mean(dtype=np.float64)
    scores = screen.scores[:, is_held_out]
    weights = MIN_WEIGHT + (1 - MIN_WEIGHT) * levels[:, is_tested].astype(np.float64)
    is_opposite = np.array([sign * scores[is_tested] < 0 for sign in signs])
    evidence = NullEvidence(weights.sum(), weights[is_opposite].sum(), np.sum(weights**2))
    return np.where(scores < 0, levels[0], levels[-1]), evidence


def _fit_active_prior(screen: ScreenScores, is_active: Mask, is_held_out: Mask) -> Prior:
    """Return the prior of the active targets' held-out pairs, target by target."""
    scores = screen.scores[is_active]
    information = screen.information[is_active]
    predicted = np.zeros_like(scores)
    is_usable = np.ones(len(is_active), bool)
    is_usable[is_active] = find_independent_targets([screen.treated[row] for row in np.flatnonzero(is_active).tolist()])
    if np.count_nonzero(is_usable[is_active]) >= MIN_ACTIVE_FOR_PREDICTION:
        rows = slice(None) if is_usable.all() else is_usable
        usable_scores = screen.scores[rows]
        usable_information = screen.information[rows]
        confidence = validate_predictions(
            usable_scores[:, ~is_held_out], usable_information[:, ~is_held_out], is_active[rows]
        )
        predicted[is_usable[is_active]] = confidence * predict_effects(
            usable_scores, usable_information, is_active[rows], is_held_out
        )
    mixtures = _fit_mixtures(scores[:, ~is_held_out], predicted[:, ~is_held_out], information[:, ~is_held_out])
    gene_count = np.count_nonzero(is_held_out)
    return Prior(predicted[:, is_held_out].ravel(), information[:, is_held_out].ravel(), mixtures.repeat(gene_count, 0))


def _fit_inactive_prior(screen: ScreenScores, is_active: Mask, is_held_out: Mask) -> tuple[Prior, Ints]:
    """Return one prior for each bin of information, and the bins of the inactive targets' held-out pairs."""
    rows = np.flatnonzero(~is_active)
    step = max(len(rows) * len(is_held_out) // (FOLD_COUNT * MAX_SAMPLED_PAIRS), 1)
    sample = np.ix_(rows[::step], np.flatnonzero(~is_held_out))
    scores = screen.scores[sample].reshape(1, -1)
    mixture = _fit_mixtures(scores, np.zeros_like(scores), screen.information[sample].reshape(1, -1))
    centers = np.geomspace(0.1, 1e5, INFORMATION_BINS)
    held_out_information = screen.information[np.ix_(rows, np.flatnonzero(is_held_out))]
    bins = np.searchsorted(np.sqrt(centers[1:] * centers[:-1]), held_out_information)
    return Prior(np.zeros(INFORMATION_BINS), centers, mixture.repeat(INFORMATION_BINS, 0)), bins


def _compute_variances(mean: AnyFloats, information: AnyFloats) -> Floats:
    """Return the variance of a score under each component, along a new last axis."""
    variances = EFFECT_VARIANCES.astype(information.dtype)
    return (1 + (PREDICTION_ERROR * mean) ** 2)[..., None] + information[..., None] * variances


def _fit_mixtures(scores: AnyFloats, predicted: AnyFloats, information: AnyFloats) -> Floats:
    """Fit the component probabilities of each row by EM, shrunk towards those of all rows together."""
    variances = _compute_variances(predicted, information)
    exponents = -((scores - predicted) ** 2)[..., None] / (2 * variances)
    likelihoods = np.exp(exponents - exponents[..., -1:]) / np.sqrt(variances)
    pooled = np.full(len(EFFECT_VARIANCES), 1 / len(EFFECT_VARIANCES))
    mixtures = np.tile((pooled + 9 * BASE_MIXTURE) / 10, (len(scores), 1)).astype(likelihoods.dtype)
    for _ in range(EM_ITERATIONS):
        inverse_densities = 1 / (likelihoods @ mixtures[..., None])
        counts = mixtures * (inverse_densities.transpose(0, 2, 1) @ likelihoods)[:, 0]
        pooled = (counts.sum(axis=0) + PRIOR_PAIRS * BASE_MIXTURE) / (scores.size + PRIOR_PAIRS)
        mixtures = ((counts + PRIOR_PAIRS * pooled) / (scores.shape[1] + PRIOR_PAIRS)).astype(likelihoods.dtype)
    return mixtures


def _tabulate_log_ratios(prior: Prior, sign: int) -> Floats:
    """Return the log likelihood ratio against the null at sign·`THRESHOLDS`, made increasing: (thresholds, pairs)."""
    variances = _compute_variances(prior.mean, prior.information).T
    scaled_mixture = prior.mixture.T / np.sqrt(variances)
    ratios = [
        np.sum(scaled_mixture * np.exp((threshold**2 - (sign * threshold - prior.mean) ** 2 / variances) / 2), axis=0)
        for threshold in THRESHOLDS.tolist()
    ]
    log_ratios = np.log(np.maximum(ratios, np.finfo(np.float32).tiny))
    return np.maximum.accumulate(log_ratios) - _get_log_null_probability(prior, sign)


def _get_log_null_probability(prior: Prior, sign: int) -> Floats:
    """Return the log prior probability of no effect, which falls with the score that is predicted in this tail."""
    return -NULL_DECAY * np.maximum(sign * prior.mean, 0)


def _find_thresholds(log_ratios: Floats, log_bound: float) -> Floats:
    """Return the score at which each column of `log_ratios` reaches `log_bound`, by linear interpolation."""
    fractions = (log_bound - log_ratios[:-1]) / np.maximum(np.diff(log_ratios, axis=0), 1e-6)
    return THRESHOLDS[0] + np.diff(THRESHOLDS) @ np.clip(fractions, 0, 1)


def _compute_levels(prior: Prior, sign: int, log_bound: float) -> Floats:
    """Return the one-sided p-value at which each pair's likelihood ratio reaches the bound."""
    levels = np.empty(len(prior.mean))
    for start in range(0, len(levels), BATCH_PAIRS):
        batch = slice(start, start + BATCH_PAIRS)
        levels[batch] = ndtr(-_find_thresholds(_tabulate_log_ratios(prior.select_pairs(batch), sign), log_bound))
    return levels


def _find_log_bound(active: Prior, inactive: Prior, bin_counts: Ints, signs: tuple[int, ...], fdr: float) -> float:
    """Return the bound at which the levels add up to `fdr` times the number of discoveries that the priors expect."""
    tested = np.flatnonzero(active.information > 0)
    step = len(tested) // MAX_SAMPLED_PAIRS + 1
    sample = active.select_pairs(tested[::step])
    prior = Prior(*(np.concatenate(columns) for columns in zip(sample, inactive, strict=True)))
    counts = np.r_[np.full(len(sample.mean), step), bin_counts]
    deviations = np.sqrt(_compute_variances(prior.mean, prior.information))
    tables = [_tabulate_log_ratios(prior, sign) for sign in signs]
    low = 0.0
    high = MAX_LOG_RATIO
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        excess = 0.0
        for sign, log_ratios in zip(signs, tables, strict=True):
            thresholds = _find_thresholds(log_ratios, middle)
            power = np.vecdot(prior.mixture, ndtr((sign * prior.mean - thresholds)[:, None] / deviations))
            excess += counts @ (ndtr(-thresholds) - fdr * power)
        low, high = (middle, high) if excess > 0 else (low, middle)
    return high
