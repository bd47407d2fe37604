"""Simulated low-MOI screens of any shape, for the benchmarks of time and memory."""

import re
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import yaml


@dataclass(frozen=True)
class Shape:
    """Every target is tested against every gene. The defaults are those of the low-MOI workload."""

    targets: int = 100
    genes: int = 500
    controls: int = 4_000
    cells_per_target: int = 240
    batches: int = 4
    numeric_covariates: int = 2
    means: tuple[float, float] = (0.03, 30)
    effect_fraction: float = 0.02
    """The fraction of pairs with an effect."""

    @property
    def pairs(self) -> int:
        return self.targets * self.genes

    @property
    def cells(self) -> int:
        return self.controls + self.targets * self.cells_per_target

    @property
    def name(self) -> str:
        return "-".join(re.findall(r"[\d.]+", str(astuple(self))))

    def with_genes(self, genes: int) -> Shape:
        return replace(self, genes=genes)

    @property
    def config(self) -> dict:
        numeric = ["log(n_umis)", "log(n_genes)", *(f"z{i}" for i in range(self.numeric_covariates))]
        return {
            "data": {"expression": "screen.h5ad"},
            "perturbations": {"column": "target", "control": "control"},
            "covariates": ["batch"] * (self.batches > 1) + numeric[: self.numeric_covariates],
        }


def simulate_screen(shape: Shape):
    """Return an AnnData of negative binomial counts."""
    import numpy as np  # here, so that a process that only measures others stays small
    import pandas as pd
    from anndata import AnnData
    from scipy import sparse

    rng = np.random.default_rng(1)
    n = shape.cells
    sizes = [shape.controls] + [shape.cells_per_target] * shape.targets
    target = rng.permutation(np.repeat(range(len(sizes)), sizes))
    batch = rng.integers(shape.batches, size=n)
    depth = rng.normal(0, 0.4, n)
    sign = rng.choice(
        [0, -1, 1],
        (len(sizes), shape.genes),
        p=[1 - shape.effect_fraction, 0.7 * shape.effect_fraction, 0.3 * shape.effect_fraction],
    )
    effect = sign * rng.uniform(0.2, 1.2, sign.shape)
    effect[0] = 0
    # The midpoints of equal intervals, so that a slice of few genes has the same spread as one of many.
    midpoints = np.linspace(*np.log(shape.means), 2 * shape.genes + 1)[1::2]
    log_mean = rng.permutation(midpoints) + rng.normal(0, 0.2, (shape.batches, shape.genes))
    size = np.exp(rng.uniform(*np.log([0.5, 20]), shape.genes))
    blocks = []
    for rows in np.array_split(np.arange(n), n * shape.genes // 2_000_000 + 1):
        mean = np.exp(log_mean[batch[rows]] + depth[rows, None] + effect[target[rows]])
        blocks.append(sparse.csr_matrix(rng.negative_binomial(size, size / (size + mean)).astype(np.int32)))
    obs = {
        "target": pd.Categorical.from_codes(target, ["control", *(f"T{i}" for i in range(shape.targets))]),
        "batch": pd.Categorical.from_codes(batch, [f"b{i}" for i in range(shape.batches)]),
        "n_umis": (12_000 * np.exp(depth)).astype(int),
        "n_genes": (3_000 * np.exp(rng.normal(0.6 * depth, 0.05))).astype(int),
    } | {f"z{i}": rng.normal(size=n) for i in range(shape.numeric_covariates - 2)}
    cells = [f"c{i}" for i in range(n)]
    genes = [f"G{i}" for i in range(shape.genes)]
    return AnnData(sparse.vstack(blocks), pd.DataFrame(obs, cells), pd.DataFrame(index=genes))


def write_screen(shape: Shape, directory: Path) -> None:
    """Write `screen.h5ad` and, last, `config.yaml`."""
    directory.mkdir(parents=True, exist_ok=True)
    simulate_screen(shape).write_h5ad(directory / "screen.h5ad")
    (directory / "config.yaml").write_text(yaml.safe_dump(shape.config))
