"""The figure panels of the report. Each builder imports `figures`, and so matplotlib, only when it is called."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from permscreen.report.data import MAX_INTERVALS, ReportData
from permscreen.report.descriptions import format_count, format_number
from permscreen.report.downsampling import to_neg_log10
from permscreen.report.power import CHANGE_GRID, describe_power

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_LABELLED_HITS = 12
MAX_RANKED_TARGETS = 20
MIN_HEAT_MAP_DENSITY = 0.5
"""The fraction of a heat map's pairs that must be tested. In a cis screen, few are off the diagonal."""


@dataclass(frozen=True)
class Panel:
    title: str
    caption: str
    draw_figure: Callable[[], Figure]


def build_target_panel(data: ReportData) -> Panel | None:
    from permscreen.report.figures import draw_interval_plot

    if not data.targets.leads_page:
        return None
    tested = data.targets.tested_rows
    rows = tested.dropna(subset="impact").head(MAX_RANKED_TARGETS)
    if rows.empty:
        return None
    intervals = rows.rename(
        columns={
            "name": "label",
            "impact": "value",
            "impact_low": "low",
            "impact_high": "high",
            "significant": "is_hit",
        }
    ).assign(note=[format_count(count, "hit") for count in rows["n_hits"]])
    noun = data.tables.target_noun
    caption = (
        "Filled points are significant in one permutation test over all responses, other than the own gene. Impact is "
        f"the mean squared {data.tables.effect_noun} less its sampling variance, with a 95% interval."
    )
    if len(rows) < len(tested):
        caption += f" Shown: the first {len(rows)} of {len(tested):,} {noun}s, by significance and then impact."
    return Panel(f"Which {noun}s act", caption, partial(draw_interval_plot, intervals, "Impact", color_by_sign=False))


def build_cluster_panel(data: ReportData) -> Panel | None:
    from permscreen.report.target_figures import draw_similarity_matrix

    similarity = data.targets.similarity
    if similarity.empty:
        return None
    clusters = data.targets.rows.drop_duplicates("name").set_index("name").loc[similarity.index, "cluster"]
    noun = data.tables.target_noun
    caption = f"The correlation between the effects of significant {noun}s, corrected for noise. Clusters are outlined."
    if similarity.isna().to_numpy().any():
        caption += " Grey pairs have no recorded correlation."
    if len(similarity) < data.targets.significant_count:
        caption += (
            f" Shown: {len(similarity)} of {data.targets.significant_count:,} {noun}s, from the largest clusters."
        )
    return Panel("Clusters", caption, partial(draw_similarity_matrix, similarity, clusters.to_numpy(np.intp)))


def build_qq_panel(data: ReportData) -> Panel | None:
    from permscreen.report.figures import draw_qq_plot

    if not data.results.p_values.count:
        return None
    caption = (
        "Null pairs and negative controls are expected to follow the diagonal. The band assumes independent pairs; "
        "correlated pairs deviate more."
    )
    return Panel("P-value QQ plot", caption, partial(draw_qq_plot, data.results.p_values, data.calibration.p_values))


def build_volcano_panel(data: ReportData) -> Panel | None:
    from permscreen.report.figures import draw_volcano_plot

    hits = data.results.hit_points
    non_hits = data.results.non_hit_points
    if not len(hits.x) and not len(non_hits.x):
        return None
    top_hits = data.top_hits.dropna(subset="effect").head(MAX_LABELLED_HITS)
    labelled = top_hits.assign(
        label=data.tables.format_pair_names(top_hits), neg_log_p=to_neg_log10(top_hits["p_value"].to_numpy(float))
    )
    caption = "Hits are blue (decrease) or red (increase); the strongest are labelled. Overlapping points are merged."
    return Panel("Volcano plot", caption, partial(draw_volcano_plot, non_hits, hits, labelled, data.tables.effect_name))


def build_positive_control_panel(data: ReportData) -> Panel | None:
    controls = data.results.positive_controls.dropna(subset="effect")
    if controls.empty:
        return None
    rows = controls.iloc[np.unique(np.linspace(0, len(controls) - 1, MAX_INTERVALS).round().astype(int))]
    caption = "Estimates with 95% confidence intervals. Filled points are significant."
    if len(rows) < len(controls):
        caption += f" Shown: {len(rows)} of {len(controls):,}, evenly spaced by p-value rank."
    title = "Positive controls" if data.results.has_declared_controls else "On-target effects"
    return Panel(title, caption, _bind_effect_plot(data, rows))


