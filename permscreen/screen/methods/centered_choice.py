"""Where the centered score test applies. Planning imports this module, so it loads no kernel."""

from permscreen.config.settings import Settings
from permscreen.screen.analysis import Analysis
from permscreen.screen.methods.registry import COMPARATOR_DESCRIPTIONS, METHODS, get_method_spec

MAX_COVARIATES = 64
CENTERED_LOSSES = 20
"""The default h of the centered test. Recombined draws add Monte Carlo error, which the 5 extra losses offset."""


def find_centering_obstacle(analysis: Analysis, settings: Settings) -> str | None:
    """Return why `test.exposure_fit: strata` cannot serve `analysis`, as a predicate for a message, or None."""
    test = settings.test
    if not get_method_spec(test.method).has_centered_statistic or settings.resampling.method in COMPARATOR_DESCRIPTIONS:
        supported = " or ".join(
            f"`test.method: {name}`" for name, spec in METHODS.items() if spec.has_centered_statistic
        )
        return f"needs {supported}, calibrated by permutation"
    if test.studentize != "empirical" or test.null_fit == "pair":
        return "needs `test.studentize: empirical`, and a `test.null_fit` other than `pair`"
    if analysis.library_size is not None and test.link not in (None, "log"):
        return "needs the log link for counts"
    if any(exposure.dose is not None or exposure.own_column is not None for exposure in analysis.exposures):
        return "needs binary exposures that are not each other's covariates"
    if analysis.cell_counts is not None:
        return "needs cells as the samples"
    if analysis.z.shape[1] > MAX_COVARIATES:
        return f"takes at most {MAX_COVARIATES} covariate columns"
    return None


def uses_centered_statistic(analysis: Analysis, settings: Settings) -> bool:
    """Return whether `analysis` gets the centered test, given settings in which `exposure_fit` is resolved."""
    return settings.test.exposure_fit == "strata" and find_centering_obstacle(analysis, settings) is None
