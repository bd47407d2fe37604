"""`permscreen init`."""

import logging
import shlex
from pathlib import Path

import click

from permscreen.cli.options import quiet_option
from permscreen.errors import InputError

FILE_PATH = click.Path(dir_okay=False, path_type=Path)
CONFIG_SUFFIXES = (".yaml", ".yml")
logger = logging.getLogger(__name__)


@click.command("init")
@click.argument("data_paths", metavar="DATA...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--out",
    "config_path",
    type=FILE_PATH,
    default="config.yaml",
    show_default=True,
    metavar="CONFIG",
    help="The file to write.",
)
@click.option("--cell-table", type=FILE_PATH, help="More columns for the cells, by barcode.")
@click.option("--calls", type=FILE_PATH, help="A table of cells and their guides.")
@click.option("--guide-table", type=FILE_PATH, help="A table of guides and their targets.")
@click.option(
    "--set", "overrides", multiple=True, metavar="KEY.PATH=VALUE", help="Set a config key in place of inferring it."
)
@click.option("--force", is_flag=True, help="Replace CONFIG if it exists.")
@quiet_option
def command(
    data_paths: tuple[Path, ...], config_path: Path, overrides: tuple[str, ...], force: bool, **tables: Path | None
) -> None:
    """Infer a commented config from DATA.

    DATA is an .h5ad, .h5mu or .zarr, Cell Ranger output, counts as CSV, or a table with a row for each sample.
    Several are taken as lanes of one screen.
    """
    if config_path.exists() and config_path.suffix.lower() not in CONFIG_SUFFIXES:
        raise InputError(f"--out: {config_path} exists, and may be data. Name a config, such as config.yaml.")
    if config_path.exists() and not force:
        raise InputError(f"{config_path} exists. Name another file with --out, or replace it with --force.")
    from permscreen.pipeline.init import write_config

    try:
        template = write_config(data_paths, {key: path for key, path in tables.items() if path}, config_path, overrides)
    except InputError as error:
        if "set `" not in str(error).lower():
            raise
        raise InputError(f"{error}\nTo set a key, repeat this command with --set KEY=VALUE.") from None
    for warning in template.warnings:
        logger.warning("%s", warning)
    logger.info("Wrote %s. Review it, then run: permscreen check %s", config_path, shlex.quote(str(config_path)))
