"""Convert columns of strings to numbers and booleans.

Each column's distinct values are parsed with Arrow's compute functions, whose overhead for each call is far lower
than that of pandas' string methods. A table may have thousands of columns.
"""

from collections.abc import Iterable
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from permscreen.errors import InputError

MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>")
NUMERIC_PLACEHOLDERS = (
    *("-", "--", "---", "–", "—", ".", "?", "nd", "n.d.", "n.d", "n/d", "n.a.", "n.a", "missing", "unknown"),
    *("#div/0!", "#value!", "#num!", "#ref!", "#null!", "#name?"),
)
"""These are missing values in a column of numbers, and ordinary labels in a column of text."""
NUMBER_PATTERN = r"[-+]?((\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|[iI]nf)"
AMBIGUOUS_NUMBER_PATTERN = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
"""The point or comma may be a decimal mark or a thousands separator."""
GROUPED_NUMBER_PATTERN = r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"
SPACE_PATTERN = "[ \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}]"
SPACE_GROUPED_NUMBER_PATTERN = rf"[-+]?[1-9]\d{{0,2}}({SPACE_PATTERN}\d{{3}})+([.,]\d+)?"
UNSUPPORTED_NUMBER_PATTERN = r"\([\d.,]+\)|[\d.,]+-|[－０-９．]+|\d{1,3}(\.\d{3})+,\d+"
"""Accounting negatives, full-width digits and 1.234,5: these do not make a column of numbers a column of labels."""
NOT_A_NUMBER = "is not a number. Write a plain number, such as 1 and 0 for two groups, or leave it empty"
THREE_DIGIT_PATTERN = r"[-+]?[1-9]\d\d"
INTEGER_PATTERN = r"-?\d+"
IDENTIFIER_PATTERN = r"0\d+|-?\d{16,}"
"""Digit strings that a conversion to float would change."""
PLAIN_INTEGER_PATTERN = r"-?(0|[1-9]\d{0,14})"
PLAIN_FLOAT_PATTERN = rf"({PLAIN_INTEGER_PATTERN}(\.\d+)?([eE][-+]?\d+)?)?"
UNAMBIGUOUS_DECIMAL_PATTERN = r"-?(0\.\d+|\d+\.(\d{1,2}|\d{4,}))([eE].*)?"
DECIMAL_COMMA_PATTERN = r"-?\d+,\d+"
DECIMAL_COMMA_SAMPLE_ROWS = 100
MIN_MEASUREMENT_LEVELS = 10
MAX_STRAY_TEXT_FRACTION = 0.1
"""A column with at least `MIN_MEASUREMENT_LEVELS` distinct numbers and at most this fraction of text is numeric."""

_MISSING_VALUE_SET = pa.array(MISSING_VALUES + NUMERIC_PLACEHOLDERS, pa.large_string())


class _EncodedColumn(NamedTuple):
    """A column as indices into its distinct non-missing values."""

    codes: NDArray[np.int64]
    """The index into `values` of each row, or -1 for a missing value."""
    values: Any
    """An Arrow string array, in order of first occurrence, with ASCII minus signs and no thousands separators."""


def parse_numbers(column: pd.Series, source: object) -> pd.Series:
    """Convert `column` to floats, with NaN for missing values.

    Decimal commas and thousands separators are accepted where the column's values rule out the other reading.
    Any other text raises an InputError that names `source`, the row and the column.
    """
    if pd.api.types.is_numeric_dtype(column):
        return column.astype(np.float64)
    encoded = _encode_column(column)
    _reject_values(column, encoded, ~_match_pattern(encoded.values, NUMBER_PATTERN), source, NOT_A_NUMBER)
    values = _convert_to_floats(column, encoded, source, has_decimal_commas=False)
    return pd.Series(values, column.index, name=column.name)


def infer_column_types(table: pd.DataFrame, source: object) -> pd.DataFrame:
    """Convert the numeric and TRUE/FALSE columns of a table of strings.

    Columns with labels such as `001` stay strings, in which only empty fields are missing.
    """
    columns = dict(table.items())
    strings = {name: pa.array(column.array, pa.large_string()) for name, column in columns.items()}
    sample = _concatenate_chunks(values[:DECIMAL_COMMA_SAMPLE_ROWS] for values in strings.values())
    has_decimal_commas = bool(_match_pattern(sample, DECIMAL_COMMA_PATTERN).any())
    converted = _convert_plain_numbers(strings, len(table))
    for name, column in columns.items():
        if name not in converted:
            converted[name] = _infer_column_type(column, source, has_decimal_commas=has_decimal_commas)
    return pd.DataFrame({name: converted[name] for name in columns}, table.index)


