"""The squared-error problem of a rare binary exposure, at a cost that does not depend on the size of its pool.

Each response is regressed on the covariates once, in the pool, and reduced to a few sums of its residuals r. A pair
then needs only its treated samples for its score, the mean of (x − ê)·r·g. The comparison samples have small values
of ê², and their part of H₁ and of the variances is estimated from a subsample.
"""

from dataclasses import dataclass
from math import ceil

import numpy as np

from permscreen.kernels.squared_error import (
    BasisRows,
    PoolFit,
    ResidualRows,
    SummarizedRows,
    compute_summarized_residuals,
    sum_pool_moments,
)
from permscreen.screen.analysis import Floats, Ints
from permscreen.screen.improvement.directions import Directions
from permscreen.screen.improvement.samples import (
    RidgeSystem,
    SampleBlock,
    SampleSet,
    count_supported_functions,
    has_residual_variance,
    pad_columns,
    sample_systematically,
)
from permscreen.screen.improvement.squared_error import ExposureBasis, SquaredErrorProblem

MIN_POOL_SIZE = 500
MAX_MEAN_PROPENSITY = 0.2
"""The limit on the mean of ê over the treated samples, which is about the fraction of each second moment that the
subsample estimates."""
MAX_PROPENSITY = 0.75
"""The limit on each ê. Above it a treated sample has few comparable controls, and the pool's fit extrapolates."""
MIN_ROW_COUNT = 8
ROWS_PER_DIRECTION = 64
"""A pair lists this many comparison samples for each unit that they add to the trace of H₁ = I."""


@dataclass(frozen=True, eq=False)
class SummarizedDesign:
    """A rare binary exposure."""

    rows: Ints
    """The treated samples and the listed comparison samples, as indices in the analysis."""
    listed: SummarizedRows
    basis: ExposureBasis

    @property
    def nbytes(self) -> int:
        arrays = [self.rows, *self.listed, self.basis.directions.vectors]
        return self.basis.nbytes + sum(getattr(array, "nbytes", 0) for array in arrays)

    def build_problem(self, pool_fit: PoolFit, y: Floats) -> SquaredErrorProblem:
        """Return the problem of a response with values `y` at `rows`."""
        residuals, variances, score, mean_square = compute_summarized_residuals(
            self.listed, self.basis.rows, pool_fit, y
        )
        sample_count = self.listed.sample_count
        response = ResidualRows(residuals, variances, score, sample_count, sample_count - pool_fit.parameter_count)
        return SquaredErrorProblem(self.basis, response, mean_square)


def is_rare(treated_count: int, pool_size: int) -> bool:
    """Return whether the counts allow a `SummarizedDesign`."""
    return pool_size >= MIN_POOL_SIZE and 0 < treated_count <= MAX_MEAN_PROPENSITY * pool_size


