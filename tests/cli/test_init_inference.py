"""`init` selects columns by content, and stops with the candidates where the data is ambiguous."""

from pathlib import Path

import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import sparse

from permscreen.config import load_config
from permscreen.design.planner import build_plan
from permscreen.io.dataset import open_dataset
from tests.cli.commands import invoke_cli

CELL_COUNT = 240
GENES = ["JUN", "FOS", "TP53", "EGR1", *(f"GENE{index}" for index in range(56))]
RNG = np.random.default_rng(5)
COUNTS = sparse.csr_matrix(RNG.poisson(3, (CELL_COUNT, len(GENES))))
TARGET_INDICES = RNG.permutation(CELL_COUNT) % 5
GUIDE_NUMBERS = RNG.integers(1, 3, CELL_COUNT).astype(str)
CROSSED_INDICES = RNG.integers(2, size=CELL_COUNT)


def make_labels(*labels):
    return np.array(labels)[TARGET_INDICES]


def make_crossed_labels(*labels):
    return np.array(labels)[CROSSED_INDICES]


TARGETS = make_labels("NT", "JUN", "FOS", "TP53", "EGR1")
ELEMENTS = make_labels("non-targeting", "peak_a", "peak_b", "peak_c", "peak_d")
DRUGS = make_labels("DMSO", "aspirin", "taxol", "nutlin", "statin")
GUIDES = TARGETS + "_" + GUIDE_NUMBERS
IS_PERTURBED = make_labels("control", *["perturbed"] * 4)
CONDITIONS = make_crossed_labels("control", "stimulated")


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_screen(**columns):
    obs = pd.DataFrame(columns, [f"cell{index}" for index in range(CELL_COUNT)])
    return ad.AnnData(COUNTS, obs, pd.DataFrame(index=GENES))


def write_screen(**columns):
    make_screen(**columns).write_h5ad("screen.h5ad")
    return "screen.h5ad"


def run_init(*arguments):
    invoke_cli("init", *arguments, "--force")
    return yaml.safe_load(Path("config.yaml").read_bytes())


@pytest.mark.parametrize(
    ("columns", "expected_column", "expected_guide_column"),
    [
        ({"perturbation": IS_PERTURBED, "locus": TARGETS}, "locus", None),
        ({"perturbation": IS_PERTURBED, "element": ELEMENTS}, "element", None),
        ({"perturbation": IS_PERTURBED, "sgRNA": GUIDES}, "sgRNA", None),
        ({"target": make_labels("NT", "AP-1", "AP-1", "stress", "stress"), "knockout": TARGETS}, "knockout", None),
        ({"condition": CONDITIONS, "knockout": TARGETS}, "knockout", None),
        ({"treatment": CONDITIONS, "element": ELEMENTS}, "element", None),
        ({"marker": make_crossed_labels("GENE1", "GENE2"), "knockout": TARGETS}, "knockout", None),
        ({"construct": GUIDES, "knockout": TARGETS}, "knockout", "construct"),
        ({"gene": TARGETS, "class": TARGETS + make_crossed_labels(" KO", " NP")}, "gene", None),
        ({"gene": TARGETS, "guide": GUIDE_NUMBERS}, "gene", None),
        ({"drug_dose": DRUGS + "_" + GUIDE_NUMBERS, "agent": DRUGS}, "agent", None),
        ({"sample": DRUGS + "_" + GUIDE_NUMBERS, "treatment": DRUGS}, "treatment", None),
    ],
)
def test_label_column_is_selected_by_content(columns, expected_column, expected_guide_column):
    section = run_init(write_screen(**columns))["perturbations"]
    assert section["column"] == expected_column
    assert section.get("guide_column") == expected_guide_column


@pytest.mark.parametrize(
    "columns",
    [
        {"drug": DRUGS, "condition": CONDITIONS},
        {"target": make_labels("SAFE", "peak_a", "peak_b", "peak_c", "peak_d"), "condition": CONDITIONS},
        {"drug": np.where(np.arange(CELL_COUNT) < 8, "taxol", "DMSO"), "state": make_labels("control", *"abcd")},
        {"first_gene": TARGETS, "second_gene": np.roll(TARGETS, 1)},
        {"left": make_crossed_labels("x", "y"), "right": make_labels(*"abcde")},
    ],
)
def test_ambiguous_label_columns_are_listed(columns):
    output = invoke_cli("init", write_screen(**columns), status=2)
    assert all(text in output for text in ["`perturbations.column`", "--set", *map(repr, columns)])
    assert not Path("config.yaml").exists()


def test_set_option_resolves_ambiguous_settings():
    path = write_screen(condition=CONDITIONS, gene=make_labels("NO_SITE", "JUN", "FOS", "TP53", "EGR1"))
    output = invoke_cli("init", path, status=2)
    assert "`perturbations.control`" in output
    assert "'NO_SITE'" in output
    section = run_init(path, "--set", "perturbations.control=NO_SITE")["perturbations"]
    assert section == {"column": "gene", "control": "NO_SITE", "moi": "low"}
    section = run_init(path, "--set", "perturbations.column=condition")["perturbations"]
    assert section == {"column": "condition", "control": "control", "moi": "low"}


