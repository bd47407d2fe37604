"""Linear smoothers: least squares, ridge and kernel ridge. Their fitted values are S·y, with S known in advance."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from permscreen.config.learner import KernelRidgeOptions, LinearOptions, RidgeOptions
from permscreen.screen.analysis import Floats
from permscreen.screen.models.learners.base import Covariates, Predictor, Regression
from permscreen.screen.models.learners.nystrom import GaussianFeatures
from permscreen.screen.random_streams import create_generator

EIGENVALUE_TOLERANCE = 1e-11
"""Eigenvalues below this fraction of the largest are rounding error."""

RIDGE_ALPHA = 0.02
"""Ridge's penalty for each covariate, in a test's residuals. At 1 it predicts best if the covariates explain half the
variance, but it then leaves part of a confounder in both X and Y, which mimics an effect."""
PREDICTION_RIDGE_ALPHA = 1.0

KERNEL_ALPHA = 0.1
"""Kernel ridge's penalty where it may not be tuned. It is small, because bias inflates the level of a test."""
KERNEL_ALPHAS = np.logspace(-4, 4, 17)

GCV_COST = 1.4
"""The cost of a degree of freedom in cross-validation. At 1 the fit occasionally interpolates (Kim and Gu, 2004)."""


class Smoother(Regression):
    """S = (the group means) + U·diag(w)·U′, where U is `basis`, w is `weights`, and U is centered in each group."""

    basis: Floats
    weights: Floats

    def compute_block_residuals(self, block: Floats) -> Floats:
        return self.covariates.center_within_groups(block.T).T - (block @ self.basis * self.weights) @ self.basis.T

    def get_spectrum(self) -> tuple[Floats, Floats]:
        """Return an orthonormal U and a positive w that give the same S."""
        return self.basis, self.weights

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.basis.nbytes


class FeatureRidge(Smoother):
    """Ridge on features of z, with a free intercept for each group. With no penalty it is least squares."""

    def __init__(self, covariates: Covariates, features: Floats, alpha: float) -> None:
        self.covariates = covariates
        self.alpha = alpha
        self.basis, self.singular_values, self.directions = compute_thin_svd(covariates.center_within_groups(features))
        self.weights = self.singular_values**2 / (self.singular_values**2 + alpha)

    @abstractmethod
    def predict_linear(self, z: Floats, slopes: Floats) -> Floats:
        """Return the features of `z` times `slopes`."""

    @abstractmethod
    def select_weights(self, y: Floats) -> Floats:
        """Return the shrinkage of each direction, for predicting `y` at other samples."""

    def fit(self, y: Floats) -> Predictor:
        slopes = self.directions @ (self.select_weights(y) * (y @ self.basis) / self.singular_values)
        residual = y - self.predict_linear(self.covariates.z, slopes)
        return lambda samples: (
            self.predict_linear(samples.z, slopes) + self.covariates.compute_group_means(residual, samples.group)
        )


class RidgeRegression(FeatureRidge):
    """Ridge on the standardized covariates."""

    def __init__(self, covariates: Covariates, options: LinearOptions | RidgeOptions) -> None:
        self.options = options
        super().__init__(
            covariates, covariates.standardize_columns(covariates.z), get_ridge_penalty(options, covariates)
        )

    def select_weights(self, y: Floats) -> Floats:
        return self.singular_values**2 / (
            self.singular_values**2
            + get_ridge_penalty(self.options, self.covariates, penalty_per_column=PREDICTION_RIDGE_ALPHA)
        )

    def predict_linear(self, z: Floats, slopes: Floats) -> Floats:
        return self.covariates.standardize_columns(z) @ slopes

    def drop_column(self, column: int) -> Regression:
        return _ReducedRidge(self, column)


@dataclass(eq=False)
class _ReducedRidge(Smoother):
    """Ridge without one column: a rank-one update of S (Sherman and Morrison) that shares the decomposition."""

    full: RidgeRegression
    column: int

    def __post_init__(self) -> None:
        full = self.full
        self.covariates = full.covariates.drop_column(self.column)
        loading = full.directions[self.column]
        inverse = 1 / (full.singular_values**2 + full.alpha)
        # This column's diagonal entry of (Z′Z + alpha·I)⁻¹ has a part outside the span of Z's rows.
        outside = 1 - loading @ loading
        diagonal = loading**2 @ inverse
        if outside > np.sqrt(EIGENVALUE_TOLERANCE):
            diagonal += outside / full.alpha if full.alpha > 0 else np.inf
        self.basis = np.column_stack([full.basis, full.basis @ (loading * full.singular_values * inverse)])
        self.weights = np.append(full.weights, -1 / diagonal)

    def get_spectrum(self) -> tuple[Floats, Floats]:
        coordinates = self.full.basis.T @ self.basis
        weights, axes = compute_thin_eigh(coordinates * self.weights @ coordinates.T)
        return self.full.basis @ axes, weights

    @cached_property
    def _refitted(self) -> RidgeRegression:
        return RidgeRegression(self.covariates, self.full.options)

    def fit(self, y: Floats) -> Predictor:
        return self._refitted.fit(y)

    def drop_column(self, column: int) -> Regression:
        return self._refitted.drop_column(column)


