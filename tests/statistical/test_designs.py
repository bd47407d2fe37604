"""Discoveries when wells are treated, and when guides are tested separately."""

import numpy as np

from simulation.counts import compute_results, simulate_screen
from tests.unit.design.screens import make_screen

CELLS_PER_WELL = 80


def compute_drug_results(unit, gene_count, well_count=12, changed_count=0, seed=0):
    """Half the wells get a drug that triples the first `changed_count` genes. Genes vary by 30% between wells."""
    rng = np.random.default_rng(seed)
    wells = np.repeat(np.arange(well_count), CELLS_PER_WELL)
    log_effects = rng.normal(0, 0.3, (well_count, gene_count))
    log_effects[1::2, :changed_count] += np.log(3)
    depth = rng.lognormal(0, 0.3, len(wells))
    obs = {"drug": np.where(wells % 2, "drug", "DMSO"), "well": wells, "n_umis": np.round(50_000 * depth)}
    return compute_results(
        simulate_screen(rng, log_effects[wells], depth, **obs),
        data={"normalization": "none"},  # The given library size is the true depth.
        perturbations={"column": "drug", "control": "DMSO", "unit": unit},
    )


def test_null_drug_given_per_well_yields_no_false_hits():
    assert compute_drug_results("cell", gene_count=200)["significant"].sum() > 40
    results = compute_drug_results("well", gene_count=200)
    assert results["significant"].sum() == 0
    assert (results["p_value"] <= 0.05).mean() < 0.1


def test_active_drug_is_found_with_wells_as_units():
    # BH bounds the mean false discovery proportion, so it is pooled over screens.
    screens = [compute_drug_results("well", 100, well_count=20, changed_count=20, seed=seed) for seed in range(6)]
    is_hit = np.array([results["significant"] for results in screens])
    assert is_hit[:, :20].mean() >= 0.9
    assert is_hit[:, 20:].sum() <= 0.15 * is_hit.sum()


def test_off_target_effect_is_attributed_to_its_guide():
    guides = np.repeat(["n", "a1", "a2", "a3"], [400, 80, 80, 80])
    adata = make_screen(np.where(guides == "n", "NT", "A").tolist(), guide=guides)
    adata.X[guides == "a2", 1] //= 3
    options = {"column": "target", "guide_column": "guide", "control": "NT", "level": "guide"}
    hits = compute_results(adata, perturbations=options, fdr=0.01).query("significant")
    assert hits[["target", "guide", "response"]].to_numpy().tolist() == [["A", "a2", "G1"]]
