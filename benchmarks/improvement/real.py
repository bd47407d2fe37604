"""On two published screens: where positive controls rank, and how often negative controls' intervals hold zero.

uv run python -m benchmarks.improvement.real
"""

import click
import pandas as pd

from benchmarks import measurement
from simulation.published_screens import estimate_all_pairs

SCREENS = ("papalexi2021", "gasperini2019")
ROWS = (
    "Pairs with an estimate",
    "Ranks of the positive controls",
    "Their ranks among their own target's pairs",
    "Their intervals that exclude 0",
    "Those that outrank every negative control",
    "The same, by the lower limit per cell",
    "Negative-control pairs",
    "Their intervals that hold 0, %",
    "Their p ≤ 0.05, %",
)


def compute_lower_limit_per_cell(table: pd.DataFrame) -> pd.Series:
    return table.improvement_low * table.improvement_per_cell / table.improvement


def build_column(screen: str) -> list[object]:
    table = estimate_all_pairs(screen)
    null = estimate_all_pairs(screen, negative_controls=True)
    positive = table.pair_type == "positive_control"
    in_target = table.groupby("target", observed=True).cumcount()[positive] + 1
    criteria = (
        table.improvement_low > 0,
        table.improvement_per_cell > null.improvement_per_cell.max(),
        compute_lower_limit_per_cell(table) > compute_lower_limit_per_cell(null).max(),
    )
    return [
        f"{len(table):,}",
        ", ".join(map(str, table.index[positive] + 1)),
        ", ".join(map(str, in_target)),
        *(f"{passed[positive].sum()} of {positive.sum()}" for passed in criteria),
        f"{len(null):,}",
        *(f"{100 * condition.mean():.1f}" for condition in (null.improvement_low == 0, null.p_value <= 0.05)),
    ]


@click.command()
def main() -> None:
    measurement.print_table(["", *SCREENS], zip(ROWS, *map(build_column, SCREENS), strict=True))


if __name__ == "__main__":
    main()
