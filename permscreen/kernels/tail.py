"""Tail probabilities by importance sampling from a mixture of tilts.

Draws are weighted by the balance heuristic (Veach and Guibas, 1995), so the estimate is unbiased however well the
tilts fit the statistic, and a poor fit shows in its standard error.
"""

import math

import numpy as np

from permscreen.kernels.algebra import Floats
from permscreen.kernels.dose_tilt import DoseTilt, allocate_dose_tilt, draw_doses
from permscreen.kernels.draws import allocate_picks, splitmix
from permscreen.kernels.jit import jit_allocating, jit_no_alloc
from permscreen.kernels.losses import TIE_TOLERANCE
from permscreen.kernels.pairs import Indices
from permscreen.kernels.saddlepoint import DEEP_RATE, MIN_DRAWN_COUNT
from permscreen.kernels.score_statistic import ScoreStatistic, evaluate_permutations
from permscreen.kernels.tail_problem import TailProblem
from permscreen.kernels.tilt import Tilt
from permscreen.kernels.tilt_mixture import (
    GAIN_SLOPE,
    LOG_NORMALIZER,
    RATE,
    SCALED_SD,
    STRENGTH,
    TANGENT_VARIANCE,
    compute_gain_moments,
    find_tilts,
)
from permscreen.kernels.tilted_draws import (
    BATCH_SIZE,
    DrawBatch,
    allocate_batch,
    complement_sets,
    draw_sets,
    tabulate_sets,
)
from permscreen.kernels.vectors import LANES

MIN_P_VALUE = 1e-300
TARGET_ERROR = 0.11
DEEP_TARGET_ERROR = 0.35
"""Sampling stops at this relative standard error, ..."""
MAX_DRAWS = 32768
MAX_DEEP_DRAWS = 1024
"""... or after this many draws."""
MAX_ERROR = 0.2
MAX_RANKING_TAIL = 2e-8
"""An estimate is discarded if its relative standard error ends above `MAX_ERROR`, unless it is below this."""
MIN_TILT_WEIGHT = 0.04
"""Relative to the largest. Neighboring tilts sample the half-plane of one that is left out."""
BATCHES_PER_ROUND = 2
"""For the tilt with the largest weight, in the first round."""
TEMPERING_LEVELS = 4
TEMPERING_FACTOR = 0.4
LOWER_VARIANCE_RATIO = 500.0
UPPER_VARIANCE_RATIO = 50.0
MAX_DRAWS_WITHOUT_LOSS = 4096
MIN_SCALED_SD = 1 / math.sqrt(2 * math.pi)


@jit_no_alloc
def relax_threshold(statistic: float) -> float:
    """Return the smallest permuted value that counts as a loss against `statistic` in the right tail."""
    return statistic - TIE_TOLERANCE * max(abs(statistic), 1.0)


@jit_no_alloc
def convert_threshold(statistic: float, inverse_n: float) -> float:
    """Return the value of N / √V at which T = N / √(V − N²·`inverse_n`) equals `statistic`."""
    return statistic / math.sqrt(1 + statistic * statistic * inverse_n)


@jit_no_alloc
def compute_variance_range(problem: TailProblem, observed_variance: float) -> tuple[float, float]:
    """Return a range of V that extends far below and above both its mean and `observed_variance`."""
    min_variance = min(observed_variance, problem.mean_variance) / LOWER_VARIANCE_RATIO
    return min_variance, max(observed_variance, problem.mean_variance) * UPPER_VARIANCE_RATIO


@jit_no_alloc
def _compute_log_density(tilt: Floats, batch: DrawBatch, draw: int) -> float:
    """Return the log density of a draw under one row of a table of tilts, relative to uniform permutation."""
    return tilt[STRENGTH] * (batch.scores[draw] - tilt[GAIN_SLOPE] * batch.variances[draw]) - tilt[LOG_NORMALIZER]


