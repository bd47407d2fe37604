"""Cell Ranger's feature-barcode matrices in HDF5."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
from scipy import sparse

from permscreen.errors import InputError, format_name_list
from permscreen.io.elements import read_strings, to_native_dtype
from permscreen.io.modalities import GENE_MODALITY, classify_features, drop_empty_columns
from permscreen.io.store import Store

FEATURE_COLUMN_BY_DATASET = {"name": "symbol", "feature_type": "feature_types"}
GEM_GROUP_PATTERN = r"^[ACGT]+-(\d+)$"


def is_cell_ranger_h5(store: Store) -> bool:
    """Return whether `store` has a group with barcodes: `matrix`, or before Cell Ranger 3 the genome's name."""
    return bool(_list_matrix_groups(store))


def _list_matrix_groups(store: Store) -> list[str]:
    return [name for name in store.list_children("") if store.has_element(f"{name}/barcodes")]


def read_cell_ranger_h5(store: Store) -> Store:
    """Load a feature-barcode matrix. The file is compressed, so one read is cheaper than a read for each scan."""
    group_names = ["matrix"] if store.has_element("matrix/barcodes") else _list_matrix_groups(store)
    if len(group_names) > 1:
        raise InputError(
            f"{store.name} has a matrix for each of the genomes {format_name_list(group_names)}. "
            "Give the matrix directory of one genome."
        )
    with store.translate_read_errors("it as Cell Ranger output"), store.root as file:
        group = file[group_names[0]]
        var = _read_features(group)
        barcodes = pd.Index(read_strings(group["barcodes"]))
        # The stored features x barcodes CSC arrays are those of the barcodes x features CSR matrix.
        index_dtype = np.int32 if len(group["data"]) <= np.iinfo(np.int32).max else np.int64
        indices = group["indices"].astype(index_dtype)[()]
        indptr = group["indptr"].astype(index_dtype)[()]
        counts = sparse.csr_array((to_native_dtype(group["data"][()]), indices, indptr), (len(barcodes), len(var)))
        counts.check_format()
    return build_feature_barcode_store(store.name, counts, pd.DataFrame(index=barcodes), var)


def _read_features(group: h5py.Group) -> pd.DataFrame:
    if "features" not in group:
        return pd.DataFrame({"symbol": read_strings(group["gene_names"])}, pd.Index(read_strings(group["genes"])))
    features = group["features"]
    columns = {column: read_strings(features[name]) for name, column in FEATURE_COLUMN_BY_DATASET.items()}
    # Cell Ranger copies every extra column of the feature reference to a tag, whatever its name.
    reserved_names = {"id", "_all_tag_keys", *FEATURE_COLUMN_BY_DATASET, *columns}
    for name, tag in features.items():
        if name not in reserved_names and isinstance(tag, h5py.Dataset) and h5py.check_string_dtype(tag.dtype):
            columns[name] = read_strings(tag)
    return pd.DataFrame(columns, pd.Index(read_strings(features["id"])))


def build_feature_barcode_store(
    name: Path | str, counts: Any, obs: pd.DataFrame, var: pd.DataFrame, files: Sequence[Path] = ()
) -> Store:
    """Build a store with a modality for each feature type, as in a MuData.

    Parameters
    ----------
    counts
        A CSR matrix with shape (len(obs), len(var)). Its indices are sorted in place.
    """
    gem_groups = obs.index.str.extract(GEM_GROUP_PATTERN, expand=False)
    if gem_groups.notna().all() and gem_groups.nunique() > 1:  # `cellranger aggr` joined several GEM wells.
        obs = obs.assign(gem_group=pd.Categorical(gem_groups))
    counts.sort_indices()
    modality_of_feature = classify_features(var).to_numpy()
    var = var.drop(columns="feature_types", errors="ignore")
    modalities = {}
    for modality in pd.unique(modality_of_feature) if len(var) else [GENE_MODALITY]:
        is_selected = modality_of_feature == modality
        matrix = counts if is_selected.all() else counts[:, np.flatnonzero(is_selected)]
        modalities[modality] = {"X": matrix, "obs": obs, "var": drop_empty_columns(var[is_selected])}
    return Store(name, {"mod": modalities}, files)
