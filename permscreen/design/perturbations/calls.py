"""The guides and targets of each cell, from any source of calls."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from scipy import sparse

from permscreen.config.schema import PerturbationOptions
from permscreen.design import names
from permscreen.design.columns import ColumnResolver
from permscreen.design.factors import Mask
from permscreen.design.pairs.genes import GeneIndex
from permscreen.design.perturbations.guide_table import add_unlisted_guides, read_guide_table
from permscreen.design.perturbations.labels import (
    NON_TARGETING_PREFIX,
    find_control_joins,
    find_placeholders,
    is_control_name,
    split_labels,
)
from permscreen.design.perturbations.membership import MembershipMatrix, build_incidence_matrix
from permscreen.design.perturbations.sources import SourceLabels, read_call_matrix, read_label_column, read_source
from permscreen.errors import InputError, format_name_list
from permscreen.screen.analysis import Ints


@dataclass(frozen=True, eq=False)
class PerturbationCalls:
    """The perturbations of each cell.

    Attributes
    ----------
    targets : MembershipMatrix, shape (cells, targets)
        Includes the control labels.
    guides : MembershipMatrix, shape (cells, guides)
        Has no columns if only targets are known.
    target_guides : MembershipMatrix, shape (guides, targets)
    guide_table : DataFrame or None
        See `read_guide_table`.
    known_controls : Index
        The targets that the data marks as controls.
    source : SourceLabels
        The labels before they were split and mapped to targets.
    placeholder_labels : Index
        The labels that denote an unknown perturbation. They are neither targets nor guides.
    has_placeholder : ndarray of bool, shape (cells,)
    label_aliases : dict
        The target of each label that joins it to a control.
    targets_from_guide_table : bool
        Whether `targets` was derived from `guides`.
    """

    targets: MembershipMatrix
    guides: MembershipMatrix
    target_guides: MembershipMatrix
    guide_table: pd.DataFrame | None
    known_controls: pd.Index
    source: SourceLabels
    placeholder_labels: pd.Index
    has_placeholder: Mask
    label_aliases: dict[str, str] = field(default_factory=dict)
    targets_from_guide_table: bool = False
    notes: tuple[str, ...] = ()

    @property
    def is_measured(self) -> Mask:
        return self.source.is_measured

    def count_perturbations(self, target_mask: Mask) -> Ints:
        """Count each cell's targets in `target_mask`. The targets of a single guide count as one."""
        counts = self.targets.count_per_row(target_mask)
        targets_per_guide = self.target_guides.count_per_row(target_mask)
        if not self.targets_from_guide_table or (targets_per_guide <= 1).all():
            return counts
        max_per_guide = np.ones(len(counts), np.int64)
        np.maximum.at(max_per_guide, self.guides.matrix.indices, targets_per_guide[self.guides.entry_columns])
        return counts - (max_per_guide - 1)


def read_calls(options: PerturbationOptions, columns: ColumnResolver, genes: GeneIndex) -> PerturbationCalls:
    """Read the source that `options` names, split joined labels, remove placeholders, and map guides to targets."""
    dataset = columns.dataset
    source = read_source(options, columns)
    table = source.guide_table
    if options.guide_table is not None:
        called_guides = None if options.guide_column else source.labels.names
        table = read_guide_table(options.guide_table, dataset, options.guide_table_columns, called_guides)
    listed_guides = set() if table is None else set(table["guide"])

    labels = split_labels(source.labels, source.separator, listed_guides if options.calls else ())
    declared_names = listed_guides | set(options.control) | (set() if table is None else set(table["target"]))
    calls = _clean_labels(labels, source, table, declared_names, options, genes)
    if options.guide_column:
        guide_source = read_label_column(options.guide_column, "perturbations.guide_column", options.separator, columns)
        guides = split_labels(guide_source.labels, options.separator, ())
        guides = guides.select_columns(~find_placeholders(guides.names, options.placeholders, declared_names))
        return _attach_guides(replace(calls, notes=calls.notes + guide_source.notes), guides)

    if options.control_matrix:
        controls = read_call_matrix(
            dataset, options.control_matrix, options.control_names, "control_names", options.min_posterior
        )
        targets = calls.targets + controls.labels
        targets = targets.rename_columns(names.to_text(targets.names))
        calls = replace(
            calls,
            targets=targets,
            target_guides=MembershipMatrix.create_empty(targets.names),
            known_controls=calls.known_controls.union(controls.labels.names),
            notes=calls.notes + controls.notes,
        )
    if table is None:
        if options.guides or options.calls:
            note = "Each guide is its own target. `perturbations.guide_table` groups guides into targets."
            return replace(calls, notes=(*calls.notes, note))
        return calls
    label_names = calls.targets.names
    if not label_names.isin(table["guide"]).any() and label_names.isin(table["target"]).any():
        return calls  # The cells are labeled with targets, and the table only describes them.
    return _map_guides_to_targets(calls, table, options.guide_table or "`var`")


