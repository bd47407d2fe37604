"""Read the rows of a delimited text file, a workbook or a Parquet file."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from permscreen.errors import InputError, format_name_list
from permscreen.io.tables.columns import normalize_name
from permscreen.io.tables.header import Header, read_header
from permscreen.io.tables.text import open_text

NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
MARKDOWN_FENCE = "```"
TOTAL_ROW_LABELS = ("total", "totals", "grandtotal", "sum")


def read_table(path: Path | str, expect: Iterable[str] = ()) -> pd.DataFrame:
    """Read a table with a header.

    Parameters
    ----------
    path
        A delimited text file, a workbook or a Parquet file.
    expect
        Column names that identify the header among any title rows.

    Returns
    -------
    pandas.DataFrame
        Strings without surrounding whitespace, indexed by line number. Empty rows, empty unnamed columns and
        repeats of the header are removed.
    """
    path = Path(path)
    if path.suffix.lower() == ".parquet":
        return _read_parquet(path)
    header = read_header(path, expect)
    rows = read_rows(path, header, object)
    # All fields in one column-major Arrow array, which avoids pandas' overhead for each column.
    fields = pa.array(rows.to_numpy().ravel("F"), pa.large_string())
    fields = pc.replace_substring(pc.utf8_trim_whitespace(fields), NO_BREAK_SPACE, " ")

    def to_matrix(values: Any) -> NDArray[Any]:
        return values.to_numpy(zero_copy_only=False).reshape(rows.shape, order="F")

    header_fields = pa.array(header.names, pa.large_string()).take(np.arange(rows.shape[1]).repeat(len(rows)))
    is_filled = to_matrix(pc.not_equal(fields, ""))
    has_content = (is_filled & to_matrix(pc.not_equal(fields, MARKDOWN_FENCE))).any(axis=1)
    is_data_row = has_content & to_matrix(pc.not_equal(fields, header_fields)).any(axis=1)
    if not is_data_row.any():
        raise InputError(f"{path} has no rows below its header on line {header.line}.")
    used_columns = np.flatnonzero(is_filled.any(axis=0) | (np.array(header.names) != ""))
    names = _name_columns([header.names[column] for column in used_columns], f"{path}, line {header.line}")
    break_counts = to_matrix(pc.count_substring(fields, "\n")).sum(axis=1)
    line_numbers = rows.index + np.cumsum(break_counts) - break_counts
    row_count = np.count_nonzero(is_data_row)
    data_fields = pd.array(fields.filter(np.tile(is_data_row, rows.shape[1])), dtype="str")
    columns = {
        name: data_fields[column * row_count : (column + 1) * row_count]
        for name, column in zip(names, used_columns, strict=True)
    }
    return pd.DataFrame(columns, line_numbers[is_data_row], copy=False)


def _name_columns(header_names: list[str], location: str) -> pd.Index:
    names = pd.Index([name or f"column_{number}" for number, name in enumerate(header_names, start=1)], dtype=str)
    if names.has_duplicates:
        duplicates = format_name_list(names[names.duplicated()].unique())
        raise InputError(f"{location}: the header has {duplicates} more than once. Rename or remove one.")
    return names


def read_rows(path: Path, header: Header, dtype: Any, *, empty_is_missing: bool = False) -> pd.DataFrame:
    """Read the rows below `header` with pandas' `dtype`. The index holds line numbers, and the columns are numbered."""
    with open_text(path) as file:
        for _ in range(header.line):  # pandas' `skiprows` counts records, and a record may span several lines.
            file.readline()
        try:
            rows = pd.read_csv(
                file,
                sep=header.separator,
                names=range(len(header.names)),
                dtype=dtype,
                na_filter=empty_is_missing,
                na_values=[""],
                keep_default_na=False,
                low_memory=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
        except pd.errors.ParserError as error:
            cause = _format_parser_error(error, header.line)
            raise InputError(f"{path} is not a regular table: {cause}. Check its quotes and separators.") from None
    if not isinstance(rows.index, pd.RangeIndex):  # pandas makes an index of surplus fields in the first row.
        raise InputError(f"{path}, line {header.line + 1}: more fields than the header has. Check its separators.")
    return rows.set_axis(rows.index + header.line + 1)


def _format_parser_error(error: Exception, line_offset: int) -> str:
    """Return pandas' message with its 1-based lines and 0-based rows converted to line numbers of the file."""
    message = str(error).rpartition("C error: ")[2].strip()
    return re.sub(
        r"(line|row) (\d+)", lambda match: f"line {int(match[2]) + line_offset + (match[1] == 'row')}", message
    )


def _read_parquet(path: Path) -> pd.DataFrame:
    """Return the strings and line numbers that the same table has as text."""
    try:
        table = pd.read_parquet(path, dtype_backend="numpy_nullable")
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {error}. Check that it is a complete Parquet file.") from None
    if table.empty:
        raise InputError(f"{path} has no rows.")
    table = table.reset_index(drop=table.index.dtype.kind == "i" and table.index.name is None, allow_duplicates=True)
    table = table.loc[:, ~table.columns.duplicated(keep="last")]  # An index may also be stored as a column.
    return table.astype(str).fillna("").set_axis(table.index + 2).rename(columns=str)


def validate_no_total_row(labels: pd.Series, source: object) -> None:
    """Raise an InputError if the last of the row `labels` marks a row of totals, which would be read as a sample."""
    if len(labels) and normalize_name(labels.iloc[-1]).rstrip(":") in TOTAL_ROW_LABELS:
        raise InputError(f"{source}, line {labels.index[-1]}: {labels.iloc[-1]!r} is a row of totals. Remove it.")
