"""The Python API on data in memory."""

import inspect
import json
import re
import sys
import tempfile
from pathlib import Path

import mudata
import pandas as pd
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import permscreen
from permscreen.execution import context, progress
from permscreen.report.matching import is_same_analysis
from tests.cli.commands import simulate_small_screen

ROOT = Path(__file__).parents[2]
FUNCTION_NAMES = ["check", "run", "calibrate", "power", "assign"]
CONFIG = {
    "perturbations": {"guides": "mod/guide", "control": "NT", "moi": "low"},
    "improvement": {"pairs": "none"},
    "report": False,
}


@pytest.fixture(scope="module")
def screen():
    return mudata.read_h5mu(ROOT / "tests/golden/release_0_1_0/screen.h5mu")


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_write_false_gives_same_result_and_no_file(name, screen):
    function = getattr(permscreen, name)
    actual = function(CONFIG, screen, jobs=1, write=False)
    assert list(Path().iterdir()) == []
    expected = function(CONFIG, screen, jobs=1)
    record = json.loads(Path(f"results/{name}.json").read_text())
    if name == "check":
        assert expected == record
        assert actual["design"] == record["design"]
        return
    assert expected.record == record
    assert actual.record["counts"] == record["counts"]
    assert sorted(f"{table_name}.tsv" for table_name in actual) == record["files"]
    for table_name, table in expected.items():
        pd.testing.assert_frame_equal(actual[table_name], table)


def test_data_frames_replace_pairs_and_calls_files(screen):
    pairs = pd.DataFrame({"target": ["G1", "G0", "G2"], "gene": ["G1", "G5", "G9"], "note": ["007", "a,b", "c"]})
    calls = permscreen.assign(CONFIG, screen, write=False)["assignments"]
    config = CONFIG | {"pairs": pairs.iloc[[1, 0]], "perturbations": {"calls": calls, "control": "NT", "moi": "low"}}
    results = permscreen.run(config, screen, jobs=1, write=False)["results"]
    rows = results[["target", "response", "note", "n_treated"]].to_numpy().tolist()
    assert rows == [["G0", "G5", "a,b", 60], ["G1", "G1", "007", 60]]


def test_fingerprint_distinguishes_data_in_memory(screen):
    changed = screen.copy()
    changed["gene"].X.data[0] += 1
    records = [permscreen.power(CONFIG, data, jobs=1, write=False).record for data in (screen, screen, changed)]
    assert is_same_analysis(records[0], records[1])
    assert not is_same_analysis(records[0], records[2])


def test_blas_threads_are_limited_during_planning_and_restored(screen, monkeypatch):
    def get_thread_counts(*arguments):
        return {library["num_threads"] for library in threadpool_info()}

    def report_thread_counts(*arguments, **options):
        raise LookupError(get_thread_counts())

    monkeypatch.setattr(context, "build_plan", report_thread_counts)
    with threadpool_limits(2):
        previous_counts = get_thread_counts()
        with pytest.raises(LookupError, match=r"^\{1\}$"):
            permscreen.run(CONFIG, screen)
        assert get_thread_counts() == previous_counts


def test_notebook_shows_progress(screen, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    monkeypatch.setattr(progress, "REFRESH_INTERVAL_SECONDS", 0)
    permscreen.run(CONFIG, screen, jobs=1, write=False)
    assert "30 of 30 pairs" in capsys.readouterr().out


@pytest.mark.parametrize("name", sorted(set(permscreen.__all__) - {"InputError"}))
def test_docstring_and_reference_describe_every_parameter(name):
    function = getattr(permscreen, name)
    page = (ROOT / "docs/reference/python.md").read_text()
    parameters = list(inspect.signature(function).parameters)
    assert re.findall(r"^(\w+) : ", function.__doc__, re.MULTILINE) == parameters
    documented_words = set(re.findall(r"[\w.]+", " ".join(re.findall(r"`([^`\n]+)`", page))))
    assert {f"permscreen.{name}", *parameters} <= documented_words


def test_reference_example_runs():
    screen = simulate_small_screen()
    screen.obs["target"] = screen.obs["target"].replace({"G0": "STAT1", "G1": "JAK2", "NT": "non-targeting"})
    screen.var_names = ["IRF1", *screen.var_names[1:]]
    screen.write_h5ad("screen.h5ad")
    namespace = {}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/reference/python.md").read_text(), re.DOTALL)[0], namespace)
    assert namespace["hits"]["target"][0] == "STAT1"
    assert namespace["design"]["pairs"] == 2
