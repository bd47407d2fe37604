"""The `improvement` section of a config."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from permscreen.config.learner import LearnerSpec
from permscreen.config.section import ConfigSection

MAX_DRAWS = 100_000
MAX_REFERENCE_TERMS = 10


class ImprovementOptions(ConfigSection):
    """The improvement table, and the statistic of `test.method: improvement`."""

    pairs: Literal["significant", "all", "none"] = "significant"
    """The pairs that get a row in the improvement table."""
    measure: Literal["mse", "mutual_information", "l2"] = "mse"
    """The decrease in mean squared error, the mutual information, or the distance of E[Y | X] from a curve."""
    reference: Annotated[tuple[float, ...], Field(min_length=1, max_length=MAX_REFERENCE_TERMS)] | float = 0.0
    """For `l2`, the curve: a constant, or the coefficients of 1, x, x², ..."""
    transform: Literal["log_normalized", "none"] = "log_normalized"
    """Y for counts: log1p of counts scaled to the median depth, or the counts. Other responses stay as they are."""
    guides: Literal["union", "joint"] = "union"
    """X is whether a cell has any of the target's guides, or the vector of which ones it has."""
    learner: LearnerSpec | None = None
    """Regresses Y and X on the covariates. By default kernel ridge; any other learner is cross-fitted."""
    smoothness: Literal["cross_validation", "split"] | Annotated[float, Field(ge=1)] = "cross_validation"
    """The bound on an effect's roughness: chosen on all samples, chosen on half and used on the rest, or given."""
    roughness_cost: float = Field(default=2.0, ge=1, le=100)
    """The factor on the variance term of cross-validation. 1 is plain leave-one-out, which often overfits."""
    interval: Literal["sum", "paper"] = "sum"
    """The interval uses the 95% quantile of T + U, or of Hudson's mixture of T and U."""
    null_draws: Literal["larger", "multiplier"] = "larger"
    """T is the larger of multiplier draws and draws that pool each stratum, or Hudson's multiplier draws alone."""
    draws: int = Field(default=499, ge=39, le=MAX_DRAWS)
    """The number of draws for each interval and p-value of the improvement table."""

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.measure != "l2" and self.reference != 0:
            raise ValueError("`reference` is the curve that `measure: l2` compares with: set that, or remove it")
        if self.measure != "mse" and self.learner is not None:
            raise ValueError(f"`measure: {self.measure}` adjusts for no covariates, so remove `learner`")
        if self.measure == "mutual_information" and self.guides == "joint":
            raise ValueError("`measure: mutual_information` takes one X for each target, so remove `guides: joint`")
        return self
