"""Loading the responses of a job, and running its tasks in threads, in processes or on a cluster."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from joblib import delayed
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from permscreen.config.settings import Settings
from permscreen.execution.backends import RemoteTask, iter_completed, map_in_threads, run_remote_task, share_analyses
from permscreen.execution.context import RunContext
from permscreen.execution.memory import MemoryBudget, allocate_memory_budget
from permscreen.execution.partition import find_span_bounds, select_shard_pairs, split_into_tasks
from permscreen.execution.progress import track_progress
from permscreen.execution.resources import format_size
from permscreen.execution.responses import ResponseLoader
from permscreen.execution.result_store import DensePairTable, PairRows
from permscreen.execution.spill import PairArrayAllocator
from permscreen.execution.worker import Span, Task, TaskOutput, Worker, concatenate_rows
from permscreen.screen.analysis import Analysis, Floats, Ints, Response
from permscreen.screen.methods import create_method
from permscreen.screen.status import Status

# Tasks are small enough to keep all workers busy to the end, and to be checkpointed often.
TASKS_PER_JOB = 24
MIN_TASKS_PER_JOB = 3
MAX_TASK_PAIRS = 100_000
MAX_PYTHON_TASK_PAIRS = 200
"""For a method that holds the GIL, whose pairs are slow."""
MAX_REMOTE_VALUES = 2**22
"""The response values that are sent with one task."""

type ResponseFunction = Callable[[Response, Ints], Mapping[str, NDArray[Any]]]

log = logging.getLogger(__name__)


class RemoteWorkers(NamedTuple):
    backend: Any
    analyses_path: Path


class TaskExecutor:
    """The workers of one job, and the responses that they read. Nothing starts until there is work."""

    def __init__(self, context: RunContext, settings: Settings, pair_count: int, directory: Path | None = None) -> None:
        """Other processes are used only if there is a `directory` to share with them."""
        self.context = context
        self.settings = settings
        self.worker = Worker([subset.analysis for subset in context.plan.subsets], settings)
        self._pair_count = pair_count
        self._directory = directory
        self._responses = ResponseLoader(context.plan, settings)
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        self._exit_stack.enter_context(threadpool_limits(1))
        return self

    def __exit__(self, *error: object) -> None:
        self._responses.release_responses()
        self._exit_stack.close()

    @cached_property
    def holds_gil(self) -> bool:
        pairs = self.context.plan.pairs
        subset_index = int(pairs.subset_index[np.argmax(pairs.status == Status.TESTED)])
        return self.worker.get_estimator(create_method, subset_index).holds_gil

    @cached_property
    def budget(self) -> MemoryBudget:
        resources = self.context.resources
        is_local = self._directory is not None and resources.scheduler is None
        uses_processes = is_local and resources.jobs > 1 and self.holds_gil
        budget = allocate_memory_budget(self.context, self._pair_count, uses_processes=uses_processes)
        available = format_size(resources.memory)
        if budget.required_bytes > resources.memory:
            log.warning(f"This needs about {format_size(budget.required_bytes)}, but has {available} of memory.")
        elif budget.jobs < resources.jobs:
            log.info(f"Using {budget.jobs} of {resources.jobs} jobs, to stay within {available}.")
        return budget

    @cached_property
    def _remote(self) -> RemoteWorkers | None:
        scheduler = self.context.resources.scheduler
        if self._directory is None or not (scheduler or (self.budget.jobs > 1 and self.holds_gil)):
            return None
        backend: Any = "loky"
        if scheduler:
            from permscreen.execution.dask_backend import connect_to_scheduler

            backend = self._exit_stack.enter_context(connect_to_scheduler(scheduler))
        analyses = [subset.analysis for subset in self.context.plan.subsets]
        return RemoteWorkers(backend, self._exit_stack.enter_context(share_analyses(analyses, self._directory)))

    @property
    def worker_count(self) -> int:
        if self.context.resources.scheduler and self._remote:
            return self._remote.backend.count_threads()
        return self.budget.jobs

    def load_responses(self, pair_indices: Ints) -> None:
        """Load the response columns of `pair_indices`, unless they are loaded."""
        self._responses.load_responses(pair_indices, self.budget)

    def iter_responses(self, spans: list[Span]) -> Iterator[Floats]:
        """Return an iterator that reads the response of each span over the samples of its subset."""
        return map(self._responses.read_span, spans)

    def split_pairs(self, pair_indices: Ints) -> Iterator[tuple[Ints, list[Span]]]:
        """Yield the pairs and the spans of each task."""
        pairs = self.context.plan.pairs
        max_pairs = MAX_PYTHON_TASK_PAIRS if self._directory and self.holds_gil else MAX_TASK_PAIRS
        pairs_per_worker = len(pair_indices) // self.worker_count
        task_size = min(max(pairs_per_worker // TASKS_PER_JOB, 1), max_pairs)
        max_span_length = min(max(pairs_per_worker // MIN_TASKS_PER_JOB, 1), max_pairs)
        max_spans = max(MAX_REMOTE_VALUES // len(self.context.dataset.obs), 1) if self._remote else max_pairs
        for bounds in split_into_tasks(find_span_bounds(pairs, pair_indices), task_size, max_spans, max_span_length):
            first_pairs = pair_indices[bounds[:-1]]
            keys = zip(
                pairs.subset_index[first_pairs].tolist(), pairs.response_index[first_pairs].tolist(), strict=True
            )
            spans = [
                self._responses.create_span(subset_index, response_index, slice(*ends))
                for (subset_index, response_index), ends in zip(keys, pairwise(bounds - bounds[0]), strict=True)
            ]
            yield pair_indices[bounds[0] : bounds[-1]], spans

    def run_tasks(
        self,
        title: str,
        pair_indices: Ints,
        create_task: Callable[[Ints, list[Span]], Task],
        record_output: Callable[[TaskOutput], None],
    ) -> None:
        """Run a task for each part of `pair_indices`, and pass each output to `record_output` as it finishes."""
        if not len(pair_indices):
            return
        remote = self._remote
        self.load_responses(pair_indices)

        def create_call(task: Task) -> Any:
            responses = self.iter_responses(task.spans)
            if remote is None:
                return delayed(self.worker.run_task)(task, responses)
            return delayed(run_remote_task)(RemoteTask(remote.analyses_path, self.settings, task, list(responses)))

        calls = (create_call(create_task(*part)) for part in self.split_pairs(pair_indices))
        backend = remote.backend if remote else "threading"
        with (
            track_progress(title, len(pair_indices)) as advance_progress,
            iter_completed(calls, self.worker_count, backend) as outputs,
        ):
            for output in outputs:
                record_output(output)
                advance_progress(len(output.pairs))


def map_pairs(context: RunContext, factory: Callable[[Analysis, Any], ResponseFunction]) -> PairRows:
    """Return the columns of `factory(analysis, config)(response, exposures)` for all pairs; NaN for untestable ones."""
    pairs = context.plan.pairs
    pair_indices = select_shard_pairs(pairs)
    table = DensePairTable(len(pairs), PairArrayAllocator())
    executor = TaskExecutor(context, context.config, len(pair_indices))

    def compute_rows(part: tuple[Ints, list[Span]]) -> PairRows:
        task_pairs, spans = part
        results = []
        for span, y in zip(spans, executor.iter_responses(spans), strict=True):
            function = executor.worker.get_estimator(factory, span.subset_index)
            results.append(function(Response(span.name, y), pairs.exposure_index[task_pairs[span.rows]]))
        return {"pair": task_pairs} | {name: column.astype(float) for name, column in concatenate_rows(results).items()}

    with executor, track_progress("Computing", len(pair_indices)) as advance_progress:
        executor.load_responses(pair_indices)
        for rows in map_in_threads(compute_rows, executor.split_pairs(pair_indices), executor.worker_count):
            table.put_rows(rows)
            advance_progress(len(rows["pair"]))
    for name in table.column_names:
        table[name][pairs.status != Status.TESTED] = np.nan
    return {name: table[name] for name in table.column_names}
