"""One pass over the samples of a GLM: the fitted values, and the derivatives of the log-likelihood."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.algebra import (
    Floats,
    Moments,
    add_first_moments,
    add_second_moments,
    allocate_moments,
    dot,
    fill_zeros,
)
from permscreen.kernels.families import (
    GAUSSIAN,
    LOG,
    MIN_MEAN,
    GlmFamily,
    apply_inverse_link,
    compute_working_values,
    exp,
    is_binomial,
    is_count,
    is_discrete,
)
from permscreen.kernels.jit import jit_allocating, jit_inline, jit_optimized

CHUNK_SIZE = 512
"""Samples processed at a time, so that the loops over them stay in the L1 cache."""
EXCESS_VARIANCE, SQUARED_WEIGHT, SQUARED_RESIDUAL = range(3)
"""Indices of `Derivatives.scale_sums`."""


class GlmData(NamedTuple):
    """The samples of a fit. Those of one group lie in contiguous runs, and only samples in a run are used."""

    z: Floats
    """Shape (p, samples)."""
    y: Floats
    runs: NDArray[np.int64]
    """Rows of (start, stop, group), in order of start."""
    frequencies: Floats
    """The frequency weight of each sample; empty if all are 1."""
    offset: Floats
    """Added to the linear predictor; empty if there is none."""


class GlmFit(NamedTuple):
    """Coefficients, with each sample's μ, ε and W."""

    family: GlmFamily
    """With the dispersion that was used."""
    intercepts: Floats
    slopes: Floats
    mean: Floats
    residual: Floats
    weight: Floats
    covariate_means: Floats
    """Shape (groups, p): the means of z, weighted by curvature."""
    cholesky: Floats
    """Shape (p, p): the Cholesky factor of the slopes' curvature, with the intercepts eliminated."""


class Derivatives(NamedTuple):
    """The sums of one pass."""

    score: Floats
    """Shape (groups, 1 + p): Σε, then Σε·z."""
    curvature: Moments
    scale_sums: Floats
    """Σ((y − μ)² − y) / (1 + a·μ)² and ΣW², whose ratio is the moment estimate of the dispersion a; then Σε²."""
    scratch: Floats
    """Shape (2, CHUNK_SIZE)."""


@jit_allocating
def allocate_derivatives(group_count: int, covariate_count: int) -> Derivatives:
    """Return the buffers for `evaluate_likelihood`."""
    score = np.zeros((group_count, covariate_count + 1))
    return Derivatives(score, allocate_moments(group_count, covariate_count), np.zeros(3), np.empty((2, CHUNK_SIZE)))


@jit_optimized
def _compute_linear_predictor(data: GlmData, fit: GlmFit, run: int, start: int, eta: Floats) -> None:
    """Write η for the samples from index `start`, which lies in run number `run`."""
    runs = data.runs
    stop = start + len(eta)
    while run < len(runs) and runs[run, 0] < stop:
        segment = eta[max(runs[run, 0] - start, 0) : runs[run, 1] - start]
        intercept = fit.intercepts[runs[run, 2]]
        for i in range(len(segment)):
            segment[i] = intercept
        run += 1
    for j in range(len(data.z)):
        column = data.z[j, start:stop]
        slope = fit.slopes[j]
        for i in range(len(eta)):
            eta[i] += slope * column[i]
    if len(data.offset):
        offset = data.offset[start:stop]
        for i in range(len(eta)):
            eta[i] += offset[i]


@jit_optimized
def _evaluate_log_linear_counts(
    dispersion: float, y: Floats, mean: Floats, residual: Floats, weight: Floats, scratch: Floats
) -> None:
    """`evaluate_samples` for counts with the log link, the common case, with one division a sample."""
    curvature = scratch[0]
    excess = scratch[1]
    for i in range(len(y)):
        mean[i] = max(exp(mean[i]), MIN_MEAN)
    for i in range(len(y)):
        count = y[i]
        fitted = mean[i]
        shrinkage = 1 / (1 + dispersion * fitted)
        score = (count - fitted) * shrinkage
        residual[i] = score
        weight[i] = fitted * shrinkage
        curvature[i] = fitted * shrinkage * shrinkage * (1 + dispersion * count)
        excess[i] = score * score - count * shrinkage * shrinkage


