"""The output of `permscreen run` and `permscreen demo`."""

import hashlib
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.multitest import multipletests

import permscreen
from permscreen.execution import scheduler
from permscreen.pipeline import publishing
from tests.cli.commands import (
    CONFIG,
    KNOCKDOWN_PAIRS,
    UPREGULATED_PAIRS,
    invoke_cli,
    read_table,
    read_table_bytes,
    simulate_small_screen,
    write_screen,
)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return write_screen(tmp_path_factory.mktemp("screen"))


@pytest.fixture(scope="module")
def output_directory(config):
    invoke_cli("run", config, "--jobs", 1)
    return config.parent / "results"


def get_pairs(table):
    return set(zip(table["target"], table["response"], strict=True))


def test_hits_are_simulated_effects_sorted_by_p_value(output_directory):
    hits = read_table(output_directory / "hits.tsv")
    results = read_table(output_directory / "results.tsv")
    assert get_pairs(hits) >= KNOCKDOWN_PAIRS | UPREGULATED_PAIRS
    assert len(hits) <= len(KNOCKDOWN_PAIRS | UPREGULATED_PAIRS) + 2
    assert get_pairs(hits) == get_pairs(results[results["significant"]])
    assert hits["p_value"].is_monotonic_increasing
    assert hits.query("target == response")["log2_fold_change"].mean() == pytest.approx(-2, abs=0.15)
    assert read_table(output_directory / "improvement.tsv")[["target", "response"]].equals(hits[["target", "response"]])


def test_bh_runs_within_each_pair_type_on_tested_pairs(output_directory):
    results = read_table(output_directory / "results.tsv")
    for _, group in results.query("status == 'tested'").groupby("pair_type"):
        np.testing.assert_allclose(group["q_value"], multipletests(group["p_value"], method="fdr_bh")[1], 2e-5)
        assert np.array_equal(group["significant"], multipletests(group["p_permutation"], 0.1, "fdr_bh")[0])
    assert results["significant"].equals(results["q_value"] <= 0.1)
    others = results[~results["significant"]]
    assert others["p_value"].equals(others["p_permutation"])
    assert not (results["p_value"] > results["p_permutation"]).any()


def test_untested_pairs_keep_their_row_and_have_no_statistics(output_directory):
    unexpressed = read_table(output_directory / "results.tsv").query("response == 'G29'")
    assert unexpressed["status"].tolist() == ["too_few_counts"] * 8
    assert unexpressed.loc[:, "n_nonzero_treated":].drop(columns="significant").isna().all(axis=None)
    sizes = simulate_small_screen().obs["target"].value_counts()
    assert unexpressed["n_treated"].tolist() == sizes[unexpressed["target"]].tolist()
    assert set(unexpressed["n_comparison"]) == {sizes["NT"]}


def test_targets_aggregate_results(output_directory):
    targets = read_table(output_directory / "targets.tsv").set_index("target")
    results = read_table(output_directory / "results.tsv")
    hits = results[results["significant"]]
    assert set(targets["n_tested"]) == {29}
    assert targets["n_hits_down"].to_dict() == hits.query("log2_fold_change < 0")["target"].value_counts().to_dict()
    assert targets["n_hits"].equals(targets["n_hits_up"] + targets["n_hits_down"])
    own_gene_rows = results.query("target == response").set_index("target")
    assert targets["own_gene_log2_fold_change"].to_dict() == own_gene_rows["log2_fold_change"].to_dict()
    total = read_table(output_directory / "improvement.tsv").groupby("target")["improvement"].sum()
    np.testing.assert_allclose(targets["total_improvement"], total[targets.index], 1e-4)


def test_record_has_counts_input_digest_and_config(output_directory, config):
    record = json.loads((output_directory / "run.json").read_text())
    data = config.parent / "screen.h5ad"
    assert record["counts"]["status"] == {"tested": 232, "too_few_counts": 8}
    assert record["counts"]["significant"] == len(read_table(output_directory / "hits.tsv"))
    assert record["inputs"][str(data.resolve())]["sha256"] == hashlib.sha256(data.read_bytes()).hexdigest()
    assert record["config"]["resampling"]["losses"] == 20


