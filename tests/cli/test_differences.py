"""`contrast` and `interactions`: planted effects, label layouts, shards, negative controls and bad input."""

import numpy as np
import pandas as pd
import pytest
import yaml
from anndata import AnnData
from scipy import sparse

import permscreen
from permscreen.config import load_config
from permscreen.design.planner import build_plan
from permscreen.errors import InputError
from permscreen.io.dataset import open_dataset
from tests.cli.commands import invoke_cli, read_table, read_table_bytes

GENES = [f"gene{index}" for index in range(12)]
CONTRAST = {"column": "condition", "levels": ["on", "off"]}
CONFIG = {
    "perturbations": {"column": "target"},
    "covariates": "none",
    "data": {"normalization": "none"},
    "improvement": {"pairs": "none"},
    "report": False,
}
LABEL_SIZES = {"NT": 900, "A": 600, "B": 500, "C": 300, "B+A": 300, "A+C": 200, "B+C": 4, "A+B+C": 100}


def create_screen(is_high_moi=False):
    """A doubles gene0 and B triples it; together they raise gene1 fourfold; A doubles gene2 in the condition `on`."""
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.repeat(list(LABEL_SIZES), list(LABEL_SIZES.values())))
    calls = np.array([[name in label for name in "ABC"] for label in labels])
    if is_high_moi:
        calls = rng.random(calls.shape) < 0.3
    condition = rng.choice(["on", "off", "other"], len(labels), p=[0.45, 0.45, 0.1])
    has_a, has_b, _ = calls.T
    means = np.full((len(labels), len(GENES)), 4.0) * np.where(condition == "on", 1.5, 1)[:, None]
    means[:, 0] *= 2.0**has_a * 3.0**has_b
    means[:, 1] *= 4.0 ** (has_a & has_b)
    means[:, 2] *= 2.0 ** (has_a & (condition == "on"))
    means[:, 3] *= 8.0 ** (calls.all(axis=1) & (not is_high_moi))
    means[:, -1] = 0
    obs = {"target": labels, "condition": condition, "animal": rng.integers(6, size=len(labels)).astype(str)}
    obs = pd.DataFrame(obs | {"n_umis": 10**4}, np.arange(len(labels)).astype(str))
    adata = AnnData(sparse.csr_matrix(rng.negative_binomial(5, 5 / (5 + means))), obs, pd.DataFrame(index=GENES))
    adata.obsm["calls"] = np.column_stack([calls, ~calls.any(axis=1)]).astype(np.int8)
    adata.uns["names"] = np.array(["A", "B", "C", "NT"])
    return adata


def run_table(name, adata=None, **options):
    adata = create_screen() if adata is None else adata
    table = permscreen.run(CONFIG | options, adata, jobs=1, write=False)[name]
    return table.astype({"target": str, "response": str}).set_index(["target", "response"])


def assert_estimate(row, expected):
    assert abs(row["log2_fold_change"] - expected) < 3.5 * row["standard_error"] < 0.7
    assert row["log2_fold_change_low"] < row["log2_fold_change"] < row["log2_fold_change_high"]


@pytest.mark.parametrize(
    "options",
    [{}, {"by": "condition"}, {"perturbations": {"column": "target", "unit": ["animal", "target"]}}],
    ids=["cells", "by the same column", "samples that span both levels"],
)
def test_contrast_finds_only_effect_that_differs(options):
    table = run_table("contrasts", contrast=CONTRAST, pairs={"targets": ["A", "B"]}, fdr=0.01, **options)
    assert table.index[table["significant"]].tolist() == [("A", "gene2")]
    assert_estimate(table.loc["A", "gene2"], 1)
    assert_estimate(table.loc["B", "gene0"], 0)
    assert table.loc[("A", "gene11"), "status"] == "too_few_counts"


def test_reversed_levels_negate_effect():
    forward = run_table("contrasts", contrast=CONTRAST)
    backward = run_table("contrasts", contrast=CONTRAST | {"levels": ["off", "on"]})
    np.testing.assert_allclose(forward["log2_fold_change"], -backward["log2_fold_change"], atol=1e-4)


def test_contrast_is_repeated_for_other_by_columns():
    adata = create_screen()
    adata = adata[~((adata.obs["animal"] == "0") & (adata.obs["condition"] == "on"))].copy()
    table = run_table("contrasts", adata, contrast=CONTRAST, by="animal", pairs=[["A", "gene2"], ["Z", "gene2"]])
    assert table.loc["A", "status"].tolist() == ["too_few_cells", *["tested"] * 5]
    assert set(table.loc["Z", "status"]) == {"unknown_target"}


