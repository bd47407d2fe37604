"""Ai and Niu, §5.1 and Figure 3: five calibrations of a negative binomial score test, with confounding. n = 400."""

from functools import cache

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import norm

from benchmarks.papers.common import (
    SCORE_TESTS,
    build_paper_settings,
    format_percent,
    parse_arguments,
    print_titled_table,
)
from simulation.single_tests import build_analysis, build_settings, is_rejected

SAMPLE_COUNT = 400
CONFOUNDING = 0.5
HEADER = ["Design", "", *SCORE_TESTS, "our defaults"]

# The fraction of treated samples, the size θ(z), and the third of the paper's four effects.
DESIGNS = {
    "High SNR": (0.5, lambda z: 0.5, -0.3375),
    "Low SNR": (0.025, lambda z: 0.5, -0.6375),
    "Wrong variance": (0.14, lambda z: 46 * np.exp(-2.1 * z), -0.2025),
}


@cache
def solve_intercept(treated_fraction: float) -> float:
    return brentq(lambda a: norm.expect(lambda z: expit(a + CONFOUNDING * z)) - treated_fraction, -10, 10)


def run_replicate(design: str, confounding: float, effect: float, seed: int) -> list[bool]:
    treated_fraction, size, _ = DESIGNS[design]
    rng = np.random.default_rng([3, list(DESIGNS).index(design), seed])
    z = rng.normal(size=SAMPLE_COUNT)
    x = rng.binomial(1, expit(solve_intercept(treated_fraction) + confounding * z))
    y = rng.negative_binomial(size(z), size(z) / (size(z) + 10 * np.exp(0.5 * z + effect * x)))
    analysis = build_analysis(x * 1.0, z)
    return [
        is_rejected(analysis, variant, y)
        for variant in (*(build_paper_settings(name, seed) for name in SCORE_TESTS), build_settings(seed))
    ]


def compute_rejection_rates(design: str, confounding: float, effect: float, replicates: int) -> list[str]:
    rejected = np.array([run_replicate(design, confounding, effect, seed) for seed in range(replicates)])
    return [format_percent(variant) for variant in rejected.T]


def main() -> None:
    null_replicates = parse_arguments(__doc__, 2000).replicates
    rows = (
        [
            design,
            f"power, γ = {gamma}" if gamma else "level",
            *compute_rejection_rates(design, CONFOUNDING, gamma, replicates),
        ]
        for design, (_, _, effect) in DESIGNS.items()
        for gamma, replicates in ((0, null_replicates), (effect, null_replicates // 2))
    )
    print_titled_table(
        f"Rejections, % at α = 5% ({null_replicates} replicates for the level, {null_replicates // 2} for power)",
        HEADER,
        rows,
    )


if __name__ == "__main__":
    main()
