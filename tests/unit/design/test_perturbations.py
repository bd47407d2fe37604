"""Sources of perturbation calls, controls and comparison pools."""

from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from permscreen.errors import InputError
from tests.unit.design.screens import (
    get_exposures,
    get_pair_rows,
    get_pool_cells,
    get_treated_cells,
    has_note,
    make_screen,
    plan_config,
    plan_screen,
    write_lines,
)

ONE_GENE = {"genes": "G0"}


def make_matrix_screen(cells, names):
    """Return a screen with a call matrix. Each of `cells` is a string of one-letter target names."""
    adata = make_screen(cells)
    adata.obsm["m"] = sparse.csr_matrix([[int(name in cell) for name in names] for cell in cells])
    adata.uns["names"] = np.array(list(names))
    return adata


MATRIX = {"matrix": "obsm/m", "names": "uns/names"}


def test_unlabeled_cells_are_excluded():
    result = plan_screen(make_screen(["NT", "", "nan", "None", "unassigned", None, "NA", "001", "NT"]))
    assert result.subsets[0].cells.tolist() == [0, 6, 7, 8]
    assert get_treated_cells(result) == {"001": [7], "NA": [6]}
    assert result.summary["cells_left_out"] == {"with no label": 5}


@pytest.mark.parametrize("control", [["NTC_1", "NTC_2"], "NTC_*", []])
def test_controls_match_by_list_glob_or_convention(control):
    result = plan_screen(make_screen(["NTC_1", "NTC_2", "A", "NTRK1"]), perturbations={"control": control})
    assert get_pool_cells(result) == [0, 1]
    assert get_treated_cells(result) == {"A": [2], "NTRK1": [3]}


def test_unlisted_control_name_is_reported():
    assert has_note(plan_screen(make_screen(["NT", "NT_2", "A"])), "Named like controls, but tested as targets: 'NT_2'")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"control": "nt"}, "no label is 'nt'. Did you mean 'NT'"),
        ({"column": "taget"}, "Did you mean 'target'"),
        ({"level": "guide"}, "needs the cells' guides"),
        ({"control": "None"}, "means a missing label"),
    ],
)
def test_invalid_options_are_rejected(keys, message):
    with pytest.raises(InputError, match=message):
        plan_screen(make_screen(), perturbations=keys)


def test_screen_without_controls_requires_compare_with_rest():
    adata = make_screen(["A", "B", "B", ""])
    with pytest.raises(InputError, match="No cell is a control"):
        plan_screen(adata, form={"column": "target"})
    assert get_pool_cells(plan_screen(adata, form={"column": "target", "compare_with": "rest"})) == [0, 1, 2]


@pytest.mark.parametrize(
    ("multiple", "expected"),
    [
        ("drop", {"A": [1, 5], "B": [2]}),
        ("each", {"A": [1, 3, 4, 5], "B": [2, 3, 4]}),
        ("combine", {"A": [1, 5], "B": [2], "A+B": [3, 4]}),
    ],
)
def test_multiple_sets_treatment_of_multi_target_cells(multiple, expected):
    adata = make_screen(["NT", "A", "B", "A+B", "B + A", "A+NT", "NT+NT"])
    result = plan_screen(adata, perturbations={"separator": "+", "multiple": multiple})
    assert get_treated_cells(result) == expected
    assert get_pool_cells(result) == [0, 6]


def test_combination_matches_in_any_order():
    options = {"separator": "+", "multiple": "combine"}
    assert get_treated_cells(plan_screen(make_screen(["NT", "A+B"]), perturbations=options, pairs=[["B+A", "G0"]])) == {
        "A+B": [1]
    }


def test_dual_guide_construct_is_combination():
    adata = make_screen(["NT", "A", "A+B"], construct=["n", "a", "ab"])
    result = plan_screen(adata, perturbations={"guide_column": "construct", "separator": "+", "multiple": "combine"})
    assert get_treated_cells(result) == {"A": [1], "A+B": [2], "B": []}


def test_guide_table_keeps_target_labels(tmp_path):
    table = write_lines(tmp_path, "g.csv", "guide,target,targeting", "a1,A,TRUE", "s1,safe,FALSE")
    result = plan_screen(make_screen(["safe", "A"]), form={"column": "target", "guide_table": table})
    assert get_treated_cells(result) == {"A": [1]}
    assert get_pool_cells(result) == [0]


