"""One small screen, and writers that save it in each format."""

import gzip
import io

import anndata as ad
import h5py
import mudata
import numpy as np
import pandas as pd
from scipy import io as scipy_io
from scipy import sparse

from permscreen.results.reading import read_table_batches

N_CELLS = 360
N_GENES = 80
TARGETS = ["001", "MARCH1", "STAT1", "non-targeting"]
GUIDES = [f"{target}_g{number}" for target in TARGETS for number in (1, 2)]
SYMBOLS = ["NA", "MARCH1", "STAT1", "mt-Co1", *(f"GENE{i}" for i in range(4, N_GENES))]


def simulate_genes_and_guides(seed=0):
    """Return gene counts and guide UMIs, as two AnnData. The STAT1 guides knock STAT1 down to a tenth."""
    rng = np.random.default_rng(seed)
    barcodes = ["".join(bases) + "-1" for bases in rng.choice(list("ACGT"), (N_CELLS, 16))]
    guide = rng.permutation(N_CELLS) % len(GUIDES)
    obs = pd.DataFrame({"target": np.repeat(TARGETS, 2)[guide], "guide": np.array(GUIDES)[guide]}, barcodes)
    mean = rng.lognormal(0, 0.3, (N_CELLS, 1)) * np.r_[3, 3, 3, rng.uniform(1.5, 3, N_GENES - 3)]
    mean[obs["target"] == "STAT1", 2] /= 10
    var = pd.DataFrame({"symbol": SYMBOLS}, [f"ENSG{i:011d}" for i in range(N_GENES)])
    genes = ad.AnnData(sparse.csr_matrix(rng.poisson(mean).astype(np.int32)), obs, var)
    umis = (rng.random((N_CELLS, len(GUIDES))) < 0.05).astype(np.int32)
    umis[np.arange(N_CELLS), guide] = 40 + rng.poisson(20, N_CELLS)
    guide_var = pd.DataFrame({"target": np.repeat(TARGETS, 2)}, GUIDES)
    return genes, ad.AnnData(sparse.csr_matrix(umis), pd.DataFrame(index=barcodes), guide_var)


def save_dataset(data, path):
    """Write an AnnData, or a dict of them as a MuData, in the format of the path's suffix."""
    data = mudata.MuData({name: each.copy() for name, each in data.items()}) if isinstance(data, dict) else data.copy()
    getattr(data, f"write_{path.suffix[1:]}")(path)
    return path


def _build_feature_table(genes, guides):
    return pd.DataFrame(
        {
            "id": [*genes.var_names, *guides.var_names],
            "name": [*genes.var["symbol"], *guides.var_names],
            "feature_type": ["Gene Expression"] * genes.n_vars + ["CRISPR Guide Capture"] * guides.n_vars,
        }
    )


def save_matrix_directory(genes, guides, directory):
    directory.mkdir(parents=True)
    matrix = io.BytesIO()
    scipy_io.mmwrite(matrix, sparse.hstack([genes.X, guides.X]).T)
    (directory / "matrix.mtx.gz").write_bytes(gzip.compress(matrix.getvalue(), 1))
    _build_feature_table(genes, guides).to_csv(directory / "features.tsv.gz", sep="\t", header=False, index=False)
    genes.obs_names.to_series().to_csv(directory / "barcodes.tsv.gz", header=False, index=False)
    return directory


def save_cell_ranger_h5(genes, guides, path):
    counts = sparse.hstack([genes.X, guides.X], "csr")
    features = _build_feature_table(genes, guides).assign(
        target_gene_name=[""] * genes.n_vars + list(guides.var["target"])
    )
    with h5py.File(path, "w") as file:
        for name in ("data", "indices", "indptr"):
            file.create_dataset(f"matrix/{name}", data=getattr(counts, name), compression="gzip", shuffle=True)
        file["matrix/shape"] = counts.shape[::-1]
        file["matrix/barcodes"] = np.array(genes.obs_names, "S")
        for name, column in features.items():
            file[f"matrix/features/{name}"] = np.array(column, "S")
    return path


def make_noncanonical_csr(matrix):
    """Return the same CSR matrix with 64-bit indices, reversed rows, each entry split in two, and explicit zeros."""
    rows = [matrix[[i]] for i in range(matrix.shape[0])]
    data = np.concatenate([np.r_[row.data[::-1] - 1, np.ones_like(row.data), 0] for row in rows])
    indices = np.concatenate([np.r_[row.indices[::-1], row.indices, 0] for row in rows])
    noncanonical = sparse.csr_matrix((data, indices, np.cumsum([0, *(2 * row.nnz + 1 for row in rows)])), matrix.shape)
    noncanonical.indices = noncanonical.indices.astype(np.int64)
    noncanonical.indptr = noncanonical.indptr.astype(np.int64)
    return noncanonical


def read_output(path):
    return pd.concat(read_table_batches(path), ignore_index=True)
