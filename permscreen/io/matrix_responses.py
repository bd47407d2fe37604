"""Responses from a matrix of any size: one scan transposes the requested genes into compact column-major blocks."""

import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from permscreen.errors import InputError
from permscreen.io.matrix import StoredMatrix
from permscreen.io.modalities import find_count_layers
from permscreen.io.responses import COUNTS, FINITE_NUMBERS, Domain, MapFunction, ResponseColumns
from permscreen.kernels.transpose import (
    count_column_entries,
    narrow_values,
    scatter_entries,
    transpose_dense,
    transpose_sparse,
)

MAX_CHUNK_COUNT = 512
"""Reading one gene visits every block, so a larger matrix gets larger chunks."""
MIN_CHUNK_ENTRIES = 2**16
WORKING_BYTES_PER_ENTRY = 32
"""The peak memory for each entry of a chunk while it is read and transposed."""


@dataclass(frozen=True, eq=False)
class ColumnBlock:
    """The requested genes' entries in one chunk. A slot is a gene's index among the requested genes."""

    first_row: int
    first_slot: int
    offsets: NDArray[np.int64]
    """The start in `entries` of each slot from `first_slot` on, with shape (slot_count + 1,)."""
    entries: NDArray[Any]
    """Rows of (cell - first_row, value), or for a dense matrix rows of (value), one for every cell."""


class _StoredBlock(NamedTuple):
    first_row: int
    first_slot: int
    offsets: memoryview
    """Indexing a memoryview is faster than indexing an array."""
    entries: NDArray[Any]
    file_offset: int | None
    """If set, the entries are in the spill file, and `entries` has no rows."""


class BlockColumns:
    """Blocks in memory up to `memory` bytes. Further blocks spill to an unlinked temporary file."""

    def __init__(self, row_count: int, genes: NDArray[np.int64], memory: int) -> None:
        self._row_count = row_count
        self._free_bytes = memory
        self._slot_by_column = {column: slot for slot, column in enumerate(genes.tolist())}
        self._blocks: list[_StoredBlock] = []

    @cached_property
    def _spill_file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def add_block(self, block: ColumnBlock) -> None:
        """Store `block` in memory if it fits, and otherwise in the spill file."""
        entries = block.entries
        file_offset = None
        self._free_bytes -= block.offsets.nbytes
        if entries.nbytes <= max(self._free_bytes, 0):
            self._free_bytes -= entries.nbytes
        else:
            file_offset = self._spill_file.tell()
            self._spill_file.write(entries.data)
            self._spill_file.flush()
            entries = entries[:0].copy()
        self._blocks.append(_StoredBlock(block.first_row, block.first_slot, block.offsets.data, entries, file_offset))

    def __getitem__(self, column: int) -> NDArray[np.float64]:
        slot = self._slot_by_column[column]
        values = np.zeros(self._row_count)
        for first_row, first_slot, offsets, entries, file_offset in self._blocks:
            if not 0 <= slot - first_slot < len(offsets) - 1:
                continue
            start = offsets[slot - first_slot]
            stop = offsets[slot - first_slot + 1]
            if file_offset is not None and stop > start:
                entries = np.empty((stop - start, entries.shape[1]), entries.dtype)
                os.preadv(self._spill_file.fileno(), [entries.data], file_offset + start * entries.strides[0])
                start = 0
                stop = len(entries)
            if entries.shape[1] == 1:
                values[first_row : first_row + stop - start] = entries[start:stop, 0]
            else:
                scatter_entries(entries, start, stop, first_row, values)
        return values


