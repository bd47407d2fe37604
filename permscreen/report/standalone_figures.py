"""The figures of `permscreen plot`: one target's volcano, and one pair's values by guide. Lengths are in pixels."""

from functools import partial
from io import BytesIO
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.style import context as style_context
from matplotlib.ticker import FuncFormatter
from scipy.special import stdtrit

from permscreen.design.pair_values import PairValues, ValueGroup
from permscreen.errors import InputError
from permscreen.report import plotting
from permscreen.report.descriptions import format_count
from permscreen.report.downsampling import ScatterSample, to_neg_log10
from permscreen.report.figures import draw_volcano_plot
from permscreen.report.plotting import DOWN_COLOR, LINE_COLOR, PIXELS_PER_INCH, SECONDARY_TEXT_COLOR, format_labels

STYLES: list[Any] = ["default", plotting.STYLE, {"pdf.fonttype": 42}]
"""Overrides any matplotlibrc. Type 42 fonts keep the text of a PDF editable."""
RASTER_DPI = 300
NOTEBOOK_DPI = 120
TITLE_HEIGHT = 46
MAX_LABELLED_HITS = 15
MAX_VOLCANO_POINTS = 20_000
PLOT_WIDTH = 800
ROW_HEIGHT = 44
AXIS_HEIGHT = 70
MAX_ROWS = 200
MAX_STRIP_POINTS = 400
MAX_SPARSE_STRIP_POINTS = 50
SPARSE_STRIP_STYLE: dict[str, Any] = {"markersize": 4, "alpha": 0.8}
DENSE_STRIP_STYLE: dict[str, Any] = {"markersize": 2.5, "alpha": 0.45}
JITTER = 0.3
AXIS_PADDING = 0.03
COUNT_TICKS = (0, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000, 30_000, 100_000)
MIN_LOG_AXIS_COUNT = 5
"""The axis of cells' counts is linear if none exceeds this."""


def draw_target_volcano(pairs: pd.DataFrame, target: str, effect_name: str) -> Figure:
    """Plot the tested `pairs` of `target`, which have the columns `label`, `effect`, `p_value` and `significant`."""
    pairs = pairs.assign(neg_log_p=to_neg_log10(pairs["p_value"].to_numpy(float)))
    is_hit = pairs["significant"].to_numpy(bool)
    samples = []
    for rows in (pairs[~is_hit], pairs[is_hit]):
        samples.append(ScatterSample(MAX_VOLCANO_POINTS))
        samples[-1].add_points(rows["effect"].to_numpy(float), rows["neg_log_p"].to_numpy(float))
    labelled = pairs[is_hit].dropna(subset="effect").nsmallest(MAX_LABELLED_HITS, "p_value")
    subtitle = f"{is_hit.sum():,} of {format_count(len(pairs), 'tested pair')} significant"
    if unplotted_count := pairs["effect"].isna().sum():
        subtitle += f"; {unplotted_count:,} with no effect estimate not shown"
    with style_context(STYLES):
        figure = draw_volcano_plot(samples[0], samples[1], labelled, effect_name)
        # The axes keep their size, so that the labels stay clear of the points.
        width, height = figure.bbox.size
        left, bottom, axes_width, axes_height = figure.axes[0].get_position().bounds
        shrinkage = height / (height + TITLE_HEIGHT)
        figure.set_size_inches(width / PIXELS_PER_INCH, (height + TITLE_HEIGHT) / PIXELS_PER_INCH)
        figure.axes[0].set_position((left, bottom * shrinkage, axes_width, axes_height * shrinkage))
        return _finish_figure(figure, format_labels([target])[0], subtitle)


