"""Cross-entropy as the measure of fit: the mutual information of Example 2, by the supplement's S1 and S2.

The sub-models tilt the product of the marginals by exp f(x, y), which improves the fit by
ψ(f) = E[f(X, Y)] − log E_X E_Y[exp f(X, Y)]. Mutual information depends only on ranks, so X and Y are binned at their
quantiles and every sum runs over a small contingency table. The cost is linear in the samples for any X.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp, ndtri

from permscreen.kernels.improvement_interval import BootstrapSpec, FitSummary, estimate_interval
from permscreen.kernels.smoothness import SmoothnessRule, fit_direction
from permscreen.screen.analysis import Floats, Ints
from permscreen.screen.improvement.directions import Directions
from permscreen.screen.improvement.problem import Estimate, ScoreSampler
from permscreen.screen.models.bases import build_univariate_basis
from permscreen.screen.random_streams import create_generator
from permscreen.screen.status import Status

MAX_BINS = 64
MAX_FUNCTIONS = 4
SEARCH_RADIUS = 4.0
"""σ of S1: Ψ** searches functions whose RKHS norm is up to this many times that of the quadratic fit."""
SOLVER_TOLERANCE = 1e-12


@dataclass(frozen=True, eq=False)
class Marginal:
    """One binned variable."""

    bins: Ints
    """The bin of each sample."""
    probabilities: Floats
    functions: Floats
    """Centered functions of the bins' normal scores, with shape (functions, bins)."""

    @classmethod
    def from_values(cls, values: Floats, max_function_count: int, rng: np.random.Generator) -> Self:
        """Bin `values` at equal steps of their normal score, which resolves the tails and keeps ties together."""
        _, levels, counts = np.unique(values, return_inverse=True, return_counts=True)
        level_bins = np.arange(len(counts))
        if len(counts) > MAX_BINS:
            scores = _compute_normal_scores(counts / len(values))
            positions = (scores - scores[0]) / np.ptp(scores) * (MAX_BINS - 1)
            level_bins = np.unique(positions.round(), return_inverse=True)[1]
        probabilities = np.bincount(level_bins, counts) / len(values)
        function_count = min(max_function_count, MAX_FUNCTIONS)
        functions = build_univariate_basis(_compute_normal_scores(probabilities), function_count, rng)
        return cls(level_bins[levels], probabilities, functions - (functions @ probabilities)[:, None])

    @property
    def covariance(self) -> Floats:
        return self.functions * self.probabilities @ self.functions.T


def _compute_normal_scores(probabilities: Floats) -> Floats:
    return ndtri(probabilities.cumsum() - probabilities / 2)


