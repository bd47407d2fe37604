"""Simulated null wells whose sizes differ between treated and control, and the rejection rates on them."""

import numpy as np

from permscreen.config.settings import Settings
from permscreen.kernels.losses import create_permutation_state
from permscreen.screen.analysis import Analysis, Exposure, Response
from permscreen.screen.methods import create_method

LEVELS = (0.05, 0.01, 0.001)
TARGET_COUNT = 10
TREATED_WELLS = 6
CONTROL_WELLS = 40
LOG_SIZE_SD = 0.5
CELL_DISPERSION = 0.2
MAX_LOSSES = 15


def measure_rejection_rates(
    treated_cells: int, control_cells: int, well_sd: float, test: dict[str, str], gene_count: int
) -> list[float]:
    """Return the fraction of null pairs with a p-value within each of `LEVELS`. Well sizes are log-normal."""
    rng = np.random.default_rng(0)
    target = np.repeat(np.arange(-1, TARGET_COUNT), [CONTROL_WELLS] + [TREATED_WELLS] * TARGET_COUNT)
    median_cells = np.where(target < 0, control_cells, treated_cells)
    cell_counts = np.ceil(median_cells * rng.lognormal(0, LOG_SIZE_SD, len(target))).astype(np.int64)
    is_gaussian = test.get("family") == "gaussian"
    zeros = np.zeros(len(target), np.int64)
    analysis = Analysis(
        group=zeros,
        z=np.empty((len(target), 0)),
        strata=zeros,
        pool=np.where(target < 0, 0, -1),
        exposures=tuple(Exposure(str(index), np.flatnonzero(target == index)) for index in range(TARGET_COUNT)),
        offset=None if is_gaussian else np.log(cell_counts),
        cell_counts=cell_counts,
    )
    method = create_method(analysis, Settings.model_validate({"test": test}))
    p_values = []
    for gene in range(gene_count):
        well_effects = rng.normal(0, well_sd, len(target))
        if is_gaussian:
            y = rng.normal(well_effects, cell_counts**-0.5)
        else:
            mean = np.exp(rng.uniform(np.log(0.02), np.log(3)) + well_effects)
            y = rng.poisson(rng.gamma(cell_counts / CELL_DISPERSION, CELL_DISPERSION * mean)).astype(float)
        state = create_permutation_state(TARGET_COUNT, MAX_LOSSES)
        limit = round(2 * MAX_LOSSES / min(LEVELS))
        method.run_permutations(Response(str(gene), y), np.arange(TARGET_COUNT), state, limit)
        p_values.append(2 * MAX_LOSSES / state.draws[state.draws > 0])
    return [float(np.mean(np.concatenate(p_values) <= level)) for level in LEVELS]
