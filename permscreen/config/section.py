"""The base class of every config section."""

from pydantic import BaseModel, ConfigDict


class ConfigSection(BaseModel):
    """An immutable part of a config. Unknown keys and non-finite numbers are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)
