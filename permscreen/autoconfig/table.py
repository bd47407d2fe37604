"""Inference of the config of a plain table, and detection of tables that are only side files of a screen."""

import os
from pathlib import Path

import pandas as pd

from permscreen.autoconfig.label_columns import describe_text_columns, find_label_candidates
from permscreen.autoconfig.template import ConfigTemplate
from permscreen.config import DataOptions
from permscreen.design import names
from permscreen.design.columns import ColumnResolver
from permscreen.design.pairs.genes import GeneIndex
from permscreen.errors import InputError, format_name_list
from permscreen.io.dataset import Dataset, open_dataset
from permscreen.io.formats import MODALITY_BY_FEATURE_TYPE
from permscreen.io.matrix import is_count
from permscreen.io.names import BARCODE_COLUMNS
from permscreen.io.tables import find_name, read_header

MAX_LISTED_COLUMNS = 5
MIN_GENES = 50
"""A table with fewer columns is not a count matrix."""
MIN_COUNT_COLUMN_FRACTION = 0.25
"""In a count matrix, more than this fraction of the columns has a value above 1."""
SCREEN_HINT = "Give `permscreen init` the screen itself: an .h5ad, .h5mu, .zarr or Cell Ranger output"


def is_labeled_count_table(path: Path) -> bool:
    """Return whether a table is a whole screen: a row for each cell, with its label and its counts."""
    header = read_header(path).names
    return len(header) >= MIN_GENES and find_name(header, names.TARGET_COLUMNS) is not None


def validate_not_side_table(path: Path) -> None:
    """Raise InputError if a table describes the cells, guides or pairs of a screen and has no expression."""
    header = read_header(path, BARCODE_COLUMNS + names.GUIDE_COLUMNS + names.TARGET_COLUMNS).names
    if MODALITY_BY_FEATURE_TYPE.keys() & header:
        raise InputError(
            f"{path} is a Cell Ranger feature list: it lacks the counts. Give the directory that holds it with "
            "matrix.mtx.gz and barcodes.tsv.gz."
        )
    has_target = find_name(header, names.TARGET_COLUMNS)
    has_guide = find_name(header, names.GUIDE_COLUMNS)
    has_sequence = find_name(header, ("spacer", "sequence"))
    if not (has_target or has_guide) or len(header) >= MIN_GENES:
        return
    if find_name(header, BARCODE_COLUMNS):
        content = "cells"
        usage = f"with this file as {'--cell-table' if has_target else '--calls'}"
    elif find_name(header, ("pair_type", *names.GENE_COLUMNS)) and not has_sequence:
        content = "pairs"
        usage = "and name this file under `pairs` in its config"
    elif has_guide or has_sequence:
        content = "guides"
        usage = "with this file as --guide-table"
    else:
        return
    raise InputError(
        f"{path} is a table of {content}: it lacks expression counts. {SCREEN_HINT}, {usage}. "
        "If it is a table of samples, set `exposures` and `responses`."
    )


def infer_table_config(template: ConfigTemplate, path: Path) -> Dataset | None:
    """Add the keys of a plain table: 0/1 columns are exposures, and other numeric columns are responses.

    Returns None, with `template` unchanged, if the table is a screen: counts with a column of labels.
    """
    dataset = open_dataset(DataOptions(table=path))
    table = dataset.obs
    numeric = table.select_dtypes(["number", "bool"]).astype(float)
    identifiers = [str(name) for name in numeric if _is_identifier(numeric[name])]
    numeric = numeric.drop(columns=identifiers)
    if numeric.shape[1] < 2:
        columns = format_name_list(table)
        raise InputError(f"{path} lacks numeric columns for an exposure and a response. It has {columns}.")
    if not template.is_fixed("exposures") and _is_count_matrix(numeric):
        text_columns = describe_text_columns(table, GeneIndex(dataset), pd.Index([], dtype=str))
        if find_label_candidates(text_columns):
            return None
        raise InputError(
            f"{path} has counts, but lacks what each cell was given. Give --cell-table or --calls, "
            "or set `perturbations.column`."
        )

    template.set_value("data.table", path, "One row for each sample.")
    fixed = {key: _get_fixed_columns(template, key, dataset) for key in ("exposures", "responses", "covariates")}
    unassigned = numeric.drop(columns=[name for columns in fixed.values() for name in columns], errors="ignore")
    is_binary = (unassigned.isin([0, 1]) | unassigned.isna()).all()
    exposures = fixed["exposures"] if template.is_fixed("exposures") else unassigned.columns[is_binary]
    responses = fixed["responses"] if template.is_fixed("responses") else unassigned.columns[~is_binary]
    if exposures.empty or responses.empty:
        raise InputError(
            f"{path}: cannot determine the exposures and the responses. Set `exposures` and `responses`. "
            f"Candidates: {format_name_list(numeric)}."
        )
    template.set_value("exposures", _to_patterns(exposures, table.columns), f"Columns of 0 and 1: {len(exposures):,}.")
    comment = "The other numeric columns. Move any that is a confounder, such as age, to `covariates`."
    template.set_value("responses", _to_patterns(responses, table.columns), comment)
    # `auto` selects the text factors. Integer factors are recognizable only by name, so they are written out.
    factors = [
        f"factor({name})"
        for name in identifiers
        if name not in exposures.union(responses) and _is_blocking_factor(table[name], table[exposures])
    ]
    comment = "`other_exposures` adjusts each exposure for the rest."
    template.set_value("covariates", ["auto", *factors] if factors else "auto", comment)
    return dataset


def _is_count_matrix(numeric: pd.DataFrame) -> bool:
    if numeric.shape[1] < MIN_GENES or not is_count(numeric.to_numpy()).all():
        return False
    return bool((numeric.max() > 1).mean() > MIN_COUNT_COLUMN_FRACTION)


def _get_fixed_columns(template: ConfigTemplate, key: str, dataset: Dataset) -> pd.Index:
    """Return the columns that the command line assigns to `key`."""
    value = template.values.get(key) or []
    resolver = ColumnResolver(dataset)
    patterns = value if isinstance(value, list) else [value]
    return pd.Index([name for pattern in patterns for name in resolver.match_names(str(pattern))], dtype=str)


def _is_identifier(column: pd.Series) -> bool:
    """Return whether a column holds integers under a name such as `id` or `mouse`."""
    has_identifier_name = "id" in names.split_words(column.name) or names.is_group_column_name(column.name)
    return has_identifier_name and bool((column.dropna() % 1 == 0).all()) and column.max() > 1


def _is_blocking_factor(column: pd.Series, exposures: pd.DataFrame) -> bool:
    """Return whether the levels of `column` have two rows on average, and each exposure varies within some level."""
    return 2 * column.nunique() <= len(column) and bool((exposures.groupby(column).nunique().max() > 1).all())


def _to_patterns(selected: pd.Index, columns: pd.Index) -> list[str]:
    """Return a glob that matches exactly the `selected` columns, if they are many and one exists, or their names."""
    prefix = os.path.commonprefix(list(selected))  # noqa: RUF071
    suffix = os.path.commonprefix([name[::-1] for name in selected])[::-1]  # noqa: RUF071
    glob = f"{prefix}*{suffix}"
    if len(selected) > MAX_LISTED_COLUMNS and columns[names.match_pattern(glob, columns)].equals(selected):
        return [glob]
    return list(selected)
