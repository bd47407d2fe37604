"""pertpy's E-test of each target of a screen that e_test.py writes. It runs in pertpy's own environment.

python pertpy_targets.py SCREEN.h5ad CONTROL_LABEL OUTPUT.csv
"""

import sys

import pertpy
import scanpy

PERMUTATION_COUNT = 1_000
COMPONENT_COUNT = 50


def write_p_values(input_path: str, control_label: str, output_path: str) -> None:
    """Test the energy distance to the controls, in the principal components of log-normalized counts."""
    adata = scanpy.read_h5ad(input_path)
    scanpy.pp.normalize_total(adata)
    scanpy.pp.log1p(adata)
    scanpy.pp.pca(adata, n_comps=COMPONENT_COUNT)
    test = pertpy.tl.DistanceTest("edistance", n_perms=PERMUTATION_COUNT)
    test(adata, groupby="target", contrast=control_label, show_progressbar=False, rng=0).to_csv(output_path)


if __name__ == "__main__":
    write_p_values(*sys.argv[1:])
