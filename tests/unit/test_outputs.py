"""Table writers, resource limits and input digests."""

import csv
import os
import time

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from permscreen.errors import InputError
from permscreen.execution import fingerprint, resources
from permscreen.execution.backends import map_in_threads
from permscreen.execution.partition import split_into_tasks
from permscreen.io import writers
from permscreen.results.decisions import adjust_q_for_rounding
from permscreen.results.reading import read_table_batches
from simulation.files import read_output

SPECIAL_NAMES = ["=1+1", "NA", "001", "MARCH1", "a b", "é", "<script>"]


@pytest.mark.parametrize("suffix", writers.TABLE_FORMATS)
@pytest.mark.parametrize("names", [SPECIAL_NAMES, [*SPECIAL_NAMES, 'say "hi"', "tab\there", "two\nlines"]])
def test_names_round_trip(tmp_path, monkeypatch, suffix, names):
    monkeypatch.setattr(writers, "PARQUET_BATCH_SIZE", 3)
    monkeypatch.setattr(writers, "TSV_BATCH_SIZE", 3)
    path = tmp_path / f"targets.{suffix}"
    writers.write_table(pd.DataFrame({"target": pd.Categorical(names), "p_value": 0.5}), path)
    assert read_output(path)["target"].tolist() == names
    if suffix == "tsv":
        with path.open(newline="", encoding="utf-8") as file:
            assert [row["target"] for row in csv.DictReader(file, delimiter="\t")] == names


def test_parquet_row_group_stores_only_its_categories(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "PARQUET_BATCH_SIZE", 2)
    writers.write_table(
        pd.DataFrame({"target": pd.Categorical([None, None, "a", "b", "c"])}), tmp_path / "targets.parquet"
    )
    batches = read_table_batches(tmp_path / "targets.parquet")
    assert [list(rows["target"].cat.categories) for rows in batches] == [[], ["a", "b"], ["c"]]


def test_numbers_have_six_digits_and_missing_ones_are_empty(tmp_path):
    table = pd.DataFrame({"n": pd.array([1, None, 3, 4], "Int32"), "p": [1 / 3, np.nan, 1.23456789e-80, -0.0]})
    writers.write_table(table, tmp_path / "t.tsv")
    assert (tmp_path / "t.tsv").read_text() == "n\tp\n1\t0.333333\n\t\n3\t1.23457e-80\n4\t0\n"


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_rounding_keeps_six_digits(value):
    [rounded] = writers.round_to_significant_digits(np.array([value]))
    assert float(f"{rounded:.6g}") == rounded == pytest.approx(value, rel=5.1e-6, abs=1e-320)


@pytest.mark.parametrize("fdr", [0.1, 0.05, 0.05 / 3, 0.2 / 3, 0.999])
def test_printed_q_values_stay_on_their_side_of_fdr(fdr):
    q = fdr * (1 + np.array([-1e-5, -1e-6, -1e-7, -1e-15, 0, 1e-15, 1e-7, 1e-6, 4e-6, 1e-5]))
    printed = writers.round_to_significant_digits(adjust_q_for_rounding(q.copy(), fdr))
    assert np.array_equal(printed <= fdr, q <= fdr)
    np.testing.assert_allclose(printed, q, rtol=2e-5)


def test_failed_write_leaves_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "table.tsv"
    path.write_text("old")
    with pytest.raises(ZeroDivisionError), writers.write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        temporary_path.write_text(str(1 / 0))
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("table.tsv", "old")]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=30), st.integers(1, 30), st.integers(1, 5))
def test_tasks_cover_pairs_and_split_only_large_genes(sizes, size, most_spans):
    bounds = np.cumsum([0, *sizes])
    tasks = list(split_into_tasks(bounds, size, most_spans, 2 * size))
    assert [task[0] for task in tasks] == [0, *(task[-1] for task in tasks[:-1])]
    assert all(task[-1] - task[0] <= (2 * size if len(task) == 2 else size) for task in tasks)
    assert all(len(task) - 1 <= most_spans for task in tasks)
    cuts = set(np.concatenate(tasks))
    assert cuts >= set(bounds)
    assert len(cuts) - 1 == sum(-(-each // (2 * size)) for each in sizes)


def test_threads_wait_for_slow_consumer():
    started_items = []
    for number in map_in_threads(lambda item: started_items.append(item) or item, range(20), 2):
        time.sleep(0.002)
        assert len(started_items) <= number + 4
    assert sorted(started_items) == list(range(20))


@pytest.mark.parametrize(
    ("text", "size"), [("16GB", 16 * 10**9), ("2g", 2 * 10**9), ("1.5 GiB", 3 * 2**29), ("500MB", 5 * 10**8)]
)
def test_parse_size(text, size):
    assert resources.parse_size(text) == size


@pytest.mark.parametrize("text", ["16", "lots", "-1GB", "", "1e400GB", "0GB"])
def test_invalid_size_is_rejected(text):
    with pytest.raises(InputError, match="16GB"):
        resources.parse_size(text)


@pytest.mark.parametrize("variable", ["SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"])
def test_defaults_are_read_from_scheduler(monkeypatch, variable):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    for name in resources.CORE_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, "1")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "300")
    monkeypatch.delenv("SLURM_MEM_PER_NODE", raising=False)
    assert resources.Resources.from_limits() == resources.Resources(1, 300 * 2**20)
    assert resources.Resources.from_limits(5, "1GB") == resources.Resources(5, 10**9)


def test_cgroup_limits_come_from_every_level_and_either_version(tmp_path):
    limits = {"job/memory.max": "2000", "job/step/memory.max": "max", "memory/old/memory.limit_in_bytes": "3000"}
    for name, text in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    (tmp_path / "cgroup").write_text("0::/job/step\n5:memory:/old\n3:cpu:/other\n")
    assert resources.read_cgroup_memory_limits(tmp_path / "cgroup", tmp_path) == [2000, 3000]


def test_cgroup_cpu_quotas_come_from_own_group_and_ancestors(tmp_path):
    contents = {
        "cgroup": "0::/job/step\n3:cpu,cpuacct:/old/step\n5:cpuset:/other",
        "job/cpu.max": "250000 100000",
        "job/step/cpu.max": "max 100000",
        "other/cpu.max": "100000 100000",
        "cpu/old/cpu.cfs_quota_us": "400000",
        "cpu/old/cpu.cfs_period_us": "100000",
        "cpu/old/step/cpu.cfs_quota_us": "-1",
        "cpu/old/step/cpu.cfs_period_us": "100000",
    }
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert resources.read_cgroup_core_limits(tmp_path / "cgroup", tmp_path) == [3, 4]


def test_cached_digest_is_invalidated_by_change_inside_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "MIN_CACHED_DIGEST_BYTES", 0)
    chunk = tmp_path / "screen.zarr" / "X" / "0"
    chunk.parent.mkdir(parents=True)

    def describe_store():
        return fingerprint.describe_inputs([tmp_path / "screen.zarr"], tmp_path / "cache")

    chunk.write_text("one")
    first = describe_store()
    assert describe_store() == first
    assert len(list((tmp_path / "cache").iterdir())) == 1
    chunk.write_text("other")
    assert describe_store() != first
