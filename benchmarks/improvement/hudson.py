"""The simulation of Hudson's §8: three correlated predictors, of which the third does not matter.

uv run python -m benchmarks.improvement.hudson [--replicates N]
"""

from collections.abc import Iterator

import click
import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import ndtr, ndtri
from threadpoolctl import threadpool_limits

from benchmarks import measurement
from permscreen.config.improvement import ImprovementOptions
from permscreen.config.learner import KernelRidgeOptions
from permscreen.config.settings import Settings
from permscreen.kernels.smoothness import CROSS_VALIDATED, fit_direction
from permscreen.screen.analysis import Analysis, Exposure, Floats, Response
from permscreen.screen.improvement.pairs import ProblemBuilder
from permscreen.screen.improvement.problem import Estimate, Problem, build_bootstrap_spec
from permscreen.screen.models.learners import Covariates, create_learner
from permscreen.screen.status import Status
from simulation.improvement import VARIANTS

SIZES = (100, 200, 400, 800, 1600, 3200)
CORRELATION = np.full((3, 3), 0.5) + 0.5 * np.eye(3)
DEFAULT = ImprovementOptions()
PAPER = ImprovementOptions.model_validate(VARIANTS["paper"])
ORACLE_FRACTION = 0.99


def compute_mean(latent: Floats) -> Floats:
    x1 = 2 * ndtr(latent[:, 0]) - 1
    x2 = 2 * ndtr(latent[:, 1]) - 1
    return np.sin(np.pi * x1) - 2 * (x2 - 0.5) ** 2 + (x2 > 0) * np.exp(x1)


def compute_true_improvement(predictor: int, draws: int = 2_000_000) -> float:
    """Ψ is half the mean squared change in E[Y | X] when the predictor is redrawn, given the other two."""
    rng = np.random.default_rng(0)
    latent = rng.multivariate_normal(np.zeros(3), CORRELATION, draws)
    redrawn = latent.copy()
    redrawn[:, predictor] = rng.normal(np.delete(latent, predictor, axis=1).sum(axis=1) / 3, np.sqrt(2 / 3))
    return float(np.mean((compute_mean(latent) - compute_mean(redrawn)) ** 2) / 2)


def find_oracle_bound(noiseless: Problem) -> float:
    """Return the smallest bound that keeps `ORACLE_FRACTION` of the part of the true effect in the basis."""
    score, covariance = noiseless.compute_moments()

    def compute_shortfall(log_bound: float) -> float:
        rule = noiseless.directions.build_rule(np.exp(log_bound), roughness_cost=1)
        return fit_direction(score, covariance, rule)[0] - ORACLE_FRACTION * score @ score

    if compute_shortfall(0) >= 0:
        return 1.0
    return float(np.exp(brentq(compute_shortfall, 0, np.log(noiseless.directions.roughness[-1]), xtol=0.05)))


def compute_one_step_estimates(
    x: Floats, y: Floats, mean: Floats, j: int, rng: np.random.Generator
) -> dict[str, Estimate]:
    zeros = np.zeros(len(y), np.intp)
    exposure = Exposure("x", np.arange(len(y)), dose=x[:, j])
    builder = ProblemBuilder(Analysis(zeros, np.delete(x, j, axis=1), zeros, zeros, (exposure,)), Settings())
    problem = builder.build_problem(Response("y", y), exposure)
    noiseless = builder.build_problem(Response("y", mean), exposure)
    assert not isinstance(problem, Status) and not isinstance(noiseless, Status)
    stream_name = str(rng.integers(2**64, dtype=np.uint64))

    def estimate_with(options: ImprovementOptions, bound: float) -> Estimate:
        rule = problem.directions.build_rule(bound, options.roughness_cost)
        return problem.estimate_improvement(rule, build_bootstrap_spec(options, 0, stream_name, len(rule.roughness)))

    return {
        "default": estimate_with(DEFAULT, CROSS_VALIDATED),
        "paper": estimate_with(PAPER, CROSS_VALIDATED),
        "oracle": estimate_with(PAPER, find_oracle_bound(noiseless) if j < 2 else 1.0),
    }


def compute_squared_residuals(x: Floats, y: Floats) -> Floats:
    learner = create_learner(KernelRidgeOptions(n_components=50, gamma=0.5 / x.shape[1]), seed=0)
    return learner(Covariates(x, np.zeros(len(y), np.intp))).compute_residual(y) ** 2


def build_wald_estimate(value: float, variance: float) -> Estimate:
    error = np.sqrt(variance)
    return Estimate(value, value - ndtri(0.975) * error, value + ndtri(0.975) * error, ndtr(-value / error))


def run_replicate(n: int, rng: np.random.Generator) -> Iterator[tuple[int, str, Estimate]]:
    latent = rng.multivariate_normal(np.zeros(3), CORRELATION, n)
    x = 2 * ndtr(latent) - 1
    mean = compute_mean(latent)
    y = mean + rng.uniform(-6, 6, n)
    half = n // 2
    full = compute_squared_residuals(x, y)
    full_on_half = compute_squared_residuals(x[:half], y[:half])
    for j in range(3):
        estimates = compute_one_step_estimates(x, y, mean, j, rng)
        others = np.delete(x, j, axis=1)
        gain = compute_squared_residuals(others, y) - full
        estimates["plug-in"] = build_wald_estimate(gain.mean(), gain.var() / n)
        # Williamson and others (2021): the two errors come from different halves, so their difference stays normal.
        reduced = compute_squared_residuals(others[half:], y[half:])
        estimates["splitting"] = build_wald_estimate(
            reduced.mean() - full_on_half.mean(), (reduced.var() + full_on_half.var()) / half
        )
        yield from ((j, method, estimate) for method, estimate in estimates.items())


@click.command()
@click.option("--replicates", default=200, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(replicates: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    truths = np.array([compute_true_improvement(j) for j in range(3)])
    with threadpool_limits(1):
        rows = [
            (n, j, name, *estimate)
            for n in SIZES
            for _ in range(replicates)
            for j, name, estimate in run_replicate(n, rng)
        ]
    table = pd.DataFrame(rows, columns=["n", "predictor", "method", *Estimate._fields])
    psi = truths[table.predictor]
    table = table.assign(
        error=(table.value - psi) ** 2,
        rejected=100 * (table.p_value <= 0.05),
        covered=100 * ((table.low <= psi) & (psi <= table.high)),
        width=table.high - table.low,
    )
    means = table.groupby(["n", "method", "predictor"], sort=False).mean().unstack()
    columns = [(np.sqrt(means.error), ".2g"), (means.rejected, ".1f"), (means.covered, ".1f"), (means.width, ".2g")]
    click.echo(f"{replicates} replicates. Each cell gives X1, X2 and X3, whose Ψ are {truths.round(3).tolist()}.\n")
    measurement.print_table(
        ["n", "Method", "Root mean squared error", "p ≤ 0.05 %", "Coverage %", "Width"],
        (
            [
                *key,
                *(" / ".join(f"{value:{format_spec}}" for value in column.loc[key]) for column, format_spec in columns),
            ]
            for key in means.index
        ),
    )


if __name__ == "__main__":
    main()
