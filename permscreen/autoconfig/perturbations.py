"""Inference of the `perturbations` section: the source of the labels, the controls and the MOI."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from permscreen.autoconfig.label_columns import (
    LabelCandidate,
    describe_text_columns,
    find_guide_candidates,
    find_label_candidates,
    make_label_error,
)
from permscreen.autoconfig.template import ConfigTemplate
from permscreen.config import load_config
from permscreen.config.schema import PERTURBATION_SOURCE_KEYS, PerturbationOptions
from permscreen.design import names
from permscreen.design.columns import ColumnResolver
from permscreen.design.pairs.genes import GeneIndex
from permscreen.design.perturbations.column_roles import has_gene_tokens, has_guide_name, make_ambiguity_error
from permscreen.design.perturbations.guide_table import build_guide_table_from_features, read_guide_table
from permscreen.design.perturbations.labels import find_separator, is_control_name
from permscreen.design.perturbations.resolve import ResolvedPerturbations, resolve_perturbations
from permscreen.design.perturbations.sources import ASSIGNMENT_LAYER, get_assignment_layer_path
from permscreen.errors import InputError, format_name_list
from permscreen.io.dataset import Dataset
from permscreen.io.lane import Lane
from permscreen.io.matrix import StoredMatrix
from permscreen.io.tables import find_name

GUIDE_MODALITIES = ("guide", "guides", "grna", "sgrna", "crispr", "gdo")
MAX_LISTED_CONTROLS = 3


def infer_perturbations(template: ConfigTemplate, dataset: Dataset, tables: Mapping[str, Any]) -> None:
    """Add the `perturbations` section to `template`. `tables` may have the files `calls` and `guide_table`.

    The controls and the MOI come from `resolve_perturbations`, as they do in a run that does not set them.
    """
    _infer_source(template, dataset, tables)
    if "guide_table" in tables:
        template.set_value("perturbations.guide_table", tables["guide_table"], "The target of each guide.")
    options = _validate_options(template.get_section("perturbations"))
    resolved = resolve_perturbations(options, ColumnResolver(dataset))
    if resolved.calls.guide_table is None and (options.guides or options.calls):
        comment = "A table with the columns `guide` and `target`."
        template.suggest_value("perturbations.guide_table", "guides.csv", comment)
        template.warnings.append("The data does not say what each guide targets, so each guide is tested by itself.")
    _set_control(template, resolved)
    comparison = "control cells" if resolved.options.compare_with == "control" else "all other cells"
    comment = f"{resolved.moi_reason} Each target is compared with {comparison}."
    template.set_value("perturbations.moi", resolved.options.moi, comment)
    if resolved.options.moi == "low":
        _set_multiple(template, resolved)


def _validate_options(section: Mapping[str, Any]) -> PerturbationOptions:
    options = load_config({"perturbations": dict(section)}).perturbations
    assert options is not None
    return options


def _get_first_lane(dataset: Dataset) -> Lane:
    return next(iter(dataset.lanes.values()))


def _infer_source(template: ConfigTemplate, dataset: Dataset, tables: Mapping[str, Any]) -> None:
    """Set the source key. Precedence: a calls table, stored calls, a genetic label column, a matrix, guide UMIs."""
    section = template.get_section("perturbations")
    fixed_source = next((key for key in PERTURBATION_SOURCE_KEYS if section.get(key)), None)
    if fixed_source not in (None, "calls") and "calls" in tables:
        template.warnings.append(f"The table of calls is not used, because --set gives `perturbations.{fixed_source}`.")
    if fixed_source not in (None, "column"):
        return
    guide_path = _find_guide_modality(dataset)
    if fixed_source is None and "calls" in tables:
        template.set_value("perturbations.calls", tables["calls"], "The guides of each cell.")
        return
    if fixed_source is None and guide_path and dataset.has_element(get_assignment_layer_path(guide_path)):
        template.set_value("perturbations.guides", guide_path, f"Its calls, in the layer {ASSIGNMENT_LAYER}, are used.")
        return

    genes = GeneIndex(dataset)
    columns = describe_text_columns(dataset.obs, genes, _list_known_names(dataset, guide_path, tables, section))
    if fixed_source:
        column_name = ColumnResolver(dataset).resolve_name(str(section["column"]))
        if label := next((column for column in columns if column.name == column_name), None):
            _set_label_column(template, label, columns, genes)
        return
    candidates = find_label_candidates(columns)
    if isinstance(control := section.get("control"), str):
        has_control = [column for column in columns if names.match_pattern(control, column.values.categories).any()]
        candidates = [column for column in candidates if column in has_control] or has_control
    is_genetic = any(column.is_genetic for column in candidates)
    matrix_keys = [] if is_genetic else _find_indicator_matrices(dataset)

    if len(candidates) == 1 and (is_genetic or not (guide_path or matrix_keys)):
        _set_label_column(template, candidates[0], columns, genes)
    elif matrix_keys and (guide_path or not any(column.has_control for column in candidates)):
        _set_matrix(template, dataset, matrix_keys, genes)
    elif guide_path:
        _set_guide_modality(template, dataset, guide_path)
    elif columns:
        error = make_label_error(dataset.name, candidates or columns)
        paths = format_name_list([f"obsm/{key}" for key in matrix_keys])
        raise InputError(f"{error} Or set `perturbations.matrix` to {paths}.") if matrix_keys else error
    else:
        raise InputError(
            f"{dataset.name} does not say what each cell was given: it has no column of labels, no 0/1 matrix in obsm "
            f"and no guide counts. Its cell columns are {format_name_list(dataset.obs)}. Give --cell-table or --calls, "
            "or set `perturbations.column`."
        )


def _find_guide_modality(dataset: Dataset) -> str | None:
    lane = _get_first_lane(dataset)
    modalities = [name for name in lane.store.list_children("mod") if f"mod/{name}/" != lane.expression_prefix]
    if conventional_name := find_name(modalities, GUIDE_MODALITIES):
        return f"mod/{conventional_name}"
    candidates = [name for name in modalities if has_guide_name(name) or "crispr" in names.split_words(name)]
    # Antibody panels have controls too, so only non-targeting features identify a modality with another name.
    candidates = candidates or [
        name
        for name in modalities
        if lane.store.read_frame(f"mod/{name}/var").index.str.contains("(?i)non.?target").any()
    ]
    return f"mod/{candidates[0]}" if len(candidates) == 1 else None


def _list_known_names(
    dataset: Dataset, guide_path: str | None, tables: Mapping[str, Any], section: Mapping[str, Any]
) -> pd.Index:
    """Return the guides and targets that the guide table or the guide modality lists."""
    table = None
    guides: list[str] = []
    if "guide_table" in tables:
        options = _validate_options({"column": "undetermined", **section, "guide_table": tables["guide_table"]})
        table = read_guide_table(tables["guide_table"], dataset, options.guide_table_columns)
    elif guide_path:
        features = dataset.read_features(guide_path)
        guides = features.index.tolist()
        table = build_guide_table_from_features(features, dataset)
    return pd.Index(guides if table is None else [*table["guide"], *table["target"]], dtype=str)


def _set_label_column(
    template: ConfigTemplate, label: LabelCandidate, columns: Sequence[LabelCandidate], genes: GeneIndex
) -> None:
    guide_columns = find_guide_candidates(label, columns)
    others = [column.name for column in columns if column.has_control and column not in (label, *guide_columns)]
    alternatives = f" Other columns with a control label: {format_name_list(others)}." if others else ""
    template.set_value("perturbations.column", label.name, f"The label of each cell.{alternatives}")
    if len(guide_columns) > 1 and not template.is_fixed("perturbations.guide_column"):
        examples = {column.name: column.values.categories for column in guide_columns}
        raise make_ambiguity_error("The cell columns", "guides", "perturbations.guide_column", examples)
    if guide_columns:
        comment = "Allows tests per guide, and negative controls."
        template.set_value("perturbations.guide_column", guide_columns[0].name, comment)
    if separator := find_separator(label.values.categories, genes):
        template.set_value("perturbations.separator", separator, "Some labels join several perturbations.")


def _set_guide_modality(template: ConfigTemplate, dataset: Dataset, path: str) -> None:
    values = _get_first_lane(dataset).open_matrix(path).sampled_values
    if len(values) and values.max() <= 1:
        template.set_value("perturbations.matrix", path, "Guide calls, or their probabilities.")
    else:
        template.set_value("perturbations.guides", path, "Raw guide UMIs.")
        template.suggest_value("perturbations.assignment", "mixture", "How guides are called. Or: threshold, maximum.")


def _find_indicator_matrices(dataset: Dataset) -> list[str]:
    """Return the keys of `obsm` that hold only 0 and 1, or probabilities under a name that denotes guides."""
    lane = _get_first_lane(dataset)
    keys = []
    for key in lane.store.list_children(f"{lane.expression_prefix}obsm"):
        try:
            values = StoredMatrix(lane.store, f"{lane.expression_prefix}obsm/{key}").sampled_values
        except InputError:  # The element is not a numeric matrix.
            continue
        if np.isin(values, (0, 1)).all() or (has_guide_name(key) and ((values >= 0) & (values <= 1)).all()):
            keys.append(key)
    return keys


def _find_names_path(dataset: Dataset, key: str) -> str | None:
    """Return the element of `uns` with the column names of `obsm[key]`."""
    lane = _get_first_lane(dataset)
    spellings = [f"{stem}_{suffix}" for stem in (key, key.removesuffix("s")) for suffix in ("names", "ids")]
    name = find_name(lane.store.list_children(f"{lane.expression_prefix}uns"), [*spellings, key])
    return None if name is None else f"{lane.expression_prefix}uns/{name}"


def _set_matrix(template: ConfigTemplate, dataset: Dataset, keys: list[str], genes: GeneIndex) -> None:
    prefix = f"{_get_first_lane(dataset).expression_prefix}obsm/"

    def read_names(key: str) -> pd.Index:
        names_path = _find_names_path(dataset, key)
        values = dataset.read_features(prefix + key).index if names_path is None else dataset.read_element(names_path)
        return pd.Index(np.ravel(values)).astype(str)

    control_keys = [key for key in keys if is_control_name(key.removesuffix("s"))]
    target_keys = [key for key in keys if key not in control_keys] or keys
    if len(target_keys) > 1:
        target_keys = [key for key in target_keys if has_gene_tokens(read_names(key), genes)] or target_keys
    if len(target_keys) > 1:
        examples = {prefix + key: read_names(key) for key in target_keys}
        raise make_ambiguity_error(dataset.name, "perturbations", "perturbations.matrix", examples)

    roles = [("matrix", "names", target_keys[0], "Cells x perturbations, 0 or 1.")]
    if control_keys and target_keys[0] not in control_keys:
        roles.append(("control_matrix", "control_names", control_keys[0], "The same for the control guides."))
    for matrix_key, names_key, key, comment in roles:
        template.set_value(f"perturbations.{matrix_key}", prefix + key, comment)
        if names_path := _find_names_path(dataset, key):
            template.set_value(f"perturbations.{names_key}", names_path)
        elif not isinstance(dataset.read_element(prefix + key), pd.DataFrame):
            template.suggest_value(f"perturbations.{names_key}", "uns/KEY", "The names of its columns.")
            template.warnings.append(f"No names were found for the columns of {prefix + key}, so they are numbered.")


def _set_control(template: ConfigTemplate, resolved: ResolvedPerturbations) -> None:
    targets = resolved.calls.targets
    is_control = resolved.comparison.is_control[: len(targets)]
    if not is_control.any():
        labels = format_name_list(targets.names[np.argsort(-targets.sizes, kind="stable")], 10)
        comment = f"One label, a list or a glob. The most frequent labels: {labels}."
        template.suggest_value("perturbations.control", "LABEL", comment)
    elif not resolved.options.control_matrix and not resolved.options.versus:
        controls = targets.names[is_control].tolist()
        glob = os.path.commonprefix(controls) + "*"  # noqa: RUF071
        value = controls if len(controls) > 1 else controls[0]
        if len(controls) > MAX_LISTED_CONTROLS and np.array_equal(names.match_pattern(glob, targets.names), is_control):
            value = glob
        cell_count = np.count_nonzero(targets.count_per_row(is_control))
        template.set_value("perturbations.control", value, f"In {cell_count:,} cells. One label, a list or a glob.")


def _set_multiple(template: ConfigTemplate, resolved: ResolvedPerturbations) -> None:
    """State how cells with several targets are treated. They are combined if they outnumber the others."""
    if not resolved.options.separator:
        return
    calls = resolved.calls
    target_counts = calls.count_perturbations(~resolved.comparison.is_control[: len(calls.targets)])
    multiple_count = np.count_nonzero(target_counts > 1)
    if multiple_count > np.count_nonzero(target_counts == 1):
        comment = f"{multiple_count:,} cells have several targets. Each combination is a target. Or: drop, each."
        template.set_value("perturbations.multiple", "combine", comment)
    elif multiple_count:
        comment = f"{multiple_count:,} cells have several targets, and are left out. Or: combine, each."
        template.set_value("perturbations.multiple", "drop", comment)
