"""The matplotlib style, figure sizes and SVG export that all figures share. Lengths are in CSS pixels."""

import warnings
from collections.abc import Callable, Iterable
from heapq import nlargest
from io import BytesIO
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.textpath import text_to_path

from permscreen.screen.analysis import Floats

PIXELS_PER_INCH = 96
POINTS_PER_PIXEL = 72 / PIXELS_PER_INCH
WIDTH = 540
HEIGHT = 410
LEFT_MARGIN = 62
RIGHT_MARGIN = 14
TOP_MARGIN = 12
BOTTOM_MARGIN = 52
X_LABEL_OFFSET = 28
Y_LABEL_OFFSET = 39
LABEL_FONT_SIZE = 8.5
"""In points, for the names of targets and responses."""
MAX_LABEL_LENGTH = 36
TICK_COUNT = 5
LABEL_PADDING = 16
MEASURED_LABEL_COUNT = 4
POINT_SEGMENT_LENGTH = 1e-4
"""As a fraction of the largest absolute x. Some SVG viewers omit a segment of length zero."""

TEXT_COLOR = "#1c2733"
SECONDARY_TEXT_COLOR = "#5c6b7a"
LINE_COLOR = "#9aa5b1"
NON_HIT_COLOR = "#c3cad2"
FILL_COLOR = "#e9edf1"
DOWN_COLOR = "#2166ac"
UP_COLOR = "#c0392b"
CONTROL_COLOR = "#e69f00"

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A name with dollar signs stays text.
    "svg.fonttype": "none",  # Labels are text elements, not outlines.
    "svg.hashsalt": "permscreen",  # Element ids are reproducible.
    "font.size": 9.5,
    # Text is measured in the first font, which ships with matplotlib, so the layout is the same on every machine.
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "text.color": TEXT_COLOR,
    "axes.labelcolor": TEXT_COLOR,
    "axes.edgecolor": LINE_COLOR,
    "axes.titley": 1.0,  # An automatic position would measure the ticks.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": LINE_COLOR,
    "ytick.color": LINE_COLOR,
    "xtick.labelcolor": SECONDARY_TEXT_COLOR,
    "ytick.labelcolor": SECONDARY_TEXT_COLOR,
    "legend.frameon": False,
    "lines.markeredgewidth": 0,
}


def render_svg(draw_figure: Callable[[], Figure]) -> tuple[bytes, float]:
    """Call `draw_figure` under `STYLE`, ignoring any matplotlibrc, and return the SVG and its width."""
    buffer = BytesIO()
    defaults = {
        key: value
        for key, value in matplotlib.rcParamsDefault.items()
        if key != "backend" and matplotlib.rcParams[key] != value
    }
    with matplotlib.rc_context(defaults | STYLE), warnings.catch_warnings():
        # The viewer renders the text with its own fonts, so a glyph that matplotlib lacks is still shown.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = draw_figure()
        width = figure.get_figwidth() * PIXELS_PER_INCH
        FigureCanvasSVG(figure).print_svg(buffer, metadata={"Date": None, "Creator": None})
    return buffer.getvalue(), width


def create_axes(
    width: float = WIDTH,
    height: float = HEIGHT,
    *,
    left: float = LEFT_MARGIN,
    right: float = RIGHT_MARGIN,
    bottom: float = BOTTOM_MARGIN,
) -> tuple[Figure, Axes]:
    """Return a figure with one axes inside the given margins. A layout engine would double the drawing time."""
    figure = Figure((width / PIXELS_PER_INCH, height / PIXELS_PER_INCH), PIXELS_PER_INCH)
    bounds = left / width, bottom / height, (width - left - right) / width, (height - bottom - TOP_MARGIN) / height
    axes = figure.add_axes(bounds)
    axes.locator_params(nbins=TICK_COUNT)
    # Automatic positions of the axis labels would measure every tick label once more.
    axes.xaxis.set_label_coords(0.5, -X_LABEL_OFFSET / (height - bottom - TOP_MARGIN))
    axes.yaxis.set_label_coords(-Y_LABEL_OFFSET / (width - left - right), 0.5)
    return figure, axes


def add_points(
    axes: Axes, x: Floats, y: Floats, color: str, size: float, *, is_square: bool = False, is_clipped: bool = True
) -> None:
    """Add markers of diameter `size` points, as the caps of short segments of one path.

    The SVG backend writes an element for each ordinary marker, which is ten times slower.
    """
    if not len(x):
        return
    vertices = np.repeat(np.column_stack([x, y]).astype(float), 2, axis=0)
    vertices[1::2, 0] += POINT_SEGMENT_LENGTH * (np.abs(x).max() or 1)
    path = Path(vertices, np.tile([Path.MOVETO, Path.LINETO], len(x)))
    path.should_simplify = False
    capstyle = "projecting" if is_square else "round"
    axes.add_artist(
        PathPatch(
            path,
            fill=False,
            edgecolor=color,
            linewidth=size,
            capstyle=capstyle,
            snap=False,
            clip_on=is_clipped,
            zorder=2,
        )
    )
    axes.update_datalim(vertices)


def format_labels(names: Iterable[str]) -> list[str]:
    """Escape control characters, which XML forbids, and shorten long names in the middle."""
    half = MAX_LABEL_LENGTH // 2
    escaped = ("".join(char if char.isprintable() else repr(char)[1:-1] for char in name) for name in names)
    return [name if len(name) <= MAX_LABEL_LENGTH else f"{name[: half - 1]}…{name[-half:]}" for name in escaped]


def measure_label(label: str) -> float:
    """Return the width of `label` at `LABEL_FONT_SIZE`."""
    font = FontProperties(size=LABEL_FONT_SIZE)
    return text_to_path.get_text_width_height_descent(label, font, ismath=False)[0] / POINTS_PER_PIXEL


def compute_label_margin(labels: list[str]) -> float:
    """Return the space that `labels` need. Measuring text is slow, so only the longest are measured."""
    return LABEL_PADDING + max(map(measure_label, nlargest(MEASURED_LABEL_COUNT, labels, key=len)))