@jit_allocating
def _evaluate_score_statistic(problem: TailProblem, batch: DrawBatch, statistic: ScoreStatistic, out: Floats) -> None:
    """Write the score statistic of each permutation of `batch`."""
    complement_sets(problem, batch)
    picks = allocate_picks(BATCH_SIZE // LANES, len(problem.slots))
    for slot in range(len(problem.slots)):
        for draw in range(BATCH_SIZE):
            row = problem.rows[np.uint64(batch.samples[slot, draw])]
            picks[draw // LANES, np.uint64(problem.slots[slot]), draw % LANES] = row * statistic.rows.shape[1]
    evaluate_permutations(statistic, picks, out)


@jit_no_alloc
def _compute_mixture_density(tilts: Floats, batch_counts: Indices, batch: DrawBatch, draw: int, shift: float) -> float:
    """Return Σ batches·density over the tilts, divided by exp(`shift`)."""
    density = 0.0
    for index in range(len(tilts)):
        density += batch_counts[index] * math.exp(_compute_log_density(tilts[index], batch, draw) - shift)
    return density


@jit_allocating
def _build_mixture(
    problem: TailProblem, tilts: Floats, min_rate: float, is_tempered: bool, doses: DoseTilt, has_doses: bool | None
) -> tuple[Floats, Indices]:
    """Return the tilts to sample from, and the batches of each in one round.

    With `is_tempered`, each is joined by weaker ones, which reach losses that a poor linearization overlooks.
    """
    level_count = TEMPERING_LEVELS if is_tempered else 1
    mixture = np.empty((level_count * len(tilts), LOG_NORMALIZER + 1))
    batch_counts = np.empty(len(mixture), np.int64)
    count = 0
    for index in range(len(tilts)):
        weight = math.exp(min_rate - tilts[index, RATE])
        for level in range(level_count if weight > MIN_TILT_WEIGHT else 0):
            row = mixture[count]
            for column in range(len(row)):
                row[column] = tilts[index, column]
            if level:
                row[STRENGTH] = mixture[count - 1, STRENGTH] * TEMPERING_FACTOR
                tilt = Tilt(row[STRENGTH], row[GAIN_SLOPE], row[TANGENT_VARIANCE])
                row[LOG_NORMALIZER] = compute_gain_moments(problem, tilt, doses, has_doses)[0]
            batch_counts[count] = math.ceil(BATCHES_PER_ROUND * weight)
            count += 1
    return mixture[:count], batch_counts[:count]


@jit_allocating
def sample_tail(
    problem: TailProblem,
    threshold: float,
    variance_range: tuple[float, float],
    key: np.uint64,
    statistic: ScoreStatistic | None,
    direction: int,
    bound: float,
    has_doses: bool | None,
) -> float:
    """Estimate the probability of a loss, or return NaN if the estimate is unreliable. It can underflow to 0.

    Parameters
    ----------
    problem : TailProblem
    threshold, variance_range
        The tilts cover N ≥ `threshold`·√V, for V in this range.
    key : uint64
        The random stream.
    statistic : ScoreStatistic or None
        If None, that event is the loss. Otherwise `problem` only approximates `statistic`.
    direction, bound
        With `statistic`, a loss is `direction`·T ≥ `bound`, or an undefined T.
    has_doses : True or None
        None for a binary X, which omits the code for doses from compilation.
    """
    doses = allocate_dose_tilt(problem, has_doses is not None)
    tilts = find_tilts(problem, threshold, variance_range, doses, has_doses)
    best = tilts[0]
    for index in range(len(tilts)):
        best = tilts[index] if tilts[index, RATE] < best[RATE] else best
    min_rate = best[RATE]
    if statistic is None and min_rate > DEEP_RATE:
        return math.exp(-min_rate) * MIN_SCALED_SD / max(best[SCALED_SD], MIN_SCALED_SD)
    is_tempered = statistic is not None and len(problem.slots) < MIN_DRAWN_COUNT
    tilts, batch_counts = _build_mixture(problem, tilts, min_rate, is_tempered, doses, has_doses)

    batch = allocate_batch(len(problem.slots))
    statistics = np.empty(BATCH_SIZE)
    total = 0.0  # Of the losses' weights, in units of exp(−min_rate).
    squares = 0.0
    batch_index = 0
    round_count = 0
    while True:
        repeat_count = max(round_count // 2, 1)
        for index in range(len(tilts)):
            row = tilts[index]
            tilt = Tilt(row[STRENGTH], row[GAIN_SLOPE], row[TANGENT_VARIANCE])
            compute_gain_moments(problem, tilt, doses, has_doses)
            tables = tabulate_sets(problem) if has_doses is None else problem.odds
            for _ in range(repeat_count * batch_counts[index]):
                if has_doses is None:
                    draw_sets(problem, tables, splitmix(key, batch_index), batch)
                else:
                    draw_doses(problem, doses, splitmix(key, batch_index), batch)
                batch_index += 1
                if statistic is not None:
                    _evaluate_score_statistic(problem, batch, statistic, statistics)
                for draw in range(BATCH_SIZE):
                    if statistic is None:
                        is_loss = batch.scores[draw] >= threshold * math.sqrt(max(batch.variances[draw], 0.0))
                    else:
                        is_loss = not direction * statistics[draw] < bound
                    if is_loss:
                        shift = min_rate
                        if has_doses is not None:  # Their densities are approximate, and only apportion the draw.
                            shift += batch.log_ratios[draw] + _compute_log_density(row, batch, draw)
                        weight = 1 / _compute_mixture_density(tilts, batch_counts, batch, draw, shift)
                        total += weight
                        squares += weight * weight
        round_count += repeat_count
        draw_count = batch_index * BATCH_SIZE
        probability = math.exp(math.log(total / (round_count * BATCH_SIZE)) - min_rate)
        error = math.sqrt(max(squares / (total * total) - 1 / draw_count, 0.0)) if total > 0 else np.inf
        is_deep = min_rate > DEEP_RATE and probability < math.exp(-DEEP_RATE)
        if error <= (DEEP_TARGET_ERROR if is_deep else TARGET_ERROR):
            return probability
        if total == 0 and draw_count >= MAX_DRAWS_WITHOUT_LOSS:
            return np.nan
        if draw_count >= (MAX_DEEP_DRAWS if is_deep else MAX_DRAWS):
            return probability if error <= (1.0 if probability < MAX_RANKING_TAIL else MAX_ERROR) else np.nan
