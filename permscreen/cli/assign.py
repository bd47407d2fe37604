"""`permscreen assign`."""

import logging
from typing import TYPE_CHECKING

import click

from permscreen.cli.options import config_options
from permscreen.execution.resources import Resources

if TYPE_CHECKING:
    from permscreen.config import Config

log = logging.getLogger(__name__)
SUMMARY_TEMPLATE = (
    "Called {calls:,} guides in {cells:,} cells: {cells_with_one_guide:,} have one, {cells_with_several_guides:,} "
    "several and {cells_with_no_guide:,} none. {guides_with_no_cells:,} of {guides:,} guides have no cells."
)


@click.command("assign")
@config_options
def command(config: Config, resources: Resources) -> None:
    """Call guides from the UMI counts in perturbations.guides, and write assignments.tsv."""
    from permscreen.pipeline.assign import run_assignment

    record = run_assignment(config, resources).record
    for line in (*record["notes"], SUMMARY_TEMPLATE.format(**record["counts"])):
        log.info("%s", line)
    log.info("Wrote %s", config.output / f"assignments.{config.format}")
