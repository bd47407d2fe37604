"""Newton's method for one pair's effect, on the rows of a `Workspace`.

Unlike `glm.run_newton` it allocates nothing, has no loop overhead for each group, and stops once the coefficient of X
and its variance are accurate, whatever the others are. From the fit of the pool that usually takes one iteration.
"""

import math
from typing import NamedTuple

import numpy as np

from permscreen.kernels.algebra import Floats, dot, factorize_cholesky, fill_zeros, solve_cholesky, sum_values
from permscreen.kernels.effect_rows import (
    CHANGE,
    COEFFICIENT_STEP,
    CURVATURE,
    ETA,
    EXCESS_VARIANCE,
    FREQUENCY,
    GROUP_CURVATURE,
    GROUP_LEVERAGE,
    GROUP_SCORE,
    GROUP_STEP,
    LEVERAGE,
    MEAN,
    RESIDUAL,
    SENSITIVITY,
    STEP,
    WEIGHT,
    PoolSummary,
    RowCounts,
    Workspace,
    Y,
)
from permscreen.kernels.families import (
    GAUSSIAN,
    IDENTITY,
    LOG,
    GlmFamily,
    has_unitless_link,
    is_discrete,
    replace_dispersion,
)
from permscreen.kernels.glm import MAX_DISPERSION, MAX_DISPERSION_UPDATES, MAX_ITERATIONS, MAX_STEP
from permscreen.kernels.jit import jit_inline, jit_no_alloc, jit_optimized
from permscreen.kernels.likelihood import evaluate_samples
from permscreen.kernels.vectors import WIDE_LANES, fill_vector, fma, load_vector, store_vector, sum_lanes

EFFECT_ONLY, ALL_COEFFICIENTS, EFFECT_FIXED = range(3)
"""What must converge: the effect and its variance, the whole fit, or the whole fit with the effect held fixed."""
MAX_EFFECT_ERROR = 0.08
"""In standard errors: the bound on the second-order term that the last step omits."""
MAX_CURVATURE_CHANGE = 0.08
"""The largest relative change of the effect's information in the last step."""
MAX_DECREMENT = 1e-3
DISPERSION_TOLERANCE = 0.05
"""The dispersion is updated while that changes the weights by more than this fraction."""
MIN_INTERCEPT_FACTOR = 0.1
"""The smallest factor by which one step multiplies a group's means."""
MOMENT_BLOCK = 4
"""Rows of the second moments that are accumulated together, in registers."""


class EffectFit(NamedTuple):
    """The outcome of `fit_rows`. The workspace holds the last evaluation, and the step from it."""

    family: GlmFamily
    effect: float
    model_variance: float
    """At scale 1; 0 if the covariates explain X."""
    has_converged: bool


@jit_optimized
def evaluate_rows(values: Floats, family: GlmFamily, observed_count: int, row_count: int) -> None:
    """Compute μ, ε, W and the curvature of the first `row_count` rows from `ETA`."""
    eta = values[ETA]
    mean = values[MEAN, :row_count]
    residual = values[RESIDUAL, :row_count]
    for i in range(row_count):
        mean[i] = eta[i]
    evaluate_samples(family, values[Y, :row_count], mean, residual, values[WEIGHT], values[CURVATURE:])
    frequency = values[FREQUENCY, observed_count:row_count]
    for field in (RESIDUAL, CURVATURE):
        weighted = values[field, observed_count:]
        for i in range(len(frequency)):
            weighted[i] *= frequency[i]


@jit_optimized
def _multiply_rows(design: Floats, vector: Floats, out: Floats) -> None:
    """Write the product of the first `len(out)` rows of `design` with `vector` to `out`."""
    width = design.shape[1]
    if width == WIDE_LANES:
        factor = load_vector(vector, 0)
        for i in range(len(out)):
            out[i] = sum_lanes(load_vector(design, i * WIDE_LANES) * factor)
        return
    for i in range(len(out)):
        products = fill_vector(design, 0.0)
        for column in range(0, width, WIDE_LANES):
            products = fma(load_vector(design, i * width + column), load_vector(vector, column), products)
        out[i] = sum_lanes(products)


