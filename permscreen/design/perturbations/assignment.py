"""Guide calling from UMI counts."""

from typing import Any

import numpy as np
from scipy import sparse

from permscreen.config.assignment import AssignmentOptions
from permscreen.design.factors import Mask
from permscreen.design.perturbations.depth_groups import find_depth_groups
from permscreen.errors import InputError
from permscreen.io.dataset import Dataset
from permscreen.io.matrix import is_count
from permscreen.kernels.mixture import fit_carrier_probabilities
from permscreen.screen.analysis import Floats, Ints

MIN_RELATIVE_DEPTH = 0.01


def read_guide_umis(dataset: Dataset, path: str) -> sparse.csr_array:
    """Read the cells x guides matrix at `path`, and validate that it holds UMI counts."""
    dataset.read_features(path)
    umis = sparse.csr_array(dataset.read_element(path), dtype=np.float64)
    if not (is_valid := is_count(umis.data)).all():
        raise InputError(
            f"perturbations.guides: {path} of {dataset.name} has {umis.data[is_valid.argmin()]:g}, so it does not hold "
            "UMI counts. Name the raw guide counts, or give existing calls or probabilities as perturbations.matrix."
        )
    if 0 < umis.max() <= 1:
        raise InputError(
            f"perturbations.guides: {path} of {dataset.name} holds only 0 and 1, so it has calls and not UMI counts. "
            "Give it as perturbations.matrix."
        )
    return umis


def call_guides(dataset: Dataset, path: str, options: AssignmentOptions) -> tuple[sparse.csr_array, list[str]]:
    """Call guides from the UMI matrix at `path`.

    The mixture is fitted separately to each group of lanes with a similar guide depth. It excludes empty droplets and
    cells that the guide modality lacks, which get no calls.

    Returns
    -------
    calls : csr_array of bool, shape (cells, guides)
    notes : list of str
    """
    umis = read_guide_umis(dataset, path)
    if options.method != "mixture":
        return assign_guides(umis, np.ones(umis.shape[0]), options), []
    library_sizes = dataset.get_totals().total_counts.to_numpy(np.float64, na_value=np.nan)
    cells = np.flatnonzero(dataset.find_measured_cells(path) & ~dataset.empty_droplets)
    depth_groups = find_depth_groups(umis[cells], library_sizes[cells], dataset.obs.iloc[cells])
    if depth_groups is None:
        return _assign_within_groups(umis, library_sizes, [cells], options), []
    groups = [cells[depth_groups.codes == code] for code in range(depth_groups.codes.max() + 1)]
    note = (
        f"Guide depth differs between the levels of {depth_groups.column!r}, "
        f"so guides are called separately in {len(groups)} groups of them."
    )
    return _assign_within_groups(umis, library_sizes, groups, options), [note]


def _assign_within_groups(
    umis: sparse.csr_array, library_sizes: Floats, groups: list[Ints], options: AssignmentOptions
) -> sparse.csr_array:
    calls = sparse.vstack([assign_guides(umis[cells], library_sizes[cells], options) for cells in groups], "coo")
    return sparse.csr_array((calls.data, (np.concatenate(groups)[calls.row], calls.col)), umis.shape)


def assign_guides(umis: Any, library_sizes: Floats, options: AssignmentOptions) -> sparse.csr_array:
    """Call guides in cells of one depth group.

    Parameters
    ----------
    umis : array or sparse array, shape (cells, guides)
    library_sizes : ndarray, shape (cells,)
        Used by the mixture only.
    options : AssignmentOptions

    Returns
    -------
    csr_array of bool, shape (cells, guides)
    """
    counts = sparse.csc_array(umis, dtype=np.float64, copy=True)
    counts.sum_duplicates()
    counts.eliminate_zeros()
    match options.method:
        case "threshold":
            is_call = counts.data >= options.threshold
        case "maximum":
            is_call = (counts.data >= options.threshold) & _find_dominant_entries(counts, options.min_share)
        case "mixture":
            is_call = compute_mixture_probabilities(counts, library_sizes) >= options.min_probability
    calls = sparse.csc_array((is_call, counts.indices, counts.indptr), counts.shape)
    calls.eliminate_zeros()
    return calls.tocsr()


def _find_dominant_entries(counts: sparse.csc_array, min_fraction: float) -> Mask:
    """Return a mask of the entries that are their cell's unique maximum and hold `min_fraction` of its UMIs."""
    cells = counts.indices
    cell_count = counts.shape[0]
    is_maximum = counts.data == counts.max(axis=1).toarray()[cells]
    has_unique_maximum = np.bincount(cells[is_maximum], minlength=cell_count) == 1
    fractions = counts.data / np.bincount(cells, counts.data, cell_count)[cells]
    return is_maximum & has_unique_maximum[cells] & (fractions >= min_fraction)


def compute_mixture_probabilities(counts: sparse.csc_array, library_sizes: Floats) -> Floats:
    """Return the posterior carrier probability of each stored entry of `counts`. Guides are fitted separately."""
    positive_sizes = library_sizes[library_sizes > 0]
    median_size = np.median(positive_sizes) if len(positive_sizes) else 1.0
    depths = np.maximum(np.nan_to_num(library_sizes / median_size, nan=1.0), MIN_RELATIVE_DEPTH)
    depths /= depths.mean()
    depth_sum_of_squares = float(np.sum(depths * depths))
    probabilities = np.empty(counts.nnz)
    for guide in np.flatnonzero(np.diff(counts.indptr)):
        start, stop = counts.indptr[guide : guide + 2]
        entries = start + np.argsort(counts.data[start:stop], kind="stable")
        posteriors = np.empty(len(entries))
        entry_depths = depths[counts.indices[entries]]
        fit_carrier_probabilities(counts.data[entries], entry_depths, len(depths), depth_sum_of_squares, posteriors)
        probabilities[entries] = posteriors
    return probabilities