@pytest.mark.parametrize(("jobs", "first_round", "overshoot"), [(3, 4, 1.1), (2, 1, 1.0), (1, 200, 7.0)])
def test_tables_are_independent_of_jobs_and_schedule(
    config, output_directory, tmp_path, monkeypatch, jobs, first_round, overshoot
):
    monkeypatch.setattr(scheduler, "FIRST_ROUND_HORIZONS", first_round)
    monkeypatch.setattr(scheduler, "COUNTED_MARGIN", overshoot)
    monkeypatch.setattr(scheduler, "APPROXIMATED_MARGIN", overshoot)
    invoke_cli("run", config, "--out", tmp_path, "--jobs", jobs)
    assert read_table_bytes(tmp_path) == read_table_bytes(output_directory)


def test_seed_changes_draws_but_not_statistics(config, output_directory, tmp_path):
    assert invoke_cli("run", config, "--out", tmp_path, "--seed", 1, "--quiet") == ""
    first = read_table(output_directory / "results.tsv")
    second = read_table(tmp_path / "results.tsv")
    assert first["statistic"].equals(second["statistic"])
    assert not first["n_permutations"].equals(second["n_permutations"])


def test_fixed_draws(config, tmp_path):
    invoke_cli("run", config, "--out", tmp_path, "--set", "resampling={method: fixed, max_permutations: 1999}")
    tested = read_table(tmp_path / "results.tsv").query("status == 'tested'")
    assert set(tested["n_permutations"]) == {1999}
    assert set(tested.query("target == response")["p_permutation"]) == {2 / 2000}


def test_asymptotic_p_values_need_no_draws(config, tmp_path):
    from scipy.stats import norm

    invoke_cli("run", config, "--out", tmp_path, "--set", "resampling.method=asymptotic")
    tested = read_table(tmp_path / "results.tsv").query("status == 'tested'")
    assert set(tested["n_permutations"]) == {0}
    assert tested["p_permutation"].isna().all()
    np.testing.assert_allclose(tested["p_value"], 2 * norm.sf(tested["statistic"].abs()), 1e-3)


def test_cap_that_blocks_discoveries_is_reported(config, tmp_path):
    output = invoke_cli("run", config, "--out", tmp_path, "--set", "resampling.max_permutations=1000", "--quiet")
    assert "cap of 1,000 permutations may be blocking" in output
    assert read_table(tmp_path / "results.tsv")["n_permutations"].max() == 1000
    assert get_pairs(read_table(tmp_path / "hits.tsv")) == KNOCKDOWN_PAIRS


