"""Read the elements of an AnnData hierarchy in HDF5 or Zarr, through anndata's readers."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from permscreen.errors import InputError

MAX_CELLS = 100_000_000
MAX_DEPTH = 16
MAX_UNSTORED_ZEROS = 100
"""A missing Zarr chunk of a sparse matrix is accepted as zeros only up to this length."""
SPARSE_CLASS_BY_ENCODING = {"csr_matrix": sparse.csr_array, "csc_matrix": sparse.csc_array}
LEGACY_CATEGORIES_GROUP = "__categories"


@dataclass(frozen=True, eq=False)
class CsrArrays:
    """A node for a CSR matrix whose arrays are HDF5 datasets outside AnnData's encoding."""

    data: Any
    indices: Any
    indptr: Any
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class ColumnSubset:
    """A node for some columns of the matrix `node`. `columns` is in increasing order."""

    node: Any
    columns: NDArray[np.int64]
    stored_column_count: int


def is_on_disk(node: Any) -> bool:
    """Return whether `node` is an HDF5 or Zarr object."""
    return type(node).__module__.startswith(("h5py", "zarr"))


def get_string_attribute(node: Any, name: str) -> list[str]:
    """Return the strings of an attribute, or an empty list. h5py returns fixed-length strings as bytes."""
    values = np.ravel(node.attrs.get(name, [])).tolist() if is_on_disk(node) else []
    return [value.decode() if isinstance(value, bytes) else str(value) for value in values]


def get_encoding(node: Any) -> str:
    """Return AnnData's `encoding-type` of `node`, or an empty string."""
    return "".join(get_string_attribute(node, "encoding-type"))


def is_frame(node: Any) -> bool:
    """Return whether `node` is a data frame. SeuratDisk writes `raw/var` with an index but no encoding."""
    if isinstance(node, pd.DataFrame) or get_encoding(node) == "dataframe":
        return True
    return bool(get_string_attribute(node, "_index"))


def get_group_members(node: Any, source: object) -> Mapping[str, Any]:
    """Return the children of `node` by name, without reading them. A leaf has none."""
    if not hasattr(node, "keys"):
        return {}
    if get_encoding(node) == "dict" and get_string_attribute(node, "encoding-version") == ["0.2.0"]:
        keys = get_string_attribute(node, "dict:keys") if "dict:keys" in node.attrs else read_node(node["keys"], source)
        return {str(key): node[f"item_{index}"] for index, key in enumerate(keys)}
    if "X" in node and get_encoding(node["X"]) == "null":  # mudata writes X=None as an element.
        return {key: node[key] for key in node if key != "X"}
    return node


def read_node(node: Any, source: object) -> Any:
    """Read `node` into memory. `source` names its file in errors.

    Arrays have native byte order, strings in data frames have the dtype `str`, and sparse matrices are canonical.
    """
    if not is_on_disk(node):
        return make_canonical(node)
    from anndata import OldFormatWarning
    from anndata.experimental import read_dispatched

    def read_validated(read_function: Callable[[Any], Any], elem_name: str, elem: Any, **_: Any) -> Any:
        _validate_limits(elem, source)
        if get_encoding(elem) in SPARSE_CLASS_BY_ENCODING:
            return _read_sparse_matrix(elem)
        value = read_function(elem)
        if is_frame(elem):
            return _normalize_frame(value, elem)
        is_numeric_array = isinstance(value, np.ndarray) and value.ndim > 0 and value.dtype.kind in "iuf"
        return to_native_dtype(value) if is_numeric_array else value

    with warnings.catch_warnings(action="ignore", category=OldFormatWarning):
        return read_dispatched(node, read_validated)


def _validate_limits(node: Any, source: object) -> None:
    if node.name.count("/") > MAX_DEPTH:
        raise InputError(f"{source}: {node.name[:80]} is nested over {MAX_DEPTH} levels deep, the limit. Move it up.")
    shape = getattr(node, "shape", None)
    if shape and shape[0] > MAX_CELLS:
        raise InputError(
            f"{source}: {node.name} has {shape[0]:,} rows, and the limit is {MAX_CELLS:,}. Split the data."
        )


