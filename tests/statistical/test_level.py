"""With default settings, null genes are rejected no more often than the level says."""

import numpy as np
import pytest

from simulation.null_screens import CASES, LEVELS, compute_rejection_rates

SCREENS = 3
GENES = 50
LIMITS = np.array([1.4, 1.9, 3.5]) * LEVELS
"""About 3 standard errors above each level: 3,000 pairs, which share their treated cells and their genes."""
TOO_MILD = {"Sparse genes"}
"""Cases whose unprotected config is too mildly liberal to detect with this number of pairs."""


@pytest.mark.parametrize("name", CASES)
def test_level_holds_where_unprotected_config_is_liberal(name):
    default, unprotected = compute_rejection_rates(CASES[name], SCREENS, GENES).mean(axis=0)
    assert (default < LIMITS).all()
    assert default[0] > LEVELS[0] / 2
    assert (unprotected > LIMITS).any() or name in TOO_MILD
