"""One input file, with the cells of all its modalities aligned to those of its expression matrix."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from permscreen.errors import InputError, format_name_list
from permscreen.io import names
from permscreen.io.elements import ColumnSubset, CsrArrays, is_frame
from permscreen.io.matrix import StoredMatrix
from permscreen.io.store import Store
from permscreen.io.tables import find_name

DEPTH_COLUMNS = names.LIBRARY_SIZE_COLUMNS + names.GENES_DETECTED_COLUMNS + names.MITO_FRACTION_COLUMNS


@dataclass(frozen=True, eq=False)
class Lane:
    """A store, and the path prefix of the AnnData that holds its genes: empty, or `mod/NAME/`."""

    store: Store
    expression_prefix: str

    def read_frame(self, path: str) -> pd.DataFrame:
        """Read the data frame at the full `path`, in its stored order."""
        return self.store.read_frame(path)

    @cached_property
    def barcodes(self) -> pd.Index:
        """The cell names of the expression modality."""
        return self.read_frame(f"{self.expression_prefix}obs").index

    @cached_property
    def _other_obs_prefixes(self) -> list[str]:
        prefixes = ["", *(f"mod/{name}/" for name in self.store.list_children("mod"))]
        return [
            prefix for prefix in prefixes if prefix != self.expression_prefix and self.store.has_element(f"{prefix}obs")
        ]

    @cached_property
    def unrelated_modalities(self) -> list[str]:
        """The modalities whose observations cannot be matched to the cells, such as a modality of samples."""
        prefixes = [prefix for prefix in self._other_obs_prefixes if prefix and not self._can_align(prefix)]
        return [prefix.split("/")[1] for prefix in prefixes]

    @cached_property
    def obs(self) -> pd.DataFrame:
        """The columns of all `obs` tables. Another modality's totals and conflicting names get its name as a prefix."""
        obs = self.read_frame(f"{self.expression_prefix}obs")
        for prefix in self._other_obs_prefixes:
            table = self.read_frame(f"{prefix}obs")
            table = table[[name for name in table if prefix or not self._is_modality_column(str(name))]]
            if table.columns.empty or not self._can_align(prefix):
                continue
            table = table.reset_index(drop=True).reindex(self._find_rows(prefix)).set_axis(obs.index)
            modality = prefix.split("/")[1] if prefix else "mudata"
            for name, column in table.items():
                if name in obs and obs[name].astype(str).equals(column.astype(str)):
                    continue
                needs_prefix = name in obs or (prefix and find_name([name], DEPTH_COLUMNS))
                obs[f"{modality}_{name}" if needs_prefix else name] = column
        return obs

    def _is_modality_column(self, column: str) -> bool:
        """Return whether a top-level `column` is MuData's copy, named `modality:column`, of a modality's column."""
        modality, _, name = column.partition(":")
        return name in self.store.get_members(f"mod/{modality}/obs")

    def _can_align(self, prefix: str) -> bool:
        barcodes = self.read_frame(f"{prefix}obs").index
        return barcodes.equals(self.barcodes) or (
            barcodes.is_unique and bool((barcodes.get_indexer(self.barcodes) >= 0).any())
        )

    def _is_aligned(self, prefix: str) -> bool:
        return prefix == self.expression_prefix or self.read_frame(f"{prefix}obs").index.equals(self.barcodes)

    def _find_rows(self, prefix: str) -> NDArray[np.intp]:
        """Return each cell's row in the modality at `prefix`, or -1."""
        if self._is_aligned(prefix):
            return np.arange(len(self.barcodes))
        barcodes = self.read_frame(f"{prefix}obs").index
        if not self._can_align(prefix):
            raise InputError(
                f"{self.store.name}: the cells of {prefix}obs, such as {format_name_list(barcodes[:1])}, do not match "
                f"those of {self.expression_prefix}obs, such as {format_name_list(self.barcodes[:1])}. "
                "Give each cell one name, the same in every modality."
            )
        return barcodes.get_indexer(self.barcodes)

    def find_measured_cells(self, path: str) -> NDArray[np.bool_]:
        """Return whether each cell is in the modality that holds `path`."""
        prefix, _ = _split_path(self.resolve_path(path))
        return self._find_rows(prefix) >= 0

    def resolve_path(self, path: str) -> str:
        """Return the full path. `path` may be relative to the expression modality, and a modality denotes its X."""
        path = path.strip("/")
        if not self.store.has_element(path) and self.store.has_element(self.expression_prefix + path):
            path = self.expression_prefix + path
        is_modality = path.startswith("mod/") and path.count("/") == 1
        return f"{path}/X" if is_modality or _split_path(path)[1] == "raw" else path

    def read_element(self, path: str) -> Any:
        """Read the element at `path`. Cells absent from its modality get zeros in a sparse matrix, and else NaN."""
        path = self.resolve_path(path)
        prefix, relative_path = _split_path(path)
        if isinstance(self.store.get_node(path), ColumnSubset | CsrArrays):
            value = StoredMatrix(self.store, path).read_all()
        else:
            value = self.store.read_element(path)
        if not is_per_cell(relative_path):
            return value
        cell_count = len(self.read_frame(f"{prefix}obs"))
        if np.shape(value)[:1] != (cell_count,):
            raise InputError(f"{self.store.name}: {path!r} needs a row for each of the {cell_count:,} cells.")
        if self._is_aligned(prefix):
            return value
        rows = self._find_rows(prefix)
        if isinstance(value, pd.DataFrame):
            return value.reset_index(drop=True).reindex(rows)
        if relative_path.startswith(("obsm/", "obs/")) and not sparse.issparse(value):
            return pd.DataFrame(value).reindex(rows).to_numpy().reshape(len(rows), *value.shape[1:])
        zero_row = sparse.csr_array((1, value.shape[1]))
        return sparse.vstack([sparse.csr_array(value), zero_row], "csr")[rows]

    def open_matrix(self, path: str) -> StoredMatrix:
        """Open a matrix with the lane's rows. It is loaded only if its modality has the cells in another order."""
        path = self.resolve_path(path)
        matrix = StoredMatrix(self.store, path)
        if not self._is_aligned(_split_path(path)[0]):
            if absent_count := np.count_nonzero(~self.find_measured_cells(path)):
                raise InputError(f"{self.store.name}: {path!r} lacks {absent_count:,} cells. Keep only shared cells.")
            tree = self.read_element(path)
            for key in reversed(path.split("/")):
                tree = {key: tree}
            matrix = StoredMatrix(Store(self.store.name, tree), path)
        expected_shape = (len(self.barcodes), len(self.read_features(path)))
        if matrix.shape != expected_shape:
            raise InputError(
                f"{matrix} has the shape {matrix.shape}, but its cells and features need {expected_shape}."
            )
        return matrix

    def read_features(self, path: str) -> pd.DataFrame:
        """Return a row for each column of the matrix at `path`: its `var`, or else its column names or numbers."""
        path = self.resolve_path(path)
        prefix, relative_path = _split_path(path)
        node = self.store.get_node(path)
        if relative_path == "X" or relative_path.startswith("layers/"):
            return self.read_frame(f"{prefix}var")
        if relative_path == "raw/X":
            return self.read_frame(f"{prefix}raw/var")
        if is_frame(node):
            return pd.DataFrame(index=self.read_frame(path).columns.astype(str))
        key = relative_path.rpartition("/")[2]
        column_count = StoredMatrix(self.store, path).shape[1]
        return pd.DataFrame(index=[f"{key}_{number}" for number in range(1, column_count + 1)])


def _split_path(path: str) -> tuple[str, str]:
    """Split `path` into the prefix of the AnnData that holds it and the path within that AnnData."""
    parts = path.split("/")
    if parts[0] == "mod" and len(parts) > 2:
        return f"mod/{parts[1]}/", "/".join(parts[2:])
    return "", path


def is_per_cell(path: str) -> bool:
    """Return whether the element at `path` has a row for each cell."""
    _, relative_path = _split_path(path)
    return relative_path in ("X", "raw/X", "obs") or relative_path.startswith(("layers/", "obsm/", "obs/"))
