"""GCM, PCM and the comparators against their reference implementations, draw by draw."""

from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.optimize import brentq
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import Lasso, LinearRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from permscreen.config.settings import Settings
from permscreen.kernels.losses import create_permutation_state
from permscreen.screen.analysis import Analysis, Exposure, Response
from permscreen.screen.methods import create_method
from permscreen.screen.methods.comparators import (
    compute_score_residuals,
    prepare_dcrt,
    prepare_sign_flip,
    prepare_standardized_sign_flip,
)
from permscreen.screen.methods.gcm import GCM, LinearGCM
from permscreen.screen.permutations import permute_exposure
from permscreen.screen.random_streams import derive_stream_key
from simulation import learned_reference as reference

TREE_SEED = int(derive_stream_key(0, "learner")) % 2**32
EXPOSURE_INDICES = np.array([0])


def add_scaler(regressor):
    return make_pipeline(StandardScaler(), regressor)


LEARNERS = {
    "linear": ("linear", LinearRegression()),
    "ridge": ({"name": "ridge", "alpha": 9}, add_scaler(Ridge(9))),
    "kernel_ridge": (
        {"name": "kernel_ridge", "alpha": 0.5, "gamma": 0.3},
        add_scaler(reference.CenteredKernelRidge(0.5, 0.3)),
    ),
    "lasso": ({"name": "lasso", "alpha": 0.03}, add_scaler(Lasso(0.03, tol=1e-10, max_iter=100_000))),
    "random_forest": (
        {"name": "random_forest", "n_estimators": 4},
        RandomForestRegressor(4, min_samples_leaf=5, max_features=1 / 3, random_state=TREE_SEED),
    ),
    "gradient_boosting": (
        {"name": "gradient_boosting", "n_estimators": 4},
        GradientBoostingRegressor(n_estimators=4, min_samples_leaf=5, max_features=1.0, random_state=TREE_SEED),
    ),
    "any": (KNeighborsRegressor(7), KNeighborsRegressor(7)),
}


def simulate_table(kind="binary", n=120, p=3, groups=1):
    """One confounded exposure, permuted within two strata of each group."""
    rng = np.random.default_rng(1)
    z = rng.normal(size=(n, p))
    group = np.arange(n) % groups
    latent = z[:, 0] + rng.normal(size=n)
    x = {"binary": latent > 0.5, "levels": np.round(latent).clip(0, 3), "continuous": latent}[kind].astype(float)
    exposure = Exposure("x", np.flatnonzero(x), dose=None if kind == "binary" else x[x != 0])
    strata = 2 * group + (np.arange(n) > n / 3)  # rows keep their order, which a forest's bootstrap depends on
    y = np.sin(z[:, 0]) + 0.6 * x + group + rng.normal(size=n)
    return Analysis(group, z, strata, np.zeros(n, int), (exposure,)), Response("y", y)


def build_settings(method, resampling="adaptive", **test):
    return Settings.model_validate({"test": {"method": method, **test}, "resampling": {"method": resampling}})


def stack_permutations(samples, count):
    return np.vstack([samples.x, permute_exposure(derive_stream_key(0, "x"), samples, 0, count)])


