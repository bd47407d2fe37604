"""The score test against its dense reference implementation, and its p-values against full enumeration."""

from dataclasses import replace
from itertools import permutations, product

import numpy as np
import pytest
from scipy import stats

from permscreen.kernels.losses import create_permutation_state
from permscreen.screen.analysis import Analysis, Exposure, Response
from permscreen.screen.methods import create_method
from permscreen.screen.status import Status
from permscreen.screen.stopping import StoppingRule
from tests.reference import score as reference
from tests.reference.analyses import (
    MODELS,
    TARGET,
    build_settings,
    fit_reference_null,
    simulate_analysis,
    simulate_response,
)

NEGATIVE_BINOMIAL = "negative_binomial", "log"
STUDENTIZATIONS = "empirical", "information"


def run_permutations(analysis, y, *model, draws=0, **options):
    state = create_permutation_state(1, 0)
    create_method(analysis, build_settings(*model, **options)).run_permutations(Response("y", y), TARGET, state, draws)
    return state


def compute_statistic(analysis, y, *model, **options):
    return run_permutations(analysis, y, *model, **options).statistic[0]


def create_reference_statistic(analysis, y, family, link, null_fit):
    """T as a function of X over the pair's samples (by default the observed one) and the studentization."""
    samples = analysis.get_pair_samples(analysis.exposures[0])
    rows = samples.rows
    _, residual, weight, scale = fit_reference_null(
        analysis, y, family, link, rows if null_fit == "pair" else slice(None)
    )
    if null_fit == "gene":
        residual = residual[rows]
        weight = weight[rows]
    design = reference.build_design_matrix(analysis.z[rows], analysis.group[rows])
    return lambda x=samples.x, studentize="empirical": reference.compute_statistics(
        x, design, residual, weight, studentize, scale
    )


@pytest.mark.parametrize(
    ("design", "dose"), [("controls", False), ("controls", True), ("rest", False), ("rest", True), ("table", True)]
)
@pytest.mark.parametrize(("family", "link"), MODELS)
def test_statistic_matches_reference(family, link, design, dose):
    analysis = simulate_analysis(design, dose)
    y = simulate_response(analysis, family, fold=0.8)
    for null_fit in ("gene", "pair"):
        reference_statistic = create_reference_statistic(analysis, y, family, link, null_fit)
        for studentize in STUDENTIZATIONS:
            actual = compute_statistic(analysis, y, family, link, null_fit=null_fit, studentize=studentize)
            assert actual == pytest.approx(reference_statistic(studentize=studentize)[0], abs=1e-4), (
                null_fit,
                studentize,
            )


@pytest.mark.parametrize(
    ("shape", "gene"),
    [
        ({"p": 0, "groups": 1}, {}),
        ({"p": 11}, {}),
        ({"n": 1500, "groups": 40}, {}),
        ({"k": 2}, {}),
        ({"design": "rest", "k": 590}, {}),
        ({"n": 3000}, {"mean": 0.03}),
        ({}, {"mean": 5000}),
        ({}, {"fold": 0}),
        ({"n": 20_000, "k": 5000}, {"fold": 0.95}),
    ],
    ids=str,
)
@pytest.mark.parametrize("null_fit", ["gene", "pair"])
def test_statistic_matches_reference_in_edge_cases(shape, gene, null_fit):
    analysis = simulate_analysis(**shape)
    y = simulate_response(analysis, **gene)
    expected = create_reference_statistic(analysis, y, *NEGATIVE_BINOMIAL, null_fit)()[0]
    assert compute_statistic(analysis, y, null_fit=null_fit) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("fold", "null_fit"), [(1, "gene"), (4, "pair")])
def test_auto_refits_only_genes_affected_by_other_targets(fold, null_fit):
    analysis = simulate_analysis()
    y = simulate_response(analysis)
    others = analysis.pool < 0
    others[analysis.exposures[0].treated] = False
    y[others] *= fold
    assert compute_statistic(analysis, y, null_fit="gene") != compute_statistic(analysis, y, null_fit="pair")
    assert compute_statistic(analysis, y, null_fit="auto") == compute_statistic(analysis, y, null_fit=null_fit)


@pytest.mark.parametrize("null_fit", ["gene", "pair"])
@pytest.mark.parametrize("kind", ["constant", "collinear"])
def test_statistic_matches_reference_with_redundant_covariate(kind, null_fit):
    analysis = simulate_analysis()
    z = np.c_[analysis.z, np.cos(np.arange(analysis.sample_count))]
    rows = analysis.get_pair_samples(analysis.exposures[0]).rows
    z[rows, 2] = 3.0 if kind == "constant" else z[rows, 0] - 2 * z[rows, 1]
    analysis = replace(analysis, z=z)
    y = simulate_response(analysis)
    expected = create_reference_statistic(analysis, y, *NEGATIVE_BINOMIAL, null_fit)()[0]
    assert compute_statistic(analysis, y, null_fit=null_fit) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("null_fit", ["gene", "pair"])
