"""The plan: all inputs of a run, with no test statistic computed yet."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from permscreen.config import Config
from permscreen.design.factors import average_by_level, sum_by_level
from permscreen.design.summary import DesignSummary
from permscreen.io.dataset import Dataset
from permscreen.screen.analysis import ALL_ROWS, Analysis, Floats, Ints
from permscreen.screen.status import Status

if TYPE_CHECKING:
    from permscreen.screen.set_scores import GuideSamples


class SetResponse(NamedTuple):
    """The score of a gene set as a response. Genes are indices into the responses of the data."""

    name: str
    genes: Ints
    excluded_genes: tuple[int, ...]
    """Those of `genes` that the tested target is named after."""


@dataclass(frozen=True, eq=False, kw_only=True)
class SetScoring:
    """How the responses of a subset are computed from genes."""

    gene_analysis: Analysis
    """The analysis of the genes' null fits."""
    responses: tuple[SetResponse, ...]
    """The same in all subsets. Their response indices follow those of the data."""
    guide_sd: float = 0.0
    guides: GuideSamples | None = None


@dataclass(frozen=True, eq=False)
class Subset:
    """One analysis, and the rows of the data that its samples are made of."""

    analysis: Analysis
    cells: Ints
    """Row indices in the data."""
    treated_counts: tuple[int, ...]
    """For each exposure, the number of treated samples in strata where the exposure varies: `n_treated`."""
    unit: Ints | None = None
    """The pseudobulk sample of each of `cells`; None if each row is a sample."""
    averages_cells: bool = False
    """Whether a pseudobulk sample is the mean of its cells instead of their sum."""
    set_scoring: SetScoring | None = None

    def extract_response(self, column: Floats) -> Floats:
        """Return a response over the samples, given its values over all rows of the data."""
        values = column.take(self.cells)
        if self.unit is None:
            return values
        return average_by_level(values, self.unit) if self.averages_cells else sum_by_level(values, self.unit)


@dataclass(frozen=True, eq=False)
class PlannedPairs:
    """The distinct pairs, in the requested order. An index is -1 if the data lacks the target or the response.

    `labels` covers the main pairs. The arrays continue with the pairs of each of `Plan.additional_tables`.
    """

    labels: pd.DataFrame
    """Categorical columns: `target`, `response`, then `response_name`, `guide`, `pair_type`, `by` and user columns."""
    subset_index: NDArray[np.int32]
    exposure_index: NDArray[np.int32]
    """Index into the subset's `analysis.exposures`."""
    response_index: NDArray[np.int32]
    """Index into the responses of the data, followed by `SetScoring.responses`."""
    status: NDArray[np.uint8]
    """`Status.TESTED` for the pairs to be tested."""
    fdr_group: NDArray[np.int32]
    """BH runs within each group. There is one group per `pair_type`, then one per additional table."""

    def __len__(self) -> int:
        return len(self.status)

    @property
    def main_rows(self) -> slice:
        """The pairs of the results table."""
        return slice(0, len(self.labels))

    def count_statuses(self, rows: slice = ALL_ROWS) -> dict[str, int]:
        """Return the number of pairs by status name. A pair `to_test` may still fail the checks on its counts."""
        status = self.status[rows]
        untested_counts = np.bincount(status[status != Status.TESTED])
        counts = {Status(code).name.lower(): int(count) for code, count in enumerate(untested_counts) if count}
        return {"to_test": len(status) - int(untested_counts.sum())} | counts


@dataclass(frozen=True, eq=False, kw_only=True)
class AdditionalTable:
    """Consecutive pairs after the main ones, which are one BH group and one output table."""

    name: str
    labels: pd.DataFrame
    rows: slice
    fdr_group: int
    effect_name: str | None
    """None if it is that of the main pairs."""


@dataclass(frozen=True, eq=False, kw_only=True)
class MultipleTestingPlan:
    """A target is one exposure of one subset. Targets are numbered subset by subset."""

    first_targets: Ints
    """The number of each subset's first target, then the number of targets."""
    is_pooled: NDArray[np.bool_]
    """For each pair, whether it enters its target's statistics. Own genes and positive controls do not."""
    is_target_tested: NDArray[np.bool_]
    learned_blocks: tuple[tuple[int, int], ...]
    """The (subset, BH group) combinations whose weights are learned."""
    prior_weights: NDArray[np.float32] | None
    """For each pair, the user's prior, not yet scaled."""
    weight_source: Literal["learned", "prior", "none"]
    weight_reason: str

    def get_targets(self, pairs: PlannedPairs, pair_indices: Ints | slice) -> Ints:
        """Return the target of each of `pair_indices`, which must be testable."""
        return self.first_targets[pairs.subset_index[pair_indices]] + pairs.exposure_index[pair_indices]

    def to_record(self) -> dict[str, Any]:
        """Return the `multiple_testing` entry of a run record."""
        return {"weights": self.weight_source, "reason": self.weight_reason, "target_test": self.is_target_tested.any()}


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    config: Config
    """With the family, the MOI and the comparison resolved."""
    dataset: Dataset
    """With the responses selected, and restricted to the domain of the family."""
    subsets: tuple[Subset, ...]
    pairs: PlannedPairs
    target_genes: dict[str, str]
    """Maps each target that is a gene of the data to that gene's label in `pairs.labels["response"]`."""
    multiple_testing: MultipleTestingPlan
    design: DesignSummary
    notes: tuple[str, ...]
    """Messages for the user about automatic choices and excluded data."""
    input_paths: tuple[Path, ...] = ()
    """The files that the design was read from, other than the data."""
    guide_variation: dict[str, Any] | None = None
    """As run records store it. None for a table."""
    additional_tables: tuple[AdditionalTable, ...] = ()

    @property
    def summary(self) -> dict[str, Any]:
        """`design` as run records store it."""
        tables = {table.name: self.pairs.count_statuses(table.rows) for table in self.additional_tables}
        return self.design.to_json() | tables
