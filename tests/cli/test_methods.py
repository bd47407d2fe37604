"""GCM, PCM and the comparators, from a table and a config to results."""

import numpy as np
import pandas as pd
import pytest
import yaml
from click.testing import CliRunner
from scipy.stats import norm
from sklearn.linear_model import BayesianRidge

import permscreen
from permscreen.cli import main


@pytest.fixture
def config(tmp_path):
    """`m0` and `dose` move the response. `m1` mostly goes with `m0`, and does nothing itself."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.binomial(1, 0.3, (200, 5)), columns=[f"m{i}" for i in range(5)])
    table["m1"] = np.where(rng.random(200) < 0.7, table["m0"], table["m1"])
    table["dose"] = rng.gamma(2, size=200)
    table["y"] = 3 * table["m0"] - table["dose"] + rng.normal(size=200)
    table.to_csv(tmp_path / "table.csv", index=False)
    return {
        "data": {"table": str(tmp_path / "table.csv")},
        "exposures": ["m*", "dose"],
        "responses": ["y"],
        "covariates": ["other_exposures"],
        "improvement": {"pairs": "none"},
        "fdr": 0.02,
        "report": False,
        "output": str(tmp_path / "out"),
    }


def run_config(config, tmp_path, *arguments):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    return CliRunner().invoke(main, ["run", str(tmp_path / "config.yaml"), *arguments])


@pytest.mark.parametrize(
    ("test", "resampling"),
    [
        ({"method": "gcm"}, "adaptive"),
        ({"method": "gcm", "learner": BayesianRidge(), "exposure_learner": "lasso"}, "adaptive"),
        ({"method": "pcm"}, "adaptive"),
        ({"method": "score"}, "sign_flip"),
        ({"method": "score"}, "standardized_sign_flip"),
        ({"method": "gcm"}, "dcrt"),
    ],
)
def test_causal_exposures_are_significant_and_correlated_null_is_not(config, test, resampling):
    results = permscreen.run(config | {"test": test, "resampling": {"method": resampling}}, jobs=1)["results"]
    assert set(results["status"]) == {"tested"}
    assert set(results["target"][results["significant"].astype(bool)]) == {"m0", "dose"}


def test_asymptotic_p_values_are_normal_tails(config):
    changes = {"test": {"method": "gcm"}, "resampling": {"method": "asymptotic"}}
    results = permscreen.run(config | changes, jobs=1)["results"]
    np.testing.assert_allclose(results["p_value"], 2 * norm.sf(results["statistic"].abs()), rtol=1e-3)


def test_tables_are_identical_for_any_jobs(config, tmp_path):
    tables = []
    for jobs in ("1", "2"):
        result = run_config(
            config | {"test": {"method": "gcm", "learner": "lasso"}},
            tmp_path,
            "--jobs",
            jobs,
            "--out",
            str(tmp_path / jobs),
        )
        assert result.exit_code == 0, result.output
        tables.append((tmp_path / jobs / "results.tsv").read_bytes())
    assert tables[0] == tables[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("test.learner=random_forrest", "Did you mean 'random_forest'"),
        ("test.learner={name: lasso, lambda: 1}", "lasso has no parameter 'lambda'"),
        ("test.learner={name: ridge, alpha: -1e-3}", "alpha of ridge"),
        ("test.studentize=information", "needs `method: score`"),
    ],
)
def test_invalid_method_settings_fail_before_testing(config, tmp_path, change, message):
    result = run_config(config | {"test": {"method": "gcm"}}, tmp_path, "--set", change)
    assert result.exit_code == 2
    assert message in " ".join(result.output.split())
    assert not (tmp_path / "out").exists()
