"""The single file that `export` and `plot` write."""

from collections.abc import Collection, Iterable
from pathlib import Path

from permscreen.errors import InputError


def validate_destination(
    path: Path, suffixes: Collection[str], *, overwrite: bool, input_paths: Iterable[str | Path] = ()
) -> None:
    """Raise InputError unless `path` has one of `suffixes`, and writing it replaces nothing without `overwrite`."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{path}: the suffix selects the format, and must be one of {', '.join(suffixes)}.")
    if path.is_dir():
        raise InputError(f"{path} is a directory. Choose another file name.")
    if (parent := next((parent for parent in path.parents if parent.is_file()), None)) is not None:
        raise InputError(f"{path} cannot be created, because {parent} is a file. Choose another directory.")
    if not path.exists(follow_symlinks=False):
        return
    if any(path.resolve() == Path(input_path).resolve() for input_path in input_paths):
        raise InputError(f"{path} is an input of the analysis, and would be overwritten. Choose another file name.")
    if not overwrite:
        raise InputError(
            f"{path} exists. Choose another file name, or replace it with --overwrite (in Python, overwrite=True)."
        )
