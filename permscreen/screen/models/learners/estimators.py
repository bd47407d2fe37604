"""scikit-learn regressors, refitted with a fixed seed."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor

from permscreen.config.learner import EstimatorOptions, GradientBoostingOptions, RandomForestOptions
from permscreen.screen.analysis import Floats
from permscreen.screen.models.learners.base import Covariates, Predictor, Regression
from permscreen.screen.random_streams import derive_stream_key

TREE_REGRESSORS = {"random_forest": RandomForestRegressor, "gradient_boosting": GradientBoostingRegressor}


def create_seeded_estimator(
    options: RandomForestOptions | GradientBoostingOptions | EstimatorOptions, seed: int
) -> Any:
    """Return a single-threaded copy of the regressor, with every unset `random_state`, nested or not, fixed."""
    if isinstance(options, EstimatorOptions):
        estimator = clone(options.estimator)
    else:
        estimator = TREE_REGRESSORS[options.name](**options.model_dump(exclude={"name"}))
    for key, value in estimator.get_params().items():
        name = key.rpartition("__")[2]
        if name == "random_state" and value is None:
            estimator.set_params(**{key: int(derive_stream_key(seed, "learner")) % 2**32})
        elif name == "n_jobs" and value is not None:
            estimator.set_params(**{key: 1})
    return estimator


@dataclass(eq=False)
class EstimatorRegression(Regression):
    """A regressor on the unscaled covariates and the indicators of every group but the first."""

    covariates: Covariates
    estimator: Any

    def fit(self, y: Floats) -> Predictor:
        matrix = self._build_matrix(self.covariates)
        if matrix.shape[1] == 0:
            return lambda samples: np.full(len(samples), y.mean())
        fitted = clone(self.estimator).fit(matrix, y)
        return lambda samples: np.ravel(fitted.predict(self._build_matrix(samples)))

    def drop_column(self, column: int) -> Regression:
        return replace(self, covariates=self.covariates.drop_column(column))

    def _build_matrix(self, samples: Covariates) -> Floats:
        return np.column_stack([samples.z, samples.group[:, None] == self.covariates.levels[1:]])
