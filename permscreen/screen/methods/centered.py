"""The centered score test: Algorithm 2 of Ai and Niu, with X regressed on the strata alone.

That regression is the same for every permutation within strata, so a draw costs two sums over the treated cells. A
pair is passed to Algorithm 2 where the covariates matter beyond the strata: if the response's null fit misses its
cells, or its exposure is confounded.
"""

from functools import cached_property
from threading import local

import numpy as np
from numpy.typing import NDArray

from permscreen.config.settings import Settings
from permscreen.kernels.centered_design import CHUNK_COUNT, CHUNK_DRAWS, STORED_DRAWS, STRATUM_GROUPS
from permscreen.kernels.centered_draws import NOT_STORED, Workspace
from permscreen.kernels.centered_statistic import CenteredResponse, ObservedPairs, observe_pairs
from permscreen.kernels.centered_test import PairTests, TargetDraws, run_sweep
from permscreen.kernels.draws import allocate_aligned
from permscreen.kernels.losses import PermutationState
from permscreen.kernels.staged_losses import DIRECT_DRAWS
from permscreen.screen.analysis import Analysis, Floats, Ints, Response
from permscreen.screen.methods.base import BatchedMethod
from permscreen.screen.methods.centered_layout import (
    build_centered_design,
    center_covariates,
    classify_exposures,
)
from permscreen.screen.methods.score import ScoreTest
from permscreen.screen.models.glm import fit_null_model, make_family
from permscreen.screen.models.sample_order import get_sample_order
from permscreen.screen.status import Status

MAX_STORED_PAIRS = 768
"""Pairs whose direct draws are kept for recombination in one sweep. Each takes 64 kB."""
LIKELY_SURVIVOR_SCORE = 1.7
"""A pair with a lower score nearly always stops within the direct draws."""
MAX_FORECAST_REFITTED_DRAWS = 20_000
"""Centered scores forecast the horizon of Algorithm 2 poorly, and its draws are expensive. Its pairs pause here, so
that their next limit is forecast from losses."""
EXACT_FIT = 1e-16
"""Residuals with less than this fraction of the response's mean square are rounding error."""