def test_set_paths_are_relative_to_config():
    Path("pairs.csv").write_text("target,gene\nJUN,FOS\n")
    invoke_cli(
        "init", write_screen(gene=TARGETS), "--set", "pairs=pairs.csv", "--set", "fdr=0.05", "--out", "sub/c.yaml"
    )
    config = load_config("sub/c.yaml")
    assert config.pairs.file == Path("pairs.csv").resolve()
    assert config.fdr == 0.05


@pytest.mark.parametrize("separator", ["+", "--", "_", ";"])
def test_separator_is_inferred(separator):
    labels = make_labels("ctrl", "JUN", "FOS", f"JUN{separator}FOS", f"FOS{separator}ctrl")
    section = run_init(write_screen(condition=labels))["perturbations"]
    assert section == {
        "column": "condition",
        "separator": separator,
        "control": "ctrl",
        "moi": "low",
        "multiple": "drop",
    }


def test_guide_suffixes_are_not_separators():
    assert "separator" not in run_init(write_screen(guide=GUIDES))["perturbations"]


def test_library_of_pairs_is_combined():
    labels = make_labels("ctrl", "JUN+TP53", "FOS+EGR1", "JUN+FOS", "TP53+EGR1")
    section = run_init(write_screen(condition=labels))["perturbations"]
    assert section["moi"] == "low"
    assert section["multiple"] == "combine"


@pytest.mark.parametrize(("scale", "expected_key"), [(40, "guides"), (0.99, "matrix")])
def test_guide_modality_takes_precedence_over_unrelated_column(scale, expected_key):
    genes = make_screen(condition=CONDITIONS)
    var = pd.DataFrame({"target": ["NT", *GENES[:4]]}, [f"g{index}" for index in range(5)])
    guides = ad.AnnData(np.eye(5)[TARGET_INDICES] * scale, genes.obs[[]], var)
    mudata.MuData({"rna": genes, "sgRNA_counts": guides}).write_h5mu("screen.h5mu")
    section = run_init("screen.h5mu")["perturbations"]
    assert section == {expected_key: "mod/sgRNA_counts", "control": "NT", "moi": "low"}


def test_two_indicator_matrices_are_ambiguous():
    screen = make_screen()
    screen.obsm = {"first": np.eye(5)[TARGET_INDICES], "second": np.eye(2)[CROSSED_INDICES]}
    screen.write_h5ad("screen.h5ad")
    assert "Set `perturbations.matrix`. Candidates: 'obsm/first'" in invoke_cli("init", "screen.h5ad", status=2)


def test_text_counts_with_unconventional_label_column_are_screen():
    make_screen().to_df().assign(knockout=TARGETS).to_csv("counts.csv")
    assert run_init("counts.csv")["perturbations"] == {"column": "knockout", "control": "NT", "moi": "low"}


@pytest.mark.parametrize(
    ("name", "levels"), [("site", ["a", "b", "c"]), ("donor", [1, 2, 3]), ("center_id", [7, 8, 9])]
)
def test_table_factors_are_covariates(name, levels):
    rng = np.random.default_rng(6)
    columns = {name: rng.choice(levels, 90), "x": rng.integers(2, size=90), "y": rng.normal(size=90)}
    pd.DataFrame(columns).to_csv("table.csv", index=False)
    assert run_init("table.csv")["responses"] == ["y"]
    config = load_config("config.yaml")
    (covariate,) = build_plan(config, open_dataset(config.data)).design.covariates
    assert covariate in (name, f"factor({name})")


def test_possible_effect_is_shown_with_both_choices():
    rng = np.random.default_rng(8)
    cell_count = 3_000
    labels = rng.choice(["NT"] * 4 + GENES[:12], cell_count)
    is_activated = rng.random(cell_count) < np.where(labels == "JUN", 0.9, 0.2)
    counts = rng.poisson(np.where(is_activated[:, None] & (np.arange(len(GENES)) % 2 == 0), 9, 3))
    obs = pd.DataFrame({"gene": labels, "state": np.where(is_activated, "on", "off")}).rename(index=str)
    ad.AnnData(counts, obs, pd.DataFrame(index=GENES)).write_h5ad("screen.h5ad")
    assert run_init("screen.h5ad")["covariates"] == "auto"
    assert "# covariates: [auto, state]" in Path("config.yaml").read_text()


def test_table_without_binary_columns_needs_exposures():
    pd.DataFrame(np.random.default_rng(7).normal(size=(40, 3)), columns=list("abc")).to_csv("table.csv", index=False)
    assert "Set `exposures` and `responses`" in invoke_cli("init", "table.csv", status=2)
    assert run_init("table.csv", "--set", "exposures=a")["responses"] == ["b", "c"]
