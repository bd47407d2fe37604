"""Which perturbations change which genes: fast, calibrated permutation tests.

`run`, `check`, `calibrate`, `power`, `assign` and `export` do what the commands of those names do. `to_anndata`
converts the tables of a run, and `plot_volcano` and `plot_expression` return the figures of `permscreen plot`. All
are loaded on first use, so that the command line starts without importing pandas.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from permscreen.errors import InputError

if TYPE_CHECKING:
    from permscreen.pipeline.api import assign, calibrate, check, plot_expression, power, run
    from permscreen.pipeline.export import export, to_anndata
    from permscreen.pipeline.plot import plot_volcano

__all__ = [
    "InputError",
    "assign",
    "calibrate",
    "check",
    "export",
    "plot_expression",
    "plot_volcano",
    "power",
    "run",
    "to_anndata",
]

_FUNCTION_MODULES = {
    **dict.fromkeys(("assign", "calibrate", "check", "plot_expression", "power", "run"), "permscreen.pipeline.api"),
    **dict.fromkeys(("export", "to_anndata"), "permscreen.pipeline.export"),
    "plot_volcano": "permscreen.pipeline.plot",
}


def __getattr__(name: str) -> Any:
    if name not in _FUNCTION_MODULES:
        raise AttributeError(f"module 'permscreen' has no attribute {name!r}")
    return getattr(import_module(_FUNCTION_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
