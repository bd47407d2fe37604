"""Adaptive permutation with Benjamini-Hochberg (Ai and Niu, Algorithm 5), with optional weights.

A pair stops at its h-th loss, at draw t_h. With m pairs tested and A still running, BH admits all A once they have
t = h·m / (q·A) draws; the first t by which no further pair has stopped is the horizon t*. The discoveries are those
of BH on the limits h / t_h (Theorem 7), so they do not depend on the order in which draws are made. Pairs may run
past t*: reporting each at min(t_h, t*) discards the extra draws.

With weights, BH runs on p / w, and a pair's own horizon is t* / w. Weights of 1 give Algorithm 5 exactly.

`kernels.losses.count_losses` counts the losses, `execution.scheduler.RoundScheduler` draws until the horizon, and
`results.decisions.decide_discoveries` applies this rule to the final counts.

Throughout, `draws` is t and `loss_counts` is K, for the tested pairs of one BH group.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from permscreen.config.settings import Settings
from permscreen.screen.analysis import Floats, Ints
from permscreen.screen.methods.registry import get_side

type Weights = NDArray[np.floating[Any]]

DEFAULT_FIXED_DRAWS = 9_999
UNLIMITED_DRAWS = 2**62


@dataclass(frozen=True)
class StoppingRule:
    """When pairs stop drawing, and their p-values then."""

    losses: int
    """h, or 0 where every pair gets `max_draws` draws."""
    sides: int
    """2 where K is the smaller of two loss counts, so that p is doubled."""
    fdr: float
    max_draws: int = UNLIMITED_DRAWS

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Return the rule of `settings.resampling`."""
        options = settings.resampling
        sides = 2 if get_side(settings) == "both" else 1
        max_draws = None if options.max_permutations == "auto" else min(options.max_permutations, UNLIMITED_DRAWS)
        match options.method:
            case "asymptotic":
                return cls(0, sides, settings.fdr, 0)
            case "fixed":
                return cls(0, sides, settings.fdr, max_draws or DEFAULT_FIXED_DRAWS)
        return cls(options.losses, sides, settings.fdr, max_draws or UNLIMITED_DRAWS)

    @property
    def earliest_horizon(self) -> int:
        """The horizon of a group in which every pair is a discovery. No pair's horizon is lower."""
        return min(int(self.sides * self.losses / self.fdr), self.max_draws) if self.losses else self.max_draws

    def is_running(self, loss_counts: Ints) -> NDArray[np.bool_]:
        """Return which pairs have not stopped."""
        return loss_counts < self.losses if self.losses else np.ones(len(loss_counts), bool)

    def find_horizon(self, draws: Ints, loss_counts: Ints, weights: Weights) -> float:
        """Return t* if every running pair has reached its horizon; otherwise what t* is if none of them stops."""
        is_running = self.is_running(loss_counts)
        late = np.flatnonzero(is_running | (draws > self.earliest_horizon))
        return self.solve_horizon(np.where(is_running[late], np.inf, draws[late]), weights[late], len(draws))

    def solve_horizon(self, stop_times: Floats, weights: Weights, pair_count: int) -> float:
        """Return t* of `pair_count` pairs, given t_h of at least those that stop after the earliest horizon."""
        horizon = self.sides * self.losses / self.fdr
        while self.losses:
            is_running = stop_times > self.get_pair_horizons(horizon, weights)
            stop_times = stop_times[is_running]
            weights = weights[is_running]
            later_horizon = self.sides * self.losses * pair_count / (self.fdr * max(len(stop_times), 1))
            if later_horizon <= horizon:
                break
            horizon = later_horizon
        return horizon

    def get_pair_horizons(self, horizon: float | Floats, weights: Weights) -> NDArray[np.int64]:
        """Return the number of draws after which each running pair is a discovery, within the limit on draws."""
        with np.errstate(divide="ignore", invalid="ignore"):
            draws = np.fmin(np.ceil(np.divide(horizon, weights, dtype=np.float64)), self.max_draws)
        return np.maximum(draws.astype(np.int64), self.earliest_horizon)

    def compute_p_values(self, draws: Ints, loss_counts: Ints) -> Floats:
        """Return h / (t + h − K), which is h / t_h once a pair has stopped. It is valid at any stopping time."""
        if not self.losses:
            return self.estimate_p_values(draws, loss_counts)
        return np.minimum(self.sides * self.losses / (draws + self.losses - loss_counts), 1.0)

    def estimate_p_values(self, draws: Ints, loss_counts: Ints) -> Floats:
        """Return (K + 1) / (t + 1): the observed statistic counts as a draw and as a loss, so p is never 0."""
        return np.minimum(self.sides * (loss_counts + 1.0) / (draws + 1.0), 1.0)


def count_losses_until(draws: Ints, loss_times: Ints) -> Ints:
    """Return K after `draws` draws of each pair, from `loss_times` of shape (pairs, h)."""
    return np.count_nonzero((loss_times > 0) & (loss_times <= draws[:, None]), axis=1)


def compute_q_values(p_values: Floats, test_count: int | None = None) -> Floats:
    """Return the BH q-values: the least of p_(j)·m/j over j ≥ i, and at most 1.

    `p_values` may be divided by weights, and may be only the smallest of `test_count`.
    """
    order = np.argsort(p_values)
    ratios = p_values[order]
    ratios *= test_count or len(p_values)
    ratios /= np.arange(1, len(ratios) + 1, dtype=np.uint32)
    np.minimum.accumulate(ratios[::-1], out=ratios[::-1])
    q_values = np.empty_like(ratios)
    q_values[order] = np.minimum(ratios, 1.0, out=ratios)
    return q_values


def find_discoveries(p_values: Floats, fdr: float) -> NDArray[np.bool_]:
    """Return `compute_q_values(p_values) <= fdr`, sorting only the p-values that could qualify."""
    is_discovery = p_values <= fdr
    is_discovery[is_discovery] = compute_q_values(p_values[is_discovery], len(p_values)) <= fdr
    return is_discovery
