"""The GLM score test, calibrated by permutation (Ai and Niu, Algorithm 2).

T = ΣR / √(n·S(R)) with R = ν·ε. The null fit gives ε once. ν, the residual of X on Z, is recomputed for each
permutation from a sum over the treated samples: see `kernels.score_statistic`.
"""

from functools import cached_property, partial

import numpy as np

from permscreen.config.settings import Settings
from permscreen.kernels.glm import GlmFit
from permscreen.kernels.losses import PermutationState, create_permutation_state
from permscreen.kernels.score import NULL_FITS, ScoreTestSpec, run_score_test
from permscreen.kernels.score_rows import build_score_table
from permscreen.screen.analysis import Analysis, Floats, Ints, Response
from permscreen.screen.guide_information import compute_variance_factor
from permscreen.screen.methods.base import BatchedMethod, Method, PerExposureMethod
from permscreen.screen.methods.centered_choice import uses_centered_statistic
from permscreen.screen.methods.sample_score import SampleScoreTest, uses_sample_statistic
from permscreen.screen.models.glm import fit_null_model, make_family
from permscreen.screen.models.sample_order import get_sample_order
from permscreen.screen.random_streams import derive_stream_key

MIN_SAMPLES_PER_PARAMETER = 5
"""Tail estimation needs this many samples for each parameter of the regression of X on Z. With fewer, T is too
non-linear in X for the tilt, and the estimates are too small."""


class ScoreTest(BatchedMethod):
    """The score test of one analysis. `ridge` penalizes the slopes on standardized Z, in the fits of Y and of X."""

    def __init__(self, analysis: Analysis, settings: Settings, ridge: float = 0.0) -> None:
        super().__init__(analysis, settings)
        self.ridge = ridge
        self.sample_order = get_sample_order(analysis)
        self._has_doses = any(exposure.dose is not None for exposure in analysis.exposures) or None

    def transform_response(self, response: Response) -> Response:
        """Return the response that the GLM is fitted to."""
        return response

    def run_to_limits(self, response: Response, exposures: Ints, state: PermutationState, limits: Ints) -> None:
        self._run_kernel(response, exposures, state, np.array(limits, np.int64), tail_p_values=np.empty(0))

    def estimate_tail_p_values(self, response: Response, exposures: Ints) -> Floats:
        tail_p_values = np.full(len(exposures), np.nan)
        if MIN_SAMPLES_PER_PARAMETER * self.analysis.z.shape[1] <= self.analysis.sample_count:
            state = create_permutation_state(len(exposures), 0)
            self._run_kernel(response, exposures, state, np.zeros(len(exposures), np.int64), tail_p_values)
        return tail_p_values

    @cached_property
    def _spec(self) -> ScoreTestSpec:
        options = self.settings.test
        exposures = self.analysis.exposures
        return ScoreTestSpec(
            family=make_family(options),
            ridge=self.sample_order.make_ridge_penalty(self.ridge),
            null_fit=NULL_FITS[options.null_fit],
            min_nonzero=options.min_nonzero,
            side=self.side,
            targets=self.sample_order.treated_samples,
            keys=np.array([derive_stream_key(self.settings.seed, exposure.name) for exposure in exposures], np.uint64),
            guide_variances=np.array([exposure.guide_variance for exposure in exposures], np.float64),
        )

    def _build_response_spec(self, response: Response, fit: GlmFit) -> ScoreTestSpec:
        """Return the spec with its guide variances on the scale of the linear predictor of `fit`."""
        if not self._spec.guide_variances.any():
            return self._spec
        factor = compute_variance_factor(self.analysis, response, fit)
        return self._spec._replace(guide_variances=factor * self._spec.guide_variances)

    def _run_kernel(
        self, response: Response, exposures: Ints, state: PermutationState, limits: Ints, tail_p_values: Floats
    ) -> None:
        data, fit = fit_null_model(self.sample_order, self._spec.family, self.transform_response(response), self.ridge)
        spec = self._build_response_spec(response, fit)
        use_information = self.settings.test.studentize == "information"
        exposures = np.array(exposures, np.int64)
        for pool, entries in self.sample_order.group_by_pool(exposures):
            capacity = self.sample_order.max_treated_count
            build_table = partial(build_score_table, data, fit, pool, capacity, use_information)
            table = response.get_or_compute((self, id(pool)), build_table)
            run_score_test(spec, table, pool, exposures, entries, state, limits, tail_p_values, self._has_doses)


def create_score_test(analysis: Analysis, settings: Settings, ridge: float = 0.0) -> Method:
    """Return the score test, built separately for each exposure if exposures are each other's covariates."""
    if uses_sample_statistic(analysis, settings):
        return SampleScoreTest(analysis, settings)
    if uses_centered_statistic(analysis, settings):
        from permscreen.screen.methods.centered import CenteredScoreTest

        return CenteredScoreTest(analysis, settings)
    if any(exposure.own_column is not None for exposure in analysis.exposures):
        return PerExposureMethod(analysis, settings, partial(ScoreTest, settings=settings, ridge=ridge))
    return ScoreTest(analysis, settings, ridge)
