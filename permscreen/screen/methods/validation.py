"""Validation of a method against an analysis, before any pair is tested."""

from pkgutil import resolve_name

import numpy as np

from permscreen.config.learner import LassoOptions, LearnerOptions, LinearOptions
from permscreen.config.settings import Settings
from permscreen.errors import InputError
from permscreen.screen.analysis import Analysis
from permscreen.screen.improvement.validation import validate_improvement
from permscreen.screen.methods import resolve_settings
from permscreen.screen.methods.registry import get_method_spec

MAX_LASSO_COLUMNS = 25_000
"""The Gram matrix of this many covariates takes 5 GB."""
MIN_PCM_SAMPLES = 8


def validate_method(analysis: Analysis, settings: Settings) -> None:
    """Raise `InputError` if the test or the improvement table of `settings` cannot be applied to `analysis`."""
    spec = get_method_spec(settings.test.method)
    if settings.improvement.pairs != "none" or spec.is_improvement_test:
        validate_improvement(analysis, settings.improvement)
    if spec.validator is not None:
        resolve_name(spec.validator)(analysis, resolve_settings(analysis, settings))


def validate_glm(analysis: Analysis, settings: Settings) -> None:
    """Require fewer GLM coefficients than samples."""
    _validate_coefficient_count(
        analysis,
        analysis.sample_count,
        setting=f"test.method: {settings.test.method}",
        alternative="`test: {method: gcm, learner: lasso}`",
    )


def validate_gcm(analysis: Analysis, settings: Settings) -> None:
    """Require that the learners of Y and X can fit all samples."""
    _validate_learners(analysis, [settings.test.y_learner, settings.test.x_learner], analysis.sample_count)


def validate_pcm(analysis: Analysis, settings: Settings) -> None:
    """Require `MIN_PCM_SAMPLES` samples, and that the three learners can fit half of them."""
    if analysis.sample_count < MIN_PCM_SAMPLES:
        raise InputError(
            f"test.method: pcm splits the samples in two and needs at least {MIN_PCM_SAMPLES}, "
            f"but there are {analysis.sample_count}. Use `test.method: gcm`."
        )
    test = settings.test
    _validate_learners(analysis, [test.y_learner, test.x_learner, test.f_learner], analysis.sample_count // 2)


def _validate_learners(analysis: Analysis, learners: list[LearnerOptions], sample_count: int) -> None:
    column_count = analysis.z.shape[1]
    if column_count > MAX_LASSO_COLUMNS and any(isinstance(learner, LassoOptions) for learner in learners):
        raise InputError(
            f"test.learner: lasso takes at most {MAX_LASSO_COLUMNS:,} covariates, but there are {column_count:,}. "
            "Use `test.learner: ridge`, or fewer covariates."
        )
    if any(isinstance(learner, LinearOptions) for learner in learners):
        _validate_coefficient_count(
            analysis, sample_count, setting="test.learner: linear", alternative="`lasso` or `ridge`"
        )


def _validate_coefficient_count(analysis: Analysis, sample_count: int, *, setting: str, alternative: str) -> None:
    """An unpenalized fit with as many coefficients as samples is exact, and leaves no residual to test."""
    has_own_column = any(exposure.own_column is not None for exposure in analysis.exposures)
    slope_count = analysis.z.shape[1] - has_own_column
    coefficient_count = slope_count + len(np.unique(analysis.group))
    if slope_count > 0 and coefficient_count >= sample_count:
        raise InputError(
            f"{setting} cannot fit {coefficient_count:,} coefficients to {sample_count:,} samples. "
            f"Use {alternative}, which can take more covariates than samples, or list fewer covariates."
        )
