"""Readers for the four sources of perturbation calls: a label column, a matrix, guide UMIs, and tables of calls."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from permscreen.config.schema import PerturbationOptions
from permscreen.design import names
from permscreen.design.columns import ColumnResolver
from permscreen.design.factors import Mask
from permscreen.design.pairs.genes import GeneIndex
from permscreen.design.perturbations.assignment import call_guides
from permscreen.design.perturbations.column_roles import (
    FALSE_VALUES,
    is_flag,
    select_guide_column,
    select_target_column,
)
from permscreen.design.perturbations.guide_table import (
    build_guide_table,
    build_guide_table_from_features,
    read_guide_table,
)
from permscreen.design.perturbations.membership import MembershipMatrix, build_incidence_matrix
from permscreen.errors import InputError
from permscreen.io.dataset import Dataset
from permscreen.io.names import BARCODE_COLUMNS
from permscreen.io.tables import find_column, read_table, require_column

CELL_RANGER_SEPARATOR = "|"
ASSIGNMENT_LAYER = "guide_assignment"
GUIDE_MODALITY_PATH = "mod/guide"
CALL_FLAG_COLUMNS = ("perturbation", "assigned", "is_assigned", "assignment", "called", "is_called", "call")
COLUMNS_KEY = "perturbations.calls_columns"


@dataclass(frozen=True, eq=False)
class SourceLabels:
    """The labels of each cell, as the source has them.

    Attributes
    ----------
    labels : MembershipMatrix, shape (cells, labels)
    is_measured : ndarray of bool, shape (cells,)
        False for the cells that the source does not cover.
    guide_table : DataFrame or None
        The guide table that is part of the source.
    separator : str or None
        The separator of joined labels.
    is_posterior : bool
        Whether the labels were called from posterior probabilities.
    """

    labels: MembershipMatrix
    is_measured: Mask
    guide_table: pd.DataFrame | None = None
    separator: str | None = None
    is_posterior: bool = False
    notes: tuple[str, ...] = ()


def read_source(options: PerturbationOptions, columns: ColumnResolver) -> SourceLabels:
    """Read the source that `options` names."""
    dataset = columns.dataset
    if options.column:
        return read_label_column(options.column, "perturbations.column", options.separator, columns)
    if options.calls:
        return _read_call_tables(options, dataset)
    path = options.matrix or options.guides or ""
    if options.matrix:
        source = read_call_matrix(dataset, path, options.names, "names", options.min_posterior)
    else:
        source = _read_guide_modality(dataset, path, options)
    if options.guide_table is not None:
        return source
    return replace(source, guide_table=build_guide_table_from_features(dataset.read_features(path), dataset))


def read_label_column(name: str, key: str, separator: str | None, columns: ColumnResolver) -> SourceLabels:
    """Read the cell column `name`, which the config key `key` selects."""
    labels = names.to_labels(columns.get_column(name, key))
    notes = tuple(names.describe_similar_labels(labels.categories, repr(name)))
    is_measured = np.ones(len(labels), bool)
    return SourceLabels(MembershipMatrix.from_labels(labels), is_measured, separator=separator, notes=notes)


def read_call_matrix(
    dataset: Dataset, path: str, names_path: str | None, names_key: str, min_posterior: float
) -> SourceLabels:
    """Read a cells x perturbations matrix of indicators or posterior probabilities.

    Parameters
    ----------
    dataset : Dataset
    path : str
    names_path : str or None
        The element with the column names, if the matrix's features do not give them.
    names_key : str
        The key of `names_path` in `perturbations`, for error messages.
    min_posterior : float
        The smallest probability that is a call.
    """
    element = dataset.read_element(path)
    try:
        matrix = sparse.csc_array(element if hasattr(element, "tocsc") else np.asarray(element, np.float32))
    except TypeError, ValueError:
        raise InputError(f"perturbations: {path} should be a matrix of 0 and 1, with a row for each cell.") from None
    if matrix.shape[0] != len(dataset.obs):
        raise InputError(f"perturbations: {path} has {matrix.shape[0]:,} rows for {len(dataset.obs):,} cells.")
    is_measured = dataset.find_measured_cells(path)
    values = np.where(is_measured[matrix.indices], matrix.data, 0)
    if len(invalid_values := values[~((values >= 0) & (values <= 1))]):
        raise InputError(
            f"perturbations: {path} should hold only 0 and 1, or probabilities, but has {invalid_values[0]:g}. "
            "If it holds guide UMIs, name it under `perturbations.guides`."
        )
    labels = dataset.read_features(path).index if names_path is None else np.ravel(dataset.read_element(names_path))
    if len(labels) != matrix.shape[1]:
        raise InputError(
            f"perturbations.{names_key}: {names_path} has {len(labels):,} names, "
            f"but {path} has {matrix.shape[1]:,} columns."
        )
    is_call = values.astype(np.float32) >= np.float32(min_posterior)
    calls = _label_columns(sparse.csc_array((is_call, matrix.indices, matrix.indptr), matrix.shape), labels)
    if not ((values > 0) & (values < 1)).any():
        return SourceLabels(calls, is_measured)
    note = (
        f"{path} holds probabilities. The {is_call.sum():,} of at least {min_posterior:g} "
        f"(`perturbations.min_posterior`) are calls, and {np.count_nonzero(values[~is_call]):,} lower ones are not."
    )
    return SourceLabels(calls, is_measured, is_posterior=True, notes=(note,))


def _label_columns(matrix: sparse.sparray, labels: Any) -> MembershipMatrix:
    calls = sparse.csc_array(matrix, dtype=bool, copy=True)
    calls.eliminate_zeros()
    return MembershipMatrix(pd.Index(labels), calls).rename_columns(names.to_labels(labels))


def get_assignment_layer_path(guides_path: str) -> str:
    return f"{guides_path.strip('/').removesuffix('/X')}/layers/{ASSIGNMENT_LAYER}"


def _read_guide_modality(dataset: Dataset, path: str, options: PerturbationOptions) -> SourceLabels:
    """Use the stored calls, unless there are none or the config sets `assignment`."""
    layer_path = get_assignment_layer_path(path)
    if dataset.has_element(layer_path) and options.assignment is None:
        source = read_call_matrix(dataset, layer_path, None, "names", options.min_posterior)
        note = f"The guide calls in {layer_path} are used, not the UMIs in {path}."
        return replace(source, notes=(note, *source.notes))
    calls, notes = call_guides(dataset, path, options.assignment_options)
    labels = _label_columns(calls, dataset.read_features(path).index)
    return SourceLabels(labels, dataset.find_measured_cells(path), notes=tuple(notes))


def _read_call_tables(options: PerturbationOptions, dataset: Dataset) -> SourceLabels:
    paths: dict[Any, Any] = options.calls if isinstance(options.calls, dict) else {None: options.calls}
    feature_table = None
    known_guides: pd.Index = pd.Index([], dtype=str)
    if options.guide_table is not None:
        known_guides = pd.Index(read_guide_table(options.guide_table, dataset, options.guide_table_columns)["guide"])
    elif dataset.has_element(GUIDE_MODALITY_PATH):
        features = dataset.read_features(GUIDE_MODALITY_PATH)
        feature_table = build_guide_table_from_features(features, dataset)
        known_guides = features.index

    genes = GeneIndex(dataset)
    results = [_read_call_table(path, lane, known_guides, genes, options, dataset) for lane, path in paths.items()]
    rows = pd.concat([rows for rows, _ in results], ignore_index=True)
    guides = names.to_labels(rows["guide"])
    shape = (len(dataset.obs), len(guides.categories))
    labels = MembershipMatrix(guides.categories, build_incidence_matrix(rows["cell"].to_numpy(), guides.codes, shape))

    separator = options.separator or CELL_RANGER_SEPARATOR
    guide_table = feature_table
    if "target" in rows and not guides.categories.str.contains(separator, regex=False).any():
        guide_table = build_guide_table(rows["guide"][guides.codes >= 0], rows["target"][guides.codes >= 0])
    is_measured = np.ones(len(dataset.obs), bool)
    if None not in paths and len(dataset.lanes) > 1:
        is_measured = dataset.obs["lane"].isin(list(paths)).to_numpy()
    notes = tuple(note for _, table_notes in results for note in table_notes)
    return SourceLabels(labels, is_measured, guide_table, separator, notes=notes)


def _read_call_table(
    path: Path,
    lane: str | None,
    known_guides: pd.Index,
    genes: GeneIndex,
    options: PerturbationOptions,
    dataset: Dataset,
) -> tuple[pd.DataFrame, list[str]]:
    """Return the columns `cell` (row of `obs`, or -1), `guide` and possibly `target`, and notes on unused rows."""
    configured = options.calls_columns
    configured_names = tuple(filter(None, (configured.guide, configured.target)))
    table = read_table(path, BARCODE_COLUMNS + names.GUIDE_COLUMNS + configured_names)
    cell_match = dataset.match_cells(table, path, lane)
    cells = cell_match.rows
    table = table.drop(columns=cell_match.column)

    if configured.guide:
        guide_column = require_column(table, [configured.guide], path)
    else:
        conventional_names = names.GUIDE_COLUMNS + names.TARGET_COLUMNS
        guide_column = select_guide_column(table, conventional_names, known_guides, path, f"{COLUMNS_KEY}.guide")
    guides = names.to_labels(table[guide_column])
    rows = pd.DataFrame({"cell": cells, "guide": table[guide_column]})
    others = table.drop(columns=guide_column)
    if configured.target:
        rows["target"] = table[require_column(table, [configured.target], path)]
    elif options.guide_table is None:
        key = f"{COLUMNS_KEY}.target"
        if target_column := select_target_column(others, guides, names.TARGET_COLUMNS, genes, path, key):
            rows["target"] = table[target_column]

    notes = []
    if unmatched_count := np.count_nonzero(cells < 0):
        notes.append(f"{path.name} has {unmatched_count:,} rows for cells that the data lacks.")
    flag_column = find_column(others, CALL_FLAG_COLUMNS)
    if flag_column and is_flag(names.to_labels(table[flag_column]).categories):
        is_rejected = table[flag_column].str.strip().str.casefold().isin(FALSE_VALUES).to_numpy()
        # A flag that is constant for each guide describes the guide (for example, targeting), not the call.
        if len(np.intersect1d(guides.codes[is_rejected], guides.codes[~is_rejected])):
            notes.append(
                f"{path.name} has {is_rejected.sum():,} rows where {flag_column!r} is false: they are no calls."
            )
            rows = rows[~is_rejected]
    return rows, notes
