"""Permutations within strata, `LANES` at a time.

Only samples with X ≠ 0 need a new row. Each has a slot, and a permutation picks a row for every slot.
Permutation t is a function of the key and t alone, so all genes of a target see the same draws.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.jit import jit_allocating, jit_inline, jit_kernel, jit_no_alloc, jit_optimized
from permscreen.kernels.vectors import (
    LANES,
    ROW_CHUNK,
    Vector,
    load_vector,
    scale_random_bits,
    select_if_below,
    select_if_equal,
    store_vector,
    sum_rows,
)

START, SHARED, EXTRA, SIZE, SLOTS = range(5)
"""The columns of a table of strata. A stratum is rows [START, START + SHARED) and rows from EXTRA: SIZE in all."""
RANK, REMAINING, SPLIT, SHARED_OFFSET, EXTRA_OFFSET = range(5)
"""The columns of `Shuffler.slots`: the slot's rank in its stratum, the samples not yet picked, the stratum's `SHARED`,
and the offsets that turn an index below it, or from it on, into a row."""
MAX_TRACED_SLOTS = 64
"""Tracing swaps back in SIMD costs slots², so with more in any stratum the swaps are made one lane at a time."""
CACHE_LINE_BYTES = 64
COUNTER_STEP = 0x9E3779B9
"""2³² divided by the golden ratio."""

type Picks = NDArray[np.uint32]
"""(blocks, slots, LANES): the picked row, times the width of a row."""


class Shuffler(NamedTuple):
    """The tables and work arrays that the permutations of one pair share."""

    strata: NDArray[np.int64]
    slots: NDArray[np.uint32]
    swaps: NDArray[np.uint32]
    seeds: NDArray[np.uint32]
    identity: NDArray[np.uint32]
    """0, 1, ... up to the largest stratum; empty where swaps are traced."""


@jit_allocating
def allocate_aligned(row_count: int, column_count: int) -> NDArray[np.float32]:
    """Return an uninitialized matrix that starts on a cache line, so that no vector load straddles two."""
    buffer = np.empty(row_count * column_count + LANES, np.float32)
    start = -np.int64(buffer.ctypes.data) % CACHE_LINE_BYTES // 4
    return buffer[start : start + row_count * column_count].reshape(row_count, column_count)


@jit_allocating
def allocate_aligned_zeros(row_count: int, column_count: int) -> NDArray[np.float32]:
    """Return a matrix of zeros that starts on a cache line."""
    matrix = allocate_aligned(row_count, column_count)
    matrix.fill(0)
    return matrix


@jit_allocating
def allocate_picks(block_count: int, slot_count: int) -> Picks:
    """Return uninitialized `Picks`."""
    return allocate_aligned(block_count * slot_count, LANES).view(np.uint32).reshape(block_count, slot_count, LANES)


@jit_no_alloc
def _fill_slot_table(strata: NDArray[np.int64], slots: NDArray[np.uint32]) -> None:
    slot = 0
    for stratum in range(len(strata)):
        for rank in range(strata[stratum, SLOTS]):
            row = slots[np.uint64(slot)]
            row[RANK] = rank
            row[REMAINING] = strata[stratum, SIZE] - rank
            row[SPLIT] = strata[stratum, SHARED]
            row[SHARED_OFFSET] = strata[stratum, START]
            row[EXTRA_OFFSET] = strata[stratum, EXTRA] - strata[stratum, SHARED]
            slot += 1


@jit_allocating
def create_shuffler(strata: NDArray[np.int64]) -> Shuffler:
    """Prepare the permutations of a table of strata, of shape (strata, 5 or more)."""
    slot_count = 0
    max_slots = 0
    max_size = 0
    for stratum in range(len(strata)):
        slot_count += strata[stratum, SLOTS]
        max_slots = max(max_slots, strata[stratum, SLOTS])
        max_size = max(max_size, strata[stratum, SIZE])
    identity = np.empty(max_size if max_slots > MAX_TRACED_SLOTS else 0, np.uint32)
    for index in range(len(identity)):
        identity[index] = index
    slots = np.empty((slot_count, 5), np.uint32)
    _fill_slot_table(strata, slots)
    seeds = allocate_aligned(2, LANES).view(np.uint32)
    return Shuffler(strata, slots, np.empty(max_slots, np.uint32), seeds, identity)


@jit_inline
def splitmix(key: np.uint64, counter: int) -> np.uint64:
    """Return output number `counter` of Steele, Lea and Flood's SplitMix64."""
    bits = key + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@jit_inline
