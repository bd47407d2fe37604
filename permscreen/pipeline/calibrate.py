"""`calibrate`: the analysis of `run` on negative-control pairs, and a verdict on it."""

from functools import partial
from typing import Any

import pandas as pd

from permscreen.execution.context import RunContext
from permscreen.pipeline.publishing import CommandResult, execute_command
from permscreen.pipeline.report_update import update_report
from permscreen.pipeline.run import compute_results
from permscreen.report.matching import is_same_analysis
from permscreen.report.verdict import add_table_verdicts, describe_target_verdict, describe_verdict
from permscreen.results.schema import CALIBRATION_PREFIX
from permscreen.screen.calibration import CalibrationVerdict, assess_calibration, assess_target_calibration


def run_calibration(context: RunContext, *, merge: bool = False) -> CommandResult:
    """Test the negative controls of `context`, publish the result, and update the report of a matching run."""
    result = execute_command(context, partial(_compute_calibration, merge=merge))
    update_report(context, partial(is_same_analysis, result.record))
    return result


def _compute_calibration(context: RunContext, *, merge: bool) -> CommandResult:
    result = compute_results(context, merge=merge)
    record = result.record.copy()
    tables = {"calibration": result.tables["results"]}
    verdict = _assess_table(tables["calibration"], context.config.fdr)
    table_verdicts = {}
    for table in context.plan.additional_tables:
        tables[CALIBRATION_PREFIX + table.name] = result.tables[table.name]
        table_verdicts[table.name] = _assess_table(result.tables[table.name], context.config.fdr)
    record["verdict"] = (
        verdict.to_record()
        | {name: table_verdict.to_record() for name, table_verdict in table_verdicts.items()}
        | {"sentences": add_table_verdicts(describe_verdict(verdict, record), table_verdicts)}
    )
    if any(table_verdict.outcome == "fail" for table_verdict in table_verdicts.values()):
        record["verdict"]["outcome"] = "fail"
    if target_verdict := _assess_targets(result.tables["targets"], context.config.fdr):
        record["verdict"]["targets"] = target_verdict
        record["verdict"]["sentences"].append(describe_target_verdict(target_verdict))
    return CommandResult(tables, record)


def _assess_targets(targets: pd.DataFrame, fdr: float) -> dict[str, Any] | None:
    """Return the verdict on the target test, or None if no group got that test."""
    if "q_value" not in targets or targets["q_value"].isna().all():
        return None
    tested = targets.dropna(subset="q_value")
    max_overlap = int(tested["target"].astype(str).str.split("&").explode().value_counts().max())
    p_values, q_values = tested[["p_value", "q_value"]].to_numpy(float).T
    return assess_target_calibration(p_values, q_values, max_overlap, fdr)


def _assess_table(table: pd.DataFrame, fdr: float) -> CalibrationVerdict:
    tested = table.loc[table["status"] == "tested", ["target", "response", "p_value", "q_value"]]
    return assess_calibration(
        p_values=tested["p_value"].to_numpy(float),
        q_values=tested["q_value"].to_numpy(float),
        groups=pd.factorize(tested["target"])[0],
        responses=pd.factorize(tested["response"])[0],
        fdr=fdr,
    )
