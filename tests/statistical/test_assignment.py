"""Accuracy of guide calling on simulated UMIs."""

import numpy as np
import pytest
from pydantic import ValidationError
from scipy import sparse

from permscreen.config.assignment import AssignmentOptions
from permscreen.design.perturbations.assignment import assign_guides
from simulation.files import make_noncanonical_csr
from simulation.guide_umis import SCENARIOS, Scenario, compute_accuracy, simulate_umis

MIXTURE = AssignmentOptions()


@pytest.mark.parametrize("scenario", ["high MOI", "low MOI", "plain Poisson", "deep, much ambient RNA"])
def test_mixture_recall_and_false_call_rate(scenario):
    umis, depth, truth = simulate_umis(SCENARIOS[scenario], 5_000, 100, seed=11)
    recall, false_fraction = compute_accuracy(assign_guides(umis, depth, MIXTURE), truth)
    assert recall >= 0.98
    assert false_fraction <= 0.01


@pytest.mark.parametrize("ambient", [0.02, 1, 5])
def test_ambient_only_guides_are_rarely_called(ambient):
    umis, depth, _ = simulate_umis(Scenario(guides_per_cell=0, ambient_mean=ambient), 5_000, 20, seed=12)
    assert assign_guides(umis, depth, MIXTURE).sum() <= 0.001 * umis.nnz


@pytest.mark.parametrize("carrier_fraction", [0.5, 0.9])
def test_frequent_guide_is_called(carrier_fraction):
    umis, depth, truth = simulate_umis(Scenario(guides_per_cell=2 * carrier_fraction), 2_000, 2, seed=13)
    recall, false_fraction = compute_accuracy(assign_guides(umis, depth, MIXTURE), truth)
    assert recall >= 0.98
    assert false_fraction <= 0.01


def test_mixture_accounts_for_library_size():
    rng = np.random.default_rng(14)
    depth = np.tile([1.0, 20.0], 2_000)
    umis = rng.poisson(depth * np.where(np.arange(4_000) < 200, 15, 0.5))
    umis[-2:] = 12
    assert assign_guides(umis[:, None], depth, MIXTURE).toarray()[-2:, 0].tolist() == [True, False]


UMIS = sparse.csr_matrix([[9, 1, 0], [5, 5, 0], [4, 0, 0], [0, 0, 0], [6, 14, 0]])


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ("threshold", [(0, 0), (1, 0), (1, 1), (4, 0), (4, 1)]),
        ({"method": "threshold", "threshold": 9}, [(0, 0), (4, 1)]),
        ("maximum", [(0, 0)]),
        ({"method": "maximum", "threshold": 1, "min_share": 0.1}, [(0, 0), (2, 0), (4, 1)]),
    ],
)
def test_threshold_and_maximum_calls(options, calls):
    for umis in (UMIS, make_noncanonical_csr(UMIS)):
        called = assign_guides(umis, np.ones(5), AssignmentOptions.model_validate(options))
        assert list(zip(*called.nonzero(), strict=True)) == calls


@pytest.mark.parametrize("method", ["mixture", "threshold", "maximum"])
def test_empty_input_gives_no_calls(method):
    assert assign_guides(sparse.csr_array((4, 2)), np.zeros(4), AssignmentOptions(method=method)).nnz == 0


def test_key_of_another_method_is_rejected():
    with pytest.raises(ValidationError, match="does not use"):
        AssignmentOptions(threshold=3)
