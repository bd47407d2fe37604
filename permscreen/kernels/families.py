"""GLM distributions and links, evaluated on one array of samples at a time."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from permscreen.kernels.algebra import Floats
from permscreen.kernels.jit import jit_inline, jit_no_alloc, jit_optimized
from permscreen.kernels.vectors import intrinsic

LOG, IDENTITY, LOGIT, PROBIT, CLOGLOG, INVERSE, SQRT = range(7)
LINKS = {
    "log": LOG,
    "identity": IDENTITY,
    "logit": LOGIT,
    "probit": PROBIT,
    "cloglog": CLOGLOG,
    "inverse": INVERSE,
    "sqrt": SQRT,
}
NEGATIVE_BINOMIAL, POISSON, BINOMIAL, GAMMA, GAUSSIAN = range(5)

MIN_MEAN = 1e-11
"""Means stay this far inside their range, so a group in which a gene is all zero has a finite fit."""
MAX_EXPONENT = 700.0
LOG2_E = math.log2(math.e)
LN_2 = math.log(2)
PROBIT_PER_LOGIT = 0.25
"""Scales a logit to a starting value for the probit that errs toward 0."""


class GlmFamily(NamedTuple):
    """A distribution and a link. The variance is V(μ) = constant + linear·μ + square·μ², up to a scale."""

    distribution: int
    link: int
    constant: float
    linear: float
    square: float
    """For the negative binomial, the dispersion."""
    estimate_dispersion: bool = False


FAMILIES = {
    "negative_binomial": GlmFamily(NEGATIVE_BINOMIAL, LOG, constant=0.0, linear=1.0, square=0.0),
    "poisson": GlmFamily(POISSON, LOG, constant=0.0, linear=1.0, square=0.0),
    "binomial": GlmFamily(BINOMIAL, LOGIT, constant=0.0, linear=1.0, square=-1.0),
    "gamma": GlmFamily(GAMMA, LOG, constant=0.0, linear=0.0, square=1.0),
    "gaussian": GlmFamily(GAUSSIAN, IDENTITY, constant=1.0, linear=0.0, square=0.0),
}
"""Each value of `test.family`, with its default link."""
GAUSSIAN_FAMILY = FAMILIES["gaussian"]


def make_glm_family(name: str, link: str | None = None, dispersion: float | None = 0.0) -> GlmFamily:
    """Return the family `name`. `dispersion` applies to the negative binomial; None estimates it in each fit."""
    family = FAMILIES[name]
    if link is not None:
        family = family._replace(link=LINKS[link])
    if family.distribution == NEGATIVE_BINOMIAL:
        family = family._replace(square=float(dispersion or 0), estimate_dispersion=dispersion is None)
    return family


@jit_inline
def is_count(family: GlmFamily) -> bool:
    """Return whether the distribution is Poisson or negative binomial."""
    return family.distribution == NEGATIVE_BINOMIAL or family.distribution == POISSON


@jit_inline
def is_binomial(family: GlmFamily) -> bool:
    """Return whether means lie between 0 and 1."""
    return family.distribution == BINOMIAL


@jit_inline
def is_discrete(family: GlmFamily) -> bool:
    """Return whether V(μ) is the variance itself. Gaussian and gamma responses have an unknown scale."""
    return is_count(family) or is_binomial(family)


@jit_inline
def has_unitless_link(family: GlmFamily) -> bool:
    """Return whether the linear predictor η has no unit."""
    return family.link == LOG or family.link == LOGIT or family.link == PROBIT or family.link == CLOGLOG


@jit_inline
def replace_dispersion(family: GlmFamily, dispersion: float, estimate_dispersion: bool) -> GlmFamily:
    """Return `family` with `square` set to `dispersion`."""
    return GlmFamily(family.distribution, family.link, family.constant, family.linear, dispersion, estimate_dispersion)


@intrinsic
def _reinterpret_as_float(_: Any, bits: Any) -> Any:
    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(types.float64))

    return types.float64(types.int64), lower


@jit_inline
def exp(x: float) -> float:
    """Return eˣ to a relative 1e-11, in a form that LLVM vectorizes: 2ⁿ times a Taylor series of the remainder."""
    x = min(max(x, -MAX_EXPONENT), MAX_EXPONENT)
    n = np.floor(x * LOG2_E + 0.5)
    r = x - n * LN_2
    r2 = r * r
    high_terms = 1 / 720 + r * (1 / 5040) + r2 * (1 / 40320 + r * (1 / 362880))
    series = 1 + r + r2 * (1 / 2 + r * (1 / 6) + r2 * (1 / 24 + r * (1 / 120) + r2 * high_terms))
    return series * _reinterpret_as_float((np.int64(np.int32(n)) + 1023) << 52)  # The IEEE 754 bits of 2ⁿ.


@jit_no_alloc
def compute_initial_predictor(family: GlmFamily, mean: float) -> float:
    """Return g(`mean`) as a starting value. It is approximate for the probit.

    It is infinite for a mean on a boundary that the link cannot fit, such as 0 under Poisson's identity link.
    That excludes the group from the fit, where it would constrain the slopes of all others to 0.
    """
    link = family.link
    if is_binomial(family) and mean >= 1 and (link in (LOG, IDENTITY)):
        return np.inf
    if family.distribution == GAUSSIAN:
        if link != IDENTITY and (mean == 0 or (mean < 0 and link != INVERSE)):
            return -np.inf
    elif mean <= 0 and not has_unitless_link(family):
        return -np.inf
    else:
        mean = min(max(mean, MIN_MEAN), 1 - MIN_MEAN if is_binomial(family) else np.inf)
    if link == LOG:
        return math.log(max(mean, MIN_MEAN))
    if link in (LOGIT, PROBIT):
        return math.log(mean / (1 - mean)) * (1.0 if link == LOGIT else PROBIT_PER_LOGIT)
    if link == CLOGLOG:
        return math.log(-math.log1p(-mean))
    if link == INVERSE:
        return 1 / mean
    return math.sqrt(max(mean, MIN_MEAN)) if link == SQRT else mean


@jit_inline
def _invert_link(link: int, eta: float) -> tuple[float, float]:
    """Return μ and dμ/dη at η = `eta`."""
    if math.isinf(eta):
        return MIN_MEAN if eta < 0 else 1 - MIN_MEAN, MIN_MEAN
    if link == IDENTITY:
        return eta, 1.0
    if link == LOG:
        return exp(eta), exp(eta)
    if link == INVERSE:
        return 1 / eta, -1 / (eta * eta)
    if link == SQRT:
        return eta * eta, 2 * eta
    if link == LOGIT:
        probability = 1 / (1 + exp(-eta))
        density = probability * (1 - probability)
    elif link == PROBIT:
        probability = math.erfc(-eta / math.sqrt(2)) / 2
        density = exp(-eta * eta / 2) / math.sqrt(2 * math.pi)
    else:
        probability = -math.expm1(-exp(eta))
        density = exp(eta - exp(eta))
    return min(max(probability, MIN_MEAN), 1 - MIN_MEAN), max(density, MIN_MEAN)


@jit_optimized
def apply_inverse_link(family: GlmFamily, mean: Floats, derivative: Floats) -> None:
    """Convert linear predictors to means in place.

    Parameters
    ----------
    family : GlmFamily
    mean : ndarray of shape (samples,)
        η on entry and μ on return. A μ outside the family's range is NaN.
    derivative : ndarray of shape (samples,)
        Receives dμ/dη = 1/g′(μ).
    """
    if family.link == LOG and not is_binomial(family):
        for i in range(len(mean)):
            mean[i] = max(exp(mean[i]), MIN_MEAN)
            derivative[i] = mean[i]
        return
    lower_bound = -np.inf if family.distribution == GAUSSIAN else 0.0
    upper_bound = 1.0 if is_binomial(family) else np.inf
    for i in range(len(mean)):
        value, derivative[i] = _invert_link(family.link, mean[i])
        mean[i] = value if lower_bound < value < upper_bound else np.nan


@jit_inline
def compute_variance(family: GlmFamily, mean: float) -> float:
    """Return V(μ)."""
    return family.constant + (family.linear + family.square * mean) * mean


@jit_optimized
def compute_working_values(
    family: GlmFamily, y: Floats, mean: Floats, derivative: Floats, residual: Floats, weight: Floats
) -> None:
    """Write ε = (Y − μ) / (V·g′) to `residual` and W = 1 / (V·g′²) to `weight` (Ai and Niu, equations 5 to 7)."""
    for i in range(len(y)):
        ratio = derivative[i] / compute_variance(family, mean[i])
        residual[i] = (y[i] - mean[i]) * ratio
        weight[i] = derivative[i] * ratio


@jit_no_alloc
def compute_count_log_likelihood(family: GlmFamily, y: float, mean: float) -> float:
    """Return the log-likelihood of one value of a discrete family, up to a term that does not depend on `mean`."""
    square = family.square
    return y * math.log(mean) - (mean if square == 0 else (y + 1 / square) * math.log1p(square * mean))
