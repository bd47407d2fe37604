"""Adjustment for the other guides in a cell, where cells carry several.

Targets that need covariates of their own are tested in separate analyses of the same cells. The partition of the
targets into analyses depends only on the data, not on the requested pairs.
"""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy import sparse
from scipy.special import pdtrc

from permscreen.design.columns import ColumnResolver
from permscreen.design.covariates import KEY, CovariateTerm
from permscreen.design.factors import Mask, count_levels, cross_factors, split_by_level
from permscreen.design.pairs.requested import RequestedPairs
from permscreen.design.perturbations.comparison import Comparison
from permscreen.design.shared import PairGroup
from permscreen.errors import format_name_list
from permscreen.screen.analysis import Floats, Ints
from permscreen.screen.models.sample_order import center_within_groups

MAX_TARGET_FRACTION = 0.005
"""The total guide count is a covariate only if the median target is at most this fraction of it."""
MIN_DISPERSION_RATIO = 1.03
DISPERSION_DEVIATIONS = 4
FOLD_COUNT = 8
"""In a small library, each of this many sets of targets is adjusted for the count of the guides outside the set."""
MIN_STANDARDIZED_EXCESS = 0.5
"""Shared cells beyond chance, over the root of the target's cell count. Fewer bias its statistic by under about 1."""
MIN_EXCESS_CELLS = 3
FAMILYWISE_LEVEL = 0.01
MIN_DISCORDANT_CELLS = 10
"""Two targets that differ in fewer cells cannot be separated, and are not adjusted for each other."""
MAX_PARTNERS = 16
"""Maximum number of overlapping targets among the covariates of one analysis."""
TARGET_BLOCK_SIZE = 256


@dataclass(frozen=True, eq=False)
class GuideCountAdjustment:
    term_texts: list[str]
    """Covariates of all analyses."""
    total_counts: Floats | None = None
    """If set, the guide count of each row, from which each analysis subtracts the guides of its own targets."""


def plan_guide_count(
    comparison: Comparison, columns: ColumnResolver, cells: Ints, strata: Ints
) -> GuideCountAdjustment:
    """Choose how a high-MOI screen is adjusted for the number of guides per cell.

    The count is a confounder if cells differ in how many guides they take up. In a small library it is also a
    collider: given the total, cells with one target lack the others. The count of the other guides is no collider.

    Parameters
    ----------
    strata
        Shape (cells,): the crossed factors that are adjusted for.
    """
    name = columns.guide_count_name
    total_counts = columns.get_numeric(name, KEY)
    counts = total_counts[cells]
    log_term = f"{'log1p' if (counts == 0).any() else 'log'}({name})"
    if not np.isfinite(counts).all():
        return GuideCountAdjustment([log_term])  # The validation of this term reports the rows.
    sizes = comparison.candidates.sizes
    target_sizes = sizes[: comparison.target_count]
    guide_sizes = sizes[comparison.target_count :] if len(comparison.guides) else target_sizes
    is_overdispersed = _is_overdispersed(counts, strata, guide_sizes / len(cells))
    if not target_sizes.any() or np.median(target_sizes[target_sizes > 0]) <= MAX_TARGET_FRACTION * counts.sum():
        # The chance of carrying a given guide is about linear in the count, so the logarithm alone leaves a bias.
        return GuideCountAdjustment([log_term, f"numeric({name})"] if is_overdispersed else [log_term])
    if not is_overdispersed:
        columns.notes.append(
            f"`{KEY}: auto` does not use {log_term}: the library is small, and the count varies no more than it does "
            "when guides enter cells independently."
        )
        return GuideCountAdjustment([])
    columns.notes.append(
        f"The library is small, so `{KEY}: auto` adjusts each target for the count of other guides instead of {name!r}."
    )
    return GuideCountAdjustment([], total_counts)


def _is_overdispersed(counts: Floats, strata: Ints, guide_frequencies: Floats) -> bool:
    """Return whether `counts` vary more within `strata` than a sum of independent indicators does."""
    squares = center_within_groups(counts, strata) ** 2
    independent_variance = max(counts.mean() - np.sum(guide_frequencies**2), 0)
    margin = DISPERSION_DEVIATIONS * squares.std() / np.sqrt(len(counts))
    return bool(squares.mean() > max(MIN_DISPERSION_RATIO * independent_variance, independent_variance + margin))


