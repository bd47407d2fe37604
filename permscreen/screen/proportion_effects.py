"""Log odds ratios where each sample is a proportion of its cells.

The binomial likelihood would count a sample as one trial. Its variance is estimated from the samples instead.
"""

import numpy as np
from scipy.special import logit, stdtrit

from permscreen.config.test import TestOptions
from permscreen.screen.analysis import Analysis, Exposure, Floats
from permscreen.screen.models.glm import GLM

PSEUDOCOUNT = 0.5
"""Cells added to each outcome of each side, so that a level that one side lacks has a finite estimate."""
MIN_PROPORTION = 1e-12
MIN_RELATIVE_INFORMATION = 1e-8


def estimate_log_odds_ratio(analysis: Analysis, exposure: Exposure, y: Floats, confidence_level: float) -> Floats:
    """Fit a quasi-binomial logistic regression to the proportions `y` of the pair's samples.

    Returns
    -------
    ndarray of shape (4,)
        The coefficient of X, its standard error and its interval. They are NaN where they are not identified.
    """
    assert analysis.cell_counts is not None
    samples = analysis.get_pair_samples(exposure)
    x = samples.x
    if not len(x):
        return np.full(4, np.nan)
    cell_counts = analysis.cell_counts[samples.rows]
    added_counts = PSEUDOCOUNT / np.where(x != 0, np.count_nonzero(x), np.count_nonzero(x == 0) or 1)
    proportions = (y[samples.rows] * cell_counts + added_counts) / (cell_counts + 2 * added_counts)
    group = np.unique(analysis.group[samples.rows], return_inverse=True)[1]
    fit = GLM(TestOptions(family="binomial")).fit(proportions, np.column_stack([x, analysis.z[samples.rows]]), group)

    # The coefficient and its information follow from the weighted residual of X on the covariates.
    root_weight = np.sqrt(fit.weight)
    covariates = np.column_stack([np.ones(len(x)), analysis.build_covariate_matrix(samples.rows, exposure)])
    covariates *= root_weight[:, None]
    slopes, _, rank, _ = np.linalg.lstsq(covariates, x * root_weight)
    x_residual = x * root_weight - covariates @ slopes
    information = x_residual @ x_residual
    if not information > MIN_RELATIVE_INFORMATION * (fit.weight @ x**2):
        return np.full(4, np.nan)
    linear_predictor = logit(np.clip(fit.mean, MIN_PROPORTION, 1 - MIN_PROPORTION))
    effect = x_residual @ (linear_predictor * root_weight) / information
    degrees_of_freedom = len(x) - rank - 1
    if degrees_of_freedom < 1:
        return np.array([effect, np.nan, np.nan, np.nan])
    dispersion = np.sum(fit.residual**2 / fit.weight) / degrees_of_freedom
    # A sample varies at least as much as its cells make it, even if all samples happen to be equal.
    variance = max(dispersion * information, x_residual**2 @ (1 / cell_counts)) / information**2
    error = np.sqrt(variance)
    margin = stdtrit(degrees_of_freedom, (1 + confidence_level) / 2) * error
    return np.array([effect, error, effect - margin, effect + margin])
