"""Field types that several config sections share."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationInfo

from permscreen.config.yaml_document import CommandLineValue

BASE_DIRECTORY_KEY = "base_directory"
"""The key of the validation context that holds the directory against which relative paths are resolved."""
ELEMENT_PATH_PATTERN = re.compile(r"(uns|mod|obsm|varm)/[^.]+")


def canonicalize_path(path: Path) -> Path:
    """Return `path` as an absolute path with symlinks resolved.

    A final symlink is kept if resolving it would change the suffix, which identifies the format: download caches
    link `screen.h5ad` to a file named by its hash.
    """
    resolved_path = path.resolve()
    if path.suffix and path.suffix != resolved_path.suffix and resolved_path.is_file():
        return path.parent.resolve() / path.name
    return resolved_path


def resolve_path(value: Any, info: ValidationInfo) -> Path:
    """Validate a config value as a path, and make it absolute."""
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise ValueError("should be a path")
    if isinstance(value, CommandLineValue) or not info.context:
        base_directory = Path.cwd()
    else:
        base_directory = info.context[BASE_DIRECTORY_KEY]
    expanded_path = os.path.expanduser(value)  # noqa: PTH111  (Path.expanduser raises for an unknown ~user)
    try:
        return canonicalize_path(Path(base_directory, expanded_path))
    except OSError as error:
        raise ValueError(f"is not a valid path: {error.strerror}") from None


def _resolve_table_source(value: Any, info: ValidationInfo) -> Path | str:
    if isinstance(value, str) and ELEMENT_PATH_PATTERN.fullmatch(value):
        return str(value)
    return resolve_path(value, info)


def _convert_to_string(value: Any) -> Any:
    """Accept numeric labels, which a mapping from Python may hold."""
    return str(value) if isinstance(value, str | int | float) else value


def _wrap_scalar(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


type FilePath = Annotated[Path, BeforeValidator(resolve_path)]
type TableSource = Annotated[Path | str, BeforeValidator(_resolve_table_source)]
"""A file, as a `Path`, or an element of the data such as `uns/pairs_to_test`, as a string."""
type Name = Annotated[str, BeforeValidator(_convert_to_string)]
type Names = Annotated[list[Name], BeforeValidator(_wrap_scalar)]
"""One name or a list of names."""
