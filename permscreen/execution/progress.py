"""Progress: a bar in a terminal or a notebook, and periodic log lines elsewhere."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock
from time import monotonic

from numba.core.event import Event, Listener, install_listener

from permscreen.execution.interruption import enable_graceful_stop

LOG_INTERVAL_SECONDS = 30
REFRESH_INTERVAL_SECONDS = 0.25
MAX_DISPLAYED_SECONDS = 100
MAX_DISPLAYED_MINUTES = 100

log = logging.getLogger(__name__)


class ExecutionClock(Listener):
    """A monotonic clock that pauses while any thread of this process compiles or loads a kernel."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._compilation_depth = 0
        self._pause_time = 0.0
        self._paused_seconds = 0.0

    def on_start(self, event: Event) -> None:
        with self._lock:
            if not self._compilation_depth:
                self._pause_time = monotonic()
            self._compilation_depth += 1

    def on_end(self, event: Event) -> None:
        with self._lock:
            if self._compilation_depth == 1:
                self._paused_seconds += monotonic() - self._pause_time
            # A compilation in another thread can start before this listener is installed.
            self._compilation_depth = max(self._compilation_depth - 1, 0)

    def get_time(self) -> float:
        """Return the time in seconds, excluding compilation."""
        with self._lock:
            return (self._pause_time if self._compilation_depth else monotonic()) - self._paused_seconds


@contextmanager
def _start_execution_clock() -> Iterator[Callable[[], float]]:
    clock = ExecutionClock()
    with install_listener("numba:compiler_lock", clock):
        yield clock.get_time


def format_duration(seconds: float) -> str:
    if seconds < MAX_DISPLAYED_SECONDS:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 60 * MAX_DISPLAYED_MINUTES:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:,.1f} h"


@contextmanager
def track_progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each further number of completed pairs, out of `total`."""
    enable_graceful_stop()  # The bar hides the cursor, and must restore it.
    # A notebook shows progress unless the user has set the level of the package's logger above INFO.
    if "ipykernel" in sys.modules and logging.getLogger("permscreen").level <= logging.INFO:
        tracker = _track_in_notebook
    elif log.isEnabledFor(logging.INFO) and sys.stderr.isatty():
        tracker = _track_in_terminal
    else:
        tracker = _track_in_log
    with tracker(title, total) as advance_progress:
        yield advance_progress


@contextmanager
def _track_in_terminal(title: str, total: int) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with (
        _start_execution_clock() as get_time,
        Progress(
            console=console, transient=True, refresh_per_second=1 / REFRESH_INTERVAL_SECONDS, get_time=get_time
        ) as bar,
    ):
        task_id = bar.add_task(f"{title}: {total:,} pairs", total=total)
        yield lambda pair_count: bar.advance(task_id, pair_count)


@contextmanager
def _track_in_notebook(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Overwrite one line with carriage returns, which every Jupyter front end renders without widgets."""
    completed_count = 0
    refresh_time = monotonic()
    line = ""

    def advance_progress(pair_count: int) -> None:
        nonlocal completed_count, refresh_time, line
        completed_count += pair_count
        if monotonic() - refresh_time >= REFRESH_INTERVAL_SECONDS:
            refresh_time = monotonic()
            line = f"{title}: {completed_count:,} of {total:,} pairs"
            print(f"\r{line}", end="", flush=True)

    try:
        yield advance_progress
    finally:
        if line:
            print(f"\r{' ' * len(line)}\r", end="", flush=True)


@contextmanager
def _track_in_log(title: str, total: int) -> Iterator[Callable[[int], None]]:
    completed_count = 0
    first_count = 0
    start_time = 0.0
    log_time = 0.0

    def advance_progress(pair_count: int) -> None:
        nonlocal completed_count, first_count, start_time, log_time
        completed_count += pair_count
        now = get_time()
        if not first_count:  # The rate excludes the first task, which includes the startup of worker processes.
            first_count = completed_count
            start_time = now
            log_time = now
        elif now - log_time >= LOG_INTERVAL_SECONDS:
            log_time = now
            remaining = format_duration(
                (now - start_time) * (total - completed_count) / (completed_count - first_count)
            )
            log.info(f"{title}: {completed_count:,} of {total:,} pairs, about {remaining} left in this round.")

    with _start_execution_clock() as get_time:
        yield advance_progress
