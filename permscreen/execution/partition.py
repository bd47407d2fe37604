"""Dividing pairs into shards and tasks. The pairs of one response stay together, so that they share its null fit."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from permscreen.design.plan import PlannedPairs
from permscreen.execution.shard import Shard
from permscreen.screen.analysis import Ints
from permscreen.screen.status import Status

SLICE_PAIRS = 2**21
"""Pairs that are processed at a time where a temporary array over all pairs would raise the peak memory."""


def iter_slices(length: int) -> Iterator[slice]:
    """Yield consecutive slices of `SLICE_PAIRS` that cover `length` entries."""
    return (slice(start, start + SLICE_PAIRS) for start in range(0, length, SLICE_PAIRS))


def select_shard_pairs(pairs: PlannedPairs, shard: Shard | None = None) -> Ints:
    """Return the testable pairs, or the equal share of `shard`, sorted by subset, response and BH group."""
    pair_indices: Ints = np.flatnonzero(pairs.status == Status.TESTED).astype(np.uint32)
    if shard is not None:
        start = len(pair_indices) * (shard.number - 1) // shard.total
        stop = len(pair_indices) * shard.number // shard.total
        pair_indices = _sort_pairs(pair_indices, pairs.response_index)[start:stop]
    return _sort_pairs(pair_indices, pairs.fdr_group, pairs.response_index, pairs.subset_index)


def _sort_pairs(pair_indices: Ints, *keys: Ints) -> Ints:
    """Sort by the last key first. NumPy sorts integers of up to 16 bits in linear time."""
    for key in keys:
        if largest := int(key.max()):
            values = key[pair_indices].astype(np.min_scalar_type(largest))
            pair_indices = pair_indices[np.argsort(values, kind="stable")]
    return pair_indices


def find_span_bounds(pairs: PlannedPairs, pair_indices: Ints) -> Ints:
    """Return where the subset or the response changes along `pair_indices`, with both ends."""
    is_boundary = np.zeros(len(pair_indices) - 1, bool)
    for key in (pairs.subset_index, pairs.response_index):
        values = key[pair_indices]
        is_boundary |= values[1:] != values[:-1]
    return np.concatenate([[0], np.flatnonzero(is_boundary) + 1, [len(pair_indices)]])


def split_into_tasks(bounds: Ints, max_pairs: int, max_spans: int, max_span_length: int) -> Iterator[Ints]:
    """Yield the span bounds of each task. A span is split, and its null fit repeated, only past `max_span_length`."""
    task = [0]
    for start, stop in pairwise(bounds.tolist()):
        part_count = -((start - stop) // max_span_length)
        for part in range(part_count):
            end = start + (stop - start) * (part + 1) // part_count
            if len(task) > 1 and (end - task[0] > max_pairs or len(task) > max_spans):
                yield np.array(task)
                task = task[-1:]
            task.append(end)
    yield np.array(task)
