"""Read the transcription start sites of genes, for cis pairs, from a GTF, a GFF3 or a table."""

from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas as pd

from permscreen.errors import InputError, format_name_list
from permscreen.io import names
from permscreen.io.tables import (
    find_column,
    format_location,
    open_text,
    parse_numbers,
    read_table,
    require_column,
    validate_no_total_row,
)
from permscreen.io.tables.text import translate_file_errors

CHROMOSOME_COLUMNS = ("chromosome", "chrom", "chr", "gene_chr", "seqname", "seqnames", "chromosome/scaffold name")
TSS_COLUMNS = ("tss", "transcription_start_site", "transcription start site (TSS)")
START_COLUMNS = ("start", "gene_start", "start_position", "gene start (bp)", "position")
END_COLUMNS = ("end", "gene_end", "end_position", "gene end (bp)")
SYMBOL_COLUMNS = (*names.GENE_SYMBOL_COLUMNS, "gene")
UNSTRANDED = 0
DIRECTION_BY_STRAND = {"+": 1, "1": 1, "+1": 1, "-": -1, "-1": -1, "−": -1, "−1": -1} | dict.fromkeys(".?*", UNSTRANDED)
ANNOTATION_SUFFIXES = {".gtf", ".gff", ".gff3"}
ANNOTATION_FIELDS = ["chromosome", "source", "feature", "start", "end", "score", "strand", "frame", "attributes"]
TRANSCRIPT_TYPES = ("transcript", "mRNA")
SYMBOL_ATTRIBUTES = ("gene_name", "gene_symbol", "gene", "Name")


def read_gene_starts(path: Path) -> pd.DataFrame:
    """Read an annotation file or a table of positions. See `extract_gene_starts` for the result."""
    if is_annotation_file(path):
        return extract_gene_starts(read_annotation(path), path)
    table = read_table(path, CHROMOSOME_COLUMNS)
    validate_no_total_row(table.iloc[:, 0], path)
    return extract_gene_starts(table, path)


def extract_gene_starts(table: pd.DataFrame, source: object) -> pd.DataFrame:
    """Compute the start of each gene in a table of positions.

    A gene on the minus strand starts at its higher coordinate, and an unstranded one (`.`) at its midpoint. Of
    several rows for one gene and chromosome, such as transcripts, the most upstream start is used.

    Returns
    -------
    pandas.DataFrame
        The columns `gene_id`, `symbol`, `chromosome` and `start`, with a row for each gene and chromosome.
    """
    symbol_column = find_column(table, SYMBOL_COLUMNS)
    id_column = require_column(table, (*names.GENE_ID_COLUMNS, *SYMBOL_COLUMNS), source)
    chromosome_column = require_column(table, CHROMOSOME_COLUMNS, source)
    strand_column = find_column(table, ["strand"])
    direction = pd.Series(np.nan, table.index)
    if strand_column is not None:
        direction = table[strand_column].astype(str).map(DIRECTION_BY_STRAND)
    start = _compute_starts(table, direction, source)
    genes = pd.DataFrame(
        {
            "gene_id": table[id_column].astype(str),
            "symbol": "" if symbol_column is None else table[symbol_column].astype(str),
            "chromosome": table[chromosome_column].astype(str),
            "start": start,
        }
    )
    upstream_order = np.argsort(start.mask(direction < 0, -start).to_numpy(), kind="stable")
    is_duplicate = genes.iloc[upstream_order].duplicated(["gene_id", "chromosome"]).to_numpy()
    genes = genes.iloc[np.sort(upstream_order[~is_duplicate])].dropna(subset="start")
    return genes.astype({"start": np.int64}).reset_index(drop=True)


