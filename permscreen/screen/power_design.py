"""Reduce each pair to the few numbers on which its power depends."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import gammaln

from permscreen.config.settings import Settings
from permscreen.kernels.algebra import RANK_TOLERANCE
from permscreen.kernels.families import GAMMA, GAUSSIAN
from permscreen.screen.analysis import Analysis, Exposure, Floats, Ints, Response
from permscreen.screen.methods.sample_score import uses_sample_statistic
from permscreen.screen.models.glm import FittedValues, compute_null_fitted_values, make_family

MIN_FRACTION = 1e-12
MIN_RESIDUAL_FRACTION = 0.05
"""Bounds the correction of a variance for the coefficients that were fitted to the same samples."""


class PairDesign(NamedTuple):
    """Each field has shape (pairs,)."""

    treated_count: Floats
    """k, in the strata that have both treated and comparison samples."""
    treated_fraction: Floats
    """ρ: the treated fraction of a plain two-sample design with k treated samples and the same information."""
    log_arrangement_count: Floats
    degrees_of_freedom: Floats
    """The pair's samples, minus its strata, its covariates and 1."""
    linear: Floats
    square: Floats
    """The variance of the treated samples' mean, at m times its null level, is linear·m + square·m²."""
    efficiency: Floats
    """The fraction of the information that the statistic uses: below 1 for pseudobulk samples of unequal size."""
    guide_variance: Floats
    """Added to the variance of the effect: on the log scale, or in residual variances for a Gaussian response."""

    @property
    def information(self) -> Floats:
        """The residual sum of squares of X given the strata and the covariates."""
        return self.treated_count * (1 - self.treated_fraction)


class _ExposureSummary(NamedTuple):
    """The part of a `PairDesign` that does not depend on the response."""

    treated: Ints
    information: float
    log_arrangement_count: float
    degrees_of_freedom: int
    intercept_fraction: float
    """The number of groups, over the degrees of freedom within strata."""


class _PoolMoments(NamedTuple):
    """Sums over the samples of one pool, by stratum."""

    counts: Ints
    sums: Floats
    """Shape (strata, p)."""
    products: Floats
    """Shape (strata, p, p)."""


def _sum_pool_moments(z: Floats, strata: Ints, stratum_count: int) -> _PoolMoments:
    counts = np.bincount(strata, minlength=stratum_count)
    blocks = np.split(z[np.argsort(strata, kind="stable")], np.cumsum(counts)[:-1])
    sums = np.array([block.sum(axis=0) for block in blocks])
    return _PoolMoments(counts, sums, np.array([block.T @ block for block in blocks]))


def _summarize_exposure(analysis: Analysis, z: Floats, pool: _PoolMoments, exposure: Exposure) -> _ExposureSummary:
    """The cost grows with the treated samples alone. `z` is `analysis.z`, standardized."""
    treated = exposure.treated
    is_in_pool = analysis.pool[treated] == exposure.pool
    strata, stratum_index = np.unique(analysis.strata[treated], return_inverse=True)
    has_comparison = pool.counts[strata] > np.bincount(stratum_index, is_in_pool, len(strata))
    is_outside = ~is_in_pool[has_comparison[stratum_index]]
    treated = treated[has_comparison[stratum_index]]
    if not len(treated):
        return _ExposureSummary(treated, 0.0, 0.0, 0, 0.0)

    strata, stratum_index, treated_counts = np.unique(analysis.strata[treated], return_inverse=True, return_counts=True)
    sizes = pool.counts[strata] + np.bincount(stratum_index, is_outside)
    outside_z = z[treated[is_outside]]
    sums = pool.sums[strata]
    np.add.at(sums, stratum_index[is_outside], outside_z)
    scatter = pool.products[strata].sum(axis=0) + outside_z.T @ outside_z - sums.T / sizes @ sums
    covariance = z[treated].sum(axis=0) - treated_counts / sizes @ sums
    if exposure.own_column is not None:
        scatter[exposure.own_column] = 0
        scatter[:, exposure.own_column] = 0
    variances, axes = np.linalg.eigh(scatter)
    is_kept = variances > RANK_TOLERANCE * sizes.sum()
    explained = np.sum((covariance @ axes[:, is_kept]) ** 2 / variances[is_kept])
    within_count = int(sizes.sum()) - len(strata)
    return _ExposureSummary(
        treated=treated,
        information=np.sum(treated_counts * (1 - treated_counts / sizes)) - explained,
        log_arrangement_count=np.sum(
            gammaln(sizes + 1) - gammaln(treated_counts + 1) - gammaln(sizes - treated_counts + 1)
        ),
        degrees_of_freedom=within_count - int(is_kept.sum()) - 1,
        intercept_fraction=len(np.unique(analysis.group[treated])) / within_count,
    )


