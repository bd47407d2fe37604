"""The interface between a measure of fit and the inference on it."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from permscreen.config.improvement import ImprovementOptions
from permscreen.kernels.improvement_interval import BootstrapSpec
from permscreen.kernels.smoothness import SmoothnessRule
from permscreen.kernels.vectors import LANES
from permscreen.screen.analysis import Floats
from permscreen.screen.improvement.directions import Directions
from permscreen.screen.random_streams import create_generator, derive_stream_key

NORMAL_OFFSET_COUNT = 8000
"""Exposures share one table of normal values, and each starts at one of this many columns."""
NORMAL_TABLE_CACHE_SIZE = 32

type ScoreSampler = Callable[[np.uint64, int], Floats]
"""Given a stream key and a count, returns c under that many permutations of X, with shape (count, directions)."""


class Estimate(NamedTuple):
    """The estimate of Ψ for one pair, with its 95% limits."""

    value: float
    low: float
    high: float
    p_value: float
    null_error: float = np.nan
    """The mean squared error of the null fit, if the measure has one."""


class Problem(Protocol):
    """One pair under one measure. Near the null fit, adding Σ a_j·h_j improves the fit by 2·c′a − a′a."""

    @property
    def directions(self) -> Directions: ...

    @property
    def sample_count(self) -> int: ...

    @property
    def exposure_variance(self) -> float: ...

    def estimate_improvement(self, rule: SmoothnessRule, bootstrap: BootstrapSpec) -> Estimate:
        """Return the estimate, its interval and its p-value, in the units of the response."""

    def compute_moments(self) -> tuple[Floats, Floats]:
        """Return c and the lower triangle of its covariance, for a response whose null fit has an error of 1."""

    def create_score_sampler(self) -> ScoreSampler | None:
        """Return the sampler of permuted scores, or None if X is not exchangeable under the null."""


def build_bootstrap_spec(options: ImprovementOptions, seed: int, name: str, direction_count: int) -> BootstrapSpec:
    """Return the draws of the exposure `name`, which are the same for all of its responses."""
    return BootstrapSpec(
        normals=_generate_normal_table(seed, direction_count + 1, options.draws),
        start=int(derive_stream_key(seed, "improvement", name)) % NORMAL_OFFSET_COUNT,
        draw_count=options.draws,
        use_paper_interval=options.interval == "paper",
        use_pooled_draws=options.null_draws == "larger",
        is_bound_selected=isinstance(options.smoothness, str),
    )


def inflate_bootstrap_variance(bootstrap: BootstrapSpec, variance_factor: float) -> BootstrapSpec:
    """Return `bootstrap` with the covariance of its draws multiplied by `variance_factor`."""
    if variance_factor == 1:
        return bootstrap
    normals = bootstrap.normals[:, bootstrap.start : bootstrap.start + bootstrap.draw_count + LANES]
    return bootstrap._replace(normals=normals * np.float32(np.sqrt(variance_factor)), start=0)


@lru_cache(NORMAL_TABLE_CACHE_SIZE)
def _generate_normal_table(seed: int, row_count: int, draw_count: int) -> NDArray[np.float32]:
    shape = (row_count, NORMAL_OFFSET_COUNT + draw_count + LANES)
    return create_generator(seed, "multipliers").standard_normal(shape, np.float32)
