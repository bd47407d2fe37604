"""The samples of a pair, the kernel's eigenfunctions (features) at them, and kernel ridge regression on those.

The samples are held in two blocks: the pool, which all of its targets share, and the treated samples outside it.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.moments import add_fitted_values, sum_features
from permscreen.kernels.vectors import LANES
from permscreen.screen.analysis import Analysis, Floats, Ints
from permscreen.screen.models.bases import Eigenbasis
from permscreen.screen.models.learners.smoothers import compute_thin_eigh, select_gcv_weights

MIN_RESIDUAL_FRACTION = 1e-6
"""A residual with a smaller fraction of its variable's variance is within the error of the low-rank fit."""
SAMPLES_PER_FUNCTION = 5
"""A basis has at most one function for this many samples on the smaller side of a pair."""
SUBSAMPLE_SIZE = 1024
MIN_FEATURE_NORM = 1e-12
"""Replaces the sum of squares of a feature that is zero throughout a block."""


class RidgeFit(NamedTuple):
    """A kernel ridge fit: y = intercepts[group] + slopes·features + residuals."""

    residuals: Floats
    degrees_of_freedom: float
    intercepts: Floats
    slopes: Floats


class Subsample(NamedTuple):
    """A weighted subsample of a block, whose weighted sums estimate the block's sums."""

    indices: Ints
    """In the block."""
    features: Floats
    groups: Ints
    weights: Floats


def sample_systematically(importance: Floats, count: int) -> tuple[Ints, Floats]:
    """Return `count` evenly spaced draws in proportion to `importance`, as distinct indices and their weights."""
    cumulative = importance.cumsum()
    step = cumulative[-1] / count
    indices, repeats = np.unique(np.searchsorted(cumulative, (np.arange(count) + 0.5) * step), return_counts=True)
    return indices, repeats * step / importance[indices]


def allocate_padded(row_count: int, sample_count: int) -> NDArray[np.float32]:
    """Return a zero matrix in the layout of `kernels.moments`."""
    return np.zeros((row_count, sample_count + -sample_count % LANES), np.float32)


def pad_columns(matrix: NDArray[np.floating]) -> NDArray[np.float32]:
    """Return a copy of `matrix` in the layout of `kernels.moments`."""
    padded = allocate_padded(*matrix.shape)
    padded[:, : matrix.shape[1]] = matrix
    return padded


