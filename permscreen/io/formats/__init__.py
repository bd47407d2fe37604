"""Open each input format as a store."""

from collections.abc import Mapping
from pathlib import Path

import h5py
import pandas as pd

from permscreen.errors import InputError, format_name_list
from permscreen.io.formats.cell_ranger import is_cell_ranger_h5, read_cell_ranger_h5
from permscreen.io.formats.directories import expand_lanes, find_matrix, is_zarr_directory
from permscreen.io.formats.matrix_market import is_matrix_market_file, read_matrix_market
from permscreen.io.formats.seurat import is_h5seurat, open_h5seurat
from permscreen.io.formats.text_counts import read_text_counts
from permscreen.io.modalities import MODALITY_BY_FEATURE_TYPE
from permscreen.io.store import Store
from permscreen.io.tables.text import WORKBOOK_SUFFIXES

__all__ = ["MODALITY_BY_FEATURE_TYPE", "is_table_file", "is_text_file", "open_store", "open_stores"]

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
HDF5_SUFFIXES = (".h5ad", ".h5mu", ".h5", ".hdf5", ".h5seurat")
SUPPORTED_FORMATS = (
    "Give an .h5ad, .h5mu, .h5seurat or .zarr, Cell Ranger or Parse output, or counts in a .csv, .tsv or .xlsx."
)


def is_text_file(path: Path) -> bool:
    """Return whether the suffix of `path` is that of a delimited text file or a workbook."""
    if path.suffix.lower() in COMPRESSION_SUFFIXES:
        path = path.with_suffix("")
    return path.suffix.lower() in TEXT_SUFFIXES + WORKBOOK_SUFFIXES and not is_matrix_market_file(path)


def is_table_file(path: Path) -> bool:
    """Return whether the suffix of `path` is that of a file that `read_table` reads."""
    return is_text_file(path) or path.suffix.lower() == ".parquet"


def open_stores(expression: Path | Mapping[str, Path], cell_table: pd.DataFrame | None) -> dict[str, Store]:
    """Open each lane of `data.expression`. `cell_table` helps to orient text counts."""
    paths = expression if isinstance(expression, Mapping) else {"": expression}
    return {name: open_store(path, cell_table) for name, path in expand_lanes(paths).items()}


def open_store(path: Path, cell_table: pd.DataFrame | None = None) -> Store:
    """Open one lane. AnnData, MuData and Seurat files are read lazily, and other formats are loaded whole."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path: in a config, it is relative to the config.")
    if is_zarr_directory(path):
        return Store(path)
    if path.is_dir():
        matrix_path = find_matrix(path)
        if matrix_path is None:
            contents = format_name_list(sorted(child.name for child in path.iterdir()))
            raise InputError(f"{path} needs one matrix.mtx.gz or .h5 matrix. It has {contents}. {SUPPORTED_FORMATS}")
        path = matrix_path
    if is_matrix_market_file(path):
        return read_matrix_market(path)
    if is_text_file(path):
        return read_text_counts(path, cell_table)
    return _open_hdf5(path)


def _open_hdf5(path: Path) -> Store:
    store = Store(path)
    with store.translate_read_errors("its contents"):
        if path.suffix.lower() not in HDF5_SUFFIXES and not h5py.is_hdf5(path):
            raise InputError(f"{path} is not a format that permscreen reads. {SUPPORTED_FORMATS}")
    if store.has_element("obs") or store.has_element("mod"):
        return store
    if is_h5seurat(store):
        return open_h5seurat(store)
    if is_cell_ranger_h5(store):
        return read_cell_ranger_h5(store)
    contents = format_name_list(store.list_children(""))
    raise InputError(f"{path} holds neither AnnData nor a Cell Ranger matrix, but {contents}. {SUPPORTED_FORMATS}")
