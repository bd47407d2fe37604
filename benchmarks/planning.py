"""The cost of planning, up to the largest public screen; and the accuracy of the estimate from `permscreen check`."""

import json
import tracemalloc
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata as ad
import click
import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks.measurement import measure_call, print_table, run_permscreen
from permscreen.config import load_config
from permscreen.design.planner import build_plan
from permscreen.io.dataset import open_dataset

SHAPES = [
    # targets, genes, control cells, batches, pairs from a file
    (100, 500, 4_000, 4, True),
    (4_000, 500, 4_000, 4, True),
    (9_866, 8_248, 75_000, 270, False),
]
CELLS_PER_TARGET = 200


def make_empty_screen(target_count: int, gene_count: int, control_count: int, batch_count: int) -> ad.AnnData:
    rng = np.random.default_rng(0)
    codes = rng.permutation(
        np.r_[np.zeros(control_count, int), np.repeat(np.arange(target_count) + 1, CELLS_PER_TARGET)]
    )
    obs = pd.DataFrame(
        {
            "target": pd.Categorical.from_codes(codes, ["non-targeting", *(f"G{i}" for i in range(target_count))]),
            "gem_group": rng.integers(batch_count, size=len(codes)),
            "n_umis": rng.integers(2_000, 30_000, len(codes)),
            "n_genes": rng.integers(1_000, 6_000, len(codes)),
        },
        np.arange(len(codes)).astype(str),
    )
    var = pd.DataFrame(index=[f"G{i}" for i in range(gene_count)])
    return ad.AnnData(sparse.csr_matrix((len(codes), gene_count), dtype=np.int32), obs, var)


def measure_planning(
    target_count: int, gene_count: int, control_count: int, batch_count: int, from_file: bool
) -> list[str]:
    adata = make_empty_screen(target_count, gene_count, control_count, batch_count)
    with TemporaryDirectory() as directory:
        pairs = Path(directory, "pairs.csv")
        if from_file:
            names = [adata.obs["target"].cat.categories[1:], adata.var_names]
            pd.MultiIndex.from_product(names, names=["target", "gene"]).to_frame().to_csv(pairs, index=False)
        perturbations = {"column": "target", "control": "non-targeting"}
        config = load_config({"perturbations": perturbations, "pairs": pairs if from_file else "all"})
        dataset = open_dataset(config.data, adata)
        usage, count = measure_call(lambda: len(build_plan(config, dataset).pairs))
        tracemalloc.start()
        build_plan(config, dataset)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    source = "a CSV" if from_file else "`all`"
    return [f"{adata.n_obs:,}", f"{count:,}", source, f"{usage.cpu:.2f}", f"{peak / 1e6:,.0f}"]


def compare_estimate_with_run(config: Path, jobs: int) -> list[object]:
    with TemporaryDirectory() as output_directory:
        run_permscreen("check", config, "--jobs", jobs, "--out", output_directory)
        expected = json.loads(Path(output_directory, "check.json").read_text())["estimate"]
        usage = run_permscreen("run", config, "--jobs", jobs, "--out", output_directory)
    seconds = [f"{expected['seconds']:.1f}", f"{usage.wall:.1f}", f"{expected['seconds'] / usage.wall:.2f}"]
    return [config, *seconds, f"{expected['memory'] / 1e6:,.0f}", f"{usage.peak / 1e6:,.0f}"]


@click.command()
@click.argument("configs", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--jobs", default=1)
def main(configs: tuple[Path, ...], jobs: int) -> None:
    """Time planning alone, or compare the estimate of each of CONFIGS with its run."""
    if configs:
        header = ["Config", "Expected s", "Actual s", "Ratio", "Expected MB", "Peak MB"]
        print_table(header, (compare_estimate_with_run(config, jobs) for config in configs))
    else:
        print_table(
            ["Cells", "Pairs", "From", "CPU s", "Peak MB of arrays"], (measure_planning(*shape) for shape in SHAPES)
        )


if __name__ == "__main__":
    main()
