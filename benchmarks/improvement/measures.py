"""Coverage and level of the improvement in fit for its other measures, exposures and options.

uv run python -m benchmarks.improvement.measures [--replicates N]
"""

from collections.abc import Callable
from typing import NamedTuple

import click
import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks import measurement
from permscreen.config.settings import Settings
from permscreen.screen.analysis import Analysis, Exposure, Floats, Response
from permscreen.screen.improvement import ImprovementEstimator

SAMPLE_COUNT = 1_000
EFFECTS = (0.0, 0.15, 0.6)
ZEROS = np.zeros(SAMPLE_COUNT, np.intp)


class SimulatedPair(NamedTuple):
    exposure: Exposure
    z: Floats
    mean: Floats
    """Y is this, with unit normal noise."""
    truth: float


type Design = Callable[[np.random.Generator, float], SimulatedPair]


def simulate_guides(rng: np.random.Generator, effect: float) -> SimulatedPair:
    """Three guides, each in a tenth of the cells: one raises Y, one lowers it and one does nothing."""
    guide = rng.integers(10, size=SAMPLE_COUNT)
    z = rng.normal(size=(SAMPLE_COUNT, 1))
    exposure = Exposure("x", np.flatnonzero(guide < 3), guides=tuple(np.flatnonzero(guide == g) for g in range(3)))
    return SimulatedPair(exposure, z, z[:, 0] + effect * (1.0 * (guide == 0) - (guide == 1)), 0.2 * effect**2)


def simulate_dose(rng: np.random.Generator, effect: float) -> SimulatedPair:
    """A dose that depends on the covariate."""
    z = rng.normal(size=(SAMPLE_COUNT, 1))
    x = 0.5 * z[:, 0] + rng.normal(size=SAMPLE_COUNT)
    return SimulatedPair(Exposure("x", np.arange(SAMPLE_COUNT), dose=x), z, np.sin(z[:, 0]) + effect * x, effect**2)


def simulate_line(rng: np.random.Generator, effect: float) -> SimulatedPair:
    """With no covariate. The L2 distance of E[Y | X] from zero is the square of the slope."""
    x = rng.normal(size=SAMPLE_COUNT)
    return SimulatedPair(
        Exposure("x", np.arange(SAMPLE_COUNT), dose=x), np.empty((SAMPLE_COUNT, 0)), effect * x, effect**2
    )


def simulate_normal_pair(rng: np.random.Generator, effect: float) -> SimulatedPair:
    return simulate_line(rng, effect)._replace(truth=np.log1p(effect**2) / 2)


CASES: list[tuple[Design, dict[str, str]]] = [
    (simulate_guides, {"guides": "joint"}),
    (simulate_dose, {"smoothness": "cross_validation"}),
    (simulate_dose, {"smoothness": "split"}),
    (simulate_dose, {"learner": "ridge"}),
    (simulate_line, {"measure": "l2"}),
    (simulate_normal_pair, {"measure": "mutual_information"}),
]


def run_replicate(
    design: Design, options: dict[str, str], effect: float, rng: np.random.Generator
) -> tuple[bool, bool]:
    """Return whether the interval covers, and whether the test rejects."""
    exposure, z, mean, truth = design(rng, effect)
    settings = Settings.model_validate({"improvement": options, "seed": int(rng.integers(2**31))})
    estimator = ImprovementEstimator(Analysis(ZEROS, z, ZEROS, ZEROS, (exposure,)), settings)
    results = estimator.estimate_pairs(Response("y", rng.normal(mean)), np.array([0]))
    return results["improvement_low"][0] <= truth <= results["improvement_high"][0], results["p_value"][0] <= 0.05


@click.command()
@click.option("--replicates", default=200, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(replicates: int, seed: int) -> None:
    rng = np.random.default_rng(seed)

    def build_row(design: Design, options: dict[str, str]) -> list[str]:
        rates = np.mean(
            [[run_replicate(design, options, effect, rng) for effect in EFFECTS] for _ in range(replicates)], 0
        )
        [(key, value)] = options.items()
        return [f"`{key}: {value}`", *(" / ".join(f"{100 * rate:.1f}" for rate in column) for column in rates.T)]

    click.echo(f"{replicates} replicates of {SAMPLE_COUNT:,} samples. Each cell gives effects of {EFFECTS}.\n")
    with threadpool_limits(1):
        measurement.print_table(["Option", "Coverage %", "p ≤ 0.05 %"], (build_row(*case) for case in CASES))


if __name__ == "__main__":
    main()
