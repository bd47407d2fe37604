"""Weighted moments of covariates, and the small linear systems that they define.

A design has an intercept for each group and p slopes. The intercepts are eliminated by centering z within
groups, so 300 batches cost little more than one.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.jit import jit_allocating, jit_no_alloc, jit_optimized
from permscreen.kernels.vectors import WIDE_LANES, fill_vector, fma, load_vector, sum_lanes

type Floats = NDArray[np.float64]

RANK_TOLERANCE = 1e-9
"""A covariate is collinear if the others leave less than this fraction of its sum of squares unexplained."""


class Moments(NamedTuple):
    """Sums over samples with a weight w."""

    first: Floats
    """Shape (groups, 1 + p): Σw, then Σw·z."""
    second: Floats
    """Shape (p, p): Σw·zz′ over all groups, in the lower triangle."""


@jit_allocating
def allocate_moments(group_count: int, covariate_count: int) -> Moments:
    """Return zeroed moments."""
    return Moments(np.zeros((group_count, covariate_count + 1)), np.zeros((covariate_count, covariate_count)))


@jit_optimized
def fill_zeros(array: Floats) -> None:
    """Zero a contiguous array of any shape."""
    for i in range(array.size):
        array.flat[i] = 0.0


@jit_optimized
def add_first_moments(z: Floats, start: int, weights: Floats, out: Floats) -> None:
    """Add Σw and Σw·z over samples `start` to `start + len(weights)` to `out`.

    Parameters
    ----------
    z : ndarray of shape (p, samples)
    start : int
    weights : ndarray of shape (count,)
    out : ndarray of shape (1 + p,)
    """
    vector_stop = len(weights) // WIDE_LANES * WIDE_LANES
    for j in range(-1, len(z)):  # Row -1 is the intercept.
        value = 0.0
        if vector_stop:
            lanes = fill_vector(weights, 0.0)
            row_start = j * z.shape[1] + start
            for i in range(0, vector_stop, WIDE_LANES):
                weight = load_vector(weights, i)
                lanes = lanes + weight if j < 0 else fma(weight, load_vector(z, row_start + i), lanes)
            value = sum_lanes(lanes)
        for i in range(vector_stop, len(weights)):
            value += weights[i] if j < 0 else weights[i] * z[j, start + i]
        out[j + 1] += value


@jit_optimized
def add_second_moments(z: Floats, start: int, weights: Floats, out: Floats) -> None:
    """Add Σw·zz′ over samples `start` to `start + len(weights)` to the lower triangle of `out`.

    Parameters
    ----------
    z : ndarray of shape (p, samples)
    start : int
    weights : ndarray of shape (count,)
    out : ndarray of shape (p, p)
    """
    vector_stop = len(weights) // WIDE_LANES * WIDE_LANES
    for j in range(len(z)):
        for k in range(j + 1):
            value = 0.0
            if vector_stop:
                lanes = fill_vector(weights, 0.0)
                row_start = j * z.shape[1] + start
                column_start = k * z.shape[1] + start
                for i in range(0, vector_stop, WIDE_LANES):
                    weighted = load_vector(weights, i) * load_vector(z, row_start + i)
                    lanes = fma(weighted, load_vector(z, column_start + i), lanes)
                value = sum_lanes(lanes)
            for i in range(vector_stop, len(weights)):
                value += weights[i] * z[j, start + i] * z[k, start + i]
            out[j, k] += value


@jit_optimized
def sum_values(values: Floats) -> float:
    """Return the sum of `values`, in a fixed order."""
    vector_stop = len(values) // WIDE_LANES * WIDE_LANES
    lanes = fill_vector(values, 0.0)
    for i in range(0, vector_stop, WIDE_LANES):
        lanes += load_vector(values, i)
    total = sum_lanes(lanes)
    for value in values[vector_stop:]:
        total += value
    return total


@jit_optimized
def dot(a: Floats, b: Floats) -> float:
    """Return the inner product of `a` and the first `len(a)` elements of `b`, summed in a fixed order."""
    value = 0.0
    vector_stop = len(a) // WIDE_LANES * WIDE_LANES
    if vector_stop:
        lanes = fill_vector(a, 0.0)
        for i in range(0, vector_stop, WIDE_LANES):
            lanes = fma(load_vector(a, i), load_vector(b, i), lanes)
        value = sum_lanes(lanes)
    for i in range(vector_stop, len(a)):
        value += a[i] * b[i]
    return value


@jit_no_alloc
def compute_group_means(first: Floats, out: Floats) -> None:
    """Write Σw·z / Σw of each group to `out`, of shape (groups, p); 0 where Σw is 0. `first` is `Moments.first`."""
    for group in range(len(first)):
        for j in range(out.shape[1]):
            out[group, j] = first[group, j + 1] / first[group, 0] if first[group, 0] > 0 else 0.0


@jit_no_alloc
def center_first_moments(first: Floats, means: Floats, out: Floats) -> None:
    """Write Σw·(z − m) to `out`, of shape (p,), where m is the group's row of `means`, of shape (groups, p)."""
    for j in range(len(out)):
        out[j] = 0.0
        for group in range(len(first)):
            out[j] += first[group, j + 1] - first[group, 0] * means[group, j]


