"""The `power` command, from a screen's files to power.tsv."""

import json

import anndata
import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import sparse, stats

from simulation.files import read_output
from tests.cli.commands import invoke_cli

GENE_COUNT = 40
CONTROL_GUIDE_COUNT = 10
TARGET_COUNT = 8
CELLS_PER_GUIDE = 100


@pytest.fixture(scope="module")
def config_path(tmp_path_factory):
    """Guides differ in their fraction of stressed cells, and stress moves every gene. T0 halves G0; G39 is silent."""
    directory = tmp_path_factory.mktemp("screen")
    rng = np.random.default_rng(0)
    guides = np.repeat(np.arange(CONTROL_GUIDE_COUNT + TARGET_COUNT), CELLS_PER_GUIDE)
    is_stressed = rng.random(len(guides)) < np.where(guides % 2, 0.15, 0.85)
    depth = rng.lognormal(0, 0.3, len(guides))
    mean = np.outer(depth, np.geomspace(10, 0.3, GENE_COUNT))
    mean *= np.exp(np.outer(is_stressed, rng.normal(0, 0.6, GENE_COUNT)))
    mean[guides == CONTROL_GUIDE_COUNT, 0] /= 2
    mean[:, -1] = 0
    obs = pd.DataFrame(
        {
            "target": [f"T{guide - CONTROL_GUIDE_COUNT}" if guide >= CONTROL_GUIDE_COUNT else "NT" for guide in guides],
            "guide": [f"g{guide}" for guide in guides],
            "state": np.where(is_stressed, "stressed", "calm"),
            "n_umis": np.round(1e4 * depth),
            "score": rng.normal(size=len(guides)),
            "has_controls": np.arange(len(guides)) < len(guides) - 30,
        }
    )
    counts = sparse.csr_matrix(rng.negative_binomial(4, 4 / (4 + mean)).astype(np.int32))
    var = pd.DataFrame(index=[f"G{index}" for index in range(GENE_COUNT)])
    anndata.AnnData(counts, obs.rename(index="cell{}".format), var).write_h5ad(directory / "screen.h5ad")
    document = {
        "data": {"expression": "screen.h5ad"},
        "perturbations": {"column": "target", "guide_column": "guide", "control": "NT", "guide_variation": "none"},
        "covariates": ["state", "log(n_umis)"],
        "improvement": {"pairs": "none"},
        "report": False,
    }
    (directory / "config.yaml").write_text(yaml.safe_dump(document))
    return directory / "config.yaml"


@pytest.fixture
def run_command(config_path, tmp_path):
    def run(command, status=0, **settings):
        overrides = [f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()]
        return invoke_cli(command, config_path, "--out", tmp_path, "--jobs=1", *overrides, status=status)

    return run


@pytest.fixture
def compute_power(run_command, tmp_path):
    def compute_power(**settings):
        run_command("power", **settings)
        return read_output(tmp_path / "power.tsv")

    return compute_power


def test_threshold_comes_from_matching_run_only(run_command, compute_power, tmp_path):
    def get_threshold(**settings):
        return compute_power(**settings)["p_threshold"].dropna().unique().item()

    single_hit_threshold = 0.1 / (TARGET_COUNT * (GENE_COUNT - 1))
    assert "no finished run" in run_command("power")
    run_command("run", covariates="[log(n_umis)]")
    assert get_threshold() == pytest.approx(single_hit_threshold, rel=1e-5)
    hit_count = json.loads((tmp_path / "run.json").read_text())["counts"]["significant"]
    assert hit_count > 10
    assert get_threshold(covariates="[log(n_umis)]") == pytest.approx(hit_count * single_hit_threshold, rel=1e-5)


def test_threshold_follows_learned_weights(tmp_path):
    rng = np.random.default_rng(0)
    targets = np.repeat(["NT"] * 4 + [f"T{index}" for index in range(6)], 80)
    mean = np.full((len(targets), 60), 5.0)
    mean[targets == "T0", :12] /= 2
    obs = pd.DataFrame({"target": targets}).rename(index="cell{}".format)
    anndata.AnnData(rng.poisson(mean), obs).write_h5ad(tmp_path / "screen.h5ad")
    document = {"data": {"expression": "screen.h5ad"}, "perturbations": {"column": "target"}, "report": False}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(document | {"improvement": {"pairs": "none"}}))
    for command in ("run", "power"):
        invoke_cli(command, tmp_path / "config.yaml", "--out", tmp_path / "out", "--jobs=1")
    weights = read_output(tmp_path / "out/results.tsv")["weight"]
    (threshold,) = json.loads((tmp_path / "out/run.json").read_text())["thresholds"]
    assert weights.max() > 2 * weights.min()
    np.testing.assert_allclose(read_output(tmp_path / "out/power.tsv")["p_threshold"], threshold * weights, rtol=1e-4)


