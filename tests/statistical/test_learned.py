"""What GCM and PCM find, and that their results do not depend on how the work is arranged."""

import numpy as np
import pytest
from scipy.stats import binom

from permscreen.errors import InputError
from permscreen.kernels.losses import create_permutation_state
from permscreen.screen.analysis import Analysis, Exposure, Response
from permscreen.screen.methods import create_method
from permscreen.screen.methods.cache import FitCache
from permscreen.screen.methods.validation import validate_method
from permscreen.screen.status import Status
from simulation import confounding
from simulation.single_tests import build_analysis, build_exposure, build_settings

FOREST = {"name": "random_forest", "n_estimators": 2}


def compute_rejection_rate(simulate, replicates, **options):
    return np.mean(confounding.compute_rejections(simulate, replicates, **options))


@pytest.mark.parametrize("simulate", [confounding.simulate_u_shape, confounding.simulate_sign_change])
def test_pcm_finds_effect_with_zero_conditional_covariance_which_gcm_misses(simulate):
    assert compute_rejection_rate(simulate, 30, method="pcm") >= 0.9
    assert compute_rejection_rate(simulate, 30, method="gcm") <= 0.15


@pytest.mark.parametrize(
    ("learner", "columns", "explained"),
    [("ridge", 100, 0.5), ("lasso", 20, 0.9), ("lasso", 400, 0.5), ("kernel_ridge", 20, 0.9)],
)
def test_automatic_penalties_remove_linear_confounding(learner, columns, explained):
    simulate = confounding.create_linear_confounding(columns, explained)
    assert compute_rejection_rate(simulate, 40, method="gcm", learner=learner) <= binom.ppf(0.999, 40, 0.05) / 40


@pytest.mark.parametrize("method", ["gcm", "pcm"])
def test_kernel_ridge_holds_level_under_nonlinear_confounding(method):
    curved = confounding.simulate_curved_confounding
    assert (
        compute_rejection_rate(curved, 100, method=method, learner="kernel_ridge") <= binom.ppf(0.99, 100, 0.05) / 100
    )
    assert compute_rejection_rate(curved, 20, method=method, learner="linear") > binom.ppf(0.999, 20, 0.05) / 20


def test_pcm_learns_from_few_treated_cells_among_thousands():
    def simulate_rare(rng):
        x = (np.arange(3000) < 24).astype(float)
        z = rng.normal(size=(3000, 2))
        return x, 3 * x + z[:, 0] + rng.normal(size=3000), z

    assert (
        compute_rejection_rate(
            simulate_rare, 5, method="pcm", projection_learner={"name": "kernel_ridge", "n_components": 40}
        )
        == 1
    )


def simulate_screen():
    """Three exposures: outside the pool, inside it, and a dose."""
    rng = np.random.default_rng(0)
    pool = np.where(np.arange(160) < 30, -1, 0)
    group = np.arange(160) % 2
    exposures = (
        Exposure("a", np.arange(30)),
        Exposure("b", np.arange(40, 70)),
        Exposure("c", np.arange(60, 120), dose=rng.uniform(1, 2, 60)),
    )
    return Analysis(group, rng.normal(size=(160, 3)), group, pool, exposures), rng.normal(size=(2, 160))


@pytest.mark.parametrize(
    ("resampling", "test"),
    [
        *[
            ("adaptive", {"method": method_name, "learner": item})
            for method_name in ("gcm", "pcm")
            for item in ("kernel_ridge", "lasso", FOREST)
        ],
        *[(name, {"method": "gcm", "learner": "lasso"}) for name in ("sign_flip", "standardized_sign_flip", "dcrt")],
    ],
)
def test_draws_do_not_depend_on_schedule_other_pairs_or_cache(resampling, test):
    analysis, (other, y) = simulate_screen()
    options = build_settings(1, resampling, **test)
    limit = 11 if test["learner"] == FOREST else 70
    batch_state = create_permutation_state(3, 15)
    method = create_method(analysis, options)
    method.run_permutations(Response("other", other), np.arange(3), create_permutation_state(3, 15), 5)
    method.run_permutations(Response("y", y), np.arange(3), batch_state, limit)
    for pair in range(3):
        single_state = create_permutation_state(1, 15)
        for step in (0, 3, limit):
            method = create_method(analysis, options)
            method.cache = FitCache(capacity_bytes=0)
            method.run_permutations(Response("y", y), np.array([pair]), single_state, step)
        assert single_state.draws[0] > 0
        for actual, expected in zip(single_state, batch_state, strict=True):
            np.testing.assert_array_equal(actual[0], expected[pair])