def _compute_starts(table: pd.DataFrame, direction: pd.Series, source: object) -> pd.Series:
    if (tss_column := find_column(table, TSS_COLUMNS)) is not None:
        return parse_positions(table[tss_column], source)
    start = parse_positions(table[require_column(table, START_COLUMNS + TSS_COLUMNS, source)], source)
    if (end_column := find_column(table, END_COLUMNS)) is None:
        return start
    end = parse_positions(table[end_column], source)
    ambiguous_lines = table.index[direction.isna() & (end - start > 1)]
    if len(ambiguous_lines):
        raise InputError(
            f"{source}, line {ambiguous_lines[0]}: without a strand, either end may be the gene's start. "
            "Give + or - in a `strand` column, or the start itself in a `tss` column."
        )
    return start.mask(direction < 0, end).mask(direction == UNSTRANDED, (start + end) // 2)


def parse_positions(column: pd.Series, source: object) -> pd.Series:
    """Convert `column` to genomic coordinates, as floats with NaN for missing values."""
    values = parse_numbers(column, source)
    invalid_values = values[values.notna() & ((values < 0) | (values % 1 != 0))]
    if len(invalid_values):
        location = format_location(invalid_values, source)
        raise InputError(f"{location}: {invalid_values.iloc[0]} is not a position. Write it as 1234567.")
    return values


def is_annotation_file(path: Path) -> bool:
    """Return whether the suffix of `path`, before any of compression, is that of a GTF or GFF3."""
    return bool(ANNOTATION_SUFFIXES.intersection(suffix.lower() for suffix in path.suffixes[-2:]))


def read_annotation(path: Path) -> pd.DataFrame:
    """Read the gene records of a GTF or GFF3, or its transcript records if it has no gene records."""
    with translate_file_errors(path):
        status = path.stat()
    return _parse_annotation(path, (status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=1)
def _parse_annotation(path: Path, signature: tuple[int, int]) -> pd.DataFrame:
    """Symbols and cis pairs read the same large file. `signature` invalidates the cache when that file changes."""
    genes: dict[int, list[str]] = {}
    transcripts: dict[int, list[str]] = {}
    with open_text(path) as file:
        for line_number, line in enumerate(file, start=1):
            fields = line.split("\t", 3)
            if len(fields) < 3 or line.startswith("#"):
                continue
            if fields[2].endswith("gene"):  # Also Ensembl's `ncRNA_gene` and `pseudogene`.
                records = genes
            elif fields[2] in TRANSCRIPT_TYPES and not genes:
                records = transcripts
            else:
                continue
            records[line_number] = [field.strip() for field in line.split("\t")[: len(ANNOTATION_FIELDS)]]
            if len(records[line_number]) < len(ANNOTATION_FIELDS):
                raise InputError(
                    f"{path}, line {line_number}: a record needs the fields {format_name_list(ANNOTATION_FIELDS)}."
                )
    records = genes or transcripts
    if not records:
        raise InputError(f"{path} has no tab-separated `gene` or `transcript` records. Give a complete GTF or GFF3.")
    table = pd.DataFrame(list(records.values()), list(records), ANNOTATION_FIELDS, dtype=str)
    symbols = _extract_attribute(table["attributes"], SYMBOL_ATTRIBUTES)
    gene_ids = _extract_attribute(table["attributes"], ("gene_id", "ID" if genes else "Parent"))
    gene_ids = gene_ids.str.replace(r"^gene[:-]", "", regex=True).fillna(symbols)  # Ensembl's and RefSeq's prefixes
    if gene_ids.isna().any():
        raise InputError(f"{path}, line {gene_ids.isna().idxmax()}: the gene has no gene_id, ID or gene_name.")
    return table.drop(columns="attributes").assign(gene_id=gene_ids, symbol=symbols.fillna(""))


def _extract_attribute(attributes: pd.Series, keys: tuple[str, ...]) -> pd.Series:
    """Return each record's value for the first of `keys` that it has, as `key "value"` (GTF) or `key=value` (GFF3)."""
    values = pd.Series(np.nan, attributes.index, dtype=str)
    for key in keys:
        values = values.fillna(
            attributes[values.isna()].str.extract(rf'(?:^"?|;)\s*{key}[ =]+"*([^";]+)', expand=False)
        )
    return values.map(unquote, na_action="ignore").astype(str)
