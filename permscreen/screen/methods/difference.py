"""The test and the estimate of a difference of effects: a contrast between conditions, or an interaction.

Permuting the treatment is exact if it has no effect on either side. If it has the same effect on both, validity rests
on the statistic being close to Student's t, whatever the groups' means and variances. The p-value is the larger of the
two, because neither reference covers the other's case.

With few pseudobulk samples, an effect on one side alone would have only that side's arrangements as evidence. There the
estimate of the common effect is removed before permuting (as Freedman and Lane do), so that both sides count.
"""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

from permscreen.config.settings import Settings
from permscreen.kernels import difference_statistic as fields
from permscreen.kernels.difference_test import DifferenceLayout, observe_differences, permute_differences
from permscreen.kernels.families import GAUSSIAN, LOG, NEGATIVE_BINOMIAL, POISSON
from permscreen.kernels.losses import ABSOLUTE, BOTH, LEFT, RIGHT, PermutationState
from permscreen.screen.analysis import MIN_GROUP_SAMPLES, Analysis, Floats, Ints, Response
from permscreen.screen.effects import CONFIDENCE_LEVEL, EFFECT_COLUMNS
from permscreen.screen.methods.base import BatchedMethod
from permscreen.screen.models.glm import fit_null_model, make_family
from permscreen.screen.models.sample_order import MAX_CACHED_ORDERS, SampleOrder
from permscreen.screen.random_streams import derive_stream_key
from permscreen.screen.status import Status

MIN_EXPECTED_COUNT = 1.0
"""A pair is tested if each of its four groups has this expected total count under the null hypothesis."""
PSEUDOCOUNT = 0.5
"""Added to each group's total count in the estimate, which removes the bias of its logarithm to first order."""
GAMMA_COUNT_UNIT = 1e-6
"""The gamma family is the limit of the negative binomial in which one count is small relative to the mean."""
EXACT_FIT = 1e-16
"""Residuals with less than this fraction of the response's mean square are rounding error."""
GROUP_SIGNS = np.array([1, -1, -1, 1])


class ResponseValues(NamedTuple):
    values: Floats
    """(samples, 3), in the order of the layout: see `observe_differences`."""
    guide_variance_factor: float
    is_constant: bool


class ObservedDifferences(NamedTuple):
    """Arrays have an entry for each pair. The statistic and the standard error allow for guide variation."""

    status: Ints
    statistic: Floats
    null_scale: Floats
    degrees_of_freedom: Floats
    effect: Floats
    standard_error: Floats
    common_effect: Floats
    """The effect on both sides under the null hypothesis."""


@lru_cache(maxsize=MAX_CACHED_ORDERS)
def _get_fit_order(analysis: Analysis) -> SampleOrder:
    """Return the order of the null fit, which uses no labels. The test and the estimator share it."""
    return SampleOrder(replace(analysis, exposures=(), pool=np.zeros_like(analysis.pool), differences=None))


