"""The layouts that Cell Ranger, GEO, Parse and SeuratDisk write, and `discover_inputs` on them."""

import gzip
import io

import anndata as ad
import h5py
import hdf5plugin
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.io import mmwrite

from permscreen.config import load_config
from permscreen.design.planner import build_plan
from permscreen.errors import InputError
from permscreen.io.dataset import open_dataset
from permscreen.io.discovery import discover_inputs
from simulation.files import N_CELLS, SYMBOLS, save_cell_ranger_h5, save_dataset, save_matrix_directory
from tests.unit.io.datasets import COUNTS, GENES, GUIDE_UMIS, GUIDES, make_anndata, open_data, read_responses

SAMPLE_ROWS = {"S2": slice(0, 100), "S10": slice(100, None)}


def create_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


def write_matrix_market(path, matrix):
    content = io.BytesIO()
    mmwrite(content, sparse.coo_array(matrix))
    create_file(path).write_bytes(gzip.compress(content.getvalue(), 1) if path.suffix == ".gz" else content.getvalue())


def write_triplet(directory, file_names, rows=slice(None)):
    """Write Cell Ranger 2's matrix, barcodes and two-column genes under these names."""
    matrix_name, barcodes_name, genes_name = file_names
    write_matrix_market(directory / matrix_name, COUNTS[rows].T)
    GENES.obs[rows][[]].to_csv(directory / barcodes_name, header=False)
    GENES.var.to_csv(directory / genes_name, sep="," if ".csv" in genes_name else "\t", header=False)


@pytest.mark.parametrize("version", [7, 10])
def test_multi_samples_are_lanes_in_natural_order(tmp_path, version):
    outs = tmp_path / "outs"
    calls = {}
    for name, rows in SAMPLE_ROWS.items():
        directory = outs / "per_sample_outs" / name / ("count" if version < 10 else "")
        calls[name] = create_file(directory / "crispr_analysis/protospacer_calls_per_cell.csv")
        save_cell_ranger_h5(GENES[rows], GUIDES[rows], directory / "sample_filtered_feature_bc_matrix.h5")
    run_directory = outs / "multi/count" if version < 10 else outs
    reference = create_file(run_directory / "feature_reference.csv")
    create_file(run_directory / ("raw_feature_bc_matrix.h5" if version < 10 else "filtered_feature_bc_matrix.h5"))
    for path in (tmp_path, outs):
        inputs = discover_inputs([path])
        assert (list(inputs.options.expression), inputs.calls, inputs.guide_table) == (["S2", "S10"], calls, reference)
    for dataset in (open_dataset(inputs.options), open_data(outs)):
        assert list(dataset.obs["lane"]) == ["S2"] * 100 + ["S10"] * (N_CELLS - 100)
        assert np.array_equal(read_responses(dataset), COUNTS)


def test_samples_of_several_multi_runs_get_run_as_prefix(tmp_path):
    for run in ("run1", "run2"):
        for name, rows in SAMPLE_ROWS.items():
            path = create_file(tmp_path / run / "outs/per_sample_outs" / name / "sample_filtered_feature_bc_matrix.h5")
            save_cell_ranger_h5(GENES[rows], GUIDES[rows], path)
    assert list(discover_inputs([tmp_path]).options.expression) == ["run1_S2", "run1_S10", "run2_S2", "run2_S10"]


def test_runs_that_share_barcodes_use_their_own_calls(tmp_path):
    guides = {"run1": GENES.obs["guide"], "run2": GENES.obs["guide"].replace({"001_g1": "STAT1_g1"})}
    for run, calls in guides.items():
        calls_path = create_file(tmp_path / run / "outs/crispr_analysis/protospacer_calls_per_cell.csv")
        calls.rename("feature_call").rename_axis("cell_barcode").to_csv(calls_path)
        save_cell_ranger_h5(GENES, GUIDES, tmp_path / run / "outs/filtered_feature_bc_matrix.h5")
    inputs = discover_inputs([tmp_path])
    dataset = open_dataset(inputs.options)
    config = load_config({"perturbations": {"calls": inputs.calls}, "pairs": [["STAT1", "STAT1"]]})
    (subset,) = build_plan(config, dataset).subsets
    treated_count = pd.concat(guides).str.startswith("STAT1").sum()
    assert [len(exposure.treated) for exposure in subset.analysis.exposures] == [treated_count]


