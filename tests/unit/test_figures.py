"""The contents of the figures, read from their matplotlib artists, and their SVG export."""

import re
from functools import partial
from itertools import combinations
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import same_color
from scipy import stats

from permscreen.report import figures, plotting
from permscreen.report.downsampling import PValueHistogram, ScatterSample
from permscreen.report.label_series import add_labels


def make_sample(x, y):
    sample = ScatterSample()
    sample.add_points(np.array(x, float), np.array(y, float))
    return sample


def get_points(axes, color):
    """Return the points of `plotting.add_points` that have `color`."""
    patches = [patch for patch in axes.patches if same_color(patch.get_edgecolor(), color)]
    return np.concatenate([patch.get_path().vertices[::2] for patch in patches]).tolist()


def draw_volcano(hits, labels, anchor, non_hits=((), ())):
    labelled = pd.DataFrame({"label": labels, "effect": anchor[0], "neg_log_p": anchor[1]})
    return figures.draw_volcano_plot(make_sample(*non_hits), make_sample(*hits), labelled, "Effect")


def test_volcano_colors_points_and_reserves_linear_range():
    [axes] = draw_volcano(([-2, 1], [100, 3]), ["A → B"], (-2, 100), non_hits=([0], [1])).axes
    assert get_points(axes, plotting.DOWN_COLOR) == [[-2, 100]]
    assert get_points(axes, plotting.UP_COLOR) == [[1, 3]]
    assert get_points(axes, plotting.NON_HIT_COLOR) == [[0, 1]]
    heights = (axes.transData - axes.transAxes).transform([(0, y) for y in (2, 4, 10, 20, 50, 100)])[:, 1]
    assert heights[:2] == pytest.approx([0.15, 0.3])
    assert heights[3] - heights[2] == pytest.approx(heights[5] - heights[4])


def test_labels_of_coincident_hits_do_not_overlap():
    figure = draw_volcano(([-1, 3], [50, 200]), [f"TARGET → GENE{index}" for index in range(12)], (-1, 50))
    [axes] = figure.axes
    renderer = FigureCanvasAgg(figure).get_renderer()
    boxes = [text.get_window_extent(renderer) for text in axes.texts]
    assert len(boxes) >= 4
    assert axes.texts[0].get_text() == "TARGET → GENE0"
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
    assert all(box.x0 > axes.bbox.x0 - 3 for box in boxes)


def test_leader_line_avoids_other_points():
    x = [0, -0.1, 0.1, -0.1, 0.1, -0.1, 0.1, 2]
    y = [5, 5, 5, 5.2, 5.2, 4.8, 4.8, 8]
    [axes] = draw_volcano((x, y), ["A → B"], (0, 5)).axes
    [leader] = axes.collections[0].get_segments()
    leader_points = np.linspace(*axes.transData.transform(leader), 200)
    other_points = axes.transData.transform(np.column_stack([x, y])[1:])
    assert np.linalg.norm(leader_points[:, None] - other_points, axis=2).min() > 2.75


def test_qq_band_is_95_percent_interval_of_smallest_p_value():
    histogram = PValueHistogram()
    histogram.add_values(-np.log10(np.arange(1, 1000) / 1000))
    vertices = figures.draw_qq_plot(histogram, None).axes[0].collections[0].get_paths()[0].vertices
    limits = np.unique(vertices[np.isclose(vertices[:, 0], 3), 1])
    np.testing.assert_allclose(stats.beta.cdf(10**-limits, 1, 999), [0.975, 0.025])


def test_heat_map_distinguishes_signs_non_hits_and_untested_pairs():
    effects = pd.DataFrame([[-2, 0, -0.01, 0.01, 2, np.nan]], ["T"], list("ABCDEF"))
    axes = figures.draw_heat_map(effects, "Effect").axes[0]
    scale = figures.EFFECT_COLORS
    expected_colors = [scale[0], plotting.FILL_COLOR, scale[4], scale[5], scale[9], plotting.NON_HIT_COLOR]
    assert [get_points(axes, color) for color in expected_colors] == [[[column, 0]] for column in range(6)]


@pytest.mark.parametrize("rotation", [0, 90])
def test_label_series_is_positioned_like_text(rotation):
    def draw_figure():
        figure, axes = plotting.create_axes()
        add_labels(axes, 0.3, [0.2], ["SERIES"], rotation=rotation)
        style = {"size": plotting.LABEL_FONT_SIZE, "ha": "right", "va": "center_baseline", "rotation_mode": "anchor"}
        axes.text(0.3, 0.2, "TEXT", rotation=rotation, **style)
        return figure

    elements = {
        each.text: each for each in ElementTree.fromstring(plotting.render_svg(draw_figure)[0]).iterfind(".//{*}text")
    }
    assert elements["SERIES"].get("style") == elements["TEXT"].get("style")
    for axis in "xy":
        assert float(elements["SERIES"].get(axis)) == pytest.approx(float(elements["TEXT"].get(axis)), abs=1)


def test_infinite_and_missing_intervals_give_finite_svg():
    rows = pd.DataFrame({"value": [0, 0], "low": [-np.inf, np.nan], "high": [np.inf, np.nan]})
    rows = rows.assign(label="A", note="", is_hit=False)
    svg, _ = plotting.render_svg(partial(figures.draw_interval_plot, rows, "Effect", color_by_sign=True))
    assert not re.search(rb"\b(nan|inf)\b", svg)


def test_svg_keeps_names_as_text_and_ignores_user_settings():
    names = [r"$\alpha$", r"$\frac$", "<b>&", "基因", "a\x1bb"]
    draw_figure = partial(figures.draw_heat_map, pd.DataFrame([[1.0] * len(names)], ["T"], names), "Effect")
    svg, _ = plotting.render_svg(draw_figure)
    texts = {element.text for element in ElementTree.fromstring(svg).iterfind(".//{*}text")}
    assert {*names[:4], r"a\x1bb"} <= texts
    with matplotlib.rc_context({"text.usetex": True, "figure.facecolor": "red"}):
        assert plotting.render_svg(draw_figure)[0] == svg
