"""`permscreen workflow`."""

import shlex
from pathlib import Path

import click

from permscreen.cli.options import DIRECTORY_TYPE, quiet_option
from permscreen.cli.summary import print_lines


@click.command("workflow")
@click.argument("directory", metavar="[DIR]", type=DIRECTORY_TYPE, default="workflow")
@quiet_option
def command(directory: Path) -> None:
    """Write a Snakemake workflow for a batch of screens to DIR (default: workflow)."""
    from permscreen.pipeline.workflow import write_workflow

    snakefile, batch_config, profile = write_workflow(directory)
    arguments = ["snakemake", "--snakefile", str(snakefile), "--configfile", str(batch_config), "--cores", "all"]
    print_lines(
        f"Wrote {snakefile}, {batch_config} and {profile}.",
        f"List your screens in {batch_config}, then run: {shlex.join(arguments)}",
    )
