"""Degenerate and invalid screens: each gives the correct table, or an error that names the cause and the fix."""

import json

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import sparse

import permscreen
from simulation.files import N_CELLS, save_dataset, simulate_genes_and_guides
from tests.cli.commands import invoke_cli

GENES, GUIDES = simulate_genes_and_guides()
TARGET = GENES.obs["target"].to_numpy(object)
IS_TREATED = TARGET == "001"
IS_CONTROL = TARGET == "non-targeting"
BATCH = np.random.default_rng(0).choice(["a", "b"], N_CELLS)
CONFIG = {
    "data": {"expression": "screen.h5ad"},
    "perturbations": {"column": "target", "control": "non-targeting"},
    "pairs": [["001", "GENE5"], ["STAT1", "STAT1"], ["MARCH1", "NA"]],
    "improvement": {"pairs": "none"},
    "report": False,
}


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_screen(gene5=None, **columns):
    """Return the screen with `gene5` applied to the counts of GENE5, and `columns` added to obs."""
    x = GENES.X.toarray()
    x[:, 5] = x[:, 5] if gene5 is None else gene5(x[:, 5])
    return ad.AnnData(sparse.csr_matrix(x), GENES.obs.assign(**columns), GENES.var.copy())


def compute_results(adata, **keys):
    return permscreen.run(CONFIG | keys, adata, jobs=1)["results"]


def compute_first_row(data, **keys):
    """Return the row of the target 001 and GENE5."""
    return compute_results(data, **keys).iloc[0]


def read_record(tmp_path):
    return json.loads((tmp_path / "results/run.json").read_text())


def is_finite(row):
    return np.isfinite(row[["statistic", "p_value", "log2_fold_change", "standard_error"]].astype(float)).all()


def test_gene_with_zero_treated_counts_is_hit_with_finite_fold_change():
    row = compute_first_row(make_screen(lambda y: y * ~IS_TREATED))
    assert (row["significant"], is_finite(row), row["log2_fold_change"] < -4) == (True, True, True)


def test_gene_with_zero_control_counts_is_hit():
    row = compute_first_row(make_screen(lambda y: y * IS_TREATED))
    assert (row["significant"], is_finite(row), row["log2_fold_change"] > 4) == (True, True, True)


@pytest.mark.parametrize("count", [5_000, 2**31 - 1])
def test_one_huge_count_makes_no_hit(count):
    data = make_screen(
        lambda y: np.where(np.arange(N_CELLS) == IS_TREATED.argmax(), count, y), n_umis=GENES.X.sum(1).A1
    )
    row = compute_first_row(data)
    assert is_finite(row)
    assert row["p_value"] > 0.05


def test_all_zero_batch_does_not_change_effect():
    data = make_screen(lambda y: np.where(BATCH == "a", 0, y * (1 + 2 * IS_TREATED)), batch=BATCH)
    row = compute_first_row(data)
    restricted = compute_first_row(data, cells={"keep": {"batch": "b"}})
    assert row["significant"]
    assert row["log2_fold_change"] == pytest.approx(restricted["log2_fold_change"], abs=0.05)


@pytest.mark.parametrize("null_fit", ["auto", "pair"])
@pytest.mark.parametrize("within", ["constant", "collinear"])
def test_covariate_may_be_redundant_within_one_pairs_cells(within, null_fit):
    x, other = np.random.default_rng(1).normal(size=(2, N_CELLS))
    data = make_screen(x=x, w=np.where(IS_TREATED | IS_CONTROL, 2 * x if within == "collinear" else 1.0, other))
    row, expected = (
        compute_first_row(data, covariates=terms, test={"null_fit": null_fit}) for terms in (["x", "w"], ["x"])
    )
    assert is_finite(row)
    assert row["statistic"] == pytest.approx(expected["statistic"], abs=0.01 if null_fit == "pair" else 0.1)
    assert row["log2_fold_change"] == pytest.approx(expected["log2_fold_change"], abs=0.01)


def test_redundant_covariates_and_unused_categories_change_nothing(tmp_path):
    x = np.random.default_rng(1).normal(size=N_CELLS)
    data = make_screen(x=x, twice=2 * x, same=3.5, batch=pd.Categorical(["b"] * N_CELLS, ["a", "b", "c"]))
    expected = compute_results(data, covariates=["x"])
    pd.testing.assert_frame_equal(compute_results(data, covariates=["batch", "x", "twice", "same"]), expected)
    assert any("collinear" in note and "'twice', 'same'" in note for note in read_record(tmp_path)["notes"])


def test_cells_in_batch_without_controls_make_no_hit():
    is_separated = IS_TREATED & (BATCH == "a")
    partly = compute_first_row(
        make_screen(lambda y: y * (1 + 9 * is_separated), batch=np.where(is_separated, "own", "shared"))
    )
    assert (partly["status"], partly["significant"]) == ("tested", False)
    wholly = make_screen(lambda y: y * (1 + 9 * IS_TREATED), batch=np.where(IS_TREATED, "own", "shared"))
    assert (
        compute_first_row(wholly, perturbations=CONFIG["perturbations"] | {"unit": "cell"})["status"]
        == "no_information"
    )


