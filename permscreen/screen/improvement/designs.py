"""The part of each problem that does not depend on the response, cached for each exposure."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from threading import Lock

import numpy as np

from permscreen.config.settings import Settings
from permscreen.screen.analysis import Analysis, Exposure, Floats, Ints
from permscreen.screen.improvement.nuisance import Nuisance, create_nuisance, select_nuisance_learner
from permscreen.screen.improvement.permutations import ScorePermutations
from permscreen.screen.improvement.samples import (
    SampleBlock,
    SampleSet,
    count_supported_functions,
    has_residual_variance,
)
from permscreen.screen.improvement.squared_error import ExposureBasis, build_complete_basis
from permscreen.screen.improvement.summarized import SummarizedDesign, build_summarized_design, is_rare
from permscreen.screen.methods.cache import FitCache
from permscreen.screen.methods.registry import get_method_spec
from permscreen.screen.models.bases import LEADING_SCALE, Eigenbasis, build_univariate_basis
from permscreen.screen.models.learners import Covariates
from permscreen.screen.random_streams import create_generator

CACHE_BYTES = 2**27
MAX_DOSE_FUNCTIONS = 5
INDEX_BYTES_PER_SAMPLE = 24


@dataclass(frozen=True, eq=False)
class CompleteDesign:
    """An exposure at every sample of its pair."""

    samples: SampleSet
    x: Floats
    max_function_count: int
    own_column: int | None
    basis: ExposureBasis | None
    """None if the measure needs none, or if the strata or the covariates determine X."""

    @property
    def is_shared(self) -> bool:
        """Whether other exposures have the same samples and covariates, as at high MOI and in most tables."""
        return self.own_column is None and len(self.samples.blocks) == 1

    @property
    def nbytes(self) -> int:
        own_blocks = self.samples.blocks[1:] if self.own_column is None else self.samples.blocks
        sample_bytes = INDEX_BYTES_PER_SAMPLE * len(self.x) + sum(block.features.nbytes for block in own_blocks)
        return self.x.nbytes + sample_bytes + (self.basis.nbytes if self.basis else 0)


class DesignBuilder:
    """The designs of one analysis. Threads share it, and a cached design equals one that is rebuilt."""

    def __init__(self, analysis: Analysis, settings: Settings, *, with_permutations: bool) -> None:
        self._analysis = analysis
        self._options = settings.improvement
        self._seed = settings.seed
        self._with_permutations = with_permutations
        is_test = get_method_spec(settings.test.method).is_improvement_test
        self._learner = select_nuisance_learner(analysis, settings, is_test=is_test)
        is_default_fit = self._options.measure == "mse" and self._learner is None
        self._can_summarize = is_default_fit and self._options.null_draws == "larger" and not with_permutations
        self._group_count = int(analysis.group.max(initial=0)) + 1
        self._stratum_count = int(analysis.strata.max(initial=0)) + 1
        self._cache = FitCache(CACHE_BYTES)
        self._pool_lock = Lock()
        self._get_covariates = lru_cache(2)(self._build_covariates)
        self._get_pool = lru_cache(2 * len(analysis.pools))(self._build_pool)

    def get_pool(self, pool_index: int, own_column: int | None = None, half: int | None = None) -> SampleSet:
        """Return the samples of a pool, or `half` of them, with the features of the covariates but `own_column`."""
        with self._pool_lock:
            return self._get_pool(pool_index, own_column, half)

    def get_summarized_design(self, exposure: Exposure) -> SummarizedDesign | None:
        """Return the design of a rare binary exposure, or None if the exposure needs a `CompleteDesign`."""
        return self._cache.get_or_compute(exposure, lambda: self._build_summarized_design(exposure))

    def get_complete_design(self, exposure: Exposure, half: int | None) -> CompleteDesign:
        """Return the design on all of the pair's samples, or on `half` 0 or 1 of them."""
        return self._cache.get_or_compute((exposure, half), lambda: self._build_complete_design(exposure, half))

    def create_nuisance(self, samples: SampleSet, own_column: int | None) -> Nuisance:
        """Return the regression on the covariates of `samples`."""
        if self._learner is None:
            return lambda y: samples.fit_ridge(y)[:2]
        z, _ = self._get_covariates(own_column)
        return create_nuisance(self._learner, Covariates(z, self._analysis.group)[samples.rows], self._seed)

    def _build_summarized_design(self, exposure: Exposure) -> SummarizedDesign | None:
        is_binary = exposure.dose is None and not self._has_joint_guides(exposure) and exposure.own_column is None
        pool_size = len(self._analysis.pools[exposure.pool])
        if not (self._can_summarize and is_binary and is_rare(len(exposure.treated), pool_size)):
            return None
        is_in_pool = self._analysis.pool[exposure.treated] == exposure.pool
        if is_in_pool.any() != is_in_pool.all():
            return None
        pool = self.get_pool(exposure.pool)
        return build_summarized_design(pool, self._build_block(exposure.treated), is_in_pool=bool(is_in_pool[0]))

    def _build_complete_design(self, exposure: Exposure, half: int | None) -> CompleteDesign:
        samples = self.get_pool(exposure.pool, exposure.own_column, half)
        outside_rows = exposure.treated[self._analysis.pool[exposure.treated] != exposure.pool]
        if len(outside_rows):
            blocks = [*samples.blocks, self._build_block(outside_rows, exposure.own_column, half)]
            samples = SampleSet(blocks, self._group_count, self._stratum_count)
        x = samples.scatter_values(exposure.treated, exposure.dose)
        max_function_count = count_supported_functions(_count_informative_samples(x))
        basis = None
        if self._options.measure != "mutual_information" and samples.varies_within_strata(x):
            basis = self._build_basis(exposure, samples, x, max_function_count)
        return CompleteDesign(samples, x, max_function_count, exposure.own_column, basis)

    def _build_basis(
        self, exposure: Exposure, samples: SampleSet, x: Floats, max_function_count: int
    ) -> ExposureBasis | None:
        functions = self._build_exposure_functions(exposure, samples, x, max_function_count)
        if self._options.measure == "l2":
            functions = np.vstack([np.full(len(x), LEADING_SCALE), functions])
            return ExposureBasis(*build_complete_basis(samples, functions, effect_count=1))
        nuisance = self.create_nuisance(samples, exposure.own_column)
        nu = np.array([nuisance(function)[0] for function in functions])
        if not has_residual_variance(nu[0], functions[0]):
            return None
        effect_count = min(max(max_function_count // len(nu), 1), samples.blocks[0].effect_count)
        rows, directions = build_complete_basis(samples, nu, effect_count)
        permutations = None
        if self._with_permutations:
            # Measured from their values at X = 0, the functions are zero at the samples that need no permuting.
            shifted_functions = functions - functions[:, [np.argmin(x != 0)]]
            permutations = ScorePermutations(samples, shifted_functions, effect_count, directions.vectors)
        return ExposureBasis(rows, directions, float(x.var()), permutations)

    def _build_exposure_functions(self, exposure: Exposure, samples: SampleSet, x: Floats, max_count: int) -> Floats:
        """Return the functions of X, simplest first, scaled to their RKHS norms, with shape (functions, samples)."""
        if exposure.dose is not None:
            return build_univariate_basis(x, min(max_count, MAX_DOSE_FUNCTIONS), create_generator(self._seed, "basis"))
        if self._has_joint_guides(exposure):
            return np.array([x, *(samples.scatter_values(rows) / LEADING_SCALE for rows in exposure.guides)])
        return x[None]

    def _has_joint_guides(self, exposure: Exposure) -> bool:
        return self._options.guides == "joint" and len(exposure.guides) > 1

    def _build_pool(self, pool_index: int, own_column: int | None, half: int | None) -> SampleSet:
        block = self._build_block(self._analysis.pools[pool_index], own_column, half)
        return SampleSet([block], self._group_count, self._stratum_count)

    def _build_block(self, rows: Ints, own_column: int | None = None, half: int | None = None) -> SampleBlock:
        selected_rows = rows if half is None else rows[self._halves[rows] == half]
        return SampleBlock(self._analysis, selected_rows, *self._get_covariates(own_column))

    def _build_covariates(self, own_column: int | None) -> tuple[Floats, Eigenbasis]:
        z = self._analysis.z if own_column is None else np.delete(self._analysis.z, own_column, axis=1)
        return z, Eigenbasis(z, self._analysis.group, create_generator(self._seed, "basis"))

    @cached_property
    def _halves(self) -> Ints:
        return create_generator(self._seed, "halves").permutation(self._analysis.sample_count) % 2


def _count_informative_samples(x: Floats) -> int:
    """Return the number of samples with X ≠ 0 or, if X has two values, the size of the smaller side."""
    doses = x[x != 0]
    is_binary = len(doses) == 0 or np.ptp(doses) == 0
    return min(len(doses), len(x) - len(doses)) if is_binary else len(doses)
