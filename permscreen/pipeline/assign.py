"""`assign`: guide calls, as a table that `perturbations.calls` reads back."""

from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd

from permscreen.config import Config
from permscreen.design.perturbations.assignment import call_guides, read_guide_umis
from permscreen.design.perturbations.guide_table import build_guide_table_from_features, read_guide_table
from permscreen.errors import InputError
from permscreen.execution.context import CommandContext
from permscreen.execution.resources import Resources
from permscreen.io.dataset import open_dataset
from permscreen.pipeline.publishing import CommandResult, execute_command
from permscreen.pipeline.report_update import update_report
from permscreen.report.matching import find_guide_calls
from permscreen.results.records import build_record


def run_assignment(
    config: Config, resources: Resources, adata: Any = None, *, temporary_directory: Path | None = None
) -> CommandResult:
    """Call guides from their UMI counts, and publish the result unless `temporary_directory` is set."""
    start_time = perf_counter()
    options = config.perturbations
    if options is None or options.guides is None:
        raise InputError("`assign` needs guide UMI counts. Name them under perturbations.guides, such as mod/guide.")
    dataset = open_dataset(config.data, adata)
    table_paths = [options.guide_table] if isinstance(options.guide_table, Path) else []
    context = CommandContext(
        command="assign",
        config=config,
        dataset=dataset,
        resources=resources,
        input_paths=[*dataset.paths, *table_paths],
        start_time=start_time,
        adata=adata,
        temporary_directory=temporary_directory,
    )
    result = execute_command(context, _compute_assignments)
    update_report(context, lambda run_record: find_guide_calls(context.output_directory, run_record) is not None)
    return result


def _compute_assignments(context: CommandContext) -> CommandResult:
    dataset = context.dataset
    options = context.config.perturbations
    assert options is not None and options.guides is not None
    features = dataset.read_features(options.guides)
    if options.guide_table is None:
        guide_table = build_guide_table_from_features(features, dataset)
    else:
        guide_table = read_guide_table(options.guide_table, dataset, options.guide_table_columns, features.index)
    calls, calling_notes = call_guides(dataset, options.guides, options.assignment_options)

    called_umis = read_guide_umis(dataset, options.guides).multiply(calls).tocoo()
    called_umis.sum_duplicates()  # This also sorts, by cell and then by guide.
    table = pd.DataFrame({"cell_barcode": dataset.obs.index[called_umis.row], "guide": features.index[called_umis.col]})
    table["n_umis"] = called_umis.data.astype(np.int64)
    if guide_table is not None:
        table = table.merge(guide_table[["guide", "target"]].drop_duplicates(), how="left")
        table.insert(2, "target", table.pop("target"))

    guides_per_cell = calls.sum(axis=1)
    counts = {
        "cells": len(guides_per_cell),
        "guides": len(features),
        "calls": calls.nnz,
        "cells_with_no_guide": np.count_nonzero(guides_per_cell == 0),
        "cells_with_one_guide": np.count_nonzero(guides_per_cell == 1),
        "cells_with_several_guides": np.count_nonzero(guides_per_cell > 1),
        "guides_with_no_cells": np.count_nonzero(calls.sum(axis=0) == 0),
    }
    record = build_record(context, counts=counts, notes=[*dataset.notes, *calling_notes])
    return CommandResult({"assignments": table}, record)
