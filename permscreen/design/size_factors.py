"""Size factors of pseudobulk samples that are robust to a shift in composition.

A treatment that raises some genes raises the library size, and makes every other gene appear to fall. As in TMM
(Robinson and Oshlack 2010) and DESeq2, each library size is corrected by a robust average of per-gene ratios.
"""

import numpy as np

from permscreen.screen.analysis import Floats

MIN_EXPECTED_COUNT = 3.0
"""In a sample, for the gene's log ratio to be nearly unbiased."""
MIN_REFERENCE_GENES = 50
"""A sample with fewer genes at `MIN_EXPECTED_COUNT` keeps its library size."""
BIWEIGHT_CUTOFF = 3.0
"""In robust standard deviations."""
SD_PER_MAD = 1.4826
VARIANCE_CUTOFF = 3.0
"""In standard errors of a gene's log variance, above the median gene's."""
MIN_GENE_WEIGHT = 1e-6
MIN_SCALE = 1e-6
ITERATION_COUNT = 10


def estimate_log_composition_factors(counts: Floats, library_sizes: Floats) -> Floats:
    """Return the log of the factor by which to multiply each library size.

    It is Tukey's biweight mean of the sample's log ratios to the average profile, started from their median. Genes
    are weighted by their inverse variance, from counting and between samples. No label is used.

    Parameters
    ----------
    counts : ndarray of shape (samples, genes)
    library_sizes : ndarray of shape (samples,)
        Positive.
    """
    profile_weights = np.minimum(library_sizes, np.median(library_sizes))
    profile = (profile_weights / library_sizes) @ counts / profile_weights.sum()
    expected = np.outer(library_sizes, profile)
    is_usable = expected >= MIN_EXPECTED_COUNT
    samples = np.flatnonzero(is_usable.sum(axis=1) >= MIN_REFERENCE_GENES)
    log_factors = np.zeros(len(counts))
    if len(samples) < 2:
        return log_factors
    usable = (samples[:, None], np.flatnonzero(is_usable[samples].any(axis=0)))
    expected = np.where(is_usable[usable], expected[usable], np.nan)
    log_ratios = np.log((counts[usable] + 0.5) / expected)

    # The profile is an arithmetic mean, which a few high samples raise. Each gene's median corrects it.
    log_ratios -= np.nanmedian(log_ratios - np.nanmedian(log_ratios, axis=1, keepdims=True), axis=0)
    center = np.nanmedian(log_ratios, axis=1, keepdims=True)
    for _ in range(ITERATION_COUNT):
        deviations = log_ratios - center
        gene_variance = np.maximum(np.nanmean(deviations**2 - 1 / expected, axis=0), 0)
        typical_variance = 1 / expected + np.median(gene_variance)
        distances = np.abs(deviations) / np.sqrt(typical_variance)
        scale = np.maximum(SD_PER_MAD * np.nanmedian(distances, axis=1, keepdims=True), MIN_SCALE)
        weights = np.maximum(1 - (distances / (BIWEIGHT_CUTOFF * scale)) ** 2, 0) ** 2
        weights /= typical_variance + gene_variance
        weights *= _weigh_stable_genes(distances)
        center = np.nansum(weights * log_ratios, axis=1, keepdims=True) / np.nansum(weights, axis=1, keepdims=True)
    log_factors[samples] = center[:, 0] - np.median(center)
    return log_factors


def _weigh_stable_genes(distances: Floats) -> Floats:
    """Return a weight for each gene that falls to 0 as its variance over the samples exceeds the median gene's.

    A change that is within the noise of each single sample still raises the gene's variance over all of them.
    """
    log_variances = np.log(np.maximum(np.nanmean(distances**2, axis=0), MIN_SCALE))
    standard_errors = np.sqrt(2 / np.isfinite(distances).sum(axis=0))
    excess = np.maximum(log_variances - np.median(log_variances), 0) / (VARIANCE_CUTOFF * standard_errors)
    return np.maximum(1 - excess**2, MIN_GENE_WEIGHT) ** 2
