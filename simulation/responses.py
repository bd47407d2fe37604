"""Simulated screens with cell states, and with correlated gene sets."""

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

STATE_SHARES = {"resting": 0.6, "cycling": 0.3, "stressed": 0.09, "rare": 0.01}
SET_SIZE = 20


def simulate_states(rng, labels, log_odds):
    """Return an AnnData whose `state` follows STATE_SHARES, with `log_odds` (cells, states) added to their logs."""
    states = np.argmax(np.log(list(STATE_SHARES.values())) + log_odds + rng.gumbel(size=log_odds.shape), axis=1)
    obs = pd.DataFrame(
        {
            "gene": labels,
            "state": pd.Categorical(np.array(list(STATE_SHARES))[states]),
            "n_umis": np.round(rng.lognormal(9, 0.3, len(labels))),
        },
        [f"cell{index}" for index in range(len(labels))],
    )
    return anndata.AnnData(sparse.csr_matrix(rng.poisson(1, (len(labels), 3))), obs)


def simulate_cell_states(seed, *, targets=4, cells=200, controls=1000, effect=0.0):
    """Return a screen in two batches of different composition. `effect` is K0's log odds ratio of `cycling`."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(["safe", *(f"K{index}" for index in range(targets))], [controls] + [cells] * targets)
    batch = rng.random(len(labels)) < np.where(labels == "safe", 0.3, 0.6)
    log_odds = np.zeros((len(labels), len(STATE_SHARES)))
    log_odds[:, 1] = 0.7 * batch + effect * (labels == "K0")
    adata = simulate_states(rng, labels, log_odds)
    adata.obs["batch"] = np.where(batch, "b1", "b0")
    return adata


def simulate_well_states(seed, *, targets=4, wells=4, controls=12, effect=0.0):
    """Return wells of 20 to 300 cells, whose log odds vary with an SD of 0.3. `effect` is as for cells."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(["safe", *(f"K{index}" for index in range(targets))], [controls] + [wells] * targets)
    log_odds = rng.normal(0, 0.3, (len(labels), len(STATE_SHARES)))
    log_odds[:, 1] += effect * (labels == "K0")
    cell_wells = np.repeat(
        np.arange(len(labels)), np.exp(rng.uniform(np.log(20), np.log(300), len(labels))).astype(int)
    )
    adata = simulate_states(rng, labels[cell_wells], log_odds[cell_wells])
    adata.obs["well"] = [f"w{well}" for well in cell_wells]
    return adata


def simulate_pathways(
    seed,
    *,
    sets=6,
    targets=4,
    guides=2,
    controls=10,
    cells=50,
    means=(0.05, 5.0),
    gene_sd=0.0,
    pathway_sd=0.0,
    effect=0.0,
    knockdown=0.0,
):
    """Return a screen with `cells` cells a guide, whose genes share a latent factor within each block of SET_SIZE.

    Each guide shifts each gene with an SD of `gene_sd`, and each block as a whole with one of `pathway_sd`. The target
    G0 changes block 1 by the natural log fold change `effect`, and its own gene, in block 0, by `knockdown`.
    """
    rng = np.random.default_rng(seed)
    labels = np.repeat(["safe", "G0", *(f"K{index}" for index in range(1, targets))], [controls] + [guides] * targets)
    blocks = np.repeat(np.arange(sets), SET_SIZE)
    guide_effects = rng.normal(0, gene_sd, (len(labels), len(blocks)))
    guide_effects += rng.normal(0, pathway_sd, (len(labels), sets))[:, blocks]
    guide_effects[labels == "G0"] += effect * (blocks == 1)
    guide_effects[labels == "G0", 0] += knockdown
    cell_guides = np.repeat(np.arange(len(labels)), cells)
    depth = rng.lognormal(0, 0.3, len(cell_guides))
    factors = rng.normal(0, 0.3, (len(cell_guides), sets))
    gene_means = np.tile(np.geomspace(*means[::-1], SET_SIZE), sets)
    expected = np.outer(depth, gene_means) * np.exp(guide_effects[cell_guides] + factors[:, blocks])
    obs = pd.DataFrame(
        {
            "gene": labels[cell_guides],
            "sgrna": [f"sg{guide}" for guide in cell_guides],
            "n_umis": np.round(2e4 * depth),
        },
        [f"cell{index}" for index in range(len(cell_guides))],
    )
    genes = range(len(blocks))
    var = pd.DataFrame({"symbol": [f"G{gene}" for gene in genes]}, [f"ENSG{gene:011}" for gene in genes])
    return anndata.AnnData(sparse.csr_matrix(rng.negative_binomial(8, 8 / (8 + expected))), obs, var)


def write_pathways(path, sets=6):
    """Write the blocks of `simulate_pathways` as a GMT file, and return its path."""
    genes = np.arange(sets * SET_SIZE).reshape(sets, SET_SIZE)
    path.write_text("".join("\t".join([f"P{i}", "na", *(f"G{g}" for g in genes[i])]) + "\n" for i in range(sets)))
    return path
