"""Rebuilding a run's report after `calibrate`, `power` or `assign` has added to its directory."""

import logging
from collections.abc import Callable

from permscreen.errors import InputError
from permscreen.execution.context import CommandContext
from permscreen.pipeline.publishing import publish_report
from permscreen.results.records import Record, find_record

log = logging.getLogger(__name__)


def update_report(context: CommandContext, is_related: Callable[[Record], bool]) -> None:
    """Rebuild the report of a finished run in the output directory, if `is_related` is true of the run's record."""
    if not (context.writes_files and context.config.report):
        return
    run_record = find_record(context.output_directory, "run")
    if run_record and is_related(run_record):
        try:
            publish_report(context.output_directory)
        except InputError as error:
            log.warning(f"report.html was not updated. {error}")
