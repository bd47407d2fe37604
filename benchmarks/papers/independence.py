"""Ai and Niu, Figure 7: the negative binomial study with no confounding, for which the paper prints its levels."""

from benchmarks.papers.common import parse_arguments, print_titled_table
from benchmarks.papers.negative_binomial import HEADER, compute_rejection_rates

PUBLISHED = {"High SNR": (5.05, 5.55, 5.50, 5.35, 5.30), "Low SNR": (3.80, 4.25, 5.25, 12.25, 12.10)}


def main() -> None:
    replicates = parse_arguments(__doc__, 2000).replicates
    rows = []
    for design, published in PUBLISHED.items():
        rows += [
            [design, "ours", *compute_rejection_rates(design, 0, 0, replicates)],
            [design, "paper", *published, ""],
        ]
    print_titled_table(f"Null rejections, % at α = 5% ({replicates} replicates)", HEADER, rows)


if __name__ == "__main__":
    main()
