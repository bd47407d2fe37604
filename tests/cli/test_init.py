"""`init` followed by `run`, with no edit, on common data layouts."""

import json
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from permscreen.autoconfig.template import ConfigTemplate
from permscreen.config import load_config
from simulation.files import (
    N_CELLS,
    make_noncanonical_csr,
    save_cell_ranger_h5,
    save_dataset,
    save_matrix_directory,
    simulate_genes_and_guides,
)
from tests.cli.commands import invoke_cli

GENES, GUIDES = simulate_genes_and_guides()
TARGET = GENES.obs["target"]
GUIDE = GENES.obs["guide"]
STAT1 = GENES.var_names[2]
MINIMAL_OUTPUT_OPTIONS = ["--jobs", "1", "--set", "report=false", "--set", "improvement.pairs=none"]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_init(*arguments):
    invoke_cli("init", *arguments, "--force")
    return yaml.safe_load(Path("config.yaml").read_bytes())


def run_config(*options):
    invoke_cli("run", "config.yaml", *MINIMAL_OUTPUT_OPTIONS, *options)
    return pd.read_csv("results/results.tsv", sep="\t", dtype={"target": str}, keep_default_na=False)


def assert_knockdown_found(results):
    assert set(results["target"]) == {"001", "MARCH1", "STAT1"}
    pair = results.set_index(["target", "response"]).loc["STAT1", STAT1]
    assert pair["significant"]
    assert float(pair["log2_fold_change"]) == pytest.approx(np.log2(0.1), abs=0.8)


def make_screen(**columns):
    return ad.AnnData(GENES.X.copy(), pd.DataFrame(columns, GENES.obs_names), GENES.var.copy())


def rename_control(label):
    return TARGET.replace("non-targeting", label)


def test_scperturb_layout(tmp_path):
    labels = rename_control("control").mask(np.arange(N_CELLS) < 8, "nan")
    data = make_screen(
        perturbation=labels, target=TARGET.str[:1], perturbation_type="CRISPR", ncounts=GENES.X.sum(1).A1
    )
    config = run_init(save_dataset(data, tmp_path / "screen.h5ad"))
    assert config["perturbations"] == {"column": "perturbation", "control": "control", "moi": "low"}
    assert_knockdown_found(run_config())


def test_replogle_layout(tmp_path):
    data = make_screen(gem_group=np.arange(N_CELLS) % 3 + 1, gene=TARGET, gene_id=TARGET + "_id", sgID_AB=GUIDE)
    data.X = GENES.X.toarray().astype(np.float32)
    data.var = GENES.var.set_axis(["gene_name"], axis=1).replace("GENE5", "GENE4")
    config = run_init(save_dataset(data, tmp_path / "screen.h5ad"))
    assert config["perturbations"]["column"] == "gene"
    assert config["perturbations"]["guide_column"] == "sgID_AB"
    assert "gem_group" in (tmp_path / "config.yaml").read_text()
    assert_knockdown_found(run_config())


