"""False hits in two confounded designs: a drug given per well, and a small guide library at high MOI."""

import logging

import anndata as ad
import click
import numpy as np
import pandas as pd
from scipy import sparse

import permscreen
from benchmarks.measurement import print_table

WELL_COUNT = 12
CELLS_PER_WELL = 80
DRUG_GENE_COUNT = 2000
HIGH_MOI_CELL_COUNT = 10_000
CELLS_PER_TARGET = 400
KNOCKDOWN_COUNT = 5
LIBRARY_SIZES = (10, 30, 100, 200)
GUIDE_COVARIATES = {"No count": "none", "Total count": "log1p(guides)", "`auto`": "auto"}


def simulate_drug_screen(seed: int) -> ad.AnnData:
    """Half the wells get a drug with no effect. Each gene varies by 30% between wells."""
    rng = np.random.default_rng(seed)
    wells = np.repeat(np.arange(WELL_COUNT), rng.integers(CELLS_PER_WELL // 2, CELLS_PER_WELL * 3 // 2, WELL_COUNT))
    depth = rng.lognormal(0, 0.3, len(wells))
    well_means = rng.lognormal(0, 1, DRUG_GENE_COUNT) * rng.lognormal(0, 0.3, (WELL_COUNT, DRUG_GENE_COUNT))
    means = well_means[wells] * depth[:, None]
    obs = pd.DataFrame({"drug": np.where(wells % 2, "drug", "DMSO"), "well": wells, "n_umis": np.round(5000 * depth)})
    return ad.AnnData(rng.poisson(rng.gamma(5, means / 5)), obs.set_axis(obs.index.astype(str)))


def simulate_knockdown_screen(seed: int, target_count: int) -> ad.AnnData:
    """Each cell's MOI is gamma distributed. The first targets each reduce the gene with their index by 80%."""
    rng = np.random.default_rng(seed)
    uptake = rng.gamma(2, 0.5, (HIGH_MOI_CELL_COUNT, 1))
    is_carrier = rng.random((HIGH_MOI_CELL_COUNT, target_count)) < uptake * CELLS_PER_TARGET / HIGH_MOI_CELL_COUNT
    means = np.where(is_carrier[:, :KNOCKDOWN_COUNT], 2, 10)
    obs = pd.DataFrame({"n_umis": 5000, "guides": is_carrier.sum(axis=1)}, np.arange(HIGH_MOI_CELL_COUNT).astype(str))
    adata = ad.AnnData(rng.poisson(rng.gamma(10, means / 10)), obs)
    adata.obsm["targets"] = sparse.csr_matrix(is_carrier)
    adata.uns["names"] = np.arange(target_count).astype(str)
    return adata


def compute_results(adata: ad.AnnData, **config: object) -> pd.DataFrame:
    minimal_output = {"report": False, "improvement": {"pairs": "none"}}
    return permscreen.run(config | minimal_output, adata, jobs=1, write=False)["results"]


def measure_null_rejections(adata: ad.AnnData, covariates: str) -> float:
    perturbations = {"matrix": "obsm/targets", "names": "uns/names", "moi": "high"}
    results = compute_results(adata, perturbations=perturbations, covariates=covariates)
    is_null = results["target"].astype(str) != results["response"].astype(str)
    return (results["p_value"][is_null] <= 0.05).mean()


def measure_drug_design(unit: str, replicates: int) -> list[str]:
    perturbations = {"column": "drug", "control": "DMSO", "unit": unit}
    tables = [compute_results(simulate_drug_screen(seed), perturbations=perturbations) for seed in range(replicates)]
    hit_counts = np.array([table["significant"].sum() for table in tables])
    rejection_rate = np.mean([(table["p_value"] <= 0.05).mean() for table in tables])
    runs_with_hits = f"{np.count_nonzero(hit_counts)} of {replicates}"
    return [f"`{unit}`", f"{hit_counts.mean():.1f}", runs_with_hits, f"{rejection_rate:.1%}"]


def measure_guide_design(target_count: int, replicates: int) -> list[str]:
    screens = [simulate_knockdown_screen(seed, target_count) for seed in range(replicates)]
    rates = [
        np.mean([measure_null_rejections(adata, covariates) for adata in screens])
        for covariates in GUIDE_COVARIATES.values()
    ]
    return [str(target_count), *(f"{rate:.1%}" for rate in rates)]


@click.command()
@click.option("--replicates", default=5)
def main(replicates: int) -> None:
    logging.getLogger("permscreen").setLevel(logging.ERROR)
    header = ["`unit`", "Mean false hits", "Runs with any", "p ≤ 0.05"]
    print_table(header, (measure_drug_design(unit, replicates) for unit in ("cell", "well")))
    header = ["Targets in the file", *GUIDE_COVARIATES]
    print_table(header, (measure_guide_design(target_count, replicates) for target_count in LIBRARY_SIZES))


if __name__ == "__main__":
    main()
