"""The report and the terminal summary, from synthetic result tables."""

import json
import logging
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy.stats import false_discovery_control

import permscreen
from permscreen.cli.summary import print_summary
from permscreen.config import load_config
from permscreen.io.writers import write_json, write_table
from permscreen.pipeline.publishing import REPORT_FILES, CommandResult, publish_report
from permscreen.report import write_report
from permscreen.report.data import load_report_data
from permscreen.report.matching import is_same_analysis
from permscreen.report.power import CHANGE_GRID
from permscreen.results.records import read_record
from simulation.files import read_output
from tests.cli.commands import invoke_cli

RELEASED_OUTPUT = Path(__file__).parents[1] / "golden/release_0_1_0/output"
SPECIAL_NAMES = ["<script>alert(1)</script>", "=1+1", r"$\frac$ [bold]", "NA", '\x1b[31m"基因"', "<!--&amp;"]


def write_run(directory, targets=12, genes=40, hits=60, effect="log2_fold_change", long_names=False, **settings):
    """Write a run whose first `hits` pairs are significant, and return its record. It starts with SPECIAL_NAMES."""
    rng = np.random.default_rng(0)
    config = {"data": {"expression": "screen.h5ad"}, "perturbations": {"column": "target"}, **settings}
    config = load_config(config).model_dump(mode="json")
    names = SPECIAL_NAMES + [f"G{i}" + "<" * 200 * long_names for i in range(len(SPECIAL_NAMES), genes)]
    target, gene = np.divmod(np.arange(targets * genes), genes)
    p = np.r_[np.geomspace(1e-80, 1e-9, hits), rng.uniform(0.2, 1, len(gene) - hits)]
    value = rng.normal(0, 1, len(p))
    table = pd.DataFrame(
        {
            "target": pd.Categorical.from_codes(target, [f"T{i}" + "<" * 200 * long_names for i in range(targets)]),
            "response": pd.Categorical.from_codes(gene, names),
            **{name: pd.Categorical(np.where(target % 2, "B cell", "T cell")) for name in config["by"]},
            "status": "tested",
            "n_treated": 100 + target,
            **{effect + end: value + shift for end, shift in (("", 0), ("_low", -0.2), ("_high", 0.2))},
            "p_value": p,
            "q_value": false_discovery_control(p),
            "significant": p < 0.1,
        }
    )
    table.loc[len(table) - 1, ["status", "p_value", "q_value", effect]] = ["no_cells", np.nan, np.nan, np.nan]
    write_table(table, directory / f"results.{config['format']}")
    write_table(table[table["significant"]], directory / f"hits.{config['format']}")
    tested = len(table) - 1
    counts = {"pairs": len(table), "tested": tested, "significant": hits, "status": {"tested": tested, "no_cells": 1}}
    design = {"cells": 5000, "covariates": ["<b>batch</b>"], "comparison": "control cells", "strata": "batch"}
    record = read_record(RELEASED_OUTPUT / "run.json")
    record |= {"config": config, "counts": counts, "design": design, "thresholds": [0.01], "notes": ["<i>A note.</i>"]}
    record["files"] = [f"{name}.{config['format']}" for name in ("results", "hits")] + list(REPORT_FILES)
    write_json(record, directory / "run.json")
    return record


def parse_table(page, name):
    """Return the table `name` of the page as a DataFrame."""
    table = json.loads(re.search(f'id="{name}-data">(.*?)</script>', page)[1])
    columns = {}
    for column in table["columns"]:
        values = np.array(column["values"].split(), float)
        columns[column["name"]] = np.array(column["levels"])[values.astype(int)] if "levels" in column else values
    return pd.DataFrame(columns)


def add_tables(directory, record, **tables):
    """Write `tables` to the run in `directory`, and add them to `record`."""
    for name, table in tables.items():
        write_table(table, directory / f"{name}.tsv")
        record["files"].append(f"{name}.tsv")
    write_json(record, directory / "run.json")


