"""Tables that list pairs: the roles of their columns, and the columns that are carried into the results."""

from pathlib import Path

import numpy as np
import pandas as pd

from permscreen.config.schema import PairColumns
from permscreen.design import names
from permscreen.design.pairs.genes import UNKNOWN
from permscreen.design.pairs.requested import NameResolver, RequestedPairs, prefix_carried_column
from permscreen.design.perturbations.guide_table import load_table
from permscreen.errors import InputError, format_name_list
from permscreen.io.dataset import Dataset
from permscreen.io.tables import find_column, require_column

DISCOVERY = "discovery"
CONVENTIONAL_COLUMNS = {
    "response": names.GENE_COLUMNS,
    "target": names.TARGET_COLUMNS,
    "guide": names.GUIDE_COLUMNS,
    "pair_type": ("pair_type",),
}
LABEL_COLUMNS = frozenset({*CONVENTIONAL_COLUMNS, "response_name"})
"""The label columns that planning creates. The output schema resolves clashes with computed columns."""
MIN_MATCHED_FRACTION = 0.5
"""A column with an unconventional name takes a role if this fraction of its distinct values matches the data."""


def read_pair_table(
    source: Path | str, configured: PairColumns, resolver: NameResolver, dataset: Dataset
) -> tuple[RequestedPairs, list[str]]:
    """Read the pairs in a file or in an element of the data. See `parse_pair_table`."""
    configured_names = tuple(name for _, name in configured if name)
    expected_columns = names.GENE_COLUMNS + names.TARGET_COLUMNS + names.GUIDE_COLUMNS + configured_names
    return parse_pair_table(load_table(source, dataset, expected_columns), source, configured, resolver)


def parse_pair_table(
    table: pd.DataFrame, source: object, configured: PairColumns, resolver: NameResolver
) -> tuple[RequestedPairs, list[str]]:
    """Return the distinct pairs of `table` in order, and notes on them.

    Parameters
    ----------
    table : DataFrame
        Indexed by line or row number.
    source : object
        The table's name in messages.
    configured : PairColumns
        `pairs.columns`.
    resolver : NameResolver
    """
    columns = _find_role_columns(table, source, configured, resolver)
    labels = {role: names.to_text(table[column]) for role, column in columns.items()}
    lacks_exposure = np.logical_and.reduce([labels[role].isna() for role in ("target", "guide") if role in labels])
    if (is_incomplete := lacks_exposure | labels["response"].isna()).any():
        location = f"{'line' if isinstance(source, Path) else 'row'} {table.index[is_incomplete.argmax()]}"
        raise InputError(f"{source}, {location}: a pair needs a target and a gene. Fill in the row, or remove it.")
    comparison = resolver.comparison
    if "guide" in labels and not (len(comparison.guides) or labels["guide"].isin(comparison.targets).any()):
        raise InputError(
            f"{source} has the column {columns['guide']!r}, which asks for tests per guide, but the cells' guides are "
            "unknown. Set `perturbations.guide_column`, or remove that column."
        )
    if (pair_types := labels.get("pair_type")) is not None:
        # BH runs within each type, so variant spellings must be merged.
        keywords = names.to_text([names.normalize_keyword(name) or DISCOVERY for name in (*pair_types.categories, "")])
        labels["pair_type"] = names.to_text(keywords[pair_types.codes])

    for column in table.columns.drop(list(columns.values())):
        labels[prefix_carried_column(column) if column in LABEL_COLUMNS else str(column)] = names.to_text(table[column])

    listed_pairs = resolver.resolve_pairs(labels)
    pairs = listed_pairs.drop_duplicates()
    if duplicate_count := len(listed_pairs) - len(pairs):
        return pairs, [f"{duplicate_count:,} pairs of {Path(str(source)).name} are listed twice, and are tested once."]
    return pairs, []


def _find_role_columns(
    table: pd.DataFrame, source: object, configured: PairColumns, resolver: NameResolver
) -> dict[str, str]:
    """Map each role that the table has to its column: from the config, by conventional name, or by content."""
    configured_names = {
        "response": configured.gene,
        "target": configured.target,
        "guide": configured.guide,
        "pair_type": configured.pair_type,
    }
    columns = {role: require_column(table, [name], source) for role, name in configured_names.items() if name}
    if len(set(columns.values())) < len(columns):
        raise InputError("pairs.columns names one column twice. Give each key its own.")
    for role, conventional_names in CONVENTIONAL_COLUMNS.items():
        unassigned = table.drop(columns=list(columns.values()))
        if role not in columns and (column := find_column(unassigned, conventional_names)):
            columns[role] = column

    has_exposure = bool(columns.keys() & {"target", "guide"})
    if "response" in columns and has_exposure:
        return columns
    target_fits, response_fits = _find_fitting_columns(table.drop(columns=list(columns.values())), resolver)
    readings = [
        (target, response)
        for target in ([columns.get("target")] if has_exposure else target_fits)
        for response in ([columns["response"]] if "response" in columns else response_fits)
        if target != response
    ]
    # If `gene` holds targets and the other column holds genes, the two may be swapped.
    is_swappable = "response" in columns and not configured.gene and bool(set(target_fits) & set(response_fits))
    if len(readings) != 1 or (is_swappable and _find_fitting_columns(table[[columns["response"]]], resolver)[0]):
        raise InputError(
            f"{source} needs the columns `target` and `gene`, but has {format_name_list(table.columns)}. "
            "Rename them, or map them with `pairs: {file: ..., columns: {target: ..., gene: ...}}`."
        )
    target_column, response_column = readings[0]
    return columns | {"response": response_column} | ({} if target_column is None else {"target": target_column})


def _find_fitting_columns(table: pd.DataFrame, resolver: NameResolver) -> tuple[list[str], list[str]]:
    """Return the columns whose values are targets or guides of the data, and those whose values are responses."""
    target_fits = []
    response_fits = []
    for column in table.columns:
        values = names.to_text(table[column]).categories
        min_count = max(MIN_MATCHED_FRACTION * len(values), 1)
        if np.count_nonzero(resolver.find_candidates(values) >= 0) >= min_count:
            target_fits.append(column)
        if np.count_nonzero(resolver.genes.find_indices(values) != UNKNOWN) >= min_count:
            response_fits.append(column)
    return target_fits, response_fits
