"""Permutations are uniform within strata, and independent of each other."""

from math import perm, prod

import numpy as np
import pytest
from scipy import stats

from permscreen.kernels.draws import MAX_TRACED_SLOTS, draw_permuted_rows
from permscreen.screen.analysis import PairSamples
from permscreen.screen.permutations import permute_exposure, sum_permuted_rows
from permscreen.screen.random_streams import derive_stream_key

KEY = derive_stream_key(0, "A")
LEVEL = 1e-4
LARGE = [(200, MAX_TRACED_SLOTS), (200, MAX_TRACED_SLOTS + 1), (150, 150), (5000, 400), (300_000, 30)]


def draw_rows(shapes, count, key=KEY, start=0):
    """Draws x slots, for strata of (size, slots) that follow each other."""
    sizes, slots = np.array(shapes).T
    starts = np.cumsum(sizes) - sizes
    out = np.empty((count, slots.sum()), np.int64)
    draw_permuted_rows(np.column_stack([starts, sizes, starts, sizes, slots]), key, start, out)
    return out


def assert_uniform(values, outcomes):
    counts = np.unique(values, return_counts=True)[1]
    assert len(counts) == outcomes
    assert stats.chisquare(counts).pvalue > LEVEL


@pytest.mark.parametrize("shapes", [[(5, 5)], [(9, 3)], [(4, 2), (1, 1), (3, 3), (5, 1)], [(2, 1)] * 10], ids=str)
def test_every_arrangement_is_equally_likely(shapes):
    drawn_rows = draw_rows(shapes, 100_000)
    assert_uniform(drawn_rows @ 20 ** np.arange(drawn_rows.shape[1]), prod(perm(*shape) for shape in shapes))


@pytest.mark.parametrize(("size", "slots"), LARGE)
def test_large_strata_are_sampled_uniformly_without_replacement(size, slots):
    drawn_rows = draw_rows([(7, 2), (size, slots), (size, slots)], 5000)
    for rows in (drawn_rows[:, 2 : 2 + slots] - 7, drawn_rows[:, 2 + slots :] - 7 - size):
        assert rows.min() >= 0 and rows.max() < size
        assert np.diff(np.sort(rows)).all()
        for slot in (0, slots // 2, slots - 1):
            assert_uniform(rows[:, slot] * 50 // size, 50)
            assert_uniform(rows[:, slot] % 50, 50)


@pytest.mark.parametrize(("size", "slots"), [shape for shape in LARGE if shape[0] > shape[1]])
def test_count_of_marked_rows_is_hypergeometric(size, slots):
    """Any dependence between slots would change its spread."""
    drawn_rows = draw_rows([(size, slots)], 20_000)
    rng = np.random.default_rng(0)
    for marked in (np.arange(size) < size // 3, np.arange(size) % 2 == 0, rng.random(size) < 0.1):
        counts = marked[drawn_rows].sum(axis=1)
        distribution = stats.hypergeom(size, marked.sum(), slots)
        support = np.arange(slots + 1)
        levels = distribution.cdf(support)[counts] - rng.random(len(counts)) * distribution.pmf(support)[counts]
        assert stats.kstest(levels, "uniform").pvalue > LEVEL


def test_draws_are_independent_of_each_other_and_between_targets():
    first = draw_rows([(20, 1)], 60_000)[:, 0]
    for key, start in [
        (KEY, 1),
        (KEY, 16),
        (KEY, 2**32),
        (derive_stream_key(1, "A"), 0),
        (derive_stream_key(0, "B"), 0),
    ]:
        assert_uniform(20 * first + draw_rows([(20, 1)], 60_000, key, start)[:, 0], 400)


def test_draw_depends_only_on_its_index():
    shapes = [(30, 4), (200, MAX_TRACED_SLOTS + 1)]
    np.testing.assert_array_equal(draw_rows(shapes, 40, start=21), draw_rows(shapes, 61)[21:])


def test_doses_stay_in_their_strata():
    samples = PairSamples(np.arange(9), np.array([0, 2, 0, 0.5, 1, 3, 0, 0, -1]), np.array([0, 4, 9]))
    x = permute_exposure(KEY, samples, 0, 2000)
    assert len(np.unique(x, axis=0)) > 600
    for stratum in (slice(4), slice(4, 9)):
        assert (np.sort(x[:, stratum]) == np.sort(samples.x[stratum])).all()


def test_sums_over_treated_use_same_draws():
    rng = np.random.default_rng(0)
    samples = PairSamples(np.arange(400), 1.0 * (rng.random(400) < 0.3), np.array([0, 50, 400]))
    rows = rng.normal(size=(400, 11))
    np.testing.assert_allclose(
        sum_permuted_rows(KEY, samples, rows, 5, 40), permute_exposure(KEY, samples, 5, 40) @ rows, atol=1e-4
    )
