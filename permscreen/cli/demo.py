"""`permscreen demo`."""

import shlex
from pathlib import Path

import click

from permscreen.cli.options import DIRECTORY_TYPE, jobs_option, quiet_option
from permscreen.cli.summary import print_lines, print_summary
from permscreen.execution.resources import Resources


@click.command("demo")
@click.option(
    "--out",
    "directory",
    type=DIRECTORY_TYPE,
    default="permscreen-demo",
    show_default=True,
    metavar="DIR",
    help="The directory for the data, its config and the results.",
)
@click.option("--seed", type=click.IntRange(min=0), default=0, metavar="S", help="The seed of the simulation.")
@jobs_option
@quiet_option
def command(directory: Path, seed: int, jobs: int | None) -> None:
    """Simulate a small CRISPRi screen, write its config, and run it."""
    from permscreen.config import load_config
    from permscreen.execution.context import create_run_context
    from permscreen.pipeline.demo import write_demo
    from permscreen.pipeline.run import run_analysis

    config_path = write_demo(directory, seed)
    print_lines(
        f"Simulated a screen in {directory}. The first run also compiles the kernels, which takes about a minute."
    )
    config = load_config(config_path)
    print_summary(config.output, run_analysis(create_run_context(config, Resources.from_limits(jobs))))
    print_lines("", f"Next, check the negative controls: permscreen calibrate {shlex.quote(str(config_path))}")
