"""Select the modality and the layer that hold the genes, and separate other feature types from them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from permscreen.errors import InputError, format_name_list, suggest_names
from permscreen.io import names
from permscreen.io.elements import ColumnSubset
from permscreen.io.lane import Lane
from permscreen.io.matrix import StoredMatrix
from permscreen.io.store import Store
from permscreen.io.tables import find_column, find_name, normalize_name

GENE_MODALITY = "gene"
MODALITY_BY_FEATURE_TYPE = {
    "Gene Expression": GENE_MODALITY,
    "CRISPR Guide Capture": "guide",
    "Antibody Capture": "adt",
}
"""Cell Ranger's feature types. Any other type, such as `Multiplexing Capture`, becomes `multiplexing_capture`."""
FEATURE_TYPE_COLUMNS = ("feature_types", "feature_type", "modality", "assay", "type")
MODALITY_BY_SHORT_TYPE = dict.fromkeys(("crispr", "guide", "guides", "grna", "sgrna", "gdo"), "guide") | {"adt": "adt"}
"""Normalized values that mark features other than genes, in one of `FEATURE_TYPE_COLUMNS` only."""
MAX_FEATURE_TYPES = 20
COUNT_LAYERS = ("counts", "raw_counts", "count", "umis", "umi", "umi_counts")


def open_lane(store: Store, modality: str | None, layer: str | None) -> tuple[Lane, str]:
    """Return the lane of `store` and the path of its expression matrix, for `data.modality` and `data.layer`.

    Guides, antibodies and other feature types among the genes become modalities, as in a MuData.
    """
    is_flat = not store.list_children("mod")
    lane = Lane(store, "" if is_flat else _find_expression_prefix(store, modality))
    layer_path = _resolve_layer_path(lane, layer)
    if tree := split_feature_types(store, lane.expression_prefix, layer_path):
        store = Store(store.name, tree, store.files)
        lane = Lane(store, lane.expression_prefix or _find_expression_prefix(store, modality))
        if not store.has_element(lane.expression_prefix + layer_path):
            layer_path = "X"
    elif is_flat and modality is not None:
        raise InputError(f"data.modality: {store.name} has no modalities. Remove the key.")
    return lane, lane.expression_prefix + layer_path


def _find_expression_prefix(store: Store, modality: str | None) -> str:
    modalities = store.list_children("mod")
    if modality is None:
        modality = modalities[0] if len(modalities) == 1 else find_name(modalities, names.EXPRESSION_MODALITIES)
    if modality is None:
        raise InputError(
            f"Which modality of {store.name} has the genes? Set data.modality to one of {format_name_list(modalities)}."
        )
    if modality not in modalities:
        hint = suggest_names(modality, modalities)
        raise InputError(f"data.modality: {store.name} has no modality {modality!r}. {hint}")
    return f"mod/{modality}/"


def _list_layers(store: Store, prefix: str) -> dict[str, str]:
    """Return the relative path for each value of `data.layer`. `raw` denotes `.raw`, unless a layer has that name."""
    paths = {name: f"layers/{name}" for name in store.list_children(f"{prefix}layers")}
    for name, path in (("raw", "raw/X"), ("X", "X")):
        if store.has_element(prefix + path):
            paths.setdefault(name, path)
    return paths


def find_count_layers(store: Store, prefix: str) -> list[str]:
    """Return the values of `data.layer`, other than X, that select counts in the AnnData at `prefix`."""
    paths = _list_layers(store, prefix)
    return [name for name, path in paths.items() if path != "X" and StoredMatrix(store, prefix + path).has_counts]


def _resolve_layer_path(lane: Lane, layer: str | None) -> str:
    """Return the relative path of `layer`. The default is X, or the layer of counts if X is None."""
    paths = _list_layers(lane.store, lane.expression_prefix)
    if layer is None and "X" not in paths:
        candidates = find_count_layers(lane.store, lane.expression_prefix) or list(paths)
        layer = candidates[0] if len(candidates) == 1 else find_name(candidates, COUNT_LAYERS)
        if layer is None and candidates:
            raise InputError(f"{lane.store.name} has no X. Set data.layer to one of {format_name_list(candidates)}.")
    name = layer or "X"
    if name not in paths:
        raise InputError(f"data.layer: {lane.store.name} has no {name!r}. {suggest_names(name, sorted(paths))}")
    return paths[name]


