"""Sample-level analyses from counts to tables: error rates, fold changes and exact p-values."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import permscreen
from simulation.wells import measure_rejection_rates


def run_screen(tmp_path, samples, log2_changes, unit, seed=0, **keys):
    """`samples` has the columns `drug` and `cells`. Each sample and gene has a random effect of SD 0.1."""
    rng = np.random.default_rng(seed)
    gene_count = len(log2_changes)
    is_treated = (samples["drug"] != "DMSO").to_numpy()
    log_means = rng.uniform(0, 2, gene_count) + rng.normal(0, 0.1, (len(samples), gene_count))
    log_means += np.log(2) * np.outer(is_treated, log2_changes)
    sample_of_cell = np.repeat(np.arange(len(samples)), samples["cells"])
    obs = samples.drop(columns="cells").iloc[sample_of_cell].set_axis([f"c{i}" for i in range(len(sample_of_cell))])
    var = pd.DataFrame(index=[f"G{index}" for index in range(gene_count)])
    adata = ad.AnnData(rng.poisson(np.exp(log_means[sample_of_cell])), obs, var)
    perturbations = {"column": "drug", "control": "DMSO", "unit": unit}
    permscreen.run({"perturbations": perturbations, "output": tmp_path, "report": False, **keys}, adata, jobs=1)
    return pd.read_csv(tmp_path / "results.tsv", sep="\t")


@pytest.mark.parametrize("test", [{}, {"family": "gaussian"}], ids=str)
@pytest.mark.parametrize(("treated_cells", "control_cells"), [(150, 15), (15, 150)])
def test_level_holds_where_sides_differ_in_size(treated_cells, control_cells, test):
    _, rate_at_1_percent, rate_at_1_per_mille = measure_rejection_rates(treated_cells, control_cells, 0.05, test, 400)
    assert rate_at_1_percent < 0.016
    assert rate_at_1_per_mille < 0.0025


def test_matched_pairs_with_composition_shift_and_large_controls(tmp_path):
    samples = pd.DataFrame(
        {"mouse": np.repeat(list("abcdefghi"), 2), "drug": ["DMSO", "X"] * 9, "cells": [150, 20] * 9}
    )
    log2_changes = np.r_[np.linspace(1, 3, 30), np.zeros(120)]
    results = run_screen(tmp_path, samples, log2_changes, ["mouse", "drug"], improvement={"pairs": "none"})
    assert results["significant"][:30].all()
    assert results["significant"][30:].sum() <= 8
    np.testing.assert_allclose(results["log2_fold_change"], log2_changes, atol=0.35)
    assert results["p_value"].min() == pytest.approx(2 / 2**9, rel=1e-5)
    hits = pd.read_csv(tmp_path / "hits.tsv", sep="\t")
    assert hits["statistic"][hits["p_value"] == hits["p_value"].min()].abs().is_monotonic_decreasing


def test_three_wells_against_three_have_effects_and_improvements(tmp_path):
    samples = pd.DataFrame({"well": list("abcdef"), "drug": ["DMSO", "X"] * 3, "cells": 40})
    results = run_screen(tmp_path, samples, np.r_[-2, np.zeros(59)], "well", improvement={"pairs": "all"})
    assert results["p_value"].min() == pytest.approx(0.1)
    assert results["log2_fold_change"][0] == pytest.approx(-2, abs=0.5)
    improvement = pd.read_csv(tmp_path / "improvement.tsv", sep="\t")
    assert (improvement["status"] == "tested").all()
    assert improvement["response"][improvement["improvement"].idxmax()] == "G0"
