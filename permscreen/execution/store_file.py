"""Part of a result store as one Parquet file: the format of shards and checkpoints.

Each row is a pair. Each table of the store is a struct column, which is null for the pairs that the table lacks.
"""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from permscreen.execution.result_store import PairRows, PairTable, ResultStore, TaskResult
from permscreen.io.writers import write_atomically
from permscreen.screen.analysis import Ints

if TYPE_CHECKING:
    from pyarrow import parquet

FORMAT_VERSION = 1
ROW_GROUP_SIZE = 250_000


class CorruptFileError(Exception):
    """The file is not a result store, or was changed after it was written."""


def save_store(store: ResultStore, pair_indices: Ints, identity: dict[str, Any], path: Path) -> None:
    """Write the rows of `pair_indices`, with the `identity` of their job as metadata."""
    from pyarrow import parquet  # A short run saves nothing.

    tables = {name: table for name, table in store.tables.items() if len(table)}
    schema = _build_arrow_table(tables, pair_indices[:0]).schema
    checksums = []
    with (
        write_atomically(path) as temporary_path,
        parquet.ParquetWriter(temporary_path, schema, use_dictionary=False, write_statistics=False) as writer,
    ):
        for start in range(0, len(pair_indices), ROW_GROUP_SIZE):
            row_group = _build_arrow_table(tables, pair_indices[start : start + ROW_GROUP_SIZE])
            writer.write_table(row_group, ROW_GROUP_SIZE)
            checksums.append(_compute_checksum(_convert_to_result(row_group)))
        writer.add_key_value_metadata({"permscreen": json.dumps(identity), "checksums": json.dumps(checksums)})


def read_identity(path: Path) -> dict[str, Any]:
    """Return the `identity` that the file was saved with."""
    with _open_file(path) as file:
        return dict(json.loads(file.metadata.metadata[b"permscreen"]))


def load_store(store: ResultStore, path: Path) -> None:
    """Add a file's rows to `store`. Each row group is added only after its checksum is verified."""
    with _open_file(path) as file:
        checksums = json.loads(file.metadata.metadata[b"checksums"])
        for group_index, checksum in zip(range(file.num_row_groups), checksums, strict=True):
            result = _convert_to_result(file.read_row_group(group_index, use_threads=False))
            if _compute_checksum(result) != checksum:
                raise CorruptFileError("its checksum is wrong")
            store.apply_result(result)


@contextmanager
def _open_file(path: Path) -> Iterator[parquet.ParquetFile]:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            yield file
    except PermissionError as error:
        raise CorruptFileError("you have no permission to read it") from error
    except (OSError, pa.ArrowException, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise CorruptFileError("it is truncated, corrupt or not from permscreen") from error


def _build_arrow_table(tables: dict[str, PairTable], pair_indices: Ints) -> pa.Table:
    columns = {"pair": pa.array(pair_indices, pa.uint32())}
    for name, table in tables.items():
        is_present = table.has_pairs(pair_indices)
        present_indices = pair_indices[is_present]
        fields = [_convert_to_arrow(table.get_column(column, present_indices)) for column in table.column_names]
        row_indices = pa.array(is_present.cumsum() - 1, mask=~is_present)
        columns[name] = pa.StructArray.from_arrays(fields, table.column_names).take(row_indices)
    return pa.table(columns)


def _convert_to_result(table: pa.Table) -> TaskResult:
    result: TaskResult = {}
    for name in table.column_names[1:]:
        structs = table[name].drop_null().combine_chunks()
        if len(structs):
            rows: PairRows = {"pair": table["pair"].filter(table[name].is_valid()).to_numpy()}
            result[name] = rows | {field.name: _convert_to_numpy(structs.field(field.name)) for field in structs.type}
    return result


def _convert_to_arrow(values: NDArray[Any]) -> pa.Array:
    if values.dtype.hasobject:  # bytes of any length
        return pa.array(values, pa.large_binary())
    if values.ndim == 1:
        return pa.array(values)
    return pa.LargeListArray.from_arrays(np.arange(len(values) + 1) * values.shape[1], values.ravel())


def _convert_to_numpy(values: pa.Array) -> NDArray[Any]:
    if pa.types.is_large_list(values.type):
        return values.flatten().to_numpy(zero_copy_only=False).reshape(len(values), -1)
    return values.to_numpy(zero_copy_only=False)


def _compute_checksum(result: TaskResult) -> int:
    """Return a CRC of names, types and values. Parquet's own checksums omit the names and types in its footer."""
    checksum = 0
    for table_name, rows in result.items():
        for column_name, values in rows.items():
            checksum = zlib.crc32(f"{table_name} {column_name} {values.dtype}".encode(), checksum)
            checksum = zlib.crc32(b"".join(values) if values.dtype.hasobject else values.ravel(), checksum)
    return checksum
