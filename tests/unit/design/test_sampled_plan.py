"""Plans of a sample of a large targets x responses product, as `check` uses them."""

import numpy as np
import pandas as pd
import pytest

import permscreen
from permscreen.config import load_config
from permscreen.design.planner import build_plan
from permscreen.io.dataset import open_dataset
from simulation.counts import LABEL_FORM
from tests.unit.design.screens import make_screen

GENES = pd.DataFrame(index=[f"G{index}" for index in range(400)])
LABELS = ["NT"] * 200 + [f"G{index % 25}" for index in range(200)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"by": "line", "min_cells": 2},
        {"positive_controls": "own_gene", "pairs": {"targets": ["G1*", "absent"], "genes": ["G*", "absent"]}},
    ],
)
def test_sampled_plan_has_summary_of_full_plan(options):
    adata = make_screen(LABELS, var=GENES, line=np.where(np.arange(400) % 7, "p", "q"))
    config = load_config({"perturbations": LABEL_FORM, **options})
    dataset = open_dataset(config.data, adata)
    full = build_plan(config, dataset)
    sampled = build_plan(config, dataset, max_pairs=600)
    assert len(sampled.pairs) < len(full.pairs) / 5
    assert sampled.summary == full.summary


def test_check_counts_pairs_that_it_does_not_list(monkeypatch):
    monkeypatch.setattr("permscreen.pipeline.check.MAX_CHECKED_PAIRS", 600)
    record = permscreen.check({"perturbations": LABEL_FORM}, make_screen(LABELS, var=GENES), jobs=1, write=False)
    assert record["design"]["pairs_by_status"] == {"to_test": 25 * 400}
