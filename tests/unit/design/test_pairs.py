"""Selection of pairs: products, lists, positive controls and cis pairs."""

from fnmatch import fnmatchcase

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from permscreen.design.names import match_pattern
from permscreen.errors import InputError
from tests.unit.design.screens import get_pair_rows, has_note, make_screen, plan_screen, write_lines

VAR = pd.DataFrame({"symbol": ["A", "NA", "TWIN", "TWIN"]}, ["ENSG01", "ENSG02.7", "ENSG03", "ENSG04"])


def test_all_pairs_are_product_of_targets_and_genes():
    result = plan_screen(make_screen())
    assert get_pair_rows(result) == [(target, gene) for target in "AB" for gene in ("G0", "G1", "G2")]
    assert result.pairs.exposure_index.tolist() == [0, 0, 0, 1, 1, 1]
    assert result.pairs.response_index.tolist() == [0, 1, 2] * 2


def test_listed_pairs_keep_order_names_and_columns(tmp_path):
    lines = [
        "B,NA,007,x",
        "A,ENSG02,,x",
        "B,ENSG02.7,again,x",
        "C,A,,x",
        "A,TWIN,,x",
        "A,GONE,,x",
        "A,GONE,,x",
        "A,LOST,,x",
    ]
    result = plan_screen(make_screen(var=VAR), pairs=write_lines(tmp_path, "p.csv", "target,gene,note,p_value", *lines))
    assert get_pair_rows(result, "target", "response", "status") == [
        ("B", "NA", "tested"),
        ("A", "ENSG02", "tested"),
        ("C", "A", "unknown_target"),
        ("A", "TWIN", "ambiguous_response"),
        ("A", "GONE", "unknown_response"),
        ("A", "LOST", "unknown_response"),
    ]
    assert result.pairs.response_index.tolist() == [1, 1, 0, -1, -1, -1]
    assert get_pair_rows(result, "response_name", "note", "p_value")[0] == ("NA", "007", "x")
    assert has_note(result, "2 pairs of p.csv are listed twice")
    assert result.input_paths == (tmp_path / "p.csv",)


def test_ids_match_genes_indexed_by_symbol():
    var = pd.DataFrame({"gene_ids": ["ENSG01", "ENSG02"]}, ["B", "A"])
    result = plan_screen(make_screen(var=var), pairs=[["ENSG02", "ENSG01"]])
    assert get_pair_rows(result, "status") == [("tested",)]
    assert result.pairs.response_index.tolist() == [0]
    assert result.subsets[0].analysis.exposures[0].name == "A"


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("grna_target,response_id", {}),
        ("Target;Gene Name", {}),
        ("drug,readout", {"target": "drug", "gene": "readout"}),
    ],
)
def test_pair_columns_match_by_name(tmp_path, header, columns):
    path = write_lines(tmp_path, "p.csv", header, "A;G1" if ";" in header else "A,G1")
    assert get_pair_rows(plan_screen(make_screen(), pairs={"file": path, "columns": columns})) == [("A", "G1")]


def test_stored_pairs_may_name_guides():
    adata = make_screen(["NT", "A", "A"], guide=["n", "a1", "a2"])
    adata.uns["pairs"] = {
        "guide_id": ["a2", "a9", "n"],
        "gene_name": ["G0"] * 3,
        "pair_type": ["cis", "Cis.", "Negative control"],
    }
    result = plan_screen(adata, perturbations={"guide_column": "guide"}, pairs="uns/pairs")
    expected = [("A", "a2", "tested"), ("a9", "a9", "unknown_target"), ("NT", "n", "no_information")]
    assert get_pair_rows(result, "target", "guide", "status") == expected
    assert result.pairs.fdr_group.tolist() == [0, 0, 1]
    assert get_pair_rows(result, "pair_type") == [("cis",), ("cis",), ("negative_control",)]
    with pytest.raises(InputError, match="asks for tests per guide"):
        plan_screen(adata, pairs="uns/pairs")


def test_targets_genes_and_min_mean_filter_pairs(tmp_path):
    adata = make_screen()
    adata.X[:, 1] = 0
    assert get_pair_rows(plan_screen(adata, pairs={"targets": ["B"], "genes": "G*", "min_mean": 0.5})) == [
        ("B", "G0"),
        ("B", "G2"),
    ]
    for lines in (["G2", "G0"], ["Exported today", "gene", "G2", "G0"], ["rank,gene", "1,G2", "2,G0"]):
        assert get_pair_rows(
            plan_screen(adata, pairs={"targets": "A", "genes": write_lines(tmp_path, "g.txt", *lines)})
        ) == [
            ("A", "G2"),
            ("A", "G0"),
        ]
    assert get_pair_rows(plan_screen(adata, pairs={"inline": [["A", "G0"], ["A", "G1"]], "min_mean": 0.5})) == [
        ("A", "G0")
    ]


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([["X", "G0"]], "1 unknown_target. The pairs name 'X', and the data 'A'"),
        ([["A", "ENSG1"]], "1 unknown_response. The pairs name 'ENSG1', and the data 'G0'"),
        ([["A", "G0"], ["A", ""]], "row 2: a pair needs a target and a gene"),
        ([{"a": "X", "b": "Y"}], "needs the columns `target` and `gene`"),
        ([], "at least 1 item"),
        ({"genes": "X*"}, "matches nothing"),
        ({"min_mean": 99}, "no pair is asked for"),
        ({"cis": {}}, "needs the targets' positions"),
    ],
)
def test_invalid_pairs_are_rejected(pairs, message):
    with pytest.raises(InputError, match=message):
        plan_screen(make_screen(), pairs=pairs)


