"""The `test` and `resampling` sections of a config."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from permscreen.config.learner import KernelRidgeOptions, LearnerOptions, LearnerSpec, RidgeOptions
from permscreen.config.section import ConfigSection

type FamilyName = Literal["negative_binomial", "poisson", "gaussian", "binomial", "gamma"]
type LinkName = Literal["log", "identity", "logit", "probit", "cloglog", "inverse", "sqrt"]
type Side = Literal["both", "left", "right", "absolute"]

FAMILY_LINKS: dict[FamilyName, tuple[LinkName, ...]] = {
    "negative_binomial": ("log", "identity", "sqrt"),
    "poisson": ("log", "identity", "sqrt"),
    "gaussian": ("identity", "log", "inverse", "sqrt"),
    "binomial": ("logit", "probit", "cloglog", "log", "identity"),
    "gamma": ("log", "inverse", "identity", "sqrt"),
}


class TestOptions(ConfigSection):
    """The test statistic and the models behind it."""

    __test__ = False  # Excludes the class from pytest's collection.

    method: str = "score"
    """A key of `screen.methods.registry.METHODS`, which validates it."""
    family: FamilyName = "negative_binomial"
    link: LinkName | None = None
    dispersion: Literal["auto"] | Annotated[float, Field(ge=0)] = "auto"
    null_fit: Literal["auto", "gene", "pair"] = "auto"
    exposure_fit: Literal["auto", "strata", "covariates"] = "auto"
    """What the score test regresses X on: the strata, or all covariates (Algorithm 2). The planner resolves it."""
    studentize: Literal["empirical", "information"] = "empirical"
    side: Side = "both"
    min_nonzero: int = Field(default=7, ge=0)
    """Count responses with fewer non-zero values over a pair's samples are not tested."""
    learner: LearnerSpec | None = None
    """Regresses Y on Z. By default the method selects one for each analysis."""
    exposure_learner: LearnerSpec | None = None
    """Regresses X on Z (for PCM, f(X, Z) on Z), refitted for each permutation. By default the same as `learner`."""
    projection_learner: LearnerSpec | None = None
    """Learns PCM's f. By default kernel ridge."""

    @model_validator(mode="after")
    def _validate_link(self) -> Self:
        if self.link is not None and self.link not in FAMILY_LINKS[self.family]:
            links = ", ".join(FAMILY_LINKS[self.family])
            raise ValueError(f"the {self.family} family has no {self.link} link: set `family`, or use one of {links}")
        return self

    @property
    def y_learner(self) -> LearnerOptions:
        """The learner of Y on Z."""
        return self.learner or RidgeOptions()

    @property
    def x_learner(self) -> LearnerOptions:
        """The learner of X on Z."""
        return self.exposure_learner or self.y_learner

    @property
    def f_learner(self) -> LearnerOptions:
        """The learner of PCM's projection f."""
        return self.projection_learner or KernelRidgeOptions()


class ResamplingOptions(ConfigSection):
    """How the null distribution is sampled, and when sampling stops."""

    method: Literal["adaptive", "fixed", "asymptotic", "sign_flip", "standardized_sign_flip", "dcrt"] = "adaptive"
    losses: int = Field(default=15, ge=1, le=1000)
    max_permutations: Literal["auto"] | Annotated[int, Field(ge=1)] = "auto"
    strata: Literal["auto", "none"] | list[str] = "auto"
