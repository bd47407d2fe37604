"""The test of a difference of effects agrees with a slow implementation of its definition."""

from itertools import combinations, product

import numpy as np
import pytest
from scipy import optimize, stats

from permscreen.config.settings import Settings
from permscreen.kernels.losses import create_permutation_state
from permscreen.screen.analysis import Analysis, DifferenceDesign, Exposure, Response
from permscreen.screen.methods.difference import DifferenceTest
from permscreen.screen.models.glm import GLM

SIGNS = np.array([1, -1, -1, 1])
PRIOR_DEGREES_OF_FREEDOM = 20


def create_analysis(is_treated, is_first, strata, z, *, is_interaction=False):
    """Return one exposure, with the sides as a condition or as a second target."""
    no_samples = np.empty(0, np.intp)
    is_outside_pool = is_treated | (is_first & is_interaction)
    design = DifferenceDesign(
        sample_sets=(np.flatnonzero(is_treated), np.flatnonzero(is_first) if is_interaction else no_samples),
        treated_sets=np.array([0]),
        modifier_sets=np.array([1]),
        stream_names=("A",),
        is_first_side=is_first & (not is_interaction),
        target_counts=np.zeros(len(strata), int),
        depths=None,
    )
    exposures = (Exposure("A", np.flatnonzero(is_treated)),)
    return Analysis(strata, z, strata, -is_outside_pool.astype(int), exposures, differences=design)


def summarize_side(y, mean, scale, is_treated, strata, *, is_log):
    """Return the total, exposure, HC2 variance, degrees of freedom, unit and shape of the two groups of one side."""
    strata_rows = [strata == stratum for stratum in np.unique(strata)]
    strata_rows = [rows for rows in strata_rows if 0 < is_treated[rows].sum() < rows.sum()]
    coefficients = np.zeros(len(y))
    for rows in strata_rows:
        share = mean[rows & is_treated].sum() / mean[rows].sum()
        coefficients[rows] = np.where(is_treated[rows], 1 - share, share)
    groups = [is_treated, ~is_treated]
    totals = [coefficients[group] @ y[group] for group in groups]
    exposure = coefficients[is_treated] @ mean[is_treated]
    fitted = np.zeros(len(y))
    leverage = np.ones(len(y))
    for rows in strata_rows:
        if is_log:
            weights = mean * np.where(is_treated, totals[0] + 1e-9, totals[1] + 1e-9)
            fitted[rows] = y[rows].sum() * weights[rows] / weights[rows].sum()
        else:
            weights = mean
            shift = is_treated[rows] * (totals[0] - totals[1]) / exposure
            fitted[rows] = shift + np.mean(y[rows] - shift)
        information_share = coefficients[rows & is_treated] @ mean[rows & is_treated] / exposure
        for group in groups:
            share = weights[rows & group].sum() / weights[rows].sum()
            leverage[rows & group] = (share + (1 - share) * information_share) / np.sum(rows & group)
    squares = (coefficients * (y - fitted)) ** 2 / np.maximum(1 - leverage, 1e-9)
    return [
        (
            total,
            exposure,
            squares[group].sum(),
            np.sum(1 - leverage[group]),
            np.sum((coefficients**2 * scale * mean)[group]) / exposure,
            np.sum((coefficients * mean)[group] ** 2) / exposure**2,
        )
        for total, group in zip(totals, groups, strict=True)
    ]


def compute_reference(y, fit, is_treated, is_first, strata, slope_count, *, is_log):
    """Return the statistic, the effect, its variance and the degrees of freedom."""
    scale = fit.weight / fit.mean if is_log else np.ones(len(y))
    values = scale * y if is_log else fit.residual
    rows = []
    for side in (is_first, ~is_first):
        rows += summarize_side(
            values[side], fit.weight[side], scale[side], is_treated[side], strata[side], is_log=is_log
        )
    total, exposure, variance, degrees_of_freedom, unit, shape = np.array(rows).T
    residual_count = len(y) - len(np.unique(strata))
    variance = variance * residual_count / (residual_count - slope_count)
    if is_log:
        own = np.divide(variance - unit * total, total**2 * shape, out=np.zeros(4), where=total > 0)
        weight = degrees_of_freedom * (total * shape / (total * shape + unit)) ** 2
        pooled = np.average(own, weights=weight)
        shrunk = (weight * own + PRIOR_DEGREES_OF_FREEDOM * pooled) / (weight + PRIOR_DEGREES_OF_FREEDOM)
        dispersion = np.maximum(np.maximum(own, shrunk) * shape, 1e-9)
        counts = total / unit

        def compute_deviance(free_log_means):
            means = np.exp(np.r_[free_log_means, -SIGNS[:3] @ free_log_means]) / unit
            log_ratio = np.log1p(dispersion * counts) - np.log1p(dispersion * means)
            return 2 * np.sum(
                counts * np.log(np.maximum(counts, 1e-300) / means) - (counts + 1 / dispersion) * log_ratio
            )

        estimates = np.log(total + unit / 2)
        deviance = optimize.minimize(compute_deviance, estimates[:3]).fun
        statistic = np.sign(total[0] * total[3] - total[1] * total[2]) * np.sqrt(max(deviance, 0))
        variances = unit / (total + unit / 2) + dispersion
    else:
        estimates = total / exposure
        variances = variance / exposure**2
        statistic = SIGNS @ estimates / np.sqrt(variances.sum())
    return (
        statistic,
        SIGNS @ estimates,
        variances.sum(),
        variances.sum() ** 2 / np.sum(variances**2 / degrees_of_freedom),
    )


