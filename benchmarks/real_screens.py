"""Calibration and discoveries on two published screens, beside other tests on the same pairs.

    uv run python -m benchmarks.real_screens [--peer PYTHON] [--seeds N]

PYTHON is the interpreter of an environment that has pysceptre. The screens are those of configs/.
"""

import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.measurement import print_table
from permscreen.config import load_config
from permscreen.execution.context import RunContext, create_run_context
from permscreen.execution.locking import lock_job
from permscreen.execution.resources import Resources
from permscreen.pipeline.run import compute_results

CONFIGS = Path(__file__).parents[1] / "configs"
# For each screen, the settings that test each of its non-targeting guides as a target, against every gene.
SCREENS = {
    "papalexi2021": ("perturbations.level=guide", "pairs={targets: [non-targeting]}"),
    "gasperini2019": (
        "perturbations={matrix: obsm/non_targeting, names: uns/non_targeting_names, moi: high}",
        "pairs=all",
    ),
}
FDR = 0.1
LEVELS = (0.5, 0.05, 0.01, 0.001)
VARIANTS = {
    "Negative binomial GLM": ("resampling.method=asymptotic", "test.studentize=information", "test.null_fit=pair"),
    "permscreen, depth only": ("covariates=[log(n_umis)]", "resampling.strata=none"),
    "permscreen, no depth bins": ("resampling.strata=[replicate]",),
}
UNWEIGHTED = "multiple_testing.weights=none"
"""Tests are compared under plain BH on their p-values, and weights would change where pairs stop."""
SCEPTRE_MIN_NONZERO = 7  # on each side


