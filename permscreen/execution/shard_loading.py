"""Loading the shards of a run, and refusing those of any other job."""

import logging
from pathlib import Path

from permscreen.errors import MAX_LISTED_NAMES, InputError
from permscreen.execution import store_file
from permscreen.execution.checkpoints import get_job_identity
from permscreen.execution.context import RunContext
from permscreen.execution.result_store import ResultStore
from permscreen.execution.shard import Shard

# By the key of the job identity that differs, in the order of comparison.
MISMATCH_DESCRIPTIONS = {
    "format_version": "has another format version",
    "version": "was made by another version of permscreen",
    "algorithm_version": "was made by another version of permscreen",
    "command": "was made by another command",
    "inputs": "was made from other input files",
    "config": "was made with another config or seed",
    "shard": "holds another shard than its name says",
}

log = logging.getLogger(__name__)


def get_shard_directory(context: RunContext) -> Path:
    return context.output_directory / ("calibration_shards" if context.negative_controls else "shards")


def load_shards(context: RunContext, store: ResultStore) -> None:
    """Fill `store` from a complete set of valid shards, or raise InputError that lists every invalid one."""
    directory = get_shard_directory(context)
    shards = sorted(filter(None, map(Shard.from_path, directory.glob("*.parquet"))))
    if not shards:
        raise InputError(
            f"{directory} has no shards. Make them with `permscreen {context.command} CONFIG --shard I/N`."
        )
    problems = {shard: _find_problem(context, shard) for shard in shards}
    valid_totals = [shard.total for shard in shards if problems[shard] is None]
    total = max(sorted({shard.total for shard in shards}), key=lambda total: valid_totals.count(total) / total)
    selected = [Shard(index + 1, total) for index in range(total)]
    errors = {shard: problem for shard in selected if (problem := problems.get(shard, "is missing"))}
    ignored = {shard: problems[shard] or f"is not one of {total} shards" for shard in shards if shard.total != total}
    if not errors:
        for shard in selected:
            try:
                store_file.load_store(store, shard.get_path(directory))
            except store_file.CorruptFileError as error:
                errors[shard] = f"cannot be read: {error}"
    if errors:
        command_line = f"permscreen {context.command} CONFIG --shard {min(errors).number}/{total}"
        raise InputError(
            f"Cannot merge {directory}:{_format_problems(errors | ignored)}\n"
            f"Repeat each of these with the same config and options as this merge, starting with `{command_line}`."
        )
    if ignored:
        log.warning(f"Merging {total} shards, and ignoring these files in {directory}:{_format_problems(ignored)}")


def _find_problem(context: RunContext, shard: Shard) -> str | None:
    """Return why the file of `shard` cannot be merged, or None."""
    try:
        actual = store_file.read_identity(shard.get_path(get_shard_directory(context)))
    except store_file.CorruptFileError as error:
        return f"cannot be read: {error}"
    expected = get_job_identity(context, shard)
    return next((text for key, text in MISMATCH_DESCRIPTIONS.items() if actual.get(key) != expected[key]), None)


def _format_problems(problems: dict[Shard, str]) -> str:
    lines = [f"{shard}.parquet {problem}" for shard, problem in problems.items()]
    if len(lines) > MAX_LISTED_NAMES:
        lines[MAX_LISTED_NAMES:] = [f"and {len(lines) - MAX_LISTED_NAMES:,} more"]
    return "".join(f"\n  {line}" for line in lines)
