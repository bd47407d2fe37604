"""An additional table has a BH of its own, leaves the other tables unchanged, and shards like them."""

import json

import numpy as np
import pytest
from scipy.stats import false_discovery_control

from permscreen.design import planner
from permscreen.design.additional_tables import TableDesign
from permscreen.design.plan import PlannedPairs
from tests.cli.commands import invoke_cli, read_table, read_table_bytes, write_screen


def plan_copied_pairs(inputs):
    pairs = inputs.plan.pairs
    rows = np.arange(0, len(pairs), 2)
    arrays = (pairs.subset_index, pairs.exposure_index, pairs.response_index, pairs.status, pairs.fdr_group)
    labels = pairs.labels[["target", "response"]].iloc[rows]
    return TableDesign(name="contrasts", pairs=PlannedPairs(labels, *(array[rows] for array in arrays)))


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(planner, "TABLE_PLANNERS", (plan_copied_pairs,))
    return write_screen(tmp_path)


@pytest.mark.parametrize("improvement_pairs", ["significant", "all"])
def test_other_tables_and_counts_are_unchanged(config, tmp_path, monkeypatch, improvement_pairs):
    options = ("--jobs", 1, "--set", f"improvement.pairs={improvement_pairs}")
    output = invoke_cli("run", config, *options, "--out", tmp_path / "with")
    monkeypatch.setattr(planner, "TABLE_PLANNERS", ())
    invoke_cli("run", config, *options, "--out", tmp_path / "without")
    actual = read_table_bytes(tmp_path / "with")
    assert actual.pop("contrasts.tsv")
    assert actual == read_table_bytes(tmp_path / "without")

    table = read_table(tmp_path / "with/contrasts.tsv").query("status == 'tested'")
    assert (table["weight"] == 1).all()
    assert table["q_value"].to_numpy() == pytest.approx(false_discovery_control(table["p_value"]), rel=1e-3)
    record, reference = (json.loads((tmp_path / name / "run.json").read_text()) for name in ("with", "without"))
    counts = record["counts"].pop("contrasts")
    assert (counts["tested"], counts["significant"]) == (len(table), table["significant"].sum())
    assert (record["counts"], record["thresholds"]) == (reference["counts"], reference["thresholds"])
    assert f"Contrasts: tested {len(table)} of" in output


def test_shards_give_identical_tables(config, tmp_path):
    invoke_cli("run", config, "--jobs", 1, "--out", tmp_path / "single")
    for shard in ("1/2", "2/2"):
        invoke_cli("run", config, "--jobs", 1, "--shard", shard)
    invoke_cli("merge", config, "--jobs", 1)
    assert read_table_bytes(tmp_path / "results") == read_table_bytes(tmp_path / "single")


def test_check_calibrate_and_power(config, tmp_path):
    assert "Contrasts" in invoke_cli("check", config, "--jobs", 1)
    assert "Pass for the contrasts" in invoke_cli("calibrate", config, "--jobs", 1)
    invoke_cli("power", config, "--jobs", 1)
    assert set(read_table_bytes(tmp_path / "results")) == {"calibration.tsv", "calibration_contrasts.tsv", "power.tsv"}
