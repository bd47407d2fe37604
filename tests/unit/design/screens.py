"""Small screens in memory, and their plans."""

import anndata as ad
import numpy as np
import pandas as pd

from permscreen.config import load_config
from permscreen.design.planner import build_plan
from permscreen.io.dataset import open_dataset
from permscreen.screen.status import Status

GENES = ["G0", "G1", "G2"]


def make_screen(labels=None, var=None, **columns):
    """Return an AnnData, by default with 40 controls and the targets A and B with 10 cells each."""
    labels = ["NT"] * 40 + ["A"] * 10 + ["B"] * 10 if labels is None else labels
    rng = np.random.default_rng(0)
    cell_count = len(labels)
    var = pd.DataFrame(index=GENES) if var is None else var
    depth = rng.integers(1000, 9000, cell_count) if cell_count > 20 else 5000  # Too few cells for a covariate.
    obs = pd.DataFrame({"target": labels, "n_umis": depth, **columns})
    return ad.AnnData(rng.poisson(3, (cell_count, len(var))), obs.set_axis([f"c{i}" for i in range(cell_count)]), var)


def plan_screen(adata, negative_controls=False, form=None, perturbations=None, **keys):
    """Plan `adata`. `perturbations` extends `form`, which defaults to the column `target` with the control NT."""
    form = {"column": "target", "control": "NT"} if form is None else form
    return plan_config({"perturbations": form | (perturbations or {}), **keys}, adata, negative_controls)


def plan_config(document, adata=None, negative_controls=False):
    config = load_config(document)
    return build_plan(config, open_dataset(config.data, adata), negative_controls)


def get_exposures(plan, part=0):
    return {exposure.name: exposure for exposure in plan.subsets[part].analysis.exposures}


def get_treated_cells(plan, part=0):
    """Return the treated rows of each exposure."""
    return {
        name: plan.subsets[part].cells[exposure.treated].tolist()
        for name, exposure in get_exposures(plan, part).items()
    }


def get_pool_cells(plan, number=0):
    return plan.subsets[0].cells[plan.subsets[0].analysis.pools[number]].tolist()


def get_pair_rows(plan, *columns):
    """Return the pairs as tuples of their labels, or of `status`."""
    table = plan.pairs.labels.astype(object).assign(status=[Status(code).name.lower() for code in plan.pairs.status])
    return list(table[list(columns or ("target", "response"))].itertuples(index=False, name=None))


def has_note(plan, text):
    return any(text in note for note in plan.notes)


def write_lines(directory, name, *lines):
    (directory / name).write_text("\n".join(lines) + "\n")
    return directory / name
