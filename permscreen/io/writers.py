"""Writers of tables and JSON. Each file appears complete or not at all."""

import json
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv

from permscreen.io.responses import MapFunction

TABLE_FORMATS = ("tsv", "parquet")
SIGNIFICANT_DIGITS = 6
MIN_P_VALUE = 1e-300
PARQUET_BATCH_SIZE = 100_000
TSV_BATCH_SIZE = 25_000
MAX_EXACT_POWER_OF_TEN = 22  # in float64


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def round_to_significant_digits(values: NDArray[np.floating]) -> NDArray[np.float64]:
    """Return the nearest numbers with SIGNIFICANT_DIGITS digits, whose shortest representation has no more."""
    values = values.astype(np.float64)
    with np.errstate(all="ignore"):
        exponents = np.floor(np.log10(np.abs(values)))
    decimals = np.nan_to_num(SIGNIFICANT_DIGITS - 1 - exponents, posinf=0, neginf=0).astype(np.intp)
    powers = np.array([float(10**exponent) for exponent in range(MAX_EXACT_POWER_OF_TEN + 1)])
    scales = powers[decimals.clip(0, MAX_EXACT_POWER_OF_TEN)]
    rounded = np.rint(values * scales) / scales + 0.0  # Adding 0 turns -0 into 0.
    has_inexact_scale = (decimals < 0) | (decimals > MAX_EXACT_POWER_OF_TEN)
    rounded[has_inexact_scale] = [float(f"{value:.{SIGNIFICANT_DIGITS}g}") for value in values[has_inexact_scale]]
    return rounded


def write_table(table: pd.DataFrame, path: Path, map_function: MapFunction = map) -> None:
    """Write Parquet or TSV, by the suffix of `path`, in batches. `map_function` can format batches in parallel."""
    with write_atomically(path) as temporary_path:
        if path.suffix == ".parquet":
            _write_parquet(table, temporary_path)
        else:
            _write_tsv(table, temporary_path, map_function)


def iter_text_values(table: pd.DataFrame) -> Iterator[str]:
    """Yield the column names and the distinct values of the text columns."""
    for name, column in table.items():
        yield str(name)
        if isinstance(column.dtype, pd.CategoricalDtype):
            if column.cat.categories.dtype.kind == "O":
                yield from map(str, column.cat.categories.tolist())
        elif column.dtype.kind == "O":
            yield from map(str, column.unique())


def write_json(value: object, path: Path) -> None:
    """Write indented UTF-8 JSON."""
    with write_atomically(path) as temporary_path:
        text = json.dumps(value, indent=2, ensure_ascii=False, default=to_json_value)
        temporary_path.write_text(text + "\n", encoding="utf-8")


def to_json_value(value: object) -> object:
    """Return the JSON form of a path, a NumPy value or a learner object."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return os.fspath(value) if isinstance(value, Path) else repr(value)


def _iter_batches(table: pd.DataFrame, batch_size: int) -> Iterator[pd.DataFrame]:
    """Yield slices of rows, and one empty slice for an empty table."""
    return (table.iloc[start : start + batch_size] for start in range(0, len(table) or 1, batch_size))


def _write_parquet(table: pd.DataFrame, path: Path) -> None:
    from pyarrow import parquet

    schema = pa.Schema.from_pandas(table.iloc[:PARQUET_BATCH_SIZE], preserve_index=False)
    with parquet.ParquetWriter(path, schema) as writer:
        for batch in _iter_batches(table, PARQUET_BATCH_SIZE):
            # Each row group would otherwise store the categories of the whole table.
            labels = {str(name): batch[name].cat.remove_unused_categories() for name in batch.select_dtypes("category")}
            writer.write_table(pa.Table.from_pandas(batch.assign(**labels), schema, preserve_index=False, nthreads=1))


def _write_tsv(table: pd.DataFrame, path: Path, map_function: MapFunction) -> None:
    # Arrow quotes all text or none, and `cut` and `awk` need none.
    needs_quotes = any(re.search(r'["\t\r\n]', text) for text in iter_text_values(table))
    quoting = "needed" if needs_quotes else "none"

    def format_batch(indexed_batch: tuple[int, pd.DataFrame]) -> pa.Buffer:
        batch_index, batch = indexed_batch
        arrays = {}
        for name, column in batch.items():
            values = round_to_significant_digits(column.to_numpy()) if column.dtype.kind == "f" else column
            arrays[name] = pa.array(values, from_pandas=True)
        options = csv.WriteOptions(
            include_header=batch_index == 0, delimiter="\t", quoting_style=quoting, quoting_header=quoting
        )
        stream = pa.BufferOutputStream()
        csv.write_csv(pa.table(arrays), stream, options)
        return stream.getvalue()

    with path.open("wb") as file:
        file.writelines(map_function(format_batch, enumerate(_iter_batches(table, TSV_BATCH_SIZE))))