def hash_counter(counter: Vector, salt: Vector) -> Vector:
    """Two rounds of xor-shift and multiply (Wellons's constants). The high bits, which are used, mix best."""
    bits = (counter ^ (counter >> 16)) * 0x7FEB352D + salt
    return (bits ^ (bits >> 15)) * 0x846CA68B


@jit_inline
def seed_lanes(key: np.uint64, block: int, seeds: NDArray[np.uint32]) -> tuple[Vector, Vector]:
    """Return the counter and the salt of draws block·LANES, ... `seeds` is a work array of shape (2, LANES)."""
    for lane in range(LANES):
        bits = splitmix(key, block * LANES + lane)
        seeds[0, lane] = bits
        seeds[1, lane] = bits >> np.uint64(32)
    return load_vector(seeds, 0), load_vector(seeds, LANES)


@jit_optimized
def _apply_swaps(shuffler: Shuffler, picks: NDArray[np.uint32]) -> None:
    """Make the swaps that `picks` holds, and replace each by the index that it brought to its slot."""
    order = shuffler.identity
    swaps = shuffler.swaps
    first_slot = 0
    for slot_count in shuffler.strata[:, SLOTS]:
        stratum_picks = picks[first_slot : first_slot + slot_count]
        first_slot += slot_count
        for lane in range(LANES):
            for rank in range(len(stratum_picks)):
                other = stratum_picks[rank, lane]
                swaps[rank] = other
                stratum_picks[rank, lane] = order[other]
                order[other] = order[rank]
            for rank in range(len(stratum_picks)):
                order[swaps[rank]] = swaps[rank]


@jit_no_alloc
def draw_permutations(shuffler: Shuffler, key: np.uint64, block: int, width: int, picks: NDArray[np.uint32]) -> None:
    """Draw permutations block·LANES, ... by a partial Fisher-Yates shuffle of each stratum.

    Parameters
    ----------
    width
        Each picked row is multiplied by this.
    picks : (slots, LANES)
        Output.
    """
    slots = shuffler.slots
    is_traced = len(shuffler.identity) == 0
    counter, salt = seed_lanes(key, block, shuffler.seeds)
    for slot in range(len(slots)):
        counter += COUNTER_STEP
        swap = scale_random_bits(hash_counter(counter, salt), slots[slot, REMAINING]) + slots[slot, RANK]
        store_vector(picks, slot * LANES, swap)
    if not is_traced:
        _apply_swaps(shuffler, picks)
    for step in range(len(slots)):
        slot = len(slots) - 1 - step
        row = slots[np.uint64(slot)]
        index = load_vector(picks, slot * LANES)
        rank = np.int64(row[RANK]) * is_traced
        earlier_slot = slot
        while rank:  # the sample at this index came from where earlier swaps sent it
            rank -= 1
            earlier_slot -= 1
            index = select_if_equal(index, load_vector(picks, earlier_slot * LANES), rank, index)
        offset = select_if_below(index, row[SPLIT], row[SHARED_OFFSET], row[EXTRA_OFFSET])
        store_vector(picks, slot * LANES, (index + offset) * width)


@jit_kernel
def draw_permuted_rows(strata: NDArray[np.int64], key: np.uint64, start: int, out: NDArray[np.int64]) -> None:
    """Set out[t, slot] to the row that permutation `start` + t picks for the slot."""
    shuffler = create_shuffler(strata)
    picks = allocate_picks(1, out.shape[1])[0]
    for t in range(len(out)):
        block, lane = divmod(start + t, LANES)
        if t == 0 or lane == 0:
            draw_permutations(shuffler, key, block, 1, picks)
        for slot in range(out.shape[1]):
            out[t, slot] = picks[slot, lane]


@jit_kernel
def draw_permuted_sums(
    strata: NDArray[np.int64], key: np.uint64, start: int, rows: NDArray[np.float32], out: NDArray[np.float64]
) -> None:
    """Set out[t] to the sum of the `rows` that permutation `start` + t picks. `ROW_CHUNK` divides their width."""
    shuffler = create_shuffler(strata)
    width = rows.shape[1]
    picks = allocate_picks(1, len(shuffler.slots))[0]
    weights = np.ones((len(picks), width), np.float32)
    sums = allocate_aligned(width, LANES)
    for t in range(len(out)):
        block, lane = divmod(start + t, LANES)
        if t == 0 or lane == 0:
            draw_permutations(shuffler, key, block, width, picks)
            for column in range(0, width, ROW_CHUNK):
                sum_rows(rows, column, picks, weights, 0, len(weights), sums)
        for column in range(out.shape[1]):
            out[t, column] = sums[column, lane]