def add_target_tables(directory, record, significant_count=4, suffix=""):
    """Add the target-level tables. The last targets are significant, in clusters of two. Impact increases."""
    hits = read_output(directory / "results.tsv").groupby("target", sort=False, observed=True)["significant"]
    names = np.array(hits.size().index, str)
    impact = np.linspace(0, 1, len(names))
    significant = names[-significant_count:]
    is_significant = np.isin(names, significant)
    targets = pd.DataFrame(
        {
            "target": names,
            "p_value": np.where(is_significant, 0.001, 0.5),
            "q_value": np.where(is_significant, 0.003, 0.5),
            "significant": is_significant,
            **{"impact": impact, "impact_low": impact / 2, "impact_high": impact * 2},
            "responder_fraction": np.where(is_significant, 0.75, np.nan),
            "cluster": pd.array(np.where(is_significant, 1 + np.arange(len(names))[::-1] // 2, np.nan), "Int64"),
            **{"n_cells": 4, "n_tested": hits.size().to_numpy(), "n_hits": hits.sum().to_numpy(int)},
            **{"n_hits_up": hits.sum().to_numpy(int), "n_hits_down": 0},
        }
    )
    guide_names = [f"<u>{name}_{index}</u>{suffix}" for name in names for index in (1, 2)]
    guides = pd.DataFrame({"target": names.repeat(2), "guide": guide_names, "n_cells": 2, "efficacy": 0.5})
    similarity = pd.DataFrame({"target_a": significant[:-1], "target_b": significant[1:]})
    similarity["correlation"] = np.linspace(-0.5, 0.9, len(similarity))
    scores = np.tile([-9, 0.1, 0.2, 3.6], significant_count)
    responders = pd.DataFrame({"cell_barcode": "A", "target": significant.repeat(4), "responder_score": scores})
    add_tables(directory, record, targets=targets, guides=guides, target_similarity=similarity, responders=responders)


def add_additional_tables(directory, record):
    """Add contrasts, interactions and gene sets, each a copy of the results."""
    record["config"]["contrast"] = {"column": "condition", "levels": ["<b>on</b>", "off"]}
    for name in ("contrasts", "interactions", "gene_sets"):
        record["counts"][name] = {key: record["counts"][key] for key in ("pairs", "tested", "significant")}
        add_tables(directory, record, **{name: read_output(directory / "results.tsv")})


def read_figure_texts(path):
    return {each.text for each in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    return write_report(directory, write_run(directory))


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def open_page(browser):
    """Return a function that opens a report. The test fails on a script error, a dialog or a network request."""
    page = browser.new_page()
    requests = []
    errors = []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))

    def open_report(path):
        page.goto(path.as_uri())
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        return page

    yield open_report
    assert errors == []
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    page.close()


def get_column(page, section, number):
    return page.locator(f"#{section} tbody td:nth-child({number})").all_text_contents()


def test_hit_table_works_offline_in_browser(open_page, report):
    page = open_page(report)
    assert page.text_content("h1") == "60 hits among 479 tested pairs"
    assert page.locator("img").count() == 3
    assert get_column(page, "hits", 2)[: len(SPECIAL_NAMES)] == SPECIAL_NAMES
    assert "<b>batch</b>" in page.text_content("#design")
    assert "<i>A note.</i>" in page.text_content("#notes")

    page.click("#hits button:has-text('Next')")
    assert page.text_content("#hits .position") == "16–30 of 60"
    page.click("th:has-text('p-value')")
    assert get_column(page, "hits", 5)[0] == "1.0e-80"
    page.click("th:has-text('p-value')")
    assert get_column(page, "hits", 5)[0] == "1.0e-9"
    page.click("th:has-text('fold change')")
    effects = [float(each.split()[0].replace("−", "-")) for each in get_column(page, "hits", 4)]
    assert effects == sorted(effects) and effects[0] < -1

    page.fill("#hits input", "=1+1")
    assert sorted(get_column(page, "hits", 1)) == ["T0", "T1"]
    page.fill("#hits input", "t1 <SCRIPT>")
    assert (get_column(page, "hits", 1), get_column(page, "hits", 2)) == (["T1"], SPECIAL_NAMES[:1])
    page.fill("#hits input", "absent")
    assert get_column(page, "hits", 1) == []

    with page.expect_download() as download:
        page.locator("button[data-format=png]").first.click()
    assert download.value.suggested_filename == "qq.png"
    assert download.value.path().read_bytes().startswith(b"\x89PNG")


def test_reader_selects_target_in_browser(open_page, tmp_path):
    record = write_run(tmp_path)
    add_target_tables(tmp_path, record)
    add_additional_tables(tmp_path, record)
    page = open_page(write_report(tmp_path, record))
    assert page.text_content("h1").startswith("4 of 12 targets have a significant effect")
    assert page.locator("h2").all_text_contents()[:2] == ["Which targets act", "Clusters"]
    assert get_column(page, "targets", 1)[:3] == ["T11", "T10", "T9"]
    assert page.locator("#clusters tr").nth(1).locator("button").all_text_contents() == ["T9", "T8"]

    page.click("#clusters button:text-is('T9')")
    assert page.text_content("#target-details h2") == "T9"
    assert get_column(page, "target-guides", 1) == ["<u>T9_1</u>", "<u>T9_2</u>"]
    assert "An estimated 75% of its cells respond" in page.text_content("#target-responders")
    bar_titles = page.eval_on_selector_all(".histogram div", "bars => bars.map(bar => bar.title)")
    expected_titles = ["1 cell below -3.5", "2 cells from 0 to 0.5", "1 cell from 3.5 to 4"]
    assert [title for title in bar_titles if not title.startswith("0 ")] == expected_titles

    page.fill("#targets input", "T1")
    page.click("#targets button:text-is('T1')")
    assert page.text_content("#target-hits .position") == "1–8 of 20"
    assert get_column(page, "target-hits", 1)[: len(SPECIAL_NAMES)] == SPECIAL_NAMES
    assert page.locator("#target-responders").count() == 0
    page.locator("#hits button:text-is('T0')").first.click()
    assert page.text_content("#target-details h2") == "T0"

    assert "where condition is <b>on</b>, minus that where it is off" in page.text_content("#contrasts")
    for section in ("contrasts", "interactions", "gene_sets"):
        assert "60 significant of 479 tested" in page.text_content(f"#{section}")
        assert page.text_content(f"#{section} .position") == "1–10 of 60"


def test_released_results_open_in_browser(open_page, tmp_path):
    directory = shutil.copytree(RELEASED_OUTPUT, tmp_path / "output")
    page = open_page(publish_report(directory))
    assert page.text_content("#target-details h2") == "G0"
    assert get_column(page, "target-hits", 1)[0] == "G0"
    assert "420 calls of 14 guides in 420 cells" in page.text_content("#guide-calls")
    assert "21 for a fold change of 0.5; 24 for a fold change of 2" in page.text_content("figure:has(#power-figure)")


def test_similarity_matrix_is_symmetric_and_ordered_by_cluster(tmp_path):
    record = write_run(tmp_path)
    add_target_tables(tmp_path, record, significant_count=3)
    actual = load_report_data(tmp_path, record, None, None).targets.similarity
    assert list(actual.index) == ["T11", "T10", "T9"]
    np.testing.assert_array_equal(actual, [[1, 0.9, np.nan], [0.9, 1, -0.5], [np.nan, -0.5, 1]])


def test_headline_counts_guides_in_tests_per_guide(tmp_path):
    record = write_run(tmp_path, hits=0, perturbations={"column": "target", "guide_column": "guide", "level": "guide"})
    add_target_tables(tmp_path, record)
    assert "<h1>4 of 12 guides have a significant effect" in write_report(tmp_path, record).read_text()


def test_batch_size_does_not_change_page(tmp_path, monkeypatch):
    monkeypatch.setattr("permscreen.report.tables.MAX_TOP_HITS", 30)
    monkeypatch.setattr("permscreen.report.tables.MAX_TARGET_HITS", 6)
    record = write_run(tmp_path, hits=100)
    add_target_tables(tmp_path, record)
    expected = write_report(tmp_path, record).read_text()
    assert parse_table(expected, "hits")["target"].value_counts().to_dict() == {"T0": 30, "T1": 2, "T2": 2}
    monkeypatch.setattr("permscreen.results.run_tables.BATCH_SIZE", 7)
    frames = {name: read_output(tmp_path / f"{name}.tsv") for name in ("hits", "responders", "guides")}
    assert write_report(tmp_path, record, frames=frames).read_text() == expected


def test_cis_screen_lists_hits_instead_of_heat_map(tmp_path):
    record = write_run(tmp_path, hits=200)
    for name in ("results", "hits"):
        table = read_output(tmp_path / f"{name}.tsv")
        table["response"] = table["target"].astype(str) + "_gene" + (table.index % 40).astype(str)
        table["target"] = table["target"].astype(str) + "_" + (table.index % 40 // 10).astype(str)
        write_table(table, tmp_path / f"{name}.tsv")
    page = write_report(tmp_path, record).read_text()
    assert {path.stem for path in (tmp_path / "figures").iterdir()} == {"qq", "volcano", "top_hits"}
    assert "Shown: the 15 smallest p-values of 200 hits." in page


def test_table_rows_are_not_called_cells(tmp_path):
    pd.DataFrame({"x": np.arange(60) % 2, "y": np.arange(60) % 2 + np.sin(np.arange(60))}).to_csv(tmp_path / "t.csv")
    config = {"data": {"table": tmp_path / "t.csv"}, "exposures": ["x"], "responses": ["y"], "output": tmp_path / "out"}
    permscreen.run(config, jobs=1)
    page = (tmp_path / "out/report.html").read_text()
    visible_text = re.sub(
        r"<script>.*</script>|<style>.*</style>|<title>.*</title>|<header>.*?</div>", "", page, flags=re.S
    )
    assert not re.search(r"\bcells?\b", visible_text, re.I)
    assert "Improvement per row" in read_figure_texts(tmp_path / "out/figures/improvement.svg")
    assert "A p-value says whether a response depends on the exposure" in page


@pytest.fixture
def released_study(tmp_path, monkeypatch):
    """A copy of the released version's input files, as the working directory."""
    monkeypatch.chdir(
        shutil.copytree(RELEASED_OUTPUT.parent, tmp_path / "study", ignore=shutil.ignore_patterns("output"))
    )


def invoke_command(command, *arguments):
    invoke_cli(command, "config.yaml", "--out", "out", "--jobs", "1", *arguments)
    return Path("out/report.html").read_text()


@pytest.mark.usefixtures("released_study")
def test_power_and_assign_update_only_matching_report():
    page = invoke_command("run")
    assert "power-figure" not in page and 'id="guide-calls"' not in page
    assert 'id="guide-calls"' in invoke_command("assign")
    assert "power at this run&#39;s BH threshold" in invoke_command("power")

    changes = read_output(Path("out/power.tsv"))["detectable_log2_fold_change_up"].to_numpy(float)
    power = load_report_data(Path("out"), read_record(Path("out/run.json")), None, None).power
    np.testing.assert_allclose(power.detectable_fractions["up"], (changes <= CHANGE_GRID[:, None]).mean(axis=1))

    page = invoke_command("run", "--set", "perturbations.min_posterior=0.9")
    assert "power-figure" not in page and 'id="guide-calls"' not in page


@pytest.mark.usefixtures("released_study")
def test_run_finishes_despite_truncated_tables_of_other_commands():
    for command, name in (("calibrate", "calibration"), ("power", "power")):
        invoke_cli(command, "config.yaml", "--out", "out", "--jobs", "1")
        path = Path(f"out/{name}.tsv")
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:3]))
    page = invoke_command("run")
    assert "Not checked" in page and "power-figure" not in page


