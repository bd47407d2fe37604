"""True and false hits of learned weights and of plain BH on simulated screens with known effects.

    uv run python -m benchmarks.weights.simulated SCREEN_DIRECTORY... [--baseline PERMSCREEN]

Each directory has a config.yaml, and a truth.csv with the `target` and `gene` of each real effect. All are replicates
of one design. PERMSCREEN is the command of another version.
"""

from collections import defaultdict
from pathlib import Path

import click
import pandas as pd

from benchmarks.weights.common import (
    PLAIN_BH,
    apply_bh,
    compute_fdp,
    compute_simes_p_values,
    format_means,
    get_tested_pairs,
    print_columns,
    read_config,
    run_baseline,
    run_screen,
)


def evaluate_pairs(pairs: pd.DataFrame, truth: pd.MultiIndex) -> dict[str, float]:
    """Return the counts of true and false hits among `pairs`."""
    is_hit = pairs["significant"]
    is_true = pd.Series(pairs.index.isin(truth), pairs.index)
    is_active = pairs.index.get_level_values("target").isin(truth.unique("target"))
    return {
        "True hits": (is_hit & is_true).sum(),
        "FDP, %": compute_fdp(is_hit, is_true),
        "Hits on inactive targets": (is_hit & ~is_active).sum(),
    }


def evaluate_targets(p_values: pd.Series, truth: pd.MultiIndex) -> dict[str, float]:
    """Return the power and the errors of BH on one p-value for each target."""
    is_hit = apply_bh(p_values)
    is_active = pd.Series(p_values.index.isin(truth.unique("target")), p_values.index)
    return {
        "Active targets": is_active.sum(),
        "Active targets found, %": 100 * is_hit[is_active].mean(),
        "FDP of targets, %": compute_fdp(is_hit, is_active),
        "Inactive targets at p ≤ 0.05, %": 100 * (p_values[~is_active] <= 0.05).mean(),
    }


def read_truth(screen_directory: Path) -> pd.MultiIndex:
    """Return the pairs that have a real effect."""
    return pd.MultiIndex.from_frame(pd.read_csv(screen_directory / "truth.csv", usecols=["target", "gene"]))


def evaluate_screen(screen_directory: Path, baseline: Path | None) -> dict[str, dict[str, float]]:
    """Return the metrics of each procedure on one screen."""
    config_path = screen_directory / "config.yaml"
    config = read_config(config_path)
    truth = read_truth(screen_directory)
    tables = run_screen(config)
    plain_pairs = get_tested_pairs(run_screen(config | PLAIN_BH)["results"])
    weighted = evaluate_pairs(get_tested_pairs(tables["results"]), truth)
    plain = evaluate_pairs(plain_pairs, truth)
    weighted["True hits, % of plain BH"] = 100 * weighted["True hits"] / plain["True hits"]
    if tables.record["multiple_testing"]["target_test"]:
        weighted |= evaluate_targets(tables["targets"].set_index("target")["p_value"].dropna(), truth)
        plain |= evaluate_targets(compute_simes_p_values(plain_pairs), truth)
    metrics = {f"auto ({tables.record['multiple_testing']['weights']}), target test": weighted, "none, Simes": plain}
    if baseline:
        metrics["Baseline"] = evaluate_pairs(run_baseline(baseline, config_path), truth)
    return metrics


@click.command()
@click.argument("screen_directories", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--baseline", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(screen_directories: tuple[Path, ...], baseline: Path | None) -> None:
    replicates = defaultdict(list)
    for screen_directory in screen_directories:
        metrics = evaluate_screen(screen_directory, baseline)
        print_columns(screen_directory.name, metrics)
        for procedure, values in metrics.items():
            replicates[procedure].append(values)
    if len(screen_directories) > 1:
        print_columns("Mean ± SE", {procedure: format_means(values) for procedure, values in replicates.items()})


if __name__ == "__main__":
    main()
