"""Tail p-values of GCM where a linear smoother fits a binary X.

The smoother is ridge on its own eigenvectors, so T is a Gaussian score statistic, whose kernel estimates the tail.
"""

import numpy as np

from permscreen.kernels import score
from permscreen.kernels.families import GAUSSIAN_FAMILY
from permscreen.kernels.glm import GlmData, GlmFit, Penalty
from permscreen.kernels.losses import create_permutation_state
from permscreen.kernels.score_rows import build_score_table
from permscreen.screen.analysis import Analysis, Exposure
from permscreen.screen.methods.residuals import PairResiduals
from permscreen.screen.methods.score import MIN_SAMPLES_PER_PARAMETER
from permscreen.screen.models.learners import Smoother
from permscreen.screen.models.sample_order import SampleOrder

MAX_STRATUM_SUMS = 2**24
"""The kernel holds two matrices of rank² sums for each stratum: 256 MB at this limit."""


def estimate_smoother_tail(residuals: PairResiduals, smoother: Smoother, key: np.uint64, side: int) -> float:
    """Estimate the p-value of unlimited permutations, or return NaN if the kernel cannot.

    `smoother` is the regression of X on the samples of `residuals`, and `side` is a value of `kernels.losses.SIDES`.
    """
    basis, weights = smoother.get_spectrum()
    sample_count, rank = basis.shape
    stratum_sizes = np.diff(residuals.samples.bounds)
    treated = np.flatnonzero(residuals.samples.x)
    if len(stratum_sizes) * rank**2 > MAX_STRATUM_SUMS or MIN_SAMPLES_PER_PARAMETER * weights.sum() > sample_count:
        return np.nan
    exposure = Exposure("", treated)
    strata = np.repeat(np.arange(len(stratum_sizes)), stratum_sizes)
    sample_order = SampleOrder(
        Analysis(
            smoother.covariates.group,
            np.empty((sample_count, 0)),
            strata,
            np.zeros(sample_count, np.int64),
            (exposure,),
        )
    )
    [(pool, exposure_indices)] = sample_order.group_by_pool(np.zeros(1, np.int64))

    ones = np.ones(sample_count)
    empty = np.empty(0)
    data = GlmData(
        np.ascontiguousarray(np.sqrt(sample_count) * basis[sample_order.order].T), ones, sample_order.runs, empty, empty
    )
    fit = GlmFit(
        GAUSSIAN_FAMILY,
        empty,
        empty,
        empty,
        residuals.epsilon[sample_order.order],
        ones,
        np.empty((0, 0)),
        np.empty((0, 0)),
    )
    ridge = Penalty(np.diag(sample_count * (1 / weights - 1)), np.zeros(rank))
    spec = score.ScoreTestSpec(
        GAUSSIAN_FAMILY, ridge, score.NULL_FIT_GENE, 0, side, sample_order.treated_samples, np.array([key])
    )
    p_values = np.full(1, np.nan)
    score.run_score_test(
        spec,
        build_score_table(data, fit, pool, 0, False),
        pool,
        exposure_indices,
        exposure_indices,
        create_permutation_state(1, 0),
        np.zeros(1, np.int64),
        p_values,
        None,
    )
    return p_values[0]
