"""Tail p-values of the stratum-centered statistic of a binary X.

With f the treated fraction of a sample's stratum, N = Σ (x − f)·ε, V = Σ (x − f)²·ε² and T = N / √(V − N²/n).
"""

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.algebra import Floats
from permscreen.kernels.draws import EXTRA, SHARED, SIZE, SLOTS, START
from permscreen.kernels.jit import jit_kernel, jit_optimized
from permscreen.kernels.losses import ABSOLUTE, BOTH, LEFT
from permscreen.kernels.pairs import Indices, Pair, Pool, TreatedSamples, build_pair, count_pair_samples
from permscreen.kernels.saddlepoint import approximate_tail
from permscreen.kernels.tail import MIN_P_VALUE, compute_variance_range, convert_threshold, relax_threshold, sample_tail
from permscreen.kernels.tail_problem import SCORE, SLOPE, LinearTerms, build_tail_problem


@jit_optimized
def _compute_terms(residual: Floats, pool: Pool, pair: Pair, terms: Floats) -> float:
    """Write the terms of the rows in the pair's strata, and return the constant of V."""
    score = terms[SCORE]
    slope = terms[SLOPE]
    pool_size = pool.bounds[-1] - pool.bounds[0]
    pool_residual = residual[pool.bounds[0] :]
    for i in range(len(pair.extra)):
        score[pool_size + i] = residual[pair.extra[i]]
    variance_offset = 0.0
    for index in range(len(pair.strata)):
        stratum = pair.strata[index]
        shared_rows = range(stratum[START], stratum[START] + stratum[SHARED])
        extra_rows = range(stratum[EXTRA], stratum[EXTRA] + stratum[SIZE] - stratum[SHARED])
        total = 0.0
        squares = 0.0
        for row in shared_rows:
            score[np.uint64(row)] = pool_residual[np.uint64(row)]
        for rows in (shared_rows, extra_rows):
            for row in rows:
                total += score[np.uint64(row)]
                squares += score[np.uint64(row)] ** 2
        fraction = stratum[SLOTS] / stratum[SIZE]
        mean = total / stratum[SIZE]
        for rows in (shared_rows, extra_rows):
            for row in rows:
                slope[np.uint64(row)] = (1 - 2 * fraction) * score[np.uint64(row)] ** 2
                score[np.uint64(row)] -= mean
        variance_offset += fraction * fraction * squares
    return variance_offset


@jit_kernel
def compute_centered_tails(
    residual: Floats,
    pool: Pool,
    treated_samples: TreatedSamples,
    exposures: Indices,
    statistics: Floats,
    side: int,
    keys: NDArray[np.uint64],
) -> Floats:
    """Return the p-values that unlimited permutations within strata would give, or NaN where none is reliable.

    Parameters
    ----------
    residual : ndarray of shape (samples,)
        ε, in kernel order.
    pool : Pool
    treated_samples : TreatedSamples
    exposures : ndarray of shape (pairs,)
        Binary exposures that are compared with `pool`.
    statistics : ndarray of shape (pairs,)
        The thresholds: observed values of T, which may be deflated.
    side : int
        A value of `losses.SIDES`. `BOTH` doubles the tail on the side of the threshold's sign.
    keys : ndarray of shape (pairs,)
        Random streams, for pairs that need importance sampling.
    """
    p_values = np.empty(len(exposures))
    for index in range(len(exposures)):
        pair = build_pair(pool, treated_samples, exposures[index])
        terms = np.empty((SLOPE + 1, pool.bounds[-1] - pool.bounds[0] + len(pair.extra)))
        linear = LinearTerms(terms, _compute_terms(residual, pool, pair, terms))
        observed_variance = linear.variance_offset
        for slot in range(len(pair.treated)):
            observed_variance += terms[SLOPE, pair.treated[slot]]
            pair.doses[slot] = 1.0
        statistic = statistics[index]
        p_values[index] = np.nan
        if not (observed_variance > 0 and abs(statistic) < np.inf):
            continue
        direction = -1 if side == LEFT or (side in (BOTH, ABSOLUTE) and statistic < 0) else 1
        threshold = convert_threshold(relax_threshold(direction * statistic), 1 / count_pair_samples(pair))
        total = 0.0
        for _ in range(2 if side == ABSOLUTE else 1):
            problem = build_tail_problem(pair.strata, linear, pair.doses, direction, None)
            tail = approximate_tail(problem, threshold, observed_variance)
            if np.isnan(tail):
                variance_range = compute_variance_range(problem, observed_variance)
                tail = sample_tail(problem, threshold, variance_range, keys[index], None, direction, 0.0, None)
            total += 2 * tail if side == BOTH else tail
            direction = -direction
        if not np.isnan(total):
            p_values[index] = min(max(total, MIN_P_VALUE), 1.0)
    return p_values
