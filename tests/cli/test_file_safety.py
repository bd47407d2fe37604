"""No command loses a file of the user, and a failure leaves the previous results complete."""

import errno
import fcntl
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from permscreen.errors import InputError
from permscreen.execution.locking import lock_output
from permscreen.pipeline import run
from permscreen.pipeline.demo import write_demo
from permscreen.results.publishing import stage_files
from tests.cli.commands import invoke_cli, simulate_small_screen

RELEASE_DIRECTORY = Path(__file__).parents[1] / "golden/release_0_1_0"
QUICK_OPTIONS = ("--jobs=1", "--set=report=false", "--set=improvement.pairs=none")


@pytest.fixture(autouse=True)
def copy_study(tmp_path, monkeypatch):
    """Work in a directory with config.yaml, its data, and the results of version 0.1.0 in `output`."""
    monkeypatch.chdir(shutil.copytree(RELEASE_DIRECTORY, tmp_path / "study"))


def write_user_file(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("user data")


def read_files(directory):
    paths = [path for path in Path(directory).rglob("*") if path.is_file() and ".permscreen" not in path.parts]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *[
            ("run", name)
            for name in ("run.json", "targets.tsv", "guides.tsv", "report.html", "figures/qq.svg", "figures")
        ],
        ("check", "check.json"),
        ("calibrate", "calibration.tsv"),
        ("power", "power.tsv"),
        ("assign", "assignments.tsv"),
    ],
)
def test_unowned_destination_is_rejected_before_testing(command, name, monkeypatch):
    monkeypatch.delattr(run, "RoundScheduler")
    write_user_file(f"results/{name}")
    assert repr(name) in invoke_cli(command, "config.yaml", status=2)
    assert read_files("results") == {name: b"user data"}


def test_unowned_files_of_other_formats_survive_runs_and_report():
    names = ["results.parquet", "improvement.tsv", "figures/other.svg"]
    for name in names:
        write_user_file(f"results/{name}")
    invoke_cli("run", "config.yaml", *QUICK_OPTIONS)
    invoke_cli("report", "results")
    invoke_cli("run", "config.yaml", *QUICK_OPTIONS)
    files = read_files("results")
    assert {name for name, content in files.items() if content == b"user data"} == set(names)
    assert set(files) == {*names, "run.json", *json.loads(files["run.json"])["files"]}


def test_unowned_files_named_like_omitted_tables_do_not_block_run():
    simulate_small_screen().write_h5ad("labels.h5ad")
    Path("labels.yaml").write_text("{data: {expression: labels.h5ad}, perturbations: {column: target, control: NT}}")
    names = {"guides.tsv", "responders.tsv", "target_similarity.tsv"}
    for name in names:
        write_user_file(f"results/{name}")
    invoke_cli("run", "labels.yaml", "--set=target_test=false", *QUICK_OPTIONS)
    assert {name for name, content in read_files("results").items() if content == b"user data"} == names


def test_report_refuses_unowned_page():
    invoke_cli("run", "config.yaml", *QUICK_OPTIONS)
    write_user_file("results/report.html")
    assert "report.html" in invoke_cli("report", "results", status=2)
    assert Path("results/report.html").read_text() == "user data"


def test_manifest_owns_unchanged_files_after_record_is_deleted():
    invoke_cli("run", "config.yaml", *QUICK_OPTIONS)
    Path("results/run.json").unlink()
    invoke_cli("run", "config.yaml", *QUICK_OPTIONS)
    Path("results/run.json").unlink()
    write_user_file("results/hits.tsv")
    assert "has 'hits.tsv', which" in invoke_cli("run", "config.yaml", *QUICK_OPTIONS, status=2)


def test_shard_keeps_ownership_of_released_files_for_merge():
    invoke_cli("run", "config.yaml", "--out=output", "--shard=1/1", *QUICK_OPTIONS)
    Path("output/run.json").unlink()
    invoke_cli("merge", "config.yaml", "--out=output", *QUICK_OPTIONS)
    assert not Path("output/improvement.tsv").exists()


