"""Hits of learned weights and of plain BH on two published screens, and their replication in held-out cells.

    uv run python -m benchmarks.weights.published [--splits N] [--seeds N] [--baseline PERMSCREEN]

PERMSCREEN is the command of another version.
"""

from itertools import combinations
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
from anndata import AnnData, read_h5ad

from benchmarks.weights.common import (
    COVARIATES,
    PERTURBATIONS,
    PLAIN_BH,
    SHARED_DIRECTORY,
    format_means,
    get_tested_pairs,
    print_columns,
    read_config,
    run_baseline,
    run_screen,
)

PAPALEXI_CONFIG = Path(__file__).parents[2] / "configs" / "papalexi2021.yaml"
DISCOVERY_FRACTION = 0.4
STRONG_P_VALUE = 1e-5
PROCEDURES = {"auto": {}, "none": PLAIN_BH}
SIGNS_ONLY = PLAIN_BH | {"resampling": {"method": "fixed", "max_permutations": 9}}


def get_hits(pairs: pd.DataFrame) -> pd.DataFrame:
    """Return the significant rows of `pairs`, without the positive controls."""
    return pairs[pairs["significant"] & (pairs.get("pair_type") != "positive_control")]


def find_hits(config: dict[str, Any], adata: AnnData | None = None) -> pd.DataFrame:
    """Run `config`, and return its hits."""
    return get_hits(get_tested_pairs(run_screen(config, adata)["results"]))


def compare_hits(config: dict[str, Any], adata: AnnData) -> dict[str, dict[str, float]]:
    """Return the hit counts of both procedures on all cells."""
    tables = run_screen(config, adata)
    hits = {"auto": get_hits(get_tested_pairs(tables["results"])), "none": find_hits(config | PLAIN_BH, adata)}
    targets = tables["targets"]
    significant_targets = targets.loc[targets["significant"], "target"]
    is_strong = hits["none"]["p_value"] < STRONG_P_VALUE
    metrics = {}
    for procedure, table in hits.items():
        is_kept = hits["none"].index.isin(table.index)
        hit_targets = table.index.get_level_values("target")
        metrics[procedure] = {
            "Hits": len(table),
            "Targets with a hit": hit_targets.nunique(),
            "Hits on targets that are not significant": np.count_nonzero(~hit_targets.isin(significant_targets)),
            "Plain-BH hits kept": is_kept.sum(),
            f"Plain-BH hits with p < {STRONG_P_VALUE:g} kept": is_kept[is_strong].sum(),
        }
    metrics["auto"] |= {"Targets tested": targets["p_value"].count(), "Significant targets": len(significant_targets)}
    return metrics


def evaluate_split(config: dict[str, Any], adata: AnnData, seed: int) -> dict[str, float]:
    """Find hits in `DISCOVERY_FRACTION` of the cells, and compare the signs of their statistics in the others."""
    is_discovery = np.random.default_rng(seed).permutation(adata.n_obs) < DISCOVERY_FRACTION * adata.n_obs
    held_out = get_tested_pairs(run_screen(config | SIGNS_ONLY, adata[~is_discovery].copy())["results"])["statistic"]
    metrics = {}
    for procedure, overrides in PROCEDURES.items():
        hits = find_hits(config | overrides, adata[is_discovery].copy())
        products = (hits["statistic"] * held_out.reindex(hits.index)).dropna()
        metrics[f"{procedure}: hits"] = len(hits)
        metrics[f"{procedure}: opposite sign, %"] = 100 * (products < 0).mean()
    metrics["Difference, % points"] = metrics["auto: opposite sign, %"] - metrics["none: opposite sign, %"]
    return metrics


def summarize_seeds(runs: list[pd.DataFrame]) -> dict[str, object]:
    """Return the hit counts of `runs`, and the mean number of hits that only one of two runs has."""
    differences = [len(first.index.symmetric_difference(second.index)) for first, second in combinations(runs, 2)]
    return {
        "Hits": ", ".join(str(len(hits)) for hits in runs),
        "Mean": np.mean([len(hits) for hits in runs]),
        "Hits of only one of two seeds": np.mean(differences),
    }


def compare_papalexi_variants(seed_count: int, baseline: Path | None) -> dict[str, dict[str, object]]:
    """Return the hits over `seed_count` seeds with and without weights and depth bins."""
    config = read_config(PAPALEXI_CONFIG)
    strata = {"": {}, ", no depth bins": {"resampling": {"strata": ["replicate"]}}}
    seeds = range(seed_count)
    runs = {
        procedure + suffix: [find_hits(config | overrides | resampling | {"seed": seed}) for seed in seeds]
        for procedure, overrides in PROCEDURES.items()
        for suffix, resampling in strata.items()
    }
    if baseline:
        runs["Baseline"] = [get_hits(run_baseline(baseline, PAPALEXI_CONFIG, seed)) for seed in seeds]
    return {name: summarize_seeds(hits) for name, hits in runs.items()}


@click.command()
@click.option("--splits", default=5, show_default=True, type=click.IntRange(min=2))
@click.option("--seeds", default=3, show_default=True, type=click.IntRange(min=2))
@click.option("--baseline", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(splits: int, seeds: int, baseline: Path | None) -> None:
    for screen, covariates in COVARIATES.items():
        data_directory = SHARED_DIRECTORY / "data" / screen
        adata = read_h5ad(data_directory / "screen.h5ad")
        config: dict[str, Any] = {"perturbations": PERTURBATIONS, "covariates": covariates}
        if (pairs_path := data_directory / "pairs.csv").exists():
            config["pairs"] = pairs_path
        print_columns(screen, compare_hits(config, adata))
        means = format_means(evaluate_split(config, adata, seed) for seed in range(splits))
        print_columns(f"{screen}, {splits} splits", {"Mean ± SE": means})
    print_columns("papalexi2021", compare_papalexi_variants(seeds, baseline))


if __name__ == "__main__":
    main()
