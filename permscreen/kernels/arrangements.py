"""Exact permutation distributions of sums over the treated samples, for pairs with few samples.

Each pair here is over its own samples alone, as `extract_pair_data` returns it.
"""

import math

import numpy as np

from permscreen.kernels.algebra import Floats
from permscreen.kernels.draws import SIZE, SLOTS, START
from permscreen.kernels.jit import jit_allocating, jit_no_alloc, jit_optimized
from permscreen.kernels.pairs import Indices, Pair

GRID_POINTS_PER_TREATED = 64
MAX_CONVOLUTION_OPERATIONS = 2**27
FIRST_ROW, STOP_ROW, FOLLOWS_EQUAL_DOSE = range(3)
"""The columns of a table of slots."""


@jit_allocating
def sort_doses(pair: Pair) -> Floats:
    """Return the doses in ascending order within each stratum."""
    doses = pair.doses.copy()
    first_slot = 0
    for stratum in range(len(pair.strata)):
        for slot in range(first_slot, first_slot + pair.strata[stratum, SLOTS]):
            dose = doses[slot]
            index = slot
            while index > first_slot and doses[index - 1] > dose:
                doses[index] = doses[index - 1]
                index -= 1
            doses[index] = dose
        first_slot += pair.strata[stratum, SLOTS]
    return doses


@jit_no_alloc
def count_log_arrangements(strata: Indices, sorted_doses: Floats) -> float:
    """Return the log of the number of distinct assignments of `sorted_doses` to the samples of their strata."""
    log_count = 0.0
    slot = 0
    for stratum in range(len(strata)):
        tie_count = 0
        for rank in range(strata[stratum, SLOTS]):
            tie_count = tie_count + 1 if rank and sorted_doses[slot] == sorted_doses[slot - 1] else 1
            log_count += math.log((strata[stratum, SIZE] - rank) / tie_count)
            slot += 1
    return log_count


@jit_allocating
def _build_slot_table(strata: Indices, sorted_doses: Floats) -> Indices:
    """Slots of equal dose take ascending rows, so each slot leaves one row for every later slot of its dose."""
    slots = np.zeros((len(sorted_doses), 3), np.int64)
    slot = len(slots)
    for stratum in range(len(strata) - 1, -1, -1):
        stop_row = strata[stratum, START] + strata[stratum, SIZE]
        reserved_count = 0
        for rank in range(strata[stratum, SLOTS] - 1, -1, -1):
            slot -= 1
            follows_equal_dose = rank > 0 and sorted_doses[slot] == sorted_doses[slot - 1]
            slots[slot, FIRST_ROW] = strata[stratum, START]
            slots[slot, STOP_ROW] = stop_row - reserved_count
            slots[slot, FOLLOWS_EQUAL_DOSE] = follows_equal_dose
            reserved_count = reserved_count + 1 if follows_equal_dose else 0
    return slots


@jit_optimized
def _search_arrangements(
    slots: Indices, doses: Floats, rows: Floats, picks: Indices, is_picked: Indices, partial: Floats, out: Floats
) -> None:
    """Depth-first search. `partial[slot]` holds the sums over the slots before `slot`."""
    last_slot = len(slots) - 1
    arrangement = 0
    slot = 0
    row = slots[0, FIRST_ROW]
    while slot >= 0:
        if row >= slots[slot, STOP_ROW]:
            slot -= 1
            if slot >= 0:
                is_picked[picks[slot]] = 0
                row = picks[slot] + 1
        elif is_picked[row]:
            row += 1
        elif slot == last_slot:
            for column in range(rows.shape[1]):
                out[arrangement, column] = partial[slot, column] + doses[slot] * rows[row, column]
            arrangement += 1
            row += 1
        else:
            for column in range(rows.shape[1]):
                partial[slot + 1, column] = partial[slot, column] + doses[slot] * rows[row, column]
            picks[slot] = row
            is_picked[row] = 1
            slot += 1
            row = row + 1 if slots[slot, FOLLOWS_EQUAL_DOSE] else slots[slot, FIRST_ROW]


