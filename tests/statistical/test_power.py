"""Predicted power against the real test. benchmarks/power.py has the full comparison."""

import numpy as np
import pytest

from permscreen.config.settings import Settings
from permscreen.screen.analysis import Analysis, Exposure, Response
from permscreen.screen.power import PowerCurve
from permscreen.screen.power_design import PairDesignBuilder
from simulation.power import FIRST_EXPOSURE, PowerTrial, Scenario


@pytest.mark.parametrize(
    ("scenario", "sign"),
    [
        (Scenario(60, 1000, 0.05, 0.5, threshold=0.01), 1),
        (Scenario(60, 600, 0.3, 0.5, threshold=0.01), -1),
        (Scenario(30, 600, 5, 0.3, threshold=0.01), -1),
        (Scenario(12, 12, 200, 0.1, threshold=0.01), 1),
        (Scenario(100, 400, 5, 0.2, threshold=0.01, guide_sd=0.15), -1),
        (Scenario(8, 30, 10, 0.03, threshold=0.01, unit="wells", treated_size=5), 1),
    ],
)
def test_predicted_power_is_within_five_points_of_simulated(scenario, sign):
    # With few controls each screen estimates its own variance poorly, so the mean prediction needs more screens.
    trial = PowerTrial(scenario, seed=0, screen_count=500 if scenario.control_count < 100 else 100)
    change = trial.find_change(sign, 0.8)
    assert trial.curve.compute_power(change).mean() == pytest.approx(trial.simulate_power(change, 1500), abs=0.05)


def build_gaussian_design(treated, strata, z, pool):
    analysis = Analysis(np.zeros(len(strata), int), z, strata, pool, (Exposure("target", treated),))
    builder = PairDesignBuilder(analysis, Settings(test={"family": "gaussian"}))
    return builder.build_design(Response("score", np.zeros(len(strata))), FIRST_EXPOSURE)


@pytest.mark.parametrize("treated_in_pool", [True, False])
def test_information_is_residual_sum_of_squares_of_exposure(treated_in_pool):
    rng = np.random.default_rng(0)
    z = rng.normal([0, 1e6], size=(500, 2))
    strata = np.arange(500) // 100
    is_treated = ((z[:, 0] + rng.normal(size=500) > 1) & (strata > 0)) | (strata == 4)
    pool = np.where(is_treated & (not treated_in_pool), -1, 0)
    regressors = np.c_[z - z.mean(axis=0), np.eye(5)[strata][:, 1:4]]
    _, (expected,), *_ = np.linalg.lstsq(regressors[100:400], is_treated[100:400].astype(float))
    design = build_gaussian_design(np.flatnonzero(is_treated), strata, z, pool)
    assert design.information == pytest.approx([expected])
    assert design.treated_count == is_treated[100:400].sum()
    assert design.degrees_of_freedom == 300 - 3 - 2 - 1


def test_three_samples_against_three_have_no_power():
    design = build_gaussian_design(np.arange(3), np.zeros(6, int), np.empty((6, 0)), np.zeros(6, int))
    curve = PowerCurve(design, np.array([0.04]), is_gaussian=True)
    assert curve.compute_power(7.0) == 0
    assert np.isnan(curve.find_detectable_change(1, 0.8))