def test_status_and_treated_count_agree_with_results(run_command, compute_power, tmp_path):
    run_command("run", resampling__strata="[has_controls]")
    table = compute_power(resampling__strata="[has_controls]")
    columns = ["target", "response", "status", "n_treated"]
    pd.testing.assert_frame_equal(table[columns], read_output(tmp_path / "results.tsv")[columns])
    assert set(table.loc[table["target"] == "T7", "n_treated"]) == {CELLS_PER_GUIDE - 30}
    assert table.loc[table["response"] == "G39", "power_up"].isna().all()


@pytest.mark.parametrize("direction", ["down", "up"])
def test_detectable_change_attains_requested_power(compute_power, direction):
    fold_change = 2 ** compute_power()[f"detectable_log2_fold_change_{direction}"][10]
    assert compute_power(power__fold_change=fold_change)[f"power_{direction}"][10] == pytest.approx(0.8, abs=0.002)


def test_each_listed_fold_change_gets_column(run_command, compute_power, tmp_path):
    single = compute_power(power__fold_change=1.25)
    assert not single.columns.str.startswith("power_at").any()
    assert "for a fold change of 0.8" in run_command("power", power__fold_change="[0.8, 1.25, 0.5]")
    table = read_output(tmp_path / "power.tsv")
    pd.testing.assert_frame_equal(table[single.columns], single)
    np.testing.assert_array_equal(table[["power_at_0.8", "power_at_1.25"]], single[["power_down", "power_up"]])
    np.testing.assert_array_equal(table["power_at_0.5"], compute_power()["power_down"])


@pytest.mark.parametrize("value", ["1", "0", "-2", "[0.5, 1]", "[]", "5000"])
def test_invalid_fold_change_is_rejected(run_command, value):
    assert "power.fold_change" in run_command("power", status=2, power__fold_change=value)


def test_guide_variation_lowers_power(compute_power):
    with_variation = compute_power(perturbations__guide_variation=0.2)
    assert with_variation["power_down"].mean() < compute_power()["power_down"].mean() - 0.2


def test_power_is_zero_where_no_hit_is_possible(compute_power):
    table = compute_power(test__side="left")
    assert table["power_down"].max() > 0.99
    assert table["power_up"].max() == 0
    assert table["detectable_log2_fold_change_up"].isna().all()
    assert compute_power(resampling__method="fixed", resampling__max_permutations=99)["power_down"].max() == 0


def test_gaussian_power_is_that_of_welchs_test(compute_power):
    table = compute_power(
        data__responses="[score]", covariates="none", resampling__strata="none", power__threshold=1e-5
    )
    sizes = CELLS_PER_GUIDE * np.array([1, CONTROL_GUIDE_COUNT])
    degrees_of_freedom = np.sum(1 / sizes) ** 2 / np.sum(1 / sizes**2 / (sizes - 1))
    noncentrality = 0.5 / np.sqrt(np.sum(1 / sizes))
    expected = stats.nct.sf(stats.t.isf(5e-6, degrees_of_freedom), degrees_of_freedom, noncentrality)
    np.testing.assert_allclose(table[["power_down", "power_up"]], expected, atol=0.02)


@pytest.mark.parametrize(
    ("settings", "expected_fix"),
    [
        ({"test__method": "gcm"}, "test.method=score"),
        ({"test__side": "absolute"}, "test.side=both"),
        ({"resampling__method": "asymptotic"}, "resampling.method=adaptive"),
        ({"test__link": "sqrt"}, "log link"),
    ],
)
def test_unsupported_test_is_rejected_with_fix(run_command, tmp_path, settings, expected_fix):
    assert expected_fix in run_command("power", status=2, **settings)
    assert not (tmp_path / "power.tsv").exists()