def test_high_moi_matrix_keeps_cells_without_calls():
    result = plan_screen(make_matrix_screen(["A", "AB", "", "B"], "BAC"), form=MATRIX, pairs=ONE_GENE)
    assert get_treated_cells(result) == {"A": [0, 1], "B": [1, 3], "C": []}
    assert get_pool_cells(result) == [0, 1, 2, 3]
    assert get_pair_rows(result, "status") == [("tested",), ("tested",), ("no_cells",)]
    assert result.config.perturbations.moi == "high"


def test_stored_moi_applies_to_matrix():
    adata = make_matrix_screen(["A", "AB", "", "N", "AN"], "ABN")
    adata.uns["moi"] = "low"
    result = plan_screen(adata, form=MATRIX | {"control": "N"})
    assert get_treated_cells(result) == {"A": [0, 4], "B": []}
    assert get_pool_cells(result) == [3]


def test_invalid_matrix_is_rejected():
    adata = make_matrix_screen(["A", "B"], "AB")
    adata.uns["names"] = np.array(["A"])
    with pytest.raises(InputError, match=r"has 1 names, but obsm/m has 2 columns"):
        plan_screen(adata, form=MATRIX)
    adata.obsm["m"] *= 7
    with pytest.raises(InputError, match="or probabilities, but has 7"):
        plan_screen(adata, form=MATRIX)


@pytest.mark.parametrize(
    "header", ["guide,target", "grna_id,grna_target", "Guide ID,intended_target_name", "id,target_gene_name"]
)
def test_guide_table_is_many_to_many(tmp_path, header):
    table = write_lines(tmp_path, "g.csv", header, "n,NT", "a,A", "a,A", "ab,A", "ab,B", "b,B", "unused,C")
    adata = make_screen(["n", "a", "ab", "b", "a|ab", "a|b", "unlisted"])
    result = plan_screen(adata, perturbations={"guide_table": table, "separator": "|"})
    assert get_treated_cells(result) == {"A": [1, 2, 4], "B": [2, 3, 4], "C": [], "unlisted": [6]}
    assert [result.subsets[0].cells[indices].tolist() for indices in get_exposures(result)["A"].guides] == [
        [1, 4],
        [2, 4],
    ]
    assert result.summary["cells_left_out"] == {"with several targets": 1}
    assert has_note(result, "'unlisted'")


def test_feature_reference_skips_antibodies_and_ignored_targets(tmp_path):
    guides = [f"{row},CRISPR Guide Capture" for row in ("n,Non-Targeting", "a,A", "x,Ignore", "y,Ignore")]
    table = write_lines(tmp_path, "g.csv", "id,target_gene_name,feature_type", *guides, "CD3,,Antibody Capture")
    result = plan_screen(make_screen(["n", "a", "x", "y"]), form={"column": "target", "guide_table": table})
    assert get_pool_cells(result) == [0]
    assert get_treated_cells(result) == {"A": [1], "x": [2], "y": [3]}


def test_guide_table_without_matching_guides_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"It has 'x', and the data 'A'"):
        plan_screen(make_screen(), perturbations={"guide_table": write_lines(tmp_path, "g.csv", "guide,target", "x,X")})


@pytest.mark.parametrize(
    ("path", "guides", "target"),
    [
        ("guide_tables/igvf_guide_metadata_2025.tsv", ["non-targeting_01298_sg1", "AFF4_sg1"], "AFF4"),
        ("guide_tables/igvf_guide_metadata_2026.tsv", ["non-targeting_00642", "CD81#weak"], "ENSG00000110651"),
        ("cellranger_parts/a549_feature_reference.csv", ["Non-Targeting-5", "RAB1A-2"], "RAB1A"),
    ],
)
def test_published_guide_tables_are_read(shared, path, guides, target):
    result = plan_screen(make_screen(guides), form={"column": "target", "guide_table": shared / "data/formats" / path})
    assert get_pool_cells(result) == [0]
    assert {name: cells for name, cells in get_treated_cells(result).items() if cells} == {target: [1]}


