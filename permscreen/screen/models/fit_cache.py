"""A cache of GLM coefficients, so that a later round evaluates a response's fit in one pass."""

from collections.abc import Hashable

import numpy as np

from permscreen.kernels.checksum import compute_checksum
from permscreen.kernels.families import GlmFamily
from permscreen.kernels.glm import GlmData, GlmFit, Penalty, compute_fitted_values, fit_glm

MAX_CACHE_BYTES = 64 * 2**20
"""About 9,000 responses with 270 groups and 2 covariates. Further responses are refitted on each visit."""
ENTRY_OVERHEAD_BYTES = 1024
MIN_CACHED_SAMPLES = 1000
"""A smaller fit takes about as long as the look-up."""


class FitCache:
    """The fits of responses on one design, without their per-sample arrays. Threads may share it."""

    def __init__(self) -> None:
        self._fits: dict[Hashable, GlmFit] = {}

    def get_or_fit(self, key: Hashable, data: GlmData, family: GlmFamily, group_count: int, penalty: Penalty) -> GlmFit:
        """Return `fit_glm(data, family, group_count, penalty)`, bit-identical whether or not it was cached.

        `key` must determine `data.runs` and `penalty`. `data.y` is identified by its checksum, since response names
        need not be unique. Callers must not modify the coefficients.
        """
        if len(data.y) < MIN_CACHED_SAMPLES:
            return fit_glm(data, family, group_count, penalty)
        key = (key, family, compute_checksum(data.y.view(np.uint64)))
        if (cached := self._fits.get(key)) is not None:
            mean, residual, weight = (np.empty(len(data.y)) for _ in range(3))
            fit = cached._replace(mean=mean, residual=residual, weight=weight)
            compute_fitted_values(data, fit)
            return fit
        fit = fit_glm(data, family, group_count, penalty)
        entry_bytes = ENTRY_OVERHEAD_BYTES + fit.intercepts.nbytes + fit.covariate_means.nbytes + fit.cholesky.nbytes
        if len(self._fits) * entry_bytes < MAX_CACHE_BYTES:
            empty = np.empty(0)
            self._fits[key] = fit._replace(mean=empty, residual=empty, weight=empty)
        return fit
