"""Corrections of a library size that the treatment itself changes.

A library size stands for sequencing depth. If a target changes a dominant gene, or many genes in one direction, it
also changes the library size, and all other genes appear to move in the opposite direction.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import ndtri

from permscreen.design.columns import ColumnResolver
from permscreen.design.factors import Mask, count_levels, cross_factors
from permscreen.design.perturbations.comparison import Comparison
from permscreen.design.reference_genes import ReferenceResponses, select_sample_rows
from permscreen.errors import format_name_list
from permscreen.io.dataset import Dataset
from permscreen.io.matrix_responses import MatrixResponses
from permscreen.io.totals import DOMINANT_FRACTION, find_dominant_genes
from permscreen.screen.analysis import Floats, Ints

KEY = "data.normalization"
MIN_GENES = 50
"""Minimum number of well-expressed genes from which a composition factor is estimated."""
MIN_EXPECTED_COUNT = 10
"""Minimum expected count of a gene, summed over a target's cells, for its ratio to be used."""
MIN_LIBRARY_COVERAGE = 0.5
MIN_REPRESENTATIVE_GENES = 2_000
"""A file must hold `MIN_LIBRARY_COVERAGE` of the library or this many genes. Most genes of a panel can truly change."""
FAMILYWISE_LEVEL = 0.01
"""Probability that any target gets a factor by chance."""
MIN_LOG_SHIFT = DOMINANT_FRACTION
MAX_ROUNDS = 5
CONVERGED_LOG_SHIFT = 0.003
OUTLIER_DEVIATIONS = 2.5
TRIMMING_ROUNDS = 3
MAD_TO_SD = 1.4826
DOSE_BINS = 4


def exclude_dominant_genes(columns: ColumnResolver, reference: ReferenceResponses, cells: Ints) -> ColumnResolver:
    """Return `columns` with dominant genes subtracted from a library size that is a column of the data.

    A library size that is summed from the matrix already excludes them.
    """
    name = columns.library_size_name
    dataset = columns.dataset
    if not columns.has_library_size or name not in columns.obs.columns or not dataset.get_totals().matrix.has_counts:
        return columns
    matrix = dataset.get_totals().matrix
    if not _responses_are_expression(dataset):
        genes = MatrixResponses(tuple(matrix.lanes), matrix.symbols.index)
        reference = ReferenceResponses(replace(dataset, responses=genes))
    library_size = columns.get_numeric(name, KEY)
    sampled_totals = library_size[select_sample_rows(len(library_size))]
    mean_total = np.sum(sampled_totals, where=np.isfinite(sampled_totals)) / max(np.isfinite(sampled_totals).sum(), 1)
    other_total = mean_total - reference.all_means.sum()
    if other_total < -DOMINANT_FRACTION * mean_total:
        return columns  # The column is smaller than the file's counts, so it may already exclude these genes.
    dominant = find_dominant_genes(reference.all_means, 1, max(other_total, 0))[: len(reference.indices)]
    if not len(dominant):
        return columns
    corrected = library_size - sum(reference.columns[gene] for gene in dominant.tolist())
    if (corrected[cells] < 0).any():
        return columns
    symbols = format_name_list(matrix.symbols.iloc[dominant])
    columns.notes.append(f"The library size {name!r} leaves out genes that dominate it: {symbols}.")
    return columns.with_overrides({name: np.maximum(corrected, np.minimum(library_size, 1))})


def can_estimate_composition(columns: ColumnResolver, reference: ReferenceResponses) -> bool:
    """Return whether the responses are counts of enough genes to represent the whole library."""
    dataset = columns.dataset
    if not (columns.has_library_size and dataset.is_counts and _responses_are_expression(dataset)):
        return False
    if len(reference.spread_indices) < MIN_GENES:
        return False
    if len(reference.all_means) >= MIN_REPRESENTATIVE_GENES or columns.library_size_name not in columns.obs.columns:
        return True
    totals = dataset.get_totals().total_counts.to_numpy()
    return bool(reference.all_means.sum() >= MIN_LIBRARY_COVERAGE * np.nanmean(totals))


def _responses_are_expression(dataset: Dataset) -> bool:
    responses = dataset.responses
    return (
        isinstance(responses, MatrixResponses) and responses.lanes[0].path == dataset.get_totals().matrix.lanes[0].path
    )


