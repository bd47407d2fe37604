"""Selection of the label and guide columns among the cell columns, by their content."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from permscreen.design import names
from permscreen.design.pairs.genes import GeneIndex
from permscreen.design.perturbations.column_roles import (
    MAX_EXAMINED_LABELS,
    find_parent_levels,
    get_target_labels,
    has_gene_names,
    has_gene_tokens,
    has_guide_name,
    is_flag,
    is_nested,
    make_ambiguity_error,
)
from permscreen.design.perturbations.controls import infer_controls
from permscreen.design.perturbations.labels import NON_TARGETING_PATTERN, VEHICLE_PATTERN, match_names
from permscreen.errors import InputError
from permscreen.io.tables import find_name, normalize_name

TARGET_COLUMNS = (*names.TARGET_COLUMNS, "gene", "gene_symbol", "gene_name")
LABEL_COLUMNS = (*TARGET_COLUMNS, "drug", "compound", "treatment", "condition")
MIN_LISTED_FRACTION = 0.5
MIN_DERIVED_FRACTION = 0.7
"""A column is derived from another if this fraction of its labels contains the other's label."""


@dataclass(frozen=True, eq=False)
class LabelCandidate:
    """A text column, with the evidence that it holds perturbation labels.

    Attributes
    ----------
    name : str
    values : Categorical, shape (cells,)
    target_count : int
        The number of labels that are not controls or placeholders, from a sample if there are many.
    has_control, has_non_targeting : bool
        Whether a label is any conventional control or vehicle, and whether one is specific to guides.
    names_genes, mentions_genes : bool
        Whether the labels are genes of the data, and whether they contain them.
    is_listed : bool
        Whether the labels are guides or targets that another input lists.
    """

    name: str
    values: pd.Categorical
    target_count: int
    has_control: bool
    has_non_targeting: bool
    names_genes: bool
    mentions_genes: bool
    is_listed: bool

    @property
    def has_target_name(self) -> bool:
        return find_name([self.name], TARGET_COLUMNS) is not None

    @property
    def has_label_name(self) -> bool:
        return find_name([self.name], LABEL_COLUMNS) is not None or has_guide_name(self.name)

    @property
    def is_genetic(self) -> bool:
        """Whether the content shows guides or their targets, and not any treatment with a control."""
        is_supported = self.has_control or self.has_target_name or has_guide_name(self.name)
        return (
            self.is_listed
            or (self.has_non_targeting and self.target_count > 1)
            or (self.mentions_genes and is_supported)
        )


def describe_text_columns(obs: pd.DataFrame, genes: GeneIndex, listed_names: pd.Index) -> list[LabelCandidate]:
    """Describe each text column that is not constant, a flag or an identifier of cells."""
    candidates = []
    for name, column in obs.items():
        if column.dtype.kind != "O" or column.nunique() == len(obs):
            continue
        values = names.to_labels(column)
        labels = values.categories
        if len(labels) < 2 or is_flag(labels):
            continue
        is_control = infer_controls(labels, genes) | match_names(VEHICLE_PATTERN, labels)
        targets = get_target_labels(labels[~is_control])
        names_genes = has_gene_names(labels, genes)
        candidate = LabelCandidate(
            name=str(name),
            values=values,
            target_count=len(targets),
            has_control=bool(is_control.any()),
            has_non_targeting=bool(match_names(NON_TARGETING_PATTERN, labels[is_control]).any()),
            names_genes=names_genes,
            mentions_genes=names_genes or has_gene_tokens(labels, genes),
            is_listed=len(targets) > 0 and float(targets.isin(listed_names).mean()) >= MIN_LISTED_FRACTION,
        )
        candidates.append(candidate)
    return candidates


def find_label_candidates(columns: Sequence[LabelCandidate]) -> list[LabelCandidate]:
    """Return the best supported label columns, without those that merely subdivide or summarize another.

    Several results are distinct readings of the data. Columns that group the cells identically count as one.
    """
    candidates = [
        column
        for column in columns
        if column.has_control or column.names_genes or column.is_listed or column.has_label_name
    ]
    candidates = [column for column in candidates if not any(_is_subdivision(column, other) for other in candidates)]
    candidates = [column for column in candidates if not any(_is_summary(column, other) for other in candidates)]
    if genetic := [column for column in candidates if column.is_genetic]:
        return _drop_equivalent_columns(genetic)
    supported = [column for column in candidates if column.has_control or column.names_genes]
    # An independent column named `target` or `guide` may be the label, with a control of an unknown name.
    supported += [
        column
        for column in candidates
        if (column.has_target_name or has_guide_name(column.name))
        and not any(
            is_nested(column.values, other.values) or is_nested(other.values, column.values) for other in supported
        )
    ]
    return _drop_equivalent_columns(supported or candidates)


