"""The results computed so far. A run, a shard, a merge and a resumed run all fill the same store."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from permscreen.execution.spill import PairArrayAllocator
from permscreen.screen.analysis import Ints

type PairRows = dict[str, NDArray[Any]]
"""Columns of equal length. `pair` holds indices into `Plan.pairs`."""
type TaskResult = dict[str, PairRows]
"""New rows for some tables of the store, by the keys of `ResultStore.tables`."""


class PairTable:
    """Columns for the few pairs that have them, in the order of insertion."""

    def __init__(self, pair_count: int, allocator: PairArrayAllocator) -> None:
        self._allocator = allocator
        self._row_numbers = allocator.allocate_array((pair_count,), self._row_number_type)  # counted from 1
        self._columns: PairRows = {}
        self._row_count = 0

    _row_number_type: type = np.uint32

    def __len__(self) -> int:
        return self._row_count

    @property
    def column_names(self) -> list[str]:
        return list(self._columns)

    def list_pairs(self) -> Ints:
        """Return the pairs that have a row, in increasing order."""
        return np.flatnonzero(self._row_numbers)

    def has_pairs(self, pairs: Ints | slice) -> NDArray[np.bool_]:
        """Return which of `pairs` have a row."""
        return self._row_numbers[pairs] > 0

    def get_column(self, name: str, pairs: Ints) -> NDArray[Any]:
        """Return a column for `pairs`, all of which must have a row."""
        return self._columns[name][self._get_rows(pairs)]

    def get_column_or_nan(self, name: str, pairs: Ints) -> NDArray[np.floating]:
        """Return a float column for `pairs`, with NaN for those without a row."""
        if not self._row_count:
            return np.full(len(pairs), np.nan)
        has_row = self.has_pairs(pairs)
        values = np.full(len(pairs), np.nan, self._columns[name].dtype)
        values[has_row] = self.get_column(name, pairs[has_row])
        return values

    def put_rows(self, rows: PairRows) -> None:
        """Add pairs, or replace their rows."""
        pairs = rows["pair"]
        new_pairs = pairs[~self.has_pairs(pairs)]
        columns = {name: values for name, values in rows.items() if name != "pair"}
        for name, values in columns.items():
            self._reserve_rows(name, values, self._row_count + len(new_pairs))
        self._number_rows(new_pairs)
        self._row_count += len(new_pairs)
        indices = self._get_rows(pairs)
        for name, values in columns.items():
            self._columns[name][indices] = values

    def _get_rows(self, pairs: Ints) -> Ints:
        return self._row_numbers[pairs] - 1

    def _number_rows(self, new_pairs: Ints) -> None:
        self._row_numbers[new_pairs] = np.arange(len(new_pairs)) + self._row_count + 1

    def _reserve_rows(self, name: str, values: NDArray[Any], row_count: int) -> None:
        column = self._columns.setdefault(name, values[:0].copy())
        if row_count > len(column):
            capacity = min(2 * row_count, len(self._row_numbers))
            self._columns[name] = self._allocator.allocate_array((capacity, *values.shape[1:]), values.dtype)
            self._columns[name][: len(column)] = column


class DensePairTable(PairTable):
    """Columns that nearly all pairs have. Row i is pair i, and holds zeros until it is put."""

    _row_number_type = np.bool_

    def __getitem__(self, name: str) -> NDArray[Any]:
        """Return a column over all pairs of the plan, without a copy."""
        return self._columns[name]

    def _get_rows(self, pairs: Ints) -> Ints:
        return pairs

    def _number_rows(self, new_pairs: Ints) -> None:
        self._row_numbers[new_pairs] = True

    def _reserve_rows(self, name: str, values: NDArray[Any], row_count: int) -> None:
        if name not in self._columns:
            self._columns[name] = self._allocator.allocate_array(
                (len(self._row_numbers), *values.shape[1:]), values.dtype
            )


class ResultStore:
    """The tables of one job."""

    def __init__(self, pair_count: int, allocator: PairArrayAllocator | None = None) -> None:
        self.allocator = allocator or PairArrayAllocator()
        self.states = DensePairTable(pair_count, self.allocator)
        """`status`, `statistic`, `draws` and `losses` (K) of every pair that has been started."""
        self.scores = DensePairTable(pair_count, self.allocator)
        """`score` and `information` of the pairs of the centered score test."""
        self.effects = DensePairTable(pair_count, self.allocator)
        self.history = PairTable(pair_count, self.allocator)
        """`left`, `right` and `loss_times` of the pairs that may be continued, or reported at an earlier draw."""
        self.tails = PairTable(pair_count, self.allocator)
        self.improvement = PairTable(pair_count, self.allocator)
        self.target_draws = PairTable(pair_count, self.allocator)
        """The draws of the target test, on one pair of the target in each job: see `execution.target_tracker`."""
        self.tables: dict[str, PairTable] = {
            "states": self.states,
            "scores": self.scores,
            "effects": self.effects,
            "history": self.history,
            "tails": self.tails,
            "improvement": self.improvement,
            "target_draws": self.target_draws,
        }
        """By the names that shard and checkpoint files use."""

    def apply_result(self, result: TaskResult) -> None:
        """Add the rows of `result`."""
        for name, rows in result.items():
            self.tables[name].put_rows(rows)
