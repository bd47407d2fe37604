"""Adaptive BH against its definition, on complete streams of losses."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from statsmodels.stats.multitest import multipletests

from permscreen.config.settings import Settings
from permscreen.screen.stopping import (
    UNLIMITED_DRAWS,
    StoppingRule,
    compute_q_values,
    count_losses_until,
    find_discoveries,
)

SCREENS = st.tuples(st.integers(0, 2**32), st.integers(1, 400), st.sampled_from([0, 0.05, 0.5, 1]))
RULES = st.builds(
    StoppingRule, st.sampled_from([1, 5, 15]), st.sampled_from([1, 2]), st.sampled_from([0.01, 0.1, 0.37])
)


def simulate_loss_times(seed, pair_count, effect_fraction, max_losses):
    rng = np.random.default_rng(seed)
    p_values = rng.uniform(size=pair_count) ** np.where(rng.uniform(size=pair_count) < effect_fraction, 6, 1)
    return rng.geometric(np.maximum(p_values, 1e-9)[:, None], (pair_count, max_losses)).cumsum(axis=1)


def get_state(times, limit):
    """Return t and K of pairs that were run to `limit` draws."""
    draws = np.minimum(times[:, -1], limit)
    return draws, (times <= draws[:, None]).sum(axis=1)


def run_algorithm_5(times, stopping):
    """In each round, all running pairs go to the t at which BH would admit them."""
    running_count = len(times)
    while True:
        limit = np.ceil(stopping.sides * stopping.losses * len(times) / (stopping.fdr * running_count))
        limit = min(int(limit), stopping.max_draws)
        previous_count = running_count
        running_count = int((times[:, -1] > limit).sum())
        if running_count in (0, previous_count):
            return get_state(times, limit)


def run_random_schedule(times, stopping, weights):
    """Draw past each horizon by random factors, then report each pair at its final horizon."""
    rng = np.random.default_rng(0)
    limits = np.minimum(rng.integers(1, 5_000, len(times)), stopping.max_draws)
    while True:
        draws, loss_counts = get_state(times, limits)
        horizons = stopping.get_pair_horizons(stopping.find_horizon(draws, loss_counts, weights), weights)
        if not (stopping.is_running(loss_counts) & (draws < horizons)).any():
            final_draws = np.minimum(draws, horizons)
            return final_draws, count_losses_until(final_draws, np.where(times <= draws[:, None], times, 0))
        limits = np.maximum(limits, (horizons * rng.uniform(1, 3, len(times))).astype(int))
        limits = np.minimum(limits, stopping.max_draws)


@given(SCREENS, RULES, st.sampled_from([0, 1.5]))
def test_discoveries_equal_weighted_bh_on_limits(screen, stopping, log_weight_sd):
    times = simulate_loss_times(*screen, stopping.losses)
    weights = np.random.default_rng(screen[0]).lognormal(0, log_weight_sd, len(times))
    limits = np.minimum(stopping.sides * stopping.losses / times[:, -1], 1)
    p_values = stopping.compute_p_values(*run_random_schedule(times, stopping, weights))
    expected = multipletests(limits / weights, method="fdr_bh")[1] <= stopping.fdr
    assert np.array_equal(find_discoveries(p_values / weights, stopping.fdr), expected)


@given(SCREENS, RULES, st.sampled_from([UNLIMITED_DRAWS, 50, 2_000]))
@example((423, 100, 0), StoppingRule(15, 2, 0.1), UNLIMITED_DRAWS)
def test_any_schedule_with_unit_weights_equals_algorithm_5(screen, rule, max_draws):
    stopping = StoppingRule(rule.losses, rule.sides, rule.fdr, max_draws)
    times = simulate_loss_times(*screen, stopping.losses)
    actual = run_random_schedule(times, stopping, np.ones(len(times)))
    np.testing.assert_array_equal(actual, run_algorithm_5(times, stopping))


@given(st.lists(st.floats(0, 1) | st.sampled_from([0.01, 0.05]), min_size=1, max_size=60))
def test_q_values_match_statsmodels(values):
    p = np.array(values)
    np.testing.assert_allclose(compute_q_values(p), multipletests(p, method="fdr_bh")[1], rtol=1e-12, atol=1e-300)
    assert np.array_equal(find_discoveries(p, 0.1), compute_q_values(p) <= 0.1)


def test_p_values_of_stopped_running_and_fixed_pairs():
    draws = np.array([15, 600, 1000])
    loss_counts = np.array([15, 15, 3])
    assert StoppingRule(15, 1, 0.1).compute_p_values(draws, loss_counts).tolist() == [1, 15 / 600, 15 / 1012]
    assert StoppingRule(15, 2, 0.1).compute_p_values(draws, loss_counts).tolist() == [1, 30 / 600, 30 / 1012]
    assert StoppingRule(0, 2, 0.1, 999).compute_p_values(np.full(3, 999), np.array([0, 9, 600])).tolist() == [
        0.002,
        0.02,
        1,
    ]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, StoppingRule(15, 2, 0.1)),
        ({"test": {"method": "pcm"}, "resampling": {"max_permutations": 500}}, StoppingRule(15, 1, 0.1, 500)),
        ({"resampling": {"method": "fixed"}, "test": {"side": "absolute"}}, StoppingRule(0, 1, 0.1, 9_999)),
        ({"resampling": {"method": "asymptotic"}}, StoppingRule(0, 2, 0.1, 0)),
        ({"resampling": {"method": "sign_flip", "losses": 7}, "fdr": 0.05}, StoppingRule(7, 2, 0.05)),
    ],
)
def test_rule_follows_settings(settings, expected):
    assert StoppingRule.from_settings(Settings.model_validate(settings)) == expected
