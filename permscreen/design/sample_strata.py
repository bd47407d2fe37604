"""Automatic strata where samples are wells, animals or donors: blocks first, then bins of sample size.

They depend on the layout of all treatments, never on which pairs are tested.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from permscreen.design.covariates import CovariateTerm
from permscreen.design.factors import cross_factors, split_by_level
from permscreen.design.strata import MIN_COMPARISON_SAMPLES, Strata
from permscreen.screen.analysis import Floats, Ints

MIN_RETAINED_FRACTION = 0.8
"""Of the treated samples when a factor is crossed in, and of the information when strata are cut by size."""
MIN_BLOCKED_ARRANGEMENTS = 128
"""Seven matched pairs. Blocking fewer leaves no two-sided p-value below 0.03."""
MAX_SIZE_BINS = 4
MIN_BINNED_ARRANGEMENTS = 1e6
"""Bins of size must not raise the smallest p-value into the range of BH's thresholds."""
TREATMENT_QUANTILE = 0.25
"""The conditions on bins of size must hold for all but this fraction of the treatments."""
ROUNDING_MARGIN = 1e-9


class StrataSummary(NamedTuple):
    """What some strata leave of each treatment's comparison. Each array has shape (treatments,)."""

    treated_count: Floats
    """In strata with a comparison sample."""
    information: Floats
    """The sum of squares of X within strata."""
    log_arrangement_count: Floats
    is_balanced: bool
    """Whether each treatment has the same treated fraction in every stratum of its comparison samples."""


@dataclass(frozen=True, eq=False)
class TreatmentLayout:
    """The treatments of an analysis, over its samples."""

    treated: list[Ints]
    """The samples of each treatment."""
    treatment_pools: Ints
    sample_pools: Ints

    def summarize_strata(self, strata: Ints) -> StrataSummary:
        """Return what `strata`, of shape (samples,), leave to each treatment."""
        stratum_count = strata.max() + 1
        pool_sizes = {
            pool: np.bincount(strata[self.sample_pools == pool], minlength=stratum_count)
            for pool in np.unique(self.treatment_pools)
        }
        columns = np.zeros((3, len(self.treated)))
        is_balanced = True
        for index, (samples, pool) in enumerate(zip(self.treated, self.treatment_pools, strict=True)):
            treated = np.bincount(strata[samples], minlength=stratum_count)
            in_pool = np.bincount(strata[samples[self.sample_pools[samples] == pool]], minlength=stratum_count)
            comparison = pool_sizes[pool] - in_pool
            sizes = treated + comparison
            is_balanced &= bool(np.all(treated * comparison.sum() == comparison * treated.sum()))
            columns[0, index] = treated[comparison > 0].sum()
            columns[1, index] = np.sum(treated * comparison / np.maximum(sizes, 1))
            columns[2, index] = np.sum(gammaln(sizes + 1) - gammaln(treated + 1) - gammaln(comparison + 1))
        return StrataSummary(columns[0], columns[1], columns[2], is_balanced)


def is_block(term: CovariateTerm, layout: TreatmentLayout) -> bool:
    """Return whether a factor that the config does not list as a covariate should be adjusted for.

    It should if treatments are compared within its levels. The exception is a few complete blocks: ignoring those is
    conservative, and permuting within them would leave too few arrangements for any discovery.
    """
    levels = cross_factors(term.factor)
    if levels.max() == 0 or not layout.treated:
        return False
    summary = layout.summarize_strata(levels)
    has_few_arrangements = np.median(summary.log_arrangement_count) < np.log(MIN_BLOCKED_ARRANGEMENTS) - ROUNDING_MARGIN
    return not (summary.is_balanced and has_few_arrangements)


def keeps_comparisons(strata: Ints, coarser_strata: Ints, layout: TreatmentLayout) -> bool:
    """Return whether most treated samples with a comparison in `coarser_strata` have one in `strata`."""
    treated_count = layout.summarize_strata(strata).treated_count.sum()
    return bool(treated_count >= MIN_RETAINED_FRACTION * layout.summarize_strata(coarser_strata).treated_count.sum())


def build_sample_strata(terms: list[CovariateTerm], sizes: Floats, layout: TreatmentLayout) -> Strata:
    """Cross the factors among `terms`, finest first, and then cut the strata into bins of `sizes`.

    A factor that has an intercept for each level must be a stratum: residuals within a small level are negatively
    correlated, so permuting across levels would give too small p-values.
    """
    levels: Ints = np.zeros(len(sizes), np.int64)
    names: list[str] = []
    factors = [term for term in terms if term.is_factor]
    for term in sorted(factors, key=lambda term: -len(np.unique(term.factor))):
        finer = cross_factors(levels, term.factor)
        if finer.max() > levels.max() and (not names or keeps_comparisons(finer, levels, layout)):
            levels = finer
            names.append(term.name)
    if not layout.treated:
        return Strata(levels, names)

    information = layout.summarize_strata(levels).information
    for max_bin_count in range(MAX_SIZE_BINS, 1, -1):
        bins = _bin_by_size(levels, sizes, layout.sample_pools >= 0, max_bin_count)
        binned = cross_factors(levels, bins)
        summary = layout.summarize_strata(binned)
        sides_overlap = np.mean(summary.information < MIN_RETAINED_FRACTION * information) <= TREATMENT_QUANTILE
        has_resolution = np.mean(summary.log_arrangement_count < np.log(MIN_BINNED_ARRANGEMENTS)) <= TREATMENT_QUANTILE
        if sides_overlap and has_resolution:
            return Strata(binned, names, int(bins.max()) + 1)
    return Strata(levels, names)


def _bin_by_size(levels: Ints, sizes: Floats, is_comparison: np.ndarray, max_bin_count: int) -> Ints:
    """Cut each level at quantiles of its comparison samples, with `MIN_COMPARISON_SAMPLES` of them a bin."""
    bins = np.zeros(len(levels), np.int64)
    for samples in split_by_level(levels):
        comparison_sizes = np.sort(sizes[samples[is_comparison[samples]]])
        bin_count = min(len(comparison_sizes) // MIN_COMPARISON_SAMPLES, max_bin_count)
        if bin_count > 1:
            edges = comparison_sizes[np.arange(1, bin_count) * len(comparison_sizes) // bin_count - 1]
            bins[samples] = np.searchsorted(np.unique(edges[edges < comparison_sizes[-1]]), sizes[samples])
    return bins
