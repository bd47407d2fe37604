"""Predicting a target's effects from similar targets, for the weights of BH.

The prediction for one pair uses the target's other genes and the other targets. It uses neither the pair's own
statistic nor the noise of the comparison cells, which all targets share.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from permscreen.screen.analysis import Floats, Ints
from permscreen.screen.target_test import AnyFloats

EFFECT_VARIANCE = 0.04
"""The prior variance by which effects are shrunk, and genes are weighted, before targets are compared."""
MAX_FACTORS = 40
NOISE_EDGE_MARGIN = 1.1
"""A factor is kept if its eigenvalue exceeds the largest that independent noise gives by this ratio."""
NOISE_ITERATIONS = 3
ACTIVE_BASELINE_WEIGHT = 0.05
"""The weight of an active target in the baseline, relative to an inactive one."""
MAX_SHARED_FRACTION = 0.1
"""Targets that share more of their treated cells have correlated noise, and so do not predict each other."""
VALIDATION_STRIDE = 4
"""One in this many genes is held out to validate the predictions."""
MAX_VALIDATED_SCORE = 4.0
"""Scores are clipped here for validation, so that a few large effects do not decide it."""
FULL_CONFIDENCE_SLOPE = 0.5


def find_independent_targets(treated: Sequence[Ints]) -> NDArray[np.bool_]:
    """Return which targets share at most `MAX_SHARED_FRACTION` of their `treated` cells with each of the others."""
    if not treated:
        return np.empty(0, bool)
    sizes = np.array([len(cells) for cells in treated])
    cells = np.concatenate(treated)
    membership = sparse.csr_array((np.ones(len(cells), np.float32), cells, np.r_[0, np.cumsum(sizes)]))
    shared = (membership @ membership.T).tocoo()
    is_large = (shared.row != shared.col) & (shared.data > MAX_SHARED_FRACTION * sizes[shared.row])
    return np.bincount(shared.row[is_large], minlength=len(treated)) == 0


def predict_effects(
    scores: AnyFloats, information: AnyFloats, is_active: NDArray[np.bool_], is_held_out: NDArray[np.bool_]
) -> Floats:
    """Predict the scores of the active targets, without their own scores on the held-out genes.

    A factor model of the active targets is fitted on the other genes (probabilistic PCA, Tipping and Bishop 1999).
    It gives the regression of each target on all others, which is applied to their effects on the held-out genes.

    Parameters
    ----------
    scores, information : ndarray of shape (targets, genes)
        Both 0 for a pair that is not tested. No two active targets may share treated cells.
    is_active : ndarray of shape (targets,)
    is_held_out : ndarray of shape (genes,)

    Returns
    -------
    ndarray of shape (active targets, genes)
        The expected score of each pair. For the other genes it is in-sample.
    """
    # information ≈ target_scale² · gene_scale², so scores / target_scale are effects on one scale for each gene.
    target_scale = np.sqrt(information.mean(axis=1) / information.mean())
    target_scale[target_scale == 0] = 1.0
    baseline_weights = target_scale**2 * np.where(is_active, ACTIVE_BASELINE_WEIGHT, 1.0)
    baseline_weights /= baseline_weights.sum()
    baseline = (baseline_weights / target_scale).astype(scores.dtype) @ scores
    scale = target_scale[is_active, None]
    contrasts = scores[is_active] - scale * baseline

    gene_information = information.mean(axis=0)[~is_held_out]
    gene_weights = np.sqrt(gene_information / (gene_information + 1 / EFFECT_VARIANCE))
    loadings, shrinkage = _fit_factors(contrasts[:, ~is_held_out] * gene_weights, gene_weights)
    leverage = loadings**2 @ shrinkage

    def regress_on_others(values: Floats) -> Floats:
        smoothed = loadings @ (shrinkage[:, None] * (loadings.T @ values))
        return (smoothed - leverage[:, None] * values) / (1 - leverage[:, None])

    # The baseline includes the target itself. Exchanging it for that of the other targets removes the pair's own score.
    own_weight = baseline_weights[is_active, None]
    return regress_on_others(contrasts) + regress_on_others(scale) * own_weight / (1 - own_weight) * contrasts / scale


def validate_predictions(
    scores: NDArray[np.float32], information: NDArray[np.float32], is_active: NDArray[np.bool_]
) -> float:
    """Return the factor in [0, 1] by which to scale `predict_effects`, from how well it predicts some of these genes.

    Large effects that no two targets share can pass for factors. The slope of held-out scores on their predictions is
    then near 0. The arguments are those of `predict_effects`, without the genes that it holds out.
    """
    is_validated = np.arange(scores.shape[1]) % VALIDATION_STRIDE == 0
    predicted, observed = (
        np.clip(values[:, is_validated], -MAX_VALIDATED_SCORE, MAX_VALIDATED_SCORE).astype(np.float64)
        for values in (predict_effects(scores, information, is_active, is_validated), scores[is_active])
    )
    squares = np.sum(predicted**2)
    return float(np.clip(np.sum(predicted * observed) / squares / FULL_CONFIDENCE_SLOPE, 0, 1)) if squares else 0.0


def _fit_factors(values: Floats, gene_weights: Floats) -> tuple[Floats, Floats]:
    """Return the leading left singular vectors of `values`, and the signal fraction of the variance along each."""
    target_count, gene_count = values.shape
    if target_count <= gene_count:
        eigenvalues, vectors = np.linalg.eigh(values @ values.T)
    else:
        eigenvalues, vectors = np.linalg.eigh(values.T @ values)
    # The noise of a score has variance 1. The effects that a target shares with no other add to it.
    noise = np.sum(gene_weights**2)
    effective_gene_count = noise**2 / np.sum(gene_weights**4)
    edge_ratio = NOISE_EDGE_MARGIN * (1 + np.sqrt(target_count / effective_gene_count)) ** 2
    max_factors = min(MAX_FACTORS, target_count // 2)
    for _ in range(NOISE_ITERATIONS):
        kept = np.flatnonzero(eigenvalues > edge_ratio * noise)[-max_factors:]
        noise = max(noise, (eigenvalues.sum() - eigenvalues[kept].sum()) / (target_count - len(kept)))
    loadings = vectors[:, kept]
    if target_count > gene_count:
        loadings = values @ loadings / np.sqrt(eigenvalues[kept])
    return loadings, np.maximum(1 - noise / eigenvalues[kept], 0)
