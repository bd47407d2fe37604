"""docs/reference/outputs.md agrees with the output schema, and with the files that the commands write."""

import json
import re
import shutil
from pathlib import Path

import pytest

from permscreen.results.schema import TABLES
from permscreen.results.tables import STATUS_NAMES
from tests.cli.commands import invoke_cli, read_table

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/reference/outputs.md").read_text()
SECTIONS = dict(re.findall(r"^#+ ([^\n]+)\n(.*?)(?=^#+ |\Z)", PAGE, re.DOTALL | re.MULTILINE))
COMMANDS = ("check", "assign", "run --shard 1/1", "merge", "calibrate --shard 1/1", "calibrate --merge", "power")


def list_documented_names(section):
    """Return the names in the first column of the section's table, in order."""
    first_cells = re.findall(r"^\| (.*?) \|", SECTIONS[section], re.MULTILINE)
    return re.findall(r"`([^`]+)`", " ".join(first_cells))


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = shutil.copytree(ROOT / "tests/golden/release_0_1_0", tmp_path_factory.mktemp("docs") / "study")
    for command in COMMANDS:
        invoke_cli(
            *command.split(),
            directory / "config.yaml",
            "--jobs=1",
            "--set=positive_controls=own_gene",
            "--set=target_test=true",
        )
    return directory / "results"


def test_written_files_are_documented_and_other_documented_files_are_schema_tables(output_directory):
    written_names = {path.name + "/" * path.is_dir() for path in output_directory.iterdir()}
    assert written_names <= set(list_documented_names("Outputs")) <= written_names | {f"{name}.tsv" for name in TABLES}


@pytest.mark.parametrize("name", ["results", "targets", "improvement", "power", "assignments"])
def test_written_columns_are_documented_in_order(output_directory, name):
    written_names = list(read_table(output_directory / f"{name}.tsv"))
    documented_names = list_documented_names(f"{name}.tsv")
    assert [column for column in documented_names if column in written_names] == written_names
    assert all(column in TABLES[name].columns or TABLES[name].get_value_type(column) for column in documented_names)


def test_released_target_columns_keep_their_positions(output_directory):
    released_names = list(read_table(ROOT / "tests/golden/release_0_1_0/output/targets.tsv"))
    written_names = list(read_table(output_directory / "targets.tsv"))
    assert "q_value" in written_names
    assert written_names[: len(released_names)] == released_names


@pytest.mark.parametrize("name", TABLES)
def test_every_schema_column_is_documented(name):
    """The page gives the effect columns under their names for the log link only."""
    column_names = {re.sub(r"(?<![a-z])effect", "log2_fold_change", column) for column in TABLES[name].columns}
    assert {column for column in column_names if f"`{column}`" not in PAGE} == set()


def test_statuses_are_documented():
    assert list_documented_names("Statuses") == STATUS_NAMES


def test_record_keys_are_documented(output_directory):
    assert set(list_documented_names("run.json")) == set(json.loads((output_directory / "run.json").read_text()))
