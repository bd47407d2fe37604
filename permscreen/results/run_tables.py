"""The tables of a finished run, in an output directory or in memory."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

import pandas as pd

from permscreen.errors import InputError, format_name_list
from permscreen.results.columns import get_label_name
from permscreen.results.reading import count_label_columns, has_table, read_recorded_table
from permscreen.results.records import read_record

type RunSource = Mapping[str, pd.DataFrame] | str | PathLike[str]

BATCH_SIZE = 500_000
EFFECT_COLUMNS = ("log2_fold_change", "effect")


def iter_frame_batches(frame: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Yield slices of at most `BATCH_SIZE` rows. An empty `frame` gives one empty batch."""
    for start in range(0, len(frame) or 1, BATCH_SIZE):
        yield frame.iloc[start : start + BATCH_SIZE]


@dataclass(frozen=True, eq=False)
class RunTables:
    """Reads from `directory` if it is set, and otherwise from `frames`. `record` is empty if it is unknown."""

    directory: Path | None
    frames: Mapping[str, pd.DataFrame]
    record: Mapping[str, Any]

    @classmethod
    def from_source(cls, source: RunSource) -> Self:
        """Open the return value of `permscreen.run`, or the output directory of a run."""
        if isinstance(source, Mapping):
            return cls(None, source, getattr(source, "record", {}))
        if not isinstance(source, str | PathLike):
            raise InputError(
                f"`tables` is a {type(source).__name__}. Pass the dict that `permscreen.run` returns, or the output "
                "directory of a run."
            )
        return cls(Path(source), {}, read_record(Path(source, "run.json")))

    def has_table(self, name: str) -> bool:
        return name in self.frames if self.directory is None else has_table(self.record, name)

    def iter_batches(self, name: str, columns: Collection[str] | None = None) -> Iterator[pd.DataFrame]:
        """Yield one or more batches of table `name`, with those of `columns` that it has, in its own order."""
        if self.directory is not None:
            yield from read_recorded_table(self.directory, self.record, name, columns)
            return
        if name not in self.frames:
            raise InputError(
                f"`tables` has {format_name_list(self.frames)}, but not {name!r}. Pass the dict that `permscreen.run` "
                "returns."
            )
        frame = self.frames[name]
        selected = [column for column in frame.columns if columns is None or column in columns]
        yield from iter_frame_batches(frame[selected])

    def read_table(self, name: str) -> pd.DataFrame:
        """Return all of table `name`."""
        return pd.concat(self.iter_batches(name), ignore_index=True)

    def read_column_names(self, name: str) -> list[str]:
        return next(self.iter_batches(name)).columns.tolist()

    def read_effect_column(self) -> str:
        """Return the name of the effect in `results`."""
        names = self.read_column_names("results")
        return EFFECT_COLUMNS[0] if EFFECT_COLUMNS[0] in names[count_label_columns(names) :] else EFFECT_COLUMNS[1]

    def read_target_keys(self) -> dict[str, str]:
        """Map the columns that identify a row of `targets` (target, guide, `by`) to their names in `results`."""
        # A label such as `cluster` has a prefix in `targets` alone.
        pair_labels = {get_label_name(name, "targets"): name for name in reversed(self._read_label_names("results"))}
        return {name: pair_labels.get(name, name) for name in self._read_label_names("targets")}

    def _read_label_names(self, table_name: str) -> list[str]:
        names = self.read_column_names(table_name)
        return names[: count_label_columns(names)]
