"""The strata within which exposures are permuted. They do not depend on which of a pair's samples are treated."""

from dataclasses import dataclass

import numpy as np

from permscreen.design.covariate_matrix import is_nested
from permscreen.design.covariates import CovariateTerm
from permscreen.design.factors import count_levels, cross_factors, split_by_level
from permscreen.screen.analysis import Floats, Ints

MIN_COMPARISON_SAMPLES = 8
"""A factor is crossed into the strata only if the median stratum keeps this many comparison samples."""
LARGE_FACTOR_LEVELS = 20
LARGE_FACTOR_MIN_COMPARISON_SAMPLES = 2
"""A factor with many levels is cheap as the group and expensive in Z, so it is crossed first, with a lower minimum."""
MAX_DEPTH_BINS = 30
COMPARISON_SAMPLES_PER_DEPTH_BIN = 15


@dataclass(frozen=True, eq=False)
class Strata:
    levels: Ints
    """The stratum of each sample."""
    factors: list[str]
    """The names of the crossed factors."""
    depth_bins: int = 1
    """The largest number of depth bins in a level of the crossed factors."""

    def __str__(self) -> str:
        bins = [f"up to {self.depth_bins} bins of library size"] if self.depth_bins > 1 else []
        return " × ".join(self.factors + bins) or "none"


def build_explicit_strata(factors: list[CovariateTerm], sample_count: int) -> Strata:
    """Cross all of `factors`."""
    levels = cross_factors(np.zeros(sample_count, np.int64), *(term.factor for term in factors))
    return Strata(levels, [term.name for term in factors])


def build_automatic_strata(terms: list[CovariateTerm], pool: Ints, depth: Floats | None, are_cells: bool) -> Strata:
    """Cross the factors among `terms` in order while the strata stay large enough, then split them by depth.

    Parameters
    ----------
    pool
        Shape (samples,): the comparison pool of each sample, or -1.
    depth
        Shape (samples,): a measure of sequencing depth, if there is one.
    are_cells
        False for pseudobulk samples and table rows, which get no depth bins.
    """
    factors = [(term.name, cross_factors(term.factor), MIN_COMPARISON_SAMPLES) for term in terms if term.is_factor]
    if are_cells and factors:
        name, largest, _ = max(factors, key=lambda factor: factor[1].max())
        is_large = count_levels(largest) > LARGE_FACTOR_LEVELS
        if is_large and _compute_median_size(largest, pool) >= LARGE_FACTOR_MIN_COMPARISON_SAMPLES:
            factors.insert(0, (name, largest, LARGE_FACTOR_MIN_COMPARISON_SAMPLES))
    levels = np.zeros(len(pool), np.int64)
    crossed_names = []
    for name, factor, min_size in factors:
        refined = cross_factors(levels, factor)
        if refined.max() == levels.max():
            continue
        if _compute_median_size(refined, pool) < min_size:
            break
        levels = refined.astype(np.int64)
        crossed_names.append(name)
    if depth is None or not are_cells:
        return Strata(levels, crossed_names)
    bins = _assign_depth_bins(levels, pool, depth)
    return Strata(cross_factors(levels, bins), crossed_names, depth_bins=count_levels(bins))


def select_group(terms: list[CovariateTerm], strata: Ints) -> tuple[str | None, Ints]:
    """Return the name and levels of the largest factor that `strata` are nested in; (None, zeros) if there is none."""
    factors = [(term.name, cross_factors(term.factor)) for term in terms if is_nested(strata, term)]
    return max([(None, np.zeros(len(strata), np.int64)), *factors], key=lambda factor: factor[1].max())


def _count_comparison_samples(levels: Ints, pool: Ints) -> Ints:
    """Return counts of shape (levels, pools)."""
    level_count = count_levels(levels)
    pool_count = int(pool.max(initial=0)) + 1
    flat_indices = (levels * pool_count + pool)[pool >= 0]
    return np.bincount(flat_indices, minlength=level_count * pool_count).reshape(level_count, pool_count)


def _compute_median_size(levels: Ints, pool: Ints) -> float:
    """Return the median number of comparison samples, over the strata that have any."""
    sizes = _count_comparison_samples(levels, pool)
    return float(np.median(sizes[sizes > 0])) if sizes.any() else np.inf


def _assign_depth_bins(levels: Ints, pool: Ints, depth: Floats) -> Ints:
    """Return quantile bins of `depth` within each level. Ties share a bin, so cell order has no effect."""
    sizes = _count_comparison_samples(levels, pool)
    smallest_pool_sizes = np.where(sizes > 0, sizes, sizes.max(axis=1, keepdims=True)).min(axis=1)
    bin_counts = np.clip(smallest_pool_sizes // COMPARISON_SAMPLES_PER_DEPTH_BIN, 1, MAX_DEPTH_BINS)
    bins = np.zeros(len(levels), np.int64)
    for rows, bin_count in zip(split_by_level(levels), bin_counts, strict=True):
        if bin_count > 1:
            edges = np.sort(depth[rows])[np.arange(1, bin_count) * len(rows) // bin_count - 1]
            bins[rows] = np.searchsorted(np.unique(edges), depth[rows])
    return bins
