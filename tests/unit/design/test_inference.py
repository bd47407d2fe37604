"""Choices that planning makes from the content of the data: controls, MOI, table columns and excluded cells."""

import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from permscreen.design.perturbations.labels import is_control_name
from permscreen.errors import InputError
from tests.unit.design.screens import (
    get_pair_rows,
    get_pool_cells,
    get_treated_cells,
    has_note,
    make_screen,
    plan_screen,
    write_lines,
)

COLUMN = {"column": "target"}
MATRIX = {"matrix": "obsm/calls", "names": "uns/names"}
GENE_VAR = pd.DataFrame({"gene_ids": ["ENSG01", "ENSG02", "ENSG03"]}, ["JUN", "FOS", "CTRL"])


def make_matrix_screen(matrix, names):
    adata = make_screen([""] * len(matrix))
    adata.obsm["calls"] = sparse.csr_matrix(matrix)
    adata.uns["names"] = np.array(names)
    return adata


def write_calls(directory, header, lines):
    return write_lines(directory, "calls.csv", header, *(f"c{cell},{line}" for cell, line in enumerate(lines)))


@pytest.mark.parametrize(
    "label", ["NT_sg1", "sgNegCtrl3", "NTg12", "non-targeting|4", "Non_Targeting_Control_7", "sgNTC-2", "neg.ctrl"]
)
def test_control_names_match(label):
    assert is_control_name(label)


@pytest.mark.parametrize("label", ["NT5E", "NTRK1", "NTS", "pos_ctrl", "non-targeting--MYC", "ctrl+A", "NO_SITE"])
def test_target_names_are_not_control_names(label):
    assert not is_control_name(label)


def test_gene_ctrl_is_target_beside_non_targeting():
    result = plan_screen(make_screen(["non-targeting", "CTRL", "JUN"]), form=COLUMN)
    assert get_pool_cells(result) == [0]
    assert get_treated_cells(result) == {"CTRL": [1], "JUN": [2]}
    assert get_pool_cells(plan_screen(make_screen(["CTRL", "JUN"]), form=COLUMN)) == [0]


def test_one_vehicle_is_control_and_two_are_ambiguous():
    assert get_pool_cells(plan_screen(make_screen(["drug", "DMSO"]), form=COLUMN)) == [1]
    with pytest.raises(InputError, match=r"Set `perturbations\.control`.*'DMSO', 'PBS', 'drug'"):
        plan_screen(make_screen(["drug", "drug", "DMSO", "PBS"]), form=COLUMN)


@pytest.mark.parametrize("joined", ["non-targeting--JUN", "JUN+ctrl", "NTC_2;JUN", "JUN | non-targeting", "NT__JUN"])
@pytest.mark.parametrize("control", [[], ["non-targeting*"]])
def test_control_joined_to_target_counts_for_target(joined, control):
    adata = make_screen(["non-targeting", "JUN", joined], var=GENE_VAR)
    result = plan_screen(adata, form=COLUMN | {"control": control}, pairs=[[joined, "FOS"]])
    assert get_pool_cells(result) == [0]
    assert get_treated_cells(result) == {"JUN": [1, 2]}


@pytest.mark.parametrize("control", [[], ["non-targeting*"]])
def test_weakly_joined_label_is_not_control(control):
    result = plan_screen(make_screen(["non-targeting", "JUN", "non-targeting_JUN"]), form=COLUMN | {"control": control})
    assert get_pool_cells(result) == [0]


def test_joined_label_listed_as_control_still_plans():
    adata = make_screen(["non-targeting", "JUN", "non-targeting--JUN"])
    result = plan_screen(adata, form=COLUMN | {"control": ["non-targeting", "non-targeting--JUN"]})
    assert get_treated_cells(result) == {"JUN": [1, 2]}


def test_explicit_control_with_separator_is_kept():
    result = plan_screen(make_screen(["NT+IFNG", "JUN+IFNG"]), form=COLUMN | {"control": "NT+IFNG"})
    assert get_pool_cells(result) == [0]
    assert get_treated_cells(result) == {"JUN+IFNG": [1]}


def test_placeholder_cells_are_excluded_and_counted():
    labels = ["NT", "A", "Multiplet", "NEGATIVE", "*", "no_guide", "not assigned", "-"]
    result = plan_screen(make_screen(labels))
    assert get_treated_cells(result) == {"A": [1]}
    assert result.summary["cells_left_out"] == {"with a placeholder label": 6}
    assert len(get_treated_cells(plan_screen(make_screen(labels), perturbations={"placeholders": ["*"]}))) == 6


def test_placeholder_column_of_matrix_is_not_target():
    adata = make_matrix_screen(np.eye(3), ["NT", "A", "Doublet"])
    assert get_treated_cells(plan_screen(adata, form=MATRIX | {"moi": "low"})) == {"A": [1]}


def test_placeholder_named_as_control_is_kept():
    assert get_pool_cells(plan_screen(make_screen(["A", "negative"]), form=COLUMN | {"control": "negative"})) == [1]
    with pytest.raises(InputError, match="'negative', now excluded as placeholders"):
        plan_screen(make_screen(["A", "negative"]), form=COLUMN)


