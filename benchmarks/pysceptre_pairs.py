"""pysceptre's p-values for the comparisons that real_screens.py hands over. It runs in the peer's own environment.

python pysceptre_pairs.py INPUT.npz OUTPUT.npy
"""

import sys

import numpy as np
import pandas as pd
from pysceptre import run_discovery_analysis


def compute_p_values(counts, covariates, treated, comparison, genes):
    """One call a target, since negative-control groups overlap, and each has its own comparison cells."""
    cells = np.flatnonzero(treated | comparison)
    names = [str(gene) for gene in genes]
    result = run_discovery_analysis(
        response_matrix=counts[np.ix_(cells, genes)].T,
        gene_ids=names,
        covariate_matrix=covariates[cells],
        grna_target_cells={"target": np.flatnonzero(treated[cells])},
        ntc_grna_cells={"control": np.flatnonzero(comparison[cells])},
        pairs=pd.DataFrame({"grna_target": "target", "response_id": names}),
        moi="low",
        side="both",
        seed=0,
    )
    return result.set_index("response_id").loc[names, "p_value"].to_numpy(float)


if __name__ == "__main__":
    comparisons = dict(np.load(sys.argv[1]))
    p = np.full(len(comparisons["gene"]), np.nan)
    for target in np.unique(comparisons["target"]):
        pairs = comparisons["target"] == target
        sides = comparisons["treated"][target], comparisons["comparison"][target]
        p[pairs] = compute_p_values(
            comparisons["counts"], comparisons["covariates"], *sides, comparisons["gene"][pairs]
        )
    np.save(sys.argv[2], p)
