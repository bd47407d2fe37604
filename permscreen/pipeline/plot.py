"""`plot`: one target's volcano from the tables of a run, or one pair's expression from the data."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from permscreen.config import Config
from permscreen.design.names import format_label
from permscreen.design.pair_values import make_unknown_name_error, read_pair_values
from permscreen.design.planner import create_name_resolver, set_up_design
from permscreen.errors import InputError, format_name_list
from permscreen.execution.resources import Resources
from permscreen.io.dataset import open_dataset
from permscreen.io.writers import write_atomically
from permscreen.pipeline.destination import validate_destination
from permscreen.report.tables import EFFECT_NAMES, LABEL_SEPARATOR, drop_categories, format_response_names, to_text
from permscreen.results.run_tables import RunSource, RunTables

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
VOLCANO_COLUMNS = ("response", "response_name", "status", "p_value", "significant")


def write_plot(
    config: Config, resources: Resources, target: str, response: str | None, path: Path, *, overwrite: bool
) -> None:
    """Write the volcano of `target` or, if `response` is set, the expression plot of the pair, to `path`."""
    validate_destination(path, PLOT_SUFFIXES, overwrite=overwrite)
    if response is None:
        figure = plot_volcano(config.output, target)
    else:
        figure = draw_expression(config, resources, None, target, response)
    from permscreen.report.standalone_figures import render_figure

    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(render_figure(figure, path.suffix.lower().removeprefix(".")))


def plot_volcano(tables: RunSource, target: str) -> Any:
    """Plot the p-values of one target's pairs against their effects, as `permscreen plot` does.

    Parameters
    ----------
    tables : dict of str to DataFrame, str or path
        The return value of `permscreen.run`, or the output directory of a run.
    target : str
        A target of the run or, in a run per guide, one of its guides. With several guides or levels of `by`, the
        pairs of all are shown, and the labels name them.

    Returns
    -------
    matplotlib.figure.Figure
        Hits are colored by sign, and the strongest are labelled. pyplot does not manage the figure.

    Raises
    ------
    InputError
        If `target` is unknown or has no tested pair, or a table is missing or corrupt.
    """
    run_tables = RunTables.from_source(tables)
    target = format_label(target)
    key_column = _find_key_column(run_tables.read_table("targets"), target)
    keys = list(run_tables.read_target_keys().values())
    effect_column = run_tables.read_effect_column()
    batches = run_tables.iter_batches("results", [*keys, *VOLCANO_COLUMNS, effect_column])
    pairs = pd.concat([drop_categories(batch[batch[key_column] == target]) for batch in batches], ignore_index=True)
    tested = pairs[pairs["status"] == "tested"]
    if tested.empty:
        statuses = format_name_list(pairs["status"].unique())
        raise InputError(f"Target {target!r} has no tested pair to plot: the status of its pairs is {statuses}.")
    labels = format_response_names(tested)
    for key in keys:
        if tested[key].nunique(dropna=False) > 1:
            labels = (labels + LABEL_SEPARATOR + to_text(tested[key])).str.removesuffix(LABEL_SEPARATOR)
    from permscreen.report.standalone_figures import draw_target_volcano

    points = tested.assign(label=labels, effect=tested[effect_column])
    return draw_target_volcano(points, target, EFFECT_NAMES[effect_column])


def draw_expression(config: Config, resources: Resources, adata: Any, target: str, response: str) -> Figure:
    """Return the plot of `response` in the comparison samples and under each guide of `target`."""
    setup = set_up_design(config, open_dataset(config.data, adata))
    values = read_pair_values(setup, create_name_resolver(setup), target, response, resources.memory, resources.jobs)
    from permscreen.report.standalone_figures import draw_pair_values

    return draw_pair_values(values)


def _find_key_column(targets: pd.DataFrame, name: str) -> str:
    """Return `target` or `guide`, whichever column of `targets` has `name` first."""
    names = {column: to_text(targets[column]).unique() for column in ("target", "guide") if column in targets}
    for column, values in names.items():
        if name in values:
            return column
    valid_names = (value for values in names.values() for value in values)
    raise make_unknown_name_error("Target", name, "the results", valid_names)
