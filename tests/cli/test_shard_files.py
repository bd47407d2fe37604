"""For any corruption of a shard, `merge` gives the correct tables or names that shard."""

import io

import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from permscreen.cli import main
from permscreen.execution import store_file
from permscreen.execution.result_store import ResultStore
from permscreen.execution.shard import MAX_SHARDS, Shard
from tests.cli.commands import GENE_COUNT, TARGET_COUNT, invoke_cli, read_table_bytes, write_screen

SHARD_NAME = "2-of-2.parquet"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return write_screen(tmp_path_factory.mktemp("screen"))


@pytest.fixture(scope="module")
def merged(config):
    """The bytes of a valid shard, and the merged tables."""
    for arguments in (["run", "--shard", "1/2"], ["run", "--shard", "2/2"], ["merge"]):
        invoke_cli(*arguments, config)
    return (config.parent / "results" / "shards" / SHARD_NAME).read_bytes(), read_table_bytes(config.parent / "results")


@st.composite
def corrupt_bytes(draw, valid_bytes):
    """Flip bits, replace bytes or truncate, half of the time in the footer, which Parquet's checksums omit."""
    data = bytearray(valid_bytes)
    footer = int.from_bytes(valid_bytes[-8:-4], "little") + 8
    random = draw(st.randoms(use_true_random=True))
    for kind in draw(
        st.lists(st.sampled_from(["flip", "flip", "flip", "replace", "truncate"]), min_size=1, max_size=2)
    ):
        offset = max(len(data) - 1 - random.randrange(random.choice([footer, len(valid_bytes)])), 1)
        match kind:
            case "flip":
                data[offset - 1] ^= 1 << random.randrange(8)
            case "replace":
                data[offset : offset + random.randrange(9)] = random.randbytes(random.randrange(9))
            case "truncate":
                del data[offset:]
    return bytes(data)


@st.composite
def rewrite_parquet(draw, valid_bytes):
    """Valid Parquet, as another program would write it after some change."""
    file = parquet.ParquetFile(io.BytesIO(valid_bytes))
    table = file.read()
    metadata = dict(file.metadata.metadata)
    del metadata[b"ARROW:schema"]
    column = draw(st.integers(0, table.num_columns - 1))
    rows = draw(st.lists(st.integers(0, len(table) - 1), max_size=5))
    changes = [
        table,
        table.take(pa.array(rows, pa.int64())),
        table.slice(1),
        pa.concat_tables([table, table]),
        table.remove_column(column),
        table.set_column(column, table.column_names[column], pa.array(range(10**6, 10**6 + len(table)))),
        table.set_column(column, table.column_names[column], pa.nulls(len(table), table.field(column).type)),
        table.append_column("note", pa.array(["text"] * len(table))),
        table.flatten(),
    ]
    values = st.sampled_from([b"null", b"[]", b"{}", b"7", b'"a"', b"[[1]]", b"\xff", b"[" * 100_000])
    metadata |= draw(st.dictionaries(st.sampled_from([b"permscreen", b"checksums"]), values, max_size=1))
    changed = draw(st.sampled_from(changes)).replace_schema_metadata(metadata)
    parquet.write_table(changed, buffer := io.BytesIO(), draw(st.sampled_from([None, 50])))
    return buffer.getvalue()


def corrupt_shard(valid_bytes):
    return corrupt_bytes(valid_bytes) | rewrite_parquet(valid_bytes)


@settings(max_examples=300)
@given(data=st.data())
def test_shard_is_rejected_or_reads_as_before(config, merged, data):
    def load_contents(content):
        (path := config.parent / SHARD_NAME).write_bytes(content)
        store_file.read_identity(path)
        store_file.load_store(store := ResultStore(TARGET_COUNT * GENE_COUNT), path)
        all_pairs = np.arange(TARGET_COUNT * GENE_COUNT)
        contents = {}
        for key, table in store.tables.items():
            pairs = all_pairs[table.has_pairs(all_pairs)]
            contents[key, "pair"] = pairs.tobytes()
            for name in table.column_names if len(pairs) else ():
                values = table.get_column(name, pairs)
                contents[key, name] = values.tolist() if values.dtype.hasobject else values.tobytes()
        return contents

    try:
        actual = load_contents(data.draw(corrupt_shard(merged[0])))
    except store_file.CorruptFileError:
        return
    assert actual == load_contents(merged[0])


@settings(max_examples=25)
@given(data=st.data())
def test_merge_gives_correct_tables_or_names_shard(config, merged, data):
    output_directory = config.parent / "results"
    (output_directory / "shards" / SHARD_NAME).write_bytes(data.draw(corrupt_shard(merged[0])))
    result = CliRunner().invoke(main, ["merge", str(config)], catch_exceptions=False)
    assert result.exit_code == 0 or (result.exit_code == 2 and SHARD_NAME in result.output)
    assert read_table_bytes(output_directory) == merged[1]


@given(st.from_regex(r"\.?[0-9]{1,6}-of-[0-9]{1,6}\.parquet(\.partial)?", fullmatch=True))
def test_shard_name_round_trips(config, name):
    if shard := Shard.from_path(config.parent / name):
        assert shard.get_path(config.parent).name == name
        assert 1 <= shard.number <= shard.total <= MAX_SHARDS
