"""Batches and treated samples, recognized by their content."""

import numpy as np
import pandas as pd
import pytest

from permscreen.errors import InputError
from simulation.counts import simulate_screen
from tests.unit.design.screens import has_note, plan_config, plan_screen

TARGET_INDICES = np.r_[np.repeat(np.arange(12), 90), np.full(480, -1)]
LABELS = np.where(TARGET_INDICES < 0, "NT", np.char.add("T", TARGET_INDICES.astype(str)))
IS_CONTROL = TARGET_INDICES < 0


def simulate_groups(name, levels, effect_sd=0.3, **obs):
    """Return a screen in which each of `levels` shifts every gene."""
    rng = np.random.default_rng(0)
    codes, uniques = pd.factorize(pd.Series(levels), use_na_sentinel=False)
    log_effects = rng.normal(0, effect_sd, (len(uniques), 40))[codes]
    return simulate_screen(rng, log_effects, target=LABELS, n_umis=5000, **{name: levels}, **obs)


def draw_levels(probabilities, seed=1):
    return np.where(np.random.default_rng(seed).random(len(LABELS)) < probabilities, "p", "q")


MAJORITY_UNEVEN = draw_levels(np.where(IS_CONTROL, 0.5, 0.15 + 0.7 * (TARGET_INDICES % 2)))
MINORITY_UNEVEN = draw_levels(np.where(np.isin(TARGET_INDICES, [2, 5]), 0.9, 0.4))


@pytest.mark.parametrize(
    ("name", "levels"),
    [
        ("v3", MAJORITY_UNEVEN),
        ("day", np.where(MAJORITY_UNEVEN == "p", 7, 14)),
        ("site", np.where(MAJORITY_UNEVEN == "p", "north", None)),
        ("chip", MINORITY_UNEVEN),
    ],
)
def test_uneven_batch_becomes_stratum(name, levels):
    design = plan_screen(simulate_groups(name, levels)).design
    assert name in design.covariates
    assert design.strata == name


@pytest.mark.parametrize(("name", "levels"), [("v3", MINORITY_UNEVEN), ("cell_type", MAJORITY_UNEVEN)])
def test_possible_effect_is_suggested_but_not_adjusted_for(name, levels):
    adata = simulate_groups(name, levels)
    plan = plan_screen(adata)
    assert name not in plan.design.covariates
    assert plan.design.alternative_covariates == (name,)
    assert has_note(plan, f"[auto, factor({name})]")
    assert plan_screen(adata, covariates=["auto", f"factor({name})"]).design.alternative_covariates == ()


def test_uneven_control_guides_mark_batch():
    guide_indices = np.arange(len(LABELS)) % 6
    levels = draw_levels(np.where(IS_CONTROL, 0.1 + 0.8 * (guide_indices % 2), 0.5))
    adata = simulate_groups("cluster", levels, guide=np.char.add(LABELS, np.char.add("_", guide_indices.astype(str))))
    assert "cluster" in plan_screen(adata, perturbations={"guide_column": "guide"}).design.covariates


def test_balanced_columns_are_ignored():
    rng = np.random.default_rng(2)
    columns = {f"channel_{count}": rng.integers(count, size=len(LABELS)) for count in (2, 3, 5, 10, 30, 100, 300)}
    plan = plan_screen(simulate_groups("sample", draw_levels(0.3), **columns))
    assert not set(plan.design.covariates) & {"sample", *columns}
    assert not plan.design.alternative_covariates


def test_descriptions_of_label_are_ignored():
    descriptions = {
        "kind": np.where(IS_CONTROL, "control", "knockout"),
        "construct": np.char.add(LABELS, np.where(np.arange(len(LABELS)) % 2, "_a", "_b")),
        "joined": np.char.add(LABELS, draw_levels(0.5)),
    }
    design = plan_screen(simulate_groups("batch", draw_levels(0.5), **descriptions)).design
    assert not set(design.covariates) & set(descriptions)


def test_column_constant_among_controls_is_ambiguous():
    adata = simulate_groups("v3", draw_levels(np.where(IS_CONTROL, 1, 0.5)))
    with pytest.raises(InputError, match=r"same value of 'v3'.*\[auto, factor\(v3\)\]"):
        plan_screen(adata)
    assert "v3" not in plan_screen(adata, covariates=["log(library_size)"]).design.covariates


@pytest.mark.parametrize("name", ["tube", "library"])
@pytest.mark.parametrize("dtype", [int, str])
def test_treated_samples_are_found_under_any_name(name, dtype):
    wells = (500 + np.arange(len(LABELS)) // 30).astype(dtype)
    with pytest.raises(InputError, match=f"perturbations.unit: {name}"):
        plan_screen(simulate_groups(name, wells, effect_sd=0.15))
    assert plan_screen(simulate_groups(name, wells, effect_sd=0)).subsets[0].unit is None


def test_auto_uses_text_factors_of_table(tmp_path):
    exposure = np.tile([0, 1, 1, 0, 1], 8)
    columns = {"x": exposure, "y": np.arange(40.0), "organ": list("abcd") * 10, "arm": np.where(exposure, "on", "off")}
    pd.DataFrame(columns | {"id": [f"s{index}" for index in range(40)]}).to_csv(tmp_path / "t.csv", index=False)
    plan = plan_config({"data": {"table": tmp_path / "t.csv"}, "exposures": "x", "responses": "y"})
    assert plan.design.covariates == ["organ"]
    assert has_note(plan, "'arm', because it determines the exposure 'x'")
