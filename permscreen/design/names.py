"""Conventional column names and control labels, name matching, and conversion of values to labels."""

import re
from collections.abc import Iterable
from fnmatch import translate
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from permscreen.errors import InputError, format_name_list, suggest_names
from permscreen.io.names import BATCH_COLUMNS

# Column names in order of preference. Matching ignores case and punctuation.
TARGET_COLUMNS = (
    "target",
    "grna_target",
    "intended_target_name",
    "target_gene",
    "target_gene_name",
    "gene_target",
    "target_name",
    "target_gene_id",
    "grna_group",
    "perturbation",
    "exposure",
)
GUIDE_COLUMNS = (
    "guide",
    "guide_id",
    "grna_id",
    "grna",
    "sgrna",
    "sgrna_id",
    "guide_name",
    "guide_identity",
    "feature_call",
)
GENE_COLUMNS = ("gene", "response", "response_id", "gene_id", "gene_name", "gene_symbol", "symbol")

# Words that indicate the role of a column at any position in its name.
BATCH_WORDS = {*BATCH_COLUMNS, "gem", "gemwell", "channel", "chip", "run", "pool", "cluster", "leiden", "louvain"}
BATCH_WORDS |= {"flowcell", "experiment", "library", "capture", "reaction", "sublibrary"}
SAMPLE_WORDS = {"well", "sample", "donor", "animal", "mouse", "patient", "subject", "individual", "embryo", "organoid"}
SAMPLE_WORDS |= {"hto", "hashtag", "hash", "orig", "mice", "dish", "flask", "participant", "specimen", "biosample"}
HANDLING_WORDS = {"replicate", "rep", "batch", "lane", "plate", "gem", "channel"}
INDEX_WORDS = {"id", "no", "num", "number", "index", "idx", "group"}

MISSING_LABELS = ("", "nan", "none", "unassigned", "<na>")


def split_words(name: object) -> set[str]:
    """Return the lowercase words of a name: `gemGroup` gives `gem` and `group`, and `batch2` gives `batch`."""
    return set(_list_words(name))


def _list_words(name: object) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(name))]


def is_sample_column_name(name: object) -> bool:
    """Return whether the name denotes cells processed together, as in `Well.ID`, `replicates` and `donorid`."""
    return any(re.sub(r"(s|id|name)$", "", word) in SAMPLE_WORDS | HANDLING_WORDS for word in _list_words(name))


def is_group_column_name(name: object) -> bool:
    """Return whether the name denotes group identifiers (`gem_group`, `donor_id`), not a measurement (`donor_age`)."""
    words = [word for word in _list_words(name) if word not in INDEX_WORDS]
    return bool(words) and re.sub(r"(s|id|num|group)$", "", words[-1]) in BATCH_WORDS | SAMPLE_WORDS


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def match_pattern(pattern: str, names: pd.Index) -> NDArray[np.bool_]:
    """Return a mask of the names equal to `pattern`, or, if there are none, of those that match it as a glob."""
    is_equal = np.asarray(names == pattern, bool)
    if is_equal.any() or not is_glob(pattern):
        return is_equal
    expression = re.compile(translate(pattern))
    return np.array([expression.match(name) is not None for name in names], bool)


def select_names(patterns: Iterable[str], names: pd.Index, key: str, description: str) -> NDArray[np.intp]:
    """Return the distinct indices of the names that match `patterns`, in pattern order.

    Raises
    ------
    InputError
        If a pattern matches nothing. The message has the config `key` and the `description` of `names`.
    """
    indices: list[int] = []
    for pattern in patterns:
        matches = np.flatnonzero(match_pattern(pattern, names))
        if not len(matches):
            raise InputError(f"{key}: {pattern!r} matches no {description}. {suggest_names(pattern, names)}")
        indices.extend(matches)
    return pd.unique(np.array(indices, np.intp))


def to_text(values: Any, missing: tuple[str, ...] = ("",)) -> pd.Categorical:
    """Convert values to trimmed text with sorted, used categories, so that the storage type has no effect.

    Parameters
    ----------
    values : array-like, shape (n,)
    missing : tuple of str
        Case-folded labels that become missing values.
    """
    codes, levels = pd.factorize(values if isinstance(values, pd.Series | pd.Categorical) else pd.Series(values))
    labels = [format_label(level) for level in levels.tolist()]
    categories = sorted({label for label in labels if label.casefold() not in missing})
    code_by_label = {label: code for code, label in enumerate(categories)}
    new_codes = np.array([*(code_by_label.get(label, -1) for label in labels), -1], np.int32)
    return make_categorical(new_codes[codes], categories)


def to_levels(values: Any) -> pd.Categorical:
    """Convert values to factor levels. `none` is an ordinary level."""
    return to_text(values, ("", "nan"))


def to_labels(values: Any) -> pd.Categorical:
    """Convert values to perturbation labels. `MISSING_LABELS` become missing values."""
    return to_text(values, MISSING_LABELS)


def format_label(value: object) -> str:
    """Format a value as a label. Integers stored as floats lose their decimal point."""
    if isinstance(value, float) and value.is_integer():
        return f"{value:.0f}"
    return normalize("NFC", str(value).strip())


def normalize_keyword(text: str) -> str:
    """Convert text to snake case: `Positive control` gives `positive_control`."""
    return "_".join(re.findall(r"[^\s._-]+", normalize("NFKC", text).casefold()))


def describe_similar_labels(labels: pd.Index, source: str) -> list[str]:
    """Return a note if labels of `source` differ only in case or a final period, which is usually a typing error."""
    normalized = labels.str.normalize("NFKC").str.casefold().str.rstrip(".")
    similar = labels[normalized.duplicated(keep=False)]
    if similar.empty:
        return []
    return [f"In {source}, labels that look alike are kept apart: {format_name_list(similar, 6)}."]


def make_categorical(codes: Any, categories: Any) -> pd.Categorical:
    """Build a categorical with text categories, without validating `codes`."""
    return pd.Categorical.from_codes(codes, pd.Index(categories, dtype=str), validate=False)
