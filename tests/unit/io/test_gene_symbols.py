"""Gene symbols from an annotation file."""

import pytest

from permscreen.errors import InputError
from simulation.guides import plan_screen
from simulation.responses import simulate_pathways

GTF_LINE = 'chr1\tx\tgene\t{0}1\t{0}9\t.\t+\t.\tgene_id "ENSG{0:011}.4"; gene_name "G{0}";\n'


@pytest.fixture
def adata():
    screen = simulate_pathways(0, sets=2, cells=10)
    del screen.var["symbol"]
    return screen


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [("genes.gtf", "", GTF_LINE), ("genes.csv", "Gene stable ID,Gene name\n", "ENSG{0:011},G{0}\n")],
)
def test_pairs_and_own_genes_match_by_symbol(adata, tmp_path, name, header, line):
    (tmp_path / name).write_text(header + "".join(map(line.format, range(30))))
    pairs = [["G0", "G0"], ["G0", "ENSG00000000007"], ["G0", "ENSG00000000035"]]
    plan = plan_screen(adata, data={"gene_symbols": tmp_path / name}, pairs=pairs)
    assert plan.pairs.response_index.tolist() == [0, 7, 35]
    assert plan.pairs.labels["response_name"].astype(str).fillna("").tolist() == ["G0", "G7", ""]
    assert plan.target_genes == {"G0": "G0"}
    assert tmp_path / name in plan.dataset.paths
    assert "symbol" not in adata.var


def test_cis_annotation_supplies_symbols(adata, tmp_path):
    (tmp_path / "genes.gtf").write_text("".join(map(GTF_LINE.format, range(30))))
    rows = adata.obs.drop_duplicates("sgrna")
    guides = rows[["sgrna", "gene"]].set_axis(["guide", "target"], axis=1).assign(chr="1", start=5, end=6)
    guides.to_csv(tmp_path / "guides.csv", index=False)
    labels = {"column": "gene", "guide_column": "sgrna", "control": "safe", "guide_table": tmp_path / "guides.csv"}
    plan = plan_screen(adata, labels, pairs={"cis": {"genes": tmp_path / "genes.gtf", "distance": 10}})
    assert set(plan.pairs.labels["response_name"]) == {"G0", "G1"}
    assert plan.target_genes == {"G0": "ENSG00000000000"}


def test_annotation_of_other_genes_is_rejected(adata, tmp_path):
    (tmp_path / "genes.gtf").write_text(GTF_LINE.format(1).replace("ENSG", "ENSMUSG"))
    with pytest.raises(InputError, match="has a symbol for none of the data's genes"):
        plan_screen(adata, data={"gene_symbols": tmp_path / "genes.gtf"})
