"""The permutations of the centered score test, for one response and many exposures.

The same draws serve two tests: that of each pair, and that of each target over all its responses.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.centered_design import (
    CHUNK_DRAWS,
    EMPTY_ROW,
    STRATUM_GROUPS,
    CenteredDesign,
    Indices,
)
from permscreen.kernels.centered_draws import (
    NOT_STORED,
    Singles,
    Sweep,
    Workspace,
    store_arrangements,
    sum_direct_draws,
    sum_recombined_draws,
)
from permscreen.kernels.centered_statistic import ROUNDING, ObservedPairs, compute_score_variance
from permscreen.kernels.jit import jit_allocating, jit_inline, jit_kernel, jit_no_alloc, jit_optimized
from permscreen.kernels.losses import ABSOLUTE, LEFT, PermutationState, get_loss_bounds
from permscreen.kernels.staged_losses import DIRECT_DRAWS, add_losses, finish_counting, has_stopped, start_stage
from permscreen.kernels.vectors import LANES, fill_vector, load_vector, mask_below, select_if_below, sqrt_lanes

type Limits = NDArray[np.int64]

SQUARE_UNIT = 64.0
MAX_SQUARE = 400.0
"""Squared scores are capped at this and summed as integer multiples of 1 / `SQUARE_UNIT`, so that the sums do not
depend on the order of the responses. 32 bits then hold 167,000 responses."""
HALF_INFORMATION = 25.0
"""A response enters its target's sum with the weight I / (I + this), which is optimal for effects with an SD of 0.2."""
RELISTING_FACTOR = 3
"""The rows to gather are listed again each time the number of running pairs has fallen by this factor."""
SUM, MAXIMUM = range(2)
"""The rows of `TargetDraws.values`."""


class TargetDraws(NamedTuple):
    """Where the statistics of the target test accumulate. `limits` and `starts` have one entry for each pair."""

    limits: Limits
    starts: Limits
    """The column of the observed value. `count_stored_values(limit)` columns of draws follow it."""
    values: NDArray[np.uint32]
    """(2, columns): the weighted sum and the maximum of the squared scores."""


class PairTests(NamedTuple):
    """The tests of one response. All arrays have one entry for each pair."""

    exposures: Limits
    observed: ObservedPairs
    side: int
    limits: Limits
    state: PermutationState
    targets: TargetDraws


@jit_inline
def _add_square(targets: TargetDraws, column: np.uint64, square: np.float32, weight: np.float32) -> None:
    scaled = min(square, np.float32(MAX_SQUARE)) * np.float32(SQUARE_UNIT)
    targets.values[SUM, column] += np.int32(weight * scaled + np.float32(0.5))
    targets.values[MAXIMUM, column] = max(targets.values[MAXIMUM, column], np.uint32(np.int32(scaled)))


@jit_inline
def _get_response_weight(observed: ObservedPairs, entry: int) -> np.float32:
    return np.float32(observed.information[entry] / (observed.information[entry] + HALF_INFORMATION))


@jit_inline
def _add_target_draws(
    targets: TargetDraws, observed: ObservedPairs, entry: int, first_draw: int, count: int, totals: Singles
) -> None:
    weight = _get_response_weight(observed, entry)
    center = np.float32(observed.center[entry])
    variance_offset = np.float32(compute_score_variance(observed.constant[entry], observed.null_variance[entry]))
    variance_slope = np.float32(compute_score_variance(1.0, 0.0))
    start = np.uint64(targets.starts[entry] + 1 + first_draw)
    for draw in range(np.uint64(count)):
        total = totals[0, draw] - center
        _add_square(targets, start + draw, total * total / (variance_offset + variance_slope * totals[1, draw]), weight)


@jit_inline
def _find_losses(observed: ObservedPairs, entry: int, side: int, totals: Singles) -> tuple[int, int]:
    """Return the bit masks of the losses in each tail. An undefined T is a loss in both."""
    low, high = get_loss_bounds(observed.statistic[entry], side, observed.null_scale[entry])
    below = 0
    above = 0
    for start in range(0, CHUNK_DRAWS, LANES):
        total = load_vector(totals, start) - observed.center[entry]
        variance = load_vector(totals, CHUNK_DRAWS + start) + observed.constant[entry]
        spread = variance - total * total * (1 / observed.sample_count[entry])
        spread = select_if_below((variance + observed.constant[entry]) * ROUNDING, spread, spread, np.nan)
        statistic = (sqrt_lanes(total * total) if side == ABSOLUTE else total) / sqrt_lanes(spread)
        below |= (mask_below(fill_vector(totals, high), statistic) ^ 0xFFFF) << start
        above |= (mask_below(statistic, low) ^ 0xFFFF) << start
    return (below if side <= LEFT else above), (below if side == LEFT else above)


@jit_optimized
def _mark_rows(design: CenteredDesign, bounds: Indices, exposures: Limits, entries: Indices, out: Indices) -> None:
    for entry in entries:
        for slot in range(np.uint64(bounds[exposures[entry]]), np.uint64(bounds[exposures[entry] + 1])):
            out[np.uint32(design.slot_rows[slot])] = 1


