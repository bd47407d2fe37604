"""Requested pairs as parallel arrays, and the resolution of their names to exposures and responses."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import union_categoricals

from permscreen.design import names
from permscreen.design.factors import Mask
from permscreen.design.pairs.genes import AMBIGUOUS, GeneIndex
from permscreen.design.perturbations.comparison import DEFAULT_SEPARATOR, Comparison
from permscreen.screen.analysis import Ints

type IndexArray = NDArray[np.int32]
type Labels = dict[str, pd.Categorical]


@dataclass(frozen=True, eq=False)
class RequestedPairs:
    """Pairs with their names resolved. A name that matches nothing has a distinct negative id in place of an index.

    Attributes
    ----------
    labels : dict of Categorical, each of shape (pairs,)
        The output columns that describe the pairs.
    exposure_indices : ndarray of int32, shape (pairs,)
        Indices into `Comparison.candidates`.
    response_indices : ndarray of int32, shape (pairs,)
    ambiguous_names : frozenset of str
        The unmatched response labels that fit several genes.
    """

    labels: Labels
    exposure_indices: IndexArray
    response_indices: IndexArray
    ambiguous_names: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self.exposure_indices)

    def __getitem__(self, rows: Any) -> RequestedPairs:
        labels = {name: values[rows] for name, values in self.labels.items()}
        return RequestedPairs(labels, self.exposure_indices[rows], self.response_indices[rows], self.ambiguous_names)

    def __add__(self, other: RequestedPairs) -> RequestedPairs:
        labels = {
            name: union_categoricals([self._get_labels(name), other._get_labels(name)])
            for name in self.labels | other.labels
        }
        return RequestedPairs(
            labels,
            np.r_[self.exposure_indices, other.exposure_indices],
            np.r_[self.response_indices, other.response_indices],
            self.ambiguous_names | other.ambiguous_names,
        )

    def _get_labels(self, name: str) -> pd.Categorical:
        return self.labels[name] if name in self.labels else make_constant_labels(None, len(self))

    @property
    def pair_keys(self) -> pd.Index:
        """An integer for each pair, equal for pairs that request the same test under any names."""
        return pd.Index((self.exposure_indices.astype(np.int64) << 32) + self.response_indices)

    def is_ambiguous(self, rows: Any = slice(None)) -> Mask:
        """Return whether the response of each of `rows` fits several genes."""
        return np.asarray(self.labels["response"][rows].isin(list(self.ambiguous_names)))

    def drop_duplicates(self) -> RequestedPairs:
        is_duplicate = self.pair_keys.duplicated()
        return self[~is_duplicate] if is_duplicate.any() else self

    def with_labels(self, **labels: pd.Categorical) -> RequestedPairs:
        return replace(self, labels=self.labels | labels)


def prefix_carried_column(name: str) -> str:
    """Return the output name of a column of the pairs table whose own name is taken by another output column."""
    return f"given_{name}"


def make_constant_labels(value: str | None, count: int) -> pd.Categorical:
    """Return `count` copies of `value`. None is a missing value."""
    if value is None:
        return names.make_categorical(np.full(count, -1, np.int8), [])
    return names.make_categorical(np.zeros(count, np.int8), [value])


def transform_codes(labels: pd.Categorical, transform: Callable[[Any], Any]) -> pd.Categorical:
    """Apply `transform` to the array of codes, keeping the categories."""
    return names.make_categorical(transform(labels.codes), labels.categories)


class NameResolver:
    """Resolves target, guide and response names to indices.

    Parameters
    ----------
    comparison : Comparison
    genes : GeneIndex
    per_guide : bool
        Whether a pair that names a target is expanded to a pair for each of its guides.
    separator : str or None
        The separator in the names of combinations.
    """

    def __init__(self, comparison: Comparison, genes: GeneIndex, per_guide: bool, separator: str | None) -> None:
        self.comparison = comparison
        self.genes = genes
        self.per_guide = per_guide
        self.separator = separator or DEFAULT_SEPARATOR
        self._unmatched_ids: dict[str, int] = {}

    def resolve_pairs(self, labels: Labels) -> RequestedPairs:
        """Resolve the columns `response`, and `target` or `guide` or both."""
        pairs = self.resolve_exposures(labels, self.resolve_responses(labels["response"]))
        return replace(pairs, ambiguous_names=self.find_ambiguous_names(labels["response"]))

    def resolve_responses(self, responses: pd.Categorical) -> IndexArray:
        return self._expand_indices(self.genes.find_indices(responses.categories), responses)

    def find_ambiguous_names(self, responses: pd.Categorical) -> frozenset[str]:
        return frozenset(responses.categories[self.genes.find_indices(responses.categories) == AMBIGUOUS])

    def resolve_exposures(self, labels: Labels, response_indices: IndexArray) -> RequestedPairs:
        """Resolve the columns `target` and `guide`. A row with both requests the guide."""
        comparison = self.comparison
        targets = labels.get("target", make_constant_labels(None, len(response_indices)))
        exposure_indices = self._expand_indices(self.find_candidates(targets.categories), targets)
        if (guides := labels.get("guide")) is not None:
            if len(comparison.guides):
                guide_indices = comparison.guides.get_indexer(guides.categories)
                candidate_indices = np.where(guide_indices >= 0, comparison.target_count + guide_indices, -1)
            else:  # Each guide is its own target.
                candidate_indices = comparison.targets.get_indexer(guides.categories)
            guide_exposures = self._expand_indices(candidate_indices, guides)
            exposure_indices = np.where(guides.codes >= 0, guide_exposures, exposure_indices)
            if targets.isna().any():
                labels = labels | {"target": self._fill_missing_targets(targets, guides)}
        pairs = RequestedPairs(labels, exposure_indices, response_indices)
        return self._expand_to_guides(pairs) if self.per_guide and len(comparison.guides) else pairs

    def find_candidates(self, requested_names: pd.Index) -> Ints:
        """Return the candidate index of each name, or -1.

        Precedence: a target, a guide, an alias, a combination in another order, another name of a target's gene.
        """
        targets = self.comparison.targets
        index_by_name = {name: len(targets) + index for index, name in enumerate(self.comparison.guides.tolist())}
        index_by_name |= {name: index for index, name in enumerate(targets.tolist())}
        indices = np.array([index_by_name.get(name, -1) for name in requested_names.tolist()], np.intp)
        for row in np.flatnonzero(indices < 0).tolist():
            name = requested_names[row]
            sorted_name = self.separator.join(sorted(name.split(self.separator)))
            indices[row] = index_by_name.get(self.comparison.label_aliases.get(name, sorted_name), -1)
        if len(unmatched := np.flatnonzero(indices < 0)):
            target_by_gene = pd.Series(np.arange(len(targets)), self.genes.find_indices(targets))
            target_by_gene = target_by_gene[(target_by_gene.index >= 0) & ~target_by_gene.index.duplicated(keep=False)]
            gene_indices = self.genes.find_indices(requested_names[unmatched])
            indices[unmatched] = target_by_gene.reindex(gene_indices, fill_value=-1)
        return indices

    def _expand_indices(self, category_indices: Ints, labels: pd.Categorical) -> IndexArray:
        """Return the index of each label. An unmatched category gets a negative id, and a missing label -1."""
        indices = category_indices.astype(np.int32)
        for code in np.flatnonzero(indices < 0).tolist():
            indices[code] = self._unmatched_ids.setdefault(labels.categories[code], -1 - len(self._unmatched_ids))
        return np.append(indices, np.int32(-1))[labels.codes]

    def _fill_missing_targets(self, targets: pd.Categorical, guides: pd.Categorical) -> pd.Categorical:
        """Give each row that names only a guide that guide's target, or else the guide's name."""
        target_guides = self.comparison.target_guides
        entry_guides = self.comparison.guides[target_guides.matrix.indices]
        target_by_guide = dict(zip(entry_guides, target_guides.names[target_guides.entry_columns], strict=True))
        guide_targets = [target_by_guide.get(guide, guide) for guide in guides.categories]
        lookup = names.to_text([*targets.categories, *guide_targets])
        guide_codes = len(targets.categories) + guides.codes.astype(np.intp)
        return lookup[np.where(targets.codes >= 0, targets.codes, guide_codes)]

    def _expand_to_guides(self, pairs: RequestedPairs) -> RequestedPairs:
        """Replace each row that names a target with guides by a row for each guide."""
        target_guides = self.comparison.target_guides
        first_guide = self.comparison.target_count
        is_target = (pairs.exposure_indices >= 0) & (pairs.exposure_indices < first_guide)
        guide_counts = np.where(is_target, target_guides.sizes[np.where(is_target, pairs.exposure_indices, 0)], 0)
        copy_counts = np.maximum(guide_counts, 1)
        rows = np.repeat(np.arange(len(pairs)), copy_counts)
        is_expanded = guide_counts[rows] > 0
        copy_numbers = np.arange(len(rows)) - (np.cumsum(copy_counts) - copy_counts)[rows]

        exposure_indices = pairs.exposure_indices[rows]
        entries = target_guides.matrix.indptr[exposure_indices[is_expanded]] + copy_numbers[is_expanded]
        exposure_indices[is_expanded] = first_guide + target_guides.matrix.indices[entries]
        expanded = replace(pairs[rows], exposure_indices=exposure_indices)

        given_guides = expanded.labels.get("guide", make_constant_labels(None, len(rows)))
        lookup = names.to_text([*self.comparison.guides, *given_guides.categories, ""])
        given_codes = len(self.comparison.guides) + given_guides.codes.astype(np.intp)
        unmatched_codes = np.where(given_guides.codes >= 0, given_codes, -1)
        codes = np.where(exposure_indices >= first_guide, exposure_indices - first_guide, unmatched_codes)
        return expanded.with_labels(guide=lookup[codes])
