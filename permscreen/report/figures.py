"""The report's figures. Call these functions through `plotting.render_svg`, which applies the style."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from scipy.special import betaincinv

from permscreen.report import plotting
from permscreen.report.descriptions import format_number
from permscreen.report.downsampling import PValueHistogram, ScatterSample
from permscreen.report.label_series import add_labels
from permscreen.report.plotting import (
    CONTROL_COLOR,
    DOWN_COLOR,
    FILL_COLOR,
    LINE_COLOR,
    NON_HIT_COLOR,
    SECONDARY_TEXT_COLOR,
    TEXT_COLOR,
    UP_COLOR,
    add_points,
    compute_label_margin,
    create_axes,
    format_labels,
)
from permscreen.report.point_labels import label_points

# The scale has no white, so that a weak hit differs from a non-hit.
EFFECT_COLORS = (
    *("#124984", DOWN_COLOR, "#4393c3", "#7db8d9", "#b5d6e8"),
    *("#f9c6ad", "#f09c7b", "#db6b55", UP_COLOR, "#8a0f25"),
)
NEG_LOG_P_LABEL = "−log₁₀ p"
LOG_TICKS = (5, 10, 20, 50, 100, 200)
BAND_POINT_COUNT = 100
VOLCANO_NON_HIT_QUANTILE = 0.99
"""The x axis covers all hits and this fraction of the other points, whose largest estimates are noise."""
HEAT_MAP_COLOR_QUANTILE = 0.9
HEAT_MAP_MAX_WIDTH = 1110
HEAT_MAP_MAX_CELL = 30
HEAT_MAP_LEGEND_WIDTH = 130
HEAT_MAP_MIN_HEIGHT = 240
COLORBAR_HEIGHT = 150
INTERVAL_MIN_ROW_HEIGHT = 21
INTERVAL_MAX_ROW_HEIGHT = 36


def draw_qq_plot(tested: PValueHistogram, negative_controls: PValueHistogram | None) -> Figure:
    """Plot observed against uniform quantiles, with the pointwise 95% band of independent null p-values.

    The band is that of `negative_controls` if there are any, and otherwise that of `tested`.
    """
    series = [(tested, TEXT_COLOR, "Tested pairs")]
    if negative_controls is not None and negative_controls.count:
        series.append((negative_controls, CONTROL_COLOR, "Negative controls"))
    figure, axes = create_axes()
    for histogram, color, name in series:
        add_points(axes, *histogram.compute_quantiles(), color, 3.8, is_clipped=False)
        axes.plot([], [], "o", color=color, markersize=3.8, label=f"{name} ({histogram.count:,})")

    count = series[-1][0].count
    ranks = np.geomspace(1, count, BAND_POINT_COUNT)
    expected = -np.log10(ranks / (count + 1))
    low = -np.log10(betaincinv(ranks, count + 1 - ranks, 0.975))
    high = -np.log10(betaincinv(ranks, count + 1 - ranks, 0.025))
    axes.fill_between(expected, low, high, color=FILL_COLOR, linewidth=0, label="95% null band")
    axes.plot(expected, expected, color=LINE_COLOR, linewidth=0.8, zorder=1.5)
    axes.set_xlim(0, 1.04 * axes.dataLim.x1)
    axes.set_xlabel(f"Expected {NEG_LOG_P_LABEL}")
    _set_p_value_axis(axes, f"Observed {NEG_LOG_P_LABEL}", linear_limit=int(np.ceil(high[0])), linear_fraction=0.6)
    axes.legend(loc="upper left", markerscale=2)
    return figure


def draw_volcano_plot(non_hits: ScatterSample, hits: ScatterSample, labelled: pd.DataFrame, effect_name: str) -> Figure:
    """Plot −log10 p against the effect. `labelled` has `label`, `effect` and `neg_log_p`, strongest hit first."""
    figure, axes = create_axes()
    add_points(axes, non_hits.x, non_hits.y, NON_HIT_COLOR, 3)
    for is_selected, color in ((hits.x < 0, DOWN_COLOR), (hits.x >= 0, UP_COLOR)):
        add_points(axes, hits.x[is_selected], hits.y[is_selected], color, 4.1)
    non_hit_limit = np.quantile(np.abs(np.append(non_hits.x, 0)), VOLCANO_NON_HIT_QUANTILE)
    limit = 1.08 * (max(np.abs(hits.x).max(initial=0), non_hit_limit) or 1)
    axes.set_xlim(-limit, limit)
    axes.set_xlabel(effect_name)
    _set_p_value_axis(axes, NEG_LOG_P_LABEL, linear_limit=4, linear_fraction=0.3)
    axes.axvline(0, color=FILL_COLOR, linewidth=0.8, zorder=0)
    points = np.column_stack([np.append(hits.x, non_hits.x), np.append(hits.y, non_hits.y)])
    label_points(axes, format_labels(labelled["label"]), labelled[["effect", "neg_log_p"]].to_numpy(float), points)
    return figure


def draw_heat_map(effects: pd.DataFrame, effect_name: str) -> Figure:
    """Plot `effects` (targets, responses), which is 0 for a tested non-hit and NaN for an untested pair."""
    row_labels = format_labels(effects.index)
    column_labels = format_labels(effects.columns)
    left = compute_label_margin(row_labels)
    cell = min(HEAT_MAP_MAX_CELL, (HEAT_MAP_MAX_WIDTH - left - HEAT_MAP_LEGEND_WIDTH) // len(column_labels))
    width = left + cell * len(column_labels) + HEAT_MAP_LEGEND_WIDTH
    grid_bottom = plotting.TOP_MARGIN + cell * len(row_labels)
    height = max(grid_bottom + compute_label_margin(column_labels), HEAT_MAP_MIN_HEIGHT)
    figure, axes = create_axes(width, height, left=left, right=HEAT_MAP_LEGEND_WIDTH, bottom=height - grid_bottom)
    axes.set_axis_off()
    axes.set(xlim=(-0.5, len(column_labels) - 0.5), ylim=(len(row_labels) - 0.5, -0.5))
    add_labels(axes, -0.7, np.arange(len(row_labels)), row_labels)
    add_labels(axes, np.arange(len(column_labels)), len(row_labels) - 0.3, column_labels, rotation=90)

    values = effects.to_numpy()
    is_tested = np.isfinite(values)
    is_hit = is_tested & (values != 0)
    limit = float(f"{np.quantile(np.abs(values[is_hit]), HEAT_MAP_COLOR_QUANTILE):.2g}") or 1
    color_indices = np.digitize(values, np.linspace(-limit, limit, len(EFFECT_COLORS) + 1)[1:-1])
    cell_size = (cell - 1.5) * plotting.POINTS_PER_PIXEL
    layers = [(color, is_hit & (color_indices == index)) for index, color in enumerate(EFFECT_COLORS)]
    for color, is_selected in [*layers, (FILL_COLOR, is_tested & ~is_hit)]:
        rows, columns = np.argwhere(is_selected).T.astype(float)
        add_points(axes, columns, rows, color, cell_size, is_square=True)
    rows, columns = np.argwhere(~is_tested).T.astype(float)
    add_points(axes, columns, rows, NON_HIT_COLOR, 2)
    _add_heat_map_legend(figure, limit, effect_name, has_untested=not is_tested.all())
    return figure


def _add_heat_map_legend(figure: Figure, limit: float, effect_name: str, *, has_untested: bool) -> None:
    """Draw the colour scale from −`limit` to `limit` in the right margin."""
    width, height = figure.bbox.size
    axes = figure.add_axes((1 - HEAT_MAP_LEGEND_WIDTH / width, 0, HEAT_MAP_LEGEND_WIDTH / width, 1))
    axes.set_axis_off()
    axes.set(xlim=(0, HEAT_MAP_LEGEND_WIDTH), ylim=(height - plotting.TOP_MARGIN, -plotting.TOP_MARGIN))
    edges = np.linspace(COLORBAR_HEIGHT, 0, len(EFFECT_COLORS) + 1)
    axes.pcolormesh([36, 48], edges, np.arange(len(EFFECT_COLORS))[:, None], cmap=ListedColormap(EFFECT_COLORS))
    axes.text(22, COLORBAR_HEIGHT / 2, effect_name, ha="center", va="center", rotation=90)
    axes.plot(42, COLORBAR_HEIGHT + 26, "s", color=FILL_COLOR, markersize=9)
    labels = {
        0: f"≥ {format_number(limit)}",
        COLORBAR_HEIGHT / 2: "0",
        COLORBAR_HEIGHT: f"≤ {format_number(-limit)}",
        COLORBAR_HEIGHT + 26: "Not a hit",
    }
    if has_untested:
        axes.plot(42, COLORBAR_HEIGHT + 46, "o", color=NON_HIT_COLOR, markersize=2)
        labels[COLORBAR_HEIGHT + 46] = "Not tested"
    add_labels(axes, 53, list(labels), list(labels.values()), alignment="left")


def draw_interval_plot(rows: pd.DataFrame, axis_name: str, *, color_by_sign: bool) -> Figure:
    """Plot one interval for each row's `label`, `value`, `low`, `high` and `note`. `is_hit` fills its marker."""
    labels = format_labels(rows["label"])
    max_plot_height = max(
        plotting.HEIGHT - plotting.TOP_MARGIN - plotting.BOTTOM_MARGIN, INTERVAL_MIN_ROW_HEIGHT * len(rows)
    )
    plot_height = min(INTERVAL_MAX_ROW_HEIGHT * len(rows), max_plot_height)
    figure, axes = create_axes(
        height=plot_height + plotting.TOP_MARGIN + plotting.BOTTOM_MARGIN,
        left=min(compute_label_margin(labels), 0.55 * plotting.WIDTH),
        right=compute_label_margin(list(rows["note"])),
    )
    estimates = rows[["value", "low", "high"]].to_numpy(float)
    finite_values = np.append(estimates[np.isfinite(estimates)], 0)
    padding = 0.04 * (np.ptp(finite_values) or 1)
    limits = finite_values.min() - padding, finite_values.max() + padding
    axes.set(xlim=limits, ylim=(len(rows) - 0.5, -0.5), xlabel=axis_name)
    axes.locator_params(axis="x", nbins=4)
    axes.yaxis.set_visible(False)
    axes.spines["left"].set_visible(False)
    axes.axvline(0, color=LINE_COLOR, linewidth=0.8)

    values, lows, highs = estimates.clip(*limits).T
    is_hit = rows["is_hit"].to_numpy(bool)
    hit_colors = np.where(values < 0, DOWN_COLOR, UP_COLOR) if color_by_sign else TEXT_COLOR
    colors = np.where(is_hit, hit_colors, LINE_COLOR).tolist()
    positions = np.arange(len(rows))
    axes.hlines(positions, lows, highs, colors, linewidth=1.8)
    axes.scatter(values, positions, 36, np.where(is_hit, colors, "white").tolist(), edgecolors=colors, zorder=3)
    transform = axes.get_yaxis_transform()
    add_labels(axes, -0.02, positions, labels, transform=transform)
    add_labels(
        axes, 1.02, positions, list(rows["note"]), alignment="left", color=SECONDARY_TEXT_COLOR, transform=transform
    )
    return figure