@dataclass(eq=False)
class _TargetGroup:
    """Tested targets that share an analysis. The sets hold indices of the screen's real targets."""

    members: list[int]
    partners: set[int] = field(default_factory=set)
    """The targets among the covariates."""
    excluded: set[int] = field(default_factory=set)
    """The members and the targets inseparable from them, which must not become covariates."""


@dataclass(frozen=True, eq=False)
class OverlapGrouper:
    """Partitions the pairs into analyses by the covariates that their targets need."""

    real: Comparison
    """The screen's own comparison. The tested one differs from it for negative controls."""
    cells: Ints
    strata: Ints
    """Shape (cells,): the crossed factors that are adjusted for."""
    total_counts: Floats | None
    notes: list[str]

    def group_pairs(self, comparison: Comparison, requested: RequestedPairs) -> list[PairGroup]:
        groups = self._group_targets(comparison)
        if len(groups) == 1:
            return [PairGroup(slice(None), build_terms=partial(self._build_terms, comparison, groups[0]))]
        candidate_groups = np.zeros(len(comparison.candidates) + 1, np.int32)
        for index, group in enumerate(groups):
            candidate_groups[group.members] = index
        guides = comparison.target_guides
        candidate_groups[comparison.target_count + guides.matrix.indices] = candidate_groups[guides.entry_columns]
        # Unknown targets join the analysis of a known one.
        candidate_groups[-1] = candidate_groups[int(requested.exposure_indices.max(initial=0))]
        group_pairs = split_by_level(candidate_groups[np.maximum(requested.exposure_indices, -1)])
        return [
            PairGroup(pairs, build_terms=partial(self._build_terms, comparison, group))
            for group, pairs in zip(groups, group_pairs, strict=False)
            if len(pairs)
        ]

    def _group_targets(self, comparison: Comparison) -> list[_TargetGroup]:
        """Return one group per fold for the targets with no partner, and pack the others greedily."""
        partners, inseparable = self._find_partners(comparison)
        real_indices = self.real.targets.get_indexer(comparison.targets)
        fold_count = 1 if self.total_counts is None else FOLD_COUNT
        groups = []
        for fold in range(fold_count):
            targets = range(fold, comparison.target_count, fold_count)
            packed: list[_TargetGroup] = []
            for target in (target for target in targets if target in partners):
                excluded = {int(real_indices[target]), *inseparable.get(target, ())}
                for group in packed:
                    merged = group.partners | partners[target]
                    if len(merged) <= MAX_PARTNERS and merged.isdisjoint(group.excluded | excluded):
                        break
                else:
                    group = _TargetGroup([])
                    packed.append(group)
                group.members.append(target)
                group.partners |= partners[target]
                group.excluded |= excluded
            groups += [_TargetGroup([target for target in targets if target not in partners]), *packed]
        self._add_note(comparison, partners, "Adjusted for targets that share their cells beyond chance")
        self._add_note(comparison, inseparable, "Share nearly all their cells, so a hit may be due to either target")
        return groups

    def _add_note(self, comparison: Comparison, related: dict[int, set[int]], title: str) -> None:
        entries = [
            f"{comparison.targets[target]} ({self.real.targets[min(others)]})" for target, others in related.items()
        ]
        if entries:
            self.notes.append(f"{title}: {format_name_list(entries, 5)}.")

    def _find_partners(self, comparison: Comparison) -> tuple[dict[int, set[int]], dict[int, set[int]]]:
        """Return, by tested target, the real targets that overlap it beyond chance: separable ones, and the rest."""
        tested = _get_target_indicators(comparison, np.ones(comparison.target_count, bool))
        real = _get_target_indicators(self.real, ~self.real.is_control[: self.real.target_count])
        real_by_cell = real.T.tocsr()
        row_count = tested.shape[1]
        strata = cross_factors(self.strata)
        stratum_indicators = sparse.csr_array(
            (np.ones(len(strata), np.float32), (self.cells, strata)), (row_count, count_levels(strata))
        )
        is_comparison = self.real.cell_pools >= 0
        comparison_indicators = (stratum_indicators * is_comparison[:, None]).tocsr()
        comparison_counts = (real @ comparison_indicators).toarray()
        comparison_sizes = np.maximum(comparison_indicators.sum(axis=0), 1)
        inflation = _estimate_inflation(
            np.diff(real_by_cell.indptr)[is_comparison], comparison_counts, comparison_sizes
        )
        frequencies = (inflation * comparison_counts / comparison_sizes).T.astype(np.float32)

        tested_sizes = np.diff(tested.indptr)
        real_sizes = np.diff(real.indptr)
        min_excess = np.maximum(MIN_STANDARDIZED_EXCESS * np.sqrt(tested_sizes), MIN_EXCESS_CELLS)
        real_indices = self.real.targets.get_indexer(comparison.targets)
        level = FAMILYWISE_LEVEL / max(len(tested_sizes) * len(real_sizes), 1)
        partners: dict[int, set[int]] = {}
        inseparable: dict[int, set[int]] = {}
        for start in range(0, len(tested_sizes), TARGET_BLOCK_SIZE):
            block = slice(start, start + TARGET_BLOCK_SIZE)
            observed = (tested[block] @ real_by_cell).toarray()
            expected = (tested[block] @ stratum_indicators).toarray() @ frequencies
            rows, others = np.nonzero(observed - expected >= min_excess[block, None])
            is_overlap = pdtrc(observed[rows, others] - 1, expected[rows, others].astype(np.float64)) < level
            is_overlap &= others != real_indices[start + rows]
            rows = rows[is_overlap]
            others = others[is_overlap]
            for index in np.argsort((expected - observed)[rows, others], kind="stable").tolist():
                target = start + int(rows[index])
                other = int(others[index])
                if tested_sizes[target] + real_sizes[other] - 2 * observed[rows[index], other] < MIN_DISCORDANT_CELLS:
                    inseparable.setdefault(target, set()).add(other)
                elif len(partners.setdefault(target, set())) < MAX_PARTNERS:
                    partners[target].add(other)
        return partners, inseparable

    def _build_terms(self, comparison: Comparison, group: _TargetGroup) -> list[CovariateTerm]:
        terms = []
        if self.total_counts is not None:
            other_counts = np.maximum(self.total_counts - _count_guides(comparison, group.members), 0)
            values = np.column_stack([other_counts, np.log1p(other_counts)])
            terms.append(CovariateTerm("count of other guides", values=values, is_automatic=True))
        if group.partners:
            indicators = self.real.candidates.matrix[:, sorted(group.partners)].toarray().astype(np.float64)
            terms.append(CovariateTerm("overlapping targets", values=indicators, is_automatic=True))
        return terms


