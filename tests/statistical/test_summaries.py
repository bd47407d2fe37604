"""Guide agreement, efficacy, similarity and responders, against planted effects and slow references."""

from pathlib import Path

import anndata
import numpy as np
import pytest
from scipy import sparse, stats

import permscreen
from permscreen.screen.analysis import Analysis, Exposure, Response
from permscreen.screen.methods import create_method
from permscreen.screen.summaries.similarity import compute_noise_correlations, estimate_correlations
from simulation.guides import LABELS, make_config, plan_screen, simulate_low_moi

PAPALEXI = Path(__file__).parents[3] / "shared/data/papalexi2021/screen.h5ad"


@pytest.fixture(scope="module")
def screen():
    """K0 and K1 share a program, and K2 has another. Guide sg17 of K2 is inactive, and sg20 of K3 is off-target."""
    effects = np.zeros((32, 60))
    effects[8:16, :20] = np.tile([0.5, -0.5], 10)
    effects[[16, 18, 19], 20:40] = np.tile([0.7, -0.7], 10)
    effects[20, 5:10] = -1.5
    return simulate_low_moi(0.0, targets=6, guides_per_target=4, guide_effects=effects)


@pytest.fixture(scope="module")
def tables(screen):
    return permscreen.run(make_config(), screen, jobs=1, write=False)


def test_only_off_target_hits_are_flagged(tables):
    hits = tables["hits"].set_index(["target", "response"])
    flags = hits.loc["K3", "single_guide"].filter([f"R{index}" for index in range(5, 10)])
    assert len(flags) >= 3
    assert flags.all()
    assert hits.loc[["K0", "K1", "K2"], "single_guide"].mean() <= 0.03
    assert hits.loc[("K0", "R0"), ["n_guides", "n_guides_concordant"]].tolist() == [4, 4]


@pytest.mark.parametrize("comparison", ["control", "rest"])
def test_p_without_top_guide_matches_score_of_other_cells(screen, comparison):
    labels = LABELS | {"compare_with": comparison, "guide_variation": "none"}
    pairs = {"targets": ["K3"], "genes": ["R6"]}
    hits = permscreen.run(make_config(labels, pairs=pairs, test={"side": "left"}), screen, jobs=1, write=False)["hits"]
    plan = plan_screen(screen, labels, pairs=pairs)
    analysis = plan.subsets[0].analysis
    (exposure,) = analysis.exposures
    response = Response("R6", screen[:, "R6"].X.toarray().ravel().astype(float))
    method = create_method(analysis, plan.config)
    residual = method._prepare_response(response).residual[method._sample_order.position].astype(float)
    samples = analysis.get_pair_samples(exposure)
    is_kept = screen.obs["sgrna"].to_numpy()[samples.rows] != "sg20"
    numerator = variance = null_variance = 0.0
    for stratum in np.unique(analysis.strata):
        is_used = is_kept & (analysis.strata[samples.rows] == stratum)
        x = samples.x[is_used] - samples.x[is_used].mean()
        values = residual[samples.rows[is_used]]
        numerator += x @ values
        variance += x**2 @ values**2
        null_variance += x @ x * values.var(ddof=1)
    expected = stats.norm.cdf(numerator / np.sqrt((2 * null_variance + variance) / 3))
    assert hits["p_without_top_guide"].item() == pytest.approx(expected, rel=1e-4)


def test_efficacy_and_responder_fractions_find_inactive_guide(tables):
    guides = tables["guides"].set_index("guide")
    assert guides.loc["sg17", ["efficacy", "responder_fraction"]].tolist() == pytest.approx([0, 0], abs=0.15)
    assert guides.query("target == 'K0'")["efficacy"].tolist() == pytest.approx([1] * 4, abs=0.2)
    cell_counts = guides.query("target == 'K2'")["n_cells"]
    fractions = tables["targets"].set_index("target")["responder_fraction"]
    assert fractions["K2"] == pytest.approx(1 - cell_counts["sg17"] / cell_counts.sum(), abs=0.1)
    assert fractions["K0"] > 0.85


def test_cells_of_inactive_guide_score_like_controls(screen, tables):
    scores = tables["responders"].set_index("cell_barcode")["responder_score"]
    inactive_scores = scores[screen.obs_names[screen.obs["sgrna"] == "sg17"]]
    assert [inactive_scores.mean(), inactive_scores.std()] == pytest.approx([0, 1], abs=0.35)


