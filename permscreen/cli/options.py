"""The options that commands share."""

import logging
import re
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from permscreen.execution.resources import Resources, parse_size
from permscreen.execution.shard import MAX_SHARDS, Shard

type CommandFunction = Callable[..., None]

DIRECTORY_TYPE = click.Path(file_okay=False, path_type=Path)


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + record.getMessage(), err=True)


def _configure_logging(ctx: click.Context, param: click.Parameter, quiet: bool) -> None:
    """Send the package's log to stderr while the command runs."""
    logger = logging.getLogger("permscreen")
    previous_level = logger.level
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    logger.handlers = [StderrHandler()]
    ctx.call_on_close(logger.handlers.clear)
    ctx.call_on_close(lambda: logger.setLevel(previous_level))


def _parse_shard(text: str) -> Shard:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= MAX_SHARDS:
        raise ValueError(f"{text!r} is not I/N with 1 <= I <= N <= {MAX_SHARDS:,}, such as 3/16.")
    return Shard(int(match[1]), int(match[2]))


quiet_option = click.option(
    "--quiet",
    "-q",
    is_flag=True,
    expose_value=False,
    callback=_configure_logging,
    help="Print only warnings and errors.",
)
jobs_option = click.option(
    "--jobs", "-j", type=click.IntRange(min=1), metavar="N", help="Cores to use.  [default: all that are allowed]"
)
shard_option = click.option(
    "--shard", type=_parse_shard, metavar="I/N", help="Compute only part I of N; `merge` joins the parts."
)
scheduler_option = click.option("--scheduler", metavar="ADDRESS", help="Compute on the workers of this Dask scheduler.")


def destination_options(description: str) -> Callable[[CommandFunction], CommandFunction]:
    """Return a decorator that adds `--to` and `--overwrite`, which a command receives as `destination`, `overwrite`."""
    to_option = click.option(
        "--to", "destination", required=True, type=click.Path(path_type=Path), metavar="FILE", help=description
    )
    overwrite_option = click.option("--overwrite", is_flag=True, help="Replace FILE if it exists.")
    return lambda function: to_option(overwrite_option(function))


def config_options(function: CommandFunction) -> CommandFunction:
    """Add CONFIG and the shared options to a command, which receives `config`, `resources` and its own options."""

    @click.argument("config_path", metavar="CONFIG", type=click.Path(path_type=Path))
    @click.option("--out", "output_directory", type=DIRECTORY_TYPE, metavar="DIR", help="The output directory.")
    @jobs_option
    @click.option(
        "--memory", type=parse_size, metavar="SIZE", help="Memory to use, such as 16GB.  [default: what is allowed]"
    )
    @click.option("--seed", type=int, metavar="S", help="The random seed.")
    @click.option(
        "--set", "overrides", multiple=True, metavar="KEY.PATH=VALUE", help="Change a config key. VALUE is YAML."
    )
    @quiet_option
    @wraps(function)
    def call_with_config(
        config_path: Path,
        output_directory: Path | None,
        jobs: int | None,
        memory: int | None,
        seed: int | None,
        overrides: tuple[str, ...],
        scheduler: str | None = None,
        **command_options: Any,
    ) -> None:
        from permscreen.config import load_config

        config = load_config(config_path, overrides if seed is None else (*overrides, f"seed={seed}"))
        if output_directory is not None:
            config = config.model_copy(update={"output": output_directory.absolute()})
        function(config=config, resources=Resources.from_limits(jobs, memory, scheduler), **command_options)

    return call_with_config
