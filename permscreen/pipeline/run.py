"""`run`, one shard of it, and `merge`. All three fill a result store in the same way."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd

from permscreen.design.plan import Plan
from permscreen.errors import InputError, format_name_list
from permscreen.execution import store_file
from permscreen.execution.checkpoints import CheckpointWriter, get_job_identity
from permscreen.execution.context import RunContext
from permscreen.execution.cost_estimate import log_time_estimate
from permscreen.execution.executor import TaskExecutor
from permscreen.execution.locking import get_job_directory, lock_job
from permscreen.execution.memory import create_pair_allocator
from permscreen.execution.partition import select_shard_pairs
from permscreen.execution.result_store import ResultStore
from permscreen.execution.scheduler import RoundScheduler
from permscreen.execution.shard import Shard
from permscreen.execution.shard_loading import get_shard_directory, load_shards
from permscreen.execution.summaries import Summaries, compute_summaries
from permscreen.execution.target_tracker import TargetResults
from permscreen.io.writers import iter_text_values
from permscreen.pipeline.publishing import CommandResult, execute_command
from permscreen.results import tables
from permscreen.results.columns import convert_integer_labels
from permscreen.results.decisions import Decisions, adjust_q_for_rounding, decide_discoveries
from permscreen.results.ownership import ensure_manifest, validate_destinations
from permscreen.results.records import TIMING_DECIMALS, build_record, get_elapsed_seconds
from permscreen.results.summary_tables import build_summary_tables, get_agreement_columns
from permscreen.results.target_table import build_targets_table
from permscreen.screen.analysis import Ints
from permscreen.screen.effects import is_fold_change
from permscreen.screen.status import Status
from permscreen.screen.stopping import StoppingRule

FORMULA_PREFIXES = ("=", "+", "-", "@")
MAX_LISTED_FORMULAS = 3

log = logging.getLogger(__name__)


def run_analysis(context: RunContext, *, merge: bool = False) -> CommandResult:
    """Test every pair, or finish from shards if `merge`, and publish the result."""
    return execute_command(context, partial(compute_results, merge=merge))


def run_shard(context: RunContext, shard: Shard) -> Path:
    """Test the pairs of `shard`, and return the path of its file."""
    path = shard.get_path(get_shard_directory(context))
    with lock_job(context, shard):
        name = path.relative_to(context.output_directory).as_posix()
        validate_destinations(context.output_directory, [name], [name], context.input_paths)
        ensure_manifest(context.output_directory, context.command)  # Snakemake deletes the record before the merge.
        context.start_fingerprint()
        store = ResultStore(len(context.plan.pairs), create_pair_allocator(context))
        with _fill_store(context, store, shard) as (scheduler, _):
            pair_indices = scheduler.pair_indices
        temporary_path = get_job_directory(context, shard) / path.name
        store_file.save_store(store, pair_indices, get_job_identity(context, shard), temporary_path)
        path.parent.mkdir(exist_ok=True)
        temporary_path.move(path)
    return path


def compute_results(context: RunContext, *, merge: bool = False) -> CommandResult:
    """Return the tables and the record of a run. This writes checkpoints, so the caller holds the job's lock."""
    start_time = perf_counter()
    store = ResultStore(len(context.plan.pairs), create_pair_allocator(context))
    if merge:
        load_shards(context, store)
    stopping = StoppingRule.from_settings(context.settings)
    with _fill_store(context, store, None) as (scheduler, executor):
        main_pairs = scheduler.pair_indices[scheduler.pair_indices < context.plan.pairs.main_rows.stop]
        _validate_any_tested(store.states["status"][main_pairs])
        del main_pairs
        decisions = decide_discoveries(context.plan.pairs, store, scheduler.weights, stopping)
        target_results = scheduler.tracker.compute_results()
        summaries = None
        if not context.negative_controls:
            is_significant = adjust_q_for_rounding(target_results.q_values.copy(), stopping.fdr) <= stopping.fdr
            summaries = compute_summaries(executor, store, scheduler.tracker, decisions.significant, is_significant)
    timings = {
        "planning": round(start_time - context.start_time, TIMING_DECIMALS),
        "testing": get_elapsed_seconds(start_time),
    }
    output_tables = _build_tables(context, store, decisions, target_results, summaries)
    warnings = _list_warnings(context, sum(decisions.blocked_counts), stopping.max_draws)
    for warning in warnings:
        log.warning(warning)
    main_group_count = len(decisions.thresholds) - len(context.plan.additional_tables)
    record = build_record(
        context,
        counts=_count_results(context.plan, output_tables, decisions),
        multiple_testing=context.plan.multiple_testing.to_record(),
        thresholds=decisions.thresholds[:main_group_count],
        notes=[*context.plan.notes, *warnings],
        timings=timings | {"total": get_elapsed_seconds(context.start_time)},
    )
    return CommandResult(output_tables, record)


