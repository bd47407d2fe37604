"""Files as anndata, mudata, Zarr and Cell Ranger may write them, beyond what they write by default."""

import anndata as ad
import h5py
import mudata
import numpy as np
import pandas as pd
import pytest
import zarr
from scipy import sparse

from permscreen.design.columns import ColumnResolver
from permscreen.errors import InputError
from permscreen.execution.fingerprint import describe_inputs
from permscreen.io.store import Store
from simulation.files import (
    N_CELLS,
    SYMBOLS,
    make_noncanonical_csr,
    save_cell_ranger_h5,
    save_dataset,
    save_matrix_directory,
)
from tests.unit.io.datasets import COUNTS, GENES, GUIDES, make_anndata, open_data, read_responses


def replace_dataset(group, key, data):
    attributes = dict(group[key].attrs)
    del group[key]
    group[key] = data
    group[key].attrs.update(attributes)


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_indexed_keys_layout_is_accessed_by_name(tmp_path, suffix):
    data = make_anndata(np.log1p(COUNTS))
    data.layers["raw"] = sparse.csr_matrix(COUNTS)
    data.raw = make_anndata(COUNTS + 1)
    data.obsm["scores"] = pd.DataFrame(COUNTS[:, :2], data.obs_names, ["G2/M", "S"])
    data.uns.update(moi="high", pairs={"target": ["STAT1"], "gene": ["NA"]})
    getattr(data, f"write_{suffix}")(path := tmp_path / f"screen.{suffix}", compat="0.14")
    dataset = open_data(path, layer="raw")
    assert np.array_equal(read_responses(dataset), COUNTS)
    assert dataset.moi == "high"
    assert {key: list(item) for key, item in dataset.read_element("uns/pairs").items()} == data.uns["pairs"]
    assert list(dataset.read_element("var/symbol")) == SYMBOLS
    assert list(open_data(path, responses="obsm/scores").var.index) == ["G2/M", "S"]


def test_anndata_0_7_categorical_has_labels(tmp_path):
    path = save_dataset(GENES, tmp_path / "screen.h5ad")
    with h5py.File(path, "r+") as file:
        del file["var"]
        var = file.create_group("var")
        text = h5py.string_dtype()
        var.attrs.update({"encoding-type": "dataframe", "encoding-version": "0.1.0", "_index": "_index"})
        var.attrs["column-order"] = ["symbol"]
        var.create_dataset("_index", data=list(GENES.var_names), dtype=text)
        var["symbol"] = np.arange(len(SYMBOLS))[::-1]
        var["symbol"].attrs["categories"] = var.create_dataset("__categories/s", data=SYMBOLS[::-1], dtype=text).ref
    dataset = open_data(path)
    assert list(dataset.symbols) == list(dataset.read_element("var/symbol")) == SYMBOLS
    assert list(dataset.read_element("var/_index")) == list(GENES.var_names)


@pytest.mark.parametrize("keys", [["column-order"], ["column-order", "_index", "encoding-type", "encoding-version"]])
def test_attributes_of_fixed_length(tmp_path, keys):
    """HDF5's own kind of string, which h5py returns as bytes."""
    path = save_dataset(make_anndata(sparse.csc_matrix(COUNTS)), tmp_path / "screen.h5ad")
    with h5py.File(path, "r+") as file:
        for node in (file["X"], file["obs"], file["obs/target"], file["var"]):
            node.attrs.update({key: np.array(node.attrs[key], "S") for key in keys if key in node.attrs})
    dataset = open_data(path)
    assert list(dataset.obs["target"]) == list(ad.read_h5ad(path).obs["target"])
    assert np.array_equal(read_responses(dataset), COUNTS)


def test_record_array_strings_are_decoded(tmp_path):
    data = GENES.copy()
    data.uns["pairs"] = np.array([("STAT1", "GENE4")], [("target", "U8"), ("gene", "U8")])
    table = pd.DataFrame(open_data(save_dataset(data, tmp_path / "screen.h5ad")).read_element("uns/pairs"))
    assert table.to_dict("list") == {"target": ["STAT1"], "gene": ["GENE4"]}


@pytest.mark.parametrize("dtype", [">i4", ">f8", "<f2"])
def test_numbers_of_other_byte_orders_and_half_precision(tmp_path, dtype):
    data = GENES.copy()
    data.obs["batch"] = batch = np.arange(N_CELLS) % 3
    path = save_dataset(data, tmp_path / "screen.h5ad")
    with h5py.File(path, "r+") as file:
        for key in ("X/data", "obs/batch"):
            replace_dataset(file, key, file[key][()].astype(dtype))
        for key in ("X/indices", "X/indptr", "obs/target/codes"):
            replace_dataset(file, key, file[key][()].astype(">i4"))
    dataset = open_data(path)
    assert np.array_equal(read_responses(dataset), COUNTS)
    assert np.array_equal(dataset.read_element("X").toarray(), COUNTS)
    assert dataset.obs.groupby("batch").size().to_dict() == dict(enumerate(np.bincount(batch)))
    assert list(dataset.obs["target"]) == list(GENES.obs["target"])


@pytest.mark.parametrize("in_memory", [False, True])
def test_duplicate_entries_sum_without_overflow(tmp_path, in_memory):
    data = ad.AnnData(sparse.csr_matrix((np.array([200, 100, 1], np.uint8), [1, 1, 0], [0, 2, 3]), (2, 2)))
    dataset = open_data(adata=data) if in_memory else open_data(save_dataset(data, tmp_path / "screen.h5ad"))
    assert read_responses(dataset).tolist() == dataset.read_element("X").toarray().tolist() == [[0, 300], [1, 0]]
    assert list(dataset.get_totals().total_counts) == [300, 1]


