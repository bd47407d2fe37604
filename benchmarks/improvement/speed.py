"""What the default improvement table adds to a run, and how its cost grows with the cells.

uv run python -m benchmarks.improvement.speed [CONFIG ...]
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import click
import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks import measurement
from permscreen.config.settings import Settings
from permscreen.screen.analysis import Analysis, Exposure, Response
from permscreen.screen.improvement import ImprovementEstimator

CELL_COUNTS = (4_000, 16_000, 64_000, 256_000, 1_024_000)
TARGET_COUNT = 10
GENE_COUNT = 4
TREATED_COUNT = 400
REPEAT_COUNT = 2


def build_run_row(config: Path, jobs: int) -> list[object]:
    """The fastest of a few whole processes, without the table and with it."""

    def time_run(pairs: str) -> tuple[float, float]:
        with TemporaryDirectory() as output_directory:
            options = "--out", output_directory, "--jobs", jobs, "--set", f"improvement.pairs={pairs}"
            usage = measurement.run_permscreen("run", config, *options)
        return usage.wall, usage.cpu

    runs = [[time_run("none"), time_run("significant")] for _ in range(REPEAT_COUNT)]
    (without, cpu_without), (with_table, cpu_with) = np.min(runs, axis=0)
    figures = without, with_table, with_table / without, cpu_with - cpu_without
    return [config.resolve().parent.name, jobs, *(f"{value:.2f}" for value in figures)]


def time_pair(cells: int) -> float:
    """CPU time for a pair at high MOI, including its part of the setup."""
    rng = np.random.default_rng(0)
    group = rng.integers(4, size=cells)
    z = rng.normal(size=(cells, 2))
    exposures = tuple(
        Exposure(str(i), np.sort(rng.choice(cells, TREATED_COUNT, replace=False))) for i in range(TARGET_COUNT)
    )
    analysis = Analysis(group, z, group, np.zeros(cells, int), exposures, np.exp(0.4 * z[:, 0]))
    genes = [Response(str(i), rng.poisson(1.0, cells).astype(float)) for i in range(GENE_COUNT)]
    start_time = process_time()
    estimator = ImprovementEstimator(analysis, Settings())
    for gene in genes:
        estimator.estimate_pairs(gene, np.arange(TARGET_COUNT))
    return (process_time() - start_time) / (TARGET_COUNT * GENE_COUNT)


@click.command()
@click.argument("configs", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--jobs", default=(1, 2), multiple=True, show_default=True)
def main(configs: tuple[Path, ...], jobs: tuple[int, ...]) -> None:
    header = ["Screen", "Jobs", "Without the table, s", "With it, s", "Ratio", "Added CPU, s"]
    measurement.print_table(header, (build_run_row(config, job_count) for config in configs for job_count in jobs))
    with threadpool_limits(1):
        time_pair(CELL_COUNTS[0])  # Loads the kernels.
        times = {cells: time_pair(cells) for cells in CELL_COUNTS}
    rows = ([f"{cells:,}", f"{1e3 * seconds:.1f}", f"{1e9 * seconds / cells:.0f}"] for cells, seconds in times.items())
    measurement.print_table(["Cells", "ms a pair", "ns a pair and cell"], rows)


if __name__ == "__main__":
    main()
