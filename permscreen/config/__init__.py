"""The config schema and its YAML loader."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from permscreen.config.fields import BASE_DIRECTORY_KEY
from permscreen.config.schema import Config, DataOptions
from permscreen.config.validation_errors import format_validation_error
from permscreen.config.yaml_document import apply_override, read_document
from permscreen.errors import InputError

__all__ = ["Config", "DataOptions", "load_config"]


def load_config(source: str | PathLike[str] | Mapping[str, Any], overrides: Iterable[str] = ()) -> Config:
    """Load and validate a config.

    Parameters
    ----------
    source
        The path of a YAML file, or a mapping with the same structure.
    overrides
        Assignments of the form `key.path=VALUE`, applied in order before validation.

    Returns
    -------
    Config
        All paths are absolute. Paths in a file are resolved against its directory; paths in a mapping or an
        override, against the working directory.
    """
    if isinstance(source, Mapping):
        document = dict(source)
        source_name = "The config"
        base_directory = Path.cwd()
    else:
        document = read_document(Path(source))
        source_name = str(source)
        base_directory = Path(source).absolute().parent
    for override in overrides:
        document = apply_override(document, override)
    try:
        return Config.model_validate(document, context={BASE_DIRECTORY_KEY: base_directory})
    except ValidationError as error:
        raise InputError(f"{source_name}: {format_validation_error(error, Config)}") from None
