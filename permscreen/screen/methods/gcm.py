"""The generalized covariance measure, calibrated by permutation (Ai and Niu, Algorithm 3).

ε = Y − m̂(Z) is computed once, and ν = X − μ̂(Z) is refitted for every permutation of X.
"""

from typing import cast

import numpy as np

from permscreen.config.learner import KernelRidgeOptions, LinearOptions, RidgeOptions
from permscreen.config.settings import Settings
from permscreen.kernels.vectors import ROW_CHUNK
from permscreen.screen.analysis import Analysis, Exposure, Floats, Ints, Response
from permscreen.screen.methods.base import Method
from permscreen.screen.methods.gcm_tail import estimate_smoother_tail
from permscreen.screen.methods.residuals import (
    BlockSampler,
    LearnerTest,
    PairResiduals,
    get_untestable_status,
    is_exact_fit,
    normalize_response,
    studentize_sums,
)
from permscreen.screen.methods.score import ScoreTest
from permscreen.screen.models.learners import Covariates, Smoother, get_ridge_penalty
from permscreen.screen.permutations import sum_permuted_rows
from permscreen.screen.status import Status

MAX_SCORE_COLUMNS = 64
"""The score kernels solve for the slopes of each pair. With more columns, one shared decomposition is faster."""
FLOAT32_TOLERANCE = 1e-5
MIN_SAMPLES_PER_RANK = 4
"""With fewer, sums over the treated samples save no time, and ν is below the precision of float32."""


def create_gcm_test(analysis: Analysis, settings: Settings) -> Method:
    """Return `LinearGCM` if the learners and the covariates allow it, and otherwise `GCM`."""
    learner = settings.test.y_learner
    is_narrow = analysis.z.shape[1] <= min(MAX_SCORE_COLUMNS, analysis.sample_count / MIN_SAMPLES_PER_RANK)
    shares_covariates = all(exposure.own_column is None for exposure in analysis.exposures)
    is_supported = is_narrow and shares_covariates and learner == settings.test.x_learner
    if is_supported and isinstance(learner, LinearOptions | RidgeOptions):
        return LinearGCM(analysis, settings, get_ridge_penalty(learner, Covariates(analysis.z, analysis.group)))
    return GCM(analysis, settings)


class LinearGCM(ScoreTest):
    """GCM with least squares or ridge for both Y and X, which is the score test of a Gaussian model."""

    def __init__(self, analysis: Analysis, settings: Settings, ridge: float) -> None:
        gaussian = settings.test.model_copy(update={"family": "gaussian", "link": None})
        super().__init__(analysis, settings.model_copy(update={"test": gaussian}), ridge)

    def transform_response(self, response: Response) -> Response:
        return normalize_response(self.analysis, response)


