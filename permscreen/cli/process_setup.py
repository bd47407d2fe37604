"""The process-wide settings of the command line. The Python API changes none of them."""

import atexit
import gc
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

import click

from permscreen.execution.interruption import STOP_SIGNALS, claim_stop_signals

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
# Imports create about a million permanent objects, which the default threshold would scan repeatedly.
GC_THRESHOLD = 500_000
# A thread that returns from a kernel waits this long for the GIL. The default of 5 ms leaves its core idle.
SWITCH_INTERVAL_SECONDS = 2e-4


def set_up_process() -> None:
    """Configure threads, signals and garbage collection. Call this before any numerical library is imported."""
    # Batch schedulers set these to the job's cores, so N workers would start N² threads.
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "__all__"  # Plugin discovery opens every installed package.
    claim_stop_signals()
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)


def exit_immediately(error: click.ClickException) -> NoReturn:
    """Print `error` and exit without finalizing the interpreter, while other threads can still be inside kernels."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    with suppress(OSError):
        error.show()
        sys.stdout.flush()
    os._exit(error.exit_code)