@pytest.mark.parametrize("unassigned_count", [0, 300])
def test_exclusive_labels_need_control(unassigned_count):
    matrix = np.vstack([np.eye(4, dtype=int)[np.arange(400) % 4], np.zeros((unassigned_count, 4), int)])
    adata = make_matrix_screen(matrix, ["A", "B", "C", "NO_SITE"])
    with pytest.raises(InputError, match=r"Set `perturbations\.control`.*'NO_SITE'"):
        plan_screen(adata, form=MATRIX)
    result = plan_screen(adata, form=MATRIX | {"control": "NO_SITE"})
    assert result.config.perturbations.moi == "low"
    assert len(get_pool_cells(result)) == 100


@pytest.mark.parametrize("rate", [0.02, 0.1, 0.4])
def test_independent_labels_are_high_moi(rate):
    adata = make_matrix_screen(np.random.default_rng(1).random((1500, 8)) < rate, list("ABCDEFGH"))
    assert plan_screen(adata, form=MATRIX).config.perturbations.moi == "high"


def test_two_targets_in_each_cell_are_ambiguous(tmp_path):
    calls = write_calls(tmp_path, "cell,guide", ["a1|a2", "b1|b2", "NT_1|NT_2"] * 10)
    with pytest.raises(InputError, match=r"exactly two targets.*perturbations\.moi"):
        plan_screen(make_screen([""] * 30), form={"calls": calls})


def test_control_without_cells_is_named(tmp_path):
    table = write_lines(tmp_path, "guides.csv", "guide,target", "a,A", "n,NT")
    with pytest.raises(InputError, match="give 'NT' no cells"):
        plan_screen(make_screen(["a", "a"]), form=COLUMN | {"guide_table": table})


def test_probabilities_are_thresholded():
    adata = make_matrix_screen(np.array([[0.99, 0.01], [0.6, 0.0], [0.3, 1.0], [0.8, 0.0]]), ["A", "NT"])
    assert get_treated_cells(plan_screen(adata, form=MATRIX | {"moi": "low"})) == {"A": [0, 3]}
    assert get_treated_cells(plan_screen(adata, form=MATRIX | {"moi": "low", "min_posterior": 0.5})) == {"A": [0, 1, 3]}


def test_cells_absent_from_guide_modality_are_excluded():
    genes = make_screen([""] * 6)
    guides = ad.AnnData(np.array([[9, 0], [0, 9], [0, 0]]), genes.obs[[]][:3], pd.DataFrame(index=["a", "b"]))
    form = {"guides": "mod/guide", "assignment": "threshold", "moi": "high"}
    result = plan_screen(mudata.MuData({"gene": genes, "guide": guides}), form=form)
    assert get_pool_cells(result) == [0, 1, 2]
    assert result.summary["cells_left_out"] == {"not measured for guides": 3}


@pytest.mark.parametrize(
    ("header", "lines", "expected"),
    [
        ("cell,perturbation,gRNA", ["1,NT_1", "1,a", "1,b"], {"a": [1], "b": [2]}),
        ("cell,guide,target", ["NT_1,0", "a,1", "b,1"], {"a": [1], "b": [2]}),
        ("cell,reads,construct", ["5,NT_1", "7,a", "9,b"], {"a": [1], "b": [2]}),
        ("cell,guide,locus", ["n,NT", "a,JUN", "b,JUN"], {"JUN": [1, 2]}),
        ("cell,guide,perturbation,hit", ["n,control,NT", "a,KO,JUN", "b,KO,FOS"], {"FOS": [2], "JUN": [1]}),
    ],
)
def test_call_columns_are_selected_by_content(tmp_path, header, lines, expected):
    result = plan_screen(make_screen([""] * 3, var=GENE_VAR), form={"calls": write_calls(tmp_path, header, lines)})
    assert get_treated_cells(result) == expected
    assert get_pool_cells(result) == [0]


def test_rows_with_false_call_flag_are_not_calls(tmp_path):
    calls = write_lines(tmp_path, "calls.csv", "cell,guide,assigned", "c0,NT,1", "c0,a,0", "c1,NT,0", "c1,a,1")
    result = plan_screen(make_screen([""] * 2), form={"calls": calls})
    assert get_treated_cells(result) == {"a": [1]}
    assert get_pool_cells(result) == [0]


def test_ambiguous_call_columns_are_rejected(tmp_path):
    calls = write_calls(tmp_path, "cell,left,right", ["NT,NT", "a,x", "a,y", "b,x"])
    with pytest.raises(InputError, match=r"calls_columns\.guide`.*'left'.*'right'"):
        plan_screen(make_screen([""] * 4), form={"calls": calls})
    result = plan_screen(make_screen([""] * 4), form={"calls": calls, "calls_columns": {"guide": "right"}})
    assert get_treated_cells(result) == {"x": [1, 3], "y": [2]}


