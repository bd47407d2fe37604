"""The table reader. Fields are read as strings, and converted to numbers only on request."""

from permscreen.io.tables.columns import find_column, find_name, normalize_name, require_column
from permscreen.io.tables.header import Header, read_header
from permscreen.io.tables.reader import read_rows, read_table, validate_no_total_row
from permscreen.io.tables.text import open_text
from permscreen.io.tables.values import (
    format_location,
    infer_column_types,
    parse_numbers,
    validate_no_stray_text,
)

__all__ = [
    "Header",
    "find_column",
    "find_name",
    "format_location",
    "infer_column_types",
    "normalize_name",
    "open_text",
    "parse_numbers",
    "read_header",
    "read_rows",
    "read_table",
    "require_column",
    "validate_no_stray_text",
    "validate_no_total_row",
]
