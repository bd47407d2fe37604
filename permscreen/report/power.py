"""The summary of a `power` table that belongs to the run."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from permscreen.errors import InputError
from permscreen.report.matching import is_same_analysis
from permscreen.results.reading import read_recorded_table
from permscreen.results.records import find_record
from permscreen.screen.analysis import Floats

CHANGE_GRID = np.geomspace(1e-3, 16, 400)
"""Absolute changes, in log2 units or in residual standard deviations."""
DIRECTIONS = ("down", "up")

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class PowerSummary:
    record: Mapping[str, Any]
    """The contents of power.json."""
    is_fold_change: bool
    has_run_thresholds: bool
    detectable_fractions: dict[str, Floats]
    """For each direction, the fraction of the tested pairs that reach `power.goal` at each value of CHANGE_GRID."""


def find_power_summary(directory: Path, run_record: Mapping[str, Any]) -> PowerSummary | None:
    """Return None if `directory` has no readable power table of the same analysis."""
    record = find_record(directory, "power")
    if record is None or not record["counts"]["tested"] or not is_same_analysis(run_record, record):
        return None
    is_fold_change = record["config"]["test"].get("family") != "gaussian"
    effect = "log2_fold_change" if is_fold_change else "effect"
    columns = {direction: f"detectable_{effect}_{direction}" for direction in DIRECTIONS}
    counts = {direction: np.zeros(len(CHANGE_GRID)) for direction in DIRECTIONS}
    try:
        for rows in read_recorded_table(directory, record, "power", columns.values()):
            for direction, column in columns.items():
                if column not in rows:
                    raise InputError(f"The power table in {directory} lacks the column {column!r}.")
                changes = np.sort(np.abs(rows[column].to_numpy(float)))  # NaN sorts last.
                counts[direction] += np.searchsorted(changes, CHANGE_GRID, side="right")
    except InputError as error:
        log.warning(f"The report omits power. {error}")
        return None
    fractions = {direction: values / record["counts"]["tested"] for direction, values in counts.items()}
    return PowerSummary(record, is_fold_change, record["thresholds"] == run_record["thresholds"], fractions)


def describe_power(power: PowerSummary) -> str:
    """Return the counts of pairs that reach `power.goal` at each requested change, and the p-value threshold."""
    options = power.record["config"]["power"]
    counts = power.record["counts"]
    changes = np.atleast_1d(options["fold_change" if power.is_fold_change else "effect"]).tolist()
    if len(changes) > 1:
        powered_counts = {change: counts[f"powered_at_{change:g}"] for change in changes}
    elif power.is_fold_change:
        increase = max(changes[0], 1 / changes[0])
        powered_counts = {1 / increase: counts["powered_down"], increase: counts["powered_up"]}
    else:
        powered_counts = {-abs(changes[0]): counts["powered_down"], abs(changes[0]): counts["powered_up"]}
    unit = "a fold change" if power.is_fold_change else "a shift, in residual SDs,"
    parts = [f"{count:,} for {unit} of {change:.3g}" for change, count in powered_counts.items()]
    threshold = "the threshold of a single hit, fdr / pairs"
    if options["threshold"] != "auto":
        threshold = f"p ≤ {options['threshold']:g}"
    elif power.has_run_thresholds:
        threshold = "this run's BH threshold"
    return (
        f"Of {counts['tested']:,} pairs, these reach {options['goal']:.0%} power at {threshold}: {'; '.join(parts)}. "
        "A pair with low power and no hit is not evidence of no effect."
    )
