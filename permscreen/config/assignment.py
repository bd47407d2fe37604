"""The `perturbations.assignment` section of a config."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from permscreen.config.section import ConfigSection

KEYS_BY_METHOD = {"mixture": {"min_probability"}, "threshold": {"threshold"}, "maximum": {"threshold", "min_share"}}


class AssignmentOptions(ConfigSection):
    """The method and parameters for calling guides from UMI counts."""

    method: Literal["mixture", "threshold", "maximum"] = "mixture"
    threshold: int = Field(default=5, ge=1)
    """The minimum UMI count of a call."""
    min_share: float = Field(default=0.8, gt=0, le=1)
    """The minimum fraction of a cell's guide UMIs that its top guide must have."""
    min_probability: float = Field(default=0.8, gt=0, lt=1)
    """The minimum posterior probability, under the mixture model, that the cell carries the guide."""

    @model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, value: Any) -> Any:
        return {"method": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_method_keys(self) -> Self:
        valid_keys = {"method", *KEYS_BY_METHOD[self.method]}
        for key, value in self:
            if key not in valid_keys and value != type(self).model_fields[key].default:
                methods = " or ".join(method for method, keys in KEYS_BY_METHOD.items() if key in keys)
                raise ValueError(f"has `{key}`, which `method: {self.method}` does not use. Choose {methods}")
        return self
