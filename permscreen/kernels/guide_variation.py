"""The correction of an observed statistic for guide-to-guide variation."""

import math

from permscreen.kernels.jit import jit_kernel
from permscreen.kernels.losses import LEFT, RIGHT


@jit_kernel
def compute_null_scale(guide_variance: float, information: float, statistic: float, side: int) -> float:
    """Return the null SD of a statistic under guide variation, relative to its permutation SD.

    The observed statistic is divided by this value before losses are counted and tails are estimated.

    Parameters
    ----------
    guide_variance : float
        The variance that guide effects add to the pair's effect size.
    information : float
        The inverse sampling variance of that effect size.
    statistic : float
        The observed statistic.
    side : int
        A value of `losses.SIDES`. If `statistic` points away from the tail of a one-sided test, the result is 1,
        because division would lower the p-value.
    """
    if (side == LEFT and statistic > 0) or (side == RIGHT and statistic < 0):
        return 1.0
    return math.sqrt(1.0 + guide_variance * information)


@jit_kernel
def adjust_for_skew(guide_variance: float, information: float, statistic: float) -> float:
    """Return the guide variance to use for the score statistic of a binary exposure under the log link.

    The score is linear in the fold change 1 + d, where d = `statistic` / √`information`. Guide effects are normal in
    log(1 + d), so d has a heavy upper tail. With this variance, the scaled statistic tends to log(1 + d) / SD as
    `information` grows. Decreases are not adjusted, because the comparison's guides can skew d the other way.
    """
    if statistic <= 0 or information <= 0:
        return guide_variance
    increase = statistic / math.sqrt(information)
    return guide_variance * (increase / math.log1p(increase)) ** 2
