"""Tail estimates against plain permutation, for dense and sparse genes and both tails.

    python -m benchmarks.tails [--draws N] [--tail P]...

Each design's effect is set so that the tail is near P. Plain permutation then runs until it has 100 losses or N draws.
A tail of 1e-7 needs N = 5e8, and minutes for each design.
"""

import time
from functools import partial

import click
import numpy as np

from benchmarks import measurement
from simulation.tails import (
    CenteredStatistic,
    Design,
    count_score_tail,
    count_tail,
    estimate_score_tail,
    simulate_near_tail,
)

LOSS_LIMIT = 100
CHUNK_DRAWS = 100_000
SEEDS = range(1, 11)
DESIGNS = [
    Design(4000, 60, 10, 5, "right"),
    Design(4000, 60, 10, 5, "left"),
    Design(4000, 60, 10, 0.02, "right"),
    Design(4000, 240, 30, 0.1, "left"),
    Design(200, 200, 1, 0.5, "left"),
    Design(2000, 20, 5, 20, "right"),
    Design(500, 10, 2, 5, "left"),
    Design(500, 5, 1, 20, "left"),
    Design(1000, 60, 5, 1, "right", has_doses=True),
    Design(0, 150, 1, 5, "left", has_doses=True),
]


def estimate_centered_tail(analysis, response, side):
    statistic = CenteredStatistic(analysis, response)
    return statistic.estimate_tail(statistic.observed, side)


def count_centered_tail(statistic, max_draws, side):
    """Return the tail by plain permutation, and its number of losses."""
    loss_count = 0
    draw_count = 0
    while loss_count < LOSS_LIMIT and draw_count < max_draws:
        permuted = statistic.draw_statistics(CHUNK_DRAWS, seed=draw_count // CHUNK_DRAWS)
        loss_count += round(CHUNK_DRAWS * count_tail(permuted, statistic.observed, side))
        draw_count += CHUNK_DRAWS
    return loss_count / draw_count, loss_count


def compare_tails(statistic_name, design, tail, max_draws):
    """Return one row of the table."""
    side = design.side
    if statistic_name == "centered":
        statistic = CenteredStatistic(*simulate_near_tail(design, tail, partial(estimate_centered_tail, side=side)))
        estimate = partial(statistic.estimate_tail, statistic.observed, side)
        expected, loss_count = count_centered_tail(statistic, max_draws, side)
    else:
        pair = simulate_near_tail(design, tail, partial(estimate_score_tail, side=side))
        estimate = partial(estimate_score_tail, *pair, side=side)
        expected, loss_count = count_score_tail(*pair, LOSS_LIMIT, max_draws, side=side)
    start_time = time.process_time()
    estimates = np.array([estimate(seed) for seed in SEEDS])
    milliseconds = 1e3 * (time.process_time() - start_time) / len(SEEDS)
    ratios = f"{estimates.min() / expected:.2f} to {estimates.max() / expected:.2f}" if loss_count else ""
    return [statistic_name, *design[:-1], f"{expected:.2g}", loss_count, ratios, f"{milliseconds:.1f}"]


@click.command(help=__doc__)
@click.option("--draws", default=1e7, help="The most plain permutations for one tail.")
@click.option("--tail", "tails", multiple=True, default=[1e-3, 1e-5])
def main(draws, tails):
    header = ["statistic", *Design._fields[:-1], "permutation", "losses", "estimate / permutation", "CPU ms"]
    rows = (
        compare_tails(statistic_name, design, tail, int(draws))
        for statistic_name in ("centered", "refitted")
        for design in DESIGNS
        if statistic_name == "refitted" or not design.has_doses
        for tail in tails
    )
    measurement.print_table(header, rows)


if __name__ == "__main__":
    main()
