"""Every command, method, family and file format, from the shell and from Python, on a small and a large screen.

    uv run python -m benchmarks.wide [ROW ...] [--cpu] [--jobs N] [--shell small|large|both|none] [--size small|large]

A ROW picks the rows whose names contain it, such as `family` or `gcm`. Each row changes one thing in a default `run`.
Shell times are whole processes. Python times are `permscreen.run` with `report: false`, its libraries and kernels
loaded already; the last column is that time for each pair of the larger screen, in which a gap stands out.
A small run from the shell is nearly all start-up, so by default only the commands are timed that way.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import chdir
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
import pandas as pd
import yaml
from anndata import AnnData
from scipy import sparse

import permscreen
from benchmarks import measurement
from simulation import shapes
from simulation.files import save_cell_ranger_h5, save_dataset, save_matrix_directory
from simulation.shapes import Shape

SIZES = {
    "small": Shape(targets=6, genes=20, controls=600, cells_per_target=80, batches=2),
    "large": Shape(targets=60, genes=100, controls=6_000, cells_per_target=150, batches=6),
}
GUIDES_PER_TARGET = 3

type Writer = Callable[[AnnData], dict]
"""Saves a screen in the working directory, and returns the config keys that it needs."""


@cache
def simulate_screen(shape: Shape) -> AnnData:
    genes = shapes.simulate_screen(shape)
    genes.var["symbol"] = genes.var_names
    target = genes.obs["target"].astype(str)
    guides = np.where(target == "control", shape.controls * GUIDES_PER_TARGET // 150, GUIDES_PER_TARGET)
    genes.obs["guide"] = pd.Categorical(target + "_" + (np.arange(len(target)) % guides).astype(str))
    return genes


def simulate_guide_umis(genes: AnnData) -> AnnData:
    rng = np.random.default_rng(2)
    guide = genes.obs["guide"].cat
    umis = rng.poisson(0.02, (genes.n_obs, len(guide.categories))).astype(np.int32)
    umis[np.arange(genes.n_obs), guide.codes] += rng.negative_binomial(5, 0.1, genes.n_obs)
    var = pd.DataFrame({"target": guide.categories.str.split("_").str[0]}, guide.categories)
    return AnnData(sparse.csr_matrix(umis), genes.obs[[]], var)


def create_writer(name: str = "screen.h5ad", transform: Callable = lambda x: x) -> Writer:
    def write(genes: AnnData) -> dict:
        save_dataset(AnnData(transform(genes.X), genes.obs, genes.var), Path(name))
        return {"data": {"expression": name}}

    return write


def write_gzipped(genes: AnnData) -> dict:
    genes.write_h5ad("screen.h5ad", compression="gzip")
    return {}


def write_mudata(genes: AnnData) -> dict:
    save_dataset({"gene": genes, "guide": simulate_guide_umis(genes)}, Path("screen.h5mu"))
    perturbations = {"guides": "mod/guide", "control": "control", "moi": "low"}
    return {"data": {"expression": "screen.h5mu"}, "perturbations": perturbations}


def create_cell_table_writer(name: str, write_counts: Callable[[AnnData, AnnData, Path], object]) -> Writer:
    def write(genes: AnnData) -> dict:
        write_counts(genes, simulate_guide_umis(genes), Path(name))
        genes.obs.to_csv("cells.csv", index_label="barcode")
        return {"data": {"expression": name, "cell_table": "cells.csv"}}

    return write


def write_csv_counts(genes: AnnData, guides: AnnData, path: Path) -> None:
    genes.to_df().to_csv(path)


def write_sample_table(genes: AnnData) -> dict:
    exposures = pd.get_dummies(genes.obs["target"], drop_first=True, dtype=int)
    pd.concat([genes.obs, exposures, np.log1p(genes.to_df()).round(3)], axis=1).to_csv("table.csv", index=False)
    return {"data": {"table": "table.csv"}, "perturbations": None, "exposures": ["T*"], "responses": ["G*"]}


def write_high_moi(genes: AnnData) -> dict:
    """The same effects, with each target in as many cells again."""
    carries = pd.get_dummies(genes.obs["target"], drop_first=True)
    matrix = sparse.csr_matrix(carries.to_numpy() | np.roll(carries, 1, axis=0), dtype=np.int8)
    names = {"names": carries.columns.to_numpy(str)}
    save_dataset(AnnData(genes.X, genes.obs, genes.var, names, obsm={"targets": matrix}), Path("screen.h5ad"))
    return {"perturbations": {"matrix": "obsm/targets", "names": "uns/names"}}


def write_doses(genes: AnnData) -> dict:
    dose = np.random.default_rng(3).uniform(0.5, 2, genes.n_obs) * (genes.obs["target"] != "control")
    save_dataset(AnnData(genes.X, genes.obs.assign(dose=dose), genes.var), Path("screen.h5ad"))
    return {"perturbations": {"column": "target", "control": "control", "dose": "dose"}}


@dataclass(frozen=True)
class Case:
    name: str
    config: dict = field(default_factory=dict)
    shape: dict = field(default_factory=dict)
    write: Writer = field(default_factory=create_writer)
    command: str = "run config.yaml"
    setup_commands: tuple[str, ...] = ()
    """Commands that are run first, and not timed."""
    limits: dict = field(default_factory=dict)
    """Upper limits on the shape, for cases that are too slow on the whole screen."""
    in_memory: bool = False


def build_method_case(name: str, limits: dict, resampling: str = "adaptive", **options: str) -> Case:
    title = ", ".join([name, *options.values(), *{resampling} - {"adaptive"}])
    config = {"test": {"method": name, **options}, "resampling": {"method": resampling}}
    return Case(f"method: {title}", config, limits=limits)


def build_family_case(name: str, transform: Callable = lambda x: x) -> Case:
    return Case(f"family: {name}", {"test": {"family": name}}, write=create_writer(transform=transform))


MEDIUM_LIMITS = {"targets": 20, "genes": 20}
SMALL_LIMITS = {"targets": 4, "genes": 5}
WITH_GUIDES = {"perturbations": {"column": "target", "guide_column": "guide", "control": "control"}}
SHARDS = ("run config.yaml --shard 1/2", "run config.yaml --shard 2/2")
CASES = (
    Case("command: run"),
    Case("command: --help", command="--help"),
    Case("command: demo", command="demo"),
    Case("command: init", command="init screen.h5ad --force"),
    Case("command: check", command="check config.yaml"),
    Case("command: run --shard 1/2", command=SHARDS[0]),
    Case("command: merge", command="merge config.yaml", setup_commands=SHARDS),
    Case("command: calibrate", WITH_GUIDES, command="calibrate config.yaml"),
    Case("command: power", command="power config.yaml"),
    Case("command: assign", write=write_mudata, command="assign config.yaml"),
    Case("command: report", command="report results", setup_commands=("run config.yaml --set report=false",)),
    build_method_case("score", {"genes": 20}, "fixed"),
    build_method_case("score", {}, "asymptotic"),
    build_method_case("score", {"targets": 10, "genes": 10}, "sign_flip"),
    build_method_case("score", SMALL_LIMITS, "standardized_sign_flip"),
    build_method_case("score", SMALL_LIMITS, "dcrt"),
    build_method_case("score", {}, studentize="information"),
    build_method_case("score", MEDIUM_LIMITS, null_fit="pair"),
    build_method_case("gcm", MEDIUM_LIMITS),
    build_method_case("gcm", MEDIUM_LIMITS, learner="kernel_ridge"),
    build_method_case("gcm", SMALL_LIMITS, learner="lasso"),
    build_method_case("gcm", {"targets": 2, "genes": 1}, "asymptotic", learner="random_forest"),
    build_method_case("pcm", SMALL_LIMITS),
    build_method_case("improvement", MEDIUM_LIMITS),
    build_family_case("poisson"),
    build_family_case("gaussian", lambda x: x.log1p()),
    build_family_case("binomial", lambda x: (x > 0).astype(np.int8)),
    build_family_case("gamma", lambda x: x.toarray() + np.float32(0.5)),
    Case("format: .h5ad, CSC", write=create_writer(transform=sparse.csc_matrix)),
    Case("format: .h5ad, dense", write=create_writer(transform=lambda x: x.astype(np.float32).toarray())),
    Case("format: .h5ad, gzip", write=write_gzipped),
    Case("format: .zarr", write=create_writer("screen.zarr")),
    Case("format: .zarr, dense", write=create_writer("screen.zarr", lambda x: x.toarray())),
    Case("format: .h5mu, guide UMIs", write=write_mudata),
    Case("format: Cell Ranger .h5", write=create_cell_table_writer("matrix.h5", save_cell_ranger_h5)),
    Case("format: Cell Ranger directory", write=create_cell_table_writer("matrix", save_matrix_directory)),
    Case("format: CSV counts", write=create_cell_table_writer("counts.csv", write_csv_counts)),
    Case("format: CSV table of samples", write=write_sample_table, limits={"genes": 40}),
    Case("format: AnnData in memory", in_memory=True),
    Case("format: Parquet output", {"format": "parquet"}),
    Case("design: high MOI", write=write_high_moi),
    Case("design: doses", write=write_doses, limits={"genes": 50}),
    Case("design: each batch apart", {"by": ["batch"], "covariates": ["log(n_umis)"]}, limits={"genes": 20}),
    Case("shape: 1 covariate", shape={"batches": 1, "numeric_covariates": 1}),
    Case("shape: 10 covariates", shape={"numeric_covariates": 9}),
    Case("shape: 50 covariates", shape={"numeric_covariates": 49}, limits={"genes": 20}),
    Case("shape: 20 cells a target", shape={"cells_per_target": 20}),
    Case("shape: 2,000 cells a target", shape={"cells_per_target": 2_000}, limits={"targets": 10, "genes": 50}),
    Case("shape: 20,000 cells a target", shape={"cells_per_target": 20_000}, limits={"targets": 3, "genes": 25}),
    Case("shape: 98% zeros", shape={"means": (0.005, 0.05)}),
    Case("shape: few zeros", shape={"means": (20, 500)}),
    Case("shape: no effects", shape={"real": 0}),
    Case("shape: 30% effects", shape={"real": 0.3}),
)


@dataclass(frozen=True)
class Benchmark:
    sizes: tuple[str, ...]
    shell_sizes: tuple[str, ...] | None
    clock: str
    jobs: int | None

    def time_command(self, command: str) -> float:
        words = command.split()
        flags = ["--jobs", self.jobs] if self.jobs and words[0] not in ("init", "report") else []
        usage = (
            measurement.run_command(*measurement.PERMSCREEN, *words)
            if command == "--help"
            else measurement.run_permscreen(*words, *flags)
        )
        return getattr(usage, self.clock)

    def time_case(self, case: Case, shape: Shape, size: str) -> tuple[float | None, float | None]:
        """Return the times from the shell and from Python, in the current working directory."""
        config = shape.config | case.write(simulate_screen(shape)) | case.config
        shell = None
        python = None
        Path("config.yaml").write_text(yaml.safe_dump(config))
        if case.command == Case.command:

            def run_python() -> object:
                return permscreen.run(
                    config | {"report": False}, simulate_screen(shape) if case.in_memory else None, jobs=self.jobs
                )

            if size == self.sizes[0]:
                run_python()  # Compiles and loads the kernels of this case.
            python = getattr(measurement.measure_call(run_python)[0], self.clock)
        default_sizes = SIZES if case.name.startswith("command") else ["large"]
        if size in (default_sizes if self.shell_sizes is None else self.shell_sizes) and not case.in_memory:
            for command in case.setup_commands:
                self.time_command(command)
            shell = self.time_command(case.command)
        return shell, python

    def generate_row(self, case: Case) -> Iterator[str]:
        yield case.name
        for size in self.sizes:
            shape = replace(SIZES[size], **case.shape)
            shape = replace(shape, **{key: min(limits, getattr(shape, key)) for key, limits in case.limits.items()})
            with TemporaryDirectory() as directory, chdir(directory):
                shell, python = self.time_case(case, shape, size)
            yield f"{shape.pairs:,}"
            yield from ("" if seconds is None else f"{seconds:.2f}" for seconds in (shell, python))
        yield "" if python is None else f"{1e3 * python / shape.pairs:.2f}"


@click.command(help=__doc__)
@click.argument("names", metavar="[ROW]...", nargs=-1)
@click.option("--cpu", is_flag=True, help="CPU time, for a busy machine. Add --jobs 1, or Python's omits workers.")
@click.option("--jobs", type=int)
@click.option("--shell", type=click.Choice([*SIZES, "both", "none"]), help="Screens to time as processes.")
@click.option("--size", type=click.Choice(list(SIZES)), help="Time this screen only.")
def main(names: tuple[str, ...], cpu: bool, jobs: int | None, shell: str | None, size: str | None) -> None:
    cases = [case for case in CASES if not names or any(name in case.name for name in names)]
    if not cases:
        raise click.UsageError(f"No row has such a name. They are: {'; '.join(case.name for case in CASES)}.")
    warnings.simplefilter("ignore")
    shell_sizes = None if shell is None else tuple(size_name for size_name in SIZES if shell in (size_name, "both"))
    benchmark = Benchmark((size,) if size else tuple(SIZES), shell_sizes, "cpu" if cpu else "wall", jobs)
    header = [
        name for size_name in benchmark.sizes for name in (f"{size_name.title()}: pairs", "Shell (s)", "Python (s)")
    ]
    measurement.print_table(["Case", *header, "ms a pair"], map(benchmark.generate_row, cases))


if __name__ == "__main__":
    main()
