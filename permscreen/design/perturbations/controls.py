"""Identification of the control labels."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from permscreen.design import names
from permscreen.design.factors import Mask
from permscreen.design.pairs.genes import GeneIndex
from permscreen.design.perturbations.calls import PerturbationCalls
from permscreen.design.perturbations.labels import (
    CONTROL_PATTERN,
    NON_TARGETING_PATTERN,
    NON_TARGETING_PREFIX,
    VEHICLE_PATTERN,
    is_control_name,
    match_names,
    split_tokens,
)
from permscreen.errors import InputError, format_name_list, suggest_names
from permscreen.screen.analysis import Ints

CTRL_GENE_PATTERN = re.compile(r"(?:sg)?CTRL(?:[^A-Z].*)?")
"""CTRL is also the symbol of the human chymotrypsin-like gene."""
MAX_LISTED_CANDIDATES = 10


def infer_controls(labels: pd.Index, genes: GeneIndex) -> Mask:
    """Return a mask of the labels that are controls by convention.

    The first of these groups that is not empty is selected: conventional control names; other labels that start with
    `non-targeting` and name no target; the labels of one vehicle. Several vehicles are ambiguous, so none is selected.
    """
    is_control = match_names(CONTROL_PATTERN, labels)
    if is_control.sum() > 1:
        is_gene = np.zeros(len(labels), bool)
        is_gene[is_control] = genes.find_indices(labels[is_control]) >= 0
        if match_names(NON_TARGETING_PATTERN, labels[is_control]).any():
            is_gene |= match_names(CTRL_GENE_PATTERN, labels)
        if (is_control & ~is_gene).any():
            return is_control & ~is_gene
    if is_control.any():
        return is_control
    is_control = _has_non_targeting_prefix(labels) & ~_find_joined_targets(labels, genes)
    if is_control.any():
        return is_control
    vehicles = {match[1].casefold() for label in labels if (match := VEHICLE_PATTERN.fullmatch(label))}
    return match_names(VEHICLE_PATTERN, labels) & (len(vehicles) == 1)


def _has_non_targeting_prefix(labels: pd.Index) -> Mask:
    return np.array([NON_TARGETING_PREFIX.match(label) is not None for label in labels], bool)


def _find_joined_targets(labels: pd.Index, genes: GeneIndex) -> Mask:
    """Return a mask of labels such as `non-targeting_MYC`, whose suffix names another label or a gene."""
    is_joined = np.zeros(len(labels), bool)
    for index in np.flatnonzero(_has_non_targeting_prefix(labels)).tolist():
        if not is_control_name(labels[index]):
            tokens = split_tokens(NON_TARGETING_PREFIX.sub("", labels[index]))
            is_joined[index] = any(token in labels or token in genes for token in tokens if not is_control_name(token))
    return is_joined


def find_controls(
    calls: PerturbationCalls, patterns: Sequence[str], versus: Ints | None, genes: GeneIndex
) -> tuple[Mask, list[str]]:
    """Determine which targets are controls.

    Parameters
    ----------
    calls : PerturbationCalls
    patterns : sequence of str
        `perturbations.control`. A pattern selects a target by its label, or by matching all of its guides.
    versus : ndarray of int, shape (targets,), or None
        The control index of each target under `perturbations.versus`, or -1.
    genes : GeneIndex

    Returns
    -------
    is_control : ndarray of bool, shape (targets,)
    notes : list of str
    """
    labels = calls.targets.names
    is_control = np.array(labels.isin(calls.known_controls))
    for pattern in patterns:
        is_control |= _match_control_pattern(pattern, calls, genes)
    if versus is not None:
        is_control[versus[versus >= 0]] = True

    notes = []
    if not patterns and versus is None:
        is_inferred = infer_controls(labels, genes) & ~is_control
        if is_control.any():
            is_inferred &= ~match_names(VEHICLE_PATTERN, labels)
        if is_inferred.any():
            notes.append(f"Taken as controls, by their names: {format_name_list(labels[is_inferred], 5)}.")
        is_control |= is_inferred
    is_similar = (match_names(CONTROL_PATTERN, labels) | _has_non_targeting_prefix(labels)) & ~is_control
    if is_similar.any():
        notes.append(
            f"Named like controls, but tested as targets: {format_name_list(labels[is_similar], 5)}. "
            "`perturbations.control` takes a list or a glob."
        )
    return is_control, notes


def _match_control_pattern(pattern: str, calls: PerturbationCalls, genes: GeneIndex) -> Mask:
    labels = calls.targets.names
    unmatched_guides = calls.target_guides.filter_rows(~names.match_pattern(pattern, calls.guides.names))
    has_only_matching_guides = (unmatched_guides.sizes == 0) & (calls.target_guides.sizes > 0)
    is_match = names.match_pattern(pattern, labels) | has_only_matching_guides
    is_redundant = pattern in calls.label_aliases or (len(calls.known_controls) > 0 and is_control_name(pattern))
    if not is_match.any() and not is_redundant:
        cause = "It means a missing label: rename the controls. " if pattern.casefold() in names.MISSING_LABELS else ""
        raise InputError(f"perturbations.control: no label is {pattern!r}. {cause}{suggest_names(pattern, labels)}")
    return is_match if pattern in labels else is_match & ~_find_joined_targets(labels, genes)


def make_no_control_error(calls: PerturbationCalls, is_control: Mask) -> InputError:
    """Return the error for a comparison with control cells in a screen that has none."""
    labels = calls.targets.names
    alternative = "compare each target with all other cells by `perturbations.compare_with: rest`"
    if is_control.any():
        controls = format_name_list(labels[is_control], 5)
        if calls.targets.sizes[is_control].any():
            cause = f"all cells of {controls} also carry a target"
        else:
            cause = f"the guide calls give {controls} no cells"
        return InputError(f"No cell is a control: {cause}. Check the guide calls, or {alternative}.")
    order = np.lexsort((-calls.targets.sizes, ~match_names(VEHICLE_PATTERN, labels)))
    candidates = format_name_list(labels[order], MAX_LISTED_CANDIDATES)
    if len(calls.placeholder_labels):
        candidates += f"; also {format_name_list(calls.placeholder_labels, 5)}, now excluded as placeholders"
    return InputError(
        "No cell is a control: the labels do not identify one. Set `perturbations.control` to the control label, "
        f"or {alternative}. Candidates, by cell count: {candidates}."
    )
