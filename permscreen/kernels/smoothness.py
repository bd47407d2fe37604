"""The largest improvement in fit along a smooth direction: equation (21) of Hudson (2023).

In coordinates where H₁ is the identity, the penalty is diag(d) and H₂ is c, the equation reads: maximize (c′a)²
subject to a′a ≤ 1 and Σ d_j·a_j² ≤ λ.

For a given λ, its value is by duality the minimum over t in [0, 1] of Σ c_j² / (t + (1 − t)·d_j/λ).

As λ varies, the solutions are the ridge fits a = w·c. With H₁ fixed, the leave-one-out decrease in the loss is
Σ 2w·(c² − v) − w²c², where v is the variance of c. Cross-validation therefore needs no search and no refit.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.jit import jit_allocating, jit_kernel, jit_no_alloc, jit_optimized
from permscreen.kernels.moments import multiply_matrices
from permscreen.kernels.vectors import LANES, Lowering, fill_vector, intrinsic, load_vector, store_vector

type Floats = NDArray[np.float64]
type Singles = NDArray[np.float32]

CROSS_VALIDATED = 0.0
"""The value of `SmoothnessRule.bound` that selects λ by cross-validation, separately for each score."""
BISECTION_COUNT = 50


class SmoothnessRule(NamedTuple):
    """The constraint of equation (21)."""

    roughness: Floats
    """d, of shape (directions,)."""
    shrinkage: Singles
    """Shape (2·candidates, directions): rows 2s and 2s + 1 are w and w² of candidate fit s."""
    bound: float
    """λ, or `CROSS_VALIDATED`."""
    roughness_cost: float
    """The factor on v in cross-validation."""


@jit_no_alloc
def _solve_bounded(score: Floats, rule: SmoothnessRule, direction: Floats) -> float:
    """Return the value of (21) at `rule.bound`, and write its solution to `direction`. The dual is convex in t."""
    t = 0.5
    step = 0.25
    for _ in range(BISECTION_COUNT):
        slope = 0.0
        for j in range(len(score)):
            ratio = rule.roughness[j] / rule.bound
            direction[j] = score[j] / (t + (1 - t) * ratio)
            slope += direction[j] * direction[j] * (ratio - 1)
        t += -step if slope > 0 else step
        step /= 2
    value = 0.0
    for j in range(len(score)):
        value += score[j] * direction[j]
    return value


@jit_optimized
def _square(scores: Singles, out: Singles) -> None:
    for j in range(len(out)):
        for i in range(out.shape[1]):
            out[j, i] = scores[j, i] * scores[j, i]


@intrinsic
def _select_if_greater(_: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Lowering:
    """Return `if_true` in the lanes where `left` > `right`, and `if_false` in the others. All are float vectors."""

    def lower(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", values[0], values[1]), values[2], values[3])

    return left(left, right, if_true, if_false), lower


@jit_optimized
def _select_best_fits(sums: Singles, costs: Singles, best: Singles) -> None:
    """Write c′a, a′a and the index of the candidate with the largest gain to the rows of `best`."""
    width = sums.shape[1]
    for i in range(0, width, LANES):
        best_gain = fill_vector(sums, -np.inf)
        best_fit = best_squared_norm = best_candidate = fill_vector(sums, 0.0)
        for candidate in range(len(costs)):
            fit = load_vector(sums, 2 * candidate * width + i)
            squared_norm = load_vector(sums, (2 * candidate + 1) * width + i)
            gain = fit + fit - squared_norm - costs[candidate]
            best_fit = _select_if_greater(gain, best_gain, fit, best_fit)
            best_squared_norm = _select_if_greater(gain, best_gain, squared_norm, best_squared_norm)
            best_candidate = _select_if_greater(gain, best_gain, fill_vector(sums, candidate), best_candidate)
            best_gain = _select_if_greater(gain, best_gain, gain, best_gain)
        store_vector(best, i, best_fit)
        store_vector(best, width + i, best_squared_norm)
        store_vector(best, 2 * width + i, best_candidate)


@jit_allocating
def _cross_validate(scores: Singles, covariance: Floats, rule: SmoothnessRule) -> Singles:
    """Return c′a, a′a and the index of the selected candidate a, for each column c of `scores`."""
    width = scores.shape[1]
    squares = np.empty((len(rule.roughness), width), np.float32)
    sums = np.empty((len(rule.shrinkage), width), np.float32)
    costs = np.empty(len(rule.shrinkage) // 2, np.float32)
    best = np.empty((3, width), np.float32)
    _square(scores, squares)
    multiply_matrices(rule.shrinkage, squares, 0, sums)
    for candidate in range(len(costs)):
        cost = 0.0
        for j in range(len(squares)):
            cost += 2 * rule.roughness_cost * max(covariance[j, j], 0.0) * rule.shrinkage[2 * candidate, j]
        costs[candidate] = cost
    _select_best_fits(sums, costs, best)
    return best


@jit_allocating
def evaluate_scores(scores: Singles, covariance: Floats, rule: SmoothnessRule) -> Singles:
    """Return the value of (21) for each column of `scores`.

    Parameters
    ----------
    scores
        Shape (directions or more, draws), with draws a multiple of `LANES`. Further rows are ignored.
    covariance
        The covariance of the observed score, whose diagonal is v.
    """
    values = np.empty(scores.shape[1], np.float32)
    if rule.bound == CROSS_VALIDATED:
        best = _cross_validate(scores, covariance, rule)
        for i in range(len(values)):
            values[i] = best[0, i] * (best[0, i] / best[1, i]) if best[1, i] > 0 else np.float32(0)
        return values
    score = np.empty(len(rule.roughness))
    direction = np.empty(len(score))
    for i in range(len(values)):
        for j in range(len(score)):
            score[j] = scores[j, i]
        values[i] = _solve_bounded(score, rule, direction)
    return values


@jit_allocating
def maximize_improvement(score: Floats, covariance: Floats, rule: SmoothnessRule) -> tuple[float, Floats]:
    """Return the value of (21) for the observed `score`, and the coefficients of the best fit along its solution."""
    direction = np.empty(len(score))
    value = 0.0
    if rule.bound == CROSS_VALIDATED:
        scores = np.empty((len(score), LANES), np.float32)
        for j in range(len(score)):
            scores[j].fill(score[j])
        candidate = int(_cross_validate(scores, covariance, rule)[2, 0])
        for j in range(len(score)):
            direction[j] = rule.shrinkage[2 * candidate, j] * score[j]
    else:
        value = _solve_bounded(score, rule, direction)
    fit = 0.0
    squared_norm = 0.0
    for j in range(len(score)):
        fit += direction[j] * score[j]
        squared_norm += direction[j] * direction[j]
    step_size = fit / squared_norm if squared_norm > 0 else 0.0
    for j in range(len(score)):
        direction[j] *= step_size
    return (fit * step_size if rule.bound == CROSS_VALIDATED else value), direction


@jit_kernel
def fit_direction(score: Floats, covariance: Floats, rule: SmoothnessRule) -> tuple[float, Floats]:
    """Call `maximize_improvement` from Python."""
    return maximize_improvement(score, covariance, rule)


@jit_kernel
def evaluate_draws(scores: Singles, covariance: Floats, rule: SmoothnessRule) -> Singles:
    """Call `evaluate_scores` from Python."""
    return evaluate_scores(scores, covariance, rule)
