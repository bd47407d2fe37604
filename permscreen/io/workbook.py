"""A writer of .xlsx workbooks in which text is never parsed as a date, a number or a formula."""

from collections.abc import Mapping
from math import isfinite
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from permscreen.errors import InputError

MAX_SHEET_ROWS = 1_048_575
"""The limit of the format, less the header."""
MAX_CELL_LENGTH = 32_767
STRING_TRUNCATED = -2
"""The return value of XlsxWriter for text over `MAX_CELL_LENGTH`."""
TEXT_FORMAT = "@"
MIN_COLUMN_WIDTH = 12
MAX_COLUMN_WIDTH = 60
COLUMN_PADDING = 4
WIDTH_SAMPLE_ROWS = 1000
ROW_BATCH_SIZE = 10_000


def split_into_sheets(tables: Mapping[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """Return the tables by sheet name. One with more than `MAX_SHEET_ROWS` rows continues in `NAME_2`, `NAME_3`, ..."""
    return {
        name if number == 1 else f"{name}_{number}": table.iloc[start : start + MAX_SHEET_ROWS]
        for name, table in tables.items()
        for number, start in enumerate(range(0, len(table) or 1, MAX_SHEET_ROWS), start=1)
    }


def write_workbook(sheets: Mapping[str, pd.DataFrame], path: Path) -> None:
    """Write `sheets`, as `split_into_sheets` returns them, to `path`. Missing values are empty cells."""
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    with TemporaryDirectory(prefix="permscreen-") as directory:
        options = {"constant_memory": True, "tmpdir": directory, "use_zip64": True}
        try:
            with Workbook(path, options) as workbook:
                for name, table in sheets.items():
                    _write_sheet(workbook, name, table)
        except FileCreateError as error:
            raise error.args[0] from None  # The OSError.


def _write_sheet(workbook: Any, name: str, table: pd.DataFrame) -> None:
    sheet = workbook.add_worksheet(name)
    text_format = workbook.add_format({"num_format": TEXT_FORMAT})  # Editing such a cell does not convert it.
    header_format = workbook.add_format({"num_format": TEXT_FORMAT, "bold": True})

    def write_text(row: int, column: int, value: object) -> None:
        if sheet.write_string(row, column, str(value), text_format) == STRING_TRUNCATED:
            raise InputError(
                f"Table {name!r}, row {row:,}: column {table.columns[column]!r} has more than {MAX_CELL_LENGTH:,} "
                "characters, the limit of a spreadsheet cell. Shorten the value."
            )

    def write_number(row: int, column: int, value: float) -> None:
        (sheet.write_number if isfinite(value) else write_text)(row, column, value)

    writer_by_kind = {"b": sheet.write_boolean, "i": write_number, "u": write_number, "f": write_number}
    writers = [writer_by_kind.get(dtype.kind, write_text) for dtype in table.dtypes]
    for index, (label, column) in enumerate(table.items()):
        texts = [label, *(column.head(WIDTH_SAMPLE_ROWS) if writers[index] is write_text else ())]
        width = max(len(str(text)) for text in texts) + COLUMN_PADDING
        sheet.set_column(index, index, min(max(width, MIN_COLUMN_WIDTH), MAX_COLUMN_WIDTH))
        sheet.write_string(0, index, str(label), header_format)
    sheet.freeze_panes(1, 0)
    sheet.autofilter(0, 0, len(table), table.shape[1] - 1)

    for start in range(0, len(table), ROW_BATCH_SIZE):
        batch = table.iloc[start : start + ROW_BATCH_SIZE]
        rows = batch.astype(object).where(batch.notna(), None).to_numpy()
        for row, values in enumerate(rows.tolist(), start=start + 1):
            for index, value in enumerate(values):
                if value is not None:
                    writers[index](row, index, value)
