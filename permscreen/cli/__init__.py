"""The command line. Each command is a module that parses, calls and prints, and imports nothing heavy until it runs."""

import errno
from importlib import import_module
from typing import Any

import click

from permscreen.cli.process_setup import exit_immediately, set_up_process
from permscreen.errors import InputError
from permscreen.execution.interruption import Terminated

# Each is `command` in the module of its name.
COMMANDS = {
    "demo": "Simulate a small screen and analyse it.",
    "init": "Look at a data file and write a config for it.",
    "check": "Validate a config, and print the design, time and memory.",
    "run": "Test which perturbations change which genes.",
    "merge": "Finish a run from its shards.",
    "calibrate": "Run the same analysis on negative controls.",
    "power": "Estimate each pair's probability of detecting a fold change.",
    "assign": "Call guides from their UMI counts.",
    "report": "Rebuild report.html from a finished run.",
    "plot": "Plot one target's volcano, or one pair's expression by guide.",
    "export": "Write a finished run as an AnnData or a workbook.",
    "workflow": "Write a Snakemake workflow for a batch of screens.",
}
RESUME_ADVICE = "The same command resumes from its last checkpoint."
DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class InputErrorExit(click.ClickException):
    exit_code = 2


class CommandGroup(click.Group):
    """Loads commands on demand, and converts errors to messages and exit statuses."""

    is_entry_point = False

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return import_module(f"{__name__}.{name}").command if name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command. The exit status is 2 for invalid input, and 1 for any other failure."""
        try:
            return super().invoke(ctx)
        except InputError as error:
            raise InputErrorExit(str(error)) from error
        except (Terminated, KeyboardInterrupt) as error:
            cause = "SIGTERM" if isinstance(error, Terminated) else "Ctrl-C"
            stop_error = click.ClickException(f"Stopped by {cause}. {RESUME_ADVICE}")
            if self.is_entry_point:
                exit_immediately(stop_error)
            raise stop_error from None
        except MemoryError as error:
            raise click.ClickException(f"Out of memory. Lower --memory or --jobs. {RESUME_ADVICE}") from error
        except BrokenPipeError:
            raise  # click exits silently.
        except OSError as error:
            message = str(error)
            if error.errno in DISK_FULL_ERRORS:
                message += f". Free some disk space, in the output directory or in TMPDIR. {RESUME_ADVICE}"
            raise click.ClickException(message) from error

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The entry point. A program that embeds the commands calls `main.main`, and keeps its process settings."""
        set_up_process()
        self.is_entry_point = True
        return self.main(*args, **kwargs)


@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="permscreen")
def main() -> None:
    """Which perturbations change which genes: fast, calibrated permutation tests.

    Start with `permscreen demo`, or with `permscreen init DATA` on a screen of your own.
    """
