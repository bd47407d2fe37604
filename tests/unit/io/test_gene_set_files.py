"""The GMT reader."""

import gzip

import pytest

from permscreen.errors import InputError
from permscreen.io.gene_sets import read_gene_sets

CLEAN = "IFN response\tna\tSTAT1\tIRF1\nMYC\t\tMYC\n"
EXPECTED = {"IFN response": ["STAT1", "IRF1"], "MYC": ["MYC"]}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\t\t\r\n").encode("utf-16"),
        ("# hallmarks\n\n" + CLEAN + "\t\t\n" + CLEAN).encode("utf-8-sig"),
        b'"IFN response"\t"a, b"\t"STAT1"\t IRF1 \tSTAT1\nMYC\t"5 prime\tMYC',
        b"IFN response\t\tSTAT1,1.0\tIRF1,0.5\t\nMYC\t\tMYC,1.0\t\n",
    ],
    ids=["clean", "spreadsheet", "comments_and_repeats", "quotes", "weights"],
)
def test_variants_give_same_sets(tmp_path, content):
    (tmp_path / "sets.gmt").write_bytes(content)
    (tmp_path / "sets.gmt.gz").write_bytes(gzip.compress(content))
    for path in tmp_path.iterdir():
        assert {name: gene_set.genes for name, gene_set in read_gene_sets(path).items()} == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("\t", ","), "line 1: the line has no tab"),
        (CLEAN + "\tna\tJAK2\n", "line 3: the line has no set name"),
        (CLEAN + "MYC\tna\tMAX\n", "line 3: an earlier set with other genes is also named 'MYC'"),
        ("IFN\tna\tSTAT1,IRF1\n", "line 1: 'STAT1,IRF1' is a list of genes in one field"),
        ("set\tgene\nIFN\tSTAT1\n", "has no set with a gene"),
        ("\n", "has no set with a gene"),
    ],
)
def test_invalid_files(tmp_path, text, message):
    (tmp_path / "sets.gmt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_gene_sets(tmp_path / "sets.gmt")
