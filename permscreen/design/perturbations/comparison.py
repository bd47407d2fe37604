"""The treated cells of each testable exposure, and the pool of cells that it is compared with."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from scipy import sparse

from permscreen.config.schema import PerturbationOptions
from permscreen.design import names
from permscreen.design.columns import ColumnResolver
from permscreen.design.factors import Mask
from permscreen.design.perturbations.calls import PerturbationCalls
from permscreen.design.perturbations.controls import make_no_control_error
from permscreen.design.perturbations.membership import MembershipMatrix
from permscreen.errors import InputError, format_name_list, suggest_names
from permscreen.screen.analysis import Ints

DEFAULT_SEPARATOR = "|"
VERSUS_KEY = "perturbations.versus"


@dataclass(frozen=True, eq=False)
class Comparison:
    """The candidate exposures (targets, then guides) and their comparison pools.

    Attributes
    ----------
    candidates : MembershipMatrix, shape (cells, candidates)
    target_guides : MembershipMatrix, shape (guides, targets)
    is_control : ndarray of bool, shape (candidates,)
    candidate_pools : ndarray of int, shape (candidates,)
        The pool that each candidate is compared with.
    cell_pools : ndarray of int, shape (cells,)
        The pool that contains each cell, or -1.
    description : str
        The comparison cells, for summaries.
    is_continuous : ndarray of bool, shape (candidates,)
    label_aliases : mapping
        Labels of the data that were merged into a target, and that target.
    """

    candidates: MembershipMatrix
    target_guides: MembershipMatrix
    is_control: Mask
    candidate_pools: Ints
    cell_pools: Ints
    description: str
    is_continuous: Mask
    label_aliases: Mapping[str, str] = field(default_factory=dict)

    @property
    def target_count(self) -> int:
        return len(self.target_guides)

    @property
    def targets(self) -> pd.Index:
        return self.target_guides.names

    @property
    def guides(self) -> pd.Index:
        return self.candidates.names[self.target_count :]


def build_comparison(
    calls: PerturbationCalls, is_control: Mask, versus: Ints | None, options: PerturbationOptions
) -> Comparison:
    """Build the candidates and their pools.

    Parameters
    ----------
    calls : PerturbationCalls
    is_control : ndarray of bool, shape (targets,)
    versus : ndarray of int, shape (targets,), or None
        See `read_versus`.
    options : PerturbationOptions
        With `moi` and `compare_with` set.
    """
    targets = calls.targets
    guides = calls.guides
    target_guides = calls.target_guides
    target_counts = calls.count_perturbations(~is_control)
    is_control_cell = (targets.count_per_row() > 0) & (target_counts == 0)

    target_pools: Ints = np.zeros(len(targets), np.int64)
    control_names = format_name_list(targets.names[is_control], 3)
    if options.compare_with == "rest":
        cell_pools = np.zeros(len(is_control_cell), np.int64)
        description = "all other cells"
    elif not is_control_cell.any():
        raise make_no_control_error(calls, is_control)
    elif versus is None:
        cell_pools = np.where(is_control_cell, 0, -1)
        description = f"control cells ({control_names})"
    else:
        target_pools = _assign_versus_pools(targets.names, is_control, versus, options)
        control_cells = targets.filter_rows(is_control_cell)
        cell_pools = np.full(len(is_control_cell), -1)
        cell_pools[control_cells.matrix.indices] = target_pools[control_cells.entry_columns]
        description = f"each target's own control cells ({control_names})"

    if options.moi == "low" and options.multiple == "combine":
        is_multiple = target_counts > 1
        separator = options.separator or DEFAULT_SEPARATOR
        combinations, first_targets = _find_combinations(targets, is_control, is_multiple, separator)
        targets = targets.filter_rows(~is_multiple) + combinations
        guides = guides.filter_rows(~is_multiple)
        target_guides += MembershipMatrix.create_empty(combinations.names, len(guides))
        is_control = np.r_[is_control, np.zeros(len(combinations), bool)]
        target_pools = np.r_[target_pools, target_pools[first_targets]]

    guide_pools = np.zeros(len(guides), np.int64)
    guide_pools[target_guides.matrix.indices] = target_pools[target_guides.entry_columns]
    is_control_guide = (target_guides.count_per_row(~is_control) == 0) & (target_guides.count_per_row() > 0)
    is_control = np.r_[is_control, is_control_guide]
    candidates = targets + guides
    if options.moi == "low" or options.compare_with == "control":
        # A cell with both a control guide and a targeting guide is not a member of the control.
        is_member = ~is_control[candidates.entry_columns] | is_control_cell[candidates.matrix.indices]
        candidates = candidates.filter_entries(is_member)
    return Comparison(
        candidates=candidates,
        target_guides=target_guides,
        is_control=is_control,
        candidate_pools=np.r_[target_pools, guide_pools],
        cell_pools=cell_pools,
        description=description,
        is_continuous=~is_control & bool(options.dose),
        label_aliases=calls.label_aliases,
    )


def read_versus(targets: MembershipMatrix, options: PerturbationOptions, columns: ColumnResolver) -> Ints | None:
    """Return the index of the control that each target's cells name, or -1. None if `versus` is not set."""
    if options.versus is None:
        return None
    cell_controls = names.to_labels(columns.get_column(options.versus, VERSUS_KEY))
    control_indices = targets.names.get_indexer(cell_controls.categories)
    if (control_indices < 0).any():
        unknown = cell_controls.categories[control_indices < 0][0]
        raise InputError(
            f"{VERSUS_KEY}: {options.versus!r} names {unknown!r}, which no cell has as its label. "
            + suggest_names(unknown, targets.names)
        )
    entry_controls = np.append(control_indices, -1)[cell_controls.codes][targets.matrix.indices]
    entry_targets = targets.entry_columns[entry_controls >= 0]
    entry_controls = entry_controls[entry_controls >= 0]
    versus = np.full(len(targets), -1)
    versus[entry_targets] = entry_controls
    conflicts = np.setdiff1d(entry_targets[versus[entry_targets] != entry_controls], entry_controls)
    if len(conflicts):
        raise InputError(
            f"{VERSUS_KEY}: the cells of {format_name_list(targets.names[conflicts], 5)} name more than one control in "
            f"{options.versus!r}. Give each target one control, or use a separate label for each control."
        )
    versus[entry_controls] = entry_controls
    return versus


