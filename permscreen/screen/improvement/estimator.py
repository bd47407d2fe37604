"""The improvement table."""

from functools import cache, partial

import numpy as np

from permscreen.config.settings import Settings
from permscreen.screen.analysis import Analysis, Exposure, Ints, Response
from permscreen.screen.guide_information import compute_exposure_sum_of_squares, compute_sample_information
from permscreen.screen.improvement.pairs import ProblemBuilder
from permscreen.screen.improvement.problem import Estimate, build_bootstrap_spec, inflate_bootstrap_variance
from permscreen.screen.status import Status


class ImprovementEstimator:
    """The estimator for one analysis. Threads share it, and call it with one response at a time."""

    def __init__(self, analysis: Analysis, settings: Settings) -> None:
        self.analysis = analysis.drop_basis_columns()
        self.settings = settings
        self._problems = ProblemBuilder(self.analysis, settings)
        self._get_sum_of_squares = cache(partial(compute_exposure_sum_of_squares, analysis))
        self._compute_sample_information = partial(compute_sample_information, analysis)

    def estimate_pairs(self, response: Response, exposure_indices: Ints) -> dict[str, np.ndarray]:
        """Estimate the improvement in fit of `response` by each of some exposures.

        Parameters
        ----------
        exposure_indices
            Indices in `analysis.exposures`, with shape (pairs,). A pair's result does not depend on the other pairs.

        Returns
        -------
        dict
            `status` and the numeric columns of the improvement table, each with shape (pairs,). A pair whose status
            is not `Status.TESTED` has NaN in the other columns.
        """
        statuses = np.zeros(len(exposure_indices), np.uint8)
        estimates = np.full((len(exposure_indices), len(Estimate._fields)), np.nan)
        exposure_variances = np.full(len(exposure_indices), np.nan)
        for pair_index, exposure_index in enumerate(exposure_indices):
            exposure = self.analysis.exposures[exposure_index]
            prepared = self._problems.prepare_pair(response, exposure)
            if isinstance(prepared, Status):
                statuses[pair_index] = prepared
                continue
            problem, rule = prepared
            bootstrap = build_bootstrap_spec(
                self.settings.improvement, self.settings.seed, exposure.name, len(rule.roughness)
            )
            bootstrap = inflate_bootstrap_variance(bootstrap, self._compute_variance_factor(response, exposure))
            estimates[pair_index] = problem.estimate_improvement(rule, bootstrap)
            exposure_variances[pair_index] = problem.exposure_variance
        values, lows, highs, p_values, null_errors = np.ascontiguousarray(estimates.T)
        return {
            "status": statuses,
            "improvement": values,
            "improvement_low": lows,
            "improvement_high": highs,
            "share_of_variance": np.minimum(values / null_errors, 1.0),
            "share_of_variance_low": np.minimum(lows / null_errors, 1.0),
            "share_of_variance_high": np.minimum(highs / null_errors, 1.0),
            "improvement_per_cell": values / exposure_variances,
            "p_value": p_values,
        }

    def _compute_variance_factor(self, response: Response, exposure: Exposure) -> float:
        """Return 1 + v·I, the factor by which guide variation multiplies the variance of the pair's score."""
        if not exposure.guide_variance:
            return 1.0
        sample_information = response.get_or_compute(
            (self, "sample_information"), partial(self._compute_sample_information, response)
        )
        return 1 + exposure.guide_variance * self._get_sum_of_squares(exposure) * sample_information
