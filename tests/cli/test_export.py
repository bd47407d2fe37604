"""`permscreen export` and `permscreen.to_anndata`."""

import errno
import shutil
from pathlib import Path
from zipfile import ZipFile

import anndata
import numpy as np
import pandas as pd
import pytest
from python_calamine import CalamineWorkbook

import permscreen
from permscreen.io import workbook
from permscreen.results import effect_anndata, reading, run_tables
from tests.cli.commands import CONFIG, invoke_cli, simulate_small_screen

RELEASED_OUTPUT = Path(__file__).parents[1] / "golden/release_0_1_0/output"
RENAMES = {"G0": "MARCH8", "G1": "SEPT2", "G2": "=1+1", "G3": "007", "G4": "{=A1}", "G5": "NA"}
BASE_CONFIG = {key: value for key, value in CONFIG.items() if key != "data"} | {"improvement": {"pairs": "none"}}


@pytest.fixture(scope="module")
def screen():
    screen = simulate_small_screen()
    screen.obs["target"] = screen.obs["target"].replace(RENAMES)
    screen.obs["cluster"] = np.resize(["T", "B"], screen.n_obs)
    screen.var_names = [RENAMES.get(name, name) for name in screen.var_names]
    return screen


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("export")


@pytest.fixture(scope="module")
def tables(screen, output_directory):
    contrast = {"column": "cluster", "levels": ["T", "B"]}
    config = BASE_CONFIG | {"output": output_directory, "contrast": contrast, "target_test": True}
    return permscreen.run(config, screen, jobs=1)


def read_sheets(path):
    book = CalamineWorkbook.from_path(path)
    rows_by_name = {
        name: book.get_sheet_by_name(name, load_merged_cells=False).to_python() for name in book.sheet_names
    }
    return {name: pd.DataFrame(rows[1:], columns=rows[0]) for name, rows in rows_by_name.items()}


def assert_matches_results(effects, results, keys=("target",)):
    row_names = ["/".join(row) for row in results[list(keys)].astype(str).to_numpy()]
    coordinates = effects.obs_names.get_indexer(row_names), effects.var_names.get_indexer(results["response"])
    assert np.min(coordinates) == 0
    np.testing.assert_allclose(effects.X[coordinates], results["log2_fold_change"].fillna(0), rtol=1e-5)
    for name in ("p_value", "q_value", "standard_error", "significant"):
        np.testing.assert_allclose(effects.layers[name][coordinates], results[name], rtol=1e-5)
    assert effects.layers["tested"].sum() == (results["status"] == "tested").sum()


