"""The continuity correction of a pair that has no counts on one side.

All permutations that leave that side without counts are equally extreme. T still orders them, by the fitted means of
their samples, so a covariate that is unbalanced within strata can put the observed one first, with any p-value.
Moving half a count to the empty side puts the threshold beyond all of them, and short of those with one count.
"""

from permscreen.kernels.guide_variation import compute_null_scale
from permscreen.kernels.jit import jit_no_alloc

MIN_EXCESS = 0.01
"""The smallest deficit of counts that is left after the correction, so that the scale stays finite."""


@jit_no_alloc
def count_missing_nonzero(treated_nonzero: float, nonzero: float, treated_count: int, sample_count: int) -> float:
    """Return the number of non-zero samples that are expected on a side that has none, or 0 if both have some."""
    if treated_nonzero == 0:
        return nonzero * treated_count / sample_count
    return nonzero * (1 - treated_count / sample_count) if treated_nonzero == nonzero else 0.0


@jit_no_alloc
def compute_tie_scale(missing_count: float, statistic: float, side: int) -> float:
    """Return the factor by which half a count lowers |T|, given the result of `count_missing_nonzero`.

    In units of one count, |N| is `missing_count` and V is N² / T². Half a count takes 1/2 from |N| and adds 1/4 to V.
    """
    if missing_count == 0:
        return 1.0
    squared_scale = (missing_count**2 + statistic**2 / 4) / max(missing_count - 0.5, MIN_EXCESS) ** 2
    return compute_null_scale(max(squared_scale - 1, 0.0), 1.0, statistic, side)