@contextmanager
def _fill_store(
    context: RunContext, store: ResultStore, shard: Shard | None
) -> Iterator[tuple[RoundScheduler, TaskExecutor]]:
    """Compute all that `store` lacks for the job's pairs, and yield while their responses are still loaded."""
    for note in context.plan.notes:
        log.info(note)
    pair_indices = select_shard_pairs(context.plan.pairs, shard)
    executor = TaskExecutor(context, context.settings, len(pair_indices), get_job_directory(context, shard))
    with CheckpointWriter(context, shard, store) as checkpoints, executor:
        if len(pair_indices) and not len(store.states):
            log_time_estimate(executor, pair_indices)
        is_partial = shard is not None and shard.total > 1
        scheduler = RoundScheduler(store, executor, pair_indices, checkpoints.record_result, is_partial=is_partial)
        scheduler.run_rounds()
        yield scheduler, executor


def _validate_any_tested(statuses: Ints) -> None:
    if not (statuses == Status.TESTED).any():
        status_names = format_name_list(tables.STATUS_NAMES[status] for status in np.unique(statuses))
        raise InputError(
            f"No pair can be tested: their status is {status_names}. Check that the responses have counts "
            "(`test.min_nonzero`), and that treated and comparison cells share strata (`resampling.strata`)."
        )


def _build_tables(
    context: RunContext,
    store: ResultStore,
    decisions: Decisions,
    target_results: TargetResults,
    summaries: Summaries | None,
) -> dict[str, pd.DataFrame]:
    """Return the tables of a run, by their names in the schema."""
    plan = context.plan
    effect_name = "log2_fold_change" if is_fold_change(context.settings) else "effect"
    pair_tables = tables.build_pair_tables(plan, store, decisions, effect_name)
    results = pair_tables["results"]
    hit_rows = tables.rank_hits(results)
    output_tables = {"results": results, "hits": results.iloc[hit_rows].reset_index(drop=True)}
    if summaries is not None:
        output_tables["hits"] = output_tables["hits"].assign(**get_agreement_columns(plan, summaries, hit_rows))
        output_tables |= build_summary_tables(plan, summaries, effect_name)
    improvement = None
    if (improvement_pairs := context.settings.improvement.pairs) != "none":
        rows = hit_rows if improvement_pairs == "significant" else np.arange(len(results))
        output_tables["improvement"] = tables.build_improvement_table(plan, store, results, rows)
        improvement = (output_tables["improvement"], rows)
    output_tables["targets"] = build_targets_table(plan, results, effect_name, target_results, improvement, summaries)
    return output_tables | pair_tables


def _count_pairs(table: pd.DataFrame) -> dict[str, Any]:
    status_counts = table["status"].value_counts(sort=False)
    return {
        "pairs": len(table),
        "tested": status_counts["tested"],
        "significant": table["significant"].sum(),
        "status": status_counts[status_counts > 0].to_dict(),
        "permutations": table["n_permutations"].sum(),
    }


def _count_results(plan: Plan, output_tables: dict[str, pd.DataFrame], decisions: Decisions) -> dict[str, Any]:
    """Return the record's `counts`. `tested` and `significant` include the positive controls."""
    results = output_tables["results"]
    counts = _count_pairs(results) | {"blocked_by_cap": sum(decisions.blocked_counts)}
    for table in plan.additional_tables:
        counts[table.name] = _count_pairs(output_tables[table.name]) | {
            "threshold": decisions.thresholds[table.fdr_group]
        }
    if "pair_type" in results and (is_control := results["pair_type"] == "positive_control").any():
        counts["positive_controls"] = {
            "pairs": is_control.sum(),
            "tested": (results["status"][is_control] == "tested").sum(),
            "significant": results["significant"][is_control].sum(),
        }
    if "significant" in (targets := output_tables["targets"]):
        counts["targets"] = {"tested": targets["p_value"].count(), "significant": targets["significant"].sum()}
    return counts


def _list_warnings(context: RunContext, blocked_count: int, max_draws: int) -> list[str]:
    warnings = []
    if blocked_count:
        warnings.append(
            f"The cap of {max_draws:,} permutations may be blocking discoveries: {blocked_count:,} of the pairs "
            "reached it undecided. Set `resampling.method: adaptive` and `resampling.max_permutations: auto`."
        )
    label_texts = iter_text_values(convert_integer_labels(context.plan.pairs.labels))
    formulas = [text for text in dict.fromkeys(label_texts) if len(text) > 1 and text.startswith(FORMULA_PREFIXES)]
    if formulas and context.config.format == "tsv" and context.writes_files:
        warnings.append(
            f"A spreadsheet may parse {format_name_list(formulas, MAX_LISTED_FORMULAS)} as a formula. "
            "`permscreen export OUT --to FILE.xlsx` writes a workbook in which names stay text."
        )
    return warnings
