"""Detect the separator and the header row of a delimited text file."""

import csv
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from permscreen.errors import InputError
from permscreen.io.tables.columns import normalize_name
from permscreen.io.tables.text import open_text

MAX_LINE_CHARACTERS = 64 * 2**20
MAX_COLUMNS = 500_000
SAMPLE_LINE_COUNT = 100
MAX_FULL_TITLE_ROWS = 3
"""The maximum number of rows above the header that have a value in every column."""
PRIMARY_SEPARATORS = "\t;,"
FALLBACK_SEPARATORS = "| "
"""These also occur inside labels, so they are used only if they split every row and no primary separator does."""
FALLBACK_SCORE = 0.5

type Rows = dict[int, list[str]]
"""The fields of each non-empty row, by the number of its last line."""


@dataclass(frozen=True)
class Header:
    """The layout of a delimited text file."""

    separator: str
    line: int
    """The number of the header's last line, counted from 1."""
    names: list[str]
    """One name for each field of a data row; an empty string where the header has none."""


def read_header(path: Path, expect: Iterable[str] = ()) -> Header:
    """Detect the separator and the header of `path`, skipping any title or comment rows.

    Parameters
    ----------
    path
        A delimited text file or a workbook.
    expect
        Column names that identify the header. If no row has one, the first row with all fields filled is used.
    """
    separator, rows = _detect_separator(_read_first_lines(path))
    if not rows:
        raise InputError(f"{path} is empty. It needs a header and at least one row.")
    column_count = _get_mode(len(row) for row in rows.values())
    if column_count > MAX_COLUMNS:
        raise InputError(f"{path} has over {MAX_COLUMNS:,} columns, the limit for text. Save it as .h5ad.")
    header_line = _find_header_line(rows, column_count, {normalize_name(name) for name in expect})
    names = [" ".join(name.replace("\N{NO-BREAK SPACE}", " ").splitlines()) for name in rows[header_line]]
    is_last_column_used = any(row[-1] for line, row in rows.items() if line > header_line)
    if len(names) == column_count - 1 and is_last_column_used:
        names = ["", *names]  # R's write.table omits the header field of the row names.
    return Header(separator, header_line, names + [""] * (column_count - len(names)))


def _read_first_lines(path: Path) -> list[str]:
    lines: list[str] = []
    with open_text(path) as file:
        while len(lines) < SAMPLE_LINE_COUNT and (line := file.readline(MAX_LINE_CHARACTERS + 1)):
            lines.append(line)
            if len(line) > MAX_LINE_CHARACTERS:
                raise InputError(f"{path}, line {len(lines)} is over {MAX_LINE_CHARACTERS >> 20} MB, the limit.")
            if "\0" in line:
                raise InputError(f"{path}, line {len(lines)} has a NUL character. Save the file as 'CSV UTF-8'.")
    return lines


def _detect_separator(lines: list[str]) -> tuple[str, Rows]:
    rows_by_separator = {
        separator: _split_rows(lines, separator) for separator in PRIMARY_SEPARATORS + FALLBACK_SEPARATORS
    }
    scores = {separator: _score_separator(separator, rows) for separator, rows in rows_by_separator.items()}
    separator = max(scores, key=scores.__getitem__) if any(scores.values()) else ","
    return separator, rows_by_separator[separator]


def _split_rows(lines: list[str], separator: str) -> Rows:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = {}
    try:
        for row in reader:
            fields = [field.strip() for field in row]
            if any(fields):
                rows[reader.line_num] = fields
    except csv.Error:  # With the wrong separator, a wide row exceeds the csv module's field size limit.
        return {}
    return rows


def _score_separator(separator: str, rows: Rows) -> float:
    """Return the number of rows that `separator` splits, or 0 if it splits too few of them."""
    split_count = sum(len(row) > 1 for row in rows.values())
    if separator in FALLBACK_SEPARATORS:
        return FALLBACK_SCORE if rows and split_count == len(rows) else 0
    return split_count if 2 * split_count >= len(rows) else 0


def _get_mode(values: Iterable[int]) -> int:
    """Return the most frequent value. Ties go to the last, because title rows come first."""
    return Counter(reversed(list(values))).most_common(1)[0][0]


def _find_header_line(rows: Rows, column_count: int, expected_names: set[str]) -> int:
    last_used_index = _get_mode(max(index for index, field in enumerate(row) if field) for row in rows.values())

    def is_full(row: list[str]) -> bool:
        has_enough_fields = sum(map(bool, row)) >= max(last_used_index, 1)
        is_title = row[0].startswith("# ") or (last_used_index > 0 and not any(row[1:]))
        return has_enough_fields and not is_title

    wide_lines = [line for line, row in rows.items() if len(row) >= column_count - 1]
    full_lines = [line for line in wide_lines if is_full(rows[line])]
    if len(full_lines) > MAX_FULL_TITLE_ROWS:  # Later rows are data, even if a value equals an expected name.
        wide_lines = [line for line in wide_lines if line <= full_lines[MAX_FULL_TITLE_ROWS]]
    named_lines = (line for line in wide_lines if not expected_names.isdisjoint(map(normalize_name, rows[line])))
    return next(chain(named_lines if expected_names else [], full_lines, rows))
