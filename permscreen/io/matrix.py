"""A cells x features matrix in a store, read in chunks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from permscreen.errors import InputError
from permscreen.io.elements import (
    MAX_CELLS,
    SPARSE_CLASS_BY_ENCODING,
    ColumnSubset,
    get_encoding,
    is_frame,
    is_on_disk,
    make_canonical,
    to_native_dtype,
    validate_zarr_chunks,
)
from permscreen.io.store import Store

MAX_FEATURES = 5_000_000
CHUNK_ENTRIES = 2**21
"""The default chunk size, at which a transposition stays within the CPU's cache."""
MAX_STORAGE_CHUNK_ENTRIES = 2**26
MAX_CHUNK_LINES = 2**16
"""A row index within a chunk must fit 16 bits."""
SAMPLE_CHUNK_COUNT = 3
SAMPLE_ENTRIES = 20_000
LAST_SAMPLE_QUANTILE = 0.9


class SparseChunk(NamedTuple):
    """Consecutive lines of a sparse matrix, as stored: indices may be unsorted or repeated, and values zero."""

    indptr: NDArray[np.int64]
    indices: NDArray[Any]
    data: NDArray[Any]


def is_count(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Return whether each value is a non-negative integer."""
    return np.isfinite(values) & (values >= 0) & (values == np.floor(values))


@dataclass(frozen=True, eq=False)
class StoredMatrix:
    """The matrix at `path` of `store`. A line is a row, or a column if the matrix `is_column_major`."""

    store: Store
    path: str

    def __str__(self) -> str:
        return f"{self.path} of {self.store.name}"

    @cached_property
    def _subset(self) -> ColumnSubset | None:
        node = self.store.get_node(self.path)
        return node if isinstance(node, ColumnSubset) else None

    @cached_property
    def _node(self) -> Any:
        node = self._subset.node if self._subset else self.store.get_node(self.path)
        with self.store.translate_read_errors(f"{self.path!r} as numbers"):
            if is_frame(node):
                return self.store.read_element(self.path).to_numpy(np.float64, na_value=np.nan)
        return node.tocsr() if hasattr(node, "tocsr") and node.format != "csc" else node

    @cached_property
    def _sparse_arrays(self) -> SparseChunk | None:
        """The whole sparse matrix, with only `indptr` in memory. None for a dense matrix."""
        node = self._node
        with self.store.translate_read_errors(repr(self.path)):
            if hasattr(node, "indptr"):
                arrays = SparseChunk(node.indptr[:].astype(np.int64), node.indices, node.data)
            elif get_encoding(node) in SPARSE_CLASS_BY_ENCODING:
                validate_zarr_chunks(node)
                arrays = SparseChunk(node["indptr"][:].astype(np.int64), node["indices"], node["data"])
            else:
                return None
            is_monotonic = arrays.indptr[0] == 0 and (np.diff(arrays.indptr) >= 0).all()
            is_in_bounds = arrays.indptr[-1] <= min(arrays.indices.shape[0], arrays.data.shape[0])
            line_count = self._stored_shape[self.is_column_major]
            if not (is_monotonic and is_in_bounds and len(arrays.indptr) == line_count + 1):
                raise ValueError("indptr is inconsistent with the shape and the number of values")
        return arrays

    @cached_property
    def is_column_major(self) -> bool:
        """Whether the format is CSC."""
        with self.store.translate_read_errors(repr(self.path)):
            return get_encoding(self._node) == "csc_matrix" or getattr(self._node, "format", "") == "csc"

    @property
    def is_dense(self) -> bool:
        return self._sparse_arrays is None

    @cached_property
    def _stored_shape(self) -> tuple[int, int]:
        node = self._node
        with self.store.translate_read_errors(repr(self.path)):
            shape: Any = getattr(node, "shape", node.attrs.get("shape", ()) if is_on_disk(node) else ())
            if np.shape(shape) != (2,) or np.dtype(getattr(node, "dtype", float)).kind not in "biuf":
                raise InputError(f"{self} is not a matrix of numbers. Name a matrix with a row for each cell.")
            row_count, column_count = map(int, shape)
        if not (0 < row_count <= MAX_CELLS and 0 < column_count <= MAX_FEATURES):
            raise InputError(
                f"{self} has {row_count:,} cells and {column_count:,} features. It needs 1 to {MAX_CELLS:,} cells "
                f"and 1 to {MAX_FEATURES:,} features."
            )
        if self._subset and self._subset.stored_column_count != column_count:
            raise InputError(f"{self} has {column_count:,} columns for {self._subset.stored_column_count:,} features.")
        return row_count, column_count

    @property
    def shape(self) -> tuple[int, int]:
        row_count, column_count = self._stored_shape
        return row_count, len(self._subset.columns) if self._subset else column_count

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        """The number of stored entries before each line, with shape (line_count + 1,)."""
        if self._sparse_arrays is None:
            return np.arange(self.shape[0] + 1, dtype=np.int64) * self._stored_shape[1]
        indptr = self._sparse_arrays.indptr
        if self._subset and self.is_column_major:
            columns = self._subset.columns
            return indptr[np.append(columns, columns[-1] + 1)] - indptr[columns[0]]
        return indptr

    @cached_property
    def _storage_chunk_rows(self) -> int:
        """The number of rows of a dense matrix that are compressed together."""
        return (self._node.chunks or (1,))[0] if self.is_dense and is_on_disk(self._node) else 1

    @property
    def chunk_entries(self) -> int:
        """The chunk size that is read fastest."""
        return max(CHUNK_ENTRIES, min(self._storage_chunk_rows * self._stored_shape[1], MAX_STORAGE_CHUNK_ENTRIES))

    def get_span(self, start: int, entry_count: int) -> range:
        """Return the lines from `start` with about `entry_count` entries, aligned to storage chunks if possible."""
        stop = int(np.searchsorted(self.offsets, self.offsets[start] + entry_count, "right")) - 1
        stop = min(max(stop, start + 1), start + MAX_CHUNK_LINES)
        aligned_stop = stop - stop % self._storage_chunk_rows
        is_last = stop == len(self.offsets) - 1
        return range(start, stop if is_last or aligned_stop <= start else aligned_stop)

    def iter_spans(self, entry_count: int) -> Iterator[range]:
        """Partition the lines into spans of about `entry_count` entries."""
        start = 0
        while start < len(self.offsets) - 1:
            lines = self.get_span(start, entry_count)
            yield lines
            start = lines.stop

    def read_dense_rows(self, rows: range) -> NDArray[Any]:
        """Read `rows` of a dense matrix."""
        with self.store.translate_read_errors(repr(self.path)):
            values = self._node[rows.start : rows.stop]
            return _to_kernel_dtype(values[:, self._subset.columns] if self._subset else values)

    def read_chunk(self, lines: range) -> SparseChunk:
        """Read `lines` of a sparse matrix. The indices are not validated."""
        if self._subset is None:
            return self._read_stored_chunk(lines)
        if self.is_column_major:
            columns = self._subset.columns[lines.start : lines.stop]
            stored_lines = range(columns[0], columns[-1] + 1)
            block = self._build_csr(self._read_stored_chunk(stored_lines), self.shape[0])[columns - columns[0]]
        else:
            block = self._build_csr(self._read_stored_chunk(lines), self._stored_shape[1])[:, self._subset.columns]
        return SparseChunk(block.indptr.astype(np.int64), block.indices, block.data)

    def _read_stored_chunk(self, lines: range) -> SparseChunk:
        assert self._sparse_arrays is not None
        indptr, indices, data = self._sparse_arrays
        entries = slice(int(indptr[lines.start]), int(indptr[lines.stop]))
        offsets = indptr[lines.start : lines.stop + 1] - entries.start
        with self.store.translate_read_errors(repr(self.path)):
            return SparseChunk(offsets, _to_kernel_dtype(indices[entries]), _to_kernel_dtype(data[entries]))

    def _build_csr(self, chunk: SparseChunk, line_length: int) -> Any:
        with self.store.translate_read_errors(repr(self.path)):
            block = sparse.csr_array((chunk.data, chunk.indices, chunk.indptr), (len(chunk.indptr) - 1, line_length))
            block.check_format()
        return block

    def read_block(self, lines: range) -> Any:
        """Read `lines` as an array or a canonical SciPy matrix, with cells as rows."""
        if self.is_dense:
            return self.read_dense_rows(lines)
        block = make_canonical(self._build_csr(self.read_chunk(lines), self.shape[not self.is_column_major]))
        return block.T if self.is_column_major else block

    def read_all(self) -> Any:
        """Read the whole matrix as a canonical CSR matrix."""
        blocks = [sparse.csr_array(self.read_block(lines)) for lines in self.iter_spans(self.chunk_entries)]
        return (sparse.hstack if self.is_column_major else sparse.vstack)(blocks, "csr")

    def compute_column_sums(self) -> NDArray[np.float64]:
        """Sum each feature over all cells."""
        sums = np.zeros(self.shape[1])
        for lines in self.iter_spans(self.chunk_entries):
            block = self.read_block(lines)
            columns = slice(lines.start, lines.stop) if self.is_column_major else slice(None)
            sums[columns] += np.ones(block.shape[0]) @ block
        return sums

    @cached_property
    def sampled_values(self) -> NDArray[Any]:
        """Stored values from the start, the middle and near the end of the matrix."""
        last_start = LAST_SAMPLE_QUANTILE * (len(self.offsets) - 2)
        starts = np.unique(np.linspace(0, last_start, SAMPLE_CHUNK_COUNT).astype(int))
        spans = [self.get_span(int(start), SAMPLE_ENTRIES) for start in starts]
        if self.is_dense:
            return np.concatenate([self.read_dense_rows(span).ravel() for span in spans])
        return np.concatenate([self.read_chunk(span).data for span in spans])

    @property
    def estimated_total(self) -> float:
        """The sum of a count matrix, estimated from `sampled_values`.

        For CSC it is the entry count, a lower bound, because a sample of a few genes is not representative.
        """
        if self.is_column_major or not len(self.sampled_values):
            return float(self.offsets[-1])
        return float(self.offsets[-1] * self.sampled_values.mean())

    @property
    def has_counts(self) -> bool:
        """Whether all of `sampled_values` are counts."""
        return bool(is_count(self.sampled_values).all())


def _to_kernel_dtype(values: Any) -> NDArray[Any]:
    return np.ascontiguousarray(values, np.uint8) if values.dtype == bool else to_native_dtype(values)
