"""The Python API, which `permscreen` exports."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import dedent
from typing import Any, NamedTuple

import pandas as pd
from threadpoolctl import threadpool_limits

from permscreen.config import Config, load_config
from permscreen.errors import InputError
from permscreen.execution.context import RunContext, create_run_context
from permscreen.execution.interruption import guard_keyboard_interrupt
from permscreen.execution.resources import Resources
from permscreen.io.store import close_inputs_on_exit
from permscreen.pipeline.assign import run_assignment
from permscreen.pipeline.calibrate import run_calibration
from permscreen.pipeline.check import get_max_checked_pairs, run_check
from permscreen.pipeline.plot import draw_expression
from permscreen.pipeline.power import run_power_analysis
from permscreen.pipeline.publishing import CommandResult
from permscreen.pipeline.run import run_analysis
from permscreen.results.records import Record

type ConfigSource = str | PathLike[str] | Mapping[str, Any]

SHARED_PARAMETERS = """\
config : str, path or mapping
    A YAML file, or a mapping with the same keys. In a mapping, paths are relative to the working directory, and a
    DataFrame can replace the file of `pairs`, `positive_controls`, `perturbations.guide_table`,
    `perturbations.calls`, `data.cell_table` or `data.table`.
adata : AnnData or MuData, optional
    Replaces `data.expression`. It is not modified.
jobs : int, optional
    The number of cores. By default, all that the machine, the cgroup and the batch scheduler allow.
memory : int or str, optional
    The memory limit, in bytes or as text such as "16GB". By default, all that is allowed.
write : bool, default True
    Whether to write the command's files to the config's `output` directory."""
SCHEDULER_PARAMETER = """\
scheduler : str, optional
    The address of a Dask scheduler, whose workers then compute the tests. It needs `write=True`."""
RAISES_SECTION = """\
Raises
------
InputError
    If the config or the data is invalid, or a file of the user would be overwritten."""


class Tables(dict[str, pd.DataFrame]):
    """A dict of a command's tables by name. Its attribute `record` has the contents of `<command>.json`."""

    record: Record


class _Arguments(NamedTuple):
    config: Config
    resources: Resources
    adata: Any
    temporary_directory: Path | None


def _fill_docstring[Function: Callable[..., Any]](function: Function) -> Function:
    """Insert the parts that all docstrings of the API share."""
    parts = {"parameters": SHARED_PARAMETERS, "scheduler": SCHEDULER_PARAMETER, "raises": RAISES_SECTION}
    function.__doc__ = dedent(function.__doc__ or "").format_map(parts)
    return function


@_fill_docstring
def run(
    config: ConfigSource,
    adata: Any = None,
    *,
    jobs: int | None = None,
    memory: int | str | None = None,
    write: bool = True,
    scheduler: str | None = None,
) -> Tables:
    """Test which perturbations change which genes, as `permscreen run` does.

    Parameters
    ----------
    {parameters}
    {scheduler}

    Returns
    -------
    dict of str to DataFrame
        `results`, `hits`, `targets` and each other table that the config asks for, such as `improvement`.
        The attribute `record` has the contents of run.json.

    {raises}
    """
    with _prepare_call(config, adata, jobs, memory, scheduler, write=write) as arguments:
        return _convert_result(run_analysis(_create_context(arguments)))


@_fill_docstring
def check(
    config: ConfigSource,
    adata: Any = None,
    *,
    jobs: int | None = None,
    memory: int | str | None = None,
    write: bool = True,
) -> Record:
    """Validate a config and its data, and estimate the cost of a run, as `permscreen check` does.

    Parameters
    ----------
    {parameters}

    Returns
    -------
    dict
        The contents of check.json, including `design`, `notes` and `estimate` (`seconds`, `memory`, `jobs`).

    {raises}
    """
    with _prepare_call(config, adata, jobs, memory, write=write) as arguments:
        return run_check(_create_context(arguments, max_pairs=get_max_checked_pairs(arguments.resources))).record


@_fill_docstring
def calibrate(
    config: ConfigSource,
    adata: Any = None,
    *,
    jobs: int | None = None,
    memory: int | str | None = None,
    write: bool = True,
    scheduler: str | None = None,
) -> Tables:
    """Run the analysis on negative-control pairs, as `permscreen calibrate` does.

    Parameters
    ----------
    {parameters}
    {scheduler}

    Returns
    -------
    dict of str to DataFrame
        `calibration`, with the columns of `results`. The attribute `record` has the contents of calibrate.json:
        `record["verdict"]["outcome"]` is "pass", "fail" or "inconclusive".

    {raises}
    """
    with _prepare_call(config, adata, jobs, memory, scheduler, write=write) as arguments:
        return _convert_result(run_calibration(_create_context(arguments, negative_controls=True)))


