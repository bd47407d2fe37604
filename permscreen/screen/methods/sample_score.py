"""The score test where samples are wells, animals or donors. `kernels.sample_statistic` defines its statistic."""

import numpy as np

from permscreen.config.settings import Settings
from permscreen.kernels.losses import BOTH, PermutationState, create_permutation_state
from permscreen.kernels.sample_score import SampleTestSpec, run_sample_test
from permscreen.screen.analysis import Analysis, Floats, Ints, Response
from permscreen.screen.guide_information import compute_variance_factor
from permscreen.screen.methods.base import Method
from permscreen.screen.models.glm import fit_null_model, make_family
from permscreen.screen.models.sample_order import get_sample_order
from permscreen.screen.random_streams import derive_stream_key


def uses_sample_statistic(analysis: Analysis, settings: Settings) -> bool:
    """Return whether the score test is `SampleScoreTest`. The options of Algorithm 2 still select that algorithm."""
    test = settings.test
    return analysis.cell_counts is not None and test.null_fit == "auto" and test.studentize == "empirical"


class SampleScoreTest(Method):
    """Permutes the Pearson residuals of a null fit to each pair's samples, and enumerates few arrangements."""

    def __init__(self, analysis: Analysis, settings: Settings) -> None:
        super().__init__(analysis, settings)
        assert analysis.cell_counts is not None
        self._sample_order = get_sample_order(analysis)
        self._spec = SampleTestSpec(
            family=make_family(settings.test),
            min_nonzero=settings.test.min_nonzero,
            side=self.side,
            treated_samples=self._sample_order.treated_samples,
            cell_counts=analysis.cell_counts[self._sample_order.order].astype(np.float64),
            keys=np.array([derive_stream_key(settings.seed, each.name) for each in analysis.exposures], np.uint64),
            guide_variances=np.array([each.guide_variance for each in analysis.exposures], np.float64),
        )

    def run_permutations(self, response: Response, exposures: Ints, state: PermutationState, limit: int) -> None:
        record_exact_losses(self._run_kernel(response, exposures, state, limit, np.empty(0)), state, limit)

    def estimate_tail_p_values(self, response: Response, exposures: Ints) -> Floats:
        tails = np.full(len(exposures), np.nan)
        exact_state = self._run_kernel(response, exposures, create_permutation_state(len(exposures), 0), 0, tails)
        side_count = 2 if self.side == BOTH else 1
        loss_counts = np.minimum(exact_state.left, exact_state.right)
        np.divide(side_count * loss_counts, exact_state.draws, out=tails, where=exact_state.draws > 0)
        return np.minimum(tails, 1.0)

    def _run_kernel(
        self, response: Response, exposures: Ints, state: PermutationState, limit: int, tails: Floats
    ) -> PermutationState:
        """Update `state` and `tails`, and return the arrangements and losses of the pairs that were enumerated."""
        data = self._sample_order.get_glm_data(response)
        spec = self._spec
        if spec.guide_variances.any():
            _, fit = fit_null_model(self._sample_order, spec.family, response)
            factor = compute_variance_factor(self.analysis, response, fit)
            spec = spec._replace(guide_variances=factor * spec.guide_variances)
        exposures = np.array(exposures, np.int64)
        exact_state = create_permutation_state(len(exposures), 0)
        for pool, entries in self._sample_order.group_by_pool(exposures):
            run_sample_test(spec, data, pool, exposures, entries, state, exact_state, int(limit), tails)
        return exact_state


def record_exact_losses(exact_state: PermutationState, state: PermutationState, limit: int) -> None:
    """Advance the enumerated pairs of `state` to `limit` draws, with losses at evenly spaced times.

    With K losses among M arrangements, loss j falls at draw ⌊j·M/K⌋. The stopping rule then gives the exact p-value
    K/M, rounded up to the next h/t, and it does not depend on the seed.
    """
    entries = np.flatnonzero(exact_state.draws)
    arrangement_counts = exact_state.draws[entries]
    left = exact_state.left[entries]
    right = exact_state.right[entries]
    max_losses = state.loss_times.shape[1]
    draws = np.full(len(entries), limit)
    if max_losses:
        times = np.outer(arrangement_counts, np.arange(1, max_losses + 1)) // np.minimum(left, right)[:, None]
        state.loss_times[entries] = np.where(times <= limit, times, 0)
        draws = np.minimum(draws, times[:, -1])
    state.draws[entries] = draws
    state.left[entries] = ((draws + 1) * left - 1) // arrangement_counts
    state.right[entries] = ((draws + 1) * right - 1) // arrangement_counts
