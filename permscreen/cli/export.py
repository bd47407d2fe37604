"""`permscreen export`."""

from pathlib import Path

import click

from permscreen.cli.options import destination_options, quiet_option
from permscreen.cli.summary import print_lines


@click.command("export")
@click.argument("directory", metavar="OUT", type=click.Path(exists=True, file_okay=False, path_type=Path))
@destination_options("A .h5ad or .xlsx file.")
@quiet_option
def command(directory: Path, destination: Path, overwrite: bool) -> None:
    """Export the finished run in OUT as an AnnData or a workbook.

    A .h5ad file is a targets x responses matrix of fold changes, in which untested pairs are 0. A .xlsx file has the
    hit, target and guide tables, with names typed as text.
    """
    from permscreen.pipeline.export import export

    export(directory, destination, overwrite=overwrite)
    print_lines(f"Wrote {destination}")