def test_figure_files_keep_names_as_text(report):
    assert {path.name for path in (report.parent / "figures").iterdir()} == {"qq.svg", "volcano.svg", "heat_map.svg"}
    assert {*SPECIAL_NAMES[:4], "T0", "T1"} <= read_figure_texts(report.parent / "figures/heat_map.svg")
    assert "Tested pairs (479)" in read_figure_texts(report.parent / "figures/qq.svg")


def test_effect_matrix_has_hit_effects_and_zero_for_non_hits(tmp_path):
    actual = load_report_data(tmp_path, write_run(tmp_path, targets=2), None, None).results.effect_matrix
    rows = read_output(tmp_path / "results.tsv").dropna(subset="p_value")
    expected = rows["log2_fold_change"].where(rows["significant"], 0)
    assert actual.stack().dropna().to_dict() == expected.set_axis([rows["target"], rows["response"]]).to_dict()
    assert actual.isna().to_numpy().sum() == 1


def test_report_command_rebuilds_identical_page(report, tmp_path):
    directory = shutil.copytree(report.parent, tmp_path / "moved", ignore=shutil.ignore_patterns("report.html"))
    invoke_cli("report", directory)
    assert (directory / "report.html").read_bytes() == report.read_bytes()


def test_in_memory_tables_give_identical_page(report, tmp_path):
    frames = {name: read_output(report.with_name(f"{name}.tsv")) for name in ("results", "hits")}
    page = write_report(tmp_path, read_record(report.with_name("run.json")), frames=frames)
    assert page.read_bytes() == report.read_bytes()


