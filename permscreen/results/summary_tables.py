"""The columns and tables that describe hits and significant targets: guides, similarity and responders."""

from typing import Any

import numpy as np
import pandas as pd

from permscreen.design.plan import Plan
from permscreen.execution.partition import iter_slices
from permscreen.execution.summaries import Summaries, find_targets_with_guides
from permscreen.results.tables import attach_labels
from permscreen.screen.analysis import Floats, Ints

MAX_SIMILAR_TARGETS = 200
"""A pair is listed if either target is among this many with the largest absolute correlation with the other."""


def get_agreement_columns(plan: Plan, summaries: Summaries, hit_rows: Ints) -> dict[str, Any]:
    """Return the guide columns of the hits table, or none if no guides are known."""
    if not summaries.has_guides.any():
        return {}
    agreement = summaries.get_agreement(plan, hit_rows)
    return {
        "n_guides": pd.Series(agreement.guide_counts, dtype="Int64").array,
        "n_guides_concordant": pd.Series(agreement.concordant_counts, dtype="Int64").array,
        "p_without_top_guide": agreement.p_without_top_guide,
        "single_guide": agreement.is_single_guide,
    }


def list_omitted_summary_tables(plan: Plan) -> set[str]:
    """Return the tables that `build_summary_tables` leaves out for `plan`."""
    names = set() if find_targets_with_guides(plan).any() else {"guides"}
    if not plan.multiple_testing.is_target_tested.any():
        names |= {"target_similarity", "responders"}
    return names


def build_summary_tables(plan: Plan, summaries: Summaries, effect_name: str) -> dict[str, pd.DataFrame]:
    """Return `guides` if guides are known, and `target_similarity` and `responders` if targets are tested."""
    has_target_test = plan.multiple_testing.is_target_tested.any()
    if not (has_target_test or summaries.has_guides.any()):
        return {}
    first_pairs = _find_first_pairs(plan)
    keys = [name for name in ("target", "guide", *plan.config.by) if name in plan.pairs.labels]
    labels = plan.pairs.labels[keys].iloc[first_pairs.clip(min=0)].reset_index(drop=True)
    tables = {}
    if summaries.has_guides.any():
        targets = np.flatnonzero(summaries.has_guides & (first_pairs >= 0))
        targets = targets[np.argsort(first_pairs[targets])]
        tables["guides"] = _build_guides_table(plan, summaries, labels, targets, effect_name)
    if has_target_test:
        tables["target_similarity"] = _build_similarity_table(plan, summaries, labels)
        tables["responders"] = _build_responders_table(plan, summaries, labels)
    return tables


def _find_first_pairs(plan: Plan) -> Ints:
    """Return the first main pair of each target, or -1."""
    pairs = plan.pairs
    first_pairs = np.full(plan.multiple_testing.first_targets[-1], len(pairs))
    for rows in iter_slices(pairs.main_rows.stop):
        has_target = (pairs.subset_index[pairs.main_rows][rows] >= 0) & (
            pairs.exposure_index[pairs.main_rows][rows] >= 0
        )
        indices = rows.start + np.flatnonzero(has_target)
        np.minimum.at(first_pairs, plan.multiple_testing.get_targets(pairs, indices), indices)
    return np.where(first_pairs < len(pairs), first_pairs, -1)


def _build_guides_table(
    plan: Plan, summaries: Summaries, target_labels: pd.DataFrame, targets: Ints, effect_name: str
) -> pd.DataFrame:
    exposures = [exposure for subset in plan.subsets for exposure in subset.analysis.exposures]
    guides = np.array(
        [guide for target in targets for guide in range(*summaries.first_guides[target : target + 2])], int
    )
    labels = target_labels.iloc[np.repeat(targets, np.diff(summaries.first_guides)[targets])]
    labels = labels.drop(columns="guide", errors="ignore").reset_index(drop=True)
    guide_names = [name for target in targets for name in exposures[target].guide_names]
    labels.insert(1, "guide", pd.Series(guide_names, dtype="category"))
    columns: dict[str, Any] = {
        "n_cells": np.array([len(samples) for target in targets for samples in exposures[target].guides], int),
        f"own_gene_{effect_name}": summaries.guide_effects[guides],
        "efficacy": summaries.guide_efficacies[guides],
        "responder_fraction": summaries.guide_responder_fractions[guides],
    }
    table = attach_labels(labels, columns, "guides")
    if not labels.duplicated().any():
        return table
    # A target whose pairs are split among analyses gets the first value that any of them has.
    keys = list(table.columns[: labels.shape[1]])
    return table.groupby(keys, sort=False, observed=True, dropna=False, as_index=False).first()


def _select_listed_pairs(correlations: Floats) -> tuple[Ints, ...]:
    is_listed = ~np.isnan(correlations)
    if len(correlations) > MAX_SIMILAR_TARGETS + 1:
        sizes = np.nan_to_num(np.abs(correlations))
        thresholds = np.partition(sizes, -MAX_SIMILAR_TARGETS - 1, axis=1)[:, -MAX_SIMILAR_TARGETS - 1]
        is_listed &= sizes >= np.minimum.outer(thresholds, thresholds)
    return np.nonzero(np.triu(is_listed, 1))


def _build_similarity_table(plan: Plan, summaries: Summaries, target_labels: pd.DataFrame) -> pd.DataFrame:
    first_targets: list[Ints] = [np.empty(0, np.intp)]
    second_targets: list[Ints] = [np.empty(0, np.intp)]
    values = [np.empty(0)]
    for targets, correlations in summaries.similarities:
        rows, columns = _select_listed_pairs(correlations)
        first_targets.append(targets[rows])
        second_targets.append(targets[columns])
        values.append(correlations[rows, columns])
    order = np.argsort(-np.concatenate(values), kind="stable")
    first = target_labels.iloc[np.concatenate(first_targets)[order]]
    second = target_labels.iloc[np.concatenate(second_targets)[order]]
    labels = {}
    for name in ("target", "guide") if "guide" in target_labels else ("target",):
        labels[f"{name}_a"] = first[name].array
        labels[f"{name}_b"] = second[name].array
    labels |= {name: first[name].array for name in plan.config.by}
    return attach_labels(pd.DataFrame(labels), {"correlation": np.concatenate(values)[order]}, "target_similarity")


def _build_responders_table(plan: Plan, summaries: Summaries, target_labels: pd.DataFrame) -> pd.DataFrame:
    parts = summaries.cell_scores
    targets = np.repeat(np.array([part.target for part in parts], np.intp), [len(part.cells) for part in parts])
    cells = np.concatenate([np.empty(0, np.intp), *(part.cells for part in parts)])
    labels = target_labels.iloc[targets].reset_index(drop=True)
    labels.insert(0, "cell_barcode", plan.dataset.obs.index[cells].astype(str).array)
    scores = np.concatenate([np.empty(0), *(part.scores for part in parts)])
    return attach_labels(labels, {"responder_score": scores}, "responders")
