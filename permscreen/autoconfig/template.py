"""The commented YAML config that `permscreen init` writes."""

import os
import re
import sys
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import yaml

from permscreen.config.fields import canonicalize_path
from permscreen.config.yaml_document import apply_override

LINE_WIDTH = 100
PLAIN_SCALAR_PATTERN = re.compile(r"(\.\./)*[A-Za-z_][\w./-]*", re.ASCII)
SECTION_ORDER = ("data", "perturbations", "exposures", "responses")


@dataclass(eq=False)
class ConfigTemplate:
    """A config under construction, with keys in the form `key` or `section.key`.

    Attributes
    ----------
    values, comments : dict
    suggested_keys : set of str
        Keys that are written commented out.
    fixed_keys : set of str
        Keys from the command line, which inference does not replace.
    alternatives : dict
        A second valid value of a key, which is written commented out below it.
    warnings : list of str
    """

    values: dict[str, Any] = field(default_factory=dict)
    comments: dict[str, str] = field(default_factory=dict)
    suggested_keys: set[str] = field(default_factory=set)
    fixed_keys: set[str] = field(default_factory=set)
    alternatives: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def from_overrides(cls, overrides: Iterable[str]) -> Self:
        """Create a template with the given `KEY.PATH=VALUE` settings fixed."""
        document: dict[str, Any] = {}
        for override in overrides:
            document = apply_override(document, override)
        values: dict[str, Any] = {}
        for name, value in _convert_file_names(document).items():
            is_section = isinstance(value, dict)
            values |= {f"{name}.{key}": item for key, item in value.items()} if is_section else {name: value}
        return cls(values=values, comments=dict.fromkeys(values, "From --set."), fixed_keys=set(values))

    def is_fixed(self, key: str) -> bool:
        """Return whether the command line sets `key`, a key within it, or its whole section."""
        return any(fixed in (key, key.partition(".")[0]) or fixed.startswith(f"{key}.") for fixed in self.fixed_keys)

    def set_value(self, key: str, value: Any, comment: str = "") -> None:
        if not self.is_fixed(key):
            self.values[key] = value
            self.comments[key] = comment
            self.suggested_keys.discard(key)

    def suggest_value(self, key: str, value: Any, comment: str = "") -> None:
        """Add a key as a comment, unless it has a value."""
        if key not in self.values and not self.is_fixed(key):
            self.set_value(key, value, comment)
            self.suggested_keys.add(key)

    def to_document(self) -> dict[str, Any]:
        """Return the keys that are not suggestions, as nested mappings for `load_config`."""
        document: dict[str, Any] = {}
        for path, value in self.values.items():
            section, _, key = path.partition(".")
            if path in self.suggested_keys:
                continue
            if key:
                document.setdefault(section, {})[key] = value
            else:
                document[section] = value
        return document

    def get_section(self, name: str) -> dict[str, Any]:
        section = self.to_document().get(name)
        return section if isinstance(section, dict) else {}

    def render_yaml(self, directory: Path) -> str:
        """Return the text of the config, with paths relative to `directory`."""
        blocks: dict[str, list[str]] = {name: [] for name in SECTION_ORDER}
        for path, value in self.values.items():
            section, _, key = path.partition(".")
            lines = blocks.setdefault(section, [])
            if key and not lines:
                lines.append(f"{_format_value(section, directory)}:")
            indent = "  " if key else ""
            marker = "# " if path in self.suggested_keys else ""
            lines += _wrap_comment(self.comments[path], indent)
            name = _format_value(key or section, directory)
            lines.append(f"{indent}{marker}{name}: {_format_value(value, directory)}")
            if path in self.alternatives:
                lines.append(f"{indent}# {name}: {_format_value(self.alternatives[path], directory)}")
        header = ["# Written by `permscreen init`. Paths are relative to this file."]
        header += [line for warning in self.warnings for line in _wrap_comment(f"NOTE: {warning}", "")]
        return "\n\n".join("\n".join(lines) for lines in [header, *blocks.values()] if lines) + "\n"


def _convert_file_names(value: Any) -> Any:
    """Convert the names of existing files to paths, so that they are rewritten relative to the config."""
    if isinstance(value, dict):
        return {key: _convert_file_names(item) for key, item in value.items()}
    is_file_name = isinstance(value, str) and "." in value and os.path.isfile(value)  # noqa: PTH113
    return Path(value) if is_file_name else value


def _wrap_comment(text: str, indent: str) -> list[str]:
    printable_text = "".join(character if character.isprintable() else " " for character in text)
    prefix = f"{indent}# "
    return textwrap.wrap(printable_text, LINE_WIDTH, initial_indent=prefix, subsequent_indent=prefix)


def _format_value(value: Any, directory: Path) -> str:
    """Format a value in YAML flow style. Text is quoted unless every YAML reader would parse it as text."""
    if isinstance(value, dict):
        items = (f"{_format_value(key, directory)}: {_format_value(item, directory)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_format_value(item, directory) for item in value) + "]"
    if isinstance(value, Path):
        value = os.path.relpath(canonicalize_path(value), directory.resolve())
    if not isinstance(value, str):
        return "null" if value is None else str(value)
    if PLAIN_SCALAR_PATTERN.fullmatch(value) and yaml.safe_load(value) == value:
        return value
    return yaml.safe_dump(str(value), default_style='"', width=sys.maxsize, allow_unicode=True).strip()