def test_unlabeled_cells_are_excluded(tmp_path):
    labels = np.r_[np.array(["", "nan", "None", "unassigned", None, np.nan] * 5, object), TARGET[30:]]
    data = make_screen(target=labels, n_umis=GENES.X.sum(1).A1)
    absent = compute_results(data[30:].copy(), covariates=["log(n_umis)"])
    pd.testing.assert_frame_equal(compute_results(data, covariates=["log(n_umis)"]), absent)
    assert read_record(tmp_path)["design"]["cells_left_out"] == {"with no label": 30}


def test_library_size_comes_from_all_genes_whichever_are_tested():
    restricted = compute_first_row(make_screen(), pairs=[["001", "GENE5"]])
    among_all = compute_results(make_screen(), pairs="all").iloc[5]
    assert (restricted["response"], restricted["statistic"]) == (among_all["response_name"], among_all["statistic"])


def test_pairs_that_are_repeated_or_unknown_do_not_count_in_bh(tmp_path):
    expected = compute_results(make_screen())
    extra_pairs = [["STAT1", GENES.var_names[2]], ["001", "GENE5"], ["GONE", "NA"], ["001", "GONE"]]
    actual = compute_results(make_screen(), pairs=CONFIG["pairs"] + extra_pairs)
    assert list(actual["q_value"][:3]) == list(expected["q_value"])
    assert list(actual["status"][3:]) == ["unknown_target", "unknown_response"]
    assert read_record(tmp_path)["counts"]["status"] == {"tested": 3, "unknown_target": 1, "unknown_response": 1}


def test_guides_with_no_umis_or_no_cells_get_status_and_one_control_guide_is_enough(tmp_path):
    guides = GUIDES[:, :7].copy()
    guides.X = sparse.csr_matrix(np.minimum(guides.X.toarray(), [0, 1, *[999] * 5]))
    data = {"expression": save_dataset({"gene": make_screen(), "guide": guides}, tmp_path / "screen.h5mu")}
    section = {"guides": "mod/guide", "moi": "low", "level": "guide"}
    actual = compute_results(None, data=data, perturbations=section).set_index("guide")
    assert list(actual.loc[["001_g1", "001_g2"], "status"]) == ["no_cells"] * 2
    assert actual.loc[["STAT1_g1", "STAT1_g2"], "significant"].all()


def test_run_with_only_zero_genes_is_rejected():
    with pytest.raises(permscreen.InputError, match=r"No pair can be tested.*too_few_counts"):
        compute_results(make_screen(np.zeros_like), pairs=[["001", "GENE5"]])


def test_python_api_reads_open_file_and_closes_its_handles(tmp_path):
    backed = ad.read_h5ad(save_dataset(make_screen(), tmp_path / "screen.h5ad"), backed="r")
    assert compute_first_row(None)["status"] == "tested"
    backed.file.close()
    before = len(h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE))
    with pytest.raises(permscreen.InputError) as error:
        compute_results(None, covariates=["gone"])
    assert (len(h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE)), "gone" in str(error.value)) == (before, True)


@pytest.fixture(scope="module")
def output_root(tmp_path_factory):
    """The directory of a finished run, whose data has invalid columns that the config does not use."""
    directory = tmp_path_factory.mktemp("finished")
    is_invalid = np.arange(N_CELLS) == 7
    data = make_screen(
        batch=BATCH, gap=np.where(is_invalid, np.nan, 0.5), huge=np.where(is_invalid, np.inf, 0.5), zero=1 - is_invalid
    )
    data.layers["counts"] = data.X.copy()
    data.layers["lognorm"] = data.X.log1p()
    save_dataset(data, directory / "screen.h5ad")
    (directory / "config.yaml").write_text(yaml.safe_dump(CONFIG))
    invoke_cli("run", directory / "config.yaml", "--jobs", 1)
    return directory


@pytest.mark.parametrize("command", ["run", "check"])
@pytest.mark.parametrize(
    ("setting", "phrases"),
    [
        ("data.expression=gone.h5ad", ["gone.h5ad does not exist", "Check the path"]),
        ("pairs=gone.csv", ["gone.csv does not exist", "Check the path"]),
        ("data.layer=count", ["data.layer", "Did you mean 'counts'", "Found: 'X', 'counts', 'lognorm'"]),
        ("perturbations.column=targt", ["perturbations.column", "Did you mean 'target'", "'guide', 'batch'"]),
        ("perturbations.control=NT", ["no label is 'NT'", "'001', 'MARCH1', 'STAT1', 'non-targeting'"]),
        ("covariates=[bacth]", ["covariates", "Did you mean 'batch'"]),
        ("data.layer=lognorm", ["does not hold counts", "`data.layer: counts`"]),
        ("covariates=[gap]", ["'gap' is missing", GENES.obs_names[7], "Fill it in"]),
        ("covariates=[huge]", ["'huge' is infinite", GENES.obs_names[7], "cells.bounds"]),
        ("covariates=[log(zero)]", ["log of zero", GENES.obs_names[7], "log1p(zero)"]),
        ("pairs=[[GONE, NA]]", ["No pair can be tested: 1 unknown_target", "the data '001'"]),
        ("min_cells=1000", ["No pair can be tested", "Lower `min_cells`"]),
    ],
)
def test_invalid_input_reports_cause_and_preserves_results(output_root, command, setting, phrases):
    def read_outputs():
        return {path.name: path.read_bytes() for path in (output_root / "results").iterdir() if path.is_file()}

    before = read_outputs()
    message = invoke_cli(command, output_root / "config.yaml", "--jobs", 1, "--set", setting, status=2)
    assert [phrase for phrase in phrases if phrase not in message] == []
    assert read_outputs() == before
