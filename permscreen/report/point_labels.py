"""Placement of labels in a scatter plot, so that they cover no point and no other label. Lengths are in pixels."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from numpy.typing import NDArray

from permscreen.report.plotting import LABEL_FONT_SIZE, SECONDARY_TEXT_COLOR, measure_label
from permscreen.screen.analysis import Floats

HORIZONTAL_OFFSETS = (-7, 7, -22, 22, -45, 45, -75, 75)
VERTICAL_OFFSETS = (0, 8, -8, 16, -16, 30, -30)
VERTICAL_COST = 1.5
"""The cost of a vertical offset relative to a horizontal one."""
POINT_RADIUS = 3
LABEL_HALF_HEIGHT = 6.5
LEADER_POINT_COUNT = 24
"""The number of points at which a leader line is tested for collisions."""


def label_points(axes: Axes, labels: Sequence[str], anchors: Floats, points: Floats) -> None:
    """Add each label at the nearest free offset from its anchor, with a leader line. Omit labels that have none.

    Parameters
    ----------
    axes : Axes
        Its limits and scales must be final.
    labels : sequence of str
        In order of priority.
    anchors : (labels, 2) array
        The labelled points, in data coordinates.
    points : (points, 2) array
        All plotted points, in data coordinates.
    """
    offsets = np.array(list(product(HORIZONTAL_OFFSETS, VERTICAL_OFFSETS)))
    offsets = offsets[np.argsort(np.hypot(offsets[:, 0], VERTICAL_COST * offsets[:, 1]), kind="stable")]
    centres = axes.transData.transform(points)
    obstacles = np.hstack([centres - POINT_RADIUS, centres + POINT_RADIUS])  # Boxes: left, bottom, right, top.
    to_data = axes.transData.inverted().transform
    leaders = []
    for label, anchor in zip(labels, axes.transData.transform(anchors), strict=True):
        ends = anchor + offsets
        far_edges = ends[:, 0] + np.sign(offsets[:, 0]) * measure_label(label)
        lefts, rights = np.sort([ends[:, 0], far_edges], axis=0)
        boxes = np.column_stack([lefts, ends[:, 1] - LABEL_HALF_HEIGHT, rights, ends[:, 1] + LABEL_HALF_HEIGHT])
        nearby = obstacles[(obstacles[:, 1] < boxes[:, 3].max()) & (obstacles[:, 3] > boxes[:, 1].min())]
        is_inside = (boxes[:, :2] > axes.bbox.min).all(axis=1) & (boxes[:, 2:] < axes.bbox.max).all(axis=1)
        for index in np.flatnonzero(is_inside & ~_find_collisions(boxes, nearby)):
            leader = np.linspace(anchor, ends[index], LEADER_POINT_COUNT)
            leader = leader[np.abs(leader - anchor).max(axis=1) > POINT_RADIUS + 0.5]
            leader_boxes = np.hstack([leader, leader])
            if not _find_collisions(leader_boxes, nearby).any():
                x, y = to_data(ends[index])
                alignment = "left" if offsets[index, 0] > 0 else "right"
                axes.text(x, y, label, size=LABEL_FONT_SIZE, ha=alignment, va="center")
                leaders.append(to_data([anchor, ends[index]]))
                obstacles = np.vstack([obstacles, boxes[index], leader_boxes])
                break
    axes.add_collection(LineCollection(leaders, colors=SECONDARY_TEXT_COLOR, linewidths=0.5), autolim=False)


def _find_collisions(boxes: Floats, obstacles: Floats) -> NDArray[np.bool_]:
    """Return which of `boxes` overlap any of `obstacles`. Rows of both are (left, bottom, right, top)."""
    left, bottom, right, top = boxes.T[:, :, None]
    overlaps_in_x = (obstacles[:, 0] < right) & (obstacles[:, 2] > left)
    overlaps_in_y = (obstacles[:, 1] < top) & (obstacles[:, 3] > bottom)
    return (overlaps_in_x & overlaps_in_y).any(axis=1)