@dataclass(frozen=True, eq=False)
class MatrixResponses:
    """The matrices of the lanes, stacked by rows."""

    lanes: tuple[StoredMatrix, ...]
    names: pd.Index
    domain: Domain = FINITE_NUMBERS
    """Loading a value outside the domain raises an InputError."""

    @property
    def shape(self) -> tuple[int, int]:
        return sum(matrix.shape[0] for matrix in self.lanes), len(self.names)

    def load_columns(self, indices: Sequence[int], memory: int, jobs: int, map: MapFunction = map) -> ResponseColumns:
        """Load and validate the responses `indices` in about `memory` bytes, with `jobs` threads run by `map`."""
        genes = np.unique(np.asarray(indices, np.int64))
        stored_entries = sum(int(matrix.offsets[-1]) for matrix in self.lanes)
        preferred_entries = max(stored_entries // MAX_CHUNK_COUNT, *(matrix.chunk_entries for matrix in self.lanes))
        affordable_entries = max(memory // (2 * jobs * WORKING_BYTES_PER_ENTRY), MIN_CHUNK_ENTRIES)
        chunk_entries = min(preferred_entries, affordable_entries)
        working_bytes = jobs * min(chunk_entries, stored_entries) * WORKING_BYTES_PER_ENTRY
        columns = BlockColumns(self.shape[0], genes, memory - working_bytes)
        first_row = 0
        for matrix in self.lanes:
            spans = _iter_required_spans(matrix, genes, chunk_entries)
            for block in map(partial(self._read_block, matrix, first_row, genes), spans):
                columns.add_block(block)
            first_row += matrix.shape[0]
        return columns

    def _read_block(self, matrix: StoredMatrix, first_row: int, genes: NDArray[np.int64], span: range) -> ColumnBlock:
        if matrix.is_column_major:
            block = _read_csc_block(matrix, first_row, genes, span)
        elif matrix.is_dense:
            block = _read_dense_block(matrix, first_row, genes, span)
        else:
            block = _read_csr_block(matrix, first_row, genes, span)
        self._validate_domain(block, matrix, genes)
        return block

    def _validate_domain(self, block: ColumnBlock, matrix: StoredMatrix, genes: NDArray[np.int64]) -> None:
        values = block.entries[:, -1]
        if values.dtype.kind == "u" and self.domain.contains(np.array(np.iinfo(values.dtype).max)):
            return  # A domain that contains the largest value of an unsigned type contains all its values.
        is_valid = self.domain.contains(values)
        if is_valid.all():
            return
        entry = int(is_valid.argmin())
        slot = int(np.searchsorted(block.offsets, entry, "right")) - 1
        row = entry - block.offsets[slot] if matrix.is_dense else block.entries[entry, 0]
        location = f"for {self.names[genes[block.first_slot + slot]]!r} in cell {block.first_row + int(row) + 1:,}"
        raise make_domain_error(matrix, float(values[entry]), self.domain, location)


def _iter_required_spans(matrix: StoredMatrix, genes: NDArray[np.int64], chunk_entries: int) -> Iterator[range]:
    """Yield the spans to read. Those of a CSC matrix are trimmed to their first and last requested gene."""
    for span in matrix.iter_spans(chunk_entries):
        if not matrix.is_column_major:
            yield span
        elif len(span_genes := genes[slice(*np.searchsorted(genes, [span.start, span.stop]))]):
            yield range(int(span_genes[0]), int(span_genes[-1]) + 1)


def _get_lossless_dtype(values: NDArray[Any]) -> type:
    return np.float32 if values.dtype == np.float32 else np.float64


def _read_csr_block(matrix: StoredMatrix, first_row: int, genes: NDArray[np.int64], rows: range) -> ColumnBlock:
    chunk = matrix.read_chunk(rows)
    entry_counts = np.zeros(matrix.shape[1], np.int64)
    if not count_column_entries(chunk.indices, entry_counts):
        raise InputError(f"{matrix} is corrupt: it has a column index out of bounds. Save it again.")
    offsets = np.concatenate([[0], np.cumsum(entry_counts[genes])])
    for dtype in (np.uint16, _get_lossless_dtype(chunk.data)):
        cursors = np.full(matrix.shape[1], -1, np.int64)
        cursors[genes] = offsets[:-1]
        entries = np.empty((offsets[-1], 2), dtype)
        if transpose_sparse(*chunk, cursors, entries, dtype is np.uint16):
            break
    return ColumnBlock(first_row + rows.start, 0, offsets, entries)


def _read_dense_block(matrix: StoredMatrix, first_row: int, genes: NDArray[np.int64], rows: range) -> ColumnBlock:
    dense = matrix.read_dense_rows(rows)
    narrow = np.empty(dense.shape, np.uint16)
    dense = narrow if narrow_values(dense.ravel(), narrow.ravel()) else np.asarray(dense, _get_lossless_dtype(dense))
    values = np.empty((len(genes), len(rows)), dense.dtype)
    transpose_dense(dense, genes, values)
    return ColumnBlock(first_row + rows.start, 0, np.arange(len(genes) + 1) * len(rows), values.reshape(-1, 1))


def _read_csc_block(matrix: StoredMatrix, first_row: int, genes: NDArray[np.int64], columns: range) -> ColumnBlock:
    first_slot, stop_slot = np.searchsorted(genes, [columns.start, columns.stop]).tolist()
    indptr, rows, values = matrix.read_chunk(columns)
    if len(rows) and not 0 <= rows.min() <= rows.max() < matrix.shape[0]:
        raise InputError(f"{matrix} is corrupt: it has a row index out of bounds. Save it again.")
    is_requested = np.isin(columns, genes[first_slot:stop_slot])
    entry_counts = np.diff(indptr)
    if not is_requested.all():
        is_requested_entry = np.repeat(is_requested, entry_counts)
        rows = rows[is_requested_entry]
        values = values[is_requested_entry]
    with np.errstate(invalid="ignore"):
        fits_uint16 = np.array_equal(values.astype(np.uint16), values)
    dtype = np.min_scalar_type(max(matrix.shape[0], np.iinfo(np.uint16).max)) if fits_uint16 else np.dtype(np.float64)
    entries = np.empty((len(rows), 2), dtype)
    entries[:, 0] = rows
    entries[:, 1] = values
    return ColumnBlock(first_row, first_slot, np.r_[0, np.cumsum(entry_counts[is_requested])], entries)


def make_domain_error(
    matrix: StoredMatrix, value: float, domain: Domain, location: str = "among its values"
) -> InputError:
    """Build the error for a `value` of `matrix` outside `domain`. It names any layer that holds counts."""
    if not np.isfinite(value):
        return InputError(f"{matrix} has {value} {location}. Remove or fill in missing and infinite values.")
    if domain != COUNTS:
        return InputError(f"{matrix} has {value:g} {location}, but `test.family` needs {domain.name}. Choose another.")
    parts = matrix.path.split("/")
    prefix = f"mod/{parts[1]}/" if parts[0] == "mod" else ""
    layers = [name for name in find_count_layers(matrix.store, prefix) if not matrix.path.endswith(name)]
    settings = " or ".join(f"`data.layer: {name}`" for name in layers)
    fix = f"Set {settings}, which holds counts" if layers else "No other layer holds counts. Give raw counts"
    return InputError(
        f"{matrix} has {value:g} {location}, so it does not hold counts. It may be normalized. "
        f"{fix}, or set `test.family: gaussian` to test these values as they are."
    )
