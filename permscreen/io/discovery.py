"""Derive the `data` section of a config from the paths given to `permscreen init`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from permscreen.config.fields import canonicalize_path
from permscreen.config.schema import DataOptions
from permscreen.errors import InputError
from permscreen.io import names
from permscreen.io.formats import open_store
from permscreen.io.formats.directories import expand_lanes, find_calls_file, find_feature_reference
from permscreen.io.matrix import StoredMatrix
from permscreen.io.modalities import COUNT_LAYERS, find_count_layers, open_lane
from permscreen.io.store import Store
from permscreen.io.tables import find_name


@dataclass(frozen=True)
class DiscoveredInputs:
    """The inputs found at the given paths."""

    options: DataOptions
    """The argument for `open_dataset`."""
    modalities: tuple[str, ...]
    count_layers: tuple[str, ...]
    """If X does not hold counts, the values of `data.layer` that do."""
    has_counts: bool
    """Whether `options` selects a matrix of counts."""
    calls: Path | dict[str, Path] | None
    """The pipeline's guide calls, if every lane has its own."""
    guide_table: Path | None
    """Cell Ranger's feature reference."""


def discover_inputs(paths: Sequence[Path], cell_table: Path | None = None) -> DiscoveredInputs:
    """Find the lanes at `paths`, the modality and layer that hold the genes' counts, and the pipeline's tables."""
    lanes = expand_lanes(_name_lanes(paths))
    first_path = next(iter(lanes.values()))
    store = open_store(first_path)  # The orientation of text counts does not affect the choices below.
    modality = _choose_modality(store)
    prefix = "" if modality is None else f"mod/{modality}/"
    has_counts = store.has_element(f"{prefix}X") and StoredMatrix(store, f"{prefix}X").has_counts
    count_layers = [] if has_counts else find_count_layers(store, prefix)
    layer = _choose_layer(store, prefix, count_layers)
    lane, _ = open_lane(store, modality, layer)
    modalities = lane.store.list_children("mod")
    options = DataOptions(
        expression=lanes if len(lanes) > 1 else first_path,
        modality=lane.expression_prefix.split("/")[1] if len(modalities) > 1 else None,
        layer=layer,
        cell_table=cell_table,
    )
    guide_table = next(filter(None, map(find_feature_reference, lanes.values())), None)
    has_counts = has_counts or layer is not None
    return DiscoveredInputs(
        options, tuple(modalities), tuple(count_layers), has_counts, _find_calls(lanes), guide_table
    )


def _name_lanes(paths: Sequence[Path]) -> dict[str, Path]:
    """Name each input by the first component of its path that distinguishes it."""
    paths = [canonicalize_path(path) for path in paths]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("The same data is given twice. Give each lane once.")
    common_directory = os.path.commonpath([path.parent for path in paths])
    relative_paths = [path.relative_to(common_directory) for path in paths]
    lane_names = [path.parts[0].partition(".")[0] if path.parts else "" for path in relative_paths]
    if len(set(lane_names)) < len(lane_names):
        lane_names = [path.as_posix() for path in relative_paths]
    return dict(zip(lane_names, paths, strict=True))


def _choose_modality(store: Store) -> str | None:
    """Return the modality with a standard name for genes, or else the one with the most features."""
    modalities = store.list_children("mod")
    return find_name(modalities, names.EXPRESSION_MODALITIES) or max(
        modalities, key=lambda name: len(store.read_frame(f"mod/{name}/var")), default=None
    )


def _choose_layer(store: Store, prefix: str, count_layers: list[str]) -> str | None:
    """Return the layer with a standard name for counts, or else the largest, since `spliced` and the like are parts."""

    def estimate_total(layer: str) -> float:
        path = f"{prefix}layers/{layer}"
        return StoredMatrix(store, path if store.has_element(path) else f"{prefix}raw/X").estimated_total

    return find_name(count_layers, COUNT_LAYERS) or max(count_layers, key=estimate_total, default=None)


def _find_calls(lanes: dict[str, Path]) -> Path | dict[str, Path] | None:
    calls = {name: calls_path for name, path in lanes.items() if (calls_path := find_calls_file(path))}
    if len(set(calls.values())) < len(lanes):
        return None
    return calls if len(calls) > 1 else next(iter(calls.values()))
