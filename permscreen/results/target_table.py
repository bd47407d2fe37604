"""The table with a row for each target (and guide, and level of `by`)."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from permscreen.design.multiple_testing import find_own_gene_pairs
from permscreen.design.plan import Plan
from permscreen.execution.partition import iter_slices
from permscreen.execution.summaries import Summaries
from permscreen.execution.target_tracker import TargetResults
from permscreen.results.decisions import adjust_q_for_rounding
from permscreen.results.tables import attach_labels
from permscreen.screen.analysis import Floats, Ints

type Rows = Ints | NDArray[np.bool_]


def build_targets_table(
    plan: Plan,
    results: pd.DataFrame,
    effect_name: str,
    target_results: TargetResults,
    improvement: tuple[pd.DataFrame, Ints] | None,
    summaries: Summaries | None,
) -> pd.DataFrame:
    """Return the targets in the requested order. `improvement` is that table with its rows in `results`."""
    labels = plan.pairs.labels
    keys = [name for name in ("target", "guide", *plan.config.by) if name in labels]
    row_of_pair = labels.groupby(keys, sort=False, observed=True, dropna=False).ngroup().to_numpy(np.int32)
    first_pairs = np.flatnonzero(np.diff(np.maximum.accumulate(row_of_pair), prepend=np.int32(-1)))
    row_count = len(first_pairs)

    def sum_by_row(pairs: Rows, values: Floats | None = None) -> NDArray[Any]:
        return np.bincount(row_of_pair[pairs], values, row_count)

    is_hit = results["significant"].to_numpy()
    effects = results[effect_name].to_numpy()
    cell_counts = np.full(row_count, -1, np.int32)
    np.maximum.at(cell_counts, row_of_pair, results["n_treated"].to_numpy(np.int32, na_value=-1))
    columns: dict[str, Any] = {
        "n_cells": pd.arrays.IntegerArray(cell_counts, cell_counts < 0),
        "n_tested": sum_by_row((results["status"] == "tested").to_numpy()),
        "n_hits": sum_by_row(is_hit),
        "n_hits_up": sum_by_row(is_hit & (effects > 0)),
        "n_hits_down": sum_by_row(is_hit & (effects < 0)),
    }
    own_pairs = find_own_gene_pairs(plan.pairs, plan.target_genes)
    for name in (effect_name, "p_value"):
        columns[f"own_gene_{name}"] = np.full(row_count, np.nan)
        columns[f"own_gene_{name}"][row_of_pair[own_pairs]] = results[name].to_numpy()[own_pairs]
    if improvement is not None:
        table, pairs = improvement
        for name in ("improvement", "improvement_per_cell"):
            values = np.nan_to_num(table[name].to_numpy()[is_hit[pairs]])
            columns[f"total_{name}"] = sum_by_row(pairs[is_hit[pairs]], values).astype(np.float64)
    # Last, so that the other columns have the same positions with and without the target test.
    columns |= _get_test_columns(plan, target_results, summaries, row_of_pair, row_count)
    return attach_labels(labels[keys].iloc[first_pairs], columns, "targets")


def _get_test_columns(
    plan: Plan, results: TargetResults, summaries: Summaries | None, row_of_pair: Ints, row_count: int
) -> dict[str, Any]:
    """Return the columns of the target test, or none if no target was tested."""
    testing = plan.multiple_testing
    if not testing.is_target_tested.any():
        return {}
    target_of_row = np.full(row_count, -1)
    for rows in iter_slices(len(row_of_pair)):
        pairs = rows.start + np.flatnonzero(testing.is_pooled[plan.pairs.main_rows][rows])
        target_of_row[row_of_pair[pairs]] = testing.get_targets(plan.pairs, pairs)

    def select_rows(values: Floats) -> Floats:
        return np.append(values, np.nan)[target_of_row]

    q_values = adjust_q_for_rounding(select_rows(results.q_values), plan.config.fdr)
    columns: dict[str, Any] = {
        "p_value": select_rows(results.p_values),
        "q_value": q_values,
        "significant": q_values <= plan.config.fdr,
        "impact": select_rows(results.impact.estimate),
        "impact_low": select_rows(results.impact.low),
        "impact_high": select_rows(results.impact.high),
    }
    if summaries is not None:
        columns["responder_fraction"] = select_rows(summaries.responder_fractions)
        columns["cluster"] = pd.Series(select_rows(summaries.clusters), dtype="Int64").array
    return columns
