"""Predicted power on real counts: Papalexi's control cells, with a change planted in a random group of them.

    uv run python -m benchmarks.power_real [--groups N]

Keeping each UMI with probability 1/f divides a mean by f. The group is thinned for a decrease, and the other cells
for an increase.
"""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
import pandas as pd

from benchmarks.measurement import print_table
from benchmarks.real_screens import CONFIGS
from permscreen.config import load_config
from permscreen.config.settings import Settings
from permscreen.execution.context import create_run_context
from permscreen.execution.resources import Resources
from permscreen.screen.analysis import Analysis, Exposure, Response
from permscreen.screen.methods import create_method
from permscreen.screen.power import PowerCurve
from permscreen.screen.power_design import PairDesignBuilder
from simulation.power import FIRST_EXPOSURE, is_hit

FOLD_CHANGE = 2
THRESHOLD = 0.006
"""About that of the screen's own run."""
GROUP_SIZES = (50, 150, 500)
BAND_EDGES = (0, 0.2, 0.5, 0.8, 0.95, 1)


def run_trials(
    analysis: Analysis, counts: np.ndarray, settings: Settings, rng: np.random.Generator
) -> Iterator[tuple[str, float, bool]]:
    """Yield each gene's direction, its power predicted before the change is planted, and whether it is then a hit."""
    method = create_method(analysis, settings)
    builder = PairDesignBuilder(analysis, settings)
    is_treated = analysis.pool < 0
    for original in counts:
        thinned = rng.binomial(original.astype(int), 1 / FOLD_CHANGE).astype(float)
        for direction, sign, baseline, changed in (("down", -1, original, thinned), ("up", 1, thinned, original)):
            if np.count_nonzero(baseline) >= settings.test.min_nonzero:
                design = builder.build_design(Response("gene", baseline), FIRST_EXPOSURE)
                power = PowerCurve(design, np.array([THRESHOLD / 2])).compute_power(sign * np.log(FOLD_CHANGE))
                planted = Response("gene", np.where(is_treated, changed, baseline))
                yield direction, power.item(), is_hit(method, planted, THRESHOLD)


@click.command()
@click.option("--groups", "group_count", default=6, show_default=True, help="Of each size.")
def main(group_count: int) -> None:
    """Print predicted and observed power in percent, by band of predicted power."""
    with TemporaryDirectory() as directory:
        config = load_config(CONFIGS / "papalexi2021.yaml").model_copy(update={"output": Path(directory)})
        context = create_run_context(config, Resources.from_limits())
        (subset,) = context.plan.subsets
        (controls,) = subset.analysis.pools
        genes = range(context.dataset.responses.shape[1])
        columns = context.dataset.responses.load_columns(genes, context.resources.memory, 1)
        counts = np.array([subset.extract_response(columns[gene])[controls] for gene in genes])
    rng = np.random.default_rng(0)
    full = subset.analysis
    strata = np.unique(full.strata[controls], return_inverse=True)[1]
    rows = []
    for index, size in enumerate(np.repeat(GROUP_SIZES, group_count)):
        is_treated = rng.permutation(len(controls)) < size
        exposure = Exposure(f"group {index}", np.flatnonzero(is_treated))
        analysis = Analysis(full.group[controls], full.z[controls], strata, np.where(is_treated, -1, 0), (exposure,))
        rows += [(size, *trial) for trial in run_trials(analysis, counts, context.config, rng)]

    table = pd.DataFrame(rows, columns=["size", "direction", "predicted", "observed"])
    bands = [f"{100 * low:g}–{100 * high:g}%" for low, high in pairwise(BAND_EDGES)]
    table["band"] = pd.cut(table["predicted"], BAND_EDGES, labels=bands, include_lowest=True)
    groups = table.groupby(["size", "direction", "band"])
    means = 100 * groups[["predicted", "observed"]].mean()
    cells = means.apply("{0.predicted:.0f} / {0.observed:.0f}".format, axis=1) + groups.size().map(" ({:,})".format)
    print(f"By predicted power for a {FOLD_CHANGE}-fold change: predicted / observed in %, and the number of pairs.\n")
    print_table(["Treated", "Change", *bands], cells.unstack(fill_value="").reset_index().itertuples(index=False))


if __name__ == "__main__":
    main()
