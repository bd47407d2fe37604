"""Declared dependencies, the independence of tests and benchmarks, and the contributor page's example."""

import ast
import re
import runpy
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path
from types import SimpleNamespace

import pytest

import permscreen
from permscreen.screen.methods.registry import METHODS, MethodSpec
from tests.cli.commands import CONFIG, KNOCKDOWN_PAIRS, simulate_small_screen

ROOT = Path(__file__).parents[2]


def find_imported_packages(directory):
    """Return the top-level packages that the modules under `directory` import."""
    modules = set()
    for path in (ROOT / directory).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module)
    return {module.partition(".")[0] for module in modules}


def normalize_distribution_name(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def test_imported_packages_are_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["dask"]
    distributions = packages_distributions()
    packages = find_imported_packages("permscreen") - sys.stdlib_module_names - {"permscreen"}
    imported = {normalize_distribution_name(distributions.get(package, [package])[0]) for package in packages}
    # pandas imports the Excel reader, as `engine="calamine"`.
    assert imported | {"python-calamine"} == set(map(normalize_distribution_name, requirements))


@pytest.mark.parametrize(
    ("directory", "forbidden"),
    [("tests", {"benchmarks"}), ("benchmarks", {"tests"}), ("simulation", {"tests", "benchmarks"})],
)
def test_tests_and_benchmarks_are_independent(directory, forbidden):
    assert not find_imported_packages(directory) & forbidden


def test_documented_method_detects_knockdowns(tmp_path, monkeypatch):
    page = (ROOT / "docs/contributing.md").read_text(encoding="utf-8")
    module_path = tmp_path / "covariance.py"
    module_path.write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.setitem(sys.modules, "covariance", SimpleNamespace(**runpy.run_path(str(module_path))))
    monkeypatch.setitem(
        METHODS, "covariance", MethodSpec(description="covariance", factory="covariance:CovarianceTest")
    )
    config = CONFIG | {"test": {"method": "covariance"}, "pairs": [["G3", "G10"]], "improvement": {"pairs": "none"}}
    hits = permscreen.run(config, simulate_small_screen(), jobs=1, write=False)["hits"]
    assert set(zip(hits["target"], hits["response"], strict=True)) == KNOCKDOWN_PAIRS
