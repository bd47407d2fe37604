"""Run records: the typed contents of `<command>.json`. Each field name below is a JSON key."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from time import perf_counter
from typing import Any, NotRequired, TypedDict, Unpack

from pydantic import TypeAdapter, ValidationError

from permscreen.errors import InputError
from permscreen.execution.context import CommandContext, RunContext
from permscreen.execution.fingerprint import Fingerprint, InputDescription
from permscreen.io.writers import to_json_value, write_json

FORMAT_VERSION = 1
RECORDED_PACKAGES = ("permscreen", "numpy", "scipy", "numba", "pandas", "pyarrow", "scikit-learn")
TIMING_DECIMALS = 3

# The keys that readers index without a default: those of version 0.1.0, as dotted paths.
CONFIG_KEYS = ("data", "test.method", "resampling.method", "improvement.pairs", "fdr", "format", "report", "by")
DESIGN_KEYS = ("design.cells", "design.covariates", "fingerprint.inputs", "fingerprint.config")
TEST_KEYS = ("counts.pairs", "counts.tested", "counts.significant", "counts.status", "thresholds")
REQUIRED_KEYS = {
    "run": (*DESIGN_KEYS, *TEST_KEYS),
    "calibrate": (*DESIGN_KEYS, *TEST_KEYS, "verdict.outcome", "verdict.sentences"),
    "power": (*DESIGN_KEYS, "counts.tested"),
    "assign": ("counts.calls",),
}


class ResourceRecord(TypedDict):
    jobs: int
    memory: int
    scheduler: str | None


class RecordContents(TypedDict, total=False):
    """The keys that depend on the command. docs/reference/outputs.md describes them."""

    notes: list[str]
    timings: dict[str, float]
    counts: dict[str, Any]
    thresholds: list[float]
    verdict: dict[str, Any]
    estimate: dict[str, float]
    guide_variation: dict[str, Any]
    multiple_testing: dict[str, Any]


class Record(RecordContents):
    """A whole record. Keys that version 0.1.0 did not always write are optional."""

    format_version: int
    command: str
    versions: dict[str, str]
    finished: NotRequired[str]
    seed: int
    config: dict[str, Any]
    inputs: dict[str, InputDescription]
    fingerprint: NotRequired[Fingerprint]
    design: NotRequired[dict[str, Any]]
    resources: NotRequired[ResourceRecord]
    files: NotRequired[list[str]]
    row_counts: NotRequired[dict[str, int]]


def get_elapsed_seconds(start_time: float) -> float:
    """Return the rounded seconds since the `perf_counter` value `start_time`."""
    return round(perf_counter() - start_time, TIMING_DECIMALS)


def build_record(context: CommandContext, **contents: Unpack[RecordContents]) -> Record:
    """Return the record of `context.command` as plain JSON values, with `contents` added or overriding."""
    resources = context.resources
    record: Record = {
        "format_version": FORMAT_VERSION,
        "command": context.command,
        "versions": {"python": python_version()} | {name: version(name) for name in RECORDED_PACKAGES},
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "seed": context.config.seed,
        "config": context.config.model_dump(mode="json", fallback=repr),
        "inputs": context.describe_inputs(),
        "fingerprint": context.fingerprint,
        "resources": {"jobs": resources.jobs, "memory": resources.memory, "scheduler": resources.scheduler},
        "timings": {"total": get_elapsed_seconds(context.start_time)},
    }
    if isinstance(context, RunContext):
        record["design"] = context.plan.summary
        record["notes"] = list(context.plan.notes)
        if context.plan.guide_variation is not None:
            record["guide_variation"] = context.plan.guide_variation
    return json.loads(json.dumps({**record, **contents}, default=to_json_value))


def write_record(record: Record, directory: Path) -> None:
    """Write `directory/<command>.json`."""
    write_json(record, directory / f"{record['command']}.json")


def read_record(path: Path) -> Record:
    """Read and validate `<command>.json`. Raise InputError, naming the file, if it is missing or corrupt."""
    command = path.stem
    advice = f"Restore it, or repeat `permscreen {command}`."
    try:
        record = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise InputError(f"{path} is missing, so no `permscreen {command}` has finished in that directory.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read ({error}). {advice}") from error
    if not isinstance(record, dict) or record.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{path} was not written by this version of permscreen. {advice}")
    try:
        TypeAdapter(Record).validate_python(record, strict=True)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise InputError(f"{path} is corrupt at key `{key}`: {problem['msg'].lower()}. {advice}") from None
    for key in ("notes", "timings", *(f"config.{key}" for key in CONFIG_KEYS), *REQUIRED_KEYS.get(command, ())):
        if not _has_key(record, key):
            raise InputError(f"{path} lacks the key `{key}`. {advice}")
    return record  # type: ignore[return-value]


def find_record(directory: Path, command: str) -> Record | None:
    """Return the valid record of `command` in `directory`, whatever its config was, or None."""
    try:
        return read_record(directory / f"{command}.json")
    except InputError:
        return None


def _has_key(value: object, dotted_key: str) -> bool:
    for key in dotted_key.split("."):
        if not isinstance(value, Mapping) or key not in value:
            return False
        value = value[key]
    return True
