"""Inference on the improvement in fit (Hudson, 2023), whose equation numbers these modules use.

`pairs` turns a pair into a `problem.Problem`, by way of `summarized`, `squared_error` or `information`. `estimator`
makes the improvement table from those problems, and `methods.improvement` makes the screen's test.
"""

from permscreen.screen.improvement.estimator import ImprovementEstimator

__all__ = ["ImprovementEstimator"]
