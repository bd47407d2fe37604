"""Null fits against statsmodels, and where the likelihood has no maximum."""

from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

from permscreen.config.test import FAMILY_LINKS
from permscreen.screen.analysis import Response
from permscreen.screen.models import fit_cache
from permscreen.screen.models.glm import GLM, compute_null_fitted_values
from tests.reference import score as reference
from tests.reference.analyses import (
    DISPERSION,
    MODELS,
    build_settings,
    fit_reference_null,
    simulate_analysis,
    simulate_response,
)

COUNT_MODELS = [model for model in MODELS if model[0] not in ("gaussian", "gamma")]


def fit_null(analysis, y, *model, **options):
    return compute_null_fitted_values(analysis, build_settings(*model, **options), Response("y", y))


@pytest.mark.parametrize(("family", "link"), MODELS)
def test_fits_match_statsmodels(family, link):
    analysis = simulate_analysis(n=1300)
    y = simulate_response(analysis, family)
    mean, residual, weight, _ = fit_reference_null(analysis, y, family, link)
    for actual in (
        fit_null(analysis, y, family, link),
        GLM(build_settings(family, link).test).fit(y, analysis.z, analysis.group),
    ):
        np.testing.assert_allclose(actual.mean, mean, rtol=1e-3)
        np.testing.assert_allclose(actual.weight, weight, rtol=2e-3)
        np.testing.assert_allclose(actual.residual, residual, atol=2e-3 * residual.std())


@pytest.mark.parametrize(("n", "p", "groups"), [(40, 0, 1), (512, 1, 1), (1025, 9, 2), (2000, 2, 60)])
def test_fit_matches_statsmodels_for_any_design_shape(n, p, groups):
    analysis = simulate_analysis(n=n, k=10, p=p, groups=groups)
    y = simulate_response(analysis)
    np.testing.assert_allclose(
        fit_null(analysis, y).mean, fit_reference_null(analysis, y, "negative_binomial", "log")[0], rtol=1e-3
    )


@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize(("family", "link"), [model for model in MODELS if model not in COUNT_MODELS])
def test_fit_is_equivariant_to_response_scale(family, link, unit):
    analysis = simulate_analysis()
    y = simulate_response(analysis, family)
    np.testing.assert_allclose(
        fit_null(analysis, unit * y, family, link).mean / unit, fit_null(analysis, y, family, link).mean, rtol=1e-3
    )


def test_fit_is_invariant_to_collinear_and_rescaled_covariates():
    analysis = simulate_analysis()
    y = simulate_response(analysis)
    z = analysis.z
    redundant = np.c_[1e9 + 1e3 * z[:, 0], 1e-9 * z[:, 1], z[:, 0] - z[:, 1], np.full(len(z), 0.1), analysis.group == 1]
    np.testing.assert_allclose(fit_null(replace(analysis, z=redundant), y).mean, fit_null(analysis, y).mean, rtol=1e-6)


@pytest.mark.parametrize(("mean", "dispersion"), [(0.3, 2.0), (4, 0.4), (300, 0.05), (30, 5.0)])
def test_dispersion_is_close_to_maximum_likelihood(mean, dispersion):
    analysis = simulate_analysis(n=4000)
    rng = np.random.default_rng(0)
    y = rng.poisson(rng.gamma(1 / dispersion, dispersion * mean * np.exp(analysis.z[:, 0] / 2))).astype(float)
    actual = fit_null(analysis, y, dispersion="auto")
    start = [np.log(mean)] * 3 + [0.5, 0, dispersion]
    expected = sm.NegativeBinomial(y, reference.build_design_matrix(analysis.z, analysis.group)).fit(start, disp=False)
    assert actual.dispersion == pytest.approx(expected.params[-1], rel=0.15)
    at_same_dispersion = fit_reference_null(analysis, y, "negative_binomial", "log", dispersion=actual.dispersion)
    np.testing.assert_allclose(actual.mean, at_same_dispersion[0], rtol=2e-3)


