"""Feature types, modalities, barcode matching and empty droplets."""

import dataclasses

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from permscreen.errors import InputError
from permscreen.io import matrix, responses
from permscreen.io.totals import find_empty_droplets
from simulation.files import N_CELLS, SYMBOLS, save_dataset
from tests.unit.io.datasets import COUNTS, GENES, GUIDE_UMIS, GUIDES, make_anndata, open_data, read_responses


def make_mixed_anndata(layout=sparse.csr_matrix, types=("Gene Expression", "CRISPR Guide Capture")):
    """Return one AnnData with the guides inserted among the genes."""
    var = pd.concat([GENES.var.assign(feature_types=types[0]), GUIDES.var.assign(feature_types=types[1], symbol="")])
    order = np.r_[80:84, 0:40, 84:88, 40:80]
    return ad.AnnData(layout(np.hstack([COUNTS, GUIDE_UMIS])[:, order]), GENES.obs.copy(), var.iloc[order])


@pytest.mark.parametrize("layout", [sparse.csr_matrix, sparse.csc_matrix, np.asarray])
@pytest.mark.parametrize("storage", ["h5ad", "memory"])
def test_guides_among_features_become_modality(tmp_path, monkeypatch, layout, storage):
    monkeypatch.setattr(matrix, "CHUNK_ENTRIES", 9_000)
    data = make_mixed_anndata(layout)
    data.uns["moi"] = "low"
    data.obsm["scores"] = COUNTS[:, :2]
    dataset = open_data(adata=data) if storage == "memory" else open_data(save_dataset(data, tmp_path / "screen.h5ad"))
    assert (list(dataset.symbols), dataset.moi) == (SYMBOLS, "low")
    assert np.array_equal(read_responses(dataset), COUNTS)
    assert np.array_equal(read_responses(dataset, [39, 40, 79]), COUNTS[:, [39, 40, 79]])
    assert np.array_equal(dataset.get_totals().total_counts, COUNTS.sum(axis=1))
    assert np.array_equal(dataset.read_element("mod/guide").toarray(), GUIDE_UMIS)
    assert np.array_equal(dataset.read_element("obsm/scores"), COUNTS[:, :2])
    assert list(dataset.read_features("mod/guide")["target"]) == list(GUIDES.var["target"])


@pytest.mark.parametrize("layer", ["counts", "raw"])
def test_guide_umis_come_from_selected_layer(tmp_path, layer):
    data = make_mixed_anndata(types=("protein_coding", "gRNA"))
    data.layers["counts"] = data.X
    data.raw = data.copy()
    data.X = data.X.log1p()
    path = save_dataset(data, tmp_path / "screen.h5ad")
    dataset = open_data(path, layer=layer)
    assert np.array_equal(read_responses(dataset), COUNTS)
    assert np.array_equal(dataset.read_element("mod/guide").toarray(), GUIDE_UMIS)
    with pytest.raises(InputError, match=f"data.layer: {layer}"):
        open_data(path).with_domain(responses.COUNTS)


def test_guides_among_features_of_modality(tmp_path):
    dataset = open_data(save_dataset({"rna": make_mixed_anndata()}, tmp_path / "screen.h5mu"))
    assert np.array_equal(read_responses(dataset), COUNTS)
    assert np.array_equal(dataset.read_element("mod/guide").toarray(), GUIDE_UMIS)


def test_modality_without_x_uses_its_only_count_layer(tmp_path):
    genes = ad.AnnData(None, GENES.obs, GENES.var, layers={"spliced": COUNTS, "scaled": COUNTS / 7})
    assert np.array_equal(read_responses(open_data(save_dataset({"rna": genes}, tmp_path / "one.h5mu"))), COUNTS)
    genes.layers["unspliced"] = COUNTS
    with pytest.raises(InputError, match=r"has no X\. Set data\.layer to one of 'spliced', 'unspliced'"):
        open_data(save_dataset({"rna": genes}, tmp_path / "two.h5mu"))


def test_unrelated_modality_is_error_only_if_used(tmp_path):
    samples = ad.AnnData(np.ones((2, 3)), pd.DataFrame({"condition": ["a", "b"]}, ["sample1", "sample2"]))
    dataset = open_data(save_dataset({"rna": GENES, "coda": samples}, tmp_path / "screen.h5mu"))
    assert "condition" not in dataset.obs
    assert "'coda'" in dataset.notes[0]
    with pytest.raises(InputError, match=r"'sample1'.*do not match"):
        dataset.read_element("mod/coda")


