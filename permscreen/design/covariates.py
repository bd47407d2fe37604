"""Covariate terms and their parser. The grammar is fixed, so a config never runs code."""

import re
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pandas as pd

from permscreen.design import names
from permscreen.design.columns import ColumnResolver
from permscreen.design.factors import Mask, count_levels, cross_factors
from permscreen.design.limits import validate_matrix_size
from permscreen.errors import InputError
from permscreen.io.names import BATCH_COLUMNS
from permscreen.io.tables import find_column, validate_no_stray_text
from permscreen.screen.analysis import Floats, Ints

KEY = "covariates"
AUTO = "auto"
CALL_PATTERN = re.compile(r"(\w+)\s*\((.*)\)", re.DOTALL)
INTERACTION_SEPARATOR = re.compile(r":(?![^(]*\))")
FUNCTIONS = ("log", "log1p", "factor", "numeric", "spline")
GRAMMAR = (
    "A term is a column, log(column), log1p(column), factor(column), numeric(column), spline(column), a:b or obsm/KEY."
)

MAX_INDICATORS = 1_000
"""Maximum number of levels of a factor in Z. The factor that the strata are nested in has no limit."""
MAX_AMBIGUOUS_LEVELS = 30
"""An integer column with at most this many distinct values may be a factor."""


@dataclass(frozen=True, eq=False)
class CovariateTerm:
    """A factor (`levels`), numeric columns (`values`), or one slope per level (both).

    Attributes
    ----------
    levels
        Shape (rows,), with -1 where missing.
    values
        Shape (rows, columns), with NaN where missing.
    is_automatic
        Whether `covariates: auto` selected the term.
    sources
        The columns and `obsm` paths that the term is computed from.
    exposure_names
        If not empty, the exposure that each column of `values` equals. A test omits the column of its own exposure.
    is_spline
        Whether each analysis adds a spline basis of the single column of `values`.
    """

    name: str
    levels: Ints | None = None
    values: Floats | None = None
    is_automatic: bool = False
    sources: frozenset[str] = frozenset()
    exposure_names: tuple[str, ...] = ()
    is_spline: bool = False

    @property
    def is_factor(self) -> bool:
        return self.values is None

    @property
    def factor(self) -> Ints:
        assert self.levels is not None
        return self.levels

    def __getitem__(self, rows: Ints) -> CovariateTerm:
        levels = None if self.levels is None else self.levels[rows]
        values = None if self.values is None else self.values[rows]
        return replace(self, levels=levels, values=values)

    def find_complete_rows(self) -> Mask:
        """Return a mask of the rows with no missing or infinite value."""
        has_level = True if self.levels is None else self.levels >= 0
        return np.asarray(has_level if self.values is None else has_level & np.isfinite(self.values).all(axis=1))

    def count_columns(self) -> int:
        """Return the width of `to_matrix()` without building it, or raise an InputError if it has too many levels."""
        level_count = 1 if self.levels is None else len(pd.unique(self.levels))
        if level_count > MAX_INDICATORS:
            raise InputError(
                f"{KEY}: {self.name!r} has {level_count:,} levels. A factor can have {MAX_INDICATORS:,}, "
                "or any number if it is in `resampling.strata`. If it holds numbers, write numeric(column)."
            )
        return level_count - 1 if self.values is None else level_count * self.values.shape[1]

    def to_matrix(self) -> Floats:
        """Return the term's columns of Z. The first level of a factor is the reference."""
        if self.levels is None:
            assert self.values is not None
            return self.values
        levels = cross_factors(self.levels)
        indicators = levels[:, None] == np.arange(count_levels(levels))
        if self.values is None:
            return indicators[:, 1:].astype(np.float64)
        return (indicators[:, :, None] * self.values[:, None, :]).reshape(len(levels), -1)


def encode_factor(values: pd.Series) -> Ints:
    """Return the level of each value, with -1 where it is missing."""
    return names.to_levels(values).codes.astype(np.int32)


