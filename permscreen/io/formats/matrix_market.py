"""Matrix Market counts with files of barcodes and features, as Cell Ranger, GEO and Parse Biosciences provide them."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from permscreen.errors import InputError, format_name_list
from permscreen.io import names
from permscreen.io.formats.cell_ranger import build_feature_barcode_store
from permscreen.io.store import Store
from permscreen.io.tables import find_column, infer_column_types, normalize_name, open_text, read_table
from permscreen.io.tables.header import PRIMARY_SEPARATORS
from permscreen.io.tables.text import translate_file_errors

MATRIX_NAME_PATTERN = re.compile(r"(?!\.)(.*)\.mtx(\.txt)?(\.(gz|bz2|xz|zst))?", re.IGNORECASE)
COMPANION_NAME_PATTERN = re.compile(r"(?!\.)(.*?)(\.(tsv|csv|txt))+(\.(gz|bz2|xz|zst))?", re.IGNORECASE)
MATRIX_WORDS = ("count_matrix", "matrix", "counts", "DGE")
BARCODE_WORDS = ("barcodes", "cell_metadata")
FEATURE_WORDS = ("features", "all_genes", "target_genes", "genes")
"""In order of preference, the word in a file's name that states its role. The rest identifies the sample."""
PARSE_FILE_PATTERN = re.compile(r"cell_metadata|all_genes|target_genes")
FEATURE_COLUMNS = ("symbol", "feature_types")
"""The columns after the id in Cell Ranger's features.tsv. Version 2's genes.tsv has only the first."""


def is_matrix_market_file(path: Path) -> bool:
    """Return whether `path` has the suffix .mtx, with or without .txt and a compression suffix."""
    return MATRIX_NAME_PATTERN.fullmatch(path.name) is not None


def get_sample_name(matrix_path: Path) -> str:
    """Return the name of a matrix file without its role and suffixes: `GSM1` for `GSM1_matrix.mtx.gz`."""
    stem = MATRIX_NAME_PATTERN.sub(r"\1", matrix_path.name)
    return re.sub("|".join(MATRIX_WORDS), "", stem, flags=re.IGNORECASE).strip("_.-")


def read_matrix_market(path: Path) -> Store:
    """Load the matrix at `path` with the barcodes and features files of the same sample in its directory."""
    barcodes_path = _find_companion(path, BARCODE_WORDS, may_be_shared=False)
    features_path = _find_companion(path, FEATURE_WORDS, may_be_shared=True)
    is_parse = PARSE_FILE_PATTERN.search(barcodes_path.name) is not None
    obs = _read_parse_cells(barcodes_path) if is_parse else _read_cell_ranger_names(barcodes_path)[[]]
    var = _read_parse_genes(features_path) if is_parse else _read_cell_ranger_names(features_path)
    stored_counts = _read_coordinates(path)
    # Parse has cells as rows, and Cell Ranger has features as rows. The shape decides unless the matrix is square.
    orientations = (stored_counts, stored_counts.T) if is_parse else (stored_counts.T, stored_counts)
    counts = next((matrix for matrix in orientations if matrix.shape == (len(obs), len(var))), None)
    if counts is None:
        raise InputError(
            f"{path} has the shape {stored_counts.shape}, but {barcodes_path.name} lists {len(obs):,} cells and "
            f"{features_path.name} lists {len(var):,} features. Give the three files of one matrix."
        )
    return build_feature_barcode_store(path, sparse.csr_array(counts), obs, var, [path, barcodes_path, features_path])


def _find_companion(matrix_path: Path, role_words: tuple[str, ...], *, may_be_shared: bool) -> Path:
    """Find the file of the matrix's sample with one of `role_words`. A GEO series may share one features file."""
    sample_key = normalize_name(get_sample_name(matrix_path))
    paths = sorted(matrix_path.parent.iterdir())
    stems = {path: match[1] for path in paths if (match := COMPANION_NAME_PATTERN.fullmatch(path.name))}
    for word in role_words:
        for path, stem in stems.items():
            remainder, word_count = re.subn(word, "", stem, flags=re.IGNORECASE)
            if word_count and normalize_name(remainder) == sample_key:
                return path
    candidates = [path for path, stem in stems.items() if any(word in stem.lower() for word in role_words)]
    sample_keys = {normalize_name(get_sample_name(path)) for path in paths if is_matrix_market_file(path)}
    if len(candidates) == 1 and (may_be_shared or len(sample_keys) == 1):
        stem = re.sub("|".join(role_words), "", stems[candidates[0]], flags=re.IGNORECASE)
        if normalize_name(stem) not in sample_keys:  # Otherwise it belongs to another sample.
            return candidates[0]
    raise InputError(
        f"{matrix_path} needs a {role_words[0]}.tsv.gz with the same prefix in its directory, "
        f"which has {format_name_list(path.name for path in paths)}."
    )


def _read_coordinates(path: Path) -> Any:
    from scipy.io import mmread
    from xopen import xopen

    with translate_file_errors(path), xopen(path, "rb", threads=0) as file:
        content = file.read()
        # SciPy's parser reads out of bounds on a line that has a NUL byte or no line end.
        if b"\0" in content:
            raise ValueError("it has NUL bytes")
        if not content.endswith(b"\n"):
            content += b"\n"
        counts = sparse.coo_array(mmread(io.BytesIO(content), spmatrix=False))
    if counts.dtype.kind == "i" and np.abs(counts.data).max(initial=0) <= np.iinfo(np.int32).max:
        counts.data = counts.data.astype(np.int32)
    return counts


def _read_cell_ranger_names(path: Path) -> pd.DataFrame:
    """Read a delimited file with no header, indexed by its first column."""
    with open_text(path) as file:
        lines = [line for line in file if line.strip()]
    if not lines:
        raise InputError(f"{path} is empty. It needs a line for each row or column of the matrix.")
    separator = next((separator for separator in PRIMARY_SEPARATORS if separator in lines[0]), "\t")
    rows = [[field.strip().strip('"') for field in line.split(separator)] for line in lines]
    table = pd.DataFrame(rows, dtype=str).fillna("")
    columns = {name: table[number].array for number, name in enumerate(FEATURE_COLUMNS, start=1) if number in table}
    return pd.DataFrame(columns, pd.Index(table[0].array))


def _read_parse_cells(path: Path) -> pd.DataFrame:
    table = read_table(path, names.BARCODE_COLUMNS)
    barcodes = table.pop(find_column(table, names.BARCODE_COLUMNS) or table.columns[0])
    return infer_column_types(table, path).set_axis(pd.Index(barcodes.array))


def _read_parse_genes(path: Path) -> pd.DataFrame:
    table = read_table(path, names.GENE_ID_COLUMNS)
    gene_ids = table.pop(find_column(table, names.GENE_ID_COLUMNS) or table.columns[0])
    return table.set_axis(pd.Index(gene_ids.array))
