"""Select the samples of a pair, in an order where each stratum's comparison samples are contiguous."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.algebra import Floats
from permscreen.kernels.draws import EXTRA, SHARED, SIZE, SLOTS, START
from permscreen.kernels.jit import jit_allocating, jit_no_alloc, jit_optimized
from permscreen.kernels.likelihood import GlmData

type Indices = NDArray[np.int64]

STRATUM = 5
GROUP = 6
STRATA_COLUMN_COUNT = 7
"""`Pair.strata` has the columns that `draws` defines, then `STRATUM` and `GROUP`."""


class Pool(NamedTuple):
    """A set of comparison samples. Those of stratum s are `bounds[s]` to `bounds[s + 1]`."""

    bounds: Indices
    group_of_stratum: Indices
    group_count: int


class TreatedSamples(NamedTuple):
    """The treated samples of all exposures, sorted by stratum. Exposure e has `starts[e]` to `starts[e + 1]`."""

    starts: Indices
    samples: Indices
    strata: Indices
    doses: Floats


class Pair(NamedTuple):
    """The samples of one pair. Rows count from the pool's start; treated samples outside it get the rows after it."""

    strata: Indices
    """A row for each stratum in which X varies."""
    treated: Indices
    """The observed row of each slot."""
    doses: Floats
    extra: Indices
    """The sample index of each row after the pool."""


@jit_optimized
def _fill_pair(pool: Pool, treated_samples: TreatedSamples, start: int, stop: int, pair: Pair) -> tuple[int, int, int]:
    """Fill `pair` from entries `start` to `stop` of `treated_samples`. Return its stratum, slot and extra counts."""
    bounds = pool.bounds
    pool_size = bounds[-1] - bounds[0]
    stratum_count = 0
    slot_count = 0
    extra_count = 0
    while start < stop:
        stratum = treated_samples.strata[start]
        treated_count = 0
        outside_count = 0
        dose_varies = False
        while start + treated_count < stop and treated_samples.strata[start + treated_count] == stratum:
            slot = slot_count + treated_count
            sample = treated_samples.samples[start + treated_count]
            pair.doses[slot] = treated_samples.doses[start + treated_count]
            if bounds[stratum] <= sample < bounds[stratum + 1]:
                pair.treated[slot] = sample - bounds[0]
            else:
                pair.treated[slot] = pool_size + extra_count + outside_count
                pair.extra[extra_count + outside_count] = sample
                outside_count += 1
            dose_varies |= pair.doses[slot] != pair.doses[slot_count]
            treated_count += 1
        start += treated_count
        shared_count = bounds[stratum + 1] - bounds[stratum]
        if dose_varies or treated_count < shared_count + outside_count:
            row = pair.strata[stratum_count]
            row[START] = bounds[stratum] - bounds[0]
            row[SHARED] = shared_count
            row[EXTRA] = pool_size + extra_count
            row[SIZE] = shared_count + outside_count
            row[SLOTS] = treated_count
            row[STRATUM] = stratum
            row[GROUP] = pool.group_of_stratum[stratum]
            stratum_count += 1
            slot_count += treated_count
            extra_count += outside_count
    return stratum_count, slot_count, extra_count


@jit_allocating
def build_pair(pool: Pool, treated_samples: TreatedSamples, exposure: int) -> Pair:
    """Return the samples of exposure number `exposure` and of `pool`, without the strata in which X is constant."""
    start = treated_samples.starts[exposure]
    stop = treated_samples.starts[exposure + 1]
    strata = np.empty((min(stop - start, len(pool.bounds)), STRATA_COLUMN_COUNT), np.int64)
    treated = np.empty(stop - start, np.int64)
    doses = np.empty(stop - start)
    extra = np.empty(stop - start, np.int64)
    buffers = Pair(strata, treated, doses, extra)
    stratum_count, slot_count, extra_count = _fill_pair(pool, treated_samples, start, stop, buffers)
    return Pair(strata[:stratum_count], treated[:slot_count], doses[:slot_count], extra[:extra_count])


@jit_no_alloc
def count_pair_samples(pair: Pair) -> int:
    """Return the number of treated and comparison samples."""
    sample_count = 0
    for stratum in range(len(pair.strata)):
        sample_count += pair.strata[stratum, SIZE]
    return sample_count


@jit_optimized
def gather_values(source: Floats, samples: Indices, out: Floats) -> None:
    """Write `source[samples]` to `out`."""
    for i in range(len(samples)):
        out[i] = source[np.uint64(samples[i])]


@jit_allocating
def gather_data(data: GlmData, samples: Indices, runs: Indices, extra_covariate_count: int) -> GlmData:
    """Return a copy of `samples` with the given `runs`, and `extra_covariate_count` uninitialized last rows of z."""
    z = np.empty((len(data.z) + extra_covariate_count, len(samples)))
    y = np.empty(len(samples))
    offset = np.empty(len(samples) if len(data.offset) else 0)
    for j in range(len(data.z)):
        gather_values(data.z[j], samples, z[j])
    gather_values(data.y, samples, y)
    gather_values(data.offset, samples[: len(offset)], offset)
    return GlmData(z, y, runs, np.empty(0), offset)


@jit_allocating
def extract_pair_data(data: GlmData, pool: Pool, pair: Pair) -> tuple[GlmData, Pool, Pair]:
    """Return the same pair over a copy of its samples alone. Each permutation selects the same samples as before."""
    stratum_count = len(pair.strata)
    pool_size = pool.bounds[-1] - pool.bounds[0]
    samples = np.empty(count_pair_samples(pair), np.int64)
    bounds = np.zeros(stratum_count + 1, np.int64)
    groups = np.empty(stratum_count, np.int64)
    runs = np.empty((stratum_count, 3), np.int64)
    strata = pair.strata.copy()
    treated = pair.treated.copy()
    first_slot = 0
    for stratum in range(stratum_count):
        source = pair.strata[stratum]
        start = bounds[stratum]
        for i in range(source[SHARED]):
            samples[start + i] = pool.bounds[0] + source[START] + i
        for i in range(source[SIZE] - source[SHARED]):
            samples[start + source[SHARED] + i] = pair.extra[source[EXTRA] - pool_size + i]
        for slot in range(first_slot, first_slot + source[SLOTS]):
            is_extra = treated[slot] >= pool_size
            treated[slot] += start + (source[SHARED] - source[EXTRA] if is_extra else -source[START])
        first_slot += source[SLOTS]
        bounds[stratum + 1] = start + source[SIZE]
        groups[stratum] = source[GROUP]
        strata[stratum, START] = start
        strata[stratum, SHARED] = source[SIZE]
        strata[stratum, STRATUM] = stratum
        runs[stratum, 0] = start
        runs[stratum, 1] = bounds[stratum + 1]
        runs[stratum, 2] = source[GROUP]
    pair_data = gather_data(data, samples, runs, np.int64(0))
    return pair_data, Pool(bounds, groups, pool.group_count), Pair(strata, treated, pair.doses, pair.extra[:0])