@dataclass(frozen=True, eq=False)
class CellGroups:
    """Groups of treated cells that may each get one composition factor."""

    names: pd.Index
    """The target or guide of each group."""
    membership: sparse.csr_array
    """Shape (groups, rows of the data), with entries 0 and 1."""


def group_treated_cells(comparison: Comparison, by_levels: Ints, *, per_guide: bool) -> CellGroups:
    """Return one group per tested target (or guide), level of `by`, and quantile bin of the dose."""
    candidates = comparison.candidates
    is_guide = np.arange(len(candidates)) >= comparison.target_count
    is_tested = ~comparison.is_control & (is_guide == (per_guide and is_guide.any()))
    entries = candidates.filter_entries(is_tested[candidates.entry_columns])
    rows = entries.matrix.indices
    owners = entries.entry_columns
    groups = cross_factors(owners, by_levels[rows])
    if comparison.is_continuous.any():
        quantiles = pd.Series(entries.matrix.data).groupby(groups).rank(pct=True).to_numpy()
        groups = cross_factors(groups, np.ceil(DOSE_BINS * quantiles).astype(np.int64))
    group_owners = np.zeros(count_levels(groups), np.intp)
    group_owners[groups] = owners
    membership = sparse.csr_array((np.ones(len(rows)), (groups, rows)), (len(group_owners), len(by_levels)))
    return CellGroups(candidates.names[group_owners], membership)


def correct_composition(
    columns: ColumnResolver, reference: ReferenceResponses, groups: CellGroups, strata: Ints, is_comparison: Mask
) -> ColumnResolver:
    """Return `columns` with the library size of each shifted group multiplied by its median ratio.

    The ratio of a gene is its observed count over the count expected from the comparison cells of the same strata,
    as in the median-of-ratios method of DESeq2. Most genes are assumed not to change.

    Parameters
    ----------
    strata
        Shape (rows,): levels of batch and depth, with -1 for excluded rows.
    is_comparison
        Shape (rows,): whether the row is in a comparison pool.
    """
    has_comparison = np.bincount(strata[is_comparison], minlength=count_levels(strata)) > 0
    cells = np.flatnonzero(np.append(has_comparison, False)[strata])
    if not len(groups.names) or not len(cells):
        return columns
    model = _RatioModel(reference, cells, cross_factors(strata[cells]), is_comparison[cells])
    membership = groups.membership[:, cells]
    library_size = columns.get_numeric(columns.library_size_name, KEY)

    shifts, standard_errors = model.estimate_shifts(membership, library_size[cells])
    critical_value = -ndtri(FAMILYWISE_LEVEL / (2 * len(shifts)))
    shifted = np.flatnonzero(np.abs(shifts) > np.maximum(critical_value * standard_errors, MIN_LOG_SHIFT))
    if not len(shifted):
        return columns

    # Groups can overlap each other and the comparison cells, so the correction is iterated.
    shifted_rows = groups.membership[shifted]
    membership = membership[shifted]
    shifts = shifts[shifted]
    log_factors = np.zeros(len(library_size))
    for _ in range(MAX_ROUNDS):
        log_factors += _average_over_groups(shifted_rows, shifts)
        shifts = np.nan_to_num(model.estimate_shifts(membership, (library_size * np.exp(log_factors))[cells])[0])
        if np.abs(shifts).max() < CONVERGED_LOG_SHIFT:
            break
    overrides = {columns.library_size_name: library_size * np.exp(log_factors)}

    if columns.has_genes_detected:
        # The genes that shift the library also change the number of genes detected at a given depth.
        genes_detected = columns.get_numeric(columns.genes_detected_name, KEY)
        if (genes_detected[cells] > 0).all():
            excess = model.estimate_excess(
                membership, genes_detected[cells], overrides[columns.library_size_name][cells]
            )
            overrides[columns.genes_detected_name] = genes_detected * np.exp(
                -_average_over_groups(shifted_rows, excess)
            )

    factors = pd.Series((shifted_rows @ log_factors) / shifted_rows.sum(axis=1), groups.names[shifted])
    factors = factors.sort_values(key=np.abs, ascending=False, kind="stable")
    factors = factors[~factors.index.duplicated()]
    entries = [f"{name} (x {np.exp(log_factor):.2f})" for name, log_factor in factors.items()]
    columns.notes.append(
        f"Library sizes are rescaled for {len(entries):,} target(s) under which most well-expressed genes shift "
        f"together: {format_name_list(entries, 5)}. `{KEY}: none` uses them as given."
    )
    return columns.with_overrides(overrides)


