"""The permutations of the centered score test, stored once for all responses of an analysis.

A *block* is one stratum of one exposure, with n pool samples, e treated samples outside the pool, and k treated
samples in all. A permutation picks k of the n + e. It is stored in two parts:

- which of the e outside samples it picks, as one mask bit for each sample and draw;
- the pool samples, as the first entries of a shuffle of the stratum that all exposures share.

A *slot* contributes one value to each draw: its outside sample where its mask bit is set, and otherwise its row of the
shared shuffles. Draws lie along the last axis of every table, so the sum over slots reads contiguous vectors.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.draws import COUNTER_STEP, hash_counter, seed_lanes, splitmix
from permscreen.kernels.jit import jit_kernel, jit_no_alloc
from permscreen.kernels.vectors import LANES, fill_vector, mask_below, scale_random_bits, select_if_below

CHUNK_DRAWS = 2 * LANES
"""Draws that are summed together. Their accumulators fill half of AVX2's registers."""
CHUNK_COUNT = 32
STORED_DRAWS = CHUNK_COUNT * CHUNK_DRAWS
STRATUM_GROUPS = 8
"""The strata are divided into this many groups, whose stored draws can be recombined independently."""
SEGMENT, POOL_COUNT, OUTSIDE_COUNT, TREATED_COUNT, FIRST_TREATED, FIRST_SLOT = range(6)
"""The columns of `CenteredDesign.blocks`. A segment is the part of one pool that lies in one stratum."""
EMPTY_ROW = 0
"""The row of the shared shuffles whose values are 0."""

type Indices = NDArray[np.int32]


class CenteredDesign(NamedTuple):
    """Sample indices refer to `SampleOrder`. The index one past the last sample has the residual 0."""

    segments: Indices
    """(segments, 2): start and stop."""
    blocks: Indices
    """(blocks, 6), sorted by exposure and stratum group."""
    block_fractions: NDArray[np.float64]
    """(blocks, 2): the treated fraction f, and f·(1 − f) / (size − 1)."""
    group_bounds: Indices
    """(exposures, STRATUM_GROUPS + 1): the blocks of each stratum group."""
    slot_bounds: Indices
    """(STRATUM_GROUPS, exposures + 1). Slots are sorted by stratum group and exposure, as the draws read them."""
    has_outside: NDArray[np.bool_]
    """Whether each exposure has treated samples outside its pool."""
    treated: Indices
    """The treated samples of each block, those outside the pool first."""
    treated_bounds: Indices
    """The part of `treated` that belongs to each exposure."""
    outside_z: NDArray[np.float32]
    """(covariates, treated): `CenteredResponse.z` of the blocks' outside samples, and 0 for the others."""
    keys: NDArray[np.uint64]
    """The random stream of each exposure."""
    slot_samples: Indices
    slot_rows: Indices
    slot_weights: NDArray[np.float32]
    """1 − 2f, with f the treated fraction of the slot's block."""
    masks: NDArray[np.uint16]
    """(CHUNK_COUNT, slots, 2): a bit for each of the chunk's draws."""
    row_starts: Indices
    """The first sample of the segment that each row of the shuffles belongs to."""
    row_bounds: Indices
    """The rows of each stratum group. The first group also has `EMPTY_ROW`."""
    shuffles: NDArray[np.unsignedinteger]
    """(CHUNK_COUNT, rows, CHUNK_DRAWS): sample indices relative to `row_starts`."""


