"""The Snakemake workflow that `permscreen workflow` writes."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from tests.cli.commands import invoke_cli, read_table_bytes, write_screen

pytest.importorskip("snakemake")


@pytest.fixture(autouse=True)
def write_workflow(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    invoke_cli("workflow")


def run_snakemake(*options, status=0):
    arguments = ["snakemake", "--snakefile=workflow/Snakefile", "--configfile=workflow/batch.yaml", *options]
    process = subprocess.run(arguments, capture_output=True, text=True)
    logs = "".join(map(Path.read_text, Path().glob("results/*/logs/*")))
    assert process.returncode == status, process.stdout + process.stderr + logs
    return process.stdout + process.stderr


def test_workflow_gives_tables_of_plain_run(tmp_path):
    config_path = write_screen(tmp_path)
    invoke_cli("run", config_path, "--out=plain", "--jobs=1")
    batch = yaml.safe_load(Path("workflow/batch.yaml").read_text())
    batch |= {"screens": {"my screen": str(config_path)}, "shards": 2, "threads": 1}
    Path("workflow/batch.yaml").write_text(yaml.safe_dump(batch))
    run_snakemake("--cores=1")

    directory = Path("results/my screen")
    actual = read_table_bytes(directory)
    assert actual.pop("calibration.tsv")
    assert actual == read_table_bytes(Path("plain"))
    verdict = json.loads((directory / "calibrate.json").read_text())["verdict"]
    assert verdict["sentences"][0] in (directory / "report.html").read_text()


def test_workflow_tracks_names_nested_files_and_parse_errors():
    """Only `010` has a changed file inside its input directory. The outputs are created by hand."""
    names = ["010", "1.10", "NO"]
    Path("workflow/batch.yaml").write_text("shards: 1\ncalibrate: false\nscreens:\n")
    for name in names:
        Path(name, "2024/X").mkdir(parents=True)
        Path(name, "2024/X/0").touch()
        Path(name, "config.yaml").write_text("data: {expression: 2024}")
        with Path("workflow/batch.yaml").open("a") as file:
            file.write(f"  {name}: {name}/config.yaml\n")
        Path("results", name, "shards").mkdir(parents=True)
        for output_name in ("check.txt", "shards/1-of-1.parquet", "run.json", "report.html"):
            Path("results", name, output_name).touch()
    os.utime("010/2024/X/0", (time.time() + 5,) * 2)
    plan = run_snakemake("--dry-run", "--profile=workflow/slurm")
    assert [name for name in names if f"results/{name}/run.json" in plan] == ["010"]
    assert plan.count("rule merge:") == 1

    Path("NO/config.yaml").write_text("data: [")
    assert "Cannot read NO/config.yaml" in run_snakemake("--dry-run", "--cores=1", status=1)
