"""False discoveries and power on simulated screens with a known truth, beside pysceptre.

    uv run python -m benchmarks.discoveries [--peer PYTHON] [--seeds N] [--keep DIR]

PYTHON is the interpreter of an environment that has pysceptre. It takes minutes for each screen, so `--keep` stores
the screens and its results for the next run.
"""

from pathlib import Path
from sys import executable
from tempfile import TemporaryDirectory

import click
import pandas as pd

from benchmarks.measurement import print_table, run_command, run_permscreen

WORKLOADS = Path(__file__).parents[2] / "shared" / "workloads"
FDR = 0.1
PAIR = ["target", "gene"]


def score_discoveries(results: Path, truth: pd.DataFrame) -> dict[str, float]:
    """Return the discoveries, false discovery proportion and power. An untested true effect counts as missed."""
    table = pd.read_csv(results, sep="\t").rename(columns={"response": "gene"})
    discovered_effects = table.loc[table["q_value"] <= FDR, PAIR].merge(truth, how="left")["log2_fold_change"]
    true_effects = truth["log2_fold_change"]
    return {
        "Discoveries": len(discovered_effects),
        "False, %": 100 * discovered_effects.isna().sum() / max(len(discovered_effects), 1),
        "Power up, %": 100 * (discovered_effects > 0).sum() / (true_effects > 0).sum(),
        "Power down, %": 100 * (discovered_effects < 0).sum() / (true_effects < 0).sum(),
    }


def evaluate_screen(
    design: str, seed: int, directory: Path, workloads: Path, peer: Path | None
) -> dict[str, dict[str, float]]:
    config = directory / "config.yaml"
    peer_results = directory / "pysceptre.tsv"
    if not config.exists():
        run_command(executable, workloads / "simulate.py", design, directory, "--seed", seed)
    truth = pd.read_csv(directory / "truth.csv")
    overrides = f"output={directory / 'results'}", f"fdr={FDR}", "improvement.pairs=none", "report=false"
    run_permscreen("run", config, "--jobs=1", *(f"--set={override}" for override in overrides))
    tests = {"permscreen": score_discoveries(directory / "results" / "results.tsv", truth)}
    if peer:
        if not peer_results.exists():
            run_command(peer, "-Wignore", workloads / "run_pysceptre.py", config, peer_results)
        tests["pysceptre"] = score_discoveries(peer_results, truth)
    return tests


@click.command()
@click.option("--peer", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="A Python with pysceptre.")
@click.option("--seeds", default=3, show_default=True, help="Screens of each design.")
@click.option("--keep", type=click.Path(file_okay=False, path_type=Path), help="A directory to fill, or to reuse.")
@click.option("--workloads", type=click.Path(exists=True, file_okay=False, path_type=Path), default=WORKLOADS)
def main(peer: Path | None, seeds: int, keep: Path | None, workloads: Path) -> None:
    with TemporaryDirectory() as temporary_directory:
        directory = Path(keep or temporary_directory).resolve()
        measurements = {
            (f"{design} MOI", test, seed): each
            for design in ("low", "high")
            for seed in range(1, seeds + 1)
            for test, each in evaluate_screen(design, seed, directory / f"{design}{seed}", workloads, peer).items()
        }
    table = pd.DataFrame(measurements).T
    rows = (
        [*names, *(f"{x.mean():.1f} ± {x.sem():.1f}" for _, x in runs.items())]
        for names, runs in table.groupby(level=[0, 1], sort=False)
    )
    print_table(["Screen", "Test", *table], rows)


if __name__ == "__main__":
    main()
