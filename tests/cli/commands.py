"""A small simulated screen, and functions that run commands on it and read their tables."""

import sys

import numpy as np
import pandas as pd
import yaml
from anndata import AnnData
from click.testing import CliRunner
from scipy import sparse

from permscreen.cli import main

PROGRAM = [sys.executable, "-m", "permscreen"]
TARGET_COUNT = 8
GENE_COUNT = 30
KNOCKDOWN_PAIRS = {(f"G{i}", f"G{i}") for i in range(TARGET_COUNT)}
UPREGULATED_PAIRS = {("G0", "G20"), ("G1", "G21"), ("G2", "G22")}
CONFIG = {
    "data": {"expression": "screen.h5ad"},
    "perturbations": {"column": "target", "guide_column": "guide", "control": "NT"},
    "covariates": ["batch", "log(n_umis)"],
    "positive_controls": "own_gene",
    "report": False,
}


def simulate_small_screen():
    """Each target lowers its own gene four-fold, three double another, and the last gene has no counts."""
    rng = np.random.default_rng(1)
    genes = [f"G{i}" for i in range(GENE_COUNT)]
    guide = rng.integers(2 * TARGET_COUNT + 12, size=1_400)
    target = np.array([*genes[:TARGET_COUNT], "NT"])[np.minimum(guide // 2, TARGET_COUNT)]
    depth = rng.lognormal(0, 0.3, len(guide))
    mean = depth[:, None] * np.r_[rng.uniform(2, 6, GENE_COUNT - 1), 0]
    for pairs, fold in ((KNOCKDOWN_PAIRS, 0.25), (UPREGULATED_PAIRS, 2)):
        for name, gene in pairs:
            mean[target == name, genes.index(gene)] *= fold
    obs = {"target": target, "guide": [f"g{i}" for i in guide], "batch": rng.choice(["a", "b"], len(guide))}
    obs = pd.DataFrame(obs | {"n_umis": (5_000 * depth).astype(int)}, [f"c{i}" for i in range(len(guide))])
    return AnnData(sparse.csr_matrix(rng.negative_binomial(5, 5 / (5 + mean))), obs, pd.DataFrame(index=genes))


def write_screen(directory):
    simulate_small_screen().write_h5ad(directory / "screen.h5ad")
    (directory / "config.yaml").write_text(yaml.safe_dump(CONFIG))
    return directory / "config.yaml"


def invoke_cli(*arguments, status=0):
    result = CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def read_table_bytes(directory):
    contents = {path.name: path.read_bytes() for path in directory.glob("*.tsv")}
    assert contents
    return contents


def read_table(path):
    return pd.read_csv(path, sep="\t")
