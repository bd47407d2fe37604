"""Simulated 2 x 2 designs. Every gene has main effects, and the last tenth also has an interaction."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

import permscreen

ALTERNATIVE_FRACTION = 0.1
INTERACTION_LOG2 = 1.0
BATCH_COUNT = 3
MEDIAN_LIBRARY_SIZE = 10**7
"""Above the total of the simulated genes, so that their effects do not change it."""
LATENT_FACTOR_COUNT = 10


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """A 2 x 2 design. `sizes` and `dispersions` are for the groups: neither factor, the first, the second, both."""

    sizes: tuple[int, int, int, int] = (500, 100, 100, 40)
    mean: float = 1.0
    dispersions: tuple[float, float, float, float] = (0.3, 0.3, 0.3, 0.3)
    main_effect_sd: float = 0.7
    latent_sd: float = 0.0
    """Of a lognormal factor that genes share, which makes them correlated and heavy-tailed."""
    cells_per_sample: int = 1
    """Above 1, `sizes` count samples of about this many cells, and `dispersions` are those between samples."""
    is_paired: bool = False
    """Whether sample i of every group comes from donor i."""
    is_confounded: bool = False
    """Whether the group with both factors is deeper, and mostly in one batch."""


SCENARIOS = {
    "40 cells, mean 1": Scenario(),
    "40 cells, mean 0.1": Scenario(mean=0.1),
    "40 cells, mean 0.03": Scenario(mean=0.03),
    "40 cells, mean 20": Scenario(mean=20),
    "10 cells, mean 1": Scenario(sizes=(500, 30, 30, 10)),
    "200 cells, mean 0.3": Scenario(sizes=(500, 200, 200, 200), mean=0.3),
    "No main effects": Scenario(main_effect_sd=0),
    "Main effects of SD 1.5": Scenario(main_effect_sd=1.5),
    "Dispersion 3": Scenario(dispersions=(3, 3, 3, 3)),
    "Dispersion 0.2 in controls, 2 in the smallest group": Scenario(mean=5, dispersions=(0.2, 0.7, 0.7, 2)),
    "Correlated genes": Scenario(mean=3, latent_sd=0.6),
    "Confounded by batch and depth": Scenario(sizes=(400, 150, 150, 150), mean=5, is_confounded=True),
    "3 samples a group": Scenario(sizes=(3, 3, 3, 3), dispersions=(0.05,) * 4, cells_per_sample=30),
    "8 samples and 32 controls": Scenario(sizes=(32, 8, 32, 8), dispersions=(0.05,) * 4, cells_per_sample=12),
    "8 donors, paired": Scenario(sizes=(8, 8, 8, 8), dispersions=(0.05,) * 4, cells_per_sample=20, is_paired=True),
}


def simulate_screen(scenario: Scenario, effects: np.ndarray, seed: int) -> AnnData:
    """Return a screen whose genes have the log2 interactions `effects`.

    The column `label` has the groups as two targets, and `target` and `condition` have them as a target in two levels.
    """
    rng = np.random.default_rng(seed)
    gene_count = len(effects)
    group = np.repeat(np.arange(4), scenario.sizes)
    donor = np.concatenate([np.arange(size) for size in scenario.sizes])
    is_shifted = scenario.is_confounded & (group == 3)
    batch = rng.integers(BATCH_COUNT, size=len(group)) * ~(is_shifted & (rng.random(len(group)) < 0.6))
    batch *= scenario.cells_per_sample == 1
    first, second = rng.normal(0, scenario.main_effect_sd, (2, gene_count))
    log_means = np.array([0 * first, first, second, first + second + np.log(2) * effects])[group]
    log_means += rng.normal(0, 0.3, (BATCH_COUNT, gene_count))[batch]
    latent = rng.normal(0, scenario.latent_sd, (len(group), LATENT_FACTOR_COUNT * max(gene_count // 100, 1)))
    log_means += latent[:, np.arange(gene_count) % latent.shape[1]]
    if scenario.is_paired:
        log_means += rng.normal(0, 0.5, (donor.max() + 1, gene_count))[donor]
    dispersion = np.array(scenario.dispersions)[group, None]
    rates = scenario.mean * np.exp(log_means) * rng.gamma(1 / dispersion, dispersion, log_means.shape)

    cell_counts = np.ones(len(group), int)
    if scenario.cells_per_sample > 1:
        cell_counts = 10 + rng.geometric(1 / (scenario.cells_per_sample - 10), len(group))
    sample = np.repeat(np.arange(len(group)), cell_counts)
    depth = rng.lognormal(0.3 * is_shifted[sample], 0.3)
    obs = pd.DataFrame(
        {
            "label": np.array(["NT", "A", "B", "A+B"])[group[sample]],
            "target": np.array(["NT", "A"])[group[sample] % 2],
            "condition": np.array(["rest", "active"])[group[sample] // 2],
            "batch": batch[sample].astype(str),
            "donor": (donor if scenario.is_paired else np.arange(len(group)))[sample].astype(str),
            "n_umis": np.round(MEDIAN_LIBRARY_SIZE * depth),
        },
        index=[f"cell{index}" for index in range(len(sample))],
    )
    counts = sparse.csr_matrix(rng.poisson(rates[sample] * depth[:, None]).astype(np.int32))
    return AnnData(counts, obs, pd.DataFrame(index=[f"gene{index}" for index in range(gene_count)]))


def create_config(scenario: Scenario, table_name: str) -> dict[str, Any]:
    """Return the config that gives the table `contrasts` or `interactions` for a screen of `scenario`."""
    column = "target" if table_name == "contrasts" else "label"
    config: dict[str, Any] = {
        "data": {"normalization": "none"},
        "perturbations": {"column": column, "control": "NT"},
        "pairs": {"targets": ["A"]},
        "covariates": ["batch", "log(n_umis)"],
        "improvement": {"pairs": "none"},
        "target_test": False,
        "report": False,
    }
    if scenario.cells_per_sample > 1:
        config["perturbations"]["unit"] = ["donor", column]
        config["covariates"] = ["log(n_umis)"]
    if table_name == "contrasts":
        return config | {"contrast": {"column": "condition", "levels": ["active", "rest"]}}
    return config | {"interactions": [["A", "B"]]}


def measure_scenario(scenario: Scenario, table_name: str, gene_count: int, seed: int) -> dict[str, float]:
    """Return the fraction of null pairs that is tested, their rejection rates, the power and the coverage."""
    is_null = np.arange(gene_count) < (1 - ALTERNATIVE_FRACTION) * gene_count
    effects = np.where(is_null, 0, INTERACTION_LOG2 * (-1.0) ** np.arange(gene_count))
    adata = simulate_screen(scenario, effects, seed)
    table = permscreen.run(create_config(scenario, table_name), adata, jobs=1, write=False)[table_name]
    is_tested = (table["status"] == "tested").to_numpy()
    p_values = table["p_value"].to_numpy()
    is_covered = (table["log2_fold_change_low"] <= effects) & (effects <= table["log2_fold_change_high"])
    return {
        "tested": is_tested[is_null].mean(),
        **{f"p <= {level}": np.mean(p_values[is_null & is_tested] <= level) for level in (0.05, 0.01, 0.001)},
        "power": np.mean(p_values[~is_null] <= 0.05),
        "coverage": is_covered[is_tested].mean(),
    }
