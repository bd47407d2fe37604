"""Set-up of a plain table with one row per sample. The rest of the planner does not distinguish it from a screen."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from permscreen.config import Config
from permscreen.design.cells import apply_filters, evaluate_filters, format_excluded_counts, read_by_columns
from permscreen.design.columns import ColumnResolver
from permscreen.design.covariates import AUTO, MAX_INDICATORS, CovariateTerm, select_automatic_terms
from permscreen.design.factors import Mask, count_levels, cross_factors, is_constant_within, split_by_level
from permscreen.design.grouping import find_grouping_columns
from permscreen.design.pairs.requested import RequestedPairs
from permscreen.design.perturbations.comparison import Comparison
from permscreen.design.perturbations.membership import MembershipMatrix
from permscreen.design.reference_genes import ReferenceResponses
from permscreen.design.shared import (
    COUNT_FAMILIES,
    DesignSetup,
    PairGroup,
    SharedDesign,
    read_covariates,
    read_strata_factors,
    resolve_family,
    restrict_comparison,
)
from permscreen.errors import InputError, format_name_list, suggest_names
from permscreen.io.dataset import Dataset
from permscreen.screen.analysis import Floats, Ints
from permscreen.screen.methods.registry import get_method_spec

OTHER_EXPOSURES = "other_exposures"


@dataclass(frozen=True, eq=False)
class TableData:
    """The exposures and responses of a table, each of shape (rows, columns), with NaN for missing values."""

    exposure_names: pd.Index
    response_names: pd.Index
    exposures: Floats
    responses: Floats

    def build_comparison(self) -> Comparison:
        """Compare the rows with a non-zero exposure with all other rows."""
        values = np.nan_to_num(self.exposures)
        return Comparison(
            candidates=MembershipMatrix(self.exposure_names, sparse.csc_array(values)),
            target_guides=MembershipMatrix.create_empty(self.exposure_names),
            is_control=np.zeros(len(self.exposure_names), bool),
            candidate_pools=np.zeros(len(self.exposure_names), np.int64),
            cell_pools=np.zeros(len(values), np.int64),
            description="all other rows",
            is_continuous=((values != 0) & (values != 1)).any(axis=0),
        )

    def group_pairs(self, comparison: Comparison, requested: RequestedPairs) -> list[PairGroup]:
        """Group the pairs by the set of rows in which both the exposure and the response are present."""
        # A negative control is no column of the table. Its index -1 selects the appended complete column.
        exposure_columns = self.exposure_names.get_indexer(comparison.candidates.names)
        exposure_masks, exposure_patterns = _find_patterns(np.column_stack([self.exposures, self.exposures[:, 0] > 0]))
        response_masks, response_patterns = _find_patterns(self.responses)
        x_patterns = exposure_patterns[exposure_columns][np.maximum(requested.exposure_indices, 0)]
        y_patterns = response_patterns[np.maximum(requested.response_indices, 0)]
        pairs_by_mask: dict[bytes, list[Ints]] = {}
        for pairs in split_by_level(cross_factors(x_patterns, y_patterns)):
            usable_rows = exposure_masks[x_patterns[pairs[0]]] & response_masks[y_patterns[pairs[0]]]
            pairs_by_mask.setdefault(usable_rows.tobytes(), []).append(pairs)
        return [
            PairGroup(np.concatenate(pairs), usable_rows=np.frombuffer(mask, bool))
            for mask, pairs in pairs_by_mask.items()
        ]

    def describe_missing_values(self, is_included: Mask) -> list[str]:
        """Return a note with the number of missing values in each column that has any."""
        counts = np.isnan(np.column_stack([self.responses, self.exposures])[is_included]).sum(axis=0)
        column_names = [*self.response_names, *self.exposure_names]
        entries = [f"{name} ({count:,})" for name, count in zip(column_names, counts, strict=True) if count]
        if not entries:
            return []
        return [f"Rows with a missing value are left out of the pairs that need it: {format_name_list(entries, 10)}."]


def set_up_table(config: Config, dataset: Dataset) -> DesignSetup:
    """Resolve everything about a table that does not depend on the requested pairs."""
    table, dataset = _read_table(config, dataset)
    config, dataset = resolve_family(config, dataset, default_to_gaussian=True)
    columns = ColumnResolver(dataset)
    row_count = len(dataset.obs)

    by, by_filters = read_by_columns(config.by, columns)
    filters = [*evaluate_filters(config.cells, columns), *by_filters]
    terms = _read_terms(config, table, columns, np.flatnonzero(apply_filters(row_count, filters)[0]))
    strata_factors = read_strata_factors(config, columns)
    filters += [
        (f"with no value of {term.name!r}", term.find_complete_rows()) for term in terms + (strata_factors or [])
    ]
    if OTHER_EXPOSURES in config.covariates:
        terms.append(CovariateTerm(OTHER_EXPOSURES, values=table.exposures, exposure_names=tuple(table.exposure_names)))
        filters.append((f"with a missing value among the {OTHER_EXPOSURES}", terms[-1].find_complete_rows()))
    is_included, excluded_counts = apply_filters(row_count, filters)
    columns.notes += table.describe_missing_values(is_included)
    if excluded_counts:
        columns.notes.append(f"Rows left out: {format_excluded_counts(excluded_counts)}.")

    shared = SharedDesign(
        comparison=restrict_comparison(table.build_comparison(), is_included),
        terms=terms,
        strata_factors=strata_factors,
        has_counts=config.test.family in COUNT_FAMILIES,
    )
    return DesignSetup(
        config=config,
        columns=columns,
        shared=shared,
        reference=ReferenceResponses(dataset),
        is_included=is_included,
        excluded_counts=excluded_counts,
        by=by,
        group_pairs=table.group_pairs,
    )


def _read_table(config: Config, dataset: Dataset) -> tuple[TableData, Dataset]:
    """Return the selected columns, and the dataset with the selected responses."""
    columns = ColumnResolver(dataset)
    exposure_names = _match_columns(config.exposures, "exposures", columns)
    response_names = _match_columns(config.responses, "responses", columns)
    if len(shared_names := exposure_names.intersection(response_names)):
        raise InputError(
            f"`exposures` and `responses` both include {format_name_list(shared_names, 5)}. Remove it from one."
        )
    dataset = dataset.with_column_responses(list(response_names))
    exposures = np.column_stack([columns.get_numeric(name, dataset.name) for name in exposure_names])
    responses = np.column_stack([columns.get_numeric(name, dataset.name) for name in response_names])
    if np.isinf(exposures).any():
        row, column = np.argwhere(np.isinf(exposures))[0]
        raise InputError(
            f"{dataset.name}, line {columns.obs.index[row]}: exposure column {exposure_names[column]!r} is infinite. "
            "Replace the value with a finite number or leave it empty."
        )
    return TableData(exposure_names, response_names, exposures, responses), dataset


def _match_columns(patterns: list[str], key: str, columns: ColumnResolver) -> pd.Index:
    matched_names: list[str] = []
    for pattern in patterns:
        if not (matches := columns.match_names(pattern)):
            suggestion = suggest_names(pattern, columns.obs.columns)
            raise InputError(f"{key}: {pattern!r} matches no column of {columns.dataset.name}. {suggestion}")
        matched_names += matches
    return pd.Index(matched_names, dtype=str).unique()


def _read_terms(config: Config, table: TableData, columns: ColumnResolver, rows: Ints) -> list[CovariateTerm]:
    texts = [text for text in config.covariates if text != OTHER_EXPOSURES]
    automatic_texts = select_automatic_terms(columns, rows) if AUTO in texts else []
    terms = read_covariates(config, texts, automatic_texts, columns, rows)
    terms = [term for term in terms if not term.is_automatic or term.sources.isdisjoint(table.exposure_names)]
    if AUTO in texts:
        terms += _select_text_factors(table, columns, rows, terms)
    if config.test.learner is not None or get_method_spec(config.test.method).is_improvement_test:
        return terms  # The learner decides which functions of the covariates are fitted.
    return [
        replace(term, is_spline=True) if term.levels is None and term.name in columns.obs.columns else term
        for term in terms
    ]


def _select_text_factors(
    table: TableData, columns: ColumnResolver, rows: Ints, terms: list[CovariateTerm]
) -> list[CovariateTerm]:
    """Return the non-numeric columns that group the rows, except those that determine an exposure."""
    ignored = {*table.exposure_names, *table.response_names, *columns.obs.select_dtypes("number")}
    ignored |= {source for term in terms for source in term.sources}
    exposures = np.nan_to_num(table.exposures[rows])
    varying = np.flatnonzero(np.ptp(exposures, axis=0) > 0).tolist()
    factors = []
    for column in find_grouping_columns(columns, rows, ignored):
        determined = [index for index in varying if is_constant_within(column.levels, exposures[:, index])]
        if determined:
            columns.notes.append(
                f"`covariates: auto` does not use {column.name!r}, because it determines the exposure "
                f"{table.exposure_names[determined[0]]!r}. If its levels are the units that were treated, "
                "average the rows within each level."
            )
        elif count_levels(column.levels) <= MAX_INDICATORS:
            factors.append(column.to_term(rows, len(columns.obs)))
    return factors


def _find_patterns(values: Floats) -> tuple[Mask, Ints]:
    """Return the distinct masks of non-missing rows, shape (patterns, rows), and the pattern of each column."""
    return np.unique(~np.isnan(values.T), axis=0, return_inverse=True)
