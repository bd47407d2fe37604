"""`permscreen check`."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import click

from permscreen.cli.options import config_options
from permscreen.cli.summary import print_lines
from permscreen.execution.resources import Resources

if TYPE_CHECKING:
    from permscreen.config import Config

MULTILINE_KEYS = ("covariates", "cells_left_out", "pairs_by_status")
MAX_LINES_PER_KEY = 25


@click.command("check")
@config_options
def command(config: Config, resources: Resources) -> None:
    """Validate a config and its data; show the design, and the time and memory to expect."""
    from permscreen.execution.context import create_run_context
    from permscreen.execution.cost_estimate import CostEstimate
    from permscreen.pipeline.check import get_max_checked_pairs, run_check

    context = create_run_context(config, resources, max_pairs=get_max_checked_pairs(resources))
    print_lines(*format_design_summary(context.plan.summary), "")
    if context.plan.notes:
        print_lines(*(f"Note: {note}" for note in context.plan.notes), "")
    print_lines(context.plan.multiple_testing.weight_reason, "")
    estimate = run_check(context).record["estimate"]
    print_lines(str(CostEstimate(estimate["seconds"], int(estimate["memory"]), int(estimate["jobs"]))))


def format_design_summary(summary: Mapping[str, Any]) -> list[str]:
    """Return the design as lines of two aligned columns."""
    entries = {key: value for key, value in summary.items() if key != "covariate_types" and value != {}}
    entries["covariates"] = summary["covariate_types"]
    title_width = max(map(len, entries)) + 2
    lines = []
    for key, value in entries.items():
        title = key.replace("_", " ").capitalize().replace("Moi", "MOI")
        for text in _format_entry(key, value):
            lines.append(f"{title:{title_width}}{text}")
            title = ""
    return lines


def _format_entry(key: str, value: Any) -> Iterator[str]:
    if not isinstance(value, Mapping):
        yield _format_value(value)
    elif key in MULTILINE_KEYS and value:
        for name, item in list(value.items())[:MAX_LINES_PER_KEY]:
            yield f"{name}: {_format_value(item)}"
        if len(value) > MAX_LINES_PER_KEY:
            yield f"and {len(value) - MAX_LINES_PER_KEY:,} more"
    else:
        yield ", ".join(f"{name} {_format_value(item)}" for name, item in value.items()) or "none"


def _format_value(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else str(value)
