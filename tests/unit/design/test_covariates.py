import numpy as np
import pandas as pd
import pytest

import permscreen
from permscreen.design.factors import is_constant_within
from permscreen.errors import InputError
from tests.unit.design.screens import get_exposures, get_pair_rows, has_note, make_screen, plan_screen

RNG = np.random.default_rng(1)
X, Y = RNG.uniform(1, 2, (2, 60))
BATCH = np.tile(["p", "q"], 30)


def plan_analysis(adata, covariates, **keys):
    return plan_screen(adata, covariates=covariates, **keys).subsets[0].analysis


def test_terms_are_parsed_into_columns():
    adata = make_screen(x=X, y=Y, batch=BATCH, **{"a:b (c)": Y**2})
    adata.obsm["pcs"] = np.c_[X**3, Y**3]
    terms = ["log(x)", "log1p( y )", "x:y", "a:b (c)", "obsm/pcs", "batch", "batch:x"]
    expected = np.c_[
        np.log(X), np.log1p(Y), X * Y, Y**2, X**3, Y**3, BATCH == "q", X * (BATCH == "p"), X * (BATCH == "q")
    ]
    np.testing.assert_allclose(plan_analysis(adata, terms, resampling={"strata": "none"}).z, expected)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("bacth", "Did you mean 'batch'"),
        ("log(zero)", r"log of zero or less in 60 of 60 rows, first in row 'c0'.*log1p"),
        ("gap", r"'gap' is missing or infinite in 1 of 60 rows, first in row 'c5'"),
        ("huge", "'huge' is infinite"),
        ("log(batch)", "'p' is not a number"),
        ("dirty", "'<0.5' is text"),
        ("x + batch", "cannot read the term"),
        ("sqrt(x)", "cannot read the term"),
        ("obsm/none", "obsm"),
        ("other_exposures", "only with `data.table`"),
        ("target", "stands for the treatment itself"),
    ],
)
def test_invalid_terms_raise(term, message):
    adata = make_screen(x=X, batch=BATCH, zero=0, gap=np.where(np.arange(60) == 5, np.nan, X), huge=np.inf)
    adata.obs["dirty"] = ["<0.5", *map(str, X[1:])]
    with pytest.raises(InputError, match=message):
        plan_screen(adata, covariates=[term])


def test_only_analysed_cells_need_covariates():
    assert plan_analysis(make_screen(["NT", "A", "NT", ""], x=[1.5, 2.5, 3, np.nan]), ["log(x)"]).z.shape == (3, 1)


@pytest.mark.parametrize("extra", ["one", "sum", "copy", "unused", "is_q"])
def test_redundant_covariate_changes_nothing(extra):
    unused = pd.Categorical(["u"] * 60, ["t", "u", "v"])
    columns = {"one": 0.1, "sum": np.float32(X + 2 * Y), "copy": np.where(BATCH == "p", "z", "a"), "unused": unused}
    adata = make_screen(x=X, y=Y, batch=BATCH, is_q=0.3 * (BATCH == "q"), **columns)
    result = plan_screen(adata, covariates=["batch", "x", "y", extra])
    without = plan_analysis(adata, ["batch", "x", "y"])
    for name in ("z", "group", "strata"):
        np.testing.assert_array_equal(getattr(result.subsets[0].analysis, name), getattr(without, name))
    assert has_note(result, f"collinear with other covariates: '{extra}'")


@pytest.mark.parametrize("covariates", ["auto", ["gem_group"]])
def test_numbered_batches_are_factors(covariates):
    result = plan_screen(make_screen(gem_group=np.arange(60) % 3 + 1), covariates=covariates)
    assert result.subsets[0].analysis.group.tolist() == [0, 1, 2] * 20


def test_other_whole_numbers_are_never_silently_slopes():
    adata = make_screen(day=np.arange(60) % 3)
    assert has_note(plan_screen(adata, covariates=["day"]), "write factor(day)")
    assert not plan_screen(adata, covariates=["numeric(day)"]).notes
    assert has_note(
        plan_screen(make_screen(donor_age=np.arange(60) % 5 + 40), covariates=["donor_age"]), "is fitted as a number"
    )