def _read_sparse_matrix(group: Any) -> Any:
    """Read a sparse matrix and validate its indices, which neither anndata nor SciPy's routines check."""
    validate_zarr_chunks(group)
    arrays = tuple(to_native_dtype(group[key][:]) for key in ("data", "indices", "indptr"))
    matrix = SPARSE_CLASS_BY_ENCODING[get_encoding(group)](arrays, tuple(group.attrs["shape"]))
    matrix.check_format()
    return make_canonical(matrix)


def _normalize_frame(value: Any, group: Any) -> pd.DataFrame:
    """Convert anndata's result for the data frame `group` to one form, whichever tool wrote it."""
    if isinstance(value, Mapping):
        (index_key,) = get_string_attribute(group, "_index")
        columns = {key: column for key, column in value.items() if key not in (index_key, LEGACY_CATEGORIES_GROUP)}
        value = pd.DataFrame(columns, np.atleast_1d(value[index_key]))
    frame = value.astype({name: "str" for name, dtype in value.dtypes.items() if isinstance(dtype, pd.StringDtype)})
    # SeuratDisk stores the levels of a factor, but omits the attribute that links the codes to them.
    for name, levels in group[LEGACY_CATEGORIES_GROUP].items() if _has_legacy_categories(group) else ():
        if name in frame and frame[name].dtype.kind == "i":
            frame[name] = pd.Categorical.from_codes(frame[name].clip(lower=-1), pd.Index(read_strings(levels)))
    return frame


def _has_legacy_categories(group: Any) -> bool:
    return isinstance(group, h5py.Group) and LEGACY_CATEGORIES_GROUP in group


def read_strings(dataset: h5py.Dataset) -> Any:
    """Read a one-dimensional HDF5 dataset of UTF-8 strings as a pandas string array."""
    return pd.array(dataset.asstr("utf-8")[()], dtype="str")


def to_native_dtype(values: Any) -> NDArray[Any]:
    """Convert to a contiguous array with native byte order and at least single precision, as numba requires."""
    dtype = values.dtype.newbyteorder("=")
    return np.ascontiguousarray(values, np.float32 if dtype == np.float16 else dtype)


def make_canonical(matrix: Any) -> Any:
    """Return a CSR or CSC matrix with sorted indices and no duplicate entries, and any other value unchanged.

    SciPy would otherwise canonicalize the caller's arrays in place, and overflow small integer types.
    """
    if not hasattr(matrix, "tocsr") or matrix.format not in ("csr", "csc") or matrix.has_canonical_format:
        return matrix
    dtype = np.promote_types(matrix.dtype, np.int32) if matrix.dtype.kind in "iu" else matrix.dtype
    arrays = (matrix.data.astype(dtype), matrix.indices.copy(), matrix.indptr.copy())
    matrix = SPARSE_CLASS_BY_ENCODING[f"{matrix.format}_matrix"](arrays, matrix.shape)
    matrix.sum_duplicates()
    return matrix


def validate_zarr_chunks(group: Any) -> None:
    """Raise an InputError if a chunk of the sparse matrix `group` is missing, which Zarr would read as zeros."""
    if isinstance(group, h5py.Group):
        return
    minor_axis = 1 if get_encoding(group) == "csr_matrix" else 0
    # If the minor axis has length 1, all indices are 0 and Zarr stores no chunk of them.
    for key in ("data", "indices") if group.attrs["shape"][minor_axis] > 1 else ("data",):
        array = group[key]
        (chunk_length,) = array.shards or array.chunks
        for chunk_index, start in enumerate(range(0, array.shape[0], chunk_length)):
            chunk_path = Path(array.path, array.metadata.encode_chunk_key((chunk_index,)))
            is_required = min(chunk_length, array.shape[0] - start) > MAX_UNSTORED_ZEROS
            if is_required and not (array.store.root / chunk_path).exists():
                raise InputError(
                    f"{array.store.root}: {chunk_path} is missing, and would be read as zeros. Copy the store again. "
                    "If the matrix does store that many zeros, call .eliminate_zeros() and save it again."
                )
