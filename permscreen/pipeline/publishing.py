"""Running an operation under its lock, and publishing its result. Operations themselves write no output."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter

import pandas as pd

from permscreen.errors import InputError
from permscreen.execution.backends import map_in_threads
from permscreen.execution.context import CommandContext, RunContext
from permscreen.execution.locking import lock_job, lock_output
from permscreen.io.writers import write_table
from permscreen.report import FIGURE_NAMES, write_report
from permscreen.results.columns import apply_schema
from permscreen.results.ownership import REPORT_PAGE, find_owned_files, validate_destinations
from permscreen.results.publishing import list_files, stage_files
from permscreen.results.records import Record, get_elapsed_seconds, read_record, write_record
from permscreen.results.schema import TABLES
from permscreen.results.summary_tables import list_omitted_summary_tables

REPORT_FILES = (REPORT_PAGE, *(f"figures/{name}.svg" for name in FIGURE_NAMES))


@dataclass(frozen=True)
class CommandResult:
    """The output of an operation: its tables, by their names in the schema, and its record."""

    tables: dict[str, pd.DataFrame]
    record: Record


def execute_command[Context: CommandContext](
    context: Context, compute_result: Callable[[Context], CommandResult]
) -> CommandResult:
    """Return `compute_result(context)` with the schema's types, and publish it if the context writes files.

    A file of the user that the command would overwrite raises InputError before `compute_result` is called.
    """

    def compute_typed_result() -> CommandResult:
        context.start_fingerprint()
        result = compute_result(context)
        tables = {name: apply_schema(table, name) for name, table in result.tables.items()}
        return CommandResult(tables, result.record)

    if not context.writes_files:
        return compute_typed_result()
    with lock_job(context):
        validate_output_directory(context)
        return _publish_result(context, compute_typed_result())


def validate_output_directory(context: CommandContext) -> None:
    """Raise InputError if the command could overwrite or delete an input, or a file that it does not own."""
    config = context.config
    tables = [table for table in TABLES.values() if table.command == context.command and table.is_requested(config)]
    if context.command == "run" and isinstance(context, RunContext):
        omitted_names = list_omitted_summary_tables(context.plan)
        tables = [table for table in tables if table.name not in omitted_names]
    names = [f"{context.command}.json", *(f"{table.name}.{config.format}" for table in tables)]
    if _has_report(context):
        names += REPORT_FILES
    owned_names = find_owned_files(context.output_directory, context.command)
    validate_destinations(context.output_directory, names, owned_names, context.input_paths)


def publish_report(directory: Path, calibration_path: Path | None = None) -> Path:
    """Rebuild the report of the finished run in `directory`, and return the path of its page."""
    from jinja2 import UndefinedError

    read_record(directory / "run.json")  # Fail before the lock creates a work directory.
    with lock_output(directory, "run", "run"):
        record = read_record(directory / "run.json")
        validate_destinations(directory, REPORT_FILES, find_owned_files(directory, "run"))
        with stage_files(directory, "run", is_superseded=_is_report_file) as staging_directory:
            try:
                write_report(directory, record, calibration_path, destination=staging_directory)
            except (KeyError, TypeError, UndefinedError) as error:  # `config` and `design` are not validated in full.
                raise InputError(
                    f"{directory / 'run.json'} or calibrate.json lacks a value that the report needs ({error!r}). "
                    "If it was edited, restore it, or repeat its command."
                ) from error
    return directory / REPORT_PAGE


def _is_report_file(name: str) -> bool:
    return name == REPORT_PAGE or name.startswith("figures/")


def _has_report(context: CommandContext) -> bool:
    return context.command == "run" and context.config.report


def _publish_result(context: CommandContext, result: CommandResult) -> CommandResult:
    """Replace the command's previous files, and return `result` with the record as it was written."""
    start_time = perf_counter()
    directory = context.output_directory
    map_function = partial(map_in_threads, jobs=context.resources.jobs)
    record = result.record.copy()
    record["row_counts"] = {name: len(table) for name, table in result.tables.items()}
    with stage_files(directory, context.command, context.input_paths) as staging_directory:
        for name, table in result.tables.items():
            write_table(table, staging_directory / f"{name}.{context.config.format}", map_function)
        record["files"] = list_files(staging_directory)
        if _has_report(context):
            write_report(directory, record, frames=result.tables, destination=staging_directory)
            record["files"] = list_files(staging_directory)
        timings = {"writing": get_elapsed_seconds(start_time), "total": get_elapsed_seconds(context.start_time)}
        record["timings"] = record["timings"] | timings
        write_record(record, staging_directory)
    return CommandResult(result.tables, record)
