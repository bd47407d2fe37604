"""The choice of the guides and samples from which guide variation is estimated. Its size is bounded."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from permscreen.design.factors import Mask
from permscreen.design.guide_index import GuideIndex, compute_typical_size
from permscreen.screen.analysis import Ints

CONTROL_GUIDES = "control_guides"
TARGETING_GUIDES = "guides_of_each_target"
TARGETS = "targets"

MAX_SAMPLES = 16_000
MAX_SAMPLES_PER_GUIDE = 1_000
MAX_GUIDES = 400
MIN_SAMPLES_PER_GUIDE = 2
MIN_GUIDE_FRACTION = 0.9
"""A pseudobulk sample belongs to a guide that at least this fraction of its cells carry."""
MIN_CONTROL_GUIDES = 4
MIN_CONTROL_SIZE_RATIO = 0.2
"""Control guides are the only source if there are MIN_CONTROL_GUIDES, of at least this size relative to the others."""
MIN_TARGETS = 20
"""At high MOI, this many targets are compared with each other if no guides can be: most pairs have no effect."""


@dataclass(frozen=True, eq=False)
class GuideSelection:
    source: str
    """CONTROL_GUIDES, TARGETING_GUIDES (with any control guides) or TARGETS."""
    guides: Ints
    """Indices in the `GuideIndex`."""
    guide_sets: Ints
    """The set of each guide, numbered from 0 in non-decreasing order."""
    samples: list[Ints]
    """The selected samples of each guide."""


def select_guides(
    index: GuideIndex, fractions: sparse.csr_array, min_control_guides: int = MIN_CONTROL_GUIDES
) -> GuideSelection | None:
    """Select sets of guides that differ only by guide variation, or return None if there are none.

    `fractions` (samples, guides) is the fraction of each sample's cells that carry each guide.
    """
    membership = sparse.csc_array(fractions >= MIN_GUIDE_FRACTION)
    membership.sort_indices()
    sizes = np.diff(membership.indptr)
    is_usable = sizes >= MIN_SAMPLES_PER_GUIDE
    guide_sets = np.where(index.is_control, -1 - index.control_pools, index.targets)
    controls = _rank_guides(is_usable & index.is_control, guide_sets, sizes)
    targeting = _rank_guides(is_usable & ~index.is_control, guide_sets, sizes)
    min_control_size = MIN_CONTROL_SIZE_RATIO * compute_typical_size(sizes[targeting])
    has_enough = len(controls) >= min_control_guides and compute_typical_size(sizes[controls]) >= min_control_size

    if has_enough or (len(controls) and not len(targeting)):
        source = CONTROL_GUIDES
        guides = _truncate_guides(controls, sizes, budget_fraction=1.0)
    elif len(targeting):
        source = TARGETING_GUIDES
        controls = _truncate_guides(controls, sizes, budget_fraction=0.25)
        guides = np.concatenate([controls, _truncate_guides(targeting, sizes, budget_fraction=1.0)])
    elif not index.is_low_moi and np.count_nonzero(is_usable) >= MIN_TARGETS:
        source = TARGETS
        guide_sets = np.zeros_like(guide_sets)
        guides = _truncate_guides(_rank_guides(is_usable, guide_sets, sizes), sizes, budget_fraction=1.0)
    else:
        return None

    _, set_codes, set_sizes = np.unique(guide_sets[guides], return_inverse=True, return_counts=True)
    guides = guides[set_sizes[set_codes] > 1]
    guides = guides[np.argsort(guide_sets[guides], kind="stable")]
    samples = [_take_evenly(membership.indices[membership.indptr[g] : membership.indptr[g + 1]]) for g in guides]
    return GuideSelection(source, guides, np.unique(guide_sets[guides], return_inverse=True)[1], samples)


def _rank_guides(is_eligible: Mask, guide_sets: Ints, sizes: Ints) -> Ints:
    """Return the eligible guides of sets that have several: sets by their second largest guide, then by size."""
    guides = np.flatnonzero(is_eligible)
    guides = guides[np.lexsort((-sizes[guides], guide_sets[guides]))]
    _, starts, counts = np.unique(guide_sets[guides], return_index=True, return_counts=True)
    second_sizes = np.repeat(np.where(counts > 1, sizes[guides[starts + (counts > 1)]], 0), counts)
    order = np.argsort(-second_sizes, kind="stable")
    return guides[order[second_sizes[order] > 0]]


def _truncate_guides(guides: Ints, sizes: Ints, *, budget_fraction: float) -> Ints:
    """Return the first guides that fit in `budget_fraction` of MAX_GUIDES and MAX_SAMPLES."""
    guides = guides[: int(budget_fraction * MAX_GUIDES)]
    return guides[np.cumsum(np.minimum(sizes[guides], MAX_SAMPLES_PER_GUIDE)) <= budget_fraction * MAX_SAMPLES]


def _take_evenly(samples: Ints) -> Ints:
    count = min(len(samples), MAX_SAMPLES_PER_GUIDE)
    return samples[np.arange(count) * len(samples) // count]
