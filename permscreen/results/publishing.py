"""Replacing a command's files as one transaction: on any failure, the previous files stay as they were."""

import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import mkdtemp

from permscreen.execution.context import WORK_DIRECTORY_NAME
from permscreen.execution.interruption import defer_stop_signals, enable_graceful_stop
from permscreen.results.ownership import find_owned_files, validate_destinations, write_manifest


def list_files(directory: Path) -> list[str]:
    """Return the sorted relative paths of all files under `directory`."""
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


@contextmanager
def stage_files(
    directory: Path,
    command: str,
    input_paths: Collection[Path] = (),
    is_superseded: Callable[[str], bool] = lambda name: True,
) -> Iterator[Path]:
    """Yield an empty staging directory, whose files are published in `directory` if the block succeeds.

    The caller holds the command's lock.

    Parameters
    ----------
    directory
        The output directory.
    command
        The owner of the files. Its record, `<command>.json`, is removed first and published last.
    input_paths
        Files that must survive even if `command` owns them.
    is_superseded
        Selects the owned files to remove, by relative path. By default all.
    """
    enable_graceful_stop()
    staging_directory = directory / WORK_DIRECTORY_NAME / f"{command}.staging"
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        new_names = list_files(staging_directory)
        owned_names = find_owned_files(directory, command)
        old_names = list(filter(is_superseded, sorted(owned_names)))
        validate_destinations(directory, new_names, old_names, input_paths)
        manifest_files = [(name, directory / name) for name in sorted(owned_names)]
        manifest_files += [(name, staging_directory / name) for name in new_names]
        write_manifest(directory, command, manifest_files)
        with defer_stop_signals():
            _replace_files(directory, staging_directory, old_names, new_names, f"{command}.json")
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _replace_files(
    directory: Path, staging_directory: Path, old_names: list[str], new_names: list[str], record_name: str
) -> None:
    """Move the old files to a backup and the new files in, undoing every move on failure."""
    # The backup is deleted only on success or after a complete rollback.
    backup_directory = Path(mkdtemp(prefix="previous-", dir=staging_directory.parent))
    moves = [(directory / name, backup_directory / name) for name in sorted(old_names, key=record_name.__ne__)]
    moves += [(staging_directory / name, directory / name) for name in sorted(new_names, key=record_name.__eq__)]
    try:
        with ExitStack() as rollback:
            for source, destination in moves:
                destination.parent.mkdir(exist_ok=True)
                source.move(destination)
                rollback.callback(destination.move, source)
            rollback.pop_all()
    except BaseException:
        if not list_files(backup_directory):
            shutil.rmtree(backup_directory, ignore_errors=True)
        raise
    shutil.rmtree(backup_directory, ignore_errors=True)
