"""permscreen beside pysceptre and illico, as whole processes on the same cores, with warm caches.

    uv run python -m benchmarks.peers [PART ...] [--peer PYTHON] [--keep DIR] [--seed N]

PYTHON is the interpreter of an environment with `pysceptre[fast] illico statsmodels anndata pyyaml`.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from sys import executable
from tempfile import TemporaryDirectory

import click
import pandas as pd

from benchmarks import measurement
from benchmarks.discoveries import WORKLOADS, score_discoveries
from benchmarks.measurement import PERMSCREEN, Usage

TESTS_ONLY_FLAGS = "--set", "improvement.pairs=none", "--set", "report=false"
REPEAT_COUNT = 5
MAX_REPEATED_SECONDS = 25
"""A command that takes longer is timed once, and not `REPEAT_COUNT` times."""


def measure_median_usage(command: Callable[[], Usage]) -> Usage:
    first = command()
    return (
        first
        if first.wall > MAX_REPEATED_SECONDS
        else sorted([first, *(command() for _ in range(REPEAT_COUNT - 1))])[REPEAT_COUNT // 2]
    )


@dataclass(frozen=True)
class PeerBenchmark:
    directory: Path
    workloads: Path
    peer: Path | None
    seed: int

    def get_screen(self, design: str) -> Path:
        directory = self.directory / f"{design}{self.seed}"
        if not (directory / "config.yaml").exists():
            measurement.run_command(executable, self.workloads / "simulate.py", design, directory, "--seed", self.seed)
        return directory

    def run_permscreen(self, screen: Path, flags: tuple[str, ...], jobs: int) -> Usage:
        return measurement.run_permscreen(
            "run", screen / "config.yaml", "--out", screen / "results", "--jobs", jobs, *flags
        )

    def run_pysceptre(self, screen: Path, mode: str, jobs: int, config: str = "config.yaml") -> Usage:
        script = self.workloads / "run_pysceptre.py"
        flags = ("--resampling", mode, "--jobs", jobs)
        return measurement.run_command(self.peer, "-Wignore", script, screen / config, screen / "peer.tsv", *flags)

    def run_illico(self, screen: Path, jobs: int) -> Usage:
        script = Path(__file__).with_name("illico_pairs.py")
        return measurement.run_command(
            self.peer, "-Wignore", script, screen, screen / "peer.tsv", jobs, env={"TQDM_DISABLE": "1"}
        )

    def iter_tools(self, design: str) -> Iterator[tuple[str, Callable[[int], Usage], Path]]:
        """Yield each tool's name, command and results path, after a warm-up run. pysceptre comes first."""
        screen = self.get_screen(design)
        if self.peer:
            pd.read_csv(screen / "pairs.csv").head(200).to_csv(screen / "few.csv", index=False)
            (screen / "few.yaml").write_text((screen / "config.yaml").read_text().replace("pairs.csv", "few.csv"))
            for mode in ("permutations", "crt") if design == "high" else ("permutations",):
                self.run_pysceptre(screen, mode, 1, "few.yaml")
                yield f"pysceptre, {mode}", partial(self.run_pysceptre, screen, mode), screen / "peer.tsv"
        self.run_permscreen(screen, (), 1)
        for name, flags in (("permscreen, all outputs", ()), ("permscreen, tests only", TESTS_ONLY_FLAGS)):
            yield name, partial(self.run_permscreen, screen, flags), screen / "results" / "results.tsv"
        if self.peer and design == "low":  # illico needs each cell to have one label
            yield "illico (Wilcoxon)", partial(self.run_illico, screen), screen / "peer.tsv"


def measure_on_cores(command: Callable[[int], Usage], jobs: int) -> Usage:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:jobs])
    try:
        return measure_median_usage(partial(command, jobs))
    finally:
        os.sched_setaffinity(0, allowed)


def compare_tools(design: str, benchmark: PeerBenchmark) -> None:
    def iter_rows() -> Iterator[list[str]]:
        fastest = [float("inf")] * 2
        for name, command, results in benchmark.iter_tools(design):
            usages = [measure_on_cores(command, jobs) for jobs in (1, 2)]
            times = [f"{usage.wall:.2f} s" for usage in usages]
            if name.startswith("pysceptre"):
                fastest = [min(best, usage.wall) for best, usage in zip(fastest, usages, strict=True)]
            elif benchmark.peer:
                times = [
                    f"{t} ({best / usage.wall:.1f}x)" for t, best, usage in zip(times, fastest, usages, strict=True)
                ]
            scores = score_discoveries(results, pd.read_csv(benchmark.get_screen(design) / "truth.csv"))
            memory = " / ".join(f"{usage.peak / 1e9:.2f}" for usage in usages)
            yield [name, *times, memory, f"{scores['Discoveries']:,}", f"{scores['False, %']:.1f}%"]

    measurement.print_table([f"{design.title()} MOI", "One core", "Two cores", "Peak GB", "Hits", "False"], iter_rows())


def measure_parallel_speedup(benchmark: PeerBenchmark) -> None:
    """Alternate runs with one and two jobs, and compare their minimum times, which limits the effect of host load."""

    def build_row(design: str, flags: tuple[str, ...]) -> list[str]:
        wall_times = [
            [benchmark.run_permscreen(benchmark.get_screen(design), flags, jobs).wall for jobs in (1, 2)]
            for _ in range(REPEAT_COUNT)
        ]
        serial_seconds, parallel_seconds = map(min, zip(*wall_times, strict=True))
        return [
            f"{design.title()} MOI, {'tests only' if flags else 'all outputs'}",
            f"{serial_seconds:.2f} s",
            f"{parallel_seconds:.2f} s",
            f"{serial_seconds / parallel_seconds:.2f}x",
        ]

    rows = (build_row(design, flags) for design in ("low", "high") for flags in ((), TESTS_ONLY_FLAGS))
    measurement.print_table(["Screen", "One job", "Two jobs", "Gain"], rows)


def measure_startup(benchmark: PeerBenchmark) -> None:
    def run_demo(env: dict[str, str]) -> Usage:
        with TemporaryDirectory() as directory:
            return measurement.run_command(*PERMSCREEN, "demo", "--quiet", env=env, cwd=Path(directory))

    with TemporaryDirectory() as cache:
        rows = {
            "`permscreen --help`": measure_median_usage(partial(measurement.run_command, *PERMSCREEN, "--help")),
            "`permscreen demo`, the first ever": run_demo({"NUMBA_CACHE_DIR": cache}),
            "`permscreen demo`": measure_median_usage(partial(run_demo, {"NUMBA_CACHE_DIR": cache})),
        }
    measurement.print_table(["Command", "Time"], ([name, f"{usage.wall:.2f} s"] for name, usage in rows.items()))


PARTS = {design: partial(compare_tools, design) for design in ("low", "high")}
PARTS |= {"jobs": measure_parallel_speedup, "start": measure_startup}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--peer", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--keep", type=click.Path(file_okay=False, path_type=Path), help="A directory for the screens.")
@click.option("--seed", default=1, show_default=True, help="The seed of the simulated screens.")
@click.option("--workloads", type=click.Path(exists=True, file_okay=False, path_type=Path), default=WORKLOADS)
def main(parts: tuple[str, ...], peer: Path | None, keep: Path | None, seed: int, workloads: Path) -> None:
    with TemporaryDirectory() as temporary_directory:
        benchmark = PeerBenchmark(Path(keep or temporary_directory).resolve(), workloads, peer, seed)
        for name in parts or PARTS:
            PARTS[name](benchmark)


if __name__ == "__main__":
    main()
