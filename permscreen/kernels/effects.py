"""The coefficient of X in the full GLM for many pairs, each by the cheapest fit that is accurate."""

import numpy as np

from permscreen.kernels.algebra import Floats, sum_values
from permscreen.kernels.effect_estimate import (
    COMPARISON_MEAN,
    EFFECT,
    MIN_INFORMATIVE_COUNT,
    NONZERO_COUNT,
    POOL_MODE,
    UPPER_BOUND,
    PairCounts,
    estimate_effect,
    write_wald_interval,
)
from permscreen.kernels.effect_rows import (
    CORRECTED_SUMMARY,
    FULL_POOL,
    SHORTCUT,
    SUMMARY,
    Treated,
    allocate_workspace,
    build_rows,
    summarize_pool,
)
from permscreen.kernels.effect_shortcut import (
    COVARIATES,
    TreatedGroups,
    compute_intercept_variances,
    fit_moderate_effect,
)
from permscreen.kernels.families import (
    LOG,
    GlmFamily,
    is_binomial,
    is_count,
    is_discrete,
    replace_dispersion,
)
from permscreen.kernels.jit import jit_kernel, jit_optimized
from permscreen.kernels.likelihood import GlmData, GlmFit
from permscreen.kernels.pairs import Indices, TreatedSamples

MIN_SUMMARIZED_COUNT = 12
"""The fewest non-zero comparison samples for which the pool is summarized."""
MIN_SHORTCUT_COUNT = 60
"""The same for `fit_moderate_effect`, which adds no pseudocount to the pool."""
MIN_POOL_RATIO = 2
"""The fewest pool samples for each treated sample for which the pool is summarized."""
MIN_UNCORRECTED_POOL_RATIO = 40
"""From this ratio on, the first attempt leaves the treated samples in the summary of a pool that contains them."""


@jit_optimized
def _standardize_doses(doses: Floats, has_zeros: bool, out: Floats) -> float:
    """Write `doses` scaled into [−1, 1], since steps are limited in length, and return the scale."""
    center = 0.0 if has_zeros else sum_values(doses) / len(doses)
    scale = 0.0
    for dose in doses:
        scale = max(scale, abs(dose - center))
    for i in range(len(doses)):
        out[i] = (doses[i] - center) / scale
    return scale


@jit_optimized
def _count_nonzero(values: Floats) -> int:
    count = 0
    for i in range(len(values)):
        count += values[i] != 0
    return count


@jit_optimized
def _count_pair(
    y: Floats,
    treated: Treated,
    bounds: Indices,
    pool_total: float,
    pool_nonzero: int,
    family: GlmFamily,
    buffer: Floats,
    out: Floats,
) -> tuple[PairCounts, int]:
    """Write the treated Y to `buffer`, and the counts to `out`. Return them, and the first way to include the pool."""
    pool_size = bounds[-1] - bounds[0]
    treated_count = len(treated.samples)
    for i in range(treated_count):
        buffer[i] = y[np.uint64(treated.samples[i])]
    treated_total = sum_values(buffer[:treated_count])
    treated_nonzero = _count_nonzero(buffer[:treated_count])
    inside_count = 0
    is_binary = True
    for i in range(treated_count):
        is_inside = (bounds[0] <= treated.samples[i]) & (treated.samples[i] < bounds[0] + pool_size)
        inside_count += is_inside
    for i in range(treated_count):
        is_binary &= treated.doses[i] == treated.doses[0]
    if inside_count == treated_count:
        pool_total -= treated_total
        pool_nonzero -= treated_nonzero
    elif inside_count:
        for i in range(treated_count):
            if bounds[0] <= treated.samples[i] < bounds[-1]:
                pool_total -= buffer[i]
                pool_nonzero -= buffer[i] != 0
    comparison_count = pool_size - inside_count
    out[NONZERO_COUNT] = treated_nonzero
    out[COMPARISON_MEAN] = pool_total / comparison_count if comparison_count else np.nan

    treated_informative = treated_nonzero if is_discrete(family) else treated_count
    comparison_informative = pool_nonzero if is_discrete(family) else comparison_count
    if is_binomial(family):
        treated_informative = min(treated_informative, treated_count - treated_informative)
        comparison_informative = min(comparison_informative, comparison_count - comparison_informative)
    is_sparse = treated_informative < MIN_INFORMATIVE_COUNT
    is_sparse |= is_binary and comparison_informative < MIN_INFORMATIVE_COUNT
    mode = SUMMARY
    if inside_count and pool_size < MIN_UNCORRECTED_POOL_RATIO * treated_count:
        mode = CORRECTED_SUMMARY
    if (
        pool_size < MIN_POOL_RATIO * (treated_count + inside_count)
        or comparison_informative < MIN_SUMMARIZED_COUNT
        or 0 < inside_count < treated_count
        or (is_sparse and not is_discrete(family))
    ):
        mode = FULL_POOL
    pair = PairCounts(treated_count, inside_count, comparison_count, treated_total, pool_total, is_binary, is_sparse)
    return pair, mode


