"""The test of §5.1 and the interval of §5.2 of Hudson (2023), for any measure of fit.

With Gaussian multipliers, the bootstrap sums are exactly normal. They are drawn from their covariance, at a cost that
does not depend on the number of samples. T is the estimate under the null (16), and U is its first-order error (19).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.algebra import factorize_cholesky
from permscreen.kernels.jit import jit_allocating, jit_kernel, jit_optimized
from permscreen.kernels.moments import multiply_matrices
from permscreen.kernels.smoothness import SmoothnessRule, evaluate_scores
from permscreen.kernels.vectors import LANES

type Floats = NDArray[np.float64]
type Singles = NDArray[np.float32]

CONFIDENCE_LEVEL = 0.95
FLOAT32_MAGNITUDE_BITS = 31


class BootstrapSpec(NamedTuple):
    """The draws of one exposure, and the form of its interval."""

    normals: Singles
    """Standard normal values, of shape (directions + 1, `start` + `draw_count` padded to `LANES`, or more)."""
    start: int
    """The first column of `normals` that is used."""
    draw_count: int
    use_paper_interval: bool = False
    use_pooled_draws: bool = False
    is_bound_selected: bool = False
    """The smoothness bound was selected from data."""


class FitSummary(NamedTuple):
    """The fit of one pair."""

    score: Floats
    """c, of shape (directions,)."""
    statistic: float
    """The value of equation (21)."""
    refined_value: float
    """Ψ** of the supplement's S1, which equals `statistic` where the measure is quadratic."""
    covariance: Floats
    """Lower triangle of the covariance of c and, in the last row, of the mean influence function of the fit."""
    pooled_covariance: Floats
    """Lower triangle of the covariance of c if samples are exchangeable within strata. Empty if that does not apply."""
    sample_count: int


@jit_allocating
def draw_scores(covariance: Floats, bootstrap: BootstrapSpec) -> Singles:
    """Return normal draws with the given lower-triangular `covariance`, one in each column, padded to `LANES`."""
    size = len(covariance)
    cholesky = covariance.copy()
    factorize_cholesky(cholesky, covariance, size)
    root = np.empty((size, size), np.float32)
    for j in range(size):
        for k in range(size):
            root[j, k] = cholesky[j, k] if k <= j else 0.0
    draws = np.empty((size, bootstrap.draw_count + -bootstrap.draw_count % LANES), np.float32)
    multiply_matrices(root, bootstrap.normals, bootstrap.start, draws)
    return draws


@jit_optimized
def _count_at_least(values: Singles, threshold: np.float32) -> int:
    count = np.int32(0)
    for i in range(len(values)):
        count = np.int32(count + (values[i] >= threshold))
    return int(count)


@jit_optimized
def _mix_draws(t: Singles, t_weight: np.float32, u: Singles, u_weight: np.float32, out: Singles) -> None:
    for i in range(len(out)):
        out[i] = t_weight * t[i] + u_weight * abs(u[i])


@jit_allocating
def _compute_quantile(values: Singles, level: float) -> float:
    """Return the order statistic of non-negative `values` that a further draw exceeds with probability ≤ 1 − level.

    Non-negative floats are ordered as their bit patterns are, so it is found one bit at a time, with no sort.
    """
    upper_count = len(values) + 1 - int(np.ceil(level * (len(values) + 1)))
    bits = np.int32(0)
    for position in range(FLOAT32_MAGNITUDE_BITS - 1, -1, -1):
        candidate = np.int32(bits | 1 << position)
        if _count_at_least(values, candidate.view(np.float32)) >= upper_count:
            bits = candidate
    return float(np.int32(bits).view(np.float32))


@jit_allocating
def compute_interval(fit: FitSummary, rule: SmoothnessRule, bootstrap: BootstrapSpec) -> tuple[float, ...]:
    """Return the estimate of Ψ, its lower and upper limits, and the p-value.

    If there are pooled draws of T, each tail probability and quantile is the larger of theirs and the multipliers'.
    """
    count = bootstrap.draw_count
    draws = draw_scores(fit.covariance, bootstrap)
    u = draws[len(fit.score)]
    multiplier_t = evaluate_scores(draws, fit.covariance, rule)[:count]
    pooled_t = multiplier_t
    if len(fit.pooled_covariance):
        pooled_t = evaluate_scores(draw_scores(fit.pooled_covariance, bootstrap), fit.covariance, rule)[:count]

    loss_count = 0
    null_weight = 0.0  # π of equation (18)
    for t in (multiplier_t, pooled_t):
        loss_count = max(loss_count, _count_at_least(t, np.float32(fit.statistic)))
        null_weight = max(null_weight, _count_at_least(t, np.float32(fit.statistic / np.log(fit.sample_count))) / count)
    value = fit.statistic + (1 - null_weight) * (fit.refined_value - fit.statistic)

    # The error is at most T + U for every Ψ. The paper's interval uses a mixture of the two.
    t_weight = np.float32(null_weight if bootstrap.use_paper_interval else 1)
    u_weight = np.float32(1 - null_weight if bootstrap.use_paper_interval else 1)
    errors = np.empty(count, np.float32)
    half_width = 0.0
    t_quantile = 0.0
    for t in (multiplier_t, pooled_t):
        _mix_draws(t, t_weight, u, u_weight, errors)
        half_width = max(half_width, _compute_quantile(errors, CONFIDENCE_LEVEL))
        t_quantile = max(t_quantile, _compute_quantile(t, (1 + CONFIDENCE_LEVEL) / 2))
    low = max(value - half_width, 0.0)
    high = value + half_width

    if not bootstrap.use_paper_interval:
        # √Ψ is a norm, so its error is at most √T. Near zero this limit is the higher, and it agrees with the test.
        root = max(np.sqrt(min(value, fit.statistic)) - np.sqrt(t_quantile), 0.0)
        low = max(low, root * root)
        if bootstrap.is_bound_selected:
            # A selected bound can smooth away a weak, rough effect, so add the improvement that it excludes.
            unconstrained = 0.0
            for component in fit.score:
                unconstrained += component * component
            high += max(unconstrained - fit.statistic, 0.0)
    return value, low, high, (loss_count + 1) / (count + 1)


@jit_kernel
def estimate_interval(fit: FitSummary, rule: SmoothnessRule, bootstrap: BootstrapSpec) -> tuple[float, ...]:
    """Call `compute_interval` from Python."""
    return compute_interval(fit, rule, bootstrap)


@jit_kernel
def draw_multiplier_statistics(covariance: Floats, rule: SmoothnessRule, bootstrap: BootstrapSpec) -> Singles:
    """Return the multiplier draws of T, given the lower triangle of the score's `covariance`."""
    return evaluate_scores(draw_scores(covariance, bootstrap), covariance, rule)[: bootstrap.draw_count]
