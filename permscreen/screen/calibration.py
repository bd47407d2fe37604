"""A test of whether negative controls are null, which allows for dependence between their pairs."""

from dataclasses import dataclass
from itertools import count
from math import exp, factorial, sqrt
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from permscreen.screen.analysis import Floats, Ints
from permscreen.screen.stopping import find_discoveries

type Outcome = Literal["pass", "fail", "inconclusive"]

TOLERATED_RATES = {0.05: 0.06, 0.01: 0.015}
"""The rejection rate that counts as calibrated at each level. Real controls are not exactly null, so with no tolerance
every large screen would fail."""
FALSE_ALARM_RATE = 0.005
"""The probability that each of the three checks fails on calibrated p-values."""
SIMES_FDR_FRACTION = 0.1
"""Hits cause a failure only if the smallest q-value is at most this fraction of the FDR."""
MAX_HIT_LIMIT_FDR = 0.5
"""Higher FDR levels use the hit limit of this level, because the limit diverges as the level approaches 1."""
MIN_PAIRS = 100


@dataclass(frozen=True)
class RejectionRate:
    """The fraction of p-values at or below `level`, and the fraction above which calibration fails."""

    level: float
    observed: float
    limit: float


@dataclass(frozen=True)
class CalibrationVerdict:
    outcome: Outcome
    pair_count: int
    rates: tuple[RejectionRate, ...]
    false_discoveries: int
    has_excess_hits: bool

    def to_record(self) -> dict[str, Any]:
        """Return `verdict` of calibrate.json, without its sentences."""
        return {
            "outcome": self.outcome,
            "pairs": self.pair_count,
            "rates": [{"level": rate.level, "observed": rate.observed, "limit": rate.limit} for rate in self.rates],
            "false_discoveries": self.false_discoveries,
            "too_many_hits": self.has_excess_hits,
        }


def assess_calibration(
    p_values: Floats, q_values: Floats, groups: Ints, responses: Ints, fdr: float
) -> CalibrationVerdict:
    """Return the verdict on tested negative-control pairs.

    Parameters
    ----------
    p_values, q_values : (pairs,) arrays
    groups, responses : (pairs,) arrays
        Codes, from 0, of each pair's control group and response.
    fdr : float
        The false discovery rate of the run.
    """
    if not len(p_values):
        return CalibrationVerdict("inconclusive", 0, (), 0, has_excess_hits=False)
    rates = tuple(_compute_rate(p_values <= level, level, groups, responses) for level in TOLERATED_RATES)
    # Correlated responses can give many hits at once, but rarely a very small minimum q-value (Simes' test).
    has_excess_hits = bool(
        _count_significant_responses(p_values, responses, fdr) > compute_null_hit_limit(fdr)
        and q_values.min() <= SIMES_FDR_FRACTION * fdr
    )
    outcome: Outcome = "pass" if len(p_values) >= MIN_PAIRS else "inconclusive"
    if has_excess_hits or any(rate.observed > rate.limit for rate in rates):
        outcome = "fail"
    return CalibrationVerdict(outcome, len(p_values), rates, int(np.sum(q_values <= fdr)), has_excess_hits)


def assess_target_calibration(p_values: Floats, q_values: Floats, max_overlap: int, fdr: float) -> dict[str, Any]:
    """Return `verdict.targets` of calibrate.json, from the target test of each tested group.

    `max_overlap` is the largest number of groups that share a guide. One outlying guide can make them all significant.
    """
    false_discoveries = int(np.sum(q_values <= fdr))
    limit = max(compute_null_hit_limit(fdr), max_overlap)
    return {
        "outcome": "fail" if false_discoveries > limit else "pass",
        "groups": len(p_values),
        "rates": [{"level": level, "observed": float(np.mean(p_values <= level))} for level in TOLERATED_RATES],
        "false_discoveries": false_discoveries,
        "limit": limit,
    }


def _compute_rate(is_rejected: NDArray[np.bool_], level: float, groups: Ints, responses: Ints) -> RejectionRate:
    pair_count = len(is_rejected)
    standard_error = sqrt(_estimate_design_effect(is_rejected, groups, responses) * level * (1 - level) / pair_count)
    continuity_correction = 0.5 / pair_count
    limit = TOLERATED_RATES[level] - float(ndtri(FALSE_ALARM_RATE)) * standard_error + continuity_correction
    return RejectionRate(level, float(is_rejected.mean()), min(limit, 1))


def _estimate_design_effect(is_rejected: NDArray[np.bool_], groups: Ints, responses: Ints) -> float:
    """Return the variance of the rejection rate relative to that of independent pairs.

    It is clustered both by group, because responses are correlated, and by response, because groups share cells.
    """
    deviations = is_rejected - is_rejected.mean()
    sum_of_squares = np.sum(deviations**2)
    if not sum_of_squares:
        return 1.0
    ratios = (np.sum(np.bincount(clusters, deviations) ** 2) / sum_of_squares for clusters in (groups, responses))
    return 1 + sum(max(float(ratio) - 1, 0) for ratio in ratios)


def _count_significant_responses(p_values: Floats, responses: Ints, fdr: float) -> int:
    """Apply BH to each response's Bonferroni p-value. Groups share cells, so one outlier affects several pairs."""
    pair_counts = np.bincount(responses)
    response_p_values = np.ones(len(pair_counts))
    np.minimum.at(response_p_values, responses, p_values * pair_counts[responses])
    return int(np.count_nonzero(find_discoveries(response_p_values, fdr)))


def compute_null_hit_limit(fdr: float) -> int:
    """Return the number of BH hits among many independent null pairs that is exceeded at FALSE_ALARM_RATE at most.

    At level q, the probability of r hits is (1 − q)·(rq)^r·e^(−rq) / r!.
    """
    level = min(fdr, MAX_HIT_LIMIT_FDR)
    tail_probability = 1.0
    for hit_count in count():
        mean = hit_count * level
        tail_probability -= (1 - level) * mean**hit_count * exp(-mean) / factorial(hit_count)
        if tail_probability <= FALSE_ALARM_RATE:
            break
    return hit_count
