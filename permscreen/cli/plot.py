"""`permscreen plot`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from permscreen.cli.options import config_options, destination_options
from permscreen.cli.summary import print_lines
from permscreen.execution.resources import Resources

if TYPE_CHECKING:
    from permscreen.config import Config


@click.command("plot")
@config_options
@click.option("--target", required=True, metavar="T", help="A target or a guide.")
@click.option("--response", metavar="G", help="A gene, by id or symbol, or another response.")
@destination_options("A .png, .svg or .pdf file.")
def command(
    config: Config, resources: Resources, target: str, response: str | None, destination: Path, overwrite: bool
) -> None:
    """Plot one target's volcano or, with --response, one pair's expression by guide beside the controls.

    The volcano shows the finished run in the output directory. The expression plot reads the data, and needs no run.
    """
    from permscreen.pipeline.plot import write_plot

    write_plot(config, resources, target, response, destination, overwrite=overwrite)
    print_lines(f"Wrote {destination}")
