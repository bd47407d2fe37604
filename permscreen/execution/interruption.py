"""Stopping safely on SIGINT and SIGTERM.

A Python signal handler runs only between bytecodes, so it cannot stop a read that hangs inside HDF5. The command
line therefore keeps the default disposition, which ends the process at once, until there is state to save.

A handler that raises must not do so while numba converts a kernel's result: that code calls back into Python to
look up and construct named tuples, and dereferences the null pointer that an exception returns.
"""

import _thread
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
REDELIVERY_SECONDS = 0.002
NUMBA_UNPICKLING_MODULE = "numba.core.serialize"
NAMED_TUPLE_MODULE_PREFIX = "namedtuple_"


class Terminated(BaseException):
    """SIGTERM arrived, as a batch scheduler sends it at a time limit."""


@dataclass
class _SignalState:
    claimed_signals: list[int] = field(default_factory=list)
    is_deferring: bool = False


_state = _SignalState()


def claim_stop_signals() -> None:
    """Let the stop signals end this process at once, until `enable_graceful_stop`. For the command line only."""
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
            _state.claimed_signals.append(number)
    sys.unraisablehook = _redeliver_lost_signal
    if os.getpid() == 1:  # The first process of a container ignores signals that have the default disposition.
        enable_graceful_stop()


def enable_graceful_stop() -> None:
    """From now on, turn claimed signals into exceptions, so that checkpoints are saved and files cleaned up."""
    while _state.claimed_signals and _is_main_thread():
        signal.signal(_state.claimed_signals.pop(), _handle_stop_signal)


@contextmanager
def guard_keyboard_interrupt() -> Iterator[None]:
    """Replace Python's default SIGINT handler by the safe one during the block. For the Python API."""
    if not _is_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, _handle_stop_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def defer_stop_signals() -> Iterator[None]:
    """Postpone the exception of a stop signal until after the block, which must be short."""
    if not _is_main_thread():
        yield
        return
    was_deferring = _state.is_deferring
    _state.is_deferring = True
    try:
        yield
    finally:
        _state.is_deferring = was_deferring


def _handle_stop_signal(number: int, frame: FrameType | None) -> None:
    if _state.is_deferring or _is_numba_callback(frame):
        _redeliver_signal(number)
    elif number == signal.SIGTERM:
        raise Terminated
    else:
        raise KeyboardInterrupt


def _is_numba_callback(frame: FrameType | None) -> bool:
    while frame is not None:
        module_name = str(frame.f_globals.get("__name__"))
        if module_name == NUMBA_UNPICKLING_MODULE or module_name.startswith(NAMED_TUPLE_MODULE_PREFIX):
            return True
        frame = frame.f_back
    return False


def _redeliver_signal(number: int) -> None:
    """Send the signal again shortly. A low-level thread takes no lock that the interrupted code could hold."""

    def send_signal() -> None:
        threading.Event().wait(REDELIVERY_SECONDS)
        signal.pthread_kill(threading.main_thread().ident or 0, number)

    _thread.start_new_thread(send_signal, ())


def _redeliver_lost_signal(unraisable: Any) -> None:
    """Python discards an exception that is raised inside `__del__` or a callback, so the command would continue."""
    if unraisable.exc_type is Terminated:
        _redeliver_signal(signal.SIGTERM)
    elif unraisable.exc_type is KeyboardInterrupt:
        _redeliver_signal(signal.SIGINT)
    else:
        sys.__unraisablehook__(unraisable)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