def test_statistic_matches_reference_with_all_zero_batch(null_fit):
    analysis = simulate_analysis()
    y = simulate_response(analysis, fold=0.7) * (analysis.group > 0)
    expected = create_reference_statistic(analysis, y, *NEGATIVE_BINOMIAL, null_fit)()[0]
    assert compute_statistic(analysis, y, null_fit=null_fit) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("family", "link"), [model for model in MODELS if model[0] in ("poisson", "binomial")])
def test_null_fit_on_parameter_boundary_detects_knockdown(family, link):
    for seed in range(10):
        analysis = simulate_analysis("rest", k=150, seed=seed)
        y = simulate_response(analysis, family, fold=0.1, seed=seed) * (analysis.z[:, 1] > -0.5)
        state = run_permutations(analysis, y, family, link, draws=200)
        assert (state.status, state.draws) == (Status.TESTED, 200), seed
        assert state.left <= 2, seed


def test_untestable_pairs_get_status():
    analysis = simulate_analysis()
    y = simulate_response(analysis)
    treated = analysis.exposures[0].treated
    is_treated = np.isin(np.arange(analysis.sample_count), treated)
    separated = replace(analysis, strata=1 * is_treated)
    explained = replace(analysis, z=np.c_[analysis.z, is_treated])
    assert run_permutations(separated, y).status == Status.NO_INFORMATION
    assert run_permutations(explained, y).status == Status.NO_INFORMATION
    assert run_permutations(analysis, np.full(analysis.sample_count, 0.1), "gaussian").status == Status.NO_INFORMATION
    for nonzero, status in [(6, Status.TOO_FEW_COUNTS), (7, Status.TESTED)]:
        assert (
            run_permutations(analysis, 1.0 * np.isin(np.arange(analysis.sample_count), treated[:nonzero])).status
            == status
        )


X = np.array([1, 1, 0, 0, 0, 0, 1, 0, 1, 0, 0], float)
Y = np.array([3, 1, 0, 1, 0, 3, 2, 0, 0, 2, 1, 5, 0, 1], float)  # the last three have another target
STRATA = np.array([0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 0, 1, 1])
DRAWS = 100_000


def enumerate_arrangements(x):
    within = [set(permutations(x[STRATA[: len(x)] == stratum])) for stratum in (0, 1)]
    return np.array([first + second for first, second in product(*within)])


@pytest.mark.parametrize("side", ["left", "right", "both", "absolute"])
@pytest.mark.parametrize(
    ("design", "null_fit", "studentize"),
    [
        ("ties", "gene", "empirical"),
        ("ties", "pair", "information"),
        ("covariate", "gene", "empirical"),
        ("covariate", "pair", "empirical"),
        ("rest", "gene", "empirical"),
        ("dose", "gene", "empirical"),
    ],
)
def test_p_values_match_full_enumeration(design, null_fit, studentize, side):
    x = X * np.linspace(0.5, 2, len(X)) if design == "dose" else X
    z = np.cos(np.arange(len(Y)))[:, None][:, : int(design != "ties")]
    pool = np.r_[np.where((x > 0) & (design != "rest"), -1, 0), -1, -1, -1]
    exposure = Exposure("A", np.flatnonzero(x), dose=x[x > 0] if design == "dose" else None)
    analysis = Analysis(0 * STRATA, z, STRATA, pool, (exposure,))

    reference_statistic = create_reference_statistic(analysis, Y, *NEGATIVE_BINOMIAL, null_fit)
    null = reference_statistic(enumerate_arrangements(x), studentize)
    observed = reference_statistic(x, studentize)
    if side == "absolute":
        null = abs(null)
        observed = abs(observed)
    left = np.mean(null <= observed + 1e-9)
    right = np.mean(null >= observed - 1e-9)
    if design == "ties":
        assert left + right > 1.05
    exact = {"left": left, "both": min(left, right)}.get(side, right)

    state = run_permutations(analysis, Y, draws=DRAWS, side=side, null_fit=null_fit, studentize=studentize)
    sides = 2 if side == "both" else 1
    p = StoppingRule(0, sides, 0.1).compute_p_values(state.draws, np.minimum(state.left, state.right))[0]
    assert p / sides == pytest.approx(exact, abs=4 * stats.binom.std(DRAWS, exact) / DRAWS)


def test_draw_with_no_variance_is_loss_in_both_tails():
    """One of the 20 arrangements equals the covariate, and one is its complement."""
    zeros = np.zeros(6, int)
    z = np.array([[1.0], [1], [0], [1], [0], [0]])
    analysis = Analysis(zeros, z, zeros, zeros, (Exposure("A", np.arange(3)),))
    state = run_permutations(analysis, np.array([9, 7.3, 5.9, 1.2, 0.7, 0]), "gaussian", draws=DRAWS)
    ties = 1
    assert (state.left + state.right)[0] / DRAWS == pytest.approx(1 + (2 + ties) / 20, abs=0.005)


def test_draws_are_independent_of_call_boundaries():
    analysis = simulate_analysis()
    y = simulate_response(analysis)
    stepwise = create_permutation_state(1, 0)
    method = create_method(analysis, build_settings())
    for limit in (0, 1, 15, 16, 50, 333):
        method.run_permutations(Response("y", y), TARGET, stepwise, limit)
    np.testing.assert_equal(tuple(stepwise), tuple(run_permutations(analysis, y, draws=333)))
