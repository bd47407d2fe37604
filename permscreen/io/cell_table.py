"""Join `data.cell_table` to the cell metadata."""

from pathlib import Path

import numpy as np
import pandas as pd

from permscreen.errors import InputError, format_name_list
from permscreen.io.barcodes import CellMatcher
from permscreen.io.tables import infer_column_types


def join_cell_table(cells: CellMatcher, table: pd.DataFrame, path: Path) -> tuple[pd.DataFrame, list[str]]:
    """Return `cells.obs` with the columns of `table`, which replace any of the same name, and notes for the user."""
    obs = cells.obs
    match = cells.match_table(table, path)
    matched_rows = table.assign(**{match.column: match.rows})[match.rows >= 0].drop_duplicates()
    is_conflict = matched_rows[match.column].duplicated()
    if is_conflict.any():
        line = is_conflict.idxmax()
        barcode = table.at[line, match.column]
        raise InputError(f"{path}, line {line}: the cell {barcode!r} has another, different row. Keep one.")
    columns = matched_rows.drop(columns=match.column)
    if cells.lanes is not None:
        columns = columns.drop(columns="lane", errors="ignore")
    columns = infer_column_types(columns, path).set_axis(pd.Index(matched_rows[match.column]))

    notes = []
    if absent_count := len(obs) - len(columns):
        notes.append(f"{path.name} has no row for {absent_count:,} cells.")
        columns = columns.astype(dict.fromkeys(columns.select_dtypes(np.int64), "Int64"))
    if unmatched_count := np.count_nonzero(match.rows < 0):
        notes.append(f"{path.name} has {unmatched_count:,} rows for cells that the data lacks.")
    replaced_names = columns.columns.intersection(obs.columns)
    if len(replaced_names):
        notes.append(f"{path.name} replaces the data's own {format_name_list(replaced_names)}.")
    columns = columns.reindex(range(len(obs))).set_axis(obs.index)
    return pd.concat([obs.drop(columns=replaced_names), columns], axis=1), notes