class KernelRidgeRegression(FeatureRidge):
    """Gaussian kernel ridge on the standardized covariates, as ridge on Nyström features.

    It is exact up to `n_components` samples, and its cost is linear in the samples beyond that.
    """

    def __init__(self, covariates: Covariates, options: KernelRidgeOptions, seed: int) -> None:
        self.options = options
        self.seed = seed
        gamma = 1 / max(covariates.varying_column_count, 1) if options.gamma == "auto" else options.gamma
        points = covariates.standardize_columns(covariates.z)
        self.features = GaussianFeatures(points, gamma, options.n_components, create_generator(seed, "landmarks"))
        super().__init__(covariates, self.features(points), KERNEL_ALPHA if options.alpha == "auto" else options.alpha)

    def predict_linear(self, z: Floats, slopes: Floats) -> Floats:
        return self.features.predict(self.covariates.standardize_columns(z), slopes)

    def select_weights(self, y: Floats) -> Floats:
        if self.options.alpha != "auto":
            return self.weights
        centered = self.covariates.center_within_groups(y)
        degrees_of_freedom = len(y) - len(self.covariates.levels)
        return select_gcv_weights(
            self.singular_values**2, (centered @ self.basis) ** 2, float(centered @ centered), degrees_of_freedom
        )

    def compute_residual(self, y: Floats) -> Floats:
        """A tuned fit starts from ridge's residual, as the kernel alone underfits a slope among many."""
        residual = (
            self._linear_regression.compute_residual(y)
            if self.options.alpha == "auto"
            else self.covariates.center_within_groups(y)
        )
        return residual - self.basis @ (self.select_weights(residual) * (residual @ self.basis))

    @cached_property
    def _linear_regression(self) -> RidgeRegression:
        return RidgeRegression(self.covariates, RidgeOptions())

    def drop_column(self, column: int) -> Regression:
        return KernelRidgeRegression(self.covariates.drop_column(column), self.options, self.seed)


def get_ridge_penalty(
    options: LinearOptions | RidgeOptions, covariates: Covariates, penalty_per_column: float = RIDGE_ALPHA
) -> float:
    """Return 0 for least squares, `options.alpha`, or else `penalty_per_column` for each non-constant column."""
    if isinstance(options, LinearOptions):
        return 0.0
    return penalty_per_column * covariates.varying_column_count if options.alpha == "auto" else options.alpha


def select_gcv_weights(
    eigenvalues: Floats, squared_projections: Floats, total_squares: float, degrees_of_freedom: int
) -> Floats:
    """Return the shrinkage of each direction, at the penalty that generalized cross-validation selects.

    Parameters
    ----------
    eigenvalues
        Of the features' Gram matrix, with shape (directions,).
    squared_projections
        Of y on the orthonormal directions, with shape (directions,).
    total_squares, degrees_of_freedom
        Of y, after centering within groups.
    """
    weights = eigenvalues / (eigenvalues + KERNEL_ALPHAS[:, None])
    squares = total_squares - (weights * (2 - weights)) @ squared_projections
    remaining = degrees_of_freedom - GCV_COST * weights.sum(axis=1)
    error = np.divide(squares, remaining**2, out=np.full(len(remaining), np.inf), where=remaining > 0)
    return weights[np.argmin(error)] if np.isfinite(error).any() else weights[-1]


def compute_thin_eigh(gram: Floats) -> tuple[Floats, Floats]:
    """Return the non-zero eigenvalues of the symmetric `gram`, ascending, and their vectors."""
    values, vectors = np.linalg.eigh(gram)
    # Standardized columns and kernels are of order 1, so a Gram matrix far below that is all rounding error.
    kept = values > EIGENVALUE_TOLERANCE * values.max(initial=1.0)
    return values[kept], vectors[:, kept]


def compute_thin_svd(matrix: Floats) -> tuple[Floats, Floats, Floats]:
    """Return U, d and V for the non-zero singular values of `matrix`, computed from its smaller Gram matrix."""
    if matrix.shape[0] < matrix.shape[1]:
        return compute_thin_svd(matrix.T)[::-1]
    values, vectors = compute_thin_eigh(matrix.T @ matrix)
    return matrix @ (vectors / np.sqrt(values)), np.sqrt(values), vectors