def test_underdispersed_counts_get_poisson_fit():
    analysis = simulate_analysis()
    y = np.random.default_rng(0).binomial(8, 0.5, analysis.sample_count).astype(float)
    actual = fit_null(analysis, y, dispersion="auto")
    assert actual.dispersion == 0
    np.testing.assert_allclose(actual.mean, fit_reference_null(analysis, y, "poisson", "log")[0], rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "link", "as_column"),
    [(*model, False) for model in MODELS if model[0] != "gamma" and model != ("gaussian", "identity")]
    + [(*model, True) for model in COUNT_MODELS if model[1] not in ("identity", "sqrt")],
)
def test_all_zero_batch_does_not_affect_other_batches(family, link, as_column):
    analysis = simulate_analysis()
    is_other_batch = analysis.group > 0
    y = simulate_response(analysis, family) * is_other_batch
    expected = fit_reference_null(analysis, y, family, link, is_other_batch)[0]
    if as_column:
        analysis = replace(analysis, z=np.c_[analysis.z, ~is_other_batch], group=analysis.group // 2)
    actual = fit_null(analysis, y, family, link)
    assert np.isfinite(actual.residual).all()
    assert actual.mean[~is_other_batch].sum() < 0.05
    np.testing.assert_allclose(actual.mean[is_other_batch], expected, rtol=2e-3)


@pytest.mark.parametrize("link", FAMILY_LINKS["binomial"])
def test_all_one_binomial_batch_does_not_affect_other_batches(link):
    analysis = simulate_analysis()
    is_other_batch = analysis.group > 0
    y = np.where(is_other_batch, simulate_response(analysis, "binomial"), 1)
    expected = fit_reference_null(analysis, y, "binomial", link, is_other_batch)[0]
    np.testing.assert_allclose(fit_null(analysis, y, "binomial", link).mean[is_other_batch], expected, rtol=1e-3)


@pytest.mark.parametrize(("family", "link"), COUNT_MODELS)
def test_boundary_maximum_gives_finite_fit(family, link):
    for seed in range(20):
        analysis = simulate_analysis(seed=seed)
        y = simulate_response(analysis, family, seed=seed) * (analysis.z[:, 0] > 0.5)
        actual = fit_null(analysis, y, family, link, dispersion="auto")
        assert np.isfinite([actual.residual, actual.weight]).all(), seed
        assert stats.spearmanr(actual.mean, analysis.z[:, 0]).statistic > 0.3, seed


@pytest.mark.parametrize("dispersion", ["auto", 0, DISPERSION, 50])
@pytest.mark.parametrize("kind", ["outlier", "steep", "few"])
def test_ill_conditioned_fits_solve_score_equations(kind, dispersion):
    for seed in range(20):
        analysis = simulate_analysis(seed=seed)
        rng = np.random.default_rng(seed)
        mean = {"outlier": 0.1, "steep": np.exp(3 * analysis.z[:, 0]), "few": 0.012}[kind]
        y = rng.poisson(mean, analysis.sample_count).astype(float)
        y[0] += 5000 * (kind == "outlier")
        actual = fit_null(analysis, y, dispersion=dispersion)
        design = reference.build_design_matrix(analysis.z, analysis.group)
        score = design.T @ actual.residual
        assert score @ np.linalg.solve(design.T * actual.weight @ design, score) < 1e-3, seed


@pytest.mark.parametrize(("family", "link"), [("negative_binomial", "log"), ("gamma", "log"), ("gaussian", "identity")])
def test_fit_with_offset_matches_statsmodels(family, link):
    analysis = simulate_analysis()
    offset = np.random.default_rng(0).normal(3, 0.7, analysis.sample_count)
    y = simulate_response(analysis, family, mean=np.exp(offset))
    design = reference.build_design_matrix(analysis.z, analysis.group)
    expected = sm.GLM(y, design, reference.create_family(family, link, DISPERSION), offset).fit(tol=1e-11).mu
    direct_fit = GLM(build_settings(family, link).test).fit(y, analysis.z, analysis.group, offset)
    for actual in (fit_null(replace(analysis, offset=offset), y, family, link), direct_fit):
        np.testing.assert_allclose(actual.mean, expected, rtol=1e-3)


@pytest.mark.parametrize("mean", [0.01, 0.2, 30])
def test_large_fit_is_within_twentieth_of_standard_error(mean):
    analysis = simulate_analysis(n=40_000, p=3, groups=20)
    is_rare_level = np.arange(analysis.sample_count) < 40
    analysis = replace(analysis, z=np.c_[analysis.z, is_rare_level])
    y = simulate_response(analysis, mean=mean * np.exp(analysis.z[:, 0] / 2 + 2 * is_rare_level)) * (analysis.group > 0)
    actual = fit_null(analysis, y, dispersion="auto")
    design = reference.build_design_matrix(analysis.z, analysis.group)
    score = design.T @ actual.residual
    assert score @ np.linalg.solve(design.T * actual.weight @ design, score) < 0.05**2 * design.shape[1]
    if mean > 0.1:
        assert actual.dispersion == pytest.approx(DISPERSION, rel=0.25)


@pytest.mark.parametrize("sample_count", [1500, 20_000])
@pytest.mark.parametrize(("family", "link"), MODELS)
def test_cached_fit_is_bit_identical_and_not_refitted(family, link, sample_count, monkeypatch):
    analysis = simulate_analysis(n=sample_count)
    y = simulate_response(analysis, family)
    expected = fit_null(analysis, y, family, link, dispersion="auto")
    monkeypatch.setattr(fit_cache, "fit_glm", None)
    actual = fit_null(analysis, y.copy(), family, link, dispersion="auto")
    for name in ("mean", "residual", "weight", "dispersion"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))


def test_cache_distinguishes_responses_with_same_name():
    analysis = simulate_analysis(n=1500)
    y = simulate_response(analysis)
    fit_null(analysis, y)
    shuffled = np.random.default_rng(0).permutation(y)
    np.testing.assert_array_equal(fit_null(analysis, shuffled).mean, fit_null(replace(analysis), shuffled).mean)
