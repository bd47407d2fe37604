"""What a command prints when it has finished."""

import logging
from math import isnan
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    import pandas as pd

    from permscreen.pipeline.publishing import CommandResult
    from permscreen.results.records import Record

TOP_HIT_COUNT = 8
NUMBER_FORMATS = {"log2_fold_change": "+#.3g", "effect": "+#.3g", "p_value": ".1e", "q_value": ".1e"}


def is_quiet() -> bool:
    return not logging.getLogger("permscreen").isEnabledFor(logging.INFO)


def print_lines(*lines: str) -> None:
    """Print unless `--quiet`. Control characters in users' names are escaped, and never reach the terminal."""
    if not is_quiet():
        for line in lines:
            click.echo("".join(character if character.isprintable() else repr(character)[1:-1] for character in line))


def print_files(directory: Path, record: Record) -> None:
    """Print the tables and the record that a command published."""
    table_names = [f"{name}.{record['config']['format']}" for name in record["row_counts"]]
    print_lines("", f"Files in {directory}: {', '.join([*table_names, f'{record["command"]}.json'])}")


def print_summary(directory: Path, result: CommandResult) -> None:
    """Print the counts of a run, its strongest hits and its files. Positive controls are counted separately."""
    from permscreen.report.descriptions import describe_untested_pairs, format_count
    from permscreen.results.schema import ADDITIONAL_TABLES

    record = result.record
    counts = record["counts"]
    controls = counts.get("positive_controls", {"tested": 0, "significant": 0})
    hit_text = format_count(counts["significant"] - controls["significant"], "hit")
    pair_text = format_count(counts["pairs"], "pair")
    fdr_text = f"at {100 * record['config']['fdr']:g}% FDR"
    print_lines("")
    if targets := counts.get("targets"):
        target_text = format_count(targets["tested"], "target")
        print_lines(f"Targets with an overall effect: {targets['significant']:,} of {target_text} tested, {fdr_text}.")
    print_lines(f"Tested {counts['tested']:,} of {pair_text}: {hit_text} {fdr_text}.")
    if controls["tested"]:
        control_text = f"{controls['significant']:,} of {controls['tested']:,} significant"
        print_lines(f"  Positive controls, not counted as hits: {control_text}.")
    print_lines(*(f"  {line}" for line in describe_untested_pairs(record)))
    if "multiple_testing" in record:
        print_lines(f"  {record['multiple_testing']['reason']}")
    for name in filter(counts.__contains__, ADDITIONAL_TABLES):
        table_counts = counts[name]
        print_lines(
            f"{name.replace('_', ' ').capitalize()}: tested {table_counts['tested']:,} of "
            f"{format_count(table_counts['pairs'], 'pair')}, {table_counts['significant']:,} significant.",
            *(f"  {line}" for line in describe_untested_pairs({"counts": table_counts})),
        )

    hits = result.tables["hits"]
    if controls["significant"]:
        hits = hits[hits["pair_type"] != "positive_control"]
    if len(hits):
        print_lines("", "Top hits:", *_format_hits(hits.head(TOP_HIT_COUNT), record["config"]["by"]))
    print_files(directory, record)
    if record["config"]["report"]:
        print_lines(f"Report: {directory / 'report.html'}")


def _format_hits(hits: pd.DataFrame, by_columns: list[str]) -> list[str]:
    """Return the lines of an aligned table, header first."""
    from permscreen.results.columns import get_label_name

    label_names = [name for name in ("target", "guide", *map(get_label_name, by_columns)) if name in hits]
    targets = [" · ".join(row.dropna().astype(str)) for _, row in hits[label_names].iterrows()]
    responses = hits["response"].astype(object)
    if "response_name" in hits:
        symbols = hits["response_name"].astype(object).fillna("")
        responses = symbols.where(symbols != "", responses)
    columns = [_align_cells(["target", *targets], "<"), _align_cells(["response", *responses], "<")]
    for name, number_format in NUMBER_FORMATS.items():
        if name in hits:
            cells = ["" if isnan(value) else format(value, number_format).rstrip(".") for value in hits[name]]
            columns.append(_align_cells([name, *cells], ">"))
    return ["  " + "  ".join(row) for row in zip(*columns, strict=True)]


def _align_cells(cells: list[str], alignment: str) -> list[str]:
    width = max(map(len, cells))
    return [f"{cell:{alignment}{width}}" for cell in cells]
