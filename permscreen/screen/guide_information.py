"""The sensitivity of a test to guide effects.

`Exposure.guide_variance` is in squared natural log fold changes where responses are counts, and in residual variances
otherwise. These functions convert it for tests that work on another scale.
"""

import numpy as np

from permscreen.config.test import TestOptions
from permscreen.kernels.families import LOG, GlmFamily
from permscreen.kernels.glm import GlmFit
from permscreen.screen.analysis import Analysis, Exposure, Response
from permscreen.screen.models.glm import fit_null_model, make_family
from permscreen.screen.models.sample_order import get_sample_order


def fit_reference_model(analysis: Analysis, response: Response) -> GlmFit:
    """Fit the model that defines guide effects: negative binomial for counts, and Gaussian otherwise."""
    return fit_null_model(get_sample_order(analysis), _make_reference_family(analysis), response)[1]


def _make_reference_family(analysis: Analysis) -> GlmFamily:
    return make_family(TestOptions(family="gaussian" if analysis.library_size is None else "negative_binomial"))


def compute_sample_information(analysis: Analysis, response: Response) -> float:
    """Return the mean Fisher information of one sample about a guide effect."""
    if analysis.library_size is None:
        return response.guide_scale
    return float(fit_reference_model(analysis, response).weight.mean())


def compute_pair_information(analysis: Analysis, response: Response, exposure: Exposure) -> float:
    """Return the information of an efficient test about a guide effect on one pair. Other tests have less."""
    return compute_exposure_sum_of_squares(analysis, exposure) * compute_sample_information(analysis, response)


def compute_exposure_sum_of_squares(analysis: Analysis, exposure: Exposure) -> float:
    """Return the sum of squares of X within strata, over the samples of the pairs of `exposure`."""
    samples = analysis.get_pair_samples(exposure)
    stratum_sums = np.add.reduceat(samples.x, samples.bounds[:-1])
    return float(samples.x @ samples.x - np.sum(stratum_sums**2 / np.diff(samples.bounds)))


def compute_variance_factor(analysis: Analysis, response: Response, fit: GlmFit) -> float:
    """Return the factor that converts a guide variance to the scale of the linear predictor of `fit`.

    `response` is as observed, and `fit` may be of a transformation of it. Unless `fit` is a count model with the log
    link, the factor is the ratio of one sample's information about the two effects.
    """
    if analysis.library_size is not None and fit.family.link == LOG:
        return 1.0
    return compute_sample_information(analysis, response) * float(np.mean(fit.residual**2) / np.mean(fit.weight) ** 2)
