"""The single path from the `perturbations` section to a comparison, for `init` and for every planned run."""

from dataclasses import dataclass

from permscreen.config.schema import PerturbationOptions
from permscreen.design.columns import ColumnResolver
from permscreen.design.factors import Mask
from permscreen.design.pairs.genes import GeneIndex
from permscreen.design.perturbations.calls import PerturbationCalls, read_calls
from permscreen.design.perturbations.comparison import Comparison, build_comparison, read_versus
from permscreen.design.perturbations.controls import find_controls
from permscreen.design.perturbations.moi import resolve_moi
from permscreen.design.perturbations.unused_keys import check_unused_keys


@dataclass(frozen=True, eq=False)
class ResolvedPerturbations:
    """The perturbations of a screen, with every automatic choice made.

    Attributes
    ----------
    options : PerturbationOptions
        With `moi` and `compare_with` set.
    calls : PerturbationCalls
    comparison : Comparison
    cell_filters : tuple of (str, ndarray of bool)
        Each reason to exclude cells, and the mask of the cells that it keeps.
    moi_reason : str
    notes : tuple of str
    """

    options: PerturbationOptions
    calls: PerturbationCalls
    comparison: Comparison
    cell_filters: tuple[tuple[str, Mask], ...]
    moi_reason: str
    notes: tuple[str, ...]


def resolve_perturbations(options: PerturbationOptions, columns: ColumnResolver) -> ResolvedPerturbations:
    """Read the calls, determine the controls and the MOI, and build the comparison.

    Raises
    ------
    InputError
        If the data does not determine a choice that `options` leaves open. The message names the key to set.
    """
    genes = GeneIndex(columns.dataset)
    calls = read_calls(options, columns, genes)
    versus = read_versus(calls.targets, options, columns)
    is_control, control_notes = find_controls(calls, options.control, versus, genes)
    moi, moi_reason = resolve_moi(options, calls, is_control, columns.dataset)
    notes = [*calls.notes, *control_notes, *check_unused_keys(options, moi, calls, is_control)]
    if not options.moi and not columns.dataset.moi and not (options.column and moi == "low"):
        notes.append(f"`perturbations.moi` is taken as {moi}. {moi_reason}")

    compare_with = options.compare_with or ("control" if moi == "low" or options.versus else "rest")
    options = options.model_copy(update={"moi": moi, "compare_with": compare_with})
    filters = [("not measured for guides", calls.is_measured), ("with a placeholder label", ~calls.has_placeholder)]
    if options.column or moi == "low":
        filters.append(("with no label", calls.targets.count_per_row() > 0))
    if moi == "low" and options.multiple == "drop":
        filters.append(("with several targets", calls.count_perturbations(~is_control) <= 1))
    comparison = build_comparison(calls, is_control, versus, options)
    return ResolvedPerturbations(options, calls, comparison, tuple(filters), moi_reason, tuple(notes))
