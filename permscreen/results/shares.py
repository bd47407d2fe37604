"""The share of each level of a categorical response on both sides of a pair."""

import numpy as np
import pandas as pd

from permscreen.design.plan import Plan, Subset
from permscreen.screen.analysis import Floats


def add_level_shares(results: pd.DataFrame, plan: Plan) -> pd.DataFrame:
    """Return `results` with `share_treated` and `share_comparison`, if any response is a level of a factor."""
    dataset = plan.dataset
    if not dataset.categorical_responses:
        return results
    pairs = plan.pairs
    subset_index = pairs.subset_index[pairs.main_rows]
    exposure_index = pairs.exposure_index[pairs.main_rows]
    response_index = pairs.response_index[pairs.main_rows]
    prefixes = tuple(f"{name}=" for name in dataset.categorical_responses)
    is_level = np.append(dataset.var.index.str.startswith(prefixes), False)
    rows = np.flatnonzero(is_level[response_index] & (exposure_index >= 0))
    columns = dataset.responses.load_columns(np.flatnonzero(is_level).tolist(), memory=0, jobs=1)
    shares = np.full((2, len(results)), np.nan, np.float32)
    for _, group in pd.Series(rows).groupby([subset_index[rows], response_index[rows]]):
        first_row = group.iloc[0]
        subset = plan.subsets[subset_index[first_row]]
        y = subset.extract_response(columns[response_index[first_row]])
        shares[:, group] = _average_sides(subset, y)[:, exposure_index[group]]
    results = results.copy(deep=False)
    position = results.columns.to_list().index("mean_comparison") + 1
    results.insert(position, "share_treated", shares[0])
    results.insert(position + 1, "share_comparison", shares[1])
    return results


def _average_sides(subset: Subset, y: Floats) -> Floats:
    """Return the mean share of the treated and the comparison samples, with shape (2, exposures)."""
    analysis = subset.analysis
    if analysis.cell_counts is not None and not subset.averages_cells:
        y = y / analysis.cell_counts
    pool_totals = [y[rows].sum() for rows in analysis.pools]
    totals = np.empty((2, len(analysis.exposures)))
    counts = np.empty_like(totals)
    for index, exposure in enumerate(analysis.exposures):
        treated = y[exposure.treated]
        is_in_pool = analysis.pool[exposure.treated] == exposure.pool
        totals[:, index] = treated.sum(), pool_totals[exposure.pool] - treated[is_in_pool].sum()
        counts[:, index] = len(treated), analysis.count_comparison_samples(exposure)
    return np.divide(totals, counts, out=np.full_like(totals, np.nan), where=counts > 0)
