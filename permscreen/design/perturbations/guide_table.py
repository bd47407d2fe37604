"""Guide tables: the targets of each guide, with any further columns such as positions."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from permscreen.config.schema import GuideColumns
from permscreen.design import names
from permscreen.design.pairs.genes import GeneIndex
from permscreen.design.perturbations.column_roles import (
    FALSE_VALUES,
    make_ambiguity_error,
    select_guide_column,
    select_target_column,
)
from permscreen.design.perturbations.labels import NON_TARGETING_PATTERN, match_names
from permscreen.errors import InputError, format_name_list
from permscreen.io.dataset import Dataset
from permscreen.io.tables import find_column, read_table, require_column

NON_TARGETING_LABEL = "non-targeting"
CELL_RANGER_NO_TARGET = "Ignore"
"""Cell Ranger's value for a guide that has no target gene and is not a control."""
GUIDE_ID_COLUMNS = (*names.GUIDE_COLUMNS, "id", "name")
GUIDE_TARGET_COLUMNS = (*names.TARGET_COLUMNS, "gene", "gene_name", "gene_symbol")
COLUMNS_KEY = "perturbations.guide_table_columns"


def load_table(source: Path | str, dataset: Dataset, expected_columns: tuple[str, ...]) -> pd.DataFrame:
    """Read a table from a file, or from an element of the data, which may be a mapping of arrays."""
    if isinstance(source, Path):
        return read_table(source, expected_columns)
    element: Any = dataset.read_element(source)
    try:
        return pd.DataFrame(element)
    except TypeError, ValueError:
        raise InputError(f"{source} in {dataset.name} is not a table with columns of one length.") from None


def read_guide_table(
    source: Path | str, dataset: Dataset, columns: GuideColumns | None = None, called_guides: pd.Index | None = None
) -> pd.DataFrame:
    """Read `perturbations.guide_table`.

    Parameters
    ----------
    source : Path or str
        A file, or the path of an element of the data.
    dataset : Dataset
    columns : GuideColumns, optional
        Column names from the config. Other columns are selected by content.
    called_guides : Index, optional
        The guide names in the data, which identify the guide column.

    Returns
    -------
    DataFrame
        A row for each guide and target: `guide`, `target` and `is_control`, then the other columns.
    """
    columns = columns or GuideColumns()
    configured_names = tuple(filter(None, (columns.guide, columns.target)))
    table = load_table(source, dataset, GUIDE_ID_COLUMNS + GUIDE_TARGET_COLUMNS + configured_names)
    if type_column := find_column(table, ["feature_type"]):  # A Cell Ranger feature reference also lists antibodies.
        is_guide = table[type_column].astype(str).str.contains("guide", case=False)
        table = table[is_guide] if is_guide.any() else table

    if columns.guide:
        guides = table[require_column(table, [columns.guide], source)]
    elif isinstance(source, str) and source.endswith("var"):
        guides = table.index.to_series(name="")
    else:
        # Cells may be labeled with targets, so a match does not make a target column the guide column.
        target_columns = [find_column(table, [name]) for name in (*GUIDE_TARGET_COLUMNS, columns.target or "target")]
        candidates = table.drop(columns=list(filter(None, target_columns)))
        known_guides = pd.Index([], dtype=str) if called_guides is None else called_guides
        guides = table[select_guide_column(candidates, GUIDE_ID_COLUMNS, known_guides, source, f"{COLUMNS_KEY}.guide")]

    others = table.drop(columns=[guides.name], errors="ignore")
    key = f"{COLUMNS_KEY}.target"
    if columns.target:
        return _normalize_table(table, guides, require_column(table, [columns.target], source), is_configured=True)
    target_column = select_target_column(
        others, names.to_text(guides), GUIDE_TARGET_COLUMNS, GeneIndex(dataset), source, key
    )
    if target_column is None:
        raise make_ambiguity_error(source, "targets", key, {name: others[name].unique() for name in others.columns})
    return _normalize_table(table, guides, target_column)


