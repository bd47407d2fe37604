"""Categorical columns as responses: each level is a 0/1 response named `COLUMN=LEVEL`."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from permscreen.errors import InputError, format_name_list
from permscreen.io.tables import validate_no_stray_text
from permscreen.io.tables.values import INTEGER_PATTERN, find_text

KEY = "data.responses"
FACTOR_PATTERN = re.compile(r"factor\((.+)\)")
MAX_LEVELS = 500
MISSING_LEVELS = ("", "nan", "NaN", "NA", "<NA>")


def is_categorical(column: pd.Series, source: object) -> bool:
    """Return whether `column` holds labels: text, or integers stored as categories, as Leiden clusters are."""
    if pd.api.types.is_numeric_dtype(column):
        return False
    is_stored_as_categories = isinstance(column.dtype, pd.CategoricalDtype)
    if is_stored_as_categories and all(re.fullmatch(INTEGER_PATTERN, str(level)) for level in column.cat.categories):
        return True
    text = column.astype(str)
    if not is_stored_as_categories:
        validate_no_stray_text(text, source)
    return bool(find_text(text).any())


def encode_levels(column: pd.Series) -> pd.Categorical[Any]:
    """Return `column` with its observed labels as categories, in natural order whatever its storage type."""
    from natsort import natsorted

    codes, values = pd.factorize(column)
    labels = [f"{value:.0f}" if isinstance(value, float) and value.is_integer() else str(value) for value in values]
    trimmed = pd.Index(labels, dtype=str).str.strip()
    levels = pd.Index(natsorted(trimmed.difference(pd.Index(MISSING_LEVELS))), dtype=str)
    if not 2 <= len(levels) <= MAX_LEVELS:
        raise InputError(
            f"{KEY}: a categorical response needs 2 to {MAX_LEVELS} levels, but {column.name!r} has {len(levels):,}: "
            f"{format_name_list(levels, 3)}. Name a column of cell types or states."
        )
    return pd.Categorical.from_codes(np.append(levels.get_indexer(trimmed), -1)[codes], levels)


def build_indicators(name: str, levels: pd.Categorical) -> tuple[list[str], NDArray[np.bool_]]:
    """Return the response names of `levels`, and their indicators of shape (levels, cells)."""
    names = [f"{name}={level}" for level in levels.categories]
    return names, np.arange(len(names))[:, None] == levels.codes


def list_missing_level_filters(factors: Mapping[str, pd.Categorical]) -> list[tuple[str, NDArray[np.bool_]]]:
    """Return for each factor the reason to exclude the cells with no level, and the mask of those that have one."""
    return [(f"with no value of {name!r}", levels.codes >= 0) for name, levels in factors.items()]
