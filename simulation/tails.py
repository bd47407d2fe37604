"""Single-pair designs for tail estimates, and the stratum-centered statistic by plain permutation."""

from typing import NamedTuple

import numba
import numpy as np
from scipy import stats

from permscreen.config.settings import Settings
from permscreen.kernels.losses import create_permutation_state
from permscreen.screen.analysis import Analysis, Exposure, Response
from permscreen.screen.centered_tails import estimate_centered_tails
from permscreen.screen.methods.score import ScoreTest
from permscreen.screen.models.glm import compute_null_fitted_values

FIRST_EXPOSURE = np.zeros(1, int)
NEGATIVE_BINOMIAL_SIZE = 3


class Design(NamedTuple):
    control_count: int
    treated_count: int
    stratum_count: int
    mean: float
    side: str
    has_doses: bool = False
    has_covariates: bool = True


def simulate_pair(design, log_fold_change, seed=0):
    """Return an analysis and a response. Strata are bins of depth, and counts are monotone in the fold change."""
    rng = np.random.default_rng(seed)
    sample_count = design.control_count + design.treated_count
    depth = rng.normal(0, 0.4, sample_count)
    other = rng.normal(size=sample_count)
    doses = rng.gamma(2, 0.5, design.treated_count) if design.has_doses else None
    x = np.r_[np.zeros(design.control_count), np.ones(design.treated_count) if doses is None else doses]
    mean = design.mean * np.exp(design.has_covariates * (depth + 0.2 * other) + log_fold_change * x)
    success_probability = NEGATIVE_BINOMIAL_SIZE / (NEGATIVE_BINOMIAL_SIZE + mean)
    y = stats.nbinom.ppf(rng.random(sample_count), NEGATIVE_BINOMIAL_SIZE, success_probability)
    strata = np.argsort(np.argsort(depth)) * design.stratum_count // sample_count
    pool = np.where((x == 0) | (design.control_count == 0), 0, -1)
    exposure = Exposure("target", np.flatnonzero(x), dose=doses)
    z = np.c_[depth, other][:, : 2 * design.has_covariates]
    return Analysis(np.zeros(sample_count, int), z, strata, pool, (exposure,)), Response("gene", y)


class CenteredStatistic:
    """T = N / √(V − N²/n) of one pair, in float64."""

    def __init__(self, analysis, response, exposure_index=0):
        self.analysis = analysis
        self.response = response
        self.exposure_indices = np.array([exposure_index])
        samples = analysis.get_pair_samples(analysis.exposures[exposure_index])
        self.bounds = samples.bounds
        self.residual = compute_null_fitted_values(analysis, Settings(), response).residual[samples.rows]
        self.treated_counts = np.add.reduceat(samples.x, self.bounds[:-1]).astype(np.int64)
        sizes = np.diff(self.bounds)
        self.fractions = np.repeat(self.treated_counts / sizes, sizes)
        products = (samples.x - self.fractions) * self.residual
        self.observed = products.sum() / np.sqrt(len(products) * products.var())

    def draw_statistics(self, draw_count, seed=0):
        """Return T for `draw_count` uniform permutations within strata."""
        squares = self.residual**2
        terms = np.c_[self.residual, (1 - 2 * self.fractions) * squares]
        score, variance = _sum_random_subsets(terms, self.bounds, self.treated_counts, draw_count, seed)
        score -= self.fractions @ self.residual
        variance += self.fractions**2 @ squares
        return score / np.sqrt(variance - score**2 / len(squares))

    def estimate_tail(self, threshold, side, seed=0):
        settings = Settings(seed=seed, test={"side": side})
        return estimate_centered_tails(self.analysis, settings, self.response, self.exposure_indices, [threshold])[0]


@numba.njit
def _sum_random_subsets(terms, bounds, subset_sizes, draw_count, seed):
    """Return the column sums of `terms` over random subsets of each stratum, by partial Fisher-Yates shuffles."""
    np.random.seed(seed)  # noqa: NPY002
    order = np.arange(len(terms))
    sums = np.zeros((2, draw_count))
    for draw in range(draw_count):
        for stratum in range(len(subset_sizes)):
            for i in range(bounds[stratum], bounds[stratum] + subset_sizes[stratum]):
                j = i + int(np.random.random() * (bounds[stratum + 1] - i))  # noqa: NPY002
                row = order[j]
                order[j] = order[i]
                order[i] = row
                sums[0, draw] += terms[row, 0]
                sums[1, draw] += terms[row, 1]
    return sums


def count_tail(permuted, threshold, side):
    """Return the fraction of `permuted` that is at least as extreme as `threshold`, doubled for both sides."""
    tolerance = 2e-5 * max(abs(threshold), 1)
    left = np.mean(permuted <= threshold + tolerance)
    right = np.mean(permuted >= threshold - tolerance)
    absolute = np.mean(abs(permuted) >= abs(threshold) - tolerance)
    return {"left": left, "right": right, "both": 2 * min(left, right), "absolute": absolute}[side]


def estimate_score_tail(analysis, response, seed=0, **test_options):
    """Return the tail estimate of Algorithm 2."""
    method = ScoreTest(analysis, Settings(seed=seed, test=test_options))
    return method.estimate_tail_p_values(response, FIRST_EXPOSURE)[0]


def count_score_tail(analysis, response, loss_limit, max_draws, **test_options):
    """Return the tail of Algorithm 2 by plain permutation, and its number of losses."""
    state = create_permutation_state(1, loss_limit)
    ScoreTest(analysis, Settings(test=test_options)).run_permutations(response, FIRST_EXPOSURE, state, max_draws)
    loss_count = min(state.left[0], state.right[0])
    return (2 if test_options.get("side", "both") == "both" else 1) * loss_count / state.draws[0], loss_count


def simulate_near_tail(design, tail, estimate, seed=0):
    """Simulate `design` with about the largest effect for which `estimate(analysis, response)` exceeds `tail`."""
    lower = -0.3
    upper = 6.0
    sign = 1 if design.side == "right" else -1
    for _ in range(10):
        middle = (lower + upper) / 2
        if estimate(*simulate_pair(design, sign * middle, seed)) > tail:
            lower = middle
        else:
            upper = middle
    return simulate_pair(design, sign * lower, seed)
