"""The README's and the tutorial's commands run as written, and those of the other pages are valid."""

import re
import shlex
import tomllib
from importlib.util import find_spec
from pathlib import Path

import click
import pytest

from permscreen.cli import main
from permscreen.config import Config
from permscreen.config.validation_errors import iter_config_keys
from tests.cli.commands import invoke_cli, read_table, simulate_small_screen

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]}
KEYS = {".".join(key) for key in iter_config_keys(Config)}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def find_code_blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def iter_shell_commands(page):
    """The words of each line of the page's shell blocks, without `uv run` and its options."""
    for line in "".join(find_code_blocks(page, "sh|bash|shell")).replace("\\\n", " ").splitlines():
        for extra in re.findall(r"--extra[ =](\w+)", line):
            assert extra in PROJECT["optional-dependencies"]
        if words := shlex.split(re.sub(r"^uv run( --all-extras| --extra[ =]\w+)*", "", line), comments=True):
            yield words


def list_permscreen_arguments(page):
    return [words[1:] for words in iter_shell_commands(page) if words[0] == "permscreen"]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_readme_starts_with_working_demo():
    demo = list_permscreen_arguments("README.md")[0]
    assert demo[0] == "demo"
    assert ["pytest"] in iter_shell_commands("README.md")
    invoke_cli(*demo)
    truth, hits = (read_table(next(Path().rglob(name))) for name in ("truth.tsv", "hits.tsv"))
    true_hit_count = len(hits[["target", "response"]].merge(truth))
    assert true_hit_count > 0.7 * max(len(truth), len(hits))


def test_tutorial_runs(capsys):
    screen = simulate_small_screen()
    screen.obs["target"] = screen.obs["target"].replace({"G0": "IFNGR1"})
    screen.var_names = screen.var_names.to_series().replace({"G0": "IFNGR1", "G20": "STAT1"}).tolist()
    screen.write_h5ad("screen.h5ad")
    init, *later_commands = list_permscreen_arguments("tutorial.md")
    invoke_cli(*init)
    with Path("config.yaml").open("a") as config:
        config.write(re.findall(r".*# added\n", find_code_blocks("tutorial.md", "yaml")[0])[0])
    for words in later_commands:
        invoke_cli(*words)
    assert {"report.html", "calibration.tsv", "power.tsv"} <= {path.name for path in Path("results").iterdir()}
    assert "guide" in read_table("by_guide/hits.tsv")
    exec(find_code_blocks("tutorial.md", "python")[0], {})
    assert read_table("results/hits.tsv")["target"][0] in capsys.readouterr().out


def test_tutorial_shows_actual_check_output(shared):
    Path("screen.h5ad").symlink_to(shared / "data/papalexi2021/screen.h5ad")
    Path("config.yaml").write_text(find_code_blocks("tutorial.md", "yaml")[0])
    assert find_code_blocks("tutorial.md", "text")[0] in invoke_cli("check", "config.yaml")


@pytest.mark.parametrize("page", PAGES)
def test_commands_options_keys_and_links_exist(page):
    text = PAGES[page].read_text()
    for name, *words in list_permscreen_arguments(page) + [
        each.split() for each in re.findall(r"`permscreen ([a-z][^`]*)`", text)
    ]:
        command = main if name.startswith("-") else main.get_command(click.Context(main), name)
        assert command is not None, name
        known_options = {flag for parameter in command.params for flag in parameter.opts}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known_options | {"--help"}

    sections = "|".join({key.partition(".")[0] for key in KEYS if "." in key})
    mentioned_keys = re.findall(rf"(?:`|--set '?)((?:{sections})\.(?!csv|tsv|json|md|svg|parquet|py\b)[a-z_.]+)", text)
    assert {key for key in mentioned_keys if "learner." not in key} <= KEYS
    assert [name for name in re.findall(r"python -m (benchmarks[\w.]+)", text) if not find_spec(name)] == []
    links = re.findall(r"\]\((?!http)([^)#]+)", text)
    assert [link for link in links if not (PAGES[page].parent / link).exists()] == []
