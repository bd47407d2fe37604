"""All that the report shows, collected in one pass over each table."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from permscreen.errors import InputError
from permscreen.report.downsampling import PValueHistogram, ScatterSample, to_neg_log10
from permscreen.report.effect_matrix import EffectMatrixBuilder
from permscreen.report.matching import Calibration, find_calibration, find_guide_calls
from permscreen.report.power import PowerSummary, find_power_summary
from permscreen.report.tables import ResultTables, drop_categories, get_hit_mask
from permscreen.report.targets import TargetSummary, load_target_summary
from permscreen.results.schema import ADDITIONAL_TABLES

MAX_NON_HIT_POINTS = 1200
MAX_INTERVALS = 15
"""The number of rows of an interval plot."""
MAX_ADDITIONAL_ROWS = 1000
MIN_ADDITIONAL_ROWS = 10
"""A table of contrasts, interactions or gene sets with fewer hits is filled up with non-significant rows."""

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ResultSummary:
    """A summary of `results` whose size does not grow with the number of pairs."""

    p_values: PValueHistogram
    """Of the tested pairs other than positive controls. The three counts below exclude positive controls too."""
    hit_count: int
    up_count: int
    down_count: int
    hit_points: ScatterSample
    non_hit_points: ScatterSample
    effect_matrix: pd.DataFrame
    positive_controls: pd.DataFrame
    """Sorted by p-value. If the run declares none, the tested pairs of a target with its own gene."""
    has_declared_controls: bool


@dataclass(frozen=True, eq=False)
class ReportData:
    record: Mapping[str, Any]
    tables: ResultTables
    results: ResultSummary
    top_hits: pd.DataFrame
    top_improvements: pd.DataFrame
    calibration: Calibration
    targets: TargetSummary
    additional_rows: dict[str, pd.DataFrame]
    """The strongest rows of each of ADDITIONAL_TABLES that the run has."""
    power: PowerSummary | None
    guide_calls: Mapping[str, int] | None
    """`counts` of assign.json."""

    @property
    def has_target_details(self) -> bool:
        """Whether a view of one target adds to the table of hits."""
        rows = self.targets.rows
        if not self.targets.guides.empty or not self.targets.score_counts.empty:
            return True
        return len(rows) > 1 and "n_tested" in rows and bool((rows["n_tested"] > 1).any())


def load_report_data(
    directory: Path, record: Mapping[str, Any], calibration_path: Path | None, frames: Mapping[str, pd.DataFrame] | None
) -> ReportData:
    """Read and summarize the tables. The parameters are those of `write_report`."""
    tables = ResultTables(directory, record, frames)
    try:
        calibration = find_calibration(directory, record, calibration_path)
    except InputError as error:
        if frames is None:
            raise
        log.warning(f"The report omits the negative controls. {error}")  # The run's tables are not yet published.
        calibration = Calibration()
    targets = load_target_summary(tables)
    top_hits = tables.read_top_hits(int((targets.rows["n_hits"] > 0).sum()) if "n_hits" in targets.rows else 0)
    return ReportData(
        record=record,
        tables=tables,
        results=_summarize_results(tables, top_hits),
        top_hits=top_hits,
        top_improvements=tables.read_top_improvements(MAX_INTERVALS),
        calibration=calibration,
        targets=targets,
        additional_rows={
            name: _read_additional_rows(tables, name) for name in ADDITIONAL_TABLES if tables.has_table(name)
        },
        power=find_power_summary(directory, record),
        guide_calls=find_guide_calls(directory, record),
    )


def _read_additional_rows(tables: ResultTables, name: str) -> pd.DataFrame:
    rows = tables.read_strongest_pairs(name, MAX_ADDITIONAL_ROWS)
    return rows[get_hit_mask(rows) | (np.arange(len(rows)) < MIN_ADDITIONAL_ROWS)]


def _summarize_results(tables: ResultTables, top_hits: pd.DataFrame) -> ResultSummary:
    p_values = PValueHistogram()
    hit_points = ScatterSample()
    non_hit_points = ScatterSample(MAX_NON_HIT_POINTS)
    matrix_builder = EffectMatrixBuilder(top_hits, tables.format_target_names)
    hit_count = up_count = down_count = 0
    control_batches: list[pd.DataFrame] = []
    for rows in tables.read_pair_batches("results"):
        neg_log_p = to_neg_log10(rows["p_value"].to_numpy(float))
        effects = rows["effect"].to_numpy(float)
        is_hit = get_hit_mask(rows)
        is_declared = _get_positive_control_mask(rows)
        p_values.add_values(neg_log_p[~is_declared])
        hit_points.add_points(effects[is_hit], neg_log_p[is_hit])
        non_hit_points.add_points(effects, np.where(is_hit, np.nan, neg_log_p))
        matrix_builder.add_rows(rows)
        hit_effects = effects[is_hit & ~is_declared]
        hit_count += len(hit_effects)
        up_count += int(np.sum(hit_effects > 0))
        down_count += int(np.sum(hit_effects < 0))
        is_control = is_declared | (_get_own_gene_mask(rows) & np.isfinite(neg_log_p))
        if is_control.any() or not control_batches:
            batch = drop_categories(rows[is_control])
            control_batches.append(batch.assign(significant=is_hit[is_control], is_declared=is_declared[is_control]))

    controls = pd.concat(control_batches).sort_values("p_value", kind="stable")
    has_declared_controls = bool(controls["is_declared"].any())
    return ResultSummary(
        p_values=p_values,
        hit_count=hit_count,
        up_count=up_count,
        down_count=down_count,
        hit_points=hit_points,
        non_hit_points=non_hit_points,
        effect_matrix=matrix_builder.build_matrix(),
        positive_controls=controls[controls["is_declared"] == has_declared_controls],
        has_declared_controls=has_declared_controls,
    )


def _get_positive_control_mask(rows: pd.DataFrame) -> NDArray[np.bool_]:
    return (rows["pair_type"] == "positive_control").to_numpy() if "pair_type" in rows else np.zeros(len(rows), bool)


def _get_own_gene_mask(rows: pd.DataFrame) -> NDArray[np.bool_]:
    """Return where the target equals the response's id or symbol. It compares category codes, not strings."""
    targets = pd.Categorical(rows["target"])
    is_own_gene = np.zeros(len(rows), bool)
    for column in rows.columns.intersection(["response", "response_name"]):
        genes = pd.Categorical(rows[column])
        is_own_gene |= (targets.set_categories(genes.categories).codes == genes.codes) & (genes.codes >= 0)
    return is_own_gene
