"""The centered score test against a dense reference, and its draws against their exact distribution."""

from collections import Counter
from itertools import combinations, product

import numpy as np
import pytest
from scipy import stats

from permscreen.config.settings import Settings
from permscreen.kernels.centered_design import CHUNK_COUNT, STORED_DRAWS
from permscreen.kernels.centered_test import HALF_INFORMATION, MAXIMUM, SQUARE_UNIT, SUM, TargetDraws
from permscreen.kernels.losses import create_permutation_state
from permscreen.kernels.staged_losses import DIRECT_DRAWS
from permscreen.screen.analysis import Analysis, Exposure, Response
from permscreen.screen.methods import create_method
from permscreen.screen.methods.centered_layout import build_centered_design, center_covariates
from permscreen.screen.models.glm import compute_null_fitted_values
from permscreen.screen.models.sample_order import get_sample_order

FIRST = np.zeros(1, np.int64)
DESIGNS = ["controls", "few_controls", "rest"]


def create_settings(**test_options):
    return Settings(test={"exposure_fit": "strata"} | test_options)


def simulate_analysis(design, sample_count=900, treated_count=80, stratum_count=15, seed=0):
    rng = np.random.default_rng(seed)
    strata = rng.integers(stratum_count, size=sample_count)
    treated = np.sort(rng.choice(sample_count, treated_count, replace=False))
    pool = np.zeros(sample_count, int)
    if design != "rest":
        pool[rng.random(sample_count) > (0.4 if design == "controls" else 0.08)] = -1
        pool[treated] = -1
    z = rng.normal(size=(sample_count, 2))
    return Analysis(strata % 3, z, strata, pool, (Exposure("A", treated),), np.ones(sample_count))


def simulate_response(analysis, mean=2.0, fold_change=1.0, seed=1):
    means = mean * np.exp(0.3 * analysis.z[:, 0] + 0.2 * analysis.group)
    means[analysis.exposures[0].treated] *= fold_change
    return Response("y", np.random.default_rng(seed).negative_binomial(3, 3 / (3 + means)).astype(float))


def list_stored_draws(analysis):
    """Return the samples that each stored draw treats, with shape (draws, treated), decoded from the design."""
    order = get_sample_order(analysis)
    design = build_centered_design(order, center_covariates(order), seed=0)
    slot_count = len(design.slot_rows)
    mask_bits = np.unpackbits(design.masks.view(np.uint8), bitorder="little").reshape(CHUNK_COUNT, slot_count, -1)
    pool_samples = (design.row_starts[:, None] + design.shuffles)[:, design.slot_rows]
    samples = np.where(mask_bits, design.slot_samples[:, None], pool_samples).transpose(0, 2, 1)
    return order.order[samples[samples < analysis.sample_count]].reshape(STORED_DRAWS, -1)


def compute_reference(analysis, response, treated_sets):
    """Return N and V of each set of treated samples, and n."""
    samples = analysis.get_pair_samples(analysis.exposures[0])
    residual = compute_null_fitted_values(analysis, create_settings(), response).residual[samples.rows]
    sizes = np.diff(samples.bounds)
    fractions = np.repeat(np.add.reduceat(samples.x, samples.bounds[:-1]) / sizes, sizes)
    x = np.zeros((len(treated_sets), analysis.sample_count))
    np.put_along_axis(x, treated_sets, 1, axis=1)
    terms = (x[:, samples.rows] - fractions) * residual
    return terms.sum(axis=1), (terms**2).sum(axis=1), len(residual)


def compute_statistics(analysis, response, treated_sets):
    total, variance, sample_count = compute_reference(analysis, response, treated_sets)
    return total / np.sqrt(variance - total**2 / sample_count)


def run_test(analysis, response, limit, max_losses=0, **test_options):
    state = create_permutation_state(1, max_losses)
    create_method(analysis, create_settings(**test_options)).run_permutations(response, FIRST, state, limit)
    return state


