"""Per-cell depth and quality measures. Columns of `obs` take precedence, as a file may hold a subset of the genes."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from permscreen.errors import InputError, format_name_list, suggest_names
from permscreen.io import names
from permscreen.io.matrix_summary import MatrixSummary
from permscreen.io.tables import find_column, normalize_name, parse_numbers

DOMINANT_FRACTION = 0.02
"""Silencing a gene with this fraction of the total raises the relative expression of every other gene by 2%."""
MAX_DEPTH_GENE_FRACTION = 0.1
"""A total does not measure depth if one gene has this fraction of it, even with the dominant genes excluded."""
MIN_MEAN_LIBRARY_SIZE = 50
"""Dominant genes are excluded only while the mean total stays above this."""
PERCENT_MITO_COLUMNS = ("pctcountsmt", "pctcountsmito", "percentmt")
"""Normalized names of columns that hold percentages even if no value exceeds 1."""
AMBIENT_MAX_UMIS = 100
AMBIENT_MAX_FRACTION = 1 / 30
"""A barcode is certainly empty if its total is below both `AMBIENT_MAX_UMIS` and this fraction of a typical cell's."""
UNFILTERED_MIN_FRACTION = 0.1
"""A lane is unfiltered if at least this fraction of its barcodes are certainly empty."""
CELL_MIN_FRACTION = 0.1
"""In an unfiltered lane, the minimum total of a cell as a fraction of a typical cell's."""


def find_dominant_genes(gene_totals: NDArray[np.float64], cell_count: int, other_total: float = 0) -> NDArray[np.intp]:
    """Return the fewest top genes whose exclusion leaves none above `DOMINANT_FRACTION` of the total.

    If there is no such set, return the one that minimizes the largest remaining fraction. `other_total` is the part of
    the total that is due to genes outside `gene_totals`.
    """
    order = np.argsort(-gene_totals, kind="stable")
    remaining_totals = np.cumsum(gene_totals[order][::-1])[::-1] + other_total
    candidate_count = np.count_nonzero(remaining_totals >= MIN_MEAN_LIBRARY_SIZE * cell_count)
    if not candidate_count:
        return order[:0]
    largest_fractions = gene_totals[order[:candidate_count]] / remaining_totals[:candidate_count]
    return order[: np.argmin(np.maximum(largest_fractions, DOMINANT_FRACTION))]


def find_empty_droplets(totals: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Flag the empty droplets among one lane's UMI `totals`; none if the lane appears to be filtered.

    A typical cell's total is the UMI-weighted median, which is insensitive to the number of empty droplets.
    """
    sorted_totals = np.sort(totals[np.isfinite(totals) & (totals >= 0)])
    if not len(sorted_totals):
        return np.zeros(len(totals), bool)
    cumulative_totals = np.cumsum(sorted_totals)
    typical_total = sorted_totals[np.searchsorted(cumulative_totals, cumulative_totals[-1] / 2)]
    ambient_fraction = np.mean(sorted_totals < min(AMBIENT_MAX_UMIS, AMBIENT_MAX_FRACTION * typical_total))
    is_unfiltered = typical_total >= MIN_MEAN_LIBRARY_SIZE and ambient_fraction >= UNFILTERED_MIN_FRACTION
    return is_unfiltered & (totals < CELL_MIN_FRACTION * typical_total)


@dataclass(frozen=True, eq=False)
class CellTotals:
    """Each measure is a Series named after its column of `obs`, or unnamed if it is computed from the matrix."""

    obs: pd.DataFrame
    matrix: MatrixSummary
    library_column: str | None

    @cached_property
    def total_counts(self) -> pd.Series:
        """The total over all genes, for quality control."""
        if self.library_column is not None and find_column(self.obs, [self.library_column]) is None:
            hint = suggest_names(self.library_column, self.obs.columns)
            raise InputError(f"data.library_size: the cells have no column {self.library_column!r}. {hint}")
        column = self._read_column([self.library_column] if self.library_column else names.LIBRARY_SIZE_COLUMNS)
        return pd.Series(self.matrix.sums.cell_totals, self.obs.index) if column is None else column

    @cached_property
    def _dominant_genes(self) -> NDArray[np.intp]:
        if self.total_counts.name is not None:
            return np.empty(0, np.intp)
        return find_dominant_genes(self.matrix.sums.gene_totals, len(self.obs))

    @cached_property
    def library_size(self) -> pd.Series:
        """The total to adjust for. It excludes genes so abundant that their knockdown would change it."""
        if not len(self._dominant_genes):
            return self.total_counts
        totals = self.matrix.sum_excluding_genes(self._dominant_genes)
        # A cell with any counts keeps a finite logarithm.
        return pd.Series(np.maximum(totals, np.minimum(self.matrix.sums.cell_totals, 1)), self.obs.index)

    @property
    def library_size_notes(self) -> tuple[str, ...]:
        """A note for the user if `library_size` excludes genes."""
        if not len(self._dominant_genes):
            return ()
        genes = format_name_list(self.matrix.symbols.iloc[self._dominant_genes])
        return (f"The library size leaves out genes that dominate it: {genes}.",)

    @cached_property
    def measures_depth(self) -> bool:
        """False for a sum over so few genes that it reflects their expression and not the sequencing depth."""
        if self.total_counts.name is not None:
            return True
        gene_totals = np.delete(self.matrix.sums.gene_totals, self._dominant_genes)
        return bool(gene_totals.max() < MAX_DEPTH_GENE_FRACTION * gene_totals.sum())

    @cached_property
    def empty_droplets(self) -> NDArray[np.bool_]:
        """Whether each barcode is an empty droplet of an unfiltered lane."""
        if not self.matrix.has_counts or not self.measures_depth:
            return np.zeros(len(self.obs), bool)
        lane_stops = np.cumsum([lane.shape[0] for lane in self.matrix.lanes])
        lane_totals = np.split(self.total_counts.to_numpy(), lane_stops[:-1])
        return np.concatenate([find_empty_droplets(totals) for totals in lane_totals])

    @cached_property
    def genes_detected(self) -> pd.Series:
        """The number of genes with a non-zero value."""
        column = self._read_column(names.GENES_DETECTED_COLUMNS)
        return pd.Series(self.matrix.sums.genes_detected, self.obs.index) if column is None else column

    @cached_property
    def mito_share(self) -> pd.Series:
        """The mitochondrial fraction of the counts, from 0 to 1."""
        column = self._read_column(names.MITO_FRACTION_COLUMNS)
        if column is not None:
            is_percentage = column.max() > 1 or normalize_name(column.name) in PERCENT_MITO_COLUMNS
            return column / 100 if is_percentage else column
        if not self.matrix.is_mito.any():
            raise InputError(
                "The mitochondrial share is unknown: no gene symbol starts with MT- or mt-, and the cells have none "
                f"of the columns {format_name_list(names.MITO_FRACTION_COLUMNS)}. "
                "Add one with data.cell_table, or do not use it."
            )
        totals = self.matrix.sums.cell_totals
        fractions = np.divide(self.matrix.sums.mito_totals, totals, out=np.zeros_like(totals), where=totals > 0)
        return pd.Series(fractions, self.obs.index)

    def _read_column(self, candidates: Iterable[str]) -> pd.Series | None:
        name = find_column(self.obs, candidates)
        return None if name is None else parse_numbers(self.obs[name], "The cell metadata")
