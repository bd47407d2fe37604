"""Detection of keys in `perturbations` that have no effect on the given data."""

from collections.abc import Iterator

from permscreen.config.assignment import KEYS_BY_METHOD, AssignmentOptions
from permscreen.config.schema import PerturbationOptions
from permscreen.design.factors import Mask
from permscreen.design.perturbations.calls import PerturbationCalls
from permscreen.design.perturbations.moi import has_exclusive_labels
from permscreen.errors import InputError


def check_unused_keys(options: PerturbationOptions, moi: str, calls: PerturbationCalls, is_control: Mask) -> list[str]:
    """Return a note for each key that is set and has no effect.

    Raises
    ------
    InputError
        If such a key requests tests that the results would lack.
    """
    if moi == "high" and options.multiple == "combine":
        raise InputError(
            "`perturbations.multiple: combine` has no effect at high MOI, where a cell counts for each of its targets. "
            "Remove it, or set `perturbations.moi: low` to test the combinations."
        )
    if options.level == "guide" and options.column and not len(calls.guides):
        raise InputError("perturbations.level: guide needs the cells' guides. Set `guide_column` or `guide_table`.")
    unused_keys = _iter_unused_keys(options, moi, calls, is_control)
    notes = [f"`perturbations.{key}` has no effect: {cause}." for key, cause in unused_keys]
    is_default_high_moi = options.moi == "high" and options.compare_with is None
    if is_default_high_moi and has_exclusive_labels(calls) and calls.count_perturbations(~is_control).max() <= 1:
        notes.append(
            "`perturbations.moi: high` compares each target with the cells of the other targets, although no cell "
            "has several. To compare with control cells, set `moi: low` and `control`."
        )
    return notes


def _iter_unused_keys(
    options: PerturbationOptions, moi: str, calls: PerturbationCalls, is_control: Mask
) -> Iterator[tuple[str, str]]:
    explicit_keys = options.model_fields_set
    if moi == "high" and options.multiple == "drop" and "multiple" in explicit_keys:
        yield "multiple", "at high MOI, a cell counts for each of its targets"
    if moi == "low" and options.multiple != "drop" and not (calls.count_perturbations(~is_control) > 1).any():
        hint = "; `separator` splits labels such as A+B" if options.column and not options.separator else ""
        yield "multiple", f"no cell has several targets{hint}"

    source_names = calls.source.labels.names
    if options.separator and options.multiple != "combine":
        if not (options.column or options.calls):
            yield "separator", "the column names of a matrix are not split"
        elif not options.guide_column and not source_names.str.contains(options.separator, regex=False).any():
            yield "separator", f"no label contains {options.separator!r}"
    if options.placeholders and calls.placeholder_labels.empty:
        yield "placeholders", "`column`, `calls` or `matrix` has no such label"
    if options.level == "guide" and not len(calls.guides):
        yield "level", "without a guide table, each guide or matrix column is already tested by itself"
    if "min_posterior" in explicit_keys and not calls.source.is_posterior:
        yield "min_posterior", "the calls are not a matrix of probabilities"
    for table_key, columns in (("calls", options.calls_columns), ("guide_table", options.guide_table_columns)):
        if (columns.guide or columns.target) and getattr(options, table_key) is None:
            yield f"{table_key}_columns", f"`{table_key}` is not set"
    if options.calls_columns.target and options.guide_table is not None:
        yield "calls_columns.target", "`guide_table` gives the targets"
    if options.guide_column and options.guide_column == options.column:
        yield "guide_column", "it is the same as `column`"
    if options.assignment is not None:
        yield from _iter_unused_assignment_keys(options.assignment)


def _iter_unused_assignment_keys(options: AssignmentOptions) -> Iterator[tuple[str, str]]:
    for key in sorted(options.model_fields_set - {"method", *KEYS_BY_METHOD[options.method]}):
        yield f"assignment.{key}", f"`method: {options.method}` does not use it"
