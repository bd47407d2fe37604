"""Validation of the `improvement` section against an analysis."""

from permscreen.config.improvement import ImprovementOptions
from permscreen.errors import InputError
from permscreen.screen.analysis import Analysis

MAX_JOINT_GUIDES = 100


def validate_improvement(analysis: Analysis, options: ImprovementOptions) -> None:
    """Raise `InputError` if `options.measure` or `options.guides` cannot be applied to `analysis`."""
    if options.measure != "mse" and (analysis.z.shape[1] or analysis.group.any()):
        raise InputError(
            f"improvement.measure: {options.measure} cannot adjust for covariates, and would count their effects "
            "as the perturbation's. Set `covariates: []` to accept that, or use `improvement.measure: mse`."
        )
    if options.guides == "joint":
        _validate_joint_guides(analysis)


def _validate_joint_guides(analysis: Analysis) -> None:
    if any(exposure.dose is not None for exposure in analysis.exposures):
        raise InputError("improvement.guides: joint needs exposures that are 0 or 1. Remove it, or remove the dose.")
    if analysis.exposures and not any(exposure.guides for exposure in analysis.exposures):
        raise InputError(
            "improvement.guides: joint needs the guides of each target. "
            "Set `perturbations.guide_column` or `perturbations.guide_table`, or use `improvement.guides: union`."
        )
    for exposure in analysis.exposures:
        if len(exposure.guides) > MAX_JOINT_GUIDES:
            raise InputError(
                f"improvement.guides: joint takes at most {MAX_JOINT_GUIDES} guides per target, but {exposure.name!r} "
                f"has {len(exposure.guides):,}. Use `improvement.guides: union`."
            )
