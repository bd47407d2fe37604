"""Numeric covariates of a table, and the size limit of covariate matrices."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from permscreen.errors import InputError
from simulation.counts import compute_statistics
from tests.unit.design.screens import make_screen, plan_config, plan_screen

CURVES = {
    "wave": lambda u, v: 1.5 * np.sin(2.5 * u),
    "kink": lambda u, v: 2 * np.abs(v) - 2,
    "product": lambda u, v: u * v,
}


def write_table(directory, curve, row_count=700):
    """Write a table in which x changes none of 12 responses, and return its config."""
    rng = np.random.default_rng(0)
    u, v = rng.uniform(-2, 2, (2, row_count))
    confounding = CURVES[curve](u, v)
    table = pd.DataFrame(confounding[:, None] + rng.normal(size=(row_count, 12))).add_prefix("y")
    table.assign(x=confounding + rng.normal(size=row_count), u=u, v=v).to_csv(directory / "t.csv", index=False)
    return {"data": {"table": directory / "t.csv"}, "exposures": "x", "responses": "y*"}


@pytest.mark.parametrize("method", ["score", "gcm"])
@pytest.mark.parametrize("curve", CURVES)
def test_curved_confounder_is_adjusted_for(tmp_path, curve, method):
    config = write_table(tmp_path, curve) | {"test": {"method": method}}
    assert compute_statistics(covariates=["numeric(u)", "numeric(v)"], **config).to_numpy().mean() > 5
    assert abs(compute_statistics(covariates=["u", "v"], **config).to_numpy().mean()) < 1


def test_chosen_learner_and_improvement_get_plain_columns(tmp_path):
    config = write_table(tmp_path, "wave") | {"covariates": ["u", "v", "other_exposures"]}
    plain = plan_config(config | {"test": {"method": "gcm", "learner": "linear"}})
    expanded = plan_config(config | {"test": {"method": "gcm"}})
    assert (plain.design.learners, expanded.design.learners) == (("linear",), ("ridge",))
    reduced = expanded.subsets[0].analysis.drop_basis_columns()
    np.testing.assert_array_equal(reduced.z, plain.subsets[0].analysis.z)
    assert reduced.exposures[0].own_column == 2


@pytest.mark.parametrize(("covariates", "column_count"), [(["u", "v"], 2), (["spline(u)", "v"], 4)])
def test_small_table_gets_only_explicit_splines(tmp_path, covariates, column_count):
    plan = plan_config(write_table(tmp_path, "wave", row_count=25) | {"covariates": covariates})
    assert plan.subsets[0].analysis.z.shape[1] == column_count


@pytest.mark.parametrize("term", ["obsm/wide", "a:obsm/pcs", "obsm/pcs:obsm/more_pcs"])
def test_huge_covariate_matrix_is_rejected_before_it_is_allocated(term):
    adata = make_screen(["NT", "A"] * 15_000, a=(np.arange(30_000) % 999).astype(str))
    adata.obsm["wide"] = sparse.eye(30_000, 100_000, format="csr")
    adata.obsm["pcs"] = np.ones((30_000, 100))
    adata.obsm["more_pcs"] = np.ones((30_000, 800), np.float32)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="the limit on this machine"):
            plan_screen(adata, covariates=[term])
        assert tracemalloc.get_traced_memory()[1] < 2**29
    finally:
        tracemalloc.stop()