@jit_allocating
def _create_sweep(design: CenteredDesign, exposures: Limits, storage: Indices, entries: Indices) -> Sweep:
    """List the rows that `entries` read in increasing order, so that the shuffles are read sequentially."""
    rows = np.zeros(len(design.row_starts), np.int32)
    rows[EMPTY_ROW] = 1
    row_bounds = np.zeros(STRATUM_GROUPS + 1, np.int32)
    count = 0
    for group in range(STRATUM_GROUPS):
        _mark_rows(design, design.slot_bounds[group], exposures, entries, rows)
    for group in range(STRATUM_GROUPS):
        for row in range(design.row_bounds[group], design.row_bounds[group + 1]):
            is_read = rows[row]
            rows[count] = row
            count += is_read
        row_bounds[group + 1] = count
    return Sweep(exposures, storage, rows, row_bounds)


@jit_optimized
def _gather_slot_values(design: CenteredDesign, residual: Singles, exposure: int, out: Singles) -> None:
    for group in range(len(design.slot_bounds)):
        bounds = design.slot_bounds[group]
        for slot in range(np.uint64(bounds[exposure]), np.uint64(bounds[exposure + 1])):
            out[slot] = residual[np.uint32(design.slot_samples[slot])]


@jit_inline
def _get_stage_limit(limit: int, is_recombined: bool) -> int:
    if is_recombined:
        return limit if limit > DIRECT_DRAWS else 0
    return min(limit, DIRECT_DRAWS)


@jit_inline
def _use_chunk(tests: PairTests, entry: int, chunk: int, is_recombined: bool, totals: Singles) -> bool:
    """Add one chunk of draws to the tests of the pair and of its target. Return whether either needs another."""
    first_draw = chunk * CHUNK_DRAWS
    target_draws_left = _get_stage_limit(tests.targets.limits[entry], is_recombined) - first_draw
    if target_draws_left > 0:
        count = min(CHUNK_DRAWS, target_draws_left)
        _add_target_draws(
            tests.targets, tests.observed, entry, is_recombined * DIRECT_DRAWS + first_draw, count, totals
        )
    pair_draws_left = _get_stage_limit(tests.limits[entry], is_recombined) - first_draw
    if pair_draws_left > 0 and not has_stopped(tests.state, entry):
        left, right = _find_losses(tests.observed, entry, tests.side, totals)
        add_losses(tests.state, entry, left, right, min(CHUNK_DRAWS, pair_draws_left), is_recombined)
    return target_draws_left > CHUNK_DRAWS or (pair_draws_left > CHUNK_DRAWS and not has_stopped(tests.state, entry))


@jit_no_alloc
def _start_pair(design: CenteredDesign, residual: Singles, tests: PairTests, entry: int, slot_values: Singles) -> None:
    if design.has_outside[tests.exposures[entry]]:
        _gather_slot_values(design, residual, tests.exposures[entry], slot_values)
    if tests.limits[entry]:
        start_stage(tests.state, entry, False)
    if tests.targets.limits[entry]:
        square = np.float32(tests.observed.score[entry] ** 2)
        weight = _get_response_weight(tests.observed, entry)
        _add_square(tests.targets, np.uint64(tests.targets.starts[entry]), square, weight)


@jit_optimized
def _use_direct_chunk(tests: PairTests, entries: Indices, chunk: int, totals: Singles) -> int:
    """Apply `_use_chunk` to `entries`. Move those that need another chunk to the front, and return their number."""
    count = 0
    for entry in entries:
        if _use_chunk(tests, np.uint32(entry), chunk, False, totals[np.uint32(entry)]):
            entries[count] = entry
            count += 1
    return count


@jit_optimized
def _use_recombined_draws(key: np.uint64, tests: PairTests, entry: int, work: Workspace) -> None:
    totals = work.totals[entry]
    chunk = 0
    while True:
        sum_recombined_draws(~key, chunk, work.arrangements, totals)
        if not _use_chunk(tests, np.uint32(entry), chunk, True, totals):
            return
        chunk += 1


@jit_kernel
def run_sweep(
    design: CenteredDesign, residual: Singles, tests: PairTests, entries: Indices, storage: Indices, work: Workspace
) -> None:
    """Draw for `entries` of `tests` from draw 1, until each stops or reaches its limit, and add to its target's draws.

    A pair with a limit of 0 keeps its state, and one with a target limit of 0 adds nothing. Recombined draws need an
    index into `work.group_sums`: a pair whose `storage` is `NOT_STORED` ends at `DIRECT_DRAWS`.
    """
    sweep = _create_sweep(design, tests.exposures, storage, entries)
    for entry in entries:
        _start_pair(design, residual, tests, entry, work.slot_values)
    running = entries.copy()
    listed_count = len(entries)
    chunk = 0
    while len(running):
        sum_direct_draws(design, residual, sweep, running, chunk, work)
        running = running[: _use_direct_chunk(tests, running, chunk, work.totals)]
        chunk += 1
        if RELISTING_FACTOR * len(running) < listed_count:
            sweep = _create_sweep(design, tests.exposures, storage, running)
            listed_count = len(running)
    for entry in entries:
        is_pair_running = tests.limits[entry] > DIRECT_DRAWS and not has_stopped(tests.state, entry)
        if storage[entry] != NOT_STORED and (is_pair_running or tests.targets.limits[entry] > DIRECT_DRAWS):
            if is_pair_running:
                start_stage(tests.state, entry, True)
            store_arrangements(design, residual, tests.exposures[entry], storage[entry], work)
            _use_recombined_draws(design.keys[tests.exposures[entry]], tests, entry, work)
        if tests.limits[entry]:
            finish_counting(tests.state, entry)