def _drop_equivalent_columns(candidates: Sequence[LabelCandidate]) -> list[LabelCandidate]:
    distinct: list[LabelCandidate] = []
    for column in sorted(candidates, key=_get_preference):
        if not any(_is_equivalent(column, other) for other in distinct):
            distinct.append(column)
    return distinct


def _get_preference(column: LabelCandidate) -> tuple[bool, bool, int]:
    conventional_names = [normalize_name(name) for name in LABEL_COLUMNS + names.GUIDE_COLUMNS]
    name = normalize_name(column.name)
    name_rank = conventional_names.index(name) if name in conventional_names else len(conventional_names)
    return not column.has_control, not column.names_genes, name_rank


def _is_equivalent(first: LabelCandidate, second: LabelCandidate) -> bool:
    return is_nested(first.values, second.values) and is_nested(second.values, first.values)


def _is_refinement(fine: LabelCandidate, coarse: LabelCandidate) -> bool:
    """Return whether `fine` is nested in `coarse` and has more labels."""
    return len(fine.values.categories) > len(coarse.values.categories) and is_nested(fine.values, coarse.values)


def _find_suffixes(fine: LabelCandidate, coarse: LabelCandidate) -> list[str] | None:
    """Return what the labels of `fine` add to those of `coarse`, or None if they are not derived from them."""
    parents = find_parent_levels(fine.values, coarse.values)
    if parents is None:
        return None
    sample = parents.iloc[:: len(parents) // MAX_EXAMINED_LABELS + 1]
    labels = fine.values.categories[sample.index].str.casefold()
    parent_labels = coarse.values.categories[sample.to_numpy()].str.casefold()
    is_target = parent_labels.isin(get_target_labels(parent_labels))
    pairs = list(zip(labels[is_target], parent_labels[is_target], strict=True))
    suffixes = [label.replace(parent, "") for label, parent in pairs if parent in label]
    return suffixes if pairs and len(suffixes) >= MIN_DERIVED_FRACTION * len(pairs) else None


def _is_subdivision(column: LabelCandidate, parent: LabelCandidate) -> bool:
    """Return whether `column` splits the labels of `parent` into guides, samples, doses or the like."""
    if (column.has_control and not parent.has_control and not parent.has_label_name) or not _is_refinement(
        column, parent
    ):
        return False
    if column.names_genes and column.target_count > parent.target_count:
        return False
    if parent.names_genes or _find_suffixes(column, parent) is not None:
        return True
    if names.is_sample_column_name(column.name):
        return not column.mentions_genes
    is_guide_column = has_guide_name(column.name) and not column.mentions_genes
    return is_guide_column and parent.has_target_name and parent.target_count > 1


def _is_summary(column: LabelCandidate, child: LabelCandidate) -> bool:
    """Return whether `column` merges the labels of `child`, as `control` against `perturbed` does."""
    if not (child.has_control or child.mentions_genes or child.has_label_name) or not _is_refinement(child, column):
        return False
    if column.names_genes:
        return child.names_genes and child.target_count > column.target_count
    return column.target_count <= 1 or child.mentions_genes or (child.has_label_name and not column.has_label_name)


def make_label_error(source: str, columns: Sequence[LabelCandidate]) -> InputError:
    """Return the error that asks which of `columns` holds the labels."""
    examples = {column.name: column.values.categories for column in columns}
    return make_ambiguity_error(source, "perturbation labels", "perturbations.column", examples)


def find_guide_candidates(label: LabelCandidate, columns: Sequence[LabelCandidate]) -> list[LabelCandidate]:
    """Return the distinct columns that could hold the guide of each cell.

    A guide column is nested in the label column. It is listed in the guide table, is named as guides are, or numbers
    the labels, as `MYC_2` does. Samples, and classes such as `MYC KO`, are not guides.
    """
    nested = [column for column in columns if column is not label and is_nested(column.values, label.values)]
    named = [column for column in nested if has_guide_name(column.name)]
    candidates = [column for column in named if find_name([column.name], names.GUIDE_COLUMNS)] or named
    if not candidates and label.is_genetic:
        candidates = [
            column
            for column in nested
            if not names.is_sample_column_name(column.name)
            and not names.is_group_column_name(column.name)
            and _is_refinement(column, label)
            and (column.is_listed or _is_numbering(_find_suffixes(column, label)))
        ]
    return _drop_equivalent_columns(candidates)


def _is_numbering(suffixes: list[str] | None) -> bool:
    """Return whether the suffixes are guide numbers, such as `_1`, `g2` and `sg_3`."""
    if suffixes is None:
        return False
    is_number = pd.Index(suffixes, dtype=str).str.fullmatch(r"[\W_]*(?:sgrna|grna|guide|sg|g)?[\W_]*\d+[\W_]*")
    return bool(np.mean(is_number) >= MIN_DERIVED_FRACTION)
