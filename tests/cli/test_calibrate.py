"""`calibrate`, from a screen's file to its verdict, and the groups that it tests."""

import json

import numpy as np
import pytest
import yaml

from simulation.files import read_output
from simulation.guides import LABELS, get_exposures, make_config, plan_screen, simulate_low_moi
from tests.cli.commands import invoke_cli

SHAPE = {"controls": 10, "targets": 10, "guides_per_target": 1, "genes": 40}


@pytest.fixture
def run_command(tmp_path):
    """Return a function that runs a command on `adata`, with its output in tmp_path / "out", and returns the text."""

    def run_on_screen(command, adata, *flags, status=0, perturbations=LABELS, **keys):
        if not (tmp_path / "screen.h5ad").exists():
            adata.write_h5ad(tmp_path / "screen.h5ad")
        config = make_config(perturbations, data={"expression": "screen.h5ad"}, output="out", **keys)
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        return invoke_cli(command, tmp_path / "config.yaml", "--jobs=1", *flags, status=status)

    return run_on_screen


def read_verdict(directory):
    return json.loads((directory / "out/calibrate.json").read_text())["verdict"]


def test_guide_variation_fails_unless_allowed_for(run_command, tmp_path):
    adata = simulate_low_moi(0.12, **SHAPE)
    output = run_command("calibrate", adata, "--quiet", perturbations=LABELS | {"guide_variation": "none"})
    assert output.startswith("Warning: Fail: ")
    assert read_verdict(tmp_path)["outcome"] == "fail"
    assert read_verdict(tmp_path)["targets"]["outcome"] == "fail"

    assert run_command("calibrate", adata, "--quiet") == ""
    verdict = read_verdict(tmp_path)
    p_values = read_output(tmp_path / "out/calibration.tsv")["p_value"]
    assert verdict["sentences"][0].startswith("Pass: ")
    assert "estimated without its own guides" in " ".join(verdict["sentences"])
    assert verdict["targets"]["outcome"] == "pass"
    assert verdict["pairs"] == len(p_values)
    assert verdict["rates"][0]["observed"] == pytest.approx(np.mean(p_values <= 0.05))


def test_confounded_guide_fails_until_covariate_is_added(run_command):
    rng = np.random.default_rng(0)
    adata = simulate_low_moi(0, **SHAPE)
    is_stressed = rng.random(adata.n_obs) < np.where(adata.obs["sgrna"] == "sg3", 0.9, 0.1)
    factors = np.exp(np.outer(is_stressed, rng.normal(0, 0.5, adata.n_vars)))
    adata.X = rng.poisson(adata.X.toarray() * factors)
    adata.obs["stress"] = is_stressed.astype(float)
    assert "Fail: " in run_command("calibrate", adata)
    assert "Pass: " in run_command("calibrate", adata, covariates=["stress", "log(n_umis)"])


def test_group_variance_excludes_its_own_guides():
    effects = np.zeros((20, 40))
    effects[3] = np.random.default_rng(0).normal(0, 0.25, 40)
    plan = plan_screen(simulate_low_moi(0.1, guide_effects=effects, **SHAPE), negative_controls=True)
    variances = {name: exposure.guide_variance for name, exposure in get_exposures(plan).items()}
    assert len(variances) == 10
    assert 0 < variances.pop("sg3") < 0.9 * min(variances.values())


def test_random_groups_are_not_reported_as_pass(run_command, tmp_path):
    adata = simulate_low_moi(0.12, **SHAPE)
    keys = {"perturbations": {"column": "gene", "control": "safe"}, "report": True}
    output = run_command("calibrate", adata, **keys)
    assert "Partial check: " in output
    assert "Pass" not in output
    run_command("run", adata, **keys)
    assert "<b>Partial check</b>" in (tmp_path / "out/report.html").read_text()