def test_guide_knockdown_recovers_planted_effect(screen):
    named = screen.copy()
    named.var_names = ["K3" if name == "R5" else name for name in named.var_names]
    guides = permscreen.run(make_config(pairs={"genes": ["K3"]}), named, jobs=1, write=False)["guides"]
    effects = guides.query("target == 'K3'")["own_gene_log2_fold_change"]
    assert effects.tolist() == pytest.approx([-1.5 / np.log(2), 0, 0, 0], abs=0.35)


def test_targets_with_one_program_form_cluster(tables):
    clusters = tables["targets"].set_index("target")["cluster"]
    assert clusters["K0"] == clusters["K1"] == 1 != clusters["K2"]
    correlations = tables["target_similarity"].set_index(["target_a", "target_b"])["correlation"]
    assert [correlations["K0", "K1"], correlations["K0", "K2"]] == pytest.approx([1, 0], abs=0.1)


def test_summaries_do_not_depend_on_jobs(screen, tables):
    threaded = permscreen.run(make_config(), screen, jobs=2, write=False)
    assert all(threaded[name].equals(table) for name, table in tables.items())


@pytest.mark.parametrize("is_inside", [False, True])
def test_inactive_targets_with_shared_cells_show_no_similarity(is_inside):
    rng = np.random.default_rng(0)
    strata = rng.integers(3, size=700)
    pool = np.where((np.arange(700) < 100) | is_inside, 0, -1)
    exposures = tuple(Exposure(str(start), np.arange(start, start + 200)) for start in (100, 200, 500))
    analysis = Analysis(strata, np.empty((700, 0)), strata, pool, exposures)
    contrasts = np.zeros((3, 700))
    for contrast, exposure in zip(contrasts, exposures, strict=True):
        samples = analysis.get_pair_samples(exposure)
        for rows, x in zip(*(np.split(each, samples.bounds[1:-1]) for each in (samples.rows, samples.x)), strict=True):
            contrast[rows] = x - x.mean()
    contrasts /= np.linalg.norm(contrasts, axis=1, keepdims=True)
    assert compute_noise_correlations(analysis, exposures) == pytest.approx(contrasts @ contrasts.T)
    scores = contrasts @ rng.normal(size=(700, 3000))
    options = {"guide_sd": 0.0, "degrees_of_freedom": 3000}
    null = estimate_correlations(analysis, exposures, scores, np.ones_like(scores), **options)
    assert np.abs(null - np.eye(3)).max() < 0.35
    effects = rng.normal(size=(2, 3000))[[0, 0, 1]]
    active = estimate_correlations(analysis, exposures, scores + effects, np.ones_like(scores), **options)
    assert active[0] == pytest.approx([1, 1, 0], abs=0.1)


@pytest.mark.skipif(not PAPALEXI.exists(), reason="papalexi2021 is absent")
def test_papalexi_clusters_and_planted_guides():
    rng = np.random.default_rng(0)
    adata = anndata.read_h5ad(PAPALEXI)
    counts = adata.X.toarray()
    gene = int(counts.sum(axis=0).argmax())
    cells = np.flatnonzero(adata.obs["guide"] == "ATF2g1")
    counts[cells, gene] = rng.binomial(counts[cells, gene], 0.5)
    adata.X = sparse.csr_matrix(counts)
    obs = adata.obs = adata.obs.astype({"target": str, "guide": str})
    relabelled = rng.choice(obs.index[obs["target"] == "non-targeting"], 200, replace=False)
    obs.loc[relabelled, ["target", "guide"]] = ["JAK2", "inactive"]
    adata.obs = obs
    labels = {"column": "target", "guide_column": "guide", "control": "non-targeting"}
    config = make_config(labels, covariates=["replicate", "log(n_umis)", "log(n_genes)", "p_mito"])
    tables = permscreen.run(config, adata, jobs=1, write=False)
    clusters = tables["targets"].set_index("target")["cluster"]
    assert set(clusters.index[clusters.eq(1).fillna(False)]) == {"IFNGR1", "IFNGR2", "JAK2", "STAT1"}
    hit = tables["hits"].set_index(["target", "response"]).loc[("ATF2", adata.var_names[gene])]
    efficacy = tables["guides"].set_index("guide").loc["inactive", "efficacy"]
    assert hit["single_guide"]
    assert abs(efficacy) < 0.1
