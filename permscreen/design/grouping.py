"""Columns that group the cells, and the check that the treatment was not given to whole groups."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import fdtri

from permscreen.design import names
from permscreen.design.columns import ColumnResolver
from permscreen.design.covariates import CovariateTerm, encode_factor, may_enumerate_groups
from permscreen.design.factors import count_levels, cross_factors, is_constant_within, sum_by_level
from permscreen.design.perturbations.membership import MembershipMatrix
from permscreen.design.reference_genes import ReferenceResponses
from permscreen.errors import InputError
from permscreen.screen.analysis import Floats, Ints

UNIT_KEY = "perturbations.unit"
MIN_NESTED_FRACTION = 0.9
"""Labels are nested in a column if this fraction of the cells has the most frequent label of their level."""
QUANTILES = np.array([0.5, 0.85])
"""The quantiles of the F statistics over genes that are compared with the null. The second detects fewer genes."""
UPPER_QUANTILE_MARGIN = 1.5
MIN_VARIANCE_RATIO = 1.1
VARIANCE_RATIO_DEVIATIONS = 4
MAX_INDEPENDENT_RESPONSES = 25
"""Genes are correlated, so the standard error of a median over genes assumes at most this many independent ones."""

# Names only decide cases that the content leaves open.
OUTCOME_PATTERN = re.compile(
    r"cluster|leiden|louvain|snn|cell.?(type|state|cycle)|phase|annot|lineage|mixscape|respon|predict|\bstate|class",
    re.I,
)
GUIDE_PATTERN = re.compile(r"guide|grna|spacer|feature.?call", re.I)
MEASUREMENT_PATTERN = re.compile(r"^(n|num)[_. ]|^n[A-Z]|(?i:count|umi|reads|\bmoi\b)")


@dataclass(frozen=True, eq=False)
class GroupingColumn:
    name: str
    levels: Ints
    """The level of each analysed cell, with a level of its own for missing values."""
    may_be_factor: bool
    """False for numbers that are more likely measurements than the identifiers of groups."""

    @property
    def is_outcome_name(self) -> bool:
        """Whether the name suggests a cell type or another result of the expression data."""
        return bool(OUTCOME_PATTERN.search(self.name))

    @property
    def is_technical_name(self) -> bool:
        """Whether the name suggests a batch or a sample, which no treatment can change."""
        is_known = names.is_sample_column_name(self.name) or names.is_group_column_name(self.name)
        return is_known and not self.is_outcome_name

    def to_term(self, cells: Ints, row_count: int) -> CovariateTerm:
        """Return the column as an automatic factor over all rows of the data, given the analysed `cells`."""
        levels = np.full(row_count, -1)
        levels[cells] = self.levels
        return CovariateTerm(self.name, levels=levels, is_automatic=True, sources=frozenset([self.name]))


def encode_memberships(sets: MembershipMatrix) -> Ints:
    """Return a code for each row that is equal for rows in the same sets, and 0 for rows in none."""
    keys = pd.util.hash_array(pd.util.hash_array(np.arange(len(sets))) + np.uint64(1))
    sums = np.zeros(sets.matrix.shape[0], np.uint64)
    np.add.at(sums, sets.matrix.indices, np.repeat(keys, sets.sizes))
    return pd.factorize(np.r_[np.uint64(0), sums])[0][1:]


def find_grouping_columns(columns: ColumnResolver, cells: Ints, ignored: Collection[str]) -> list[GroupingColumn]:
    """Return the columns, except `ignored`, that split `cells` into two or more groups of two or more on average."""
    grouping_columns = []
    for name in columns.obs.columns.difference(list(ignored), sort=False):
        values = columns.obs[name].iloc[cells]
        may_be_factor = True
        if pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values):
            numbers = values.to_numpy(np.float64, na_value=np.nan)
            numbers = numbers[np.isfinite(numbers)]
            is_integer = len(numbers) and (numbers == np.round(numbers)).all()
            if not (is_integer and not MEASUREMENT_PATTERN.search(str(name))) and not names.is_sample_column_name(name):
                continue
            may_be_factor = bool(is_integer) and (
                names.is_group_column_name(name) or may_enumerate_groups(pd.unique(numbers))
            )
        elif pd.api.types.is_object_dtype(values):
            values = values.astype(str)
        if 2 * values.nunique() < len(cells):
            levels = cross_factors(encode_factor(values))
            if count_levels(levels) > 1:
                grouping_columns.append(GroupingColumn(str(name), levels, may_be_factor))
    return grouping_columns


@dataclass(frozen=True, eq=False)
class ExpressionProbe:
    """Tests whether the reference responses vary between groups of the analysed cells."""

    reference: ReferenceResponses
    cells: Ints
    library_size: Floats | None
    """Over all rows of the data; None unless the responses are counts."""

    def varies_between(self, levels: Ints, parents: Ints) -> bool:
        """Return whether the F statistics of `levels` within `parents`, both of shape (cells,), exceed chance."""
        groups = cross_factors(parents, levels)
        parents = cross_factors(parents)
        between_df = count_levels(groups) - count_levels(parents)
        within_df = len(groups) - count_levels(groups)
        if between_df < 1 or within_df < 1:
            return False
        weights = np.ones(len(groups)) if self.library_size is None else self.library_size[self.cells]
        group_weights = sum_by_level(weights, groups)
        parent_weights = sum_by_level(weights, parents)
        statistics: list[float] = []
        for index in self.reference.indices.tolist():
            values = self.reference.columns[index].take(self.cells)
            group_squares = np.sum(sum_by_level(values, groups) ** 2 / group_weights)
            between = group_squares - np.sum(sum_by_level(values, parents) ** 2 / parent_weights)
            within = np.sum(values**2 / weights) - group_squares
            if within > 0:  # False for a constant response, and for one with missing values.
                statistics.append((between / between_df) / (within / within_df))
        if not statistics:
            return False
        median_ratio, upper_ratio = np.quantile(statistics, QUANTILES) / fdtri(between_df, within_df, QUANTILES)
        standard_error = np.sqrt(np.pi / (between_df * min(len(statistics), MAX_INDEPENDENT_RESPONSES)))
        threshold = max(MIN_VARIANCE_RATIO, np.exp(VARIANCE_RATIO_DEVIATIONS * standard_error))
        return bool(median_ratio > threshold or upper_ratio > UPPER_QUANTILE_MARGIN * threshold)


def validate_cell_level_treatment(
    grouping_columns: list[GroupingColumn], treatments: Ints, guides: Ints, probe: ExpressionProbe
) -> None:
    """Raise an InputError if the treatment appears to have been given to whole samples, whose cells are dependent.

    A column that the labels are nested in is a sample if its name says so, or if expression varies between its levels
    among cells with the same guides.

    Parameters
    ----------
    treatments, guides
        Shape (cells,): a code for each cell's set of targets (0 for none), and for its set of guides or labels.
    """
    # Wells are reported before their plates.
    ordered = sorted(grouping_columns, key=lambda column: bool(names.split_words(column.name) & names.HANDLING_WORDS))
    is_nested = {column.name: are_labels_nested(treatments, column.levels) for column in ordered}
    crossing = [column for column in ordered if not is_nested[column.name] and column.may_be_factor]
    plates = [column for column in grouping_columns if names.split_words(column.name) & {"plate", "batch"}]
    for column in ordered:
        if is_nested[column.name]:
            if _is_sample(column, column.levels, guides, crossing, probe):
                raise _make_unit_error([column.name])
            continue
        # Wells are often named A1, A2, ... on every plate.
        for plate in plates:
            if plate is not column and (column.may_be_factor or names.is_sample_column_name(column.name)):
                levels = cross_factors(plate.levels, column.levels)
                parents = cross_factors(guides, plate.levels)
                if are_labels_nested(treatments, levels) and _is_sample(column, levels, parents, [], probe):
                    raise _make_unit_error([plate.name, column.name])


def _is_sample(
    column: GroupingColumn, levels: Ints, parents: Ints, crossing: list[GroupingColumn], probe: ExpressionProbe
) -> bool:
    if names.is_sample_column_name(column.name):
        return True
    if column.is_outcome_name or GUIDE_PATTERN.search(column.name):
        return False
    # A column that only joins the label to another column, such as a batch, names no sample of its own.
    is_concatenation = any(is_constant_within(cross_factors(parents, other.levels), levels) for other in crossing)
    return (column.is_technical_name or not is_concatenation) and probe.varies_between(levels, parents)


def _make_unit_error(unit: list[str]) -> InputError:
    value = unit[0] if len(unit) == 1 else f"[{', '.join(unit)}]"
    return InputError(
        f"The cells of each {' and '.join(map(repr, unit))} share one label. If the treatment was given to whole "
        "samples, their cells are not independent, and testing them as if they were gives false hits: set "
        f"`{UNIT_KEY}: {value}`. If each cell was perturbed on its own, set `{UNIT_KEY}: cell`, and if the column "
        "names guides, `perturbations.guide_column` too."
    )


def are_labels_nested(treatments: Ints, levels: Ints) -> bool:
    """Return whether nearly all cells of each level have one label, and the levels differ in it."""
    if levels.max() == 0 or levels.max() >= len(levels) / 2:
        return False
    combinations = cross_factors(levels, treatments)
    # The second term breaks ties: at high MOI, every cell may have a label of its own.
    ranks = np.bincount(combinations)[combinations] * len(combinations) + combinations
    top_ranks = np.zeros(count_levels(levels), ranks.dtype)
    np.maximum.at(top_ranks, levels, ranks)
    has_modal_label = ranks == top_ranks[levels]
    # Controls and treated cells are judged separately, or a pooled screen of nearly all controls would qualify.
    sides = [side for side in (treatments == 0, treatments > 0) if side.any()]
    if any(has_modal_label[side].mean() < MIN_NESTED_FRACTION for side in sides):
        return False
    return bool(np.ptp(treatments[has_modal_label]) > 0)
