"""SeuratDisk's .h5seurat files. Each assay is a modality."""

from typing import Any

import h5py
import numpy as np
import pandas as pd

from permscreen.io.elements import CsrArrays, get_string_attribute, read_strings, to_native_dtype
from permscreen.io.store import Store

R_INTEGER_NA = np.iinfo(np.int32).min
LOGICAL_BY_CODE = {0: False, 1: True}
"""SeuratDisk stores logicals as integers, with 2 for NA."""
MATRIX_SLOTS = ("counts", "data")


def is_h5seurat(store: Store) -> bool:
    """Return whether `store` has the groups that the h5Seurat specification requires."""
    return store.has_element("assays") and store.has_element("cell.names")


def open_h5seurat(store: Store) -> Store:
    """Return a store with MuData's layout. An assay's X is its `counts`, or else its `data`; both are layers too."""
    with store.translate_read_errors("it as an h5Seurat file"):
        barcodes = pd.Index(read_strings(store.root["cell.names"]))
        obs = _read_frame(store.root["meta.data"], barcodes)
        modalities = {}
        for name, assay in store.root["assays"].items():
            features = pd.Index(read_strings(assay["features"]))
            shape = (len(barcodes), len(features))
            layers = {slot: _open_matrix(assay[slot], shape) for slot in MATRIX_SLOTS if slot in assay}
            var = _read_frame(assay.get("meta.features"), features)
            modalities[name] = {"X": next(iter(layers.values())), "layers": layers, "obs": obs[[]], "var": var}
    return Store(store.name, {"obs": obs, "mod": modalities})


def _open_matrix(node: Any, shape: tuple[int, int]) -> Any:
    """R's features x cells matrices are column-major, so their arrays are those of a row-major cells x features one."""
    if isinstance(node, h5py.Dataset):
        return node
    return CsrArrays(node["data"], node["indices"], node["indptr"], shape)


def _read_frame(node: Any, index: pd.Index) -> pd.DataFrame:
    """Read a data frame, which is a group of columns or a compound dataset."""
    if node is None:
        return pd.DataFrame(index=index)
    if isinstance(node, h5py.Dataset):
        records = node[()]
        columns: dict[str, Any] = {name: _convert_values(records[name]) for name in records.dtype.names}
    else:
        column_names = get_string_attribute(node, "colnames") or [name for name in node if name != "_index"]
        columns = {name: _read_column(node[name]) for name in column_names}
    for name in get_string_attribute(node, "logicals"):
        columns[name] = pd.array([LOGICAL_BY_CODE.get(code) for code in columns[name].tolist()], "boolean")
    return pd.DataFrame(columns, index)


def _read_column(node: Any) -> Any:
    if isinstance(node, h5py.Dataset):
        return _convert_values(node[()])
    codes = np.maximum(node["values"][()], 0) - 1  # A factor's values count from 1.
    return pd.Categorical.from_codes(codes, pd.Index(read_strings(node["levels"])))


def _convert_values(values: Any) -> Any:
    if values.dtype.kind in "OS":
        return pd.array([value.decode() for value in values], dtype="str")
    values = to_native_dtype(values)
    if values.dtype == np.int32 and (values == R_INTEGER_NA).any():
        return pd.arrays.IntegerArray(values, values == R_INTEGER_NA)
    return values
