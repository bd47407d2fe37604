"""Summaries of bounded size whose plots look like those of all the pairs."""

import numpy as np

from permscreen.io.writers import MIN_P_VALUE
from permscreen.screen.analysis import Floats

BINS_PER_DECADE = 500
DECADE_COUNT = 301
QQ_POINT_COUNT = 300
MAX_SCATTER_POINTS = 2000
SCATTER_BATCH_SIZE = 2**15
"""The number of points that are added at once. They fit in the CPU cache."""
INITIAL_CELL_SIZE = 2e-3
"""The size of a grid cell, as a fraction of the largest absolute x."""
CELL_GROWTH = 1.25
ROW_DENSITY = 0.6
"""Grid rows for each unit of log(1 + y / 2), relative to grid columns for each unit of scaled x."""


def to_neg_log10(p_values: Floats) -> Floats:
    """Return −log10 p, which is finite for p = 0."""
    return -np.log10(np.clip(p_values, MIN_P_VALUE, 1))


class PValueHistogram:
    """A histogram of −log10 p, with bins narrower than a pixel."""

    def __init__(self) -> None:
        self.bin_counts = np.zeros(DECADE_COUNT * BINS_PER_DECADE, np.int64)

    @property
    def count(self) -> int:
        return int(self.bin_counts.sum())

    def add_values(self, neg_log_p: Floats) -> None:
        """Add the finite values of `neg_log_p`."""
        counts = np.bincount(np.rint(neg_log_p[np.isfinite(neg_log_p)] * BINS_PER_DECADE).astype(np.intp))
        self.bin_counts[: len(counts)] += counts

    def compute_quantiles(self) -> tuple[Floats, Floats]:
        """Return the expected and observed −log10 p at log-spaced ranks, which include all of the first ranks."""
        count = self.count
        ranks = np.unique(np.rint(np.geomspace(1, count, QQ_POINT_COUNT)))
        bins = np.searchsorted(np.cumsum(self.bin_counts), count + 1 - ranks)
        return -np.log10(ranks / (count + 1)), bins / BINS_PER_DECADE


class ScatterSample:
    """At most `max_points` points: one for each cell of a grid that coarsens as needed. Isolated points are kept."""

    def __init__(self, max_points: int = MAX_SCATTER_POINTS) -> None:
        self.max_points = max_points
        self.x: Floats = np.empty(0)
        self.y: Floats = np.empty(0)
        self._cell_size = INITIAL_CELL_SIZE

    def add_points(self, x: Floats, y: Floats) -> None:
        """Add the finite points. `x` is an effect in any unit, and `y` is −log10 p."""
        for start in range(0, len(x), SCATTER_BATCH_SIZE):
            batch = slice(start, start + SCATTER_BATCH_SIZE)
            is_finite = np.isfinite(x[batch] + y[batch])
            self.x = np.concatenate([self.x, x[batch][is_finite]])
            self.y = np.concatenate([self.y, y[batch][is_finite]])
            while len(self.x) > self.max_points:
                self._merge_cells()

    def _merge_cells(self) -> None:
        """Keep one point in each grid cell, and coarsen the grid if that leaves too many."""
        x_limit = np.abs(self.x).max() or 1
        column_count = int(2 / self._cell_size) + 2
        columns = ((self.x + x_limit) * (1 / x_limit / self._cell_size)).astype(np.intp)
        rows = (np.log((1 + self.y / 2).astype(np.float32)) * (ROW_DENSITY / self._cell_size)).astype(np.intp)
        cells = rows * column_count + columns
        point_of_cell = np.full(cells.max() + 1, -1, np.int32)
        point_of_cell[cells] = np.arange(len(cells), dtype=np.int32)
        kept = point_of_cell[point_of_cell >= 0]
        self.x = self.x[kept]
        self.y = self.y[kept]
        if len(kept) > self.max_points:
            self._cell_size *= CELL_GROWTH