def test_cache_respects_its_capacity_and_keeps_low_ranks():
    cache = FitCache(capacity_bytes=3 * 800)
    computed = []
    for _ in range(2):
        for key, rank in [("deep", 9), ("a", 1), ("b", 1), ("c", 1), ("d", 1)]:
            cache.get_or_compute(key, lambda key=key: computed.append(key) or np.zeros(100), rank)
        cache.get_or_compute("huge", lambda: computed.append("huge") or np.zeros(1000))
    assert computed.count("huge") == 1
    assert cache.bytes_by_rank.total() == 3 * 800
    assert [computed.count(key) for key in ("deep", "a", "b", "c", "d")] == [2, 1, 1, 1, 2]


@pytest.mark.parametrize(
    ("resampling", "test"),
    [
        ("adaptive", {"method": "gcm", "learner": "linear"}),
        ("adaptive", {"method": "gcm", "learner": "lasso", "exposure_learner": "linear"}),
        ("adaptive", {"method": "pcm", "learner": "linear", "projection_learner": "linear"}),
        ("sign_flip", {"method": "score", "family": "poisson"}),
        ("asymptotic", {"method": "gcm", "learner": "linear"}),
    ],
)
def test_untestable_pairs_get_status(resampling, test):
    rng = np.random.default_rng(0)
    zeros = np.zeros(60, int)
    x = (np.arange(60) % 3 == 0).astype(float)
    exposures = (build_exposure(x, "a covariate"), Exposure("empty", np.empty(0, int)), Exposure("fine", np.arange(20)))
    analysis = Analysis(zeros, np.column_stack([x, rng.normal(size=60)]), zeros, zeros, exposures)
    method = create_method(analysis, build_settings(0, resampling, **test))

    def get_statuses(y):
        state = create_permutation_state(3, 15)
        method.run_permutations(Response("y", y), np.arange(3), state, 10)
        return list(state.status)

    assert get_statuses(rng.poisson(3.0, 60) * 1.0) == [Status.NO_INFORMATION, Status.NO_INFORMATION, Status.TESTED]
    assert get_statuses(np.full(60, 3.0)) == [Status.NO_INFORMATION] * 3
    assert get_statuses((np.arange(60) % 20 == 0) * 1.0)[2] == Status.TOO_FEW_COUNTS


@pytest.mark.parametrize(
    ("n", "p", "test", "message"),
    [
        (20, 19, {"method": "score"}, "method: gcm, learner: lasso"),
        (20, 19, {"method": "gcm", "exposure_learner": "linear"}, "20 coefficients to 20 samples"),
        (20, 9, {"method": "pcm", "learner": "linear"}, "10 coefficients to 10 samples"),
        (6, 0, {"method": "pcm"}, "at least 8"),
        (10, 25_001, {"method": "gcm", "learner": "lasso"}, "at most 25,000"),
    ],
)
def test_unsupported_method_is_rejected(n, p, test, message):
    analysis = build_analysis(np.arange(n) % 2 * 1.0, np.random.default_rng(0).normal(size=(n, p)))
    with pytest.raises(InputError, match=message):
        validate_method(analysis, build_settings(0, **test))
    validate_method(analysis, build_settings(0, method="gcm", learner="ridge"))
