"""An analysis in the order that the kernels need: each pool's strata contiguous, and covariates whitened."""

from functools import cached_property, lru_cache

import numpy as np

from permscreen.kernels.algebra import RANK_TOLERANCE
from permscreen.kernels.glm import GlmData, Penalty
from permscreen.kernels.pairs import Indices, Pool, TreatedSamples
from permscreen.screen.analysis import Analysis, Floats, Ints, Response
from permscreen.screen.models.fit_cache import FitCache

MAX_CACHED_ORDERS = 8


def center_within_groups(values: Floats, group: Ints) -> Floats:
    """Return `values`, of shape (samples,), minus the mean of each level of `group`."""
    return values - (np.bincount(group, values) / np.maximum(np.bincount(group), 1))[group]


def center_offset(offset: Floats | None, group: Ints, order: Ints) -> Floats:
    """Return `GlmData.offset` for the samples `order`. The intercepts absorb each group's mean."""
    return np.empty(0) if offset is None else center_within_groups(offset, group)[order]


def whiten_covariates(z: Floats, group: Ints) -> tuple[Floats, Floats]:
    """Return uncorrelated covariates of unit variance that span `z` within groups, without collinear directions.

    Parameters
    ----------
    z : ndarray of shape (samples, columns)
    group : ndarray of shape (samples,)

    Returns
    -------
    whitened : ndarray of shape (rank, samples)
    unit_ridge : ndarray of shape (rank,)
        The diagonal penalty on `whitened` that equals a unit ridge penalty on the standardized `z`.
    """
    rows = np.array(z.T, order="C")
    rows = rows[np.ptp(rows, axis=1) > 0]
    for row in rows:
        row[:] = center_within_groups(row, group) / row.std()
    variances, axes = np.linalg.eigh(rows @ rows.T / len(z))
    is_kept = variances > RANK_TOLERANCE
    return (axes[:, is_kept] / np.sqrt(variances[is_kept])).T @ rows, 1 / variances[is_kept]


def find_runs(group: Ints, pool: Ints | None = None) -> Indices:
    """Return (start, stop, group) of each run of samples with one value of `group` and of `pool`."""
    is_boundary = np.diff(group) != 0
    if pool is not None:
        is_boundary |= np.diff(pool) != 0
    bounds = np.r_[0, np.flatnonzero(is_boundary) + 1, len(group)]
    return np.column_stack([bounds[:-1], bounds[1:], group[bounds[:-1]]]).astype(np.int64)


def _sort_samples(analysis: Analysis, strata: Ints) -> Ints:
    """Sort by pool, then by stratum; outside the pools by group and exposure, so that a pair reads contiguously."""
    exposure_of_sample = np.zeros(analysis.sample_count, np.int64)
    for index, exposure in enumerate(analysis.exposures):
        exposure_of_sample[exposure.treated] = index
    treated_key = analysis.group.astype(np.int64) * len(analysis.exposures) + exposure_of_sample
    key = np.where(analysis.pool < 0, treated_key, strata)
    return np.argsort((analysis.pool + 1) * (key.max() + 1) + key, kind="stable")


class SampleOrder:
    """The samples of `analysis` in kernel order.

    Attributes
    ----------
    order : ndarray of shape (samples,)
        The index in the analysis of each sorted sample. `position` is its inverse.
    strata : ndarray of shape (samples,)
        Renumbered so that the strata of one group are consecutive.
    z : ndarray of shape (rank, samples)
        Whitened covariates.
    offset : ndarray of shape (samples,) or (0,)
        Centered within groups.
    """

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        stratum_count = int(analysis.strata.max()) + 1
        stratum_keys = analysis.group.astype(np.int64) * stratum_count + analysis.strata
        distinct_keys, strata = np.unique(stratum_keys, return_inverse=True)
        self.order = _sort_samples(analysis, strata)
        self.position = np.empty_like(self.order)
        self.position[self.order] = np.arange(len(self.order))
        self.strata = strata[self.order]
        self.group_of_stratum = (distinct_keys // stratum_count).astype(np.int64)
        self.group_count = int(analysis.group.max()) + 1
        self._pool_of_sample = analysis.pool[self.order]
        group = analysis.group[self.order]
        self.z, self._unit_ridge = whiten_covariates(analysis.z[self.order], group)
        self.offset = center_offset(analysis.offset, analysis.group, self.order)
        self.runs = find_runs(group, self._pool_of_sample)
        self.pool_of_exposure = np.array([exposure.pool for exposure in analysis.exposures], np.int64)
        self.max_treated_count = max((len(exposure.treated) for exposure in analysis.exposures), default=0)
        self.fit_cache = FitCache()

    def get_glm_data(self, response: Response) -> GlmData:
        """Return the sorted response with the design. It is computed once for each `Response` object."""

        def sort_response() -> GlmData:
            return GlmData(self.z, response.y.take(self.order), self.runs, np.empty(0), self.offset)

        return response.get_or_compute(self, sort_response)

    def make_ridge_penalty(self, strength: float) -> Penalty:
        """Return a ridge penalty of `strength` on the slopes of the standardized covariates."""
        return Penalty(np.diag(strength * self._unit_ridge), np.zeros(len(self.z)))

    def group_by_pool(self, exposures: Ints) -> list[tuple[Pool, Ints]]:
        """Return each pool that `exposures` use, with the indices in `exposures` of those that use it."""
        pools = self.pool_of_exposure[exposures]
        return [(self._pools[pool], np.flatnonzero(pools == pool)) for pool in sorted(set(pools.tolist()))]

    @cached_property
    def _pools(self) -> list[Pool]:
        pools = []
        for pool in range(self.pool_of_exposure.max(initial=0) + 1):
            start, stop = np.searchsorted(self._pool_of_sample, [pool, pool + 1])
            bounds = start + np.searchsorted(self.strata[start:stop], np.arange(len(self.group_of_stratum) + 1))
            pools.append(Pool(bounds, self.group_of_stratum, self.group_count))
        return pools

    @cached_property
    def treated_samples(self) -> TreatedSamples:
        """The treated samples of all exposures, as sorted positions."""
        exposures = self.analysis.exposures
        sizes = [len(exposure.treated) for exposure in exposures]
        samples = self.position[np.concatenate([exposure.treated for exposure in exposures])]
        doses = np.concatenate([np.ones(len(each.treated)) if each.dose is None else each.dose for each in exposures])
        stratum_keys = np.repeat(np.arange(len(sizes)), sizes) * len(self.group_of_stratum) + self.strata[samples]
        order = np.argsort(stratum_keys * len(self.order) + samples)
        return TreatedSamples(np.r_[0, np.cumsum(sizes)], samples[order], self.strata[samples[order]], doses[order])


@lru_cache(maxsize=MAX_CACHED_ORDERS)
def get_sample_order(analysis: Analysis) -> SampleOrder:
    """Return the one `SampleOrder` that the test, the effects and the power of `analysis` share."""
    return SampleOrder(analysis)
