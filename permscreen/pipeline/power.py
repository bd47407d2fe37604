"""`power`: each pair's probability of detecting a change, and its smallest detectable change."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from permscreen.config.settings import Settings
from permscreen.execution.backends import map_in_threads
from permscreen.execution.context import RunContext
from permscreen.execution.executor import ResponseFunction, map_pairs
from permscreen.execution.spill import PairArrayAllocator
from permscreen.kernels.losses import create_permutation_state
from permscreen.pipeline.publishing import CommandResult, execute_command
from permscreen.pipeline.report_update import update_report
from permscreen.report.matching import is_same_analysis
from permscreen.results.columns import prefix_labels
from permscreen.results.reading import read_recorded_table
from permscreen.results.records import Record, build_record, find_record
from permscreen.results.tables import build_status_column, get_sample_sizes
from permscreen.screen.analysis import Analysis, Floats, Ints, Response
from permscreen.screen.methods import create_method
from permscreen.screen.methods.registry import get_side
from permscreen.screen.methods.sample_score import uses_sample_statistic
from permscreen.screen.power import MIN_RELIABLE_TREATED, PowerCurve, validate_power_settings
from permscreen.screen.power_design import PairDesign, PairDesignBuilder
from permscreen.screen.status import Status
from permscreen.screen.stopping import StoppingRule

PAIR_BATCH_SIZE = 2**14
"""Small enough for the arrays of a bisection to stay in cache."""
DECIMAL_COUNT = 4

log = logging.getLogger(__name__)


class _Thresholds(NamedTuple):
    """The largest p-value of a hit."""

    by_group: Floats
    """For each FDR group, at a weight of 1."""
    down: Floats
    up: Floats
    """For each pair, in each direction."""
    note: str


def run_power_analysis(context: RunContext) -> CommandResult:
    """Compute and publish power.tsv and power.json, and update the report of a matching run."""
    context = replace(context, command="power")
    for subset in context.plan.subsets:
        validate_power_settings(subset.analysis, context.config)
    result = execute_command(context, _compute_power_table)
    update_report(context, partial(is_same_analysis, result.record))
    return result


def _compute_power_table(context: RunContext) -> CommandResult:
    pairs = context.plan.pairs
    columns = map_pairs(context, _create_design_function)
    design = PairDesign._make(columns[name] for name in PairDesign._fields)
    status = np.where(np.isnan(columns["status"]), pairs.status, columns["status"]).astype(np.uint8)
    tested = np.flatnonzero(status == Status.TESTED)
    thresholds = _find_thresholds(context, tested)
    estimates = _estimate_power(context, design, thresholds, tested)
    table = prefix_labels(pairs.labels).assign(
        status=build_status_column(status),
        n_treated=get_sample_sizes(context.plan, PairArrayAllocator())["n_treated"],
        p_threshold=np.where(status == Status.TESTED, np.maximum(thresholds.down, thresholds.up), np.nan),
        **estimates,
    )

    notes = [thresholds.note]
    if small_count := np.count_nonzero(design.treated_count[tested] < MIN_RELIABLE_TREATED):
        notes.append(
            f"Pairs with under {MIN_RELIABLE_TREATED} treated samples: {small_count:,}. Their power rests on a noisy "
            "estimate of the variance."
        )
        log.warning(notes[-1])
    counts = {"pairs": len(table), "tested": len(tested)}
    for name, values in estimates.items():
        if name.startswith("power_"):
            counts[name.replace("power_", "powered_")] = int(np.sum(values >= context.config.power.goal))
    notes += context.plan.notes
    record = build_record(context, counts=counts, thresholds=thresholds.by_group.tolist(), notes=notes)
    return CommandResult({"power": table}, record)


def _create_design_function(analysis: Analysis, settings: Settings) -> ResponseFunction:
    """Return a function that gives each pair's `PairDesign`, and the status that the test gives it."""
    method = create_method(analysis, settings)
    builder = PairDesignBuilder(analysis, settings)

    def build_columns(response: Response, exposures: Ints) -> dict[str, Any]:
        state = create_permutation_state(len(exposures), 0)
        method.run_permutations(response, exposures, state, 0)
        return {"status": state.status, **builder.build_design(response, exposures)._asdict()}

    return build_columns


