"""illico's Wilcoxon test on a simulated low-MOI screen. It runs in the peer's environment.

python illico_pairs.py DIRECTORY OUT.tsv JOBS
"""

import sys
from pathlib import Path

import anndata
import numpy as np
from illico import asymptotic_wilcoxon
from loguru import logger
from scipy.stats import false_discovery_control

logger.disable("illico")
directory = Path(sys.argv[1])
out = sys.argv[2]
jobs = int(sys.argv[3])
screen = anndata.read_h5ad(directory / "screen.h5ad")
counts = screen.X.astype(np.float32)
counts.data = np.log1p(counts.data * np.repeat(1e4 / screen.obs["n_umis"].to_numpy(np.float32), np.diff(counts.indptr)))
screen.X = counts
table = asymptotic_wilcoxon(screen, is_log1p=True, group_keys="target", reference="non-targeting", n_threads=jobs)
table = table.rename_axis(["target", "gene"]).reset_index().query("target != 'non-targeting'")
table.assign(q_value=false_discovery_control(table["p_value"].fillna(1))).to_csv(out, sep="\t", index=False)