@jit_optimized
def evaluate_samples(
    family: GlmFamily, y: Floats, mean: Floats, residual: Floats, weight: Floats, scratch: Floats
) -> None:
    """Convert η in `mean` to μ, and write ε and W. The rows of `scratch` receive curvature and excess variance."""
    if family.link == LOG and is_count(family):
        _evaluate_log_linear_counts(family.square, y, mean, residual, weight, scratch)
        return
    curvature = scratch[0]
    excess = scratch[1]
    apply_inverse_link(family, mean, curvature)
    compute_working_values(family, y, mean, curvature, residual, weight)
    # With the log link, use the observed curvature: Fisher scoring converges slowly near an outlier.
    is_observed = family.link == LOG and family.distribution != GAUSSIAN and not is_binomial(family)
    for i in range(len(y)):
        curvature[i] = weight[i] * y[i] / mean[i] if is_observed else weight[i]
    if family.estimate_dispersion:
        for i in range(len(y)):
            excess[i] = ((y[i] - mean[i]) ** 2 - y[i]) * (weight[i] / mean[i]) ** 2


@jit_optimized
def _apply_frequencies(frequencies: Floats, residual: Floats, weight: Floats, scratch: Floats) -> None:
    for i in range(len(frequencies)):
        residual[i] *= frequencies[i]
        weight[i] *= frequencies[i]
        scratch[0, i] *= frequencies[i]
        scratch[1, i] *= frequencies[i] * frequencies[i]


@jit_inline
def _add_derivatives(
    data: GlmData, fit: GlmFit, chunk_runs: NDArray[np.int64], start: int, stop: int, derivatives: Derivatives
) -> None:
    """Add samples `start` to `stop`, which lie in `chunk_runs`, to the sums."""
    curvature = derivatives.scratch[0, : stop - start]
    scale_sums = derivatives.scale_sums
    if fit.family.estimate_dispersion:
        add_first_moments(data.z[:0], start, derivatives.scratch[1, : stop - start], scale_sums[EXCESS_VARIANCE:])
        scale_sums[SQUARED_WEIGHT] += dot(fit.weight[start:stop], fit.weight[start:stop])
    if not is_discrete(fit.family):
        scale_sums[SQUARED_RESIDUAL] += dot(fit.residual[start:stop], fit.residual[start:stop])
    add_second_moments(data.z, start, curvature, derivatives.curvature.second)
    for run in range(len(chunk_runs)):
        low = max(chunk_runs[run, 0], start)
        high = min(chunk_runs[run, 1], stop)
        group = chunk_runs[run, 2]
        add_first_moments(data.z, low, curvature[low - start : high - start], derivatives.curvature.first[group])
        add_first_moments(data.z, low, fit.residual[low:high], derivatives.score[group])


@jit_optimized
def evaluate_likelihood(data: GlmData, fit: GlmFit, derivatives: Derivatives, with_sums: bool) -> None:
    """Write μ, ε and W at the coefficients of `fit` to its arrays.

    Parameters
    ----------
    data : GlmData
    fit : GlmFit
    derivatives : Derivatives
        Overwritten.
    with_sums : bool
        Also compute the score, the curvature and the scale sums. The fitted values do not depend on it.
    """
    runs = data.runs
    fill_zeros(derivatives.score)
    fill_zeros(derivatives.curvature.first)
    fill_zeros(derivatives.curvature.second)
    fill_zeros(derivatives.scale_sums)
    run = 0
    start = 0
    while run < len(runs):
        # A chunk extends over adjacent runs, so that many small groups still fill the SIMD lanes.
        start = max(start, runs[run, 0])
        last = run
        while last + 1 < len(runs) and runs[last + 1, 0] == runs[last, 1] and runs[last, 1] < start + CHUNK_SIZE:
            last += 1
        stop = min(start + CHUNK_SIZE, runs[last, 1])
        mean = fit.mean[start:stop]
        residual = fit.residual[start:stop]
        weight = fit.weight[start:stop]
        _compute_linear_predictor(data, fit, run, start, mean)
        evaluate_samples(fit.family, data.y[start:stop], mean, residual, weight, derivatives.scratch)
        if len(data.frequencies):
            _apply_frequencies(data.frequencies[start:stop], residual, weight, derivatives.scratch)
        if with_sums:
            _add_derivatives(data, fit, runs[run : last + 1], start, stop, derivatives)
        run = last + (stop == runs[last, 1])
        start = stop
