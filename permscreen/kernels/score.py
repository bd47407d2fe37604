"""The permutation score test of one response against many exposures (Ai and Niu, Algorithm 2)."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.algebra import Floats
from permscreen.kernels.draws import Picks, Shuffler, allocate_picks, create_shuffler, draw_permutations
from permscreen.kernels.families import LOG, GlmFamily
from permscreen.kernels.glm import Penalty, fit_glm
from permscreen.kernels.guide_variation import adjust_for_skew, compute_null_scale
from permscreen.kernels.jit import jit_allocating, jit_kernel, jit_no_alloc
from permscreen.kernels.losses import PermutationState, count_losses, is_running
from permscreen.kernels.pairs import (
    Indices,
    Pair,
    Pool,
    TreatedSamples,
    build_pair,
    count_pair_samples,
    extract_pair_data,
)
from permscreen.kernels.score_rows import NONZERO, ScoreTable, build_score_table, compute_pair_sums
from permscreen.kernels.score_setup import LackOfFit, build_statistic, compute_information
from permscreen.kernels.score_statistic import MAX_BLOCKS, ScoreStatistic, evaluate_observed, evaluate_permutations
from permscreen.kernels.score_tail import sample_tail_probability
from permscreen.kernels.status_codes import NO_INFORMATION, TESTED, TOO_FEW_COUNTS
from permscreen.kernels.vectors import LANES

NULL_FIT_AUTO, NULL_FIT_GENE, NULL_FIT_PAIR = range(3)
NULL_FITS = {"auto": NULL_FIT_AUTO, "gene": NULL_FIT_GENE, "pair": NULL_FIT_PAIR}

REFIT_MIN_OFFSET = 0.1
"""`null_fit: auto` refits only above this offset: on the log scale, or in standard deviations of one sample."""
REFIT_MIN_Z = 4
"""`null_fit: auto` refits only if the lack of fit is this many standard errors above its expected value."""
BATCH_FRACTION = 0.75
"""The fraction of a pair's predicted remaining permutations that is evaluated in one batch."""
PRIOR_DRAWS = 4
PRIOR_LOSSES = 2
"""Pseudo-counts in the loss rate that predicts the remaining permutations."""


class ScoreTestSpec(NamedTuple):
    """The parameters of the test on one analysis."""

    family: GlmFamily
    ridge: Penalty
    null_fit: int
    min_nonzero: int
    side: int
    targets: TreatedSamples
    keys: NDArray[np.uint64]
    """(exposures,): random stream keys."""
    guide_variances: Floats = np.empty(0)
    """(exposures,) or empty: the variance that guide effects add to the coefficient of X."""


@jit_no_alloc
def is_too_sparse(nonzero_count: float, sample_count: int, min_nonzero: int) -> bool:
    """Return whether a pair has too few non-zero responses to be tested. All test methods use this filter.

    The counts are over treated and comparison samples together, so the filter does not depend on the labels.
    A pair with fewer than `2 * min_nonzero` samples passes if half of them are non-zero.
    """
    return nonzero_count < min(min_nonzero, sample_count / 2)


@jit_no_alloc
def _needs_refit(lack_of_fit: LackOfFit, family: GlmFamily, sample_count: int) -> bool:
    """Return whether the response's null fit is biased on the pair's samples, both significantly and materially."""
    excess = lack_of_fit.distance - lack_of_fit.expected_distance
    standard_error = np.sqrt(2 / lack_of_fit.rank) * lack_of_fit.expected_distance
    unit_offset_distance = sample_count * lack_of_fit.expected_distance / lack_of_fit.rank
    if family.link == LOG:
        unit_offset_distance = min(unit_offset_distance, lack_of_fit.total_weight)
    return excess > REFIT_MIN_Z * standard_error and excess > REFIT_MIN_OFFSET**2 * unit_offset_distance


@jit_allocating
def prepare_pair(
    spec: ScoreTestSpec, table: ScoreTable, pool: Pool, pair: Pair
) -> tuple[int, Pair, ScoreStatistic, float]:
    """Return the status, the pair, its statistic and the unit of ε, refitting as `spec.null_fit` requires.

    After a refit, the returned pair indexes the rows of the returned statistic, not those of `table`.
    """
    sample_count = count_pair_samples(pair)
    is_refitted = False
    while True:
        sums, group_ends = compute_pair_sums(table, pool, pair)
        statistic, lack_of_fit = build_statistic(table, pair, sums, group_ends, spec.ridge.matrix)
        nonzero_count = 0.0
        for group in range(len(group_ends)):
            nonzero_count += sums.first[group, NONZERO, 0]
        if is_too_sparse(nonzero_count, sample_count, spec.min_nonzero):
            return TOO_FEW_COUNTS, pair, statistic, table.residual_unit
        needs_refit = spec.null_fit == NULL_FIT_PAIR or (
            spec.null_fit == NULL_FIT_AUTO and _needs_refit(lack_of_fit, spec.family, sample_count)
        )
        if is_refitted or not needs_refit or sample_count == len(table.frame.y):
            return TESTED, pair, statistic, table.residual_unit
        data, pool, pair = extract_pair_data(table.frame, pool, pair)
        fit = fit_glm(data, spec.family, pool.group_count, spec.ridge)
        table = build_score_table(data, fit, pool, np.int64(0), table.information_scale > 0)
        is_refitted = True


