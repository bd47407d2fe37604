"""Recall, false call fraction and CPU time of guide calling on simulated UMIs."""

import numpy as np

from benchmarks.measurement import measure_call, print_table
from permscreen.config.assignment import AssignmentOptions
from permscreen.design.perturbations.assignment import assign_guides
from simulation.guide_umis import SCENARIOS, Scenario, compute_accuracy, simulate_umis


def compare_methods(name, scenario):
    """Return a table row with the mean accuracy of the mixture and of the threshold."""
    accuracies = []
    for seed in range(3):
        umis, library_sizes, truth = simulate_umis(scenario, 20_000, 200, seed)
        for method in ("mixture", "threshold"):
            calls = assign_guides(umis, library_sizes, AssignmentOptions(method=method))
            accuracies.append(compute_accuracy(calls, truth))
    return [name, *(f"{value:.2%}" for value in np.reshape(accuracies, (-1, 4)).mean(axis=0))]


def main():
    header = ["20,000 cells x 200 guides, 3 seeds", "Mixture: recovered", "false", "5 UMIs: recovered", "false"]
    print_table(header, (compare_methods(name, scenario) for name, scenario in SCENARIOS.items()))

    umis, library_sizes, truth = simulate_umis(Scenario(), 50_000, 1_000, 0)
    usage, calls = measure_call(lambda: assign_guides(umis, library_sizes, AssignmentOptions()))
    row = [f"{umis.nnz:,}", f"{usage.cpu:.2f}", *(f"{value:.2%}" for value in compute_accuracy(calls, truth))]
    print_table(["50,000 cells x 1,000 guides: non-zeros", "Mixture: CPU s", "recovered", "false"], [row])


if __name__ == "__main__":
    main()
