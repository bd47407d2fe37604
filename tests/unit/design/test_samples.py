"""Wells as units, plain tables, and negative controls."""

import numpy as np
import pandas as pd
import pytest

from permscreen.errors import InputError
from tests.unit.design.screens import (
    get_exposures,
    get_pair_rows,
    get_pool_cells,
    get_treated_cells,
    has_note,
    make_screen,
    plan_config,
    plan_screen,
    write_lines,
)

WELLS = np.repeat([f"w{i}" for i in range(12)], 5)


def test_labels_nested_in_wells_are_rejected():
    with pytest.raises(InputError, match=r"perturbations\.unit: Well\.ID"):
        plan_screen(make_screen(**{"Well.ID": WELLS}))
    assert plan_screen(make_screen(well=WELLS), perturbations={"unit": "cell"}).subsets[0].analysis.sample_count == 60


@pytest.mark.parametrize("name", ["replicate", "Rep", "batch", "gem_group"])
def test_labels_nested_in_replicates_or_batches_are_rejected(name):
    with pytest.raises(InputError, match=f"unit: {name}"):
        plan_screen(make_screen(**{name: WELLS}), covariates=[])


def test_filtering_out_controls_is_named_as_cause():
    with pytest.raises(InputError, match=r"No control cell is left.*cells\.keep\.target.*pairs\.targets"):
        plan_screen(make_screen(), cells={"keep": {"target": "A"}})


def test_wells_that_are_named_alike_on_every_plate_are_found():
    adata = make_screen(plate=np.repeat(list("pqrstu"), 10), well=np.tile(np.repeat(["A1", "A2"], 5), 6))
    with pytest.raises(InputError, match=r"unit: \[plate, well\]"):
        plan_screen(adata)
    with pytest.raises(InputError, match="holds cells with different labels"):
        plan_screen(adata, perturbations={"unit": "well"})
    result = plan_screen(adata, perturbations={"unit": ["plate", "well"], "min_cells_per_unit": 5}, covariates=[])
    assert result.subsets[0].analysis.sample_count == 12


@pytest.mark.parametrize("controls", [10, 190])
def test_pooled_screen_over_donors_runs(controls):
    assert (
        plan_screen(make_screen(["NT"] * controls + ["A"] * (200 - controls), donor=list("pq") * 100)).subsets[0].unit
        is None
    )


def test_cells_that_each_have_label_of_their_own_are_not_nested():
    adata = make_screen([f"T{i % 10}|U{i // 10}" for i in range(60)], donor=list("pq") * 30)
    assert plan_screen(adata, form={"column": "target", "separator": "|", "moi": "high"}).subsets[0].unit is None


def plan_table(tmp_path, table, negative_controls=False, **keys):
    table.to_csv(tmp_path / "t.csv", index=False)
    document = {"data": {"table": tmp_path / "t.csv"}, "exposures": "x*", "responses": "y*", **keys}
    return plan_config(document, negative_controls=negative_controls)


def test_missing_values_exclude_rows_only_from_affected_pairs(tmp_path):
    table = pd.DataFrame({"x1": [0, 1] * 5, "x2": np.arange(10) / 2, "y1": 1.5, "y2": 2.5, "age": np.arange(10) ** 2.5})
    table.loc[0, "age"] = table.loc[1, "x2"] = table.loc[2, "y2"] = np.nan
    result = plan_table(tmp_path, table, covariates=["age"])
    lost = [sorted(set(range(10)) - set(result.subsets[part].cells)) for part in result.pairs.subset_index]
    assert dict(zip(get_pair_rows(result), lost, strict=True)) == {
        ("x1", "y1"): [0],
        ("x1", "y2"): [0, 2],
        ("x2", "y1"): [0, 1],
        ("x2", "y2"): [0, 1, 2],
    }
    assert get_exposures(result, 0)["x1"].dose is None
    assert get_exposures(result, 3)["x2"].dose.tolist() == [1.5, 2, 2.5, 3, 3.5, 4, 4.5]
    assert result.config.test.family == "gaussian"
    assert has_note(result, "'y2 (1)', 'x2 (1)'")
    assert has_note(result, "1 with no value of 'age'")


def test_other_exposures_share_one_z_that_may_be_wide(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).integers(2, size=(12, 30))).add_prefix("x").assign(x5=1, y=0.5)
    with pytest.raises(InputError, match="lasso"):
        plan_table(tmp_path, table, covariates="other_exposures")
    result = plan_table(tmp_path, table, covariates="other_exposures", test={"method": "gcm", "learner": "lasso"})
    z = result.subsets[0].analysis.z
    found = get_exposures(result)
    assert (z.shape, found.pop("x5").own_column) == ((12, 29), None)
    assert all((z[:, each.own_column] == table[name]).all() for name, each in found.items())
    assert dict(get_pair_rows(result, "target", "status"))["x5"] == "no_information"


def test_glob_selects_all_matching_columns(tmp_path):
    table = pd.DataFrame({"x": [0, 1] * 5, "x2": [0] * 5 + [1] * 5, "y": 1.5, "y_late": 2.5})
    assert get_pair_rows(plan_table(tmp_path, table)) == [("x", "y"), ("x", "y_late"), ("x2", "y"), ("x2", "y_late")]


