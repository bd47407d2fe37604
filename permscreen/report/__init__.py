"""report.html and its figures, built from the tables of an output directory.

To add a figure, register a builder in `panels.PANEL_BUILDERS`. To add a section, put a template in
`templates/sections/` and list it in `page.SECTIONS`. Both receive `data.ReportData`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from permscreen.report.data import load_report_data
from permscreen.report.panels import PANEL_BUILDERS

FIGURE_NAMES = tuple(PANEL_BUILDERS)


def write_report(
    output_directory: Path,
    record: Mapping[str, Any],
    calibration: Path | None = None,
    frames: Mapping[str, pd.DataFrame] | None = None,
    destination: Path | None = None,
) -> Path:
    """Write report.html and figures/*.svg for a finished run, and return the path of the page.

    Parameters
    ----------
    output_directory : Path
        The directory of the run's tables.
    record : mapping
        The contents of run.json.
    calibration : Path, optional
        A table of `calibrate`. By default, the one in `output_directory` if it belongs to the same analysis.
    frames : mapping of str to DataFrame, optional
        Tables that are still in memory, by name. They are not read from `output_directory`.
    destination : Path, optional
        The directory to write to. By default `output_directory`.
    """
    from permscreen.report.page import write_page  # It imports jinja2 and matplotlib.

    return write_page(load_report_data(output_directory, record, calibration, frames), destination or output_directory)
