"""Row and column sums of the stacked expression matrices, computed in one scan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from permscreen.errors import InputError, format_name_list
from permscreen.io.matrix import StoredMatrix

PARTIAL_TOTAL_FRACTION = 0.5
"""A column with less than this fraction of the matrix's counts is not a library size."""


class MatrixSums(NamedTuple):
    """Sums with shape (cell_count,), and `gene_totals` with shape (gene_count,)."""

    cell_totals: NDArray[np.float64]
    genes_detected: NDArray[np.float64]
    mito_totals: NDArray[np.float64]
    gene_totals: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class MatrixSummary:
    """The expression matrices of the lanes, stacked by rows. They are scanned on first use."""

    lanes: Sequence[StoredMatrix]
    symbols: pd.Series
    """The symbol of each gene, or its id if it has none."""

    @property
    def cell_count(self) -> int:
        return sum(matrix.shape[0] for matrix in self.lanes)

    @property
    def has_counts(self) -> bool:
        """Whether the sampled values of all lanes are counts."""
        return all(matrix.has_counts for matrix in self.lanes)

    @cached_property
    def is_mito(self) -> NDArray[np.bool_]:
        """Whether each gene is mitochondrial."""
        return self.symbols.str.upper().str.startswith("MT-").to_numpy(bool)

    def is_partial_total(self, column: pd.Series) -> bool:
        """Return whether `column` is too small to be the total count. The matrix is scanned only if a sample agrees."""
        if not pd.api.types.is_numeric_dtype(column) or not self.has_counts:
            return False
        values = column.to_numpy(np.float64, na_value=np.nan)
        is_known = np.isfinite(values)
        if not is_known.any():
            return False
        mean = values[is_known].mean()
        estimated_bound = sum(
            matrix.estimated_total * (1 if matrix.is_column_major else PARTIAL_TOTAL_FRACTION) for matrix in self.lanes
        )
        if mean >= estimated_bound / len(values):
            return False
        return bool(mean < PARTIAL_TOTAL_FRACTION * self.sums.cell_totals[is_known].mean())

    def sum_excluding_genes(self, genes: NDArray[np.intp]) -> NDArray[np.float64]:
        """Return each cell's total over all genes but those with the indices `genes`."""
        weights = np.ones(len(self.symbols))
        weights[genes] = 0
        totals = np.zeros(self.cell_count)
        for rows, columns, block in self._iter_blocks():
            totals[rows] += block @ weights[columns]
        return totals

    def _iter_blocks(self) -> Iterator[tuple[slice, slice, Any]]:
        """Yield the rows, the columns and the values of each block of the stacked lanes."""
        first_row = 0
        for matrix in self.lanes:
            for span in matrix.iter_spans(matrix.chunk_entries):
                rows = range(matrix.shape[0]) if matrix.is_column_major else span
                columns = slice(span.start, span.stop) if matrix.is_column_major else slice(None)
                yield slice(first_row + rows.start, first_row + rows.stop), columns, matrix.read_block(span)
            first_row += matrix.shape[0]

    @cached_property
    def sums(self) -> MatrixSums:
        cell_totals, genes_detected, mito_totals = np.zeros((3, self.cell_count))
        sums = MatrixSums(cell_totals, genes_detected, mito_totals, np.zeros(len(self.symbols)))
        for rows, columns, block in self._iter_blocks():
            sums.cell_totals[rows] += block @ np.ones(block.shape[1])
            sums.gene_totals[columns] += np.ones(block.shape[0]) @ block
            sums.genes_detected[rows] += (block != 0).sum(axis=1)
            if self.is_mito[columns].any():
                sums.mito_totals[rows] += block @ self.is_mito[columns].astype(np.float64)
        if not np.isfinite(sums.gene_totals).all():
            genes = format_name_list(self.symbols[~np.isfinite(sums.gene_totals)])
            raise InputError(f"{self.lanes[0]} has NaN or infinite values for {genes}. Remove or fill them in.")
        return sums