@jit_optimized
def _add_outer_products(rows: Floats, weights: Floats, sign: float, size: int, out: Floats) -> None:
    """Add `sign`·Σ weight·row·row′ to `out`, for at least the lower triangle of its first `size` rows."""
    width = rows.shape[1]
    for j in range(0, size, MOMENT_BLOCK):
        for column in range(0, j + 1, WIDE_LANES):
            first = second = third = fourth = fill_vector(rows, 0.0)
            for i in range(len(weights)):
                weighted = load_vector(rows, i * width + column) * weights[i]
                first = fma(weighted, rows[i, np.uint64(j)], first)
                second = fma(weighted, rows[i, np.uint64(j + 1)], second)
                third = fma(weighted, rows[i, np.uint64(j + 2)], third)
                fourth = fma(weighted, rows[i, np.uint64(j + 3)], fourth)
            index = j * width + column
            store_vector(out, index, fma(first, sign, load_vector(out, index)))
            store_vector(out, index + width, fma(second, sign, load_vector(out, index + width)))
            store_vector(out, index + 2 * width, fma(third, sign, load_vector(out, index + 2 * width)))
            store_vector(out, index + 3 * width, fma(fourth, sign, load_vector(out, index + 3 * width)))


@jit_optimized
def _sum_groups(workspace: Workspace, counts: RowCounts) -> None:
    """Compute each group's score, curvature and weighted mean row, and the score of the centered rows."""
    design = workspace.design
    groups = workspace.groups
    means = workspace.group_means
    width = design.shape[1]
    residual = workspace.values[RESIDUAL]
    curvature = workspace.values[CURVATURE]
    group_score = workspace.group_values[GROUP_SCORE]
    group_curvature = workspace.group_values[GROUP_CURVATURE]
    zeros = fill_vector(design, 0.0)
    for column in range(0, width, WIDE_LANES):
        for group in range(counts.groups):
            store_vector(means, group * width + column, zeros)
            group_score[group] = 0.0
            group_curvature[group] = 0.0
        score = zeros
        run_sum = zeros
        run_score = 0.0
        run_curvature = 0.0
        for i in range(counts.total):
            row = load_vector(design, i * width + column)
            score = fma(row, residual[i], score)
            run_sum = fma(row, curvature[i], run_sum)
            run_score += residual[i]
            run_curvature += curvature[i]
            if i + 1 == counts.total or groups[np.uint64(i + 1)] != groups[i]:
                index = groups[i] * width + column
                store_vector(means, index, load_vector(means, index) + run_sum)
                group_score[np.uint64(groups[i])] += run_score
                group_curvature[np.uint64(groups[i])] += run_curvature
                run_sum = zeros
                run_score = 0.0
                run_curvature = 0.0
        for group in range(counts.groups):
            inverse = 1 / group_curvature[group] if group_curvature[group] > 0 else 0.0
            mean = load_vector(means, group * width + column) * inverse
            store_vector(means, group * width + column, mean)
            score = fma(mean, -group_score[group], score)
            workspace.group_values[GROUP_STEP, group] = group_score[group] * inverse
        store_vector(workspace.coefficients[COEFFICIENT_STEP], column, score)


@jit_optimized
def _apply_to_centered_rows(workspace: Workspace, counts: RowCounts, vector: int, field: int) -> None:
    """Write (row − its group's mean)·`coefficients[vector]` to `values[field]`, plus the group's step for `STEP`."""
    out = workspace.values[field, : counts.total]
    shifts = workspace.group_values[GROUP_LEVERAGE, : counts.groups]
    _multiply_rows(workspace.design, workspace.coefficients[vector], out)
    _multiply_rows(workspace.group_means, workspace.coefficients[vector], shifts)
    if field == STEP:
        for group in range(counts.groups):
            shifts[group] -= workspace.group_values[GROUP_STEP, group]
    for i in range(counts.total):
        out[i] -= shifts[np.uint64(workspace.groups[i])]


