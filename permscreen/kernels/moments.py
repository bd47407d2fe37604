"""Sums and matrix products over a few long rows, for the improvement in fit.

BLAS spends more time packing such matrices than multiplying them. A matrix here is float32, has one row for each
basis function and one column for each sample, and is zero-padded to a multiple of `LANES` columns. Loops process
`ROW_BATCH_SIZE` rows at a time, and repeat the last row to fill a batch.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from permscreen.kernels.jit import jit_allocating, jit_kernel, jit_optimized
from permscreen.kernels.vectors import (
    LANES,
    WIDE_LANES,
    Lowering,
    VectorType,
    fill_vector,
    fma,
    get_element_pointer,
    intrinsic,
    load_vector,
    store_vector,
    sum_lanes,
)

type Floats = NDArray[np.float64]
type Singles = NDArray[np.float32]

ROW_BATCH_SIZE = 4
SAMPLE_BATCH_SIZE = 512
"""The number of products that are summed in float32 before they are added to a float64 total."""


@intrinsic
def _load_as_float64(_: Any, array: Any, index: Any) -> Lowering:
    """Load `WIDE_LANES` values of a float32 array as a float64 vector."""
    vector = VectorType(types.float64)
    source_type = ir.VectorType(ir.FloatType(), WIDE_LANES)

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointer = get_element_pointer(context, builder, array, values[0], values[1], source_type)
        return builder.fpext(builder.load(pointer, align=4), context.get_value_type(vector))

    return vector(array, types.intp), lower


@jit_optimized
def add_weighted_sums(rows: Singles, weights: Floats, start: int, stop: int, out: Floats) -> None:
    """Add Σ weights[i]·rows[j, i] over start ≤ i < stop to each out[j], in float64."""
    stride = rows.shape[1]
    last = len(out) - 1
    vector_stop = stop - (stop - start) % WIDE_LANES
    for j in range(0, len(out), ROW_BATCH_SIZE):
        sum0 = sum1 = sum2 = sum3 = fill_vector(out, 0.0)
        for i in range(start, vector_stop, WIDE_LANES):
            weight = load_vector(weights, i)
            sum0 = fma(_load_as_float64(rows, j * stride + i), weight, sum0)
            sum1 = fma(_load_as_float64(rows, min(j + 1, last) * stride + i), weight, sum1)
            sum2 = fma(_load_as_float64(rows, min(j + 2, last) * stride + i), weight, sum2)
            sum3 = fma(_load_as_float64(rows, min(j + 3, last) * stride + i), weight, sum3)
        totals = (sum_lanes(sum0), sum_lanes(sum1), sum_lanes(sum2), sum_lanes(sum3))
        for row in range(j, min(j + ROW_BATCH_SIZE, len(out))):
            total = totals[row - j]
            for i in range(vector_stop, stop):
                total += weights[i] * rows[row, i]
            out[row] += total


@jit_optimized
def add_combination(rows: Singles, coefficients: Floats, out: Floats) -> None:
    """Add Σ coefficients[j]·rows[j, i] to each out[i], in float64."""
    for j in range(len(coefficients)):
        coefficient = coefficients[j]
        for i in range(len(out)):
            out[i] += coefficient * rows[j, i]


@jit_optimized
def _add_dot_products(vector: Singles, length: int, rows: Singles, start: int, out: Floats) -> None:
    """Add Σ vector[i]·rows[j, start + i] over i < length to each out[j]. `length` is a multiple of `LANES`."""
    stride = rows.shape[1]
    last = len(out) - 1
    for j in range(0, len(out), ROW_BATCH_SIZE):
        sum0 = sum1 = sum2 = sum3 = fill_vector(vector, 0.0)
        for i in range(0, length, LANES):
            factor = load_vector(vector, i)
            sum0 = fma(load_vector(rows, j * stride + start + i), factor, sum0)
            sum1 = fma(load_vector(rows, min(j + 1, last) * stride + start + i), factor, sum1)
            sum2 = fma(load_vector(rows, min(j + 2, last) * stride + start + i), factor, sum2)
            sum3 = fma(load_vector(rows, min(j + 3, last) * stride + start + i), factor, sum3)
        totals = (sum_lanes(sum0), sum_lanes(sum1), sum_lanes(sum2), sum_lanes(sum3))
        for row in range(j, min(j + ROW_BATCH_SIZE, len(out))):
            out[row] += totals[row - j]


@jit_allocating
def add_weighted_gram(rows: Singles, weights: Floats, row_count: int, column_count: int, out: Floats) -> None:
    """Add Σ weights[i]·rows[j, i]·rows[k, i] to out[j, k], to float32 precision.

    Only the entries with k ≤ j < row_count and k < column_count are computed. `weights` must be of order 1.
    """
    batch_weights = np.empty(SAMPLE_BATCH_SIZE, np.float32)
    products = np.empty(SAMPLE_BATCH_SIZE, np.float32)
    for start in range(0, len(weights), SAMPLE_BATCH_SIZE):
        count = min(SAMPLE_BATCH_SIZE, len(weights) - start)
        padded_count = count + -count % LANES
        for i in range(padded_count):
            batch_weights[i] = weights[start + i] if i < count else 0.0
        for j in range(row_count):
            for i in range(0, padded_count, LANES):
                row = load_vector(rows, j * rows.shape[1] + start + i)
                store_vector(products, i, row * load_vector(batch_weights, i))
            _add_dot_products(products, padded_count, rows, start, out[j, : min(j + 1, column_count)])


@jit_optimized
def multiply_matrices(left: Singles, right: Singles, start: int, out: Singles) -> None:
    """Set `out` to `left` times the block of `right` that begins at row 0 and column `start`."""
    width = out.shape[1]
    last = len(out) - 1
    for row0 in range(0, len(out), ROW_BATCH_SIZE):
        row1 = min(row0 + 1, last)
        row2 = min(row0 + 2, last)
        row3 = min(row0 + 3, last)
        for i in range(0, width, LANES):
            sum0 = sum1 = sum2 = sum3 = fill_vector(out, 0.0)
            for k in range(left.shape[1]):
                factor = load_vector(right, k * right.shape[1] + start + i)
                sum0 = fma(factor, left[row0, k], sum0)
                sum1 = fma(factor, left[row1, k], sum1)
                sum2 = fma(factor, left[row2, k], sum2)
                sum3 = fma(factor, left[row3, k], sum3)
            store_vector(out, row0 * width + i, sum0)
            store_vector(out, row1 * width + i, sum1)
            store_vector(out, row2 * width + i, sum2)
            store_vector(out, row3 * width + i, sum3)


@jit_kernel
def sum_features(rows: Singles, weights: Floats, out: Floats) -> None:
    """Add Σ weights[i]·rows[j, i] to each out[j]."""
    add_weighted_sums(rows, weights, 0, len(weights), out)


@jit_kernel
def add_fitted_values(rows: Singles, coefficients: Floats, out: Floats) -> None:
    """Add Σ coefficients[j]·rows[j, i] to each out[i]."""
    add_combination(rows, coefficients, out)
