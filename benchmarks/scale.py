"""Memory, shards, kills and large designs, each as whole processes with every default output.

    uv run python -m benchmarks.scale [PART ...] [--work DIR] [--scale 40 | --screens SMALL LARGE]

The inputs take minutes to simulate and 3 GB of disk. With --work they are kept, and used again.
"""

import json
import os
import random
import shutil
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from hashlib import file_digest
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import psutil

from benchmarks import measurement
from simulation.shapes import Shape, write_screen

GENOME = Shape(targets=9_866, genes=8_248, controls=75_000, cells_per_target=200, batches=270)
GENOME_CORES = 16
SHARD_COUNT = 16
KILL_COUNT = 20
MEMORY_LIMIT = "2GB"

type Rows = Iterator[tuple[str, object]]


@dataclass(frozen=True)
class MeasuredRun:
    usage: measurement.Usage
    record: dict
    tables: dict[str, str]
    """The SHA-256 of each table, by file name."""

    @classmethod
    def from_output(cls, usage: measurement.Usage, output_directory: Path) -> MeasuredRun:
        return cls(
            usage, json.loads((output_directory / "run.json").read_text()), compute_table_digests(output_directory)
        )

    @property
    def pairs(self) -> int:
        return self.record["counts"]["pairs"]

    @property
    def testing_seconds(self) -> float:
        """Seconds of reading counts and testing, which is the part that jobs share."""
        return self.record["timings"]["testing"]


def compute_table_digests(output_directory: Path) -> dict[str, str]:
    digests = {}
    for path in output_directory.glob("*.tsv"):
        with path.open("rb") as file:
            digests[path.name] = file_digest(file, "sha256").hexdigest()
    return digests


def describe_equality(*tables: dict[str, str]) -> str:
    return "identical tables" if tables[0] and all(each == tables[0] for each in tables) else "TABLES DIFFER"


@dataclass
class Benchmark:
    work: Path
    output_directory: Path
    small: Shape | Path
    large: Shape | Path

    def get_config_path(self, screen: Shape | Path) -> Path:
        if isinstance(screen, Path):
            return screen
        directory = self.work / screen.name
        if not (directory / "config.yaml").exists():
            with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts from its parent's, so this stays small
                pool.submit(write_screen, screen, directory).result()
        return directory / "config.yaml"

    def run(self, screen: Shape | Path, *options: object) -> MeasuredRun:
        output_directory = self.output_directory / "run"
        return MeasuredRun.from_output(
            measurement.run_permscreen("run", self.get_config_path(screen), "--out", output_directory, *options),
            output_directory,
        )

    @cached_property
    def baseline(self) -> MeasuredRun:
        return self.run(self.small)

    @cached_property
    def unsharded(self) -> MeasuredRun:
        return self.run(self.large, "--memory", MEMORY_LIMIT)


def measure_memory(benchmark: Benchmark) -> Rows:
    baseline = benchmark.baseline
    unsharded = benchmark.unsharded
    size = max(each["bytes"] for each in unsharded.record["inputs"].values())
    yield f"{baseline.pairs:,} pairs", baseline.usage
    yield f"{unsharded.pairs:,} pairs, a file of {size / 1e9:.2f} GB, `--memory {MEMORY_LIMIT}`", unsharded.usage
    wall, cpu = (unsharded.pairs / baseline.pairs * baseline.usage[clock] / unsharded.usage[clock] for clock in (0, 1))
    yield "Its pairs a second, against the first", f"{wall:.0%} ({cpu:.0%} by CPU time)"


def measure_shards(benchmark: Benchmark) -> Rows:
    """Each shard has one core, and as many run at once as there are cores."""
    unsharded = benchmark.unsharded
    output_directory = benchmark.output_directory / "shards"
    options = [benchmark.get_config_path(benchmark.large), "--out", output_directory, "--memory", MEMORY_LIMIT]

    def run_shard(number: int) -> float:
        return measurement.run_permscreen("run", *options, "--shard", f"{number + 1}/{SHARD_COUNT}", "--jobs", 1).cpu

    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        parts = list(pool.map(run_shard, range(SHARD_COUNT)))
    yield f"{SHARD_COUNT} shards, CPU of each", f"{min(parts):.1f} to {max(parts):.1f} s"
    merge = MeasuredRun.from_output(measurement.run_permscreen("merge", *options), output_directory)
    merge_fraction = merge.usage.cpu / unsharded.usage.cpu
    yield (
        "Their merge",
        f"{merge.usage}: {merge_fraction:.0%} of one run's CPU, {describe_equality(merge.tables, unsharded.tables)}",
    )
    yield "Shards and merge, against one run's CPU", f"{sum(parts) / unsharded.usage.cpu + merge_fraction:.2f}x"


def measure_kills(benchmark: Benchmark) -> Rows:
    """An attempt that finishes before its kill is due has its tables compared, and the next starts afresh."""
    shape = Shape(targets=40, genes=150)
    output_directory = benchmark.output_directory / "killed"
    rng = random.Random(0)
    uninterrupted = benchmark.run(shape)
    command = [*measurement.PERMSCREEN, "run", benchmark.get_config_path(shape), "--out", output_directory, "--quiet"]
    environment = os.environ | {"PERMSCREEN_CHECKPOINT_SECONDS": "0.1", "PYTHONDONTWRITEBYTECODE": ""}
    kill_count = 0
    resume_count = 0
    finished = []
    while kill_count < KILL_COUNT or output_directory.exists():
        resume_count += any(output_directory.glob(".permscreen/run/checkpoint-*"))
        with psutil.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
            if is_killed := kill_count < KILL_COUNT and wait_for_cpu_time(
                process, rng.uniform(0.1, 0.9) * uninterrupted.usage.cpu
            ):
                (process.kill if kill_count % 2 else process.terminate)()
                kill_count += 1
            errors = process.stderr.read()
        if "Traceback" in errors or (process.returncode and not is_killed):
            raise click.ClickException(f"An attempt failed:\n{errors}")
        if (output_directory / "run.json").exists():
            finished.append(compute_table_digests(output_directory))
            shutil.rmtree(output_directory)
    result = f"{resume_count} resumptions from checkpoints, {len(finished)} finished runs"
    yield (
        f"{kill_count} kills, SIGTERM and SIGKILL in turn",
        f"{result}, {describe_equality(uninterrupted.tables, *finished)}",
    )