def test_positive_controls_form_separate_fdr_group(tmp_path):
    adata = make_screen(var=VAR)
    pairs = [["A", "A"], ["B", "A"]]
    by_own_gene = plan_screen(adata, pairs=pairs, positive_controls="own_gene")
    assert get_pair_rows(by_own_gene, "target", "pair_type") == [("A", "positive_control"), ("B", "discovery")]
    assert len(set(by_own_gene.pairs.fdr_group)) == 2
    assert by_own_gene.target_genes == {"A": "A"}
    listed = plan_screen(
        adata, pairs=pairs, positive_controls=write_lines(tmp_path, "p.csv", "target,gene", "B,NA", "A,ENSG01")
    )
    assert get_pair_rows(listed, "response", "pair_type")[1:] == [("A", "discovery"), ("NA", "positive_control")]
    with pytest.raises(InputError, match="no target is named after a gene"):
        plan_screen(make_screen(), positive_controls="own_gene")


def test_by_levels_share_one_fdr_group():
    result = plan_screen(
        make_screen(["NT", "A", "NT", "A", "NT", "B", "A"], kind=[*"yyxxxx", None]), by="kind", pairs={"genes": "G0"}
    )
    assert [part.cells.tolist() for part in result.subsets] == [[2, 3, 4, 5], [0, 1]]
    assert get_pair_rows(result, "kind", "target", "status")[1:] == [
        ("x", "B", "tested"),
        ("y", "A", "tested"),
        ("y", "B", "no_cells"),
    ]
    assert result.pairs.subset_index.tolist() == [0, 0, 1, 1]
    assert set(result.pairs.fdr_group) == {0}


def test_small_level_does_not_stop_other_levels():
    kind = np.where(np.isin(np.arange(60), [0, 40]), "rare", "usual")
    result = plan_screen(make_screen(kind=kind), by="kind", pairs=[["A", "G0"]])
    assert get_pair_rows(result, "kind", "status") == [("rare", "too_few_cells"), ("usual", "tested")]
    assert has_note(result, "1 of 2 analyses")


def plan_cis_pairs(tmp_path, guides, distance):
    genes = [("G0", 1_000, 9_000, "+"), ("G1", 100_000, 200_000, "-"), ("G2", 900_000, 950_000, "+")]
    gtf = [
        f'1\t.\tgene\t{start}\t{end}\t.\t{strand}\t.\tgene_id "E{name}"; gene_name "{name}";'
        for name, start, end, strand in genes
    ]
    table = write_lines(tmp_path, "g.csv", "grna_id,grna_target,chr,start,end", "n,NT,,,", *guides)
    cis = {"distance": distance, "genes": write_lines(tmp_path, "genes.gtf", *gtf)}
    adata = make_screen(["n", *(line.split(",")[0] for line in guides)])
    return plan_screen(adata, perturbations={"guide_table": table}, pairs={"cis": cis})


def test_cis_distance_is_from_midpoint_to_stranded_start(tmp_path):
    guides = ["a1,A,chr1,189000,189020", "a2,A,chr1,190980,191000", "b,B,chr1,99000,99020", "c,C,chr2,1000,1020"]
    assert get_pair_rows(plan_cis_pairs(tmp_path, guides, 10_000), "target", "response", "distance") == [
        ("A", "G1", "10000")
    ]
    with pytest.raises(InputError, match="within 9,999 bases"):
        plan_cis_pairs(tmp_path, guides, 9_999)


def test_invalid_position_is_reported_with_its_line(tmp_path):
    with pytest.raises(InputError, match=r"g\.csv, line 3, column 'start': inf is not a position"):
        plan_cis_pairs(tmp_path, ["a,A,chr1,inf,1020"], 10_000)


def test_mismatched_genome_builds_are_rejected(tmp_path):
    def make_promoter_rows(shift):
        return [
            f"g{i},G{i},chr1,{start + shift},{start + shift + 20}" for i, start in enumerate([1_000, 200_000, 900_000])
        ]

    assert get_pair_rows(plan_cis_pairs(tmp_path, make_promoter_rows(0), 1_000)) == [
        (name, name) for name in ("G0", "G1", "G2")
    ]
    with pytest.raises(InputError, match="different genome builds"):
        plan_cis_pairs(tmp_path, make_promoter_rows(60_000), 500_000)


@given(st.text("ab*?[]!-\\^", max_size=8), st.lists(st.text("ab*[]-", max_size=4), unique=True))
def test_exact_name_takes_precedence_over_glob(pattern, known):
    expected = [name == pattern if pattern in known else fnmatchcase(name, pattern) for name in known]
    np.testing.assert_array_equal(match_pattern(pattern, pd.Index(known, dtype=str)), expected)