def test_run_without_hits_removes_stale_figures(report, tmp_path):
    shutil.copytree(report.parent / "figures", tmp_path / "figures")
    write_run(tmp_path, hits=0)
    page = publish_report(tmp_path).read_text()
    assert "<h2>No hits</h2>" in page
    assert not (tmp_path / "figures/heat_map.svg").exists()


def test_report_supports_parquet_by_levels_and_identity_link(tmp_path):
    record = write_run(tmp_path, effect="effect", format="parquet", by=["cell_type"], test={"method": "gcm"})
    page = write_report(tmp_path, record).read_text()
    assert parse_table(page, "hits").iloc[0, :4].tolist() == ["T0", "T cell", SPECIAL_NAMES[0], 100]
    assert "fold change" not in page and "generalized covariance measure" in page
    assert {"T0 · T cell", "T1 · B cell", "Effect"} <= read_figure_texts(tmp_path / "figures/heat_map.svg")


def test_large_screen_with_long_names_stays_under_5_mb(tmp_path):
    record = write_run(tmp_path, targets=2000, genes=20, hits=30_000, long_names=True)
    record["notes"] = ["<'" * 5000] * 200
    add_target_tables(tmp_path, record, significant_count=1500, suffix="基" * 100)
    add_additional_tables(tmp_path, record)
    path = write_report(tmp_path, record)
    page = path.read_text()
    assert path.stat().st_size < 5e6
    assert f"The page holds {len(parse_table(page, 'hits')):,} of 30,000 hits" in page
    assert f"The page holds the first {len(parse_table(page, 'targets')):,} of 2,000 rows" in page
    assert f"It holds {len(parse_table(page, 'guides')):,} of 4,000 rows" in page
    assert f"the responder scores of the first {len(parse_table(page, 'responders')):,} targets" in page
    assert f"The page holds the {len(parse_table(page, 'contrasts')):,} strongest" in page
    assert "Shown: 120 of 1,500 targets" in page


