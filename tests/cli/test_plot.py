"""`permscreen plot`, `permscreen.plot_volcano` and `permscreen.plot_expression`."""

from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import stats

import permscreen
from permscreen.report import standalone_figures
from tests.cli.commands import CONFIG, invoke_cli, simulate_small_screen

RELEASED_OUTPUT = Path(__file__).parents[1] / "golden/release_0_1_0/output"
TARGET = r"$\frac$"
RESPONSE = "$x_$<b>"
BASE_CONFIG = {key: value for key, value in CONFIG.items() if key != "data"} | {"improvement": {"pairs": "none"}}


@pytest.fixture(scope="module")
def screen():
    screen = simulate_small_screen()
    screen.obs["target"] = screen.obs["target"].replace({"G0": TARGET})
    screen.obs["guide"] = screen.obs["guide"].replace({"g0": "$g^$"})
    screen.var_names = [RESPONSE if name == "G20" else name for name in screen.var_names]
    return screen


@pytest.fixture(scope="module")
def config_path(screen, tmp_path_factory):
    directory = tmp_path_factory.mktemp("plot")
    screen.copy().write_h5ad(directory / "screen.h5ad")
    (directory / "config.yaml").write_text(yaml.safe_dump(BASE_CONFIG | {"data": CONFIG["data"]}))
    invoke_cli("run", directory / "config.yaml", "--jobs", 1)
    return directory / "config.yaml"


def read_svg_texts(path):
    return {element.text for element in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")}


def get_rows(figure):
    """Return the mean and the interval of each row of an expression plot, by its label."""
    labels = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    bars = figure.axes[1].containers
    return {
        label: (bar.lines[0].get_xdata()[0], *bar.lines[2][0].get_segments()[0][:, 0])
        for label, bar in zip(labels, bars, strict=True)
    }


def test_names_stay_text_in_both_plots(config_path, tmp_path):
    invoke_cli("plot", config_path, "--target", TARGET, "--to", tmp_path / "volcano.svg")
    assert {TARGET, RESPONSE, "G0"} <= read_svg_texts(tmp_path / "volcano.svg")
    invoke_cli("plot", config_path, "--target", TARGET, "--response", RESPONSE, "--to", tmp_path / "pair.svg")
    assert {f"{TARGET} → {RESPONSE}", "$g^$", "g1", "Controls"} <= read_svg_texts(tmp_path / "pair.svg")


@pytest.mark.parametrize(("suffix", "signature"), [("png", b"\x89PNG"), ("PDF", b"%PDF")])
def test_suffix_selects_format_and_existing_file_needs_overwrite(config_path, tmp_path, suffix, signature):
    path = tmp_path / f"volcano.{suffix}"
    path.write_text("previous")
    assert "--overwrite" in invoke_cli("plot", config_path, "--target", "G1", "--to", path, status=2)
    assert path.read_text() == "previous"
    invoke_cli("plot", config_path, "--target", "G1", "--to", path, "--overwrite")
    assert path.read_bytes().startswith(signature)


def test_volcano_labels_hits_of_its_target_only():
    results = pd.read_csv(RELEASED_OUTPUT / "results.tsv", sep="\t").query("target == 'G0'")
    figure = permscreen.plot_volcano(RELEASED_OUTPUT, "G0")
    hits = results[results["significant"]]
    assert {text.get_text() for text in figure.axes[0].texts} == set(hits["response"])
    assert f"{len(hits)} of {len(results)} tested pairs significant" in [text.get_text() for text in figure.texts]


def test_volcano_of_run_per_guide_accepts_target_or_guide(screen):
    config = BASE_CONFIG | {"pairs": [["G1", "G21"], ["G1", "G29"]], "positive_controls": None}
    config["perturbations"] = config["perturbations"] | {"level": "guide"}
    tables = permscreen.run(config, screen, jobs=1, write=False)
    for name, expected in (("G1", {"G21 · g2", "G21 · g3"}), ("g2", {"G21"})):
        assert {text.get_text() for text in permscreen.plot_volcano(tables, name).axes[0].texts} == expected


def test_expression_rows_match_normalized_counts_in_each_level(screen, tmp_path):
    config = BASE_CONFIG | {"by": "batch", "output": tmp_path / "results"}
    with matplotlib.rc_context({"text.usetex": True}):
        figure = permscreen.plot_expression(config, screen, target=TARGET, response=RESPONSE)
    obs = screen.obs
    values = screen[:, RESPONSE].X.toarray().ravel() / obs["n_umis"] * obs["n_umis"].median()
    rows = get_rows(figure)
    assert len(rows) == 6
    for label, is_member in (("Controls", obs["target"] == "NT"), ("$g^$", obs["guide"] == "$g^$")):
        selected = values[is_member & (obs["batch"] == "b")]
        expected = (selected.mean(), *stats.ttest_1samp(selected, 0).confidence_interval())
        assert rows[f"b · {label}\n{len(selected)} cells"] == pytest.approx(expected)
    assert figure._repr_png_().startswith(b"\x89PNG")
    figure.savefig(tmp_path / "pair.png")  # Under the user's settings, which parse dollar signs.
    assert [path.name for path in tmp_path.iterdir()] == ["pair.png"]


def test_expression_points_are_samples_with_unit(screen):
    config = {"perturbations": {"column": "target", "control": "NT", "unit": "guide"}}
    figure = permscreen.plot_expression(config, screen, target="G1", response="G21")
    cells = screen.obs.assign(count=screen[:, "G21"].X.toarray().ravel()).query("target == 'G1'")
    sums = cells.groupby("guide", observed=True)[["count", "n_umis"]].sum()
    expected = (sums["count"] / sums["n_umis"]).mean() * screen.obs["n_umis"].median()
    assert get_rows(figure)["G1\n2 samples"][0] == pytest.approx(expected)


def test_table_rows_are_grouped_by_dose_without_missing_values():
    table = pd.DataFrame({"dose": np.repeat([0, 1, 10, np.nan], 10), "growth": np.arange(40.0)})
    config = {"data": {"table": table}, "exposures": ["dose"], "responses": ["growth"]}
    rows = get_rows(permscreen.plot_expression(config, target="dose", response="growth"))
    means = {label: row[0] for label, row in rows.items()}
    assert means == {"Other rows\n10 rows": 4.5, "1\n10 rows": 14.5, "10\n10 rows": 24.5}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "G11"], "Target 'G11' is not in the results. Did you mean 'G1'"),
        (["--target", "G1x", "--response", "G21"], "Target 'G1x' is not in the data. Did you mean"),
        (["--target", "G1", "--response", "g21"], "Response 'g21' is not in the data. Did you mean 'G21'"),
        (["--target", "G1", "--out", "absent"], "run.json is missing"),
        (["--target", "G1", "--response", "G21", "--set", "cells.drop={target: G1}"], "'G1' has no cells"),
        (["--target", "NT", "--response", "G21"], "the limit is 5"),
    ],
)
def test_invalid_request_is_named_and_writes_nothing(config_path, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(standalone_figures, "MAX_ROWS", 5)
    assert message in invoke_cli("plot", config_path, *arguments, "--to", "plot.png", status=2)
    assert list(tmp_path.iterdir()) == []
