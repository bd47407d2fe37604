"""The output schema names and types all that is written or read back."""

import pandas as pd
import pytest

from permscreen.io.writers import TABLE_FORMATS, write_table
from permscreen.results.columns import apply_schema, prefix_labels
from permscreen.results.reading import read_table_batches
from permscreen.results.schema import TABLES, ColumnType

EXAMPLE_VALUES = {
    ColumnType.TEXT: ["007", "NA"],
    ColumnType.INTEGER: [-3, 4],
    ColumnType.FLOAT: [1.0, 2.0],
    ColumnType.BOOLEAN: [True, False],
}
DTYPE_KINDS = {ColumnType.TEXT: "O", ColumnType.INTEGER: "i", ColumnType.FLOAT: "f", ColumnType.BOOLEAN: "b"}


@pytest.mark.parametrize("suffix", TABLE_FORMATS)
@pytest.mark.parametrize("name", TABLES)
def test_every_column_keeps_its_type_and_values(name, suffix, tmp_path):
    columns = TABLES[name].columns
    table = pd.DataFrame({column.name: EXAMPLE_VALUES[column.type] for column in columns.values()}, dtype=object)
    table.insert(1, "n_user_column", ["010", "1e5"])
    write_table(apply_schema(table, name), tmp_path / f"{name}.{suffix}")
    [actual] = read_table_batches(tmp_path / f"{name}.{suffix}")
    assert actual.to_dict("list") == table.to_dict("list")
    assert {key: actual[key].dtype.kind for key in columns} == {key: DTYPE_KINDS[columns[key].type] for key in columns}


def test_column_without_schema_entry_is_rejected():
    with pytest.raises(KeyError, match="new_score"):
        apply_schema(pd.DataFrame({"target": ["A"], "status": "tested", "new_score": 1.0}), "results")


def test_clashing_labels_get_unique_prefixed_names():
    labels = pd.DataFrame(columns=["target", "status", "given_status", "n_cells", "improvement"])
    expected = ["target", "given_given_status", "given_status", "n_cells", "given_improvement"]
    assert list(prefix_labels(labels)) == expected
    assert list(prefix_labels(labels, "targets")) == [*expected[:3], "given_n_cells", expected[4]]


@pytest.mark.parametrize(
    ("values", "expected"), [(["-5000", None], [-5000, pd.NA]), (["5", "10kb"], ["5", "10kb"]), (["05"], ["05"])]
)
def test_distance_is_integer_only_if_lossless(values, expected):
    table = pd.DataFrame({"distance": pd.Categorical(values), "status": "tested"})
    assert apply_schema(table, "results")["distance"].tolist() == expected
