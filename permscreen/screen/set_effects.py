"""The effect on a gene set whose score is a relative expression, as a log2 fold change."""

import numpy as np

from permscreen.screen.analysis import Floats, Ints, Response
from permscreen.screen.effects import EffectEstimator

MIN_RATIO = 2.0**-10
"""A linear model can predict a ratio of 0 or less, which has no logarithm."""


class SetRatioEstimator(EffectEstimator):
    """Fits the difference in the score, and reports it relative to the comparison's mean."""

    def estimate_effects(self, response: Response, exposures: Ints) -> dict[str, Floats]:
        columns = super().estimate_effects(response, exposures)
        baseline = np.maximum(columns["mean_comparison"], MIN_RATIO)
        ratios = {
            name: np.maximum(1 + columns[name] / baseline, MIN_RATIO)
            for name in ("effect", "effect_low", "effect_high")
        }
        error = columns["standard_error"] / (baseline * ratios["effect"] * np.log(2))
        return columns | {name: np.log2(ratio) for name, ratio in ratios.items()} | {"standard_error": error}