def build_top_hit_panel(data: ReportData) -> Panel | None:
    """Return the panel that replaces the heat map where the pairs do not form a matrix."""
    hits = data.top_hits.dropna(subset="effect")
    if "pair_type" in hits:
        hits = hits[hits["pair_type"] != "positive_control"]
    if hits.empty or _has_heat_map(data):
        return None
    caption = "Estimates with 95% confidence intervals, which are not adjusted for selection."
    if data.results.hit_count > MAX_INTERVALS:
        caption += f" Shown: the {min(len(hits), MAX_INTERVALS)} smallest p-values of {data.results.hit_count:,} hits."
    return Panel("Strongest hits", caption, _bind_effect_plot(data, hits.head(MAX_INTERVALS)))


def _bind_effect_plot(data: ReportData, rows: pd.DataFrame) -> Callable[[], Figure]:
    from permscreen.report.figures import draw_interval_plot

    intervals = rows.rename(columns={"effect": "value", "effect_low": "low", "effect_high": "high"}).assign(
        label=data.tables.format_pair_names(rows),
        is_hit=rows["significant"],
        note=[f"p = {format_number(p_value, '.2g')}" for p_value in rows["p_value"]],
    )
    return partial(draw_interval_plot, intervals, data.tables.effect_name, color_by_sign=True)


def build_improvement_panel(data: ReportData) -> Panel | None:
    from permscreen.report.figures import draw_interval_plot

    rows = data.top_improvements
    if rows.empty:
        return None
    notes = [
        f"{fraction:.{1 if fraction >= 0.01 else 2}%}" if np.isfinite(fraction) else ""
        for fraction in rows["share_of_variance"]
    ]
    intervals = rows.assign(label=data.tables.format_pair_names(rows), is_hit=rows["low"] > 0, note=notes)
    is_scaled = rows["improvement_per_cell"].notna().any()
    axis_name = f"Improvement per {data.tables.sample_noun}" if is_scaled else "Improvement"
    caption = (
        f"A p-value says whether a response depends on the {data.tables.target_noun}; the improvement in fit says how "
        "much better the response is predicted once that is known, and does not grow with the sample size. "
        "Intervals are 95%. On the right is the share of the residual variance. These are the largest estimates, so "
        "they are biased upwards."
    )
    return Panel("Improvement in fit", caption, partial(draw_interval_plot, intervals, axis_name, color_by_sign=False))


def build_heat_map_panel(data: ReportData) -> Panel | None:
    from permscreen.report.figures import draw_heat_map

    matrix = data.results.effect_matrix
    if not _has_heat_map(data):
        return None
    caption = (
        f"The {format_count(len(matrix), data.tables.target_noun)} (rows) and "
        f"{format_count(matrix.shape[1], 'response')} (columns) with the most hits, ordered by similarity."
    )
    return Panel("Effects by target and response", caption, partial(draw_heat_map, matrix, data.tables.effect_name))


def _has_heat_map(data: ReportData) -> bool:
    matrix = data.results.effect_matrix
    if min(matrix.shape) < 2 or data.results.hit_count <= MAX_INTERVALS:
        return False
    return bool(matrix.notna().to_numpy().mean() > MIN_HEAT_MAP_DENSITY)


def build_power_panel(data: ReportData) -> Panel | None:
    from permscreen.report.target_figures import draw_power_curves

    if (power := data.power) is None:
        return None
    axis_name = "Absolute log₂ fold change" if power.is_fold_change else "Absolute shift, in residual SDs"
    goal = power.record["config"]["power"]["goal"]
    draw_figure = partial(draw_power_curves, CHANGE_GRID, power.detectable_fractions, goal, axis_name)
    return Panel("Power", describe_power(power), draw_figure)


PANEL_BUILDERS: dict[str, Callable[[ReportData], Panel | None]] = {
    "targets": build_target_panel,
    "clusters": build_cluster_panel,
    "qq": build_qq_panel,
    "volcano": build_volcano_panel,
    "top_hits": build_top_hit_panel,
    "positive_controls": build_positive_control_panel,
    "improvement": build_improvement_panel,
    "power": build_power_panel,
    "heat_map": build_heat_map_panel,
}
"""In page order. The key names the file in figures/. A builder returns None if it has nothing to show."""
