"""Coverage, level and power of the improvement in fit, on simulated and real screens."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import stats

import permscreen
from permscreen.config.settings import Settings
from permscreen.screen.analysis import Analysis, Exposure, Response
from permscreen.screen.improvement import ImprovementEstimator
from simulation.improvement import VARIANTS, Gene, simulate_estimates
from simulation.published_screens import estimate_all_pairs

REPLICATES = 150


def get_max_failures(rate):
    """Return the count that failures at `rate` exceed with probability 0.001."""
    return stats.binom.ppf(0.999, REPLICATES, rate)


def test_intervals_cover_at_zero_near_it_and_far_from_it():
    genes = [Gene(240, None, effect) for effect in (0, 0.3, 1.5)] + [Gene(240, None, 0.3, "flips with batch")]
    table = simulate_estimates(genes, REPLICATES, {"default": {}})
    assert ((~table.covered).groupby(table.gene).sum() <= get_max_failures(0.05)).all()
    assert table.rejected[table.gene == 0].sum() <= get_max_failures(0.05)
    far = table[table.gene == 2]
    assert far.improvement.mean() == pytest.approx(far.truth.mean(), rel=0.03)
    assert (far.improvement_high - far.improvement_low).mean() < 6 * far.improvement.std()


def test_level_holds_for_sparse_gene_where_multipliers_alone_fail():
    rejected = simulate_estimates([Gene(60, 0.02)], REPLICATES, VARIANTS).groupby("variant").rejected.sum()
    assert rejected["default"] <= get_max_failures(0.05) < rejected["paper"]


@pytest.mark.parametrize("is_in_pool", [True, False])
def test_level_holds_when_treated_cells_lie_in_tail_of_covariate(is_in_pool):
    rng = np.random.default_rng(0)
    is_treated = np.arange(2_000) < 150
    pool = np.where(is_treated & (not is_in_pool), -1, 0)
    p_values = []
    for replicate in range(REPLICATES // 3):
        z = rng.normal(size=len(pool)) - is_treated
        strata = z.argsort().argsort() * 10 // len(z)
        exposure = Exposure(str(replicate), np.flatnonzero(is_treated))
        estimator = ImprovementEstimator(Analysis(0 * strata, z[:, None], strata, pool, (exposure,)), Settings())
        for counts in rng.poisson(0.05 * np.exp(0.4 * z), (12, len(z))):
            p_values.extend(estimator.estimate_pairs(Response("y", counts.astype(float)), np.array([0]))["p_value"])
    assert np.mean(np.array(p_values) <= 0.05) <= 0.05


def test_improvement_test_finds_sign_change_that_score_test_misses(tmp_path):
    rng = np.random.default_rng(0)
    treated = np.arange(2_000) < 400
    state = np.tile([-1.0, 1.0], 1_000)
    mean = np.full((2_000, 20), 5.0)
    mean[:, 0] += 1.5 * treated * state
    obs = pd.DataFrame({"target": np.where(treated, "T", "NT"), "state": state, "n_umis": 5_000})
    data = AnnData(rng.poisson(mean), obs.rename(index=str), pd.DataFrame(index=[f"G{i}" for i in range(20)]))
    config = {"perturbations": {"column": "target", "control": "NT"}, "covariates": ["state"], "report": False}
    config |= {"data": {}, "fdr": 0.01}
    hits = {
        method: permscreen.run(config | {"test": {"method": method}, "output": tmp_path / method}, data, jobs=1)["hits"]
        for method in ("score", "improvement")
    }
    assert list(hits["improvement"].response) == ["G0"]
    assert hits["score"].empty


def test_positive_controls_rank_first_on_gasperini(shared):
    table = estimate_all_pairs("gasperini2019")
    positive = table[table.pair_type == "positive_control"]
    assert (positive.index < 15).sum() >= 8  # of ten: LARP1 shows no knockdown, and VAPA a weak one
    assert list(positive.target[positive.improvement_low == 0]) in (["LARP1_TSS"], ["VAPA_TSS", "LARP1_TSS"])


def test_positive_controls_rank_first_on_papalexi(shared):
    table = estimate_all_pairs("papalexi2021", "pairs={targets: [CMTM6, NFKBIA, STAT2]}")
    positive = table[table.pair_type == "positive_control"]
    assert len(positive) == 9
    assert (positive.improvement_low > 0).all()
    assert positive.index.max() < 0.02 * len(table)


@pytest.mark.parametrize(
    ("screen", "overrides"), [("papalexi2021", ["pairs={targets: [CMTM6, STAT2]}"]), ("gasperini2019", [])]
)
def test_negative_control_intervals_contain_zero(shared, screen, overrides):
    table = estimate_all_pairs(screen, *overrides, negative_controls=True)
    assert len(table) > 300
    assert (table.improvement_low == 0).mean() >= 0.95
    assert (table.p_value <= 0.05).mean() <= 0.06