def test_auto_takes_totals_and_batches_of_data():
    adata = make_screen(nFeature_RNA=RNG.integers(200, 900, 60), Lane=BATCH, n_guides=RNG.integers(50, 90, 60), x=X)
    low = ["Lane", "log(n_umis)", "log(nFeature_RNA)"]
    assert plan_screen(adata).summary["covariates"] == low
    assert plan_screen(adata, perturbations={"moi": "high"}).summary["covariates"] == [*low, "log(n_guides)"]
    assert plan_screen(adata, covariates=["auto", "x"]).summary["covariates"] == [*low, "x"]


def test_auto_does_not_count_guides_of_small_library():
    result = plan_screen(
        make_screen(["A|B", "A", "B|C", "C"] * 10), form={"column": "target", "separator": "|", "moi": "high"}
    )
    assert result.summary["covariates"] == ["log(n_umis)"]
    assert has_note(result, "does not use log(n_guides)")


def test_column_may_differ_in_case():
    assert plan_analysis(make_screen(Batch=BATCH), ["batch"]).group.tolist() == [0, 1] * 30


def test_library_size_is_summed_over_all_genes_unless_they_are_few():
    many = make_screen(var=pd.DataFrame(index=[f"G{i}" for i in range(200)]))
    del many.obs["n_umis"]
    np.testing.assert_array_equal(plan_analysis(many, "auto", pairs={"genes": "G0"}).library_size, many.X.sum(axis=1))
    few = plan_screen(many[:, :3].copy())
    assert few.summary["covariates"] == []
    assert has_note(few, "too few genes")


def test_family_is_inferred_from_responses():
    adata = make_screen(score=X)
    result = plan_screen(adata, data={"responses": "score"})
    assert (result.config.test.family, result.subsets[0].analysis.library_size) == ("gaussian", None)
    adata.layers["counts"] = adata.X
    adata.X = np.log1p(adata.X)
    with pytest.raises(InputError, match="counts"):
        plan_screen(adata)


def make_large_screen(controls=4000, **levels):
    labels = ["NT"] * controls + ["A"] * 2000
    return make_screen(
        labels, **{name: RNG.integers(count, size=len(labels)).astype(str) for name, count in levels.items()}
    )


