"""The regressions of Y and X on the covariates, where a learner replaces the built-in kernel ridge."""

from collections.abc import Callable
from functools import partial

import numpy as np

from permscreen.config.learner import KernelRidgeOptions, LassoOptions, LearnerOptions, LinearOptions, RidgeOptions
from permscreen.config.settings import Settings
from permscreen.screen.analysis import Analysis, Floats, Ints
from permscreen.screen.models.bases import MAX_LINEAR_COLUMNS
from permscreen.screen.models.learners import Covariates, Learner, Smoother, create_learner, select_learner
from permscreen.screen.random_streams import create_generator

FOLD_COUNT = 5
MIN_SAMPLES_PER_COVARIATE = 10
MAX_FEW_COVARIATES = 5
"""With more covariates than this and under `MIN_SAMPLES_PER_COVARIATE` samples for each, a fit that is tuned to
predict leaves part of a confounder in the residual."""

type Nuisance = Callable[[Floats], tuple[Floats, float]]
"""Regresses a vector on the covariates, and returns the residuals and their degrees of freedom."""


def select_nuisance_learner(analysis: Analysis, settings: Settings, *, is_test: bool) -> LearnerOptions | None:
    """Return the learner of the improvement in fit, or None for kernel ridge on the features of the basis.

    `is_test` says that the improvement in fit is the screen's test, so that `test.learner` applies to it.
    """
    supported_columns = max(analysis.sample_count / MIN_SAMPLES_PER_COVARIATE, MAX_FEW_COVARIATES)
    if analysis.z.shape[1] > min(MAX_LINEAR_COLUMNS, supported_columns):
        return settings.improvement.learner or select_learner(analysis, settings)
    learner = settings.improvement.learner or (settings.test.learner if is_test else None)
    return None if learner == KernelRidgeOptions() else learner


def create_nuisance(options: LearnerOptions, covariates: Covariates, seed: int) -> Nuisance:
    """Return the regression on `covariates` by the learner of `options`.

    Linear models are fitted in sample, as in GCM, because their prediction errors retain part of each confounder.
    Other learners can overfit, so they are cross-fitted.
    """
    learner = create_learner(options, seed)
    if not isinstance(options, LinearOptions | RidgeOptions | LassoOptions):
        folds = create_generator(seed, "folds").permutation(len(covariates)) % FOLD_COUNT
        return partial(_cross_fit, learner, covariates, folds)
    regression = learner(covariates)
    degrees_of_freedom = float(len(covariates) - len(covariates.levels))
    if isinstance(regression, Smoother):
        degrees_of_freedom -= float(regression.weights.sum())
    return lambda y: (regression.compute_residual(y), max(degrees_of_freedom, 1.0))


def _cross_fit(learner: Learner, covariates: Covariates, folds: Ints, y: Floats) -> tuple[Floats, float]:
    fitted = np.empty(len(y))
    for fold in np.unique(folds):
        training = np.flatnonzero(folds != fold)
        held_out = np.flatnonzero(folds == fold)
        fitted[held_out] = learner(covariates[training]).fit(y[training])(covariates[held_out])
    return y - fitted, float(len(y))
