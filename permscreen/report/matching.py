"""Whether the outputs of `run`, `calibrate`, `power` and `assign` belong to the same analysis."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from permscreen.report.downsampling import PValueHistogram
from permscreen.report.tables import read_calibration_p_values
from permscreen.results.reading import find_table
from permscreen.results.records import find_record, read_record
from permscreen.screen.methods.registry import get_method_spec

IGNORED_KEYS = frozenset({"output", "format", "report", "seed", "improvement", "power"})
"""Config keys that do not define the test. `improvement` does if `test.method` is `improvement`."""
ASSIGNMENT_KEYS = ("guides", "assignment", "min_posterior")
"""The keys of `perturbations` that determine guide calls."""


@dataclass(frozen=True)
class Calibration:
    """The negative controls that a report shows."""

    p_values: PValueHistogram | None = None
    verdict: Mapping[str, Any] | None = None
    """`verdict` of calibrate.json."""
    is_other_analysis: bool = False
    """Whether its inputs or settings differ from those of the run."""
    has_random_groups: bool = False


def is_same_analysis(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Return whether two records have the same data, algorithm and test settings."""
    if first["fingerprint"] == second["fingerprint"]:  # The fingerprint does not depend on where the files are.
        return True
    has_same_inputs = {**first["fingerprint"], "config": None} == {**second["fingerprint"], "config": None}
    return has_same_inputs and _get_test_settings(first["config"]) == _get_test_settings(second["config"])


def _get_test_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in config.items() if key not in IGNORED_KEYS}
    if get_method_spec(config["test"]["method"]).is_improvement_test:
        settings["improvement"] = {key: value for key, value in config["improvement"].items() if key != "pairs"}
    return settings


def _has_same_guide_calls(
    output_directory: Path, run_record: Mapping[str, Any], assign_record: Mapping[str, Any]
) -> bool:
    """Return whether the run read the table of `assign`, or called guides from the same files with its settings."""
    run_options = run_record["config"]["perturbations"] or {}
    assign_options = assign_record["config"]["perturbations"]
    run_digests = {each["sha256"] for each in run_record["inputs"].values()}
    assign_digests = {
        each["sha256"] for path, each in assign_record["inputs"].items() if path != assign_options.get("guide_table")
    }
    if not assign_digests or not assign_digests <= run_digests:
        return False
    if calls := run_options.get("calls"):
        path = find_table(output_directory, "assign", "assignments")
        if path is None or not path.is_file() or Path(str(calls)).name != path.name:
            return False
        return any(each["bytes"] == path.stat().st_size for each in run_record["inputs"].values())
    return all(run_options.get(key) == assign_options.get(key) for key in ASSIGNMENT_KEYS)


def find_guide_calls(output_directory: Path, run_record: Mapping[str, Any]) -> Mapping[str, int] | None:
    """Return `counts` of assign.json, or None if it is absent or describes other calls than the run used."""
    record = find_record(output_directory, "assign")
    return record["counts"] if record and _has_same_guide_calls(output_directory, run_record, record) else None


def find_calibration(output_directory: Path, run_record: Mapping[str, Any], requested_path: Path | None) -> Calibration:
    """Load `requested_path` or, if it is None, the table in `output_directory` if it belongs to the same analysis."""
    table_path = requested_path or find_table(output_directory, "calibrate", "calibration")
    if table_path is None:
        return Calibration()
    record_path = table_path.with_name("calibrate.json")
    if table_path.stem != "calibration" or not record_path.is_file():
        return Calibration(read_calibration_p_values(table_path)) if requested_path else Calibration()
    record = read_record(record_path)
    is_other_analysis = not is_same_analysis(run_record, record)
    if is_other_analysis and not requested_path:
        return Calibration(is_other_analysis=True)
    return Calibration(
        read_calibration_p_values(table_path, expected_count=record["verdict"]["pairs"]),
        record["verdict"],
        is_other_analysis,
        has_random_groups=record["design"].get("negative_controls") == "random",
    )
