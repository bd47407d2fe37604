"""Cell filters from the `cells` section of a config, and the split of cells by the `by` columns."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from permscreen.config.schema import CellOptions
from permscreen.design import names
from permscreen.design.columns import ALL_COUNTS, GENES_DETECTED, MITO_FRACTION, ColumnResolver
from permscreen.design.factors import Mask
from permscreen.errors import InputError
from permscreen.screen.analysis import Ints

MAX_BY_LEVELS = 1_000

type CellFilter = tuple[str, Mask]
"""The reason reported for excluded rows, and the mask of the rows that pass."""


def evaluate_filters(options: CellOptions, columns: ColumnResolver) -> Iterator[CellFilter]:
    """Yield one filter per key of `options`. A missing value fails every bound."""
    for name, patterns in options.keep.items():
        key = f"cells.keep.{name}"
        yield f"by {key}", _match_values(columns, name, patterns, key)
    for name, patterns in options.drop.items():
        key = f"cells.drop.{name}"
        yield f"by {key}", ~_match_values(columns, name, patterns, key)
    quality_bounds = [
        ("cells.min_umis", ALL_COUNTS, options.min_umis, None),
        ("cells.max_umis", ALL_COUNTS, None, options.max_umis),
        ("cells.min_genes", GENES_DETECTED, options.min_genes, None),
        ("cells.max_genes", GENES_DETECTED, None, options.max_genes),
        ("cells.max_mito", MITO_FRACTION, None, options.max_mito),
    ]
    for key, name, lower, upper in quality_bounds:
        if lower is not None or upper is not None:
            yield f"by {key}", _is_within_bounds(columns.get_numeric(name, key), lower, upper)
    for name, bounds in options.bounds.items():
        key = f"cells.bounds.{name}"
        yield f"by {key}", _is_within_bounds(columns.get_numeric(name, key), bounds.min, bounds.max)


def _is_within_bounds(values: np.ndarray, lower: float | None, upper: float | None) -> Mask:
    return (values >= (-np.inf if lower is None else lower)) & (values <= (np.inf if upper is None else upper))


def _match_values(columns: ColumnResolver, name: str, patterns: list[str], key: str) -> Mask:
    column = columns.get_column(name, key)
    values = names.to_text(column)
    if pd.api.types.is_bool_dtype(column):
        patterns = [pattern.capitalize() for pattern in patterns]
    return np.isin(values.codes, names.select_names(patterns, values.categories, key, "value of that column"))


def apply_filters(row_count: int, filters: list[CellFilter]) -> tuple[Mask, dict[str, int]]:
    """Return the mask of rows that pass all `filters`, and the count of rows that each filter excluded first."""
    is_included = np.ones(row_count, bool)
    excluded_counts = {}
    for reason, passes in filters:
        if count := int(np.count_nonzero(is_included & ~passes)):
            excluded_counts[reason] = count
        is_included &= passes
    if not is_included.any():
        raise InputError(f"No cell is left to analyse. Of {row_count:,}: {format_excluded_counts(excluded_counts)}.")
    return is_included, excluded_counts


def format_excluded_counts(excluded_counts: dict[str, int]) -> str:
    return "; ".join(f"{count:,} {reason}" for reason, count in excluded_counts.items())


def read_by_columns(by: list[str], columns: ColumnResolver) -> tuple[dict[str, pd.Categorical], list[CellFilter]]:
    """Return the `by` columns as factors, and filters that exclude rows where one is missing."""
    factors = {name: names.to_levels(columns.get_column(name, "by")) for name in by}
    for name, values in factors.items():
        columns.notes += names.describe_similar_labels(values.categories, repr(name))
    return factors, [(f"with no value of {name!r}", values.codes >= 0) for name, values in factors.items()]


def split_cells(by: dict[str, pd.Categorical], cells: Ints) -> list[tuple[dict[str, str], Ints]]:
    """Return the labels and the cells of each observed combination of the `by` columns, in sorted order."""
    if not by:
        return [({}, cells)]
    groups = pd.DataFrame({name: values[cells] for name, values in by.items()}).groupby(list(by), observed=True)
    if groups.ngroups > MAX_BY_LEVELS:
        raise InputError(
            f"by: these columns split the cells into {groups.ngroups:,} groups, and the limit is {MAX_BY_LEVELS:,}. "
            "Name columns such as a cell type or a condition."
        )
    return [(dict(zip(by, map(str, level), strict=True)), cells[rows.index]) for level, rows in groups]
