"""The power of the permutation score test, in closed form.

A pair is reduced to a comparison of two totals with the same information. The signed root of their deviance is
close to normal even for a few counts, where the score itself is skewed, and so the power is

    Φ((δ − z) / s),

with δ the root at the expected totals, s its standard deviation there, and z the critical value. `PowerCurve` then
allows for studentization, for guide variation, and for the discreteness of the permutation distribution.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from permscreen.config.settings import Settings
from permscreen.errors import InputError
from permscreen.kernels.families import FAMILIES
from permscreen.screen.analysis import Analysis, Floats
from permscreen.screen.methods.registry import get_method_spec
from permscreen.screen.models.glm import make_family
from permscreen.screen.power_design import PairDesign

MIN_CHANGE = 1e-4
MAX_CHANGE = 7.0
"""The range in which a detectable change is sought: up to about 1,000-fold."""
BISECTION_COUNT = 15
MIN_RELIABLE_TREATED = 20
MIN_VARIANCE = 1e-12
MAX_LOG_ARRANGEMENT_COUNT = 100.0
ROUNDING_MARGIN = 1e-9


class PowerConstants(NamedTuple):
    """The empirical constants of `PowerCurve`. `python -m benchmarks.fit_power_constants` fits them."""

    studentization: float = 0.99
    """Multiplies Welch's 1/ν, for cells and table rows."""
    overdispersion: float = 2.06
    """The exponent of the further cost of overdispersion, where the two sides are of similar size."""
    small_sample: float = 4.24
    """1/ν is also multiplied by 1 + this / degrees of freedom."""
    pseudobulk_studentization: float = 1.12
    """Multiplies 1 / degrees of freedom, for the statistic of pseudobulk samples."""


FITTED_CONSTANTS = PowerConstants()


def validate_power_settings(analysis: Analysis, settings: Settings) -> None:
    """Raise InputError for a test whose power the formula does not describe."""
    test = settings.test
    if not get_method_spec(test.method).has_likelihood:
        cause = f"`test.method: {test.method}` has no likelihood to derive it from"
        fix = "add `--set test.method=score` for the score test's power on the same pairs"
    elif settings.resampling.method not in ("adaptive", "fixed"):
        cause = f"`resampling.method: {settings.resampling.method}` has another null distribution"
        fix = "add `--set resampling.method=adaptive`"
    elif test.side == "absolute":
        cause = "`test.side: absolute` divides its level unevenly between the tails"
        fix = "add `--set test.side=both`"
    elif test.family == "binomial" or make_family(test).link != FAMILIES[test.family].link:
        cause = "this `test.family` and `test.link` measure neither a fold change nor a shift"
        fix = "use a count or gamma family with the log link, or gaussian with the identity link"
    elif any(exposure.dose is not None for exposure in analysis.exposures):
        cause = "a continuous exposure has no single treated group"
        fix = "test it as treated against untreated"
    else:
        return
    raise InputError(f"Power is known for the permutation score test of a treated group, and {cause}. Instead, {fix}.")


