"""`permscreen merge`."""

from typing import TYPE_CHECKING

import click

from permscreen.cli.options import config_options, scheduler_option
from permscreen.cli.summary import print_summary
from permscreen.execution.resources import Resources

if TYPE_CHECKING:
    from permscreen.config import Config


@click.command("merge")
@config_options
@scheduler_option
def command(config: Config, resources: Resources) -> None:
    """Finish a run from its shards, giving the same tables as one `run`.

    Give it the config, --out, --seed and --set that the shards had.
    """
    from permscreen.execution.context import create_run_context
    from permscreen.pipeline.run import run_analysis

    print_summary(config.output, run_analysis(create_run_context(config, resources), merge=True))