@_fill_docstring
def power(
    config: ConfigSource,
    adata: Any = None,
    *,
    jobs: int | None = None,
    memory: int | str | None = None,
    write: bool = True,
) -> Tables:
    """Estimate each pair's power and smallest detectable change, as `permscreen power` does.

    Parameters
    ----------
    {parameters}

    Returns
    -------
    dict of str to DataFrame
        `power`. The attribute `record` has the contents of power.json.

    {raises}
    """
    with _prepare_call(config, adata, jobs, memory, write=write) as arguments:
        return _convert_result(run_power_analysis(_create_context(arguments, with_additional_tables=False)))


@_fill_docstring
def assign(
    config: ConfigSource,
    adata: Any = None,
    *,
    jobs: int | None = None,
    memory: int | str | None = None,
    write: bool = True,
) -> Tables:
    """Call guides from the UMI counts in `perturbations.guides`, as `permscreen assign` does.

    Parameters
    ----------
    {parameters}

    Returns
    -------
    dict of str to DataFrame
        `assignments`, which `perturbations.calls` accepts. The attribute `record` has the contents of assign.json.

    {raises}
    """
    with _prepare_call(config, adata, jobs, memory, write=write) as arguments:
        result = run_assignment(
            arguments.config, arguments.resources, adata, temporary_directory=arguments.temporary_directory
        )
        return _convert_result(result)


def plot_expression(config: ConfigSource, adata: Any = None, *, target: str, response: str) -> Any:
    """Plot one response under each guide of a target, beside the controls, as `permscreen plot --response` does.

    It reads the data, needs no finished run, and writes no file.

    Parameters
    ----------
    config : str, path or mapping
        As for `run`. It selects the cells, the controls, the library size, the samples and the levels of `by`.
    adata : AnnData or MuData, optional
        Replaces `data.expression`. It is not modified.
    target : str
        A target or a guide of the data.
    response : str
        A gene, by id or symbol, or another response.

    Returns
    -------
    matplotlib.figure.Figure
        Its first axes has the values, and its second the means with 95% intervals. Counts are scaled to the median
        library size, and not adjusted for covariates. pyplot does not manage the figure.

    Raises
    ------
    InputError
        If the config or the data is invalid, or `target` or `response` is unknown or ambiguous.
    """
    with _prepare_call(config, adata, jobs=None, memory=None, write=False) as arguments:
        return draw_expression(arguments.config, arguments.resources, adata, target, response)


@contextmanager
def _prepare_call(
    source: ConfigSource,
    adata: Any,
    jobs: int | None,
    memory: int | str | None,
    scheduler: str | None = None,
    *,
    write: bool,
) -> Iterator[_Arguments]:
    """Load the config, and limit BLAS to one thread a job. On exit, close the inputs and delete temporary files."""
    if scheduler and not write:
        raise InputError("`scheduler` needs write=True: Dask workers read the design from the output directory.")
    resources = Resources.from_limits(jobs, memory, scheduler)
    with (
        guard_keyboard_interrupt(),
        threadpool_limits(1),
        TemporaryDirectory(prefix="permscreen-", ignore_cleanup_errors=True) as directory,
        close_inputs_on_exit(),
    ):
        if isinstance(source, Mapping):
            source = _save_data_frames(source, Path(directory, "config"))
        yield _Arguments(load_config(source), resources, adata, None if write else Path(directory))


def _save_data_frames(section: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """Return a copy of a config section in which each DataFrame is the path of a CSV file in `directory`."""
    copy = dict(section)
    for index, (key, value) in enumerate(section.items()):
        if isinstance(value, Mapping):
            copy[key] = _save_data_frames(value, directory / str(index))
        elif isinstance(value, pd.DataFrame):
            directory.mkdir(parents=True, exist_ok=True)
            copy[key] = directory / f"{key if str(key).isidentifier() else index}.csv"
            has_row_labels = value.index.names != [None] or value.index.dtype.kind not in "iu"
            value.to_csv(copy[key], index=has_row_labels and value.index.name not in value.columns)
    return copy


def _create_context(
    arguments: _Arguments,
    *,
    negative_controls: bool = False,
    with_additional_tables: bool = True,
    max_pairs: int | None = None,
) -> RunContext:
    return create_run_context(
        arguments.config,
        arguments.resources,
        arguments.adata,
        negative_controls=negative_controls,
        with_additional_tables=with_additional_tables,
        temporary_directory=arguments.temporary_directory,
        max_pairs=max_pairs,
    )


def _convert_result(result: CommandResult) -> Tables:
    tables = Tables(result.tables)
    tables.record = result.record
    return tables