def test_virtual_cell_challenge_layout_with_normalized_x(tmp_path):
    data = make_screen(target_gene=TARGET, guide_id=GUIDE, batch=np.tile(["a", "b"], N_CELLS // 2))
    data.layers["counts"] = data.X.copy()
    data.X = data.X.log1p()
    config = run_init(save_dataset(data, tmp_path / "screen.h5ad"))
    assert config["data"] == {"expression": "screen.h5ad", "layer": "counts"}
    assert config["perturbations"]["guide_column"] == "guide_id"
    assert_knockdown_found(run_config())


def test_pertpy_layout(tmp_path):
    perturbed = np.where(TARGET == "non-targeting", "NT", "Perturbed")
    rna = make_screen(perturbation=perturbed, NT=GUIDE, gene_target=rename_control("NT"), guide_ID=GUIDE)
    proteins = ad.AnnData(GENES.X[:, 2:4].toarray(), GUIDES.obs.copy(), pd.DataFrame(index=["pSTAT1", "CD86"]))
    config = run_init(save_dataset({"adt": proteins, "gdo": GUIDES, "rna": rna}, tmp_path / "screen.h5mu"))
    assert config["data"]["modality"] == "rna"
    assert config["perturbations"]["column"] == "gene_target"
    assert config["perturbations"]["control"] == "NT"
    assert_knockdown_found(run_config())
    assert run_config("--set", "data.responses=mod/adt").set_index(["target", "response"])["significant"][
        "STAT1", "pSTAT1"
    ]


@pytest.mark.parametrize(
    "controls",
    [["non-targeting"] * 2, ["non-targeting_00698", "non-targeting_00699"], ["non-targeting|1", ""], ["", ""]],
)
def test_igvf_layout(tmp_path, controls):
    guides = GUIDES.copy()
    targets = [*guides.var["target"][:6], *controls]
    guides.var = pd.DataFrame(
        {"intended_target_name": targets, "targeting": ["TRUE"] * 6 + ["FALSE"] * 2}, guides.var_names
    )
    guides.layers["guide_assignment"] = (guides.X > 5).astype(float)
    guides.uns["moi"] = np.array(["low"])
    assert (
        run_init(save_dataset({"gene": make_screen(), "guide": guides}, tmp_path / "screen.h5mu"))["perturbations"][
            "moi"
        ]
        == "low"
    )
    results = run_config()
    assert_knockdown_found(results)
    assert set(results["n_comparison"]) == {N_CELLS // 4}


def write_cell_ranger_outs(directory, cells):
    save_matrix_directory(GENES[cells], GUIDES[cells], directory / "outs/filtered_feature_bc_matrix")
    (directory / "outs/crispr_analysis").mkdir()
    calls = pd.DataFrame({"num_features": 1, "feature_call": GUIDE, "num_umis": "50"}).rename_axis("cell_barcode")[
        cells
    ]
    calls.iloc[0] = [2, "001_g1|STAT1_g2", "50|40"]
    calls.to_csv(directory / "outs/crispr_analysis/protospacer_calls_per_cell.csv")
    targets = GUIDES.var["target"].replace("non-targeting", "Non-Targeting")
    reference = pd.DataFrame({"name": GUIDES.var_names, "target_gene_id": targets, "target_gene_name": targets})
    reference.rename_axis("id").to_csv(directory / "outs/crispr_analysis/feature_reference.csv")
    return directory


def test_cell_ranger_lanes_with_calls(tmp_path):
    config = run_init(
        write_cell_ranger_outs(tmp_path / "a", slice(180)), write_cell_ranger_outs(tmp_path / "b", slice(180, None))
    )
    assert config["data"]["expression"] == {"a": "a", "b": "b"}
    assert config["perturbations"]["calls"]["b"] == "b/outs/crispr_analysis/protospacer_calls_per_cell.csv"
    assert config["perturbations"]["control"] == "Non-Targeting"
    results = run_config()
    assert_knockdown_found(results)
    assert results.groupby("target")["n_treated"].first().sum() + results["n_comparison"][0] == N_CELLS - 2


def test_all_formats_give_identical_results(tmp_path):
    GENES.obs.rename_axis("barcode").to_csv("cells.csv")
    GUIDES.var.rename_axis("grna_id").set_axis(["grna_target"], axis=1).to_csv("guides.csv")
    GUIDE.rename_axis("cell").to_csv("calls.csv")
    counts = pd.DataFrame(GENES.X.toarray(), GENES.obs_names, GENES.var_names)
    GENES.var.join(counts.T).to_csv("counts.csv")
    GENES.obs.join(counts).to_csv("labelled.csv")
    layouts = {
        "csc": GENES.X.tocsc(),
        "dense": GENES.X.toarray().astype(np.float32),
        "untidy": make_noncanonical_csr(GENES.X),
    }
    inputs = [
        [save_dataset(GENES, tmp_path / "screen.h5ad")],
        [save_dataset(GENES, tmp_path / "screen.zarr")],
        *(
            [save_dataset(ad.AnnData(x, GENES.obs, GENES.var), tmp_path / f"{name}.h5ad")]
            for name, x in layouts.items()
        ),
        [save_dataset({"gene": make_screen(), "guide": GUIDES}, tmp_path / "screen.h5mu")],
        [save_dataset({"gene": make_screen(), "guide": GUIDES}, tmp_path / "mudata.zarr")],
        [save_cell_ranger_h5(GENES, GUIDES, tmp_path / "matrix.h5")],
        [save_matrix_directory(GENES, GUIDES, tmp_path / "matrix"), "--guide-table", "guides.csv"],
        [save_dataset(make_screen(), tmp_path / "bare.h5ad"), "--calls", "calls.csv", "--guide-table", "guides.csv"],
        ["counts.csv", "--cell-table", "cells.csv"],
    ]
    tables = []
    for arguments in inputs:
        run_init(*arguments)
        results = run_config()
        tables.append((tmp_path / "results/results.tsv").read_bytes())
    assert_knockdown_found(results)
    assert [table == tables[0] for table in tables] == [True] * len(inputs)
    run_init("labelled.csv")
    pd.testing.assert_frame_equal(run_config(), results.drop(columns="response_name"))  # this layout has no symbols
    assert "lacks what each cell was given" in invoke_cli("init", "counts.csv", "--force", status=2)


def test_control_glob_and_separator_are_inferred(tmp_path):
    labels = TARGET.mask(TARGET == "non-targeting", [f"NTC_{i % 5}" for i in range(N_CELLS)])
    labels.iloc[:4] = "001|STAT1"
    section = run_init(save_dataset(make_screen(target=labels), tmp_path / "screen.h5ad"))["perturbations"]
    assert section["control"] == "NTC_*"
    assert section["separator"] == "|"


def test_duplicate_gene_names_give_no_warning(tmp_path):
    data = GENES.copy()
    data.var_names = ["DUPLICATE", "DUPLICATE", *GENES.var_names[2:]]
    with pytest.warns(UserWarning, match="not unique"):
        save_dataset(data, tmp_path / "screen.h5ad")
    assert "Warning" not in invoke_cli("init", "screen.h5ad")


def test_high_moi_matrix_is_inferred(tmp_path):
    data = make_screen()
    data.obsm["pca"] = GENES.X[:, :2].toarray() / 3
    data.obsm["targets"] = sparse.csr_matrix(np.random.default_rng(0).random((N_CELLS, 9)) < 0.4)
    data.uns["target_names"] = list("ABCDEFGHI")
    section = run_init(save_dataset(data, tmp_path / "screen.h5ad"))["perturbations"]
    assert section == {"matrix": "obsm/targets", "names": "uns/target_names", "moi": "high"}


def test_treatment_by_well_asks_for_unit(tmp_path):
    output = invoke_cli(
        "init", save_dataset(make_screen(drug=rename_control("DMSO"), well=GUIDE), tmp_path / "screen.h5ad")
    )
    assert "perturbations.unit: well" in output
    assert load_config("config.yaml").perturbations.control == ["DMSO"]


def test_table_identifiers_are_not_responses():
    rows = np.arange(20)
    pd.DataFrame({"id": rows, "Mouse": rows + 101, "drug": rows % 2, "weight": rows**0.5}).to_csv("t.csv", index=False)
    config = run_init("t.csv")
    assert config["exposures"] == ["drug"]
    assert config["responses"] == ["weight"]


def test_failure_writes_nothing_and_overwriting_requires_force(tmp_path):
    assert "does not say what each cell was given" in invoke_cli(
        "init", save_dataset(make_screen(), tmp_path / "a.h5ad"), status=2
    )
    assert [path.name for path in tmp_path.iterdir()] == ["a.h5ad"]
    (tmp_path / "config.yaml").write_text("existing")
    assert "--force" in invoke_cli("init", save_dataset(GENES, tmp_path / "b.h5ad"), status=2)
    assert (tmp_path / "config.yaml").read_text() == "existing"
    assert "may be data" in invoke_cli("init", "b.h5ad", "--out", "b.h5ad", "--force", status=2)
    invoke_cli("init", "b.h5ad", "--out", "deep/down/config.yaml")
    assert load_config("deep/down/config.yaml").data.expression == tmp_path / "b.h5ad"


@given(st.text(min_size=1) | st.sampled_from(["NO", "010", "1e5", "null", "*", "a: b", "x\nfdr: 1", "#", "~", ".inf"]))
def test_template_text_round_trips(text):
    template = ConfigTemplate(warnings=[text])
    template.set_value("perturbations.control", [text, {text: text}], text)
    template.suggest_value("seed", text, text)
    assert yaml.safe_load(template.render_yaml(Path())) == {"perturbations": {"control": [text, {text: text}]}}


def test_assign_output_is_valid_as_calls(tmp_path):
    run_init(save_dataset({"gene": make_screen(), "guide": GUIDES}, tmp_path / "screen.h5mu"))
    assert "360 have one" in invoke_cli("assign", "config.yaml", "--out", "called")
    calls = pd.read_csv("called/assignments.tsv", sep="\t", dtype={"target": str}, index_col="cell_barcode")
    assert calls[["target", "guide"]].to_dict() == GENES.obs.to_dict()
    assert list(calls["n_umis"]) == list(GUIDES.X.toarray().max(axis=1))
    assert json.loads((tmp_path / "called/assign.json").read_text())["counts"]["calls"] == N_CELLS
    from_calls = ["--set", "perturbations.guides=null", "--set", "perturbations.calls=called/assignments.tsv"]
    pd.testing.assert_frame_equal(run_config(*from_calls), run_config())
    invoke_cli("assign", "config.yaml", "--out", "called", "--set", "format=parquet")
    pd.testing.assert_frame_equal(
        run_config(*from_calls, "--set", "perturbations.calls=called/assignments.parquet"), run_config()
    )
    assert "needs guide UMI counts" in invoke_cli("assign", "config.yaml", *from_calls, status=2)


@pytest.mark.parametrize(
    ("sample", "moi", "hit"),
    [
        ("formats/igvf/papalexi_inference_input.h5mu", "low", ("STAT1", "STAT1")),
        ("formats/igvf/gasperini_inference_input.h5mu", "high", ("ENSG00000187109", "ENSG00000187109")),
        ("formats/cellranger_simulated", "high", None),
        ("formats/cellranger_simulated/gem_group_1", "high", None),
        ("formats/cellranger_simulated/gem_group_2", "high", None),
        ("gasperini2019/screen.h5mu", "high", ("COX4I1_TSS", "ENSG00000131143")),
        ("ccle/ccle_plx4720.csv", None, ("BRAF_MUT", "Amax")),
    ],
)
def test_public_samples_run_without_edits(shared, sample, moi, hit):
    assert run_init(shared / "data" / sample).get("perturbations", {}).get("moi") == moi
    invoke_cli("check", "config.yaml")
    pair_filters = {
        "gasperini2019/screen.h5mu": "pairs.genes=ENSG0000013*",
        "ccle/ccle_plx4720.csv": "pairs.targets=B*",
    }
    results = run_config(*(["--set", pair_filters[sample]] if sample in pair_filters else [])).set_index(
        ["target", "response"]
    )
    assert (results["status"] == "tested").mean() > 0.5
    assert hit is None or str(results.loc[hit, "significant"]).lower() == "true"


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ("cellranger_parts", "needs one matrix.mtx.gz"),
        ("cellranger_parts/a549_features.tsv.gz", "feature list: it lacks the counts"),
        ("cellranger_parts/gasperini_features.tsv.gz", "feature list: it lacks the counts"),
        ("cellranger_parts/a549_feature_reference.csv", "table of guides: it lacks expression"),
        ("guide_tables/igvf_guide_metadata_2025.tsv", "table of guides: it lacks expression"),
        ("guide_tables/igvf_guide_metadata_2026.tsv", "table of guides: it lacks expression"),
        ("guide_tables/igvf_pairs_to_test.csv", "table of pairs: it lacks expression"),
        ("guide_tables/replogle_cell_identities.csv", "table of cells: it lacks expression"),
    ],
)
def test_side_files_are_rejected_with_their_role(shared, sample, message):
    assert message in invoke_cli("init", shared / "data/formats" / sample, status=2)
