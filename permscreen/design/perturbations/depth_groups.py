"""Groups of cells with a similar guide library depth, so that guide calling can fit each group separately.

Guide libraries are sequenced apart from gene libraries, so their relative depth can differ between lanes. The lanes
are identified by content: they are the levels of the cell column that best explains guide UMIs per gene UMI.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from permscreen.design import names
from permscreen.screen.analysis import Floats, Ints

MAX_DEPTH_RATIO = 2.5
"""Lanes are pooled while their depths are within this ratio, which the mixture's dispersion absorbs."""
MIN_LANE_CELLS = 30
MAX_LANES = 2_000
MAX_NESTED_FRACTION = 0.95
"""If more cells are in the main group of their top guide, the column describes guides, not lanes."""


class DepthGroups(NamedTuple):
    """`codes` has the group of each cell, and `column` names the column that defines the groups."""

    codes: Ints
    column: str


def find_depth_groups(umis: sparse.csr_array, library_sizes: Floats, obs: pd.DataFrame) -> DepthGroups | None:
    """Group the cells by the guide depth of their lane, or return None if no column shows a difference.

    Parameters
    ----------
    umis : csr_array, shape (cells, guides)
    library_sizes : ndarray, shape (cells,)
    obs : DataFrame
        The cell columns, indexed by barcode.
    """
    top_umis = umis.max(axis=1).toarray()
    cells = np.flatnonzero((top_umis > 0) & (library_sizes > 0))
    if len(cells) < 2 * MIN_LANE_CELLS:
        return None
    log_depths = np.log(top_umis[cells] / library_sizes[cells])
    log_depths -= log_depths.mean()
    top_guides = None
    best_groups = None
    best_sum_of_squares = 0.0
    for column, lanes in _iter_lane_candidates(obs):
        groups = _pool_lanes(lanes, cells, log_depths)
        if not groups.any():
            continue
        cell_groups = groups[cells]
        sum_of_squares = np.sum(np.bincount(cell_groups, log_depths) ** 2 / np.bincount(cell_groups))
        if sum_of_squares <= best_sum_of_squares:
            continue
        top_guides = umis.argmax(axis=1)[cells] if top_guides is None else top_guides
        contingency = sparse.csr_array((np.ones(len(cells)), (top_guides, cell_groups)))
        if contingency.max(axis=1).sum() <= MAX_NESTED_FRACTION * len(cells):
            best_groups = DepthGroups(groups, column)
            best_sum_of_squares = sum_of_squares
    return best_groups


def _iter_lane_candidates(obs: pd.DataFrame) -> Iterator[tuple[str, Ints]]:
    """Yield the name and the non-negative level codes of each factor, including the barcode suffix."""
    columns = {
        str(name): values
        for name, values in obs.items()
        if not pd.api.types.is_numeric_dtype(values) or names.is_group_column_name(name)
    }
    columns["barcode suffix"] = pd.Series(obs.index.astype(str).str.replace(r"^.*[ACGT]{8}", "", regex=True))
    for name, values in columns.items():
        codes, levels = pd.factorize(values, use_na_sentinel=False)
        if 1 < len(levels) <= MAX_LANES:
            yield name, codes


def _pool_lanes(lanes: Ints, cells: Ints, log_depths: Floats) -> Ints:
    """Return the group of each cell, numbered by increasing depth. A small lane joins the nearest group."""
    lane_count = lanes.max() + 1
    cell_counts = np.bincount(lanes[cells], minlength=lane_count)
    lane_depths = np.bincount(lanes[cells], log_depths, lane_count) / np.maximum(cell_counts, 1)
    group_starts: list[float] = []
    boundaries = []
    previous_depth = -np.inf
    for depth in np.sort(lane_depths[cell_counts >= MIN_LANE_CELLS]):
        if not group_starts or depth > group_starts[-1] + np.log(MAX_DEPTH_RATIO):
            group_starts.append(depth)
            boundaries.append((previous_depth + depth) / 2)
        previous_depth = depth
    return np.searchsorted(boundaries[1:], lane_depths)[lanes]