def test_cell_ranger_calls_are_joined_by_barcode(tmp_path):
    header = "cell_barcode,num_features,feature_call,num_umis"
    calls = write_lines(tmp_path, "c.csv", header, "c3-1,2,a1|a2,5|9", "c0-1,1,nt|7,4", "c1-1,2,a1|b1,8|8")
    table = write_lines(
        tmp_path,
        "g.csv",
        "guide_id,intended_target_name,targeting",
        "nt|7,,FALSE",
        "a1,A,TRUE",
        "a2,A,TRUE",
        "b1,B,TRUE",
    )
    low = plan_screen(make_screen([""] * 4), form={"calls": calls, "guide_table": table, "moi": "low"})
    assert get_treated_cells(low) == {"A": [3], "B": []}
    assert get_pool_cells(low) == [0]
    high = plan_screen(make_screen([""] * 4), form={"calls": calls, "guide_table": table, "moi": "high"})
    assert get_treated_cells(high) == {"A": [1, 3], "B": [1]}
    assert get_pool_cells(high) == [0, 1, 2, 3]


def test_long_format_calls_give_targets(tmp_path):
    calls = write_lines(tmp_path, "c.csv", "cell,grna_id,grna_target", "c0,n1,NT", "c1,a1,A", "c1,a2,A", "c1,a2,A")
    assert get_treated_cells(plan_screen(make_screen([""] * 2), form={"calls": calls, "moi": "low"})) == {"A": [1]}


def test_assignment_layer_is_used_unless_method_is_set():
    import mudata

    genes = make_screen([""] * 3)
    var = pd.DataFrame({"intended_target_name": ["A", "non-targeting"]}, ["a", "n"])
    guides = ad.AnnData(np.array([[9, 0], [0, 9], [0, 9]]), genes.obs[[]], var)
    guides.layers["guide_assignment"] = np.array([[0, 1], [1, 0], [0, 1]])
    data = mudata.MuData({"gene": genes, "guide": guides})
    form = {"guides": "mod/guide", "moi": "low"}
    assert get_treated_cells(plan_screen(data, form=form)) == {"A": [1]}
    assert get_treated_cells(plan_screen(data, form=form | {"assignment": "threshold"})) == {"A": [0]}
    assert get_exposures(plan_screen(data, form=form | {"assignment": "threshold", "dose": "mod/guide"}))[
        "A"
    ].dose.tolist() == [9]


def test_guide_level_pairs_and_control_guide_pairs():
    adata = make_screen(["NT"] * 3 + ["A"] * 3, guide=["n1", "n2", "n2", "a1", "a2", "a2"])
    result = plan_screen(adata, perturbations={"guide_column": "guide", "level": "guide"}, pairs=ONE_GENE)
    assert get_pair_rows(result, "target", "guide") == [("A", "a1"), ("A", "a2")]
    assert get_treated_cells(result) == {"a1": [3], "a2": [4, 5]}
    result = plan_screen(adata, perturbations={"guide_column": "guide"}, pairs={"targets": "n*"})
    assert get_treated_cells(result) == {"n1": [0], "n2": [1, 2]}
    assert get_pool_cells(result) == [0, 1, 2]


def test_versus_and_dose_set_pools_and_exposures():
    labels = ["DMSO", "water", "A", "A", "B"]
    vehicle = ["", "", "DMSO", "DMSO", "water"]
    adata = make_screen(labels, vehicle=vehicle, dose=[np.nan, 0, 1, 10, 2])
    result = plan_screen(adata, form={"column": "target", "versus": "vehicle", "dose": "dose"})
    a, b = get_exposures(result).values()
    assert get_pool_cells(result, a.pool) == [0]
    assert get_pool_cells(result, b.pool) == [1]
    assert a.dose.tolist() == [1, 10]
    adata.obs["dose"] = [0, 0, np.nan, 1, 1]
    with pytest.raises(InputError, match=r"missing or infinite for treated cells.*'c2'"):
        plan_screen(adata, form={"column": "target", "versus": "vehicle", "dose": "dose"})
    adata.obs["vehicle"] = ["", "", "DMSO", "water", "water"]
    with pytest.raises(InputError, match="'A' name more than one control"):
        plan_screen(adata, form={"column": "target", "versus": "vehicle"})