class GCM(LearnerTest):
    """GCM with any learners."""

    def compute_residuals(self, response: Response, exposure: Exposure) -> PairResiduals | Status:
        samples = self.analysis.get_pair_samples(exposure)
        y = normalize_response(self.analysis, response).y[samples.rows]
        if status := get_untestable_status(self.settings, y):
            return status
        epsilon = self._compute_epsilon(response, exposure, samples.rows)
        if is_exact_fit(epsilon, y):
            return Status.NO_INFORMATION
        refit = self.get_regression(self.settings.test.x_learner, samples.rows, exposure).compute_block_residuals
        nu = self.cache.get_or_compute(("observed", exposure), lambda: refit(samples.x[None])[0], rank=1)
        return PairResiduals(samples, epsilon, nu, refit, samples.x.var())

    def create_sampler(self, residuals: PairResiduals, exposure: Exposure) -> BlockSampler:
        def draw_cached_block(block_index: int) -> Floats:
            # ν does not depend on the response. Most responses need only the early blocks, so those are evicted last.
            nu = self.cache.get_or_compute(
                (exposure, block_index),
                lambda: residuals.refit(self.permute_exposure(residuals, exposure, block_index)),
                rank=block_index + 1,
            )
            return residuals.compute_statistic(nu)

        regression = self.get_regression(self.settings.test.x_learner, residuals.samples.rows, exposure)
        if not isinstance(regression, Smoother):
            return draw_cached_block
        if exposure.dose is None and MIN_SAMPLES_PER_RANK * len(regression.weights) <= len(residuals.nu):
            return _create_sparse_sampler(residuals, regression, self.get_stream_key(exposure), self.block_size)
        return super().create_sampler(residuals, exposure)

    def estimate_tail_p_values(self, response: Response, exposures: Ints) -> Floats:
        if not isinstance(self.settings.test.x_learner, LinearOptions | RidgeOptions | KernelRidgeOptions):
            return super().estimate_tail_p_values(response, exposures)
        p_values = [self._estimate_tail(response, self.analysis.exposures[index]) for index in exposures]
        return np.array(p_values, np.float64)

    def _compute_epsilon(self, response: Response, exposure: Exposure, rows: Ints) -> Floats:
        def fit_rows(fitted_rows: Ints) -> Floats:
            regression = self.get_regression(self.settings.test.y_learner, fitted_rows, exposure)
            return regression.compute_residual(normalize_response(self.analysis, response).y[fitted_rows])

        if exposure.own_column is not None or np.any(self.analysis.pool[exposure.treated] != exposure.pool):
            return fit_rows(rows)
        # The pair's samples are its pool (high MOI, tables), so all exposures of that pool share one fit.
        pool_rows = self.analysis.pools[exposure.pool]
        epsilon = response.get_or_compute((self, exposure.pool), lambda: fit_rows(pool_rows))
        return epsilon[np.searchsorted(pool_rows, rows)]

    def _estimate_tail(self, response: Response, exposure: Exposure) -> float:
        # With guide variation, the tail kernel would scale the statistic by a different information.
        if exposure.guide_variance or exposure.dose is not None:
            return np.nan
        residuals = self.compute_residuals(response, exposure)
        if isinstance(residuals, Status):
            return np.nan
        smoother = self.get_regression(self.settings.test.x_learner, residuals.samples.rows, exposure)
        return estimate_smoother_tail(residuals, cast(Smoother, smoother), self.get_stream_key(exposure), self.side)


def _create_sparse_sampler(
    residuals: PairResiduals, smoother: Smoother, key: np.uint64, block_size: int
) -> BlockSampler:
    """Return the sampler that computes T from sums over the treated set, for a binary X and a linear smoother S.

    Strata nest in groups, so permutations preserve the group means m of X, and ν = X − m − U·θ with θ = w·Σ_treated U.
    Then ΣR = Σ_treated (I − S)ε, and ΣR² = Σ ε²(X − m)² − 2·θ′ Σ ε²(X − m)·U + θ′·U′diag(ε²)U·θ.
    """
    epsilon = residuals.epsilon / np.linalg.norm(residuals.epsilon)  # Within float32 range for any units of Y.
    squares = epsilon**2
    means = smoother.covariates.compute_group_means(residuals.samples.x)
    weighted_basis = smoother.basis * squares[:, None]
    basis_columns = slice(2, 2 + len(smoother.weights))
    weighted_columns = slice(basis_columns.stop, basis_columns.stop + len(smoother.weights))
    rows = np.zeros((len(epsilon), weighted_columns.stop + -weighted_columns.stop % ROW_CHUNK), np.float32)
    rows[:, 0] = smoother.compute_block_residuals(epsilon[None])[0]
    rows[:, 1] = squares * (1 - 2 * means)
    rows[:, basis_columns] = smoother.basis
    rows[:, weighted_columns] = weighted_basis
    constant_term = squares @ means**2
    linear_offset = means @ weighted_basis
    quadratic_term = smoother.basis.T @ weighted_basis

    def draw_block(block_index: int) -> Floats:
        sums = sum_permuted_rows(key, residuals.samples, rows, block_index * block_size, block_size)
        theta = sums[:, basis_columns] * smoother.weights
        linear_term = sums[:, weighted_columns] - linear_offset
        unadjusted_squares = constant_term + sums[:, 1]
        sums_of_squares = unadjusted_squares + np.vecdot(theta, theta @ quadratic_term - 2 * linear_term)
        return studentize_sums(sums[:, 0], sums_of_squares, len(epsilon), FLOAT32_TOLERANCE * unadjusted_squares)

    return draw_block
