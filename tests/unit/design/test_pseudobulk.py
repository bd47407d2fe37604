"""Designs in which wells or donors are the units."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

from permscreen.config import load_config
from permscreen.design.planner import build_plan
from permscreen.design.size_factors import estimate_log_composition_factors
from permscreen.errors import InputError
from permscreen.io.dataset import open_dataset

UMIS_PER_CELL = 2000


def plan_wells(targets, cell_counts=10, unit="well", columns=None, perturbations=None, **keys):
    """Plan a screen with a well for each of `targets`. `columns` has a value for each well."""
    wells = pd.DataFrame({"target": targets, "well": [f"w{index}" for index in range(len(targets))], **(columns or {})})
    obs = wells.loc[wells.index.repeat(cell_counts)].assign(n_umis=UMIS_PER_CELL)
    obs = obs.set_axis([f"c{index}" for index in range(len(obs))])
    obs["phase"] = np.resize(["G1", "S"], len(obs))
    counts = np.random.default_rng(0).poisson(3, (len(obs), 3))
    adata = ad.AnnData(counts, obs, pd.DataFrame(index=["G0", "G1", "G2"]))
    options = {"column": "target", "control": "NT", "unit": unit} | (perturbations or {})
    config = load_config({"perturbations": options, **keys})
    return build_plan(config, open_dataset(config.data, adata))


def plan_pairs(donor_count, **keys):
    donors = np.repeat([f"d{index}" for index in range(donor_count)], 2)
    return plan_wells(["NT", "A"] * donor_count, unit=["subject", "target"], columns={"subject": donors}, **keys)


def has_note(plan, text):
    return any(text in note for note in plan.notes)


def test_counts_are_summed_with_library_size_as_offset():
    cell_counts = np.arange(10, 22)
    (subset,) = plan_wells(["NT"] * 8 + ["A"] * 4, cell_counts, covariates=["log(n_umis)"]).subsets
    np.testing.assert_array_equal(subset.extract_response(np.ones(cell_counts.sum())), cell_counts)
    np.testing.assert_allclose(subset.analysis.offset, np.log(UMIS_PER_CELL * cell_counts))
    assert subset.analysis.z.shape == (12, 0)


def test_library_size_is_covariate_under_other_links():
    analysis = plan_wells(["NT"] * 8 + ["A"] * 4, np.arange(10, 22), test={"link": "sqrt"}).subsets[0].analysis
    assert analysis.offset is None
    assert analysis.z.shape == (12, 1)


def test_scores_are_averaged_without_offset():
    (subset,) = plan_wells(["NT", "A"] * 4, columns={"score": 0.5}, data={"responses": "score"}).subsets
    assert subset.extract_response(np.full(80, 0.5)).tolist() == [0.5] * 8
    assert subset.analysis.offset is None


def test_covariate_that_varies_within_sample_is_rejected():
    with pytest.raises(InputError, match="'phase' varies within the samples"):
        plan_wells(["NT", "A"] * 4, covariates=["phase"])


def test_small_samples_are_excluded_and_counted():
    cell_counts = [9, 3, *[12] * 8]
    plan = plan_wells(["NT", "A"] * 5, cell_counts)
    assert plan.subsets[0].analysis.cell_counts.tolist() == [12] * 8
    assert has_note(plan, "12 in 2 samples of under 10 cells")
    plan = plan_wells(["NT", "A"] * 5, cell_counts, perturbations={"min_cells_per_unit": 4})
    assert plan.subsets[0].analysis.sample_count == 9


def test_sample_size_is_counted_within_each_level_of_by():
    with pytest.raises(InputError, match=r"No cell is left.*min_cells_per_unit"):
        plan_wells(["NT", "A"] * 5, 18, by=["phase"])


def test_min_cells_per_unit_requires_unit():
    with pytest.raises(InputError, match="min_cells_per_unit"):
        plan_wells(["NT", "A"], unit="cell", perturbations={"min_cells_per_unit": 3})


@pytest.mark.parametrize("covariates", ["auto", [], ["subject"]])
@pytest.mark.parametrize("strata", ["auto", ["subject"]])
def test_matched_pairs_give_one_design_with_or_without_covariate(covariates, strata):
    analysis = plan_pairs(7, covariates=covariates, resampling={"strata": strata}).subsets[0].analysis
    assert analysis.strata.tolist() == analysis.group.tolist() == np.repeat(np.arange(7), 2).tolist()
    assert analysis.z.shape[1] == 0


def test_few_complete_pairs_are_blocked_only_if_adjusted_for():
    assert plan_pairs(5).subsets[0].analysis.strata.max() == 0
    assert plan_pairs(5, covariates=["subject"]).subsets[0].analysis.strata.max() == 4


def test_unbalanced_plates_are_blocked_however_few_wells():
    plan = plan_wells(["NT", "NT", "A", "NT", "A", "A"], unit=["tray", "well"], columns={"tray": list("pppqqq")})
    assert plan.subsets[0].analysis.strata.tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(("treated_scale", "expected_bin_count"), [(1, 4), (8, 1)])
def test_strata_are_binned_by_size_only_where_sides_overlap(treated_scale, expected_bin_count):
    cell_counts = np.r_[np.arange(10, 58), treated_scale * np.arange(11, 58, 2)]
    analysis = plan_wells(["NT"] * 48 + ["A"] * 24, cell_counts).subsets[0].analysis
    assert analysis.strata.max() + 1 == expected_bin_count


@pytest.mark.parametrize(
    ("well_count", "keys", "expected"),
    [
        (3, {}, "No discovery is possible: a target's samples can be arranged in at most 20 ways"),
        (3, {"test": {"side": "left"}}, "cannot fall below 0.05. It has hits only if at least 2 of the 3 pairs"),
        (4, {"fdr": 0.01}, "No discovery is possible"),
    ],
)
def test_resolution_limit_is_reported(well_count, keys, expected):
    assert has_note(plan_wells(["NT", "A"] * well_count, **keys), expected)


def test_sufficient_resolution_gives_no_note():
    assert not has_note(plan_wells(["NT", "A"] * 6), "arranged")


@pytest.mark.parametrize(("treated_count", "changed_fraction", "fold_change"), [(8, 0.3, 3), (2, 0.2, 0.3), (8, 0, 1)])
def test_size_factors_ignore_shift_in_composition(treated_count, changed_fraction, fold_change):
    rng = np.random.default_rng(0)
    true_sizes = rng.lognormal(0, 1, 16)
    means = np.outer(true_sizes, rng.lognormal(5, 1, 200)) * rng.lognormal(0, 0.1, (16, 200))
    means[:treated_count, : round(200 * changed_fraction)] *= fold_change
    counts = rng.poisson(means).astype(float)
    totals = counts.sum(axis=1)
    errors = np.log(totals / true_sizes) + estimate_log_composition_factors(counts, totals)
    assert errors[:treated_count].mean() == pytest.approx(errors[treated_count:].mean(), abs=0.02)
    assert errors.std() < 0.02


def test_size_factors_ignore_shift_within_noise_of_single_samples():
    rng = np.random.default_rng(0)
    means = rng.lognormal(5, 0.7, 200) * rng.lognormal(0, 0.3, (24, 200))
    means[:12, :40] *= 3
    errors = estimate_log_composition_factors(rng.poisson(means).astype(float), np.full(24, 1e5))
    assert errors[:12].mean() == pytest.approx(errors[12:].mean(), abs=0.03)


def test_size_factors_need_enough_expressed_genes():
    counts = np.random.default_rng(0).poisson(np.outer([1, 1, 1, 0.001], np.full(80, 100))).astype(float)
    totals = np.array([1e4, 2e4, 4e4, 10])
    assert not estimate_log_composition_factors(counts[:, :30], totals).any()
    assert estimate_log_composition_factors(counts, totals) == pytest.approx(np.log([2, 1, 0.5, 1]), abs=0.05)
