"""The improvement in fit against its reference implementation."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from permscreen.config.settings import Settings
from permscreen.kernels.improvement_interval import BootstrapSpec, FitSummary, estimate_interval
from permscreen.kernels.moments import add_fitted_values, sum_features
from permscreen.kernels.smoothness import CROSS_VALIDATED, evaluate_draws, fit_direction
from permscreen.kernels.squared_error import sum_pool_moments
from permscreen.screen.analysis import Analysis, Exposure, Response
from permscreen.screen.improvement import ImprovementEstimator, summarized
from permscreen.screen.improvement.designs import DesignBuilder
from permscreen.screen.improvement.directions import Directions
from permscreen.screen.improvement.permutations import ScorePermutations
from permscreen.screen.improvement.samples import allocate_padded
from permscreen.screen.improvement.squared_error import build_complete_basis
from permscreen.screen.models.bases import Eigenbasis
from permscreen.screen.random_streams import create_generator
from tests.reference import improvement as reference

DRAW_COUNT = 20_000


def estimate_pair(analysis, y, **options):
    columns = ImprovementEstimator(analysis, Settings(improvement=options)).estimate_pairs(
        Response("y", y), np.array([0])
    )
    return {name: values[0] for name, values in columns.items()}


@given(st.integers(1, 11), st.integers(1, 11), st.integers(0, 1200))
def test_kernels_match_matrix_products(row_count, effect_count, sample_count):
    rng = np.random.default_rng(sample_count)
    effect_count = min(effect_count, row_count)
    rows = allocate_padded(row_count, sample_count)
    features = rows[:, :sample_count]
    features[:] = rng.normal(size=features.shape)
    weights = rng.normal(size=sample_count)
    coefficients = rng.normal(size=row_count)

    sums = np.ones(row_count)
    sum_features(rows, weights, sums)
    np.testing.assert_allclose(sums, 1 + features @ weights, atol=1e-10)
    fitted = np.ones(sample_count)
    add_fitted_values(rows, coefficients, fitted)
    np.testing.assert_allclose(fitted, 1 + coefficients @ features, atol=1e-10)
    is_first_group = np.arange(sample_count) < sample_count // 3
    expected = np.vstack([is_first_group, ~is_first_group, features]) * weights @ features[:effect_count].T
    moments = sum_pool_moments(rows, weights, np.array([0, sample_count // 3, sample_count]), effect_count)
    np.testing.assert_allclose(moments, expected, atol=1e-3)


def generate_moments(seed, size):
    rng = np.random.default_rng(seed)
    h = rng.normal(size=(60, size)) * np.exp(rng.normal(0, 1, size))
    epsilon = rng.normal(size=60) + h @ rng.normal(size=size) * rng.choice([0, 0.2, 1])
    return h, epsilon, h.T @ h / 60, h.T @ epsilon / 60


def evaluate_as_draw(score, covariance, rule):
    return evaluate_draws(np.repeat(score[:, None], 16, axis=1).astype(np.float32), covariance, rule)[-1]


@given(st.integers(0, 10**6), st.integers(1, 12), st.floats(-3, 8))
def test_closed_form_matches_general_solver(seed, size, log_bound):
    _, _, h1, h2 = generate_moments(seed, size)
    directions = Directions.from_gram(h1)
    arguments = (h2 @ directions.vectors, np.eye(size), directions.build_rule(np.exp(log_bound), 1))
    penalty_bound = np.exp(log_bound) * reference.compute_min_roughness(h1)
    expected = reference.solve_equation_21(h1, h2, np.eye(size), penalty_bound)
    assert fit_direction(*arguments)[0] == pytest.approx(expected, rel=1e-6)
    assert evaluate_as_draw(*arguments) == pytest.approx(expected, rel=1e-5)


@given(st.integers(0, 10**6), st.integers(2, 8))
def test_cross_validation_matches_leave_one_out(seed, size):
    h, epsilon, h1, h2 = generate_moments(seed, size)
    directions = Directions.from_gram(h1)
    score = h2 @ directions.vectors
    covariance = np.cov((h @ directions.vectors * epsilon[:, None]).T) / len(h)
    rule = directions.build_rule(CROSS_VALIDATED, 1)
    value, coefficients = fit_direction(score, covariance, rule)
    min_roughness = reference.compute_min_roughness(h1)
    bound = coefficients**2 @ directions.roughness / (coefficients @ coefficients)
    assert value == pytest.approx(reference.solve_equation_21(h1, h2, np.eye(size), bound * min_roughness), rel=1e-6)
    assert evaluate_as_draw(score, covariance, rule) == pytest.approx(value, rel=1e-5)

    # A candidate's weights are those of ridge, rescaled so that the smoothest direction is not shrunk.
    weights = rule.shrinkage[::2].astype(float)
    penalties = (1 - weights[:, -1]) / (weights[:, -1] * directions.roughness[-1] - 1)
    losses = [reference.compute_leave_one_out_loss(h, epsilon, rho / min_roughness, 1 + rho) for rho in penalties]
    selected = np.argmin(np.abs(weights - coefficients / score * (score[0] / coefficients[0])).sum(axis=1))
    assert losses[selected] == pytest.approx(min(losses), rel=1e-6)


@pytest.mark.parametrize("draw_count", [39, 499])
@pytest.mark.parametrize("pooled_variance", [0.25, 4.0])
def test_interval_uses_order_statistics_of_larger_draws(draw_count, pooled_variance):
    normals = np.random.default_rng(0).standard_normal((2, 600), np.float32)
    fit = FitSummary(np.array([2.5]), 6.25, 6.25, np.diag([1.0, 9.0]), np.array([[pooled_variance]]), 100)
    rule = Directions.from_gram(np.eye(1)).build_rule(CROSS_VALIDATED, 1)
    _, low, high, p_value = estimate_interval(fit, rule, BootstrapSpec(normals, 7, draw_count))
    t = max(pooled_variance, 1) * normals[0, 7 : 7 + draw_count] ** 2
    errors = np.sort(t + 3 * np.abs(normals[1, 7 : 7 + draw_count]))
    t_quantile = np.sort(t)[int(np.ceil(0.975 * (draw_count + 1))) - 1]
    assert high == pytest.approx(6.25 + errors[round(0.95 * (draw_count + 1)) - 1])
    assert low == pytest.approx(max(2.5 - np.sqrt(t_quantile), 0) ** 2, abs=1e-5)
    assert p_value == (1 + np.sum(t >= 6.25)) / (draw_count + 1)


def simulate_screen(*, is_in_pool, sample_count=420, treated_fraction=0.25, effect=1.0):
    """Three groups, two covariates of which one drives X, and cells of other targets that the pair must ignore."""
    rng = np.random.default_rng(3)
    group = rng.integers(3, size=sample_count)
    z = rng.normal(size=(sample_count, 2))
    is_other = np.arange(sample_count) % 7 == 0
    x = (rng.random(sample_count) < treated_fraction * (1 + 0.6 * np.tanh(z[:, 0]))) & ~is_other
    y = np.sin(z[:, 0]) + group + effect * x * (0.4 + 0.5 * z[:, 1]) + rng.normal(size=sample_count) + 50 * is_other
    pool = np.where(is_other | (x & (not is_in_pool)), -1, 0)
    analysis = Analysis(group, z, 2 * group + (z[:, 0] > 0), pool, (Exposure("x", np.flatnonzero(x)),))
    return analysis, x.astype(float), y, ~is_other


@pytest.fixture(params=[True, False], ids=["inside the pool", "outside the pool"])
def screen(request):
    return simulate_screen(is_in_pool=request.param)


def compute_dense_terms(analysis, x, y, rows):
    basis = Eigenbasis(analysis.z, analysis.group, create_generator(0, "basis"))
    features = basis(analysis.z[rows], analysis.group[rows]).T.astype(float)
    epsilon, degrees_of_freedom = reference.fit_kernel_ridge(features[:, 1:], analysis.group[rows], y[rows])
    nu, _ = reference.fit_kernel_ridge(features[:, 1:], analysis.group[rows], x[rows])
    return nu[:, None] * features[:, : basis.effect_count], epsilon, degrees_of_freedom


@pytest.mark.parametrize("bound", [1.0, 20.0, 300.0])
def test_estimate_matches_dense_reference(screen, bound):
    analysis, x, y, rows = screen
    h, epsilon, _ = compute_dense_terms(*screen)
    h1 = h.T @ h / len(h)
    h2 = h.T @ epsilon / len(h)
    expected = reference.solve_equation_21(h1, h2, np.eye(len(h1)), bound * reference.compute_min_roughness(h1))
    actual = estimate_pair(analysis, y, smoothness=bound)
    assert actual["improvement"] == pytest.approx(expected, rel=1e-6)
    assert actual["share_of_variance"] == pytest.approx(expected / np.mean(epsilon**2), rel=1e-6)
    assert actual["improvement_per_cell"] == pytest.approx(expected / x[rows].var(), rel=1e-6)


def test_interval_matches_sums_of_multipliers(screen):
    analysis, _, y, _ = screen
    h, epsilon, degrees_of_freedom = compute_dense_terms(*screen)
    f = h @ np.linalg.lstsq(h, epsilon)[0]
    actual = estimate_pair(analysis, y, smoothness=1e12, null_draws="multiplier", draws=DRAW_COUNT)
    decrease = reference.compute_one_step_error(epsilon, 0) - reference.compute_one_step_error(epsilon, f)
    assert actual["improvement"] == pytest.approx(decrease)

    t, u = reference.draw_multiplier_statistics(h, epsilon, f, DRAW_COUNT, np.random.default_rng(0))
    inflation = len(h) / degrees_of_freedom
    expected = np.quantile(t * inflation + u * np.sqrt(inflation), 0.95)
    assert actual["improvement_high"] - actual["improvement"] == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("is_in_pool", [True, False])
@pytest.mark.parametrize("treated_fraction", [0.03, 0.14])
@pytest.mark.parametrize("effect", [0.5, 10.0])
def test_summarized_pool_matches_complete_computation(monkeypatch, is_in_pool, treated_fraction, effect):
    analysis, _, y, _ = simulate_screen(
        is_in_pool=is_in_pool, sample_count=5000, treated_fraction=treated_fraction, effect=effect
    )
    assert DesignBuilder(analysis, Settings(), with_permutations=False).get_summarized_design(analysis.exposures[0])
    actual = estimate_pair(analysis, y)
    monkeypatch.setattr(summarized, "MIN_POOL_SIZE", np.inf)
    expected = estimate_pair(analysis, y)
    for name in ("improvement", "share_of_variance"):
        width = expected[f"{name}_high"] - expected[f"{name}_low"]
        for column in (name, f"{name}_low", f"{name}_high"):
            assert actual[column] == pytest.approx(expected[column], abs=0.1 * width)


@pytest.mark.parametrize("has_doses", [False, True])
def test_permuted_scores_have_moments_of_stratified_shuffles(screen, has_doses):
    analysis, x, y, _ = screen
    rng = np.random.default_rng(0)
    effect_count = 3
    designs = DesignBuilder(analysis, Settings(), with_permutations=True)
    samples = designs.get_complete_design(analysis.exposures[0], half=None).samples
    x = (x * rng.uniform(1, 3, len(x)) if has_doses else x)[samples.rows]
    y = y[samples.rows]
    functions = np.array([x, x**2] if has_doses else [x])
    _, directions = build_complete_basis(samples, functions, effect_count)
    permutations = ScorePermutations(samples, functions, effect_count, directions.vectors)
    actual = permutations.create_sampler(y, len(y))(np.uint64(1), DRAW_COUNT)

    g = np.hstack([block.features[:effect_count, : len(block)] for block in samples.blocks])
    order = np.tile(range(len(x)), (DRAW_COUNT, 1))
    for stratum in np.unique(samples.strata):
        order[:, samples.strata == stratum] = rng.permuted(order[:, samples.strata == stratum], axis=1)
    expected = np.hstack([row[order] @ (g * y).T for row in functions]) / len(x) @ permutations.vectors
    scale = expected.std(axis=0)
    assert actual.mean(axis=0) / scale == pytest.approx(0, abs=0.03)
    assert np.cov((actual / scale).T) == pytest.approx(np.corrcoef(expected.T), abs=0.05)


def test_mutual_information_of_small_table_is_plug_in():
    rng = np.random.default_rng(0)
    x = rng.integers(3, size=5_000)
    y = rng.binomial(3, 0.3 + 0.15 * x).astype(float)
    zeros = np.zeros(len(x), int)
    exposure = Exposure("x", np.flatnonzero(x), dose=x[x > 0].astype(float))
    analysis = Analysis(zeros, np.empty((len(x), 0)), zeros, zeros, (exposure,))
    actual = estimate_pair(analysis, y, measure="mutual_information", smoothness=1e9)
    assert actual["improvement"] == pytest.approx(reference.compute_plug_in_information(x, y), rel=1e-6)

    binary = replace(analysis, exposures=(Exposure("x", np.flatnonzero(x)),))
    actual = estimate_pair(binary, y, measure="mutual_information", smoothness=1e9)
    assert actual["improvement"] == pytest.approx(reference.compute_plug_in_information(x > 0, y), rel=1e-6)