@pytest.mark.parametrize("tag", ["symbol", "gene_id", "gene_ids", "feature_types"])
def test_feature_reference_tags_do_not_rename_genes(tmp_path, tag):
    path = save_cell_ranger_h5(GENES, GUIDES, tmp_path / "matrix.h5")
    with h5py.File(path, "r+") as file:
        file[f"matrix/features/{tag}"] = file["matrix/features/target_gene_name"][()]
        file["matrix/features/_all_tag_keys"] = np.array(["target_gene_name", tag], "S")
        file["matrix/features/target_sets/panel"] = [0, 1]
    dataset = open_data(path)
    assert dataset.var["symbol"].to_dict() == GENES.var["symbol"].to_dict()
    assert list(dataset.var) == ["symbol"]
    assert list(dataset.read_features("mod/guide")["target_gene_name"]) == list(GUIDES.var["target"])


def test_cell_ranger_2_h5(tmp_path):
    with h5py.File(tmp_path / "filtered_gene_bc_matrices_h5.h5", "w") as file:
        for name in ("data", "indices", "indptr"):
            file[f"GRCh38/{name}"] = getattr(GENES.X, name)
        for name, labels in (("barcodes", GENES.obs_names), ("genes", GENES.var_names), ("gene_names", SYMBOLS)):
            file[f"GRCh38/{name}"] = np.array(labels, "S")
    dataset = open_data(tmp_path)
    assert list(dataset.symbols) == SYMBOLS
    assert np.array_equal(read_responses(dataset), COUNTS)


@pytest.mark.parametrize(
    "file_names",
    [
        ("matrix.mtx", "barcodes.tsv", "genes.tsv"),
        ("GSM1_matrix.mtx.gz", "GSM1_barcodes.tsv.gz", "GSM1_genes.tsv.gz"),
        ("GSM1_10X001_matrix.mtx.txt.gz", "GSM1_10X001_barcodes.tsv.gz", "GSM1_10X001_genes.tsv.gz"),
        ("GSM1.mtx.gz", "GSM1.barcodes.txt", "GSM1.features.csv.gz"),
        ("matrix_A.mtx.gz", "barcodes_A.tsv.gz", "GSE9_features.tsv.gz"),
    ],
)
def test_triplet_names(tmp_path, file_names):
    write_triplet(tmp_path, file_names)
    for path in (tmp_path, tmp_path / file_names[0]):
        dataset = open_data(path)
        assert (list(dataset.symbols), list(dataset.obs.index)) == (SYMBOLS, list(GENES.obs_names))
        assert np.array_equal(read_responses(dataset), COUNTS)


def test_triplets_in_one_directory_are_lanes_and_raw_ones_are_skipped(tmp_path):
    for name, rows in SAMPLE_ROWS.items():
        write_triplet(tmp_path, (f"{name}_filtered_matrix.mtx", f"{name}_filtered_barcodes.tsv", "genes.tsv"), rows)
        create_file(tmp_path / f"{name}_raw_matrix.mtx")
    dataset = open_dataset(discover_inputs([tmp_path]).options)
    assert list(dataset.lanes) == ["S2", "S10"]
    assert np.array_equal(read_responses(dataset), COUNTS)
    (tmp_path / "S10_filtered_barcodes.tsv").unlink()
    with pytest.raises(InputError, match=r"S10_filtered_matrix\.mtx needs a barcodes"):
        open_data(tmp_path)


