"""The FDR of learned weights, and the level and power of the target test, on real control cells with random labels.

    uv run python -m benchmarks.weights.random_labels [--replicates N] [--scenario NAME]... [--shared DIRECTORY]

Effects are planted by binomial thinning, which keeps the correlation between genes.
"""

from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import pandas as pd
from anndata import AnnData, read_h5ad
from scipy import sparse

from benchmarks.measurement import print_table
from benchmarks.weights.common import (
    CONTROL_LABEL,
    COVARIATES,
    PERTURBATIONS,
    SHARED_DIRECTORY,
    apply_bh,
    compute_fdp,
    compute_simes_p_values,
    format_means,
    get_tested_pairs,
    run_screen,
)

GENE_COUNT = 100
TARGET_COUNT = 20
GUIDES_PER_TARGET = 2
RANDOM_GUIDE_COUNT = 72
PROGRAM_COUNT = 2
PROGRAM_DENSITY = 0.25
PROGRAM_RETENTION = 0.75
"""The fraction of its program's genes that a target changes. The others are null pairs with a predicted effect."""
EFFECT_RANGE = (0.2, 0.8)
"""Of the absolute natural log fold change of a program's gene."""
TARGET_STRENGTH_RANGE = (0.4, 1.2)
LEVELS = (0.05, 0.01)


class Scenario(NamedTuple):
    active_count: int = 0
    guide_sd: float = 0.0
    screen: str = "papalexi2021"
    keeps_guides: bool = False
    """Whether the screen's own control guides are grouped at random, instead of single cells."""


SCENARIOS = {
    "null": Scenario(),
    "one": Scenario(active_count=1),
    "quarter": Scenario(active_count=TARGET_COUNT // 4),
    "guides-null": Scenario(guide_sd=0.1),
    "guides-quarter": Scenario(active_count=TARGET_COUNT // 4, guide_sd=0.1),
    "real-guides": Scenario(screen="replogle2022", keeps_guides=True),
}


def load_control_cells(path: Path) -> AnnData:
    """Return the control cells of a screen, with the `GENE_COUNT` genes that have the highest means in them."""
    adata = read_h5ad(path)
    controls = adata[adata.obs["target"] == CONTROL_LABEL]
    means = np.asarray(controls.X.mean(axis=0)).ravel()
    return controls[:, np.argsort(-means, kind="stable")[:GENE_COUNT]].copy()


def draw_effects(rng: np.random.Generator, active_count: int) -> np.ndarray:
    """Return natural log fold changes of shape (targets + 1, genes). The last row is that of the controls."""
    shape = (PROGRAM_COUNT, GENE_COUNT)
    programs = rng.uniform(*EFFECT_RANGE, shape) * rng.choice([-1, 1], shape) * (rng.random(shape) < PROGRAM_DENSITY)
    effects = np.zeros((TARGET_COUNT + 1, GENE_COUNT))
    for target in range(active_count):
        is_retained = rng.random(GENE_COUNT) < PROGRAM_RETENTION
        effects[target] = programs[target % PROGRAM_COUNT] * is_retained * rng.uniform(*TARGET_STRENGTH_RANGE)
    return effects


def simulate_screen(controls: AnnData, scenario: Scenario, rng: np.random.Generator) -> tuple[AnnData, pd.DataFrame]:
    """Return a screen with random labels, and its effects as a targets x genes table."""
    if scenario.keeps_guides:
        codes, names = pd.factorize(controls.obs["guide"])
        guides = rng.permutation(len(names))[codes]
    else:
        guides = rng.permutation(controls.n_obs) % RANDOM_GUIDE_COUNT
    guide_targets = np.minimum(np.arange(guides.max() + 1) // GUIDES_PER_TARGET, TARGET_COUNT)
    effects = draw_effects(rng, scenario.active_count)
    guide_effects = effects[guide_targets] + rng.normal(0, scenario.guide_sd, (len(guide_targets), GENE_COUNT))
    # Thinning only lowers counts, so an increase is planted by thinning all other cells.
    retention = np.exp(guide_effects - guide_effects.max(axis=0))
    counts = rng.binomial(controls.X.toarray(), retention[guides])
    labels = np.array([*(f"T{index}" for index in range(TARGET_COUNT)), CONTROL_LABEL])
    obs = controls.obs.assign(target=labels[guide_targets[guides]], guide=[f"guide{index}" for index in guides])
    return AnnData(sparse.csr_matrix(counts), obs, controls.var), pd.DataFrame(effects, labels, controls.var_names)


def evaluate_replicate(controls: AnnData, scenario: Scenario, seed: int) -> dict[str, float]:
    """Return the metrics of one run. Plain BH and Simes' test are applied to that run's p-values."""
    rng = np.random.default_rng([seed, list(SCENARIOS.values()).index(scenario)])
    adata, effects = simulate_screen(controls, scenario, rng)
    tables = run_screen(
        {"perturbations": PERTURBATIONS, "covariates": COVARIATES[scenario.screen], "seed": seed}, adata
    )
    if (source := tables.record["multiple_testing"]["weights"]) != "learned":
        raise click.ClickException(f"The weights of seed {seed} are {source!r}; expected 'learned'.")
    pairs = get_tested_pairs(tables["results"])
    is_true = effects.stack().reindex(pairs.index) != 0
    metrics = {"Estimated guide SD x 100": 100 * tables.record["guide_variation"]["sd"]}
    for name, is_hit in {"Weighted BH": pairs["significant"], "Plain BH": apply_bh(pairs["p_value"])}.items():
        metrics[f"{name}: FDR, %"] = compute_fdp(is_hit, is_true)
        metrics[f"{name}: true hits"] = (is_hit & is_true).sum()
        metrics[f"{name}: false hits"] = (is_hit & ~is_true).sum()
    targets = tables["targets"].set_index("target")
    is_active = effects.any(axis=1)[targets.index]
    simes_p_values = compute_simes_p_values(pairs)[targets.index]
    for name, p_values in {"Target test": targets["p_value"], "Simes": simes_p_values}.items():
        is_hit = apply_bh(p_values)
        metrics[f"{name}: FDR, %"] = compute_fdp(is_hit, is_active)
        metrics[f"{name}: power, %"] = 100 * is_hit[is_active].mean()
        for level in LEVELS:
            metrics[f"{name}: inactive at p ≤ {level}, %"] = 100 * (p_values[~is_active] <= level).mean()
    return metrics


@click.command()
@click.option("--replicates", default=200, show_default=True)
@click.option("--first-seed", default=0, show_default=True)
@click.option("--scenario", "names", type=click.Choice(SCENARIOS), multiple=True, default=list(SCENARIOS))
@click.option("--shared", type=click.Path(exists=True, file_okay=False, path_type=Path), default=SHARED_DIRECTORY)
def main(replicates: int, first_seed: int, names: tuple[str, ...], shared: Path) -> None:
    for name in names:
        scenario = SCENARIOS[name]
        controls = load_control_cells(shared / "data" / scenario.screen / "screen.h5ad")
        seeds = range(first_seed, first_seed + replicates)
        means = format_means(evaluate_replicate(controls, scenario, seed) for seed in seeds)
        print_table([name, "Mean ± SE"], means.items())


if __name__ == "__main__":
    main()
