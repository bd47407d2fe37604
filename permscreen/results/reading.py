"""Reading output tables back, typed and validated by the output schema."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import csv

from permscreen.errors import InputError, format_name_list
from permscreen.io.writers import PARQUET_BATCH_SIZE, TABLE_FORMATS
from permscreen.results.columns import convert_integer_labels
from permscreen.results.ownership import find_owned_files, list_record_files
from permscreen.results.schema import TABLES, ColumnType, TableSchema

TSV_BLOCK_BYTES = 2**23
FIRST_TARGET_VALUES = ("p_value", "n_cells")
"""In the tables of targets and guides, the computed columns start with one of these."""
ARROW_TYPES = {
    ColumnType.TEXT: pa.dictionary(pa.int32(), pa.string()),
    ColumnType.INTEGER: pa.int64(),
    ColumnType.FLOAT: pa.float64(),
    ColumnType.BOOLEAN: pa.bool_(),
}


def find_table(directory: Path, command: str, name: str) -> Path | None:
    """Return the path of table `name` if `command` owns such a file in `directory`."""
    owned_names = find_owned_files(directory, command)
    file_names = (f"{name}.{suffix}" for suffix in TABLE_FORMATS)
    return next((directory / file_name for file_name in file_names if file_name in owned_names), None)


def has_table(record: Mapping[str, Any], name: str) -> bool:
    """Return whether the command that wrote `record` also wrote the table `name`."""
    return f"{name}.{record['config']['format']}" in list_record_files(record)


def read_recorded_table(
    directory: Path, record: Mapping[str, Any], name: str, columns: Collection[str] | None = None
) -> Iterator[pd.DataFrame]:
    """Yield the batches of table `name` of a finished command, then verify its row count against `record`."""
    path = directory / f"{name}.{record['config']['format']}"
    command = record["command"]
    if not path.is_file():
        raise InputError(f"{path} is missing. Restore it, or repeat `permscreen {command}`.")
    row_count = 0
    for batch in read_table_batches(path, columns, name):
        row_count += len(batch)
        yield batch
    expected_count = record.get("row_counts", {}).get(name, record["counts"].get(TABLES[name].row_count_key))
    if expected_count not in (None, row_count):
        raise InputError(
            f"{path} has {row_count:,} rows, but {command}.json records {expected_count:,}: the table was truncated "
            f"or edited. Restore it, or repeat `permscreen {command}`."
        )


def read_table_batches(
    path: Path, columns: Collection[str] | None = None, table_name: str | None = None
) -> Iterator[pd.DataFrame]:
    """Yield an output table in one or more batches.

    Parameters
    ----------
    path
        A .tsv or .parquet file.
    columns
        The columns to read, of which absent ones are skipped. By default all.
    table_name
        The table's key in the schema. By default the file's stem, or `results` if that is not a key.

    Raises
    ------
    InputError
        If the file is unreadable, lacks a required column, or has a value of the wrong type.
    """
    schema = TABLES[table_name] if table_name else TABLES.get(path.stem, TABLES["results"])
    open_table = _open_parquet if path.suffix == ".parquet" else _open_tsv
    try:
        arrow_schema, batches = open_table(path, schema, columns)
        first_batch = next(batches, None) or arrow_schema.empty_table()
        yield convert_integer_labels(first_batch.to_pandas(), schema.name)
        for batch in batches:
            yield convert_integer_labels(batch.to_pandas(), schema.name)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise _make_table_error(path, schema, str(error)) from error


def count_label_columns(names: list[str]) -> int:
    """Return the number of leading columns that are labels. A label can have the name of a later version's column."""
    first_values = ("status",) if "status" in names else FIRST_TARGET_VALUES
    return next((index for index, name in enumerate(names) if name in first_values), 0)


def _make_table_error(path: Path, schema: TableSchema, cause: str) -> InputError:
    return InputError(
        f"{path} cannot be read as a table of `permscreen {schema.command}`: {cause}. If it was edited or saved by "
        "another program, restore the original or repeat the command."
    )


def _select_columns(path: Path, schema: TableSchema, names: list[str], columns: Collection[str] | None) -> list[str]:
    """Validate the file's column `names`, and return the requested ones."""
    missing_names = [column.name for column in schema.columns.values() if column.required and column.name not in names]
    for suffix in ("", "_low", "_high"):
        effect_names = [f"log2_fold_change{suffix}", f"effect{suffix}"]
        if effect_names[0] in schema.columns and set(effect_names).isdisjoint(names):
            missing_names.append(effect_names[0])
    if missing_names:
        raise _make_table_error(path, schema, f"it lacks the columns {format_name_list(missing_names)}")
    if len(set(names)) < len(names):
        raise _make_table_error(path, schema, "a column name is repeated")
    return [name for name in names if columns is None or name in columns]


def _get_arrow_types(schema: TableSchema, names: list[str]) -> dict[str, pa.DataType]:
    """Return the type of each column. Labels are text."""
    label_count = count_label_columns(names)
    types = dict.fromkeys(names, ColumnType.TEXT)
    types |= {name: schema.get_value_type(name) or ColumnType.TEXT for name in names[label_count:]}
    return {name: ARROW_TYPES[column_type] for name, column_type in types.items()}


def _open_parquet(
    path: Path, schema: TableSchema, columns: Collection[str] | None
) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    from pyarrow import parquet

    file = parquet.ParquetFile(path)
    names = _select_columns(path, schema, file.schema_arrow.names, columns)
    types = _get_arrow_types(schema, file.schema_arrow.names)
    fields = [file.schema_arrow.field(name) for name in names]
    arrow_schema = pa.schema(
        field if pa.types.is_dictionary(types[field.name]) else field.with_type(types[field.name]) for field in fields
    )
    batches = file.iter_batches(PARQUET_BATCH_SIZE, columns=names)
    return arrow_schema, (batch.cast(arrow_schema) for batch in batches)


def _open_tsv(
    path: Path, schema: TableSchema, columns: Collection[str] | None
) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    parse_options = csv.ParseOptions(delimiter="\t", newlines_in_values=True)
    with csv.open_csv(path, csv.ReadOptions(use_threads=False), parse_options) as header_reader:
        names = header_reader.schema.names
    convert_options = csv.ConvertOptions(
        column_types=_get_arrow_types(schema, names),
        include_columns=_select_columns(path, schema, names, columns),
        null_values=[""],
        strings_can_be_null=True,
    )
    read_options = csv.ReadOptions(use_threads=False, block_size=TSV_BLOCK_BYTES)
    reader = csv.open_csv(path, read_options, parse_options, convert_options)
    return reader.schema, iter(reader)
