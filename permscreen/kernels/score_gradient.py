"""The first-order expansion of the score statistic's N and V = ΣR² around one permutation of X."""

import numpy as np

from permscreen.kernels.algebra import Floats
from permscreen.kernels.draws import EXTRA, SHARED, SIZE, SLOTS, START
from permscreen.kernels.jit import jit_allocating, jit_no_alloc, jit_optimized
from permscreen.kernels.pairs import Pair
from permscreen.kernels.score_rows import COVARIATES, RESIDUAL, SQUARED, VARIANCE, WEIGHT
from permscreen.kernels.score_statistic import (
    INTERCEPT_C,
    INTERCEPT_G,
    INTERCEPT_INVERSE_A,
    MEANS,
    SLOPE_C,
    SLOPE_G,
    SLOPE_INVERSE_A,
    SLOPE_TERMS,
    Float32Array,
    ScoreStatistic,
)
from permscreen.kernels.tail_problem import SCORE, SLOPE, SQUARE, LinearTerms


@jit_optimized
def _apply_gradient(rows: Float32Array, start: int, count: int, gradient: Floats, terms: Floats) -> None:
    """Write the terms of `count` rows from `start`, given the gradients of N and V in the sum of rows."""
    for row in range(start, start + count):
        values = rows[row]
        score = 0.0
        slope = 0.0
        for column in range(gradient.shape[1]):
            score += gradient[SCORE, column] * values[column]
            slope += gradient[SLOPE, column] * values[column]
        terms[SCORE, row] = score
        terms[SLOPE, row] = slope
        terms[SQUARE, row] = values[SQUARED]


@jit_no_alloc
def _compute_gradient(statistic: ScoreStatistic, pair: Pair, group: int, gradient: Floats) -> None:
    """Write the derivatives of N and V in the sum of rows of `group`. Groups must be visited in order, from 0."""
    rows = statistic.rows
    slope_terms = statistic.slope_terms
    group_terms = statistic.group_terms[group]
    p = slope_terms.shape[2]
    cross = statistic.workspace[0, SLOPE_TERMS + p :]
    theta = statistic.workspace[0, SLOPE_TERMS + 2 * p :]
    inverse_weight = group_terms[INTERCEPT_INVERSE_A]
    intercept = 0.0
    treated_variance = 0.0
    for slot in range(statistic.group_ends[group - 1] if group else 0, statistic.group_ends[group]):
        intercept += statistic.weights[slot, 0] * rows[pair.treated[slot], WEIGHT] * inverse_weight
        treated_variance += statistic.weights[slot, 0] * rows[pair.treated[slot], VARIANCE]
    score = gradient[SCORE]
    slope = gradient[SLOPE]
    score[RESIDUAL] = 1.0
    score[WEIGHT] = -group_terms[INTERCEPT_G] * inverse_weight
    slope[WEIGHT] = 2 * (intercept * group_terms[INTERCEPT_C] - treated_variance) * inverse_weight
    slope[VARIANCE] = -2 * intercept
    for j in range(p if group == 0 else 0):  # These columns are the same in every group.
        half_derivative = np.float64(cross[j, 0])
        for k in range(p):
            half_derivative += slope_terms[SLOPE_C, j, k] * theta[k, 0]
        for k in range(p):
            score[COVARIATES + k] -= slope_terms[SLOPE_INVERSE_A, k, j] * slope_terms[SLOPE_G, 0, j]
            slope[COVARIATES + k] += slope_terms[SLOPE_INVERSE_A, k, j] * 2 * half_derivative
        slope[COVARIATES + p + j] = -2 * theta[j, 0]
    for j in range(p):
        mean = group_terms[MEANS + j]
        score[WEIGHT] -= score[COVARIATES + j] * mean
        slope[WEIGHT] += 2 * theta[j, 0] * group_terms[MEANS + p + j] * inverse_weight - slope[COVARIATES + j] * mean
        slope[VARIANCE] += 2 * theta[j, 0] * mean


@jit_allocating
def linearize_statistic(statistic: ScoreStatistic, pair: Pair, has_doses: bool | None) -> LinearTerms:
    """Return terms that give N exactly, and V exactly at `pair`. `evaluate_observed` must just have run on `pair`."""
    rows = statistic.rows
    terms = np.zeros((SQUARE + 1, len(rows)))
    gradient = np.zeros((SLOPE + 1, COVARIATES + 2 * statistic.slope_terms.shape[2]))
    group = 0
    slot_count = 0
    for index in range(len(pair.strata)):
        stratum = pair.strata[index]
        if index == 0 or slot_count == statistic.group_ends[group - 1]:
            _compute_gradient(statistic, pair, group, gradient)
            group += 1
        _apply_gradient(rows, stratum[START], stratum[SHARED], gradient, terms)
        _apply_gradient(rows, stratum[EXTRA], stratum[SIZE] - stratum[SHARED], gradient, terms)
        slot_count += stratum[SLOTS]
    # What V has beyond Σ x²·u is a quadratic form in X, and so equals half of X times its gradient.
    variance_offset = 0.0
    for slot in range(slot_count):
        variance_offset -= statistic.weights[slot, 0] * terms[SLOPE, pair.treated[slot]] / 2
    if has_doses is not None:
        return LinearTerms(terms, variance_offset)
    for row in range(len(rows)):
        terms[SLOPE, row] += terms[SQUARE, row]
    return LinearTerms(terms[:SQUARE], variance_offset)
