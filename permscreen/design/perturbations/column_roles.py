"""Selection of the guide and target columns of a table by their content."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from permscreen.design import names
from permscreen.design.pairs.genes import GeneIndex
from permscreen.design.perturbations.labels import (
    CONTROL_PATTERN,
    PLACEHOLDER_PATTERN,
    SEPARATORS,
    match_names,
    split_tokens,
)
from permscreen.errors import InputError, format_name_list
from permscreen.io.tables import find_column

FLAG_VALUES = frozenset({"0", "1", "0.0", "1.0", "true", "false", "t", "f", "yes", "no"})
FALSE_VALUES = ("0", "0.0", "false", "f", "no")
GUIDE_WORDS = frozenset({"guide", "guides", "grna", "grnas", "sgrna", "sgrnas", "sg", "protospacer", "spacer"})
SEQUENCE_PATTERN = re.compile(r"[ACGTN]{15,}(-\d+)?", re.IGNORECASE)
NUMBER_LIST_PATTERN = re.compile(r"[-+\d.,|eE ]+")
SEPARATOR_PATTERN = re.compile("|".join(map(re.escape, SEPARATORS)))
GUIDE_AFFIX_PATTERN = re.compile(r"^sg|(?<=\w)(?:sg|g)\d+$")
MIN_GENE_FRACTION = 0.25
"""A column names genes if this fraction of its labels does. A file may hold only a subset of the genes."""
MAX_NESTING_ERROR = 0.1
"""The rows that may violate nesting, as a fraction of those outside the largest level of the coarse column."""
MAX_EXAMINED_LABELS = 2_000


def is_flag(labels: pd.Index) -> bool:
    """Return whether all labels are truth values, or there are none."""
    return len(labels) <= len(FLAG_VALUES) and set(labels.str.casefold()) <= FLAG_VALUES


def has_guide_name(column: str) -> bool:
    """Return whether a column name denotes guides, as `guide_ids`, `sgID_AB` and `gRNA` do."""
    words = names.split_words(column) | set(re.findall(r"[a-z]+", column.lower()))
    is_guide_name = bool(words & GUIDE_WORDS) or column.lower() == "feature_call"
    return is_guide_name and not words & {"target", "targets", "gene", "group", "type", "class"}


def get_target_labels(labels: pd.Index) -> pd.Index:
    """Return an evenly spaced sample of the labels that are neither controls nor placeholders."""
    sample = labels[:: len(labels) // MAX_EXAMINED_LABELS + 1]
    return sample[~match_names(CONTROL_PATTERN, sample) & ~match_names(PLACEHOLDER_PATTERN, sample)]


def has_gene_names(labels: pd.Index, genes: GeneIndex) -> bool:
    """Return whether the labels are genes of the data, or combinations of them."""
    parts = {part.strip() for label in get_target_labels(labels) for part in SEPARATOR_PATTERN.split(label)}
    targets = get_target_labels(pd.Index(sorted(parts), dtype=str))
    return _is_frequent(genes.find_by_target_name(targets) >= 0)


def has_gene_tokens(labels: pd.Index, genes: GeneIndex) -> bool:
    """Return whether the labels contain genes of the data, as the guide names `sgMYC`, `MYC_2` and `MYCg2` do."""
    return _is_frequent(
        any(token in genes or GUIDE_AFFIX_PATTERN.sub("", token) in genes for token in split_tokens(label))
        for label in get_target_labels(labels)
    )


def _is_frequent(matches: Iterable[bool]) -> bool:
    is_match = np.fromiter(matches, bool)
    return len(is_match) > 0 and bool(is_match.mean() >= MIN_GENE_FRACTION)


def find_parent_levels(fine: pd.Categorical, coarse: pd.Categorical) -> pd.Series | None:
    """Map each code of `fine` to its code of `coarse`, or return None if `fine` is not nested in `coarse`.

    Rows with a missing value are ignored, and `MAX_NESTING_ERROR` allows for a few mislabeled ones.
    """
    is_known = (fine.codes >= 0) & (coarse.codes >= 0)
    coarse_count = len(coarse.categories)
    pair_counts = pd.Series(
        fine.codes[is_known].astype(np.int64) * coarse_count + coarse.codes[is_known]
    ).value_counts()
    fine_codes, coarse_codes = np.divmod(pair_counts.index.to_numpy(), max(coarse_count, 1))
    is_majority = ~pd.Index(fine_codes).duplicated()
    minority_count = is_known.sum() - np.bincount(coarse.codes[is_known]).max(initial=0)
    if not is_known.any() or pair_counts[~is_majority].sum() > MAX_NESTING_ERROR * minority_count:
        return None
    return pd.Series(coarse_codes[is_majority], fine_codes[is_majority])


def is_nested(fine: pd.Categorical, coarse: pd.Categorical) -> bool:
    """Return whether `fine` determines `coarse`."""
    return find_parent_levels(fine, coarse) is not None


def make_ambiguity_error(source: object, role: str, key: str, candidates: dict[str, Any]) -> InputError:
    """Return the error for a role that no column or several columns fit. `candidates` maps columns to labels."""
    examples = "; ".join(f"{name!r} ({format_name_list(labels, 3)})" for name, labels in candidates.items())
    return InputError(
        f"{source}: cannot determine which column holds the {role}. Set `{key}`. Candidates: {examples or 'none'}."
    )


def _read_label_columns(table: pd.DataFrame, columns: Iterable[str]) -> dict[str, pd.Categorical]:
    """Convert `columns` to labels, omitting flags and empty columns."""
    labels = {column: names.to_labels(table[column]) for column in columns}
    return {column: values for column, values in labels.items() if not is_flag(values.categories)}


def _find_conventional_columns(table: pd.DataFrame, conventional_names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, (find_column(table, [name]) for name in conventional_names))))


def _is_mostly(pattern: re.Pattern[str], labels: pd.Index) -> bool:
    return bool(match_names(pattern, labels[:MAX_EXAMINED_LABELS]).mean() > 1 / 2)


def select_guide_column(
    table: pd.DataFrame, conventional_names: Sequence[str], known_guides: pd.Index, source: object, key: str
) -> str:
    """Select the column that identifies guides.

    Parameters
    ----------
    table : DataFrame
        A guide table, or a table of calls without its barcode column.
    conventional_names : sequence of str
        Column names in order of preference.
    known_guides : Index
        Guide names from another input, possibly none. The column with the most of them is selected. With no match, it
        is the first conventional column that is not a flag, or else the only text column that fits.
    source, key
        The table's name and the config key that overrides the selection, for the error message.
    """
    conventional = _read_label_columns(table, _find_conventional_columns(table, conventional_names))
    first_column = next(iter(conventional), None)
    if first_column and (known_guides.empty or known_guides.isin(conventional[first_column].categories).all()):
        return first_column
    labels = conventional | _read_label_columns(table, table.columns.difference(list(conventional), sort=False))
    text = {name: values for name, values in labels.items() if not _is_mostly(NUMBER_LIST_PATTERN, values.categories)}
    match_counts = {name: known_guides.isin(values.categories).sum() for name, values in (conventional | text).items()}
    if any(match_counts.values()):
        return max(match_counts, key=match_counts.__getitem__)
    if first_column:
        return first_column
    candidates = [name for name in text if has_guide_name(name)]
    candidates = candidates or [name for name in text if match_names(CONTROL_PATTERN, text[name].categories).any()]
    candidates = candidates or [name for name in text if not names.is_sample_column_name(name)]
    finest = [name for name in candidates if all(is_nested(text[name], text[other]) for other in candidates)]
    if not finest:
        raise make_ambiguity_error(source, "guides", key, {name: text[name].categories for name in candidates or text})
    return finest[0]


def select_target_column(
    table: pd.DataFrame,
    guides: pd.Categorical,
    conventional_names: Sequence[str],
    genes: GeneIndex,
    source: object,
    key: str,
) -> str | None:
    """Select the column that gives the target of each guide, or return None if there is none.

    The first conventional column is selected, unless it holds flags or sequences, or merges the values of a column that
    names genes. Without a conventional column, one that is determined by `guides` and names genes is selected.

    Parameters
    ----------
    table : DataFrame
        Without its guide and barcode columns.
    guides : Categorical, shape (rows,)
    conventional_names : sequence of str
    genes : GeneIndex
    source, key
        The table's name and the config key that overrides the selection, for the error message.
    """
    conventional = _read_label_columns(table, _find_conventional_columns(table, conventional_names))
    selected = next(
        (name for name, values in conventional.items() if not _is_mostly(SEQUENCE_PATTERN, values.categories)), None
    )
    if selected and has_gene_names(conventional[selected].categories, genes):
        return selected
    labels = _read_label_columns(table, table.columns)
    gene_columns = [
        name
        for name, values in labels.items()
        if has_gene_names(values.categories, genes) and is_nested(guides, values)
    ]
    if selected:
        # Several elements may share a putative gene. Only a finer gene column contradicts the conventional one.
        gene_columns = [
            name
            for name in gene_columns
            if is_nested(labels[name], labels[selected])
            and len(get_target_labels(labels[name].categories)) > len(get_target_labels(labels[selected].categories))
        ]
        if not gene_columns:
            return selected
    if not gene_columns:
        return None
    first = labels[gene_columns[0]]
    is_unique = all(is_nested(first, labels[name]) and is_nested(labels[name], first) for name in gene_columns)
    if not is_unique or (selected and len(get_target_labels(labels[selected].categories)) > 1):
        candidates = {name: labels[name].categories for name in [*filter(None, [selected]), *gene_columns]}
        raise make_ambiguity_error(source, "targets", key, candidates)
    return gene_columns[0]
