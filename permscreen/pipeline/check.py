"""`check`: the design of a run, with its expected time and memory."""

from dataclasses import replace

from permscreen.execution.context import RunContext
from permscreen.execution.cost_estimate import estimate_run_cost
from permscreen.execution.resources import Resources
from permscreen.pipeline.publishing import CommandResult, execute_command
from permscreen.results.records import build_record

MAX_CHECKED_PAIRS = 5_000_000
MEMORY_BYTES_PER_CHECKED_PAIR = 1_000


def get_max_checked_pairs(resources: Resources) -> int:
    """Return the size above which `check` plans only a sample of a targets x responses product."""
    return min(resources.memory // MEMORY_BYTES_PER_CHECKED_PAIR, MAX_CHECKED_PAIRS)


def run_check(context: RunContext) -> CommandResult:
    """Time a pilot, and publish check.json."""
    return execute_command(replace(context, command="check"), _compute_estimate)


def _compute_estimate(context: RunContext) -> CommandResult:
    cost = estimate_run_cost(context)
    estimate = {"seconds": cost.seconds, "memory": cost.memory, "jobs": cost.jobs}
    return CommandResult({}, build_record(context, estimate=estimate))