@pytest.mark.parametrize(
    ("family", "good", "bad", "needs"),
    [
        ("binomial", [0, 0.5], [1, 2], "from 0 to 1"),
        ("binomial", [0, 1], [-1, 1], "from 0 to 1"),
        ("gamma", [0.1, 7], [-1, 2], "0 or more"),
    ],
)
def test_response_outside_range_of_its_family_is_rejected(tmp_path, family, good, bad, needs):
    table = pd.DataFrame({"x": [0] * 5 + [1] * 5, "y_good": good * 5})
    assert get_pair_rows(plan_table(tmp_path, table, test={"family": family})) == [("x", "y_good")]
    with pytest.raises(InputError, match=f"'y_bad' must hold values .*{needs}"):
        plan_table(tmp_path, table.assign(y_bad=bad * 5), test={"family": family})


def test_counts_are_not_binomial():
    with pytest.raises(InputError, match="needs values from 0 to 1"):
        plan_screen(make_screen(), test={"family": "binomial"})


def test_bad_tables(tmp_path):
    table = pd.DataFrame({"x": ["1", "yes"], "y": [1, 2]})
    with pytest.raises(InputError, match=r"line 3, column 'x': 'yes' is not a number"):
        plan_table(tmp_path, table)
    with pytest.raises(InputError, match="both include 'y'"):
        plan_table(tmp_path, table, exposures="*")
    with pytest.raises(InputError, match="'z' matches no column"):
        plan_table(tmp_path, table, responses="z")


def make_guide_screen():
    guides = [f"n{i % 20}" for i in range(200)] + ["a"] * 30 + ["b"] * 50 + ["c"] * 500
    return make_screen(["NT" if guide[0] == "n" else guide.upper() for guide in guides], guide=guides)


@pytest.mark.parametrize("moi", ["low", "high"])
def test_control_guides_are_grouped_to_sizes_of_targets(moi):
    adata = make_guide_screen()
    options = {"guide_column": "guide", "moi": moi}
    result = plan_screen(adata, True, perturbations=options, pairs=[["A", "G0"], ["B", "G2"], ["C", "G1"], ["X", "G0"]])
    largest = {"low": 100, "high": 190}[moi]
    assert [(len(get_treated_cells(result)[name]), gene) for name, gene in get_pair_rows(result)] == [
        (30, "G0"),
        (50, "G2"),
        (largest, "G1"),
    ]
    assert all(
        set(adata.obs["guide"].iloc[cells]) == set(name.split("&")) for name, cells in get_treated_cells(result).items()
    )
    assert result.summary["negative_controls"] == "guides"
    real = plan_screen(adata, perturbations=options)
    np.testing.assert_array_equal(result.subsets[0].analysis.strata, real.subsets[0].analysis.strata)


def test_groups_depend_on_seed():
    groups = [
        get_pair_rows(plan_screen(make_guide_screen(), True, perturbations={"guide_column": "guide"}, seed=seed))
        for seed in (0, 0, 1)
    ]
    assert groups[0] == groups[1] != groups[2]


def test_too_few_guides_for_targets_are_tested_once_each():
    adata = make_screen(["NT", "NT", "A", "B", "C"], guide=["n1", "n2", "a", "b", "c"])
    result = plan_screen(adata, True, perturbations={"guide_column": "guide"}, pairs={"genes": "G0"})
    assert sorted(get_pair_rows(result)) == [("n1", "G0"), ("n2", "G0")]


@pytest.mark.parametrize("options", [{}, {"guide_column": "target"}])
def test_random_groups_of_control_cells(options):
    result = plan_screen(make_screen(), True, perturbations=options)
    assert [len(cells) for cells in get_treated_cells(result).values()] == [10, 10]
    assert all(set(cells) <= set(get_pool_cells(result)) for cells in get_treated_cells(result).values())
    assert result.summary["negative_controls"] == "random"
    assert has_note(result, "cannot detect confounding")


def test_random_groups_take_whole_wells():
    result = plan_screen(make_screen(well=WELLS), True, perturbations={"unit": "well", "min_cells_per_unit": 5})
    assert all(len(each.treated) == 2 and each.treated.max() < 8 for each in get_exposures(result).values())


def test_pseudo_targets_for_table_columns(tmp_path):
    table = pd.DataFrame({"x1": [0, 0, 0, 1] * 5, "x2": np.arange(20) + 1, "y": 0.5})
    binary, continuous = get_exposures(plan_table(tmp_path, table, True, covariates="other_exposures")).values()
    assert (len(binary.treated), binary.dose, binary.own_column) == (5, None, None)
    assert len(continuous.dose) == 20
    assert set(continuous.dose) <= set(table["x2"])


def test_target_without_cells_has_no_pseudo_target():
    with pytest.raises(InputError, match="No pair can be tested: 1 no_cells"):
        plan_screen(make_screen(), True, pairs=[["A", "G0"]], cells={"drop": {"target": "A"}})


def test_positive_controls_get_no_stand_ins(tmp_path):
    controls = write_lines(tmp_path, "p.csv", "target,gene", "B,G1")
    assert get_pair_rows(plan_screen(make_screen(), True, pairs=[["A", "G0"]], positive_controls=controls)) == [
        ("random:A", "G0")
    ]
