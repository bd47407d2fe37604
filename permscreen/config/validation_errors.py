"""Format pydantic's validation errors by config key, with the closest valid key for an unknown one."""

from collections.abc import Collection, Iterable, Iterator
from difflib import get_close_matches
from reprlib import repr as abbreviate_repr
from typing import Any, TypeAliasType, get_args

from pydantic import BaseModel, ValidationError

from permscreen.errors import format_name_list

MAX_REPORTED_ERRORS = 8

type KeyPath = tuple[str, ...]


def iter_config_keys(annotation: Any, prefix: KeyPath = ()) -> Iterator[KeyPath]:
    """Yield the path of every key of the models in `annotation`, recursively."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield (*prefix, name)
            yield from iter_config_keys(field.annotation, (*prefix, name))
    elif isinstance(annotation, TypeAliasType):
        yield from iter_config_keys(annotation.__value__, prefix)
    else:
        for member in get_args(annotation):
            yield from iter_config_keys(member, prefix)


def format_validation_error(error: ValidationError, model: type[BaseModel]) -> str:
    """Return one line for each invalid key of `model`."""
    valid_keys = dict.fromkeys(iter_config_keys(model))
    messages_by_key: dict[KeyPath, list[str]] = {}
    input_by_key: dict[KeyPath, str] = {}
    for details in error.errors(include_url=False):
        key = _get_key_path(details["loc"], valid_keys)
        match details["type"]:
            case "extra_forbidden":
                name = str(details["loc"][-1])
                messages_by_key[*key, name] = [_format_unknown_key(name, key, valid_keys)]
            case "missing":
                messages_by_key[key] = ["is required"]
            case "value_error":
                messages_by_key.setdefault(key, []).append(str(details["ctx"]["error"]).rstrip("."))
            case error_type:
                message = details["msg"].removeprefix("Input ")
                if error_type == "model_type":
                    message = "should be a section of `key: value` lines"
                messages_by_key.setdefault(key, []).append(message)
                input_by_key[key] = f" (found {abbreviate_repr(details['input'])})"
    lines = []
    for key, messages in messages_by_key.items():
        subject = f"`{'.'.join(key)}` " if key else ""
        lines.append(f"{subject}{', or '.join(dict.fromkeys(messages))}{input_by_key.get(key, '')}.")
    return "\n".join(lines[:MAX_REPORTED_ERRORS])


def _get_key_path(location: Iterable[int | str], valid_keys: Collection[KeyPath]) -> KeyPath:
    """Remove list indices and the names of union members from pydantic's `location`."""
    key: KeyPath = ()
    for component in map(str, location):
        if (*key, component) in valid_keys:
            key = (*key, component)
    return key


def _format_unknown_key(name: str, section: KeyPath, valid_keys: Collection[KeyPath]) -> str:
    sibling_names = [key[-1] for key in valid_keys if key[:-1] == section]
    keys_in_other_sections = [".".join(key) for key in valid_keys if key[-1] == name]
    matches = keys_in_other_sections or get_close_matches(name.lower(), sibling_names, n=1)
    hint = f" Did you mean {' or '.join(f'`{match}`' for match in matches)}?" if matches else ""
    return f"is not a key.{hint} The keys here are {format_name_list(sibling_names, len(sibling_names))}"
