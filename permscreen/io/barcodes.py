"""Match the rows of a table to cells by barcode. The barcode and lane columns are identified by their content."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from permscreen.errors import InputError, format_name_list
from permscreen.io import names
from permscreen.io.tables import find_column, find_name, normalize_name

MIN_MATCHED_FRACTION = 0.5
"""The fraction of the table's barcodes or of the cells, whichever are fewer, that must match."""
RIVAL_MATCHED_FRACTION = 0.9
"""A column that matches this fraction of the best column's cells is an alternative barcode column."""
SAMPLE_ROW_COUNT = 2_000
MAX_LANE_COUNT = 5_000
NUCLEOTIDE_PATTERN = r"[ACGT]{12,}"


class CellMatch(NamedTuple):
    """The result of matching one column of a table to the cells."""

    column: str
    rows: NDArray[np.intp]
    """The cell index of each row of the table, or -1."""
    matched_count: int
    """The number of distinct cells matched."""
    has_repeated_barcodes: bool
    """Whether some spelling was rejected because a barcode in the table denotes several cells."""


@dataclass(frozen=True, eq=False)
class CellMatcher:
    """Matches tables to the cells of a dataset.

    Attributes
    ----------
    barcodes
        The name of each cell in its own file.
    obs
        The cell metadata, in which lane columns are searched.
    lanes
        The categorical lane of each cell, if the dataset has several files.
    """

    barcodes: pd.Index
    obs: pd.DataFrame
    lanes: pd.Series | None

    def match_table(self, table: pd.DataFrame, source: object) -> CellMatch:
        """Match the column of `table` that names the most cells. Raises an InputError if none or several do."""
        named_column = find_column(table, names.BARCODE_COLUMNS)
        default_column = named_column or str(table.columns[0])
        matches = [self._match_column(table, default_column)]
        if named_column and matches[0].matched_count >= RIVAL_MATCHED_FRACTION * min(len(table), len(self.barcodes)):
            return matches[0]  # No other column can supersede it.
        other_columns = self._find_candidate_columns(table.drop(columns=default_column))
        matches += [self._match_column(table, column) for column in other_columns]
        best_count = max(match.matched_count for match in matches)
        rivals = [match for match in matches if match.matched_count >= RIVAL_MATCHED_FRACTION * best_count]
        match = rivals[0]
        # A column with few distinct values, such as a flag, must not pass by matching a few cells named by numbers.
        barcode_count = max(table[column].nunique() for column in {default_column, match.column})
        if match.matched_count < MIN_MATCHED_FRACTION * min(barcode_count, len(self.barcodes)):
            repeated_matches = [candidate for candidate in matches if candidate.has_repeated_barcodes]
            raise self._make_mismatch_error(table, source, repeated_matches[0] if repeated_matches else match)
        if match.column != named_column and any(not np.array_equal(rival.rows, match.rows) for rival in rivals):
            raise InputError(
                f"{source}: the columns {format_name_list(rival.column for rival in rivals)} all name cells of the "
                "data, but not the same ones. Rename the column of barcodes to `cell_barcode`."
            )
        return match

    def _make_mismatch_error(self, table: pd.DataFrame, source: object, match: CellMatch) -> InputError:
        values = table[match.column]
        fix = "Use the same names in both."
        if match.has_repeated_barcodes:
            fix = "The data repeats barcodes: add a `lane` column to both, or make the barcodes unique."
        return InputError(
            f"{source}: only {match.matched_count:,} of the {values.nunique():,} barcodes in its column "
            f"{match.column!r} name one of the data's {len(self.barcodes):,} cells. "
            f"It has {values.iloc[match.rows.argmin()]!r}, and the data {self.barcodes[0]!r}. {fix}"
        )

    @cached_property
    def _stems(self) -> pd.Index:
        return _extract_stems(self.barcodes)

    def _find_candidate_columns(self, table: pd.DataFrame) -> Iterator[str]:
        """Yield the columns in which a sample of rows has a cell's barcode, with any prefix or suffix."""
        sample = table.iloc[:: max(len(table) // SAMPLE_ROW_COUNT, 1)]
        known_stems = self._stems.unique()
        for name, column in sample.items():
            values = pd.Index(column.astype(str))
            if (known_stems.get_indexer(_extract_stems(values)) >= 0).any():
                yield str(name)

    def _match_column(self, table: pd.DataFrame, column: str) -> CellMatch:
        best = CellMatch(column, np.full(len(table), -1), 0, has_repeated_barcodes=False)
        for cell_keys, row_keys in self._iter_spellings(table, column):
            is_unique = ~cell_keys.duplicated(keep=False)
            if not is_unique.all() and (cell_keys[~is_unique].unique().get_indexer(row_keys) >= 0).any():
                best = best._replace(has_repeated_barcodes=True)
                continue
            rows = np.append(np.flatnonzero(is_unique), -1)[cell_keys[is_unique].get_indexer(row_keys)]
            matched_count = np.count_nonzero(np.bincount(rows[rows >= 0]))
            if matched_count > best.matched_count:
                best = best._replace(rows=rows, matched_count=int(matched_count))
            if (best.rows >= 0).all() or best.matched_count == len(self.barcodes):
                break
        return best

    def _iter_spellings(self, table: pd.DataFrame, column: str) -> Iterator[tuple[pd.Index, pd.Index]]:
        """Yield join keys for the cells and the rows, for each convention of naming cells. Earlier ones win ties."""
        values = pd.Index(table[column].astype(str))
        cells = _remove_suffix(self.barcodes)
        rows = _remove_suffix(values)
        if self.lanes is None:
            for obs_column, table_column in self._find_shared_lane_columns(table):
                yield _join_keys(self.obs[obs_column], cells), _join_keys(table[table_column], rows)
            yield self.barcodes, values
            yield cells, rows
        else:
            lane_column = find_column(table, names.LANE_COLUMNS)
            if lane_column is not None and table[lane_column].isin(self.lanes.cat.categories).any():
                yield _join_keys(self.lanes, cells), _join_keys(table[lane_column], rows)
                yield _join_keys(self.lanes, self._stems), _join_keys(table[lane_column], _extract_stems(values))
                return
            yield cells, rows
            yield _join_keys(self.lanes, cells), rows
            if not values.str.endswith("-1").all():  # `cellranger aggr` numbers the lanes in the suffix.
                yield cells + "-" + pd.Index(self.lanes.cat.codes + 1).astype(str), values
        if self._stems.has_duplicates:
            row_stems = _extract_stems(values)
            for cell_lanes, row_lanes in self._iter_lane_column_pairs(table.drop(columns=column)):
                yield _join_keys(cell_lanes, self._stems), _join_keys(row_lanes, row_stems)

    def _find_shared_lane_columns(self, table: pd.DataFrame) -> list[tuple[str, str]]:
        """Return the names in `obs` and in `table` of the first standard lane column that both have, if any."""
        shared_names = set(map(normalize_name, self.obs.columns)) & set(map(normalize_name, table.columns))
        name = find_name(shared_names, names.LANE_COLUMNS)
        return [] if name is None else [(str(find_column(self.obs, [name])), str(find_column(table, [name])))]

    def _iter_lane_column_pairs(self, table: pd.DataFrame) -> Iterator[tuple[pd.Series, pd.Series]]:
        """Pair each column of `obs` that makes the barcodes unique with each column of `table` with its values."""
        is_repeated = self._stems.duplicated(keep=False)
        for _, cell_lanes in self.obs.items():
            lane_names = pd.Index(cell_lanes.unique())
            if len(lane_names) > MAX_LANE_COUNT:
                continue
            if _join_keys(cell_lanes[is_repeated], self._stems[is_repeated]).has_duplicates:
                continue
            for _, row_lanes in table.items():
                if row_lanes.head(SAMPLE_ROW_COUNT).astype(str).isin(lane_names.astype(str)).any():
                    yield cell_lanes, row_lanes


def _remove_suffix(barcodes: pd.Index) -> pd.Index:
    return barcodes.str.removesuffix("-1")


def _extract_stems(barcodes: pd.Index) -> pd.Index:
    """Return the nucleotide sequence in each barcode, or the barcode without `-1` if it has none."""
    return _remove_suffix(barcodes).str.replace(rf"^(?:.*[^ACGT])?({NUCLEOTIDE_PATTERN}).*$", r"\1", regex=True)


def _join_keys(lanes: pd.Series, barcodes: pd.Index) -> pd.Index:
    return pd.Index(lanes.astype(str).fillna("")) + "_" + barcodes
