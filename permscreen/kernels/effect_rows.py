"""The rows on which a pair's effect is fitted: the treated samples, and the pool or a summary of it.

The summary keeps a pair's cost independent of the pool's size. The pool is fitted once for each response. Around that
fit its log-likelihood is taken as quadratic in the slopes, and as that of one heavily weighted row for each group's
intercept, which stays accurate where a sparse gene moves an intercept far.
"""

from typing import NamedTuple

import numpy as np

from permscreen.kernels.algebra import (
    Floats,
    add_first_moments,
    add_second_moments,
    allocate_moments,
    center_first_moments,
    center_second_moments,
    compute_group_means,
    dot,
)
from permscreen.kernels.families import apply_inverse_link, compute_variance, is_binomial, is_discrete
from permscreen.kernels.jit import jit_allocating, jit_inline, jit_optimized
from permscreen.kernels.likelihood import CHUNK_SIZE, GlmData, GlmFit
from permscreen.kernels.pairs import Indices
from permscreen.kernels.vectors import WIDE_LANES

SHORTCUT, SUMMARY, CORRECTED_SUMMARY, FULL_POOL = range(4)
"""How the pool enters a fit, by rising cost: through `effect_shortcut`; as its summary; as the summary and a row of
frequency −1 for each treated sample inside the pool; or sample by sample."""
Y, ETA, FREQUENCY, FIXED_VARIANCE, MEAN, RESIDUAL, WEIGHT, STEP, LEVERAGE, CURVATURE, EXCESS_VARIANCE = range(11)
"""The fields of `Workspace.values`. `FIXED_VARIANCE` is Σε² of the samples that a summary row represents."""
GROUP_SCORE, GROUP_CURVATURE, GROUP_STEP, GROUP_LEVERAGE = range(4)
"""The fields of `Workspace.group_values`."""
CHANGE, COEFFICIENT_STEP, SENSITIVITY = range(3)
"""The rows of `Workspace.coefficients`: the change from the start, the Newton step, and X's row of the inverse
curvature."""


class PoolSummary(NamedTuple):
    """The log-likelihood of a pool around its own fit. m is the group's mean of z, weighted by W."""

    values: Floats
    """Shape (4, groups): `Y`, `ETA`, `FREQUENCY` and `FIXED_VARIANCE` of each group's row."""
    means: Floats
    """Shape (groups, p): m."""
    variance_cross: Floats
    """Shape (groups, p): Σε²·(z − m)."""
    score: Floats
    """Shape (p,): Σε·(z − m)."""
    information: Floats
    """Shape (p, p): ΣW·(z − m)(z − m)′."""
    variance: Floats
    """Shape (p, p): Σε²·(z − m)(z − m)′."""
    total_information: float
    total_variance: float


class Workspace(NamedTuple):
    """Buffers that successive pairs share. The width is p + 1, rounded up to whole vectors."""

    design: Floats
    """Shape (rows, width): z, X, then zeros."""
    values: Floats
    """Shape (fields, rows)."""
    samples: Indices
    """The sample of each row, or the pool's group for a summary row."""
    groups: Indices
    """The index of each row's intercept."""
    group_means: Floats
    """Shape (groups, width)."""
    group_values: Floats
    """Shape (fields, groups)."""
    coefficients: Floats
    """Shape (3, width)."""
    matrices: Floats
    """Shape (2, width, width): second moments, before and after centering within groups."""


class Treated(NamedTuple):
    """The treated samples of one exposure, sorted by stratum."""

    samples: Indices
    strata: Indices
    doses: Floats
    group_of_stratum: Indices


class RowCounts(NamedTuple):
    """Rows are ordered: treated samples, comparison samples, rows of frequency −1, summary rows."""

    treated: int
    observed: int
    """Treated and comparison samples."""
    summary_start: int
    total: int
    groups: int


