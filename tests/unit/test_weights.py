"""Properties of the cross-fitted weights, on simulated scores."""

import numpy as np
import pytest
from scipy.special import ndtr

from permscreen.screen.stopping import find_discoveries
from permscreen.screen.weight_prediction import find_independent_targets, predict_effects, validate_predictions
from permscreen.screen.weights import FOLD_COUNT, MIN_NULL_FRACTION, MIN_WEIGHT, ScreenScores, learn_weights

TARGET_COUNT = 40
ACTIVE_COUNT = 12
GENE_COUNT = 200
CELLS_PER_TARGET = 50
FDR = 0.1


def simulate_scores(active_count=ACTIVE_COUNT):
    """Return scores in which the first `active_count` targets share one program, and the effects of that program."""
    rng = np.random.default_rng(0)
    information = np.outer(rng.uniform(0.7, 1.3, TARGET_COUNT), rng.uniform(20, 200, GENE_COUNT))
    program = rng.normal(0, 0.4, GENE_COUNT) * (rng.random(GENE_COUNT) < 0.3)
    scores = rng.normal(size=information.shape)
    scores[:active_count] += np.sqrt(information[:active_count]) * program
    screen = ScreenScores(
        scores=scores.astype(np.float32),
        information=information.astype(np.float32),
        gene_folds=np.arange(GENE_COUNT) % FOLD_COUNT,
        treated=list(np.arange(TARGET_COUNT * CELLS_PER_TARGET).reshape(TARGET_COUNT, -1)),
        degrees_of_freedom=float(GENE_COUNT),
    )
    return screen, program


@pytest.mark.parametrize("side", ["left", "right", "absolute"])
@pytest.mark.parametrize("active_count", [0, ACTIVE_COUNT])
def test_weights_of_each_fold_average_one_without_null_fraction(side, active_count, monkeypatch):
    monkeypatch.setattr("permscreen.screen.weights.MIN_NULL_FRACTION", 1.0)
    screen, _ = simulate_scores(active_count)
    is_tested = np.random.default_rng(1).random(screen.scores.shape) < 0.9
    screen = screen._replace(scores=screen.scores * is_tested, information=screen.information * is_tested)
    weights = learn_weights(screen, FDR, side)
    for fold in range(FOLD_COUNT):
        assert weights[is_tested & (screen.gene_folds == fold)].mean() == pytest.approx(1, rel=1e-4)


def test_null_fraction_raises_mean_weight_within_its_bound():
    screen, _ = simulate_scores()
    weights = learn_weights(screen, FDR, "right")
    assert weights.min() >= np.float32(MIN_WEIGHT)
    assert 1.1 < weights.mean() <= 1 / MIN_NULL_FRACTION + 1e-4


def test_weights_of_null_screen_average_about_one():
    screen, _ = simulate_scores(active_count=0)
    assert learn_weights(screen, FDR, "both").mean() == pytest.approx(1, abs=0.03)


def test_prediction_does_not_use_held_out_scores_of_its_own_target():
    screen, _ = simulate_scores()
    is_active = np.arange(TARGET_COUNT) < ACTIVE_COUNT
    is_held_out = screen.gene_folds == 0
    changed_scores = screen.scores.copy()
    changed_scores[0, is_held_out] += 10
    before = predict_effects(screen.scores, screen.information, is_active, is_held_out)[:, is_held_out]
    after = predict_effects(changed_scores, screen.information, is_active, is_held_out)[:, is_held_out]
    np.testing.assert_allclose(after[0], before[0], atol=1e-3)
    assert np.abs(after[1:] - before[1:]).mean() > 0.1


def test_weights_of_fold_do_not_use_its_scores_without_prediction(monkeypatch):
    """With prediction, a score reaches its own weight through the other targets' share of the fold's total."""
    monkeypatch.setattr("permscreen.screen.weights.MIN_NULL_FRACTION", 1.0)
    screen, _ = simulate_scores(active_count=1)
    is_held_out = screen.gene_folds == 0
    changed_scores = screen.scores.copy()
    changed_scores[-1, is_held_out] *= 10
    before = learn_weights(screen, FDR, "both")
    after = learn_weights(screen._replace(scores=changed_scores), FDR, "both")
    np.testing.assert_array_equal(after[:, is_held_out], before[:, is_held_out])
    assert after[-1, ~is_held_out].mean() > 2 * before[-1, ~is_held_out].mean()


def test_weights_are_highest_in_tail_that_similar_targets_predict():
    screen, program = simulate_scores()
    weights = learn_weights(screen, FDR, "right")
    active = weights[:ACTIVE_COUNT]
    assert active[:, program > 0.2].mean() > 5 * active[:, program == 0].mean()
    assert active[:, program > 0.2].mean() > 5 * active[:, program < -0.2].mean()
    assert weights[ACTIVE_COUNT:].mean() < 0.5


def test_targets_that_share_cells_are_not_independent():
    treated = [np.arange(100), np.arange(80, 180), np.arange(175, 275)]
    assert find_independent_targets(treated).tolist() == [False, False, True]


def test_unstructured_effects_keep_the_true_hits_of_plain_bh():
    screen, _ = simulate_scores(active_count=0)
    rng = np.random.default_rng(1)
    weighted_count = plain_count = 0
    for _ in range(20):
        effects = (rng.random(screen.scores.shape) < 0.04) * rng.normal(0, 0.7, screen.scores.shape)
        scores = screen.scores + effects * np.sqrt(screen.information)
        p_values = 2 * ndtr(-np.abs(scores)).ravel()
        weights = learn_weights(screen._replace(scores=scores.astype(np.float32)), FDR, "both").ravel()
        weighted_count += np.count_nonzero(effects.ravel()[find_discoveries(p_values / weights, FDR)])
        plain_count += np.count_nonzero(effects.ravel()[find_discoveries(p_values, FDR)])
    assert weighted_count > 0.98 * plain_count


def test_shared_program_is_predicted_with_full_confidence():
    screen, _ = simulate_scores()
    assert validate_predictions(screen.scores, screen.information, np.arange(TARGET_COUNT) < ACTIVE_COUNT) == 1
