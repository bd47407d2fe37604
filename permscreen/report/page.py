"""Rendering of the HTML page and the figure files."""

import re
from base64 import b64encode
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from permscreen.io.writers import write_atomically
from permscreen.report import descriptions, plotting, targets
from permscreen.report.data import ReportData
from permscreen.report.page_tables import encode_page_tables
from permscreen.report.panels import PANEL_BUILDERS, Panel

SECTIONS = ("summary", "targets", "figures", "hits", "additional_tables", "guide_calls", "design", "notes", "methods")
"""The templates in templates/sections, in page order."""

LEADING_PANELS = ("targets", "clusters")
"""The panels that precede the table of targets."""


@dataclass(frozen=True)
class RenderedPanel:
    name: str
    panel: Panel
    svg: bytes
    is_wide: bool

    @property
    def data_url(self) -> str:
        return "data:image/svg+xml;base64," + b64encode(self.svg).decode()


def write_page(data: ReportData, directory: Path) -> Path:
    """Write report.html and the figures to `directory`, and return the path of the page."""
    panels = {}
    for name, build_panel in PANEL_BUILDERS.items():
        if panel := build_panel(data):
            svg, width = plotting.render_svg(panel.draw_figure)
            panels[name] = RenderedPanel(name, panel, svg, is_wide=width > plotting.WIDTH + 1)

    # Each template is rendered once, so optimizing it costs more than it saves.
    environment = Environment(
        loader=PackageLoader("permscreen.report"), autoescape=True, undefined=StrictUndefined, optimized=False
    )
    environment.filters |= {"format_value": descriptions.format_value, "format_count": descriptions.format_count}
    environment.filters["mark_code"] = _mark_code
    page = environment.get_template("page.html").render(
        data=data,
        record=data.record,
        descriptions=descriptions,
        sections=SECTIONS,
        leading_panels=[panel for name, panel in panels.items() if name in LEADING_PANELS],
        other_panels=[panel for name, panel in panels.items() if name not in LEADING_PANELS],
        tables=encode_page_tables(data),
        settings={
            "format": data.record["config"]["format"],
            "sampleNoun": data.tables.sample_noun,
            "minScore": targets.MIN_SCORE,
            "scoreBinWidth": targets.SCORE_BIN_WIDTH,
            "scoreBinCount": targets.SCORE_BIN_COUNT,
        },
        read_asset=_read_asset,
    )
    for name, rendered_panel in panels.items():
        _write_file(directory / "figures" / f"{name}.svg", rendered_panel.svg)
    _write_file(directory / "report.html", page.encode())
    return directory / "report.html"


def _mark_code(text: str) -> Markup:
    """Escape `text`, and convert its spans in backticks to code elements."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text)))


def _read_asset(name: str) -> Markup:
    """Return a style sheet or a script of the package. As a template, it would be compiled on every run."""
    return Markup(files("permscreen.report").joinpath("templates", name).read_text(encoding="utf-8"))


def _write_file(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
