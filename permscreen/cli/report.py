"""`permscreen report`."""

from pathlib import Path

import click

from permscreen.cli.options import quiet_option
from permscreen.cli.summary import print_lines


@click.command("report")
@click.argument("directory", metavar="OUT", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--calibration",
    "calibration_path",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A table of `permscreen calibrate`.  [default: the one in OUT, if it is of the same analysis]",
)
@quiet_option
def command(directory: Path, calibration_path: Path | None) -> None:
    """Rebuild report.html and its figures from the finished run in OUT."""
    from permscreen.pipeline.publishing import publish_report

    print_lines(f"Wrote {publish_report(directory, calibration_path)}")
