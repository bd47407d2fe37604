"""Naming and typing the columns of a table according to the output schema."""

from collections.abc import Collection
from itertools import dropwhile

import pandas as pd

from permscreen.design.pairs.requested import prefix_carried_column
from permscreen.results.schema import PAIR_LABELS, TABLES, ColumnType

# NumPy dtype kinds that already satisfy a column type, and the pandas dtype that any other is converted to.
PANDAS_TYPES = {
    ColumnType.TEXT: ("O", "category"),
    ColumnType.INTEGER: ("iu", "Int64"),
    ColumnType.FLOAT: ("f", "float64"),
    ColumnType.BOOLEAN: ("b", "boolean"),
}
CANONICAL_INTEGER = r"0|-?[1-9][0-9]{0,17}"
# Their computed columns are reserved in every table, so that a label has one name in all tables of pairs.
PAIR_TABLES = tuple(table for table in TABLES.values() if table.labels == PAIR_LABELS)


def get_label_name(name: str, table_name: str = "results", other_labels: Collection[str] = ()) -> str:
    """Return the output name of a label column: `name`, prefixed if a computed column of the table has that name."""
    if not any(table.get_value_type(name) for table in (TABLES[table_name], *PAIR_TABLES)):
        return name
    name = prefix_carried_column(name)
    while name in other_labels:
        name = prefix_carried_column(name)
    return name


def prefix_labels(labels: pd.DataFrame, table_name: str = "results") -> pd.DataFrame:
    """Return `labels` under their output names, without copying the data."""
    return labels.rename(columns=lambda name: get_label_name(name, table_name, labels.columns))


def convert_integer_labels(table: pd.DataFrame, table_name: str = "results") -> pd.DataFrame:
    """Convert each label that the schema declares an integer, unless that would alter one of the user's values."""
    for column in TABLES[table_name].labels:
        if column.type is ColumnType.INTEGER and column.name in table and table[column.name].dtype.kind == "O":
            values = pd.Categorical(table[column.name])
            categories = values.categories.astype(str)
            if categories.str.fullmatch(CANONICAL_INTEGER).all():
                integers = pd.array(categories.astype("int64").to_numpy(), "Int64").take(values.codes, allow_fill=True)
                table = table.assign(**{column.name: integers})
    return table


def apply_schema(table: pd.DataFrame, table_name: str) -> pd.DataFrame:
    """Return `table` with the column types of its schema. Columns that already conform are not copied.

    Raises
    ------
    KeyError
        If the table, or a column after its labels, has no entry in `permscreen.results.schema`.
    """
    get_value_type = TABLES[table_name].get_value_type
    conversions = {}
    for name in dropwhile(lambda name: get_value_type(name) is None, table.columns):
        if (value_type := get_value_type(name)) is None:
            raise KeyError(f"Column {name!r} of table {table_name!r} has no entry in permscreen.results.schema.")
        kinds, dtype = PANDAS_TYPES[value_type]
        if table[name].dtype.kind not in kinds:
            conversions[name] = dtype
    return convert_integer_labels(table.astype(conversions), table_name)
