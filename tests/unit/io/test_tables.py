import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from permscreen.errors import InputError
from permscreen.io.gene_positions import read_gene_starts
from permscreen.io.tables import (
    find_column,
    infer_column_types,
    open_text,
    parse_numbers,
    read_table,
    validate_no_stray_text,
)

CLEAN = "target,gene\n001,NA\nA|B,MARCH1\n1e5,None\n"
ROWS = [["001", "NA"], ["A|B", "MARCH1"], ["1e5", "None"]]
VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " "),
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "Pairs for the March screen\n\n" + CLEAN,
    "title with a comma": "Pairs, March\n" + CLEAN,
    "padded title": "Pairs,\n,\n" + CLEAN,
    "comment": "# made by hand, in March\n" + CLEAN,
    "empty rows": "\n" + CLEAN.replace("\n", "\n,\n\n"),
    "empty columns": "," + CLEAN.replace("\n", ",,\n,"),
    "trailing separators in the rows alone": "target,gene\n001,NA,\nA|B,MARCH1,\n1e5,None,\n",
    "padding": CLEAN.replace(",", " , ").replace("\n", "\xa0\n"),
    "quotes": '"target","gene"\n"001", "NA"\n"A|B","MARCH1"\n"1e5","None"',
    "Markdown fence": f"```csv\n{CLEAN}```\n",
    "quoted title of two lines": '"Pairs\nMarch"\n' + CLEAN,
    "joined files": CLEAN.replace("1e5", "target,gene\n1e5"),
}


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="table.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write_content


@pytest.mark.parametrize("variant", VARIANTS)
def test_table_variants_give_equal_rows(write_file, variant):
    table = read_table(write_file(VARIANTS[variant]), ["target"])
    assert (list(table), table.to_numpy().tolist()) == (["target", "gene"], ROWS)


def test_gzip_row_names_and_single_columns(write_file):
    assert read_table(write_file(gzip.compress(CLEAN.encode()), "t.csv.gz")).to_numpy().tolist() == ROWS
    for header in ("x\ty", "\tx\ty"):
        assert read_table(write_file(f"{header}\na\t1\t2\nb\t3\t4\n")).loc[3].to_dict() == {
            "column_1": "b",
            "x": "3",
            "y": "4",
        }
    assert list(read_table(write_file("target\nA|B\nC|D\nE F\n"))["target"]) == ["A|B", "C|D", "E F"]


def test_columns_are_found_whatever_their_case_and_spacing():
    assert find_column(pd.DataFrame(columns=["Other", "Gene ID"]), ["gene", "gene_id"]) == "Gene ID"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        ("a,a\n1,2\n", "'a' more than once"),
        ("a,b\n1,2\n3,4\n5,6,7\n8,9\n", "line 4"),
        ("a,b\n1,2,3\n4,5\n6,7\n", "line 2"),
        ('a,b\n1,2\n"3,4\n', "quotes"),
        ("title\n\na,b\n1,2\n3,4\n5,6,7\n8,9\n", "line 6"),
        (bytes(range(256)) * 4, "binary"),
        (gzip.compress(CLEAN.encode())[:-12], "complete"),
    ],
)
def test_invalid_table_error_names_cause(write_file, content, cause):
    with pytest.raises(InputError, match=cause):
        read_table(write_file(content))


@pytest.mark.parametrize("limit", ["text.MAX_TEXT_BYTES", "header.MAX_LINE_CHARACTERS", "header.MAX_COLUMNS"])
def test_limits(write_file, monkeypatch, limit):
    monkeypatch.setattr(f"permscreen.io.tables.{limit}", 1)
    with pytest.raises(InputError, match="over"):
        read_table(write_file(CLEAN))


@given(st.text(alphabet='ab1,;\t" \n\r.#', max_size=40))
def test_fuzzed_text_returns_table_or_input_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "fuzzed.csv"
    path.write_text(content)
    try:
        assert len(infer_column_types(read_table(path), path))
    except InputError as error:
        assert str(path) in str(error)


def test_parquet_equals_csv(tmp_path):
    table = pd.DataFrame({"gene": ["NA", None], "n": pd.array([1, None]), "x": [0.5, np.nan]}, ["001", "b"])
    table.rename_axis("cell").to_parquet(tmp_path / "t.parquet")
    table.rename_axis("cell").to_csv(tmp_path / "t.csv")
    pd.testing.assert_frame_equal(read_table(tmp_path / "t.parquet"), read_table(tmp_path / "t.csv"))
    with pytest.raises(InputError, match="complete Parquet file"):
        read_table((tmp_path / "t.csv").rename(tmp_path / "t.parquet"))