@jit_no_alloc
def _solve_step(workspace: Workspace, counts: RowCounts, summary: PoolSummary, free_count: int) -> None:
    """Compute the Newton step of the coefficients and of each η, and each row's leverage on the effect."""
    p = len(summary.score)
    uncentered = workspace.matrices[0]
    centered = workspace.matrices[1]
    step = workspace.coefficients[COEFFICIENT_STEP]
    sensitivity = workspace.coefficients[SENSITIVITY]
    _sum_groups(workspace, counts)
    fill_zeros(workspace.matrices)
    _add_outer_products(workspace.design, workspace.values[CURVATURE, : counts.total], 1.0, p + 1, uncentered)
    group_curvature = workspace.group_values[GROUP_CURVATURE, : counts.groups]
    _add_outer_products(workspace.group_means, group_curvature, -1.0, p + 1, centered)
    for j in range(p if counts.total > counts.observed else 0):
        step[j] += summary.score[j] - dot(summary.information[j], workspace.coefficients[CHANGE])
        for k in range(j + 1):
            uncentered[j, k] += summary.information[j, k]
    for j in range(p + 1):
        sensitivity[j] = j == p
        for k in range(j + 1):
            centered[j, k] += uncentered[j, k]
    factorize_cholesky(centered[: p + 1], uncentered, free_count)
    solve_cholesky(centered, step[: p + 1])
    solve_cholesky(centered, sensitivity[: p + 1])
    _apply_to_centered_rows(workspace, counts, COEFFICIENT_STEP, STEP)
    _apply_to_centered_rows(workspace, counts, SENSITIVITY, LEVERAGE)


@jit_no_alloc
def _compute_ascent(workspace: Workspace, counts: RowCounts, summary: PoolSummary) -> float:
    """Return the derivative of the log-likelihood along the step."""
    ascent = dot(workspace.values[RESIDUAL, : counts.total], workspace.values[STEP])
    for j in range(len(summary.score) if counts.total > counts.observed else 0):
        score = summary.score[j] - dot(summary.information[j], workspace.coefficients[CHANGE])
        ascent += score * workspace.coefficients[COEFFICIENT_STEP, j]
    return ascent


@jit_optimized
def _is_effect_accurate(values: Floats, row_count: int, model_variance: float, scale: float) -> bool:
    """Return whether the step's second-order terms in the effect and in its information are negligible."""
    step = values[STEP]
    leverage = values[LEVERAGE]
    curvature = values[CURVATURE]
    terms = values[EXCESS_VARIANCE, :row_count]
    for i in range(row_count):
        terms[i] = abs(curvature[i] * step[i]) * leverage[i]
    if not dot(terms, leverage) <= MAX_CURVATURE_CHANGE * model_variance:
        return False
    for i in range(row_count):
        terms[i] = math.copysign(terms[i], step[i]) / max(abs(step[i]), 1.0)
    return dot(terms, step) / 2 <= MAX_EFFECT_ERROR * math.sqrt(model_variance * scale)


@jit_no_alloc
def _limit_step(workspace: Workspace, counts: RowCounts, family: GlmFamily) -> float:
    """Limit each intercept's step, and return the step size that limits the other coefficients.

    Under the log link an intercept changes by log(1 + score / curvature), which is exact for Poisson counts.
    """
    if not has_unitless_link(family):
        return 1.0
    corrections = workspace.group_values[GROUP_STEP]
    for group in range(counts.groups):
        step = corrections[group]
        if family.link == LOG:
            corrections[group] = math.log(max(1 + step, MIN_INTERCEPT_FACTOR))
        else:
            corrections[group] = min(max(step, -MAX_STEP), MAX_STEP)
    _apply_to_centered_rows(workspace, counts, COEFFICIENT_STEP, STEP)
    largest_change = MAX_STEP
    for change in workspace.coefficients[COEFFICIENT_STEP]:
        largest_change = max(largest_change, abs(change))
    return MAX_STEP / largest_change


