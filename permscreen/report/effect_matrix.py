"""The data of the heat map: the targets and responses with the most top hits."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from permscreen.report.tables import drop_categories, format_response_names, get_hit_mask, to_text

MAX_TARGETS = 25
MAX_RESPONSES = 45


class EffectMatrixBuilder:
    """Selects targets and responses from `top_hits`, and collects their effects from batches of the results."""

    def __init__(self, top_hits: pd.DataFrame, format_target_names: Callable[[pd.DataFrame], pd.Series]) -> None:
        self._format_target_names = format_target_names
        target_names = format_target_names(top_hits)
        self._row_names = target_names.value_counts().index[:MAX_TARGETS]
        selected_hits = top_hits[target_names.isin(self._row_names)]
        self._targets = to_text(selected_hits["target"]).unique()
        response_ids = to_text(selected_hits["response"])
        self._response_ids = response_ids.value_counts().index[:MAX_RESPONSES]
        self._symbols = dict(zip(response_ids.tolist(), format_response_names(selected_hits).tolist(), strict=True))
        self._effects = np.full((len(self._row_names), len(self._response_ids)), np.nan)

    def add_rows(self, rows: pd.DataFrame) -> None:
        rows = drop_categories(rows[rows["target"].isin(self._targets) & rows["response"].isin(self._response_ids)])
        row_indices = self._row_names.get_indexer(pd.Index(self._format_target_names(rows)))
        column_indices = self._response_ids.get_indexer(pd.Index(to_text(rows["response"])))
        effects = np.where(get_hit_mask(rows), rows["effect"].to_numpy(float), 0)
        is_shown = (row_indices >= 0) & rows["p_value"].notna().to_numpy()
        self._effects[row_indices[is_shown], column_indices[is_shown]] = effects[is_shown]

    def build_matrix(self) -> pd.DataFrame:
        """Return targets x responses: the effect of a hit, 0 for another tested pair, and NaN for an untested one.

        Rows are in greedy nearest-neighbour order of their signs, and columns in lexicographic order of theirs.
        """
        signs = np.sign(np.nan_to_num(self._effects))
        remaining_rows = np.flatnonzero(signs.any(axis=1)).tolist()
        if not remaining_rows:
            return pd.DataFrame()
        similarity = signs @ signs.T
        row_order = [remaining_rows.pop(0)]
        while remaining_rows:
            row_order.append(remaining_rows.pop(np.argmax(similarity[row_order[-1], remaining_rows])))
        column_order = np.lexsort(np.where(signs == 0, 2, signs)[row_order[::-1]])
        symbols = [self._symbols[response_id] for response_id in self._response_ids]
        return pd.DataFrame(self._effects, self._row_names, symbols).iloc[row_order, column_order]
