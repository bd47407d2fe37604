"""The scores of a job's gene sets, computed in batches and kept within a memory budget.

A score adds its genes in the order of the data, so it is bit-identical for any batch, shard or number of threads.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from permscreen.config.settings import Settings
from permscreen.design.plan import SetResponse, Subset
from permscreen.execution.progress import track_progress
from permscreen.io.matrix_responses import BlockColumns, ColumnBlock
from permscreen.io.responses import MapFunction, ResponseColumns
from permscreen.screen.analysis import Floats, Ints, Response
from permscreen.screen.set_scores import (
    TOTAL_COUNT,
    ScoreSum,
    estimate_set_guide_variance,
    scale_score,
    standardize_residuals,
)

SCORE_BYTES = np.dtype(np.float32).itemsize


class SetScoreStore:
    """The scores of one subset. Those that exceed its memory are in a temporary file. Reading is thread-safe."""

    def __init__(self, subset: Subset, settings: Settings, columns: ResponseColumns, gene_names: Sequence[str]) -> None:
        """`columns` must hold the genes of every set that is computed."""
        assert subset.set_scoring is not None
        self._subset = subset
        self._scoring = subset.set_scoring
        self._settings = settings
        self._columns = columns
        self._gene_names = gene_names
        self._slots: dict[str, int] = {}
        self._totals: list[Floats] = []
        self._guide_scales: list[float] = []
        self._sums = BlockColumns(0, np.empty(0, np.int64), 0)

    def compute_sums(
        self, responses: Sequence[SetResponse], batch_bytes: int, stored_bytes: int, map: MapFunction
    ) -> None:
        """Compute the sets of `responses`, `batch_bytes` at a time, and keep `stored_bytes` of them in memory."""
        genes_by_set = {response.name: response.genes for response in responses}
        self._slots = {name: slot for slot, name in enumerate(genes_by_set)}
        gene_sets = list(genes_by_set.values())
        sample_count = self._subset.analysis.sample_count
        self._sums = BlockColumns(sample_count, np.arange(len(gene_sets)), stored_bytes)
        estimate_scale = partial(
            estimate_set_guide_variance, guide_sd=self._scoring.guide_sd, guides=self._scoring.guides
        )
        batch_size = max(batch_bytes // (SCORE_BYTES * sample_count), 1)
        for start in range(0, len(gene_sets), batch_size):
            batch = self._sum_batch(gene_sets[start : start + batch_size], map)
            self._totals += list(batch.totals)
            self._guide_scales += [estimate_scale(ScoreSum(*row)) for row in zip(*batch, strict=True)]
            offsets = np.arange(len(batch.totals) + 1) * sample_count
            self._sums.add_block(ColumnBlock(0, start, offsets, batch.values.reshape(-1, 1)))
            del batch

    def get_guide_scale(self, response: SetResponse) -> float:
        """Return `Response.guide_scale`, which is that of the whole set."""
        return self._guide_scales[self._slots[response.name]]

    def read_score(self, response: SetResponse) -> Floats:
        """Return the score of each sample, without the response's excluded genes."""
        slot = self._slots[response.name]
        score = ScoreSum(self._sums[slot], self._totals[slot])
        for term in filter(None, map(self._compute_term, response.excluded_genes)):
            score = ScoreSum(score.values - term.values, score.totals - term.totals)
        return scale_score(score, is_ratio=self._subset.analysis.set_score == "ratio")

    def _compute_term(self, gene: int) -> ScoreSum | None:
        response = Response(self._gene_names[gene], self._subset.extract_response(self._columns[gene]))
        return standardize_residuals(self._scoring.gene_analysis, self._settings, response, self._scoring.guide_sd)

    def _sum_batch(self, gene_sets: list[Ints], map: MapFunction) -> ScoreSum:
        """Return the sums with a row for each set. A gene is fitted once, however many of the sets contain it."""
        rows_by_gene = defaultdict(list)
        for row, members in enumerate(gene_sets):
            for gene in members.tolist():
                rows_by_gene[gene].append(row)
        genes = sorted(rows_by_gene)
        values = np.zeros((len(gene_sets), self._subset.analysis.sample_count), np.float32)
        totals = np.zeros((len(gene_sets), TOTAL_COUNT))
        with track_progress("Scoring gene sets", len(genes)) as advance_progress:
            for gene, term in zip(genes, map(self._compute_term, genes), strict=True):
                if term is not None:
                    totals[rows_by_gene[gene]] += term.totals
                    for row in rows_by_gene[gene]:
                        values[row] += term.values
                advance_progress(1)
        return ScoreSum(values, totals)
