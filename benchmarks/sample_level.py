"""Null rejection rates where treated and control wells differ in size.

uv run python -m benchmarks.sample_level [--genes N]
"""

import click

from simulation.wells import (
    measure_rejection_rates,
)


@click.command()
@click.option("--genes", "gene_count", default=2000, show_default=True)
def main(gene_count: int) -> None:
    """Print the rejection rates in percent."""
    tests = {"Counts": {}, "Counts, Algorithm 2": {"null_fit": "pair"}, "Gaussian means": {"family": "gaussian"}}
    print("| Cells per treated well | Per control well | Well SD |", " | ".join(tests), "|\n|" + " --- |" * 6)
    for treated_cells, control_cells in ((120, 20), (20, 120)):
        for well_sd in (0.0, 0.2):
            rates = [
                measure_rejection_rates(treated_cells, control_cells, well_sd, test, gene_count)
                for test in tests.values()
            ]
            cells = [" / ".join(f"{100 * rate:.2f}" for rate in each) for each in rates]
            print(f"| {treated_cells} | {control_cells} | {well_sd:g} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
