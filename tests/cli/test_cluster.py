"""Shards, interruptions, worker processes and Dask all give the tables of one plain run."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import chdir
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from filelock import FileLock
from joblib import delayed

from permscreen.errors import InputError
from permscreen.execution import checkpoints, store_file
from permscreen.execution.backends import iter_completed
from permscreen.execution.checkpoints import CHECKPOINT_INTERVAL_VARIABLE, CheckpointWriter
from permscreen.execution.dask_backend import connect_to_scheduler
from permscreen.execution.executor import TaskExecutor
from permscreen.execution.scheduler import RoundScheduler
from tests.cli.commands import PROGRAM, invoke_cli, read_table_bytes, simulate_small_screen, write_screen

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"
# Enough permutations that a signal arrives while they are being made.
SLOW_OPTIONS = ["--set", "resampling.losses=300", "--set", "fdr=0.02"]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return write_screen(tmp_path_factory.mktemp("screen"))


@pytest.fixture(scope="module")
def expected_tables(config):
    invoke_cli("run", config)
    return read_table_bytes(config.parent / "results")


@pytest.fixture(scope="module")
def shard_output(config, tmp_path_factory):
    output_path = tmp_path_factory.mktemp("shards")
    run_shards(config, output_path, 3)
    return output_path


@pytest.fixture
def output_directory(shard_output, tmp_path):
    return shutil.copytree(shard_output, tmp_path / "out")


def run_shards(config, output_path, total, *options, command="run"):
    for number in range(total):
        invoke_cli(command, config, "--out", output_path, "--shard", f"{number + 1}/{total}", "--jobs", 1, *options)


@pytest.mark.parametrize("total", [1, 3, 16])
def test_shards_give_same_tables(config, expected_tables, tmp_path, total):
    run_shards(config, tmp_path, total)
    sizes = [len(pd.read_parquet(path)) for path in (tmp_path / "shards").iterdir()]
    assert sizes == [240 // total] * total
    invoke_cli("merge", config, "--out", tmp_path)
    assert read_table_bytes(tmp_path) == expected_tables


@pytest.mark.parametrize(
    "settings",
    [
        ["pairs=[[G0, G0], [G0, G9]]", "positive_controls=null"],
        ["by=[batch]", "covariates=[log(n_umis)]", "improvement.pairs=all"],
        ["resampling={method: fixed, max_permutations: 999}"],
        ["resampling.method=asymptotic"],
    ],
)
def test_shards_of_other_designs(config, tmp_path, settings):
    options = [word for setting in settings for word in ("--set", setting)]
    invoke_cli("run", config, "--out", tmp_path / "unsharded", *options)
    run_shards(config, tmp_path, 3, *options)
    invoke_cli("merge", config, "--out", tmp_path, *options)
    assert read_table_bytes(tmp_path) == read_table_bytes(tmp_path / "unsharded")


def test_merge_continues_unfinished_pairs(config, expected_tables, tmp_path, monkeypatch):
    monkeypatch.setattr(RoundScheduler, "_continue_round", lambda *arguments: False)
    monkeypatch.setattr(RoundScheduler, "_find_unrefined_hits", lambda self: self.pair_indices[:0])
    run_shards(config, tmp_path, 2)
    monkeypatch.undo()
    invoke_cli("merge", config, "--out", tmp_path)
    assert read_table_bytes(tmp_path) == expected_tables


def test_merge_of_complete_shards_runs_no_task(config, expected_tables, tmp_path, monkeypatch):
    run_shards(config, tmp_path, 1)
    monkeypatch.delattr("permscreen.execution.worker.Worker.run_task")
    invoke_cli("merge", config, "--out", tmp_path)
    assert read_table_bytes(tmp_path) == expected_tables


def test_shards_remain_valid_after_inputs_move(config, expected_tables, output_directory, tmp_path):
    for name in ("config.yaml", "screen.h5ad"):
        shutil.copyfile(config.parent / name, tmp_path / name)
    invoke_cli("merge", tmp_path / "config.yaml", "--out", output_directory)
    assert read_table_bytes(output_directory) == expected_tables


def test_merge_names_each_invalid_shard(config, output_directory):
    directory = output_directory / "shards"
    (directory / "1-of-3.parquet").rename(directory / "2-of-3.parquet")
    invoke_cli("run", config, "--out", output_directory, "--shard", "3/3", "--seed", 9)
    message = invoke_cli("merge", config, "--out", output_directory, status=2)
    assert "1-of-3.parquet is missing" in message
    assert "2-of-3.parquet holds another shard" in message
    assert "3-of-3.parquet was made with another config" in message
    assert not (output_directory / "run.json").exists()


def test_merge_refuses_shards_of_data_that_differs_in_one_count(config, output_directory, tmp_path):
    changed = simulate_small_screen()
    changed.X.data[1000] += 1
    changed.write_h5ad(tmp_path / "screen.h5ad")
    message = invoke_cli("merge", shutil.copy(config, tmp_path), "--out", output_directory, status=2)
    assert message.count("was made from other input files") == 3


def test_merge_refuses_foreign_files_and_empty_directory(config, output_directory, tmp_path, monkeypatch):
    assert "has no shards" in invoke_cli("merge", config, "--out", tmp_path, status=2)
    pd.DataFrame({"a": [1]}).to_parquet(output_directory / "shards" / "1-of-3.parquet")
    monkeypatch.setattr(store_file, "FORMAT_VERSION", 0)
    message = invoke_cli("merge", config, "--out", output_directory, status=2)
    assert "1-of-3.parquet cannot be read" in message
    assert "2-of-3.parquet has another format version" in message


def test_merge_refuses_other_algorithm_version(config, output_directory, monkeypatch):
    monkeypatch.setattr(checkpoints, "ALGORITHM_VERSION", 0)
    assert invoke_cli("merge", config, "--out", output_directory, status=2).count("another version of permscreen") == 3


def test_merge_ignores_shards_of_other_total(config, expected_tables, output_directory):
    invoke_cli("run", config, "--out", output_directory, "--shard", "1/2")
    assert "1-of-2.parquet is not one of 3 shards" in invoke_cli("merge", config, "--out", output_directory)
    assert read_table_bytes(output_directory) == expected_tables


def test_calibration_shards(config, tmp_path):
    invoke_cli("calibrate", config, "--out", tmp_path / "unsharded")
    run_shards(config, tmp_path, 2, command="calibrate")
    invoke_cli("calibrate", config, "--out", tmp_path, "--merge")
    assert read_table_bytes(tmp_path) == read_table_bytes(tmp_path / "unsharded")


def test_lock_excludes_same_job_but_not_other_shards(config, output_directory):
    with (
        FileLock(output_directory / ".permscreen" / "run.lock"),
        FileLock(output_directory / ".permscreen" / "run-1-of-3.lock"),
    ):
        for arguments in (["run"], ["merge"], ["run", "--shard", "1/3"]):
            assert "Another" in invoke_cli(*arguments, config, "--out", output_directory, status=2)
        invoke_cli("run", config, "--out", output_directory, "--shard", "2/3")


def run_until_disk_full(config, output_path, monkeypatch, task_count):
    """Run with a checkpoint after every task, until the disk is full after that many."""
    record_result = CheckpointWriter.record_result
    countdown = iter(range(task_count, -1, -1))

    def record_until_full(*arguments):
        if not next(countdown):
            raise OSError(28, "No space left on device")
        record_result(*arguments)

    with monkeypatch.context() as patch:
        patch.setenv(CHECKPOINT_INTERVAL_VARIABLE, "0")
        patch.setattr(CheckpointWriter, "record_result", record_until_full)
        assert "checkpoint" in invoke_cli("run", config, "--out", output_path, "--jobs", 1, status=1)
    return sorted((output_path / ".permscreen" / "run").glob("*.parquet"))


@pytest.mark.parametrize("task_count", [5, 32])
def test_resuming_repeats_no_finished_work(config, expected_tables, tmp_path, monkeypatch, task_count):
    started_pairs = {
        pair
        for path in run_until_disk_full(config, tmp_path, monkeypatch, task_count)
        for pair in pd.read_parquet(path).pair
    }
    record_result = CheckpointWriter.record_result
    estimated_pairs = set()

    def record_and_track(self, pairs, result):
        estimated_pairs.update(pairs.tolist() if "effects" in result else ())
        record_result(self, pairs, result)

    monkeypatch.setattr(CheckpointWriter, "record_result", record_and_track)
    assert f"Resuming from checkpoints: {len(started_pairs)} pairs" in invoke_cli(
        "run", config, "--out", tmp_path, "--jobs", 2
    )
    assert not started_pairs & estimated_pairs
    assert read_table_bytes(tmp_path) == expected_tables
    assert not (tmp_path / ".permscreen" / "run").exists()


def test_run_resumes_after_file_size_limit(config, expected_tables, tmp_path):
    """The system's limit on the size of a file lets the checkpoints through, but not results.tsv."""
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, [len(expected_tables["results.tsv"]) - 1] * 2)
    with start_command("run", config, "--out", tmp_path, preexec_fn=limit) as process:
        message = process.stderr.read()
    assert process.returncode == 1
    assert "Free some disk space" in message
    assert [path.name for path in tmp_path.iterdir()] == [".permscreen"]
    assert "Resuming from checkpoints: 240 pairs" in invoke_cli("run", config, "--out", tmp_path)
    assert read_table_bytes(tmp_path) == expected_tables


