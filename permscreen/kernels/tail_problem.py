"""A studentized permutation statistic as two sums over the treated samples, arranged for tail estimation.

T increases with N / √V, where N = Σ x·score and V = Σ (x·slope + x²·square), each plus a constant. The tail is
P(N ≥ t·√V); for a left tail the scores and t are negated.

The cost of a stratum is its samples times its slots, so one with many slots is partitioned into blocks with equal
fractions of both, and X is permuted within blocks. That changes the variance of N by about 1% or less.
"""

from typing import NamedTuple

import numpy as np

from permscreen.kernels.algebra import Floats, sum_values
from permscreen.kernels.draws import EXTRA, SHARED, SIZE, SLOTS, START
from permscreen.kernels.jit import jit_allocating, jit_inline, jit_optimized
from permscreen.kernels.pairs import Indices, gather_values

SCORE, SLOPE, SQUARE = range(3)
"""The rows of the terms. A binary X has no `SQUARE`: `SLOPE` includes it."""
FIRST_SAMPLE, SAMPLE_COUNT, FIRST_SLOT, SLOT_COUNT, DRAWN_COUNT = range(5)
"""The columns of `TailProblem.blocks`. For a binary X the smaller side is drawn, and if that is the untreated side,
the block's terms are negated."""
MAX_BLOCK_SLOTS = 16
MAX_SMALL_PAIR_BLOCK_SLOTS = 128
"""The limit for doses, and for pairs so small that the variance between blocks would matter."""
MAX_SMALL_PAIR_SAMPLES = 600


class LinearTerms(NamedTuple):
    """N and V as sums over the rows of a pair."""

    values: Floats
    """Shape (2 or 3, rows)."""
    variance_offset: float


class TailProblem(NamedTuple):
    """`LinearTerms` in block order."""

    blocks: Indices
    rows: Indices
    """The pair's row of each sample."""
    slots: Indices
    """The pair's index of each slot."""
    doses: Floats
    """By slot, descending within each block."""
    terms: Floats
    odds: Floats
    """Shape (samples,): a buffer for the current tilt."""
    score_offset: float
    variance_offset: float
    mean_score: float
    mean_variance: float
    """The means of N and V over all permutations."""


