"""The verdict on negative controls, from simulated p-values."""

import numpy as np
import pytest
from scipy.special import ndtr
from scipy.stats import false_discovery_control

from permscreen.screen.calibration import assess_calibration, compute_null_hit_limit


def assess_z_scores(z_scores):
    """Return the verdict on `z_scores` (groups, responses)."""
    p_values = 2 * ndtr(-np.abs(z_scores.ravel()))
    groups, responses = np.indices(z_scores.shape).reshape(2, -1)
    return assess_calibration(p_values, false_discovery_control(p_values), groups, responses, 0.1)


def simulate_dependent_nulls(rng, gene_count=200):
    """Return z-scores of 25 groups of 4 out of 9 guides, for genes in modules of 10 with correlation 0.3."""
    modules = rng.normal(size=(9, gene_count // 10)).repeat(10, axis=1)
    guides = np.sqrt(0.3) * modules + np.sqrt(0.7) * rng.normal(size=(9, gene_count))
    is_member = rng.permuted(np.tile(np.arange(9) < 4, (25, 1)), axis=1)
    return (is_member - 4 / 9) @ guides / np.sqrt(4 * 5 / 9)


def test_dependent_nulls_rarely_fail():
    rng = np.random.default_rng(0)
    assert np.mean([assess_z_scores(simulate_dependent_nulls(rng)).outcome == "fail" for _ in range(400)]) <= 0.02


def test_inflated_statistics_fail():
    rng = np.random.default_rng(0)
    outcomes = [assess_z_scores(1.25 * simulate_dependent_nulls(rng)).outcome for _ in range(100)]
    assert outcomes.count("fail") >= 95


def test_outlying_response_passes():
    z_scores = np.random.default_rng(0).normal(size=(25, 200))
    z_scores[:5, 0] = 6
    verdict = assess_z_scores(z_scores)
    assert verdict.outcome == "pass"
    assert verdict.false_discoveries >= 5


def test_outlying_group_fails():
    z_scores = np.random.default_rng(0).normal(size=(25, 200))
    z_scores[0, :10] = 6
    assert assess_z_scores(z_scores).outcome == "fail"


@pytest.mark.parametrize("response_count", [0, 30])
def test_few_pairs_are_inconclusive(response_count):
    assert assess_z_scores(np.zeros((2, response_count))).outcome == "inconclusive"


@pytest.mark.parametrize("fdr", [0.05, 0.1, 0.3])
def test_null_hit_limit_matches_simulation(fdr):
    q_values = false_discovery_control(np.random.default_rng(0).uniform(size=(10_000, 200)), axis=1)
    hit_counts = (q_values <= fdr).sum(axis=1)
    assert np.mean(hit_counts > compute_null_hit_limit(fdr)) <= 0.007
    assert np.mean(hit_counts >= compute_null_hit_limit(fdr)) >= 0.003