@pytest.mark.parametrize(("pool_count", "outside_count", "inside_count"), [(4, 2, 0), (2, 4, 0), (5, 0, 2), (4, 1, 1)])
def test_stored_draws_are_uniform_over_all_arrangements(pool_count, outside_count, inside_count):
    size = pool_count + outside_count
    treated = np.arange(pool_count - inside_count, size)
    pool = np.tile(np.repeat([0, -1], [pool_count, outside_count]), 2)
    exposure = Exposure("A", np.r_[treated, treated + size])
    analysis = Analysis(np.zeros(2 * size, int), np.empty((2 * size, 0)), np.repeat([0, 1], size), pool, (exposure,))
    counts = Counter(tuple(sorted(draw)) for draw in list_stored_draws(analysis).tolist())
    per_stratum = [combinations(range(start, start + size), len(treated)) for start in (0, size)]
    arrangements = [first + second for first, second in product(*per_stratum)]
    assert set(counts) <= set(arrangements)
    assert stats.chisquare([counts[arrangement] for arrangement in arrangements]).pvalue > 1e-3


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("side", ["both", "left", "right", "absolute"])
def test_statistic_and_direct_losses_match_reference(design, side):
    analysis = simulate_analysis(design)
    response = simulate_response(analysis, fold_change=1.1)
    observed = compute_statistics(analysis, response, analysis.exposures[0].treated[None])[0]
    permuted = compute_statistics(analysis, response, list_stored_draws(analysis)[:DIRECT_DRAWS])
    left = np.sum(permuted <= observed)
    right = np.sum(permuted >= observed)
    expected = {
        "both": min(left, right),
        "left": left,
        "right": right,
        "absolute": np.sum(abs(permuted) >= abs(observed)),
    }
    state = run_test(analysis, response, DIRECT_DRAWS, side=side)
    assert state.statistic[0] == pytest.approx(observed, abs=1e-5)
    assert min(state.left[0], state.right[0]) == expected[side]


@pytest.mark.parametrize("design", DESIGNS)
def test_recombined_draws_approximate_full_permutation_tail(design):
    analysis = simulate_analysis(design)
    response = simulate_response(analysis, mean=0.5, fold_change=1.25)
    samples = analysis.get_pair_samples(analysis.exposures[0])
    rng = np.random.default_rng(0)
    blocks = [
        np.tile(samples.x[start:stop], (20_000, 1))
        for start, stop in zip(samples.bounds, samples.bounds[1:], strict=False)
    ]
    x = np.hstack([rng.permuted(block, axis=1) for block in blocks])
    permuted = compute_statistics(analysis, response, samples.rows[np.nonzero(x)[1]].reshape(len(x), -1))
    state = run_test(analysis, response, 200_000, side="right")
    expected = np.mean(permuted >= state.statistic[0])
    assert 1e-3 < expected < 0.5
    assert state.right[0] / state.draws[0] == pytest.approx(expected, rel=0.4)


def test_state_at_earlier_limit_follows_from_loss_times():
    analysis = simulate_analysis("controls")
    spans_both_stages = []
    for fold_change in np.linspace(1.2, 1.5, 7):
        response = simulate_response(analysis, fold_change=fold_change)
        loss_times = run_test(analysis, response, 10**5, max_losses=100).loss_times[0]
        spans_both_stages.append(0 < loss_times[0] < DIRECT_DRAWS < loss_times.max())
        for limit in (100, DIRECT_DRAWS, DIRECT_DRAWS + 1, 3_000):
            expected = np.sum((loss_times > 0) & (loss_times <= limit))
            assert run_test(analysis, response, limit, max_losses=100).left[0] == expected
    assert any(spans_both_stages)


def test_p_values_hold_their_level_beyond_direct_draws():
    rng = np.random.default_rng(0)
    strata = rng.integers(12, size=6_400)
    pool = np.repeat([0, -1], [400, 6_000])
    exposures = tuple(Exposure(f"T{index}", 400 + 20 * index + np.arange(20)) for index in range(300))
    analysis = Analysis(strata, np.empty((6_400, 0)), strata, pool, exposures, np.ones(6_400))
    method = create_method(analysis, create_settings(null_fit="gene"))
    p_values = []
    for mean in np.geomspace(0.1, 10, 200):
        state = create_permutation_state(300, 5)
        method.run_permutations(Response(str(mean), rng.poisson(mean, 6_400) * 1.0), np.arange(300), state, 20_000)
        p_values.append(10 / (state.draws + 5 - state.left))
    for level in (0.05, 0.005, 0.001):
        assert 0.5 * level < np.mean(np.array(p_values) <= level) < level + 4 * np.sqrt(level / 60_000)


