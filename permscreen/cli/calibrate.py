"""`permscreen calibrate`."""

import logging
from typing import TYPE_CHECKING

import click

from permscreen.cli.options import config_options, scheduler_option, shard_option
from permscreen.cli.summary import is_quiet, print_files, print_lines
from permscreen.execution.resources import Resources
from permscreen.execution.shard import Shard

if TYPE_CHECKING:
    from permscreen.config import Config

log = logging.getLogger(__name__)


@click.command("calibrate")
@config_options
@shard_option
@click.option("--merge", is_flag=True, help="Finish from the shards that `calibrate --shard` wrote.")
@scheduler_option
def command(config: Config, resources: Resources, shard: Shard | None, merge: bool) -> None:
    """Run the analysis on negative-control pairs, and say whether they stay null.

    The exit status is 0 whatever the verdict, which calibrate.json holds too.
    """
    if shard and merge:
        raise click.UsageError("--shard does one part and --merge joins them all. Give only one.")

    from permscreen.execution.context import create_run_context
    from permscreen.pipeline.calibrate import run_calibration
    from permscreen.pipeline.run import run_shard

    context = create_run_context(config, resources, negative_controls=True)
    if shard:
        log.info("Wrote %s", run_shard(context, shard))
        return
    record = run_calibration(context, merge=merge).record
    headline, *details = record["verdict"]["sentences"]
    if record["verdict"]["outcome"] != "pass" and is_quiet():
        log.warning("%s", headline)
    print_lines("", headline, *(f"  {line}" for line in details))
    print_files(config.output, record)
