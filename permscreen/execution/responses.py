"""The responses of a job: the columns of the data, followed by the scores of gene sets."""

from functools import partial

import numpy as np

from permscreen.config.settings import Settings
from permscreen.design.plan import Plan
from permscreen.execution.backends import map_in_threads
from permscreen.execution.memory import MemoryBudget
from permscreen.execution.set_scores import SetScoreStore
from permscreen.execution.worker import Span
from permscreen.io.responses import ResponseColumns
from permscreen.screen.analysis import Floats, Ints

SET_MEMORY_FRACTION = 0.25
"""Of the responses' memory: once for the batch of scores being computed, and once for those that are kept."""


class ResponseLoader:
    """Loads the responses of some pairs, and reads them from any thread."""

    def __init__(self, plan: Plan, settings: Settings) -> None:
        self._plan = plan
        self._settings = settings
        self._gene_names = plan.dataset.var.index.astype(str).tolist()
        self._set_responses = next((subset.set_scoring.responses for subset in plan.subsets if subset.set_scoring), ())
        self._names = self._gene_names + [response.name for response in self._set_responses]
        self._is_loaded = np.zeros(len(self._names), bool)
        self._columns: ResponseColumns | None = None
        self._set_scores: dict[int, SetScoreStore] = {}

    def release_responses(self) -> None:
        """Free the loaded responses."""
        self._columns = None
        self._set_scores = {}
        self._is_loaded[:] = False

    def load_responses(self, pair_indices: Ints, budget: MemoryBudget) -> None:
        """Load the responses of `pair_indices`, unless they are loaded."""
        is_requested = np.zeros(len(self._is_loaded), bool)
        is_requested[self._plan.pairs.response_index[pair_indices]] = True
        if not (is_requested & ~self._is_loaded).any():
            return
        self.release_responses()
        gene_count = len(self._gene_names)
        set_responses = [self._set_responses[index] for index in np.flatnonzero(is_requested[gene_count:])]
        for response in set_responses:
            is_requested[response.genes] = True
        set_bytes = int(SET_MEMORY_FRACTION * budget.response_bytes) if set_responses else 0
        map_items = partial(map_in_threads, jobs=budget.jobs)
        genes = np.flatnonzero(is_requested[:gene_count]).tolist()
        gene_bytes = budget.response_bytes - 2 * set_bytes
        self._columns = self._plan.dataset.responses.load_columns(genes, gene_bytes, budget.jobs, map_items)
        if set_responses:
            subsets = {index: subset for index, subset in enumerate(self._plan.subsets) if subset.set_scoring}
            for index, subset in subsets.items():
                store = SetScoreStore(subset, self._settings, self._columns, self._gene_names)
                store.compute_sums(set_responses, set_bytes, set_bytes // len(subsets), map_items)
                self._set_scores[index] = store
        self._is_loaded = is_requested

    def create_span(self, subset_index: int, response_index: int, rows: slice) -> Span:
        """Return the span of a loaded response."""
        span = Span(subset_index, response_index, self._names[response_index], rows)
        if response_index < len(self._gene_names):
            return span
        response = self._set_responses[response_index - len(self._gene_names)]
        return span._replace(guide_scale=self._set_scores[subset_index].get_guide_scale(response))

    def read_span(self, span: Span) -> Floats:
        """Return the response of `span` over the samples of its subset."""
        assert self._columns is not None
        if span.response_index < len(self._gene_names):
            return self._plan.subsets[span.subset_index].extract_response(self._columns[span.response_index])
        response = self._set_responses[span.response_index - len(self._gene_names)]
        return self._set_scores[span.subset_index].read_score(response)
