"""Levels of a categorical column as responses."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import permscreen
from permscreen.errors import InputError
from simulation.guides import make_config, plan_screen
from simulation.responses import simulate_cell_states, simulate_well_states

LABELS = {"column": "gene", "control": "safe"}
WELLS = LABELS | {"unit": "well"}
DATA = {"responses": ["state"]}


def run_states(adata, perturbations=LABELS, **keys):
    config = make_config(perturbations, **({"data": DATA, "covariates": ["auto"]} | keys))
    return permscreen.run(config, adata, jobs=1, write=False)["results"].set_index(["target", "response"])


def test_cell_effect_matches_logistic_regression():
    adata = simulate_cell_states(0, effect=0.9)
    results = run_states(adata, covariates=["batch"])
    obs = adata.obs[adata.obs["gene"].isin(["safe", "K0"])]
    is_treated = obs["gene"] == "K0"
    is_cycling = obs["state"] == "cycling"
    design = np.column_stack([is_treated, obs["batch"] == "b1", np.ones(len(obs))])
    reference = sm.GLM(is_cycling.to_numpy(float), design, sm.families.Binomial()).fit()
    actual = results.loc["K0", "state=cycling"]
    assert results.loc["K0"].index.tolist() == ["state=cycling", "state=rare", "state=resting", "state=stressed"]
    assert actual["effect"] == pytest.approx(reference.params[0], abs=0.02)
    assert actual["standard_error"] == pytest.approx(reference.bse[0], rel=0.1)
    assert actual["significant"]
    assert actual["share_treated"] == pytest.approx(is_cycling[is_treated].mean(), rel=1e-5)
    assert actual["share_comparison"] == pytest.approx(is_cycling[~is_treated].mean(), rel=1e-5)


def test_well_effect_matches_quasi_binomial_regression():
    adata = simulate_well_states(0, wells=6, effect=1.2)
    actual = run_states(adata, WELLS).loc["K0", "state=cycling"]
    obs = adata.obs[adata.obs["gene"].isin(["safe", "K0"])]
    wells = pd.DataFrame({"x": obs["gene"] == "K0", "share": obs["state"] == "cycling"}).groupby(obs["well"]).mean()
    reference = sm.GLM(wells["share"], sm.add_constant(wells["x"]), sm.families.Binomial()).fit(scale="X2", use_t=True)
    assert actual["effect"] == pytest.approx(reference.params["x"], abs=0.02)
    assert actual[["effect_low", "effect_high"]].tolist() == pytest.approx(reference.conf_int().loc["x"], abs=0.03)
    assert actual["significant"]
    assert actual[["share_comparison", "share_treated"]].tolist() == pytest.approx(
        wells.groupby("x")["share"].mean(), rel=1e-5
    )


@pytest.mark.parametrize(
    ("simulate", "perturbations"),
    [(simulate_cell_states, LABELS), (simulate_well_states, WELLS)],
    ids=["cells", "wells"],
)
def test_absent_level_has_finite_negative_effect(simulate, perturbations):
    actual = run_states(simulate(1, effect=-50), perturbations).loc["K0", "state=cycling"]
    assert actual["share_treated"] == 0
    assert -12 < actual["effect"] < -3
    assert actual["significant"]


def test_null_level_with_confounded_batches():
    p_values = run_states(simulate_cell_states(2, targets=150, cells=25, controls=4000))["p_value"]
    assert len(p_values) == 600
    assert 0.01 < (p_values <= 0.05).mean() < 0.07


@pytest.mark.parametrize("name", ["state", "batch"])
def test_response_and_its_copies_are_not_automatic_covariates(name):
    adata = simulate_cell_states(3, targets=1, cells=600, effect=2.0)
    adata.obs[name] = adata.obs.pop("state")
    adata.obs["label"] = adata.obs[name].astype(str) + np.tile(["a", "b"], adata.n_obs // 2)
    assert run_states(adata, data={"responses": [name]}).loc[("K0", f"{name}=cycling"), "effect"] > 1.5


def test_cells_without_level_are_counted():
    adata = simulate_cell_states(4)
    adata.obs.loc[adata.obs_names[:30], "state"] = np.nan
    plan = plan_screen(adata, LABELS, data=DATA)
    assert len(plan.subsets[0].cells) == adata.n_obs - 30
    assert any("30 with no value of 'state'" in note for note in plan.notes)


@pytest.mark.parametrize(
    ("convert", "response", "expected"),
    [
        (lambda codes: pd.Categorical(codes.astype(str)), "cluster", ["cluster=0", "cluster=5", "cluster=10"]),
        (lambda codes: codes, "factor(cluster)", ["cluster=0", "cluster=5", "cluster=10"]),
        (lambda codes: codes.astype(float), "factor(cluster)", ["cluster=0", "cluster=5", "cluster=10"]),
        (lambda codes: codes, "cluster", ["cluster"]),
        (lambda codes: pd.Categorical((codes / 7).astype(str)), "cluster", ["cluster"]),
    ],
)
def test_numeric_labels(convert, response, expected):
    adata = simulate_cell_states(5)
    adata.obs["cluster"] = convert(np.arange(adata.n_obs) % 3 * 5)
    assert plan_screen(adata, LABELS, data={"responses": [response]}).dataset.var.index.tolist() == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data": {"responses": ["state", "n_umis"]}}, "mixes the categorical"),
        ({"data": {"responses": ["barcode"]}}, "needs 2 to 500 levels"),
        ({"data": DATA, "covariates": ["state"]}, "would adjust the response 'state' for itself"),
    ],
)
def test_invalid_responses(keys, message):
    adata = simulate_cell_states(6)
    adata.obs["barcode"] = adata.obs_names
    with pytest.raises(InputError, match=message):
        plan_screen(adata, LABELS, **keys)