@pytest.mark.parametrize(
    "lines",
    [
        ["id,name,target", "1,n,NT", "2,a,JUN", "3,b,FOS"],
        ["guide,target,gene", "n,ACGTACGTACGTACGTACGT,NT", "a,CCGTACGTACGTACGTACGT,JUN", "b,GCGTACGTACGTACGTACGT,FOS"],
        ["oligo,locus", "n,NT", "a,JUN", "b,FOS"],
    ],
)
def test_guide_table_columns_are_selected_by_content(tmp_path, lines):
    form = COLUMN | {"guide_table": write_lines(tmp_path, "guides.csv", *lines)}
    assert get_treated_cells(plan_screen(make_screen(["n", "a", "b"], var=GENE_VAR), form=form)) == {
        "FOS": [2],
        "JUN": [1],
    }


def test_elements_that_share_gene_stay_separate(tmp_path):
    table = write_lines(tmp_path, "guides.csv", "guide,target,gene", "n,NT,", "a,enh1,JUN", "b,enh2,JUN", "c,enh3,FOS")
    result = plan_screen(make_screen(["n", "a", "b", "c"], var=GENE_VAR), form=COLUMN | {"guide_table": table})
    assert get_treated_cells(result) == {"enh1": [1], "enh2": [2], "enh3": [3]}


def test_two_gene_columns_in_guide_table_are_rejected(tmp_path):
    table = write_lines(tmp_path, "guides.csv", "guide,up,down", "n,NT,NT", "a,JUN,FOS", "b,JUN,JUN", "c,FOS,JUN")
    adata = make_screen(["n", "a", "b", "c"], var=GENE_VAR)
    with pytest.raises(InputError, match=r"guide_table_columns\.target`.*'up'.*'down'"):
        plan_screen(adata, form=COLUMN | {"guide_table": table})
    result = plan_screen(adata, form=COLUMN | {"guide_table": table, "guide_table_columns": {"target": "up"}})
    assert get_treated_cells(result) == {"FOS": [3], "JUN": [1, 2]}


def test_target_gene_id_defines_targets_and_controls(tmp_path):
    lines = ["n1,Non-Targeting,", "n2,Non-Targeting,safe", "a,ENSG01,X", "b,ENSG02,X", "c,ENSG03,Y", "d,ENSG03,"]
    table = write_lines(tmp_path, "guides.csv", "id,target_gene_id,target_gene_name", *lines, "e,Ignore,Ignore")
    adata = make_screen(["n1", "n2", "a", "b", "c", "d", "e"], var=GENE_VAR)
    result = plan_screen(adata, form=COLUMN | {"guide_table": table})
    assert get_pool_cells(result) == [0, 1]
    assert get_treated_cells(result) == {"ENSG01": [2], "ENSG02": [3], "Y": [4, 5], "e": [6]}
    assert result.target_genes == {"ENSG01": "JUN", "ENSG02": "FOS", "Y": "CTRL"}


def test_pair_columns_are_selected_by_content():
    assert get_pair_rows(plan_screen(make_screen(), pairs=[{"readout": "G1", "element": "A"}])) == [("A", "G1")]
    with pytest.raises(InputError, match="map them with"):
        plan_screen(make_screen(["NT", "JUN", "FOS"], var=GENE_VAR), pairs=[{"first": "JUN", "second": "FOS"}])


def test_lift37_ids_match():
    assert get_pair_rows(plan_screen(make_screen(var=GENE_VAR), pairs=[["A", "ENSG02.5_2"]]), "status") == [("tested",)]


def test_combine_at_high_moi_is_rejected():
    with pytest.raises(InputError, match=r"`perturbations\.multiple: combine` has no effect at high MOI"):
        plan_screen(make_screen(), perturbations={"moi": "high", "multiple": "combine"})


@pytest.mark.parametrize(
    ("keys", "expected_note"),
    [
        ({"perturbations": {"moi": "high", "multiple": "drop"}}, "`perturbations.multiple` has no effect"),
        ({"perturbations": {"multiple": "each"}}, "`perturbations.multiple` has no effect"),
        ({"perturbations": {"separator": "+"}}, "`perturbations.separator` has no effect"),
        ({"perturbations": {"min_posterior": 0.5}}, "`perturbations.min_posterior` has no effect"),
        ({"perturbations": {"placeholders": "x"}}, "`perturbations.placeholders` has no effect"),
        ({"perturbations": {"calls_columns": {"guide": "x"}}}, "`perturbations.calls_columns` has no effect"),
        ({"pairs": {"columns": {"gene": "x"}}}, "`pairs.columns` has no effect"),
        ({"pairs": {"inline": [["A", "G0"]], "genes": ["G0", "G9"]}}, "`pairs.genes` only filters"),
        ({"pairs": {"inline": [["A", "G0"]], "targets": ["A", "B"]}}, "`pairs.targets` only filters"),
    ],
)
def test_unused_keys_are_reported(keys, expected_note):
    assert has_note(plan_screen(make_screen(), **keys), expected_note)
    assert not has_note(plan_screen(make_screen()), expected_note)