def parse_terms(
    texts: list[str], columns: ColumnResolver, automatic_texts: list[str], cells: Ints
) -> list[CovariateTerm]:
    """Parse `texts` into terms over all rows of the data.

    Parameters
    ----------
    texts
        The entries of `covariates`.
    automatic_texts
        The expansion of the entry `auto`.
    cells
        The rows at which values are validated.
    """
    expanded: list[str] = []
    for text in texts:
        expanded += automatic_texts if text == AUTO else _expand_glob(text.strip(), columns)
    automatic = set(automatic_texts).difference(texts)
    return [
        replace(_parse_term(text, columns, cells), is_automatic=text in automatic) for text in dict.fromkeys(expanded)
    ]


def drop_response_terms(terms: list[CovariateTerm], responses: set[str], notes: list[str]) -> list[CovariateTerm]:
    """Drop automatic terms that are computed from a response. An explicit one raises an InputError."""
    for term in terms:
        if not (shared := sorted(term.sources & responses)):
            continue
        if not term.is_automatic:
            raise InputError(f"{KEY}: {term.name!r} would adjust the response {shared[0]!r} for itself. Remove one.")
        notes.append(f"`covariates: auto` does not use {term.name!r}, since {shared[0]!r} is a response.")
    return [term for term in terms if not term.sources & responses]


def select_automatic_terms(columns: ColumnResolver, cells: Ints) -> list[str]:
    """Return the terms that `auto` selects by column name: batches, library size and genes detected."""
    texts = []
    for name in filter(None, (find_column(columns.obs, [batch_name]) for batch_name in BATCH_COLUMNS)):
        if (encode_factor(columns.obs[name])[cells] >= 0).any():
            texts.append(f"factor({name})" if pd.api.types.is_numeric_dtype(columns.obs[name]) else name)
        else:
            columns.notes.append(f"{name!r} is empty, so `covariates: auto` does not use it.")
    if columns.has_library_size:
        texts.append(f"log({columns.library_size_name})")
    if columns.has_genes_detected:
        texts.append(f"log({columns.genes_detected_name})")
    return texts


def _expand_glob(text: str, columns: ColumnResolver) -> list[str]:
    """`dose:time` and `log(dose)` stay terms, even if the data has the columns `dose_time` and `log_dose`."""
    call = CALL_PATTERN.fullmatch(text)
    is_interaction = ":" in text and not names.is_glob(text)
    if is_interaction or (call is not None and call[1] in FUNCTIONS):
        return [text]
    return columns.match_names(text) or [text]


def _parse_term(text: str, columns: ColumnResolver, cells: Ints) -> CovariateTerm:
    operands = [text] if text in columns.obs.columns else INTERACTION_SEPARATOR.split(text)
    term = reduce(_multiply_terms, (_parse_operand(operand.strip(), columns, cells) for operand in operands))
    return replace(term, name=text)


def _parse_operand(text: str, columns: ColumnResolver, cells: Ints) -> CovariateTerm:
    if text not in columns.obs.columns:
        call = CALL_PATTERN.fullmatch(text)
        if "obsm/" in text and not call:
            return CovariateTerm(text, values=_read_embedding(text, columns), sources=frozenset([text]))
        if call and call[1] in FUNCTIONS:
            return _apply_function(call[1], call[2].strip(), columns, cells)
        if not text or re.search(r"[(*+~^,]", text):
            raise InputError(f"{KEY}: cannot read the term {text!r}. {GRAMMAR} List terms as [a, b].")
    validate_no_stray_text(columns.get_column(text, KEY), KEY)
    function = "factor" if is_factor_column(text, columns, cells) else "numeric"
    return _apply_function(function, text, columns, cells)