def test_constant_dose_within_strata_has_no_information():
    adata = make_screen(["NT", "A", "B", "B", "C"], dose=[0, 0, 1, 2, 3], batch=list("ppqqq"))
    result = plan_screen(adata, perturbations={"dose": "dose"}, resampling={"strata": ["batch"]}, pairs=ONE_GENE)
    assert get_pair_rows(result, "status") == [("no_information",), ("tested",), ("no_information",)]


def test_missing_vehicle_in_level_has_no_information():
    labels = ["DMSO", "water", "A", "B", "DMSO", "A", "B"]
    adata = make_screen(
        labels, vehicle=[{"A": "DMSO", "B": "water"}.get(label) for label in labels], kind=list("xxxxyyy")
    )
    result = plan_screen(adata, form={"column": "target", "versus": "vehicle"}, by="kind", pairs=ONE_GENE)
    assert get_pair_rows(result, "kind", "status") == [("x", "tested")] * 2 + [("y", "tested"), ("y", "no_information")]
    analysis = result.subsets[1].analysis
    assert [analysis.count_comparison_samples(exposure) for exposure in analysis.exposures] == [1, 0]


def test_cell_filters_are_counted():
    adata = make_screen(["NT", "A"] * 4, kind=list("TTTTTTBT"), doublet=[False] * 7 + [True])
    adata.obs = adata.obs.assign(n_umis=[5, *[50] * 7], pct_counts_mt=[1, 30, *[1] * 6], score=[0, 0, np.nan, *[0] * 5])
    cells = {"keep": {"kind": "T"}, "drop": {"doublet": "true"}, "min_umis": 10, "max_mito": 0.2}
    result = plan_screen(adata, cells=cells | {"bounds": {"score": {"max": 1}}})
    assert result.subsets[0].cells.tolist() == [3, 4, 5]
    assert list(result.summary["cells_left_out"].values()) == [1] * 5
    with pytest.raises(InputError, match=r"No cell is left.*8 by cells.min_umis"):
        plan_screen(adata, cells={"min_umis": 99})
    with pytest.raises(InputError, match="'t' matches no value"):
        plan_screen(adata, cells={"keep": {"kind": "t"}})


@pytest.mark.parametrize("name", ["MT-CO1", "mt-Co1"])
def test_mitochondrial_prefix_is_case_insensitive(name):
    adata = make_screen(["NT", "A", "A"], var=pd.DataFrame(index=[name, "G"]))
    adata.X = np.array([[1, 9], [1, 9], [9, 1]])
    assert plan_screen(adata, cells={"max_mito": 0.5}).subsets[0].cells.tolist() == [0, 1]


def test_min_cells_sets_status():
    result = plan_screen(make_screen(["NT", "A", "A", "B"]), min_cells=2, pairs=ONE_GENE)
    assert get_pair_rows(result, "target", "status") == [("A", "tested"), ("B", "too_few_cells")]


@pytest.mark.parametrize("name", ["papalexi2021", "gasperini2019"])
def test_example_configs_plan_all_pairs(shared, name):
    root = Path(__file__).parents[3]
    if (root.parent / "shared").resolve() != shared.resolve():
        pytest.skip("the configs look for the data beside the checkout")
    result = plan_config(root / f"configs/{name}.yaml")
    assert result.summary["pairs_by_status"] == {"to_test": {"papalexi2021": 7259, "gasperini2019": 368}[name]}


@given(
    st.lists(st.text("ab| *[NT", max_size=5), min_size=1, max_size=8),
    st.sampled_from(["drop", "each", "combine"]),
    st.sampled_from(["NT", "*", "[", "a*", "[!a]"]),
)
def test_arbitrary_labels_give_consistent_cells_or_input_error(labels, multiple, control):
    labels = ["NT", "b", *labels]
    try:
        result = plan_screen(
            make_screen(labels), perturbations={"separator": "|", "multiple": multiple, "control": control}
        )
    except InputError:
        return
    for name, cells in get_treated_cells(result).items():
        assert all(set(name.split("|")) <= {part.strip() for part in labels[cell].split("|")} for cell in cells)
        assert not set(cells) & set(get_pool_cells(result))