@jit_no_alloc
def _choose_block_count(state: PermutationState, entry: int, max_draws: int) -> int:
    """Return the number of blocks to evaluate at once. Large batches are faster, but overrun the stopping time."""
    loss_limit = state.loss_times.shape[1]
    loss_count = min(state.left[entry], state.right[entry])
    remaining_draws = np.inf
    if loss_limit:
        remaining_draws = (loss_limit - loss_count) * (state.draws[entry] + PRIOR_DRAWS) / (loss_count + PRIOR_LOSSES)
    block_count = int(min(remaining_draws * BATCH_FRACTION / LANES + 1, MAX_BLOCKS))
    return min(block_count, (max_draws + LANES - 1) // LANES)


@jit_no_alloc
def _permute_until_stop(
    statistic: ScoreStatistic,
    shuffler: Shuffler,
    key: np.uint64,
    side: int,
    null_scale: float,
    state: PermutationState,
    entry: int,
    limit: int,
    picks: Picks,
    null_statistics: Floats,
) -> None:
    """Count the losses of `entry` until it stops or has `limit` draws. `picks` and `null_statistics` are buffers."""
    while is_running(state, entry, limit):
        first_block, counted_lanes = divmod(state.draws[entry], LANES)
        max_draws = limit - first_block * LANES
        block_count = _choose_block_count(state, entry, max_draws)
        for block in range(block_count):
            draw_permutations(shuffler, key, first_block + block, statistic.rows.shape[1], picks[block])
        evaluate_permutations(statistic, picks[:block_count], null_statistics)
        stop = min(block_count * LANES, max_draws)
        count_losses(state, entry, side, null_statistics[counted_lanes:stop], null_scale)


@jit_kernel
def run_score_test(
    spec: ScoreTestSpec,
    table: ScoreTable,
    pool: Pool,
    exposures: Indices,
    entries: Indices,
    state: PermutationState,
    limits: Indices,
    tail_p_values: Floats,
    has_doses: bool | None,
) -> None:
    """Compute observed statistics, run permutations and, optionally, estimate tail p-values.

    One kernel does all three, so that the code they share is compiled once.

    Parameters
    ----------
    spec, table, pool
        The test, the response's rows, and the comparison samples that those rows describe.
    exposures : (pairs,) int64 array
        The exposure index of each entry of `state`.
    entries : int64 array
        The entries to process: those whose exposure is compared with `pool`.
    state : PermutationState
        Updated in place.
    limits : (pairs,) int64 array
        The maximum total number of draws of each entry. An entry with a negative limit is skipped.
    tail_p_values : (pairs,) or (0,) float64 array
        Output. If it is empty, no tail is estimated.
    has_doses : True or None
        None if all exposures are binary, which omits the code for doses from compilation.
    """
    null_statistics = np.empty(MAX_BLOCKS * LANES)
    for entry in entries:
        if limits[entry] < 0:
            continue
        pair = build_pair(pool, spec.targets, exposures[entry])
        if len(pair.strata) == 0:
            state.status[entry] = NO_INFORMATION
            continue
        status, pair, statistic, residual_unit = prepare_pair(spec, table, pool, pair)
        null_scale = 1.0
        if status == TESTED:
            observed = evaluate_observed(statistic, pair)
            guide_variance = spec.guide_variances[exposures[entry]] if len(spec.guide_variances) else 0.0
            if np.isnan(observed):
                status = NO_INFORMATION
            elif guide_variance > 0:
                information = compute_information(statistic, pair, residual_unit)
                if spec.family.link == LOG and has_doses is None:
                    guide_variance = adjust_for_skew(guide_variance, information, observed)
                null_scale = compute_null_scale(guide_variance, information, observed, spec.side)
            state.statistic[entry] = observed / null_scale
        state.status[entry] = status
        key = spec.keys[exposures[entry]]
        if len(tail_p_values) and status == TESTED:
            tail_p_values[entry] = sample_tail_probability(statistic, pair, spec.side, key, has_doses, null_scale)
        shuffler = create_shuffler(pair.strata)
        picks = allocate_picks(MAX_BLOCKS, len(pair.treated))
        _permute_until_stop(
            statistic, shuffler, key, spec.side, null_scale, state, entry, limits[entry], picks, null_statistics
        )