def is_factor_column(name: str, columns: ColumnResolver, cells: Ints) -> bool:
    """Return whether a bare column name denotes a factor. Ambiguous integer columns add a note."""
    column = columns.get_column(name, KEY)
    if pd.api.types.is_bool_dtype(column):
        return True
    if not pd.api.types.is_numeric_dtype(column):
        # A numeric column with a few non-numeric entries is numeric, so that parsing it reports those entries.
        numbers = pd.to_numeric(pd.Series(column.unique()).astype(str), errors="coerce").dropna()
        is_measurement = (numbers % 1 != 0).any() or len(numbers) > len(cells) / 4
        return not (is_measurement and len(numbers) > min(MAX_AMBIGUOUS_LEVELS, len(cells) / 2))
    values = pd.unique(columns.get_numeric(name, KEY)[cells])
    values = values[~np.isnan(values)]
    if len(values) <= 1 or (values != np.round(values)).any():
        return False
    if names.is_group_column_name(name) and len(values) <= len(cells) / 2:
        columns.notes.append(f"The numbers in {name!r} are taken as names of groups. numeric({name}) fits a slope.")
        return True
    if len(values) > 2 and may_enumerate_groups(values):
        columns.notes.append(f"{name!r} is fitted as a number. If its values name groups, write factor({name}).")
    return False


def may_enumerate_groups(distinct_integers: np.ndarray) -> bool:
    """Return whether the values are few, or consecutive from 0 or 1."""
    is_consecutive = distinct_integers.min() in (0, 1) and np.ptp(distinct_integers) == len(distinct_integers) - 1
    return len(distinct_integers) <= MAX_AMBIGUOUS_LEVELS or bool(is_consecutive)


def _apply_function(function: str, name: str, columns: ColumnResolver, cells: Ints) -> CovariateTerm:
    sources = frozenset([columns.resolve_name(name)])
    if function == "factor":
        labels = names.to_levels(columns.get_column(name, KEY))
        columns.notes += names.describe_similar_labels(labels.categories, repr(name))
        return CovariateTerm(name, levels=labels.codes.astype(np.int32), sources=sources)
    values = columns.get_numeric(name, KEY)
    fix = "Leave them out with `cells.bounds`"
    columns.validate_rows(~np.isinf(values), cells, f"{KEY}: {name!r} is infinite", f"{fix}.")
    if function in ("log", "log1p"):
        values = values + (function == "log1p")
        fix += f", or write log1p({name})." if function == "log" else "."
        columns.validate_rows(~(values <= 0), cells, f"{KEY}: {function}({name}) is the log of zero or less", fix)
        values = np.log(np.where(values > 0, values, np.nan))
    return CovariateTerm(name, values=values[:, None], sources=sources, is_spline=function == "spline")


def _read_embedding(path: str, columns: ColumnResolver) -> Floats:
    element = columns.dataset.read_element(path)
    if hasattr(element, "toarray"):
        validate_matrix_size(path, element.shape[0], element.shape[-1])
        element = element.toarray()
    try:
        return np.asarray(element, np.float64).reshape(len(columns.obs), -1)
    except TypeError, ValueError:
        raise InputError(f"{KEY}: {path} should be a matrix of numbers with one row for each cell.") from None


def _multiply_terms(left: CovariateTerm, right: CovariateTerm) -> CovariateTerm:
    """Return the interaction: crossed levels, and the products of all pairs of numeric columns."""
    name = f"{left.name}:{right.name}"
    if left.is_spline or right.is_spline:
        raise InputError(f"{KEY}: spline() cannot be part of an interaction. Write numeric() in {name!r}.")
    levels = left.levels if right.levels is None else right.levels
    if left.levels is not None and right.levels is not None:
        levels = np.where((left.levels < 0) | (right.levels < 0), -1, cross_factors(left.levels, right.levels))
    values = left.values if right.values is None else right.values
    if left.values is not None and right.values is not None:
        row_count = len(left.values)
        validate_matrix_size(repr(name), row_count, left.values.shape[1] * right.values.shape[1])
        with np.errstate(over="ignore"):  # The check for infinite covariates reports an overflow.
            values = (left.values[:, :, None] * right.values[:, None, :]).reshape(row_count, -1)
    return CovariateTerm(name, levels=levels, values=values, sources=left.sources | right.sources)
