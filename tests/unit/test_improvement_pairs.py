"""The improvement in fit for each kind of exposure, measure and data, against values that are known."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from permscreen.config.settings import Settings
from permscreen.errors import InputError
from permscreen.screen.analysis import Analysis, Exposure, Response
from permscreen.screen.improvement import ImprovementEstimator
from permscreen.screen.methods.improvement import maximize_by_rank
from permscreen.screen.methods.validation import validate_method
from permscreen.screen.status import Status

SAMPLE_COUNT = 4_000


@pytest.fixture
def rng():
    return np.random.default_rng(5)


def build_analysis(x, z=None, group=None, library_size=None, **exposure):
    zeros = np.zeros(len(x), int)
    treated = np.flatnonzero(x)
    group = zeros if group is None else group
    dose = None if x.dtype == bool else x[treated]
    z = np.empty((len(x), 0)) if z is None else z.reshape(len(x), -1)
    return Analysis(group, z, group, zeros, (Exposure("x", treated, dose=dose, **exposure),), library_size)


def estimate_pair(analysis, y, **options):
    actual = ImprovementEstimator(analysis, Settings(improvement=options)).estimate_pairs(
        Response("y", y), np.array([0])
    )
    return {name: values[0] for name, values in actual.items()}


def get_numeric_values(result):
    return [value for name, value in result.items() if name != "status"]


def assert_estimates(actual, truth, rel=0.25):
    assert actual["improvement"] == pytest.approx(truth, rel=rel)
    assert 0 < actual["improvement_low"] < truth < actual["improvement_high"] < 2 * truth
    assert actual["p_value"] == 1 / 500


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"smoothness": "split"},
        {"interval": "paper", "null_draws": "multiplier", "roughness_cost": 1},
        {"learner": "linear"},
        {"learner": {"name": "random_forest", "n_estimators": 10, "min_samples_leaf": 80, "max_features": 1.0}},
    ],
)
def test_confounded_heterogeneous_effect_is_estimated(rng, options):
    z = rng.uniform(-1, 1, SAMPLE_COUNT)
    e = 0.4 + 0.3 * z
    x = rng.random(SAMPLE_COUNT) < e
    y = 2 * z + x * (1 + 2 * z) + rng.normal(size=SAMPLE_COUNT)
    assert_estimates(estimate_pair(build_analysis(x, z), y, **options), np.mean(e * (1 - e) * (1 + 2 * z) ** 2))


def test_smallest_bound_estimates_mean_shift(rng):
    x = rng.random(SAMPLE_COUNT) < 0.5
    z = rng.normal(size=SAMPLE_COUNT)
    assert_estimates(
        estimate_pair(build_analysis(x, z), x * (1 + z) + rng.normal(size=SAMPLE_COUNT), smoothness=1), 0.25
    )


def test_dose_without_linear_trend_is_estimated(rng):
    x = rng.uniform(-1, 1, SAMPLE_COUNT)
    z = rng.normal(size=SAMPLE_COUNT)
    assert_estimates(estimate_pair(build_analysis(x, z), 2 * x**2 + z + rng.normal(size=SAMPLE_COUNT)), 16 / 45)


def test_sparse_dose_is_estimated(rng):
    x = rng.uniform(1, 3, SAMPLE_COUNT) * (rng.random(SAMPLE_COUNT) < 0.1)
    z = rng.normal(size=SAMPLE_COUNT)
    actual = estimate_pair(build_analysis(x, z), x + z + rng.normal(size=SAMPLE_COUNT))
    assert_estimates(actual, x.var())
    assert actual["improvement_per_cell"] == pytest.approx(1, rel=0.15)


def test_guides_that_cancel_are_found_jointly(rng):
    guide = rng.integers(10, size=SAMPLE_COUNT)
    z = rng.normal(size=SAMPLE_COUNT)
    y = (guide == 0) * 1.0 - (guide == 1) + z + rng.normal(size=SAMPLE_COUNT)
    analysis = build_analysis(guide < 2, z, guides=(np.flatnonzero(guide == 0), np.flatnonzero(guide == 1)))
    assert_estimates(estimate_pair(analysis, y, guides="joint"), 0.2)
    assert estimate_pair(analysis, y)["improvement_high"] < 0.02


@pytest.mark.parametrize("correlation", [0.4, 0.8])
def test_mutual_information_of_normal_pair_on_any_scale(rng, correlation):
    x, y = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], SAMPLE_COUNT).T
    actual = estimate_pair(build_analysis(x), y, measure="mutual_information")
    assert_estimates(actual, -np.log(1 - correlation**2) / 2, rel=0.15)
    assert np.isnan(actual["share_of_variance"])
    assert (
        estimate_pair(build_analysis(x**3), np.exp(y), measure="mutual_information")["improvement"]
        == actual["improvement"]
    )


def test_mutual_information_detects_variance_change(rng):
    x = rng.random(SAMPLE_COUNT) < 0.5
    y = rng.normal(0, 1 + x)
    assert_estimates(estimate_pair(build_analysis(x), y, measure="mutual_information"), 0.0927)  # by quadrature


def test_l2_is_distance_from_reference(rng):
    x = rng.uniform(-1, 1, SAMPLE_COUNT)
    analysis = build_analysis(x)
    y = 1 + x**2 + rng.normal(size=SAMPLE_COUNT)
    assert_estimates(estimate_pair(analysis, y, measure="l2"), 28 / 15, rel=0.1)
    assert_estimates(estimate_pair(analysis, y, measure="l2", reference=1), 1 / 5)
    at_truth = estimate_pair(analysis, y, measure="l2", reference=[1, 0, 1])
    assert at_truth["improvement_low"] == 0 < at_truth["improvement_high"] < 0.01


def test_counts_are_normalized_by_default(rng):
    x = rng.random(SAMPLE_COUNT) < 0.3
    depth = rng.lognormal(8, 0.3, SAMPLE_COUNT)
    y = rng.poisson(depth / 1000 * (1 + x)).astype(float)
    counts = build_analysis(x, np.log(depth), library_size=depth)
    plain = build_analysis(x, np.log(depth))
    assert estimate_pair(counts, y) == pytest.approx(estimate_pair(plain, np.log1p(y * np.median(depth) / depth)))
    assert estimate_pair(counts, y, transform="none") == estimate_pair(plain, y)


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_units_change_no_share_or_p_value(rng, unit):
    x = rng.uniform(size=500)
    z = rng.normal(size=500)
    y = 0.3 * x + z + rng.normal(size=500)
    actual = estimate_pair(build_analysis(x * unit, z * unit), y * unit)
    expected = estimate_pair(build_analysis(x, z), y)
    for name in ("share_of_variance", "share_of_variance_low", "share_of_variance_high", "p_value"):
        assert actual[name] == pytest.approx(expected[name], rel=1e-4)


@pytest.mark.parametrize("columns", [4, 400])
def test_exposure_is_not_adjusted_for_itself(rng, columns):
    z = (rng.random((300, columns)) < 0.3).astype(float)
    actual = estimate_pair(build_analysis(z[:, 2] > 0, z, own_column=2), 2 * z[:, 2] + rng.normal(size=300))
    assert_estimates(actual, 4 * 0.21)


def test_few_wells_give_estimate(rng):
    x = np.arange(16) % 2 == 0
    plate = np.arange(16) // 4
    actual = estimate_pair(build_analysis(x, group=plate), 3 * x + plate + rng.normal(0, 0.3, 16))
    assert actual["improvement_per_cell"] == pytest.approx(9, rel=0.2)
    assert actual["p_value"] < 0.02


def test_pairs_with_no_estimate_get_status(rng):
    x = np.arange(200) < 50
    y = rng.normal(size=200)
    z = rng.normal(size=200)
    cases = [
        (build_analysis(x, z), np.full(200, 0.1), Status.NO_INFORMATION),
        (build_analysis(x, z, group=x.astype(int)), y, Status.NO_INFORMATION),
        (build_analysis(x, np.c_[x, z]), y, Status.NO_INFORMATION),
        (build_analysis(x, z), 3 * z, Status.NO_INFORMATION),
        (build_analysis(x & ~x, z), y, Status.NO_INFORMATION),
        (build_analysis(x | ~x, z), y, Status.NO_INFORMATION),
        (build_analysis(x, z, library_size=np.ones(200)), 1.0 * (np.arange(200) < 6), Status.TOO_FEW_COUNTS),
        (build_analysis(x[49:52]), y[:3], Status.TOO_FEW_CELLS),
    ]
    actual = [estimate_pair(analysis, response) for analysis, response, _ in cases]
    assert [result["status"] for result in actual] == [status for *_, status in cases]
    assert np.isnan([get_numeric_values(result) for result in actual]).all()


@pytest.mark.parametrize("low_moi", [True, False])
def test_pair_does_not_depend_on_others_or_on_threads(rng, low_moi):
    target = rng.integers(12, size=1_500)
    z = rng.normal(size=(1_500, 2))
    group = rng.integers(3, size=1_500)
    exposures = tuple(Exposure(str(index), np.flatnonzero(target == index)) for index in range(6))
    analysis = Analysis(group, z, group, np.where(low_moi & (target < 6), -1, 0), exposures)
    genes = rng.normal(size=(8, 1_500))
    estimator = ImprovementEstimator(analysis, Settings())
    with ThreadPoolExecutor(4) as threads:
        tables = list(threads.map(lambda y: estimator.estimate_pairs(Response("y", y), np.arange(6)[::-1]), genes))
    single = estimate_pair(replace(analysis, exposures=exposures[1:2]), genes[5])
    assert single == {name: values[4] for name, values in tables[5].items()}


def test_maximize_by_rank_keeps_draw_order():
    assert maximize_by_rank(np.array([5.0, 1.0, 3.0]), np.array([4.0, 4.5, 0.0])).tolist() == [5.0, 1.0, 4.0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"measure": "mutual_information"}, r"covariates: \[\]"),
        ({"measure": "l2"}, r"covariates: \[\]"),
        ({"guides": "joint"}, "guide_column"),
    ],
)
def test_unsupported_measure_is_rejected(rng, options, message):
    analysis = build_analysis(np.arange(50) < 20, rng.normal(size=50))
    with pytest.raises(InputError, match=message):
        validate_method(analysis, Settings(improvement=options))


@pytest.mark.parametrize(
    "options",
    [{"reference": 1}, {"measure": "l2", "learner": "ridge"}, {"measure": "mutual_information", "guides": "joint"}],
)
def test_ineffective_options_are_rejected(options):
    with pytest.raises(ValidationError, match="remove"):
        Settings(improvement=options)


@pytest.mark.filterwarnings("error")
def test_variance_below_rounding_error_gives_finite_interval(rng):
    for _ in range(10):
        actual = estimate_pair(build_analysis(rng.normal(size=5)), rng.normal(1e9, 1, 5), measure="l2")
        assert 0 <= actual["improvement_low"] < actual["improvement"] < actual["improvement_high"] < np.inf


@pytest.mark.filterwarnings("error")
@settings(max_examples=100)
@given(
    seed=st.integers(0, 10**6),
    n=st.sampled_from([4, 6, 14, 40]),
    options=st.sampled_from(
        [{}, {"smoothness": "split"}, {"learner": "ridge"}, {"measure": "l2"}, {"measure": "mutual_information"}]
    ),
)
def test_any_small_table_gets_status_or_interval(seed, n, options):
    rng = np.random.default_rng(seed)
    is_adjusted = "measure" not in options
    z = rng.normal(size=(n, rng.choice([0, 1, 20]) * is_adjusted)).round(rng.choice([0, 9]))
    group = np.arange(n) % (rng.choice([1, 2, n // 2]) if is_adjusted else 1)
    treated = rng.permutation(n) < rng.choice([1, 2, n // 2, n - 1])
    x = treated * rng.normal(size=n) if rng.random() < 0.5 else treated
    y = rng.choice([rng.poisson(0.3, n), 2.0 * x, rng.normal(1e9, 1, n), x + rng.standard_cauchy(n)])
    actual = estimate_pair(build_analysis(x, z, group), y, draws=39, **options)
    if actual["status"] == Status.TESTED:
        assert 0 <= actual["improvement_low"] <= actual["improvement"] <= actual["improvement_high"] < np.inf
        assert 0 < actual["p_value"] <= 1
    else:
        assert np.isnan(get_numeric_values(actual)).all()


@pytest.mark.parametrize("measure", ["mse", "mutual_information"])
def test_guide_variance_widens_interval_and_raises_p_value(rng, measure):
    x = np.arange(SAMPLE_COUNT) < 400
    y = rng.normal(size=SAMPLE_COUNT) + 0.3 * x
    baseline = estimate_pair(build_analysis(x), y, measure=measure)
    actual = estimate_pair(build_analysis(x, guide_variance=0.3**2), y, measure=measure)
    assert actual["improvement"] == pytest.approx(baseline["improvement"], rel=0.1)
    assert baseline["p_value"] < 0.01 < 0.1 < actual["p_value"]
    assert actual["improvement_low"] == 0 < baseline["improvement_low"]
    assert actual["improvement_high"] > baseline["improvement_high"]


@pytest.mark.parametrize("treated_count", [100, 1_500])
@pytest.mark.parametrize(("guide_sd", "min_rejection_rate"), [(0.1, 0.02), (0.3, 0)])
def test_p_value_is_valid_under_guide_effects(rng, treated_count, guide_sd, min_rejection_rate):
    """A large guide effect also inflates the residuals of the null fit, which makes the p-value conservative."""
    x = np.arange(SAMPLE_COUNT) < treated_count
    estimator = ImprovementEstimator(build_analysis(x, guide_variance=guide_sd**2), Settings())
    responses = (Response("y", rng.normal(size=SAMPLE_COUNT) + rng.normal(0, guide_sd) * x) for _ in range(400))
    p_values = np.concatenate([estimator.estimate_pairs(response, np.array([0]))["p_value"] for response in responses])
    assert min_rejection_rate <= np.mean(p_values <= 0.05) < 0.08
