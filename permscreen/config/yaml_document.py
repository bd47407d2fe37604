"""Parse YAML into plain values. Scalars stay strings, so that `NO`, `010` and `1e5` reach the schema unchanged."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from permscreen.errors import InputError

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 20
MAX_VALUES = 500_000
"""The limit on the value count with aliases expanded. Nested aliases can expand a few lines to billions of values."""

NULL_SCALARS = ("", "~", "null", "Null", "NULL")
ALLOWED_TAGS = (None, "!", "tag:yaml.org,2002:str")
MERGE_KEY = "<<"
DATA_SUFFIXES = (".h5ad", ".h5mu", ".h5", ".h5seurat", ".zarr", ".csv", ".tsv", ".xlsx")


class CommandLineValue(str):
    """A string from `--set`. As a path, it is relative to the working directory and not to the config."""


def read_document(path: Path) -> dict[str, Any]:
    """Read the YAML mapping in the file `path`."""
    if path.suffix.lower() in DATA_SUFFIXES:
        raise InputError(f"{path} is data, not a config. `permscreen init` writes a config for it.")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}. `permscreen init` writes one.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB: too large for a config. Put long lists in files.")
    document = _parse_yaml(content, str(path), string_type=str, infer_types=False)
    if not isinstance(document, dict):
        raise InputError(f"{path} is not a config: it needs the keys `data` and `perturbations`, each on a line.")
    return document


def apply_override(document: dict[str, Any], override: str) -> dict[str, Any]:
    """Return a copy of `document` with the assignment `override`, of the form `key.path=VALUE`, applied."""
    key_path, equals_sign, text = override.partition("=")
    keys = [key.strip() for key in key_path.split(".")]
    if not equals_sign or not all(keys) or len(keys) > MAX_DEPTH:
        raise InputError(f"--set {override!r}: write key.path=VALUE, such as test.side=left.")
    if text.startswith("*"):  # A glob such as `*_MUT`. A single value has no anchors, so it cannot be an alias.
        return _replace_value(document, keys, CommandLineValue(text))
    infer_types = any(map(_is_learner_key, keys))
    value = _parse_yaml(text, f"--set {key_path}", string_type=CommandLineValue, infer_types=infer_types)
    return _replace_value(document, keys, value)


def _replace_value(section: dict[str, Any], keys: list[str], value: Any) -> dict[str, Any]:
    key, *nested_keys = keys
    if not nested_keys:
        return section | {key: value}
    subsection = section.get(key)
    if subsection is None or subsection == "all":
        subsection = {}
    elif not isinstance(subsection, dict):
        subsection = _expand_short_form(key, subsection)
    return section | {key: _replace_value(subsection, nested_keys, value)}


def _expand_short_form(key: str, value: Any) -> dict[str, Any]:
    """Return the section that a short form such as `pairs: pairs.csv` abbreviates."""
    if key == "pairs":
        return {"inline" if isinstance(value, list) else "file": value}
    if key == "assignment":
        return {"method": value}
    if _is_learner_key(key):
        return {"name": value}
    raise InputError(f"--set: `{key}` holds a value, not a section. Set it whole, as in {key}=VALUE.")


def _is_learner_key(key: str) -> bool:
    """Return whether `key` holds learner parameters, in which `1` and `1.0` differ and so are parsed as numbers."""
    return "learner" in key


def _parse_yaml(content: bytes | str, source_name: str, *, string_type: type[str], infer_types: bool) -> Any:
    try:
        return _DocumentBuilder(content, source_name, string_type).build_document(infer_types=infer_types)
    except (yaml.YAMLError, UnicodeError) as error:
        cause = re.sub(r'\s+in "[^"]*",?', " at", " ".join(str(error).split()))
        raise InputError(
            f"{source_name} is not valid YAML: {cause}. "
            "Indent with spaces, save as UTF-8, and quote values that hold `: `."
        ) from None


class _DocumentBuilder:
    """Builds values from the parser's events, so that the limits are checked before a large value is allocated."""

    def __init__(self, content: bytes | str, source_name: str, string_type: type[str]) -> None:
        self._events = yaml.parse(content, yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader)
        self._source_name = source_name
        self._string_type = string_type
        self._anchors: dict[str, tuple[Any, int]] = {}
        """The value of each anchor, and its value count."""
        self._value_count = 0

    def build_document(self, *, infer_types: bool) -> Any:
        """Return the value of the only non-empty document, or None."""
        root_events = (event for event in self._events if isinstance(event, yaml.NodeEvent))
        values = (self._build_value(event, depth=0, infer_types=infer_types) for event in root_events)
        documents = [value for value in values if value is not None]
        if len(documents) > 1:
            raise InputError(
                f"{self._source_name} holds {len(documents)} YAML documents. Remove the `---` between them."
            )
        return documents[0] if documents else None

    def _build_value(self, event: Any, depth: int, *, infer_types: bool) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._resolve_alias(event, depth)
        initial_count = self._value_count
        self._count_values(event, 1, depth)
        if event.tag not in ALLOWED_TAGS:
            raise self._make_error(event, f"the tag {event.tag} is not allowed. Quote values that start with `!`")
        if isinstance(event, yaml.ScalarEvent):
            value = self._build_scalar(event, infer_types=infer_types)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._build_value(item, depth + 1, infer_types=infer_types) for item in self._iter_children()]
        else:
            value = self._build_mapping(depth + 1, infer_types=infer_types)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._value_count - initial_count)
        return value

    def _resolve_alias(self, event: yaml.AliasEvent, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise self._make_error(event, f'*{event.anchor} names no anchor. If it is a glob, write "*{event.anchor}"')
        value, value_count = self._anchors[event.anchor]
        self._count_values(event, value_count, depth)
        return value

    def _build_scalar(self, event: yaml.ScalarEvent, *, infer_types: bool) -> Any:
        is_plain = not event.style and event.tag is None
        if is_plain and event.value in NULL_SCALARS:
            return None
        if is_plain and infer_types and event.value[0] not in '[{"':
            with suppress(ValueError):
                return json.loads(event.value.lower())
        return self._string_type(event.value)

    def _build_mapping(self, depth: int, *, infer_types: bool) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for event in self._iter_children():
            if not isinstance(event, yaml.ScalarEvent):
                raise self._make_error(event, "a key must be plain text")
            key = event.value
            if key in mapping:
                raise self._make_error(event, f"the key `{key}` is repeated. Keep one")
            mapping[key] = self._build_value(next(self._events), depth, infer_types=infer_types or _is_learner_key(key))
        if isinstance(mapping.get(MERGE_KEY), dict):
            return mapping.pop(MERGE_KEY) | mapping
        return mapping

    def _iter_children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _count_values(self, event: Any, value_count: int, depth: int) -> None:
        self._value_count += value_count
        if depth > MAX_DEPTH:
            raise self._make_error(event, f"values are nested over {MAX_DEPTH} deep")
        if self._value_count > MAX_VALUES:
            raise self._make_error(event, f"over {MAX_VALUES:,} values, with aliases expanded. Put long lists in files")

    def _make_error(self, event: Any, cause: str) -> InputError:
        return InputError(f"{self._source_name}, line {event.start_mark.line + 1}: {cause}.")
