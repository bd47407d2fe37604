"""Effect sizes: the coefficient of X in the full GLM, with a 95% interval."""

from dataclasses import replace
from functools import cache, cached_property, lru_cache

import numpy as np

from permscreen.config.settings import Settings
from permscreen.kernels.effect_estimate import EFFECT, LOWER_BOUND, STANDARD_ERROR, UPPER_BOUND
from permscreen.kernels.effect_shortcut import TreatedGroups
from permscreen.kernels.effects import MIN_POOL_RATIO, fit_effects
from permscreen.kernels.families import LOG
from permscreen.kernels.glm import GlmData, GlmFit, fit_glm
from permscreen.kernels.pairs import Indices
from permscreen.screen.analysis import Analysis, Floats, Ints, Response
from permscreen.screen.guide_information import compute_variance_factor
from permscreen.screen.methods.registry import get_method_spec
from permscreen.screen.models.glm import fit_null_model, make_family
from permscreen.screen.models.sample_order import MAX_CACHED_ORDERS, SampleOrder, get_sample_order
from permscreen.screen.models.selection import select_confounders

EFFECT_COLUMNS = ("n_nonzero_treated", "mean_comparison", "effect", "standard_error", "effect_low", "effect_high")
CONFIDENCE_LEVEL = 0.95
NORMAL_DEGREES_OF_FREEDOM = 1000
"""From this number on, Student's t is taken as normal."""


@cache
def get_t_quantiles() -> Floats:
    """Return the interval's half-width in standard errors, indexed by degrees of freedom. Index 0 is NaN."""
    from scipy.special import stdtrit

    return np.asarray(stdtrit(np.r_[:NORMAL_DEGREES_OF_FREEDOM, np.inf], (1 + CONFIDENCE_LEVEL) / 2), np.float64)


def is_fold_change(settings: Settings) -> bool:
    """Return whether effects are reported as log2 fold changes."""
    return make_family(settings.test).link == LOG


