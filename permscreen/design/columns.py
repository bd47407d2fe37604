"""Look-up of per-row values by name: the columns of `obs`, and totals computed from the matrix."""

from collections.abc import Mapping
from copy import copy
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from permscreen.design import names
from permscreen.errors import InputError, suggest_names
from permscreen.io.dataset import Dataset
from permscreen.io.names import GENES_DETECTED_COLUMNS, GUIDE_COUNT_COLUMNS, LIBRARY_SIZE_COLUMNS
from permscreen.io.tables import find_column, normalize_name, parse_numbers
from permscreen.screen.analysis import Floats, Ints

# Names of computed columns, as a config writes them.
LIBRARY_SIZE = "library_size"
ALL_COUNTS = "all_counts"
GENES_DETECTED = "genes_detected"
MITO_FRACTION = "mito_share"
GUIDE_COUNT = "n_guides"

MIN_GENES_FOR_DETECTION_COUNT = 100
"""Over fewer genes, the number of genes detected tracks their expression rather than sequencing depth."""


class ColumnResolver:
    """Resolves column names against a dataset. In all methods, `key` is the config key quoted in error messages.

    Parameters
    ----------
    dataset
        The data. It is not modified.
    library_size
        The value of `data.library_size`.

    Attributes
    ----------
    notes
        Messages for the user, accumulated during planning.
    """

    def __init__(self, dataset: Dataset, library_size: str | None = None) -> None:
        self.dataset = dataset
        self.obs = dataset.obs
        self.notes: list[str] = []
        if library_size:
            library_size = str(dataset.get_totals().total_counts.name)
        self.library_size_name = library_size or find_column(self.obs, LIBRARY_SIZE_COLUMNS) or LIBRARY_SIZE
        self.genes_detected_name = find_column(self.obs, GENES_DETECTED_COLUMNS) or GENES_DETECTED
        self.guide_count_name = find_column(self.obs, GUIDE_COUNT_COLUMNS) or GUIDE_COUNT
        self._overrides: Mapping[str, np.ndarray] = {}

    def with_overrides(self, overrides: Mapping[str, np.ndarray]) -> Self:
        """Return a resolver in which `overrides` add or replace columns. It appends to the same `notes`."""
        resolver = copy(self)
        resolver._overrides = {**self._overrides, **overrides}
        return resolver

    def resolve_name(self, name: str) -> str:
        """Return the only column that equals `name` up to case and punctuation, or else `name`."""
        if name in self.obs.columns:
            return name
        matches = [column for column in self.obs.columns if normalize_name(column) == normalize_name(name)]
        return matches[0] if len(matches) == 1 else name

    def match_names(self, pattern: str) -> list[str]:
        """Return the columns that match a name or glob: case-sensitively if any do, else case-insensitively.

        Punctuation is ignored only as the last step. Otherwise `dose*` would resolve to `dose` and omit `dose2`.
        """
        available = self.obs.columns.astype(str)
        matches = available[names.match_pattern(pattern, available)]
        if matches.empty and names.is_glob(pattern):
            matches = available[names.match_pattern(pattern.lower(), available.str.lower())]
        if matches.empty:
            matches = available[available == self.resolve_name(pattern)]
        return matches.tolist()

    def get_column(self, name: str, key: str) -> pd.Series:
        """Return the column `name`, over all rows of the data."""
        resolved_name = self.resolve_name(name)
        if resolved_name in self._overrides:
            return pd.Series(self._overrides[resolved_name], self.obs.index, name=resolved_name)
        if resolved_name in self.obs.columns:
            return self.obs[resolved_name]
        if name == ALL_COUNTS:
            return self.dataset.get_totals().total_counts
        if name == MITO_FRACTION:
            return self.dataset.get_totals().mito_share
        if name not in (LIBRARY_SIZE, GENES_DETECTED):
            raise InputError(f"{key}: the data has no column {name!r}. {suggest_names(name, self.obs.columns)}")
        totals = self.dataset.get_totals()
        total = totals.library_size if name == LIBRARY_SIZE else totals.genes_detected
        if name == LIBRARY_SIZE:
            self.notes += totals.library_size_notes
        if total.name is not None:
            return self.get_column(str(total.name), key) if total.name in self._overrides else total
        # Clipping keeps the log of an empty cell finite. Excluding the cell would select on the responses.
        return total.clip(lower=1)

    def get_numeric(self, name: str, key: str) -> Floats:
        """Return the column `name` as floats, with NaN for missing values."""
        column = self.get_column(name, key)
        if not pd.api.types.is_numeric_dtype(column):
            column = parse_numbers(column if column.index.is_unique else column.reset_index(drop=True), key)
        return column.to_numpy(np.float64, na_value=np.nan)

    def validate_rows(self, is_valid: np.ndarray, cells: Ints, problem: str, fix: str) -> None:
        """Raise an InputError made of `problem` and `fix` unless `is_valid` is true at all of `cells`."""
        invalid_rows = cells[~is_valid[cells]]
        if len(invalid_rows):
            row_name = str(self.obs.index[invalid_rows[0]])
            raise InputError(
                f"{problem} in {len(invalid_rows):,} of {len(cells):,} rows, first in row {row_name!r}. {fix}"
            )

    @cached_property
    def _sum_measures_depth(self) -> bool:
        """Whether the expression matrix holds counts, of enough genes for their sum to measure depth."""
        matrices = [lane.open_matrix(self.dataset.expression_path) for lane in self.dataset.lanes.values()]
        return all(matrix.has_counts for matrix in matrices) and self.dataset.get_totals().measures_depth

    @property
    def has_library_size(self) -> bool:
        return bool(self.dataset.lanes) and (self.library_size_name in self.obs.columns or self._sum_measures_depth)

    @property
    def has_genes_detected(self) -> bool:
        """Whether the number of genes detected is a column, or can be counted in the expression matrix."""
        if not self.dataset.lanes:
            return False
        is_summed = self.has_library_size and self.library_size_name not in self.obs.columns
        if is_summed or self.genes_detected_name in self.obs.columns:
            return True
        matrix = self.dataset.get_totals().matrix
        if len(matrix.symbols) < MIN_GENES_FOR_DETECTION_COUNT:
            return False
        if self.has_library_size or matrix.has_counts:
            return self._sum_measures_depth
        # Normalization preserves zeros, so their number is the remaining trace of depth.
        is_non_negative = all(lane.sampled_values.min(initial=0) >= 0 for lane in matrix.lanes)
        return is_non_negative and bool(np.ptp(matrix.sums.genes_detected) > 0)

    def get_library_size(self, cells: Ints) -> Floats | None:
        """Return the library size of all rows, validated at `cells`, or None if the data has none."""
        if not self.has_library_size:
            return None
        library_size = self.get_numeric(self.library_size_name, "data.library_size")
        self.validate_rows(
            (library_size > 0) & np.isfinite(library_size),
            cells,
            f"The library size {self.library_size_name!r} is zero, missing or infinite",
            "Leave such cells out with `cells.min_umis: 1`.",
        )
        return library_size