def _build_membership(sets: Sequence[Ints], sample_count: int) -> sparse.csr_array:
    starts = np.r_[0, np.cumsum([len(samples) for samples in sets])]
    return sparse.csr_array((np.ones(starts[-1]), np.concatenate(sets), starts), (len(sets), sample_count))


class _WeightedSums(NamedTuple):
    """Sums over a set of samples, where the score weighs a response by w = W/μ. Each has shape (pairs,)."""

    sample_count: Floats
    observed: Floats
    """Σ w·y."""
    expected: Floats
    """Σ W."""
    observed_squared: Floats
    cross_product: Floats
    expected_squared: Floats
    poisson_variance: Floats
    """Σ w²·μ for counts, and otherwise 0."""
    residual_expected_squared: Floats
    residual_poisson_variance: Floats
    """What the previous two add to the squared residuals, after the null fit has absorbed its part."""
    leverage: Floats
    """Of the group intercepts."""
    root_expected: Floats


class PairDesignBuilder:
    """Builds the `PairDesign` of the pairs of one analysis. Threads share it."""

    def __init__(self, analysis: Analysis, settings: Settings) -> None:
        self._analysis = analysis
        self._settings = settings
        self._family = make_family(settings.test)
        self._is_pseudobulk = uses_sample_statistic(analysis, settings)
        exposures = analysis.exposures
        spread = analysis.z.std(axis=0)
        z = (analysis.z - analysis.z.mean(axis=0)) / np.where(spread > 0, spread, 1)
        stratum_count = int(analysis.strata.max()) + 1
        pools = [_sum_pool_moments(z[rows], analysis.strata[rows], stratum_count) for rows in analysis.pools]
        summaries = [_summarize_exposure(analysis, z, pools[exposure.pool], exposure) for exposure in exposures]

        treated_count = np.array([len(summary.treated) for summary in summaries], float)
        information = np.array([summary.information for summary in summaries])
        self._exposure_design = PairDesign(
            treated_count=treated_count,
            treated_fraction=np.clip(1 - information / np.maximum(treated_count, 1), MIN_FRACTION, 1 - MIN_FRACTION),
            log_arrangement_count=np.array([summary.log_arrangement_count for summary in summaries]),
            degrees_of_freedom=np.array([summary.degrees_of_freedom for summary in summaries], float),
            linear=np.zeros(len(exposures)),
            square=np.zeros(len(exposures)),
            efficiency=np.ones(len(exposures)),
            guide_variance=np.array([exposure.guide_variance for exposure in exposures], float),
        )
        self._intercept_fraction = np.array([summary.intercept_fraction for summary in summaries])
        self._pool_index = np.array([exposure.pool for exposure in exposures])
        treated_in_pool = [each.treated[analysis.pool[each.treated] == each.pool] for each in exposures]
        self._treated = _build_membership([summary.treated for summary in summaries], analysis.sample_count)
        self._pools = _build_membership(analysis.pools, analysis.sample_count)
        self._treated_in_pool = _build_membership(treated_in_pool, analysis.sample_count)

    def build_design(self, response: Response, exposures: Ints) -> PairDesign:
        """Return the design of `response` against each of `exposures`.

        The response's level and dispersion are measured on the comparison samples. They therefore hold whether or not
        the perturbation has an effect, and where the model's dispersion is wrong.
        """
        design = PairDesign._make(column[exposures] for column in self._exposure_design)
        if self._family.distribution == GAUSSIAN:
            return design
        fit = compute_null_fitted_values(self._analysis, self._settings, response)
        with np.errstate(divide="ignore", invalid="ignore"):
            terms = self._compute_terms(response.y, fit)
            pool_sums = (self._pools @ terms)[self._pool_index[exposures]]
            comparison = _WeightedSums._make((pool_sums - self._treated_in_pool[exposures] @ terms).T)
            treated = _WeightedSums._make((self._treated[exposures] @ terms).T)
            level = comparison.observed / comparison.expected
            dispersion = self._estimate_dispersion(comparison, level)
            linear, square = _compute_mean_variance(treated, level, dispersion)
            design = design._replace(linear=linear, square=square)
            if self._family.distribution == GAMMA:  # Its guide variance is given in residual variances.
                design = design._replace(guide_variance=design.guide_variance * dispersion)
            if not self._is_pseudobulk:
                return design
            comparison_variance = comparison.sample_count * sum(_compute_mean_variance(comparison, level, dispersion))
            precision_ratio = comparison_variance / (treated.sample_count * (linear + square))
            return _adjust_for_sample_sizes(design, precision_ratio, comparison, self._intercept_fraction[exposures])

    def _compute_terms(self, y: Floats, fit: FittedValues) -> Floats:
        """Return each sample's term of each of `_WeightedSums`, with shape (samples, fields)."""
        analysis = self._analysis
        response_weight = np.nan_to_num(fit.weight / fit.mean)
        observed = response_weight * y
        poisson_variance = self._family.linear * response_weight * fit.weight
        leverage = fit.weight / np.bincount(analysis.group, fit.weight)[analysis.group]
        slope_leverage = analysis.z.shape[1] / (analysis.sample_count - analysis.group.max() - 1)

        def compute_residual_variance(variance: Floats) -> Floats:
            group_variance = np.bincount(analysis.group, variance)[analysis.group]
            within_groups = variance * (1 - 2 * leverage) + leverage**2 * group_variance
            return within_groups * max(1 - slope_leverage, MIN_RESIDUAL_FRACTION)

        return np.column_stack(
            _WeightedSums(
                sample_count=np.ones(len(y)),
                observed=observed,
                expected=fit.weight,
                observed_squared=observed**2,
                cross_product=observed * fit.weight,
                expected_squared=fit.weight**2,
                poisson_variance=poisson_variance,
                residual_expected_squared=compute_residual_variance(fit.weight**2),
                residual_poisson_variance=compute_residual_variance(poisson_variance),
                leverage=leverage,
                root_expected=np.sqrt(fit.weight),
            )
        )

    @staticmethod
    def _estimate_dispersion(comparison: _WeightedSums, level: Floats) -> Floats:
        """A moment estimate that allows for the coefficients of the null fit, and for `level`."""
        squares = comparison.observed_squared - 2 * level * comparison.cross_product
        squares += level**2 * comparison.expected_squared
        squares /= 1 - 1 / comparison.sample_count
        excess = squares - level * comparison.residual_poisson_variance
        estimate = np.maximum(excess / (level**2 * comparison.residual_expected_squared), 0)
        # Dividing m gamma variables of dispersion a by their own mean shrinks a to a / (1 + a/m).
        return estimate / np.maximum(
            1 - estimate * comparison.leverage / comparison.sample_count, MIN_RESIDUAL_FRACTION
        )


