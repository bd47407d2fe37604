"""Each test and learner: null rejections under five kinds of confounding, and power for three effects."""

import numpy as np

from benchmarks.papers.common import format_percent, parse_arguments, print_titled_table
from simulation.confounding import (
    SAMPLE_COUNT,
    Design,
    compute_rejections,
    create_linear_confounding,
    simulate_curved_confounding,
    simulate_curved_response,
    simulate_sign_change,
    simulate_slope,
    simulate_u_shape,
)

TESTS = {
    "score": {"method": "score", "family": "gaussian"},
    **{f"GCM, {learner}": {"method": "gcm", "learner": learner} for learner in ("ridge", "lasso", "kernel_ridge")},
    **{f"PCM, {learner}": {"method": "pcm", "learner": learner} for learner in ("ridge", "kernel_ridge")},
    "improvement": {"method": "improvement"},
}


NULLS = {
    "Y is curved in Z, and X is independent of Z": simulate_curved_response,
    "X and Y follow one curve in Z": simulate_curved_confounding,
    "3 of 20 covariates explain 50% of X and Y": create_linear_confounding(20, 0.5),
    "3 of 20 covariates explain 90% of X and Y": create_linear_confounding(20, 0.9),
    "3 of 400 covariates explain 50% of X and Y": create_linear_confounding(400, 0.5),
}
EFFECTS = {"A slope": simulate_slope, "A U shape": simulate_u_shape, "A sign that follows Z": simulate_sign_change}


def build_row(name: str, simulate: Design, replicates: int) -> list[str]:
    is_wide = simulate(np.random.default_rng(0))[2].size >= SAMPLE_COUNT**2
    tests = [test for test in TESTS.values() if not (is_wide and test["method"] == "score")]
    return [
        name,
        *["refused"] * is_wide,
        *(format_percent(compute_rejections(simulate, replicates, **test)) for test in tests),
    ]


def main() -> None:
    replicates = parse_arguments(__doc__, 400).replicates
    for title, designs, count in (("Null rejections", NULLS, replicates), ("Power", EFFECTS, replicates // 4)):
        rows = (build_row(name, simulate, count) for name, simulate in designs.items())
        print_titled_table(f"{title}, % at α = 5% (n = {SAMPLE_COUNT}, {count} replicates)", ["", *TESTS], rows)


if __name__ == "__main__":
    main()