def count_supported_functions(informative_count: int) -> int:
    """Return the number of basis functions that `informative_count` samples support."""
    return max(informative_count // SAMPLES_PER_FUNCTION, 1)


def has_residual_variance(residuals: Floats, values: Floats) -> bool:
    """Return whether `residuals` keep more than `MIN_RESIDUAL_FRACTION` of the variance of `values`."""
    limit = residuals @ residuals / MIN_RESIDUAL_FRACTION
    # The first comparison is faster, and decides nearly every case.
    return bool(limit > values @ values or (np.ptp(values) > 0 and limit > len(values) * values.var()))


class SampleBlock:
    """The `rows` of an analysis, sorted by group and stratum, with the features of `basis` at covariates `z`."""

    def __init__(self, analysis: Analysis, rows: Ints, z: Floats, basis: Eigenbasis) -> None:
        self.rows = rows[np.lexsort((analysis.strata[rows], analysis.group[rows]))]
        self.groups = analysis.group[self.rows].astype(np.int64)
        self.strata = analysis.strata[self.rows].astype(np.int64)
        self.effect_count = basis.effect_count
        self.features = pad_columns(basis(z[self.rows], self.groups))
        features = self.features[:, : len(rows)].astype(np.float64)
        self.gram = features @ features.T
        group_starts = np.flatnonzero(np.diff(self.groups, prepend=-1))
        self.group_levels = self.groups[group_starts]
        self.group_sizes = np.diff(group_starts, append=len(rows))
        self.group_sums = np.add.reduceat(features, group_starts, axis=1).T

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def subsample(self) -> Subsample:
        """Up to `SUBSAMPLE_SIZE` samples, drawn by leverage so that extreme covariates are represented."""
        features = self.features[:, : len(self)]
        leverages = np.einsum("ji,ji,j->i", features, features, 1 / np.maximum(self.gram.diagonal(), MIN_FEATURE_NORM))
        indices, weights = sample_systematically(leverages, SUBSAMPLE_SIZE)
        return Subsample(indices, features[:, indices].astype(np.float64), self.groups[indices], weights)

    @cached_property
    def stratum_starts(self) -> Ints:
        """The first index of each stratum that the block contains."""
        return np.flatnonzero(np.diff(self.strata, prepend=-1))

    @cached_property
    def stratum_grams(self) -> Floats:
        """Σ gg′ of the effect functions in each of those strata, with shape (effects, effects, strata)."""
        functions = self.features[: self.effect_count, : len(self)].astype(np.float64)
        return np.array([np.add.reduceat(row * functions, self.stratum_starts, axis=1) for row in functions])


class RidgeSystem:
    """The normal equations of kernel ridge regression on `blocks`, with a free intercept for each group."""

    def __init__(self, blocks: Sequence[SampleBlock], group_count: int) -> None:
        self.group_sizes = np.zeros(group_count, np.int64)
        group_sums = np.zeros((group_count, len(blocks[0].features)))
        for block in blocks:
            self.group_sizes[block.group_levels] += block.group_sizes
            group_sums[block.group_levels] += block.group_sums
        self.group_divisors = np.maximum(self.group_sizes, 1)
        self.feature_means = group_sums / self.group_divisors[:, None]
        self.degrees_of_freedom = int(self.group_sizes.sum() - np.count_nonzero(self.group_sizes))
        gram = sum(block.gram for block in blocks) - group_sums.T @ self.feature_means
        # The intercepts absorb the constant feature, up to rounding.
        gram[0] = 0
        gram[:, 0] = 0
        self._eigenvalues, vectors = compute_thin_eigh(gram)
        self._axes = vectors / np.sqrt(self._eigenvalues)

    def solve_slopes(self, feature_sums: Floats, sum_of_squares: float) -> tuple[Floats, float]:
        """Return the slopes and residual degrees of freedom, given Σ y·features and Σ y² of a group-centered y."""
        projections = feature_sums @ self._axes
        weights = select_gcv_weights(self._eigenvalues, projections**2, sum_of_squares, self.degrees_of_freedom)
        return self._axes @ (weights * projections), self.degrees_of_freedom - float(weights.sum())


class SampleSet:
    """The samples of a pair. Its vectors run over `blocks` in order: the pool, then any treated samples outside it."""

    def __init__(self, blocks: Sequence[SampleBlock], group_count: int, stratum_count: int) -> None:
        self.blocks = blocks
        self.rows = np.concatenate([block.rows for block in blocks])
        self.groups = np.concatenate([block.groups for block in blocks])
        self.strata = np.concatenate([block.strata for block in blocks])
        self.stratum_sizes = np.bincount(self.strata, minlength=stratum_count)
        self.system = RidgeSystem(blocks, group_count)
        self.slices = [slice(0, len(blocks[0])), slice(len(blocks[0]), len(self.rows))][: len(blocks)]

    def __len__(self) -> int:
        return len(self.rows)

    def scatter_values(self, rows: Ints, values: Floats | None = None) -> Floats:
        """Return a vector that has `values`, or 1, at the sorted `rows` of the analysis, and 0 elsewhere."""
        vector = np.zeros(len(self))
        indices = np.flatnonzero(np.isin(self.rows, rows))
        vector[indices] = 1.0 if values is None else values[np.searchsorted(rows, self.rows[indices])]
        return vector

    def varies_within_strata(self, x: Floats) -> bool:
        """Return whether some permutation within strata changes `x`."""
        representatives = np.empty(len(self.stratum_sizes))
        representatives[self.strata] = x
        return bool((x != representatives[self.strata]).any())

    def compute_stratum_means(self, values: Floats) -> Floats:
        """Return the mean of `values` in each stratum of the analysis, or 0 where the set has no samples."""
        return np.bincount(self.strata, values, len(self.stratum_sizes)) / np.maximum(self.stratum_sizes, 1)

    def sum_features(self, weights: Floats, count: int) -> Floats:
        """Return Σ weights·feature for each of the first `count` features."""
        sums = np.zeros(count)
        for block, indices in zip(self.blocks, self.slices, strict=True):
            sum_features(block.features, weights[indices], sums)
        return sums

    def fit_ridge(self, y: Floats) -> RidgeFit:
        """Regress `y` on the features, with the penalty selected by generalized cross-validation."""
        system = self.system
        means = np.bincount(self.groups, y, len(system.group_sizes)) / system.group_divisors
        residuals = y - means.take(self.groups)
        feature_sums = self.sum_features(residuals, system.feature_means.shape[1])
        slopes, degrees_of_freedom = system.solve_slopes(feature_sums, float(residuals @ residuals))
        for block, indices in zip(self.blocks, self.slices, strict=True):
            add_fitted_values(block.features, -slopes, residuals[indices])
        fitted_means = system.feature_means @ slopes
        residuals += fitted_means.take(self.groups)
        return RidgeFit(residuals, degrees_of_freedom, means - fitted_means, slopes)