@pytest.mark.parametrize("is_interaction", [False, True])
@pytest.mark.parametrize(
    ("family", "stratum_count", "factor"),
    [("negative_binomial", 3, 2), ("negative_binomial", 40, 0.5), ("poisson", 1, 0), ("gaussian", 5, 2)],
)
def test_statistic_and_effect_match_reference(family, stratum_count, factor, is_interaction):
    rng = np.random.default_rng(stratum_count)
    is_treated, is_first = rng.random((2, 400)) < 0.3
    strata = rng.permutation(np.arange(400) % stratum_count)
    z = rng.normal(size=(400, 2))
    means = np.exp(0.3 * z[:, 0] + is_treated - 0.5 * is_first) * np.where(is_treated & is_first, factor, 1)
    y = rng.poisson(means * rng.gamma(2, 1, 400)).astype(float)
    settings = Settings(test={"family": family})
    analysis = create_analysis(is_treated, is_first, strata, z, is_interaction=is_interaction)
    actual = DifferenceTest(analysis, settings).observe_pairs(Response("gene", y), np.array([0]))
    fit = GLM(settings.test).fit(y, z, strata)
    expected = compute_reference(y, fit, is_treated, is_first, strata, 2, is_log=family != "gaussian")
    values = np.ravel([actual.statistic, actual.effect, actual.standard_error**2, actual.degrees_of_freedom])
    assert values == pytest.approx(expected, rel=1e-4)


def test_matched_pairs_reduce_to_welch_test_of_paired_differences():
    is_treated = np.arange(32) % 2 == 0
    is_first = np.arange(32) < 14
    y = np.random.default_rng(0).normal(is_treated * (1 + is_first))
    analysis = create_analysis(is_treated, is_first, np.arange(32) // 2, np.empty((32, 0)))
    test = DifferenceTest(analysis, Settings(test={"family": "gaussian"}))
    differences = y[::2] - y[1::2]
    expected = stats.ttest_ind(differences[:7], differences[7:], equal_var=False)
    assert test.estimate_tail_p_values(Response("gene", y), np.array([0])) == pytest.approx(expected.pvalue)


@pytest.mark.parametrize(("shift", "is_permutation_larger"), [(0.5, True), (8, False), (0.0, False)])
def test_loss_rate_is_larger_of_enumeration_and_student(shift, is_permutation_larger):
    is_treated = np.arange(10) % 5 < 2
    is_first = np.arange(10) < 5
    strata = is_first.astype(int)
    z = np.empty((10, 0))
    noise = [0.9, 1.5, 0.1, -0.4, 0.3, 0.4, -0.2, 0.2, -0.1, 0.0] if shift else [3, 9, 0, 1, -1, -9, -3, 0, 1, -1]
    y = noise + shift * is_treated
    settings = Settings(test={"family": "gaussian", "side": "right", "min_nonzero": 1})
    fit = GLM(settings.test).fit(y, z, strata)

    def compute_statistics(treated):
        return compute_reference(y, fit, np.isin(np.arange(10), treated), is_first, strata, 0, is_log=False)

    observed, _, _, degrees_of_freedom = compute_statistics([0, 1, 5, 6])
    arrangements = product(combinations(range(5), 2), combinations(range(5, 10), 2))
    exact = np.mean([compute_statistics(first + second)[0] >= observed - 1e-9 for first, second in arrangements])
    student = stats.t.sf(observed, degrees_of_freedom)
    assert (exact > student) == is_permutation_larger

    test = DifferenceTest(create_analysis(is_treated, is_first, strata, z), settings)
    draw_count = 100_000
    state = create_permutation_state(1, 0)
    test.run_permutations(Response("gene", y), np.array([0]), state, draw_count)
    assert state.right[0] / draw_count == pytest.approx(max(exact, student), rel=0.03)

    resumed = create_permutation_state(1, 0)
    for limit in (37, draw_count):
        test.run_permutations(Response("gene", y), np.array([0]), resumed, limit)
    assert resumed.right[0] == state.right[0]
