"""The level, power and interval coverage of `contrast` and `interactions`, on simulated screens.

Run `python -m benchmarks.differences [GENES [TEXT]]`, where TEXT selects scenarios by name.
Every gene has main effects. The last tenth also has an interaction.
"""

import sys

from simulation.differences import (
    SCENARIOS,
    measure_scenario,
)

DEFAULT_GENE_COUNT = 3_000


def main() -> None:
    gene_count = int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_GENE_COUNT
    name_filter = sys.argv[2] if len(sys.argv) > 2 else ""
    print("| Scenario | Table | Tested | p ≤ 0.05 | p ≤ 0.01 | p ≤ 0.001 | Power | Coverage |")
    for seed, (name, scenario) in enumerate(SCENARIOS.items()):
        if name_filter not in name:
            continue
        for offset, table_name in enumerate(("contrasts", "interactions")):
            rates = measure_scenario(scenario, table_name, gene_count, 2 * seed + offset)
            print(f"| {name} | {table_name} |", " | ".join(f"{rate:.2%}" for rate in rates.values()), "|", flush=True)


if __name__ == "__main__":
    main()
