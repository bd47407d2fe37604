"""The time and memory of a command or a function call, and Markdown tables."""

import os
import resource
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from threading import Event, Thread
from typing import NamedTuple

import click
import psutil

PERMSCREEN = (sys.executable, "-m", "permscreen")
SAMPLING_INTERVAL_SECONDS = 0.1


class Usage(NamedTuple):
    wall: float
    cpu: float
    peak: float = 0
    """Resident bytes, over all processes. Pages that they share count once for each."""
    stdout: str = ""

    def __str__(self) -> str:
        return f"{self.wall:.1f} s, {self.cpu:.1f} s of CPU, {self.peak / 1e9:.2f} GB"


def run_command(*command: object, env: Mapping[str, str] | None = None, cwd: Path | None = None) -> Usage:
    """Run a command, which must succeed. `env` adds to this process's variables."""
    arguments = [str(word) for word in command]
    exit_event = Event()
    memory_samples = [0]
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", **(env or {})}  # an installed package has its bytecode
    with TemporaryFile("w+") as stdout:
        start_time = time.perf_counter()
        with subprocess.Popen(arguments, stdout=stdout, cwd=cwd, env=env) as process:
            Thread(
                target=_sample_memory, args=(psutil.Process(process.pid), exit_event, memory_samples), daemon=True
            ).start()
            _, status, usage = os.wait4(process.pid, 0)
            wall = time.perf_counter() - start_time
            exit_event.set()
        if status:
            raise click.ClickException(
                f"{shlex.join(arguments)} ended with status {os.waitstatus_to_exitcode(status)}."
            )
        # ru_maxrss is exact, but it covers one process and starts at the parent's value.
        system_peak = (
            usage.ru_maxrss * 1024 if usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss else 0
        )
        stdout.seek(0)
        return Usage(wall, usage.ru_utime + usage.ru_stime, max(system_peak, *memory_samples), stdout.read())


def _sample_memory(process: psutil.Process, exit_event: Event, memory_samples: list[int]) -> None:
    while not exit_event.wait(SAMPLING_INTERVAL_SECONDS):
        with suppress(psutil.Error):
            memory_samples.append(sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))


def run_permscreen(*arguments: object, env: Mapping[str, str] | None = None) -> Usage:
    """Run `permscreen ARGUMENTS --quiet` as a process of its own."""
    return run_command(*PERMSCREEN, *arguments, "--quiet", env=env)


def measure_call[T](function: Callable[[], T]) -> tuple[Usage, T]:
    """Return the wall and CPU time of a call in this process, and its result."""
    wall = time.perf_counter()
    cpu = time.process_time()
    result = function()
    return Usage(time.perf_counter() - wall, time.process_time() - cpu), result


def print_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Print a Markdown table, each row as soon as `rows` yields it."""

    def print_row(cells: Iterable[object]) -> None:
        print("|", " | ".join(str(cell).replace("|", r"\|") for cell in cells), "|", flush=True)

    print_row(header := list(header))
    print_row(["---"] * len(header))
    for row in rows:
        print_row(row)
    print()