def test_strata_cross_factors_with_bins_of_depth():
    adata = make_large_screen(batch=4, phase=3)
    analysis = plan_analysis(adata, ["phase", "batch"])
    assert is_constant_within(analysis.strata, adata.obs.groupby(["batch", "phase"]).ngroup().to_numpy())
    assert (analysis.group.max() + 1, analysis.z.shape[1]) == (4, 2)
    controls = adata.obs[:4000].groupby(["batch", "phase"]).size()
    assert analysis.strata.max() + 1 == (controls // 15).sum()
    spans = (
        adata.obs.assign(stratum=analysis.strata).groupby(["batch", "phase", "stratum"])["n_umis"].agg(["min", "max"])
    )
    for _, level in spans.sort_values("min").groupby(["batch", "phase"]):
        assert (level["min"].to_numpy()[1:] > level["max"].to_numpy()[:-1]).all()


def test_equal_depths_share_bin():
    adata = make_large_screen()
    adata.obs["n_umis"] = np.tile([100, 200], 3000)
    assert plan_analysis(adata, []).strata.tolist() == [0, 1] * 3000


@pytest.mark.parametrize("controls", [4000, 1200])
def test_batch_of_many_levels_stays_group(controls):
    analysis = plan_analysis(make_large_screen(controls, phase=3, batch=300), ["phase", "batch"])
    assert (analysis.group.max() + 1, analysis.z.shape[1]) == (300, 2)


def test_strata_stop_before_they_become_too_small():
    assert plan_screen(make_large_screen(60, a=4, b=4), covariates=["a", "b"]).summary["strata"].startswith("a")
    assert plan_analysis(make_large_screen(60, a=4, b=4), ["a", "b"]).z.shape[1] == 3


def test_given_strata_are_used_as_they_are():
    analysis = plan_analysis(make_screen(batch=BATCH, x=X), ["x"], resampling={"strata": ["batch"]})
    assert (analysis.strata.tolist(), analysis.group.max()) == ([0, 1] * 30, 0)


def test_target_in_batch_without_controls_has_no_information():
    result = plan_screen(make_screen(batch=["p"] * 50 + ["q"] * 10), pairs={"genes": "G0"})
    assert get_pair_rows(result, "target", "status") == [("A", "tested"), ("B", "no_information")]


def test_analysis_does_not_depend_on_requested_pairs():
    adata = make_screen(batch=BATCH)
    whole = plan_screen(adata)
    one = plan_screen(adata, pairs=[["B", "G1"]])
    for name in ("z", "group", "strata", "pool", "library_size"):
        np.testing.assert_array_equal(getattr(whole.subsets[0].analysis, name), getattr(one.subsets[0].analysis, name))
    np.testing.assert_array_equal(get_exposures(whole)["B"].treated, get_exposures(one)["B"].treated)


def test_measurements_with_stray_text_are_not_factor():
    with pytest.raises(InputError, match=r"'<0.5' is text"):
        plan_screen(make_screen(["NT", "A"] * 12, x=["<0.5", *X[:23].astype(str)]), covariates="x")


def test_column_may_differ_in_punctuation_and_glob_in_case():
    adata = make_screen(**{"Gem Group": BATCH, "pc_1": X, "pc_2": Y})
    assert plan_screen(adata, covariates=["gem_group", "PC_*"]).summary["covariates"] == ["Gem Group", "pc_1", "pc_2"]


def test_glob_does_not_resolve_to_its_prefix_column():
    assert plan_screen(make_screen(dose=X, dose2=Y), covariates="dose*").summary["covariates"] == ["dose", "dose2"]


def test_term_does_not_resolve_to_column_with_other_punctuation():
    adata = make_screen(x=X, y=Y, x_y=X + Y, log_x=X**2)
    np.testing.assert_allclose(plan_analysis(adata, ["x:y", "log(x)"]).z, np.c_[X * Y, np.log(X)])


def test_batch_with_missing_value_is_rejected_and_not_dropped():
    adata = make_screen(replicate=[None, *BATCH[1:]])
    with pytest.raises(InputError, match="'replicate' is missing or infinite in 1 of 60"):
        plan_screen(adata)
    result = plan_screen(adata, cells={"keep": {"replicate": "*"}})
    assert (result.summary["cells"], result.summary["covariates"][0]) == (59, "replicate")
    assert has_note(plan_screen(make_screen(replicate=np.nan)), "'replicate' is empty")


def test_response_is_never_adjusted_for_itself():
    adata = make_screen(n_genes=np.arange(60) + 9.5, x=X)
    result = plan_screen(adata, data={"responses": ["n_umis"]})
    assert (result.summary["covariates"], result.summary["strata"]) == (["log(n_genes)"], "none")
    for term in ("x", "log(X)", "x:n_genes"):
        with pytest.raises(InputError, match="would adjust the response 'x' for itself"):
            plan_screen(adata, data={"responses": ["x"]}, covariates=[term])
    adata.obsm["scores"] = np.c_[X, Y]
    with pytest.raises(InputError, match="for itself"):
        plan_screen(adata, data={"responses": "obsm/scores"}, covariates=["obsm/scores"])


def test_treated_cells_in_batch_without_controls_are_counted():
    assert has_note(
        plan_screen(make_screen(batch=["p"] * 47 + ["q"] * 3 + ["p"] * 10)), "add nothing to their tests: 'A (3)'."
    )
    assert not has_note(plan_screen(make_screen(batch=BATCH)), "add nothing")


def test_n_treated_counts_informative_cells_and_agrees_with_power():
    adata = make_screen(batch=["p"] * 47 + ["q"] * 3 + ["p"] * 10)
    config = {"perturbations": {"column": "target", "control": "NT"}, "pairs": {"genes": "G0"}, "report": False}
    results = permscreen.run(config, adata, jobs=1, write=False)["results"]
    power = permscreen.power(config, adata, jobs=1, write=False)["power"]
    assert results["n_treated"].tolist() == power["n_treated"].tolist() == [7, 10]