def _assign_versus_pools(labels: pd.Index, is_control: Mask, versus: Ints, options: PerturbationOptions) -> Ints:
    """Return the pool of each target. Pools are numbered in the order of the control labels."""
    versus = np.where(is_control, np.arange(len(labels)), versus)
    if (is_unset := versus < 0).any():
        default_controls = labels.get_indexer(pd.Index(options.control))
        if len(default_controls) != 1 or default_controls[0] < 0:
            raise InputError(
                f"{VERSUS_KEY}: {options.versus!r} is empty for {format_name_list(labels[is_unset], 5)}. "
                "Fill it in, or name one label for them under `perturbations.control`."
            )
        versus[is_unset] = default_controls[0]
    return np.searchsorted(np.flatnonzero(is_control), versus)


def _find_combinations(
    targets: MembershipMatrix, is_control: Mask, is_multiple: Mask, separator: str
) -> tuple[MembershipMatrix, Ints]:
    """Return the cells of each observed combination of targets, and the index of each combination's first target."""
    cells = np.flatnonzero(is_multiple)
    cell_targets = sparse.csr_array(targets.filter_entries(~is_control[targets.entry_columns]).matrix)[cells]
    cells_by_combination: dict[tuple[int, ...], list[int]] = {}
    for cell, start, stop in zip(cells.tolist(), cell_targets.indptr[:-1], cell_targets.indptr[1:], strict=True):
        combination = tuple(sorted(cell_targets.indices[start:stop].tolist()))
        cells_by_combination.setdefault(combination, []).append(cell)
    combinations = sorted(cells_by_combination)
    target_names = targets.names.tolist()
    labels = [separator.join(target_names[index] for index in combination) for combination in combinations]
    members = [np.array(cells_by_combination[combination]) for combination in combinations]
    first_targets = np.array([combination[0] for combination in combinations], np.intp)
    return MembershipMatrix.from_members(labels, members, len(is_multiple)), first_targets


def apply_doses(comparison: Comparison, source: str, columns: ColumnResolver, cell_mask: Mask) -> Comparison:
    """Return `comparison` with a dose for each treated cell.

    `source` is a cell column, or the path of guide UMIs, which are summed over each target's guides. Doses must be
    finite for the treated cells in `cell_mask`.
    """
    candidates = comparison.candidates
    entry_cells = candidates.matrix.indices
    entry_candidates = candidates.entry_columns
    if source not in columns.obs.columns and columns.dataset.has_element(source):
        doses = _sum_guide_umis(comparison, source, columns)[entry_cells, entry_candidates]
    else:
        doses = columns.get_numeric(source, "perturbations.dose")[entry_cells]
    is_valid = np.ones(len(cell_mask), bool)
    is_valid[entry_cells[~np.isfinite(doses) & comparison.is_continuous[entry_candidates]]] = False
    problem = f"perturbations.dose: {source!r} is missing or infinite for treated cells"
    columns.validate_rows(is_valid, np.flatnonzero(cell_mask), problem, "Fill it in, or exclude them with `cells`.")
    return replace(comparison, candidates=candidates.with_values(np.nan_to_num(doses)))


def _sum_guide_umis(comparison: Comparison, path: str, columns: ColumnResolver) -> sparse.csr_array:
    """Return the UMIs of each candidate, with shape (cells, candidates)."""
    has_guides = len(comparison.guides) > 0
    guide_names = comparison.guides if has_guides else comparison.targets
    guide_indices = guide_names.get_indexer(columns.dataset.read_features(path).index)
    if (guide_indices < 0).all():
        examples = format_name_list(guide_names[:3])
        raise InputError(f"perturbations.dose: the columns of {path} are not guides such as {examples}.")
    matrix = sparse.csc_array(columns.dataset.read_element(path), dtype=np.float64)
    umis = MembershipMatrix(pd.RangeIndex(len(guide_indices)), matrix)
    umis = umis.rename_columns(names.make_categorical(guide_indices, guide_names))
    if has_guides:
        umis = umis.merge_columns(comparison.target_guides) + umis
    return sparse.csr_array(umis.matrix)
