"""A bounded set of well-expressed responses, for estimates that must not depend on the requested pairs."""

from functools import cached_property

import numpy as np

from permscreen.io.dataset import Dataset
from permscreen.io.matrix import StoredMatrix
from permscreen.io.responses import ArrayResponses, ResponseColumns
from permscreen.screen.analysis import Floats, Ints

MAX_REFERENCE_RESPONSES = 200
MIN_MEAN_COUNT = 0.3
SAMPLE_BLOCK_COUNT = 16
SAMPLE_BLOCK_ROWS = 64
MAX_MEMORY_BYTES = 256 * 2**20
"""Reference values beyond this size are kept in a temporary file."""


class ReferenceResponses:
    """The responses with the highest means. Nothing is read until an attribute is used, and then only once."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    @cached_property
    def all_means(self) -> Floats:
        """The mean of every response, estimated from a fixed sample of rows."""
        responses = self._dataset.responses
        if isinstance(responses, ArrayResponses):
            return self._dataset.compute_response_means()
        return estimate_column_means(responses.lanes)

    @cached_property
    def indices(self) -> Ints:
        """Response indices, in decreasing order of the mean."""
        return np.argsort(-self.all_means, kind="stable")[:MAX_REFERENCE_RESPONSES]

    @cached_property
    def spread_indices(self) -> Ints:
        """Well-expressed responses, evenly spaced in rank. The top ones alone are mostly of a few pathways."""
        order = np.argsort(-self.all_means, kind="stable")[: np.count_nonzero(self.all_means >= MIN_MEAN_COUNT)]
        count = min(len(order), MAX_REFERENCE_RESPONSES)
        return order[np.arange(count) * len(order) // max(count, 1)]

    @property
    def means(self) -> Floats:
        """The mean of each of `indices`, estimated from a fixed sample of rows."""
        return self.all_means[self.indices]

    @cached_property
    def columns(self) -> ResponseColumns:
        """Maps each of `indices` and `spread_indices` to its values over all rows of the data."""
        indices = np.union1d(self.indices, self.spread_indices)
        return self._dataset.responses.load_columns(indices.tolist(), MAX_MEMORY_BYTES, 1)


def select_sample_rows(row_count: int) -> Ints:
    """Return the sorted indices of evenly spaced blocks of rows; all rows if there are few."""
    if row_count <= SAMPLE_BLOCK_COUNT * SAMPLE_BLOCK_ROWS:
        return np.arange(row_count)
    starts = np.linspace(0, row_count - SAMPLE_BLOCK_ROWS, SAMPLE_BLOCK_COUNT).astype(np.int64)
    return (starts[:, None] + np.arange(SAMPLE_BLOCK_ROWS)).ravel()


def estimate_column_means(matrices: tuple[StoredMatrix, ...]) -> Floats:
    """Return the column means of the stacked `matrices` over `select_sample_rows`, whatever their storage format."""
    is_sampled = np.zeros(sum(matrix.shape[0] for matrix in matrices))
    is_sampled[select_sample_rows(len(is_sampled))] = 1
    sums = np.zeros(matrices[0].shape[1])
    first_row = 0
    for matrix in matrices:
        weights = is_sampled[first_row : first_row + matrix.shape[0]]
        first_row += matrix.shape[0]
        if matrix.is_column_major:
            for span in matrix.iter_spans(matrix.chunk_entries):
                sums[span.start : span.stop] += weights @ matrix.read_block(span)
            continue
        for start, stop in np.flatnonzero(np.diff(weights, prepend=0, append=0)).reshape(-1, 2).tolist():
            sums += weights[start:stop] @ matrix.read_block(range(start, stop))
    return sums / is_sampled.sum()