def test_run_removes_its_previous_files(config, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    invoke_cli("run", config, "--out", tmp_path, "--set", "report=true")
    assert (tmp_path / "figures" / "qq.svg").exists()
    invoke_cli("run", config, "--out", tmp_path, "--set", "format=parquet", "--set", "improvement.pairs=none")
    names = {path.name for path in tmp_path.rglob("*") if path.is_file() and path.parent.name != ".permscreen"}
    assert {name for name in names if not name.endswith(".parquet")} == {"notes.txt", "run.json"}
    assert {"results.parquet", "hits.parquet", "targets.parquet"} <= names
    assert "improvement.parquet" not in names
    assert get_pairs(pd.read_parquet(tmp_path / "hits.parquet")) >= KNOCKDOWN_PAIRS


def test_failed_run_keeps_previous_results(config, output_directory, tmp_path, monkeypatch):
    def raise_disk_full(*arguments, **options):
        raise OSError(28, "No space left on device")

    shutil.copytree(output_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(publishing, "write_report", raise_disk_full)
    assert "disk space" in invoke_cli("run", config, "--out", tmp_path, "--seed", 5, "--set", "report=true", status=1)
    assert "No pair can be tested" in invoke_cli(
        "run", config, "--out", tmp_path, "--set", "pairs=[[G0, G29]]", "--set", "positive_controls=null", status=2
    )
    assert read_table_bytes(tmp_path) == read_table_bytes(output_directory)
    assert (tmp_path / "run.json").read_bytes() == (output_directory / "run.json").read_bytes()


def test_input_is_never_overwritten(config, tmp_path):
    (tmp_path / "hits.tsv").write_text("target\tgene\nG0\tG0\n")
    assert "is an input" in invoke_cli(
        "run", config, "--out", tmp_path, "--set", f"pairs={tmp_path}/hits.tsv", status=2
    )


def test_carried_columns_and_unknown_names(config, tmp_path):
    (tmp_path / "pairs.csv").write_text("target,gene,p_value\nG1,G1,old\n=1+1,G1,x\nG1,nothing,y\n")
    settings = ["--set", f"pairs={tmp_path}/pairs.csv", "--set", "positive_controls=null"]
    assert "formula" in invoke_cli("run", config, "--out", tmp_path, *settings, "--set", "improvement.pairs=all")
    for name in ("results.tsv", "improvement.tsv"):
        assert read_table(tmp_path / name)[["target", "given_p_value", "status"]].to_numpy().tolist() == [
            ["G1", "old", "tested"],
            ["=1+1", "x", "unknown_target"],
            ["G1", "y", "unknown_response"],
        ]


def test_headline_and_top_hits_exclude_positive_controls(config, tmp_path):
    output = invoke_cli("run", config, "--out", tmp_path, "--jobs", 1, "--set", "improvement.pairs=none")
    counts = read_table(tmp_path / "hits.tsv")["pair_type"].value_counts()
    assert f": {counts['discovery']} hits at 10% FDR" in output
    assert f"not counted as hits: {counts['positive_control']} of 8 significant" in output
    top_hits = set(re.findall(r"^  (G\d+) +(G\d+) ", output, re.MULTILINE))
    assert top_hits >= UPREGULATED_PAIRS
    assert not top_hits & KNOCKDOWN_PAIRS


def test_run_without_hits_writes_empty_tables(config, tmp_path):
    settings = ["--set", "pairs=[[G5, G20]]", "--set", "positive_controls=null", "--set", "fdr=0.001"]
    invoke_cli("run", config, "--out", tmp_path, *settings, "--set", "report=true")
    assert [len(read_table(tmp_path / f"{name}.tsv")) for name in ("results", "hits", "improvement")] == [1, 0, 0]


@pytest.mark.parametrize("flag", [["--shard", "0/2"], ["--shard", "3/2"], ["--memory", "16"], ["--jobs", "0"]])
def test_invalid_option_is_named(config, flag):
    assert flag[0] in invoke_cli("run", config, *flag, status=2)


def test_python_gives_same_tables_from_anndata(output_directory, tmp_path):
    actual = permscreen.run(CONFIG | {"data": {}, "output": tmp_path}, simulate_small_screen())
    assert read_table_bytes(tmp_path) == read_table_bytes(output_directory)
    assert {f"{name}.tsv" for name in actual} == set(read_table_bytes(output_directory))
    np.testing.assert_allclose(
        actual["results"]["p_value"], read_table(output_directory / "results.tsv")["p_value"], 1e-5
    )


def test_demo_finds_simulated_effects(tmp_path):
    invoke_cli("demo", "--out", tmp_path)
    hits = get_pairs(read_table(tmp_path / "results" / "hits.tsv"))
    truth = get_pairs(read_table(tmp_path / "truth.tsv"))
    assert len(hits & truth) >= 0.7 * len(truth)
    assert len(hits - truth) <= 0.2 * len(hits)
    assert (tmp_path / "results" / "report.html").exists()


def test_demo_refuses_directory_of_other_project(config):
    assert "not from an earlier demo" in invoke_cli("demo", "--out", config.parent, status=2)


def test_help_imports_no_numerical_library():
    script = """
import sys
from permscreen.cli import COMMANDS, main
for arguments in [[], *([name] for name in COMMANDS)]:
    main.main([*arguments, "--help"], standalone_mode=False)
sys.exit(str({"numpy", "pandas", "numba", "pydantic"} & set(sys.modules) or ""))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.strip() == ""
