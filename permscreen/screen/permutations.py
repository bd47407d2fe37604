"""Permutations of an exposure within strata, as arrays. Draw t depends on the key and t alone."""

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.draws import draw_permuted_rows, draw_permuted_sums
from permscreen.kernels.vectors import ROW_CHUNK
from permscreen.screen.analysis import Floats, PairSamples


def _build_strata_table(samples: PairSamples) -> NDArray[np.int64]:
    starts = samples.bounds[:-1]
    sizes = np.diff(samples.bounds)
    slot_counts = np.diff(np.searchsorted(np.flatnonzero(samples.x), samples.bounds))
    return np.column_stack([starts, sizes, starts, sizes, slot_counts]).astype(np.int64)


def permute_exposure(key: np.uint64, samples: PairSamples, start: int, count: int) -> Floats:
    """Return X under permutations `start` to `start` + `count` − 1, with shape (count, samples)."""
    values = samples.x[samples.x != 0]
    indices = np.empty((count, len(values)), np.int64)
    draw_permuted_rows(_build_strata_table(samples), key, start, indices)
    x = np.zeros((count, len(samples.x)))
    np.put_along_axis(x, indices, values, axis=1)
    return x


def sum_permuted_rows(
    key: np.uint64, samples: PairSamples, rows: NDArray[np.floating], start: int, count: int
) -> Floats:
    """Return `permute_exposure(...) @ rows` for a binary X, in float32, in time proportional to the treated samples.

    `rows` has shape (samples, columns). It is not copied if it is C-ordered float32 and `ROW_CHUNK` divides its width.
    """
    column_count = rows.shape[1]
    if column_count % ROW_CHUNK:
        rows = np.pad(rows, [(0, 0), (0, -column_count % ROW_CHUNK)])
    sums = np.empty((count, column_count))
    draw_permuted_sums(_build_strata_table(samples), key, start, np.ascontiguousarray(rows, np.float32), sums)
    return sums