def test_groups_match_guide_counts_and_sizes():
    adata = simulate_low_moi(0, controls=12, targets=5, guides_per_target=3, cells=100, genes=3)
    is_kept = (adata.obs["gene"] == "safe") | (np.arange(adata.n_obs) % 4 == 0)
    adata = adata[is_kept].copy()
    plan = plan_screen(adata, negative_controls=True)
    guides = adata.obs["sgrna"]
    actual = [sorted(guides.iloc[group.treated].value_counts()) for group in get_exposures(plan).values()]
    expected = [sorted(guides[adata.obs["gene"] == f"K{index}"].value_counts()) for index in range(5)]
    assert sorted(actual) == sorted(expected)


def test_verdict_reports_unmatched_guide_counts(run_command):
    adata = simulate_low_moi(0, **SHAPE)
    is_control = adata.obs["gene"] == "safe"
    adata.obs.loc[is_control, "sgrna"] = [f"small{index % 100}" for index in range(is_control.sum())]
    assert "close match in the number of guides" in run_command("calibrate", adata)


def test_random_groups_match_well_sizes():
    adata = simulate_low_moi(0, controls=8, targets=1, guides_per_target=3, cells=200, genes=3)
    has_small_wells = adata.obs["sgrna"].isin(["sg0", "sg1"])
    small_well_ids = np.arange(adata.n_obs) // 20 * has_small_wells
    adata.obs["well"] = adata.obs["sgrna"] + "_" + small_well_ids.astype(str)
    plan = plan_screen(adata, LABELS | {"unit": "well"}, negative_controls=True)
    well_sizes = np.bincount(plan.subsets[0].unit)[get_exposures(plan)["random:K0"].treated]
    assert len(well_sizes) == 3
    assert well_sizes.min() > 100


def test_shards_give_identical_table(run_command, tmp_path):
    adata = simulate_low_moi(0.1, **SHAPE)
    path = tmp_path / "out/calibration.tsv"
    run_command("calibrate", adata)
    expected = path.read_bytes()
    path.unlink()
    run_command("calibrate", adata, "--shard=1/2")
    assert "--shard 2/2" in run_command("calibrate", adata, "--merge", status=2)
    run_command("calibrate", adata, "--shard=2/2")
    run_command("calibrate", adata, "--merge")
    assert path.read_bytes() == expected


@pytest.mark.parametrize("commands", [("run", "calibrate"), ("calibrate", "run")])
def test_report_shows_verdict_in_either_order(run_command, tmp_path, commands):
    effects = np.zeros((20, 40))
    effects[10, 0] = -1
    adata = simulate_low_moi(0, guide_effects=effects, **SHAPE)
    for command in commands:
        run_command(command, adata, report=True, improvement={"pairs": "significant"})
    assert '<b class="pass">' in (tmp_path / "out/report.html").read_text()
    assert "K0 → R0" in (tmp_path / "out/figures/improvement.svg").read_text()
    calibration, results = (read_output(tmp_path / f"out/{name}.tsv") for name in ("calibration", "results"))
    assert list(calibration.drop(columns="pair_type")) == list(results.drop(columns="pair_type", errors="ignore"))


def test_prior_weights_reach_negative_controls_and_report(run_command, tmp_path):
    rows = [f"K{target},R{gene},{1 + gene}" for target in range(10) for gene in range(40)]
    (tmp_path / "pairs.csv").write_text("\n".join(["target,gene,prior", *rows]))
    keys = {"pairs": "pairs.csv", "multiple_testing": {"weights": "prior"}, "report": True}
    for command in ("calibrate", "run"):
        run_command(command, simulate_low_moi(0, **SHAPE), **keys)
    table = read_output(tmp_path / "out/calibration.tsv")
    assert (table["prior"].astype(int) == table["response"].astype(str).str[1:].astype(int) + 1).all()
    page = (tmp_path / "out/report.html").read_text()
    assert "with prior weights" in page
    assert "exposure centered within strata" in page
    assert "of 10 targets were significant" in page
