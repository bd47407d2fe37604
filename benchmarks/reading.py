"""Reading each format, against the library's own read of the same file.

permscreen's time covers opening, checking and transposing all genes, until any one can be read. Both are
CPU time, the best of three, with the libraries already imported and the file in the page cache.
"""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import anndata as ad
import mudata
import numpy as np
import pandas as pd
import scanpy as sc
from scipy import sparse

from benchmarks.measurement import measure_call, print_table
from permscreen.config import DataOptions
from permscreen.io.dataset import open_dataset
from permscreen.io.responses import COUNTS
from simulation.files import save_cell_ranger_h5, save_dataset, save_matrix_directory

CELL_COUNT = 50_000
GENE_COUNT = 1_000
GUIDE_COUNT = 100
TEXT_CELL_COUNT = 5_000


def simulate_screen():
    rng = np.random.default_rng(0)
    means = np.exp(rng.uniform(np.log(0.01), np.log(5), GENE_COUNT))
    blocks = [sparse.csr_matrix(rng.poisson(means, (CELL_COUNT // 10, GENE_COUNT)).astype(np.int32)) for _ in range(10)]
    obs = pd.DataFrame(
        {"batch": pd.Categorical(rng.choice(list("abcd"), CELL_COUNT))}, [f"c{i}" for i in range(CELL_COUNT)]
    )
    ids = [f"G{i}" for i in range(GENE_COUNT)]
    genes = ad.AnnData(sparse.vstack(blocks, "csr"), obs, pd.DataFrame({"symbol": ids}, ids))
    umis = sparse.csr_matrix(rng.poisson(0.02, (CELL_COUNT, GUIDE_COUNT)).astype(np.int32))
    return genes, ad.AnnData(umis, obs[[]], pd.DataFrame({"target": "T"}, [f"g{i}" for i in range(GUIDE_COUNT)]))


def write_formats(directory):
    """Yield each format's name, its file and the library's reader."""
    genes, guides = simulate_screen()
    yield ".h5ad, CSR", save_dataset(genes, directory / "a.h5ad"), ad.read_h5ad
    for name, x in (("CSC", genes.X.tocsc()), ("dense", genes.X.astype(np.float32).toarray())):
        yield f".h5ad, {name}", save_dataset(ad.AnnData(x, genes.obs, genes.var), directory / "a.h5ad"), ad.read_h5ad
    genes.write_h5ad(directory / "a.h5ad", compression="gzip", compression_opts=1)
    yield ".h5ad, CSR, gzip", directory / "a.h5ad", ad.read_h5ad
    yield ".h5mu", save_dataset({"gene": genes, "guide": guides}, directory / "a.h5mu"), mudata.read_h5mu
    yield ".zarr", save_dataset(genes, directory / "a.zarr"), ad.read_zarr
    yield (
        "Cell Ranger .h5",
        save_cell_ranger_h5(genes, guides, directory / "a.h5"),
        partial(sc.read_10x_h5, gex_only=False),
    )
    genes = genes[:TEXT_CELL_COUNT]
    guides = guides[:TEXT_CELL_COUNT]
    read_directory = partial(sc.read_10x_mtx, gex_only=False)
    yield (
        f"Cell Ranger directory, {TEXT_CELL_COUNT:,} cells",
        save_matrix_directory(genes, guides, directory / "a"),
        read_directory,
    )
    pd.DataFrame(genes.X.toarray(), genes.obs_names, genes.var_names).to_csv(directory / "a.csv")
    yield f"CSV, {TEXT_CELL_COUNT:,} cells", directory / "a.csv", ad.io.read_csv


def read_all_genes(path):
    dataset = open_dataset(DataOptions(expression=path))
    dataset = dataset.with_domain(COUNTS)
    return dataset.responses.load_columns(range(GENE_COUNT), 2**32, 1)


def compare_readers(name, path, library):
    seconds = [[measure_call(partial(read, path))[0].cpu for read in (library, read_all_genes)] for _ in range(3)]
    library_seconds, permscreen_seconds = np.min(seconds, axis=0)
    return name, f"{library_seconds:.2f}", f"{permscreen_seconds:.2f}", f"{permscreen_seconds / library_seconds:.1f}"


def main():
    header = [f"{CELL_COUNT:,} cells x {GENE_COUNT:,} genes", "Library (s)", "permscreen (s)", "Ratio"]
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        print_table(header, (compare_readers(*arguments) for arguments in write_formats(Path(directory))))


if __name__ == "__main__":
    main()
