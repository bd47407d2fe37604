"""Tail estimates against plain permutation and exact counts."""

from dataclasses import replace
from functools import partial
from math import comb

import numpy as np
import pytest

from permscreen.config.settings import Settings
from permscreen.screen.analysis import Analysis, Exposure, Response
from permscreen.screen.centered_tails import estimate_centered_tails
from simulation.tails import (
    CenteredStatistic,
    Design,
    count_score_tail,
    count_tail,
    estimate_score_tail,
    simulate_near_tail,
    simulate_pair,
)

MAX_RATIO = 1.5
LOSS_COUNT = 400


def assert_close_ratio(actual, expected, max_ratio=MAX_RATIO):
    assert 1 / max_ratio < actual / expected < max_ratio


def assert_score_tail_matches_permutation(analysis, response, **test_options):
    expected, loss_count = count_score_tail(analysis, response, LOSS_COUNT, 10**7, **test_options)
    assert loss_count >= 100
    assert_close_ratio(estimate_score_tail(analysis, response, seed=1, **test_options), expected)


@pytest.mark.parametrize(
    ("design", "log_fold_change"),
    [
        (Design(1000, 60, 60, 5, "both"), -0.3),
        (Design(1000, 60, 10, 0.1, "both"), 1),
        (Design(1000, 40, 3, 0.3, "both", has_covariates=False), 0.5),
        (Design(500, 20, 2, 20, "both"), 3),
        (Design(500, 5, 1, 20, "both"), -2),
        (Design(10, 8, 1, 0.5, "both"), 1),
        (Design(15, 80, 1, 5, "both"), -1),
        (Design(700, 70, 1, 1, "both"), 0.3),
    ],
    ids=str,
)
def test_centered_tail_matches_permutation_on_every_side(design, log_fold_change):
    statistic = CenteredStatistic(*simulate_pair(design, log_fold_change))
    permuted = np.sort(statistic.draw_statistics(300_000))
    left, right = permuted[[150, -150]]
    for side, threshold in [("left", left), ("right", right), ("both", left), ("both", right), ("absolute", left)]:
        assert_close_ratio(statistic.estimate_tail(threshold, side), count_tail(permuted, threshold, side))


def test_centered_tail_of_treated_samples_inside_pool():
    analysis, response = simulate_pair(Design(1000, 60, 10, 2, "both"), -0.5)
    statistic = CenteredStatistic(replace(analysis, pool=np.zeros_like(analysis.pool)), response)
    permuted = statistic.draw_statistics(300_000)
    threshold = np.quantile(permuted, 5e-4)
    assert_close_ratio(statistic.estimate_tail(threshold, "left"), count_tail(permuted, threshold, "left"))


@pytest.mark.parametrize("treated_positives", [4, 8, 16, 28])
def test_binary_response_has_hypergeometric_tail(treated_positives):
    """Without covariates, T increases with the number of treated positives. The tails reach 1e-40."""
    sample_count = 2000
    treated_count = 50
    positive_count = 40
    y = np.zeros(sample_count)
    y[:treated_positives] = 1
    y[treated_count : treated_count + positive_count - treated_positives] = 1
    zeros = np.zeros(sample_count, int)
    analysis = Analysis(zeros, np.empty((sample_count, 0)), zeros, zeros, (Exposure("a", np.arange(treated_count)),))
    extreme_set_count = sum(
        comb(positive_count, count) * comb(sample_count - positive_count, treated_count - count)
        for count in range(treated_positives, positive_count + 1)
    )
    expected = extreme_set_count / comb(sample_count, treated_count)
    statistic = CenteredStatistic(analysis, Response("gene", y))
    max_ratio = MAX_RATIO if expected > 1e-7 else 10
    assert_close_ratio(statistic.estimate_tail(statistic.observed, "right"), expected, max_ratio)
    assert_close_ratio(estimate_score_tail(analysis, Response("gene", y), side="right"), expected, max_ratio)


