"""The statistical settings of a config."""

from typing import Literal

from pydantic import Field

from permscreen.config.improvement import ImprovementOptions
from permscreen.config.section import ConfigSection
from permscreen.config.test import ResamplingOptions, TestOptions


class MultipleTestingOptions(ConfigSection):
    """The `multiple_testing` section."""

    weights: str = "auto"
    """`auto`, `none`, or the name of a column of the pairs."""


class Settings(ConfigSection):
    """The settings that determine a statistic, given the data. `Config` extends them."""

    test: TestOptions = Field(default_factory=TestOptions)
    resampling: ResamplingOptions = Field(default_factory=ResamplingOptions)
    improvement: ImprovementOptions = Field(default_factory=ImprovementOptions)
    multiple_testing: MultipleTestingOptions = Field(default_factory=MultipleTestingOptions)
    target_test: Literal["auto"] | bool = "auto"
    fdr: float = Field(default=0.1, gt=0, lt=1)
    seed: int = Field(default=0, ge=0, lt=2**63)
