"""The bounded summaries behind the QQ plot and the volcano plot."""

import numpy as np

from permscreen.report.downsampling import PValueHistogram, ScatterSample, to_neg_log10


def test_histogram_quantiles_match_full_sort():
    p_values = np.append(np.random.default_rng(0).uniform(size=100_000), [1e-200, 0.0])
    histogram = PValueHistogram()
    for batch in np.array_split(np.append(p_values, np.nan), 7):
        histogram.add_values(to_neg_log10(batch))
    expected, observed = histogram.compute_quantiles()
    ranks = np.rint((len(p_values) + 1) * 10**-expected).astype(int)
    assert ranks[:20].tolist() == list(range(1, 21))
    np.testing.assert_allclose(observed, -np.log10(np.sort(p_values).clip(1e-300)[ranks - 1]), atol=0.0011)


def test_scatter_sample_is_bounded_and_keeps_isolated_points():
    rng = np.random.default_rng(0)
    sample = ScatterSample(max_points=500)
    sample.add_points(np.array([-9.0, np.nan]), np.array([50.0, 1.0]))
    for _ in range(5):
        sample.add_points(rng.normal(size=50_000), rng.exponential(0.4, 50_000))
    sample.add_points(np.array([8.0]), np.array([0.5]))
    assert 250 < len(sample.x) <= 500
    assert {(-9, 50), (8, 0.5)} <= set(zip(sample.x, sample.y, strict=True))
