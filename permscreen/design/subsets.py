"""Construction of one analysis from a set of cells: its samples, strata, covariates and exposures."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from permscreen.design.covariate_matrix import build_covariate_matrix
from permscreen.design.covariates import CovariateTerm
from permscreen.design.factors import average_by_level, take_first_by_level
from permscreen.design.perturbations.comparison import Comparison
from permscreen.design.plan import Subset
from permscreen.design.pseudobulk import aggregate_cells
from permscreen.design.shared import SharedDesign
from permscreen.design.splines import expand_splines
from permscreen.design.strata import Strata, build_automatic_strata, build_explicit_strata, select_group
from permscreen.errors import format_name_list
from permscreen.screen.analysis import Analysis, Exposure, Floats, Ints
from permscreen.screen.status import Status


@dataclass(frozen=True, eq=False)
class SubsetDesign:
    """A subset, with the details that its summary and notes need."""

    subset: Subset
    terms: list[CovariateTerm]
    strata: Strata
    statuses: list[Status]
    """For each exposure, `TESTED` or the reason why it cannot be tested."""


@dataclass(frozen=True, eq=False, kw_only=True)
class _Samples:
    """The samples of one analysis. All fields but `unit` have one row per sample."""

    terms: list[CovariateTerm]
    strata: Strata
    pool: Ints
    library_size: Floats | None
    offset: Floats | None = None
    unit: Ints | None = None
    """The pseudobulk sample of each cell."""


def build_subset(
    shared: SharedDesign, cells: Ints, candidates: Ints, notes: list[str], *, min_cells: int, allocated_bytes: int = 0
) -> SubsetDesign:
    """Build the analysis of `cells`.

    Parameters
    ----------
    candidates
        Indices into `shared.comparison.candidates` of the exposures to test. Nothing else depends on them.
    notes
        Messages for the user are appended to it.
    min_cells
        The minimum number of treated cells of a tested exposure.
    allocated_bytes
        The size of the covariate matrices of the analyses planned so far.
    """
    comparison = shared.comparison
    pool, candidate_pools = _renumber_pools(comparison.cell_pools[cells], comparison.candidate_pools)
    samples = _build_samples(shared, cells, pool, notes)
    is_pseudobulk = samples.unit is not None
    strata = samples.strata
    group_name, group = select_group(samples.terms, strata.levels)
    terms = expand_splines(samples.terms, len(samples.pool))
    covariates = build_covariate_matrix(terms, group, allocated_bytes)
    if redundant_terms := [name for name in covariates.redundant_terms if name != group_name]:
        notes.append(f"Left out as constant, or collinear with other covariates: {format_name_list(redundant_terms)}.")

    row_samples = np.full(len(comparison.cell_pools), -1)
    row_samples[cells] = np.arange(len(cells)) if samples.unit is None else samples.unit
    builder = _ExposureBuilder(comparison, row_samples, is_pseudobulk, candidate_pools, covariates.exposure_columns)
    candidate_names = comparison.candidates.names[candidates].tolist()
    analysis = Analysis(
        group=group,
        z=covariates.z,
        basis_columns=covariates.basis_columns,
        strata=strata.levels,
        pool=samples.pool,
        exposures=tuple(map(builder.build_exposure, candidates.tolist(), candidate_names, strict=True)),
        library_size=samples.library_size,
        offset=samples.offset,
        cell_counts=None if samples.unit is None else np.bincount(samples.unit),
    )

    informative = [_find_informative_samples(analysis, exposure) for exposure in analysis.exposures]
    cells_per_sample = np.bincount(row_samples[cells])
    statuses = [
        _get_status(int(cells_per_sample[exposure.treated].sum()), int(cells_per_sample[rows].sum()), min_cells)
        for exposure, rows in zip(analysis.exposures, informative, strict=True)
    ]
    subset = Subset(
        analysis=analysis,
        cells=cells,
        treated_counts=tuple(map(len, informative)),
        unit=samples.unit,
        averages_cells=is_pseudobulk and not shared.has_counts,
    )
    return SubsetDesign(subset, terms, strata, statuses)


def _renumber_pools(cell_pools: Ints, candidate_pools: Ints) -> tuple[Ints, Ints]:
    """Map all pools that have no cell to 0, because an analysis lists only the pools up to the last non-empty one."""
    is_present = np.bincount(cell_pools[cell_pools >= 0], minlength=candidate_pools.max(initial=0) + 1) > 0
    new_indices = np.cumsum(is_present) * is_present - is_present.all()
    return np.append(new_indices, -1)[cell_pools], new_indices[candidate_pools]


def _build_samples(shared: SharedDesign, cells: Ints, pool: Ints, notes: list[str]) -> _Samples:
    """Return `cells` as samples, aggregated if `perturbations.unit` is set."""
    terms = [term[cells] for term in shared.terms]
    strata_factors = None if shared.strata_factors is None else [term[cells] for term in shared.strata_factors]
    library_size = None
    if shared.has_counts:
        library_size = np.ones(len(cells)) if shared.library_size is None else shared.library_size[cells]
    if shared.pseudobulk is not None:
        aggregated = aggregate_cells(shared.pseudobulk, cells, terms, strata_factors, library_size, notes)
        return _Samples(
            terms=aggregated.terms,
            strata=aggregated.strata,
            pool=take_first_by_level(pool, aggregated.unit),
            library_size=aggregated.library_size,
            offset=aggregated.offset,
            unit=aggregated.unit,
        )
    if strata_factors is None:
        depth = None if shared.depth is None else shared.depth[cells]
        strata = build_automatic_strata(terms, pool, depth, are_cells=shared.rows_are_cells)
    else:
        strata = build_explicit_strata(strata_factors, len(cells))
    return _Samples(terms=terms, strata=strata, pool=pool, library_size=library_size)


@dataclass(frozen=True, eq=False)
class _ExposureBuilder:
    comparison: Comparison
    row_samples: Ints
    """The sample of each row of the data, or -1."""
    is_pseudobulk: bool
    candidate_pools: Ints
    exposure_columns: dict[str, int]

    @cached_property
    def guide_names(self) -> list[str]:
        return self.comparison.guides.tolist()

    def build_exposure(self, candidate: int, name: str) -> Exposure:
        treated = self._find_samples(candidate)
        guides = self._split_by_guide(candidate, treated)
        return Exposure(
            name=name,
            treated=treated,
            pool=int(self.candidate_pools[candidate]),
            dose=self._compute_doses(candidate, treated) if self.comparison.is_continuous[candidate] else None,
            guides=tuple(guides.values()),
            guide_names=tuple(guides),
            own_column=self.exposure_columns.get(name),
        )

    def _find_samples(self, candidate: int) -> Ints:
        samples = self.row_samples[self.comparison.candidates.get_members(candidate)]
        samples = samples[samples >= 0]
        return np.unique(samples) if self.is_pseudobulk else samples

    def _compute_doses(self, candidate: int, treated: Ints) -> Floats:
        samples = self.row_samples[self.comparison.candidates.get_members(candidate)]
        doses = self.comparison.candidates.get_values(candidate)
        return average_by_level(doses[samples >= 0], np.searchsorted(treated, samples[samples >= 0]))

    def _split_by_guide(self, candidate: int, treated: Ints) -> dict[str, Ints]:
        first_guide = self.comparison.target_count
        if candidate >= first_guide:
            return {}
        guide_samples = {
            self.guide_names[guide]: np.intersect1d(
                self._find_samples(first_guide + guide), treated, assume_unique=True
            )
            for guide in self.comparison.target_guides.get_members(candidate).tolist()
        }
        return {name: samples for name, samples in guide_samples.items() if len(samples)}


def _find_informative_samples(analysis: Analysis, exposure: Exposure) -> Ints:
    """Return the treated samples in strata where X varies. For a binary X this avoids sorting the pair's samples."""
    treated = exposure.treated
    strata = analysis.strata[treated]
    pool_sizes = analysis.pool_sizes_by_stratum[exposure.pool]
    treated_in_pool = np.bincount(strata[analysis.pool[treated] == exposure.pool], minlength=len(pool_sizes))
    has_comparison = pool_sizes[strata] > treated_in_pool[strata]
    if exposure.dose is None or (has_comparison.all() and exposure.dose.all()):
        return treated[has_comparison]
    return np.intersect1d(treated, analysis.get_pair_samples(exposure).rows, assume_unique=True)


def _get_status(treated_cell_count: int, informative_cell_count: int, min_cells: int) -> Status:
    if not treated_cell_count:
        return Status.NO_CELLS
    if not informative_cell_count and treated_cell_count >= min_cells:
        return Status.NO_INFORMATION
    return Status.TESTED if informative_cell_count >= min_cells else Status.TOO_FEW_CELLS
