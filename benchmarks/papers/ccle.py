"""Ai and Niu, §6 and Figure 5: GCM with random forests on real mutations and a synthetic response.

The data is a table of cell lines with the columns `Amax` and `*_MUT`. The ten mutations that drive the response are
chosen in two ways, which bracket the paper's confounding: at random, or as those most correlated with the target.
"""

from itertools import combinations

import numpy as np
import pandas as pd
from scipy.stats import norm, pearsonr

from benchmarks.papers.common import PAPER_OPTIONS, format_percent, parse_arguments, print_titled_table
from benchmarks.papers.forest import Forest
from permscreen.screen.methods import create_method
from simulation.single_tests import build_analysis, build_settings, run_single_test

ALPHA = 0.05
SCREENED_COUNT = 466
ACTIVE_COUNT = 10
RARE = (1, 2, 2, 3, 4, 4, 4, 5, 6, 7)
COMMON = range(16, 27)
EFFECTS = {"rare": 4.0, "common": 2.0}
"""The paper's largest shifts, in standard deviations of the noise."""
DRIVERS = ("random", "closest")
HEADER = ["Mutations", "Drivers", "permutation", "asymptotic", "Pearson", "GCM, ridge", "GCM, lasso"]


def compute_correlations(columns: np.ndarray, target: np.ndarray) -> np.ndarray:
    return np.abs(pearsonr(columns, target[:, None], axis=0).statistic)


def simulate_response(z: np.ndarray, active: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """Return main effects and interactions of `active` plus noise of equal size, and that standard deviation."""
    pairs = rng.permutation(list(combinations(active, 2)))[: 2 * ACTIVE_COUNT]
    terms = np.column_stack([z[:, active], z[:, pairs[:, 0]] * z[:, pairs[:, 1]]])
    signal = terms @ rng.normal(size=terms.shape[1])
    return signal + rng.normal(0, signal.std(ddof=1), len(z)), signal.std(ddof=1)


def compute_rejection_rates(
    x: np.ndarray, z: np.ndarray, effects: list[float], replicates: int, seed: int
) -> np.ndarray:
    """Return the rates, with shape (effects, drivers, tests). A target's replicates share its refits."""
    rng = np.random.default_rng([5, seed])
    analysis = build_analysis(x, z)
    forest = create_method(analysis, build_settings(seed, method="gcm", learner=Forest(), **PAPER_OPTIONS))
    default_methods = [
        create_method(analysis, build_settings(seed, method="gcm", learner=variant)) for variant in (None, "lasso")
    ]
    nearest = np.argsort(-compute_correlations(z, x), kind="stable")[:ACTIVE_COUNT]

    def run_replicate(effect: float, drivers: str) -> list[float]:
        active = rng.choice(z.shape[1], ACTIVE_COUNT, replace=False) if drivers == "random" else nearest
        y, noise = simulate_response(z, active, rng)
        y += effect * noise * x
        p, t = run_single_test(forest, y)
        return [
            p,
            2 * norm.sf(abs(t)),
            pearsonr(x, y).pvalue,
            *(run_single_test(method, y)[0] for method in default_methods),
        ]

    p = [[[run_replicate(effect, drivers) for _ in range(replicates)] for drivers in DRIVERS] for effect in effects]
    return (np.array(p) <= ALPHA).mean(axis=2)


def main() -> None:
    arguments = parse_arguments(__doc__, 100, has_data_file=True)
    cell_lines = pd.read_csv(arguments.data)
    rng = np.random.default_rng(5)
    mutations = cell_lines.filter(like="_MUT").to_numpy(float)
    mutations = mutations[
        :, np.argsort(-compute_correlations(mutations, cell_lines["Amax"].to_numpy()), kind="stable")[:SCREENED_COUNT]
    ]
    carriers = mutations.sum(axis=0)
    rare = rng.choice(np.flatnonzero(carriers < min(COMMON)), len(RARE), replace=False)
    common = rng.choice(np.flatnonzero(np.isin(carriers, COMMON)), len(RARE), replace=False)
    for column, carrier_count in zip(rare, RARE, strict=True):
        mutations[rng.permutation(np.flatnonzero(mutations[:, column]))[carrier_count:], column] = 0

    level: dict[str, list[np.ndarray]] = {"rare": [], "common": []}
    power: dict[str, list[np.ndarray]] = {"rare": [], "common": []}
    for kind, columns in (("rare", rare), ("common", common)):
        for carrier_count, column in zip(RARE, columns, strict=True):
            # Power is for the three rare targets with 4 carriers, and for three common ones.
            effects = [0.0, EFFECTS[kind]] if carrier_count == 4 else [0.0]
            x = mutations[:, column]
            z = np.delete(mutations, column, axis=1)
            null, *alternatives = compute_rejection_rates(x, z, effects, arguments.replicates, int(column))
            level[kind].append(null)
            power[kind] += alternatives

    def build_rows(name: str, targets: list[np.ndarray], *published: float) -> list[list[object]]:
        rows = [[name, variant, *map(format_percent, np.array(targets)[:, i].T)] for i, variant in enumerate(DRIVERS)]
        return rows + [[name, "the paper", *published, *[""] * (len(HEADER) - 2 - len(published))]] * bool(published)

    print_titled_table(
        f"Rejections, % at α = 5% ({arguments.replicates} replicates a target; errors across targets)",
        HEADER,
        [
            *build_rows("Level, all 20", level["rare"] + level["common"], 5.0, 3.1, 24.6),
            *build_rows("Level, 1 to 7 carriers", level["rare"], 4.9, 1.3),
            *build_rows("Level, 16 to 26 carriers", level["common"], 5.1, 4.9),
            *build_rows("Power, 4 carriers, δ = 4", power["rare"], 72, 42),
            *build_rows("Power, 16 to 26 carriers, δ = 2", power["common"]),
        ],
    )


if __name__ == "__main__":
    main()