@jit_optimized
def _take_step(workspace: Workspace, row_count: int, step_size: float) -> None:
    eta = workspace.values[ETA]
    step = workspace.values[STEP]
    for i in range(row_count):
        eta[i] += step_size * step[i]
    coefficients = workspace.coefficients
    for j in range(coefficients.shape[1]):
        coefficients[CHANGE, j] += step_size * coefficients[COEFFICIENT_STEP, j]


@jit_inline
def _update_dispersion(values: Floats, row_count: int, dispersion: float) -> float:
    """Return the moment estimate of the dispersion, or `dispersion` if the two give nearly the same weights."""
    weight = values[WEIGHT, :row_count]
    squared_weight = dot(weight, weight)
    estimate = min(max(sum_values(values[EXCESS_VARIANCE, :row_count]) / squared_weight, 0.0), MAX_DISPERSION)
    is_material = abs(estimate - dispersion) * squared_weight > DISPERSION_TOLERANCE * sum_values(weight)
    return estimate if is_material else dispersion


@jit_no_alloc
def fit_rows(workspace: Workspace, counts: RowCounts, summary: PoolSummary, family: GlmFamily, goal: int) -> EffectFit:
    """Maximize the likelihood from the rows' `ETA`, by Newton's method with step halving.

    Parameters
    ----------
    workspace : Workspace
        `coefficients[CHANGE]` must match `ETA`. Neither includes the last step on return.
    counts : RowCounts
    summary : PoolSummary
        Used if there are summary rows.
    family : GlmFamily
        `estimate_dispersion` requires that all rows are observed samples.
    goal : int
        `EFFECT_ONLY`, `ALL_COEFFICIENTS` or `EFFECT_FIXED`.
    """
    p = len(summary.score)
    values = workspace.values
    coefficients = workspace.coefficients
    step_size = 0.0
    decrement = 0.0
    for iteration in range(MAX_ITERATIONS):
        evaluate_rows(values, family, counts.observed, counts.total)
        if step_size > 0 and not _compute_ascent(workspace, counts, summary) > -decrement:
            step_size /= 2  # The step overshot the maximum, or left the family's range.
            _take_step(workspace, counts.total, -step_size)
            continue
        dispersion = family.square
        if family.estimate_dispersion and iteration < MAX_DISPERSION_UPDATES:
            dispersion = _update_dispersion(values, counts.total, dispersion)
        _solve_step(workspace, counts, summary, p + (goal != EFFECT_FIXED))
        decrement = _compute_ascent(workspace, counts, summary)
        if math.isnan(decrement):
            break
        scale = 1.0
        if not is_discrete(family):
            residual = values[RESIDUAL, : counts.observed]
            scale = dot(residual, residual) / sum_values(values[WEIGHT, : counts.observed])
        model_variance = coefficients[SENSITIVITY, p]
        has_converged = decrement <= MAX_DECREMENT * scale or (family.distribution, family.link) == (GAUSSIAN, IDENTITY)
        if goal == EFFECT_ONLY and has_unitless_link(family) and model_variance > 0:
            has_converged = _is_effect_accurate(values, counts.total, model_variance, scale)
        if dispersion != family.square:
            family = replace_dispersion(family, dispersion, estimate_dispersion=True)
            decrement = np.inf  # The objective changes, so only a mean out of range can reject this step.
        elif has_converged:
            return EffectFit(family, coefficients[CHANGE, p] + coefficients[COEFFICIENT_STEP, p], model_variance, True)
        step_size = _limit_step(workspace, counts, family)
        _take_step(workspace, counts.total, step_size)
    # The maximum is on the boundary of the family's range. Return to the last point that was inside.
    _take_step(workspace, counts.total, -step_size)
    evaluate_rows(values, family, counts.observed, counts.total)
    fill_zeros(values[STEP, : counts.total])
    return EffectFit(family, coefficients[CHANGE, p], coefficients[SENSITIVITY, p], False)
