"""Simulated null screens that make other tests liberal, and the rejection rates on them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse, stats

import permscreen

LEVELS = (0.05, 0.01, 0.002)
DRAW_COUNT = 999  # so that each level is a p-value that two tails can give
CONTROL_COUNT = 2000
TARGET_COUNT = 20
"""Null targets. There are several, as a sparse gene's p-value depends strongly on which cells are treated."""
DEPTH_SD = 0.5
NO_STRATA = {"resampling": {"strata": "none"}}


@dataclass(frozen=True)
class Case:
    """Null targets against controls, in two batches. Counts are negative binomial, in proportion to depth."""

    mean: float = 0.02
    treated: int = 60
    dispersion: float = 0.5
    second_batch_fraction: float = 0.5
    """The fraction of treated cells in the second batch. For all other cells it is 0.5."""
    second_batch_fold: float = 1.0
    never_treated_fraction: float = 0.0
    """The fraction of cells, those of lowest depth, that is never treated."""
    depth_scale: float = 1.0
    depth_shift: float = 0.0
    """The treated cells' log depth, against the others'."""
    other_cell_count: int = 0
    other_fold: float = 1.0
    """The cells of other targets, and what those do to every gene."""
    config: Mapping[str, Any] = field(default_factory=dict)
    unprotected_config: Mapping[str, Any] = field(default_factory=lambda: NO_STRATA)
    """Turns off what protects the test in this case."""


ASYMPTOTIC = {"resampling": {"method": "asymptotic"}, "test": {"studentize": "information"}}
CASES = {
    "Sparse genes": Case(unprotected_config=ASYMPTOTIC),
    "Wrong dispersion": Case(
        mean=5, dispersion=2, config={"test": {"dispersion": 0.01}}, unprotected_config=ASYMPTOTIC
    ),
    "Confounded batch": Case(mean=0.04, treated=160, second_batch_fraction=0.95, second_batch_fold=0.25),
    "Shallow cells never treated": Case(never_treated_fraction=0.3),
    "Narrow depth": Case(depth_scale=0.7),
    "Other targets move the gene": Case(
        mean=1,
        depth_shift=-0.4,
        other_cell_count=12_000,
        other_fold=8,
        unprotected_config=NO_STRATA | {"test": {"null_fit": "gene"}},
    ),
}


def simulate_null_screen(case: Case, genes: int, seed: int) -> ad.AnnData:
    rng = np.random.default_rng(seed)
    names = ["control", "other", *(f"null{number}" for number in range(TARGET_COUNT))]
    label = np.repeat(names, [CONTROL_COUNT, case.other_cell_count, *[case.treated] * TARGET_COUNT])
    treated = np.char.startswith(label, "null")
    batch = rng.random(len(label)) < np.where(treated, case.second_batch_fraction, 0.5)
    depth = stats.norm.ppf(rng.uniform(case.never_treated_fraction * treated, 1)) * DEPTH_SD
    depth[treated] = depth[treated] * case.depth_scale + case.depth_shift
    mean = case.mean * np.exp(depth) * case.second_batch_fold**batch * case.other_fold ** (label == "other")
    size = 1 / case.dispersion
    counts = rng.negative_binomial(size, size / (size + mean[:, None]), (len(label), genes)).astype(np.int32)
    obs = pd.DataFrame({"target": label, "batch": np.where(batch, "b", "a"), "n_umis": np.round(8000 * np.exp(depth))})
    return ad.AnnData(sparse.csr_matrix(counts), obs.set_axis(obs.index.astype(str)))


def compute_null_p_values(adata: ad.AnnData, seed: int, *changes: Mapping[str, Any]) -> np.ndarray:
    """Return the null targets' p-values from a fixed number of draws, as adaptive stopping censors small ones."""
    config: dict[str, Any] = {
        "perturbations": {"column": "target", "control": "control"},
        "pairs": {"targets": ["null*"]},
        "covariates": ["batch", "log(n_umis)"],
        "resampling": {"method": "fixed", "max_permutations": DRAW_COUNT},
        "improvement": {"pairs": "none"},
    }
    for change in changes:
        config |= {section: config.get(section, {}) | options for section, options in change.items()}
    with TemporaryDirectory() as output_directory:
        results = permscreen.run(config | {"seed": seed, "report": False, "output": output_directory}, adata, jobs=1)[
            "results"
        ]
    return results.query("status == 'tested'")["p_value"].to_numpy()


def compute_rejection_rates(case: Case, screens: int, genes: int) -> np.ndarray:
    """Return the fraction of tested pairs with p at most each level, of shape (screens, 2 configs, `LEVELS`)."""
    rates = np.empty((screens, 2, len(LEVELS)))
    for seed in range(screens):
        adata = simulate_null_screen(case, genes, seed)
        for column, change in enumerate(({}, case.unprotected_config)):
            rates[seed, column] = np.mean(
                compute_null_p_values(adata, seed, case.config, change)[:, None] <= LEVELS, axis=0
            )
    return rates