def test_target_draws_match_reference():
    analysis = simulate_analysis("controls")
    method = create_method(analysis, create_settings())
    treated_sets = np.vstack([analysis.exposures[0].treated, list_stored_draws(analysis)[:100]])
    targets = TargetDraws(np.array([100]), FIRST, np.zeros((2, 101), np.uint32))
    squares = []
    weights = []
    for seed, mean in enumerate((0.2, 1, 8)):
        response = simulate_response(analysis, mean, fold_change=1.3, seed=seed)
        observed = method.run_with_targets(response, FIRST, create_permutation_state(1, 0), FIRST, targets)
        total, variance, _ = compute_reference(analysis, response, treated_sets)
        residual_variance = np.mean(compute_null_fitted_values(analysis, create_settings(), response).residual ** 2)
        null_variance = observed.null_variance[0] * residual_variance
        assert null_variance == pytest.approx(total[1:].var(), rel=0.45)
        squares.append(total**2 / (2 * null_variance + variance) * 3)
        weights.append(observed.information[0] / (observed.information[0] + HALF_INFORMATION))
    np.testing.assert_allclose(targets.values[SUM] / SQUARE_UNIT, np.array(weights) @ squares, atol=0.03)
    np.testing.assert_allclose(targets.values[MAXIMUM] / SQUARE_UNIT, np.max(squares, axis=0), atol=0.02)


@pytest.mark.parametrize("cause", ["confounded", "few_strata", "misfit"])
def test_unsuitable_pair_gets_algorithm_2(cause):
    analysis = simulate_analysis("controls", 3_000, 400, stratum_count=3 if cause == "few_strata" else 15)
    treated = analysis.exposures[0].treated
    if cause == "confounded":
        analysis.z[treated, 1] += 1.5
    response = simulate_response(analysis)
    if cause == "misfit":
        response.y[np.setdiff1d(np.flatnonzero(analysis.pool < 0), treated)] *= 4
    actual = run_test(analysis, response, 500, max_losses=15)
    expected = run_test(analysis, response, 500, max_losses=15, exposure_fit="covariates")
    for actual_column, expected_column in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_column, expected_column)


@pytest.mark.parametrize("exposure_fit", ["strata", "covariates"])
@pytest.mark.parametrize("design", ["controls", "rest"])
@pytest.mark.parametrize("imbalance", [-0.3, 0.3])
def test_p_value_without_treated_counts_is_probability_of_no_counts(exposure_fit, design, imbalance):
    rng = np.random.default_rng(0)
    sample_count = 20_000
    z = rng.normal(size=(sample_count, 1))
    treated = np.sort(np.argsort(imbalance * z[:, 0] + rng.gumbel(size=sample_count))[-250:])
    strata = rng.integers(16, size=sample_count)
    pool = np.zeros(sample_count, int)
    if design == "controls":
        pool[treated] = -1
    analysis = Analysis(strata % 2, z, strata, pool, (Exposure("A", treated),), np.ones(sample_count))
    y = rng.poisson(0.006 * np.exp(0.4 * z[:, 0])).astype(float)
    y[treated] = 0
    method = create_method(analysis, create_settings(exposure_fit=exposure_fit, side="left"))
    state = create_permutation_state(1, 0)
    method.run_permutations(Response("y", y), FIRST, state, 1000)
    expected = stats.hypergeom.pmf(0, sample_count, np.count_nonzero(y), len(treated))
    assert state.left[0] / state.draws[0] == pytest.approx(expected, rel=0.25)
    assert method.estimate_tail_p_values(Response("y", y), FIRST)[0] == pytest.approx(expected, rel=0.5)
