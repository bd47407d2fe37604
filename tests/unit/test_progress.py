"""The estimate of the remaining time excludes kernel compilation."""

import logging

import numba
from numba.core.compiler_lock import global_compiler_lock

from permscreen.execution import progress


def test_remaining_time_excludes_compilation(monkeypatch, caplog):
    current_time = 0
    monkeypatch.setattr(progress, "monotonic", lambda: current_time)
    monkeypatch.setattr(progress, "enable_graceful_stop", lambda: None)
    monkeypatch.setattr(progress.log, "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, progress.log.name), progress.track_progress("Testing", 50) as advance_progress:
        advance_progress(10)
        with global_compiler_lock, global_compiler_lock:
            current_time += 600
        advance_progress(10)
        assert not caplog.messages
        current_time += 40
        advance_progress(10)
    assert caplog.messages[-1] == "Testing: 30 of 50 pairs, about 40 s left in this round."


def test_clock_pauses_during_numba_compilation():
    with progress._start_execution_clock() as get_time:
        start_offset = progress.monotonic() - get_time()
        kernel = numba.njit(lambda value: value + 1)
        kernel(1)
        paused_seconds = progress.monotonic() - get_time() - start_offset
    assert paused_seconds > kernel.get_metadata(kernel.signatures[0])["timers"]["compiler_lock"] / 2
