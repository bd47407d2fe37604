"""Ai and Niu, Figure 2: a Poisson score test when the variance is wrong. n = 500 and α = 1%."""

import numpy as np
from scipy.stats import norm

from benchmarks.papers.common import build_paper_settings, format_percent, parse_arguments, print_titled_table
from simulation.single_tests import build_analysis, build_settings, is_rejected

SAMPLE_COUNT = 500
ALPHA = 0.01
PROBABILITY = np.array([1 / 4, 3 / 4])
MEAN = np.array([20, 30])
STANDARD_DEVIATION = np.array([1, 1 / 3])
DESIGNS = {"5 × mean": np.array([5, 5]), "5 × mean if Z = 0": np.array([5, 1])}
TESTS = ("parametric", "information", "empirical")


def run_replicate(inflation: np.ndarray, seed: int) -> list[bool]:
    rng = np.random.default_rng([2, seed])
    z = rng.binomial(1, PROBABILITY[1], SAMPLE_COUNT)
    x = rng.normal(0, STANDARD_DEVIATION[z])
    mean = MEAN[z]
    extra = inflation[z] - 1
    y = rng.poisson(np.where(extra > 0, rng.gamma(mean / np.maximum(extra, 1), np.maximum(extra, 1)), mean))
    paper = [
        is_rejected(build_analysis(x, z * 1.0), build_paper_settings(name, seed, family="poisson"), y, ALPHA)
        for name in TESTS
    ]
    return [
        *paper,
        is_rejected(build_analysis(x, np.empty((SAMPLE_COUNT, 0)), factor=z), build_settings(seed), y, ALPHA),
    ]


def compute_limiting_rates(inflation: np.ndarray) -> list[str]:
    """The rates as n grows, from the variance of T over that of its reference distribution."""
    observed = np.average(inflation, weights=PROBABILITY * MEAN * STANDARD_DEVIATION**2)
    permuted = np.average(inflation, weights=PROBABILITY * MEAN)
    return [
        f"{200 * norm.sf(norm.isf(ALPHA / 2) / np.sqrt(ratio)):.1f}" for ratio in (observed, observed / permuted, 1)
    ]


def main() -> None:
    replicates = parse_arguments(__doc__, 4000).replicates
    rows = []
    for name, inflation in DESIGNS.items():
        rejected = np.array([run_replicate(inflation, seed) for seed in range(replicates)])
        rows += [
            [name, "ours", *map(format_percent, rejected.T)],
            [name, "the paper's theory", *compute_limiting_rates(inflation), ""],
        ]
    print_titled_table(
        f"Null rejections, % at α = 1% ({replicates} replicates)", ["Variance", "", *TESTS, "our defaults"], rows
    )


if __name__ == "__main__":
    main()
