"""The `power` section of a config."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from permscreen.config.section import ConfigSection

MAX_FOLD_CHANGE = 1000
MAX_CHANGE_COUNT = 20


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _unwrap_single_value(values: list[float]) -> float | list[float]:
    return values[0] if len(values) == 1 else values


def _validate_fold_change(fold_change: float) -> float:
    if fold_change == 1 or not 1 / MAX_FOLD_CHANGE <= fold_change <= MAX_FOLD_CHANGE:
        raise ValueError(
            f"{fold_change:g} is not a usable fold change. Give a ratio of means from {1 / MAX_FOLD_CHANGE:g} to "
            f"{MAX_FOLD_CHANGE}, other than 1: 0.8 is a decrease of 20%."
        )
    return fold_change


def _validate_effect(effect: float) -> float:
    if effect == 0:
        raise ValueError("0 is not a change. Give a shift in residual standard deviations, such as 0.5 or -0.5.")
    return effect


type Changes[T] = Annotated[
    list[T],
    Field(min_length=1, max_length=MAX_CHANGE_COUNT),
    BeforeValidator(_wrap_in_list),
    PlainSerializer(_unwrap_single_value),
]
"""One number, or a list of them."""


class PowerOptions(ConfigSection):
    """The changes and the threshold for which `permscreen power` estimates power."""

    fold_change: Changes[Annotated[float, AfterValidator(_validate_fold_change)]] = Field(default=[2.0])
    """Ratios of means, for the log link. The first is also evaluated in the opposite direction."""
    effect: Changes[Annotated[float, AfterValidator(_validate_effect)]] = Field(default=[0.5])
    """The same for a Gaussian response: shifts in residual standard deviations."""
    goal: float = Field(default=0.8, ge=0.5, le=0.99)
    """The power at which a change counts as detectable."""
    threshold: Literal["auto"] | Annotated[float, Field(gt=0, lt=1)] = "auto"
    """The largest p-value of a hit. `auto` is the BH threshold of the finished run, or else fdr / pairs."""
