"""Simulated counts with known effects, and their results under default settings."""

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

import permscreen

LABEL_FORM = {"column": "target", "control": "NT"}
MATRIX_FORM = {"matrix": "obsm/targets", "names": "uns/names", "moi": "high"}


def simulate_screen(rng, log_effects, depth=None, mean_range=(0.8, 15), **obs):
    """Return negative binomial counts of the shape of `log_effects`, with the genes g0, g1, ..."""
    cell_count, gene_count = log_effects.shape
    depth = rng.lognormal(0, 0.3, cell_count) if depth is None else depth
    gene_means = rng.permutation(np.geomspace(*mean_range, gene_count))
    counts = rng.negative_binomial(6, 6 / (6 + depth[:, None] * gene_means * np.exp(log_effects)))
    return ad.AnnData(
        sparse.csr_matrix(counts),
        pd.DataFrame(obs, index=[f"c{index}" for index in range(cell_count)]),
        pd.DataFrame(index=[f"g{index}" for index in range(gene_count)]),
    )


def simulate_high_moi_screen(rng, is_carrier, log_effects, **obs):
    """Return a screen with the targets t000, t001, ... and a library size that no effect changes."""
    depth = rng.lognormal(0, 0.3, len(is_carrier))
    adata = simulate_screen(rng, log_effects, depth, mean_range=(4, 15), n_umis=np.round(9000 * depth), **obs)
    adata.obsm["targets"] = sparse.csr_matrix(is_carrier.astype(np.int8))
    adata.uns["names"] = np.array([f"t{index:03}" for index in range(is_carrier.shape[1])])
    return adata


def compute_results(adata=None, **config):
    """Return the results table of a run that writes no file."""
    minimal_output = {"report": False, "improvement": {"pairs": "none"}}
    return permscreen.run(minimal_output | config, adata, jobs=1, write=False)["results"]


def compute_statistics(adata=None, **config):
    """Return the approximately standard normal statistics of a run, as a targets x responses table."""
    results = compute_results(adata, resampling={"method": "asymptotic"}, **config)
    return results.astype({"target": str, "response": str}).pivot(
        index="target", columns="response", values="statistic"
    )