def compute_statistics(method, response, count):
    test = method.prepare_pair(response, method.analysis.exposures[0])
    blocks = [test.draw_block(index) for index in range(count // method.block_size + 1)]
    return np.concatenate([[test.statistic], *blocks])[: count + 1]


@pytest.mark.parametrize("kind", ["binary", "continuous"])
@pytest.mark.parametrize("name", LEARNERS)
def test_gcm_matches_reference_refits(name, kind):
    spec, learner = LEARNERS[name]
    analysis, response = simulate_table(kind)
    samples = analysis.get_pair_samples(analysis.exposures[0])
    expected = reference.compute_gcm(
        response.y[samples.rows], analysis.z[samples.rows], stack_permutations(samples, 6), *[learner] * 2
    )
    actual = compute_statistics(GCM(analysis, build_settings("gcm", learner=spec)), response, 6)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_gcm_with_separate_learners_drops_its_own_column_in_wide_table():
    analysis, response = simulate_table(n=60, p=100)
    samples = analysis.get_pair_samples(analysis.exposures[0])
    x = np.isin(np.arange(60), analysis.exposures[0].treated)
    wide = replace(
        analysis, z=np.insert(analysis.z, 7, x, axis=1), exposures=(replace(analysis.exposures[0], own_column=7),)
    )
    for (y_spec, y_learner), (x_spec, x_learner) in [(LEARNERS["lasso"], LEARNERS["ridge"])[::s] for s in (1, -1)]:
        xs = stack_permutations(samples, 4)
        expected = reference.compute_gcm(response.y[samples.rows], analysis.z[samples.rows], xs, y_learner, x_learner)
        method = create_method(wide, build_settings("gcm", learner=y_spec, exposure_learner=x_spec))
        np.testing.assert_allclose(compute_statistics(method, response, 4), expected, atol=1e-4)


def test_sparse_sums_match_reference_with_groups():
    analysis, response = simulate_table(groups=3)
    samples = analysis.get_pair_samples(analysis.exposures[0])
    z = analysis.build_covariate_matrix(samples.rows, analysis.exposures[0])
    expected = reference.compute_gcm(
        response.y[samples.rows], z, stack_permutations(samples, 70), *[LinearRegression()] * 2
    )
    np.testing.assert_allclose(
        compute_statistics(GCM(analysis, build_settings("gcm", learner="linear")), response, 70), expected, atol=1e-4
    )


@pytest.mark.parametrize(
    ("p", "own_column", "side", "test"),
    [
        (1, None, "both", {"learner": "kernel_ridge"}),
        (3, None, "right", {"learner": "lasso", "exposure_learner": "linear"}),
        (3, 1, "absolute", {"learner": "linear"}),
        (8, 1, "right", {"learner": "ridge"}),
    ],
)
def test_smoother_tail_matches_many_permutations(p, own_column, side, test):
    analysis, response = simulate_table(p=p, groups=2)
    exposure = replace(analysis.exposures[0], own_column=own_column)
    analysis = replace(analysis, group=1 - analysis.group, exposures=(exposure,))
    method = create_method(analysis, build_settings("gcm", side=side, **test))

    def shift_response(shift):
        y = response.y.copy()
        y[exposure.treated] += shift
        return Response("y", y)

    shift = brentq(
        lambda shift: method.compute_residuals(shift_response(shift), exposure).observed_statistic - 2.6,
        -1,
        5,
        xtol=0.01,
    )
    state = create_permutation_state(1, 0)
    method.run_permutations(shift_response(shift), EXPOSURE_INDICES, state, 40_000)
    counted = min(state.left[0], state.right[0]) / 40_000 * (2 if side == "both" else 1)
    assert method.estimate_tail_p_values(shift_response(shift), EXPOSURE_INDICES)[0] == pytest.approx(counted, rel=0.4)
    assert 0 < method.estimate_tail_p_values(shift_response(20), EXPOSURE_INDICES)[0] < 1e-6


@pytest.mark.parametrize(
    ("learner", "p", "kind"), [("lasso", 3, "binary"), ("ridge", 200, "binary"), ("kernel_ridge", 1, "levels")]
)
def test_refits_close_fits_and_doses_have_no_tail(learner, p, kind):
    analysis, response = simulate_table(kind, p=p)
    assert np.isnan(
        create_method(analysis, build_settings("gcm", learner=learner)).estimate_tail_p_values(
            response, EXPOSURE_INDICES
        )
    ).all()


@pytest.mark.parametrize("unit", [1e-24, 1e22])
def test_sparse_sums_do_not_depend_on_units_of_response(unit):
    analysis, response = simulate_table()
    method = GCM(analysis, build_settings("gcm", learner="lasso", exposure_learner="ridge"))
    rescaled = compute_statistics(method, Response("y", unit * response.y), 70)
    np.testing.assert_allclose(rescaled, compute_statistics(method, response, 70), atol=1e-4)


@pytest.mark.parametrize("kind", ["binary", "continuous"])
@pytest.mark.parametrize("name", ["linear", "ridge"])
def test_gcm_on_score_kernels_is_gcm_of_normalized_counts(name, kind):
    spec, learner = LEARNERS[name]
    analysis, _ = simulate_table(kind)
    rng = np.random.default_rng(2)
    depth = rng.uniform(1, 5, analysis.sample_count)
    counts = rng.poisson(depth).astype(float)
    analysis = replace(analysis, library_size=depth)
    method = create_method(analysis, build_settings("gcm", learner=spec))
    state = create_permutation_state(1, 0)
    method.run_permutations(Response("y", counts), EXPOSURE_INDICES, state, 40)
    samples = analysis.get_pair_samples(analysis.exposures[0])
    y = np.log1p(counts * np.median(depth) / depth)
    expected = reference.compute_gcm(
        y[samples.rows], analysis.z[samples.rows], stack_permutations(samples, 40), learner, learner
    )
    assert isinstance(method, LinearGCM)
    assert state.statistic[0] == pytest.approx(expected[0], abs=1e-4)
    assert state.right[0] == np.count_nonzero(expected[1:] >= expected[0])


@pytest.mark.parametrize(
    ("kind", "name", "projection"),
    [
        ("binary", "ridge", "kernel_ridge"),
        ("levels", "kernel_ridge", "kernel_ridge"),
        ("continuous", "linear", "kernel_ridge"),
        ("continuous", "lasso", "ridge"),
        ("binary", "random_forest", "lasso"),
        ("continuous", "gradient_boosting", "random_forest"),
    ],
)
def test_pcm_matches_reference_refits(kind, name, projection):
    spec, learner = LEARNERS[name]
    f_spec, f_learner = LEARNERS[projection]
    analysis, response = simulate_table(kind)
    method = create_method(analysis, build_settings("pcm", learner=spec, projection_learner=f_spec))
    testing, training = method.split_samples(analysis.get_pair_samples(analysis.exposures[0]))
    assert sorted([*testing.rows, *training.rows]) == list(range(analysis.sample_count))
    assert len(testing.rows) == len(training.rows)
    y = response.y
    z = analysis.z
    xs = stack_permutations(testing, 5)
    other = training.x, y[training.rows], z[training.rows]
    expected = reference.compute_pcm(other, y[testing.rows], z[testing.rows], xs, learner, learner, f_learner)
    np.testing.assert_allclose(compute_statistics(method, response, 5), expected, atol=1e-4)


@pytest.fixture(scope="module")
def poisson():
    """A count response, its score residuals, and the statsmodels fit."""
    analysis, _ = simulate_table(groups=2)
    response = Response("y", np.random.default_rng(3).poisson(np.exp(1 + analysis.z[:, 0] / 2)).astype(float))
    residuals = compute_score_residuals(
        analysis, build_settings("score", family="poisson"), response, analysis.exposures[0]
    )
    rows = residuals.samples.rows
    design = sm.add_constant(analysis.build_covariate_matrix(rows, analysis.exposures[0]))
    fit = sm.GLM(response.y[rows], design, sm.families.Poisson()).fit()
    return analysis, response, residuals, fit


class FixedGenerator:
    """A generator whose random bytes are known."""

    def __init__(self, signs):
        self.bits = np.packbits(signs < 0, axis=1)

    def integers(self, high, size, dtype):
        return self.bits


def test_sign_flips_match_their_papers(poisson):
    _, _, residuals, fit = poisson
    x = residuals.samples.x
    y = fit.model.endog
    design = fit.model.exog
    mean = residuals.weight
    np.testing.assert_allclose(mean, fit.fittedvalues, rtol=1e-3)
    signs = np.random.default_rng(4).choice([-1.0, 1.0], (5, len(x)))
    with_observed = np.vstack([np.ones(len(x)), signs])

    observed, draw = prepare_standardized_sign_flip(residuals)
    expected = np.array([reference.compute_standardized_flip(x, y, design, mean, mean, row) for row in with_observed])
    dispersion = np.sum((y - mean) ** 2) / mean.sum()
    np.testing.assert_allclose([observed, *draw(FixedGenerator(signs), 5)], expected / np.sqrt(dispersion), atol=1e-4)

    r = sm.WLS(x, design, mean).fit().resid * (y - mean)
    observed, draw = prepare_sign_flip(residuals)
    np.testing.assert_allclose(
        [observed, *draw(FixedGenerator(signs), 5)], with_observed @ r / np.linalg.norm(r), atol=1e-4
    )


@pytest.mark.parametrize("kind", ["binary", "continuous"])
def test_dcrt_matches_redrawing_x(kind):
    analysis, response = simulate_table(kind)
    residuals = GCM(analysis, build_settings("gcm", learner="linear")).compute_residuals(
        response, analysis.exposures[0]
    )
    x = residuals.samples.x
    z = analysis.z[residuals.samples.rows]
    rng = np.random.default_rng(5)
    mean = x - reference.compute_residual(LinearRegression(), z, x)
    epsilon = reference.compute_residual(LinearRegression(), z, response.y[residuals.samples.rows])
    if kind == "binary":
        mean = mean.clip(0, 1)
        redrawn = rng.binomial(1, mean, (20_000, len(x)))
    else:
        redrawn = rng.normal(mean, np.std(x - mean, ddof=1), (20_000, len(x)))
    observed, draw = prepare_dcrt(residuals)
    expected = (redrawn - mean) @ epsilon / ((x - mean) @ epsilon)
    assert stats.ks_2samp(draw(rng, 20_000) / observed, expected).statistic < 0.02


@pytest.mark.parametrize("side", ["both", "absolute", "left", "right"])
def test_asymptotic_score_test_with_information_is_raos(poisson, side):
    analysis, response, residuals, fit = poisson
    options = build_settings("score", "asymptotic", family="poisson", studentize="information", side=side)
    method = create_method(analysis, options)
    state = create_permutation_state(1, 0)
    method.run_permutations(response, EXPOSURE_INDICES, state, 0)
    t = np.sign(residuals.observed_statistic) * np.sqrt(
        fit.score_test(exog_extra=residuals.samples.x[:, None])[0].item()
    )
    expected = {"left": stats.norm.cdf(t), "right": stats.norm.sf(t)}.get(side, 2 * stats.norm.sf(abs(t)))
    assert (state.statistic[0], state.draws[0]) == (pytest.approx(t, abs=1e-4), 0)
    assert method.estimate_tail_p_values(response, EXPOSURE_INDICES)[0] == pytest.approx(expected, rel=1e-3)
