"""Exponential tilting of the permutations of a continuous X.

The exact normalizing constant is a matrix permanent. Sinkhorn scaling gives approximate probabilities that each slot
takes each sample, and sequential draws from those have an exact likelihood ratio.
"""

import math
from typing import NamedTuple

import numpy as np

from permscreen.kernels.algebra import Floats, dot, sum_values
from permscreen.kernels.families import exp
from permscreen.kernels.jit import jit_allocating, jit_optimized
from permscreen.kernels.pairs import Indices
from permscreen.kernels.tail_problem import (
    FIRST_SAMPLE,
    FIRST_SLOT,
    SAMPLE_COUNT,
    SCORE,
    SLOPE,
    SLOT_COUNT,
    SQUARE,
    TailProblem,
)
from permscreen.kernels.tilt import Tilt
from permscreen.kernels.tilted_draws import BATCH_SIZE, DrawBatch, draw_uniform

MIN_LOG_KERNEL = -300.0
MAX_SINKHORN_ITERATIONS = 100
SINKHORN_TOLERANCE = 0.02
"""The largest relative error of a slot's total probability."""
MIN_PROBABILITY = 1e-12
"""Keeps every permutation possible."""


class DoseTilt(NamedTuple):
    """The state of the current tilt."""

    probabilities: Floats
    """Slots x samples for each block, concatenated."""
    slot_scales: Floats
    """The Sinkhorn factor of each slot, relative to no dose."""
    buffers: Floats
    """Shape (3, samples of the largest block)."""


@jit_allocating
def allocate_dose_tilt(problem: TailProblem, has_doses: bool) -> DoseTilt:
    """Return the state before the first tilt. Without `has_doses` it has no room for probabilities."""
    size = 0
    max_sample_count = 0
    for index in range(len(problem.blocks) if has_doses else 0):
        size += problem.blocks[index, SAMPLE_COUNT] * problem.blocks[index, SLOT_COUNT]
        max_sample_count = max(max_sample_count, problem.blocks[index, SAMPLE_COUNT])
    return DoseTilt(np.empty(size), np.empty(len(problem.doses)), np.empty((3, max_sample_count)))


@jit_optimized
def _compute_gains(problem: TailProblem, block: Indices, slot: int, tilt: Tilt, out: Floats) -> None:
    """Write what each sample of `block` adds to G if it takes the block's slot number `slot`."""
    dose = problem.doses[block[FIRST_SLOT] + slot]
    score = problem.terms[SCORE, block[FIRST_SAMPLE] :]
    slope = problem.terms[SLOPE, block[FIRST_SAMPLE] :]
    square = problem.terms[SQUARE, block[FIRST_SAMPLE] :]
    for i in range(len(out)):
        out[i] = dose * (score[i] - tilt.slope * (slope[i] + dose * square[i]))


@jit_optimized
def _balance_block(problem: TailProblem, block: Indices, tilt: Tilt, state: DoseTilt, matrix: Floats) -> float:
    """Write the block's probabilities to `matrix`, of shape (slots, samples), and return its log normalizer."""
    slot_count, sample_count = matrix.shape
    untreated_count = sample_count - slot_count
    slot_scales = state.slot_scales[block[FIRST_SLOT] :]
    maxima = state.buffers[0, :sample_count]
    untreated = state.buffers[1, :sample_count]
    sample_scales = state.buffers[2, :sample_count]
    for i in range(sample_count):
        maxima[i] = 0.0 if untreated_count else -np.inf
    for slot in range(slot_count):
        row = matrix[slot]
        slot_scales[slot] = 1.0
        _compute_gains(problem, block, slot, tilt, row)
        for i in range(sample_count):
            row[i] *= tilt.strength
            maxima[i] = max(maxima[i], row[i])
    for slot in range(slot_count):
        row = matrix[slot]
        for i in range(sample_count):
            row[i] = exp(max(row[i] - maxima[i], MIN_LOG_KERNEL))
    for i in range(sample_count):
        untreated[i] = exp(max(-maxima[i], MIN_LOG_KERNEL)) if untreated_count else 0.0

    for iteration in range(MAX_SINKHORN_ITERATIONS):
        for i in range(sample_count):
            sample_scales[i] = untreated_count * untreated[i]
        for slot in range(slot_count):
            row = matrix[slot]
            for i in range(sample_count):
                sample_scales[i] += slot_scales[slot] * row[i]
        for i in range(sample_count):
            sample_scales[i] = 1 / sample_scales[i]
        totals = problem.odds[block[FIRST_SAMPLE] :]
        largest_error = 0.0
        for slot in range(slot_count):
            totals[slot] = slot_scales[slot] * dot(matrix[slot], sample_scales)
            largest_error = max(largest_error, abs(totals[slot] - 1))
        if largest_error < SINKHORN_TOLERANCE or iteration + 1 == MAX_SINKHORN_ITERATIONS:
            break
        untreated_total = dot(untreated, sample_scales) if untreated_count else 1.0
        for slot in range(slot_count):
            slot_scales[slot] *= untreated_total / totals[slot]

    log_normalizer = sum_values(maxima)
    for i in range(sample_count):
        log_normalizer -= math.log(sample_scales[i] * sample_count)
    for slot in range(slot_count):
        log_normalizer -= math.log(slot_scales[slot])
        row = matrix[slot]
        for i in range(sample_count):
            row[i] *= slot_scales[slot] * sample_scales[i]
    return log_normalizer


