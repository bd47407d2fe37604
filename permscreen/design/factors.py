"""Operations on factors encoded as integer levels 0, 1, ...: crossing, splitting and per-level reductions."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from permscreen.screen.analysis import Floats, Ints

type Mask = NDArray[np.bool_]


def cross_factors(*factors: Ints) -> Ints:
    """Return one level per observed combination of `factors`, numbered in order of appearance.

    The code -1 (missing) is treated as a level.
    """
    levels = pd.factorize(factors[0])[0]
    for factor in factors[1:]:
        levels = pd.factorize(levels * (int(factor.max(initial=0)) + 2) + factor)[0]
    return levels


def count_levels(levels: Ints) -> int:
    """Return the number of levels of a factor with consecutive codes."""
    return int(levels.max(initial=-1)) + 1


def split_by_level(levels: Ints) -> list[Ints]:
    """Return the sorted row indices of each level."""
    return np.split(np.argsort(levels, kind="stable"), np.cumsum(np.bincount(levels))[:-1])


def sum_by_level(values: Floats, levels: Ints) -> Floats:
    """Return the sum of `values`, shape (rows,), within each level."""
    return np.bincount(levels, values).astype(np.float64)


def average_by_level(values: Floats, levels: Ints) -> Floats:
    """Return the mean of `values`, shape (rows,), within each level."""
    return sum_by_level(values, levels) / np.bincount(levels)


def take_first_by_level(values: np.ndarray, levels: Ints) -> np.ndarray:
    """Return the first row of `values` in each level."""
    return values[np.unique(levels, return_index=True)[1]]


def varies_within(levels: Ints, values: np.ndarray) -> Mask:
    """Return a mask of the rows whose value differs from the last value of their level."""
    last_values = np.zeros(levels.max(initial=0) + 1, values.dtype)
    last_values[levels] = values
    return last_values[levels] != values


def is_constant_within(levels: Ints, values: np.ndarray) -> bool:
    """Return whether `values` has a single value in each level."""
    return not varies_within(levels, values).any()
