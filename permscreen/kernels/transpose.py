"""Kernels that transpose counts from cell-major to gene-major order.

An entry is a row of two numbers of one dtype: a cell index and its value. Indices are cast to unsigned integers,
which removes numba's check for negative indices.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.jit import jit_inline, jit_kernel
from permscreen.kernels.prefetch import prefetch_for_write

type Array = NDArray[Any]

DENSE_TILE_ROWS = 128
"""The number of rows transposed together, so that the source stays in the CPU's cache."""
PREFETCH_DISTANCE = 4
"""The number of entries between the one being written and the one prefetched."""
UINT16_LIMIT = 2**16


@jit_inline
def _fits_uint16(value: float) -> bool:
    """The range is checked first, because converting a float that is out of range is undefined."""
    return 0 <= value < UINT16_LIMIT and value == np.uint16(value)


@jit_kernel
def count_column_entries(indices: Array, counts: Array) -> bool:
    """Add each column's number of entries to `counts`. Returns False if an index is out of bounds."""
    for entry in range(len(indices)):
        column = np.uint64(indices[entry])
        if column >= np.uint64(len(counts)):
            return False
        counts[column] += 1
    return True


@jit_kernel
def transpose_sparse(
    indptr: Array, indices: Array, data: Array, cursors: Array, entries: Array, is_uint16: bool
) -> bool:
    """Write the entries of a CSR matrix in column-major order.

    Parameters
    ----------
    cursors : (column_count,)
        The index in `entries` of each column's next entry, or -1 to skip the column. Updated in place.
    entries : (entry_count, 2)
        The output.
    is_uint16
        Whether `entries` has that dtype. If so, returns False at the first value that does not fit.
    """
    for row in range(len(indptr) - 1):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            column = np.uint64(indices[entry])
            value = data[entry]
            cursor = cursors[column]
            if cursor >= 0:
                if is_uint16 and not _fits_uint16(value):
                    return False
                cursors[column] = cursor + 1
                entries[np.uint64(cursor), 0] = row
                entries[np.uint64(cursor), 1] = value
                # The hardware prefetcher cannot track thousands of write streams.
                prefetch_for_write(entries, 2 * (cursor + PREFETCH_DISTANCE))
    return True


@jit_kernel
def scatter_entries(entries: Array, start: int, stop: int, first_row: int, column: Array) -> None:
    """Add `entries[start:stop]`, whose rows count from `first_row`, to the dense `column`. Duplicates are summed."""
    for entry in range(np.uint64(start), np.uint64(stop)):
        column[np.uint64(first_row) + np.uint64(entries[entry, 0])] += entries[entry, 1]


@jit_kernel
def narrow_values(values: Array, output: Array) -> bool:
    """Copy `values` to the uint16 `output`, and return whether all fit. Without an early exit, the loop vectorizes."""
    has_mismatch = False
    for index in range(len(values)):
        value = values[index]
        narrowed = np.uint16(np.int32(value if (value >= 0) & (value < UINT16_LIMIT) else 0))
        output[index] = narrowed
        has_mismatch |= narrowed != value
    return not has_mismatch


@jit_kernel
def transpose_dense(dense: Array, columns: Array, output: Array) -> None:
    """Copy `dense[:, columns].T` to `output`, which has the shape (len(columns), len(dense))."""
    for first_row in range(0, len(dense), DENSE_TILE_ROWS):
        for slot in range(len(columns)):
            source = dense[first_row : first_row + DENSE_TILE_ROWS, columns[slot]]
            destination = output[slot, first_row : first_row + DENSE_TILE_ROWS]
            for row in range(len(source)):
                destination[row] = source[row]
