"""The lasso on standardized covariates, with one Gram matrix for every refit and every exposure."""

from copy import copy

import numpy as np
from scipy.sparse import csr_array

from permscreen.config.learner import LassoOptions
from permscreen.kernels.lasso import solve_lasso
from permscreen.screen.analysis import Floats
from permscreen.screen.models.learners.base import Covariates, Predictor, Regression
from permscreen.screen.models.learners.smoothers import compute_thin_svd

MAX_SPARSE_DENSITY = 0.1
"""Below this fraction of non-zeros, a sparse product is faster than a dense one."""
SELECTION_ROUNDS = 2
"""Strong covariates raise the automatic penalty and so hide weaker ones, which a second selection finds."""


class LassoRegression(Regression):
    """Minimizes |y − Zb|² / 2n + alpha·|b|₁, with a free intercept for each group."""

    def __init__(self, covariates: Covariates, options: LassoOptions) -> None:
        self._all_covariates = covariates
        self.alpha = options.alpha
        self._standardized = covariates.center_within_groups(covariates.standardize_columns(covariates.z))
        self._transposed = np.ascontiguousarray(self._standardized.T)
        self._gram = self._transposed @ self._standardized / len(covariates)
        self._column_indices = np.arange(len(self._gram))

    def drop_column(self, column: int) -> Regression:
        reduced = copy(self)
        reduced._column_indices = np.delete(self._column_indices, column)
        return reduced

    @property
    def covariates(self) -> Covariates:  # type: ignore[override]
        """Built on demand, because GCM does not need a copy for each exposure."""
        return Covariates(self._all_covariates.z[:, self._column_indices], self._all_covariates.group)

    def fit(self, y: Floats) -> Predictor:
        slopes = (
            self._solve_slopes(y[None], self._all_covariates.center_within_groups(y)[None])[0]
            * self._all_covariates.scale
        )
        residual = y - self._all_covariates.z @ slopes
        return lambda samples: (
            samples.z @ slopes[self._column_indices] + self._all_covariates.compute_group_means(residual, samples.group)
        )

    def compute_residual(self, y: Floats) -> Floats:
        """With the automatic penalty, return the least-squares residual on the columns that the lasso selects.

        A shrunken slope leaves part of a confounder in the residual. If both X and Y keep it, it mimics an effect.
        """
        if self.alpha != "auto":
            return super().compute_residual(y)
        residual = self._all_covariates.center_within_groups(y)
        selected = np.zeros(len(self._gram), bool)
        for _ in range(SELECTION_ROUNDS):
            selected |= self._solve_slopes(residual[None], residual[None])[0] != 0
            basis = compute_thin_svd(self._standardized[:, selected])[0]
            residual = residual - basis @ (residual @ basis)
        return residual

    def compute_block_residuals(self, block: Floats) -> Floats:
        centered = self._all_covariates.center_within_groups(block.T).T
        return centered - _multiply_matrices(self._solve_slopes(block, centered), self._transposed)

    @property
    def nbytes(self) -> int:
        shares_arrays = len(self._column_indices) < len(self._gram)
        return self._column_indices.nbytes + (0 if shares_arrays else self._gram.nbytes + 3 * self._standardized.nbytes)

    def _solve_slopes(self, block: Floats, centered: Floats) -> Floats:
        sample_count = len(self._all_covariates)
        standard_deviations = centered.std(axis=1)
        universal_penalty = np.sqrt(np.log(2 * max(len(self._column_indices), 1)) / sample_count)
        alphas = standard_deviations * universal_penalty if self.alpha == "auto" else np.full(len(block), self.alpha)
        # The columns are centered, so the block need not be, and a rare exposure stays sparse.
        return solve_lasso(
            self._gram,
            _multiply_matrices(block, self._standardized) / sample_count,
            self._column_indices,
            alphas,
            standard_deviations,
        )


def _multiply_matrices(left: Floats, right: Floats) -> Floats:
    nonzero = np.flatnonzero(left != 0)
    if len(nonzero) >= MAX_SPARSE_DENSITY * left.size:
        return left @ right
    starts = np.searchsorted(nonzero, np.arange(len(left) + 1) * left.shape[1])
    return csr_array((left.ravel()[nonzero], nonzero % left.shape[1], starts), left.shape) @ right