def _concatenate_chunks(arrays: Iterable[Any]) -> Any:
    chunks = [chunk for array in arrays for chunk in getattr(array, "chunks", [array])]
    return pc.fill_null(pa.chunked_array(chunks, pa.large_string()).combine_chunks(), "")


def _convert_plain_numbers(strings: dict[Any, Any], row_count: int) -> dict[Any, Any]:
    """Convert the columns that need no interpretation, with one pass over the table for each pattern."""
    fields = _concatenate_chunks(strings.values())

    def match_fields(pattern: str) -> NDArray[np.bool_]:
        return _match_pattern(fields, pattern).reshape(len(strings), row_count)

    is_integer = match_fields(PLAIN_INTEGER_PATTERN).all(axis=1)
    is_float = match_fields(PLAIN_FLOAT_PATTERN).all(axis=1) & match_fields(UNAMBIGUOUS_DECIMAL_PATTERN).any(axis=1)
    converted: dict[Any, Any] = {}
    for is_selected, dtype in ((is_integer, pa.int64()), (is_float, pa.float64())):
        selected_fields = fields.filter(is_selected.repeat(row_count))
        values = pc.if_else(pc.equal(selected_fields, ""), None, selected_fields).cast(dtype)
        matrix = values.to_numpy(zero_copy_only=False).reshape(np.count_nonzero(is_selected), row_count)
        converted.update(zip(compress(strings, is_selected), matrix, strict=True))
    return converted


def validate_no_stray_text(column: pd.Series, source: object) -> None:
    """Raise an InputError if `column` is text only because of a few values such as `<5` among many numbers."""
    if not pd.api.types.is_string_dtype(column.dtype):
        return
    encoded = _encode_column(column)
    is_text = ~_match_pattern(encoded.values, NUMBER_PATTERN)
    if np.count_nonzero(~is_text) < MIN_MEASUREMENT_LEVELS:
        return
    if is_text[encoded.codes[encoded.codes >= 0]].mean() <= MAX_STRAY_TEXT_FRACTION:
        cause = "is text in a column of numbers. Write a plain number, or leave it empty"
        _reject_values(column, encoded, is_text, source, cause)


def find_text(column: pd.Series) -> NDArray[np.bool_]:
    """Return whether each value is neither a number nor missing."""
    encoded = _encode_column(column)
    return np.append(~_match_pattern(encoded.values, NUMBER_PATTERN), False)[encoded.codes]


def find_numbers(column: pd.Series) -> NDArray[np.bool_]:
    """Return whether each value is a number."""
    encoded = _encode_column(column)
    return np.append(_match_pattern(encoded.values, NUMBER_PATTERN), False)[encoded.codes]


def format_location(values: pd.Series, source: object) -> str:
    """Format the file, row and column of the first of `values`."""
    row = f"line {values.index[0]}" if values.index.dtype.kind == "i" else f"row {values.index[0]!r}"
    return f"{source}, {row}, column {values.name!r}"


def _match_pattern(values: Any, pattern: str) -> NDArray[np.bool_]:
    return pc.match_substring_regex(values, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)


def _contains_substring(values: Any, substring: str) -> NDArray[np.bool_]:
    return pc.match_substring(values, substring).to_numpy(zero_copy_only=False)


def _encode_column(column: pd.Series) -> _EncodedColumn:
    strings = column if isinstance(column.dtype, pd.StringDtype) else column.astype(str)
    codes, distinct_values = strings.array.factorize()
    values = pc.utf8_trim_whitespace(pa.array(distinct_values, pa.large_string()))
    values = pc.replace_substring(values, "−", "-")
    is_present = ~pc.is_in(pc.utf8_lower(values), _MISSING_VALUE_SET).to_numpy(zero_copy_only=False)
    new_codes = np.append(np.where(is_present, np.cumsum(is_present) - 1, -1), -1)
    return _EncodedColumn(new_codes[codes], _remove_thousands_separators(values.filter(is_present)))