def classify_features(var: pd.DataFrame) -> pd.Series:
    """Return the modality of each feature, from any column of `var` that holds Cell Ranger's feature types."""
    known_types = {normalize_name(name): modality for name, modality in MODALITY_BY_FEATURE_TYPE.items()}
    type_column = find_column(var, FEATURE_TYPE_COLUMNS)
    for name, column in var.select_dtypes(["str", "object", "category"]).items():
        feature_types = column.dropna().unique()
        if len(feature_types) > MAX_FEATURE_TYPES:
            continue
        modality_by_key = known_types | (MODALITY_BY_SHORT_TYPE if name == type_column else {})
        modalities = {value: modality_by_key.get(normalize_name(value)) for value in feature_types}
        if GENE_MODALITY in modalities.values():
            modalities = {value: known or str(value).lower().replace(" ", "_") for value, known in modalities.items()}
        if any(modalities.values()):
            return column.astype(object).map(modalities).replace("", None).fillna(GENE_MODALITY)
    return pd.Series(GENE_MODALITY, var.index)


def split_feature_types(store: Store, prefix: str, layer_path: str = "X") -> dict[str, Any] | None:
    """Build a hierarchy in which each feature type of the AnnData at `prefix` is a modality. No matrix is read.

    The new modalities take their X from `layer_path`. Returns None unless there are genes and other features.
    """
    anndata = dict(store.get_members(prefix.rstrip("/")))
    if "layers" in anndata:
        anndata["layers"] = store.get_members(f"{prefix}layers")
    by_modality = _split_anndata(anndata, store.read_frame(f"{prefix}var"))
    genes = by_modality.pop(GENE_MODALITY, anndata)
    if layer_path == "raw/X":
        raw_by_modality = _split_anndata(store.get_members(f"{prefix}raw"), store.read_frame(f"{prefix}raw/var"))
        genes = genes | {"raw": raw_by_modality.pop(GENE_MODALITY, anndata["raw"])}
        by_modality |= raw_by_modality
    if not by_modality:
        return None
    obs = store.read_frame(f"{prefix}obs")
    modalities = {}
    for name, elements in by_modality.items():
        layers = elements.get("layers", {})
        matrix = layers.get(layer_path.removeprefix("layers/"), elements.get("X"))
        modalities[name] = {"X": matrix, "layers": layers, "var": elements["var"], "obs": obs[[]]}
    expression_modality = prefix.split("/")[1] if prefix else GENE_MODALITY
    modalities |= {**store.get_members("mod"), expression_modality: genes | {"obs": obs}}
    return {**(store.get_members("") if prefix else {}), "mod": modalities}


def _split_anndata(elements: Mapping[str, Any], var: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """Return `elements` with X, the layers and `var` subset to each modality; nothing if there is no mixture."""
    modality_of_feature = classify_features(var).to_numpy()
    modalities = pd.unique(modality_of_feature)
    if len(modalities) == 1 or GENE_MODALITY not in modalities:
        return {}
    return {name: _select_features(elements, var, modality_of_feature == name) for name in modalities}


def _select_features(elements: Mapping[str, Any], var: pd.DataFrame, is_selected: Any) -> dict[str, Any]:
    columns = np.flatnonzero(is_selected)
    subset = dict(elements)
    if "X" in elements:
        subset["X"] = ColumnSubset(elements["X"], columns, len(var))
    subset["layers"] = {
        name: ColumnSubset(node, columns, len(var)) for name, node in elements.get("layers", {}).items()
    }
    subset["var"] = drop_empty_columns(var[is_selected])
    return subset


def drop_empty_columns(var: pd.DataFrame) -> pd.DataFrame:
    """Remove columns that only describe other feature types, such as a guide's `gene_id` tag among the genes."""
    return var.loc[:, (var.astype(str).fillna("") != "").any()]
