"""The null GLM of a response, which does not depend on any exposure."""

from dataclasses import dataclass

import numpy as np

from permscreen.config.settings import Settings
from permscreen.config.test import TestOptions
from permscreen.kernels.families import NEGATIVE_BINOMIAL, GlmFamily, make_glm_family
from permscreen.kernels.glm import GlmData, GlmFit, fit_glm, make_zero_penalty
from permscreen.screen.analysis import Analysis, Floats, Ints, Response
from permscreen.screen.models.sample_order import (
    SampleOrder,
    center_offset,
    find_runs,
    get_sample_order,
    whiten_covariates,
)


def make_family(options: TestOptions) -> GlmFamily:
    """Return the family that `test.family`, `test.link` and `test.dispersion` specify."""
    return make_glm_family(options.family, options.link, None if options.dispersion == "auto" else options.dispersion)


@dataclass(frozen=True)
class FittedValues:
    """A fit's values for each sample, in the caller's order."""

    mean: Floats
    residual: Floats
    """ε = (Y − μ) / (V(μ)·g′(μ))."""
    weight: Floats
    """W = 1 / (V(μ)·g′(μ)²)."""
    dispersion: float
    """a, in the negative binomial's variance μ + a·μ²; 0 for other families."""


def _reorder_fit(fit: GlmFit, position: Ints) -> FittedValues:
    dispersion = fit.family.square if fit.family.distribution == NEGATIVE_BINOMIAL else 0.0
    return FittedValues(fit.mean[position], fit.residual[position], fit.weight[position], dispersion)


class GLM:
    """An unpenalized GLM of the family in `options`."""

    def __init__(self, options: TestOptions) -> None:
        self.family = make_family(options)

    def fit(self, y: Floats, z: Floats, group: Ints, offset: Floats | None = None) -> FittedValues:
        """Fit `y` on `z`, with an intercept for each level of `group`.

        Parameters
        ----------
        y : ndarray of shape (samples,)
        z : ndarray of shape (samples, columns)
        group : ndarray of shape (samples,)
        offset : ndarray of shape (samples,), optional
            Added to the linear predictor.
        """
        order = np.argsort(group, kind="stable")
        whitened, _ = whiten_covariates(z[order], group[order])
        runs = find_runs(group[order])
        data = GlmData(whitened, y[order].astype(np.float64), runs, np.empty(0), center_offset(offset, group, order))
        fit = fit_glm(data, self.family, int(group.max()) + 1, make_zero_penalty(len(whitened)))
        return _reorder_fit(fit, np.argsort(order))


def fit_null_model(
    sample_order: SampleOrder, family: GlmFamily, response: Response, ridge: float = 0.0
) -> tuple[GlmData, GlmFit]:
    """Return the null fit of `response` on all samples of an analysis, with its data, both in `sample_order`.

    `ridge` penalizes the slopes of the standardized covariates. A repeated call with the same `Response` object costs
    nothing, and one with the same name and values costs one pass over the samples.
    """

    def fit_response() -> tuple[GlmData, GlmFit]:
        data = sample_order.get_glm_data(response)
        penalty = sample_order.make_ridge_penalty(ridge)
        key = (response.name, ridge)
        return data, sample_order.fit_cache.get_or_fit(key, data, family, sample_order.group_count, penalty)

    return response.get_or_compute((sample_order, family, ridge), fit_response)


def compute_null_fitted_values(analysis: Analysis, settings: Settings, response: Response) -> FittedValues:
    """Return the values of `fit_null_model` in the order of `analysis`."""
    sample_order = get_sample_order(analysis)
    _, fit = fit_null_model(sample_order, make_family(settings.test), response)
    return _reorder_fit(fit, sample_order.position)
