"""Inference of the multiplicity of infection (MOI) from the perturbations per cell."""

from typing import Literal, NamedTuple

import numpy as np

from permscreen.config.schema import PerturbationOptions
from permscreen.design.factors import Mask
from permscreen.design.perturbations.calls import PerturbationCalls
from permscreen.errors import InputError
from permscreen.io.dataset import Dataset
from permscreen.io.names import GUIDE_COUNT_COLUMNS
from permscreen.io.tables import find_column

MAX_EXCLUSIVE_RATIO = 0.75
"""Labels are exclusive if they co-occur at most this often, relative to independent assignment."""
MIN_EXCLUSIVE_Z_SCORE = 3.0
MIN_DUAL_FRACTION = 0.8
"""If this fraction of the treated cells has exactly two targets, the library may consist of dual constructs."""


class MoiChoice(NamedTuple):
    moi: Literal["low", "high"]
    reason: str


def resolve_moi(
    options: PerturbationOptions, calls: PerturbationCalls, is_control: Mask, dataset: Dataset
) -> MoiChoice:
    """Return the MOI that the config or the file states, or else the one that the calls show.

    High MOI compares each target with all other cells, which is valid only if cells receive targets independently.
    Exclusive labels therefore give low MOI, whether or not a control is known.

    Raises
    ------
    InputError
        If the calls fit both a library of dual constructs and high MOI.
    """
    if options.moi:
        return MoiChoice(options.moi, "The config states it.")
    if dataset.moi:
        return MoiChoice("low" if dataset.moi == "low" else "high", "The file states it.")
    if options.versus or (options.column and "multiple" in options.model_fields_set):
        return MoiChoice("low", "`versus` and `multiple` apply to low MOI.")
    if options.matrix and options.compare_with == "rest":
        return MoiChoice("high", "`compare_with: rest` with a matrix includes cells that have no perturbation.")

    target_counts = calls.count_perturbations(~is_control)
    has_control_cells = bool(((calls.targets.count_per_row() > 0) & (target_counts == 0)).any())
    if np.count_nonzero(target_counts > 1) > np.count_nonzero(target_counts == 1):
        is_dual = np.count_nonzero(target_counts == 2) >= MIN_DUAL_FRACTION * np.count_nonzero(target_counts)
        if is_dual and options.column:
            return MoiChoice("low", "Most labels name a pair of targets.")
        if is_dual and has_control_cells:
            raise InputError(
                "Most treated cells have exactly two targets, which fits two designs. For constructs with two guides, "
                "set `perturbations.moi: low`, with a `guide_table` that gives both guides one target or with "
                "`multiple: combine`. For guides that were delivered independently, set `perturbations.moi: high`."
            )
        return MoiChoice("high", "Most treated cells have several targets.")
    if options.column:
        return MoiChoice("low", "Cells have one label each.")

    count_column = find_column(dataset.obs.select_dtypes("number"), GUIDE_COUNT_COLUMNS)
    if count_column and np.median(calls.targets.count_per_row()) == 0 and dataset.obs[count_column].median() > 1:
        return MoiChoice("high", f"By {count_column!r}, cells carry many guides that the file omits.")
    if has_exclusive_labels(calls):
        return MoiChoice("low", "Cells have at most one target more often than independent delivery would give.")
    if is_control.any() and (options.control or not options.matrix):
        return MoiChoice("low", "Most treated cells have one target.")
    return MoiChoice("high", "Targets occur together as often as independent delivery would give.")


def has_exclusive_labels(calls: PerturbationCalls) -> bool:
    """Return whether pairs of labels share significantly fewer cells than independent labels would."""
    label_counts = calls.count_perturbations(np.ones(len(calls.targets), bool))[calls.is_measured]
    frequencies = calls.targets.sizes / max(len(label_counts), 1)
    observed = float(np.sum(label_counts * (label_counts - 1))) / 2
    expected = len(label_counts) * (frequencies.sum() ** 2 - np.sum(frequencies**2)) / 2
    threshold = min(MAX_EXCLUSIVE_RATIO * expected, expected - MIN_EXCLUSIVE_Z_SCORE * np.sqrt(max(expected, 0)))
    return bool(observed < threshold)
