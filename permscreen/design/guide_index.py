"""The guides of a screen, as the units that vary: for the estimate of guide variation and for negative controls."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from permscreen.design.factors import Mask
from permscreen.design.perturbations.comparison import Comparison
from permscreen.design.perturbations.membership import MembershipMatrix, build_incidence_matrix
from permscreen.screen.analysis import Ints

GUIDE_SEPARATOR = "+"


@dataclass(frozen=True, eq=False)
class GuideIndex:
    """At low MOI, each distinct combination of guides in a cell is one guide. A label without guides is one guide."""

    cells: MembershipMatrix
    """Cells x guides."""
    candidate_guides: MembershipMatrix
    """Guides x candidates of the comparison."""
    control_pools: Ints
    """(guides,): the pool that each control guide belongs to, or -1 for a targeting guide."""
    targets: Ints
    """(guides,): a code that is equal for the guides of one target."""
    is_low_moi: bool

    @property
    def is_control(self) -> Mask:
        return self.control_pools >= 0


def build_guide_index(comparison: Comparison, *, is_low_moi: bool) -> GuideIndex:
    """Identify the guides of `comparison`. The result does not depend on the requested pairs."""
    return _index_combinations(comparison) if is_low_moi else _index_guides(comparison)


def compute_typical_size(sizes: Ints) -> float:
    """Return the size of the median cell's guide, which many tiny guides do not lower. It is 0 if there is no cell."""
    return float(np.quantile(sizes, 0.5, weights=sizes, method="inverted_cdf")) if sizes.any() else 0.0


def _encode_rows(membership: MembershipMatrix, is_included: Mask) -> Ints:
    """Return a code that is equal for the rows that are in the same included columns."""
    keys = pd.util.hash_array(np.arange(1, len(membership) + 1)) * is_included
    sums = np.zeros(membership.matrix.shape[0], np.uint64)
    np.add.at(sums, membership.matrix.indices, keys[membership.entry_columns])
    return pd.factorize(sums)[0]


def _index_combinations(comparison: Comparison) -> GuideIndex:
    candidates = comparison.candidates
    cells = candidates.matrix.indices
    columns = candidates.entry_columns
    codes = _encode_rows(candidates, np.ones(len(candidates), bool))
    first_cells = np.unique(codes, return_index=True)[1]
    guide_count = len(first_cells)
    candidate_guides = build_incidence_matrix(codes[cells], columns, (guide_count, len(candidates)))

    control_pools = np.full(guide_count, -1)
    control_pools[codes[cells]] = comparison.candidate_pools[columns]
    control_pools[codes[cells[~comparison.is_control[columns]]]] = -1
    is_target = np.arange(len(candidates)) < comparison.target_count
    targets = _encode_rows(candidates, is_target)[first_cells]

    names = [""] * guide_count  # Only control guides are ever named.
    by_guide = sparse.csr_array(candidate_guides)
    for guide in np.flatnonzero(control_pools >= 0):
        members = by_guide.indices[by_guide.indptr[guide] : by_guide.indptr[guide + 1]]
        named = members if is_target[members].all() else members[~is_target[members]]
        names[guide] = GUIDE_SEPARATOR.join(sorted(candidates.names[named]))
    guide_cells = build_incidence_matrix(cells, codes[cells], (len(codes), guide_count))
    return GuideIndex(
        MembershipMatrix(pd.Index(names, dtype=str), guide_cells),
        MembershipMatrix(candidates.names, candidate_guides),
        control_pools,
        targets,
        is_low_moi=True,
    )


def _index_guides(comparison: Comparison) -> GuideIndex:
    candidates = comparison.candidates
    target_guides = comparison.target_guides
    known_count = len(comparison.guides)
    labels = np.flatnonzero(target_guides.sizes == 0)
    columns = np.concatenate([comparison.target_count + np.arange(known_count), labels])
    guides = np.arange(len(columns))
    candidate_guides = build_incidence_matrix(
        np.concatenate([guides, target_guides.matrix.indices]),
        np.concatenate([columns, target_guides.entry_columns]),
        (len(columns), len(candidates)),
    )
    targets = columns.copy()
    targets[target_guides.matrix.indices] = target_guides.entry_columns
    selected = MembershipMatrix(candidates.names[columns], candidates.matrix[:, columns])
    return GuideIndex(
        selected.with_values(np.ones(selected.matrix.nnz, bool)),
        MembershipMatrix(candidates.names, candidate_guides),
        np.where(comparison.is_control[columns], comparison.candidate_pools[columns], -1),
        targets,
        is_low_moi=False,
    )