@jit_allocating
def enumerate_sums(strata: Indices, sorted_doses: Floats, rows: Floats) -> Floats:
    """Return Σ dose·row for every distinct arrangement, the observed one included.

    Parameters
    ----------
    strata : ndarray
        `Pair.strata`.
    sorted_doses : ndarray of shape (treated,)
        From `sort_doses`.
    rows : ndarray of shape (samples, columns)

    Returns
    -------
    ndarray of shape (arrangements, columns)
    """
    sums = np.empty((round(math.exp(count_log_arrangements(strata, sorted_doses))), rows.shape[1]))
    picks = np.zeros(len(sorted_doses), np.int64)
    is_picked = np.zeros(len(rows), np.int64)
    partial = np.zeros((len(sorted_doses), rows.shape[1]))
    _search_arrangements(_build_slot_table(strata, sorted_doses), sorted_doses, rows, picks, is_picked, partial, sums)
    return sums


@jit_optimized
def _convolve_stratum(costs: Indices, table: Floats) -> None:
    """Add a random subset of `len(table) - 1` of `costs` to the distribution in `table[0]`; leave it in the last row.

    `table[j, c]` is the probability that j of the samples so far are picked, at a total cost of c.
    """
    treated_count = len(table) - 1
    for index in range(len(costs)):
        remaining_count = len(costs) - index
        for picked in range(min(index, treated_count - 1), max(treated_count - remaining_count, 0) - 1, -1):
            probability = (treated_count - picked) / remaining_count
            source = table[picked]
            destination = table[picked + 1, costs[index] :]
            for cost in range(len(destination)):
                destination[cost] += probability * source[cost]
            for cost in range(len(source)):
                source[cost] *= 1 - probability


@jit_allocating
def compute_upper_tail(strata: Indices, values: Floats, threshold: float) -> float:
    """Return the probability that `values`, summed over the treated samples of a permutation, reach `threshold`.

    Each value becomes its distance below the stratum's largest, rounded to a grid, and the distribution of the total
    distance is convolved exactly. The threshold is relaxed by over 3 SD of the rounding error, so that the result errs
    upward. It is NaN if the work would exceed `MAX_CONVOLUTION_OPERATIONS`.
    """
    distances = np.empty(len(values))
    budget = -threshold
    treated_count = 0
    transition_count = 0
    for stratum in range(len(strata)):
        start = strata[stratum, START]
        stop = start + strata[stratum, SIZE]
        largest = -np.inf
        for i in range(start, stop):
            largest = max(largest, values[i])
        for i in range(start, stop):
            distances[i] = largest - values[i]
        budget += strata[stratum, SLOTS] * largest
        treated_count += strata[stratum, SLOTS]
        transition_count += strata[stratum, SLOTS] * (strata[stratum, SIZE] - strata[stratum, SLOTS] + 1)
    grid_size = GRID_POINTS_PER_TREATED * treated_count
    if transition_count * grid_size > MAX_CONVOLUTION_OPERATIONS:
        return np.nan
    spacing = max(budget, 1e-9 * abs(threshold)) / grid_size  # The floor absorbs rounding where the budget is 0.
    distribution = np.zeros(grid_size + math.ceil(math.sqrt(treated_count)) + 1)
    distribution[0] = 1.0
    costs = np.empty(len(values), np.int64)
    for i in range(len(values)):
        costs[i] = round(min(distances[i] / spacing, len(distribution)))
    for stratum in range(len(strata)):
        table = np.zeros((strata[stratum, SLOTS] + 1, len(distribution)))
        for cost in range(len(distribution)):
            table[0, cost] = distribution[cost]
        _convolve_stratum(costs[strata[stratum, START] : strata[stratum, START] + strata[stratum, SIZE]], table)
        distribution = table[-1]
    tail = 0.0
    for probability in distribution:
        tail += probability
    return tail
