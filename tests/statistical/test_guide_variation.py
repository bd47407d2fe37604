"""The estimate of guide-to-guide variation, and the tests' allowance for it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import permscreen
from permscreen.config.settings import Settings
from permscreen.errors import InputError
from permscreen.kernels.losses import create_permutation_state
from permscreen.screen.analysis import Analysis, Exposure, Response
from permscreen.screen.methods import create_method
from permscreen.screen.models.glm import compute_null_fitted_values
from simulation.guides import LABELS, get_exposures, make_config, plan_screen, simulate_high_moi, simulate_low_moi

MATRIX = {"matrix": "obsm/calls", "moi": "high"}


def assert_estimate(plan, source, expected_sd):
    assert plan.guide_variation["source"] == source
    assert plan.guide_variation["sd"] == pytest.approx(expected_sd, rel=0.2)


@pytest.mark.parametrize("guide_sd", [0, 0.07, 0.3])
@pytest.mark.parametrize(("controls", "source"), [(12, "control_guides"), (1, "guides_of_each_target")])
def test_sd_is_recovered_at_low_moi(guide_sd, controls, source):
    assert_estimate(plan_screen(simulate_low_moi(guide_sd, controls=controls, cells=150)), source, guide_sd)


@pytest.mark.parametrize("guide_sd", [0, 0.1])
@pytest.mark.parametrize("source", ["control_guides", "guides_of_each_target", "targets"])
def test_sd_is_recovered_at_high_moi(guide_sd, source, tmp_path):
    adata = simulate_high_moi(guide_sd)
    options = {}
    if source == "control_guides":
        options["control"] = [f"E{index}" for index in range(10)]
    if source == "guides_of_each_target":
        options["guide_table"] = tmp_path / "guides.csv"
        table = pd.DataFrame({"guide": adata.obsm["calls"].columns, "target": [f"K{i // 3}" for i in range(30)]})
        table.to_csv(options["guide_table"], index=False)
    plan = plan_screen(adata, MATRIX | options)
    assert_estimate(plan, source, guide_sd)
    expected_variance = plan.guide_variation["sd"] ** 2 / (3 if "guide_table" in options else 1)
    variances = [exposure.guide_variance for exposure in get_exposures(plan).values()]
    assert variances == pytest.approx([expected_variance] * len(variances), rel=0.2)


@pytest.mark.parametrize("guide_sd", [0, 0.1])
@pytest.mark.parametrize("label", ["sgrna", "gene"])
def test_sd_is_recovered_from_pseudobulk_samples(guide_sd, label):
    adata = simulate_low_moi(guide_sd, cells=200, targets=2)
    adata.obs["mouse"] = np.random.default_rng(0).choice(list("abcd"), adata.n_obs)
    assert_estimate(plan_screen(adata, LABELS | {"unit": ["mouse", label]}), "control_guides", guide_sd)


def test_correlated_genes_do_not_trigger_detection():
    plans = [plan_screen(simulate_low_moi(0, controls=5, targets=1, state_sd=0.5, seed=seed)) for seed in range(20)]
    assert sum(plan.guide_variation["sd"] > 0 for plan in plans) <= 1


def test_off_target_knockdowns_of_control_guides_are_not_variation():
    effects = np.zeros((32, 60))
    effects[[0, 3, 5], [0, 2, 4]] = -1.5
    assert_estimate(plan_screen(simulate_low_moi(0, guide_effects=effects)), "control_guides", 0)


def test_unequal_efficacy_is_not_variation():
    rng = np.random.default_rng(0)
    target_effects = rng.normal(0, 0.25, (12, 60)) * (np.arange(12) < 5)[:, None]
    effects = np.vstack([np.zeros(60), np.repeat(target_effects, 3, axis=0) * np.tile([1, 0.6, 0], 12)[:, None]])
    adata = simulate_low_moi(0, controls=1, targets=12, guide_effects=effects)
    assert_estimate(plan_screen(adata), "guides_of_each_target", 0)


def test_active_targets_at_high_moi_are_not_variation():
    effects = -1.0 * np.eye(30, 50)
    effects[:4] += np.random.default_rng(0).normal(0, 0.2, (4, 50))
    assert_estimate(plan_screen(simulate_high_moi(0, guide_effects=effects), MATRIX), "targets", 0)


def test_labels_alone_give_no_estimate_at_low_moi():
    assert_estimate(plan_screen(simulate_low_moi(0.1), {"column": "gene", "control": "safe"}), "not_estimable", 0)


def test_variance_does_not_depend_on_requested_pairs():
    adata = simulate_low_moi(0.1, controls=1)
    all_pairs = get_exposures(plan_screen(adata))
    one_pair = get_exposures(plan_screen(adata, pairs=[["K5", "R59"]]))
    assert one_pair["K5"].guide_variance == all_pairs["K5"].guide_variance > 0


@pytest.mark.parametrize("compare_with", ["control", "rest"])
def test_variance_is_sum_of_squared_guide_fractions(compare_with):
    adata = simulate_low_moi(0, controls=3, targets=2, genes=5)
    plan = plan_screen(adata, LABELS | {"guide_variation": 0.2, "compare_with": compare_with})
    is_treated = adata.obs["gene"] == "K1"
    is_comparison = ~is_treated if compare_with == "rest" else adata.obs["gene"] == "safe"
    fractions = pd.concat(
        [adata.obs["sgrna"][mask].value_counts(normalize=True) for mask in (is_treated, is_comparison)]
    )
    assert get_exposures(plan)["K1"].guide_variance == pytest.approx(0.04 * (fractions**2).sum())
    assert plan.guide_variation["source"] == "given"


@pytest.mark.parametrize("value", [-0.1, "yes", float("nan")])
def test_invalid_value_error_names_key(value):
    with pytest.raises(InputError, match="guide_variation"):
        plan_screen(simulate_low_moi(0, genes=5), LABELS | {"guide_variation": value})


@pytest.mark.parametrize(
    ("keys", "is_normalized"),
    [
        ({}, False),
        ({"test": {"family": "poisson"}}, False),
        ({"test": {"family": "gaussian"}}, True),
        ({"test": {"method": "gcm"}}, False),
        ({"test": {"method": "pcm", "learner": "linear"}}, False),
        ({"test": {"method": "improvement"}}, False),
        ({"resampling": {"method": "sign_flip"}}, False),
        ({"resampling": {"method": "asymptotic"}}, False),
    ],
    ids=str,
)
def test_each_method_holds_level_under_guide_variation(keys, is_normalized, tmp_path):
    adata = simulate_low_moi(0.25, controls=6, targets=4, guides_per_target=1, cells=100, genes=40)
    if is_normalized:
        adata.X = np.log1p(2e4 * adata.X.toarray() / adata.obs[["n_umis"]].to_numpy())
    keys = {"resampling": {"method": "fixed", "max_permutations": 99}, "output": tmp_path} | keys
    rates = {}
    for setting in ("none", "auto"):
        config = make_config(LABELS | {"guide_variation": setting}, **keys)
        rates[setting] = np.mean(permscreen.run(config, adata, jobs=1)["results"]["p_value"] <= 0.05)
    assert rates["none"] > 0.25
    assert rates["auto"] <= 0.1  # 160 pairs: 3 standard errors above 0.05.


def run_pair(analysis, y, guide_variance, draw_count, **test_options):
    exposures = (replace(analysis.exposures[0], guide_variance=guide_variance),)
    method = create_method(replace(analysis, exposures=exposures), Settings(test=test_options))
    state = create_permutation_state(1, 0)
    method.run_permutations(Response("y", y), np.array([0]), state, draw_count)
    return state


def make_analysis(rng, *, covariate_count, has_dose=False):
    group = np.arange(300) % (1 + covariate_count)
    exposure = Exposure("A", np.arange(20), dose=rng.uniform(1, 5, 20) if has_dose else None)
    z = rng.normal(size=(300, covariate_count))
    return Analysis(group, z, group, np.zeros(300, int), (exposure,), library_size=np.ones(300))


@pytest.mark.parametrize("has_dose", [False, True])
def test_scaled_statistic_matches_dense_formula(has_dose):
    rng = np.random.default_rng(0)
    analysis = make_analysis(rng, covariate_count=2, has_dose=has_dose)
    y = rng.poisson(5 * np.exp(0.3 * analysis.z[:, 0] - 0.3 * (np.arange(300) < 20))).astype(float)
    fit = compute_null_fitted_values(analysis, Settings(), Response("y", y))
    x = np.zeros(300)
    x[:20] = analysis.exposures[0].dose if has_dose else 1
    design = np.column_stack([analysis.z, np.eye(3)[analysis.group]])
    root_weight = np.sqrt(fit.weight)
    nu = x - design @ np.linalg.lstsq(design * root_weight[:, None], x * root_weight)[0]
    information = (nu**2 @ fit.weight) ** 2 / np.sum((nu * fit.residual) ** 2)
    ratio = run_pair(analysis, y, 0.0, 0).statistic[0] / run_pair(analysis, y, 0.02, 0).statistic[0]
    assert ratio == pytest.approx(np.sqrt(1 + 0.02 * information), rel=1e-4)


def test_scaled_statistic_of_precise_increase_is_log_fold_change_over_sd():
    rng = np.random.default_rng(0)
    is_treated = np.arange(40_000) < 500
    zeros = np.zeros(len(is_treated), int)
    exposure = Exposure("A", np.flatnonzero(is_treated))
    analysis = Analysis(zeros, np.empty((len(zeros), 0)), zeros, zeros, (exposure,), library_size=zeros + 1.0)
    y = rng.poisson(50 * np.exp(0.4 * is_treated)).astype(float)
    state = run_pair(analysis, y, 0.3**2, 0)
    assert state.statistic[0] == pytest.approx(0.4 / 0.3, rel=0.04)  # The linear score would give 1.64.


def test_knockout_of_highly_expressed_gene_stays_significant(tmp_path):
    effects = np.zeros((32, 60))
    effects[8:11, 0] = -4
    adata = simulate_low_moi(0, guide_effects=effects)
    config = make_config(LABELS | {"guide_variation": 0.3}, pairs=[["K0", "R0"]], output=tmp_path)
    # The linear score of a knockout is -1, and guide effects give it an SD of 0.3 * sqrt(1/3 + 1/8) = 0.2.
    assert permscreen.run(config, adata, jobs=1)["results"]["statistic"].item() < -4


@pytest.mark.parametrize("side", ["both", "left", "right", "absolute"])
@pytest.mark.parametrize("mean", [0.03, 5], ids=["tied", "continuous"])
def test_scaling_never_removes_losses(side, mean):
    rng = np.random.default_rng(0)
    analysis = make_analysis(rng, covariate_count=0)
    added_losses = []
    for y in rng.poisson(mean, (30, 300)).astype(float):
        raw, scaled = (run_pair(analysis, y, variance, 200, side=side, min_nonzero=1) for variance in (0.0, 0.1))
        added_losses += [scaled.left[0] - raw.left[0], scaled.right[0] - raw.right[0]]
    assert min(added_losses) >= 0
    assert max(added_losses) > 0 or mean < 1  # A discrete null may have no value between the two statistics.
