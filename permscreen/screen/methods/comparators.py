"""The calibrations that Ai and Niu compare with permutation. None holds its level for a rare exposure."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import ceil
from pkgutil import resolve_name

import numpy as np

from permscreen.config.settings import Settings
from permscreen.kernels.losses import PermutationState, create_permutation_state
from permscreen.screen.analysis import Analysis, Exposure, Floats, Ints, Response
from permscreen.screen.methods.base import Method, PairTest, PairwiseMethod
from permscreen.screen.methods.registry import MethodSpec, get_side
from permscreen.screen.methods.residuals import (
    PairResiduals,
    ResidualFunction,
    get_pair_covariates,
    get_untestable_status,
    is_exact_fit,
)
from permscreen.screen.models.glm import GLM
from permscreen.screen.models.learners.smoothers import compute_thin_svd
from permscreen.screen.random_streams import create_generator
from permscreen.screen.status import Status

type NullSampler = Callable[[np.random.Generator, int], Floats]
"""Draws the given number of statistics from the reference distribution."""


@dataclass(frozen=True, eq=False)
class ScoreResiduals(PairResiduals):
    """The residuals of the GLM score test, with the working weight of each sample."""

    weight: Floats


def compute_score_residuals(
    analysis: Analysis, settings: Settings, response: Response, exposure: Exposure
) -> PairResiduals | Status:
    """Return ε and ν of the GLM score test (Algorithm 2), with the null model fitted on the pair's samples."""
    samples = analysis.get_pair_samples(exposure)
    y = response.y[samples.rows]
    if status := get_untestable_status(settings, y):
        return status
    covariates = get_pair_covariates(analysis, samples.rows, exposure)
    offset = None if analysis.offset is None else analysis.offset[samples.rows]
    fit = GLM(settings.test).fit(y, covariates.z, covariates.group, offset)
    if is_exact_fit(y - fit.mean, y):
        return Status.NO_INFORMATION
    design = np.column_stack(
        [covariates.standardize_columns(covariates.z), covariates.group[:, None] == covariates.levels]
    )
    _, singular_values, directions = compute_thin_svd(design * np.sqrt(fit.weight / fit.weight.mean())[:, None])
    basis = design @ (directions / singular_values) / np.sqrt(fit.weight.mean())

    def residualize_block(block: Floats) -> Floats:
        return block - (block * fit.weight) @ basis @ basis.T

    return ScoreResiduals(
        samples=samples,
        epsilon=fit.residual,
        nu=residualize_block(samples.x),
        refit=residualize_block,
        variance=samples.x.var(),
        weight=fit.weight,
    )


def create_score_residual_function(analysis: Analysis, settings: Settings) -> ResidualFunction:
    """Return `compute_score_residuals` for one analysis."""
    return partial(compute_score_residuals, analysis, settings)


def prepare_sign_flip(residuals: PairResiduals) -> tuple[float, NullSampler]:
    """Return the statistic and sampler of Hemerik, Goeman and Finos, which gives each R = ν·ε a random sign.

    Sign flips preserve ΣR², so only ΣR is compared.
    """
    products = residuals.nu * residuals.epsilon
    products = products / np.linalg.norm(products)
    return products.sum(), lambda rng, count: _draw_signs(rng, count, len(products)) @ products


def prepare_standardized_sign_flip(residuals: PairResiduals) -> tuple[float, NullSampler]:
    """Return the statistic and sampler of De Santis and others, which standardizes each flipped sum.

    ε is a residual, so the standard deviation under the working model is the weighted norm of the residual of the
    flipped ν on the covariates.
    """
    sample_count = len(residuals.nu)
    weight = residuals.weight if isinstance(residuals, ScoreResiduals) else np.ones(sample_count)
    dispersion = np.sum(residuals.epsilon**2) / np.sum(weight)

    def compute_statistics(signs: Floats) -> Floats:
        flipped = signs * residuals.nu
        return flipped @ residuals.epsilon / np.sqrt(dispersion * (residuals.refit(flipped) ** 2 @ weight))

    observed = compute_statistics(np.ones((1, sample_count)))[0]
    return observed, lambda rng, count: compute_statistics(_draw_signs(rng, count, sample_count))


