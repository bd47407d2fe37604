"""Each learner against scikit-learn's, and the ways in which a config may name one."""

import subprocess
import sys

import numpy as np
import pytest
from pydantic import ValidationError
from sklearn import linear_model
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KernelCenterer, StandardScaler

from permscreen.config.learner import parse_learner
from permscreen.config.settings import Settings
from permscreen.config.test import TestOptions
from permscreen.screen.models.learners import Covariates, create_learner


def simulate_data(n, p, groups=1):
    rng = np.random.default_rng(n + p)
    z = rng.normal(3, rng.uniform(0.5, 5, p), (n, p))
    group = np.arange(n) % groups
    return Covariates(z, group), z[:, 0] + group + rng.normal(size=n)


def build_regression(spec, covariates):
    return create_learner(parse_learner(spec), 0)(covariates)


PENALIZED = [
    ({"name": "ridge", "alpha": 7}, linear_model.Ridge(7)),
    ({"name": "lasso", "alpha": 0.1}, linear_model.Lasso(0.1, tol=1e-12, max_iter=100_000)),
]


@pytest.mark.parametrize(
    ("spec", "reference", "p"),
    [("linear", linear_model.LinearRegression(), 5), *[(*case, p) for case in PENALIZED for p in (5, 90)]],
)
@pytest.mark.parametrize("dropped", [None, 1])
def test_linear_learners_match_scikit_learn(spec, reference, p, dropped):
    covariates, y = simulate_data(60, p)
    train = np.arange(40)
    regression = build_regression(spec, covariates[train])
    if dropped is not None:
        regression = regression.drop_column(dropped)
        covariates = covariates.drop_column(dropped)
    expected = make_pipeline(StandardScaler(), reference).fit(covariates.z[train], y[train]).predict(covariates.z)
    np.testing.assert_allclose(regression.fit(y[train])(covariates), expected, atol=1e-4)
    np.testing.assert_allclose(regression.compute_residual(y[train]), (y - expected)[train], atol=1e-4)
    np.testing.assert_allclose(regression.compute_block_residuals(y[None, train])[0], (y - expected)[train], atol=1e-4)


def test_automatic_ridge_shrinks_less_for_residuals_than_for_predictions():
    covariates, y = simulate_data(40, 30)
    regression = build_regression("ridge", covariates)
    z = StandardScaler().fit_transform(covariates.z)
    close, shrunken = (linear_model.Ridge(alpha).fit(z, y).predict(z) for alpha in (0.6, 30))
    np.testing.assert_allclose(regression.compute_residual(y), y - close, atol=1e-6)
    np.testing.assert_allclose(regression.fit(y)(covariates), shrunken, atol=1e-6)


@pytest.mark.parametrize("dropped", [None, 1])
def test_automatic_lasso_selects_weak_covariate_in_its_second_round(dropped):
    covariates, y = simulate_data(100, 150)
    z = StandardScaler().fit_transform(covariates.z)
    y = y + 50 * z[:, 1] + 100 * z[:, 2]
    regression = build_regression("lasso", covariates)
    if dropped is not None:
        regression = regression.drop_column(dropped)
        z = np.delete(z, dropped, axis=1)
    residual = y
    selected = np.zeros(z.shape[1], bool)
    for _ in range(2):
        alpha = residual.std() * np.sqrt(np.log(2 * z.shape[1]) / 100)
        selected |= linear_model.Lasso(alpha, tol=1e-10).fit(z, residual).coef_ != 0
        residual = y - linear_model.LinearRegression().fit(z[:, selected], y).predict(z[:, selected])
    assert selected[0] == (dropped is None)
    np.testing.assert_allclose(regression.compute_residual(y), residual, atol=1e-6)


def test_kernel_ridge_matches_scikit_learn_with_free_intercept():
    covariates, y = simulate_data(80, 3)
    gram = KernelCenterer().fit_transform(rbf_kernel(StandardScaler().fit_transform(covariates.z), gamma=0.4))
    expected = y.mean() + KernelRidge(0.3, kernel="precomputed").fit(gram, y - y.mean()).predict(gram)
    regression = build_regression({"name": "kernel_ridge", "alpha": 0.3, "gamma": 0.4}, covariates)
    np.testing.assert_allclose(regression.fit(y)(covariates), expected, atol=1e-6)
    np.testing.assert_allclose(regression.compute_block_residuals(y[None])[0], y - expected, atol=1e-6)


