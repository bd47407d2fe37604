"""Saving a job's partial results at intervals, and resuming from them."""

import logging
import os
from contextlib import suppress
from time import monotonic
from typing import Any, Self

import numpy as np

from permscreen.errors import InputError
from permscreen.execution import store_file
from permscreen.execution.algorithm_version import ALGORITHM_VERSION
from permscreen.execution.context import RunContext
from permscreen.execution.interruption import enable_graceful_stop
from permscreen.execution.locking import get_job_directory
from permscreen.execution.result_store import ResultStore, TaskResult
from permscreen.execution.shard import Shard
from permscreen.screen.analysis import Ints

CHECKPOINT_INTERVAL_VARIABLE = "PERMSCREEN_CHECKPOINT_SECONDS"
DEFAULT_CHECKPOINT_INTERVAL_SECONDS = 30

log = logging.getLogger(__name__)


def get_job_identity(context: RunContext, shard: Shard | None = None) -> dict[str, Any]:
    """Return the metadata that a job's shard and checkpoint files must match."""
    return {
        "format_version": store_file.FORMAT_VERSION,
        "algorithm_version": ALGORITHM_VERSION,
        "command": context.command,
        "shard": None if shard is None else str(shard),
        **context.fingerprint,
    }


def _get_interval_seconds() -> float:
    text = os.environ.get(CHECKPOINT_INTERVAL_VARIABLE)
    try:
        return float(text or DEFAULT_CHECKPOINT_INTERVAL_SECONDS)
    except ValueError:
        raise InputError(f"{CHECKPOINT_INTERVAL_VARIABLE} is {text!r}. Set it to a number of seconds.") from None


class CheckpointWriter:
    """Adds task results to a store, and saves the changed pairs at intervals. A short run saves nothing."""

    def __init__(self, context: RunContext, shard: Shard | None, store: ResultStore) -> None:
        self._context = context
        self._shard = shard
        self._store = store
        self._directory = get_job_directory(context, shard)
        self._is_unsaved = np.zeros(len(context.plan.pairs), bool)
        self._checkpoint_number = 0
        self._last_save_time = monotonic()
        self._interval_seconds = _get_interval_seconds()
        self._is_consistent = True

    def __enter__(self) -> Self:
        """Load the checkpoints of an earlier attempt. Each has whole rows, so a corrupt one loses only its own."""
        for path in sorted(self._directory.glob("checkpoint-*.parquet")):
            try:
                identity = get_job_identity(self._context, self._shard) if self._context.uses_checkpoints else None
                if store_file.read_identity(path) != identity:
                    raise store_file.CorruptFileError("the inputs, the config or permscreen have changed")
                store_file.load_store(self._store, path)
                self._checkpoint_number = int(path.stem.removeprefix("checkpoint-"))
            except store_file.CorruptFileError as error:
                log.info(f"Discarding {path.name}: {error}.")
                path.unlink()
        if self._checkpoint_number:
            log.info(f"Resuming from checkpoints: {len(self._store.states):,} pairs are started or finished.")
        return self

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        # Publishing can still fail, so a successful job that was long enough for one checkpoint gets a final one.
        needs_checkpoint = self._checkpoint_number > 0 if error_type is None else error_type is not InputError
        if needs_checkpoint and self._is_consistent:
            with suppress(OSError):
                self._save_checkpoint()

    def record_result(self, pair_indices: Ints, result: TaskResult) -> None:
        """Add the result of the task for `pair_indices`, and save a checkpoint if the interval has elapsed."""
        enable_graceful_stop()
        self._is_consistent = False  # A signal can arrive during the update.
        self._store.apply_result(result)
        self._is_unsaved[pair_indices] = True
        self._is_consistent = True
        if monotonic() - self._last_save_time >= self._interval_seconds:
            self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        if self._context.uses_checkpoints and self._is_unsaved.any():
            self._checkpoint_number += 1
            path = self._directory / f"checkpoint-{self._checkpoint_number:08}.parquet"
            identity = get_job_identity(self._context, self._shard)
            store_file.save_store(self._store, np.flatnonzero(self._is_unsaved), identity, path)
            self._is_unsaved[:] = False
        self._last_save_time = monotonic()