@jit_no_alloc
def center_second_moments(moments: Moments, means: Floats, out: Floats) -> None:
    """Write Σw·(z − m)(z − m)′ to `out`, of shape (p, p), where m is the group's row of `means`."""
    first = moments.first
    for j in range(len(out)):
        for k in range(j + 1):
            value = moments.second[j, k]
            for group in range(len(first)):
                deviation = first[group, 0] * means[group, j] - first[group, j + 1]
                value += deviation * means[group, k] - first[group, k + 1] * means[group, j]
            out[j, k] = value
            out[k, j] = value


@jit_no_alloc
def factorize_cholesky(matrix: Floats, uncentered: Floats, free_count: int) -> None:
    """Overwrite the lower triangle of `matrix` with its Cholesky factor. Collinear columns get a zero pivot.

    Parameters
    ----------
    matrix : ndarray of shape (p, p)
    uncentered : ndarray of shape (p, p)
        Second moments before centering. `RANK_TOLERANCE` is relative to their diagonal.
    free_count : int
        Columns from this index on also get a zero pivot, which holds their coefficients fixed.
    """
    for j in range(len(matrix)):
        pivot = matrix[j, j] - dot(matrix[j, :j], matrix[j, :j])
        is_free = j < free_count and pivot > RANK_TOLERANCE * uncentered[j, j] and pivot > 0
        matrix[j, j] = np.sqrt(pivot) if is_free else 0.0
        for i in range(j + 1, len(matrix)):
            matrix[i, j] = (matrix[i, j] - dot(matrix[i, :j], matrix[j, :j])) / matrix[j, j] if is_free else 0.0


@jit_no_alloc
def solve_cholesky(cholesky: Floats, vector: Floats) -> None:
    """Overwrite `vector` with the solution of a system from `factorize_cholesky`. Zero pivots give 0."""
    size = len(vector)
    for j in range(size):
        pivot = cholesky[j, j]
        vector[j] = (vector[j] - dot(cholesky[j, :j], vector[:j])) / pivot if pivot > 0 else 0.0
    for j in range(size - 1, -1, -1):
        pivot = cholesky[j, j]
        for i in range(j + 1, size):
            vector[j] -= cholesky[i, j] * vector[i]
        vector[j] = vector[j] / pivot if pivot > 0 else 0.0


@jit_no_alloc
def compute_quadratic_form(matrix: Floats, vector: Floats) -> float:
    """Return vector′·matrix·vector."""
    value = 0.0
    for j in range(len(matrix)):
        value += vector[j] * dot(matrix[j], vector)
    return value