@dataclass(frozen=True)
class Comparisons:
    """The tested pairs of a run with one analysis, as plain arrays for other tests."""

    counts: np.ndarray
    covariates: np.ndarray
    library_size: np.ndarray
    treated: np.ndarray
    comparison: np.ndarray
    target: np.ndarray
    gene: np.ndarray

    def iter_sides(self, values: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """Yield for each target its pairs, and their genes' `values` in its treated and comparison cells."""
        for target in np.unique(self.target):
            pairs = self.target == target
            masks = self.treated[target], self.comparison[target]
            yield pairs, *(values[np.ix_(cells, self.gene[pairs])] for cells in masks)


def run_screen(screen: str, output_directory: Path, negative: bool, *overrides: str) -> tuple[RunContext, pd.DataFrame]:
    config = load_config(CONFIGS / f"{screen}.yaml", ("improvement.pairs=none", *overrides))
    context = create_run_context(
        config.model_copy(update={"output": output_directory}), Resources.from_limits(), negative_controls=negative
    )
    with lock_job(context):
        results = compute_results(context).tables["results"]
    return context, results[results["status"] == "tested"]


def extract_comparisons(context: RunContext, pairs: pd.Index) -> Comparisons:
    (subset,) = context.plan.subsets
    analysis = subset.analysis
    cells = np.arange(subset.analysis.sample_count)
    genes = range(context.dataset.responses.shape[1])
    columns = context.dataset.responses.load_columns(genes, context.resources.memory, 1)
    treated = np.array([np.isin(cells, exposure.treated) for exposure in analysis.exposures])
    pool = np.array([analysis.pool == exposure.pool for exposure in analysis.exposures])
    return Comparisons(
        np.column_stack([subset.extract_response(columns[gene]) for gene in genes]),
        np.column_stack(
            [np.ones(analysis.sample_count), analysis.build_covariate_matrix(cells, analysis.exposures[0])]
        ),
        analysis.library_size,
        treated,
        pool & ~treated,
        context.plan.pairs.exposure_index[pairs],
        context.plan.pairs.response_index[pairs],
    )


def run_wilcoxon(comparisons: Comparisons) -> np.ndarray:
    """Return Wilcoxon p-values on counts divided by the library size, as scanpy and Seurat use it."""
    p = np.empty(len(comparisons.gene))
    for pairs, treated, comparison in comparisons.iter_sides(comparisons.counts / comparisons.library_size[:, None]):
        p[pairs] = stats.mannwhitneyu(treated, comparison, method="asymptotic").pvalue
    return p


def run_pysceptre(comparisons: Comparisons, python: Path, output_directory: Path) -> np.ndarray:
    files = output_directory / "comparisons.npz", output_directory / "p.npy"
    np.savez(files[0], **vars(comparisons))
    subprocess.run([python, "-Wignore", Path(__file__).with_name("pysceptre_pairs.py"), *files], check=True)
    return np.load(files[1])


def run_all_tests(output_directory: Path, peer: Path | None) -> pd.DataFrame:
    """Return Papalexi's real and negative-control pairs, with a column of p-values for each test."""
    tables = []
    for negative in (False, True):
        context, tested_pairs = run_screen("papalexi2021", output_directory, negative, UNWEIGHTED)
        comparisons = extract_comparisons(context, tested_pairs.index)
        table = tested_pairs[["target", "response", "pair_type"]].assign(
            permscreen=tested_pairs["p_value"], Wilcoxon=run_wilcoxon(comparisons)
        )
        if peer:
            table["pysceptre"] = run_pysceptre(comparisons, peer, output_directory)
        for name, overrides in VARIANTS.items():
            table[name] = run_screen("papalexi2021", output_directory, negative, UNWEIGHTED, *overrides)[1]["p_value"]
        dense = np.empty(len(table), bool)
        for pairs, *sides in comparisons.iter_sides(comparisons.counts > 0):
            dense[pairs] = np.minimum(*(side.sum(axis=0) for side in sides)) >= SCEPTRE_MIN_NONZERO
        tables.append(table.assign(dense=dense))
    return pd.concat(tables).set_index(["pair_type", "target", "response", "dense"]).sort_index()


def count_discoveries(p: pd.Series) -> int:
    return int(np.sum(stats.false_discovery_control(p.fillna(1)) <= FDR))


def summarize_null_p_values(p: pd.Series) -> dict[str, float]:
    return {f"% at p ≤ {level:g}": 100 * np.mean(p <= level) for level in LEVELS} | {
        "False discoveries": count_discoveries(p)
    }


def summarize_p_values(p: pd.Series) -> dict[str, float]:
    discoveries = {
        "Discoveries": count_discoveries(p["discovery"]),
        "Positive controls found": count_discoveries(p["positive_control"]),
    }
    return summarize_null_p_values(p["negative_control"]) | discoveries


def measure_discoveries(screen: str, output_directory: Path, seed: int) -> dict[str, float]:
    context, real = run_screen(screen, output_directory, False, f"seed={seed}")
    discoveries = real[real["significant"]]
    counts = {
        "Discoveries": np.sum(discoveries["pair_type"] == "discovery"),
        "Positive controls found": np.sum(discoveries["pair_type"] == "positive_control"),
    }
    if (published := context.config.data.expression.with_name("sceptre_results.csv")).exists():
        published_results = pd.read_csv(published).query("analysis == 'discovery'").dropna(subset="p_value")
        published_results = published_results[
            stats.false_discovery_control(published_results["p_value"]) <= FDR
        ].rename(columns={"gene": "response"})
        counts[f"Of sceptre's {len(published_results)} discoveries"] = len(
            discoveries.merge(published_results, on=["target", "response"])
        )
    return counts


def measure_null_pairs(screen: str, output_directory: Path, seed: int, grouped: bool) -> dict[str, float]:
    """Summarize the p-values of non-targeting guides, in the groups of `calibrate` if `grouped`, or else singly."""
    single_guide_overrides = () if grouped else (*SCREENS[screen], "positive_controls=null")
    _, pairs = run_screen(screen, output_directory, grouped, f"seed={seed}", *single_guide_overrides)
    rates = summarize_null_p_values(pairs["p_value"])
    return {"Pairs": len(pairs)} | rates | {"False discoveries": pairs["significant"].sum()}


def summarize_seeds(runs: list[dict[str, float]]) -> dict[str, str]:
    return {
        name: format_number(x.mean())
        + (f" ({format_number(x.min())}–{format_number(x.max())})" if x.nunique() > 1 else "")
        for name, x in pd.DataFrame(runs).items()
    }


def print_rows(title: str, rows: dict[str, dict[str, str]]) -> None:
    table = pd.DataFrame(rows.values(), list(rows)).fillna("")
    print_table([title, *table], table.itertuples())


def format_number(value: float) -> str:
    return f"{value:.2f}" if value < 10 and value % 1 else f"{round(value, 1):,g}"


@click.command()
@click.option("--peer", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="A Python with pysceptre.")
@click.option("--seeds", default=5, show_default=True)
def main(peer: Path | None, seeds: int) -> None:
    with TemporaryDirectory() as directory:
        output_directory = Path(directory)
        table = run_all_tests(output_directory, peer)
        for title, pairs in (("All", table), ("sceptre's filter", table.xs(True, level="dense"))):
            sizes = pairs.groupby("pair_type", observed=True).size()
            title += f": {sizes['discovery']:,} real and {sizes['negative_control']:,} negative pairs"
            print_rows(
                title,
                {
                    test: {name: format_number(x) for name, x in summarize_p_values(p).items()}
                    for test, p in pairs.items()
                },
            )
        title = f"Mean (range) of {seeds} seeds"
        print_rows(
            title,
            {
                name: summarize_seeds([measure_discoveries(name, output_directory, seed) for seed in range(seeds)])
                for name in SCREENS
            },
        )
        rows = {
            f"{name}, {kind}": summarize_seeds(
                [measure_null_pairs(name, output_directory, seed, grouped) for seed in range(seeds)]
            )
            for name in SCREENS
            for kind, grouped in (("each guide", False), ("calibrate", True))
        }
        print_rows(title, rows)


if __name__ == "__main__":
    main()
