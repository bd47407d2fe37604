"""Effects and their intervals against the full GLM, fitted by statsmodels."""

from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm

from permscreen.kernels.effect_estimate import POOL_MODE
from permscreen.kernels.effect_rows import SHORTCUT
from permscreen.kernels.effects import fit_effects
from permscreen.screen.analysis import Analysis, Exposure, Response
from permscreen.screen.effects import EffectEstimator, get_t_quantiles
from tests.reference import score as reference
from tests.reference.analyses import (
    DISPERSION,
    MODELS,
    TARGET,
    build_settings,
    get_exposure_values,
    simulate_analysis,
    simulate_response,
)

ESTIMATE_COLUMNS = ["effect", "standard_error", "effect_low", "effect_high"]
DESIGNS = pytest.mark.parametrize("design", ["controls", "rest"])


def estimate_effect(analysis, y, family="negative_binomial", link="log", **options):
    """On the scale of the link: natural logarithms."""
    columns = EffectEstimator(analysis, build_settings(family, link, **options)).estimate_effects(
        Response("y", y), TARGET
    )
    return {
        name: x[0] * (np.log(2) if link == "log" and name in ESTIMATE_COLUMNS else 1) for name, x in columns.items()
    }


def build_full_model(analysis, y, family="negative_binomial", link="log", half_counts=True):
    x = get_exposure_values(analysis)
    family = reference.create_family(family, link, DISPERSION)
    rows = (analysis.pool == 0) | (x != 0)
    y = reference.add_half_counts(y[rows], x[rows], family) if half_counts else y[rows]
    return y, x[rows], reference.build_design_matrix(analysis.z[rows], analysis.group[rows]), family


def assert_matches_full_fit(analysis, y, *model, half_counts=True):
    actual = estimate_effect(analysis, y, *model)
    effect, robust, _ = reference.fit_full_model(*build_full_model(analysis, y, *model, half_counts=half_counts))
    assert actual["effect"] == pytest.approx(effect, abs=robust / 5)
    assert actual["standard_error"] == pytest.approx(robust, rel=0.1)
    margins = np.array([actual["effect"] - actual["effect_low"], actual["effect_high"] - actual["effect"]])
    assert margins == pytest.approx(2 * actual["standard_error"], rel=0.025)


@pytest.mark.parametrize(("design", "dose"), [("controls", False), ("rest", False), ("rest", True), ("table", True)])
@pytest.mark.parametrize(("family", "link"), MODELS)
def test_effect_matches_unpenalized_glm(family, link, design, dose):
    analysis = simulate_analysis(design, dose, k=100)
    assert_matches_full_fit(analysis, simulate_response(analysis, family, fold=0.8), family, link, half_counts=False)


@DESIGNS
@pytest.mark.parametrize(("mean", "fold"), [(0.03, 30), (0.3, 0.5), (0.3, 30), (50, 0.02), (50, 1), (50, 30)])
@pytest.mark.parametrize("k", [60, 500])
def test_effect_matches_glm_at_any_fold_change(design, k, mean, fold):
    analysis = simulate_analysis(design, n=1500, k=k)
    assert_matches_full_fit(analysis, simulate_response(analysis, mean=mean, fold=fold))


@DESIGNS
def test_effect_with_estimated_dispersion_matches_glm(design):
    analysis = simulate_analysis(design, n=3000)
    y = simulate_response(analysis, fold=0.2)
    effect, robust, _ = reference.fit_full_model(*build_full_model(analysis, y))
    assert estimate_effect(analysis, y, dispersion="auto")["effect"] == pytest.approx(effect, abs=robust / 5)


@DESIGNS
@pytest.mark.parametrize("model", [("negative_binomial", "log"), ("poisson", "log"), ("binomial", "logit")], ids=str)
@pytest.mark.parametrize(("side", "nonzero"), [("treated", 0), ("treated", 4), ("comparison", 0), ("comparison", 2)])
def test_sparse_side_gets_profile_interval(design, model, side, nonzero):
    """With none among the treated, this is a complete knock-out."""
    analysis = simulate_analysis(design)
    y = simulate_response(analysis, model[0])
    x = get_exposure_values(analysis)
    is_sparse_side = x > 0 if side == "treated" else (x == 0) & (analysis.pool == 0)
    y[np.flatnonzero(is_sparse_side & (y > 0))[nonzero:]] = 0
    actual = estimate_effect(analysis, y, *model)
    full = build_full_model(analysis, y, *model)
    effect, _, error = reference.fit_full_model(*full)
    assert actual["effect"] == pytest.approx(effect, abs=error / 5)
    assert actual["effect_low"] < effect < actual["effect_high"]
    for bound in ("effect_low", "effect_high"):
        assert reference.compute_deviance_root(*full, actual[bound]) == pytest.approx(1.96, abs=0.06)


