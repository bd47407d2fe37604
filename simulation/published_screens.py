"""The improvement in fit of every pair of a published screen in configs/."""

from pathlib import Path

import pandas as pd

from permscreen.config import load_config
from permscreen.config.settings import Settings
from permscreen.execution.context import create_run_context
from permscreen.execution.executor import ResponseFunction, map_pairs
from permscreen.execution.resources import Resources
from permscreen.screen.analysis import Analysis
from permscreen.screen.improvement import ImprovementEstimator

CONFIGS = Path(__file__).parents[1] / "configs"


def _create_estimator(analysis: Analysis, settings: Settings) -> ResponseFunction:
    return ImprovementEstimator(analysis, settings).estimate_pairs


def estimate_all_pairs(screen: str, *overrides: str, negative_controls: bool = False) -> pd.DataFrame:
    """Return every pair that has an estimate, by decreasing improvement per cell."""
    config = load_config(CONFIGS / f"{screen}.yaml", overrides)
    context = create_run_context(config, Resources.from_limits(jobs=1), negative_controls=negative_controls)
    table = context.plan.pairs.labels.assign(**map_pairs(context, _create_estimator)).dropna(subset="improvement")
    return table.sort_values("improvement_per_cell", ascending=False, ignore_index=True)
