"""The output of `permscreen check`."""

import json
import re

import pytest
from click.testing import CliRunner

from permscreen.cli import main
from tests.cli.commands import invoke_cli
from tests.unit.design.screens import make_screen, write_lines


@pytest.fixture
def config(tmp_path):
    make_screen(["NT"] * 40 + ["A"] * 12 + ["B"] * 8 + [""] * 4, batch=["p", "q"] * 32).write_h5ad(
        tmp_path / "screen.h5ad"
    )
    lines = ["data: {expression: screen.h5ad}", "perturbations: {column: target, control: NT}"]
    return write_lines(tmp_path, "config.yaml", *lines, "pairs: [[A, G0], [B, G1], [B, GONE]]")


def test_check_shows_design_and_records_it(config):
    result = CliRunner().invoke(main, ["check", str(config), "--jobs", "1"])
    assert result.exit_code == 0, result.output
    output = re.sub(" +", " ", result.stdout)
    for line in [
        "Cells 60",
        "Cells left out with no label: 4",
        "Control cells 40",
        "Cells per target min 8, median 10, max 12",
        "Covariates batch: factor, 2 levels\n log(n_umis): number",
        "Pairs by status to_test: 2\n unknown_response: 1",
        "Responses that the data lacks: 'GONE'",
        "of memory",
    ]:
        assert line in output
    record = json.loads((config.parent / "results/check.json").read_text())
    assert (record["command"], record["design"]["strata"]) == ("check", "batch")


def test_estimated_time_grows_with_permutation_count(config):
    def estimate_seconds(permutation_count):
        setting = f"resampling={{method: fixed, max_permutations: {permutation_count}}}"
        invoke_cli("check", config, "--jobs", 1, "--set", setting)
        return json.loads((config.parent / "results/check.json").read_text())["estimate"]["seconds"]

    estimate_seconds(100)  # The first call includes the time to load the kernels.
    assert estimate_seconds(10**11) > 100 * estimate_seconds(100)


def test_failed_check_writes_nothing(config):
    result = CliRunner().invoke(main, ["check", str(config), "--set", "covariates=[bacth]"])
    assert result.exit_code == 2
    assert "Did you mean 'batch'" in result.stderr
    assert not (config.parent / "results").exists()
