"""The interface of a learner: regressions of many vectors on the same covariates."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from permscreen.screen.analysis import Floats, Ints


@dataclass(frozen=True, eq=False)
class Covariates:
    """The columns `z`, of shape (samples, columns), and one factor `group` that has an intercept for each level."""

    z: Floats
    group: Ints

    def __len__(self) -> int:
        return len(self.group)

    def __getitem__(self, rows: Ints) -> Self:
        return type(self)(self.z[rows], self.group[rows])

    def drop_column(self, column: int) -> Self:
        """Return these covariates without `z[:, column]`."""
        return type(self)(np.delete(self.z, column, axis=1), self.group)

    def prepend_column(self, x: Floats) -> Self:
        """Return these covariates with `x` as the first column."""
        return type(self)(np.column_stack([x, self.z]), self.group)

    @cached_property
    def levels(self) -> Ints:
        """The distinct values of `group`, sorted."""
        return np.unique(self.group)

    @cached_property
    def scale(self) -> Floats:
        """The reciprocal of each column's standard deviation, or 0 for a constant column."""
        varies = np.ptp(self.z, axis=0) > 0
        return np.divide(1.0, self.z.std(axis=0), out=np.zeros(len(varies)), where=varies)

    @property
    def varying_column_count(self) -> int:
        """The number of columns that are not constant."""
        return int(np.count_nonzero(self.scale))

    def standardize_columns(self, z: Floats) -> Floats:
        """Center and scale `z` by the means and standard deviations of these covariates."""
        return (z - self._column_means) * self.scale

    def compute_group_means(self, values: Floats, group: Ints | None = None) -> Floats:
        """Return the group mean of `values` for each sample, or for each entry of `group`.

        The first axis of `values` is the samples. A level that no sample has gets the overall mean.
        """
        if group is None:
            return (self._averaging_matrix @ values)[self._codes]
        codes = np.searchsorted(self.levels, group).clip(max=len(self.levels) - 1)
        means = (self._averaging_matrix @ values)[codes]
        means[self.levels[codes] != group] = values.mean(axis=0)
        return means

    def center_within_groups(self, values: Floats) -> Floats:
        """Subtract the group means from `values`, whose first axis is the samples."""
        return values - self.compute_group_means(values)

    @cached_property
    def _column_means(self) -> Floats:
        return self.z.mean(axis=0)

    @cached_property
    def _codes(self) -> Ints:
        return np.searchsorted(self.levels, self.group)

    @cached_property
    def _averaging_matrix(self) -> csr_array:
        return csr_array((1 / np.bincount(self._codes)[self._codes], (self._codes, np.arange(len(self)))))


type Predictor = Callable[[Covariates], Floats]


class Regression(ABC):
    """A learner with its covariate-only computations done. Threads may share it."""

    covariates: Covariates

    @abstractmethod
    def fit(self, y: Floats) -> Predictor:
        """Fit `y`, of shape (samples,), and return the predictor for other samples."""

    @abstractmethod
    def drop_column(self, column: int) -> Regression:
        """Return the same learner without one covariate."""

    def compute_residual(self, y: Floats) -> Floats:
        """Return `y` minus its fitted values. This fit is made once, so it may be tuned on `y`."""
        return self.compute_block_residuals(y[None])[0]

    def compute_block_residuals(self, block: Floats) -> Floats:
        """Refit each row of `block`, of shape (permutations, samples), and return the residuals."""
        return block - np.array([self.fit(y)(self.covariates) for y in block])

    @property
    def nbytes(self) -> int:
        return self.covariates.z.nbytes


type Learner = Callable[[Covariates], Regression]
