"""The values of one response in the comparison samples and under each guide of one target."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from permscreen.design import names
from permscreen.design.cells import split_cells
from permscreen.design.factors import average_by_level
from permscreen.design.pairs.genes import AMBIGUOUS, GeneIndex
from permscreen.design.pairs.requested import NameResolver
from permscreen.design.perturbations.comparison import Comparison
from permscreen.design.shared import DesignSetup
from permscreen.errors import InputError, format_name_list, suggest_names
from permscreen.screen.analysis import Floats, Ints

MAX_DOSE_LEVELS = 8
DOSE_QUANTILE_COUNT = 4


class ValueGroup(NamedTuple):
    label: str
    values: Floats
    """One for each cell, pseudobulk sample or table row."""


class LevelValues(NamedTuple):
    """The groups of one level of `by`. `label` is empty without `by`."""

    label: str
    comparison: ValueGroup
    treated: tuple[ValueGroup, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class PairValues:
    target: str
    response: str
    """The symbol, if the response has one."""
    levels: tuple[LevelValues, ...]
    sample_noun: str
    """`cell`, `sample` or `row`."""
    is_count: bool
    is_normalized: bool
    """Whether counts are scaled to the median library size."""


def read_pair_values(
    setup: DesignSetup, resolver: NameResolver, target: str, response: str, memory: int, jobs: int
) -> PairValues:
    """Return the values of `response` in the rows that the test of the pair uses, not adjusted for covariates.

    Raises
    ------
    InputError
        If `target` or `response` is unknown or ambiguous, or `target` has no included row.
    """
    shared = setup.shared
    comparison = shared.comparison
    candidate = _find_candidate(resolver, names.format_label(target))
    response_index = _find_response(resolver.genes, names.format_label(response))
    column = setup.columns.dataset.responses.load_columns([response_index], memory, jobs)[response_index]
    target = comparison.candidates.names[candidate]

    is_included = setup.is_included & np.isfinite(column)
    labels = {"target": names.to_text([target]), "response": names.to_text([names.format_label(response)])}
    for group in setup.group_pairs(comparison, resolver.resolve_pairs(labels)):
        if group.usable_rows is not None:
            is_included = is_included & group.usable_rows
    is_normalized = shared.has_counts and shared.library_size is not None
    scale = np.ones(len(column))
    if shared.has_counts and shared.library_size is not None:
        scale = shared.library_size / np.median(shared.library_size[setup.is_included])

    def build_group(label: str, rows: Ints) -> ValueGroup:
        if shared.sample_ids is None or not len(rows):
            return ValueGroup(label, column[rows] / scale[rows])
        samples = pd.factorize(shared.sample_ids[rows])[0]
        return ValueGroup(label, average_by_level(column[rows], samples) / average_by_level(scale[rows], samples))

    sample_noun = "cell" if shared.rows_are_cells else "row"
    options = setup.config.perturbations
    comparison_label = "Controls" if options and options.compare_with == "control" else f"Other {sample_noun}s"
    is_comparison = comparison.cell_pools == comparison.candidate_pools[candidate]
    is_comparison[comparison.candidates.get_members(candidate)] = False
    treated_rows = list(_split_treated_rows(comparison, candidate))
    levels = []
    for level, rows in split_cells(setup.by, np.flatnonzero(is_included)):
        groups = (build_group(label, members[np.isin(members, rows)]) for label, members in treated_rows)
        if treated := tuple(group for group in groups if len(group.values)):
            comparison_group = build_group(comparison_label, rows[is_comparison[rows]])
            levels.append(LevelValues(", ".join(level.values()), comparison_group, treated))
    if not levels:
        raise InputError(f"Target {target!r} has no {sample_noun}s that pass the filters, so there is nothing to plot.")
    return PairValues(
        target=target,
        response=resolver.genes.symbols[response_index] or resolver.genes.ids[response_index],
        levels=tuple(levels),
        sample_noun=sample_noun if shared.sample_ids is None else "sample",
        is_count=shared.has_counts,
        is_normalized=is_normalized,
    )


def make_unknown_name_error(kind: str, name: str, source: str, valid_names: Iterable[str]) -> InputError:
    """Return the error for a target or response that `source` lacks, with its closest matches."""
    return InputError(f"{kind} {name!r} is not in {source}. {suggest_names(name, filter(None, valid_names))}")


def _find_candidate(resolver: NameResolver, target: str) -> int:
    candidate = int(resolver.find_candidates(pd.Index([target], dtype=str))[0])
    if candidate < 0:
        raise make_unknown_name_error("Target", target, "the data", resolver.comparison.candidates.names)
    return candidate


def _find_response(genes: GeneIndex, response: str) -> int:
    index = int(genes.find_indices([response])[0])
    if index == AMBIGUOUS:
        ids = format_name_list(genes.ids[(genes.symbols == response) | genes.ids.str.startswith(response)])
        raise InputError(f"Response {response!r} fits several genes: {ids}. Use the id.")
    if index < 0:
        raise make_unknown_name_error("Response", response, "the data", dict.fromkeys([*genes.symbols, *genes.ids]))
    return index


def _split_treated_rows(comparison: Comparison, candidate: int) -> Iterator[tuple[str, Ints]]:
    """Yield the label and the rows of each guide of `candidate` or, if it has none, of each range of its dose."""
    candidates = comparison.candidates
    rows = candidates.get_members(candidate)
    guides = comparison.target_guides.get_members(candidate) if candidate < comparison.target_count else ()
    if len(guides):
        remaining_rows = rows
        for guide in guides:
            guide_rows = np.intersect1d(candidates.get_members(comparison.target_count + guide), rows)
            remaining_rows = np.setdiff1d(remaining_rows, guide_rows)
            yield comparison.guides[guide], guide_rows
        yield "No guide label", remaining_rows
    elif comparison.is_continuous[candidate]:
        doses = candidates.get_values(candidate).astype(float)
        has_few_levels = len(np.unique(doses)) <= MAX_DOSE_LEVELS
        bins = doses if has_few_levels else pd.qcut(doses, DOSE_QUANTILE_COUNT, labels=False, duplicates="drop")
        for value in np.unique(bins):
            is_in_bin = bins == value
            limits = dict.fromkeys(f"{limit:.3g}" for limit in (doses[is_in_bin].min(), doses[is_in_bin].max()))
            yield " to ".join(limits), rows[is_in_bin]
    else:
        yield candidates.names[candidate], rows