def _find_thresholds(context: RunContext, tested: Ints) -> _Thresholds:
    config = context.config
    fdr_group = context.plan.pairs.fdr_group
    weighting = context.plan.multiple_testing
    group_sizes = np.bincount(fdr_group[tested], minlength=fdr_group.max() + 1)
    if config.power.threshold != "auto":
        by_group = np.full(len(group_sizes), config.power.threshold)
        return _Thresholds(by_group, by_group[fdr_group], by_group[fdr_group], "The threshold is `power.threshold`.")

    down_weights: Floats | float = 1.0 if weighting.prior_weights is None else weighting.prior_weights.astype(float)
    up_weights = down_weights
    if (run := find_record(context.output_directory, "run")) and is_same_analysis(run, build_record(context)):
        by_group = np.array(run["thresholds"])
        note = "The threshold is that of BH in the finished run."
        if weighting.weight_source == "learned":
            down_weights, up_weights = _read_learned_weights(context, run)
            note += (
                " It is multiplied by each pair's weight in the direction of its observed effect, and by the smaller "
                "of that weight and 1 in the other direction."
            )
    else:
        by_group = config.fdr / np.maximum(group_sizes, 1)
        note = (
            f"{context.output_directory} has no finished run of this analysis, so the threshold is that of a single "
            "hit, fdr / pairs. A run with more hits has more power."
        )
    down, up = (np.minimum(by_group[fdr_group] * weights, 1) for weights in (down_weights, up_weights))
    return _Thresholds(by_group, down, up, note)


def _read_learned_weights(context: RunContext, run: Record) -> tuple[Floats, Floats]:
    """Return each pair's weight for a decrease and for an increase. A run records only the observed direction's."""
    names = ["statistic", "weight"]
    batches = read_recorded_table(context.output_directory, run, "results", names)
    statistics, weights = np.concatenate([batch.reindex(columns=names).to_numpy(np.float64) for batch in batches]).T
    weights = np.nan_to_num(weights, nan=1.0)
    opposite_weights = np.minimum(weights, 1)
    return np.where(statistics < 0, weights, opposite_weights), np.where(statistics < 0, opposite_weights, weights)


def _estimate_power(
    context: RunContext, design: PairDesign, thresholds: _Thresholds, tested: Ints
) -> dict[str, Floats]:
    """Return the estimate columns of power.tsv."""
    config = context.config
    stopping = StoppingRule.from_settings(config)
    min_p_value = stopping.compute_p_values(np.array([stopping.max_draws]), np.array([0]))

    def get_levels(pair_thresholds: Floats, *, is_tested_tail: bool) -> Floats:
        return np.where(is_tested_tail & (pair_thresholds >= min_p_value), pair_thresholds / stopping.sides, 0)

    side = get_side(config)
    is_gaussian = config.test.family == "gaussian"
    is_pseudobulk = uses_sample_statistic(context.plan.subsets[0].analysis, config)
    requested = config.power.effect if is_gaussian else config.power.fold_change
    changes = np.array(requested) if is_gaussian else np.log(requested)
    effect_name = "effect" if is_gaussian else "log2_fold_change"
    effect_unit = 1.0 if is_gaussian else np.log(2)

    def estimate_batch(pairs: Ints) -> tuple[Ints, dict[str, Floats]]:
        batch_design = PairDesign._make(column[pairs] for column in design)
        down_levels = get_levels(thresholds.down[pairs], is_tested_tail=side != "right")
        down = PowerCurve(batch_design, down_levels, is_gaussian, is_pseudobulk)
        up = replace(down, level=get_levels(thresholds.up[pairs], is_tested_tail=side != "left"))
        estimates = {
            "power_down": down.compute_power(-abs(changes[0])),
            "power_up": up.compute_power(abs(changes[0])),
            f"detectable_{effect_name}_down": down.find_detectable_change(-1, config.power.goal) / effect_unit,
            f"detectable_{effect_name}_up": up.find_detectable_change(1, config.power.goal) / effect_unit,
        }
        if len(requested) > 1:
            for value, change in zip(requested, changes, strict=True):
                estimates[f"power_at_{value:g}"] = (up if change > 0 else down).compute_power(change)
        return pairs, estimates

    columns = {name: np.full(len(design.treated_count), np.nan) for name in estimate_batch(tested[:0])[1]}
    batches = (tested[start : start + PAIR_BATCH_SIZE] for start in range(0, len(tested), PAIR_BATCH_SIZE))
    for pairs, estimates in map_in_threads(estimate_batch, batches, context.resources.jobs):
        for name, values in estimates.items():
            columns[name][pairs] = values.round(DECIMAL_COUNT)
    return columns
