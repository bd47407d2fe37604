"""The test of a target over all its responses, and its overall effect size.

A permutation of the target's label is applied to all responses at once, which keeps their correlation. Two statistics
are counted: the weighted sum of the squared scores, for many small effects, and their maximum, for one large effect.
The p-value is twice the smaller of the two, with adaptive stopping and BH over targets as for pairs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtrc, ndtri

from permscreen.kernels.centered_test import HALF_INFORMATION, MAXIMUM, SQUARE_UNIT, SUM
from permscreen.kernels.losses import PermutationState, create_permutation_state
from permscreen.kernels.staged_losses import DIRECT_DRAWS, count_flagged_losses
from permscreen.screen.analysis import Floats, Ints
from permscreen.screen.stopping import StoppingRule, compute_q_values, count_losses_until

type TargetValues = NDArray[np.uint32]
"""(2, 1 + stored draws): the sum and the maximum, observed and then permuted. See `kernels.centered_test`."""
type AnyFloats = NDArray[np.floating[Any]]

TARGET_LOSSES = 20
LARGE_SCREEN_TARGET_LOSSES = 6
MAX_SMALL_SCREEN_PAIRS = 40_000
"""h of the target test is lower for a screen with more pairs than this, as each draw costs one for every pair."""
PILOT_DRAWS = 32
"""The draws of every target from which the correlation of the responses is estimated."""
RELATIVE_TIE_TOLERANCE = 1e-4
STOP_TIME_MARGIN = 3.5
HORIZON_MARGIN = 1.2
"""A round runs a target this far past its forecast stopping time or the forecast horizon, so that few need another."""
HALF_CELL_INFORMATION = 0.25
"""In the impact, a response whose cells each carry the information i has the weight i / (i + this)."""
INTERVAL_QUANTILE = float(ndtri(0.975))


class ScoreTotals(NamedTuple):
    """Sums over each target's pairs, with z the score, a its weight in the test, and u its weight in the impact."""

    pair_count: Floats
    weight: Floats
    """Σa, the null mean of the next field."""
    weighted_square: Floats
    """Σa·z²."""
    squared_weight: Floats
    """Σa²."""
    impact_weight: Floats
    """Σu·I, with I the information."""
    excess: Floats
    """Σu·(z² − 1)."""
    excess_variance: Floats
    """Σu²·(4z² − 2), which is unbiased for the variance of `excess` over independent responses."""
    null_excess_variance: Floats
    """Σu²·2."""


class Impact(NamedTuple):
    """The mean squared log2 fold change of each target, less its sampling variance, with a 95% interval."""

    estimate: Floats
    low: Floats
    high: Floats


def compute_response_weights[T: np.floating[Any]](information: NDArray[T]) -> NDArray[T]:
    """Return the weight of each pair in its target's sum, as the kernel computes it."""
    weights: NDArray[Any] = information / (information + HALF_INFORMATION)
    return weights


def compute_score_terms(scores: AnyFloats, information: AnyFloats, treated_counts: Ints) -> ScoreTotals:
    """Return each pair's terms of `ScoreTotals`. A pair that is not tested has no information."""
    is_tested = information > 0
    squares = scores.astype(np.float64) ** 2
    weights = compute_response_weights(information.astype(np.float64))
    impact_weights = is_tested / (information + HALF_CELL_INFORMATION * np.maximum(treated_counts, 1))
    return ScoreTotals(
        pair_count=is_tested.astype(np.float64),
        weight=weights,
        weighted_square=weights * squares,
        squared_weight=weights**2,
        impact_weight=impact_weights * information,
        excess=impact_weights * (squares - 1),
        excess_variance=impact_weights**2 * (4 * squares - 2),
        null_excess_variance=2 * impact_weights**2,
    )


def create_target_rule(pair_rule: StoppingRule, pair_count: int) -> StoppingRule:
    """Return the stopping rule of the target test, with the FDR and the limit on draws of the pairs' rule."""
    losses = TARGET_LOSSES if pair_count <= MAX_SMALL_SCREEN_PAIRS else LARGE_SCREEN_TARGET_LOSSES
    return StoppingRule(losses if pair_rule.losses else 0, 2, pair_rule.fdr, pair_rule.max_draws)


def estimate_degrees_of_freedom(targets: Sequence[TargetValues]) -> float:
    """Return 2·mean² / variance of a target's permuted sum, from the pilot draws of all `targets`."""
    sums = np.array([values[SUM, 1 : 1 + PILOT_DRAWS] for values in targets], np.float64).reshape(-1, PILOT_DRAWS)
    sums = sums[sums.std(axis=1) > 0]
    return float(2 / np.mean(sums.var(axis=1, ddof=1) / sums.mean(axis=1) ** 2)) if len(sums) else 1.0