class DifferenceTest(BatchedMethod):
    """The test of an analysis that has `differences`. It also estimates the effects."""

    def __init__(self, analysis: Analysis, settings: Settings) -> None:
        super().__init__(analysis, settings)
        design = analysis.differences
        assert design is not None
        self._family = make_family(settings.test)
        self._fit_order = _get_fit_order(analysis)
        self._guide_variances = np.array([exposure.guide_variance for exposure in analysis.exposures], np.float64)
        depths = np.zeros(analysis.sample_count) if design.depths is None else design.depths.astype(np.float64)
        order = np.lexsort((depths, analysis.strata))
        position = np.argsort(order)
        self._fit_positions = self._fit_order.position[order]

        sets = [np.sort(position[samples]) for samples in (*design.sample_sets, *analysis.pools)]
        pool_sets = [len(design.sample_sets) + exposure.pool for exposure in analysis.exposures]
        residual_count = analysis.sample_count - self._fit_order.group_count
        self._layout = DifferenceLayout(
            set_starts=np.cumsum([0, *map(len, sets)]),
            set_samples=np.concatenate(sets),
            exposure_sets=np.column_stack([pool_sets, design.treated_sets, design.modifier_sets]).astype(np.int64),
            is_first_side=design.is_first_side[order],
            target_counts=design.target_counts[order].astype(np.int64),
            strata=analysis.strata[order].astype(np.int64),
            depths=depths[order],
            keys=np.array([derive_stream_key(settings.seed, name) for name in design.stream_names], np.uint64),
            is_log=self._family.link == LOG,
            variance_scale=max(residual_count, 1) / max(residual_count - len(self._fit_order.z), 1),
        )

    def run_to_limits(self, response: Response, exposures: Ints, state: PermutationState, limits: Ints) -> None:
        entries = np.flatnonzero(limits >= 0)
        observed = self.observe_pairs(response, exposures[entries])
        state.status[entries] = observed.status
        state.statistic[entries] = observed.statistic
        null_scales = np.ones(len(exposures))
        loss_rates = np.zeros(len(exposures))
        null_scales[entries] = observed.null_scale
        loss_rates[entries] = self._compute_loss_rates(observed)
        common_effects = np.zeros(len(exposures))
        if self.analysis.cell_counts is not None:
            common_effects[entries] = observed.common_effect
        values = self._prepare_response(response).values
        indices = np.array(exposures, np.int64)
        limits = np.array(limits, np.int64)
        permute_differences(
            self._layout, values, indices, state, limits, self.side, null_scales, loss_rates, common_effects
        )

    def estimate_tail_p_values(self, response: Response, exposures: Ints) -> Floats:
        """Return the p-values of Student's t."""
        return self._compute_loss_rates(self.observe_pairs(response, exposures)) * (2 if self.side == BOTH else 1)

    def estimate_effects(self, response: Response, exposures: Ints) -> dict[str, Floats]:
        """Return `EFFECT_COLUMNS`. Under the log link, the effect is a difference of log2 fold changes."""
        analysis = self.analysis
        observed = self.observe_pairs(response, exposures)
        pool_totals = [response.y[samples].sum() for samples in analysis.pools]
        nonzero_counts = np.empty(len(exposures))
        means = np.empty(len(exposures))
        for entry, index in enumerate(exposures.tolist()):
            exposure = analysis.exposures[index]
            y = response.y[exposure.treated]
            y_in_pool = y[analysis.pool[exposure.treated] == exposure.pool]
            nonzero_counts[entry] = np.count_nonzero(y)
            comparison_count = len(analysis.pools[exposure.pool]) - len(y_in_pool)
            means[entry] = (pool_totals[exposure.pool] - y_in_pool.sum()) / comparison_count
        unit = np.log(2) if self._layout.is_log else 1.0
        effects = observed.effect / unit
        errors = observed.standard_error / unit
        margins = errors * stdtrit(observed.degrees_of_freedom, (1 + CONFIDENCE_LEVEL) / 2)
        columns = (nonzero_counts, means, effects, errors, effects - margins, effects + margins)
        return dict(zip(EFFECT_COLUMNS, columns, strict=True))

    def observe_pairs(self, response: Response, exposures: Ints) -> ObservedDifferences:
        """Return all that is known of the pairs without a permutation."""
        indices = np.array(exposures, np.int64)
        return response.get_or_compute(
            (self.analysis, indices.tobytes()), lambda: self._compute_observed_statistics(response, indices)
        )

    def _compute_observed_statistics(self, response: Response, exposures: Ints) -> ObservedDifferences:
        prepared = self._prepare_response(response)
        statistics, table = observe_differences(self._layout, prepared.values, exposures, MIN_GROUP_SAMPLES)
        groups = table.transpose(2, 0, 1)
        has_samples = ~np.isnan(groups[fields.TOTAL, :, 0])
        has_counts = np.full(len(exposures), np.count_nonzero(response.y) >= self.settings.test.min_nonzero)
        guide_variances = self._guide_variances[exposures] * prepared.guide_variance_factor
        with np.errstate(divide="ignore", invalid="ignore"):
            if self._layout.is_log:
                totals = groups[fields.TOTAL] + PSEUDOCOUNT * groups[fields.UNIT]
                estimates = np.log(totals)
                variances = groups[fields.UNIT] / totals + groups[fields.DISPERSION]
                has_counts &= (groups[fields.EXPECTED] >= MIN_EXPECTED_COUNT * groups[fields.UNIT]).all(axis=1)
                common_effects = np.log(groups[fields.EXPECTED, :, 0] / groups[fields.EXPECTED, :, 1])
            else:
                estimates = groups[fields.TOTAL] / groups[fields.EXPOSURE]
                variances = groups[fields.VARIANCE] / groups[fields.EXPOSURE] ** 2
                first_weights = variances[:, 2:].sum(axis=1) / variances.sum(axis=1)
                common_effects = first_weights * (estimates[:, 0] - estimates[:, 1])
                common_effects += (1 - first_weights) * (estimates[:, 2] - estimates[:, 3])
            variance = variances.sum(axis=1)
            degrees_of_freedom = variance**2 / (variances**2 / groups[fields.DEGREES_OF_FREEDOM]).sum(axis=1)
            null_scales = np.sqrt(1 + guide_variances / variance)
        # Division would lower the p-value of a statistic that points away from the tail of a one-sided test.
        null_scales[((self.side == LEFT) & (statistics > 0)) | ((self.side == RIGHT) & (statistics < 0))] = 1
        status = np.select(
            [~has_samples, ~has_counts, ~np.isfinite(statistics) | prepared.is_constant],
            [Status.NO_INFORMATION, Status.TOO_FEW_COUNTS, Status.NO_INFORMATION],
            Status.TESTED,
        )
        return ObservedDifferences(
            status=status,
            statistic=statistics / null_scales,
            null_scale=null_scales,
            degrees_of_freedom=degrees_of_freedom,
            effect=(estimates * GROUP_SIGNS).sum(axis=1),
            standard_error=np.sqrt(variance + guide_variances),
            common_effect=common_effects,
        )

    def _compute_loss_rates(self, observed: ObservedDifferences) -> Floats:
        """Return the probability that a draw from Student's t is a loss."""
        statistics = observed.statistic
        bounds = {LEFT: statistics, RIGHT: -statistics}.get(self.side, -np.abs(statistics))
        return stdtr(observed.degrees_of_freedom, bounds) * (2 if self.side == ABSOLUTE else 1)

    def _prepare_response(self, response: Response) -> ResponseValues:
        def compute_values() -> ResponseValues:
            _, fit = fit_null_model(self._fit_order, self._family, response)
            residual = fit.residual[self._fit_positions]
            weight = fit.weight[self._fit_positions]
            if self._family.distribution == GAUSSIAN:
                variance = float(np.mean(residual**2))
                is_constant = variance <= EXACT_FIT * float(np.mean(response.y**2))
                return ResponseValues(np.column_stack([residual, weight, weight]), variance, is_constant)
            is_count = self._family.distribution in (NEGATIVE_BINOMIAL, POISSON)
            mean = fit.mean[self._fit_positions]
            scale = weight / mean
            y = response.y[self._fit_order.order[self._fit_positions]]
            values = np.column_stack([scale * y, weight, weight * (scale if is_count else GAMMA_COUNT_UNIT)])
            return ResponseValues(values, 1.0 if is_count else float(np.mean(residual**2)), is_constant=False)

        return response.get_or_compute(self.analysis, compute_values)