def _get_target_indicators(comparison: Comparison, is_included: Mask) -> sparse.csr_array:
    """Return indicators of shape (targets, rows of the data), with empty rows where `is_included` is false."""
    matrix = comparison.candidates.matrix
    stop = matrix.indptr[comparison.target_count]
    sizes = comparison.candidates.sizes[: comparison.target_count]
    rows = matrix.indices[:stop][np.repeat(is_included, sizes)]
    offsets = np.r_[0, np.cumsum(sizes * is_included)].astype(rows.dtype)
    return sparse.csr_array((np.ones(len(rows), np.float32), rows, offsets), (len(sizes), matrix.shape[0]))


def _estimate_inflation(targets_per_cell: Ints, counts: Floats, stratum_sizes: Floats) -> float:
    """Return the factor by which differences in MOI between cells raise the overlap of all pairs of targets.

    `counts` has shape (targets, strata). With few targets, one overlapping pair would dominate the estimate.
    """
    counts = counts.astype(np.float64)
    expected = np.sum((counts.sum(axis=0) ** 2 - (counts**2).sum(axis=0)) / stratum_sizes)
    if np.count_nonzero(counts.any(axis=1)) <= FOLD_COUNT or expected <= 0:
        return 1.0
    return max(float(np.sum(targets_per_cell * (targets_per_cell - 1.0)) / expected), 1.0)


def _count_guides(comparison: Comparison, targets: list[int]) -> Ints:
    """Return each row's number of guides for `targets`. A target with no known guide counts as one."""
    is_selected = np.zeros(comparison.target_count, bool)
    is_selected[targets] = True
    is_selected_guide = comparison.target_guides.count_per_row(is_selected) > 0
    return comparison.candidates.count_per_row(
        np.r_[is_selected & (comparison.target_guides.sizes == 0), is_selected_guide]
    )
