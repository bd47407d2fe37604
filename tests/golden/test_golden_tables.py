"""Results do not drift. After an intended change, run `python -m tests.golden.regenerate`."""

import json

import pytest

from permscreen.execution.algorithm_version import ALGORITHM_VERSION
from tests.golden.cases import (
    CASES,
    GOLDEN_DIRECTORY,
    MANIFEST_PATH,
    assert_tables_match,
    read_tables,
    run_case,
    write_inputs,
)
from tests.golden.regenerate import compute_tables_digest


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("golden")
    write_inputs(directory)
    return directory


@pytest.mark.parametrize("name", CASES)
def test_tables_match_golden_tables(input_directory, name):
    assert_tables_match(run_case(name, input_directory), read_tables(GOLDEN_DIRECTORY / name))


def test_golden_tables_belong_to_algorithm_version():
    manifest = json.loads(MANIFEST_PATH.read_text())
    assert manifest == {"algorithm_version": ALGORITHM_VERSION, "sha256": compute_tables_digest()}
