"""Simulated guide UMIs with known carriers, and the accuracy of calls on them."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse


@dataclass(frozen=True)
class Scenario:
    """Means are UMIs of one guide at the median depth. SDs are between cells, on the log scale."""

    guides_per_cell: float = 8
    carrier_mean: float = 60
    carrier_sd: float = 0.7
    ambient_mean: float = 0.02
    ambient_sd: float = 0.5


SCENARIOS = {
    "high MOI": Scenario(),
    "low MOI": Scenario(guides_per_cell=1),
    "plain Poisson": Scenario(carrier_mean=30, carrier_sd=0, ambient_sd=0),
    "deep, much ambient RNA": Scenario(carrier_mean=500, ambient_mean=1),
    "shallow": Scenario(carrier_mean=15),
}


def simulate_umis(scenario, cell_count, guide_count, seed):
    """Return UMIs, library sizes and true carriers. Rates are log-normal, unlike those of the fitted model."""
    rng = np.random.default_rng(seed)
    depths = rng.lognormal(0, 0.4, cell_count)
    umis = []
    truth = []
    for _ in range(guide_count):
        is_carrier = rng.random(cell_count) < scenario.guides_per_cell / guide_count
        rates = scenario.ambient_mean * rng.lognormal(0, scenario.ambient_sd, cell_count)
        rates[is_carrier] += scenario.carrier_mean * rng.lognormal(0, scenario.carrier_sd, is_carrier.sum())
        umis.append(sparse.csr_array(rng.poisson(rates * depths * rng.lognormal(0, 0.3))[None]))
        truth.append(sparse.csr_array(is_carrier[None]))
    return sparse.vstack(umis).T.tocsr(), np.round(10_000 * depths), sparse.vstack(truth).T.tocsr()


def compute_accuracy(calls, truth):
    """Return the recall, and the fraction of calls that are false."""
    true_call_count = calls.multiply(truth).sum()
    return true_call_count / truth.sum(), 1 - true_call_count / calls.sum()
