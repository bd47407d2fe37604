"""The combinations of two targets that `interactions` requests, and their negative controls."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from permscreen.design import names
from permscreen.design.pairs.genes import GeneIndex
from permscreen.design.perturbations.labels import find_separator, split_labels
from permscreen.design.perturbations.membership import MembershipMatrix
from permscreen.design.shared import DesignSetup
from permscreen.errors import InputError, suggest_names
from permscreen.screen.analysis import Ints
from permscreen.screen.random_streams import create_generator

MIN_SHARED_CELLS = 10
"""`interactions: all` takes the combinations that have this many cells."""
MAX_CONTROL_FRACTION = 0.5
"""A negative control takes at most this fraction of the samples that it is drawn from."""


class Combination(NamedTuple):
    """The effect of the target `treated` is compared between the cells with and without the target `modifier`."""

    label: str
    treated: int
    modifier: int


@dataclass(frozen=True, eq=False, kw_only=True)
class SingleTargets:
    """The targets of a screen, with joined labels split."""

    cells: MembershipMatrix
    pools: Ints
    """The comparison pool of each target."""
    target_counts: Ints
    """Each cell's number of targets at low MOI, where cells with a third target are left out. Zeros at high MOI."""
    separator: str | None

    def find_shared_cells(self, combination: Combination) -> Ints:
        """Return the cells that have both targets."""
        treated = self.cells.get_members(combination.treated)
        cells = np.intersect1d(treated, self.cells.get_members(combination.modifier), assume_unique=True)
        return cells[self.target_counts[cells] <= 2]

    def split_label(self, label: str) -> list[str]:
        """Return the targets that `label` joins."""
        return [label] if self.separator is None else [part.strip() for part in label.split(self.separator)]

    def create_combination(self, first: int, second: int) -> Combination:
        """Return `first+second`. Only its label depends on their order: the smaller target is the treated one."""
        target_names = self.cells.names
        ordered = sorted((first, second), key=lambda index: (len(self.cells.get_members(index)), target_names[index]))
        return Combination(f"{target_names[first]}+{target_names[second]}", *ordered)


def find_single_targets(setup: DesignSetup, genes: GeneIndex) -> SingleTargets:
    """Return the targets of `setup` that are not controls. At low MOI, the separator is found if it is not set."""
    options = setup.config.perturbations
    assert options is not None
    comparison = setup.shared.comparison
    is_target = ~comparison.is_control & (np.arange(len(comparison.candidates)) < comparison.target_count)
    labels = comparison.candidates.select_columns(is_target)
    is_low_moi = options.moi == "low"
    separator = options.separator or (find_separator(labels.names, genes) if is_low_moi else None)
    parts = split_labels(MembershipMatrix.from_labels(pd.Categorical(labels.names, labels.names)), separator, ())
    cells = labels.merge_columns(parts)
    # A target that is also a label has that label's pool, and any other the pool of a label that contains it.
    own_labels = labels.names.get_indexer(cells.names)
    source_labels = np.where(own_labels >= 0, own_labels, parts.matrix.indices[parts.matrix.indptr[:-1]])
    return SingleTargets(
        cells=cells,
        pools=comparison.candidate_pools[is_target][source_labels] * is_low_moi,
        target_counts=cells.count_per_row() * is_low_moi,
        separator=separator,
    )


def resolve_listed_combinations(name_pairs: list[list[str]], targets: SingleTargets) -> list[Combination]:
    """Return the distinct combinations of `name_pairs`. Raise InputError if a name is not a target."""
    target_names = targets.cells.names
    combinations: dict[frozenset[str], Combination] = {}
    for pair in name_pairs:
        for name in pair:
            if name not in target_names:
                raise InputError(f"interactions: {name!r} is not a target. {suggest_names(name, target_names)}")
        combinations.setdefault(frozenset(pair), targets.create_combination(*target_names.get_indexer(pd.Index(pair))))
    return list(combinations.values())


def find_frequent_pairs(targets: SingleTargets, selected: Ints, min_cell_count: int) -> tuple[Ints, int]:
    """Return the pairs of `selected` targets with `min_cell_count` cells, as rows, and the number with fewer."""
    matrix = targets.cells.filter_rows(targets.target_counts <= 2).matrix[:, selected].astype(np.int32)
    counts = sparse.triu(matrix.T @ matrix, k=1, format="coo")
    is_frequent = counts.data >= min_cell_count
    pairs = selected[np.column_stack([counts.row[is_frequent], counts.col[is_frequent]])]
    return pairs[np.lexsort(pairs.T[::-1])], int(np.count_nonzero(~is_frequent))


def create_observed_combinations(pairs: Ints, targets: SingleTargets, setup: DesignSetup) -> list[Combination]:
    """Return the combinations of `pairs`, each named in the order that the data's labels have, if there is just one."""
    options = setup.config.perturbations
    assert options is not None
    orders = set()
    if options.column:
        labels = names.to_labels(setup.columns.get_column(options.column, "perturbations.column")).categories
        orders = {tuple(targets.split_label(label)) for label in labels}
    combinations = []
    for first, second in pairs.tolist():
        order = (targets.cells.names[first], targets.cells.names[second])
        is_reversed = order[::-1] in orders and order not in orders
        combinations.append(targets.create_combination(*((second, first) if is_reversed else (first, second))))
    return combinations


def draw_null_combinations(
    combinations: list[Combination], targets: SingleTargets, setup: DesignSetup
) -> tuple[list[Combination], SingleTargets]:
    """Replace each modifier by random samples, and return the new combinations and the targets that they index.

    The treated target keeps its real effect. As many of its samples as had both targets, and as many comparison
    samples as had only the modifier, are labelled as the new modifier.
    """
    cell_pools = setup.shared.comparison.cell_pools
    cell_samples = np.arange(len(cell_pools)) if setup.shared.sample_ids is None else setup.shared.sample_ids
    null_combinations = []
    modifiers: list[Ints] = []
    for combination in combinations:
        rng = create_generator(setup.config.seed, "negative interaction", combination.label)
        treated = targets.cells.get_members(combination.treated)
        modifier = targets.cells.get_members(combination.modifier)
        pool = np.flatnonzero(cell_pools == targets.pools[combination.treated])
        real_and_eligible = (
            (targets.find_shared_cells(combination), treated[targets.target_counts[treated] <= 1]),
            (
                np.setdiff1d(modifier[targets.target_counts[modifier] <= 1], treated),
                np.setdiff1d(pool[targets.target_counts[pool] <= 1], treated),
            ),
        )
        drawn = []
        for real_cells, eligible_cells in real_and_eligible:
            eligible = np.unique(cell_samples[eligible_cells])
            count = min(len(np.unique(cell_samples[real_cells])), int(MAX_CONTROL_FRACTION * len(eligible)))
            samples = rng.choice(eligible, count, replace=False)
            drawn.append(eligible_cells[np.isin(cell_samples[eligible_cells], samples)])
        label = f"{targets.cells.names[combination.treated]}+random:{targets.cells.names[combination.modifier]}"
        null_combinations.append(Combination(label, combination.treated, len(targets.cells) + len(modifiers)))
        modifiers.append(np.concatenate(drawn))
    labels = [combination.label for combination in null_combinations]
    return null_combinations, replace(
        targets,
        cells=targets.cells + MembershipMatrix.from_members(labels, modifiers, len(cell_pools)),
        pools=np.r_[targets.pools, targets.pools[[combination.treated for combination in combinations]]],
    )
