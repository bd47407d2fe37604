"""`permscreen run`."""

import logging
from typing import TYPE_CHECKING

import click

from permscreen.cli.options import config_options, scheduler_option, shard_option
from permscreen.cli.summary import print_summary
from permscreen.execution.resources import Resources
from permscreen.execution.shard import Shard

if TYPE_CHECKING:
    from permscreen.config import Config

log = logging.getLogger(__name__)


@click.command("run")
@config_options
@shard_option
@scheduler_option
def command(config: Config, resources: Resources, shard: Shard | None) -> None:
    """Test which perturbations change which genes.

    If a run is interrupted, the same command resumes from its last checkpoint.
    """
    from permscreen.execution.context import create_run_context
    from permscreen.pipeline.run import run_analysis, run_shard

    context = create_run_context(config, resources)
    if shard is None:
        print_summary(config.output, run_analysis(context))
    else:
        log.info("Wrote %s", run_shard(context, shard))
