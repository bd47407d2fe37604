"""Row and column labels for SVG figures, drawn without measuring their text."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.text import Text
from matplotlib.transforms import Transform
from numpy.typing import ArrayLike

from permscreen.report.plotting import LABEL_FONT_SIZE, TEXT_COLOR

BASELINE_OFFSET = 0.36 * LABEL_FONT_SIZE
"""From the middle of a capital letter to its baseline, in points."""


class LabelSeries(Artist):
    """Single-line labels in the style of `template`. An SVG viewer aligns them, so no other backend is supported.

    A `Text` for each label would measure its glyphs, which takes most of the time of a figure with many labels.
    """

    def __init__(self, positions: ArrayLike, labels: Sequence[str], template: Text) -> None:
        super().__init__()
        self.positions = positions
        self.labels = labels
        self._template = template

    def draw(self, renderer: RendererBase) -> None:
        template = self._template
        context = renderer.new_gc()
        context.set_foreground(template.get_color())
        angle = template.get_rotation()
        offset = renderer.points_to_pixels(BASELINE_OFFSET)
        x_offset = offset * np.sin(np.radians(angle))
        y_offset = offset * np.cos(np.radians(angle))
        height = renderer.get_canvas_width_height()[1]
        font = template.get_fontproperties()
        for (x, y), label in zip(self.get_transform().transform(self.positions), self.labels, strict=True):
            template.set_position((x, y))
            renderer.draw_text(context, x + x_offset, height - y + y_offset, label, font, angle, mtext=template)
        context.restore()


def add_labels(
    axes: Axes,
    x: ArrayLike,
    y: ArrayLike,
    labels: Sequence[str],
    *,
    alignment: Literal["left", "right"] = "right",
    rotation: float = 0,
    color: str = TEXT_COLOR,
    transform: Transform | None = None,
) -> None:
    """Add `labels` at `x` and `y`, which broadcast. They are in data coordinates unless `transform` is given."""
    template = Text(size=LABEL_FONT_SIZE, color=color, ha=alignment, rotation=rotation, rotation_mode="anchor")
    series = LabelSeries(np.column_stack(np.broadcast_arrays(x, y)), labels, template)
    series.set_transform(transform or axes.transData)
    axes.add_artist(series)
