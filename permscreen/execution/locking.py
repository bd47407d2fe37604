"""The lock that keeps two processes from running one job in one output directory."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from permscreen.errors import InputError
from permscreen.execution.context import WORK_DIRECTORY_NAME, CommandContext
from permscreen.execution.interruption import enable_graceful_stop
from permscreen.execution.shard import Shard

FLOCK_UNSUPPORTED_ERRORS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
NOT_WRITABLE_ERRORS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


def get_job_directory(context: CommandContext, shard: Shard | None = None) -> Path:
    """Return the directory of a job's checkpoints. A run and a merge are one job, and each shard is another."""
    return context.work_directory / (context.command if shard is None else f"{context.command}-{shard}")


@contextmanager
def lock_job(context: CommandContext, shard: Shard | None = None) -> Iterator[None]:
    """Hold the job's lock, and delete its checkpoints if the block succeeds."""
    job_directory = get_job_directory(context, shard)
    with lock_output(context.output_directory, job_directory.name, context.command):
        yield
        shutil.rmtree(job_directory, ignore_errors=True)


@contextmanager
def lock_output(output_directory: Path, job_name: str, command: str) -> Iterator[None]:
    """Hold the lock `job_name` of `output_directory`, or raise InputError if another process holds it."""
    lock_path = output_directory / WORK_DIRECTORY_NAME / f"{job_name}.lock"
    try:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        lock = _acquire_lock(lock_path)
    except Timeout as error:
        message = f"Another `permscreen {command}` is writing to {output_directory}. Wait for it, or use --out."
        if Path(error.lock_file) != lock_path:
            message += (
                " This file system lacks flock, so a killed process leaves its lock behind: if none is running, "
                f"delete {error.lock_file}."
            )
        raise InputError(message) from None
    except OSError as error:
        if error.errno not in NOT_WRITABLE_ERRORS:
            raise
        raise InputError(
            f"Cannot write to {output_directory}: {error.strerror}. Choose another directory with --out."
        ) from error
    try:
        yield
    finally:
        lock.release()


def _acquire_lock(lock_path: Path) -> BaseFileLock:
    """Acquire an flock, which ends with its process, or else a marker file."""
    lock: BaseFileLock = FileLock(lock_path, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in FLOCK_UNSUPPORTED_ERRORS:
            raise
        enable_graceful_stop()  # A marker file must be deleted on SIGTERM.
        lock = SoftFileLock(lock_path.with_suffix(".marker"), blocking=False)
        lock.acquire()
    return lock