@pytest.mark.parametrize(
    ("perturbations", "label"),
    [
        ({"column": "target"}, "B+A"),
        ({"column": "target", "separator": "+", "moi": "low"}, "B+A"),
        ({"column": "target", "separator": "+", "multiple": "combine"}, "B+A"),
        ({"column": "target", "separator": "+", "multiple": "each"}, "B+A"),
        ({"matrix": "obsm/calls", "names": "uns/names", "moi": "low"}, "A+B"),
    ],
)
def test_interactions_at_low_moi(perturbations, label):
    table = run_table("interactions", interactions="all", perturbations=perturbations, fdr=0.01)
    assert table.index.unique("target").tolist() == [label, "A+C"]
    assert table.index[table["significant"]].tolist() == [(label, "gene1")]
    assert table.loc[(label, "gene1"), ["n_treated", "n_comparison"]].tolist() == [300, 900]
    assert_estimate(table.loc[label, "gene1"], 2)
    assert_estimate(table.loc[label, "gene0"], 0)
    assert_estimate(table.loc[label, "gene3"], 0)


def test_interactions_at_high_moi():
    perturbations = {"matrix": "obsm/calls", "names": "uns/names", "moi": "high"}
    adata = create_screen(is_high_moi=True)
    table = run_table("interactions", adata, interactions="all", perturbations=perturbations, fdr=0.01)
    assert table.index[table["significant"]].tolist() == [("A+B", "gene1")]
    assert_estimate(table.loc["A+B", "gene1"], 2)


def test_listed_interactions_use_responses_of_both_targets():
    pairs = [["A", "gene1"], ["B", "gene0"], ["B", "gene1"], ["C", "gene5"]]
    table = run_table("interactions", interactions=[["A", "B"], ["B", "A"]], pairs=pairs)
    assert sorted(table.index) == [("A+B", "gene0"), ("A+B", "gene1")]
    swapped = run_table("interactions", interactions=[["B", "A"]], pairs=pairs)
    pd.testing.assert_frame_equal(table.loc["A+B"], swapped.loc["B+A"])


@pytest.mark.parametrize(("removed", "status"), [("B+C", "no_cells"), ("C", "too_few_cells")])
def test_missing_group_gives_status(removed, status):
    adata = create_screen()
    table = run_table("interactions", adata[adata.obs["target"] != removed].copy(), interactions=[["B", "C"]])
    assert set(table["status"]) == {status}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"contrast": CONTRAST | {"levels": ["onn", "off"]}}, "no value 'onn'.*'on'"),
        ({"contrast": CONTRAST | {"levels": ["on", "on"]}}, "two different values"),
        ({"contrast": CONTRAST | {"column": "conditon"}}, "contrast.column.*no column 'conditon'"),
        ({"contrast": {"column": "target", "levels": ["A", "NT"]}}, "target = 'A' is among the control cells"),
        ({"contrast": CONTRAST, "test": {"link": "sqrt"}}, "`contrast` needs counts"),
        ({"interactions": [["A", "D"]]}, "'D' is not a target"),
        ({"interactions": [["A", "NT"]]}, "'NT' is not a target"),
        ({"interactions": ["A", "B"]}, "entry 1 should be two different targets"),
        ({"interactions": "all", "pairs": {"targets": ["B", "C"]}}, "no two of the requested targets"),
    ],
)
def test_invalid_input_raises_error(options, message):
    with pytest.raises(InputError, match=message):
        permscreen.run(CONFIG | options, create_screen(), jobs=1, write=False)


def test_commands_and_shards(tmp_path):
    create_screen().write_h5ad(tmp_path / "screen.h5ad")
    options = {"data": {"expression": "screen.h5ad"}, "contrast": CONTRAST, "interactions": "all", "report": True}
    config = tmp_path / "config.yaml"
    config.write_text(yaml.safe_dump(CONFIG | options | {"improvement": {"pairs": "significant"}}))
    assert "Interactions" in invoke_cli("check", config, "--jobs", 1)
    assert "Interactions: tested 22 of 24 pairs" in invoke_cli("run", config, "--jobs", 2, "--out", tmp_path / "single")
    for number in (1, 2, 3):
        invoke_cli("run", config, "--jobs", 1, "--shard", f"{number}/3")
    invoke_cli("merge", config, "--jobs", 1)
    assert read_table_bytes(tmp_path / "results") == read_table_bytes(tmp_path / "single")

    assert "for the interactions, with 22 negative-control pairs" in invoke_cli("calibrate", config, "--jobs", 1)
    for name in ("contrasts", "interactions"):
        table = read_table(tmp_path / f"results/calibration_{name}.tsv")
        assert table["target"].str.contains("random:").all()
        assert table["p_value"].min() > 1e-4


def test_plan_shares_cells_of_each_target_between_interactions():
    rng = np.random.default_rng(0)
    adata = create_screen()
    adata.obsm["calls"] = (rng.random((len(adata), 20)) < 0.15).astype(np.int8)
    adata.uns["names"] = np.array([f"T{index}" for index in range(20)])
    perturbations = {"matrix": "obsm/calls", "names": "uns/names", "moi": "high"}
    config = load_config(CONFIG | {"perturbations": perturbations, "interactions": "all"})
    _, subset = build_plan(config, open_dataset(config.data, adata)).subsets
    assert len(subset.analysis.exposures) == 20 * 19 // 2
    assert sum(map(len, subset.analysis.differences.sample_sets)) == adata.obsm["calls"].sum()