class CenteredScoreTest(BatchedMethod):
    """The centered score test of an analysis with binary exposures."""

    def __init__(self, analysis: Analysis, settings: Settings) -> None:
        super().__init__(analysis, settings)
        self._sample_order = get_sample_order(analysis)
        self._z = center_covariates(self._sample_order)
        self._design = build_centered_design(self._sample_order, self._z, settings.seed)
        self._is_unsuitable, self._is_unbalanced = classify_exposures(self._design, self._z)
        self._guide_variances = np.array([exposure.guide_variance for exposure in analysis.exposures], np.float64)
        self._family = make_family(settings.test)
        self._thread_data = local()

    def run_to_limits(self, response: Response, exposures: Ints, state: PermutationState, limits: Ints) -> None:
        zeros = np.zeros(len(exposures), np.int64)
        self.run_with_targets(
            response, exposures, state, limits, TargetDraws(zeros, zeros, np.zeros((2, 0), np.uint32))
        )

    def run_with_targets(
        self,
        response: Response,
        exposures: Ints,
        state: PermutationState,
        limits: Ints,
        targets: TargetDraws,
        *,
        is_forecast: bool = False,
    ) -> ObservedPairs:
        """Do `run_to_limits`, add the response's terms to `targets`, and return the centered statistics.

        With `is_forecast`, the caller continues any pair that ends short of its limit.
        """
        exposures = np.array(exposures, np.int64)
        observed = self._observe_pairs(response, exposures)
        is_tested = observed.status == Status.TESTED.value
        is_refitted = self._select_refitted(observed, exposures)
        state.status[:] = observed.status
        state.statistic[:] = observed.statistic
        pair_limits = np.where(is_tested & ~is_refitted, np.maximum(limits, 0), 0).astype(np.int64)
        targets = targets._replace(limits=targets.limits * is_tested)
        self._run_sweeps(response, PairTests(exposures, observed, self.side, pair_limits, state, targets))
        if is_refitted.any():
            if is_forecast:
                limits = np.where(state.draws == 0, np.minimum(limits, MAX_FORECAST_REFITTED_DRAWS), limits)
            self._refitted_test.run_to_limits(response, exposures, state, np.where(is_refitted, limits, -1))
        return observed

    def estimate_tail_p_values(self, response: Response, exposures: Ints) -> Floats:
        from permscreen.screen.centered_tails import estimate_centered_tails

        exposures = np.array(exposures, np.int64)
        observed = self._observe_pairs(response, exposures)
        is_refitted = self._select_refitted(observed, exposures)
        is_centered = (observed.status == Status.TESTED.value) & ~is_refitted
        p_values = np.full(len(exposures), np.nan)
        if is_centered.any():
            p_values[is_centered] = estimate_centered_tails(
                self.analysis, self.settings, response, exposures[is_centered], observed.statistic[is_centered]
            )
        if is_refitted.any():
            p_values[is_refitted] = self._refitted_test.estimate_tail_p_values(response, exposures[is_refitted])
        return p_values

    def _run_sweeps(self, response: Response, tests: PairTests) -> None:
        """Run the kernel with storage for the pairs that are likely to need recombined draws, then for the rest."""
        has_high_limit = tests.limits > DIRECT_DRAWS
        needs_storage = has_high_limit & (np.abs(tests.observed.score) > LIKELY_SURVIVOR_SCORE)
        needs_storage |= tests.targets.limits > DIRECT_DRAWS
        is_pending = tests.limits + tests.targets.limits > 0
        while is_pending.any():
            stored = np.flatnonzero(is_pending & needs_storage)[:MAX_STORED_PAIRS]
            storage = np.full(len(is_pending), NOT_STORED, np.int32)
            storage[stored] = np.arange(len(stored))
            is_swept = is_pending & (~needs_storage | (storage != NOT_STORED))
            entries = np.flatnonzero(is_swept).astype(np.int32)
            residual = self._prepare_response(response).residual
            run_sweep(self._design, residual, tests, entries, storage, self._get_workspace(len(storage)))
            state = tests.state
            has_stopped = state.loss_times[:, -1:].any(axis=1)
            is_cut_short = is_swept & ~needs_storage & has_high_limit & ~has_stopped
            is_pending = (is_pending & ~is_swept) | is_cut_short
            needs_storage |= is_cut_short
            tests = tests._replace(targets=tests.targets._replace(limits=tests.targets.limits * ~is_swept))

    @cached_property
    def _refitted_test(self) -> ScoreTest:
        return ScoreTest(self.analysis, self.settings)

    def _select_refitted(self, observed: ObservedPairs, exposures: Ints) -> NDArray[np.bool_]:
        is_misfit = observed.is_misfit & (self.settings.test.null_fit == "auto")
        return (observed.status == Status.TESTED.value) & (is_misfit | self._is_unsuitable[exposures])

    def _observe_pairs(self, response: Response, exposures: NDArray[np.int64]) -> ObservedPairs:
        values = np.full((len(ObservedPairs._fields) - 2, len(exposures)), np.nan)
        observed = ObservedPairs(np.zeros(len(exposures), np.uint8), np.zeros(len(exposures), bool), *values)
        prepared = self._prepare_response(response)
        min_nonzero = self.settings.test.min_nonzero
        guide_variances = response.guide_scale * self._guide_variances
        observe_pairs(
            self._design, prepared, exposures, guide_variances, self._is_unbalanced, min_nonzero, self.side, observed
        )
        return observed

    def _prepare_response(self, response: Response) -> CenteredResponse:
        def scale_residuals() -> CenteredResponse:
            data, fit = fit_null_model(self._sample_order, self._family, response)
            mean_square = fit.residual @ fit.residual / len(data.y)
            mean_weight = fit.weight.mean()
            residual = np.zeros(len(data.y) + 1, np.float32)
            if mean_square <= EXACT_FIT * mean_weight**2 * (data.y @ data.y) / len(data.y):
                return CenteredResponse(residual, data.y, self._z, 1.0, is_log_linear=False)
            np.multiply(fit.residual, mean_square**-0.5, out=residual[:-1], casting="same_kind")
            # Effects are log fold changes for counts, and residual standard deviations otherwise.
            is_log_linear = self.analysis.library_size is not None
            information_scale = float(mean_weight**2 / mean_square) if is_log_linear else 1.0
            return CenteredResponse(residual, data.y, self._z, information_scale, is_log_linear)

        return response.get_or_compute(self, scale_residuals)

    def _get_workspace(self, pair_count: int) -> Workspace:
        """Return this thread's work arrays. They are reused, since mapping new pages costs as much as filling them."""
        if not hasattr(self._thread_data, "workspace") or len(self._thread_data.workspace.totals) < pair_count:
            pair_count = max(pair_count, len(self._design.keys))
            stored_count = min(MAX_STORED_PAIRS, pair_count)
            self._thread_data.workspace = Workspace(
                pool_values=_allocate_singles(len(self._design.row_starts), CHUNK_DRAWS),
                slot_values=_allocate_singles(len(self._design.slot_rows)),
                totals=_allocate_singles(pair_count, 2, CHUNK_DRAWS),
                group_sums=_allocate_singles(stored_count, STRATUM_GROUPS, CHUNK_COUNT, 2, CHUNK_DRAWS),
                arrangements=_allocate_singles(STRATUM_GROUPS, STORED_DRAWS, 2),
            )
        return self._thread_data.workspace


def _allocate_singles(*shape: int) -> NDArray[np.float32]:
    return allocate_aligned(1, int(np.prod(shape))).reshape(shape)
