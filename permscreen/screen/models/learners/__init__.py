"""The learners of GCM, PCM and the improvement in fit."""

from functools import partial

from permscreen.config.learner import KernelRidgeOptions, LassoOptions, LearnerOptions, LinearOptions, RidgeOptions
from permscreen.config.settings import Settings
from permscreen.screen.analysis import Analysis
from permscreen.screen.models.learners.base import Covariates, Learner, Predictor, Regression
from permscreen.screen.models.learners.lasso import LassoRegression
from permscreen.screen.models.learners.smoothers import (
    KernelRidgeRegression,
    RidgeRegression,
    Smoother,
    get_ridge_penalty,
)

__all__ = [
    "Covariates",
    "Learner",
    "Predictor",
    "Regression",
    "Smoother",
    "create_learner",
    "get_ridge_penalty",
    "select_learner",
]

MIN_SAMPLES_PER_RIDGE_COLUMN = 2
"""With fewer samples for each covariate, ridge cannot isolate a few confounders."""


def select_learner(analysis: Analysis, settings: Settings) -> LearnerOptions:
    """Return `test.learner` if it is set; else ridge, or the lasso if `analysis` has too many covariates for ridge."""
    if settings.test.learner is not None:
        return settings.test.learner
    is_wide = MIN_SAMPLES_PER_RIDGE_COLUMN * analysis.z.shape[1] > analysis.sample_count
    return LassoOptions() if is_wide else RidgeOptions()


def create_learner(options: LearnerOptions, seed: int) -> Learner:
    """Return the learner that `options` describes. `seed` fixes all of its random choices."""
    match options:
        case LinearOptions() | RidgeOptions():
            return partial(RidgeRegression, options=options)
        case KernelRidgeOptions():
            return partial(KernelRidgeRegression, options=options, seed=seed)
        case LassoOptions():
            return partial(LassoRegression, options=options)
    # scikit-learn is slow to import.
    from permscreen.screen.models.learners.estimators import EstimatorRegression, create_seeded_estimator

    return partial(EstimatorRegression, estimator=create_seeded_estimator(options, seed))