def test_corrupt_checkpoint_is_discarded(config, expected_tables, tmp_path, monkeypatch):
    run_until_disk_full(config, tmp_path, monkeypatch, 5)[2].write_bytes(b"PAR1")
    assert invoke_cli("run", config, "--out", tmp_path).count("Discarding") == 1
    assert read_table_bytes(tmp_path) == expected_tables


def test_checkpoints_of_another_config_are_never_used(config, tmp_path, monkeypatch):
    run_until_disk_full(config, tmp_path, monkeypatch, 5)
    assert "Resuming" not in invoke_cli("run", config, "--out", tmp_path, "--seed", 3)
    invoke_cli("run", config, "--out", tmp_path / "fresh", "--seed", 3)
    assert read_table_bytes(tmp_path) == read_table_bytes(tmp_path / "fresh")


def wait_for_new_checkpoint(process, output_path):
    before = set(output_path.glob(".permscreen/run/checkpoint-*"))
    while set(output_path.glob(".permscreen/run/checkpoint-*")) <= before:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def start_command(*arguments, **options):
    environment = os.environ | {CHECKPOINT_INTERVAL_VARIABLE: "0"}
    return subprocess.Popen(
        [*PROGRAM, *map(str, arguments)], env=environment, stderr=subprocess.PIPE, text=True, **options
    )


