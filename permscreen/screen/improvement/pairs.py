"""Construction of each pair's `Problem`, with caches for the work that pairs share."""

from collections.abc import Callable
from functools import partial

import numpy as np

from permscreen.config.settings import Settings
from permscreen.kernels.score import is_too_sparse
from permscreen.kernels.smoothness import CROSS_VALIDATED, SmoothnessRule, fit_direction
from permscreen.kernels.squared_error import PoolFit
from permscreen.screen.analysis import Analysis, Exposure, Floats, Ints, Response
from permscreen.screen.improvement.designs import CompleteDesign, DesignBuilder
from permscreen.screen.improvement.problem import Problem
from permscreen.screen.improvement.samples import has_residual_variance
from permscreen.screen.improvement.squared_error import build_complete_problem
from permscreen.screen.improvement.summarized import SummarizedDesign, fit_pool
from permscreen.screen.status import Status

MIN_DEGREES_OF_FREEDOM = 3


class ProblemBuilder:
    """The problems of one analysis. Threads share it.

    `with_permutations` makes `Problem.create_score_sampler` available, which needs every sample of a pair.
    """

    def __init__(self, analysis: Analysis, settings: Settings, *, with_permutations: bool = False) -> None:
        self._analysis = analysis
        self._settings = settings
        self._options = settings.improvement
        self._designs = DesignBuilder(analysis, settings, with_permutations=with_permutations)

    def prepare_pair(self, response: Response, exposure: Exposure) -> tuple[Problem, SmoothnessRule] | Status:
        """Return the pair's problem and its constraint under `improvement.smoothness`, or why it has none."""
        smoothness = self._options.smoothness
        bound = CROSS_VALIDATED if isinstance(smoothness, str) else smoothness
        if smoothness == "split":
            tuning_problem = self.build_problem(response, exposure, half=0)
            if isinstance(tuning_problem, Status):
                return tuning_problem
            bound = select_bound(tuning_problem, self._options.roughness_cost)
        problem = self.build_problem(response, exposure, half=1 if smoothness == "split" else None)
        if isinstance(problem, Status):
            return problem
        return problem, problem.directions.build_rule(bound, self._options.roughness_cost)

    def build_problem(self, response: Response, exposure: Exposure, half: int | None = None) -> Problem | Status:
        """Return the problem on all of the pair's samples, or on `half` 0 or 1 of them."""
        if half is None and (design := self._designs.get_summarized_design(exposure)):
            summarize_pool = partial(self._summarize_pool, response, exposure.pool)
            pool_fit, nonzero_count = response.get_or_compute((self, "pool", exposure.pool), summarize_pool)
            if pool_fit is not None:
                return self._build_summarized_problem(response, design, pool_fit, nonzero_count)
        return self._build_complete_problem(response, self._designs.get_complete_design(exposure, half))

    def _summarize_pool(self, response: Response, pool_index: int) -> tuple[PoolFit | None, int]:
        pool = self._designs.get_pool(pool_index)
        y = self._transform_response(response, pool.rows)
        return fit_pool(pool, y), int(np.count_nonzero(y != 0))

    def _build_summarized_problem(
        self, response: Response, design: SummarizedDesign, pool_fit: PoolFit, nonzero_count: int
    ) -> Problem | Status:
        y = self._transform_response(response, design.rows)
        if nonzero_count < self._settings.test.min_nonzero and not design.listed.is_in_pool:
            nonzero_count += int(np.count_nonzero(y[: design.listed.treated_count]))
        if self._is_too_sparse(nonzero_count, design.listed.sample_count):
            return Status.TOO_FEW_COUNTS
        return design.build_problem(pool_fit, y)

    def _build_complete_problem(self, response: Response, design: CompleteDesign) -> Problem | Status:
        samples = design.samples
        if samples.system.degrees_of_freedom < MIN_DEGREES_OF_FREEDOM:
            return Status.TOO_FEW_CELLS
        y = self._compute_shared(response, design, "y", lambda: self._transform_response(response, samples.rows))
        if self._is_too_sparse(int(np.count_nonzero(y != 0)), len(samples)):
            return Status.TOO_FEW_COUNTS
        if self._options.measure == "mutual_information":
            from permscreen.screen.improvement.information import build_information_problem  # Slow to import.

            return build_information_problem(design.x, y, design.max_function_count, self._settings.seed)
        if design.basis is None:
            return Status.NO_INFORMATION
        if self._options.measure == "l2":
            # The reference curve is the null fit, so nothing is estimated first.
            residuals = y - np.polyval(np.atleast_1d(self._options.reference)[::-1], design.x)
            if not residuals.any():
                return Status.NO_INFORMATION
            return build_complete_problem(design.basis, samples, residuals, len(samples), is_exchangeable=False)
        residuals, degrees_of_freedom = self._compute_shared(
            response, design, "residuals", lambda: self._designs.create_nuisance(samples, design.own_column)(y)
        )
        if not has_residual_variance(residuals, y):
            return Status.NO_INFORMATION
        return build_complete_problem(design.basis, samples, residuals, degrees_of_freedom, is_exchangeable=True)

    def _compute_shared[T](self, response: Response, design: CompleteDesign, name: str, compute: Callable[[], T]) -> T:
        """Compute a result once for all exposures that have the same samples and covariates."""
        return response.get_or_compute((name, self, design.samples), compute) if design.is_shared else compute()

    def _transform_response(self, response: Response, rows: Ints) -> Floats:
        if self._options.transform == "none":
            return np.asarray(response.y.take(rows), np.float64)
        return np.asarray(self._analysis.normalize_response(response.y, rows), np.float64)

    def _is_too_sparse(self, nonzero_count: int, sample_count: int) -> bool:
        has_counts = self._analysis.library_size is not None
        return has_counts and is_too_sparse(nonzero_count, sample_count, self._settings.test.min_nonzero)


def select_bound(problem: Problem, roughness_cost: float) -> float:
    """Return the smoothness bound λ that cross-validation selects for `problem`."""
    rule = problem.directions.build_rule(CROSS_VALIDATED, roughness_cost)
    _, coefficients = fit_direction(*problem.compute_moments(), rule)
    squares = coefficients**2
    return float(squares @ rule.roughness / squares.sum()) if squares.any() else 1.0
