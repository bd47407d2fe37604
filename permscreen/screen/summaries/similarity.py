"""The correlation between the true effects of targets, and their clusters."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from permscreen.screen.analysis import Analysis, Exposure, Floats, Ints
from permscreen.screen.weight_prediction import EFFECT_VARIANCE

MIN_SHARED_RESPONSES = 10
MIN_SIGNAL_SCORE = 6.0
"""A target's signal counts as at least this many null standard errors, which shrinks a weak target's correlations.
The correlation of two inactive targets then has an SD of about 0.12."""
MIN_CLUSTER_CORRELATION = 0.5
"""Clusters are merged while the mean correlation between their members is at least this."""
DECIMALS = 4
"""Rounding keeps last-digit differences between machines' BLAS out of the tables."""


def compute_noise_correlations(analysis: Analysis, exposures: Sequence[Exposure]) -> Floats:
    """Return the null correlation of the exposures' scores on one response, with shape (exposures, exposures).

    A score is Σ (x − f)·ε over the treated samples and the pool, with f the treated fraction of the stratum. So the
    correlation is the cosine between two vectors x − f. It covers shared controls and shared treated cells.
    """
    stratum_count = int(analysis.strata.max()) + 1
    segment_sizes = np.concatenate(analysis.pool_sizes_by_stratum)
    pool_samples = np.flatnonzero(analysis.pool >= 0)
    pool_segments = analysis.pool[pool_samples] * stratum_count + analysis.strata[pool_samples]
    segment_of_sample = sparse.csr_array(
        (np.ones(len(pool_samples)), (pool_samples, pool_segments)), (analysis.sample_count, len(segment_sizes))
    )
    fractions = np.zeros((len(exposures), len(segment_sizes)))
    values = []
    for row, exposure in enumerate(exposures):
        segments = exposure.pool * stratum_count + analysis.strata[exposure.treated]
        is_outside = analysis.pool[exposure.treated] != exposure.pool
        sizes = segment_sizes + np.bincount(segments[is_outside], minlength=len(segment_sizes))
        fractions[row] = np.bincount(segments, minlength=len(sizes)) / np.maximum(sizes, 1)
        values.append(1 - is_outside * fractions[row, segments])
    samples = np.concatenate([exposure.treated for exposure in exposures])
    bounds = np.cumsum([0, *map(len, values)])
    treated = sparse.csr_array((np.concatenate(values), samples, bounds), (len(exposures), analysis.sample_count))
    mixed = (treated @ segment_of_sample) @ fractions.T
    products = (treated @ treated.T).toarray() - mixed - mixed.T + (fractions * segment_sizes) @ fractions.T
    norms = np.sqrt(np.diag(products))
    return products / np.outer(norms, norms)


def estimate_correlations(
    analysis: Analysis,
    exposures: Sequence[Exposure],
    scores: Floats,
    information: Floats,
    *,
    guide_sd: float,
    degrees_of_freedom: float,
) -> Floats:
    """Return the correlations (about 0, not about the mean) of the targets' effects, less their noise.

    Parameters
    ----------
    scores, information : ndarray of shape (exposures, responses)
        Both 0 for a pair that is left out. Two targets are compared on the responses that both have.
    guide_sd : float
        The SD of guide effects. Those of the control guides are shared by the targets of a pool.
    degrees_of_freedom : float
        Of a target's null sum of squared scores.

    Returns
    -------
    ndarray of shape (exposures, exposures)
        NaN for targets that share fewer than `MIN_SHARED_RESPONSES` responses.
    """
    is_present = (information > 0).astype(np.float64)
    variances = np.divide(1, information, out=np.zeros(information.shape), where=information > 0)
    weights = 1 / (variances.sum(axis=0) / np.maximum(is_present.sum(axis=0), 1) + EFFECT_VARIANCE)
    effects = scores * np.sqrt(variances * weights)
    guide_variances = np.array([exposure.guide_variance for exposure in exposures])
    errors = np.sqrt(np.maximum(variances - guide_variances[:, None], 0) * weights)
    products = effects @ effects.T - compute_noise_correlations(analysis, exposures) * (errors @ errors.T)
    if guide_sd:
        control_sds = np.sqrt(np.maximum(guide_variances - guide_sd**2 * _sum_squared_guide_fractions(exposures), 0))
        pools = np.array([exposure.pool for exposure in exposures])
        control_errors = is_present * np.outer(control_sds, np.sqrt(weights))
        products -= (pools[:, None] == pools) * (control_errors @ control_errors.T)
    noise = (variances * weights) @ is_present.T
    shared_counts = is_present @ is_present.T
    with np.errstate(divide="ignore", invalid="ignore"):
        noise_errors = noise * np.sqrt(2 / np.fmin(degrees_of_freedom, shared_counts))
        signal = np.maximum(effects**2 @ is_present.T - noise, MIN_SIGNAL_SCORE * noise_errors)
        correlations = np.clip(products / np.sqrt(signal * signal.T), -1, 1)
    correlations[shared_counts < MIN_SHARED_RESPONSES] = np.nan
    upper = np.triu(correlations.round(DECIMALS), 1)
    return upper + upper.T + np.eye(len(upper))


def _sum_squared_guide_fractions(exposures: Sequence[Exposure]) -> Floats:
    sizes = ([len(guide) for guide in exposure.guides] or [1] for exposure in exposures)
    return np.array([np.dot(counts, counts) / sum(counts) ** 2 for counts in sizes])


def assign_clusters(correlations: Floats) -> Ints:
    """Return each target's cluster by average linkage, numbered from 0 by decreasing size. NaN counts as 0."""
    if len(correlations) == 1:
        return np.zeros(1, np.intp)
    from scipy.cluster.hierarchy import fcluster, linkage

    distances = 1 - np.nan_to_num(correlations[np.triu_indices(len(correlations), 1)])
    labels = fcluster(linkage(distances, "average"), 1 - MIN_CLUSTER_CORRELATION, "distance")
    _, first_targets, clusters, sizes = np.unique(labels, return_index=True, return_inverse=True, return_counts=True)
    return np.argsort(np.lexsort((first_targets, -sizes)))[clusters]