def test_calibration_of_other_settings_is_shown_only_on_request(report, tmp_path):
    directory = shutil.copytree(report.parent, tmp_path / "run")
    shutil.copy(directory / "results.tsv", directory / "calibration.tsv")
    record = read_record(directory / "run.json")
    record["config"]["covariates"] = ["other"]
    record["fingerprint"]["config"] = "c"
    verdict = {"outcome": "pass", "pairs": 479, "false_discoveries": 0, "sentences": ["All is well."]}
    write_json(
        record | {"command": "calibrate", "files": ["calibration.tsv"], "verdict": verdict},
        directory / "calibrate.json",
    )

    invoke_cli("report", directory)
    assert "Out of date" in (page := (directory / "report.html").read_text()) and "All is well." not in page
    invoke_cli("report", directory, "--calibration", directory / "calibration.tsv")
    assert "All is well." in (page := (directory / "report.html").read_text()) and "other inputs or settings" in page
    assert "Negative controls (479)" in read_figure_texts(directory / "figures/qq.svg")


def test_invalid_input_error_names_cause(report, tmp_path):
    assert "run.json is missing" in invoke_cli("report", tmp_path, status=2)
    (tmp_path / "notes.tsv").write_text("gene\tscore\nA\t1\n")
    output = invoke_cli("report", report.parent, "--calibration", tmp_path / "notes.tsv", status=2)
    assert "cannot be read as a table of `permscreen calibrate`" in output


