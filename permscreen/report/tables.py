"""Batched access to the tables of a finished run, so that memory does not grow with the number of pairs."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.typing import DataFrameGroupBy

from permscreen.errors import InputError
from permscreen.report.downsampling import PValueHistogram, to_neg_log10
from permscreen.results.columns import get_label_name
from permscreen.results.reading import has_table, read_recorded_table, read_table_batches
from permscreen.results.run_tables import iter_frame_batches
from permscreen.screen.methods.registry import get_method_spec

MAX_TOP_HITS = 10_000
MAX_TARGET_HITS = 10_000
"""The number of further hits that are divided equally among the targets, so that weak targets have some."""
EFFECT_NAMES = {"log2_fold_change": "log₂ fold change", "effect": "Effect"}
PAIR_COLUMNS = ("target", "response", "n_treated", "p_value", "q_value", "significant")
OPTIONAL_PAIR_COLUMNS = ("n_set_genes", "n_guides", "n_guides_concordant", "single_guide")
IMPROVEMENT_COLUMNS = {"value": "improvement", "low": "improvement_low", "high": "improvement_high"}
LABEL_SEPARATOR = " · "


class ResultTables:
    """The tables of one run. In the rows that it returns, the effect size is named `effect` whatever the link.

    `frames` has the tables that are still in memory, by name.
    """

    def __init__(
        self, directory: Path, record: Mapping[str, Any], frames: Mapping[str, pd.DataFrame] | None = None
    ) -> None:
        self.directory = directory
        self._frames = frames or {}
        self._record = record
        self.by = [get_label_name(name) for name in record["config"]["by"]]
        self.target_columns = ["target", "guide", *self.by]
        self.label_columns = [*self.target_columns, "response", "response_name", "pair_type"]
        first_batch = next(self.read_batches("hits"))
        self.effect = next((name for name in EFFECT_NAMES if name in first_batch), "effect")
        test = record["config"]["test"]
        is_log_odds = (
            self.effect == "effect" and test.get("family") == "binomial" and test.get("link") in (None, "logit")
        )
        is_log_odds = is_log_odds and get_method_spec(test["method"]).has_likelihood
        self.effect_name = "log odds ratio" if is_log_odds else EFFECT_NAMES[self.effect]
        self.effect_noun = self.effect_name.lower()
        is_screen = bool(record["config"]["perturbations"])
        self.target_noun = record["config"]["perturbations"].get("level", "target") if is_screen else "exposure"
        self.sample_noun = "sample" if "unit" in record["design"] else "cell" if is_screen else "row"

    def has_table(self, name: str) -> bool:
        return name in self._frames or has_table(self._record, name)

    def read_batches(self, name: str, columns: list[str] | None = None) -> Iterator[pd.DataFrame]:
        """Yield one or more batches of the table `name`, with those of `columns` that it has (default: all)."""
        if (frame := self._frames.get(name)) is not None:
            yield from iter_frame_batches(frame.filter(columns or frame.columns))
            return
        yield from read_recorded_table(self.directory, self._record, name, columns)

    def read_pair_batches(self, name: str) -> Iterator[pd.DataFrame]:
        """Yield batches of a table of pairs, with the labels, PAIR_COLUMNS, and the effect with its interval."""
        effect_columns = {self.effect + suffix: "effect" + suffix for suffix in ("", "_low", "_high")}
        columns = list(dict.fromkeys([*self.label_columns, *PAIR_COLUMNS, *OPTIONAL_PAIR_COLUMNS, *effect_columns]))
        for rows in self.read_batches(name, columns):
            yield rows.rename(columns=effect_columns)

    def read_top_hits(self, hit_target_count: int) -> pd.DataFrame:
        """Return the first rows of `hits`, which is sorted by strength, and the first of each target.

        `hit_target_count` is the number of targets that have a hit.
        """
        target_limit = max(1, MAX_TARGET_HITS // max(1, hit_target_count))
        selected = None
        for rows in self.read_pair_batches("hits"):
            rows = drop_categories(self._select_top_hits(rows, target_limit))
            if selected is not None:
                rows = self._select_top_hits(pd.concat([selected, rows], ignore_index=True), target_limit)
            selected = rows.reset_index(drop=True)
        assert selected is not None
        return selected

    def _select_top_hits(self, rows: pd.DataFrame, target_limit: int) -> pd.DataFrame:
        if len(rows) <= MAX_TOP_HITS:
            return rows
        return rows[(np.arange(len(rows)) < MAX_TOP_HITS) | (self.group_by_target(rows).cumcount() < target_limit)]

    def read_strongest_pairs(self, name: str, count: int) -> pd.DataFrame:
        """Return the `count` tested rows of the table `name` that have the smallest p-values."""
        batches = [
            drop_categories(rows.dropna(subset="p_value").nsmallest(count, "p_value"))
            for rows in self.read_pair_batches(name)
        ]
        return pd.concat(batches, ignore_index=True).sort_values("p_value", kind="stable").head(count)

    def group_by_target(self, rows: pd.DataFrame) -> DataFrameGroupBy:
        """Group `rows` by the columns of `format_target_names`, in order of first appearance."""
        keys = [name for name in self.target_columns if name in rows]
        return rows.groupby(keys, sort=False, observed=True, dropna=False)

    def read_top_improvements(self, count: int) -> pd.DataFrame:
        """Return the `count` largest improvements. `value`, `low` and `high` are per cell where that is defined."""
        if not self.has_table("improvement"):
            return pd.DataFrame()
        batches = []
        for rows in self.read_batches("improvement"):
            scale = (rows["improvement_per_cell"] / rows["improvement"]).fillna(1)
            scaled = rows.assign(**{name: rows[column] * scale for name, column in IMPROVEMENT_COLUMNS.items()})
            batches.append(drop_categories(scaled.dropna(subset="value").nlargest(count, "value")))
        return pd.concat(batches, ignore_index=True).nlargest(count, "value")

    def format_target_names(self, rows: pd.DataFrame) -> pd.Series:
        """Return the target, followed by the guide and the `by` levels if the run has them."""
        names = to_text(rows["target"])
        for column in self.target_columns[1:]:
            if column in rows:
                names = (names + LABEL_SEPARATOR + to_text(rows[column])).str.removesuffix(LABEL_SEPARATOR)
        return names

    def format_pair_names(self, rows: pd.DataFrame) -> pd.Series:
        return self.format_target_names(rows) + " → " + format_response_names(rows)


def read_calibration_p_values(path: Path, expected_count: int | None = None) -> PValueHistogram:
    """Read the p-values of a `calibrate` table, whose record says that it has `expected_count` of them."""
    histogram = PValueHistogram()
    for rows in read_table_batches(path, ["p_value"], "calibration"):
        histogram.add_values(to_neg_log10(rows["p_value"].to_numpy(float)))
    if expected_count not in (None, histogram.count):
        raise InputError(
            f"{path} has {histogram.count:,} p-values, but calibrate.json records {expected_count:,}: it was truncated "
            "or edited. Restore it, or repeat `permscreen calibrate`."
        )
    return histogram


def to_text(column: pd.Series) -> pd.Series:
    """Return `column` as strings, with "" for missing values."""
    return column.astype("str").fillna("")


def format_response_names(rows: pd.DataFrame) -> pd.Series:
    """Return each response's symbol, or its id if it has none."""
    symbols = to_text(rows.get("response_name", rows["response"]))
    return symbols.where(symbols != "", to_text(rows["response"]))


def drop_categories(rows: pd.DataFrame) -> pd.DataFrame:
    """Convert categorical columns to strings, so that a few rows do not retain the categories of their batch."""
    labels = {str(name): column for name, column in rows.items() if column.dtype == "category"}
    return rows.assign(**{name: column.cat.remove_unused_categories().astype("str") for name, column in labels.items()})


def get_hit_mask(rows: pd.DataFrame) -> NDArray[np.bool_]:
    return rows["significant"].fillna(False).to_numpy(bool)
