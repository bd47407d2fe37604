"""Detection of batches by content: columns over which the targets or the control guides are distributed unevenly."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import bdtrc, chdtrc

from permscreen.design.covariates import KEY, MAX_INDICATORS
from permscreen.design.factors import Mask, count_levels, cross_factors, is_constant_within
from permscreen.design.grouping import ExpressionProbe, GroupingColumn, are_labels_nested
from permscreen.design.perturbations.comparison import Comparison
from permscreen.errors import InputError
from permscreen.screen.analysis import Floats, Ints

IMBALANCE_LEVEL = 0.002
"""Significance level of the tests for any imbalance among the targets, and among the control guides."""
TARGET_LEVEL = 0.05
WEAK_TARGET_LEVEL = 0.25
"""Most targets are uneven if over half have p < `TARGET_LEVEL`, or significantly many and over half have p < this."""
WEAK_MAJORITY_LEVEL = 0.005


class ColumnRole(Enum):
    IRRELEVANT = auto()
    BATCH = auto()
    POSSIBLE_EFFECT = auto()


class DetectedBatches(NamedTuple):
    batches: list[GroupingColumn]
    possible_effects: list[str]
    """The names of columns that are uneven but are not adjusted for, because the treatment may cause them."""


class _Imbalance(NamedTuple):
    """Pearson statistics with their null moments, each of shape (groups,)."""

    statistics: Floats
    means: Floats
    variances: Floats

    def compute_p_values(self) -> Floats:
        """Return p-values from scaled chi-squared distributions with the null moments (Satterthwaite)."""
        has_variance = self.means > 0
        scales = self.variances[has_variance] / (2 * self.means[has_variance])
        p_values = np.ones(len(self.means))
        p_values[has_variance] = chdtrc(self.means[has_variance] / scales, self.statistics[has_variance] / scales)
        return p_values

    def is_significant(self) -> bool:
        """Return whether the groups are uneven in sum, or one is after a Bonferroni correction."""
        total = _Imbalance(*(values.sum(keepdims=True) for values in self))
        smallest = self.compute_p_values().min(initial=1) * max(len(self.means), 1)
        return bool(min(total.compute_p_values()[0], smallest) < IMBALANCE_LEVEL / 2)


@dataclass(frozen=True, eq=False)
class Allocation:
    """The assignment of the units of treatment (cells or samples) to targets and controls."""

    units: Ints
    """Indices into the analysed cells, one per unit."""
    targets: sparse.csr_array
    """Shape (targets, units), with entries 0 and 1."""
    control_guides: sparse.csr_array
    """Shape (control guides, units). Where guides are unknown, the rows are control labels."""
    is_comparison: Mask
    """Shape (units,)."""
    treatments: Ints
    guides: Ints
    """Shape (cells,), like `treatments`: a code for each cell's set of guides, and of targets."""


def build_allocation(comparison: Comparison, cells: Ints, units: Ints, treatments: Ints, guides: Ints) -> Allocation:
    rows = cells[units]
    candidates = comparison.candidates
    membership = sparse.csr_array(
        (np.ones(candidates.matrix.nnz), candidates.matrix.indices, candidates.matrix.indptr),
        candidates.matrix.shape[::-1],
    )
    is_target = np.arange(len(candidates)) < comparison.target_count
    is_control = comparison.is_control & (candidates.sizes > 0)
    is_control_guide = is_control & ~is_target
    return Allocation(
        units=units,
        targets=membership[is_target & ~comparison.is_control & (candidates.sizes > 0)][:, rows],
        control_guides=membership[is_control_guide if is_control_guide.sum() > 1 else is_control & is_target][:, rows],
        is_comparison=comparison.cell_pools[rows] >= 0,
        treatments=treatments,
        guides=guides,
    )


def detect_batches(
    columns: list[GroupingColumn],
    allocation: Allocation,
    strata: Ints,
    probe: ExpressionProbe,
    notes: list[str],
) -> DetectedBatches:
    """Classify `columns`, each given `strata` and the batches found before it.

    Parameters
    ----------
    strata
        Shape (cells,): the crossed factors that are already adjusted for.
    notes
        One message is appended for each column that is a batch or a possible effect.
    """
    detected = DetectedBatches([], [])
    # A fine column goes first, so that the coarser ones that it determines are not added.
    for column in sorted(columns, key=lambda column: (not column.is_technical_name, -count_levels(column.levels))):
        if is_constant_within(strata, column.levels) or count_levels(column.levels) > MAX_INDICATORS:
            continue
        role, reason = _classify_column(column, allocation, strata, probe)
        if role is ColumnRole.BATCH:
            detected.batches.append(column)
            strata = cross_factors(strata, column.levels)
            notes.append(
                f"`{KEY}: auto` adjusts for {column.name!r}, because {reason}. "
                f"If it is an effect of the treatment, list the other covariates under `{KEY}` instead of `auto`."
            )
        elif role is ColumnRole.POSSIBLE_EFFECT:
            detected.possible_effects.append(column.name)
            notes.append(
                f"`{KEY}: auto` does not adjust for {column.name!r}, although {reason}: it may be an effect of the "
                f"treatment. Keep `auto` to include changes in {column.name!r} among the effects, or write "
                f"`{KEY}: [auto, factor({column.name})]` to compare cells within its levels."
            )
    return detected


