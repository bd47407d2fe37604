"""The other guides in a cell."""

import numpy as np
import pytest

from simulation.counts import MATRIX_FORM, compute_statistics, simulate_high_moi_screen
from tests.unit.design.screens import has_note, plan_screen


def plan_carriers(is_carrier, options=None, **obs):
    adata = simulate_high_moi_screen(np.random.default_rng(0), is_carrier, np.zeros((len(is_carrier), 2)), **obs)
    return plan_screen(adata, form=MATRIX_FORM, **(options or {}))


@pytest.mark.parametrize("target_count", [7, 40])
def test_small_library_is_adjusted_for_count_of_other_guides(target_count):
    rng = np.random.default_rng(1)
    is_carrier = rng.random((5000, target_count)) < 0.15 * rng.gamma(1.5, 1 / 1.5, (5000, 1))
    log_effects = np.outer(is_carrier[:, 0], np.full(4, -2.0))
    statistics = {
        name: compute_statistics(
            simulate_high_moi_screen(rng, is_carrier, log_effects), perturbations=MATRIX_FORM, covariates=covariates
        )
        for name, covariates in {"auto": "auto", "no count": "log(n_umis)"}.items()
    }
    assert statistics["no count"].iloc[1:].to_numpy().mean() < -2
    assert abs(statistics["auto"].iloc[1:].to_numpy().mean()) < 0.6
    assert statistics["auto"].iloc[0].max() < -10


@pytest.mark.parametrize("is_nested", [False, True])
def test_null_target_does_not_inherit_effect_of_overlapping_one(is_nested):
    rng = np.random.default_rng(2)
    is_carrier = rng.random((4000, 260)) < 0.03
    is_carrier[:, 10:14] &= not is_nested
    is_carrier[:, 10:14] |= is_carrier[:, :4] & (rng.random((4000, 4)) < 0.6)
    adata = simulate_high_moi_screen(rng, is_carrier, -1.5 * is_carrier[:, :4])
    config = {"perturbations": MATRIX_FORM, "pairs": {"targets": ["t00?", "t01?"]}}
    adjusted = compute_statistics(adata, **config).to_numpy()
    unadjusted = compute_statistics(adata, covariates="log(n_umis)", **config).to_numpy()
    assert np.diag(unadjusted[10:14]).max() < -4
    assert np.abs(np.diag(adjusted[10:14])).max() < 3
    assert np.diag(adjusted[:4]).max() < -4


def test_covariates_of_target_do_not_depend_on_pairs():
    is_carrier = np.random.default_rng(3).random((3000, 30)) < 0.05
    is_carrier[:1500, 15:] |= is_carrier[:1500, :15]
    whole = plan_carriers(is_carrier)
    single = plan_carriers(is_carrier, {"pairs": [["t020", "g0"], ["absent", "g0"]]})
    [subset_index] = set(whole.pairs.subset_index[whole.pairs.labels["target"] == "t020"])
    assert len(single.subsets) == 1
    np.testing.assert_array_equal(single.subsets[0].analysis.z, whole.subsets[subset_index].analysis.z)


def test_chance_overlap_adds_no_analysis():
    """Each batch has its own half of the library, and cells differ in MOI."""
    rng = np.random.default_rng(4)
    batch = np.arange(6000) % 2
    in_library = batch[:, None] == np.arange(400) % 2
    is_carrier = in_library & (rng.random((6000, 400)) < 0.1 * rng.gamma(2, 0.5, (6000, 1)))
    plan = plan_carriers(is_carrier, batch=batch)
    assert len(plan.subsets) == 1
    assert "numeric(n_guides)" in plan.design.covariates


@pytest.mark.parametrize("max_ambient", [0, 1])
def test_guide_count_under_another_name_is_no_batch(max_ambient):
    rng = np.random.default_rng(6)
    is_carrier = rng.random((4000, 12)) < 0.2
    counts = is_carrier.sum(axis=1) + rng.integers(max_ambient + 1, size=4000)
    adata = simulate_high_moi_screen(rng, is_carrier, -2.0 * is_carrier[:, :3], load=counts)
    assert plan_screen(adata, form=MATRIX_FORM).design.covariates == ["log(n_umis)"]


def test_targets_with_same_cells_are_both_tested():
    is_carrier = np.random.default_rng(5).random((2000, 250)) < 0.04
    is_carrier[:, 1] = is_carrier[:, 0]
    plan = plan_carriers(is_carrier)
    assert len(plan.subsets) == 1
    assert has_note(plan, "may be due to either target: 't000 (t001)'")
