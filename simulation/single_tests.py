"""The adaptive test of a single pair, from arrays."""

from math import ceil
from typing import Any

import numpy as np

from permscreen.config.settings import Settings
from permscreen.kernels.losses import create_permutation_state
from permscreen.screen.analysis import Analysis, Exposure, Response
from permscreen.screen.methods import create_method
from permscreen.screen.methods.base import Method
from permscreen.screen.stopping import StoppingRule


def build_settings(seed: int, resampling: str = "adaptive", **test: Any) -> Settings:
    return Settings.model_validate({"test": test, "resampling": {"method": resampling}, "seed": seed})


def build_exposure(x: np.ndarray, name: str = "x") -> Exposure:
    return Exposure(name, np.flatnonzero(x), dose=None if np.isin(x, (0, 1)).all() else x[x != 0])


def build_analysis(x: np.ndarray, z: np.ndarray, factor: np.ndarray | None = None) -> Analysis:
    """Return an analysis of one exposure, permuted over all rows, or within the levels of a factor."""
    zeros = np.zeros(len(x), np.int64)
    levels = zeros if factor is None else factor
    return Analysis(levels, z.reshape(len(x), -1), levels, zeros, (build_exposure(x),))


def run_single_test(
    method: Method, y: np.ndarray, alpha: float = 0.05, max_draws: int | None = None
) -> tuple[float, float]:
    """Return the p-value and T. Without `max_draws`, drawing stops once p ≤ alpha. An untestable pair has p = 1."""
    stopping = StoppingRule.from_settings(method.settings)
    response = Response("y", y.astype(float))
    exposure_indices = np.array([0])
    state = create_permutation_state(1, stopping.losses)
    method.run_permutations(
        response, exposure_indices, state, max_draws or ceil(stopping.sides * stopping.losses / alpha)
    )
    if state.status[0]:
        return 1.0, 0.0
    if method.settings.resampling.method == "asymptotic":
        return method.estimate_tail_p_values(response, exposure_indices)[0], state.statistic[0]
    return stopping.compute_p_values(state.draws, np.minimum(state.left, state.right))[0], state.statistic[0]


def is_rejected(analysis: Analysis, settings: Settings, y: np.ndarray, alpha: float = 0.05) -> bool:
    return run_single_test(create_method(analysis, settings), y, alpha)[0] <= alpha