class EffectEstimator:
    """Estimates the effects of the exposures of `analysis`. A pair's values do not depend on the other pairs."""

    def __init__(self, analysis: Analysis, settings: Settings) -> None:
        self.analysis = analysis
        self.settings = settings
        self.family = make_family(settings.test)
        self._guide_variances = np.array([exposure.guide_variance for exposure in analysis.exposures])
        self._treated_counts = np.array([len(exposure.treated) for exposure in analysis.exposures])

    def estimate_effects(self, response: Response, exposures: Ints) -> dict[str, Floats]:
        """Return `EFFECT_COLUMNS` for each of `exposures`. Under the log link, effects are log2 fold changes.

        Parameters
        ----------
        response : Response
        exposures : ndarray of shape (pairs,)
            Indices into `analysis.exposures`.
        """
        exposures = np.array(exposures, np.int64)
        table = np.empty((len(exposures), len(EFFECT_COLUMNS)))
        is_separate = self._needs_own_covariates[exposures]
        if not is_separate.all():
            table[~is_separate] = self._fit_effects(get_sample_order(self.analysis), response, exposures[~is_separate])
        for index in np.flatnonzero(is_separate):
            table[index] = self._fit_separately(response, exposures[index])
        if self._has_proportions:
            table[:, EFFECT:] = [self._fit_proportions(response, index)[EFFECT:] for index in exposures]
        if is_fold_change(self.settings):
            table[:, EFFECT:] /= np.log(2)
        return dict(zip(EFFECT_COLUMNS, table.T, strict=True))

    @property
    def _has_proportions(self) -> bool:
        """Whether samples are means over cells, and effects are log odds ratios."""
        test = self.settings.test
        return self.analysis.cell_counts is not None and test.family == "binomial" and test.link in (None, "logit")

    def _fit_proportions(self, response: Response, exposure_index: int) -> Floats:
        """Return the row of one exposure, with only its effect and interval set."""
        from permscreen.screen.proportion_effects import estimate_log_odds_ratio

        exposure = self.analysis.exposures[exposure_index]
        table = np.full((1, len(EFFECT_COLUMNS)), np.nan)
        table[0, EFFECT:] = estimate_log_odds_ratio(self.analysis, exposure, response.y, CONFIDENCE_LEVEL)
        if exposure.guide_variance:
            _, null_fit = fit_null_model(get_sample_order(self.analysis), self.family, response)
            factor = compute_variance_factor(self.analysis, response, null_fit)
            table = _widen_intervals(table, np.array([factor * exposure.guide_variance]))
        return table[0]

    @cached_property
    def _needs_selection(self) -> Ints:
        """For each exposure, whether its full model has no residual degrees of freedom and covariates are selected.

        The score test adjusts for every covariate, and so does its effect.
        """
        analysis = self.analysis
        if get_method_spec(self.settings.test.method).has_likelihood:
            return np.zeros(len(analysis.exposures), bool)
        comparison_counts = [analysis.count_comparison_samples(exposure) for exposure in analysis.exposures]
        coefficient_count = analysis.z.shape[1] + analysis.group.max() + 2
        return (self._treated_counts + comparison_counts <= coefficient_count) & (analysis.z.shape[1] > 0)

    @cached_property
    def _needs_own_covariates(self) -> Ints:
        return self._needs_selection | [exposure.own_column is not None for exposure in self.analysis.exposures]

    def _fit_separately(self, response: Response, exposure_index: int) -> Floats:
        """Return the row of one exposure, fitted without its own column and, if necessary, on selected covariates."""
        analysis = self.analysis.select_exposure(exposure_index)
        if self._needs_selection[exposure_index]:
            samples = analysis.get_pair_samples(analysis.exposures[0])
            y = analysis.normalize_response(response.y)[samples.rows]
            columns = select_confounders(analysis.z[samples.rows], analysis.group[samples.rows], samples.x, y)
            analysis = replace(analysis, z=analysis.z[:, columns])
        estimator = EffectEstimator(analysis, self.settings)
        return estimator._fit_effects(
            SampleOrder(analysis), Response(response.name, response.y), np.zeros(1, np.int64)
        )[0]

    def _fit_effects(self, order: SampleOrder, response: Response, exposures: Indices) -> Floats:
        """Return the table of `exposures`, on the scale of the link."""
        data, null_fit = fit_null_model(order, self.family, response)
        table = np.empty((len(exposures), len(EFFECT_COLUMNS)))
        for pool, entries in order.group_by_pool(exposures):
            members = exposures[entries]
            bounds = pool.bounds[np.searchsorted(pool.group_of_stratum, np.arange(pool.group_count + 1))]
            pool_fit = null_fit
            if MIN_POOL_RATIO * self._treated_counts[members].min() <= bounds[-1] - bounds[0] < len(data.y):
                pool_fit = self._fit_pool(order, data, bounds)
            table[entries] = fit_effects(
                data,
                null_fit,
                pool_fit,
                self.family,
                bounds,
                order.treated_samples,
                _get_treated_groups(order),
                pool.group_of_stratum,
                members,
                get_t_quantiles(),
            )[:, : len(EFFECT_COLUMNS)]
        guide_variances = self._guide_variances[exposures]
        if guide_variances.any():
            return _widen_intervals(table, guide_variances * compute_variance_factor(self.analysis, response, null_fit))
        return table

    def _fit_pool(self, order: SampleOrder, data: GlmData, bounds: Indices) -> GlmFit:
        runs = order.runs[(order.runs[:, 0] >= bounds[0]) & (order.runs[:, 1] <= bounds[-1])]
        return fit_glm(data._replace(runs=runs), self.family, order.group_count, order.make_ridge_penalty(0.0))


@lru_cache(maxsize=MAX_CACHED_ORDERS)
def _get_treated_groups(order: SampleOrder) -> TreatedGroups:
    """Return the group of each of `order.treated_samples`, with that group's treated count and comparison fraction."""
    treated = order.treated_samples
    analysis = order.analysis
    groups = order.group_of_stratum[treated.strata]
    exposures = np.repeat(np.arange(len(analysis.exposures)), np.diff(treated.starts))
    runs = np.cumsum(np.diff(exposures * order.group_count + groups, prepend=-1) != 0) - 1
    pools = order.pool_of_exposure[exposures]
    treated_counts = np.bincount(runs)[runs]
    inside_counts = np.bincount(runs, analysis.pool[order.order][treated.samples] == pools)[runs]
    pool_sizes = np.array([np.bincount(analysis.group[rows], minlength=order.group_count) for rows in analysis.pools])
    comparison_counts = pool_sizes[pools, groups] - inside_counts
    weights = comparison_counts / (comparison_counts + treated_counts)
    return TreatedGroups(groups.astype(np.int32), weights, treated_counts.astype(np.float32))


def _widen_intervals(table: Floats, variances: Floats) -> Floats:
    """Return `table` with `variances` added to the squared standard errors, and intervals widened in proportion."""
    widened = table.copy()
    errors = table[:, STANDARD_ERROR]
    widened[:, STANDARD_ERROR] = np.sqrt(errors**2 + variances)
    growth = np.divide(widened[:, STANDARD_ERROR], errors, out=np.ones(len(errors)), where=errors > 0) - 1
    for column in (LOWER_BOUND, UPPER_BOUND):
        widened[:, column] += growth * (table[:, column] - table[:, EFFECT])
    return widened