def approximate_p_values(ratios: Floats, degrees_of_freedom: float) -> Floats:
    """Return the χ² p-values of sums that are `ratios` times their null mean."""
    return chdtrc(degrees_of_freedom, degrees_of_freedom * ratios)


def plan_target_draws(
    targets: Sequence[TargetValues], totals: ScoreTotals, rule: StoppingRule, margin: float
) -> NDArray[np.int64]:
    """Return the limit of each target in the next round: 0 for all if none is short of the horizon."""
    state = _count_target_losses(targets, rule)
    loss_counts = np.minimum(state.left, state.right)
    weights = np.ones(len(targets))
    is_running = rule.is_running(loss_counts)
    horizon = rule.get_pair_horizons(rule.find_horizon(state.draws, loss_counts, weights), weights)
    if not (is_running & (state.draws < horizon)).any():
        return np.zeros(len(targets), np.int64)
    if not rule.losses:
        return horizon * (state.draws < horizon)
    with np.errstate(divide="ignore", over="ignore"):
        approximate_times = rule.sides * rule.losses / _approximate_target_p_values(targets, totals)
        counted_times = state.draws * rule.losses / loss_counts
    is_pilot = state.draws <= PILOT_DRAWS
    stop_times = np.where(is_running & is_pilot, np.maximum(approximate_times, state.draws), counted_times)
    forecast = rule.solve_horizon(stop_times, weights, len(targets))
    limits = np.maximum(rule.get_pair_horizons(HORIZON_MARGIN * margin * forecast, weights), horizon)
    limits = np.minimum(limits, STOP_TIME_MARGIN * margin * stop_times).astype(np.int64)
    return limits * (is_running & (state.draws < limits))


def decide_targets(targets: Sequence[TargetValues], rule: StoppingRule) -> tuple[Floats, Floats]:
    """Return the p-values and q-values of targets that have all reached their stopping time or the horizon.

    A discovery's p-value is (K + 1) / (t + 1) where that is smaller, which leaves the discoveries as they are.
    """
    state = _count_target_losses(targets, rule)
    draws = state.draws
    loss_counts = np.minimum(state.left, state.right)
    if rule.losses:
        weights = np.ones(len(targets))
        draws = np.minimum(draws, rule.get_pair_horizons(rule.find_horizon(draws, loss_counts, weights), weights))
        loss_counts = count_losses_until(draws, state.loss_times)
    p_values = rule.compute_p_values(draws, loss_counts)
    is_discovery = compute_q_values(p_values) <= rule.fdr
    p_values[is_discovery] = np.minimum(p_values, rule.estimate_p_values(draws, loss_counts))[is_discovery]
    return p_values, compute_q_values(p_values)


def estimate_impact(totals: ScoreTotals, degrees_of_freedom: float) -> Impact:
    """Return the weighted mean of (z² − 1) / I, which estimates the mean squared effect (as TRADE does)."""
    # Correlation between responses reduces the degrees of freedom from those of independent ones.
    inflation = np.maximum(totals.weight**2 / totals.squared_weight / degrees_of_freedom, 1)
    variance = inflation * np.maximum(totals.excess_variance, totals.null_excess_variance)
    margin = INTERVAL_QUANTILE * np.sqrt(variance)
    scale = 1 / (totals.impact_weight * np.log(2) ** 2)
    return Impact(*(np.maximum(scale * (totals.excess + shift), 0) for shift in (0, -margin, margin)))


def _count_target_losses(targets: Sequence[TargetValues], rule: StoppingRule) -> PermutationState:
    state = create_permutation_state(len(targets), rule.losses)
    for entry, values in enumerate(targets):
        bound = values[:, :1] * (1 - RELATIVE_TIE_TOLERANCE) - 1
        draws = values[:, 1:] if rule.max_draws > DIRECT_DRAWS else values[:, 1 : 1 + rule.max_draws]
        count_flagged_losses(state, entry, draws >= bound)
    return state


def _approximate_target_p_values(targets: Sequence[TargetValues], totals: ScoreTotals) -> Floats:
    """Forecast the p-values from the observed statistics. They decide how much is drawn, and never a result."""
    sum_p_values = approximate_p_values(totals.weighted_square / totals.weight, estimate_degrees_of_freedom(targets))
    maxima = np.array([values[MAXIMUM, 0] for values in targets]) / SQUARE_UNIT
    max_p_values = -np.expm1(-totals.pair_count * chdtrc(1, maxima))
    return 2 * np.minimum(sum_p_values, max_p_values)
