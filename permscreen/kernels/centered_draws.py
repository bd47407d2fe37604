"""The two sums of the centered score statistic, for `CHUNK_DRAWS` direct or recombined draws at a time."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.centered_design import (
    CHUNK_COUNT,
    CHUNK_DRAWS,
    STORED_DRAWS,
    STRATUM_GROUPS,
    TREATED_COUNT,
    CenteredDesign,
    Indices,
)
from permscreen.kernels.centered_statistic import sum_treated
from permscreen.kernels.draws import splitmix
from permscreen.kernels.jit import jit_inline, jit_no_alloc, jit_optimized
from permscreen.kernels.prefetch import prefetch_for_read
from permscreen.kernels.staged_losses import DIRECT_DRAWS
from permscreen.kernels.vectors import LANES, Vector, fill_vector, fma, load_vector, select_by_mask, store_vector

type Singles = NDArray[np.float32]
type ChunkSums = tuple[Vector, Vector, Vector, Vector]
"""Σε of the first and second half of a chunk's draws, then Σ(1 − 2f)·ε² of both."""

MASKS_PER_CACHE_LINE = 32
NOT_STORED = -1
SUMS_PER_CHUNK = 2 * CHUNK_DRAWS
INDEX_BITS = STORED_DRAWS.bit_length() - 1
WORDS_PER_DRAW = 2
INDICES_PER_WORD = STRATUM_GROUPS // WORDS_PER_DRAW


class Workspace(NamedTuple):
    """The work arrays of one thread."""

    pool_values: Singles
    """(rows, CHUNK_DRAWS): the residuals of one chunk of `CenteredDesign.shuffles`."""
    slot_values: Singles
    """The residual of each slot's outside sample."""
    totals: Singles
    """(pairs, 2, CHUNK_DRAWS): both sums of each pair's latest draws."""
    group_sums: Singles
    """(stored pairs, STRATUM_GROUPS, CHUNK_COUNT, 2, CHUNK_DRAWS): both sums of the direct draws, to recombine."""
    arrangements: Singles
    """(STRATUM_GROUPS, STORED_DRAWS, 2): one pair's group sums and observed sums, laid out for random access."""


class Sweep(NamedTuple):
    """Pairs that take their direct draws together, a chunk at a time."""

    exposures: NDArray[np.int64]
    storage: Indices
    """For each pair of the response: its exposure, and its index in `Workspace.group_sums` or `NOT_STORED`."""
    rows: Indices
    row_bounds: Indices
    """The rows of the shuffles that the sweep reads, by stratum group."""


@jit_optimized
def _gather_pool_values(design: CenteredDesign, residual: Singles, rows: Indices, chunk: int, out: Singles) -> None:
    shuffles = design.shuffles[chunk]
    for signed_row in rows:
        row = np.uint32(signed_row)
        start = np.uint64(design.row_starts[row])
        for draw in range(CHUNK_DRAWS):
            out[row, draw] = residual[start + shuffles[row, draw]]


@jit_no_alloc
def sum_direct_draws(
    design: CenteredDesign, residual: Singles, sweep: Sweep, entries: Indices, chunk: int, work: Workspace
) -> None:
    """Fill `work.totals` for `entries`, and one chunk of `work.group_sums` for those that are stored.

    The stratum group is the outer loop, so that its residuals are gathered once and stay in cache for all pairs.
    """
    values = work.pool_values
    masks = design.masks[chunk]
    zero = fill_vector(values, 0.0)
    for entry in entries:
        _store_sums(work.totals, entry * SUMS_PER_CHUNK, (zero, zero, zero, zero))
    for group in range(STRATUM_GROUPS):
        rows = sweep.rows[sweep.row_bounds[group] : sweep.row_bounds[group + 1]]
        _gather_pool_values(design, residual, rows, chunk, values)
        bounds = design.slot_bounds[group]
        # A pair's masks of the next group, which after the last is the first of the next chunk, are fetched early.
        next_bounds = design.slot_bounds[(group + 1) % STRATUM_GROUPS]
        next_offset = masks.size * (group + 1 == STRATUM_GROUPS)
        for entry in entries:
            exposure = np.uint64(sweep.exposures[np.uint32(entry)])
            slots = (np.uint64(bounds[exposure]), np.uint64(bounds[exposure + np.uint64(1)]))
            if design.has_outside[exposure]:
                next_index = 2 * np.int64(next_bounds[exposure]) + next_offset
                prefetch_for_read(masks, next_index)
                prefetch_for_read(masks, next_index + MASKS_PER_CACHE_LINE)
                vectors = _sum_slots(design, slots, values, masks, work.slot_values, True)
            else:
                vectors = _sum_slots(design, slots, values, masks, work.slot_values, False)
            _add_sums(work.totals, entry * SUMS_PER_CHUNK, vectors)
            storage = sweep.storage[np.uint32(entry)]
            if storage != NOT_STORED:
                start = ((storage * STRATUM_GROUPS + group) * CHUNK_COUNT + chunk) * SUMS_PER_CHUNK
                _store_sums(work.group_sums, start, vectors)


