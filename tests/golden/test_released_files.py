"""Files that version 0.1.0 wrote keep opening. Never regenerate `release_0_1_0/`.

It holds a simulated screen, the config of `init`, and the output of `check`, `assign`, `run`, `calibrate` and `power`.
The absolute paths in its records were replaced by /study.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml
from click.testing import CliRunner

import permscreen
from permscreen.cli import main

RELEASE_DIRECTORY = Path(__file__).parent / "release_0_1_0"
PAIR_COLUMNS = ["target", "response", "status", "n_treated", "n_comparison"]


@pytest.fixture(autouse=True)
def copy_release(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE_DIRECTORY, tmp_path / "study"))


def run_command(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output


def assert_pairs_match_release(path):
    actual = pd.read_csv(path, sep="\t")
    expected = pd.read_csv(RELEASE_DIRECTORY / "output/results.tsv", sep="\t")
    pd.testing.assert_frame_equal(actual[PAIR_COLUMNS], expected[PAIR_COLUMNS])
    assert actual.query("target == response")["significant"].all()


def test_report_opens_released_results():
    Path("output/report.html").unlink()
    run_command("report", "output")
    page = Path("output/report.html").read_text()
    assert json.loads(Path("output/calibrate.json").read_text())["verdict"]["sentences"][0] in page
    assert "Out of date" not in page


@pytest.mark.parametrize("command", ["check", "assign", "run", "calibrate", "power"])
def test_command_replaces_released_output(command):
    run_command(command, "config.yaml", "--out", "output", "--jobs", "1")
    assert "/study/screen.h5mu" not in json.loads(Path(f"output/{command}.json").read_text())["inputs"]
    assert_pairs_match_release("output/results.tsv")


def test_run_reads_released_guide_calls():
    config = yaml.safe_load(Path("config.yaml").read_text())
    perturbations = {"calls": "output/assignments.tsv", "control": "NT", "moi": "low"}
    permscreen.run(config | {"perturbations": perturbations, "output": "from_calls", "report": False}, jobs=1)
    assert_pairs_match_release("from_calls/results.tsv")


def test_run_accepts_config_of_released_record():
    config = json.loads(Path("output/run.json").read_text().replace('"/study/', '"'))["config"]
    permscreen.run(config | {"output": "from_record", "report": False}, jobs=1)
    assert_pairs_match_release("from_record/results.tsv")
