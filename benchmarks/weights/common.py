"""Running a screen in process, and summarizing its tables."""

import os
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from anndata import AnnData
from scipy.stats import false_discovery_control

import permscreen
from benchmarks.measurement import print_table
from permscreen.config import load_config
from permscreen.pipeline.api import Tables

SHARED_DIRECTORY = Path(__file__).parents[3] / "shared"
FDR = 0.1
PAIR_COLUMNS = ["target", "response"]
CONTROL_LABEL = "non-targeting"
PERTURBATIONS = {"column": "target", "guide_column": "guide", "control": CONTROL_LABEL}
COVARIATES = {
    "papalexi2021": ["replicate", "log(n_umis)", "log(n_genes)", "p_mito"],
    "replogle2022": ["batch", "log(n_umis)"],
}
PLAIN_BH = {"multiple_testing": {"weights": "none"}, "target_test": False}


def read_config(path: Path) -> dict[str, Any]:
    """Return the keys that the YAML file `path` sets, with absolute paths."""
    return load_config(path).model_dump(exclude_unset=True)


def run_screen(config: Mapping[str, Any], adata: AnnData | None = None) -> Tables:
    """Run `config` on one core, with no improvement table, report or files."""
    overrides = {"fdr": FDR, "improvement": {"pairs": "none"}, "report": False}
    return permscreen.run({**config, **overrides}, adata, jobs=1, write=False)


def get_tested_pairs(results: pd.DataFrame) -> pd.DataFrame:
    """Return the tested rows of a results table, indexed by `PAIR_COLUMNS`."""
    tested = results[results["status"] == "tested"]
    return tested.astype(dict.fromkeys(PAIR_COLUMNS, str)).set_index(PAIR_COLUMNS)


def apply_bh(p_values: pd.Series) -> pd.Series:
    """Return which of `p_values` unweighted BH rejects at `FDR`."""
    return pd.Series(false_discovery_control(p_values) <= FDR, p_values.index)


def compute_simes_p_values(pairs: pd.DataFrame) -> pd.Series:
    """Return the Simes p-value of each target, which is the smallest BH q-value of its pairs."""
    return pairs["p_value"].groupby("target").agg(lambda p_values: false_discovery_control(p_values).min())


def compute_fdp(is_hit: pd.Series, is_true: pd.Series) -> float:
    """Return the false discovery proportion in percent, which is 0 without a hit."""
    return 100 * (is_hit & ~is_true).sum() / max(is_hit.sum(), 1)


def format_means(replicates: Iterable[Mapping[str, float]]) -> dict[str, str]:
    """Return the mean and standard error of each metric. A metric that is NaN in all replicates is empty."""
    return {
        str(name): f"{values.mean():.2f} ± {values.sem():.2f}" if values.count() else ""
        for name, values in pd.DataFrame(replicates).items()
    }


def run_baseline(executable: Path, config_path: Path, seed: int = 0) -> pd.DataFrame:
    """Return the tested pairs of a run of `config_path` by the `permscreen` command of another version."""
    overrides = [f"--set={item}" for item in (f"fdr={FDR}", f"seed={seed}", "improvement.pairs=none", "report=false")]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "NUMBA"))}
    with TemporaryDirectory() as output_directory:
        command = [executable, "run", config_path, "--out", output_directory, "--jobs=1", "--quiet", *overrides]
        subprocess.run(command, check=True, env=environment, stdout=subprocess.DEVNULL)
        return get_tested_pairs(pd.read_csv(Path(output_directory, "results.tsv"), sep="\t"))


def print_columns(title: str, columns: Mapping[str, Mapping[str, object]]) -> None:
    """Print a Markdown table with a column for each entry of `columns`, and a row for each metric."""
    table = pd.DataFrame(columns, dtype=object).fillna("")
    table = table.map(lambda value: round(value, 2) if isinstance(value, float) else value)
    print_table([title, *table], table.itertuples())
