"""Shared code of the studies of Ai and Niu: single tests by Algorithm 5, and rates with their Monte Carlo error."""

import argparse
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.measurement import print_table
from permscreen.config.settings import Settings
from simulation.single_tests import build_settings

PAPER_OPTIONS = {"null_fit": "pair", "side": "absolute", "min_nonzero": 0}

# The five calibrations of one score, in the paper's order: (resampling, studentization).
SCORE_TESTS = {
    "parametric": ("asymptotic", "information"),
    "information": ("adaptive", "information"),
    "empirical": ("adaptive", "empirical"),
    "sign-flip": ("sign_flip", "empirical"),
    "standardized sign-flip": ("standardized_sign_flip", "empirical"),
}


def parse_arguments(description: str | None, replicates: int, *, has_data_file: bool = False) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--replicates", type=int, default=replicates, help="default: %(default)s")
    if has_data_file:
        parser.add_argument("data", help="the data file")
    threadpool_limits(1)
    return parser.parse_args()


def build_paper_settings(name: str, seed: int, **test: Any) -> Settings:
    resampling, studentize = SCORE_TESTS[name]
    return build_settings(seed, resampling, studentize=studentize, **PAPER_OPTIONS | test)


def format_percent(replicates: Any) -> str:
    """Format the mean of independent replicates ± its standard error, in percent."""
    values = 100 * np.asarray(replicates, float)
    return f"{values.mean():.1f} ± {values.std(ddof=1) / np.sqrt(len(values)):.1f}"


def print_titled_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"{title}\n")
    print_table(header, rows)
