"""Signals stop a command without a crash, and leave no process behind."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

TIMEOUT_SECONDS = 60
KERNEL_SCRIPT = """
import ctypes, signal, time
from typing import NamedTuple
import numba
from permscreen.execution.interruption import guard_keyboard_interrupt

class Fit(NamedTuple):
    value: int

raise_signal = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(("raise", ctypes.CDLL(None)))

@numba.njit
def fit_model(signal_number):
    return Fit(raise_signal(signal_number))

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with guard_keyboard_interrupt():
        fit_model(int(signal.SIGINT))
        time.sleep(20)
except KeyboardInterrupt:
    print("interrupted")
"""
COMMAND_SCRIPT = """
import ctypes, signal, time
from permscreen.cli import main, run
from permscreen.execution.interruption import defer_stop_signals, enable_graceful_stop

class SignalOnDelete:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

def run_command(**options):
{body}

signal.signal(signal.SIGINT, signal.default_int_handler)
run.command.callback = run_command
main(["run", "config.yaml"])
"""
WORKER_SCRIPT = """
import os, time, joblib
from permscreen.execution.backends import iter_completed

with iter_completed([joblib.delayed(os.getpid)(), joblib.delayed(time.sleep)(60)], 2, "loky") as results:
    for pid in results:
        print(pid, flush=True)
"""


def start_script(script):
    return subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def start_command(*lines):
    """Start the command line, with `lines` as the body of `run`."""
    return start_script(COMMAND_SCRIPT.format(body="\n".join(f"    {line}" for line in lines)))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_signal_during_kernel_that_returns_named_tuple_does_not_crash():
    with start_script(KERNEL_SCRIPT) as process:
        assert process.communicate(timeout=TIMEOUT_SECONDS) == ("interrupted\n", "")
    assert process.returncode == 0


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_stops_hung_call_that_holds_gil(signal_number):
    lines = ["print('reading', flush=True)", "lock = ctypes.create_string_buffer(256)"]
    lines += ["ctypes.PyDLL(None).pthread_mutex_lock(lock)"] * 2
    with start_command(*lines) as process:
        process.stdout.readline()
        time.sleep(0.05)
        process.send_signal(signal_number)
        try:
            assert process.wait(TIMEOUT_SECONDS) == -signal_number
        finally:
            process.kill()


def test_sigterm_inside_destructor_stops_command():
    with start_command("enable_graceful_stop()", "SignalOnDelete()", "time.sleep(20)") as process:
        assert process.communicate(timeout=TIMEOUT_SECONDS)[1].startswith("Error: Stopped by SIGTERM")
    assert process.returncode == 1


def test_deferred_signal_stops_command_after_block():
    block = ["    signal.raise_signal(signal.SIGINT)", "    time.sleep(0.02)", "    print('published')"]
    with start_command("enable_graceful_stop()", "with defer_stop_signals():", *block, "time.sleep(20)") as process:
        output, errors = process.communicate(timeout=TIMEOUT_SECONDS)
    assert (process.returncode, output) == (1, "published\n")
    assert errors.startswith("Error: Stopped by Ctrl-C")


def test_workers_exit_after_parent_is_killed():
    with start_script(WORKER_SCRIPT) as process:
        worker_pid = int(process.stdout.readline())
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert worker_pid in {child.pid for child in children}
    deadline = time.monotonic() + 20
    while any(map(is_running, children)) and time.monotonic() < deadline:
        time.sleep(0.05)
    survivors = list(filter(is_running, children))
    for child in survivors:
        child.kill()
    assert survivors == []