def test_type_inference_preserves_labels(write_file):
    table = infer_column_types(
        read_table(write_file("id;n;dose;ok;gene;gap\n001;1;0,5;TRUE;NA;NA\n002;2;1,250;false;7;3\n")), "t"
    )
    assert table.iloc[1].tolist() == ["002", 2, 1.25, False, 7, 3]
    assert table["gap"].isna().tolist() == [True, False]
    assert infer_column_types(read_table(write_file("gene,x\nNA,1\nMARCH1,2\n")), "t")["gene"].tolist() == [
        "NA",
        "MARCH1",
    ]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["5", "1,234"], "thousands"),
        (["0.5", "1,5"], "thousands"),
        (["9", "1.000"], "thousands"),
        (["967", "9.061"], "thousands"),
        (["5", "5 uM"], "not a number"),
    ],
)
def test_ambiguous_numbers_are_rejected(cells, cause):
    with pytest.raises(InputError, match=f"line 3, column 'x'.*{cause}"):
        parse_numbers(pd.Series(cells, [2, 3], name="x"), "t")


def test_point_is_ambiguous_beside_decimal_commas():
    assert infer_column_types(pd.DataFrame({"a": ["0.5"], "b": ["9.061"]}), "t")["b"].tolist() == [9.061]
    with pytest.raises(InputError, match=r"column 'b'.*thousands"):
        infer_column_types(pd.DataFrame({"a": ["0,5"], "b": ["9.061"]}), "t")


def test_unambiguous_thousands_commas_are_removed():
    table = pd.DataFrame({"start": ["120,500", "2,400,000", "900"], "x": ["1,234.5", "7,064", "0.5"]})
    assert infer_column_types(table, "t").to_dict("list") == {
        "start": [120_500, 2_400_000, 900],
        "x": [1234.5, 7064, 0.5],
    }
    with pytest.raises(InputError, match="'2,400,000' is not a number"):
        parse_numbers(pd.Series(["0,5", "2,400,000"]), "t")


def test_spreadsheet_number_formats_are_parsed():
    found = parse_numbers(pd.Series(["−1,5", "1E+03", "#N/A", "+2", ""]), "t")
    np.testing.assert_array_equal(found, [-1.5, 1000, np.nan, 2, np.nan])


def format_gtf_line(feature, start, end, strand, attributes):
    return f"chr1\tsource\t{feature}\t{start}\t{end}\t.\t{strand}\t.\t{attributes}\n"


@pytest.mark.parametrize("feature", ["gene", "transcript"])
def test_gene_starts_follow_strand(write_file, feature):
    gtf = (
        "##description: genes\n"
        + format_gtf_line(feature, 100, 200, "+", 'gene_id "E1.5"; gene_name "NA";')
        + format_gtf_line("exon", 1, 2, "+", 'gene_id "E1.5";')
        + format_gtf_line("transcript", 300, 350, "-", 'gene_id "E2"; gene_name "MARCH1";')
        + format_gtf_line(feature, 300, 400, "-", 'gene_id "E2"; gene_type "x"; gene_name "MARCH1";')
    )
    expected = [["E1.5", "NA", "chr1", 100], ["E2", "MARCH1", "chr1", 400]]
    assert read_gene_starts(write_file(gzip.compress(gtf.encode()), "genes.gtf.gz")).to_numpy().tolist() == expected
    table = "Gene ID,Symbol,Chr,Start,End,Strand\nE1.5,NA,chr1,100,200,1\nE2,MARCH1,chr1,300,400,-1\n"
    assert read_gene_starts(write_file(table)).to_numpy().tolist() == expected


def test_start_and_end_require_strand(write_file):
    with pytest.raises(InputError, match="line 2: without a strand"):
        read_gene_starts(write_file("gene,chr,start,end\nA,1,100,200\n"))
    assert list(read_gene_starts(write_file("gene,chr,tss\nA,1,100\n"))["start"]) == [100]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_encodings_give_equal_text(write_file, encoding):
    content = "gene\tnote\r\n" + "A\tnone\r\n" * 50_000 + "B\t5\xa0µM – 37°C\r\n"
    assert read_table(write_file(content.encode(encoding))).iloc[-1].tolist() == ["B", "5 µM – 37°C"]


def test_quoted_line_breaks_lose_no_rows_and_keep_line_numbers(write_file):
    table = read_table(write_file('gene,"distance\r\n(bp)",note\r\nA,1,"two\nlines"\r\nB,2,x\r\nC,3,y\r\n'))
    assert list(table) == ["gene", "distance (bp)", "note"]
    assert table["gene"].to_dict() == {3: "A", 5: "B", 6: "C"}