def build_guide_table_from_features(features: pd.DataFrame, dataset: Dataset) -> pd.DataFrame | None:
    """Return the guide table in the `var` of a guide matrix, or None if it has no target column."""
    guides = names.to_text(features.index)
    # The feature names and ids of guides may equal gene symbols, which does not make them targets.
    candidates = features.drop(columns=["name", "id", "gene_ids", "symbol"], errors="ignore")
    source = f"The guide features of {dataset.name}"
    key = "perturbations.guide_table"
    target_column = select_target_column(candidates, guides, names.TARGET_COLUMNS, GeneIndex(dataset), source, key)
    return None if target_column is None else _normalize_table(features, features.index, target_column)


def build_guide_table(guides: pd.Series, targets: pd.Series) -> pd.DataFrame:
    """Return the guide table for parallel columns of guides and targets."""
    pairs = pd.DataFrame({"guide": guides, "target": targets}).drop_duplicates(ignore_index=True)
    return _normalize_table(pairs, pairs["guide"], "target")


def _to_label_series(values: Any) -> pd.Series:
    return pd.Series(names.to_labels(values)).astype(str)


def _normalize_table(
    table: pd.DataFrame, guides: Any, target_column: str, *, is_configured: bool = False
) -> pd.DataFrame:
    """Prepend the columns `guide`, `target` and `is_control`. A guide with no target is its own target."""
    is_control = np.zeros(len(table), bool)
    if flag_column := find_column(table, ["targeting"]):
        is_control |= table[flag_column].astype(str).str.strip().str.lower().isin(FALSE_VALUES).to_numpy()
    if type_column := find_column(table, ["type"]):
        is_control |= match_names(NON_TARGETING_PATTERN, table[type_column].astype(str).fillna(""))

    targets = _to_label_series(table[target_column])
    id_column = find_column(table, ["target_gene_id"])
    if id_column and target_column in (id_column, find_column(table, ["target_gene_name"])):
        target_ids = _to_label_series(table[id_column])
        is_control_id = match_names(NON_TARGETING_PATTERN, target_ids.fillna(""))
        is_control |= is_control_id
        if not is_configured:
            targets = _label_target_ids(target_ids, targets, is_control_id)

    guide_names = pd.Series(names.to_text(guides)).astype(str)
    default_targets = guide_names.mask(is_control, NON_TARGETING_LABEL)
    targets = targets.mask(targets == CELL_RANGER_NO_TARGET).fillna(default_targets)
    normalized = pd.DataFrame({"guide": guide_names, "target": targets, "is_control": is_control})
    others = table.drop(columns=list(normalized.columns), errors="ignore").reset_index(drop=True)
    return pd.concat([normalized, others], axis=1).set_axis(table.index).dropna(subset="guide")


def _label_target_ids(target_ids: pd.Series, target_names: pd.Series, is_control_id: np.ndarray) -> pd.Series:
    """Label each Cell Ranger `target_gene_id` with its name if they map one to one, and otherwise with the id."""
    name_counts = target_names.groupby(target_ids).transform("nunique")
    id_counts = target_ids.groupby(target_names).transform("nunique")
    has_shared_name = (id_counts > 1).groupby(target_ids).transform("any").fillna(False).astype(bool)
    unique_names = target_names.groupby(target_ids).transform("first").where((name_counts == 1) & ~has_shared_name)
    labels = unique_names.mask(is_control_id, target_names.where(id_counts == 1))
    labels = labels.mask(target_ids == CELL_RANGER_NO_TARGET)
    return labels.fillna(target_ids).fillna(target_names)


def add_unlisted_guides(table: pd.DataFrame, called_guides: pd.Index, source: object) -> tuple[pd.DataFrame, list[str]]:
    """Add each called guide that `table` omits as its own target, and return the table with a note on them."""
    unlisted = called_guides.difference(pd.Index(table["guide"]))
    if unlisted.empty:
        return table, []
    if len(unlisted) == len(called_guides):
        raise InputError(
            f"{source} lists none of the data's guides. It has {format_name_list(table['guide'].head(3))}, "
            f"and the data {format_name_list(called_guides[:3])}. Use the same guide names in both."
        )
    added = pd.DataFrame({"guide": unlisted, "target": unlisted, "is_control": False}).set_axis(unlisted)
    note = f"Guides that the guide table lacks count as targets of their own: {format_name_list(unlisted, 5)}."
    return pd.concat([table, added]), [note]
