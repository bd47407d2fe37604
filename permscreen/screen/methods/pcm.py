"""The projected covariance measure, calibrated by permutation (Ai and Niu, Algorithm 4).

The training half of the samples learns f(x, z), the part of E[Y | X, Z] that X adds. The testing half tests whether
f(X, Z) and Y covary given Z. Only X of the testing half is permuted, and the test is right-tailed.
"""

from functools import cached_property

import numpy as np

from permscreen.screen.analysis import Exposure, Floats, PairSamples, Response
from permscreen.screen.methods.residuals import (
    LearnerTest,
    PairResiduals,
    get_pair_covariates,
    get_untestable_status,
    is_exact_fit,
    normalize_response,
)
from permscreen.screen.models.learners import Covariates, Predictor, create_learner
from permscreen.screen.random_streams import create_generator
from permscreen.screen.status import Status

MAX_LOOKUP_ENTRIES = 2**23


class Projection:
    """f(X, Z) = m_p(X, Z) − m_q(Z) on the testing half, whose exposure is `x`."""

    def __init__(self, m_p: Predictor, m_q: Predictor, x: Floats, covariates: Covariates) -> None:
        self._m_p = m_p
        self._baseline = m_q(covariates)
        self._covariates = covariates
        self._levels = np.unique(x)
        self._evaluation_count = 1

    def __call__(self, block: Floats) -> Floats:
        """Return f for each row of `block`, which holds permutations of X and has shape (permutations, samples)."""
        # After as many evaluations as X has levels, a table of f at every level and sample is the cheaper way.
        self._evaluation_count += len(block)
        level_count = len(self._levels)
        if self._evaluation_count < level_count or level_count * len(self._covariates) > MAX_LOOKUP_ENTRIES:
            return self._predict_block(block)
        if level_count == 2:
            return np.where(block == self._levels[0], *self._lookup_table)
        return np.take_along_axis(self._lookup_table, np.searchsorted(self._levels, block), axis=0)

    @cached_property
    def _lookup_table(self) -> Floats:
        return self._predict_block(np.repeat(self._levels[:, None], len(self._covariates), axis=1))

    def _predict_block(self, block: Floats) -> Floats:
        return np.array([self._m_p(self._covariates.prepend_column(x)) for x in block]) - self._baseline


class PCM(LearnerTest):
    """PCM with any learners."""

    def compute_residuals(self, response: Response, exposure: Exposure) -> PairResiduals | Status:
        samples = self.analysis.get_pair_samples(exposure)
        y = normalize_response(self.analysis, response).y
        if status := get_untestable_status(self.settings, y[samples.rows]):
            return status
        testing, training = self.split_samples(samples)
        if not (_varies_within_strata(testing) and _varies_within_strata(training)):
            return Status.NO_INFORMATION
        y_regression = self.get_regression(self.settings.test.y_learner, testing.rows, exposure)
        epsilon = y_regression.compute_residual(y[testing.rows])
        if is_exact_fit(epsilon, y[testing.rows]):
            return Status.NO_INFORMATION
        projection = self._learn_projection(y, training, testing, exposure)
        refit = self.get_regression(self.settings.test.x_learner, testing.rows, exposure).compute_block_residuals
        nu = refit(projection(testing.x[None]))[0]
        return PairResiduals(testing, epsilon, nu, refit, y[samples.rows].var(), project=projection)

    def split_samples(self, samples: PairSamples) -> tuple[PairSamples, PairSamples]:
        """Return the testing and the training half. Each stratum is halved at random, independently of X and Y."""
        strata = np.repeat(np.arange(len(samples.bounds) - 1), np.diff(samples.bounds))
        order = np.lexsort((self._split_keys[samples.rows], strata))
        testing, training = (
            PairSamples(samples.rows[half], samples.x[half], np.searchsorted(half, samples.bounds))
            for half in (np.sort(order[0::2]), np.sort(order[1::2]))
        )
        return testing, training

    @cached_property
    def _split_keys(self) -> Floats:
        return create_generator(self.settings.seed, "split").random(self.analysis.sample_count)

    def _learn_projection(
        self, y: Floats, training: PairSamples, testing: PairSamples, exposure: Exposure
    ) -> Projection:
        """On the training half, fit m_p of Y on (X, Z), and m_q of m_p on Z."""
        options = self.settings.test.f_learner
        z_regression = self.get_regression(options, training.rows, exposure)
        learner = create_learner(options, self.settings.seed)
        joint_regression = self.cache.get_or_compute(
            ("projection", exposure), lambda: learner(z_regression.covariates.prepend_column(training.x))
        )
        m_p = joint_regression.fit(y[training.rows])
        m_q = z_regression.fit(m_p(joint_regression.covariates))
        return Projection(m_p, m_q, testing.x, get_pair_covariates(self.analysis, testing.rows, exposure))


def _varies_within_strata(samples: PairSamples) -> bool:
    """Return whether some permutation within strata changes X. Every stratum of a half has a sample."""
    starts = samples.bounds[:-1]
    return bool(np.any(np.minimum.reduceat(samples.x, starts) < np.maximum.reduceat(samples.x, starts)))
