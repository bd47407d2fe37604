"""What every command starts from: the config, the opened data, the resources and, for most, the plan."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from threading import Thread
from time import perf_counter
from typing import Any

from permscreen.config import Config
from permscreen.design.plan import Plan
from permscreen.design.planner import build_plan
from permscreen.execution.fingerprint import (
    Fingerprint,
    InputDescription,
    compute_config_digest,
    compute_digest,
    compute_memory_digest,
    describe_inputs,
)
from permscreen.execution.resources import Resources
from permscreen.io.dataset import Dataset, open_dataset
from permscreen.screen.methods.registry import validate_settings

WORK_DIRECTORY_NAME = ".permscreen"


@dataclass(frozen=True, eq=False, kw_only=True)
class CommandContext:
    """The inputs of one command.

    Attributes
    ----------
    command
        The name of the lock, the checkpoints and the record.
    config
        The config, with every automatic choice of the design filled in.
    adata
        The AnnData or MuData that Python passed instead of files. Such a command has no checkpoints.
    temporary_directory
        If set, the command writes nothing to the output directory, and keeps its temporary files here.
    start_time
        The value of `perf_counter` when the command started.
    """

    command: str
    config: Config
    dataset: Dataset
    resources: Resources
    input_paths: list[Path]
    start_time: float
    adata: Any = None
    temporary_directory: Path | None = None

    @property
    def writes_files(self) -> bool:
        return self.temporary_directory is None

    @property
    def uses_checkpoints(self) -> bool:
        return self.writes_files and self.adata is None

    @property
    def output_directory(self) -> Path:
        return self.config.output

    @property
    def work_directory(self) -> Path:
        """The directory of locks and checkpoints. No Snakemake rule declares it, so no retry deletes it."""
        return self.temporary_directory or self.output_directory / WORK_DIRECTORY_NAME

    @cached_property
    def _input_descriptions(self) -> Future[dict[str, InputDescription]]:
        return run_in_background(lambda: describe_inputs(self.input_paths, self.work_directory / "digests"))

    def start_fingerprint(self) -> None:
        """Start hashing the input files in another thread."""
        self._input_descriptions.done()

    def describe_inputs(self) -> dict[str, InputDescription]:
        """Return the size and digest of each input file, by path."""
        return self._input_descriptions.result()

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """The digests that must be equal for work to be reused."""
        inputs: list[object] = list(self.describe_inputs().values())
        if self.adata is not None:
            inputs.append(compute_memory_digest(self.adata))
        return {
            "version": version("permscreen"),
            "inputs": compute_digest(inputs),
            "config": compute_config_digest(self.config),
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class RunContext(CommandContext):
    """The inputs of a command that tests pairs, with their plan."""

    plan: Plan

    @property
    def negative_controls(self) -> bool:
        return self.command == "calibrate"

    @cached_property
    def settings(self) -> Config:
        """The config for the tests. Negative controls need no improvement in fit."""
        if not self.negative_controls:
            return self.config
        improvement = self.config.improvement.model_copy(update={"pairs": "none"})
        return self.config.model_copy(update={"improvement": improvement})


def create_run_context(
    config: Config,
    resources: Resources,
    adata: Any = None,
    negative_controls: bool = False,
    *,
    temporary_directory: Path | None = None,
    with_additional_tables: bool = True,
    max_pairs: int | None = None,
) -> RunContext:
    """Open the data and plan the analysis, of the requested pairs or of their negative controls."""
    start_time = perf_counter()
    validate_settings(config)
    dataset = open_dataset(config.data, adata)
    plan = build_plan(
        config, dataset, negative_controls, with_additional_tables=with_additional_tables, max_pairs=max_pairs
    )
    return RunContext(
        command="calibrate" if negative_controls else "run",
        config=plan.config,
        dataset=plan.dataset,
        plan=plan,
        resources=resources,
        input_paths=[*plan.dataset.paths, *plan.input_paths],
        start_time=start_time,
        adata=adata,
        temporary_directory=temporary_directory,
    )


def run_in_background[T](function: Callable[[], T]) -> Future[T]:
    """Call `function` in a daemon thread, which, unlike an executor's, does not delay the exit after an error."""
    future: Future[T] = Future()

    def call_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    Thread(target=call_function, daemon=True).start()
    return future
