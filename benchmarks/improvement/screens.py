"""Coverage and level of the improvement in fit, on simulated screens whose Ψ is known.

uv run python -m benchmarks.improvement.screens [--replicates N]
"""

import click
from threadpoolctl import threadpool_limits

from benchmarks import measurement
from simulation.improvement import (
    VARIANTS,
    Gene,
    compute_true_improvement,
    simulate_estimates,
)

NULLS = [*(Gene(treated, mean) for treated in (60, 240) for mean in (0.02, 0.3, 5.0)), Gene(240, None)]
NULLS_PER_SCREEN = 5
EFFECTS = [
    *(Gene(240, None, effect) for effect in (0.1, 0.3, 0.5, 1.5)),
    *(Gene(240, None, effect, "flips with depth") for effect in (0.1, 0.3, 1.5)),
    *(Gene(240, None, effect, "flips with batch") for effect in (0.2, 0.3, 0.5)),
    *(Gene(240, 5.0, effect) for effect in (-0.1, -0.3, -1.5)),
    *(Gene(240, 0.3, effect) for effect in (-1.5, 0.5)),
    *(Gene(60, 5.0, effect) for effect in (-0.3, -1.5)),
    *(Gene(60, 0.02, effect) for effect in (-3.0, 1.0, 2.5)),
]


@click.command()
@click.option("--replicates", default=300, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(replicates: int, seed: int) -> None:
    genes = NULLS * NULLS_PER_SCREEN + EFFECTS
    with threadpool_limits(1):
        table = simulate_estimates(genes, replicates, VARIANTS, seed)

    def build_row(gene: Gene) -> list[str]:
        results = table[table.gene.isin([gene_index for gene_index, item in enumerate(genes) if item == gene])]
        means = results.groupby("variant")[["covered", "rejected", "improvement"]].mean()
        effect = f"{gene.effect:g}, {gene.shape}" if gene.effect else "none"
        sizes = [f"{value:.2g}" for value in (compute_true_improvement(gene), means.improvement["default"])]
        percentages = [
            f"{100 * means.loc[name, column]:.1f}" for column in ("covered", "rejected") for name in VARIANTS
        ]
        return [str(gene.treated), str(gene.mean or "score"), effect, *sizes, *percentages]

    click.echo(f"{replicates} screens, each with {NULLS_PER_SCREEN} null genes of a kind.\n")
    header = ["Treated", "Mean count", "Effect", "Ψ", "Mean estimate", "Coverage %", "(paper)", "p ≤ 0.05 %", "(paper)"]
    measurement.print_table(header, map(build_row, NULLS + EFFECTS))


if __name__ == "__main__":
    main()