def _set_p_value_axis(axes: Axes, name: str, *, linear_limit: int, linear_fraction: float) -> None:
    """Fit the y axis to the plotted −log10 p.

    If the range up to `linear_limit` would take less than `linear_fraction` of a linear axis, it takes that fraction,
    and the axis is logarithmic above it.
    """
    maximum = axes.dataLim.y1
    if maximum <= linear_limit / linear_fraction:
        axes.set(ylim=(0, 1.06 * max(maximum, 2)), ylabel=name)
        return
    top = 1.5 * maximum
    linear_decades = np.log10(top / linear_limit) * linear_fraction / (1 - linear_fraction)
    # matplotlib gives the linear range linscale / (1 − 1 / base) decades.
    axes.set_yscale("symlog", linthresh=linear_limit, linscale=0.9 * linear_decades)
    ticks = [*range(0, linear_limit + 1, 1 + linear_limit // 6)]
    ticks += [tick for tick in LOG_TICKS if 1.6 * linear_limit < tick <= top]
    axes.set_yticks(ticks, list(map(str, ticks)))
    axes.minorticks_off()
    axes.set(ylim=(0, top), ylabel=f"{name} (log scale above {linear_limit})")
    axes.axhline(linear_limit, color=NON_HIT_COLOR, linewidth=0.8, linestyle=":", zorder=0)