def test_record_owns_nothing_outside_its_directory():
    write_user_file("notes.txt")
    record = json.loads(Path("output/check.json").read_text())
    Path("output/check.json").write_text(
        json.dumps(record | {"files": ["../notes.txt", str(Path.cwd() / "notes.txt")]})
    )
    with stage_files(Path("output"), "check"):
        pass
    assert Path("notes.txt").exists()
    assert not Path("output/check.json").exists()


def test_owned_file_that_is_input_is_rejected():
    pd.DataFrame({"guide": ["guide0"], "target": "G0"}).to_csv("output/assignments.tsv", sep="\t", index=False)
    setting = "--set=perturbations.guide_table=output/assignments.tsv"
    assert "is an input" in invoke_cli("assign", "config.yaml", "--out=output", setting, status=2)


@pytest.mark.parametrize("failing_move", range(13))
def test_failure_at_any_move_restores_previous_files(failing_move, monkeypatch):
    """The transaction moves 11 files out and 2 in."""
    expected = read_files("output")
    move_file = Path.move
    move_indices = iter(range(100))

    def move_or_fail(source, destination):
        if next(move_indices) == failing_move:
            raise OSError(errno.EIO, "Input/output error")
        return move_file(source, destination)

    monkeypatch.setattr(Path, "move", move_or_fail)
    with pytest.raises(OSError, match="Input/output"), stage_files(Path("output"), "run") as staging_directory:
        for name in ("run.json", "results.parquet"):
            (staging_directory / name).write_text("new")
    assert read_files("output") == expected


@pytest.mark.parametrize("name", ["config.yaml", "screen.h5ad", "truth.tsv"])
def test_demo_replaces_only_its_unedited_files(name):
    for seed in (0, 1):
        write_demo(Path("demo"), seed)
    with Path("demo", name).open("ab") as file:
        file.write(b"\n")
    expected = read_files("demo")
    assert name in invoke_cli("demo", "--out=demo", status=2)
    assert read_files("demo") == expected


def test_workflow_keeps_edited_files():
    for _ in range(2):
        invoke_cli("workflow")
    write_user_file("workflow/batch.yaml")
    assert "batch.yaml" in invoke_cli("workflow", status=2)
    assert Path("workflow/batch.yaml").read_text() == "user data"


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK])
def test_lock_without_flock_is_exclusive_and_named(error_number, monkeypatch):
    def fail_flock(*arguments):
        raise OSError(error_number, "flock is unavailable")

    monkeypatch.setattr(fcntl, "flock", fail_flock)
    with (
        lock_output(Path("output"), "run", "run"),
        pytest.raises(InputError, match=r"delete output/\.permscreen/run\.marker"),
        lock_output(Path("output"), "run", "run"),
    ):
        pass
    assert not Path("output/.permscreen/run.marker").exists()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("results.tsv", b"\t", b","),
        ("results.tsv", b"\tp_value\t", b"\tP value\t"),
        ("results.tsv", b"\tq_value\t", b"\tp_value\t"),
        ("results.tsv", b"\ttrue\t", b"\tWAHR\t"),
        ("results.tsv", b"target", b"\xfftarget"),
        ("hits.tsv", b"\tlog2_fold_change\t", b"\tlfc\t"),
        ("improvement.tsv", b"\timprovement_low\t", b"\tlow\t"),
        ("calibration.tsv", b"\t0.", b"\t0,"),
        ("run.json", b'"design"', b'"other"'),
        ("run.json", b'"notes": []', b'"notes": 7'),
        ("run.json", b'"family"', b'"other"'),
        ("run.json", b"{", b"["),
        ("calibrate.json", b'"verdict"', b'"other"'),
    ],
)
def test_report_names_edited_file(name, old, new):
    path = Path("output", name)
    path.write_bytes(path.read_bytes().replace(old, new))
    expected = read_files("output")
    assert name in invoke_cli("report", "output", status=2)
    assert read_files("output") == expected


@pytest.mark.parametrize("name", ["results.tsv", "hits.tsv", "calibration.tsv"])
@pytest.mark.parametrize("line_count", [0, 1, 3])
def test_report_names_truncated_table(name, line_count):
    path = Path("output", name)
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:line_count]))
    assert name in invoke_cli("report", "output", status=2)
