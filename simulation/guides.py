"""Simulated screens in which every guide has a random effect on every gene."""

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from permscreen.config import load_config
from permscreen.design.planner import build_plan
from permscreen.io.dataset import open_dataset

LABELS = {"column": "gene", "guide_column": "sgrna", "control": "safe"}
"""The `perturbations` section for `simulate_low_moi`."""


def simulate_counts(rng, log_effects, state_sd=0.15):
    """Return an AnnData of negative binomial counts, whose genes are correlated through a latent cell state."""
    cell_count, gene_count = log_effects.shape
    depth = rng.lognormal(0, 0.3, cell_count)
    state_effects = np.outer(rng.normal(size=cell_count), rng.normal(0, state_sd, gene_count))
    means = np.outer(depth, np.geomspace(12, 0.5, gene_count)) * np.exp(log_effects + state_effects)
    obs = pd.DataFrame({"n_umis": np.round(2e4 * depth)}, [f"cell{index}" for index in range(cell_count)])
    var = pd.DataFrame(index=[f"R{index}" for index in range(gene_count)])
    return anndata.AnnData(sparse.csr_matrix(rng.negative_binomial(6, 6 / (6 + means))), obs, var)


def simulate_low_moi(
    guide_sd, *, controls=8, targets=8, guides_per_target=3, cells=80, genes=60, guide_effects=0.0, seed=0, **options
):
    """Return a screen with one guide a cell, control guides first. `guide_effects` (guides, genes) is added."""
    rng = np.random.default_rng(seed)
    labels = np.array(["safe"] * controls + [f"K{index}" for index in range(targets) for _ in range(guides_per_target)])
    guides = np.repeat(np.arange(len(labels)), rng.integers(0.7 * cells, 1.3 * cells, len(labels)))
    effects = rng.normal(0, guide_sd, (len(labels), genes)) + guide_effects
    adata = simulate_counts(rng, effects[guides], **options)
    adata.obs["gene"] = labels[guides]
    adata.obs["sgrna"] = [f"sg{guide}" for guide in guides]
    return adata


def simulate_high_moi(guide_sd, *, guides=30, cells=3000, genes=50, guide_effects=0.0, seed=0):
    """Return a screen with the 0/1 matrix obsm["calls"], whose columns E0, E1, ... are each in 6% of the cells."""
    rng = np.random.default_rng(seed)
    is_carrier = rng.random((cells, guides)) < 0.06
    adata = simulate_counts(rng, is_carrier @ (rng.normal(0, guide_sd, (guides, genes)) + guide_effects))
    adata.obsm["calls"] = pd.DataFrame(is_carrier.astype(int), adata.obs_names, [f"E{i}" for i in range(guides)])
    return adata


def make_config(perturbations=LABELS, **keys):
    """Return a config with no optional outputs."""
    defaults = {"covariates": ["log(n_umis)"], "improvement": {"pairs": "none"}, "report": False}
    return defaults | {"perturbations": perturbations} | keys


def plan_screen(adata, perturbations=LABELS, *, negative_controls=False, **keys):
    config = load_config(make_config(perturbations, **keys))
    return build_plan(config, open_dataset(config.data, adata), negative_controls)


def get_exposures(plan):
    """Return the exposures of all subsets, by name."""
    return {exposure.name: exposure for subset in plan.subsets for exposure in subset.analysis.exposures}