def test_terminal_summary_escapes_names(report, capsys, caplog):
    with caplog.at_level(logging.INFO, "permscreen"):
        record = read_record(report.parent / "run.json") | {"row_counts": {"hits": 60}}
        print_summary(report.parent, CommandResult({"hits": read_output(report.with_name("hits.tsv"))}, record))
    output = capsys.readouterr().out
    assert "Tested 479 of 480 pairs: 60 hits at 10% FDR." in output
    assert "1 pair not tested: target has no cells (no_cells)" in output
    assert all(name in output for name in [*SPECIAL_NAMES[:4], r"\x1b[31m", str(report)])


def test_headline_excludes_positive_controls(tmp_path):
    record = write_run(tmp_path)
    for name in ("results", "hits"):
        table = read_output(tmp_path / f"{name}.tsv")
        table.insert(2, "pair_type", np.where(table.index < 7, "positive_control", "discovery"))
        write_table(table, tmp_path / f"{name}.tsv")
    page = write_report(tmp_path, record).read_text()
    assert "<h1>53 hits among 472 tested pairs</h1>" in page
    assert "gave 53 hits, excluding positive controls" in page
    assert "<b>7 of 7</b>" in page


def test_report_shows_guide_variation(tmp_path):
    variation = {"sd": 0.0987, "source": "control_guides", "guides": 12, "responses": 100}
    page = write_report(tmp_path, write_run(tmp_path, hits=0) | {"guide_variation": variation}).read_text()
    assert "<b>SD 0.099</b>" in page
    assert "Estimated from 12 control guides" in page


@pytest.mark.parametrize(("method", "expected"), [("score", True), ("improvement", False)])
def test_improvement_keys_define_analysis_only_for_improvement_test(method, expected):
    def make_record(**improvement):
        config = {"test": {"method": method}, "improvement": {"pairs": "none", "null_draws": "larger"} | improvement}
        return {"config": config, "fingerprint": {"inputs": "a", "config": str(config)}}

    assert is_same_analysis(make_record(), make_record(null_draws="multiplier")) == expected
    assert is_same_analysis(make_record(), make_record(pairs="all"))


TABLE_EDITS = {
    "truncated": lambda text: "".join(text.splitlines(keepends=True)[:100]),
    "renamed column": lambda text: text.replace("q_value", "FDR", 1),
    "text in number": lambda text: text.replace("\t100\t", "\tmany\t", 1),
    "empty": lambda text: "",
}


@pytest.mark.parametrize("edit", TABLE_EDITS)
def test_edited_table_error_names_file(report, tmp_path, edit):
    directory = shutil.copytree(report.parent, tmp_path / "run")
    path = directory / "results.tsv"
    path.write_text(TABLE_EDITS[edit](path.read_text()))
    assert str(path) in invoke_cli("report", directory, status=2)
    assert (directory / "report.html").read_bytes() == report.read_bytes()
