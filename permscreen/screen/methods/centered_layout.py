"""Building the `CenteredDesign` of an analysis, and finding the exposures that the centered statistic suits."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtri

from permscreen.kernels.centered_design import (
    CHUNK_COUNT,
    CHUNK_DRAWS,
    EMPTY_ROW,
    FIRST_TREATED,
    OUTSIDE_COUNT,
    POOL_COUNT,
    SEGMENT,
    STRATUM_GROUPS,
    TREATED_COUNT,
    CenteredDesign,
    fill_design,
)
from permscreen.screen.analysis import Floats, Ints
from permscreen.screen.models.sample_order import SampleOrder, whiten_covariates
from permscreen.screen.random_streams import derive_stream_key

MIN_GROUPS = 5
"""With treated samples in fewer stratum groups, recombined draws resolve small p-values poorly."""
MAX_EXPLAINED_FRACTION = 0.05
MIN_CONFOUNDING_CHI_SQUARE = 80.0
"""An exposure is confounded if, within strata, the covariates explain over `MAX_EXPLAINED_FRACTION` of its variance,
with a χ² above this plus twice their number. Under the null hypothesis that has a probability below 1e-16."""
IMBALANCE_LEVEL = 0.05


class ExposureClasses(NamedTuple):
    """One entry for each exposure."""

    is_unsuitable: NDArray[np.bool_]
    """It has too few strata, or is confounded, which would make the centered statistic conservative."""
    is_unbalanced: NDArray[np.bool_]
    """A χ² test at `IMBALANCE_LEVEL` finds that it depends on the covariates, so they must not break ties."""


def center_covariates(sample_order: SampleOrder) -> NDArray[np.float32]:
    """Return the covariates that vary within strata, whitened there, with shape (covariates, samples)."""
    return whiten_covariates(sample_order.z.T, sample_order.strata)[0].astype(np.float32)


def build_centered_design(sample_order: SampleOrder, z: NDArray[np.float32], seed: int) -> CenteredDesign:
    """Return the stored permutations of all exposures, which must be binary. `z` is from `center_covariates`."""
    exposures = sample_order.analysis.exposures
    sample_count = len(sample_order.order)
    stratum_count = len(sample_order.group_of_stratum)
    segments = _find_segments(sample_order)
    treated = sample_order.treated_samples
    exposure_of = np.repeat(np.arange(len(exposures)), np.diff(treated.starts))
    segment_of = sample_order.pool_of_exposure[exposure_of] * stratum_count + treated.strata
    is_inside = (segments[segment_of, 0] <= treated.samples) & (treated.samples < segments[segment_of, 1])

    is_first = np.diff(exposure_of * len(segments) + segment_of, prepend=-1) != 0
    block_of = np.cumsum(is_first) - 1
    first_treated = np.flatnonzero(is_first)
    segment = segment_of[first_treated]
    pool_count = segments[segment, 1] - segments[segment, 0]
    treated_count = np.bincount(block_of)
    outside_count = np.bincount(block_of[~is_inside], minlength=len(segment))
    blocks = np.column_stack([segment, pool_count, outside_count, treated_count, first_treated])
    has_both_sides = treated_count < pool_count + outside_count
    blocks, group_bounds = _group_blocks(
        blocks[has_both_sides], exposure_of[first_treated][has_both_sides], len(exposures)
    )

    pool_slots = np.minimum(blocks[:, TREATED_COUNT], blocks[:, POOL_COUNT])
    slot_counts = pool_slots + blocks[:, OUTSIDE_COUNT] * (blocks[:, TREATED_COUNT] > blocks[:, POOL_COUNT])
    first_slots, slot_bounds = _number_slots(slot_counts, group_bounds)
    slot_count = slot_bounds[-1, -1]
    depths = np.zeros(len(segments), np.int64)
    np.maximum.at(depths, blocks[:, SEGMENT], pool_slots)
    segment_groups = np.arange(len(segments)) % STRATUM_GROUPS
    by_group = np.argsort(segment_groups, kind="stable")
    first_rows = np.empty(len(segments), np.int32)
    first_rows[by_group] = np.cumsum(np.r_[EMPTY_ROW + 1, depths[by_group]])[:-1]
    index_type = np.uint16 if pool_count.max(initial=0) <= 2**16 else np.uint32
    sizes = blocks[:, POOL_COUNT] + blocks[:, OUTSIDE_COUNT]
    fractions = blocks[:, TREATED_COUNT] / sizes
    order = np.argsort(2 * block_of + is_inside, kind="stable")
    is_used_outside = (has_both_sides[block_of] & ~is_inside)[order]
    samples = treated.samples[order]
    outside_z = z[:, samples] * is_used_outside if is_used_outside.any() else z[:, :0]
    design = CenteredDesign(
        segments=segments.astype(np.int32),
        blocks=np.column_stack([blocks, first_slots]).astype(np.int32),
        block_fractions=np.column_stack([fractions, fractions * (1 - fractions) / (sizes - 1)]),
        group_bounds=group_bounds.astype(np.int32),
        slot_bounds=slot_bounds.astype(np.int32),
        has_outside=np.bincount(exposure_of[~is_inside], minlength=len(exposures)) > 0,
        treated=samples.astype(np.int32),
        treated_bounds=treated.starts.astype(np.int32),
        outside_z=np.ascontiguousarray(outside_z, np.float32),
        keys=np.array([derive_stream_key(seed, exposure.name) for exposure in exposures], np.uint64),
        slot_samples=np.full(slot_count, sample_count, np.int32),
        slot_rows=np.full(slot_count, EMPTY_ROW, np.int32),
        slot_weights=np.zeros(slot_count, np.float32),
        masks=np.zeros((CHUNK_COUNT, slot_count, 2), np.uint16),
        row_starts=np.r_[sample_count, np.repeat(segments[by_group, 0], depths[by_group])].astype(np.int32),
        row_bounds=np.r_[0, 1 + np.cumsum(np.bincount(segment_groups, depths, STRATUM_GROUPS))].astype(np.int32),
        shuffles=np.zeros((CHUNK_COUNT, 1 + depths.sum(), CHUNK_DRAWS), index_type),
    )
    fill_design(design, first_rows, depths.astype(np.int32), derive_stream_key(seed, "shared shuffles"))
    return design


def _find_segments(sample_order: SampleOrder) -> Ints:
    """Return the start and stop of each stratum of each pool."""
    stratum_count = len(sample_order.group_of_stratum)
    pool = sample_order.analysis.pool[sample_order.order]
    keys = np.where(pool < 0, -1, pool * stratum_count + sample_order.strata)
    segment_count = (sample_order.pool_of_exposure.max(initial=0) + 1) * stratum_count
    bounds = np.searchsorted(keys, np.arange(segment_count + 1))
    return np.column_stack([bounds[:-1], bounds[1:]])


def _group_blocks(blocks: Ints, exposure_of: Ints, exposure_count: int) -> tuple[Ints, Ints]:
    """Assign the strata to groups in turn, so that each group spans all batches. Return sorted blocks, and bounds."""
    keys = exposure_of * STRATUM_GROUPS + blocks[:, SEGMENT] % STRATUM_GROUPS
    order = np.argsort(keys, kind="stable")
    bounds = np.arange(exposure_count)[:, None] * STRATUM_GROUPS + np.arange(STRATUM_GROUPS + 1)
    return blocks[order], np.searchsorted(keys[order], bounds)


def _number_slots(slot_counts: Ints, group_bounds: Ints) -> tuple[Ints, Ints]:
    """Return the first slot of each block, and `CenteredDesign.slot_bounds`."""
    slots_before = np.r_[0, np.cumsum(slot_counts)]
    group_sizes = np.diff(slots_before[group_bounds]).T
    ends = np.cumsum(group_sizes).reshape(group_sizes.shape)
    starts = ends - group_sizes
    shifts = starts.T - slots_before[group_bounds[:, :-1]]
    first_slots = slots_before[:-1] + np.repeat(shifts.ravel(), np.diff(group_bounds).ravel())
    return first_slots, np.column_stack([starts, ends[:, -1]])


def classify_exposures(design: CenteredDesign, z: NDArray[np.float32]) -> ExposureClasses:
    """Return how far each exposure depends on the covariates `z` within strata."""
    blocks = design.blocks
    block_counts = design.group_bounds[:, -1] - design.group_bounds[:, 0]
    exposure_of = np.repeat(np.arange(len(block_counts)), block_counts)
    size = blocks[:, POOL_COUNT] + blocks[:, OUTSIDE_COUNT]
    fraction = design.block_fractions[:, 0]
    first = blocks[:, FIRST_TREATED]

    def sum_by_exposure(values: Floats | Ints) -> Floats:
        return np.bincount(exposure_of, values, len(block_counts)).astype(np.float64)

    squares = np.zeros(len(block_counts))
    for covariate in z:
        sample_sums = np.r_[0, np.cumsum(covariate, dtype=np.float64)][design.segments]
        treated_sums = np.r_[0, np.cumsum(covariate[design.treated], dtype=np.float64)]
        pool_total = (sample_sums[:, 1] - sample_sums[:, 0])[blocks[:, SEGMENT]]
        outside_total = treated_sums[first + blocks[:, OUTSIDE_COUNT]] - treated_sums[first]
        treated_total = treated_sums[first + blocks[:, TREATED_COUNT]] - treated_sums[first]
        squares += sum_by_exposure(treated_total - fraction * (pool_total + outside_total)) ** 2
    bound = np.maximum(MIN_CONFOUNDING_CHI_SQUARE + 2 * len(z), MAX_EXPLAINED_FRACTION * sum_by_exposure(size))
    has_few_groups = np.count_nonzero(np.diff(design.group_bounds), axis=1) < MIN_GROUPS
    variances = sum_by_exposure(size * fraction * (1 - fraction))
    return ExposureClasses(
        is_unsuitable=has_few_groups | (squares > bound * variances),
        is_unbalanced=squares > chdtri(max(len(z), 1), IMBALANCE_LEVEL) * variances,
    )