def test_h5ad_and_to_anndata_match_results_in_any_batch_size(tables, output_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(run_tables, "BATCH_SIZE", 17)
    monkeypatch.setattr(reading, "TSV_BLOCK_BYTES", 2000)
    invoke_cli("export", output_directory, "--to", tmp_path / "effects.h5ad")
    from_file = anndata.read_h5ad(tmp_path / "effects.h5ad")
    in_memory = permscreen.to_anndata(tables)
    for effects in (from_file, in_memory, permscreen.to_anndata(dict(tables))):
        assert effects.shape == (8, 30)
        assert effects.obs["cluster"].dtype == "category"
        assert_matches_results(effects, tables["results"])
        assert effects.obs["n_hits"].tolist() == effects.layers["significant"].sum(axis=1).tolist()
    assert from_file.obs_names.tolist() == in_memory.obs_names.tolist()
    assert from_file.var_names.tolist() == in_memory.var_names.tolist()
    silent_gene = from_file[:, "G29"]
    assert (silent_gene.X == 0).all()
    assert np.isnan(silent_gene.layers["p_value"]).all()


def test_scanpy_clusters_and_plots_export(tables):
    import scanpy
    from matplotlib import pyplot

    effects = permscreen.to_anndata(tables)
    scanpy.pp.pca(effects, n_comps=4)
    scanpy.tl.dendrogram(effects, "target")
    axes = scanpy.pl.heatmap(effects, effects.var_names, "target", dendrogram=True, show=False)
    pyplot.close("all")
    assert np.isfinite(effects.obsm["X_pca"]).all()
    assert axes["heatmap_ax"].images[0].get_array().shape == effects.shape


def test_guides_and_by_levels_are_rows_and_unrequested_pairs_are_untested(screen, tmp_path):
    screen = screen.copy()
    screen.var["gene_symbol"] = ["", *(f"symbol{index}" for index in range(1, screen.n_vars))]
    config = BASE_CONFIG | {"by": "cluster", "format": "parquet", "output": tmp_path, "positive_controls": None}
    config["perturbations"] = config["perturbations"] | {"level": "guide"}
    config["pairs"] = [["MARCH8", "G20"], ["SEPT2", "MARCH8"], ["SEPT2", "absent"]]
    results = permscreen.run(config, screen, jobs=1)["results"]
    permscreen.export(tmp_path, tmp_path / "effects.h5ad")
    effects = anndata.read_h5ad(tmp_path / "effects.h5ad")
    assert effects.shape == (8, 3)
    assert_matches_results(effects, results, ("target", "guide", "cluster"))
    assert effects.var["response_name"].tolist() == ["symbol20", "MARCH8", "absent"]
    assert np.isnan(effects["MARCH8/g0/T", "MARCH8"].layers["q_value"]).all()


def test_workbook_keeps_names_as_text_and_values_as_numbers(tables, output_directory, tmp_path):
    invoke_cli("export", output_directory, "--to", tmp_path / "tables.xlsx")
    sheets = read_sheets(tmp_path / "tables.xlsx")
    assert "permscreen export" in tables.record["notes"][-1]
    assert list(sheets) == ["hits", "targets", "guides", "contrasts", "columns"]
    assert set(RENAMES.values()) <= set(sheets["targets"]["target"]) & set(sheets["hits"]["response"])
    assert sheets["hits"]["p_value"].tolist() == pytest.approx(tables["hits"]["p_value"].tolist(), rel=1e-5, abs=0)
    assert sheets["hits"]["significant"].dtype == bool
    assert len(sheets["contrasts"]) == tables["contrasts"]["significant"].sum()
    assert len(sheets["columns"]) == sum(sheet.shape[1] for name, sheet in sheets.items() if name != "columns")
    with ZipFile(tmp_path / "tables.xlsx") as archive:
        assert not any(b"<f" in archive.read(name) for name in archive.namelist() if "worksheets/" in name)


def test_table_over_row_limit_continues_in_next_sheet(tables, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(workbook, "MAX_SHEET_ROWS", 5)
    permscreen.export(tables, tmp_path / "tables.xlsx")
    sheets = read_sheets(tmp_path / "tables.xlsx")
    assert [*sheets["targets"]["target"], *sheets["targets_2"]["target"]] == tables["targets"]["target"].tolist()
    assert "targets_2" in caplog.text


def test_text_over_cell_limit_is_rejected(tables, tmp_path):
    with pytest.raises(permscreen.InputError, match="'hits', row 1: column 'target' has more than 32,767"):
        permscreen.export(tables | {"hits": tables["hits"].assign(target="x" * 40_000)}, tmp_path / "tables.xlsx")
    assert list(tmp_path.iterdir()) == []


def test_released_directory_is_exported_with_label_named_cluster(tmp_path):
    directory = shutil.copytree(RELEASED_OUTPUT, tmp_path / "output")
    for name in ("results", "hits", "targets"):
        table = pd.read_csv(directory / f"{name}.tsv", sep="\t")
        table.insert(1 if name == "targets" else 2, "cluster", "T")
        table.to_csv(directory / f"{name}.tsv", sep="\t", index=False)
    for source, keys in ((RELEASED_OUTPUT, ["target"]), (directory, ["target", "cluster"])):
        for name in ("effects.h5ad", "tables.xlsx"):
            invoke_cli("export", source, "--to", tmp_path / name, "--overwrite")
        results = pd.read_csv(source / "results.tsv", sep="\t")
        assert_matches_results(anndata.read_h5ad(tmp_path / "effects.h5ad"), results, keys)
        assert len(read_sheets(tmp_path / "tables.xlsx")["hits"]) == results["significant"].sum()


def test_existing_file_needs_overwrite_and_input_is_never_replaced(tables, output_directory, tmp_path, monkeypatch):
    path = tmp_path / "screen.h5ad"
    path.write_text("data")
    assert "--overwrite" in invoke_cli("export", output_directory, "--to", path, status=2)
    monkeypatch.setitem(tables.record, "inputs", {str(path): {}})
    with pytest.raises(permscreen.InputError, match="is an input"):
        permscreen.export(tables, path, overwrite=True)
    assert path.read_text() == "data"


def test_failed_write_keeps_previous_file(tables, tmp_path, monkeypatch):
    def write_partially(self, path, **options):
        path.write_text("partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(anndata.AnnData, "write_h5ad", write_partially)
    (tmp_path / "effects.h5ad").write_text("previous")
    with pytest.raises(OSError, match="No space"):
        permscreen.export(tables, tmp_path / "effects.h5ad", overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["previous"]


def test_invalid_source_or_destination_is_named(tables, tmp_path, monkeypatch):
    assert "run.json is missing" in invoke_cli("export", tmp_path, "--to", tmp_path / "effects.h5ad", status=2)
    assert ".h5ad, .xlsx" in invoke_cli("export", RELEASED_OUTPUT, "--to", tmp_path / "effects.csv", status=2)
    directory = shutil.copytree(RELEASED_OUTPUT, tmp_path / "output")
    lines = (directory / "results.tsv").read_text().splitlines(keepends=True)
    (directory / "results.tsv").write_text("".join(lines[:-1]))
    assert "truncated" in invoke_cli("export", directory, "--to", tmp_path / "effects.h5ad", status=2)
    assert list(tmp_path.iterdir()) == [directory]
    with pytest.raises(permscreen.InputError, match="is a DataFrame"):
        permscreen.to_anndata(tables["results"])
    monkeypatch.setattr(effect_anndata, "get_memory_limit", lambda: 1000)
    with pytest.raises(permscreen.InputError, match="8 targets x 30 responses needs"):
        permscreen.to_anndata(tables)