def _remove_thousands_separators(values: Any) -> Any:
    """Remove grouping spaces, and commas if a value such as 1,234,567 or 1,234.5 shows that they are not decimal."""
    if (is_space_grouped := _match_pattern(values, SPACE_GROUPED_NUMBER_PATTERN)).any():
        values = pc.if_else(is_space_grouped, pc.replace_substring_regex(values, SPACE_PATTERN, ""), values)
    has_comma = _contains_substring(values, ",")
    if not has_comma.any():
        return values
    with_comma = values.filter(has_comma)
    if (
        _match_pattern(with_comma, GROUPED_NUMBER_PATTERN).all()
        and not _match_pattern(with_comma, AMBIGUOUS_NUMBER_PATTERN).all()
    ):
        return pc.replace_substring(values, ",", "")
    return values


def _find_ambiguous_numbers(values: Any, *, has_decimal_commas: bool) -> NDArray[np.bool_]:
    """Flag numbers whose mark may separate thousands: 1,234 without other evidence, or 1.234 beside 900 or 0,5."""
    has_comma = _contains_substring(values, ",")
    has_point = _contains_substring(values, ".")
    if has_comma.any():
        return has_comma & (has_point.any() or _match_pattern(values, AMBIGUOUS_NUMBER_PATTERN)[has_comma].all())
    if not has_point.any() or not _match_pattern(values, AMBIGUOUS_NUMBER_PATTERN)[has_point].all():
        return np.zeros(len(values), bool)
    is_zero_padded = not has_point.all() and _match_pattern(values, r".*\..*0").any()
    return has_point & (is_zero_padded or has_decimal_commas or _match_pattern(values, THREE_DIGIT_PATTERN).any())


def _convert_to_floats(
    column: pd.Series, encoded: _EncodedColumn, source: object, *, has_decimal_commas: bool
) -> NDArray[np.float64]:
    """Convert values that all match NUMBER_PATTERN. `has_decimal_commas` describes the other columns of the table."""
    is_ambiguous = _find_ambiguous_numbers(encoded.values, has_decimal_commas=has_decimal_commas)
    cause = "may have a decimal mark or a thousands mark. Write thousands as 1234, and decimals as 1.2340"
    _reject_values(column, encoded, is_ambiguous, source, cause)
    distinct_values = pc.replace_substring(encoded.values, ",", ".").cast(pa.float64()).to_numpy()
    return np.append(distinct_values, np.nan)[encoded.codes]


def _reject_values(
    column: pd.Series, encoded: _EncodedColumn, is_invalid: NDArray[np.bool_], source: object, cause: str
) -> None:
    """Raise an InputError at the first row whose distinct value is flagged in `is_invalid`."""
    if is_invalid.any():
        invalid_rows = column[encoded.codes == is_invalid.argmax()]
        raise InputError(f"{format_location(invalid_rows, source)}: {str(invalid_rows.iloc[0])!r} {cause}.")


def _infer_column_type(column: pd.Series, source: object, *, has_decimal_commas: bool) -> Any:
    encoded = _encode_column(column)
    is_complete = (encoded.codes >= 0).all()
    is_number = _match_pattern(encoded.values, NUMBER_PATTERN)
    if not is_number.all() or len(encoded.values) == 0:
        if is_number.any() and _match_pattern(encoded.values, UNSUPPORTED_NUMBER_PATTERN)[~is_number].all():
            _reject_values(column, encoded, ~is_number, source, NOT_A_NUMBER)
        if is_complete and _match_pattern(encoded.values, "(?i:true|false)").all():
            return _match_pattern(encoded.values, "(?i:true)")[encoded.codes]
        return column.where(column != "")
    is_integer = _match_pattern(encoded.values, INTEGER_PATTERN)
    if is_integer.any() and _match_pattern(encoded.values, IDENTIFIER_PATTERN).any():
        return column.where(column != "")
    values = _convert_to_floats(column, encoded, source, has_decimal_commas=has_decimal_commas)
    if not is_integer.all():
        return values
    return values.astype(np.int64) if is_complete else pd.Series(values).astype("Int64").array
