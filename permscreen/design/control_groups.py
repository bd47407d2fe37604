"""Null groups of cells that match real targets in their guides and in the sizes of their samples."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from permscreen.design.guide_index import GuideIndex, compute_typical_size
from permscreen.design.perturbations.comparison import Comparison
from permscreen.design.perturbations.membership import build_incidence_matrix
from permscreen.screen.analysis import Floats, Ints
from permscreen.screen.random_streams import create_generator

STREAM_NAME = "negative control"
MAX_POOL_FRACTION = 0.5
"""A group takes at most this fraction of its pool, so that as many samples remain to compare it with."""
MAX_ATTEMPTS = 10
"""The number of draws, at each of GUIDE_SIZE_RATIOS, to find a combination of guides that no other target has."""
MAJOR_CELL_FRACTION = 0.95
"""The guides of a target are the largest ones that hold this fraction of its cells. The rest are stray calls."""
GUIDE_SIZE_RATIOS = (0.75, 0.5)
"""A control guide matches a real guide if it has this fraction of its cells, or is of typical size. Strictest first."""
MIN_GROUP_SIZE_RATIO = 0.5
"""If the matched guides have less than this fraction of the target's cells, further guides fill the group."""
SAMPLE_SIZE_JITTER = 0.2
"""The SD of the noise in the log size of a matched sample, so that targets of equal sizes get different groups."""


@dataclass(frozen=True, eq=False)
class ControlGroup:
    name: str
    cells: Ints
    guides: Ints
    """Indices in the `GuideIndex`. Empty for a random group."""
    target_guide_count: int = 0


def draw_guide_groups(comparison: Comparison, index: GuideIndex, targets: Ints, seed: int) -> list[ControlGroup]:
    """For each of the candidates `targets`, draw one control guide for each of its guides, subsampled to its size."""
    sizes = index.cells.sizes
    guide_names = index.cells.names.tolist()
    groups: dict[int, ControlGroup] = {}
    use_counts = np.zeros(len(sizes), np.int64)
    used_combinations: set[frozenset[int]] = set()
    for pool in np.unique(comparison.candidate_pools[targets]):
        controls = np.flatnonzero((index.control_pools == pool) & (sizes > 0))
        typical_size = compute_typical_size(sizes[controls])
        max_cell_count = MAX_POOL_FRACTION * np.count_nonzero(comparison.cell_pools == pool)
        for target in targets[comparison.candidate_pools[targets] == pool].tolist():
            rng = create_generator(seed, STREAM_NAME, comparison.candidates.names[target])
            real_sizes = _get_major_guide_sizes(sizes[index.candidate_guides.get_members(target)])
            requested_sizes = np.maximum(real_sizes * min(max_cell_count / real_sizes.sum(), 1), 1).astype(np.int64)
            for size_ratio, attempt in product(GUIDE_SIZE_RATIOS, range(MAX_ATTEMPTS)):
                # The least used guides come first, so that all are checked. Later attempts are more random.
                order = np.argsort(use_counts[controls] + (1 + attempt) * rng.random(len(controls)))
                min_sizes = np.minimum(size_ratio * requested_sizes, typical_size)
                cell_counts = _match_guides(controls[order], sizes, requested_sizes, min_sizes)
                if frozenset(cell_counts) not in used_combinations:
                    break
            used_combinations.add(frozenset(cell_counts))
            guides = sorted(cell_counts, key=guide_names.__getitem__)
            use_counts[guides] += 1
            cells = [rng.choice(index.cells.get_members(guide), cell_counts[guide], replace=False) for guide in guides]
            name = "&".join(guide_names[guide] for guide in guides)
            groups[target] = ControlGroup(name, np.concatenate(cells), np.array(guides), len(real_sizes))
    return [groups[target] for target in targets.tolist()]


def _get_major_guide_sizes(sizes: Ints) -> Ints:
    """Return, in descending order, the largest sizes that together reach MAJOR_CELL_FRACTION of the total."""
    sizes = np.sort(sizes)[::-1]
    return sizes[: np.searchsorted(np.cumsum(sizes), MAJOR_CELL_FRACTION * sizes.sum()) + 1]


def _match_guides(controls: Ints, sizes: Ints, requested_sizes: Ints, min_sizes: Floats) -> dict[int, int]:
    """Return the number of cells to take from each chosen guide. At least one of the ordered `controls` is left."""
    available = sizes[controls]
    cell_counts: dict[int, int] = {}
    for requested, min_size in zip(requested_sizes[: len(controls) - 1].tolist(), min_sizes, strict=False):
        position = np.argmax(available >= min(min_size, available.max()))
        cell_counts[int(controls[position])] = min(int(available[position]), requested)
        available[position] = 0
    missing_count = int(requested_sizes.sum()) - sum(cell_counts.values())
    if missing_count > (1 - MIN_GROUP_SIZE_RATIO) * requested_sizes.sum():
        for position in np.flatnonzero(available)[:-1]:
            cell_counts[int(controls[position])] = min(int(available[position]), missing_count)
            missing_count -= int(available[position])
            if missing_count <= 0:
                break
    return cell_counts


def draw_random_groups(comparison: Comparison, targets: Ints, sample_ids: Ints | None, seed: int) -> list[ControlGroup]:
    """For each of the candidates `targets`, draw as many control samples, or samples of its pool if none is a control.

    `sample_ids` is the pseudobulk sample of each cell, or None if cells are the samples. Pseudobulk samples are matched
    to the target's in their numbers of cells.
    """
    candidates = comparison.candidates
    cell_count = len(comparison.cell_pools)
    samples = np.arange(cell_count) if sample_ids is None else sample_ids
    is_control_cell = candidates.count_per_row(comparison.is_control) > 0
    has_controls = is_control_cell.any()
    is_eligible = is_control_cell if has_controls else comparison.cell_pools >= 0
    eligible_by_pool = {
        pool: np.unique(samples[is_eligible & (comparison.cell_pools == pool)])
        for pool in np.unique(comparison.candidate_pools[targets])
    }
    sample_cells = build_incidence_matrix(np.arange(cell_count), samples, (cell_count, int(samples.max()) + 1))
    eligible_sizes = np.bincount(samples[is_eligible & (samples >= 0)], minlength=sample_cells.shape[1])
    groups = []
    for target in targets:
        name = candidates.names[target]
        eligible = eligible_by_pool[comparison.candidate_pools[target]]
        real_sizes = np.unique(samples[candidates.get_members(target)], return_counts=True)[1]
        max_fraction = 1 if comparison.is_continuous[target] and not has_controls else MAX_POOL_FRACTION
        count = min(len(real_sizes), int(max_fraction * len(eligible)))
        rng = create_generator(seed, STREAM_NAME, name)
        if sample_ids is None:
            drawn = rng.choice(eligible, count, replace=False)
        else:
            drawn = eligible[_match_sample_sizes(eligible_sizes[eligible], rng.permutation(real_sizes)[:count], rng)]
        groups.append(ControlGroup(f"random:{name}", sample_cells[:, drawn].indices, np.empty(0, np.intp)))
    return groups


def _match_sample_sizes(sizes: Ints, requested_sizes: Ints, rng: np.random.Generator) -> Ints:
    """Return distinct indices in `sizes`, one near each of `requested_sizes`."""
    log_sizes = np.log(sizes) + rng.normal(0, SAMPLE_SIZE_JITTER, len(sizes))
    indices = np.empty(len(requested_sizes), np.intp)
    for position, requested in enumerate(np.log(requested_sizes)):
        indices[position] = np.argmin(np.abs(log_sizes - requested))
        log_sizes[indices[position]] = np.inf
    return indices