@pytest.fixture(scope="module")
def expected_slow_tables(config, tmp_path_factory):
    output_path = tmp_path_factory.mktemp("slower")
    invoke_cli("run", config, "--out", output_path, *SLOW_OPTIONS)
    return read_table_bytes(output_path)


def test_run_resumes_after_sigkill_and_sigterm(config, expected_slow_tables, tmp_path):
    for number, status in [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 1)]:
        with start_command("run", config, "--out", tmp_path, *SLOW_OPTIONS) as process:
            wait_for_new_checkpoint(process, tmp_path)
            process.send_signal(number)
            assert "Traceback" not in process.stderr.read()
        assert process.returncode == status
        assert not (tmp_path / "run.json").exists()
    assert "Resuming" in invoke_cli("run", config, "--out", tmp_path, *SLOW_OPTIONS)
    assert read_table_bytes(tmp_path) == expected_slow_tables


def test_worker_processes_give_same_tables(config, expected_tables, tmp_path, monkeypatch):
    monkeypatch.setattr(TaskExecutor, "holds_gil", True)
    invoke_cli("run", config, "--out", tmp_path, "--jobs", 2)
    assert read_table_bytes(tmp_path) == expected_tables


def test_processes_use_current_working_directory(tmp_path):
    for directory in (tmp_path / "first", tmp_path / "second"):
        directory.mkdir()
        with chdir(directory), iter_completed([delayed(os.getcwd)()] * 4, 2, "loky") as directories:
            assert set(directories) == {str(directory)}


def test_dask_recovers_from_killed_worker(config, expected_slow_tables, tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "n_workers": 2, "threads_per_worker": 1}
    with distributed.LocalCluster(**options) as cluster, cluster.get_client() as client:
        worker_pid = next(iter(client.run(os.getpid).values()))
        with start_command(
            "run", config, "--out", tmp_path, "--scheduler", cluster.scheduler_address, *SLOW_OPTIONS
        ) as process:
            wait_for_new_checkpoint(process, tmp_path)
            os.kill(worker_pid, signal.SIGKILL)
            assert not (tmp_path / "run.json").exists()
            errors = process.stderr.read()
        assert process.returncode == 0, errors
        assert any(client.run(lambda: "permscreen.execution.worker" in sys.modules).values())
    assert read_table_bytes(tmp_path) == expected_slow_tables


def test_dask_raises_input_error_of_task_unchanged():
    distributed = pytest.importorskip("distributed")

    def raise_input_error():
        raise InputError("Invalid response.")

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "n_workers": 1, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(**options, processes=False, protocol="tcp://") as cluster,
        connect_to_scheduler(cluster.scheduler_address) as backend,
    ):
        with iter_completed((delayed(abs)(-index) for index in range(9)), 1, backend) as results:
            assert sorted(results) == list(range(9))
        with (
            pytest.raises(InputError, match="Invalid response"),
            iter_completed([delayed(raise_input_error)()], 1, backend) as results,
        ):
            list(results)


@pytest.fixture
def path_with_permscreen(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.mark.usefixtures("path_with_permscreen")
def test_job_array_script(config, expected_tables, tmp_path, monkeypatch):
    """A mock of sbatch logs its options, and runs the script that it is given as the one task of the array."""
    sbatch = tmp_path / "sbatch"
    sbatch.write_text('#!/usr/bin/env bash\necho "$@" >> "$0.log"\nSLURM_ARRAY_TASK_ID=1 bash >&2 && echo "77;site"\n')
    sbatch.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    output_path = tmp_path / "a $dir's name"
    subprocess.run([CONFIG_DIRECTORY / "slurm_array.sh", config, "1", "--out", output_path], check=True)
    array, merge = (tmp_path / "sbatch.log").read_text().splitlines()
    assert "--array=1-1" in array.split()
    assert "--dependency=afterok:77" in merge.split()
    assert read_table_bytes(output_path) == expected_tables