def _average_over_groups(membership: sparse.csr_array, values: Floats) -> Floats:
    """Return for each row the mean of `values` over its groups, or 0. Unlike a sum, it cannot overshoot."""
    return (values @ membership) / np.maximum(membership.sum(axis=0), 1)


@dataclass(frozen=True, eq=False)
class _RatioModel:
    """Expected counts: library size times the gene's rate among the comparison cells of the stratum."""

    reference: ReferenceResponses
    cells: Ints
    strata: Ints
    is_comparison: Mask

    def _sum_comparison(self, values: Floats) -> Floats:
        return np.bincount(self.strata, values * self.is_comparison).astype(np.float64)

    def estimate_shifts(self, membership: sparse.csr_array, library_size: Floats) -> tuple[Floats, Floats]:
        """Return each group's robust mean log ratio and its standard error; NaN with under `MIN_GENES` genes."""
        genes = self.reference.spread_indices.tolist()
        cell_count = len(self.cells)
        cell_strata = sparse.csr_array((np.ones(cell_count), self.strata, np.arange(cell_count + 1)))
        group_library_sizes = membership @ (cell_strata * library_size[:, None]).tocsr()
        comparison_library_sizes = self._sum_comparison(library_size)

        log_ratios = np.full((membership.shape[0], len(genes)), np.nan)
        relative_counts = np.zeros(cell_count)
        for index, gene in enumerate(genes):
            counts = self.reference.columns[gene].take(self.cells)
            expected = group_library_sizes @ (self._sum_comparison(counts) / comparison_library_sizes)
            is_usable = expected >= MIN_EXPECTED_COUNT
            log_ratios[is_usable, index] = np.log(
                np.maximum((membership @ counts)[is_usable], 0.5) / expected[is_usable]
            )
            relative_counts += counts / (len(genes) * self.reference.all_means[gene])

        gene_counts = np.isfinite(log_ratios).sum(axis=1)
        has_genes = gene_counts >= MIN_GENES
        shifts = np.full(len(log_ratios), np.nan)
        spreads = np.full(len(log_ratios), np.nan)
        if has_genes.any():
            shifts[has_genes], spreads[has_genes] = _estimate_location(log_ratios[has_genes])

        # Noise that all genes of a cell share does not average out over genes.
        rates = self._sum_comparison(relative_counts) / comparison_library_sizes
        residuals = (relative_counts - library_size * rates[self.strata])[self.is_comparison]
        cell_variance = residuals.var() / max(relative_counts[self.is_comparison].mean() ** 2, np.finfo(float).tiny)
        stratum_counts = membership @ cell_strata
        group_sizes = np.maximum(stratum_counts.sum(axis=1), 1)
        comparison_weights = stratum_counts.power(2) @ (1 / self._sum_comparison(np.ones(cell_count))) / group_sizes**2
        shared_variance = cell_variance * (1 / group_sizes + comparison_weights)
        median_variance = np.pi / 2 * spreads**2 / np.maximum(gene_counts, 1)
        skew_bias = spreads**2 / 3  # The median of a gamma variable is below its mean by a third of its squared CV.
        return shifts, np.sqrt(shared_variance + median_variance + skew_bias**2)

    def estimate_excess(self, membership: sparse.csr_array, values: Floats, library_size: Floats) -> Floats:
        """Return each group's mean excess of log `values` over comparison cells of equal library size and stratum."""
        log_sizes = np.log(library_size)
        powers = np.vander(log_sizes - log_sizes.mean(), 3)
        log_values = np.log(values)
        residuals = log_values - powers @ np.linalg.lstsq(powers[self.is_comparison], log_values[self.is_comparison])[0]
        residuals -= (self._sum_comparison(residuals) / self._sum_comparison(np.ones(len(values))))[self.strata]
        return (membership @ residuals) / membership.sum(axis=1)


def _estimate_location(values: Floats) -> tuple[Floats, Floats]:
    """Return the median and the robust SD of each row, after the removal of outliers such as true effects."""
    inliers = values
    for _ in range(TRIMMING_ROUNDS):
        medians = np.nanmedian(inliers, axis=1, keepdims=True)
        spreads = MAD_TO_SD * np.nanmedian(np.abs(inliers - medians), axis=1, keepdims=True)
        inliers = np.where(np.abs(values - medians) <= OUTLIER_DEVIATIONS * spreads, values, np.nan)
    return medians.ravel(), spreads.ravel()