def _classify_column(
    column: GroupingColumn, allocation: Allocation, strata: Ints, probe: ExpressionProbe
) -> tuple[ColumnRole, str]:
    """Return the role of `column` and the reason for it."""
    levels = column.levels[allocation.units]
    unit_strata = cross_factors(strata[allocation.units])
    is_comparison = allocation.is_comparison
    if are_labels_nested(allocation.treatments, column.levels):
        return ColumnRole.IRRELEVANT, ""
    groups = allocation.targets
    if not is_comparison.all():
        if not np.isin(levels[~is_comparison], levels[is_comparison]).any():
            # It separates treated from comparison cells: a description of the labels, or a fully confounded batch.
            is_batch = column.is_technical_name and probe.varies_between(column.levels, strata)
            return ColumnRole.BATCH if is_batch else ColumnRole.IRRELEVANT, "it separates treated from control cells"
        groups = sparse.vstack([groups, sparse.csr_array(is_comparison[None, :].astype(np.float64))], "csr")

    if _test_imbalance(allocation.control_guides, levels, unit_strata, is_comparison).is_significant():
        is_widespread = True
        may_be_outcome = False
        reason = "the control guides are distributed unevenly over it"
    elif _test_imbalance(groups, levels, unit_strata, np.ones(len(levels), bool)).is_significant():
        p_values = _test_imbalance(allocation.targets, levels, unit_strata, is_comparison).compute_p_values()
        is_widespread = _are_most_uneven(p_values)
        may_be_outcome = column.is_outcome_name
        reason = f"{'most' if is_widespread else 'a few'} targets are distributed unevenly over it"
    else:
        return ColumnRole.IRRELEVANT, ""
    if column.is_technical_name:
        return ColumnRole.BATCH, reason
    if may_be_outcome or not is_widespread:
        return ColumnRole.POSSIBLE_EFFECT, reason
    parents = cross_factors(strata, allocation.guides)
    if not probe.varies_between(column.levels, strata if is_constant_within(parents, column.levels) else parents):
        return ColumnRole.IRRELEVANT, ""
    if np.ptp(levels[is_comparison]) > 0:
        return ColumnRole.BATCH, reason
    if is_constant_within(allocation.treatments, column.levels):
        return ColumnRole.POSSIBLE_EFFECT, reason
    raise InputError(
        f"{KEY}: all comparison cells have the same value of {column.name!r}, treated cells have others too, and "
        f"expression differs between its values. If it is a batch, write `{KEY}: [auto, factor({column.name})]`. "
        f"If it is an effect of the treatment, replace `auto` by a list, such as `{KEY}: [log(library_size)]`."
    )


def _are_most_uneven(p_values: Floats) -> bool:
    weak_count = np.count_nonzero(p_values < WEAK_TARGET_LEVEL)
    has_excess_targets = bdtrc(weak_count - 1, len(p_values), WEAK_TARGET_LEVEL) < WEAK_MAJORITY_LEVEL
    uneven_count = weak_count if has_excess_targets else np.count_nonzero(p_values < TARGET_LEVEL)
    return bool(2 * uneven_count > len(p_values))


def _test_imbalance(groups: sparse.csr_array, levels: Ints, strata: Ints, is_reference: Mask) -> _Imbalance:
    """Compare each group's counts over `levels` with those expected from the reference units of the same strata.

    Parameters
    ----------
    groups
        Shape (groups, units). A group lies inside the reference units or outside them.
    levels, strata, is_reference
        Shape (units,).
    """
    reference_sizes = np.bincount(strata, is_reference)
    unit_strata = _build_indicators(strata, reference_sizes[strata] > 0)
    unit_levels = _build_indicators(levels, reference_sizes[strata] > 0)
    inverse_sizes = 1 / np.maximum(reference_sizes, 1)
    reference_fractions = (unit_strata.T @ _build_indicators(levels, is_reference)) * inverse_sizes[:, None]
    fractions = ((unit_strata.T @ unit_levels) / np.bincount(strata)[:, None]).tocsr()

    sizes = groups @ unit_strata
    deviations = (groups @ unit_levels - sizes @ reference_fractions).toarray()
    # Two-sample variance n(1 + n/m) for a group outside the m reference units, and n(1 - n/m) inside them.
    signs = np.where(groups @ is_reference.astype(np.float64) > 0, -1.0, 1.0)
    weights = (sizes + sizes.power(2) * inverse_sizes * signs[:, None]).tocsr()
    scales = np.maximum((weights @ fractions).toarray(), 0)
    variances = np.maximum(scales - (weights @ fractions.power(2)).toarray(), 0)
    # Adding 1 damps levels with a tiny expected count, where the chi-squared approximation fails.
    denominators = scales + 1
    means = (variances / denominators).sum(axis=1)
    return _Imbalance(
        statistics=(deviations**2 / denominators).sum(axis=1),
        means=means,
        variances=((2 * scales + 1) * variances / denominators**2).sum(axis=1),
    )


def _build_indicators(levels: Ints, is_included: Mask) -> sparse.csr_array:
    """Return indicators of shape (units, levels), with zero rows where `is_included` is false."""
    return sparse.csr_array((is_included.astype(np.float64), levels, np.arange(len(levels) + 1)))