def _clean_labels(
    labels: MembershipMatrix,
    source: SourceLabels,
    table: pd.DataFrame | None,
    declared_names: set[str],
    options: PerturbationOptions,
    genes: GeneIndex,
) -> PerturbationCalls:
    """Remove placeholders and the control parts of joined labels, and return the other labels as targets."""
    notes = list(source.notes)
    is_placeholder = np.zeros(len(labels), bool)
    aliases = {}
    if not options.guides:
        is_placeholder = find_placeholders(labels.names, options.placeholders, declared_names)
    if options.column or options.calls:
        aliases = find_control_joins(labels.names, options.control, genes)
    if table is not None:
        listed_names = {*table["guide"], *table["target"]}
        aliases = {label: target for label, target in aliases.items() if label not in listed_names}

    placeholder_labels = labels.names[is_placeholder]
    has_placeholder = labels.count_per_row(is_placeholder) > 0
    if len(placeholder_labels):
        labels = labels.select_columns(~is_placeholder)
        notes.append(
            f"Labels that denote an unknown perturbation: {format_name_list(placeholder_labels, 8)}. "
            "Their cells are left out. `perturbations.placeholders` sets the list."
        )
    if aliases:
        labels = labels.rename_columns(names.to_text([aliases.get(name, name) for name in labels.names]))
        notes.append(f"Labels that join a control and a target count for the target: {format_name_list(aliases, 5)}.")
    return PerturbationCalls(
        targets=labels,
        guides=MembershipMatrix.create_empty([], len(has_placeholder)),
        target_guides=MembershipMatrix.create_empty(labels.names),
        guide_table=table,
        known_controls=pd.Index([] if table is None else table.loc[table["is_control"], "target"], dtype=str).unique(),
        source=source,
        placeholder_labels=placeholder_labels,
        has_placeholder=has_placeholder,
        label_aliases=aliases,
        notes=tuple(notes),
    )


def _map_guides_to_targets(calls: PerturbationCalls, table: pd.DataFrame, source: object) -> PerturbationCalls:
    """Treat the labels as guides. A target's cells are the union of its guides' cells."""
    labels = calls.targets
    matrix_controls = calls.known_controls.difference(pd.Index(table.loc[table["is_control"], "target"]))
    table, notes = add_unlisted_guides(table, labels.names, source)
    row_guides = names.to_text(table["guide"])
    row_targets = names.to_text(table["target"])
    guide_codes = row_guides.categories.get_indexer(labels.names)
    guides = labels.rename_columns(names.make_categorical(guide_codes, row_guides.categories))
    target_names = row_targets.categories
    incidence = build_incidence_matrix(row_guides.codes, row_targets.codes, (len(guides), len(target_names)))
    target_guides = MembershipMatrix(target_names, incidence)

    is_control_row = table["is_control"].to_numpy(bool) | table["guide"].isin(matrix_controls).to_numpy()
    control_codes = np.unique(row_targets.codes[is_control_row])
    mixed_targets = target_names[np.intersect1d(control_codes, row_targets.codes[~is_control_row])]
    conflicts = [name for name in mixed_targets if not (is_control_name(name) or NON_TARGETING_PREFIX.match(name))]
    if conflicts:
        raise InputError(
            f"The guide table gives {format_name_list(conflicts, 5)} both targeting and non-targeting guides. "
            "Give the non-targeting guides a target of their own."
        )
    return replace(
        calls,
        targets=guides.merge_columns(target_guides),
        guides=guides,
        target_guides=target_guides,
        guide_table=table,
        known_controls=target_names[control_codes],
        targets_from_guide_table=True,
        notes=(*calls.notes, *notes),
    )


def _attach_guides(calls: PerturbationCalls, guides: MembershipMatrix) -> PerturbationCalls:
    """Add guides from a separate column. A guide's targets are the labels that the most of its cells have."""
    targets = calls.targets
    guides = guides.filter_rows(targets.count_per_row() > 0)
    overlap = sparse.coo_array(guides.matrix.T.astype(np.int32) @ targets.matrix.astype(np.int32))
    max_overlap = np.zeros(len(guides), np.int32)
    np.maximum.at(max_overlap, overlap.row, overlap.data)
    is_maximum = overlap.data == max_overlap[overlap.row]
    incidence = build_incidence_matrix(overlap.row[is_maximum], overlap.col[is_maximum], (len(guides), len(targets)))
    return replace(calls, guides=guides, target_guides=MembershipMatrix(targets.names, incidence))
