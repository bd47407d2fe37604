"""The interface through which the statistics read responses, one column at a time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from permscreen.io.matrix import is_count

type MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
"""A function like the built-in `map`: lazy and ordered, but possibly threaded."""


class Domain(NamedTuple):
    """The values that a GLM family can model."""

    name: str
    contains: Callable[[NDArray[Any]], NDArray[np.bool_]]


FINITE_NUMBERS = Domain("numbers", np.isfinite)
COUNTS = Domain("counts", is_count)
PROPORTIONS = Domain("values from 0 to 1", lambda values: (values >= 0) & (values <= 1))
NON_NEGATIVE = Domain("values of 0 or more", lambda values: (values >= 0) & (values < np.inf))


class ResponseColumns(Protocol):
    """Loaded responses. Reading is thread-safe."""

    def __getitem__(self, column: int) -> NDArray[np.float64]:
        """Return one response, with shape (row_count,). `column` is its index among all responses."""


class Responses(Protocol):
    """A rows x responses matrix that is not loaded yet."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def load_columns(self, indices: Sequence[int], memory: int, jobs: int, map: MapFunction = map) -> ResponseColumns:
        """Load and validate the responses `indices` in about `memory` bytes, with `jobs` threads run by `map`."""


@dataclass(frozen=True, eq=False)
class ArrayResponses:
    """A rows x responses array in memory, such as columns of a table. NaN marks a missing value."""

    values: NDArray[np.float64] | NDArray[np.bool_]

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    def load_columns(self, indices: Sequence[int], memory: int, jobs: int, map: MapFunction = map) -> ResponseColumns:
        return self

    def __getitem__(self, column: int) -> NDArray[np.float64]:
        return self.values[:, column].astype(np.float64)
