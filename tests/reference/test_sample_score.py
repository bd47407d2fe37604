"""The test of pseudobulk samples against a dense implementation that lists every arrangement."""

from dataclasses import replace
from itertools import permutations, product

import numpy as np
import pytest
import statsmodels.api as sm

from permscreen.config.settings import Settings
from permscreen.kernels.losses import create_permutation_state
from permscreen.screen.analysis import Analysis, Exposure, Response
from permscreen.screen.methods import create_method
from permscreen.screen.status import Status

DISPERSION = 0.05
FIRST_EXPOSURE = np.array([0])


def simulate_wells(stratum_sizes, treated_counts, covariate_count=0, doses=None, mean=40.0, fold_change=1.5, seed=0):
    rng = np.random.default_rng(seed)
    strata = np.repeat(np.arange(len(stratum_sizes)), stratum_sizes)
    is_treated = np.concatenate([np.arange(n) < k for n, k in zip(stratum_sizes, treated_counts, strict=True)])
    cell_counts = rng.integers(20, 200, len(strata))
    offset = np.log(cell_counts / 100)
    z = rng.normal(size=(len(strata), covariate_count))
    exposure = Exposure("A", np.flatnonzero(is_treated), dose=doses and np.array(doses, float))
    analysis = Analysis(
        strata,
        z,
        strata,
        -is_treated.astype(int),
        (exposure,),
        library_size=100.0 * cell_counts,
        offset=offset,
        cell_counts=cell_counts,
    )
    rate = mean * np.exp(offset + 0.2 * z.sum(axis=1)) * fold_change**is_treated
    return analysis, rng.poisson(rng.gamma(1 / DISPERSION, DISPERSION * rate)).astype(float)


def build_method(analysis, side="both"):
    return create_method(analysis, Settings(test={"dispersion": DISPERSION, "side": side, "min_nonzero": 1}))


def run_test(analysis, y, side="both", limits=(10**6,), max_losses=15):
    state = create_permutation_state(1, max_losses)
    for limit in limits:
        build_method(analysis, side).run_permutations(Response("y", y), FIRST_EXPOSURE, state, limit)
    return state


def estimate_p_value(analysis, y, side="both"):
    return build_method(analysis, side).estimate_tail_p_values(Response("y", y), FIRST_EXPOSURE)[0]


def compute_reference_statistics(analysis, y, exposures):
    design = np.c_[np.eye(analysis.strata.max() + 1)[analysis.strata], analysis.z]
    fit = sm.GLM(y, design, sm.families.NegativeBinomial(alpha=DISPERSION), analysis.offset).fit(tol=1e-12)
    residual_maker = np.eye(len(y)) - design @ np.linalg.pinv(design)
    pearson = residual_maker @ fit.resid_pearson
    scale = np.sqrt(pearson @ pearson / (len(y) - design.shape[1]))
    return exposures @ pearson / (np.linalg.norm(exposures @ residual_maker, axis=-1) * scale)


def get_exposure_values(analysis):
    (exposure,) = analysis.exposures
    x = np.zeros(analysis.sample_count)
    x[exposure.treated] = 1 if exposure.dose is None else exposure.dose
    return x


def list_arrangements(analysis):
    x = get_exposure_values(analysis)
    by_stratum = [set(permutations(x[analysis.strata == stratum])) for stratum in np.unique(analysis.strata)]
    return np.array([np.concatenate(parts) for parts in product(*by_stratum)])


@pytest.mark.parametrize("side", ["both", "left", "right", "absolute"])
@pytest.mark.parametrize(
    "design",
    [
        {"stratum_sizes": [6], "treated_counts": [3]},
        {"stratum_sizes": [2] * 8, "treated_counts": [1] * 8},
        {"stratum_sizes": [5, 4, 3], "treated_counts": [4, 1, 2], "covariate_count": 2},
        {"stratum_sizes": [6, 3], "treated_counts": [4, 2], "doses": [2, 1, 2, 3, 1, 5], "covariate_count": 1},
    ],
    ids=str,
)
def test_enumerated_p_value_is_exact(design, side):
    analysis, y = simulate_wells(**design, fold_change=1.2)
    observed = compute_reference_statistics(analysis, y, get_exposure_values(analysis))
    null = compute_reference_statistics(analysis, y, list_arrangements(analysis))
    left = np.mean(null <= observed + 1e-9)
    right = np.mean(null >= observed - 1e-9)
    absolute = np.mean(abs(null) >= abs(observed) - 1e-9)
    expected = {"left": left, "right": right, "both": min(2 * min(left, right), 1), "absolute": absolute}[side]
    state = run_test(analysis, y, side)
    assert state.statistic[0] == pytest.approx(observed, abs=1e-4)
    assert estimate_p_value(analysis, y, side) == pytest.approx(expected)
    stopped_p_value = min((2 if side == "both" else 1) * 15 / state.draws[0], 1)
    assert expected - 1e-12 <= stopped_p_value <= expected * (1 + 1 / state.draws[0])


@pytest.mark.parametrize("limit", [5, 99, 1000, 9999])
def test_fixed_permutations_never_give_less_than_exact_p_value(limit):
    analysis, y = simulate_wells([8], [4], fold_change=10)
    state = run_test(analysis, y, "right", limits=[limit], max_losses=0)
    assert 1 / 70 <= (state.right[0] + 1) / (limit + 1) < 1 / 70 + 1 / (limit + 1)


@pytest.mark.parametrize("size", [8, 40])
def test_draws_do_not_depend_on_their_division_into_rounds(size):
    analysis, y = simulate_wells([size], [4], fold_change=1.3)
    in_rounds = run_test(analysis, y, limits=[7, 50, 333])
    for actual, expected in zip(in_rounds, run_test(analysis, y, limits=[333]), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "design",
    [
        {"stratum_sizes": [30], "treated_counts": [5], "fold_change": 1.6},
        {"stratum_sizes": [30], "treated_counts": [5], "fold_change": 3, "mean": 0.4},
        {"stratum_sizes": [2] * 16, "treated_counts": [1] * 16, "fold_change": 0.75},
        {"stratum_sizes": [20, 25], "treated_counts": [6, 15], "fold_change": 0.8, "covariate_count": 2},
    ],
    ids=str,
)
def test_tail_estimate_matches_brute_force(design):
    analysis, y = simulate_wells(**design)
    state = run_test(analysis, y, limits=[10**6], max_losses=0)
    expected = 2 * min(state.left[0], state.right[0]) / state.draws[0]
    assert 1e-4 < expected < 0.1  # At least 50 losses, so that the reference is precise.
    assert 0.7 < estimate_p_value(analysis, y) / expected < 1.5


def test_tail_estimate_of_complete_separation_is_exact_minimum():
    analysis, y = simulate_wells([40], [6], fold_change=30)
    assert estimate_p_value(analysis, y) == pytest.approx(2 / 3_838_380)


def test_guide_variance_raises_exact_p_value():
    analysis, y = simulate_wells([12], [6], fold_change=2)
    with_guides = replace(analysis, exposures=(replace(analysis.exposures[0], guide_variance=0.2),))
    assert estimate_p_value(with_guides, y) > 10 * estimate_p_value(analysis, y)


def test_response_without_residual_has_no_information():
    analysis, _ = simulate_wells([6], [3])
    assert run_test(replace(analysis, offset=None), np.full(6, 7.0)).status[0] == Status.NO_INFORMATION
