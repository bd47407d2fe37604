"""The inputs of the statistics: the samples of one analysis, its exposures and a response."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.integer[Any]]

ALL_ROWS = slice(None)
MIN_GROUP_SAMPLES = 2
"""Each of the four groups of a difference of effects needs a variance of its own."""


@dataclass(frozen=True, eq=False)
class Exposure:
    """X for one target: `dose` (or 1) on the `treated` samples, and 0 on the rest of its pool."""

    name: str
    """Keys the random streams, so that neither pair order nor sharding changes a draw."""
    treated: Ints
    """Sorted sample indices. They may lie inside the pool (high MOI, tables) or outside it."""
    pool: int = 0
    """The pair's samples are the treated ones and those whose `Analysis.pool` has this value."""
    dose: Floats | None = None
    """X on the treated samples, for a continuous exposure."""
    guides: tuple[Ints, ...] = ()
    """The treated samples of each of the target's guides, where guides are known."""
    guide_names: tuple[str, ...] = ()
    own_column: int | None = None
    """The column of `Analysis.z` that is this exposure itself, to be left out (`other_exposures`)."""
    guide_variance: float = 0.0
    """The variance that guide-to-guide variation adds to a pair's log fold change."""


@dataclass(frozen=True, eq=False)
class PairSamples:
    """The samples that inform one exposure, sorted by stratum. Strata in which X is constant are left out."""

    rows: Ints
    x: Floats
    bounds: Ints
    """Stratum s is `rows[bounds[s]:bounds[s + 1]]`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class DifferenceDesign:
    """Makes each exposure's test that of a difference: a treatment's effect on the first side minus on the second.

    An exposure's samples are its pool, its treated set and its modifier set. The first side is the modifier set (for
    an interaction) or `is_first_side` (for a contrast). Exposures share the sets, which keeps memory linear in cells.
    """

    sample_sets: tuple[Ints, ...]
    treated_sets: Ints
    modifier_sets: Ints
    """For each exposure, an index into `sample_sets`."""
    stream_names: tuple[str, ...]
    """For each exposure, the name that keys its random stream."""
    is_first_side: NDArray[np.bool_]
    target_counts: Ints
    """A sample of the treated or modifier set is left out if this exceeds the number of those two that it is in."""
    depths: Floats | None
    """The measure of depth by which each pair's strata are cut into bins."""


@dataclass(frozen=True, eq=False)
class Analysis:
    """Samples (cells, wells or table rows) that share one null fit for each response."""

    group: Ints
    """Levels 0, 1, ... of the one factor that is kept out of `z`. Each has an intercept; strata nest in them."""
    z: Floats
    """(samples, columns): the other covariates, finite, with factors as indicators and no intercept."""
    strata: Ints
    """Levels 0, 1, ...: exposures are permuted within them."""
    pool: Ints
    """The comparison set that each sample belongs to (0, 1, ...), or -1 for none."""
    exposures: tuple[Exposure, ...]
    library_size: Floats | None = None
    """Total counts of each sample. None where responses are not counts."""
    offset: Floats | None = None
    """A term of each sample's linear predictor whose coefficient is fixed at 1."""
    cell_counts: Ints | None = None
    """The number of cells in each sample, where samples are wells, animals or donors."""
    basis_columns: tuple[int, ...] = ()
    """The columns of `z` that are nonlinear functions of its other columns. They precede every `own_column`."""
    set_score: Literal["difference", "ratio"] | None = None
    """If set, the responses are scores of gene sets, which are Gaussian whatever the config, and have such effects."""
    differences: DifferenceDesign | None = None

    @property
    def sample_count(self) -> int:
        return len(self.group)

    @cached_property
    def pools(self) -> list[Ints]:
        """The samples of each pool."""
        return [np.flatnonzero(self.pool == pool) for pool in range(self.pool.max(initial=0) + 1)]

    @cached_property
    def pool_sizes_by_stratum(self) -> list[Ints]:
        """For each pool, its number of samples in each stratum."""
        return [np.bincount(self.strata[rows], minlength=self.strata.max() + 1) for rows in self.pools]

    def count_comparison_samples(self, exposure: Exposure) -> int:
        """Return the number of untreated samples in the pool of `exposure`."""
        treated_in_pool = np.count_nonzero(self.pool[exposure.treated] == exposure.pool).item()
        return len(self.pools[exposure.pool]) - treated_in_pool

    def get_pair_samples(self, exposure: Exposure) -> PairSamples:
        """Return the treated and comparison samples of the strata in which `exposure` varies."""
        x = np.zeros(self.sample_count)
        x[exposure.treated] = 1.0 if exposure.dose is None else exposure.dose
        rows = np.union1d(self.pools[exposure.pool], exposure.treated)
        rows = rows[np.argsort(self.strata[rows], kind="stable")]
        _, starts, sizes = np.unique(self.strata[rows], return_index=True, return_counts=True)
        varies = np.minimum.reduceat(x[rows], starts) < np.maximum.reduceat(x[rows], starts)
        rows = rows[np.repeat(varies, sizes)]
        return PairSamples(rows, x[rows], np.r_[0, np.cumsum(sizes[varies])])

    def build_covariate_matrix(self, rows: Ints, exposure: Exposure) -> Floats:
        """Return all covariates of `rows`: `z`, then indicators of the groups present except the first."""
        z = self.z[rows] if exposure.own_column is None else np.delete(self.z[rows], exposure.own_column, axis=1)
        group = self.group[rows]
        return np.column_stack([z, group[:, None] == np.unique(group)[1:]])

    def select_exposure(self, exposure_index: int) -> Analysis:
        """Return the analysis of one exposure, without its own column among the covariates."""
        exposure = self.exposures[exposure_index]
        z = self.z if exposure.own_column is None else np.delete(self.z, exposure.own_column, axis=1)
        return replace(self, z=z, exposures=(replace(exposure, own_column=None),))

    def drop_basis_columns(self) -> Analysis:
        """Return the analysis without `basis_columns`, for learners that fit curves themselves."""
        if not self.basis_columns:
            return self
        exposures = tuple(
            exposure
            if exposure.own_column is None
            else replace(exposure, own_column=exposure.own_column - len(self.basis_columns))
            for exposure in self.exposures
        )
        return replace(self, z=np.delete(self.z, self.basis_columns, axis=1), exposures=exposures, basis_columns=())

    def normalize_response(self, y: Floats, rows: Ints | slice = ALL_ROWS) -> Floats:
        """Return Y at `rows` for least squares: log1p of counts scaled to the median depth; other values unchanged."""
        return y[rows] if self.library_size is None else np.log1p(y[rows] * self._depth_scale[rows])

    @cached_property
    def _depth_scale(self) -> Floats:
        assert self.library_size is not None
        return np.median(self.library_size) / self.library_size


@dataclass(eq=False)
class Response:
    """One gene (or protein, score, table column) over the samples of an analysis."""

    name: str
    y: Floats
    guide_scale: float = 1.0
    """The factor on `Exposure.guide_variance` for this response, if it is not a count."""
    _fits: dict[Hashable, Any] = field(default_factory=dict)

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Cache a fit under `key` for the lifetime of this object, so that test, effects and improvement share it."""
        if key not in self._fits:
            self._fits[key] = compute()
        return self._fits[key]
