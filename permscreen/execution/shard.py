"""The identifier of one part of a run."""

import re
from pathlib import Path
from typing import NamedTuple, Self

MAX_SHARDS = 10_000


class Shard(NamedTuple):
    """Part `number` of `total`, counted from 1."""

    number: int
    total: int

    def __str__(self) -> str:
        return f"{self.number}-of-{self.total}"

    def get_path(self, directory: Path) -> Path:
        return directory / f"{self}.parquet"

    @classmethod
    def from_path(cls, path: Path) -> Self | None:
        """Return the shard whose file has this name, or None."""
        match = re.fullmatch(r"([1-9][0-9]*)-of-([1-9][0-9]*)\.parquet", path.name)
        if match is None or not int(match[1]) <= int(match[2]) <= MAX_SHARDS:
            return None
        return cls(int(match[1]), int(match[2]))