def wait_for_cpu_time(process: psutil.Popen, seconds: float) -> bool:
    """Wait until `process` has used `seconds` of CPU time, and return False if it exits before that."""
    with suppress(psutil.NoSuchProcess):
        while process.poll() is None:
            if sum(process.cpu_times()[:2]) >= seconds:
                return True
            time.sleep(0.01)
    return False


def compare_costs(benchmark: Benchmark, baseline: Shape, large: Shape) -> str:
    first = benchmark.run(baseline)
    second = benchmark.run(large)
    wall, cpu = (second.usage[clock] / first.usage[clock] for clock in (0, 1))
    testing_ratio = second.testing_seconds / first.testing_seconds
    return f"{wall:.2f}x the time, {cpu:.2f}x the CPU, {testing_ratio:.2f}x in testing alone"


def measure_batches(benchmark: Benchmark) -> Rows:
    yield (
        "300 batches against 4 (20,000 pairs)",
        compare_costs(benchmark, Shape(genes=200), Shape(genes=200, batches=300)),
    )


def measure_controls(benchmark: Benchmark) -> Rows:
    baseline, large = (Shape(targets=1_000, genes=20, controls=count) for count in (4_000, 75_000))
    yield "1,000 targets: 75,000 controls against 4,000 (20,000 pairs)", compare_costs(benchmark, baseline, large)


def measure_genome(benchmark: Benchmark) -> Rows:
    """Slices with all the cells and targets of the largest screen, but few of its genes, give the cost of testing.

    The rest of a run is what `merge` does. Its time and memory grow with the pairs, and show best on few cells.
    """
    repetitions = [[benchmark.run(GENOME.with_genes(genes), "--jobs", 1) for genes in (2, 10)] for _ in range(3)]
    few_genes, more_genes = (min(runs, key=lambda run: run.usage.cpu) for runs in zip(*repetitions, strict=True))
    for run in (few_genes, more_genes):
        yield f"{GENOME.cells:,} cells, {run.pairs // GENOME.targets} genes, one core", run.usage

    def measure_merge(shape: Shape) -> MeasuredRun:
        output_directory = benchmark.output_directory / "thin"
        options = [
            benchmark.get_config_path(shape),
            "--out",
            output_directory,
            "--jobs",
            1,
            "--set",
            "improvement.pairs=none",
        ]
        measurement.run_permscreen("run", *options, "--shard", "1/1")
        # glibc would keep freed arrays of this size for reuse, but it gives those of 81 million pairs back.
        return MeasuredRun.from_output(
            measurement.run_permscreen("merge", *options, env={"MALLOC_MMAP_THRESHOLD_": "200000"}), output_directory
        )

    def extrapolate_cost(first: MeasuredRun, second: MeasuredRun, cost: str) -> float:
        difference = getattr(second.usage, cost) - getattr(first.usage, cost)
        return difference * GENOME.pairs / (second.pairs - first.pairs)

    narrow, wide = (
        measure_merge(Shape(2_000, genes, controls=500, cells_per_target=5, batches=1)) for genes in (250, 1_500)
    )
    for run in (narrow, wide):
        yield f"The merge of {run.pairs:,} pairs, one core", run.usage
    parallel_seconds = extrapolate_cost(few_genes, more_genes, "cpu")
    serial_seconds = few_genes.usage.cpu + extrapolate_cost(narrow, wide, "cpu")
    yield (
        f"Projected time for {GENOME.pairs / 1e6:.0f} million pairs",
        f"{parallel_seconds / 3600:.1f} core-hours of testing and {serial_seconds / 60:.0f} min on one core: "
        f"{(parallel_seconds / GENOME_CORES + serial_seconds) / 60:.0f} min "
        f"if {GENOME_CORES} cores share the testing perfectly",
    )
    pairs = extrapolate_cost(narrow, wide, "peak")
    yield (
        "Projected peak memory, with the counts on disk",
        f"{(few_genes.usage.peak + pairs) / 1e9:.1f} GB, at {pairs / GENOME.pairs:.0f} bytes a pair",
    )


PARTS = {
    "memory": measure_memory,
    "shards": measure_shards,
    "kills": measure_kills,
    "batches": measure_batches,
    "controls": measure_controls,
    "genome": measure_genome,
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--work", type=click.Path(file_okay=False, path_type=Path), help="Keep the inputs here.")
@click.option("--scale", default=40, show_default=True, help="Hundreds of targets, for memory and shards.")
@click.option(
    "--screens",
    nargs=2,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The configs of a small and a large screen of your own, for memory and shards.",
)
def main(parts: tuple[str, ...], work: Path | None, scale: int, screens: tuple[Path, Path] | None) -> None:
    with TemporaryDirectory() as scratch:
        benchmark = Benchmark(work or Path(scratch), Path(scratch), *(screens or (Shape(), Shape(targets=100 * scale))))
        benchmark.run(Shape(targets=10, genes=20, effect_fraction=0.2))  # compiles the kernels
        measurement.print_table(["Case", "Result"], (row for name in parts or PARTS for row in PARTS[name](benchmark)))


if __name__ == "__main__":
    main()
