"""The target test beside Simes' test and pertpy's E-test, on a subset of a simulated screen.

    uv run python -m benchmarks.weights.e_test SCREEN_DIRECTORY PYTHON [--cells-per-target N]...

SCREEN_DIRECTORY is as for `benchmarks.weights.simulated`, and PYTHON is the interpreter of an environment that has
pertpy. The E-test holds a matrix of cell distances for every target, which limits the size of the subset.
"""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
import pandas as pd
from anndata import AnnData, read_h5ad

from benchmarks.weights.common import (
    CONTROL_LABEL,
    PLAIN_BH,
    compute_simes_p_values,
    get_tested_pairs,
    print_columns,
    read_config,
    run_screen,
)
from benchmarks.weights.simulated import evaluate_targets, read_truth

TARGET_COUNT = 100
CONTROL_CELL_COUNT = 1_000


def select_cells(adata: AnnData, cells_per_target: int) -> AnnData:
    """Return the first cells of the controls and of each of the first `TARGET_COUNT` targets."""
    labels = adata.obs["target"].astype(str)
    is_control = labels == CONTROL_LABEL
    is_selected = is_control | labels.isin(np.unique(labels[~is_control])[:TARGET_COUNT])
    limits = np.where(is_control, CONTROL_CELL_COUNT, cells_per_target)
    return adata[is_selected & (labels.groupby(labels).cumcount() < limits)].copy()


def run_e_test(adata: AnnData, python: Path) -> pd.Series:
    """Return pertpy's p-value for each target."""
    with TemporaryDirectory() as directory:
        input_path = Path(directory, "screen.h5ad")
        output_path = Path(directory, "p_values.csv")
        adata.write_h5ad(input_path)
        script = Path(__file__).with_name("pertpy_targets.py")
        subprocess.run([python, "-Wignore", script, input_path, CONTROL_LABEL, output_path], check=True)
        return pd.read_csv(output_path, index_col=0)["pvalue"].drop(CONTROL_LABEL)


@click.command()
@click.argument("screen_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("python", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--cells-per-target", "sizes", multiple=True, default=[150, 30], show_default=True)
def main(screen_directory: Path, python: Path, sizes: tuple[int, ...]) -> None:
    config = read_config(screen_directory / "config.yaml")
    adata = read_h5ad(config.pop("data")["expression"])
    truth = read_truth(screen_directory)
    for size in sizes:
        subset = select_cells(adata, size)
        p_values = {
            "Target test": run_screen(config, subset)["targets"].set_index("target")["p_value"],
            "Simes": compute_simes_p_values(get_tested_pairs(run_screen(config | PLAIN_BH, subset)["results"])),
            "E-test": run_e_test(subset, python),
        }
        metrics = {name: evaluate_targets(values, truth) for name, values in p_values.items()}
        print_columns(f"Up to {size} cells a target", metrics)


if __name__ == "__main__":
    main()
