"""The test methods. `registry` lists them, and `base.Method` is their interface."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from permscreen.config.settings import Settings
from permscreen.screen.analysis import Analysis
from permscreen.screen.methods.registry import COMPARATOR_DESCRIPTIONS, get_method_spec, validate_settings

if TYPE_CHECKING:
    from permscreen.screen.methods.base import Method


def resolve_settings[T: Settings](analysis: Analysis, settings: T) -> T:
    """Return `settings` with `test.learner` set to the learner that the method uses on `analysis`.

    The result is unchanged by a second call. A method without a learner gets `settings` back.
    """
    selector = get_method_spec(settings.test.method).learner_selector
    if selector is None:
        return settings
    test = settings.test.model_copy(update={"learner": resolve_name(selector)(analysis, settings)})
    return settings.model_copy(update={"test": test})


def create_method(analysis: Analysis, settings: Settings) -> Method:
    """Return the test of `test.method` for `analysis`, calibrated by `resampling.method`."""
    validate_settings(settings)
    if analysis.differences is not None:
        from permscreen.screen.methods.difference import DifferenceTest

        return DifferenceTest(analysis, settings)
    settings = resolve_settings(analysis, settings)
    spec = get_method_spec(settings.test.method)
    if settings.resampling.method in COMPARATOR_DESCRIPTIONS:
        from permscreen.screen.methods.comparators import create_comparator

        return create_comparator(analysis, settings, spec)
    return resolve_name(spec.factory)(analysis, settings)
