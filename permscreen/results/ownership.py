"""Which files of an output directory a command may replace or delete.

A command owns the files that its record lists. Snakemake deletes the record before it repeats a job, and a process
can be killed while it moves files, so a manifest in the work directory also lists them, with size and modification
time. Every other file belongs to the user.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from permscreen.errors import InputError, format_name_list
from permscreen.execution.context import WORK_DIRECTORY_NAME
from permscreen.io.writers import write_json

REPORT_PAGE = "report.html"
PAGE_TITLE_SUFFIX = " · permscreen</title>".encode()
# Records of version 0.1.0 have no `files` key. These are the files that it wrote.
RELEASED_TABLES = {
    "run": ("results", "hits", "targets"),
    "calibrate": ("calibration",),
    "power": ("power",),
    "assign": ("assignments",),
}
RELEASED_FIGURES = ("qq", "volcano", "positive_controls", "improvement", "heat_map")
RELEASED_REPORT = (REPORT_PAGE, *(f"figures/{name}.svg" for name in RELEASED_FIGURES))
MALFORMED_JSON_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)


def list_record_files(record: Mapping[str, Any]) -> list[str]:
    """Return the relative paths of the files that were published with `record`, other than the record itself."""
    if "files" in record:
        return list(record["files"])
    config = record["config"]
    tables = list(RELEASED_TABLES.get(record["command"], ()))
    if record["command"] == "run" and config["improvement"]["pairs"] != "none":
        tables.append("improvement")
    report_files = RELEASED_REPORT if record["command"] == "run" and config["report"] else ()
    return [*(f"{name}.{config['format']}" for name in tables), *report_files]


def find_owned_files(directory: Path, command: str) -> set[str]:
    """Return the relative paths of the existing files in `directory` that `command` owns."""
    names = set()
    with suppress(*MALFORMED_JSON_ERRORS):
        manifest = json.loads(_get_manifest_path(directory, command).read_bytes())
        names |= {name for name, signature in manifest if _get_signature(directory / name) == signature}
    with suppress(*MALFORMED_JSON_ERRORS):
        record = json.loads((directory / f"{command}.json").read_bytes())
        if record["command"] == command and "permscreen" in record["versions"]:
            names |= {f"{command}.json", *map(str, list_record_files(record))}
            if command == "run" and REPORT_PAGE not in names:
                names |= _find_unrecorded_report(directory)
    return {name for name in names if _is_inside_directory(name) and (directory / name).is_file()}


def write_manifest(directory: Path, command: str, files: Iterable[tuple[str, Path]]) -> None:
    """Record that `command` owns each relative path while its file has the size and mtime of the paired file."""
    write_json([(name, _get_signature(path)) for name, path in files], _get_manifest_path(directory, command))


def ensure_manifest(directory: Path, command: str) -> None:
    """Write a manifest of the files that `command` owns, if their record has none: it is old, or was copied."""
    if not _get_manifest_path(directory, command).exists() and (names := find_owned_files(directory, command)):
        write_manifest(directory, command, [(name, directory / name) for name in sorted(names)])


def validate_destinations(
    directory: Path, names: Collection[str], owned_names: Collection[str], input_paths: Iterable[Path] = ()
) -> None:
    """Raise InputError unless writing `names` and deleting `owned_names` in `directory` loses no file of the user."""
    resolved_inputs = {path.resolve() for path in input_paths}
    for name in sorted({*names, *owned_names}):
        if (directory / name).resolve() in resolved_inputs:
            raise InputError(
                f"{directory / name} is an input, and would be overwritten. Copy it elsewhere and name the copy in "
                "the config, or choose another directory with --out."
            )
    conflicts = {name for name in names if name not in owned_names and (directory / name).exists(follow_symlinks=False)}
    for parent in {Path(name).parent for name in names}:
        if (directory / parent).exists(follow_symlinks=False) and not (directory / parent).is_dir():
            conflicts.add(parent.as_posix())
    if conflicts:
        raise InputError(
            f"{directory} has {format_name_list(sorted(conflicts))}, which this command would overwrite and which no "
            "permscreen record in that directory lists. Move or delete them, or choose another directory with --out."
        )


def _find_unrecorded_report(directory: Path) -> set[str]:
    """Return the files of a report that version 0.1.0 wrote, or that `report` added after the record."""
    page_path = directory / REPORT_PAGE
    page = page_path.read_bytes() if page_path.is_file() else b""
    return set(RELEASED_REPORT) if PAGE_TITLE_SUFFIX in page else set()


def _get_manifest_path(directory: Path, command: str) -> Path:
    return directory / WORK_DIRECTORY_NAME / f"{command}.manifest"


def _get_signature(path: Path) -> list[int] | None:
    if not path.is_file():
        return None
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _is_inside_directory(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts
