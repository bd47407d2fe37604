"""The results, hits and improvement tables of a complete store. They take over its arrays instead of copying them."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from permscreen.design.plan import Plan
from permscreen.execution.partition import iter_slices
from permscreen.execution.result_store import ResultStore
from permscreen.execution.spill import PairArrayAllocator
from permscreen.results.columns import prefix_labels
from permscreen.results.decisions import Decisions
from permscreen.results.schema import IMPROVEMENT_VALUES, STATUS
from permscreen.results.shares import add_level_shares
from permscreen.screen.analysis import Ints
from permscreen.screen.status import STATUS_LABELS, Status

STATUS_NAMES = list(STATUS_LABELS.values())


def build_pair_tables(
    plan: Plan, store: ResultStore, decisions: Decisions, effect_name: str
) -> dict[str, pd.DataFrame]:
    """Return `results` and the additional tables of `plan`. `effect_name` is `log2_fold_change` or `effect`."""
    columns = _build_test_columns(plan, store, decisions)

    def build_table(name: str, labels: pd.DataFrame, rows: slice, effect: str) -> pd.DataFrame:
        return attach_labels(labels, {key.format(effect): values[rows] for key, values in columns.items()}, name)

    results = build_table("results", plan.pairs.labels, plan.pairs.main_rows, effect_name)
    return {"results": add_level_shares(results, plan)} | {
        table.name: build_table(table.name, table.labels, table.rows, table.effect_name or effect_name)
        for table in plan.additional_tables
    }


def _build_test_columns(plan: Plan, store: ResultStore, decisions: Decisions) -> dict[str, Any]:
    """Return the computed columns over all pairs. In their names, `{}` stands for the name of the effect."""
    status = np.where(plan.pairs.status == Status.TESTED, store.states["status"], plan.pairs.status)
    is_untested = status != Status.TESTED

    def blank_untested(values: NDArray[np.floating]) -> NDArray[np.floating]:
        values[is_untested] = np.nan
        return values

    effects = store.effects
    nonzero_counts = store.allocator.allocate_array((len(status),), np.int32)
    nonzero_counts[:] = effects["n_nonzero_treated"]
    return {
        "status": build_status_column(status),
        **get_sample_sizes(plan, store.allocator),
        "n_nonzero_treated": pd.arrays.IntegerArray(nonzero_counts, is_untested),
        "mean_comparison": blank_untested(effects["mean_comparison"]),
        "{}": blank_untested(effects["effect"]),
        "standard_error": blank_untested(effects["standard_error"]),
        "{}_low": blank_untested(effects["effect_low"]),
        "{}_high": blank_untested(effects["effect_high"]),
        "statistic": blank_untested(store.states["statistic"]),
        "p_value": decisions.p_value,
        "q_value": decisions.q_value,
        "significant": decisions.significant,
        "p_permutation": decisions.p_permutation,
        "n_permutations": pd.arrays.IntegerArray(decisions.n_permutations, is_untested),
        "weight": decisions.weight,
    }


def build_status_column(status: Ints) -> pd.Categorical[str]:
    """Return the `status` column for numbers of `Status`."""
    return pd.Categorical.from_codes(status.astype(np.int8), pd.Index(STATUS_NAMES))


def attach_labels(labels: pd.DataFrame, columns: dict[str, Any], table_name: str) -> pd.DataFrame:
    """Return the labels, under their output names, followed by `columns`. Nothing is copied."""
    carried = {name: column.array for name, column in prefix_labels(labels, table_name).items()}
    return pd.DataFrame(carried | columns, copy=False)


def get_sample_sizes(plan: Plan, allocator: PairArrayAllocator) -> dict[str, pd.arrays.IntegerArray]:
    """Return the columns `n_treated` and `n_comparison`."""
    pairs = plan.pairs
    sizes = [
        (treated_count, subset.analysis.count_comparison_samples(exposure))
        for subset in plan.subsets
        for exposure, treated_count in zip(subset.analysis.exposures, subset.treated_counts, strict=True)
    ]
    size_table = np.array([*sizes, (0, 0)], np.int32).T
    is_absent = (pairs.subset_index < 0) | (pairs.exposure_index < 0)
    columns = allocator.allocate_array((2, len(pairs)), np.int32)
    for rows in iter_slices(len(pairs)):
        columns[:, rows] = size_table[:, np.where(is_absent[rows], -1, plan.multiple_testing.get_targets(pairs, rows))]
    return {
        "n_treated": pd.arrays.IntegerArray(columns[0], is_absent & (pairs.status != Status.NO_CELLS)),
        "n_comparison": pd.arrays.IntegerArray(columns[1], is_absent),
    }


def rank_hits(results: pd.DataFrame) -> Ints:
    """Return the rows of the discoveries, by increasing p-value and then by decreasing absolute statistic."""
    rows = np.flatnonzero(results["significant"])
    return rows[np.lexsort((-np.abs(results["statistic"].to_numpy()[rows]), results["p_value"].to_numpy()[rows]))]


def build_improvement_table(plan: Plan, store: ResultStore, results: pd.DataFrame, rows: Ints) -> pd.DataFrame:
    """Return the improvement in fit of `rows` of `results`."""
    status = results["status"].cat.codes.to_numpy()[rows]
    is_estimated = store.improvement.has_pairs(rows)
    if is_estimated.any():
        status[is_estimated] = store.improvement.get_column("status", rows[is_estimated])
    names = [column.name for column in IMPROVEMENT_VALUES if column is not STATUS]
    columns = {name: store.improvement.get_column_or_nan(name, rows) for name in names}
    return attach_labels(
        plan.pairs.labels.iloc[rows], {"status": build_status_column(status), **columns}, "improvement"
    )
