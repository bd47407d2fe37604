"""Simulated screens whose improvement in fit, Ψ, is known."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit

from permscreen.config.settings import Settings
from permscreen.screen.analysis import Analysis, Exposure, Floats, Ints, Response
from permscreen.screen.improvement import ImprovementEstimator

CONTROL_COUNT = 4000
BATCH_COUNT = 4
DEPTH_BIN_COUNT = 30
DEPTH_SD = 0.4
NEGATIVE_BINOMIAL_SIZE = 2.0
EXPOSURE_INDICES = np.array([0])
VARIANTS = {"default": {}, "paper": {"interval": "paper", "null_draws": "multiplier", "roughness_cost": 1}}

type Shape = Callable[[Floats, Ints], Floats]
SHAPES: dict[str, Shape] = {
    "constant": lambda depth, batch: np.ones(len(depth)),
    "flips with depth": lambda depth, batch: depth / DEPTH_SD,
    "flips with batch": lambda depth, batch: np.where(batch % 2, 1.0, -1.0),
}


def compute_propensity(treated: int, depth: Floats, batch: Ints) -> Floats:
    """Deeper cells and later batches are treated more often, and both also move the genes."""
    return expit(np.log(treated / CONTROL_COUNT) + 0.5 * depth + 0.2 * (batch - 1.5) - 0.04)


@dataclass(frozen=True)
class Gene:
    """A negative binomial gene whose log mean moves by effect·shape, or with no `mean` a score with unit noise."""

    treated: int
    mean: float | None
    effect: float = 0.0
    shape: str = "constant"

    def compute_center(self, x: Floats | float, depth: Floats, batch: Ints) -> Floats:
        linear = depth + 0.15 * (batch - 1.5) + x * self.effect * SHAPES[self.shape](depth, batch)
        return linear + np.sin(4 * depth) if self.mean is None else self.mean * np.exp(linear)

    def draw_values(self, rng: np.random.Generator, x: Floats, depth: Floats, batch: Ints) -> Floats:
        center = self.compute_center(x, depth, batch)
        if self.mean is None:
            return rng.normal(center)
        return rng.negative_binomial(
            NEGATIVE_BINOMIAL_SIZE, NEGATIVE_BINOMIAL_SIZE / (NEGATIVE_BINOMIAL_SIZE + center)
        ).astype(float)

    def compute_expectation(self, x: float, depth: Floats, batch: Ints) -> Floats:
        center = self.compute_center(x, depth, batch)
        if self.mean is None:
            return center
        counts = np.arange(3000)[:, None]
        return (
            stats.nbinom.pmf(counts, NEGATIVE_BINOMIAL_SIZE, NEGATIVE_BINOMIAL_SIZE / (NEGATIVE_BINOMIAL_SIZE + center))
            * np.log1p(counts * np.exp(-depth))
        ).sum(axis=0)


@cache
def compute_true_improvement(gene: Gene) -> float:
    """Ψ = E[e(1 − e)τ²], by quadrature over depth."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(21)
    depth = np.tile(DEPTH_SD * nodes, BATCH_COUNT)
    batch = np.repeat(np.arange(BATCH_COUNT), len(nodes))
    e = compute_propensity(gene.treated, depth, batch)
    tau = gene.compute_expectation(1, depth, batch) - gene.compute_expectation(0, depth, batch)
    return float(np.average(e * (1 - e) * tau**2, weights=np.tile(weights, BATCH_COUNT)))


class Screen:
    """One target of about `treated` cells, and its controls."""

    def __init__(self, treated: int, counts: bool, rng: np.random.Generator) -> None:
        sample_count = CONTROL_COUNT + treated
        self.rng = rng
        self.depth = rng.normal(0, DEPTH_SD, sample_count)
        self.batch = rng.integers(BATCH_COUNT, size=sample_count)
        self.x = rng.random(sample_count) < compute_propensity(treated, self.depth, self.batch)
        self.analysis = Analysis(
            group=self.batch,
            z=np.column_stack([self.depth, 0.6 * self.depth + rng.normal(0, 0.05, sample_count)]),
            strata=self.batch * DEPTH_BIN_COUNT + self.depth.argsort().argsort() * DEPTH_BIN_COUNT // sample_count,
            pool=np.where(self.x, -1, 0),
            exposures=(Exposure(f"target {rng.integers(2**32)}", np.flatnonzero(self.x)),),
            library_size=np.exp(self.depth) if counts else None,
        )

    def draw_response(self, gene: Gene) -> Response:
        return Response("gene", gene.draw_values(self.rng, self.x, self.depth, self.batch))


def simulate_estimates(genes: list[Gene], replicates: int, variants: dict[str, dict], seed: int = 0) -> pd.DataFrame:
    """One row for each replicate, gene (by index) and variant of the settings."""
    rng = np.random.default_rng(seed)
    rows = []
    settings = {name: Settings.model_validate({"improvement": options}) for name, options in variants.items()}
    designs = [(gene.treated, gene.mean is not None) for gene in genes]
    for design in list(dict.fromkeys(designs)) * replicates:
        screen = Screen(*design, rng)
        estimators = {name: ImprovementEstimator(screen.analysis, item) for name, item in settings.items()}
        for gene_index in (gene_index for gene_index, item in enumerate(designs) if item == design):
            response = screen.draw_response(genes[gene_index])
            for name, estimator in estimators.items():
                results = {
                    key: values[0] for key, values in estimator.estimate_pairs(response, EXPOSURE_INDICES).items()
                }
                rows.append(
                    {
                        "gene": gene_index,
                        "variant": name,
                        "truth": compute_true_improvement(genes[gene_index]),
                        **results,
                    }
                )
    table = pd.DataFrame(rows)
    table["covered"] = table.truth.between(table.improvement_low, table.improvement_high)
    table["rejected"] = table.p_value <= 0.05
    return table
