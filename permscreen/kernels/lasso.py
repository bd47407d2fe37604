"""The lasso by coordinate descent on a Gram matrix (Friedman, Hastie and Tibshirani, 2010)."""

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.jit import jit_kernel

type Floats = NDArray[np.float64]

TOLERANCE = 1e-7
"""Descent ends when no slope moves by more than this fraction of the response's standard deviation."""
MAX_SWEEPS = 1_000
MAX_ROUNDS = 100


@jit_kernel
def solve_lasso(
    gram: Floats, covariances: Floats, column_indices: NDArray[np.int64], alphas: Floats, standard_deviations: Floats
) -> Floats:
    """Minimize |y − Zb|² / 2n + alpha·|b|₁ for each of several responses y.

    Each round solves the problem on the active columns, from the last round's slopes, then admits the columns
    that violate the optimality conditions. Each response starts from zero, as their solutions are unrelated.

    Parameters
    ----------
    gram
        Z′Z / n, of shape (columns, columns).
    covariances
        Z′y / n, of shape (responses, columns).
    column_indices
        The columns that may have a non-zero slope.
    alphas, standard_deviations
        The penalty and the standard deviation of each response, with shape (responses,).

    Returns
    -------
    ndarray
        The slopes b, of shape (responses, columns).
    """
    slopes = np.zeros(covariances.shape)
    gradient = np.empty(len(gram))
    active = np.empty(len(gram), np.int64)
    for row in range(len(covariances)):
        b = slopes[row]
        alpha = alphas[row]
        tolerance = TOLERANCE * standard_deviations[row]
        for _ in range(MAX_ROUNDS):
            _compute_gradient(gram, covariances[row], b, gradient)
            active_count = 0
            is_optimal = True
            for j in column_indices:
                violates = b[j] == 0 and abs(gradient[j]) > alpha + tolerance
                is_optimal &= not violates
                if violates or b[j] != 0:
                    active[active_count] = j
                    active_count += 1
            if is_optimal:
                break
            _run_coordinate_descent(gram, active[:active_count], gradient, b, alpha, tolerance)
    return slopes


@jit_kernel
def _compute_gradient(gram: Floats, covariance: Floats, b: Floats, out: Floats) -> None:
    for k in range(len(b)):
        out[k] = covariance[k]
    for j in range(len(b)):
        slope = b[j]
        if slope != 0:
            for k in range(len(b)):
                out[k] -= slope * gram[j, k]


@jit_kernel
def _run_coordinate_descent(
    gram: Floats, active: NDArray[np.int64], gradient: Floats, b: Floats, alpha: float, tolerance: float
) -> None:
    active_count = len(active)
    active_gram = np.empty((active_count, active_count))
    active_gradient = np.empty(active_count)  # Contiguous copies let the inner loop vectorize.
    for i in range(active_count):
        active_gradient[i] = gradient[active[i]]
        for k in range(active_count):
            active_gram[i, k] = gram[active[i], active[k]]
    for _ in range(MAX_SWEEPS):
        max_step = 0.0
        for i in range(active_count):
            j = active[i]
            unpenalized = active_gradient[i] + active_gram[i, i] * b[j]
            slope = np.sign(unpenalized) * max(abs(unpenalized) - alpha, 0.0) / active_gram[i, i]
            step = slope - b[j]
            if step != 0:
                b[j] = slope
                max_step = max(max_step, abs(step))
                for k in range(active_count):
                    active_gradient[k] -= step * active_gram[i, k]
        if max_step <= tolerance:
            return