@jit_inline
def _count_blocks(stratum: Indices, max_slots: int, has_doses: bool) -> int:
    drawn_count = stratum[SLOTS] if has_doses else min(stratum[SLOTS], stratum[SIZE] - stratum[SLOTS])
    return max((drawn_count + max_slots - 1) // max_slots, 1)


@jit_optimized
def _select_block_members(count: int, block: int, block_count: int, out: Indices) -> int:
    """Write the indices below `count` that belong to `block`, and return their number.

    Successive rounds assign in alternating directions, which balances sorted doses.
    """
    if block_count == 1:
        for i in range(count):
            out[i] = i
        return count
    member_count = 0
    for turn in range((count + block_count - 1) // block_count):
        index = turn * block_count + (block_count - 1 - block if turn % 2 else block)
        if index < count:
            out[member_count] = index
            member_count += 1
    return member_count


@jit_optimized
def _partition_strata(
    strata: Indices, max_slots: int, has_doses: bool, blocks: Indices, rows: Indices, slots: Indices
) -> None:
    block_index = 0
    sample_index = 0
    slot_index = 0
    for index in range(len(strata)):
        stratum = strata[index]
        first_slot = slot_index
        shared_count = stratum[SHARED]
        shared_start = stratum[START]
        extra_start = stratum[EXTRA] - shared_count
        block_count = _count_blocks(stratum, max_slots, has_doses)
        for part in range(block_count):
            block_rows = rows[sample_index:]
            sample_count = _select_block_members(stratum[SIZE], part, block_count, block_rows)
            slot_count = _select_block_members(stratum[SLOTS], part, block_count, slots[slot_index:])
            for i in range(sample_count):
                block_rows[i] += shared_start if block_rows[i] < shared_count else extra_start
            for slot in range(slot_index, slot_index + slot_count):
                slots[slot] += first_slot
            block = blocks[block_index]
            block[FIRST_SAMPLE] = sample_index
            block[SAMPLE_COUNT] = sample_count
            block[FIRST_SLOT] = slot_index
            block[SLOT_COUNT] = slot_count
            block[DRAWN_COUNT] = slot_count if has_doses else min(slot_count, sample_count - slot_count)
            block_index += 1
            sample_index += sample_count
            slot_index += slot_count


@jit_optimized
def _scale_values(values: Floats, factor: float) -> None:
    for i in range(len(values)):
        values[i] *= factor


@jit_optimized
def _orient_blocks(blocks: Indices, doses: Floats, terms: Floats) -> tuple[float, float, float, float]:
    """Negate the terms of blocks whose untreated side is drawn. Return their totals, and the means of both sums."""
    score_offset = 0.0
    variance_offset = 0.0
    mean_score = 0.0
    mean_variance = 0.0
    for index in range(len(blocks)):
        block = blocks[index]
        samples = slice(block[FIRST_SAMPLE], block[FIRST_SAMPLE] + block[SAMPLE_COUNT])
        score_total = sum_values(terms[SCORE, samples])
        slope_total = sum_values(terms[SLOPE, samples])
        square_total = sum_values(terms[SQUARE, samples]) if len(terms) > SQUARE else 0.0
        for dose in doses[block[FIRST_SLOT] : block[FIRST_SLOT] + block[SLOT_COUNT]]:
            mean_score += dose * score_total / block[SAMPLE_COUNT]
            mean_variance += dose * (slope_total + dose * square_total) / block[SAMPLE_COUNT]
        if block[DRAWN_COUNT] < block[SLOT_COUNT]:
            score_offset += score_total
            variance_offset += slope_total
            _scale_values(terms[SCORE, samples], -1.0)
            _scale_values(terms[SLOPE, samples], -1.0)
    return score_offset, variance_offset, mean_score, mean_variance


@jit_allocating
def build_tail_problem(
    strata: Indices, linear: LinearTerms, doses: Floats, direction: int, has_doses: bool | None
) -> TailProblem:
    """Return the problem of the right tail of `direction`·T.

    Parameters
    ----------
    strata : ndarray of shape (strata, columns)
        `Pair.strata`.
    linear : LinearTerms
    doses : ndarray of shape (slots,)
        All 1 for a binary X.
    direction : int
        1 or −1.
    has_doses : True or None
        None for a binary X, which omits the code for doses from compilation.
    """
    sample_count = 0
    for index in range(len(strata)):
        sample_count += strata[index, SIZE]
    is_small = has_doses is not None or sample_count <= MAX_SMALL_PAIR_SAMPLES
    max_slots = MAX_SMALL_PAIR_BLOCK_SLOTS if is_small else MAX_BLOCK_SLOTS
    block_count = 0
    for index in range(len(strata)):
        block_count += _count_blocks(strata[index], max_slots, has_doses is not None)
    blocks = np.empty((block_count, DRAWN_COUNT + 1), np.int64)
    rows = np.empty(sample_count, np.int64)
    slots = np.empty(len(doses), np.int64)
    _partition_strata(strata, max_slots, has_doses is not None, blocks, rows, slots)
    if has_doses is not None:
        start = 0
        for slot_count in strata[:, SLOTS]:
            order = np.argsort(doses[start : start + slot_count], kind="mergesort")
            for slot in range(start, start + slot_count):
                slots[slot] = start + order[start + slot_count - 1 - slots[slot]]
            start += slot_count
    ordered_doses = np.empty(len(doses))
    gather_values(doses, slots, ordered_doses)
    terms = np.empty((len(linear.values), sample_count))
    for term in range(len(terms)):
        gather_values(linear.values[term], rows, terms[term])
    _scale_values(terms[SCORE], float(direction))
    score_offset, variance_offset, mean_score, mean_variance = _orient_blocks(blocks, ordered_doses, terms)
    variance_offset += linear.variance_offset
    mean_variance += linear.variance_offset
    odds = np.empty(sample_count)
    return TailProblem(
        blocks, rows, slots, ordered_doses, terms, odds, score_offset, variance_offset, mean_score, mean_variance
    )
