"""The target-level data of the report: the ranking, the similarity matrix, the guides and the responder scores."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from permscreen.report.tables import ResultTables, drop_categories, get_hit_mask

MAX_MATRIX_TARGETS = 120
MAX_MATRIX_TARGETS_PER_CLUSTER = 12
"""Applies only if there are more than MAX_MATRIX_TARGETS significant targets."""
MIN_TESTED_FRACTION = 0.5
"""The target test leads the page if it covers this fraction of the targets. In a cis screen it covers few."""
MIN_SCORE = -4
SCORE_BIN_WIDTH = 0.5
SCORE_BIN_COUNT = 68
"""The first and the last bin also count the scores beyond them."""


@dataclass(frozen=True, eq=False)
class TargetSummary:
    """Each frame is empty if the run lacks its table. `name` is the value of `ResultTables.format_target_names`."""

    rows: pd.DataFrame
    """The `targets` table with `name`, significant ones first, then by impact if `leads_page`, then by hits."""
    guides: pd.DataFrame
    """The `guides` table with the `name` of each guide's target, in the order of `rows`."""
    score_counts: pd.Series
    """The histogram of responder scores of each `name`, as space-separated counts."""
    similarity: pd.DataFrame
    """Correlations, by `name` on both axes, with the targets of a cluster adjacent."""
    leads_page: bool
    """Whether the target test covers enough targets to be the page's headline."""

    @property
    def tested_rows(self) -> pd.DataFrame:
        return self.rows.dropna(subset="p_value") if "p_value" in self.rows else self.rows.iloc[:0]

    @property
    def significant_count(self) -> int:
        return int(self.rows["significant"].sum()) if "significant" in self.rows else 0


def load_target_summary(tables: ResultTables) -> TargetSummary:
    """Read the target-level tables that the run has."""
    rows = _read_named_table(tables, "targets", tables.target_columns)
    if "significant" in rows:
        rows["significant"] = get_hit_mask(rows)
    tested_count = rows["p_value"].count() if "p_value" in rows else 0
    leads_page = bool(tested_count >= max(2, MIN_TESTED_FRACTION * len(rows)))
    ranking_columns = ("significant", "impact", "n_hits") if leads_page else ("significant", "n_hits")
    rows = rows.sort_values([name for name in ranking_columns if name in rows], ascending=False, kind="stable")
    guides = _read_named_table(tables, "guides", ["target", *tables.by])
    target_ranks = pd.Index(rows["name"].unique()).get_indexer(pd.Index(guides["name"]))
    guides = guides.iloc[np.argsort(target_ranks, kind="stable")]
    return TargetSummary(rows, guides, _count_responder_scores(tables), _read_similarity(tables, rows), leads_page)


def _read_named_table(tables: ResultTables, name: str, key_columns: list[str]) -> pd.DataFrame:
    if not tables.has_table(name):
        return pd.DataFrame({"name": pd.Series(dtype="str")})
    rows = pd.concat(map(drop_categories, tables.read_batches(name)), ignore_index=True)
    rows = rows.rename(columns={f"own_gene_{tables.effect}": "own_gene_effect"})
    return rows.assign(name=tables.format_target_names(rows.filter(key_columns)))


def _count_responder_scores(tables: ResultTables) -> pd.Series:
    if not tables.has_table("responders"):
        return pd.Series(dtype="str")
    histograms: dict[str, np.ndarray] = {}
    for rows in tables.read_batches("responders", [*tables.target_columns, "responder_score"]):
        rows = rows.dropna(subset="responder_score")
        groups = tables.group_by_target(rows)
        names = tables.format_target_names(groups.head(1))
        bins = ((rows["responder_score"].to_numpy(float) - MIN_SCORE) / SCORE_BIN_WIDTH).clip(0, SCORE_BIN_COUNT - 1)
        indices = groups.ngroup().to_numpy() * SCORE_BIN_COUNT + bins.astype(np.intp)
        counts = np.bincount(indices, minlength=len(names) * SCORE_BIN_COUNT).reshape(-1, SCORE_BIN_COUNT)
        for name, target_counts in zip(names, counts, strict=True):
            histograms[name] = histograms.get(name, 0) + target_counts
    texts = {name: " ".join(map(str, np.trim_zeros(counts, "b").tolist())) for name, counts in histograms.items()}
    return pd.Series(texts, dtype="str")


def _read_similarity(tables: ResultTables, targets: pd.DataFrame) -> pd.DataFrame:
    if "cluster" not in targets or not tables.has_table("target_similarity"):
        return pd.DataFrame()
    clustered = targets.dropna(subset="cluster").sort_values("cluster", kind="stable").drop_duplicates("name")
    if len(clustered) > MAX_MATRIX_TARGETS:
        clustered = clustered.groupby("cluster").head(MAX_MATRIX_TARGETS_PER_CLUSTER).head(MAX_MATRIX_TARGETS)
    names = pd.Index(clustered["name"])
    matrix = np.full((len(names), len(names)), np.nan)
    for rows in tables.read_batches("target_similarity"):
        rows = rows[rows["target_a"].isin(clustered["target"]) & rows["target_b"].isin(clustered["target"])]
        ends = (rows.rename(columns={f"target_{end}": "target", f"guide_{end}": "guide"}) for end in "ab")
        first, second = (names.get_indexer(pd.Index(tables.format_target_names(end))) for end in ends)
        is_shown = (first >= 0) & (second >= 0)
        matrix[first[is_shown], second[is_shown]] = rows["correlation"].to_numpy(float)[is_shown]
    if np.isnan(matrix).all():
        return pd.DataFrame()
    matrix = np.fmax(matrix, matrix.T)
    np.fill_diagonal(matrix, 1)
    return pd.DataFrame(matrix, names, names)
