"""Assembly of one analysis per level of `by` and pair group, and the assignment of each pair to its analysis."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from permscreen.design import names
from permscreen.design.cells import split_cells
from permscreen.design.covariates import CovariateTerm
from permscreen.design.pairs.genes import GeneIndex
from permscreen.design.pairs.requested import IndexArray, RequestedPairs, prefix_carried_column, transform_codes
from permscreen.design.pairs.selection import validate_pair_count
from permscreen.design.plan import PlannedPairs, Subset
from permscreen.design.shared import DesignSetup
from permscreen.design.subsets import SubsetDesign, build_subset
from permscreen.errors import InputError
from permscreen.screen.analysis import Ints
from permscreen.screen.methods.validation import validate_method
from permscreen.screen.status import Status

LEADING_LABELS = ("target", "response", "response_name", "guide", "pair_type")


def assemble_subsets(
    setup: DesignSetup, requested: RequestedPairs, genes: GeneIndex, notes: list[str]
) -> tuple[list[SubsetDesign], PlannedPairs]:
    """Return the analyses, and the planned pairs: all of `requested` for each level of `by`."""
    levels = split_cells(setup.by, np.flatnonzero(setup.is_included))
    validate_pair_count(len(levels) * len(requested))
    shape = (len(levels), len(requested))
    subset_index = np.zeros(shape, np.int32)
    exposure_index = np.empty(shape, np.int32)
    status = np.empty(shape, np.uint8)
    candidates = _clip_unmatched(requested.exposure_indices)
    responses = _clip_unmatched(requested.response_indices)

    collector = _SubsetCollector(setup, notes)
    groups = setup.group_pairs(setup.shared.comparison, requested)
    for level, (_, level_cells) in enumerate(levels):
        for group in groups:
            cells = level_cells if group.usable_rows is None else level_cells[group.usable_rows[level_cells]]
            if len(cells) and collector.designs:  # Pages of zeros that are never written take no memory.
                subset_index[level, group.pair_indices] = len(collector.designs)
            group_candidates = candidates[group.pair_indices]
            exposure_indices, statuses = collector.add_subset(cells, group_candidates, group.build_terms())
            exposure_index[level, group.pair_indices] = exposure_indices[group_candidates]
            status[level, group.pair_indices] = statuses[group_candidates]
    collector.report_method_errors()

    unmatched = np.flatnonzero((responses < 0) & (candidates >= 0))
    is_ambiguous = requested.is_ambiguous(unmatched)
    status[:, unmatched] = np.where(is_ambiguous, Status.AMBIGUOUS_RESPONSE, Status.UNKNOWN_RESPONSE)
    labels = _build_labels(requested, responses, genes, [level_labels for level_labels, _ in levels])
    pair_types = labels.get("pair_type")
    pairs = PlannedPairs(
        labels=pd.DataFrame(labels, copy=False),
        subset_index=subset_index.ravel(),
        exposure_index=exposure_index.ravel(),
        response_index=responses if len(levels) == 1 else np.tile(responses, len(levels)),
        status=status.ravel(),
        fdr_group=np.zeros(status.size, np.int32) if pair_types is None else pair_types.codes.astype(np.int32),
    )
    return collector.designs, pairs


def build_base_subset(setup: DesignSetup) -> Subset:
    """Return an analysis that is independent of the pairs: the largest level of `by`, with no exposures."""
    cells = max((cells for _, cells in split_cells(setup.by, np.flatnonzero(setup.is_included))), key=len)
    return build_subset(setup.shared, cells, np.empty(0, np.intp), [], min_cells=setup.config.min_cells).subset


def _clip_unmatched(indices: IndexArray) -> IndexArray:
    """Replace all negative indices by -1, without a copy if there is nothing to replace."""
    return indices if indices.min(initial=0) >= -1 else np.maximum(indices, -1)


@dataclass(eq=False)
class _SubsetCollector:
    setup: DesignSetup
    notes: list[str]
    designs: list[SubsetDesign] = field(default_factory=list)
    method_errors: list[InputError] = field(default_factory=list)
    allocated_bytes: int = 0

    def add_subset(
        self, cells: Ints, pair_candidates: IndexArray, extra_terms: list[CovariateTerm]
    ) -> tuple[IndexArray, NDArray[np.uint8]]:
        """Build an analysis, unless `cells` is empty, and return the exposure index and status of each candidate.

        Both arrays have an extra last entry for the candidate index -1, which marks an unknown target.
        """
        shared = replace(self.setup.shared, terms=self.setup.shared.terms + extra_terms)
        entry_count = len(shared.comparison.candidates) + 1
        exposure_indices = np.full(entry_count, -1, np.int32)
        statuses = np.full(entry_count, Status.NO_CELLS, np.uint8)
        statuses[-1] = Status.UNKNOWN_TARGET
        if not len(cells):
            return exposure_indices, statuses

        is_requested = np.zeros(entry_count, bool)
        is_requested[pair_candidates] = True
        candidates = np.flatnonzero(is_requested[:-1])
        config = self.setup.config
        design = build_subset(
            shared, cells, candidates, self.notes, min_cells=config.min_cells, allocated_bytes=self.allocated_bytes
        )
        self.designs.append(design)
        self.allocated_bytes += design.subset.analysis.z.nbytes
        exposure_indices[candidates] = np.arange(len(candidates))
        statuses[candidates] = design.statuses
        try:
            validate_method(design.subset.analysis, config)
        except InputError as error:
            statuses[statuses == Status.TESTED] = Status.TOO_FEW_CELLS
            self.method_errors.append(error)
        return exposure_indices, statuses

    def report_method_errors(self) -> None:
        """Raise if the method can serve no analysis. If only some are too small for it, add a note."""
        if not self.method_errors:
            return
        if len(self.method_errors) == len(self.designs):
            raise self.method_errors[0]
        self.notes.append(
            f"{len(self.method_errors):,} of {len(self.designs):,} analyses have too few cells to be tested. "
            f"{self.method_errors[0]}"
        )


def _build_labels(
    requested: RequestedPairs, responses: IndexArray, genes: GeneIndex, levels: list[dict[str, str]]
) -> dict[str, pd.Categorical]:
    """Return the label columns in order: `LEADING_LABELS`, the `by` columns, then the user's columns."""
    remaining = dict(requested.labels)
    if (genes.symbols != "").any():
        remaining["response_name"] = names.to_text([*genes.symbols, ""])[responses]
    if len(levels) > 1:
        tile_codes = partial(np.tile, reps=len(levels))
        remaining = {name: transform_codes(values, tile_codes) for name, values in remaining.items()}
    labels = {name: remaining.pop(name) for name in LEADING_LABELS if name in remaining}
    for name in levels[0]:
        if name in LEADING_LABELS:
            raise InputError(f"by: the results have a column {name!r} of their own. Rename the data's column.")
        level_values = names.to_text([level[name] for level in levels])
        labels[name] = transform_codes(level_values, partial(np.repeat, repeats=len(requested)))
    return labels | {
        prefix_carried_column(name) if name in labels else name: values for name, values in remaining.items()
    }
