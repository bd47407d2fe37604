"""The interface between a test method and adaptive stopping."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from permscreen.config.settings import Settings
from permscreen.kernels.guide_variation import compute_null_scale
from permscreen.kernels.losses import SIDES, PermutationState, count_losses, is_running
from permscreen.screen.analysis import Analysis, Exposure, Floats, Ints, Response
from permscreen.screen.guide_information import compute_pair_information
from permscreen.screen.methods.registry import get_side
from permscreen.screen.status import Status

_FIRST_EXPOSURE = np.zeros(1, np.int64)


class Method(ABC):
    """A test, set up for one analysis. Threads share it, and call it with one response at a time.

    A pair's draws depend on the seed, the names and the data alone: never on which other pairs come with it, nor on
    how its draws are spread over calls.
    """

    holds_gil: bool = False
    """True where the work is in Python, so that it runs in processes and not in threads."""

    def __init__(self, analysis: Analysis, settings: Settings) -> None:
        self.analysis = analysis
        self.settings = settings
        self.side = SIDES[get_side(settings)]

    @abstractmethod
    def run_permutations(self, response: Response, exposures: Ints, state: PermutationState, limit: int) -> None:
        """Fill in each pair's status and statistic, and draw until it stops or has `limit` draws.

        Entry i of `state` belongs to `analysis.exposures[exposures[i]]`. With a limit of 0 nothing is drawn.
        """

    def run_to_limits(self, response: Response, exposures: Ints, state: PermutationState, limits: Ints) -> None:
        """Do `run_permutations` with a limit for each pair. A pair with a negative limit is skipped."""
        for limit in np.unique(limits[limits >= 0]).tolist():
            entries = np.flatnonzero(limits == limit)
            selected = PermutationState._make(column[entries] for column in state)
            self.run_permutations(response, exposures[entries], selected, limit)
            for name, values in selected._asdict().items():
                getattr(state, name)[entries] = values

    def estimate_tail_p_values(self, response: Response, exposures: Ints) -> Floats:
        """Return the p-values that unlimited draws would give (doubled for both sides), or NaN where none is known."""
        return np.full(len(exposures), np.nan)


class BatchedMethod(Method):
    """A method whose kernel takes a limit for each pair. It implements `run_to_limits`."""

    def run_permutations(self, response: Response, exposures: Ints, state: PermutationState, limit: int) -> None:
        self.run_to_limits(response, exposures, state, np.full(len(exposures), limit))

    @abstractmethod
    def run_to_limits(self, response: Response, exposures: Ints, state: PermutationState, limits: Ints) -> None:
        """Run each pair until it stops or has its entry of `limits` draws. A pair with a negative limit is skipped."""


@dataclass(frozen=True)
class PairTest:
    """The observed statistic of one pair, and its null draws."""

    statistic: float
    draw_block: Callable[[int], Floats]
    """Returns the `PairwiseMethod.block_size` permuted statistics of block number 0, 1, ..."""


class PairwiseMethod(Method):
    """A method that is written for one pair at a time."""

    block_size = 64
    statistic_degree = 1
    """The statistic grows as this power of the effect size."""

    @abstractmethod
    def prepare_pair(self, response: Response, exposure: Exposure) -> PairTest | Status:
        """Fit what stays fixed over the draws, or return the reason why the pair cannot be tested."""

    def run_permutations(self, response: Response, exposures: Ints, state: PermutationState, limit: int) -> None:
        for entry, exposure_index in enumerate(exposures):
            exposure = self.analysis.exposures[exposure_index]
            test = self.prepare_pair(response, exposure)
            if isinstance(test, Status) or not np.isfinite(test.statistic):
                state.status[entry] = test if isinstance(test, Status) else Status.NO_INFORMATION
                continue
            null_scale = self._compute_null_scale(response, exposure, test.statistic)
            state.statistic[entry] = test.statistic / null_scale
            while is_running(state, entry, limit):
                block, start = divmod(int(state.draws[entry]), self.block_size)
                statistics = test.draw_block(block)[start : limit - block * self.block_size]
                count_losses(state, entry, self.side, np.ascontiguousarray(statistics, np.float64), null_scale)

    def _compute_null_scale(self, response: Response, exposure: Exposure, statistic: float) -> float:
        """Return the divisor of the observed `statistic` that allows for guide variation."""
        if not exposure.guide_variance:
            return 1.0
        information = compute_pair_information(self.analysis, response, exposure)
        null_scale = compute_null_scale(exposure.guide_variance, information, float(statistic), self.side)
        return null_scale**self.statistic_degree


class PerExposureMethod(Method):
    """A method that is set up again for each exposure, because each has covariates of its own."""

    holds_gil = True

    def __init__(self, analysis: Analysis, settings: Settings, create: Callable[[Analysis], Method]) -> None:
        super().__init__(analysis, settings)
        self._create = create

    def run_permutations(self, response: Response, exposures: Ints, state: PermutationState, limit: int) -> None:
        for entry, exposure_index in enumerate(exposures):
            pair_state = PermutationState._make(column[entry : entry + 1] for column in state)
            method = self._create(self.analysis.select_exposure(exposure_index))
            method.run_permutations(Response(response.name, response.y), _FIRST_EXPOSURE, pair_state, limit)

    def estimate_tail_p_values(self, response: Response, exposures: Ints) -> Floats:
        p_values = np.empty(len(exposures))
        for entry, exposure_index in enumerate(exposures):
            method = self._create(self.analysis.select_exposure(exposure_index))
            p_values[entry] = method.estimate_tail_p_values(Response(response.name, response.y), _FIRST_EXPOSURE)[0]
        return p_values
