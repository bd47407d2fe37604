"""The level of the tests of gene sets and of categorical responses: `python -m benchmarks.derived_responses`."""

import logging
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import pandas as pd

import permscreen
from simulation.guides import LABELS, make_config
from simulation.responses import simulate_cell_states, simulate_pathways, simulate_well_states, write_pathways

SET_COUNT = 12
TARGET_COUNT = 30
STATE_LABELS = {"column": "gene", "control": "safe"}
WELL_LABELS = STATE_LABELS | {"unit": "well"}


class Scenario(NamedTuple):
    table: str
    simulate: Callable[..., Any]
    perturbations: dict[str, Any]


def define_set_scenario(perturbations: dict[str, Any] = LABELS, **options: Any) -> Scenario:
    """Return a scenario with no effect of any target on any set."""
    simulate = partial(simulate_pathways, sets=SET_COUNT, targets=TARGET_COUNT, **options)
    return Scenario("gene_sets", simulate, perturbations)


SCENARIOS = {
    "sets: correlated genes": define_set_scenario(),
    "sets: means 0.005 to 0.1": define_set_scenario(means=(0.005, 0.1)),
    "sets: 6 cells a target": define_set_scenario(cells=3, controls=100, means=(0.01, 1)),
    "sets: guides shift genes": define_set_scenario(gene_sd=0.15),
    "sets: guides shift sets": define_set_scenario(pathway_sd=0.15),
    "sets: guides shift sets slightly": define_set_scenario(pathway_sd=0.05),
    "sets: guides shift sets, 3 controls": define_set_scenario(pathway_sd=0.15, controls=3, cells=100),
    "sets: 4 wells a target": define_set_scenario(LABELS | {"unit": "sgrna"}, guides=4, cells=20, pathway_sd=0.15),
    "states: 200 cells": Scenario("results", partial(simulate_cell_states, targets=90, controls=2000), STATE_LABELS),
    "states: 10 cells": Scenario("results", partial(simulate_cell_states, targets=90, cells=10), STATE_LABELS),
    "states: 4 wells": Scenario("results", partial(simulate_well_states, targets=90), WELL_LABELS),
    "states: 2 wells": Scenario(
        "results", partial(simulate_well_states, targets=90, wells=2, controls=30), WELL_LABELS
    ),
}


def run_scenario(scenario: Scenario, seed: int, gmt_path: Path) -> pd.DataFrame:
    """Return the tested pairs of one simulated screen, with enough draws for every p-value."""
    keys: dict[str, Any] = {"gene_sets": gmt_path, "pairs": {"genes": ["G1"]}}
    if scenario.table == "results":
        keys = {"data": {"responses": ["state"]}, "covariates": ["auto"]}
    resampling = {"method": "fixed", "max_permutations": 1999}
    config = make_config(scenario.perturbations, resampling=resampling, seed=seed, **keys)
    return permscreen.run(config, scenario.simulate(seed), jobs=1, write=False)[scenario.table].query(
        "status == 'tested'"
    )


@click.command()
@click.option("--screens", default=40, help="Simulated screens in each scenario.")
@click.option("--only", default="", help="Run the scenarios whose name contains this text.")
def main(screens: int, only: str) -> None:
    """Print the fraction of null pairs with p at most 0.05 and 0.01, and of 95% intervals that contain 0."""
    logging.disable(logging.WARNING)  # The fixed number of draws causes a warning about the cap.
    with tempfile.TemporaryDirectory() as directory:
        gmt_path = write_pathways(Path(directory) / "sets.gmt", SET_COUNT)
        for name, scenario in SCENARIOS.items():
            if only not in name:
                continue
            table = pd.concat(run_scenario(scenario, seed, gmt_path) for seed in range(screens))
            rates = [f"{np.mean(table['p_value'] <= level):.2%}" for level in (0.05, 0.01)]
            bounds = table.filter(regex="_(low|high)$")
            coverage = np.mean(bounds.prod(axis=1, skipna=False) <= 0)
            print(f"| {name} | {len(table):,} | {' | '.join(rates)} | {coverage:.1%} |", flush=True)


if __name__ == "__main__":
    main()
