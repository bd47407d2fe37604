"""A small screen and accessors that the reader tests share."""

import anndata as ad
import numpy as np

from permscreen.config import DataOptions
from permscreen.io.dataset import open_dataset
from simulation.files import simulate_genes_and_guides

GENES, GUIDES = simulate_genes_and_guides()
COUNTS = GENES.X.toarray()
GUIDE_UMIS = GUIDES.X.toarray()


def open_data(expression=None, adata=None, **options):
    return open_dataset(DataOptions(expression=expression, **options), adata)


def read_responses(dataset, indices=None, memory=2**30, **options):
    indices = range(len(dataset.var)) if indices is None else indices
    columns = dataset.responses.load_columns(indices, memory, 1, **options)
    return np.column_stack([columns[index] for index in indices])


def make_anndata(matrix):
    return ad.AnnData(matrix, GENES.obs.copy(), GENES.var.copy())
