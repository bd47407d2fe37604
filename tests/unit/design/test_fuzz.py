"""Property tests of planning: arbitrary input gives a correct plan or an `InputError`."""

from fnmatch import fnmatchcase

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from permscreen.config import Config, load_config
from permscreen.config.validation_errors import iter_config_keys
from permscreen.design.planner import build_plan
from permscreen.errors import InputError
from permscreen.io.dataset import open_dataset
from permscreen.screen.status import Status
from tests.unit.design.screens import (
    GENES,
    get_pair_rows,
    get_pool_cells,
    get_treated_cells,
    make_screen,
    plan_screen,
    write_lines,
)

RNG = np.random.default_rng(0)
COLUMNS = {
    "x": RNG.uniform(1, 2, 60),
    "signed": RNG.normal(size=60),
    "huge": RNG.uniform(1, 2, 60) * 1e200,
    "gap": np.r_[np.nan, RNG.uniform(1, 2, 59)],
    "batch": np.tile(["p", "q"], 30),
    "well": np.arange(60) // 5,
    "flag": np.arange(60) % 3 == 0,
    "blank": pd.Categorical([None] * 60, ["unused"]),
    "guide": np.repeat(["n1", "n2", "n3", "n4", "a1", "b1"], 10),
}
SCREEN = make_screen(**COLUMNS)
SCREEN.obsm = {"pcs": RNG.normal(size=(60, 2)), "calls": RNG.integers(2, size=(60, 2)), "cube": np.ones((60, 2, 2))}
SCREEN.uns |= {"names": ["A", "B"], "text": "low", "pairs": {"target": ["A"], "gene": ["G0"]}}
PATHS = ["obsm/pcs", "obsm/calls", "obsm/cube", "obsm/", "uns/names", "uns/text", "uns/pairs", "obs/x", "var", "X", "/"]

SECTIONS = ("data", "perturbations", "cells", "covariates", "pairs", "positive_controls", "by", "min_cells")
KEYS = [".".join(key) for key in dict.fromkeys(iter_config_keys(Config)) if key[0] in SECTIONS] + ["resampling.strata"]
WORDS = [*COLUMNS, *PATHS, "target", "A", "NT", "G0", "low", "high", "rest", "each", "cell", "own_gene", "null", "'*'"]
word = st.sampled_from([*WORDS, "0", "1", "1e30", "''"])
values = word | st.builds("[{}, {}]".format, word, word) | st.builds("{{{}: {}}}".format, word, word)


@given(st.lists(st.tuples(st.sampled_from(KEYS), values), min_size=1, max_size=2), st.booleans())
@example([("data.responses", "uns/text")], False)
def test_arbitrary_settings_give_plan_or_input_error(settings, is_matrix):
    form = {"matrix": "obsm/calls", "names": "uns/names"} if is_matrix else {"column": "target", "control": "NT"}
    try:
        config = load_config({"perturbations": form | {"unit": "cell"}}, map("=".join, settings))
        result = build_plan(config, open_dataset(config.data, SCREEN))
    except InputError as error:
        assert str(error).endswith(".")
    else:
        pairs = result.pairs
        for index in np.flatnonzero(pairs.status == Status.TESTED):
            analysis = result.subsets[pairs.subset_index[index]].analysis
            assert 0 < len(analysis.exposures[pairs.exposure_index[index]].treated) <= analysis.sample_count
            assert 0 <= pairs.response_index[index] < len(result.dataset.var)
        assert sum(result.summary["pairs_by_status"].values()) == len(pairs)


terms = st.recursive(
    st.sampled_from([*COLUMNS, *PATHS, "library_size", "mito_share", "n_guides", "auto", "*a*", ""]),
    lambda inner: (
        st.builds("{}({})".format, st.sampled_from(["log", "log1p", "factor", "numeric", "exp"]), inner)
        | st.builds("{}{}{}".format, inner, st.sampled_from([":", ":", " : ", "*", "+"]), inner)
    ),
    max_leaves=3,
)


@given(st.lists(terms, min_size=1, max_size=2))
def test_arbitrary_terms_give_full_rank_covariates_or_input_error(covariates):
    try:
        z = plan_screen(SCREEN, perturbations={"unit": "cell"}, covariates=covariates).subsets[0].analysis.z
    except InputError as error:
        assert str(error).endswith(".")
    else:
        assert np.isfinite(z).all()
        assert np.linalg.matrix_rank(np.c_[z / np.abs(z).max(axis=0), np.ones(60)]) == z.shape[1] + 1


globs = st.lists(st.sampled_from([*"G01*?[]!-^\\(", "*", "[0-1]", "[!0]", "[2-0]"]), min_size=1, max_size=4)


@given(globs.map("".join))
def test_arbitrary_glob_selects_matching_genes_or_raises(pattern):
    expected = [gene for gene in GENES if fnmatchcase(gene, pattern)]
    try:
        result = plan_screen(make_screen(), pairs={"targets": "A", "genes": pattern})
    except InputError as error:
        assert not expected
        assert "matches nothing" in str(error) or "unknown_response" in str(error)
    else:
        assert [gene for _, gene in get_pair_rows(result)] == expected


@pytest.fixture(scope="module")
def calls_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("calls")


TARGETS = {"a1": "A", "a2": "A", "b": "B", "n": "NT"}
call = st.lists(st.sampled_from([*TARGETS, " a1 ", "", "None"]), max_size=3)


@given(st.lists(st.tuples(st.integers(2, 13), call), min_size=1, max_size=12))
def test_arbitrary_calls_give_targets_of_each_cell(calls_directory, calls):
    """A cell may have several rows, or none. The data lacks cell 13."""
    calls = [(0, ["n"]), (1, ["b"]), *calls]
    lines = [f"c{cell},{'|'.join(guides)}" for cell, guides in calls]
    form = {
        "calls": write_lines(calls_directory, "calls.csv", "cell_barcode,feature_call", *lines),
        "guide_table": write_lines(calls_directory, "guides.csv", "guide,target", *map(",".join, TARGETS.items())),
        "moi": "low",
    }
    result = plan_screen(make_screen(["?"] * 13), form=form, covariates="none")
    cell_targets = [
        {TARGETS.get(guide.strip()) for row_cell, guides in calls if row_cell == cell for guide in guides} - {None}
        for cell in range(13)
    ]
    assert get_treated_cells(result) == {
        name: [i for i in range(13) if cell_targets[i] - {"NT"} == {name}] for name in "AB"
    }
    assert get_pool_cells(result) == [i for i in range(13) if cell_targets[i] == {"NT"}]
