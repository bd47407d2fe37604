"""The time and size of the report: for the demo screen, and for its tables repeated to genome scale.

uv run python -m benchmarks.report [--pairs 20000000]
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
import pandas as pd

from benchmarks import measurement
from permscreen.io.writers import write_table
from permscreen.report import write_report
from permscreen.results.records import read_record, write_record
from simulation.files import read_output

TABLE_NAMES = ("results", "hits", "improvement")
UNUSED_COLUMNS = (
    "n_comparison",
    "n_nonzero_treated",
    "mean_comparison",
    "statistic",
    "p_permutation",
    "n_permutations",
)
REPEAT_COUNT = 3


def repeat_table(table: pd.DataFrame, copy_count: int) -> pd.DataFrame:
    """Return `copy_count` copies of the rows, each with distinct target names."""
    rows = np.tile(np.arange(len(table)), copy_count)
    copies = table.drop(columns=list(UNUSED_COLUMNS), errors="ignore").take(rows).reset_index(drop=True)
    names = table["target"].cat.categories
    codes = copies["target"].cat.codes.to_numpy(np.int32)
    codes = codes + len(names) * np.repeat(np.arange(copy_count, dtype=np.int32), len(table))
    targets = [f"{name}.{copy}" if copy else name for copy in range(copy_count) for name in names]
    return copies.assign(target=pd.Categorical.from_codes(codes, pd.Index(targets)))


def measure_report(directory: Path, frames: dict[str, pd.DataFrame]) -> list[str]:
    """Return a table row with the cost of the report, from `frames` in memory and from their files."""
    record = read_record(directory / "run.json")
    in_memory, page_path = measurement.measure_call(lambda: write_report(directory, record, frames=frames))
    for name, frame in frames.items():
        write_table(frame, directory / f"{name}.tsv")
    write_record(record | {"row_counts": {name: len(frame) for name, frame in frames.items()}}, directory)
    from_files = measurement.run_permscreen("report", directory)
    row_counts = [f"{len(frames[name]):,}" for name in ("results", "hits")]
    return [*row_counts, f"{in_memory.wall:.2f} s", str(from_files), f"{page_path.stat().st_size / 1e6:.2f}"]


def time_run(config_path: Path, *, has_report: bool) -> float:
    """Return the shortest wall time of REPEAT_COUNT runs."""
    return min(
        measurement.run_permscreen("run", config_path, f"--set=report={has_report}").wall for _ in range(REPEAT_COUNT)
    )


@click.command()
@click.option("--pairs", "pair_count", default=20_000_000, show_default=True)
def main(pair_count: int) -> None:
    with TemporaryDirectory() as directory:
        config_path = Path(directory, "config.yaml")
        output_directory = Path(directory, "results")
        measurement.run_permscreen("demo", "--out", directory)
        base_seconds = time_run(config_path, has_report=False)
        added_seconds = time_run(config_path, has_report=True) - base_seconds
        print(f"The report adds {added_seconds:.2f} s to the demo run, which takes {base_seconds:.2f} s without it.\n")
        tables = {name: read_output(output_directory / f"{name}.tsv") for name in TABLE_NAMES}
        rows = (
            measure_report(output_directory, {name: repeat_table(table, count) for name, table in tables.items()})
            for count in (1, max(pair_count // len(tables["results"]), 1))
        )
        measurement.print_table(["Pairs", "Hits", "Inside `run`", "`permscreen report`, from TSV", "Page, MB"], rows)


if __name__ == "__main__":
    main()
