"""Guide calling in lanes whose guide libraries differ in depth."""

import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest

from permscreen.config import DataOptions
from permscreen.config.assignment import AssignmentOptions
from permscreen.design.perturbations.assignment import call_guides
from permscreen.io.dataset import open_dataset

CELL_COUNT = 1_500
GUIDE_COUNT = 12


def simulate_calls(carrier_scales, ambient_scales, *, has_lane_column=True):
    """Return the calls, the true guides, the lane of each cell and the notes."""
    rng = np.random.default_rng(21)
    lanes = rng.integers(len(carrier_scales), size=CELL_COUNT)
    guides = rng.integers(GUIDE_COUNT, size=CELL_COUNT)
    truth = guides[:, None] == np.arange(GUIDE_COUNT)
    carrier_means = 25 * np.array(carrier_scales)[lanes] * rng.lognormal(0, 0.4, CELL_COUNT)
    carrier_means *= np.where(guides == 0, 8, 1)
    umis = rng.poisson(truth * carrier_means[:, None] + 0.1 * np.array(ambient_scales)[lanes, None])
    suffixes = np.ones(CELL_COUNT, int) if has_lane_column else lanes + 1
    barcodes = ["".join(rng.choice(list("ACGT"), 16)) + f"-{suffix}" for suffix in suffixes]
    obs = pd.DataFrame({"label": guides.astype(str), "phase": rng.choice(["G1", "S"], CELL_COUNT)}, barcodes)
    if has_lane_column:
        obs["prep"] = lanes.astype(str)
    genes = ad.AnnData(rng.poisson(8, (CELL_COUNT, 60)), obs)
    guide_data = ad.AnnData(umis, obs[[]], pd.DataFrame(index=[f"g{index}" for index in range(GUIDE_COUNT)]))
    dataset = open_dataset(DataOptions(), mudata.MuData({"gene": genes, "guide": guide_data}))
    calls, notes = call_guides(dataset, "mod/guide", AssignmentOptions())
    return calls.toarray(), truth, lanes, notes


@pytest.mark.parametrize("has_lane_column", [True, False])
@pytest.mark.parametrize("scales", [(1, 30), (1, 6, 40), (1, 1, 1, 15)])
def test_each_lane_is_called_accurately(scales, has_lane_column):
    calls, truth, lanes, _ = simulate_calls(scales, scales, has_lane_column=has_lane_column)
    is_correct = (calls == truth).all(axis=1)
    assert (np.bincount(lanes, is_correct) / np.bincount(lanes)).min() >= 0.97


def test_lane_without_carriers_gets_no_calls():
    calls, _, lanes, _ = simulate_calls((1, 0), (1, 1))
    assert calls[lanes == 1].any(axis=1).mean() <= 0.005


def test_equal_lanes_are_pooled_despite_highly_expressed_guide():
    assert simulate_calls((1, 1.3), (1, 1.3))[3] == []
