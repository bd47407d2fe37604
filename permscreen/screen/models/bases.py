"""Eigenfunctions of a kernel: the basis of Hudson's §6.1, and the features of low-rank kernel ridge regression."""

import numpy as np
from numpy.typing import NDArray

from permscreen.screen.analysis import Floats, Ints
from permscreen.screen.models.learners import Covariates
from permscreen.screen.models.learners.nystrom import GaussianFeatures
from permscreen.screen.models.learners.smoothers import compute_thin_svd

LEADING_SCALE = 10.0
"""The scale of the simplest function of a basis, against about 1 for the next, which leaves it almost unpenalized."""
MAX_LINEAR_COLUMNS = 64
"""A basis spans every linear function of up to this many columns."""
NONLINEAR_FUNCTION_COUNT = 12

# An effect is described by the constant, the linear functions and some non-linear ones, within these limits.
NONLINEAR_EFFECT_COUNT = 2
MIN_EFFECT_COUNT = 8
MAX_EFFECT_COUNT = 16

KERNEL_GAMMA = 0.5
LANDMARK_COUNT = 24
MAX_TRAINING_SAMPLES = 2048
MIN_GROUP_FRACTION = 0.04
"""Groups with a smaller fraction of the samples have no function of their own."""
SAMPLE_BATCH_SIZE = 4096


class Eigenbasis:
    """The constant, then the leading eigenfunctions of the kernel z·z′/p + exp(−|z − z′|²/2p) + 1{same group}.

    Each is scaled by the root of its eigenvalue, so that the squared RKHS norm of Σ a_j·h_j is Σ a_j². The p columns
    of z are standardized, and the Gaussian term is approximated from landmarks (Nyström).

    Attributes
    ----------
    function_count
        The number of functions, including the constant.
    effect_count
        The number of leading functions that describe an effect.
    """

    def __init__(self, z: Floats, group: Ints, rng: np.random.Generator) -> None:
        self._covariates = Covariates(z, group)
        self._column_count = self._covariates.varying_column_count
        self._large_groups = np.flatnonzero(np.bincount(group) >= MIN_GROUP_FRACTION * len(group))
        linear_count = min(self._column_count, MAX_LINEAR_COLUMNS) + max(len(self._large_groups) - 1, 0)

        # Including each column's extremes keeps the indicator of a rare level from looking constant.
        linear_columns = z[:, :MAX_LINEAR_COLUMNS]
        random_rows = rng.choice(len(z), min(len(z), MAX_TRAINING_SAMPLES), replace=False)
        rows = np.unique(np.concatenate([random_rows, linear_columns.argmin(axis=0), linear_columns.argmax(axis=0)]))
        self._gaussian = GaussianFeatures(self._standardize_values(z[rows]), KERNEL_GAMMA, LANDMARK_COUNT, rng)
        features = self._compute_features(z[rows], group[rows])
        self._feature_means = features.mean(axis=0)
        _, _, directions = compute_thin_svd(features - self._feature_means)
        self._directions = orient_vectors(directions[:, ::-1][:, : linear_count + NONLINEAR_FUNCTION_COUNT])
        self.function_count = 1 + self._directions.shape[1]
        requested_count = max(1 + linear_count + NONLINEAR_EFFECT_COUNT, MIN_EFFECT_COUNT)
        self.effect_count = min(requested_count, MAX_EFFECT_COUNT, self.function_count)

    def __call__(self, z: Floats, group: Ints) -> NDArray[np.float32]:
        """Return the functions at the samples, smoothest first, with shape (function_count, samples)."""
        values = np.full((self.function_count, len(z)), LEADING_SCALE, np.float32)
        for start in range(0, len(z), SAMPLE_BATCH_SIZE):
            rows = slice(start, start + SAMPLE_BATCH_SIZE)
            centered = self._compute_features(z[rows], group[rows]) - self._feature_means
            values[1:, rows] = self._directions.T @ centered.T
        return values

    def _standardize_values(self, z: Floats) -> Floats:
        return self._covariates.standardize_columns(z) / np.sqrt(max(self._column_count, 1))

    def _compute_features(self, z: Floats, group: Ints) -> Floats:
        points = self._standardize_values(z)
        return np.column_stack([points, self._gaussian(points), group[:, None] == self._large_groups])


def orient_vectors(vectors: Floats) -> Floats:
    """Give each column of `vectors` a sign that rounding cannot flip, as a flip would change the draws."""
    return vectors * np.copysign(1.0, np.sqrt(np.arange(1, len(vectors) + 1)) @ vectors)


def build_univariate_basis(x: Floats, max_count: int, rng: np.random.Generator) -> Floats:
    """Return up to `max_count` functions of a non-constant `x`, with shape (functions, samples).

    The first is linear, and the others are increasingly rough.
    """
    levels, level_indices = np.unique(x, return_inverse=True)
    points = levels[:, None]
    group = np.zeros(len(levels), np.intp)
    line = LEADING_SCALE * (levels - levels.mean()) / levels.std()
    # `line` replaces the constant and the first eigenfunction, which is almost linear.
    curves = Eigenbasis(points, group, rng)(points, group)[2 : max_count + 1]
    return np.vstack([line, curves])[:, level_indices]
