"""Running tasks on a Dask cluster. This module is imported only for `--scheduler`."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

from permscreen.errors import InputError

WORKER_TIMEOUT_SECONDS = 3600
# Each task carries its responses, so only this many for each thread are submitted ahead.
PENDING_TASKS_PER_THREAD = 2

type DelayedCall = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class DaskBackend:
    """Submits `joblib.delayed` calls through a `distributed.Client`."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def count_threads(self) -> int:
        """Return the number of worker threads, after waiting for the first worker."""
        if not (thread_count := sum(self._client.nthreads().values())):
            # A pending task makes an adaptive cluster start a worker.
            self._get_result(self._client.submit(int, pure=False), WORKER_TIMEOUT_SECONDS)
            thread_count = sum(self._client.nthreads().values())
        return max(thread_count, 1)

    def iter_results(self, calls: Iterable[DelayedCall]) -> Generator[Any]:
        """Yield the results of `calls` in the order of completion. An exception of a task is raised unchanged."""
        from distributed import as_completed

        futures = (self._submit_call(call) for call in calls)
        pending = as_completed(islice(futures, PENDING_TASKS_PER_THREAD * self.count_threads()), self._client.loop)
        for future in pending:
            result = self._get_result(future)
            pending.update(islice(futures, 1))
            yield result

    def _submit_call(self, call: DelayedCall) -> Any:
        # Inside a partial, the arguments are opaque to Dask, which would otherwise traverse or scatter them.
        function, args, kwargs = call
        return self._client.submit(partial(function, *args, **kwargs), pure=False)

    @staticmethod
    def _get_result(future: Any, timeout_seconds: float | None = None) -> Any:
        from distributed import KilledWorker

        try:
            return future.result(timeout_seconds)
        except (KilledWorker, CancelledError, TimeoutError) as error:
            raise ConnectionError(
                f"The Dask cluster failed: {error!r}. The same command resumes from its last checkpoint."
            ) from error


@contextmanager
def connect_to_scheduler(address: str) -> Iterator[DaskBackend]:
    """Yield a backend for the scheduler at `address`. Closing it cancels the tasks that are still pending."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask. Install permscreen with its `dask` extra.") from None
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"--scheduler: no Dask scheduler responds at {address!r} ({error}).") from error
    with client:
        yield DaskBackend(client)