@jit_optimized
def apply_dose_tilt(problem: TailProblem, tilt: Tilt, state: DoseTilt) -> tuple[float, float, float]:
    """Set `state` to `tilt`. Return approximations to the log normalizer, and to the mean and the variance of G."""
    mean_gain = problem.score_offset - tilt.slope * problem.variance_offset
    log_normalizer = tilt.strength * mean_gain
    gain_variance = 0.0
    start = 0
    for index in range(len(problem.blocks)):
        block = problem.blocks[index]
        size = block[SLOT_COUNT] * block[SAMPLE_COUNT]
        matrix = state.probabilities[start : start + size].reshape(block[SLOT_COUNT], block[SAMPLE_COUNT])
        start += size
        log_normalizer += _balance_block(problem, block, tilt, state, matrix)
        sample_means = state.buffers[0, : block[SAMPLE_COUNT]]
        gains = state.buffers[1, : block[SAMPLE_COUNT]]
        centered = state.buffers[2, : block[SAMPLE_COUNT]]
        for i in range(len(gains)):
            sample_means[i] = 0.0
        for slot in range(len(matrix)):
            row = matrix[slot]
            _compute_gains(problem, block, slot, tilt, gains)
            for i in range(len(gains)):
                sample_means[i] += row[i] * gains[i]
        mean_gain += sum_values(sample_means)
        for slot in range(len(matrix)):
            row = matrix[slot]
            _compute_gains(problem, block, slot, tilt, gains)
            for i in range(len(gains)):
                centered[i] = row[i] * (gains[i] - sample_means[i])
            count_variance = max(sum_values(row) - dot(row, row), MIN_PROBABILITY)
            gain_variance += max(dot(centered, gains) - sum_values(centered) ** 2 / count_variance, 0.0)
    return log_normalizer, mean_gain, gain_variance


@jit_optimized
def _draw_slot(odds: Floats, is_free: Floats, key: np.uint64, slot: int, batch: DrawBatch, totals: Floats) -> None:
    """Draw a free sample of one block by `odds` for each permutation, and write the free samples' total odds."""
    targets = batch.targets
    samples = batch.samples[slot]
    for draw in range(BATCH_SIZE):
        totals[draw] = 0.0
    for i in range(len(odds)):
        for draw in range(BATCH_SIZE):
            totals[draw] += odds[i] * is_free[i, draw]
    for draw in range(BATCH_SIZE):
        targets[draw] = draw_uniform(key, slot * BATCH_SIZE + draw) * totals[draw]
        samples[draw] = 0
    for i in range(len(odds)):  # The last free sample that is reached with a positive remainder.
        for draw in range(BATCH_SIZE):
            samples[draw] = i if targets[draw] * is_free[i, draw] > 0 else samples[draw]
            targets[draw] -= odds[i] * is_free[i, draw]


@jit_allocating
def draw_doses(problem: TailProblem, state: DoseTilt, key: np.uint64, batch: DrawBatch) -> None:
    """Fill `batch`. Each slot in turn takes a free sample, by the odds that it is in that slot and no later one."""
    totals = np.empty(BATCH_SIZE)
    terms = problem.terms
    for draw in range(BATCH_SIZE):
        batch.scores[draw] = problem.score_offset
        batch.variances[draw] = problem.variance_offset
        batch.log_ratios[draw] = 0.0
    start = 0
    for index in range(len(problem.blocks)):
        block = problem.blocks[index]
        size = block[SLOT_COUNT] * block[SAMPLE_COUNT]
        matrix = state.probabilities[start : start + size].reshape(block[SLOT_COUNT], block[SAMPLE_COUNT])
        start += size
        is_free = np.ones((block[SAMPLE_COUNT], BATCH_SIZE))
        remaining = np.ones(block[SAMPLE_COUNT])
        odds = state.buffers[0, : block[SAMPLE_COUNT]]
        for j in range(len(matrix)):
            slot = block[FIRST_SLOT] + j
            dose = problem.doses[slot]
            for i in range(len(odds)):
                remaining[i] -= matrix[j, i]
                odds[i] = (matrix[j, i] + MIN_PROBABILITY) / (max(remaining[i], 0.0) + MIN_PROBABILITY)
            _draw_slot(odds, is_free, key, slot, batch, totals)
            for draw in range(BATCH_SIZE):
                drawn = batch.samples[slot, draw]
                sample = block[FIRST_SAMPLE] + drawn
                is_free[drawn, draw] = 0.0
                batch.samples[slot, draw] = sample
                batch.log_ratios[draw] += math.log(totals[draw] / ((len(odds) - j) * odds[drawn]))
                batch.scores[draw] += dose * terms[SCORE, sample]
                batch.variances[draw] += dose * (terms[SLOPE, sample] + dose * terms[SQUARE, sample])