def draw_pair_values(pair: PairValues) -> Figure:
    """Plot a row for the comparison samples and for each guide: its values, and its mean with a 95% interval."""
    row_count = sum(1 + len(level.treated) for level in pair.levels)
    if row_count > MAX_ROWS:
        raise InputError(
            f"The plot of {pair.target!r} would have {row_count:,} rows, and the limit is {MAX_ROWS}. Name one guide "
            "as the target, or select levels of `by` with `cells.keep`."
        )
    height = TITLE_HEIGHT + ROW_HEIGHT * row_count + AXIS_HEIGHT
    with style_context(STYLES):
        figure = Figure((PLOT_WIDTH / PIXELS_PER_INCH, height / PIXELS_PER_INCH), PIXELS_PER_INCH)
        figure.set_layout_engine("constrained", rect=(0.01, 0, 0.98, 1 - (TITLE_HEIGHT + 6) / height))
        value_axes, mean_axes = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
        labels: list[str] = []
        for level in pair.levels:
            groups = (level.comparison, *level.treated)
            _draw_level(value_axes, mean_axes, groups, first_row=len(labels))
            for group in groups:
                name = " · ".join(format_labels(filter(None, (level.label, group.label))))
                labels.append(f"{name}\n{format_count(len(group.values), pair.sample_noun)}")
        value_axes.set_yticks(range(row_count), labels, color=plotting.TEXT_COLOR, parse_math=False)
        value_axes.set_ylim(row_count - 0.5, -0.5)
        for axes in (value_axes, mean_axes):
            axes.tick_params(axis="y", length=0)
            axes.locator_params(axis="x", nbins=plotting.TICK_COUNT)
        target, response = format_labels([pair.target, pair.response])
        value_axes.set_xlabel(f"{response} counts" if pair.is_count else response)
        mean_axes.set_xlabel("Mean, with 95% interval")
        if pair.is_count:
            for axes in (value_axes, mean_axes):
                axes.set_xlim(left=-AXIS_PADDING * axes.get_xlim()[1])
            if pair.sample_noun == "cell" and value_axes.dataLim.x1 > MIN_LOG_AXIS_COUNT:
                _set_count_axis(value_axes)
        subtitle = "Counts scaled to the median library size; not" if pair.is_normalized else "Not"
        return _finish_figure(figure, f"{target} → {response}", f"{subtitle} adjusted for covariates")


def render_figure(figure: Figure, file_format: str, dpi: int = RASTER_DPI) -> bytes:
    """Return `figure` as `png`, `svg` or `pdf`. In the vector formats, text stays editable."""
    buffer = BytesIO()
    with style_context(STYLES):
        figure.savefig(buffer, format=file_format, dpi=dpi)
    return buffer.getvalue()


def _draw_level(value_axes: Axes, mean_axes: Axes, groups: tuple[ValueGroup, ...], first_row: int) -> None:
    """Draw `groups`, of which the first is the comparison, in consecutive rows."""
    rng = np.random.default_rng(0)
    for index, group in enumerate(groups):
        if not (count := len(group.values)):
            continue
        row = first_row + index
        color = DOWN_COLOR if index else SECONDARY_TEXT_COLOR
        # Evenly spaced order statistics have the shape of the whole distribution.
        points = np.sort(group.values)[np.linspace(0, count - 1, min(count, MAX_STRIP_POINTS)).round().astype(int)]
        style = DENSE_STRIP_STYLE if count > MAX_SPARSE_STRIP_POINTS else SPARSE_STRIP_STYLE
        value_axes.plot(points, row + rng.uniform(-JITTER, JITTER, len(points)), "o", color=color, **style)
        mean = group.values.mean()
        margin = stdtrit(count - 1, 0.975) * group.values.std(ddof=1) / np.sqrt(count) if count > 1 else None
        mean_axes.errorbar(mean, row, xerr=margin, fmt="o", color=color, markersize=6, zorder=3)
        if not index:
            mean_axes.vlines(mean, row - 0.5, row + len(groups) - 0.5, LINE_COLOR, "dashed", linewidth=0.8)
    if first_row:
        for axes in (value_axes, mean_axes):
            axes.axhline(first_row - 0.5, color=LINE_COLOR, linewidth=0.8)


def _set_count_axis(axes: Axes) -> None:
    """Give the x axis a log1p scale, with ticks in counts."""
    limit = axes.dataLim.x1
    axes.set_xscale("function", functions=(np.log1p, np.expm1))
    axes.set_xticks([tick for tick in COUNT_TICKS if tick <= limit])
    axes.xaxis.set_major_formatter(FuncFormatter("{:,g}".format))
    axes.set_xlim(np.expm1(np.log1p(limit) * np.array([-AXIS_PADDING, 1 + AXIS_PADDING])))
    axes.set_xlabel(f"{axes.get_xlabel()} (log scale)")


def _finish_figure(figure: Figure, title: str, subtitle: str) -> Figure:
    """Add the title, and let Jupyter display `figure`, which pyplot does not manage."""
    width, height = figure.bbox.size
    figure.suptitle(title, x=14 / width, y=1 - 10 / height, ha="left", va="top", size=12, weight="bold")
    figure.text(14 / width, 1 - 31 / height, subtitle, va="top", color=SECONDARY_TEXT_COLOR)
    figure._repr_png_ = partial(render_figure, figure, "png", NOTEBOOK_DPI)  # type: ignore[attr-defined]
    return figure
