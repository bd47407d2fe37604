"""CPU time of GCM against its reference, which refits scikit-learn's learner for each of 9,999 permutations.

The screen is a table of 500 samples: 200 binary exposures, one response and 20 covariates. With one response no
refit is shared, so the gain for each refit is that of the learner alone. The reference is extrapolated from 200 refits.
Trees are timed on fewer refits, and our time for their screen is extrapolated too.

Given the config of a single-cell screen, it also times whole runs of linear GCM beside the score test.
"""

import sys
from collections.abc import Callable
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Lasso, LinearRegression, Ridge
from threadpoolctl import threadpool_limits

from benchmarks.measurement import Usage, measure_call, run_permscreen
from benchmarks.papers.common import print_titled_table
from permscreen.kernels.losses import create_permutation_state
from permscreen.screen.analysis import Analysis, Response
from permscreen.screen.methods import create_method
from permscreen.screen.methods.base import Method
from permscreen.screen.permutations import permute_exposure
from permscreen.screen.stopping import DEFAULT_FIXED_DRAWS, StoppingRule
from simulation import learned_reference as reference
from simulation.single_tests import build_exposure, build_settings

SAMPLE_COUNT = 500
PAIR_COUNT = 200
COVARIATE_COUNT = 20
EFFECT_COUNT = 10
REFERENCE_REFITS = 200
TREE_REFITS = 20

# The reference gets standardized covariates, so that its time excludes scaling them in each refit.
REFERENCE_LEARNERS = {
    "linear": LinearRegression(),
    "ridge": Ridge(0.02 * COVARIATE_COUNT),
    "kernel_ridge": KernelRidge(0.1, kernel="rbf", gamma=1 / COVARIATE_COUNT),
    "lasso": Lasso(0.3 * np.sqrt(np.log(2 * COVARIATE_COUNT) / SAMPLE_COUNT)),
    "random_forest": RandomForestRegressor(min_samples_leaf=5, max_features=1 / 3, random_state=0),
    "gradient_boosting": GradientBoostingRegressor(min_samples_leaf=5, random_state=0),
}
TREES = ("random_forest", "gradient_boosting")


def simulate_table() -> tuple[Analysis, np.ndarray]:
    rng = np.random.default_rng(0)
    zeros = np.zeros(SAMPLE_COUNT, np.int64)
    z = rng.normal(size=(SAMPLE_COUNT, COVARIATE_COUNT))
    z = (z - z.mean(axis=0)) / z.std(axis=0)
    x = (rng.normal(size=(PAIR_COUNT, SAMPLE_COUNT)) + 0.3 * z[:, 0] > 1.34).astype(float)
    y = z[:, 0] + x[:EFFECT_COUNT].sum(axis=0) + rng.normal(size=SAMPLE_COUNT)
    return Analysis(zeros, z, zeros, zeros, tuple(build_exposure(value, str(i)) for i, value in enumerate(x))), y


def time_call[T](function: Callable[..., T], *arguments: object) -> tuple[float, T]:
    usage, result = measure_call(lambda: function(*arguments))
    return usage.cpu, result


def run_adaptive_screen(method: Method, y: np.ndarray) -> int:
    """Run adaptive BH on every pair, and count its draws."""
    stopping = StoppingRule.from_settings(method.settings)
    response = Response("y", y)
    limit = 0
    state = create_permutation_state(PAIR_COUNT, stopping.losses)
    weights = np.ones(PAIR_COUNT)
    while True:
        loss_counts = np.minimum(state.left, state.right)
        horizon = int(stopping.get_pair_horizons(stopping.find_horizon(state.draws, loss_counts, weights), weights)[0])
        if horizon <= limit:
            break
        limit = horizon
        for pair in np.flatnonzero(stopping.is_running(loss_counts)):
            method.run_permutations(
                response, np.array([pair]), type(state)(*(value[pair : pair + 1] for value in state)), limit
            )
    return int(state.draws.sum())


def build_row(name: str, analysis: Analysis, y: np.ndarray, draws: int) -> list[str]:
    options = build_settings(0, method="gcm", learner=name)
    exposure_indices = np.array([0])
    refit_count, reference_refit_count = (
        (TREE_REFITS, TREE_REFITS) if name in TREES else (DEFAULT_FIXED_DRAWS, REFERENCE_REFITS)
    )
    create_method(analysis, options).run_permutations(
        Response("y", y), exposure_indices, create_permutation_state(1, 0), 1
    )  # Loads the kernels.
    # Each side also fits Y and the observed X. The time of both sides includes that.
    refit_seconds = (
        time_call(
            create_method(analysis, options).run_permutations,
            Response("y", y),
            exposure_indices,
            create_permutation_state(1, 0),
            refit_count,
        )[0]
        / refit_count
    )
    xs = permute_exposure(np.uint64(0), analysis.get_pair_samples(analysis.exposures[0]), 0, reference_refit_count + 1)
    reference_refit_seconds = (
        time_call(reference.compute_gcm, y, analysis.z, xs, REFERENCE_LEARNERS[name], REFERENCE_LEARNERS[name])[0]
        / reference_refit_count
    )
    if name in TREES:
        screen_seconds = refit_seconds * draws
    else:
        screen_seconds, draws = time_call(run_adaptive_screen, create_method(analysis, options), y)
    reference_screen_seconds = reference_refit_seconds * DEFAULT_FIXED_DRAWS * PAIR_COUNT
    return [
        name,
        *(f"{1e6 * value:,.2f}" for value in (reference_refit_seconds, refit_seconds)),
        f"{reference_refit_seconds / refit_seconds:,.2f}x",
        f"{DEFAULT_FIXED_DRAWS * PAIR_COUNT / draws:.0f}x",
        *(f"{value:,.2f}" for value in (reference_screen_seconds, screen_seconds)),
        f"{reference_screen_seconds / screen_seconds:,.0f}x",
    ]


def time_run(config: str, test: str) -> Usage:
    """Time a run that computes only the test and the effects."""
    with TemporaryDirectory() as out:
        changes = [f"--set={value}" for value in (f"test={test}", "improvement.pairs=none", "report=false")]
        return run_permscreen("run", config, "--out", out, *changes)


def compare_with_score_test(config: str) -> None:
    tests = ["{method: score}", "{method: gcm, learner: linear}", "{method: gcm, learner: ridge}"]
    runs = [min(time_run(config, test) for _ in range(2)) for test in tests]
    rows = [[f"`{test}`", run, f"{run.wall / runs[0].wall:.2f}x"] for test, run in zip(tests, runs, strict=True)]
    print_titled_table("Whole runs, the faster of two", ["Test", "Cost", "Time against the score test"], rows)


def main() -> None:
    threadpool_limits(1)
    for config in sys.argv[1:]:
        compare_with_score_test(config)
    analysis, y = simulate_table()
    draws = run_adaptive_screen(create_method(analysis, build_settings(0, method="gcm")), y)
    header = [
        "Learner",
        "Reference, µs a refit",
        "Ours",
        "Gain a refit",
        "Gain by stopping",
        "Reference, s a screen",
        "Ours",
        "Gain",
    ]
    print_titled_table(
        f"GCM on {PAIR_COUNT} pairs", header, (build_row(name, analysis, y, draws) for name in REFERENCE_LEARNERS)
    )


if __name__ == "__main__":
    main()