def test_triplet_with_wrong_barcode_count_is_rejected(tmp_path):
    write_triplet(tmp_path, ("matrix.mtx", "barcodes.tsv", "genes.tsv"))
    (tmp_path / "barcodes.tsv").write_text("AAAC-1\n")
    with pytest.raises(InputError, match=r"barcodes\.tsv lists 1 cells"):
        open_data(tmp_path)


def test_matrix_market_with_zeroed_block_is_rejected(tmp_path):
    write_triplet(tmp_path, ("matrix.mtx", "barcodes.tsv", "genes.tsv"))
    content = (tmp_path / "matrix.mtx").read_bytes()
    (tmp_path / "matrix.mtx").write_bytes(content[:4096] + bytes(4096) + content[8192:])
    with pytest.raises(InputError, match=r"matrix\.mtx: it has NUL bytes"):
        open_data(tmp_path)


@pytest.mark.parametrize("cell_count", [N_CELLS, len(SYMBOLS)], ids=["rectangular", "square"])
def test_parse_output_has_cells_as_rows(tmp_path, cell_count):
    directory = tmp_path / "all-sample/DGE_filtered"
    write_matrix_market(directory / "count_matrix.mtx", COUNTS[:cell_count])
    create_file(tmp_path / "sample1/DGE_filtered/count_matrix.mtx")
    wells = [f"01_02_{index}__s1" for index in range(cell_count)]
    cells = pd.DataFrame({"bc_wells": wells, "sample": "sample1", "tscp_count": 5000})
    cells.to_csv(directory / "cell_metadata.csv", index=False)
    genes = pd.DataFrame({"gene_id": GENES.var_names, "gene_name": SYMBOLS, "genome": "hg38"})
    genes.to_csv(directory / "all_genes.csv", index=False)
    dataset = open_dataset(discover_inputs([tmp_path]).options)
    assert (list(dataset.obs.index), list(dataset.symbols)) == (wells, SYMBOLS)
    assert (dataset.get_totals().library_size == 5000).all()
    assert np.array_equal(read_responses(dataset), COUNTS[:cell_count])


def write_strings(group, name, strings):
    group.create_dataset(name, data=list(strings), dtype=h5py.string_dtype())


def test_h5ad_from_seuratdisk_has_factor_levels_and_raw_counts(tmp_path):
    data = make_anndata(np.log1p(GENES.X))
    data.raw = GENES
    path = save_dataset(data, tmp_path / "screen.h5ad")
    labels = pd.Categorical([None, *GENES.obs["target"][1:]])
    with h5py.File(path, "r+") as file:
        for name, index in (("obs", GENES.obs_names), ("raw/var", GENES.var_names)):
            del file[name]
            write_strings(file.create_group(name), "_index", index)
            file[name].attrs["_index"] = "_index"
        file["obs"].attrs.update({"encoding-type": "dataframe", "encoding-version": "0.1.0", "column-order": ["gene"]})
        file["obs/gene"] = np.where(labels.isna(), np.iinfo(np.int32).min, labels.codes.astype(np.int32))
        write_strings(file, "obs/__categories/gene", labels.categories)
    dataset = open_dataset(discover_inputs([path]).options)
    assert dataset.obs["gene"].array.equals(labels)
    assert list(dataset.var.index) == list(GENES.var_names)
    assert np.array_equal(read_responses(dataset), COUNTS)