def build_summarized_design(pool: SampleSet, treated: SampleBlock, *, is_in_pool: bool) -> SummarizedDesign | None:
    """Return the design of the `treated` samples, or None if they overlap too little with the rest of `pool`."""
    [pool_block] = pool.blocks
    count = len(treated)
    sample_count = len(pool)
    stratum_counts = np.bincount(treated.strata)[treated.strata]
    stratum_sizes = pool.stratum_sizes[treated.strata]
    system = pool.system
    if not is_in_pool:
        sample_count += count
        stratum_sizes += stratum_counts
        system = RidgeSystem([pool_block, treated], len(system.group_sizes))

    intercepts, slopes = _fit_propensity(system, treated)
    features = treated.features[:, :count].astype(np.float64)
    propensities = intercepts[treated.groups] + slopes @ features
    has_overlap = propensities.mean() <= MAX_MEAN_PROPENSITY and propensities.max() <= MAX_PROPENSITY
    subsample = pool_block.subsample
    pool_propensities = intercepts[subsample.groups] + slopes @ subsample.features
    pool_weights = subsample.weights
    if is_in_pool:
        pool_weights = pool_weights * np.isin(pool_block.rows[subsample.indices], treated.rows, invert=True)
    pool_squares = pool_weights * pool_propensities**2
    if not has_overlap or (stratum_counts == stratum_sizes).all() or not pool_squares.any():
        return None

    function_count = min(count_supported_functions(count), treated.effect_count)
    functions = features[:function_count]
    pool_functions = subsample.features[:function_count]
    h1 = functions * (1 - propensities) ** 2 @ functions.T + pool_functions * pool_squares @ pool_functions.T
    directions = Directions.from_gram(h1 / sample_count)
    vectors = np.zeros((len(directions.roughness), treated.effect_count))
    vectors[:, :function_count] = directions.vectors.T

    # List fewer comparison samples, drawn in proportion to their part of the trace of H₁.
    importance = pool_squares * np.square(directions.vectors.T @ pool_functions).sum(axis=0) / sample_count
    selected, weights = sample_systematically(importance, ceil(ROWS_PER_DIRECTION * importance.sum()) + MIN_ROW_COUNT)
    pool_indices = subsample.indices[selected]
    listed_features = np.hstack([features, subsample.features[:, selected]])
    listed_propensities = np.concatenate([propensities, pool_propensities[selected]])
    basis_rows = BasisRows(
        basis=pad_columns(directions.vectors.T @ listed_features[:function_count]),
        nu=(np.arange(len(listed_propensities)) < count) - listed_propensities,
        sampling_weights=np.concatenate([np.ones(count), pool_weights[selected] * weights]),
        shifts=listed_propensities * (not is_in_pool),
    )
    pool_strata = pool_block.strata[pool_indices]
    summarized_rows = SummarizedRows(
        treated_count=count,
        features=pad_columns(listed_features),
        groups=np.concatenate([treated.groups, subsample.groups[selected]]),
        strata=np.concatenate([treated.strata, pool_strata]),
        stratum_sizes=np.concatenate([stratum_sizes, pool.stratum_sizes[pool_strata]], dtype=np.float64),
        propensity_coefficients=np.concatenate([intercepts, slopes]),
        vectors=vectors,
        is_in_pool=is_in_pool,
        sample_count=sample_count,
    )
    basis = ExposureBasis(basis_rows, directions, count / sample_count * (1 - count / sample_count))
    return SummarizedDesign(np.concatenate([treated.rows, pool_block.rows[pool_indices]]), summarized_rows, basis)


def _fit_propensity(system: RidgeSystem, treated: SampleBlock) -> tuple[Floats, Floats]:
    """Return the intercepts and slopes of the ridge fit of X, whose normal equations sum over the treated samples."""
    means = np.zeros(len(system.group_sizes))
    means[treated.group_levels] = treated.group_sizes / system.group_sizes[treated.group_levels]
    feature_sums = treated.group_sums.sum(axis=0) - treated.group_sizes @ system.feature_means[treated.group_levels]
    sum_of_squares = float(treated.group_sizes @ (1 - means[treated.group_levels]))
    slopes, _ = system.solve_slopes(feature_sums, sum_of_squares)
    return means - system.feature_means @ slopes, slopes


def fit_pool(pool: SampleSet, y: Floats) -> PoolFit | None:
    """Regress the response `y` of `pool` on the covariates. Return None if they fit it exactly."""
    fit = pool.fit_ridge(y)
    if not has_residual_variance(fit.residuals, y):
        return None
    [block] = pool.blocks
    stratum_squares = np.bincount(pool.strata, fit.residuals**2, len(pool.stratum_sizes))
    sum_of_squares = float(stratum_squares.sum())
    scale = np.sqrt(sum_of_squares / len(pool))
    group_bounds = np.concatenate([[0], pool.system.group_sizes.cumsum()])
    moments = sum_pool_moments(block.features, fit.residuals * (1 / scale), group_bounds, block.effect_count)
    return PoolFit(
        intercepts=fit.intercepts,
        negated_slopes=-fit.slopes,
        moments=scale * moments,
        stratum_squares=stratum_squares,
        sum_of_squares=sum_of_squares,
        parameter_count=len(pool) - fit.degrees_of_freedom,
    )