def test_callers_matrix_is_not_sorted_in_place():
    data = make_anndata(make_noncanonical_csr(GENES.X))
    dataset = open_data(adata=data)
    indices = data.X.indices.copy()
    read_responses(dataset)
    assert dataset.read_element("X").max() == COUNTS.max()  # which sums duplicates in place
    assert np.array_equal(data.X.indices, indices)
    assert np.array_equal(read_responses(dataset), COUNTS)


def test_column_of_another_modality_in_memory_is_aligned():
    guides = GUIDES[::-1].copy()
    guides.obs["dose"] = np.arange(N_CELLS)[::-1]
    dataset = open_data(adata=mudata.MuData({"rna": GENES.copy(), "guide": guides}))
    assert np.array_equal(dataset.read_element("mod/guide/obs/dose"), np.arange(N_CELLS))


@pytest.mark.parametrize("name", ["data", "indices"])
@pytest.mark.parametrize("version", [2, 3])
def test_missing_zarr_chunk_is_rejected(tmp_path, name, version):
    group = zarr.open_group(path := tmp_path / "screen.zarr", mode="w", zarr_format=version)
    for key in ("obs", "var"):
        ad.io.write_elem(group, key, getattr(GENES, key))
    ad.io.write_elem(group, "X", GENES.X, dataset_kwargs={"chunks": (5000,)})
    assert np.array_equal(read_responses(open_data(path)), COUNTS)
    next((path / "X" / name).rglob("0")).unlink()
    for read in (lambda: read_responses(open_data(path)), lambda: Store(path).read_element("X")):
        with pytest.raises(InputError, match=f"X/{name}.*0 is missing"):
            read()


def test_single_column_zarr_needs_no_index_chunks(tmp_path):
    x = np.ones((5000, 1), np.int32)
    assert np.array_equal(
        read_responses(open_data(save_dataset(ad.AnnData(sparse.csr_matrix(x)), tmp_path / "screen.zarr"))), x
    )


def test_zarr_digest_follows_directory_symlinks(tmp_path):
    path = save_dataset(GENES, tmp_path / "screen.zarr")
    before = describe_inputs([path], tmp_path / "memo")
    (path / "X").symlink_to((path / "X").rename(tmp_path / "elsewhere"))
    assert describe_inputs([path], tmp_path / "memo") == before


def test_matrix_directory_digest_covers_only_input_files(tmp_path):
    directory = save_matrix_directory(GENES, GUIDES, tmp_path / "matrix")
    before = describe_inputs(open_data(directory).paths, tmp_path / "memo")
    (directory / "results.tsv").write_text("written by an earlier shard")
    assert describe_inputs(open_data(directory).paths, tmp_path / "memo") == before
    assert {path.name for path in open_data(directory).paths} == {"matrix.mtx.gz", "barcodes.tsv.gz", "features.tsv.gz"}


@pytest.mark.parametrize("layout", [sparse.csr_matrix, sparse.csc_matrix, np.asarray])
def test_library_size_ignores_guide_umi_column(tmp_path, layout):
    """In a `cell_identities.csv`, `UMI_count` counts the guide's UMIs."""
    table = pd.DataFrame({"cell_barcode": GENES.obs_names, "UMI_count": GUIDES.X.toarray().max(axis=1) // 2})
    table.to_csv(path := tmp_path / "cell_identities.csv", index=False)
    dataset = open_data(adata=make_anndata(layout(COUNTS)), cell_table=path)
    assert np.array_equal(dataset.get_totals().library_size, COUNTS.sum(axis=1))
    assert ColumnResolver(dataset).library_size_name == "library_size"
    assert list(dataset.obs["partial_UMI_count"]) == list(table["UMI_count"])
    assert "'UMI_count' is not used" in dataset.notes[-1]
    named = open_data(adata=make_anndata(layout(COUNTS)), cell_table=path, library_size="UMI_count")
    assert np.array_equal(named.get_totals().library_size, table["UMI_count"])


def test_library_size_ignores_guide_modality_total():
    data = mudata.MuData({"rna": GENES.copy(), "guide": GUIDES.copy()})
    data["rna"].obs["n_counts"] = 2 * COUNTS.sum(axis=1)
    data["guide"].obs["total_counts"] = 60
    data.pull_obs(mods=["guide"], prefix_unique=False)
    assert open_data(adata=data).get_totals().library_size.name == "n_counts"


def test_aggr_suffix_becomes_gem_group(tmp_path):
    genes = GENES.copy()
    wells = np.repeat(["1", "2"], N_CELLS // 2)
    genes.obs_names = genes.obs_names.str[:-1] + wells
    (tmp_path / "outs/count").mkdir(parents=True)
    save_cell_ranger_h5(genes, GUIDES, tmp_path / "outs/count/filtered_feature_bc_matrix.h5")
    assert list(open_data(tmp_path).obs["gem_group"]) == list(wells)
    assert "gem_group" not in open_data(save_cell_ranger_h5(GENES, GUIDES, tmp_path / "one.h5")).obs


def test_cell_ranger_h5_with_missing_dataset_is_rejected(tmp_path):
    with h5py.File(path := save_cell_ranger_h5(GENES, GUIDES, tmp_path / "matrix.h5"), "r+") as file:
        del file["matrix/features/feature_type"]
    with pytest.raises(InputError, match=r"matrix\.h5: cannot read it as Cell Ranger output.*feature_type"):
        open_data(path)
