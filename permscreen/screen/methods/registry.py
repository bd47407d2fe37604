"""The registry of test methods. To add a method, write its module and add one entry to `METHODS`."""

from dataclasses import dataclass

from permscreen.config.settings import Settings
from permscreen.config.test import Side
from permscreen.errors import InputError, suggest_names


@dataclass(frozen=True, kw_only=True)
class MethodSpec:
    """All that is particular to one value of `test.method`.

    Functions are named as `module:attribute`, so that a method is imported only when it is used.
    """

    description: str
    """The name of the test in the report's methods paragraph."""
    factory: str
    """`factory(analysis, settings)` returns the `base.Method`."""
    validator: str | None = None
    """`validator(analysis, settings)` raises `InputError` if the method cannot test the analysis."""
    learner_selector: str | None = None
    """`learner_selector(analysis, settings)` returns the value of `test.learner`. None leaves that key as given."""
    fixed_side: Side | None = None
    """The only tail that is evidence, which overrides `test.side`."""
    comparators: tuple[str, ...] = ()
    """The values of `resampling.method` that can calibrate it, besides `adaptive` and `fixed`."""
    residual_factory: str | None = None
    """`residual_factory(analysis, settings)` returns the `ResidualFunction` that resampling comparators need."""
    has_likelihood: bool = False
    """The method fits the GLM of `test.family`, which `studentize: information` and `permscreen power` require."""
    has_centered_statistic: bool = False
    """The method has a statistic with the exposure centered within strata (`test.exposure_fit: strata`)."""
    is_improvement_test: bool = False
    """The statistic is the improvement in fit, so the `improvement` section applies to every pair."""
    draw_description: str = "permutations"
    """The name of its null draws in the report's methods paragraph."""


COMPARATOR_DESCRIPTIONS = {
    "asymptotic": "the normal approximation",
    "sign_flip": "random sign flips",
    "standardized_sign_flip": "standardized random sign flips",
    "dcrt": "conditional resampling of the exposure (dCRT)",
}

METHODS = {
    "score": MethodSpec(
        description="the score statistic",
        factory="permscreen.screen.methods.score:create_score_test",
        validator="permscreen.screen.methods.validation:validate_glm",
        comparators=tuple(COMPARATOR_DESCRIPTIONS),
        residual_factory="permscreen.screen.methods.comparators:create_score_residual_function",
        has_likelihood=True,
        has_centered_statistic=True,
    ),
    "gcm": MethodSpec(
        description="the generalized covariance measure",
        factory="permscreen.screen.methods.gcm:create_gcm_test",
        validator="permscreen.screen.methods.validation:validate_gcm",
        learner_selector="permscreen.screen.models.learners:select_learner",
        comparators=tuple(COMPARATOR_DESCRIPTIONS),
        residual_factory="permscreen.screen.methods.gcm:GCM.create_residual_function",
    ),
    "pcm": MethodSpec(
        description="the projected covariance measure",
        factory="permscreen.screen.methods.pcm:PCM",
        validator="permscreen.screen.methods.validation:validate_pcm",
        learner_selector="permscreen.screen.models.learners:select_learner",
        fixed_side="right",
        comparators=("asymptotic", "sign_flip"),
        residual_factory="permscreen.screen.methods.pcm:PCM.create_residual_function",
    ),
    "improvement": MethodSpec(
        description="a test of the improvement in fit (Hudson)",
        factory="permscreen.screen.methods.improvement:ImprovementTest",
        fixed_side="right",
        is_improvement_test=True,
        draw_description="multiplier bootstrap or permutation draws",
    ),
}


def get_method_spec(name: str) -> MethodSpec:
    """Return the registry entry of `test.method: name`, or raise `InputError` if there is none."""
    if name not in METHODS:
        raise InputError(f"test.method: there is no method {name!r}. {suggest_names(name, METHODS)}")
    return METHODS[name]


def get_side(settings: Settings) -> Side:
    """Return the tail that is tested: the method's fixed side, or else `test.side`."""
    return get_method_spec(settings.test.method).fixed_side or settings.test.side


def validate_settings(settings: Settings) -> None:
    """Raise `InputError` if `test.method` is unknown or does not support the other settings. It needs no data."""
    name = settings.test.method
    spec = get_method_spec(name)
    if settings.test.studentize == "information" and not spec.has_likelihood:
        supported = " or ".join(f"`method: {key}`" for key, entry in METHODS.items() if entry.has_likelihood)
        raise InputError(f"test: `studentize: information` needs {supported}, as {name} has no likelihood.")
    comparator = settings.resampling.method
    if comparator in COMPARATOR_DESCRIPTIONS and comparator not in spec.comparators:
        supported = ", ".join(key for key, entry in METHODS.items() if comparator in entry.comparators)
        raise InputError(
            f"`resampling.method: {comparator}` cannot calibrate `test.method: {name}`: it supports {supported}. "
            "Use `resampling.method: adaptive`."
        )
