"""Ai and Niu, §5.2 and Figure 4: GCM and PCM with random forests."""

from collections.abc import Iterator

import numpy as np
from scipy.stats import norm

from benchmarks.papers.common import PAPER_OPTIONS, format_percent, parse_arguments, print_titled_table
from benchmarks.papers.forest import Forest
from permscreen.screen.methods import create_method
from simulation.single_tests import build_analysis, build_settings, is_rejected, run_single_test

ALPHA = 0.05
MAX_DRAWS = 499
DCRT_REPLICATE_FACTOR = 8
"""dCRT refits nothing, so its level, which the paper prints, can have this many times the replicates."""
COLUMNS = ["GCM", "GCM asymptotic", "PCM", "PCM asymptotic", "dCRT"]
DEFAULT_TESTS = {"GCM, ridge": ("gcm", None), "PCM, ridge": ("pcm", None)}
DEFAULT_TESTS |= {"GCM, kernel ridge": ("gcm", "kernel_ridge"), "PCM, kernel ridge": ("pcm", "kernel_ridge")}

# n, the middle of the paper's grid of effects, and its level for dCRT.
DESIGNS = {"Independent": (100, 0.4, 10.8), "Additive": (600, 0.15, 11.7), "Heteroscedastic": (600, 0.1, 12.5)}


def simulate_data(design: str, effect: float, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rng = np.random.default_rng([4, list(DESIGNS).index(design), effect > 0, seed])
    z, xi, noise = rng.normal(size=(3, DESIGNS[design][0]))
    s = np.sin(2 * np.pi * z)
    if design == "Heteroscedastic":
        x = s * (2 - rng.exponential(size=len(z)))
        return x, s + effect * x + noise, z
    x = xi if design == "Independent" else s + xi
    return x, s + effect * x**2 + noise, z


def run_replicate(design: str, effect: float, seed: int) -> list[float]:
    x, y, z = simulate_data(design, effect, seed)
    analysis = build_analysis(x, z)
    forests = {"learner": Forest(), "projection_learner": Forest(), **PAPER_OPTIONS}

    def run_test(method: str, resampling: str = "adaptive", **options: object) -> tuple[float, float]:
        return run_single_test(
            create_method(analysis, build_settings(seed, resampling, method=method, **options)), y, max_draws=MAX_DRAWS
        )

    gcm, gcm_t = run_test("gcm", **forests)
    pcm, pcm_t = run_test("pcm", **forests)
    paper = [gcm, 2 * norm.sf(abs(gcm_t)), pcm, norm.sf(pcm_t), run_test("gcm", "dcrt", **forests)[0]]
    default_p_values = [
        run_single_test(create_method(analysis, build_settings(seed, method=method, learner=learner)), y)[0]
        for method, learner in DEFAULT_TESTS.values()
    ]
    return paper + default_p_values


def estimate_dcrt_level(design: str, replicates: int) -> str:
    def is_null_rejected(seed: int) -> bool:
        x, y, z = simulate_data(design, 0, seed)
        return is_rejected(
            build_analysis(x, z), build_settings(seed, "dcrt", method="gcm", learner=Forest(), **PAPER_OPTIONS), y
        )

    return format_percent([is_null_rejected(seed) for seed in range(replicates)])


def generate_rows(replicates: int) -> Iterator[list[object]]:
    for design, (_, effect, _) in DESIGNS.items():
        null = np.array([run_replicate(design, 0, seed) for seed in range(replicates)]).T
        yield [design, "level", *map(format_percent, null <= ALPHA)]
        alternative = np.array([run_replicate(design, effect, seed) for seed in range(replicates // 5)]).T
        yield [design, f"power, γ = {effect}", *map(format_percent, alternative <= ALPHA)]
        adjusted = map(compute_size_adjusted_power, null[: len(COLUMNS)], alternative[: len(COLUMNS)], strict=True)
        yield [design, "size-adjusted", *map(format_percent, adjusted), *[""] * len(DEFAULT_TESTS)]


def compute_size_adjusted_power(null: np.ndarray, p: np.ndarray) -> np.ndarray:
    """Return the rejection probability of each p at the cutoff that rejects 5% of the nulls, splitting ties."""
    cutoff = np.quantile(null, ALPHA, method="inverted_cdf")
    return (p < cutoff) + (p == cutoff) * (ALPHA - np.mean(null < cutoff)) / np.mean(null == cutoff)


def main() -> None:
    replicates = parse_arguments(__doc__, 200).replicates
    levels = (
        [design, estimate_dcrt_level(design, DCRT_REPLICATE_FACTOR * replicates), paper]
        for design, (*_, paper) in DESIGNS.items()
    )
    print_titled_table(
        f"The level of dCRT, % ({DCRT_REPLICATE_FACTOR * replicates} replicates)",
        ["Design", "ours", "the paper"],
        levels,
    )
    title = f"Rejections, % at α = 5% ({replicates} replicates for the level, {replicates // 5} for power)"
    print_titled_table(title, ["Design", "", *COLUMNS, *DEFAULT_TESTS], generate_rows(replicates))


if __name__ == "__main__":
    main()
