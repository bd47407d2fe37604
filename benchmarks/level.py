"""The level of the default test on null genes, in the screens that make other tests liberal.

    uv run python -m benchmarks.level [--screens N] [--genes N]

Each screen is analysed as a user's would be, so the strata and the null fits are those of the defaults.
"""

import logging

import click
from scipy import stats

from benchmarks.measurement import print_table
from simulation.null_screens import (
    CASES,
    LEVELS,
    compute_rejection_rates,
)


def build_row(name: str, screens: int, genes: int) -> list[str]:
    percent = 100 * compute_rejection_rates(CASES[name], screens, genes)
    default, unprotected = percent.mean(axis=0)
    error = stats.sem(percent[:, 0])
    return [
        name,
        *map("{:.2f} ± {:.2f}".format, default, error, strict=True),
        " / ".join(f"{rate:.1f}" for rate in unprotected),
    ]


@click.command()
@click.option("--screens", default=20, show_default=True)
@click.option("--genes", default=50, show_default=True)
def main(screens: int, genes: int) -> None:
    logging.getLogger("permscreen").setLevel(logging.ERROR)
    header = ["Case", *(f"% at p ≤ {level:g}" for level in LEVELS), "Unguarded"]
    print_table(header, (build_row(name, screens, genes) for name in CASES))


if __name__ == "__main__":
    main()
