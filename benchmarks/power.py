"""Predicted power against the fraction of simulated genes that the real test detects.

uv run python -m benchmarks.power [--replicates N]
"""

import click
import numpy as np

from simulation.power import PowerTrial, Scenario

GOAL = 0.8
TOLERANCE_POINTS = 5
SCENARIOS = [
    Scenario(240, 2000, 0.05, 0.5),
    Scenario(240, 2000, 3, 0.3),
    Scenario(100, 2000, 0.1, 1, threshold=0.01),
    Scenario(60, 2000, 0.02, 0.5),
    Scenario(60, 2000, 0.3, 0.5),
    Scenario(60, 1000, 1, 2),
    Scenario(60, 1000, 1, 0.3, threshold=1e-4),
    Scenario(100, 100, 1, 0.5),
    Scenario(150, 50, 2, 0.5),
    Scenario(30, 1000, 0.5, 0.5),
    Scenario(30, 1000, 20, 0.2),
    Scenario(20, 1000, 2, 0.5, threshold=0.01),
    Scenario(12, 1000, 2, 0.5, threshold=0.01),
    Scenario(12, 12, 200, 0.1, threshold=0.01),
    Scenario(60, 1000, 2, 1, family="poisson"),
    Scenario(40, 1000, 2, 0.5, family="gamma"),
    Scenario(20, 500, 0, 0, family="gaussian"),
    Scenario(60, 1000, 1, 0.5, studentize="information"),
    Scenario(25, 1000, 1, 1, studentize="information"),
    Scenario(200, 1000, 3, 0.3, guide_sd=0.1),
    Scenario(12, 12, 200, 0.1, threshold=0.01, unit="wells"),
    Scenario(6, 6, 100, 0.05, threshold=0.02, unit="wells"),
    Scenario(6, 40, 20, 0.02, unit="wells", treated_size=6),
    Scenario(8, 8, 200, 0.05, threshold=0.04, unit="pairs", treated_size=0.1),
]


def describe_scenario(scenario: Scenario) -> list[str]:
    """Return the cells of the table that identify `scenario`."""
    details = [
        (scenario.family, scenario.family != Scenario.family),
        (scenario.studentize, scenario.studentize != Scenario.studentize),
        (scenario.unit, scenario.unit != Scenario.unit),
        (f"treated size ×{scenario.treated_size:g}", scenario.treated_size != 1),
        (f"guide SD {scenario.guide_sd:g}", scenario.guide_sd > 0),
    ]
    numbers = (scenario.treated_count, scenario.control_count, scenario.mean, scenario.dispersion, scenario.threshold)
    return [*(f"{number:g}" for number in numbers), ", ".join(text for text, is_shown in details if is_shown)]


@click.command()
@click.option("--replicates", "replicate_count", default=600, show_default=True)
def main(replicate_count: int) -> None:
    """Print each scenario's change, then its predicted and simulated power in percent."""
    print("| Treated | Controls | Mean | Dispersion | Threshold | Variant | Down | Up |\n|" + " --- |" * 8)
    errors = []
    for seed, scenario in enumerate(SCENARIOS):
        trial = PowerTrial(scenario, seed)
        cells = describe_scenario(scenario)
        for sign in (-1, 1):
            change = trial.find_change(sign, GOAL)
            predicted = 100 * trial.curve.compute_power(change).mean()
            simulated = 100 * trial.simulate_power(change, replicate_count)
            size = f"{change:+.2f} SD" if scenario.family == "gaussian" else f"×{np.exp(change):.3g}"
            cells.append(f"{size}: {predicted:.0f} / {simulated:.0f}")
            errors.append(predicted - simulated)
        print("|", " | ".join(cells), "|", flush=True)
    print(
        f"\nWithin {TOLERANCE_POINTS} points: {np.sum(np.abs(errors) <= TOLERANCE_POINTS)} of {len(errors)}. "
        f"Predicted minus simulated: {min(errors):+.1f} to {max(errors):+.1f}."
    )


if __name__ == "__main__":
    main()