@jit_allocating
def allocate_workspace(row_count: int, group_count: int, covariate_count: int) -> Workspace:
    """Return buffers for up to `row_count` rows."""
    width = (covariate_count // WIDE_LANES + 1) * WIDE_LANES
    return Workspace(
        np.zeros((row_count, width)),
        np.empty((EXCESS_VARIANCE + 1, row_count)),
        np.empty(row_count, np.int64),
        np.empty(row_count, np.int64),
        np.zeros((group_count, width)),
        np.zeros((GROUP_LEVERAGE + 1, group_count)),
        np.zeros((SENSITIVITY + 1, width)),
        np.zeros((2, width, width)),
    )


@jit_allocating
def summarize_pool(data: GlmData, bounds: Indices, fit: GlmFit) -> PoolSummary:
    """Return the summary of the pool whose group b is samples `bounds[b]` to `bounds[b + 1]`, around its `fit`."""
    p = len(data.z)
    group_count = len(bounds) - 1
    score = allocate_moments(group_count, p)
    information = allocate_moments(group_count, p)
    variance = allocate_moments(group_count, p)
    squares = np.empty(CHUNK_SIZE)
    values = np.zeros((FIXED_VARIANCE + 1, group_count))
    for group in range(group_count):
        for start in range(bounds[group], bounds[group + 1], CHUNK_SIZE):
            stop = min(start + CHUNK_SIZE, bounds[group + 1])
            residual = fit.residual[start:stop]
            weight = fit.weight[start:stop]
            for i in range(len(residual)):
                squares[i] = residual[i] * residual[i]
            add_first_moments(data.z, start, residual, score.first[group])
            add_first_moments(data.z, start, weight, information.first[group])
            add_second_moments(data.z, start, weight, information.second)
            add_first_moments(data.z, start, squares[: len(residual)], variance.first[group])
            add_second_moments(data.z, start, squares[: len(residual)], variance.second)
            if len(data.offset):
                values[ETA, group] += dot(weight, data.offset[start:])

    means = np.empty((group_count, p))
    cross = np.empty((group_count, p))
    mean = np.empty(group_count)
    derivative = np.empty(group_count)
    compute_group_means(information.first, means)
    for group in range(group_count):
        mean_offset = values[ETA, group] / information.first[group, 0] if values[ETA, group] else 0.0
        mean[group] = fit.intercepts[group] + dot(means[group], fit.slopes) + mean_offset
        values[ETA, group] = mean[group]
    apply_inverse_link(fit.family, mean, derivative)
    total_information = 0.0
    total_variance = 0.0
    for group in range(group_count):
        group_information = information.first[group, 0]
        if group_information > 0:  # The row gets the score and the information of its group.
            values[Y, group] = mean[group] + score.first[group, 0] / group_information * derivative[group]
            values[FREQUENCY, group] = compute_variance(fit.family, mean[group]) / derivative[group] ** 2
            values[FREQUENCY, group] *= group_information
        values[FIXED_VARIANCE, group] = variance.first[group, 0]
        for j in range(p):
            cross[group, j] = variance.first[group, j + 1] - variance.first[group, 0] * means[group, j]
        total_information += group_information
        total_variance += variance.first[group, 0]
    summary = PoolSummary(
        values, means, cross, np.empty(p), np.empty((p, p)), np.empty((p, p)), total_information, total_variance
    )
    center_first_moments(score.first, means, summary.score)
    center_second_moments(information, means, summary.information)
    center_second_moments(variance, means, summary.variance)
    return summary


@jit_inline
def _list_pool_samples(workspace: Workspace, treated: Treated, bounds: Indices, fit: GlmFit, row: int) -> int:
    """Append the pool's untreated samples from `row` on, and return the next row."""
    index = 0
    for group in range(len(bounds) - 1):
        for sample in range(bounds[group], bounds[group + 1]):
            while index < len(treated.samples) and not sample <= treated.samples[index] < bounds[-1]:
                index += 1
            is_treated = index < len(treated.samples) and treated.samples[index] == sample
            if not is_treated and abs(fit.intercepts[group]) < np.inf:
                workspace.samples[np.uint64(row)] = sample
                workspace.groups[np.uint64(row)] = group
                row += 1
    return row


@jit_optimized
def _gather_samples(workspace: Workspace, data: GlmData, fit: GlmFit, row_count: int) -> None:
    """Fill z, `Y` and `ETA` of the first `row_count` rows, whose `groups` still index `fit.intercepts`."""
    samples = workspace.samples
    y = workspace.values[Y]
    eta = workspace.values[ETA]
    for i in range(row_count):
        sample = np.uint64(samples[i])
        predictor = fit.intercepts[np.uint64(workspace.groups[i])]
        for j in range(len(data.z)):
            workspace.design[i, j] = data.z[j, sample]
            predictor += workspace.design[i, j] * fit.slopes[j]
        y[i] = data.y[sample]
        eta[i] = predictor
    if len(data.offset):
        for i in range(row_count):
            eta[i] += data.offset[np.uint64(samples[i])]


@jit_optimized
def _add_pseudocount(y: Floats, sample_count: int, is_proportion: bool) -> None:
    """Spread half a count over a side of `sample_count` samples, which keeps a complete knock-out finite."""
    fraction = 1 / max(sample_count, 1)
    scale = 1 / (1 + fraction) if is_proportion else 1.0
    for i in range(len(y)):
        y[i] = (max(y[i], 0.0) + fraction / 2) * scale


@jit_optimized
def _append_summary_rows(workspace: Workspace, summary: PoolSummary, treated_count: int, start: int) -> int:
    """Append a row for each group with treated samples, renumber the groups from 0, and return their number."""
    groups = workspace.groups
    pool_groups = workspace.samples[start:]
    index = -1
    previous = -1
    for i in range(treated_count):
        index += groups[i] != previous
        previous = groups[i]
        pool_groups[np.uint64(index)] = previous
        groups[i] = index
    design = workspace.design[start:]
    p = summary.means.shape[1]
    for group in range(index + 1):
        pool_group = np.uint64(pool_groups[group])
        row = np.uint64(start + group)
        groups[row] = group
        for field in range(FIXED_VARIANCE + 1):
            workspace.values[field, row] = summary.values[field, pool_group]
        for j in range(p):
            design[group, j] = summary.means[pool_group, j]
        design[group, np.uint64(p)] = 0.0
    return index + 1


@jit_optimized
def build_rows(
    workspace: Workspace,
    data: GlmData,
    fit: GlmFit,
    summary: PoolSummary,
    treated: Treated,
    bounds: Indices,
    comparison_count: int,
    mode: int,
) -> RowCounts:
    """Fill `workspace` with one pair's rows, at the coefficients of `fit` and no effect.

    With `FULL_POOL`, groups with an infinite intercept are left out. `CORRECTED_SUMMARY` leaves `FIXED_VARIANCE` of
    its extra rows to the caller, and requires all treated samples to be inside the pool.
    """
    p = len(data.z)
    design = workspace.design
    values = workspace.values
    treated_count = 0
    for i in range(len(treated.samples)):
        group = treated.group_of_stratum[np.uint64(treated.strata[i])]
        if mode != FULL_POOL or abs(fit.intercepts[np.uint64(group)]) < np.inf:
            workspace.samples[np.uint64(treated_count)] = treated.samples[i]
            workspace.groups[np.uint64(treated_count)] = group
            design[np.uint64(treated_count), np.uint64(p)] = treated.doses[i]
            treated_count += 1
    observed_count = treated_count
    if mode == FULL_POOL:
        observed_count = _list_pool_samples(workspace, treated, bounds, fit, treated_count)
    _gather_samples(workspace, data, fit, observed_count)

    summary_start = 2 * treated_count if mode == CORRECTED_SUMMARY else observed_count
    group_count = len(bounds) - 1
    row_count = summary_start
    if mode != FULL_POOL:
        group_count = _append_summary_rows(workspace, summary, treated_count, summary_start)
        row_count += group_count
    for row in range(observed_count, summary_start):
        source = row - treated_count
        workspace.groups[row] = workspace.groups[source]
        values[Y, row] = values[Y, source]
        values[ETA, row] = values[ETA, source]
        values[FREQUENCY, row] = -1.0
        for j in range(p):
            design[row, j] = design[source, j]
    for row in range(treated_count, summary_start):
        design[row, p] = 0.0
    if is_discrete(fit.family):
        _add_pseudocount(values[Y, :treated_count], treated_count, is_binomial(fit.family))
        _add_pseudocount(values[Y, treated_count:row_count], comparison_count, is_binomial(fit.family))
    return RowCounts(treated_count, observed_count, summary_start, row_count, group_count)
