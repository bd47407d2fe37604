"""The permutation test of one response against many exposures, where samples are wells, animals or donors."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.algebra import Floats
from permscreen.kernels.arrangements import compute_upper_tail, count_log_arrangements, enumerate_sums, sort_doses
from permscreen.kernels.draws import allocate_picks, create_shuffler, draw_permutations
from permscreen.kernels.families import GlmFamily
from permscreen.kernels.guide_variation import compute_null_scale
from permscreen.kernels.jit import jit_allocating, jit_kernel
from permscreen.kernels.likelihood import GlmData
from permscreen.kernels.losses import ABSOLUTE, BOTH, LEFT, RIGHT, PermutationState, count_losses, is_running
from permscreen.kernels.pairs import Indices, Pair, Pool, TreatedSamples, build_pair, extract_pair_data
from permscreen.kernels.sample_statistic import (
    SampleStatistic,
    build_sample_statistic,
    fit_sample_model,
    studentize_sums,
    sum_picked_rows,
)
from permscreen.kernels.score import is_too_sparse
from permscreen.kernels.status_codes import NO_INFORMATION, TOO_FEW_COUNTS
from permscreen.kernels.vectors import LANES

MAX_ENUMERATED_ARRANGEMENTS = 20_000
"""Covers 8 samples against 8, 14 matched pairs, and 3 against 47."""


class SampleTestSpec(NamedTuple):
    """What all responses of an analysis share."""

    family: GlmFamily
    min_nonzero: int
    side: int
    treated_samples: TreatedSamples
    cell_counts: Floats
    """Of each sample, in the order of the data."""
    keys: NDArray[np.uint64]
    guide_variances: Floats
    """`keys` and `guide_variances` have an entry for each exposure."""


@jit_allocating
def _evaluate_sums(statistic: SampleStatistic, sums: Floats) -> Floats:
    values = np.empty(len(sums))
    studentize_sums(statistic, sums, values)
    return values


@jit_allocating
def _evaluate_observed(statistic: SampleStatistic, pair: Pair) -> float:
    sums = np.empty((1, statistic.rows.shape[1]))
    sum_picked_rows(statistic.rows, pair.doses, pair.treated.reshape(len(pair.treated), 1), sums)
    return _evaluate_sums(statistic, sums)[0]


@jit_allocating
def _draw_until_stopped(
    statistic: SampleStatistic,
    pair: Pair,
    key: np.uint64,
    side: int,
    null_scale: float,
    state: PermutationState,
    entry: int,
    limit: int,
) -> None:
    shuffler = create_shuffler(pair.strata)
    picks = allocate_picks(1, len(pair.treated))[0]
    sums = np.empty((LANES, statistic.rows.shape[1]))
    values = np.empty(LANES)
    while is_running(state, entry, limit):
        block, first_lane = divmod(state.draws[entry], LANES)
        draw_permutations(shuffler, key, block, 1, picks)
        sum_picked_rows(statistic.rows, pair.doses, picks, sums)
        studentize_sums(statistic, sums, values)
        count_losses(state, entry, side, values[first_lane : min(LANES, limit - block * LANES)], null_scale)


@jit_allocating
def _estimate_tail(statistic: SampleStatistic, pair: Pair, observed: float, side: int) -> float:
    """Return the p-value of unlimited permutations, or NaN where T is not close to a sum over the treated samples."""
    rank = statistic.rows.shape[1] - 1
    degrees_of_freedom = statistic.degrees_of_freedom
    # ‖ν‖² has a relative SD of √(2·rank) / degrees_of_freedom, and the log of the tail moves T²/2 times as much.
    if observed**2 * math.sqrt(rank) > degrees_of_freedom:
        return np.nan
    for dose in pair.doses:
        if dose != pair.doses[0]:
            return np.nan
    norm = math.sqrt(statistic.exposure_sum_of_squares * degrees_of_freedom / (degrees_of_freedom + rank))
    values = np.empty(len(statistic.rows))
    tail = 0.0
    for sign in (-1.0, 1.0):
        is_observed_tail = sign * observed > 0
        if is_observed_tail or side == ABSOLUTE:
            for i in range(len(values)):
                values[i] = sign * pair.doses[0] * statistic.rows[i, 0]
            tail += compute_upper_tail(pair.strata, values, abs(observed) * norm)
    if tail == 0 or (side == LEFT and observed > 0) or (side == RIGHT and observed < 0):
        return np.nan
    return 2 * tail if side == BOTH else tail


@jit_kernel
def run_sample_test(
    spec: SampleTestSpec,
    data: GlmData,
    pool: Pool,
    exposures: Indices,
    entries: Indices,
    state: PermutationState,
    exact_state: PermutationState,
    limit: int,
    tails: Floats,
) -> None:
    """Test the `entries` of `exposures`, which all use `pool`.

    Parameters
    ----------
    spec : SampleTestSpec
    data : GlmData
        The response over all samples of the analysis.
    pool : Pool
    exposures, entries : ndarray
    state : PermutationState
        Receives each pair's status and statistic. A pair with over `MAX_ENUMERATED_ARRANGEMENTS` arrangements draws
        until it stops or has `limit` draws.
    exact_state : PermutationState
        Zeroed, and without loss times. For each other pair it receives the arrangements as draws, and their losses.
    limit : int
    tails : ndarray of shape (len(exposures),) or (0,)
        If not empty, receives the tail p-value of the pairs that are not enumerated.
    """
    cell_count_data = GlmData(data.z, spec.cell_counts, data.runs, data.frequencies, data.offset)
    for entry in entries:
        exposure = exposures[entry]
        pool_pair = build_pair(pool, spec.treated_samples, exposure)
        if len(pool_pair.strata) == 0:
            state.status[entry] = NO_INFORMATION
            continue
        pair_data, _, pair = extract_pair_data(data, pool, pool_pair)
        nonzero_count = 0.0
        for value in pair_data.y:
            nonzero_count += value != 0
        if is_too_sparse(nonzero_count, len(pair_data.y), spec.min_nonzero):
            state.status[entry] = TOO_FEW_COUNTS
            continue
        cell_counts = extract_pair_data(cell_count_data, pool, pool_pair)[0].y
        fit = fit_sample_model(pair_data, cell_counts, spec.family, pool.group_count)
        statistic = build_sample_statistic(pair_data, fit, pair)
        observed = _evaluate_observed(statistic, pair) if statistic.degrees_of_freedom else np.nan
        if np.isnan(observed):
            state.status[entry] = NO_INFORMATION
            continue
        null_scale = compute_null_scale(spec.guide_variances[exposure], statistic.information, observed, spec.side)
        state.statistic[entry] = observed / null_scale

        sorted_doses = sort_doses(pair)
        if count_log_arrangements(pair.strata, sorted_doses) <= math.log(MAX_ENUMERATED_ARRANGEMENTS):
            exact_state.statistic[entry] = state.statistic[entry]
            values = _evaluate_sums(statistic, enumerate_sums(pair.strata, sorted_doses, statistic.rows))
            count_losses(exact_state, entry, spec.side, values, null_scale)
        elif len(tails):
            tails[entry] = _estimate_tail(statistic, pair, state.statistic[entry], spec.side)
        else:
            _draw_until_stopped(statistic, pair, spec.keys[exposure], spec.side, null_scale, state, entry, limit)
