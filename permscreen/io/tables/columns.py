"""Look up columns by name, ignoring letter case and punctuation."""

import re
from collections.abc import Collection, Iterable

import pandas as pd

from permscreen.errors import InputError, format_name_list, suggest_names

IGNORED_CHARACTERS = re.compile(r"[\s_.#-]")


def normalize_name(name: object) -> str:
    """Remove letter case and punctuation, so that `Gene ID`, `gene_id` and `gene.id` compare equal."""
    return IGNORED_CHARACTERS.sub("", str(name)).casefold()


def find_name(available_names: Iterable[object], candidates: Iterable[str]) -> str | None:
    """Return the first of `candidates` that is in `available_names`, with the spelling that it has there."""
    exact_names = [str(name) for name in available_names]
    name_by_key = {normalize_name(name): name for name in reversed(exact_names)}
    for candidate in candidates:
        if (name := name_by_key.get(normalize_name(candidate))) is not None:
            return candidate if candidate in exact_names else name
    return None


def find_column(table: pd.DataFrame, candidates: Iterable[str]) -> str | None:
    """Return the first of `candidates` that is a column of `table`, or None."""
    return find_name(table.columns, candidates)


def require_column(table: pd.DataFrame, candidates: Collection[str], source: object) -> str:
    """Return the first of `candidates` that is a column of `table`, or raise an InputError that names `source`."""
    column = find_column(table, candidates)
    if column is None:
        hint = suggest_names(next(iter(candidates)), table.columns)
        raise InputError(f"{source} needs one of the columns {format_name_list(candidates)}. {hint}")
    return column