def _compute_mean_variance(sums: _WeightedSums, level: Floats, dispersion: Floats) -> tuple[Floats, Floats]:
    """Return `PairDesign.linear` and `PairDesign.square` for the samples of `sums`."""
    return sums.poisson_variance / (level * sums.expected**2), dispersion * sums.expected_squared / sums.expected**2


def _adjust_for_sample_sizes(
    design: PairDesign, precision_ratio: Floats, comparison: _WeightedSums, intercept_fraction: Floats
) -> PairDesign:
    """Allow for a treated sample being `precision_ratio` times as informative as a comparison sample.

    The statistic gives all Pearson residuals equal weight. That loses information where sizes differ, between or
    within the two sides. Matched pairs (`intercept_fraction` = 1) lose nothing between the sides.
    """
    count_fraction = design.treated_fraction
    fraction = precision_ratio * count_fraction / (precision_ratio * count_fraction + 1 - count_fraction)
    signal = np.sqrt(precision_ratio) * (1 - fraction) + fraction
    between_sides = signal**2 * (1 - count_fraction) / (precision_ratio * (1 - fraction))
    between_sides /= 1 - (1 - between_sides) * intercept_fraction
    within_sides = comparison.root_expected**2 / (comparison.sample_count * comparison.expected)
    # A pair of gamma variables of dispersion a, with its own intercept, keeps 1 / (1 + a/2) of its information.
    matching = 1 / (1 + intercept_fraction * design.treated_count * design.square / 2)
    return design._replace(treated_fraction=fraction, efficiency=between_sides * within_sides * matching)
