"""The learner options of a config. Parameters have scikit-learn's names and meanings."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, PlainSerializer, PlainValidator, SerializationInfo, ValidationError

from permscreen.config.section import ConfigSection
from permscreen.errors import suggest_names

MAX_TREES = 100_000
MAX_LANDMARKS = 5_000
MAX_GAMMA = 1_000_000

type PositiveNumber = Annotated[float, Field(gt=0)]
type Proportion = Annotated[float, Field(gt=0, le=1)]
type Count = Annotated[int, Field(ge=1, lt=2**31)]
type TreeCount = Annotated[int, Field(ge=1, le=MAX_TREES)]


class LinearOptions(ConfigSection):
    name: Literal["linear"] = "linear"


class RidgeOptions(ConfigSection):
    name: Literal["ridge"] = "ridge"
    alpha: PositiveNumber | Literal["auto"] = "auto"
    """`auto` is 0.02 for each covariate in a test's residuals, and 1 for each in a fit that predicts other samples."""


class KernelRidgeOptions(ConfigSection):
    name: Literal["kernel_ridge"] = "kernel_ridge"
    alpha: PositiveNumber | Literal["auto"] = "auto"
    """`auto` cross-validates a fit that is made once, on ridge's residual. In the refit of each draw it is 0.1."""
    gamma: Annotated[PositiveNumber, Field(le=MAX_GAMMA)] | Literal["auto"] = "auto"
    """The kernel is exp(−gamma·distance²). `auto` is one over the number of covariates."""
    n_components: int = Field(default=200, ge=1, le=MAX_LANDMARKS)
    """With more samples than this, the kernel is approximated from this many of them."""


class LassoOptions(ConfigSection):
    name: Literal["lasso"] = "lasso"
    alpha: PositiveNumber | Literal["auto"] = "auto"
    """`auto` is sd(y)·sqrt(log(2p) / n), which no permutation changes. Y is then refitted on the columns selected."""


class RandomForestOptions(ConfigSection):
    name: Literal["random_forest"] = "random_forest"
    n_estimators: TreeCount = 100
    max_depth: Count | None = None
    min_samples_split: Annotated[Count, Field(ge=2)] = 2
    min_samples_leaf: Count = 5
    max_features: Count | Proportion | Literal["sqrt", "log2"] = 1 / 3
    max_samples: Proportion | None = None


class GradientBoostingOptions(ConfigSection):
    name: Literal["gradient_boosting"] = "gradient_boosting"
    n_estimators: TreeCount = 100
    learning_rate: Proportion = 0.1
    max_depth: Count | None = 3
    min_samples_leaf: Count = 5
    max_features: Count | Proportion | Literal["sqrt", "log2"] = 1.0
    subsample: Proportion = 1.0


class EstimatorOptions(ConfigSection):
    """A scikit-learn regressor. Only Python can give one: a config file never names code."""

    name: Literal["estimator"] = "estimator"
    estimator: Any


type LearnerOptions = (
    LinearOptions
    | RidgeOptions
    | KernelRidgeOptions
    | LassoOptions
    | RandomForestOptions
    | GradientBoostingOptions
    | EstimatorOptions
)

LEARNERS: dict[str, type[LearnerOptions]] = {
    "linear": LinearOptions,
    "ridge": RidgeOptions,
    "kernel_ridge": KernelRidgeOptions,
    "lasso": LassoOptions,
    "random_forest": RandomForestOptions,
    "gradient_boosting": GradientBoostingOptions,
}


def parse_learner(value: Any) -> LearnerOptions:
    """Parse `lasso`, `{name: lasso, alpha: 0.1}`, `{lasso: {alpha: 0.1}}` or a regressor."""
    if isinstance(
        value,
        LinearOptions
        | RidgeOptions
        | KernelRidgeOptions
        | LassoOptions
        | RandomForestOptions
        | GradientBoostingOptions
        | EstimatorOptions,
    ):
        return value
    if hasattr(value, "fit"):
        return _wrap_regressor(value)
    name, parameters = _split_name_and_parameters(value)
    if name not in LEARNERS:
        raise ValueError(f"there is no learner {name!r}. {suggest_names(name, LEARNERS)}")
    parameter_names = [key for key in LEARNERS[name].model_fields if key != "name"]
    for key in parameters:
        if key not in parameter_names:
            raise ValueError(f"{name} has no parameter {key!r}. {suggest_names(str(key), parameter_names)}")
    try:
        return LEARNERS[name].model_validate(parameters)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        causes = dict.fromkeys(detail["msg"] for detail in error.errors() if detail["loc"][0] == key)
        raise ValueError(f"{key} of {name} cannot be {parameters[key]!r}. {', or: '.join(causes)}") from None


def _split_name_and_parameters(value: Any) -> tuple[str, dict[str, Any]]:
    if isinstance(value, str):
        return value, {}
    if isinstance(value, Mapping) and "name" in value:
        return str(value["name"]), {key: item for key, item in value.items() if key != "name"}
    if isinstance(value, Mapping) and len(value) == 1:
        [(name, parameters)] = value.items()
        if isinstance(parameters, Mapping):
            return str(name), dict(parameters)
    raise ValueError("give a learner's name, or a name with parameters such as {name: lasso, alpha: 0.1}")


def _wrap_regressor(estimator: Any) -> EstimatorOptions:
    from sklearn.base import BaseEstimator, is_regressor

    if not (isinstance(estimator, BaseEstimator) and is_regressor(estimator)):
        raise ValueError(f"{estimator!r} is not an instance of a scikit-learn regressor, such as SVR()")
    return EstimatorOptions(estimator=estimator)


def _serialize_learner(options: LearnerOptions, info: SerializationInfo) -> Any:
    if not isinstance(options, EstimatorOptions):
        return options.model_dump()
    if not info.mode_is_json():
        return options.estimator
    # List every parameter: `repr` truncates them, and checkpoints are matched on this record.
    parameters = {key: repr(value) for key, value in options.estimator.get_params().items()}
    return {"name": type(options.estimator).__name__, **parameters}


type LearnerSpec = Annotated[LearnerOptions, PlainValidator(parse_learner), PlainSerializer(_serialize_learner)]
