"""The figures of target clusters and of power. Call these functions through `plotting.render_svg`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.collections import PolyCollection
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from permscreen.report import plotting
from permscreen.report.label_series import add_labels
from permscreen.report.plotting import (
    DOWN_COLOR,
    NON_HIT_COLOR,
    TEXT_COLOR,
    UP_COLOR,
    compute_label_margin,
    create_axes,
    format_labels,
)
from permscreen.screen.analysis import Floats, Ints

MAX_LABELLED_TARGETS = 26
MAX_LABEL_MARGIN = 200
MAX_CELL_SIZE = 44
MIN_LABELLED_CLUSTER_HEIGHT = 12
LEGEND_WIDTH = 64
POWER_AXIS_FRACTION = 0.02
"""The x axis omits the changes at which a curve is this close to its last value."""


def draw_similarity_matrix(correlations: pd.DataFrame, clusters: Ints) -> Figure:
    """Plot `correlations` (targets, targets), and outline each run of two or more equal `clusters` (targets,)."""
    count = len(correlations)
    starts = np.flatnonzero(np.diff(clusters, prepend=-1))
    ends = np.append(starts[1:], count)
    has_names = count <= MAX_LABELLED_TARGETS
    labels = format_labels(correlations.index) if has_names else [f"Cluster {clusters[start]}" for start in starts]
    left = min(compute_label_margin(labels), MAX_LABEL_MARGIN)
    size = min(plotting.WIDTH - left - LEGEND_WIDTH, MAX_CELL_SIZE * count)
    bottom = left if has_names else plotting.TOP_MARGIN
    figure, axes = create_axes(
        left + size + LEGEND_WIDTH, plotting.TOP_MARGIN + size + bottom, left=left, right=LEGEND_WIDTH, bottom=bottom
    )
    axes.set_axis_off()
    colors = LinearSegmentedColormap.from_list("", [DOWN_COLOR, "white", UP_COLOR]).with_extremes(bad=NON_HIT_COLOR)
    image_style: dict[str, Any] = {"cmap": colors, "vmin": -1, "vmax": 1, "aspect": "auto", "interpolation": "none"}
    axes.imshow(correlations.to_numpy(), extent=(0, count, count, 0), **image_style)
    outlines = [
        [(start, start), (start, end), (end, end), (end, start)]
        for start, end in zip(starts, ends, strict=True)
        if end - start > 1
    ]
    axes.add_collection(
        PolyCollection(outlines, facecolors="none", edgecolors=TEXT_COLOR, linewidths=1.2, clip_on=False), autolim=False
    )

    pixel = count / size
    if has_names:
        add_labels(axes, -6 * pixel, np.arange(count) + 0.5, labels)
        add_labels(axes, np.arange(count) + 0.5, count + 6 * pixel, labels, rotation=90)
    else:
        labelled = np.flatnonzero(ends - starts >= MIN_LABELLED_CLUSTER_HEIGHT * pixel)
        add_labels(axes, -6 * pixel, (starts + ends)[labelled] / 2, [labels[index] for index in labelled])

    scale_height = min(count, 150 * pixel)
    extent = (count + 16 * pixel, count + 28 * pixel, scale_height, 0)
    axes.imshow(np.linspace(1, -1, 41)[:, None], extent=extent, clip_on=False, **image_style)
    add_labels(axes, count + 33 * pixel, np.linspace(0, scale_height, 3), ["1", "0", "−1"], alignment="left")
    axes.set(xlim=(0, count), ylim=(count, 0))
    return figure


def draw_power_curves(changes: Floats, fractions: Mapping[str, Floats], goal: float, axis_name: str) -> Figure:
    """Plot `fractions` of `down` and `up`: the pairs that reach the power `goal` at each of `changes`."""
    figure, axes = create_axes()
    for direction, color, label in (("down", DOWN_COLOR, "Decrease"), ("up", UP_COLOR, "Increase")):
        axes.plot(changes, 100 * fractions[direction], color=color, label=label)
    curve = np.maximum(fractions["down"], fractions["up"])
    last_index = np.searchsorted(curve, (1 - POWER_AXIS_FRACTION) * curve[-1]) if curve[-1] else -1
    axes.set(xlim=(0, changes[last_index]), ylim=(0, 102), xlabel=axis_name, ylabel=f"Pairs with {goal:.0%} power (%)")
    axes.legend(loc="lower right")
    return figure