@pytest.mark.parametrize("link", ["identity", "sqrt"])
def test_complete_knockout_on_link_boundary(link):
    analysis = simulate_analysis()
    actual = estimate_effect(analysis, simulate_response(analysis, fold=0), link=link)
    level = actual["mean_comparison"] ** (1 if link == "identity" else 0.5)
    assert actual["effect"] == pytest.approx(-level, rel=0.25)


@DESIGNS
@pytest.mark.parametrize("treated_keep_counts", [0, 1], ids=["on both sides", "in the comparison cells"])
def test_effect_with_all_zero_batch(design, treated_keep_counts):
    analysis = simulate_analysis(design)
    has_counts = (analysis.group > 0) | (treated_keep_counts * get_exposure_values(analysis) > 0)
    assert_matches_full_fit(analysis, simulate_response(analysis, fold=0.5) * has_counts)


@DESIGNS
@pytest.mark.parametrize("kind", ["constant", "collinear", "constant in the comparison cells"])
def test_effect_with_covariate_collinear_within_pair(design, kind):
    analysis = simulate_analysis(design)
    x = get_exposure_values(analysis)
    other = np.cos(np.arange(analysis.sample_count))
    within = {"constant": 3.0, "collinear": analysis.z[:, 0] - analysis.z[:, 1]}.get(kind, x * other)
    analysis = replace(analysis, z=np.c_[analysis.z, np.where((analysis.pool == 0) | (x > 0), within, other)])
    assert_matches_full_fit(analysis, simulate_response(analysis, fold=0.6))


@DESIGNS
def test_effect_is_nan_if_covariates_explain_exposure(design):
    analysis = simulate_analysis(design)
    actual = estimate_effect(
        replace(analysis, z=np.c_[analysis.z, get_exposure_values(analysis)]), simulate_response(analysis)
    )
    assert np.isnan([actual[name] for name in ESTIMATE_COLUMNS]).all()


@pytest.mark.parametrize(
    ("design", "unit", "origin"), [("controls", 1e-6, 0), ("rest", 1e6, 0), ("table", 1e-6, 0), ("table", 1, 1e5)]
)
@pytest.mark.parametrize(
    "model", [("negative_binomial", "log"), ("binomial", "logit"), ("gaussian", "identity")], ids=str
)
def test_effect_is_equivariant_in_dose_unit_and_origin(model, design, unit, origin):
    analysis = simulate_analysis(design, dose=True)
    y = simulate_response(analysis, model[0], fold=0.6)
    (exposure,) = analysis.exposures
    transformed = replace(analysis, exposures=(replace(exposure, dose=origin + unit * exposure.dose),))
    actual = estimate_effect(transformed, y, *model)
    expected = estimate_effect(analysis, y, *model)
    assert [unit * actual[name] for name in ESTIMATE_COLUMNS] == pytest.approx(
        [expected[name] for name in ESTIMATE_COLUMNS], rel=1e-3
    )


@DESIGNS
def test_descriptive_columns(design):
    analysis = simulate_analysis(design)
    y = simulate_response(analysis, mean=0.5)
    x = get_exposure_values(analysis)
    actual = estimate_effect(analysis, y)
    assert actual["n_nonzero_treated"] == np.count_nonzero(y * x)
    assert actual["mean_comparison"] == pytest.approx(y[(analysis.pool == 0) & (x == 0)].mean())


@DESIGNS
@pytest.mark.parametrize(("mean", "fold"), [(0.05, 1), (0.2, 1), (0.2, 4), (5, 0.3)])
def test_interval_coverage_is_nominal(design, mean, fold):
    analyses = [simulate_analysis(design, n=1500, seed=seed) for seed in range(8)] * 60
    covered = []
    for seed, analysis in enumerate(analyses, start=8):
        actual = estimate_effect(
            analysis, simulate_response(analysis, mean=mean, fold=fold, seed=seed), dispersion="auto"
        )
        covered.append(actual["effect_low"] < np.log(fold) < actual["effect_high"])
    assert np.mean(covered) == pytest.approx(0.95, abs=3 * np.sqrt(0.95 * 0.05 / len(covered)))


def test_t_quantiles_are_indexed_by_degrees_of_freedom():
    assert get_t_quantiles()[[1, 4, 30, -1]] == pytest.approx([12.706, 2.776, 2.042, 1.960], abs=1e-3)


@pytest.mark.parametrize("fold", [0.3, 1, 1.5, 8])
def test_effect_inside_large_pool_matches_glm(fold):
    """The first attempt leaves the treated samples in the pool's summary; a large effect must reject that."""
    analysis = simulate_analysis("rest", n=6000, k=140)
    assert_matches_full_fit(analysis, simulate_response(analysis, mean=20, fold=fold))


