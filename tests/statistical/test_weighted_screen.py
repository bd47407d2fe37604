"""Weighted BH and the target test, through whole runs of a simulated screen."""

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy.stats import false_discovery_control

import permscreen
from simulation.guides import make_config, simulate_low_moi
from tests.cli.commands import invoke_cli, read_table_bytes

CONTROL_GUIDE_COUNT = 12
TARGET_COUNT = 16
GUIDES_PER_TARGET = 2
GENE_COUNT = 60
ACTIVE_TARGETS = ["K0", "K1", "K2", "K3"]
PROGRAM = np.resize([0.3, 0, 0, -0.3, 0, 0], GENE_COUNT)
FDR = 0.1


@pytest.fixture(scope="module")
def screen():
    effects = np.zeros((CONTROL_GUIDE_COUNT + TARGET_COUNT * GUIDES_PER_TARGET, GENE_COUNT))
    effects[CONTROL_GUIDE_COUNT : CONTROL_GUIDE_COUNT + len(ACTIVE_TARGETS) * GUIDES_PER_TARGET] = PROGRAM
    return simulate_screen(guide_effects=effects)


@pytest.fixture(scope="module")
def weighted_tables(screen):
    return run_screen(screen)


@pytest.fixture(scope="module")
def plain_results(screen):
    return run_screen(screen, multiple_testing={"weights": "none"})["results"]


def simulate_screen(guide_sd=0.0, targets=TARGET_COUNT, controls=CONTROL_GUIDE_COUNT, **options):
    sizes = {"guides_per_target": GUIDES_PER_TARGET, "cells": 35, "genes": GENE_COUNT}
    return simulate_low_moi(guide_sd, controls=controls, targets=targets, **sizes, **options)


def run_screen(adata, **keys):
    return permscreen.run(make_config(**keys), adata, jobs=1, write=False)


def count_true_hits(results):
    changed_genes = [f"R{index}" for index in np.flatnonzero(PROGRAM)]
    is_true = results["target"].isin(ACTIVE_TARGETS) & results["response"].isin(changed_genes)
    return (results["significant"] & is_true).sum()


def assert_hits_follow_weighted_bh(results):
    weighted_p_values = np.minimum(results["p_permutation"] / results["weight"], 1)
    np.testing.assert_array_equal(results["significant"], false_discovery_control(weighted_p_values) <= FDR)
    assert results["significant"].any()


def test_weights_none_is_plain_bh(plain_results):
    assert (plain_results["weight"] == 1).all()
    assert_hits_follow_weighted_bh(plain_results)


def test_learned_weights_find_more_true_hits(weighted_tables, plain_results):
    results = weighted_tables["results"]
    assert weighted_tables.record["multiple_testing"]["weights"] == "learned"
    assert_hits_follow_weighted_bh(results)
    assert count_true_hits(results) > 1.1 * count_true_hits(plain_results)
    assert count_true_hits(results) >= 0.8 * results["significant"].sum()


def test_too_few_targets_give_plain_bh(screen):
    tables = run_screen(screen, pairs={"targets": ACTIVE_TARGETS})
    assert tables.record["multiple_testing"]["weights"] == "none"
    assert (tables["results"]["weight"] == 1).all()


def test_prior_column_is_scaled_to_mean_of_one(screen):
    pairs = pd.MultiIndex.from_product([["K0", "K9"], screen.var_names], names=["target", "gene"]).to_frame(index=False)
    pairs["prior"] = np.where(pairs["target"] == "K0", 30, 10)
    results = run_screen(screen, pairs=pairs, multiple_testing={"weights": "prior"})["results"]
    np.testing.assert_allclose(results["weight"], np.where(results["target"] == "K0", 1.5, 0.5))
    assert_hits_follow_weighted_bh(results)


@pytest.mark.parametrize("value", [0, -1, "high", None])
def test_invalid_prior_names_its_pair(screen, value):
    pairs = pd.DataFrame({"target": ["K0", "K1"], "gene": ["R0", "R1"], "prior": [1, value]})
    with pytest.raises(permscreen.InputError, match="for the pair K1, R1"):
        run_screen(screen, pairs=pairs, multiple_testing={"weights": "prior"})


def test_target_test_finds_active_targets(weighted_tables):
    targets = weighted_tables["targets"].set_index("target")
    assert targets.loc[ACTIVE_TARGETS, "significant"].all()
    assert targets["significant"].drop(ACTIVE_TARGETS).sum() <= 1
    assert targets.loc[ACTIVE_TARGETS, "impact_low"].min() > targets["impact"].drop(ACTIVE_TARGETS).max()


def test_target_test_finds_one_large_effect():
    effects = np.zeros((CONTROL_GUIDE_COUNT + TARGET_COUNT * GUIDES_PER_TARGET, GENE_COUNT))
    effects[-GUIDES_PER_TARGET:, 0] = 0.5
    targets = run_screen(simulate_screen(guide_effects=effects))["targets"].set_index("target")
    assert targets.loc[f"K{TARGET_COUNT - 1}", "significant"]


@pytest.mark.parametrize("guide_sd", [0.0, 0.15])
def test_target_test_holds_its_level_with_correlated_genes(guide_sd):
    screens = [simulate_screen(guide_sd, targets=100, controls=60, state_sd=0.3, seed=seed) for seed in range(3)]
    p_values = pd.concat([run_screen(adata)["targets"]["p_value"] for adata in screens])
    assert p_values.count() == 300
    assert (p_values <= 0.1).mean() < 0.1 + 3 * np.sqrt(0.1 * 0.9 / len(p_values))


def test_jobs_and_shards_give_same_tables(screen, tmp_path):
    screen.copy().write_h5ad(tmp_path / "screen.h5ad")
    config_path = tmp_path / "config.yaml"
    config_path.write_text(yaml.safe_dump(make_config(data={"expression": "screen.h5ad"})))
    invoke_cli("run", config_path, "--out", tmp_path / "serial", "--jobs", 1)
    invoke_cli("run", config_path, "--out", tmp_path / "parallel", "--jobs", 2)
    for shard in ("1/3", "2/3", "3/3"):
        invoke_cli("run", config_path, "--out", tmp_path / "sharded", "--jobs", 1, "--shard", shard)
    invoke_cli("merge", config_path, "--out", tmp_path / "sharded", "--jobs", 1)
    assert pd.read_csv(tmp_path / "serial" / "results.tsv", sep="\t")["weight"].nunique() > 1
    expected = read_table_bytes(tmp_path / "serial")
    assert read_table_bytes(tmp_path / "parallel") == expected
    assert read_table_bytes(tmp_path / "sharded") == expected
