"""Where tasks run: in threads, in joblib's worker processes, or on a Dask cluster."""

import os
import secrets
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Lock, Thread
from typing import Any, NamedTuple

import joblib
from threadpoolctl import threadpool_limits

from permscreen.config.settings import Settings
from permscreen.errors import InputError
from permscreen.execution.worker import Task, TaskOutput, Worker
from permscreen.screen.analysis import Analysis, Floats

PARENT_POLL_SECONDS = 0.5

_worker_lock = Lock()
_cached_workers: dict[Path, Worker] = {}  # In a worker process: the Worker of the most recent run.


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T], jobs: int) -> Iterator[R]:
    """Like `map`, in `jobs` threads that stay at most `jobs + 1` results ahead of the consumer."""
    if jobs == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(jobs) as pool:
        yield from pool.map(function, items, buffersize=jobs + 1)


@contextmanager
def iter_completed(calls: Iterable[Any], jobs: int, backend: Any) -> Iterator[Iterator[Any]]:
    """Yield an iterator over the results of `joblib.delayed` calls, in the order of completion.

    `backend` is "threading", "loky" or a `DaskBackend`. An exception in the block cancels the remaining calls.
    """
    if isinstance(backend, str):
        options = (
            {"initializer": _initialize_worker, "initargs": (Path.cwd(), os.getpid())} if backend == "loky" else {}
        )
        parallel = joblib.Parallel(
            jobs, backend, return_as="generator_unordered", batch_size=1, max_nbytes=None, **options
        )
        results = parallel(calls)
    else:
        results = backend.iter_results(calls)
    try:
        yield results
    except BaseException as error:
        results.throw(error)  # joblib stops its workers and raises the error again. `close` would also warn.


def _initialize_worker(working_directory: Path, parent_pid: int) -> None:
    """Set up a worker process, which exits when its parent does, even by SIGKILL."""
    os.chdir(working_directory)  # joblib reuses processes, and their first directory may no longer exist.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group. The parent handles it.

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(PARENT_POLL_SECONDS)
        os._exit(1)

    Thread(target=exit_with_parent, daemon=True).start()


@contextmanager
def share_analyses(analyses: Sequence[Analysis], directory: Path) -> Iterator[Path]:
    """Yield a file of `analyses` that processes memory-map, so that they share one copy and can join at any time."""
    path = directory / f"{secrets.token_hex(8)}.analyses"
    directory.mkdir(parents=True, exist_ok=True)
    try:
        joblib.dump(analyses, path)
        yield path
    finally:
        path.unlink(missing_ok=True)


class RemoteTask(NamedTuple):
    """A task for another process, with the path from `share_analyses` and the values of its responses."""

    analyses: Path
    settings: Settings
    task: Task
    values: list[Floats]


def run_remote_task(remote_task: RemoteTask) -> TaskOutput:
    """Run a task in a worker process."""
    path = remote_task.analyses
    with _worker_lock:
        if path not in _cached_workers:
            if not path.exists():
                raise InputError(f"A worker cannot access {path.parent}. Put --out on a shared file system.")
            threadpool_limits(1)
            _cached_workers.clear()
            _cached_workers[path] = Worker(joblib.load(path, mmap_mode="c"), remote_task.settings)
        worker = _cached_workers[path]
    return worker.run_task(remote_task.task, iter(remote_task.values))
