"""Sparse membership of rows (cells or guides) in named sets (guides or targets)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from permscreen.design.factors import Mask
from permscreen.screen.analysis import Floats, Ints


def build_incidence_matrix(rows: Any, columns: Any, shape: tuple[int, int]) -> sparse.csc_array:
    """Return a boolean matrix that is true at each (row, column). Entries with a negative index are skipped."""
    is_valid = (rows >= 0) & (columns >= 0)
    values = np.ones(np.count_nonzero(is_valid), bool)
    return sparse.csc_array((values, (rows[is_valid], columns[is_valid])), shape)


@dataclass(frozen=True, eq=False)
class MembershipMatrix:
    """Named sets of rows.

    Attributes
    ----------
    names : Index, shape (sets,)
    matrix : csc_array, shape (rows, sets)
        With sorted indices. A stored entry is True, or the dose of the member.
    """

    names: pd.Index
    matrix: sparse.csc_array

    def __post_init__(self) -> None:
        self.matrix.sort_indices()

    def __len__(self) -> int:
        return len(self.names)

    def __add__(self, other: MembershipMatrix) -> MembershipMatrix:
        matrix = sparse.csc_array(sparse.hstack([self.matrix, other.matrix], "csc"))
        return MembershipMatrix(self.names.append(other.names), matrix)

    @classmethod
    def create_empty(cls, names: Sequence[str] | pd.Index, row_count: int = 0) -> Self:
        """Create sets with no members."""
        return cls(pd.Index(names, dtype=str), sparse.csc_array((row_count, len(names)), dtype=bool))

    @classmethod
    def from_labels(cls, labels: pd.Categorical) -> Self:
        """Create a set for each category. A row with a missing label is in no set."""
        shape = (len(labels), len(labels.categories))
        return cls(labels.categories, build_incidence_matrix(np.arange(len(labels)), labels.codes, shape))

    @classmethod
    def from_members(cls, names: Sequence[str], members: Sequence[Ints], row_count: int) -> Self:
        """Create sets from the row indices of each."""
        columns = np.repeat(np.arange(len(members)), [len(rows) for rows in members])
        rows = np.concatenate([np.zeros(0, np.intp), *members])
        return cls(pd.Index(names, dtype=str), build_incidence_matrix(rows, columns, (row_count, len(names))))

    @property
    def sizes(self) -> Ints:
        """The member count of each set."""
        return np.diff(self.matrix.indptr)

    @property
    def entry_columns(self) -> Ints:
        """The set index of each stored entry."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def get_members(self, index: int) -> Ints:
        return self.matrix.indices[self.matrix.indptr[index] : self.matrix.indptr[index + 1]]

    def get_values(self, index: int) -> Floats:
        return self.matrix.data[self.matrix.indptr[index] : self.matrix.indptr[index + 1]]

    def count_per_row(self, column_mask: Mask | None = None) -> Ints:
        """Count the sets that contain each row, optionally only among the sets in `column_mask`."""
        rows = self.matrix.indices if column_mask is None else self.matrix.indices[column_mask[self.entry_columns]]
        return np.bincount(rows, minlength=self.matrix.shape[0])

    def filter_entries(self, entry_mask: Mask) -> MembershipMatrix:
        """Keep the stored entries in `entry_mask`. The shape is unchanged."""
        indptr = np.r_[0, np.cumsum(entry_mask)][self.matrix.indptr]
        arrays = (self.matrix.data[entry_mask], self.matrix.indices[entry_mask], indptr)
        return MembershipMatrix(self.names, sparse.csc_array(arrays, self.matrix.shape))

    def filter_rows(self, row_mask: Mask) -> MembershipMatrix:
        """Keep the members in `row_mask`. The shape is unchanged."""
        return self.filter_entries(row_mask[self.matrix.indices])

    def select_columns(self, column_mask: Mask) -> MembershipMatrix:
        """Keep the sets in `column_mask`."""
        return MembershipMatrix(self.names[column_mask], self.matrix[:, np.flatnonzero(column_mask)])

    def with_values(self, values: Floats) -> MembershipMatrix:
        """Replace the values of the stored entries."""
        arrays = (values, self.matrix.indices, self.matrix.indptr)
        return MembershipMatrix(self.names, sparse.csc_array(arrays, self.matrix.shape))

    def merge_columns(self, grouping: MembershipMatrix) -> MembershipMatrix:
        """Return a union for each set of `grouping`, whose rows are the sets of this matrix."""
        return MembershipMatrix(grouping.names, sparse.csc_array(self.matrix @ grouping.matrix))

    def rename_columns(self, names: pd.Categorical) -> MembershipMatrix:
        """Rename the sets, in category order. Sets with equal names are merged; a missing name removes the set."""
        return self.merge_columns(MembershipMatrix.from_labels(names))
