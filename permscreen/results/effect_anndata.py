"""The results of a run as a targets x responses AnnData."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from permscreen.errors import InputError
from permscreen.execution.resources import format_size, get_memory_limit
from permscreen.results.run_tables import RunTables

if TYPE_CHECKING:
    from anndata import AnnData

KEY_SEPARATOR = "/"


class MatrixSpec(NamedTuple):
    dtype: type
    fill_value: float
    """The value of a pair that was not tested or not requested."""


MATRICES = {
    "X": MatrixSpec(np.float32, 0),  # PCA and neighbor search reject NaN.
    "p_value": MatrixSpec(np.float64, np.nan),  # float32 would round p-values below 1e-45 to 0.
    "q_value": MatrixSpec(np.float64, np.nan),
    "standard_error": MatrixSpec(np.float32, np.nan),
    "significant": MatrixSpec(np.bool_, False),
    "tested": MatrixSpec(np.bool_, False),
}
BYTES_PER_ENTRY = sum(np.dtype(spec.dtype).itemsize for spec in MATRICES.values())


def build_effect_anndata(tables: RunTables) -> AnnData:
    """Return an AnnData with a row for each row of `targets`, and a column for each response of `results`.

    `results` is read once, in batches. Rows and columns keep the order of the tables.
    """
    from anndata import AnnData

    keys = tables.read_target_keys()
    effect_column = tables.read_effect_column()
    targets = tables.read_table("targets")
    target_index = pd.MultiIndex.from_frame(_convert_to_text(targets[list(keys)]))
    responses = _ResponseIndex()
    coordinates = []
    values: dict[str, list[NDArray[Any]]] = {name: [] for name in MATRICES}
    columns = [*keys.values(), "response", "response_name", "status", effect_column, *MATRICES]
    for batch in tables.iter_batches("results", columns):
        coordinates.append((_find_target_rows(batch[list(keys.values())], target_index), responses.add_batch(batch)))
        batch = batch.assign(X=batch[effect_column], tested=batch["status"] == "tested")
        for name, spec in MATRICES.items():
            values[name].append(batch[name].to_numpy(spec.dtype, na_value=spec.fill_value, copy=True))

    var = responses.build_table()
    shape = (len(targets), len(var))
    _validate_memory(shape)
    matrices: dict[str, NDArray[Any]] = {}
    for name, spec in MATRICES.items():
        matrices[name] = np.full(shape, spec.fill_value, spec.dtype)
        for batch_coordinates, batch_values in zip(coordinates, values.pop(name), strict=True):
            matrices[name][batch_coordinates] = batch_values
    var["n_tested"] = matrices["tested"].sum(axis=0)
    var["n_hits"] = matrices["significant"].sum(axis=0)

    metadata = {"X": effect_column}
    if tables.record:
        metadata |= {"fdr": tables.record["config"]["fdr"], "version": tables.record["versions"]["permscreen"]}
    effects = matrices.pop("X")
    return AnnData(effects, _build_obs(targets, list(keys)), var, layers=matrices, uns={"permscreen": metadata})


class _ResponseIndex:
    """Numbers the responses in order of first appearance."""

    def __init__(self) -> None:
        self._names: pd.Index = pd.Index([], dtype=str)
        self._symbols: list[pd.Series] = []

    def add_batch(self, batch: pd.DataFrame) -> NDArray[np.int32]:
        """Return the number of each row's response."""
        codes, labels = pd.factorize(batch["response"], use_na_sentinel=False)
        names = labels.astype(str).fillna("")
        is_new = self._names.get_indexer(names) < 0
        if is_new.any():
            self._names = self._names.append(names[is_new])
            if "response_name" in batch:
                first_rows = np.unique(codes, return_index=True)[1]
                self._symbols.append(batch["response_name"].iloc[first_rows[is_new]].astype(str))
        return self._names.get_indexer(names).astype(np.int32)[codes]

    def build_table(self) -> pd.DataFrame:
        """Return `var`. A response with no symbol has its id as `response_name`, so that plots can label it."""
        var = pd.DataFrame(index=self._names.rename(None))
        if self._symbols:
            symbols = pd.concat(self._symbols).fillna("").to_numpy(object)
            var["response_name"] = pd.array(np.where(symbols == "", self._names, symbols), dtype=str)
        return var


def _convert_to_text(labels: pd.DataFrame) -> pd.DataFrame:
    return labels.astype(str).fillna("")


def _find_target_rows(labels: pd.DataFrame, target_index: pd.MultiIndex) -> NDArray[np.int32]:
    """Return the position in `target_index` of each row of `labels`. Only distinct rows are compared as text."""
    groups = labels.groupby(list(labels.columns), sort=False, observed=True, dropna=False).ngroup().to_numpy()
    distinct_labels = _convert_to_text(labels.iloc[np.unique(groups, return_index=True)[1]])
    rows = target_index.get_indexer(pd.MultiIndex.from_frame(distinct_labels))
    if (rows < 0).any():
        name = KEY_SEPARATOR.join(distinct_labels.iloc[rows.argmin()])
        raise InputError(f"`results` has the target {name!r}, which `targets` lacks. Use the tables of one run.")
    return rows.astype(np.int32)[groups]


def _validate_memory(shape: tuple[int, int]) -> None:
    required_bytes = shape[0] * shape[1] * BYTES_PER_ENTRY
    if required_bytes > (allowed_bytes := get_memory_limit()):
        raise InputError(
            f"An AnnData of {shape[0]:,} targets x {shape[1]:,} responses needs {format_size(required_bytes)}, and "
            f"{format_size(allowed_bytes)} of memory is allowed. Export on a larger machine, or pass a subset of the "
            "rows of `results` and `targets` to `permscreen.to_anndata`."
        )


def _convert_cluster_numbers(column: pd.Series) -> pd.Categorical:
    """Return text categories in numeric order, as scanpy's own clusterings have."""
    codes, numbers = pd.factorize(column.astype("Int64"), sort=True)
    return pd.Categorical.from_codes(codes, numbers.astype(str))


def _build_obs(targets: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Return `targets` indexed by its joined `keys`, with the column types that scanpy can plot."""
    from anndata.utils import make_index_unique

    obs = targets.copy()
    for name, column in targets.items():
        if name in keys:
            obs[name] = column.astype(str).astype("category")
        elif name == "cluster":
            obs[name] = _convert_cluster_numbers(column)
        elif column.dtype.kind == "b":
            obs[name] = column.to_numpy(bool, na_value=False)
        elif column.dtype.kind in "iu":
            obs[name] = column.to_numpy(float if column.hasnans else np.int64)
    names = [KEY_SEPARATOR.join(filter(None, row)) for row in _convert_to_text(targets[keys]).to_numpy()]
    obs.index = make_index_unique(pd.Index(names, dtype=str))
    return obs.rename(columns=lambda name: name.replace("/", "_"))  # HDF5 reads a slash as a path separator.
