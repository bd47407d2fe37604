"""`permscreen power`."""

from typing import TYPE_CHECKING

import click

from permscreen.cli.options import config_options
from permscreen.cli.summary import print_lines
from permscreen.execution.resources import Resources

if TYPE_CHECKING:
    from permscreen.config import Config


@click.command("power")
@config_options
def command(config: Config, resources: Resources) -> None:
    """Estimate each pair's probability of detecting a change, and the smallest change that it would detect.

    Choose the changes with `--set power.fold_change=1.5` or `--set "power.fold_change=[0.5, 0.8, 1.5]"`. The
    threshold is that of the finished run, if there is one.
    """
    from permscreen.execution.context import create_run_context
    from permscreen.pipeline.power import run_power_analysis

    context = create_run_context(config, resources, with_additional_tables=False)
    record = run_power_analysis(context).record
    counts = record["counts"]
    goal_percent = 100 * config.power.goal
    print_lines("", f"Of {counts['tested']:,} tested pairs, these have at least {goal_percent:g}% power:")
    print_lines(*(f"  {counts[key]:,} for {change}" for key, change in _describe_changes(context.config).items()))
    print_lines(record["notes"][0], "", f"Files in {context.output_directory}: power.{config.format}, power.json")


def _describe_changes(config: Config) -> dict[str, str]:
    """Map the keys of the record's `counts` to descriptions of their changes."""
    is_gaussian = config.test.family == "gaussian"
    values = config.power.effect if is_gaussian else config.power.fold_change
    if len(values) > 1:
        template = "a shift of {:+g} SD" if is_gaussian else "a fold change of {:g}"
        return {f"powered_at_{value:g}": template.format(value) for value in values}
    size = f"{abs(values[0]):g} SD" if is_gaussian else f"{max(values[0], 1 / values[0]):g}-fold"
    return {f"powered_{direction}": f"{size} {direction}" for direction in ("down", "up")}
