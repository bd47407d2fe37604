import fcntl
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import anndata as ad
import h5py
import mudata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from permscreen.errors import InputError
from permscreen.io import matrix, responses
from permscreen.io.matrix import StoredMatrix
from permscreen.io.store import Store
from permscreen.io.totals import find_dominant_genes
from simulation.files import (
    N_CELLS,
    SYMBOLS,
    make_noncanonical_csr,
    save_cell_ranger_h5,
    save_dataset,
    save_matrix_directory,
)
from tests.unit.io.datasets import COUNTS, GENES, GUIDES, make_anndata, open_data, read_responses

LAYOUTS = {
    "csr": sparse.csr_matrix,
    "csc": sparse.csc_matrix,
    "dense": np.asarray,
    "floats": lambda x: sparse.csr_matrix(x.astype(np.float32)),
    "untidy": lambda x: make_noncanonical_csr(sparse.csr_matrix(x)),
    "untidy csc": lambda x: make_noncanonical_csr(sparse.csr_matrix(x.T)).T,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("storage", ["h5ad", "zarr", "memory"])
def test_all_layouts_give_equal_columns_and_totals(tmp_path, monkeypatch, layout, storage):
    monkeypatch.setattr(matrix, "CHUNK_ENTRIES", 9_000)
    data = make_anndata(LAYOUTS[layout](COUNTS))
    dataset = (
        open_data(adata=data) if storage == "memory" else open_data(save_dataset(data, tmp_path / f"screen.{storage}"))
    )
    dataset = dataset.with_domain(responses.COUNTS)
    assert np.array_equal(read_responses(dataset), COUNTS)
    with ThreadPoolExecutor(2) as pool:
        assert np.array_equal(read_responses(dataset, [70, 3, 4], memory=1, map=pool.map), COUNTS[:, [70, 3, 4]])
    totals = dataset.get_totals()
    assert np.array_equal(totals.library_size, COUNTS.sum(axis=1))
    assert np.array_equal(totals.genes_detected, (COUNTS > 0).sum(axis=1))
    assert np.allclose(totals.mito_share, COUNTS[:, 3] / COUNTS.sum(axis=1))
    assert np.allclose(dataset.compute_response_means(), COUNTS.mean(axis=0))


@pytest.mark.parametrize("layout", ["csr", "csc", "dense"])
@pytest.mark.parametrize("value", [65_536, 2**40 + 1, -3, 0.1])
def test_values_outside_uint16_are_lossless(layout, value):
    x = COUNTS.astype(float)
    x[100, 7] = value
    assert np.array_equal(read_responses(open_data(adata=make_anndata(LAYOUTS[layout](x)))), x)


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_cell_count_above_uint16(layout):
    x = np.random.default_rng(0).poisson(0.5, (70_000, 2))
    assert np.array_equal(read_responses(open_data(adata=ad.AnnData(LAYOUTS[layout](x)))), x)


def test_offsets_above_int32(tmp_path):
    """HDF5 stores no chunk that was never written, so the file is tiny."""
    start = 2**31 + 5
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "shape": (2, 4)})
        group["indptr"] = [0, start, start + 2]
        for name, last in (("indices", [3, 1]), ("data", [7, 9])):
            group.create_dataset(name, (start + 2,), np.int32, chunks=(1024,))[start:] = last
    matrix = StoredMatrix(Store(tmp_path / "huge.h5"), "X")
    assert list(matrix.iter_spans(100)) == [range(1), range(1, 2)]
    assert matrix.read_block(range(1, 2)).toarray().tolist() == [[0, 9, 0, 7]]


