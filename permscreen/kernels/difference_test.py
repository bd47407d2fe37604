"""The permutation test of a difference of effects. Treatment is permuted within the strata of each side.

A pair's samples are collected from shared sets when it is tested, so nothing is stored for each exposure.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.difference_statistic import (
    COUNT,
    GROUP_COUNT,
    GROUP_FIELD_COUNT,
    MM,
    MOMENT_COUNT,
    POISSON_M,
    YM,
    YY,
    Floats,
    M,
    Y,
    compute_difference_statistic,
)
from permscreen.kernels.draws import SHARED, SIZE, SLOTS, START, allocate_picks, create_shuffler, draw_permutations
from permscreen.kernels.jit import jit_allocating, jit_inline, jit_kernel, jit_no_alloc
from permscreen.kernels.losses import PermutationState, count_losses, is_running
from permscreen.kernels.vectors import LANES

type Indices = NDArray[np.int64]

POOL_SET, TREATED_SET, MODIFIER_SET, SET_COUNT = range(4)
COMPARISON_SAMPLES_PER_DEPTH_BIN = 15
MAX_DEPTH_BINS = 8


class DifferenceLayout(NamedTuple):
    """An analysis with its samples sorted by stratum and depth. See `screen.analysis.DifferenceDesign`."""

    set_starts: Indices
    set_samples: Indices
    """Set i is `set_samples[set_starts[i]:set_starts[i + 1]]`, sorted."""
    exposure_sets: Indices
    """(exposures, 3): POOL_SET, TREATED_SET and MODIFIER_SET."""
    is_first_side: NDArray[np.bool_]
    target_counts: Indices
    strata: Indices
    depths: Floats
    keys: NDArray[np.uint64]
    is_log: bool
    variance_scale: float


class PairTable(NamedTuple):
    """The strata of one pair that have both treated and comparison samples, those of the first side first."""

    values: Floats
    strata: Indices
    """As `kernels.draws` defines them. Their rows index `values`."""
    treated: Floats
    totals: Floats
    first_side_count: int


@jit_inline
def _add_sample(values: Floats, sample: int, moments: Floats) -> None:
    y = values[sample, 0]
    mean = values[sample, 1]
    moments[COUNT] += 1
    moments[Y] += y
    moments[M] += mean
    moments[YY] += y * y
    moments[YM] += y * mean
    moments[MM] += mean * mean
    moments[POISSON_M] += values[sample, 2]


@jit_inline
def _get_set_bounds(layout: DifferenceLayout, exposure: int, role: int) -> tuple[int, int]:
    index = layout.exposure_sets[exposure, role]
    return layout.set_starts[index], layout.set_starts[index + 1]


@jit_no_alloc
def _collect_side(
    layout: DifferenceLayout, exposure: int, is_first_side: bool, samples: Indices, is_treated: NDArray[np.bool_]
) -> int:
    """Merge the three sets of `exposure`, write the samples of one side, and return their number."""
    pool_index, pool_stop = _get_set_bounds(layout, exposure, POOL_SET)
    treated_index, treated_stop = _get_set_bounds(layout, exposure, TREATED_SET)
    modifier_index, modifier_stop = _get_set_bounds(layout, exposure, MODIFIER_SET)
    end = len(layout.strata)
    count = 0
    while True:
        next_pool = layout.set_samples[pool_index] if pool_index < pool_stop else end
        next_treated = layout.set_samples[treated_index] if treated_index < treated_stop else end
        next_modifier = layout.set_samples[modifier_index] if modifier_index < modifier_stop else end
        sample = min(next_pool, next_treated, next_modifier)
        if sample == end:
            return count
        has_treatment = sample == next_treated
        has_modifier = sample == next_modifier
        pool_index += sample == next_pool
        treated_index += has_treatment
        modifier_index += has_modifier
        has_other_target = 0 < int(has_treatment) + int(has_modifier) < layout.target_counts[sample]
        if (has_modifier or layout.is_first_side[sample]) == is_first_side and not has_other_target:
            samples[count] = sample
            is_treated[count] = has_treatment
            count += 1


@jit_no_alloc
def _append_bins(
    layout: DifferenceLayout, samples: Indices, is_treated: NDArray[np.bool_], start: int, stop: int, bounds: Indices
) -> int:
    """Cut the strata of `samples[start:stop]` into bins of depth, and return how many have both kinds of sample.

    The start and stop of each such bin are written to `bounds`. Equal depths share a bin.
    """
    bin_total = 0
    while start < stop:
        end = start
        comparison_count = 0
        while end < stop and layout.strata[samples[end]] == layout.strata[samples[start]]:
            comparison_count += not is_treated[end]
            end += 1
        bin_count = min(max(comparison_count // COMPARISON_SAMPLES_PER_DEPTH_BIN, 1), MAX_DEPTH_BINS)
        bin_start = start
        treated_count = 0
        number = 1
        for row in range(start, end):
            treated_count += is_treated[row]
            is_due = (row + 1 - start) * bin_count >= number * (end - start)
            if row + 1 == end or (is_due and layout.depths[samples[row + 1]] != layout.depths[samples[row]]):
                if 0 < treated_count <= row - bin_start:
                    bounds[bin_total, 0] = bin_start
                    bounds[bin_total, 1] = row + 1
                    bin_total += 1
                bin_start = row + 1
                treated_count = 0
                number += 1
        start = end
    return bin_total


@jit_allocating
def _build_pair_table(layout: DifferenceLayout, values: Floats, exposure: int, common_effect: float) -> PairTable:
    """Return the table of `exposure`, with `common_effect` included in the null means of its treated samples."""
    capacity = 0
    for role in range(SET_COUNT):
        start, stop = _get_set_bounds(layout, exposure, role)
        capacity += stop - start
    samples = np.empty(capacity, np.int64)
    is_treated = np.empty(capacity, np.bool_)
    bounds = np.empty((capacity // 2, 2), np.int64)
    middle = _collect_side(layout, exposure, True, samples, is_treated)
    stop = middle + _collect_side(layout, exposure, False, samples[middle:], is_treated[middle:])
    first_side_count = _append_bins(layout, samples, is_treated, 0, middle, bounds)
    count = first_side_count + _append_bins(layout, samples, is_treated, middle, stop, bounds[first_side_count:])

    factor = math.exp(common_effect) if layout.is_log else 1.0
    shift = 0.0 if layout.is_log else common_effect
    pair_values = np.empty((stop, values.shape[1]))
    for row in range(stop):
        pair_values[row, 0] = values[samples[row], 0] - shift * is_treated[row]
        for column in range(1, values.shape[1]):
            pair_values[row, column] = values[samples[row], column] * (factor if is_treated[row] else 1.0)
    strata = np.zeros((count, SLOTS + 1), np.int64)
    treated = np.zeros((count, MOMENT_COUNT))
    totals = np.zeros((count, MOMENT_COUNT))
    for stratum in range(count):
        for row in range(bounds[stratum, 0], bounds[stratum, 1]):
            _add_sample(pair_values, row, totals[stratum])
            if is_treated[row]:
                _add_sample(pair_values, row, treated[stratum])
        strata[stratum, START] = bounds[stratum, 0]
        strata[stratum, SHARED] = totals[stratum, COUNT]
        strata[stratum, SIZE] = totals[stratum, COUNT]
        strata[stratum, SLOTS] = treated[stratum, COUNT]
    return PairTable(pair_values, strata, treated, totals, first_side_count)


@jit_no_alloc
def _has_enough_samples(strata: Indices, min_count: int) -> bool:
    treated_count = 0
    sample_count = 0
    for stratum in range(len(strata)):
        treated_count += strata[stratum, SLOTS]
        sample_count += strata[stratum, SIZE]
    return min(treated_count, sample_count - treated_count) >= min_count


@jit_kernel
def observe_differences(
    layout: DifferenceLayout, values: Floats, exposures: Indices, min_count: int
) -> tuple[Floats, Floats]:
    """Return each exposure's statistic and its table of groups. Both are NaN if a group has under `min_count` samples.

    `values` has shape (samples, 3): y, m and wm, as `kernels.difference_statistic` defines them.
    """
    statistics = np.full(len(exposures), np.nan)
    groups = np.full((len(exposures), GROUP_COUNT, GROUP_FIELD_COUNT), np.nan)
    for entry in range(len(exposures)):
        table = _build_pair_table(layout, values, exposures[entry], 0.0)
        middle = table.first_side_count
        strata = table.strata
        if _has_enough_samples(strata[:middle], min_count) and _has_enough_samples(strata[middle:], min_count):
            statistics[entry] = compute_difference_statistic(
                table.treated, table.totals, middle, layout.is_log, layout.variance_scale, groups[entry]
            )
    return statistics, groups


@jit_no_alloc
def _sum_picked_samples(table: PairTable, picks: NDArray[np.uint32], lane: int) -> None:
    """Replace `table.treated` by the moments of the samples that one permutation picks."""
    slot = 0
    for stratum in range(len(table.strata)):
        moments = table.treated[stratum]
        for moment in range(MOMENT_COUNT):
            moments[moment] = 0.0
        for _ in range(table.strata[stratum, SLOTS]):
            _add_sample(table.values, picks[slot, lane], moments)
            slot += 1


@jit_kernel
def permute_differences(
    layout: DifferenceLayout,
    values: Floats,
    exposures: Indices,
    state: PermutationState,
    limits: Indices,
    side: int,
    null_scales: Floats,
    min_loss_rates: Floats,
    common_effects: Floats,
) -> None:
    """Draw for each running pair of `state` until it stops or reaches its entry of `limits`.

    A draw also counts as a loss if the pair would otherwise have fewer than `min_loss_rates` losses for each draw, so
    its p-value is at least that of the permutations and at least that rate. `common_effects`, on the scale of the
    link, are removed from the treated samples before they are permuted.
    """
    groups = np.empty((GROUP_COUNT, GROUP_FIELD_COUNT))
    statistic = np.empty(1)
    for entry in range(len(exposures)):
        if not is_running(state, entry, limits[entry]):
            continue
        table = _build_pair_table(layout, values, exposures[entry], common_effects[entry])
        shuffler = create_shuffler(table.strata)
        picks = allocate_picks(1, len(shuffler.slots))[0]
        drawn_block = -1
        while is_running(state, entry, limits[entry]):
            block, lane = divmod(state.draws[entry], LANES)
            statistic[0] = np.nan
            if min(state.left[entry], state.right[entry]) + 1 > (state.draws[entry] + 1) * min_loss_rates[entry]:
                if block != drawn_block:
                    draw_permutations(shuffler, layout.keys[exposures[entry]], block, 1, picks)
                    drawn_block = block
                _sum_picked_samples(table, picks, lane)
                statistic[0] = compute_difference_statistic(
                    table.treated, table.totals, table.first_side_count, layout.is_log, layout.variance_scale, groups
                )
            count_losses(state, entry, side, statistic, null_scales[entry])