@jit_kernel
def fill_design(design: CenteredDesign, first_rows: Indices, depths: Indices, key: np.uint64) -> None:
    """Fill in the slots, masks and shuffles. Segment s has `depths[s]` rows, from `first_rows[s]` on.

    `slot_samples` must hold the index of the residual 0, `slot_rows` must hold `EMPTY_ROW`, and `masks` zeros.
    """
    order = np.empty(len(design.row_starts) + design.segments[-1, 1], np.int32)
    swaps = np.empty(len(design.row_starts), np.int32)
    for index in range(len(order)):
        order[index] = index
    for segment in range(len(design.segments)):
        size = design.segments[segment, 1] - design.segments[segment, 0]
        _shuffle_segment(design, splitmix(key, segment), first_rows[segment], order[:size], swaps[: depths[segment]])
    for index in range(len(design.blocks)):
        _fill_slots(design, design.blocks[index], first_rows[design.blocks[index, SEGMENT]])
    seeds = np.empty((2, LANES), np.uint32)
    for exposure in range(len(design.keys)):
        if design.has_outside[exposure]:
            _fill_masks(design, exposure, seeds)


@jit_no_alloc
def _shuffle_segment(design: CenteredDesign, key: np.uint64, first_row: int, order: Indices, swaps: Indices) -> None:
    """Store the first `len(swaps)` entries of each Fisher-Yates shuffle. They do not depend on how many are stored."""
    for draw in range(STORED_DRAWS):
        draw_key = splitmix(key, draw)
        shuffles = design.shuffles[draw // CHUNK_DRAWS]
        for rank in range(len(swaps)):
            bits = splitmix(draw_key, rank) >> np.uint64(32)
            other = rank + np.int64(bits * np.uint64(len(order) - rank) >> np.uint64(32))
            shuffles[first_row + rank, draw % CHUNK_DRAWS] = order[other]
            order[other] = order[rank]
            swaps[rank] = other
        for other in swaps:
            order[other] = other


@jit_no_alloc
def _get_first_pool_slot(block: Indices) -> int:
    """With more treated than pool samples, a slot cannot be both an outside sample and a distinct pool sample."""
    return block[FIRST_SLOT] + (block[OUTSIDE_COUNT] if block[TREATED_COUNT] > block[POOL_COUNT] else 0)


@jit_no_alloc
def _fill_slots(design: CenteredDesign, block: Indices, first_row: int) -> None:
    weight = 1 - 2 * block[TREATED_COUNT] / (block[POOL_COUNT] + block[OUTSIDE_COUNT])
    for rank in range(block[OUTSIDE_COUNT]):
        design.slot_samples[block[FIRST_SLOT] + rank] = design.treated[block[FIRST_TREATED] + rank]
        design.slot_weights[block[FIRST_SLOT] + rank] = weight
    first_pool_slot = _get_first_pool_slot(block)
    for rank in range(min(block[TREATED_COUNT], block[POOL_COUNT])):
        design.slot_rows[first_pool_slot + rank] = first_row + rank
        design.slot_weights[first_pool_slot + rank] = weight


@jit_no_alloc
def _fill_masks(design: CenteredDesign, exposure: int, seeds: NDArray[np.uint32]) -> None:
    """Select the outside samples one after the other, each with probability (picks left) / (samples left)."""
    for vector in range(STORED_DRAWS // LANES):
        counter, salt = seed_lanes(design.keys[exposure], vector, seeds)
        masks = design.masks[vector // 2, :, vector % 2]
        for index in range(design.group_bounds[exposure, 0], design.group_bounds[exposure, STRATUM_GROUPS]):
            block = design.blocks[index]
            picks_left = fill_vector(seeds, block[TREATED_COUNT])
            for rank in range(block[OUTSIDE_COUNT]):
                counter += COUNTER_STEP
                samples_left = block[POOL_COUNT] + block[OUTSIDE_COUNT] - rank
                position = scale_random_bits(hash_counter(counter, salt), samples_left)
                masks[block[FIRST_SLOT] + rank] = mask_below(position, picks_left)
                picks_left = select_if_below(position, picks_left, picks_left - 1, picks_left)
            if block[TREATED_COUNT] > block[POOL_COUNT]:
                for rank in range(block[POOL_COUNT]):
                    masks[_get_first_pool_slot(block) + rank] = mask_below(picks_left, rank + 1)
