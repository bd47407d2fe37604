"""Simulated one-target screens, on which predicted power is compared with that of the real test."""

from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice

import numpy as np

from permscreen.config.settings import Settings
from permscreen.kernels.losses import create_permutation_state
from permscreen.screen.analysis import Analysis, Exposure, Response
from permscreen.screen.methods import create_method
from permscreen.screen.methods.base import Method
from permscreen.screen.power import PowerCurve
from permscreen.screen.power_design import PairDesign, PairDesignBuilder
from permscreen.screen.status import Status

FIRST_EXPOSURE = np.array([0])
DEPTH_SD = 0.4
BATCH_EFFECT = 0.3
DONOR_SD = 0.3
CELLS_PER_DEPTH_BIN = 300
MAX_DEPTH_BINS = 30
FALLBACK_CHANGE = np.log(20)


@dataclass(frozen=True)
class Scenario:
    """A design, a response's distribution and a test."""

    treated_count: int
    control_count: int
    mean: float
    dispersion: float
    threshold: float = 0.002
    family: str = "negative_binomial"
    studentize: str = "empirical"
    unit: str = "cells"
    """`cells`; `wells`, with the library size as an offset; or `pairs`, which are wells matched by donor."""
    treated_size: float = 1.0
    """The library size of a treated well, relative to a control well."""
    guide_sd: float = 0.0
    """The SD that guide effects add to the log fold change."""

    @cached_property
    def settings(self) -> Settings:
        exposure_fit = "strata" if self.unit == "cells" else "covariates"  # As `auto` resolves for a screen.
        test = {"family": self.family, "studentize": self.studentize, "exposure_fit": exposure_fit}
        return Settings.model_validate({"test": test})


def is_hit(method: Method, response: Response, threshold: float) -> bool:
    """Return whether the two-sided p-value of the first exposure reaches `threshold` under adaptive stopping."""
    max_losses = method.settings.resampling.losses
    state = create_permutation_state(1, max_losses)
    method.run_permutations(response, FIRST_EXPOSURE, state, round(2 * max_losses / threshold))
    return bool(state.status[0] == Status.TESTED and state.loss_times[0, -1] == 0)


class SimulatedScreen:
    """One target and its controls, at varying depth. Cells lie in two batches, with strata of about 150 cells."""

    def __init__(self, scenario: Scenario, rng: np.random.Generator) -> None:
        self._scenario = scenario
        self._rng = rng
        sample_count = scenario.treated_count + scenario.control_count
        index = np.arange(sample_count)
        self._is_treated = index < scenario.treated_count
        pool = np.where(self._is_treated, -1, 0)
        name = f"target {rng.integers(2**32)}"
        exposures = (Exposure(name, index[self._is_treated], guide_variance=scenario.guide_sd**2),)
        log_depth = rng.normal(-(DEPTH_SD**2) / 2, DEPTH_SD, sample_count)
        has_counts = scenario.family in ("negative_binomial", "poisson")
        if scenario.unit == "cells":
            batch = index % 2
            bin_count = np.clip(sample_count // CELLS_PER_DEPTH_BIN, 1, MAX_DEPTH_BINS)
            strata = batch * bin_count + np.argsort(np.argsort(log_depth)) * bin_count // sample_count
            self._log_mean = log_depth + BATCH_EFFECT * (batch - 0.5)
            library_size = np.exp(log_depth) if has_counts else None
            self._analysis = Analysis(batch, log_depth[:, None], strata, pool, exposures, library_size)
        else:
            donor = index % (scenario.treated_count if scenario.unit == "pairs" else 1)
            offset = log_depth + np.log(scenario.treated_size) * self._is_treated
            donor_effects = rng.normal(0, DONOR_SD * (scenario.unit == "pairs"), sample_count)
            self._log_mean = offset + donor_effects[donor]
            cell_counts = np.ceil(100 * np.exp(offset)).astype(np.int64)
            z = np.empty((sample_count, 0))
            self._analysis = Analysis(donor, z, donor, pool, exposures, np.exp(offset), offset, cell_counts)
        self._method = create_method(self._analysis, scenario.settings)

    def build_null_design(self) -> PairDesign:
        """Return the design from a response that the target does not change."""
        builder = PairDesignBuilder(self._analysis, self._scenario.settings)
        return builder.build_design(self._simulate_response(0.0), FIRST_EXPOSURE)

    def detect_change(self, change: float) -> bool:
        """Simulate a response with `change`, and return whether the test finds it."""
        return is_hit(self._method, self._simulate_response(change), self._scenario.threshold)

    def _simulate_response(self, change: float) -> Response:
        scenario = self._scenario
        predictor = self._log_mean + self._rng.normal(change, scenario.guide_sd) * self._is_treated
        if scenario.family == "gaussian":
            return Response("gene", self._rng.normal(predictor))
        rate = self._rng.gamma(1 / scenario.dispersion, scenario.dispersion * scenario.mean * np.exp(predictor))
        return Response("gene", rate if scenario.family == "gamma" else self._rng.poisson(rate).astype(float))


class PowerTrial:
    """Several screens of one scenario, with their predicted power."""

    def __init__(self, scenario: Scenario, seed: int, screen_count: int = 100) -> None:
        rng = np.random.default_rng(seed)
        self._screens = [SimulatedScreen(scenario, rng) for _ in range(screen_count)]
        self.curve = PowerCurve(
            PairDesign._make(np.concatenate([screen.build_null_design() for screen in self._screens], axis=1)),
            level=np.full(screen_count, scenario.threshold / 2),
            is_gaussian=scenario.family == "gaussian",
            is_pseudobulk=scenario.unit != "cells",
        )

    def simulate_power(self, change: float, replicate_count: int) -> float:
        """Return the fraction of `replicate_count` responses with `change` that are hits."""
        screens = islice(cycle(self._screens), replicate_count)
        return float(np.mean([screen.detect_change(change) for screen in screens]))

    def find_change(self, sign: int, goal: float) -> float:
        """Return the change whose predicted power is `goal` in the median screen, or a 20-fold one if none has it."""
        changes = self.curve.find_detectable_change(sign, goal)
        return float(np.median(np.nan_to_num(changes, nan=sign * FALLBACK_CHANGE)))
