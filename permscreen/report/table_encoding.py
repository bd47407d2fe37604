"""The JSON encoding of the page's tables, within a size limit. page.js decodes it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from permscreen.report.tables import to_text

SHRINK_FACTOR = 0.9
"""Applied to the row count that is estimated to fit, so that one more attempt usually suffices."""


class PageColumn(NamedTuple):
    """A column without a `title` is available to the script, but is not displayed."""

    title: str | None
    kind: Literal["text", "count", "number", "effect", "fraction", "p", "flag"]
    description: str = ""


@dataclass(frozen=True)
class EncodedTable:
    json: Markup
    row_count: int


def encode_table(rows: pd.DataFrame, columns: Mapping[str, PageColumn], max_bytes: int) -> EncodedTable:
    """Encode those of `columns` that have a value, for as many leading `rows` as fit in `max_bytes`."""
    columns = {name: column for name, column in columns.items() if name in rows and rows[name].notna().any()}
    while True:
        encoded = [_encode_column(name, column, rows[name]) for name, column in columns.items()]
        json = htmlsafe_json_dumps(
            {"rowCount": len(rows), "columns": encoded}, separators=(",", ":"), ensure_ascii=False
        )
        if len(json) <= max_bytes or rows.empty:
            return EncodedTable(json, len(rows))
        rows = rows.head(int(SHRINK_FACTOR * len(rows) * max_bytes / len(json)))


def _encode_column(name: str, column: PageColumn, values: pd.Series) -> dict[str, Any]:
    """Return the values as one space-separated string. Those of a text column are indices into its `levels`."""
    encoded: dict[str, Any] = {"name": name, **column._asdict()}
    if column.kind == "text":
        codes, levels = pd.factorize(to_text(values))
        return encoded | {"levels": levels.tolist(), "values": " ".join(map(str, codes.tolist()))}
    template = "%.0f " if column.kind in ("count", "flag") else "%.4g "
    numbers = values.to_numpy(float, na_value=np.nan).tolist()
    return encoded | {"values": (template * len(numbers) % tuple(numbers)).rstrip()}
