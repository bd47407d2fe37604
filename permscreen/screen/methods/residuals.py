"""The generalized score statistic (Ai and Niu, Algorithm 1), and the base class of GCM and PCM."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import blake2b

import numpy as np

from permscreen.config.learner import LearnerOptions
from permscreen.config.settings import Settings
from permscreen.kernels.score import is_too_sparse
from permscreen.screen.analysis import Analysis, Exposure, Floats, Ints, PairSamples, Response
from permscreen.screen.methods.base import PairTest, PairwiseMethod
from permscreen.screen.methods.cache import FitCache
from permscreen.screen.models.learners import Covariates, Regression, create_learner
from permscreen.screen.permutations import permute_exposure
from permscreen.screen.random_streams import derive_stream_key
from permscreen.screen.status import Status

ROUNDING_TOLERANCE = 1e-12
"""Residuals with a smaller fraction of the variance are rounding error, which the scale-free T cannot detect."""

BLOCK_SIZES = {"linear": 64, "ridge": 64, "kernel_ridge": 64, "lasso": 16}
"""Permutations per block, by learner. Slower learners use smaller blocks, to limit refits after the stopping time."""
DEFAULT_BLOCK_SIZE = 2

type BlockSampler = Callable[[int], Floats]
"""Returns the statistics of the block of permutations with the given index."""
type ResidualFunction = Callable[[Response, Exposure], PairResiduals | Status]


@dataclass(frozen=True, eq=False)
class PairResiduals:
    """The residuals ε of Y and ν of X for one pair, each with one entry for each of `samples`."""

    samples: PairSamples
    epsilon: Floats
    nu: Floats
    refit: Callable[[Floats], Floats]
    """Applies the regression that gave ν to each row of a (permutations, samples) block, and returns the residuals."""
    variance: float
    """The variance of the variable whose residual is ν."""
    project: Callable[[Floats], Floats] = field(default=lambda x: x, kw_only=True)
    """Maps a block of X to the variable that is regressed: X itself, or PCM's f(X, Z)."""

    def compute_statistic(self, nu: Floats) -> Floats:
        """Return T for `nu` of shape (samples,), or for each row of a (permutations, samples) block."""
        squares = np.square(self.epsilon)
        min_variance = ROUNDING_TOLERANCE * self.variance * squares.sum()
        return studentize_sums(nu @ self.epsilon, np.square(nu) @ squares, len(squares), min_variance)

    def compute_refitted_statistics(self, x: Floats) -> Floats:
        """Return T for each row of the (permutations, samples) block `x`, with ν refitted."""
        return self.compute_statistic(self.refit(self.project(x)))

    @property
    def observed_statistic(self) -> float:
        return float(self.compute_statistic(self.nu))


def studentize_sums(sums: Floats, sums_of_squares: Floats, sample_count: int, min_variance: float | Floats) -> Floats:
    """Return T = ΣR / √(n·S(R)) from ΣR and ΣR², or NaN where n·S(R) does not exceed `min_variance`."""
    variance = sums_of_squares - sums**2 / sample_count
    return sums / np.sqrt(np.where(variance > min_variance, variance, np.nan))


def is_exact_fit(residual: Floats, y: Floats) -> bool:
    """Return whether `residual` is only the rounding error of a fit of `y`."""
    return bool(np.ptp(y) == 0 or np.mean(residual**2) <= ROUNDING_TOLERANCE * np.var(y))


def get_untestable_status(settings: Settings, y: Floats) -> Status | None:
    """Return the status of a pair whose response `y` is empty, too sparse or constant, and otherwise None."""
    if len(y) == 0:
        return Status.NO_INFORMATION
    if is_too_sparse(np.count_nonzero(y), len(y), settings.test.min_nonzero):
        return Status.TOO_FEW_COUNTS
    return Status.NO_INFORMATION if np.ptp(y) == 0 else None


def normalize_response(analysis: Analysis, response: Response) -> Response:
    """Return `response` on the scale of `Analysis.normalize_response`, computed once."""
    return response.get_or_compute(
        "least squares", lambda: Response(response.name, analysis.normalize_response(response.y))
    )


def get_pair_covariates(analysis: Analysis, rows: Ints, exposure: Exposure) -> Covariates:
    """Return the covariates at `rows`, without the column that is `exposure` itself."""
    covariates = Covariates(analysis.z[rows], analysis.group[rows])
    return covariates if exposure.own_column is None else covariates.drop_column(exposure.own_column)


class LearnerTest(PairwiseMethod):
    """A permutation test whose residuals come from learners."""

    holds_gil = True

    def __init__(self, analysis: Analysis, settings: Settings) -> None:
        super().__init__(analysis, settings)
        self.block_size = BLOCK_SIZES.get(settings.test.x_learner.name, DEFAULT_BLOCK_SIZE)
        self.cache = FitCache()
        self._covariates = Covariates(analysis.z, analysis.group)

    @classmethod
    def create_residual_function(cls, analysis: Analysis, settings: Settings) -> ResidualFunction:
        """Return `compute_residuals` of a new instance, for the resampling comparators."""
        return cls(analysis, settings).compute_residuals

    @abstractmethod
    def compute_residuals(self, response: Response, exposure: Exposure) -> PairResiduals | Status:
        """Return the observed residuals of a pair, or the reason why it cannot be tested."""

    def prepare_pair(self, response: Response, exposure: Exposure) -> PairTest | Status:
        residuals = self.compute_residuals(response, exposure)
        if isinstance(residuals, Status):
            return residuals
        return PairTest(residuals.observed_statistic, self.create_sampler(residuals, exposure))

    def create_sampler(self, residuals: PairResiduals, exposure: Exposure) -> BlockSampler:
        """Return the sampler that refits ν for each permutation."""

        def draw_block(block_index: int) -> Floats:
            return residuals.compute_refitted_statistics(self.permute_exposure(residuals, exposure, block_index))

        return draw_block

    def permute_exposure(self, residuals: PairResiduals, exposure: Exposure, block_index: int) -> Floats:
        """Return X under one block of permutations, with shape (block_size, samples)."""
        key = self.get_stream_key(exposure)
        return permute_exposure(key, residuals.samples, block_index * self.block_size, self.block_size)

    def get_stream_key(self, exposure: Exposure) -> np.uint64:
        """Return the key of the permutations of `exposure`."""
        return derive_stream_key(self.settings.seed, exposure.name)

    def get_regression(self, options: LearnerOptions, rows: Ints, exposure: Exposure) -> Regression:
        """Return the learner of `options` on the covariates at `rows`. Exposures with the same rows share it."""
        key = (options, blake2b(rows.tobytes()).digest())
        regression = self.cache.get_or_compute(
            key, lambda: create_learner(options, self.settings.seed)(self._covariates[rows])
        )
        column = exposure.own_column
        if column is None:
            return regression
        return self.cache.get_or_compute((key, column), lambda: regression.drop_column(column))