def prepare_dcrt(residuals: PairResiduals) -> tuple[float, NullSampler]:
    """Return the statistic ΣR and the sampler of Liu and others, which redraws X about its fitted mean with no refit.

    A binary X is drawn as Bernoulli, and any other as normal with the variance of ν.
    """
    x = residuals.samples.x
    standard_deviation = np.sqrt(residuals.nu @ residuals.nu / (len(x) - 1))
    scaled = residuals.epsilon / (standard_deviation * np.linalg.norm(residuals.epsilon))
    if not np.isin(x, (0, 1)).all():
        # A sum of normal terms is normal, and `scaled` gives it a variance of 1.
        return float(residuals.nu @ scaled), lambda rng, count: rng.standard_normal(count)
    probability = (x - residuals.nu).clip(0, 1)

    def draw_statistics(rng: np.random.Generator, count: int) -> Floats:
        return ((rng.random((count, len(x))) < probability) - probability) @ scaled

    return (x - probability) @ scaled, draw_statistics


def _draw_signs(rng: np.random.Generator, count: int, sample_count: int) -> Floats:
    random_bytes = rng.integers(256, size=(count, ceil(sample_count / 8)), dtype=np.uint8)
    return 1.0 - 2.0 * np.unpackbits(random_bytes, axis=1, count=sample_count)


RESAMPLERS = {
    "sign_flip": prepare_sign_flip,
    "standardized_sign_flip": prepare_standardized_sign_flip,
    "dcrt": prepare_dcrt,
}


class ResamplingComparator(PairwiseMethod):
    """A test's observed residuals, calibrated by sign flips or by dCRT, with the stopping rule of permutations."""

    holds_gil = True

    def __init__(self, analysis: Analysis, settings: Settings, compute_residuals: ResidualFunction) -> None:
        super().__init__(analysis, settings)
        self._compute_residuals = compute_residuals
        self._prepare_sampler = RESAMPLERS[settings.resampling.method]

    def prepare_pair(self, response: Response, exposure: Exposure) -> PairTest | Status:
        residuals = self._compute_residuals(response, exposure)
        if isinstance(residuals, Status):
            return residuals
        if np.isnan(residuals.observed_statistic):
            return Status.NO_INFORMATION
        statistic, sampler = self._prepare_sampler(residuals)

        def draw_block(block_index: int) -> Floats:
            return sampler(create_generator(self.settings.seed, exposure.name, block_index), self.block_size)

        return PairTest(statistic, draw_block)


class AsymptoticComparator(Method):
    """A test's observed statistic, referred to the standard normal distribution. It makes no draws."""

    def __init__(self, test: Method) -> None:
        super().__init__(test.analysis, test.settings)
        self.test = test
        self.holds_gil = test.holds_gil

    def run_permutations(self, response: Response, exposures: Ints, state: PermutationState, limit: int) -> None:
        observed = self._compute_observed_state(response, exposures)
        state.status[:] = observed.status
        state.statistic[:] = observed.statistic

    def estimate_tail_p_values(self, response: Response, exposures: Ints) -> Floats:
        from scipy.special import ndtr

        statistics = self._compute_observed_state(response, exposures).statistic
        one_sided = {"left": ndtr(statistics), "right": ndtr(-statistics)}
        p_values = one_sided.get(get_side(self.settings), 2 * ndtr(-np.abs(statistics)))
        return np.maximum(p_values, np.finfo(float).tiny)

    def _compute_observed_state(self, response: Response, exposures: Ints) -> PermutationState:
        state = create_permutation_state(len(exposures), 0)
        self.test.run_permutations(response, exposures, state, 0)
        return state


def create_comparator(analysis: Analysis, settings: Settings, spec: MethodSpec) -> Method:
    """Return the method of `spec`, calibrated by the comparator that `resampling.method` names."""
    if settings.resampling.method not in RESAMPLERS:
        return AsymptoticComparator(resolve_name(spec.factory)(analysis, settings))
    assert spec.residual_factory is not None, "a method that lists a resampling comparator needs `residual_factory`"
    return ResamplingComparator(analysis, settings, resolve_name(spec.residual_factory)(analysis, settings))
