"""Library sizes that the treatment changes."""

import numpy as np
import pytest

from simulation.counts import LABEL_FORM, compute_statistics, simulate_screen
from tests.unit.design.screens import has_note, plan_screen

LABELS = np.repeat(["NT", "A", "B"], [500, 250, 250])
UNCORRECTED = {"normalization": "none"}


def simulate_shift(log_effect, is_shifted=LABELS == "A", **obs):
    """The first 45 of 220 genes change by `log_effect` in the cells `is_shifted`."""
    log_effects = np.zeros((len(LABELS), 220))
    log_effects[is_shifted, :45] = log_effect
    return simulate_screen(np.random.default_rng(3), log_effects, target=LABELS, **obs)


def get_library_sizes(plan, index=0):
    return plan.subsets[index].analysis.library_size


def get_row_sums(adata):
    return np.asarray(adata.X.sum(axis=1)).ravel()


@pytest.mark.parametrize(("log_effect", "compare_with"), [(0.8, "control"), (-1.5, "control"), (0.8, "rest")])
def test_unchanged_genes_do_not_follow_composition_shift(log_effect, compare_with):
    adata = simulate_shift(log_effect)
    adata.obs["nCount_RNA"] = get_row_sums(adata)
    perturbations = LABEL_FORM | {"compare_with": compare_with}
    unchanged = adata.var_names[45:]
    corrected = compute_statistics(adata, perturbations=perturbations)
    uncorrected = compute_statistics(adata, perturbations=perturbations, data=UNCORRECTED)
    assert abs(uncorrected.loc["A", unchanged].mean()) > 1.5
    assert corrected[unchanged].mean(axis=1).abs().max() < 0.35
    assert (corrected.loc["A", adata.var_names[:45]] * np.sign(log_effect)).min() > 3


def test_difference_in_depth_is_no_composition_shift():
    rng = np.random.default_rng(4)
    depth = rng.lognormal(0, 0.3, len(LABELS)) * np.where(LABELS == "A", 0.6, 1)
    adata = simulate_screen(rng, np.zeros((len(LABELS), 220)), depth, target=LABELS)
    np.testing.assert_array_equal(get_library_sizes(plan_screen(adata)), get_row_sums(adata))


def test_composition_factors_do_not_depend_on_pairs_or_storage_format():
    adata = simulate_shift(0.8)
    expected = plan_screen(adata)
    assert has_note(expected, "rescaled for 1 target")
    adata.X = adata.X.tocsc()
    actual = plan_screen(adata, pairs=[["B", "g3"]])
    np.testing.assert_array_equal(get_library_sizes(actual), get_library_sizes(expected))
    np.testing.assert_array_equal(actual.subsets[0].analysis.z, expected.subsets[0].analysis.z)


def test_each_level_of_by_has_its_own_composition_factor():
    is_first = np.arange(len(LABELS)) % 2 == 0
    adata = simulate_shift(0.8, (LABELS == "A") & is_first, line=np.where(is_first, "first", "second"))
    plan = plan_screen(adata, by="line")
    assert (get_library_sizes(plan, 0) < get_row_sums(adata)[is_first]).sum() == 125
    np.testing.assert_array_equal(get_library_sizes(plan, 1), get_row_sums(adata)[~is_first])


def test_most_genes_of_panel_may_change():
    rng = np.random.default_rng(5)
    depth = rng.lognormal(0, 0.3, len(LABELS))
    log_effects = np.outer(LABELS == "A", np.full(150, -0.5))
    adata = simulate_screen(rng, log_effects, depth, target=LABELS, n_umis=np.round(20_000 * depth))
    np.testing.assert_array_equal(get_library_sizes(plan_screen(adata)), adata.obs["n_umis"])


@pytest.mark.parametrize("responses", [None, "score"])
def test_dominant_gene_is_subtracted_from_given_total(responses):
    log_effects = np.zeros((len(LABELS), 30))
    log_effects[:, 7] = 5 - 2 * (LABELS == "A")
    adata = simulate_screen(np.random.default_rng(6), log_effects, target=LABELS, score=np.linspace(0, 1, len(LABELS)))
    adata.obs["UMI_count"] = get_row_sums(adata) + 2000
    expected = adata.obs["UMI_count"] - adata.X[:, 7].toarray().ravel()
    options = {"covariates": ["log(UMI_count)"], "cells": {"min_umis": int(adata.obs["UMI_count"].min())}}
    corrected = plan_screen(adata, data={"responses": responses}, **options)
    np.testing.assert_allclose(corrected.subsets[0].analysis.z[:, 0], np.log(expected))
    uncorrected = plan_screen(adata, data=UNCORRECTED, **options)
    np.testing.assert_array_equal(get_library_sizes(uncorrected), adata.obs["UMI_count"])


def test_normalized_values_are_adjusted_for_genes_detected():
    rng = np.random.default_rng(7)
    depth = rng.lognormal(0, 0.4, len(LABELS)) * np.where(LABELS == "A", 0.55, 1)
    adata = simulate_screen(rng, np.zeros((len(LABELS), 250)), depth, mean_range=(0.05, 4), target=LABELS)
    adata.X = np.log2(1 + 1e6 * adata.X.toarray() / get_row_sums(adata)[:, None])
    config = {"perturbations": LABEL_FORM, "test": {"family": "gaussian"}}
    assert compute_statistics(adata, covariates="none", **config).loc["A"].mean() < -2
    assert abs(compute_statistics(adata, **config).loc["A"].mean()) < 0.4
