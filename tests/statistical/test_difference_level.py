"""Contrasts and interactions hold their level and find planted effects. `benchmarks.differences` is the long run."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse, stats

import permscreen
from simulation.differences import SCENARIOS, measure_scenario

GENE_COUNT = 600
FALSE_ALARM_RATE = 0.001


def compute_max_rate(pair_count, level=0.05):
    return stats.binom.isf(FALSE_ALARM_RATE, pair_count, level) / pair_count


@pytest.mark.parametrize(
    ("name", "table_name", "min_power"),
    [
        ("40 cells, mean 0.1", "interactions", 0),
        ("Confounded by batch and depth", "contrasts", 0.9),
        ("8 donors, paired", "contrasts", 0.4),
    ],
)
def test_level_power_and_coverage(name, table_name, min_power):
    rates = measure_scenario(SCENARIOS[name], table_name, GENE_COUNT, seed=100)
    assert rates["tested"] > 0.8
    assert 0.01 < rates["p <= 0.05"] <= compute_max_rate(int(0.9 * GENE_COUNT * rates["tested"]))
    assert rates["power"] > min_power
    assert rates["coverage"] >= 1 - compute_max_rate(GENE_COUNT)


def test_contrast_allows_for_guide_effects_in_one_level():
    rng = np.random.default_rng(0)
    guide = rng.integers(32, size=6_400)
    level = rng.integers(2, size=len(guide))
    counts = rng.poisson(20 * np.exp(rng.normal(0, 0.1, (32, 2, 60))[guide, level]))
    obs = {
        "target": np.where(guide < 16, "NT", np.char.add("T", (guide // 2).astype(str))),
        "guide": guide.astype(str),
        "level": np.array(["a", "b"])[level],
    }
    adata = AnnData(sparse.csr_matrix(counts), pd.DataFrame(obs, np.arange(len(guide)).astype(str)))
    config = {"contrast": {"column": "level", "levels": ["a", "b"]}, "covariates": "none", "target_test": False}

    def compute_rejection_rate(guide_variation):
        perturbations = {"column": "target", "guide_column": "guide", "guide_variation": guide_variation}
        options = config | {"perturbations": perturbations, "improvement": {"pairs": "none"}}
        return np.mean(permscreen.run(options, adata, jobs=1, write=False)["contrasts"]["p_value"] <= 0.05)

    assert compute_rejection_rate("none") > 0.3
    assert 0.01 < compute_rejection_rate("auto") <= compute_max_rate(8 * 60)


def test_interactions_hold_level_at_high_moi():
    """Deeper cells have more guides, so cells with two targets are the deepest."""
    rng = np.random.default_rng(0)
    depth = rng.lognormal(0, 0.4, 3_000)
    calls = rng.random((len(depth), 8)) < 0.1 * depth[:, None]
    means = depth[:, None] * np.exp(calls @ rng.normal(0, 0.7, (8, 60)))
    obs = pd.DataFrame({"n_umis": np.round(10**5 * depth)}, np.arange(len(depth)).astype(str))
    adata = AnnData(sparse.csr_matrix(rng.negative_binomial(3, 3 / (3 + means))), obs)
    adata.obsm["calls"] = calls.astype(np.int8)
    adata.uns["names"] = np.array(list("ABCDEFGH"))
    config = {
        "data": {"normalization": "none"},
        "perturbations": {"matrix": "obsm/calls", "names": "uns/names", "moi": "high", "guide_variation": "none"},
        "interactions": "all",
        "improvement": {"pairs": "none"},
    }
    real = permscreen.run(config, adata, jobs=1, write=False)["interactions"]
    null = permscreen.calibrate(config, adata, jobs=1, write=False)["calibration_interactions"]
    for table in (real, null):
        assert table["p_value"].count() == 28 * 60
        assert 0.02 < np.mean(table["p_value"] <= 0.05) <= compute_max_rate(len(table))