@DESIGNS
@pytest.mark.parametrize(
    ("mean", "fold", "is_moderate"), [(0.5, 1, True), (4, 0.7, True), (30, 1.3, True), (4, 5, False)]
)
def test_shortcut_is_used_for_moderate_effects_and_matches_glm(monkeypatch, design, mean, fold, is_moderate):
    modes = []

    def record_mode(*arguments):
        table = fit_effects(*arguments)
        modes.extend(table[:, POOL_MODE])
        return table

    monkeypatch.setattr("permscreen.screen.effects.fit_effects", record_mode)
    analysis = simulate_analysis(design, n=12_000, k=80)
    assert_matches_full_fit(analysis, simulate_response(analysis, mean=mean, fold=fold))
    assert (modes == [SHORTCUT]) == is_moderate


@DESIGNS
def test_effect_with_indicator_level_that_has_counts_only_in_treated(design):
    """The pool's own fit has no curvature in that indicator, so its summary cannot describe the pair's fit."""
    analysis = simulate_analysis(design, n=900, k=80)
    is_in_level = np.arange(analysis.sample_count) % 4 == 0
    analysis = replace(analysis, z=np.c_[analysis.z, is_in_level])
    assert_matches_full_fit(
        analysis, simulate_response(analysis, mean=1) * (~is_in_level | (get_exposure_values(analysis) > 0))
    )


@DESIGNS
@pytest.mark.parametrize("sample_count", [100, 1500])
def test_effect_includes_offset(design, sample_count):
    analysis = simulate_analysis(design, n=sample_count, k=30)
    x = get_exposure_values(analysis)
    rng = np.random.default_rng(5)
    offset = rng.normal(x, 0.5)
    y = rng.poisson(10 * np.exp(offset - 0.5 * x)).astype(float)
    pair_y, pair_x, covariates, family = build_full_model(analysis, y, "poisson")
    pair_offset = offset[(analysis.pool == 0) | (x != 0)]
    expected = sm.GLM(pair_y, np.c_[covariates, pair_x], family, offset=pair_offset).fit()
    actual = estimate_effect(replace(analysis, offset=offset), y, "poisson")
    assert actual["effect"] == pytest.approx(expected.params[-1], abs=expected.bse[-1] / 5)


@pytest.mark.parametrize("fold", [0, 0.5])
def test_guide_variance_widens_standard_error_and_interval(fold):
    analysis = simulate_analysis()
    analysis = replace(analysis, library_size=np.ones(analysis.sample_count))
    y = simulate_response(analysis, fold=fold)
    plain = estimate_effect(analysis, y)
    widened = estimate_effect(replace(analysis, exposures=(replace(analysis.exposures[0], guide_variance=0.09),)), y)
    assert widened["effect"] == plain["effect"]
    assert widened["standard_error"] == pytest.approx(np.hypot(plain["standard_error"], 0.3))
    for bound in ("effect_low", "effect_high"):
        growth = (widened[bound] - plain["effect"]) / (plain[bound] - plain["effect"])
        assert growth == pytest.approx(widened["standard_error"] / plain["standard_error"])


@DESIGNS
def test_effect_is_independent_of_other_pairs(design):
    analysis = simulate_analysis(design, n=1200)
    candidates = np.flatnonzero(analysis.pool == (0 if design == "rest" else -1))
    exposures = tuple(Exposure(str(size), candidates[-size:]) for size in (3, 500, 20, 150, 8))
    estimator = EffectEstimator(replace(analysis, exposures=exposures), build_settings(dispersion="auto"))
    y = simulate_response(analysis, mean=0.5)
    together = estimator.estimate_effects(Response("y", y), np.arange(len(exposures)))
    for index in range(len(exposures)):
        for name, column in estimator.estimate_effects(Response("y", y), np.array([index])).items():
            assert column[0] == together[name][index]


@pytest.mark.parametrize("method", ["gcm", "pcm"])
@pytest.mark.parametrize("column_count", [119, 600])
def test_effect_with_more_covariates_than_samples_is_unconfounded(method, column_count):
    sample_count = 120
    zeros = np.zeros(sample_count, int)
    covered = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        z = rng.normal(size=(sample_count, column_count))
        x = z[:, 3] + z[:, 7] + rng.normal(size=sample_count)
        y = 0.5 * x + 2 * z[:, 3] - z[:, 50] + rng.normal(size=sample_count)
        analysis = Analysis(zeros, z, zeros, zeros, (Exposure("x", np.arange(sample_count), dose=x),))
        actual = estimate_effect(analysis, y, "gaussian", "identity", method=method)
        assert actual["standard_error"] < 0.2
        covered.append(actual["effect_low"] < 0.5 < actual["effect_high"])
    assert sum(covered) >= 16  # At 95% coverage, fewer has a probability of 0.003.