@pytest.mark.parametrize("sign", [-1, 1])
def test_centered_tail_decreases_with_threshold_to_floor(sign):
    statistic = CenteredStatistic(*simulate_pair(Design(3000, 2000, 10, 5, "both"), sign * 1.5))
    tails = [statistic.estimate_tail(sign * threshold, "both") for threshold in np.linspace(3, 45, 43)]
    assert tails == sorted(tails, reverse=True)
    assert len(set(tails)) > 25
    assert tails[-1] == 1e-300


def test_centered_tail_is_independent_of_other_pairs():
    analysis, response = simulate_pair(Design(500, 100, 5, 0.2, "both"), 1)
    treated = analysis.exposures[0].treated
    analysis = replace(analysis, exposures=tuple(Exposure(str(size), treated[:size]) for size in (6, 40, 100)))
    estimate = partial(estimate_centered_tails, analysis, Settings(), response)
    together = estimate(np.arange(3), [1.8, 3.0, 3.5])
    assert together.tolist() == [estimate([0], [1.8])[0], estimate([1], [3.0])[0], estimate([2], [3.5])[0]]


@pytest.mark.parametrize(
    "design",
    [
        Design(1000, 60, 10, 5, "right"),
        Design(1000, 60, 10, 0.02, "right"),
        Design(1000, 120, 10, 0.2, "left"),
        Design(500, 15, 2, 20, "right"),
        Design(30, 300, 1, 2, "right"),
        Design(200, 200, 1, 0.5, "left"),
        Design(300, 40, 3, 1, "right", has_doses=True),
        Design(0, 150, 1, 5, "left", has_doses=True),
    ],
    ids=str,
)
def test_score_tail_matches_permutation(design):
    analysis, response = simulate_near_tail(design, 5e-4, partial(estimate_score_tail, side=design.side))
    assert_score_tail_matches_permutation(analysis, response, side=design.side)


@pytest.mark.parametrize("log_fold_change", [-0.35, 0.3])
@pytest.mark.parametrize("options", [{"side": "both"}, {"side": "absolute"}, {"studentize": "information"}], ids=str)
def test_two_sided_score_tail_matches_permutation(options, log_fold_change):
    assert_score_tail_matches_permutation(*simulate_pair(Design(1000, 60, 10, 5, "both"), log_fold_change), **options)


@pytest.mark.parametrize(
    ("design", "log_fold_change"),
    [
        (Design(500, 10, 2, 5, "right"), 1.4),
        (Design(500, 5, 1, 20, "left"), -4),
        (Design(1000, 60, 5, 1, "right", has_doses=True), 5),
    ],
    ids=str,
)
def test_score_tail_where_few_samples_determine_statistic(design, log_fold_change):
    """Permutations reach the observed T with residuals of a very different size from the observed ones."""
    assert_score_tail_matches_permutation(*simulate_pair(design, log_fold_change), side=design.side)


def test_score_tail_of_signed_exposure_is_deep():
    rng = np.random.default_rng(0)
    z, x, noise = rng.normal(size=(3, 120))
    zeros = np.zeros(len(x), int)
    analysis = Analysis(zeros, z[:, None], zeros, zeros, (Exposure("x", np.arange(len(x)), dose=x + z),))
    tails = [estimate_score_tail(analysis, Response("y", slope * x + noise), family="gaussian") for slope in (0.7, 1.5)]
    assert 0 < tails[1] < tails[0] < 1e-5


def test_score_tail_decreases_with_effect():
    pairs = [simulate_pair(Design(2000, 240, 10, 5, "left"), -effect) for effect in (0.3, 0.5, 0.7, 0.9, 1.2)]
    tails = [estimate_score_tail(*pair, side="left") for pair in pairs]
    assert tails == sorted(tails, reverse=True)
    assert 0 < tails[-1] < tails[-2] < 1e-30