def test_h5seurat_assays_are_modalities(tmp_path):
    labels = pd.Categorical(GENES.obs["target"])
    with h5py.File(path := tmp_path / "screen.h5Seurat", "w") as file:
        write_strings(file, "cell.names", GENES.obs_names)
        for assay, data in (("RNA", GENES), ("GDO", GUIDES)):
            write_strings(file, f"assays/{assay}/features", data.var_names)
            for name in ("data", "indices", "indptr"):
                file[f"assays/{assay}/counts/{name}"] = getattr(data.X.astype(float), name)
        write_strings(file, "meta.data/gene/levels", labels.categories)
        write_strings(file, "meta.data/guide", GENES.obs["guide"])
        file["meta.data/gene/values"] = labels.codes.astype(np.int32) + 1
        file["meta.data/is_singlet"] = np.resize([1, 0, 2], N_CELLS)
        file["meta.data"].attrs.update({"colnames": ["gene", "guide", "is_singlet"], "logicals": ["is_singlet"]})
    dataset = open_dataset(discover_inputs([path]).options)
    assert (list(dataset.obs["gene"]), list(dataset.obs["guide"])) == (list(labels), list(GENES.obs["guide"]))
    assert list(dataset.obs["is_singlet"][:3]) == [True, False, pd.NA]
    assert np.array_equal(read_responses(dataset), COUNTS)
    assert np.array_equal(dataset.read_element("mod/GDO").toarray(), GUIDE_UMIS)


def test_zstandard_h5ad_behind_symlink_to_file_without_suffix(tmp_path):
    GENES.copy().write_h5ad(tmp_path / "4c1d7be0", compression=hdf5plugin.FILTERS["zstd"])
    (tmp_path / "screen.h5ad").symlink_to("4c1d7be0")
    options = discover_inputs([tmp_path / "screen.h5ad"]).options
    assert options.expression == tmp_path / "screen.h5ad"
    assert np.array_equal(read_responses(open_dataset(options)), COUNTS)


@pytest.mark.parametrize("writer", ["h5ad", "zarr", "h5", "mtx"])
def test_corrupt_input_gives_data_or_error_naming_file(tmp_path, writer):
    path = tmp_path / f"screen.{writer}"
    if writer == "h5":
        save_cell_ranger_h5(GENES, GUIDES, path)
    elif writer == "mtx":
        save_matrix_directory(GENES, GUIDES, path)
    else:
        save_dataset(GENES, path)
    files = [path] if path.is_file() else sorted(file for file in path.rglob("*") if file.is_file())
    error_count = 0
    for file in files[:: max(len(files) // 8, 1)]:
        content = file.read_bytes()
        file.write_bytes(content[: len(content) // 2])
        try:
            assert np.array_equal(read_responses(open_data(path)), COUNTS)
        except InputError as error:
            assert path.name in str(error)
            error_count += 1
        file.write_bytes(content)
    assert error_count


def test_counts_with_annotation_rows_are_rejected_for_that_cause(tmp_path):
    header = "gene,AAACCCAAACCC-1,TTTGGGTTTGGG-1\n"
    (path := tmp_path / "counts.csv").write_text(header + "target,KLF1,NT\nA,1,2\nB,3,4\n")
    with pytest.raises(InputError, match="line 2: the row 'target' holds annotations"):
        open_data(path)
    path.write_text(header + "batch,1,2\nA,1,2\nB,3,4\n")
    assert (list(open_data(path).var.index), list(open_data(path).obs["batch"])) == (["A", "B"], [1, 2])


def test_counts_with_thousands_points_are_rejected(tmp_path):
    (path := tmp_path / "counts.csv").write_text("cell;A;B\nx;3;1.485\ny;4;2\n")
    with pytest.raises(InputError, match="line 2, column 'B': the point may be a thousands mark"):
        open_data(path)
    path.write_text("cell;A;B\nx;0;1.485\ny;1.099;2.197\n")
    assert read_responses(open_data(path)).tolist() == [[0, 1.485], [1.099, 2.197]]


def test_discovery_prefers_full_layer_to_its_parts(tmp_path):
    layers = {"ambiguous": COUNTS // 4, "matrix": COUNTS, "scaled": COUNTS / 7}
    inputs = discover_inputs([save_dataset(ad.AnnData(COUNTS / 7, layers=layers), tmp_path / "screen.h5ad")])
    assert (inputs.options.layer, inputs.count_layers, inputs.has_counts) == ("matrix", ("ambiguous", "matrix"), True)
