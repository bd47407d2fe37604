"""Squared error as the measure of fit: Example 1 (worked out in §7), and the L2 distance of Example 3.

The basis is h = ν ⊗ g(z), where ν holds the residuals given Z of some functions of X: for a binary X, x − ê(z).
So E[h | Z] = 0, and the one-step estimator (23) has H₁ = mean(hh′) and H₂ = mean(ε·h), with ε = Y − μ̂(Z).
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from permscreen.kernels.improvement_interval import BootstrapSpec
from permscreen.kernels.moments import sum_features
from permscreen.kernels.smoothness import SmoothnessRule
from permscreen.kernels.squared_error import BasisRows, ResidualRows, compute_score_covariance, estimate_squared_error
from permscreen.screen.analysis import Floats
from permscreen.screen.improvement.directions import Directions
from permscreen.screen.improvement.permutations import ScorePermutations
from permscreen.screen.improvement.problem import Estimate, ScoreSampler
from permscreen.screen.improvement.samples import SampleSet, allocate_padded

SAMPLE_BATCH_SIZE = 4096


@dataclass(frozen=True, eq=False)
class ExposureBasis:
    """The part of a problem that depends only on the exposure. All of its responses share it."""

    rows: BasisRows
    directions: Directions
    exposure_variance: float = np.nan
    permutations: ScorePermutations | None = None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.rows)


@dataclass(frozen=True, eq=False)
class SquaredErrorProblem:
    """A `Problem` for a squared-error measure."""

    basis: ExposureBasis
    response: ResidualRows
    mean_square: float
    """The mean squared residual, by which `response` is scaled."""

    @property
    def directions(self) -> Directions:
        return self.basis.directions

    @property
    def sample_count(self) -> int:
        return self.response.sample_count

    @property
    def exposure_variance(self) -> float:
        return self.basis.exposure_variance

    def estimate_improvement(self, rule: SmoothnessRule, bootstrap: BootstrapSpec) -> Estimate:
        value, low, high, p_value, null_error = estimate_squared_error(self.basis.rows, self.response, rule, bootstrap)
        scale = self.mean_square
        return Estimate(scale * value, scale * low, scale * high, p_value, scale * null_error)

    def compute_moments(self) -> tuple[Floats, Floats]:
        return self.response.score, compute_score_covariance(self.basis.rows, self.response)

    def create_score_sampler(self) -> ScoreSampler | None:
        if self.basis.permutations is None:
            return None
        return self.basis.permutations.create_sampler(self.response.residuals, self.response.degrees_of_freedom)


def build_complete_basis(samples: SampleSet, nu: Floats, effect_count: int) -> tuple[BasisRows, Directions]:
    """Return the basis ν ⊗ g at every sample, for `nu` of shape (functions of X, samples) and `effect_count` g."""
    h1 = sum(products @ products.T for _, products in _iterate_products(samples, nu, effect_count))
    directions = Directions.from_gram(np.asarray(h1) / len(samples))
    basis = allocate_padded(len(directions.roughness), len(samples))
    for indices, products in _iterate_products(samples, nu, effect_count):
        basis[:, indices] = directions.vectors.T @ products
    ones = np.ones(len(samples))
    return BasisRows(basis, nu=ones, sampling_weights=ones, shifts=np.zeros(len(samples))), directions


def _iterate_products(samples: SampleSet, nu: Floats, effect_count: int) -> Iterator[tuple[slice, Floats]]:
    """Yield the indices of each batch of samples, and ν ⊗ g at them."""
    for block, block_indices in zip(samples.blocks, samples.slices, strict=True):
        for start in range(0, len(block), SAMPLE_BATCH_SIZE):
            stop = min(start + SAMPLE_BATCH_SIZE, len(block))
            indices = slice(block_indices.start + start, block_indices.start + stop)
            yield indices, (nu[:, None, indices] * block.features[:effect_count, start:stop]).reshape(-1, stop - start)


def build_complete_problem(
    basis: ExposureBasis, samples: SampleSet, residuals: Floats, degrees_of_freedom: float, *, is_exchangeable: bool
) -> SquaredErrorProblem:
    """Return the problem of the null fit's `residuals` at every one of `samples`."""
    mean_square = float(residuals @ residuals) / len(samples)
    scaled = residuals * (1 / np.sqrt(mean_square))
    score = np.zeros(len(basis.directions.roughness))
    sum_features(basis.rows.basis, scaled, score)
    variances = samples.compute_stratum_means(scaled**2).take(samples.strata) if is_exchangeable else np.empty(0)
    response = ResidualRows(scaled, variances, score / len(samples), len(samples), float(degrees_of_freedom))
    return SquaredErrorProblem(basis, response, mean_square)