def test_cells_absent_from_modality_are_unmeasured(tmp_path):
    dataset = open_data(save_dataset({"rna": GENES, "guide": GUIDES[:9:-1]}, tmp_path / "screen.h5mu"))
    assert np.array_equal(dataset.find_measured_cells("mod/guide"), np.arange(N_CELLS) >= 10)
    assert dataset.find_measured_cells("X").all()


def test_dataset_is_immutable():
    dataset = open_data(adata=GENES)
    assert dataset.with_domain(responses.COUNTS).responses.domain == responses.COUNTS
    assert dataset.responses.domain == responses.FINITE_NUMBERS
    with pytest.raises(dataclasses.FrozenInstanceError):
        dataset.expression_path = "raw/X"


def test_barcode_column_is_found_by_content():
    table = pd.DataFrame({"index": ["1", "2"], "guide": "g1", "CB": GENES.obs_names[[7, 3]]})
    dataset = open_data(adata=GENES)
    match = dataset.match_cells(table, "calls")
    assert (list(match.rows), match.column) == ([7, 3], "CB")
    with pytest.raises(InputError, match="'CB', 'partner' all name cells"):
        dataset.match_cells(table.assign(partner=GENES.obs_names[:2]), "calls")


def test_flag_column_does_not_match_cells_named_by_numbers():
    table = pd.DataFrame({"barcode": GENES.obs_names, "is_called": "1"})
    with pytest.raises(InputError, match="name one of the data's"):
        open_data(adata=ad.AnnData(COUNTS)).match_cells(table, "calls")


@pytest.mark.filterwarnings("ignore:Observation names")
@pytest.mark.parametrize("name_format", ["{barcode}", "{lane}_{barcode}", "{barcode}-{lane}"])
@pytest.mark.parametrize(("obs_column", "table_column"), [("lane", "lane"), ("library", "channel")])
def test_repeated_barcodes_in_one_file_are_joined_with_lane(name_format, obs_column, table_column):
    barcodes = np.tile(GENES.obs_names[: N_CELLS // 2], 2)
    lanes = np.repeat(["L1", "L2"], N_CELLS // 2)
    names = [name_format.format(barcode=barcode, lane=lane) for barcode, lane in zip(barcodes, lanes, strict=True)]
    dataset = open_data(adata=ad.AnnData(COUNTS, pd.DataFrame({obs_column: lanes}, names)))
    table = pd.DataFrame({"cell": barcodes, table_column: lanes, "guide": "g1"})[::-1]
    assert np.array_equal(dataset.match_cells(table, "calls").rows, np.arange(N_CELLS)[::-1])


def test_rows_of_another_lane_do_not_match_single_lane_file():
    data = GENES.copy()
    data.obs["lane"] = "L1"
    table = pd.DataFrame({"cell": GENES.obs_names[[0, 0, 1]], "lane": ["L2", "L1", "L1"]})
    assert list(open_data(adata=data).match_cells(table, "calls").rows) == [-1, 0, 1]


def test_empty_droplets_are_flagged_only_in_unfiltered_matrix():
    ambient = np.random.default_rng(0).poisson(0.02, (N_CELLS // 2, COUNTS.shape[1]))
    dataset = open_data(adata=make_anndata(np.vstack([COUNTS[: N_CELLS // 2], ambient])))
    assert np.array_equal(dataset.empty_droplets, np.arange(N_CELLS) >= N_CELLS // 2)
    assert not open_data(adata=GENES).empty_droplets.any()


def test_ambient_plateau_is_empty_and_shallow_cells_are_not():
    rng = np.random.default_rng(0)
    cells = rng.lognormal(np.log(15_000), 0.4, 5_000)
    totals = np.r_[cells, rng.lognormal(np.log(200), 0.4, 60_000), rng.poisson(2, 500_000)]
    assert np.array_equal(find_empty_droplets(totals), np.arange(len(totals)) >= len(cells))
    assert not find_empty_droplets(np.r_[cells, cells / 30, np.zeros(10)]).any()