def test_low_rank_kernel_ridge_tunes_itself_to_curve_and_to_noise():
    rng = np.random.default_rng(0)
    z = rng.uniform(-2, 2, (2000, 1))
    noise = rng.normal(size=2000)
    regression = build_regression("kernel_ridge", Covariates(z, np.zeros(2000, int)))
    assert regression.basis.shape[1] <= 200
    assert np.mean((regression.compute_residual(np.sin(5 * z[:, 0]) + noise) - noise) ** 2) < 0.02
    assert np.mean((regression.compute_residual(noise) - noise) ** 2) < 0.003


@pytest.mark.parametrize("dropped", [0, 3, 4])
def test_least_squares_handles_groups_and_redundant_columns(dropped):
    covariates, y = simulate_data(50, 3, groups=4)
    z = np.column_stack([covariates.z, 2 * covariates.z[:, 0], np.ones(50), covariates.group == 1])
    design = np.column_stack([np.delete(z, dropped, axis=1), np.eye(4)[covariates.group]])
    residual = build_regression("linear", Covariates(z, covariates.group)).drop_column(dropped).compute_residual(y)
    np.testing.assert_allclose(residual, y - design @ np.linalg.lstsq(design, y)[0], atol=1e-8)


@pytest.mark.parametrize("name", ["linear", "ridge", "kernel_ridge", "lasso", "random_forest", "gradient_boosting"])
def test_without_covariates_every_learner_fits_mean(name):
    y = np.arange(10.0)
    np.testing.assert_allclose(
        build_regression(name, Covariates(np.empty((10, 0)), np.zeros(10, int))).compute_residual(y), y - 4.5
    )


def test_unseen_group_gets_overall_mean():
    seen = Covariates(np.empty((4, 0)), np.array([0, 0, 2, 2]))
    predict = build_regression("linear", seen).fit(np.array([1.0, 1, 5, 5]))
    np.testing.assert_allclose(predict(Covariates(np.empty((4, 0)), np.arange(4))), [1, 3, 5, 3])


def test_unseeded_regressor_refits_identically_and_is_not_mutated():
    covariates, y = simulate_data(40, 3)
    pipeline = make_pipeline(StandardScaler(), ExtraTreesRegressor(3, min_samples_leaf=4))
    first, second = build_regression(pipeline, covariates).compute_block_residuals(np.array([y, y]))
    np.testing.assert_array_equal(first, second)
    assert pipeline[-1].random_state is None


@pytest.mark.parametrize("spec", [{"name": "lasso", "alpha": "1e-3"}, {"lasso": {"alpha": 0.001}}])
def test_parameters_are_parsed_and_round_trip(spec):
    options = TestOptions(learner=spec)
    assert options.model_dump(mode="json")["learner"] == {"name": "lasso", "alpha": 0.001}
    assert TestOptions.model_validate(options.model_dump()) == options
    assert options.x_learner == options.y_learner


def test_record_of_regressor_holds_its_parameters():
    record = TestOptions(learner=linear_model.Ridge(3.0)).model_dump(mode="json")["learner"]
    assert (record["name"], record["alpha"]) == ("Ridge", "3.0")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"test": {"learner": "laso"}}, "Did you mean 'lasso'"),
        ({"test": {"learner": "os.system"}}, "no learner 'os.system'"),
        ({"test": {"learner": {"name": "estimator", "estimator": "os.system"}}}, "no learner 'estimator'"),
        ({"test": {"learner": {"name": "ridge", "alfa": 1}}}, "Did you mean 'alpha'"),
        ({"test": {"learner": {"name": "ridge", "alpha": -1}}}, "alpha of ridge cannot be -1"),
        ({"test": {"exposure_learner": {"name": "random_forest", "n_estimators": "many"}}}, "n_estimators of"),
        ({"test": {"learner": {"name": "gradient_boosting", "learning_rate": 3}}}, "learning_rate of"),
        ({"test": {"learner": {"name": "kernel_ridge", "gamma": 1e30}}}, "gamma of"),
        ({"test": {"learner": ["ridge"]}}, "a name with parameters"),
        ({"test": {"learner": linear_model.LogisticRegression()}}, "scikit-learn regressor"),
        ({"test": {"learner": linear_model.Ridge}}, "scikit-learn regressor"),
        ({"test": {"family": "poisson", "link": "logit"}}, "no logit link"),
    ],
)
def test_bad_settings_name_their_cause(settings, message):
    with pytest.raises(ValidationError, match=message):
        Settings.model_validate(settings)


def test_validation_does_not_import_scikit_learn():
    code = (
        "import sys; from permscreen.config.settings import Settings;"
        "Settings(test={'learner': 'random_forest'}); sys.exit('sklearn' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