@jit_inline
def _store_sums(out: Singles, start: int, sums: ChunkSums) -> None:
    store_vector(out, start, sums[0])
    store_vector(out, start + LANES, sums[1])
    store_vector(out, start + 2 * LANES, sums[2])
    store_vector(out, start + 3 * LANES, sums[3])


@jit_inline
def _add_sums(out: Singles, start: int, sums: ChunkSums) -> None:
    totals = (
        load_vector(out, start) + sums[0],
        load_vector(out, start + LANES) + sums[1],
        load_vector(out, start + 2 * LANES) + sums[2],
        load_vector(out, start + 3 * LANES) + sums[3],
    )
    _store_sums(out, start, totals)


@jit_inline
def _sum_slots(
    design: CenteredDesign,
    slots: tuple[np.uint64, np.uint64],
    values: Singles,
    masks: NDArray[np.uint16],
    slot_values: Singles,
    has_outside: bool,
) -> ChunkSums:
    """Return the sums over a range of slots. Unsigned indices need no test for a negative."""
    low_total = high_total = low_squares = high_squares = fill_vector(values, 0.0)
    for slot in range(slots[0], slots[1]):
        low = load_vector(values, design.slot_rows[slot] * CHUNK_DRAWS)
        high = load_vector(values, design.slot_rows[slot] * CHUNK_DRAWS + LANES)
        if has_outside:
            low = select_by_mask(masks.flat[2 * np.int64(slot)], slot_values[slot], low)
            high = select_by_mask(masks.flat[2 * np.int64(slot) + 1], slot_values[slot], high)
        low_total += low
        high_total += high
        low_squares = fma(low * design.slot_weights[slot], low, low_squares)
        high_squares = fma(high * design.slot_weights[slot], high, high_squares)
    return low_total, high_total, low_squares, high_squares


@jit_optimized
def _interleave_group_sums(work: Workspace, storage: int) -> None:
    for group in range(STRATUM_GROUPS):
        for chunk in range(CHUNK_COUNT):
            sums = work.group_sums[storage, group, chunk]
            arrangements = work.arrangements[group, chunk * CHUNK_DRAWS :]
            for draw in range(CHUNK_DRAWS):
                arrangements[draw, 0] = sums[0, draw]
                arrangements[draw, 1] = sums[1, draw]


@jit_no_alloc
def store_arrangements(design: CenteredDesign, residual: Singles, exposure: int, storage: int, work: Workspace) -> None:
    """Fill `work.arrangements` from all direct draws and the observed treated samples."""
    _interleave_group_sums(work, storage)
    for group in range(STRATUM_GROUPS):
        total = 0.0
        squares = 0.0
        for index in range(design.group_bounds[exposure, group], design.group_bounds[exposure, group + 1]):
            block = design.blocks[index]
            block_total, block_squares = sum_treated(design, residual, block, 0, block[TREATED_COUNT])
            total += block_total
            squares += block_squares * (1 - 2 * design.block_fractions[index, 0])
        work.arrangements[group, DIRECT_DRAWS, 0] = total
        work.arrangements[group, DIRECT_DRAWS, 1] = squares


@jit_optimized
def sum_recombined_draws(key: np.uint64, chunk: int, arrangements: Singles, totals: Singles) -> None:
    """Fill `totals` for one chunk of recombined draws, which depend on `key` and `chunk` alone."""
    choices = arrangements.reshape(STRATUM_GROUPS * STORED_DRAWS, 2)
    for draw in range(CHUNK_DRAWS):
        total = np.float32(0.0)
        squares = np.float32(0.0)
        for word in range(WORDS_PER_DRAW):
            bits = splitmix(key, (chunk * CHUNK_DRAWS + draw) * WORDS_PER_DRAW + word)
            for part in range(INDICES_PER_WORD):
                choice = bits >> np.uint64(part * INDEX_BITS) & np.uint64(STORED_DRAWS - 1)
                index = np.uint64((word * INDICES_PER_WORD + part) * STORED_DRAWS) + choice
                total += choices[index, 0]
                squares += choices[index, 1]
        totals[0, draw] = total
        totals[1, draw] = squares