@dataclass(frozen=True)
class PowerCurve:
    """Power as a function of a change: a natural log fold change, or a Gaussian shift in residual SDs."""

    design: PairDesign
    level: Floats
    """Shape (pairs,): the significance level of the one tail in which the change falls."""
    is_gaussian: bool = False
    is_pseudobulk: bool = False
    """Whether the statistic is that of `methods.sample_score`."""
    constants: PowerConstants = FITTED_CONSTANTS

    def compute_power(self, change: Floats | float) -> Floats:
        """Return each pair's probability of a p-value within `level` under `change`, a scalar or of shape (pairs,)."""
        design = self.design
        with np.errstate(all="ignore"):
            arrangement_count = np.exp(np.minimum(design.log_arrangement_count, MAX_LOG_ARRANGEMENT_COUNT))
            rejection_count = np.floor(self.level * arrangement_count + ROUNDING_MARGIN)
            level = rejection_count / arrangement_count
            if self.is_gaussian:
                information = design.information
                deviance = change**2 * information
                spread = asymmetry = max_power = np.ones(len(deviance))
            else:
                information = (1 - design.treated_fraction) / (design.linear + design.square)
                totals = _TwoTotals(design, np.exp(change))
                deviance, spread = totals.compute_deviance()
                asymmetry = totals.compute_asymmetry(deviance)
                max_power = level * totals.compute_max_likelihood_ratio()
            deviance = deviance * design.efficiency

            # A t-test on ν degrees of freedom has the deviance ν·log(1 + δ²/ν). `noise` is δ²/ν.
            noise = deviance * self._compute_inverse_degrees_of_freedom(asymmetry)
            retained = np.log1p(noise) / noise
            variance = spread**2 * (1 + noise / 2) + design.guide_variance * deviance / change**2
            spread = np.sqrt(variance / retained) / (1 + noise)
            critical_value = -ndtri(level) * np.sqrt(1 + design.guide_variance * information)
            power = np.minimum(ndtr((np.sqrt(retained * deviance) - critical_value) / spread), max_power)
            return np.where(rejection_count > 0, np.nan_to_num(power), 0.0)

    def find_detectable_change(self, sign: int, goal: float) -> Floats:
        """Return the smallest change with `sign` whose power is `goal`; NaN if none up to `MAX_CHANGE` has it."""
        low = np.full(len(self.level), np.log(MIN_CHANGE))
        high = np.full(len(self.level), np.log(MAX_CHANGE))
        for _ in range(BISECTION_COUNT):
            middle = (low + high) / 2
            is_detectable = self.compute_power(sign * np.exp(middle)) >= goal
            low = np.where(is_detectable, low, middle)
            high = np.where(is_detectable, middle, high)
        return np.where(high < np.log(MAX_CHANGE), sign * np.exp(high), np.nan)

    def _compute_inverse_degrees_of_freedom(self, asymmetry: Floats) -> Floats:
        """Return 1/ν: pooled for pseudobulk samples, and otherwise Welch's, corrected for skewness and dispersion."""
        design = self.design
        constants = self.constants
        degrees_of_freedom = np.maximum(design.degrees_of_freedom, 1)
        if self.is_pseudobulk:
            return constants.pseudobulk_studentization / degrees_of_freedom
        fraction = design.treated_fraction
        welch = ((1 - fraction) ** 2 + fraction**3 / (1 - fraction)) / design.treated_count
        skewness_factor = np.exp((1 - 2 * fraction) * np.tanh(np.log(asymmetry)))
        exponent = constants.overdispersion * np.minimum(fraction, 1 - fraction)
        dispersion_factor = (1 + design.treated_count * design.square) ** exponent
        small_sample_factor = 1 + constants.small_sample / degrees_of_freedom
        return constants.studentization * welch * skewness_factor * dispersion_factor * small_sample_factor


class _TwoTotals:
    """The means of the two sides under `fold_change`, in units of their null level.

    The comparison side is as informative as (1 − ρ)/ρ treated sides.
    """

    def __init__(self, design: PairDesign, fold_change: Floats | float) -> None:
        self._fraction = design.treated_fraction
        self._fold_change = fold_change
        self._linear = np.maximum(design.linear, MIN_VARIANCE)
        self._square = np.maximum(design.square, MIN_VARIANCE)
        self._pooled_mean = self._fraction * fold_change + 1 - self._fraction

    def compute_deviance(self) -> tuple[Floats, Floats]:
        """Return δ², and s by the delta method."""
        deviance = np.zeros(len(self._linear))
        variance = np.zeros(len(self._linear))
        for mean, weight in ((self._fold_change, 1.0), (1.0, 1 / self._fraction - 1)):
            natural_change = self._compute_natural_parameter_change(mean)
            deviance += 2 * weight * (mean * natural_change - self._compute_cumulant_change(mean))
            variance += weight * natural_change**2 * self._compute_variance(mean)
        return deviance, np.sqrt(variance / deviance)

    def compute_asymmetry(self, deviance: Floats) -> Floats:
        """Return the noise that ΣR² adds to T, relative to a normal response: above 1 for an increase."""
        fold_change = self._fold_change
        slope = (self._linear * (fold_change + 1) + 2 * self._square * fold_change) / 2
        wald_statistic = (fold_change - 1) ** 2 * self._compute_variance(fold_change) / slope**2
        return wald_statistic * (1 - self._fraction) / deviance

    def compute_max_likelihood_ratio(self) -> Floats:
        """No test has more power than its level times this. It binds where all zeros are likely under the null."""
        return np.where(self._fold_change < 1, np.exp(-self._compute_cumulant_change(self._fold_change)), np.inf)

    def _compute_variance(self, mean: Floats | float) -> Floats:
        return mean * (self._linear + self._square * mean)

    def _compute_natural_parameter_change(self, mean: Floats | float) -> Floats:
        """From the pooled mean to `mean`."""
        relative_change = (mean / self._pooled_mean - 1) / (self._linear + self._square * mean)
        return np.log1p(self._linear * relative_change) / self._linear

    def _compute_cumulant_change(self, mean: Floats | float) -> Floats:
        """From the pooled mean to `mean`."""
        relative_change = (mean - self._pooled_mean) / (self._linear + self._square * self._pooled_mean)
        return np.log1p(self._square * relative_change) / self._square
