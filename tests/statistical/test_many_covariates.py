"""With default learners, a few confounders among many covariates do not mimic an effect."""

import numpy as np
import pytest

from permscreen.screen.analysis import Response
from permscreen.screen.methods import create_method
from simulation.confounding import compute_rejections, create_linear_confounding
from simulation.single_tests import build_analysis, build_settings


@pytest.mark.parametrize("columns", [30, 100, 400])
@pytest.mark.parametrize("method", ["gcm", "improvement"])
def test_level_holds(method, columns):
    # At a level of 5%, more than 7 rejections in 40 have a probability of 0.0007.
    assert sum(compute_rejections(create_linear_confounding(columns, 0.9), 40, method=method)) <= 7


@pytest.mark.parametrize("method", ["gcm", "improvement"])
def test_effect_is_detected(method):
    def simulate_with_effect(rng):
        x, y, z = create_linear_confounding(400, 0.5)(rng)
        return x, y + x, z

    assert all(compute_rejections(simulate_with_effect, 3, method=method))


@pytest.mark.parametrize(("columns", "has_tail"), [(10, True), (60, False)])
def test_tail_p_value_needs_enough_samples_per_covariate(columns, has_tail):
    x, y, z = create_linear_confounding(columns, 0.5)(np.random.default_rng(0))
    method = create_method(build_analysis(x, z), build_settings(0, family="gaussian"))
    assert np.isfinite(method.estimate_tail_p_values(Response("y", y + x / 3), np.array([0]))[0]) == has_tail
