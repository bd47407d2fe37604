"""Draws of a binary X from a tilt: conditional Bernoulli sampling, by bisection in tables of partial sums."""

from typing import NamedTuple

import numpy as np

from permscreen.kernels.algebra import Floats
from permscreen.kernels.draws import splitmix
from permscreen.kernels.jit import jit_allocating, jit_inline, jit_no_alloc, jit_optimized
from permscreen.kernels.pairs import Indices
from permscreen.kernels.tail_problem import (
    DRAWN_COUNT,
    FIRST_SAMPLE,
    FIRST_SLOT,
    SAMPLE_COUNT,
    SCORE,
    SLOPE,
    SLOT_COUNT,
    TailProblem,
)

BATCH_SIZE = 128
"""Permutations that are drawn together."""
MANTISSA_BITS = 52


class DrawBatch(NamedTuple):
    """`BATCH_SIZE` permutations."""

    samples: Indices
    """Shape (slots, BATCH_SIZE), in block order: the sample that is drawn for each slot."""
    scores: Floats
    variances: Floats
    """N and V."""
    log_ratios: Floats
    """For doses only: the log of the permutation's probability over its sampling probability."""
    targets: Floats
    """A buffer for inverse transform sampling."""


@jit_allocating
def allocate_batch(slot_count: int) -> DrawBatch:
    """Return an uninitialized batch."""
    values = np.empty((4, BATCH_SIZE))
    return DrawBatch(np.empty((slot_count, BATCH_SIZE), np.int64), values[0], values[1], values[2], values[3])


@jit_inline
def draw_uniform(key: np.uint64, counter: int) -> float:
    """Return a number in the open interval (0, 1)."""
    return (np.int64(splitmix(key, counter) >> np.uint64(64 - MANTISSA_BITS)) + 0.5) * 2.0**-MANTISSA_BITS


@jit_optimized
def _tabulate_block(odds: Floats, drawn_count: int, table: Floats) -> None:
    """Row j of `table`, at m: the total odds of the sets of j + 1 among the first m + j + 1 samples, up to a factor."""
    column_count = len(odds) - drawn_count + 1
    scale = 1.0
    for j in range(drawn_count):
        row = table[j * column_count :]
        previous_row = table[max(j - 1, 0) * column_count :]
        shifted_odds = odds[j:]
        total = 0.0
        for m in range(column_count):
            total += shifted_odds[m] * (scale * previous_row[m] if j else 1.0)
            row[m] = total
        scale = 1 / total


@jit_allocating
def tabulate_sets(problem: TailProblem) -> Floats:
    """Return the concatenated tables of all blocks for `problem.odds`."""
    blocks = problem.blocks
    size = 0
    for index in range(len(blocks)):
        size += blocks[index, DRAWN_COUNT] * (blocks[index, SAMPLE_COUNT] - blocks[index, DRAWN_COUNT] + 1)
    tables = np.empty(size)
    start = 0
    for index in range(len(blocks)):
        block = blocks[index]
        odds = problem.odds[block[FIRST_SAMPLE] : block[FIRST_SAMPLE] + block[SAMPLE_COUNT]]
        _tabulate_block(odds, block[DRAWN_COUNT], tables[start:])
        start += block[DRAWN_COUNT] * (block[SAMPLE_COUNT] - block[DRAWN_COUNT] + 1)
    return tables


@jit_optimized
def _bisect_row(row: Floats, targets: Floats, out: Indices) -> None:
    """Write the first index at which `row` reaches each target. A branch would be mispredicted half of the time."""
    for draw in range(BATCH_SIZE):
        out[draw] = 0
    length = len(row)
    while length > 1:
        half = length >> 1
        shifted_row = row[half - 1 :]
        for draw in range(BATCH_SIZE):
            out[draw] += half * (shifted_row[np.uint64(out[draw])] < targets[draw])
        length -= half


@jit_optimized
def draw_sets(problem: TailProblem, tables: Floats, key: np.uint64, batch: DrawBatch) -> None:
    """Fill `batch` with tilted permutations. A block's drawn samples go to its first slots, in ascending order."""
    score = problem.terms[SCORE]
    slope = problem.terms[SLOPE]
    targets = batch.targets
    for draw in range(BATCH_SIZE):
        batch.scores[draw] = problem.score_offset
        batch.variances[draw] = problem.variance_offset
    start = 0
    for index in range(len(problem.blocks)):
        block = problem.blocks[index]
        drawn_count = block[DRAWN_COUNT]
        column_count = block[SAMPLE_COUNT] - drawn_count + 1
        for j in range(drawn_count - 1, -1, -1):
            slot = block[FIRST_SLOT] + j
            row = tables[start + j * column_count : start + (j + 1) * column_count]
            samples = batch.samples[slot]
            first_sample = block[FIRST_SAMPLE] + j
            for draw in range(BATCH_SIZE):
                targets[draw] = draw_uniform(key, slot * BATCH_SIZE + draw)
            if j + 1 == drawn_count:
                total = row[column_count - 1]
                for draw in range(BATCH_SIZE):
                    targets[draw] *= total
            else:  # The sample must precede that of the next slot.
                next_samples = batch.samples[slot + 1]
                for draw in range(BATCH_SIZE):
                    targets[draw] *= row[np.uint64(next_samples[draw] - first_sample - 1)]
            _bisect_row(row, targets, samples)
            for draw in range(BATCH_SIZE):
                sample = samples[draw] + first_sample
                samples[draw] = sample
                batch.scores[draw] += score[np.uint64(sample)]
                batch.variances[draw] += slope[np.uint64(sample)]
        start += drawn_count * column_count


@jit_no_alloc
def complement_sets(problem: TailProblem, batch: DrawBatch) -> None:
    """Replace the drawn samples by the treated ones, in the blocks whose untreated side was drawn."""
    for index in range(len(problem.blocks)):
        block = problem.blocks[index]
        samples = batch.samples[block[FIRST_SLOT] :]
        for draw in range(BATCH_SIZE if block[DRAWN_COUNT] < block[SLOT_COUNT] else 0):
            drawn = batch.targets  # It has room: no block draws more than BATCH_SIZE samples.
            for j in range(block[DRAWN_COUNT]):
                drawn[j] = samples[j, draw]
            drawn_index = 0
            slot = 0
            for sample in range(block[FIRST_SAMPLE], block[FIRST_SAMPLE] + block[SAMPLE_COUNT]):
                if drawn_index < block[DRAWN_COUNT] and drawn[drawn_index] == sample:
                    drawn_index += 1
                else:
                    samples[slot, draw] = sample
                    slot += 1