def write_spreadsheet(path, **sheets):
    """Write an .xlsx workbook from lists of rows."""
    namespace = "http://schemas.openxmlformats.org"

    def format_cell(value):
        return f'<c t="inlineStr"><is><t>{value}</t></is></c>' if isinstance(value, str) else f"<c><v>{value}</v></c>"

    def format_relationships(kind, targets):
        template = '<Relationship Id="{0}" Type="{1}/officeDocument/2006/relationships/{2}" Target="{0}.xml"/>'
        return f"<Relationships>{''.join(template.format(name, namespace, kind) for name in targets)}</Relationships>"

    with zipfile.ZipFile(path, "w") as archive:
        entries = "".join(f'<sheet name="{name}" sheetId="1" r:id="{name}"/>' for name in sheets)
        archive.writestr("_rels/.rels", format_relationships("officeDocument", ["xl/workbook"]))
        archive.writestr("xl/_rels/workbook.xml.rels", format_relationships("worksheet", sheets))
        archive.writestr(
            "xl/workbook.xml",
            f'<workbook xmlns:r="{namespace}/officeDocument/2006/relationships"><sheets>{entries}</sheets></workbook>',
        )
        for name, rows in sheets.items():
            content = "".join(f"<row>{''.join(map(format_cell, row))}</row>" for row in rows)
            archive.writestr(f"xl/{name}.xml", f"<worksheet><sheetData>{content}</sheetData></worksheet>")
    return path


def test_workbook_is_read_from_its_only_sheet_with_data(tmp_path):
    rows = [["My pairs"], ["gene", "count", "dose"], ["NA", 3, 0.5], ["001", 40, 2]]
    table = read_table(write_spreadsheet(tmp_path / "pairs.xlsx", empty=[], pairs=rows))
    assert table.to_dict("list") == {"gene": ["NA", "001"], "count": ["3", "40"], "dose": ["0.5", "2"]}
    assert list(table.index) == [3, 4]
    with pytest.raises(InputError, match="sheets 'first', 'second'"):
        read_table(write_spreadsheet(tmp_path / "pairs.xlsx", first=rows, second=rows))
    (tmp_path / "pairs.xlsx").write_bytes(b"PK truncated")
    with pytest.raises(InputError, match=r"Cannot read .*pairs\.xlsx"):
        read_table(tmp_path / "pairs.xlsx")


def test_workbook_with_one_column_is_plain_lines(tmp_path):
    with open_text(write_spreadsheet(tmp_path / "genes.xlsx", genes=[["KLF1"], [], ["MYC"]])) as file:
        assert file.read() == "KLF1\n\nMYC\n"


@pytest.mark.parametrize("placeholder", ["-", "–", "n.d.", "ND", ".", "?", "#DIV/0!"])
def test_placeholder_is_missing_among_numbers_and_label_among_text(placeholder):
    table = pd.DataFrame({"age": ["31", placeholder], "dose": [placeholder, "0.5"], "label": ["+", placeholder]})
    table = infer_column_types(table, "t")
    assert table["age"].tolist() == [31, pd.NA]
    np.testing.assert_array_equal(table["dose"], [np.nan, 0.5])
    assert table["label"].tolist() == ["+", placeholder]


def test_spaces_group_thousands():
    table = pd.DataFrame({"depth": ["12\u202f345", "1 234 567", "900"], "dose": ["4\xa0815,8", "0,5", "1"]})
    assert infer_column_types(table, "t").to_dict("list") == {"depth": [12345, 1234567, 900], "dose": [4815.8, 0.5, 1]}


@pytest.mark.parametrize("value", ["(1.43)", "1.43-", "１２"])
def test_unsupported_number_format_does_not_retype_column(value):
    with pytest.raises(InputError, match=r"line 3, column 'y'.*not a number"):
        infer_column_types(pd.DataFrame({"y": ["0.5", value]}, [2, 3]), "t")


def test_stray_text_is_rejected_only_among_many_numbers():
    measurements = pd.Series([*map(str, range(30)), "<5"], name="age")
    with pytest.raises(InputError, match="line 30, column 'age': '<5'"):
        validate_no_stray_text(measurements, "t")
    validate_no_stray_text(pd.Series(["1", "2", "3"] * 20 + ["pilot"]), "t")


def test_gff3_gene_types_ids_and_unstranded_genes(write_file):
    content = (
        "##gff-version 3\n"
        + format_gtf_line("gene", 100, 200, "+", "ID=gene:E1;Name=A%2CB;gene_id=E1")
        + format_gtf_line("mRNA", 1, 200, "+", "ID=transcript:T1;Parent=gene:E1")
        + format_gtf_line("ncRNA_gene", 300, 400, "-", "ID=gene:E2")
        + format_gtf_line("pseudogene", 500, 600, ".", "ID=gene-E3;Name=other;gene=C")
        + format_gtf_line("gene_segment", 700, 800, "+", "ID=transcript:T2;Parent=gene:E1")
    )
    expected = [["E1", "A,B", "chr1", 100], ["E2", "", "chr1", 400], ["E3", "C", "chr1", 550]]
    assert read_gene_starts(write_file(content, "genes.gff3")).to_numpy().tolist() == expected