def test_peak_memory_is_bounded_by_budget(tmp_path):
    x = sparse.csr_matrix(np.ones((20_000, 200), np.int32))
    dataset = open_data(save_dataset(ad.AnnData(x), tmp_path / "screen.h5ad"))
    read_responses(dataset, [0])
    tracemalloc.start()
    read = dataset.responses.load_columns(range(200), 4_000_000, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000 < x.data.nbytes
    assert (read[199] == 1).all()


def test_elements_equal_anndata_result(tmp_path):
    table = pd.DataFrame(
        {
            "text": pd.array(["NA", None, "é"], "string"),
            "level": pd.Categorical(["b", None, "a"], ["b", "a", "unused"], ordered=True),
            "numbered": pd.Categorical([3, 1, 3]),
            "whole": pd.array([1, None, 3], "Int64"),
            "flag": pd.array([True, None, False], "boolean"),
            "real": [0.5, np.nan, 2],
        },
        pd.Index(["x", "y", "z"], name="cell"),
    )
    with h5py.File(tmp_path / "parts.h5", "w") as file:
        ad.io.write_elem(file, "table", table)
        ad.io.write_elem(file, "uns", {"moi": "low", "names": np.array(["a", "b"]), "deep": {"n": 5}, "no": None})
        expected = ad.io.read_elem(file["table"]).astype({"text": "str"})
    store = Store(tmp_path / "parts.h5")
    pd.testing.assert_frame_equal(
        store.read_element("table"), expected, check_index_type=False, check_categorical=False
    )
    uns = store.read_element("uns")
    assert (uns["moi"], list(uns["names"]), uns["deep"], uns["no"]) == ("low", ["a", "b"], {"n": 5}, None)


@pytest.mark.parametrize("name", ["screen.h5mu", "matrix.h5"])
def test_hdf5_is_read_while_another_process_holds_lock(tmp_path, name):
    if name == "matrix.h5":
        path = save_cell_ranger_h5(GENES, GUIDES, tmp_path / name)
    else:
        path = save_dataset({"gene": GENES, "guide": GUIDES}, tmp_path / name)
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # The lock belongs to this descriptor, so HDF5's own would conflict.
        assert np.array_equal(read_responses(open_data(path)), COUNTS)


def test_normalized_values_are_rejected_with_layer_that_holds_counts(tmp_path):
    data = make_anndata(np.log1p(COUNTS))
    data.layers["umis"] = COUNTS.astype(np.float32)
    data.layers["scaled"] = -data.X
    data.raw = GENES[:, :5].copy()
    path = save_dataset(data, tmp_path / "screen.h5ad")
    with pytest.raises(InputError, match=r"Set `data\.layer: umis` or `data\.layer: raw`, which"):
        open_data(path).with_domain(responses.COUNTS)
    assert np.array_equal(read_responses(open_data(path, layer="umis")), COUNTS)
    assert np.array_equal(read_responses(open_data(path, layer="raw")), COUNTS[:, :5])
    with pytest.raises(InputError, match=r"no 'umi'.*Did you mean 'umis'"):
        open_data(path, layer="umi")


@pytest.mark.parametrize("layout", ["csr", "csc", "dense"])
def test_unsampled_value_above_one_is_rejected_on_load(monkeypatch, layout):
    monkeypatch.setattr("permscreen.io.matrix.SAMPLE_ENTRIES", 1)
    x = np.minimum(COUNTS, 1)
    x[100, 7] = 2
    dataset = open_data(adata=make_anndata(LAYOUTS[layout](x)))
    dataset = dataset.with_domain(responses.PROPORTIONS)
    with pytest.raises(InputError, match=r"has 2 for 'ENSG00000000007' in cell 101, .* from 0 to 1"):
        read_responses(dataset)


@pytest.mark.parametrize("layout", ["csr", "csc", "dense"])
@pytest.mark.parametrize("value", [0.5, -1, np.nan, np.inf])
def test_unsampled_non_count_is_rejected_on_load(monkeypatch, layout, value):
    monkeypatch.setattr("permscreen.io.matrix.SAMPLE_ENTRIES", 1)
    x = COUNTS.astype(float)
    x[100, 7] = value
    dataset = open_data(adata=make_anndata(LAYOUTS[layout](x)))
    dataset = dataset.with_domain(responses.COUNTS)
    with pytest.raises(InputError, match=f"has {value:g} for 'ENSG00000000007' in cell 101"):
        read_responses(dataset)


@pytest.mark.parametrize(("name", "value"), [("indices", N_CELLS), ("indices", -1), ("indptr", 10**6)])
@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_corrupt_matrix_is_rejected(tmp_path, layout, name, value):
    path = save_dataset(make_anndata(LAYOUTS[layout](COUNTS)), tmp_path / "screen.h5ad")
    with h5py.File(path, "r+") as file:
        file[f"X/{name}"][5] = value
    with pytest.raises(InputError, match="corrupt"):
        read_responses(open_data(path))


def test_unsupported_files_are_rejected(tmp_path):
    (tmp_path / "truncated.h5ad").write_bytes(save_dataset(GENES, tmp_path / "whole.h5ad").read_bytes()[:5000])
    (tmp_path / "screen.rds").touch()
    h5py.File(tmp_path / "other.h5", "w").close()
    causes = {
        "truncated.h5ad": "truncated",
        "screen.rds": "not a format",
        "other.h5": "neither",
        "no.h5ad": "not exist",
    }
    for name, cause in (causes | {".": "needs one matrix.mtx.gz"}).items():
        with pytest.raises(InputError, match=cause):
            open_data(tmp_path / name)


def test_limits_on_size_and_nesting(tmp_path):
    with h5py.File(tmp_path / "odd.h5", "w") as file:
        file.create_dataset("X", (10**9, 3), np.int8, chunks=True)
        file.create_group("obs").create_dataset("_index", (10**9,), "S16", chunks=True)
        file["obs"].attrs.update({"encoding-type": "dataframe", "encoding-version": "0.2.0", "_index": "_index"})
        file["obs"].attrs["column-order"] = []
        file.create_group("uns" + "/a" * 20)
    with pytest.raises(InputError, match="1 to 100,000,000 cells"):
        _ = StoredMatrix(Store(tmp_path / "odd.h5"), "X").shape
    with pytest.raises(InputError, match="limit is 100,000,000"):
        Store(tmp_path / "odd.h5").read_element("obs")
    with pytest.raises(InputError, match="nested over 16"):
        Store(tmp_path / "odd.h5").read_element("uns")


@pytest.mark.parametrize("in_memory", [False, True])
def test_modalities_are_aligned_by_barcode(tmp_path, in_memory):
    guides = GUIDES[np.arange(N_CELLS)[:9:-1]].copy()
    guides.obs["total_counts"] = 7
    guides.obs["batch"] = guides.obs_names.str[0]
    guides.uns["moi"] = ["High"]
    proteins = ad.AnnData(COUNTS[::-1, :2], GUIDES.obs[::-1].copy(), pd.DataFrame(index=["CD86", "PDL1"]))
    data = {"guide": guides, "rna": GENES.copy(), "adt": proteins}
    source = (
        {"adata": mudata.MuData(data)} if in_memory else {"expression": save_dataset(data, tmp_path / "screen.h5mu")}
    )
    dataset = open_data(**source, responses="mod/adt")
    umis = dataset.read_element("mod/guide").toarray()
    assert not umis[:10].any()
    assert np.array_equal(umis[10:], GUIDES.X[10:].toarray())
    assert list(dataset.obs["batch"][10:]) == list(GENES.obs_names.str[0][10:])
    assert (dataset.moi, list(dataset.var.index)) == ("high", ["CD86", "PDL1"])
    assert np.array_equal(read_responses(dataset), COUNTS[:, :2])
    assert np.array_equal(dataset.get_totals().library_size, COUNTS.sum(axis=1))  # and not the guides' total_counts


def test_scores_are_responses(tmp_path):
    data = GENES.copy()
    data.obs["s_score"] = COUNTS[:, 0] / 7
    data.obs["g2m_score"] = COUNTS[:, 1] / 7
    data.obs["gaps"] = np.nan
    data.obsm["pca"] = COUNTS[:, :2] / 7
    data.obsm["programs"] = data.obs[["s_score", "g2m_score"]]
    path = save_dataset(data, tmp_path / "screen.h5ad")
    for selection, first in (("*_score", "s_score"), ("obsm/programs", "s_score"), ("obsm/pca", "pca_1")):
        dataset = open_data(path, responses=selection)
        assert (dataset.var.index[0], dataset.is_assay_matrix) == (first, False)
        assert np.array_equal(read_responses(dataset), COUNTS[:, :2] / 7)
    for selection, cause in (("gaps", "missing for some cells"), ("s_scor", "Did you mean")):
        with pytest.raises(InputError, match=cause):
            open_data(path, responses=selection)
    assert set(open_data(path, responses="guide").var.index) == {f"guide={name}" for name in data.obs["guide"]}


@pytest.mark.parametrize("writer", [save_matrix_directory, save_cell_ranger_h5])
def test_cell_ranger_output_becomes_modalities(tmp_path, writer):
    dataset = open_data(writer(GENES, GUIDES, tmp_path / "matrix.h5"))
    assert np.array_equal(read_responses(dataset), COUNTS)
    assert np.array_equal(dataset.read_element("mod/guide").toarray(), GUIDES.X.toarray())
    assert list(dataset.var.index) == list(GENES.var_names)
    assert list(dataset.symbols) == SYMBOLS
    assert np.array_equal(dataset.get_totals().library_size, COUNTS.sum(axis=1))


def test_cell_ranger_features_may_be_in_any_order(tmp_path):
    path = save_cell_ranger_h5(GENES, GUIDES, tmp_path / "matrix.h5")
    with h5py.File(path, "r+") as file:
        file["matrix/features/feature_type"][1] = b"Antibody Capture"
    assert np.array_equal(read_responses(open_data(path)), np.delete(COUNTS, 1, axis=1))
    assert np.array_equal(read_responses(open_data(path, responses="mod/adt")), COUNTS[:, [1]])


@pytest.fixture(scope="module")
def lanes(tmp_path_factory):
    """Two lanes with the same barcodes."""
    directory = tmp_path_factory.mktemp("lanes")
    second = GENES[180:].copy()
    second.obs_names = GENES.obs_names[:180]
    second.X = second.X.tocsc()
    return {"A": save_dataset(GENES[:180], directory / "a.h5ad"), "B": save_dataset(second, directory / "b.h5ad")}


def test_lanes_are_stacked(lanes, tmp_path):
    dataset = open_data(lanes)
    assert np.array_equal(read_responses(dataset), COUNTS)
    assert np.array_equal(dataset.read_element("X").toarray(), COUNTS)
    assert list(dataset.obs["lane"]) == ["A"] * 180 + ["B"] * 180
    assert dataset.obs.index.is_unique
    with pytest.raises(InputError, match=r"differ in the features.*ENSG00000000000"):
        open_data(lanes | {"C": save_dataset(GENES[:, 1:], tmp_path / "c.h5ad")})


def test_lane_column_prefix_and_suffix_identify_cells(lanes):
    dataset = open_data(lanes)
    cell = GENES.obs_names[5]
    for table in (
        {"barcode": [cell, cell], "lane": ["B", "A"]},
        {"barcode": [f"B_{cell}", f"A_{cell}"]},
        {"barcode": [cell.replace("-1", "-2"), cell]},
    ):
        assert list(dataset.match_cells(pd.DataFrame(table), "calls").rows) == [185, 5]
    assert list(dataset.match_cells(pd.DataFrame({"barcode": [cell]}), "calls", lane="B").rows) == [185]
    with pytest.raises(InputError, match="add a `lane` column"):
        dataset.match_cells(pd.DataFrame({"barcode": [cell]}), "calls")


def test_cell_table_is_joined_by_name_with_or_without_suffix(tmp_path):
    table = pd.DataFrame({"well": "007", "number": range(N_CELLS), "Barcode": GENES.obs_names.str[:-2]})
    table[:0:-1].to_csv(tmp_path / "cells.csv", index=False)
    dataset = open_data(adata=GENES, cell_table=tmp_path / "cells.csv")
    assert list(dataset.obs["number"][1:]) == list(range(1, N_CELLS))
    assert dataset.obs.iloc[0][["well", "number"]].isna().all()
    assert dataset.obs["well"].iloc[1] == "007"
    assert dataset.notes == ("cells.csv has no row for 1 cells.",)
    assert list(GENES.obs) == ["target", "guide"]


def test_mismatched_cell_table_is_rejected(tmp_path):
    path = tmp_path / "cells.csv"
    cell = GENES.obs_names[0]
    path.write_text("cell,x\nfirst,1\nsecond,2\n")
    with pytest.raises(InputError, match=f"It has 'first', and the data '{cell}'"):
        open_data(adata=GENES, cell_table=path)
    path.write_text(f"cell,x\n{cell},1\n{cell},1\n{cell},2\n")
    with pytest.raises(InputError, match=r"line 4: .* another, different row"):
        open_data(adata=GENES, cell_table=path)


@pytest.mark.parametrize("genes_as_rows", [False, True])
def test_text_counts_in_either_orientation(tmp_path, genes_as_rows):
    counts = pd.DataFrame(COUNTS, GENES.obs_names, SYMBOLS)
    (counts.T if genes_as_rows else counts).to_csv(tmp_path / "counts.tsv.gz", sep="\t")
    dataset = open_data(tmp_path / "counts.tsv.gz")
    assert list(dataset.var.index) == SYMBOLS
    assert np.array_equal(read_responses(dataset), COUNTS)


def test_text_counts_skip_empty_rows_but_refuse_gaps(tmp_path):
    path = tmp_path / "counts.csv"
    path.write_text("My counts,,,\ncell,A,B,\n001,1,2,\n,,,\n002,3,4,\n\n")
    assert list(open_data(path).obs.index) == ["001", "002"]
    assert read_responses(open_data(path)).tolist() == [[1, 2], [3, 4]]
    path.write_text("cell,A,B\n001,1,2\n002,3,\n")
    with pytest.raises(InputError, match="line 3, column 'B': no count"):
        open_data(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [("A,B,gene\n1,2,x\n3,4,y\n", "first column, 'A', holds numbers"), ("gene,A\nx,1\n,2\n", "line 3: the row has no")],
)
def test_numeric_or_empty_row_names_are_rejected(tmp_path, text, message):
    (tmp_path / "counts.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        open_data(tmp_path / "counts.csv")


def test_compressed_dense_matrix_is_read_in_whole_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(matrix, "CHUNK_ENTRIES", 1_000)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("X", data=COUNTS, chunks=(100, 8), compression="gzip")
    x = StoredMatrix(Store(tmp_path / "x.h5"), "X")
    assert [rows.stop for rows in x.iter_spans(x.chunk_entries)] == [100, 200, 300, N_CELLS]
    assert [rows.stop for rows in x.iter_spans(x.chunk_entries * 5 // 2)] == [200, N_CELLS]
    assert np.array_equal(x.compute_column_sums(), COUNTS.sum(axis=0))


def test_text_columns_become_annotations(tmp_path):
    path = tmp_path / "counts.csv"
    path.write_text("id,gene_name,AAACCCAAACCC-1,TTTGGGTTTGGG-1\nE1,NA,1,2\nE2,MARCH1,3,4\n")
    assert (list(open_data(path).symbols), read_responses(open_data(path)).tolist()) == (
        ["NA", "MARCH1"],
        [[1, 3], [2, 4]],
    )
    path.write_text("A,target,cell\n1,x,01\n2,y,02\n")
    assert open_data(path).obs.to_dict() == {"target": {"01": "x", "02": "y"}}


def test_numeric_metadata_columns_are_not_genes(tmp_path):
    (path := tmp_path / "counts.csv").write_text("cell,target,Gem group,nCount_RNA,A\nx,001,1,900,3\ny,002,2,800,4\n")
    assert (list(open_data(path).var.index), read_responses(open_data(path)).tolist()) == (["A"], [[3], [4]])
    assert open_data(path).obs.to_dict("list") == {
        "target": ["001", "002"],
        "Gem group": [1, 2],
        "nCount_RNA": [900, 800],
    }


@pytest.mark.parametrize("key", ["expression", "table"])
def test_row_of_totals_is_rejected(tmp_path, key):
    (tmp_path / "t.csv").write_text("name,A,B\na,1,2\nb,3,4\nTotal,4,6\n")
    with pytest.raises(InputError, match="line 4: 'Total' is a row of totals"):
        open_data(**{key: tmp_path / "t.csv"})


def test_obs_totals_take_precedence():
    data = GENES[:, :3].copy()
    data.obs = data.obs.assign(nCount_RNA=9000, nFeature_RNA=2000, pct_counts_mt=0.5, mine=77)
    totals = open_data(adata=data).get_totals()
    assert (totals.library_size.iloc[0], totals.genes_detected.iloc[0], totals.mito_share.iloc[0]) == (
        9000,
        2000,
        0.005,
    )
    assert totals.measures_depth
    assert open_data(adata=data, library_size="mine").get_totals().library_size.iloc[0] == 77
    assert not open_data(adata=GENES[:, :3].copy()).get_totals().measures_depth


def test_library_size_excludes_dominant_gene():
    x = COUNTS.copy()
    x[:, 1] *= 100
    dataset = open_data(adata=make_anndata(x))
    assert np.array_equal(dataset.get_totals().library_size, x.sum(axis=1) - x[:, 1])
    assert np.array_equal(dataset.get_totals().total_counts, x.sum(axis=1))
    assert "'MARCH1'" in dataset.get_totals().library_size_notes[0]
    assert dataset.notes == ()
    assert list(find_dominant_genes(np.r_[np.full(10, 100.0), 5000], cell_count=1)) == [10]
