"""Counts in a delimited text file or a workbook, with cells or genes as rows."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from permscreen.errors import InputError
from permscreen.io import names
from permscreen.io.barcodes import NUCLEOTIDE_PATTERN
from permscreen.io.store import Store
from permscreen.io.tables import (
    Header,
    find_name,
    infer_column_types,
    normalize_name,
    parse_numbers,
    read_header,
    read_rows,
    validate_no_total_row,
)
from permscreen.io.tables.values import find_numbers, find_text

ROW_NAME_COLUMNS = (*names.BARCODE_COLUMNS, *names.GENE_ID_COLUMNS, *names.GENE_SYMBOL_COLUMNS, "gene")
METADATA_KEYS = frozenset(map(normalize_name, names.CELL_METADATA_COLUMNS))
MAX_TEXT_FRACTION = 0.5
"""A row with a larger fraction of text is an annotation."""
MAX_ANNOTATION_ROWS = 20


def read_text_counts(path: Path, cell_table: pd.DataFrame | None) -> Store:
    """Load counts. The cells are on the axis with more names that look like barcodes or occur in `cell_table`.

    Columns of text, and numeric rows or columns with a metadata name such as `batch`, are annotations.
    """
    values, row_annotations, column_names = _read_count_table(path)
    if _score_cell_names(column_names, cell_table) <= _score_cell_names(row_annotations.index, cell_table):
        return Store(path, {"X": values, "obs": row_annotations, "var": pd.DataFrame(index=column_names)})
    is_metadata = row_annotations.index.map(normalize_name).isin(METADATA_KEYS)
    obs = pd.DataFrame(values[is_metadata].T, column_names, row_annotations.index[is_metadata])
    gene_rows = ~is_metadata if is_metadata.any() else slice(None)  # A slice does not copy the values.
    return Store(path, {"X": values[gene_rows].T, "obs": obs, "var": row_annotations[gene_rows]})


def _score_cell_names(labels: pd.Index, cell_table: pd.DataFrame | None) -> float:
    """Return the largest fraction of `labels` that are barcodes or occur in one column of `cell_table`."""
    stems = labels.str.removesuffix("-1")
    scores = [np.mean(stems.str.contains(NUCLEOTIDE_PATTERN, case=False))]
    if cell_table is not None:
        # Only a column with no duplicates names cells. A column of targets also matches genes.
        for _, column in cell_table.drop_duplicates().items():
            if column.is_unique:
                scores.append(np.mean(pd.Index(column.str.removesuffix("-1")).unique().get_indexer(stems) >= 0))
    return float(max(scores))


def _read_count_table(path: Path) -> tuple[Any, pd.DataFrame, pd.Index]:
    """Return the values with shape (row_count, column_count), the annotations of the rows, and the column names."""
    header = read_header(path)
    starts_with_cell = re.search(NUCLEOTIDE_PATTERN, header.names[0])
    label_name = find_name(header.names, ROW_NAME_COLUMNS if starts_with_cell else names.BARCODE_COLUMNS)
    label_index = 0 if label_name is None else header.names.index(label_name)
    metadata_indices = [
        index
        for index, name in enumerate(header.names)
        if index != label_index and normalize_name(name) in METADATA_KEYS
    ]
    string_dtypes = dict.fromkeys([label_index, *metadata_indices], str)
    rows = read_rows(path, header, string_dtypes, empty_is_missing=True).dropna(how="all")
    labels = rows[label_index].fillna("").str.strip()
    is_used = rows.notna().any().to_numpy() | (np.array(header.names) != "")
    is_used[label_index] = False
    rows = rows.loc[:, is_used]
    metadata = {header.names[index]: rows.pop(index).fillna("").str.strip() for index in metadata_indices}
    annotations = dict(infer_column_types(pd.DataFrame(metadata, rows.index), path).items())
    _validate_no_annotation_rows(rows, labels, path)
    _validate_row_labels(labels, header.names[label_index], path)
    for index in rows.select_dtypes(exclude="number").columns:
        column = rows[index].rename(header.names[int(index)])
        if find_text(column).sum() > find_numbers(column).sum() or not find_numbers(column).any():
            annotations[column.name] = rows.pop(index).astype(str).str.strip()
        else:
            rows[index] = parse_numbers(column, path)
    row_annotations = pd.DataFrame(annotations, rows.index).set_axis(pd.Index(labels).rename(None))
    column_names = pd.Index([header.names[int(index)] for index in rows.columns])
    return _convert_counts(rows, header, path), row_annotations, column_names


def _validate_no_annotation_rows(rows: pd.DataFrame, labels: pd.Series, path: Path) -> None:
    """Raise an InputError if one of the first rows is text where the last row has numbers."""
    if len(rows) < 2 or rows.select_dtypes(exclude="number").empty:
        return
    is_count_column = find_numbers(rows.iloc[-1])
    for line in rows.index[:MAX_ANNOTATION_ROWS]:
        fields = rows.loc[line][is_count_column].dropna()
        is_text = find_text(fields)
        if is_text.sum() > max(MAX_TEXT_FRACTION * len(fields), 1):
            raise InputError(
                f"{path}, line {line}: the row {labels[line]!r} holds annotations such as {fields[is_text].iloc[0]!r} "
                "above the counts. Keep one header row, and move the annotations to a table with a row for each cell "
                "(`data.cell_table`)."
            )


def _validate_row_labels(labels: pd.Series, column_name: str, path: Path) -> None:
    validate_no_total_row(labels, path)
    if (labels == "").any():
        raise InputError(f"{path}, line {(labels == '').idxmax()}: the row has no name. Name its cell or gene.")
    if len(labels) and column_name and not find_name([column_name], ROW_NAME_COLUMNS) and find_numbers(labels).all():
        raise InputError(
            f"{path}: the first column, {column_name!r}, holds numbers. Put the names of the cells or genes first. "
            "If these numbers are their names, name the column `id`."
        )


def _convert_counts(rows: pd.DataFrame, header: Header, path: Path) -> Any:
    if rows.empty:
        raise InputError(f"{path} has no counts. It needs names in the header and the first column, then numbers.")
    values = rows.to_numpy(np.float64)

    def reject_values(is_invalid: NDArray[np.bool_], cause: str) -> None:
        if is_invalid.any():
            row, column = divmod(int(is_invalid.argmax()), values.shape[1])
            name = header.names[int(rows.columns[column])]
            raise InputError(f"{path}, line {rows.index[row]}, column {name!r}: {cause}.")

    reject_values(~np.isfinite(values), "no count. Write 0 for none")
    is_fractional = values != np.floor(values)
    thousands = 1000 * values[is_fractional]
    is_mostly_integer = 2 * len(thousands) < np.count_nonzero(values)
    if is_mostly_integer and (thousands > 1000).all() and np.allclose(thousands, thousands.round(), rtol=1e-12):
        reject_values(is_fractional, "the point may be a thousands mark among these counts. Write 1.234 as 1234")
    return values