@jit_kernel
def fit_effects(
    data: GlmData,
    null_fit: GlmFit,
    pool_fit: GlmFit,
    family: GlmFamily,
    bounds: Indices,
    treated_samples: TreatedSamples,
    treated_groups: TreatedGroups,
    group_of_stratum: Indices,
    exposures: Indices,
    quantiles: Floats,
) -> Floats:
    """Estimate the effect of each of `exposures` on one response, on the scale of the link.

    Parameters
    ----------
    data : GlmData
        All samples of the analysis, with whitened covariates.
    null_fit : GlmFit
        The fit without X of all samples. A fit with `FULL_POOL` starts from it.
    pool_fit : GlmFit
        The same of the pool. It has no influence on exposures with over 1 / `MIN_POOL_RATIO` as many samples.
    family : GlmFamily
        With `estimate_dispersion`, a fit with `FULL_POOL` estimates its own, and others use that of `pool_fit`.
    bounds : ndarray of shape (groups + 1,)
        The pool's group b is samples `bounds[b]` to `bounds[b + 1]`.
    treated_samples : TreatedSamples
    treated_groups : TreatedGroups
        In the order of `treated_samples`.
    group_of_stratum : ndarray of shape (strata,)
    exposures : ndarray of shape (pairs,)
    quantiles : ndarray
        Student's t quantile for each number of degrees of freedom; the last serves all larger ones.

    Returns
    -------
    ndarray of shape (pairs, 7)
        Columns `NONZERO_COUNT` to `POOL_MODE`. An effect that is not identified is NaN.
    """
    group_count = len(bounds) - 1
    pool_y = data.y[bounds[0] : bounds[-1]]
    pool_total = sum_values(pool_y)
    pool_nonzero = _count_nonzero(pool_y)
    summary = summarize_pool(data, bounds, pool_fit)
    pair_family = replace_dispersion(family, null_fit.family.square, family.estimate_dispersion)
    workspace = allocate_workspace(0, group_count, len(data.z))
    has_shortcut = is_count(family) and family.link == LOG and not len(data.offset)
    intercept_variances = compute_intercept_variances(summary, pool_fit, bounds)
    shortcut_buffer = np.empty((COVARIATES + len(data.z), 0))
    table = np.empty((len(exposures), POOL_MODE + 1))
    for index in range(len(exposures)):
        out = table[index]
        for column in range(len(out)):
            out[column] = np.nan
        entries = slice(treated_samples.starts[exposures[index]], treated_samples.starts[exposures[index] + 1])
        samples = treated_samples.samples[entries]
        treated = Treated(samples, treated_samples.strata[entries], treated_samples.doses[entries], group_of_stratum)
        buffer = np.empty(len(samples))
        pair, mode = _count_pair(data.y, treated, bounds, pool_total, pool_nonzero, family, buffer, out)
        if pair.treated == 0 or (pair.comparison == 0 and pair.is_binary):
            continue
        dose_scale = treated.doses[0]
        if not pair.is_binary or dose_scale != 1:
            dose_scale = _standardize_doses(treated.doses, pair.comparison > 0, buffer)
            treated = Treated(samples, treated.strata, buffer, group_of_stratum)
        elif has_shortcut and mode != FULL_POOL and not pair.is_sparse and pool_nonzero >= MIN_SHORTCUT_COUNT:
            if pair.treated > shortcut_buffer.shape[1]:
                shortcut_buffer = np.empty((len(shortcut_buffer), 2 * pair.treated))
            groups = TreatedGroups(
                treated_groups.groups[entries], treated_groups.weights[entries], treated_groups.counts[entries]
            )
            effect, error = fit_moderate_effect(
                data, pool_fit, summary, intercept_variances, samples, groups, buffer, pair.inside > 0, shortcut_buffer
            )
            if error > 0:
                write_wald_interval(effect, error, quantiles[min(pair.treated - 1, len(quantiles) - 1)], out)
                out[POOL_MODE] = SHORTCUT
                continue
        while True:
            row_count = pair.treated + (pair.comparison if mode == FULL_POOL else pair.treated + group_count)
            if row_count > len(workspace.samples):
                workspace = allocate_workspace(row_count + 2 * pair.treated, group_count, len(data.z))
            start = null_fit if mode == FULL_POOL else pool_fit
            counts = build_rows(workspace, data, start, summary, treated, bounds, pair.comparison, mode)
            fit_family = pair_family if mode == FULL_POOL else pool_fit.family
            if estimate_effect(workspace, counts, summary, pair, fit_family, quantiles, out):
                break
            mode = CORRECTED_SUMMARY if mode == SUMMARY and pair.inside else FULL_POOL
        out[POOL_MODE] = mode
        for column in range(EFFECT, UPPER_BOUND + 1):
            out[column] /= dose_scale
    return table
