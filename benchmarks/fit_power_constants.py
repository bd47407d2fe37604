"""Fit `PowerConstants` by least squares to the simulated power of the real test.

    uv run python -m benchmarks.fit_power_constants [--scenarios N] [--replicates N]

The scenarios are random, and independent of those on which benchmarks/power.py checks the result.
"""

from dataclasses import replace

import click
import numpy as np
from scipy.optimize import least_squares

from permscreen.screen.power import PowerConstants
from simulation.power import PowerTrial, Scenario

SEED = 1000
GOALS = (0.5, 0.8, 0.9)
SCREENS_PER_SCENARIO = 50


def draw_scenario(unit: str, rng: np.random.Generator) -> Scenario:
    """Return a random negative binomial scenario with samples of kind `unit`."""

    def draw_log_uniform(low: float, high: float) -> float:
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    if unit == "cells":
        treated_count = round(draw_log_uniform(10, 200))
        control_count = round(np.clip(treated_count * draw_log_uniform(0.4, 30), 10, 1500))
        mean = draw_log_uniform(20 / treated_count, 100)
        return Scenario(treated_count, control_count, mean, draw_log_uniform(0.05, 1.5), draw_log_uniform(0.002, 0.02))
    treated_count = int(rng.integers(8, 16) if unit == "pairs" else rng.integers(4, 13))
    return Scenario(
        treated_count,
        control_count=treated_count if unit == "pairs" else round(draw_log_uniform(6, 50)),
        mean=draw_log_uniform(5, 500),
        dispersion=draw_log_uniform(0.01, 0.3),
        threshold=draw_log_uniform(0.003, 0.03),
        unit=unit,
        treated_size=draw_log_uniform(0.25, 4),
    )


@click.command()
@click.option("--scenarios", "scenario_count", default=120, show_default=True)
@click.option("--replicates", "replicate_count", default=300, show_default=True)
def main(scenario_count: int, replicate_count: int) -> None:
    """Print the fitted constants, and the error of the current and the fitted ones."""
    rng = np.random.default_rng(SEED)
    observations = []
    for index in range(scenario_count):
        scenario = draw_scenario(("cells", "wells", "cells", "pairs")[index % 4], rng)
        trial = PowerTrial(scenario, SEED + index, SCREENS_PER_SCENARIO)
        change = trial.find_change(rng.choice([-1, 1]), rng.choice(GOALS))
        observations.append((trial.curve, change, trial.simulate_power(change, replicate_count)))

    def compute_errors(values: np.ndarray) -> np.ndarray:
        constants = PowerConstants(*values)
        return np.array(
            [
                replace(curve, constants=constants).compute_power(change).mean() - simulated_power
                for curve, change, simulated_power in observations
            ]
        )

    current = np.array(PowerConstants())
    fitted = least_squares(compute_errors, current, bounds=(0, np.inf)).x.round(2)
    for name, values in (("Current", current), ("Fitted", fitted)):
        errors = 100 * compute_errors(values)
        print(f"{name}: {PowerConstants(*values.tolist())}")
        print(f"  error in points: RMS {np.sqrt(np.mean(errors**2)):.1f}, {errors.min():+.1f} to {errors.max():+.1f}")


if __name__ == "__main__":
    main()