class InformationProblem:
    """A `Problem` for mutual information.

    Near f = 0, ψ(f) = a′·E[h] − a′Ωa/2, where Ω is the covariance of h under independence. With H₂ = E[h] and
    H₁ = 2Ω, the value of (21) is Ψ* of S1, and its coefficients are half of f's. h is its own influence function.
    """

    def __init__(self, x: Marginal, y: Marginal, exposure_variance: float) -> None:
        self._x = x
        self._y = y
        self._shape = (len(x.probabilities), len(y.probabilities))
        self.sample_count = len(x.bins)
        self.exposure_variance = exposure_variance
        self.directions = Directions.from_gram(2 * np.kron(x.covariance, y.covariance))
        counts = np.bincount(x.bins * self._shape[1] + y.bins, minlength=self._shape[0] * self._shape[1])
        self._joint_probabilities: Floats = counts / self.sample_count
        self._basis = np.kron(x.functions, y.functions).astype(np.float64, copy=False)
        self._rotated_basis = self.directions.vectors.T @ self._basis

    def compute_moments(self) -> tuple[Floats, Floats]:
        return self._rotated_basis @ self._joint_probabilities, self._compute_covariance(self._rotated_basis)

    def estimate_improvement(self, rule: SmoothnessRule, bootstrap: BootstrapSpec) -> Estimate:
        score, covariance = self.compute_moments()
        statistic, coefficients = fit_direction(score, covariance, rule)
        radius = 2 * SEARCH_RADIUS * float(np.linalg.norm(self.directions.vectors @ coefficients))
        refined_value, f, tilted = self._optimize_tilt(radius)
        # The influence function of ψ is f(x, y) − E_Y[q(x, Y)] − E_X[q(X, y)], with q = exp f / E_X E_Y exp f.
        table = tilted.reshape(self._shape)
        margins = np.add.outer(table.sum(axis=1) / self._x.probabilities, table.sum(axis=0) / self._y.probabilities)
        # Under independence the covariance of c is V′ΩV / n, and V′ΩV is half the identity.
        pooled_size = len(score) if bootstrap.use_pooled_draws else 0
        fit = FitSummary(
            score=score,
            statistic=statistic,
            refined_value=refined_value,
            covariance=self._compute_covariance(np.vstack([self._rotated_basis, f - margins.ravel()])),
            pooled_covariance=np.eye(pooled_size) / (2 * self.sample_count),
            sample_count=self.sample_count,
        )
        return Estimate(*estimate_interval(fit, rule, bootstrap))

    def create_score_sampler(self) -> ScoreSampler:
        from scipy.stats import random_table  # Slow to import.

        margins = [np.bincount(marginal.bins) for marginal in (self._x, self._y)]

        def draw_scores(key: np.uint64, count: int) -> Floats:
            tables = random_table(*margins, seed=create_generator(int(key), "tables"))
            return np.array([self._rotated_basis @ tables.rvs().ravel() for _ in range(count)]) / self.sample_count

        return draw_scores

    def _compute_covariance(self, functions: Floats) -> Floats:
        """Return the covariance of the sample means of `functions`, which has shape (functions, table cells)."""
        centered = functions - (functions @ self._joint_probabilities)[:, None]
        return centered * self._joint_probabilities @ centered.T / self.sample_count

    def _optimize_tilt(self, radius: float) -> tuple[float, Floats, Floats]:
        """Return Ψ** = max ψ(f), the maximizing f, and the tilted probabilities.

        The part of f in h has an RKHS norm of at most `radius`. f also has free terms in x alone and in y alone,
        without which a tilt could not preserve the marginals.
        """
        joint = self._joint_probabilities
        independent = np.kron(self._x.probabilities, self._y.probabilities)
        x_terms = np.kron(self._x.functions, np.ones(self._shape[1]))
        y_terms = np.kron(np.ones(self._shape[0]), self._y.functions)
        raw_terms = np.vstack([self._basis, x_terms, y_terms])
        whitening = Directions.from_gram(raw_terms * independent @ raw_terms.T).vectors
        terms = whitening.T @ raw_terms
        penalized = whitening[: len(self._basis)] / max(radius, float(np.finfo(np.float32).eps))

        def evaluate_tilt(coefficients: Floats) -> tuple[float, Floats, Floats]:
            f = coefficients @ terms
            normalizer = logsumexp(f, b=independent)
            return float(f @ joint - normalizer), f, independent * np.exp(f - normalizer)

        def compute_loss(coefficients: Floats) -> tuple[float, Floats]:
            value, _, tilted = evaluate_tilt(coefficients)
            return -value, terms @ (tilted - joint)

        constraint = {
            "type": "ineq",
            "fun": lambda coefficients: 1 - np.sum((penalized @ coefficients) ** 2),
            "jac": lambda coefficients: -2 * penalized @ coefficients @ penalized,
        }
        solution = minimize(  # type: ignore[call-overload]
            compute_loss, np.zeros(len(terms)), jac=True, method="SLSQP", constraints=[constraint], tol=SOLVER_TOLERANCE
        )
        value, f, tilted = evaluate_tilt(solution.x)
        return max(value, 0.0), f, tilted


def build_information_problem(x: Floats, y: Floats, max_function_count: int, seed: int) -> InformationProblem | Status:
    """Return the problem of the paired samples `x` and `y`, or `Status.NO_INFORMATION` if either is constant."""
    if np.ptp(x) == 0 or np.ptp(y) == 0:
        return Status.NO_INFORMATION
    x_marginal = Marginal.from_values(x, max_function_count, create_generator(seed, "basis"))
    y_marginal = Marginal.from_values(y, max_function_count, create_generator(seed, "basis"))
    return InformationProblem(x_marginal, y_marginal, float(x.var()))
