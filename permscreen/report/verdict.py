"""The sentences of a calibration verdict, for the terminal, calibrate.json and the report."""

from collections.abc import Mapping
from typing import Any

from permscreen.report.descriptions import format_count
from permscreen.screen.calibration import MIN_PAIRS, CalibrationVerdict

MAX_SIZE_RATIO = 1.5
"""A larger ratio between the median sizes of the groups and of the targets is reported."""

FAILURE_ADVICE = (
    "Look for a variable that differs between control guides and is missing from `covariates` or `resampling.strata`, "
    "such as a batch, depth or cell state. If the small p-values belong to one guide, it may have a real effect: "
    "remove it from `perturbations.control`."
)
DISABLED_VARIATION_ADVICE = "`perturbations.guide_variation: auto` allows for differences between guides."
RANDOM_GROUP_LIMITATION = (
    "The groups were drawn at random, so they cannot detect confounding or differences between guides. "
    "That needs two or more labelled control guides, with cells as the unit."
)


def describe_verdict(verdict: CalibrationVerdict, record: Mapping[str, Any]) -> list[str]:
    """Return the headline of `verdict`, then its details. `record` is the rest of calibrate.json."""
    design = record["design"]
    has_random_groups = design["negative_controls"] == "random"
    sentences = [_format_headline(verdict, has_random_groups=has_random_groups)]
    sentences += [
        f"{rate.observed:.1%} have p ≤ {rate.level:g} (failure threshold: {rate.limit:.1%})." for rate in verdict.rates
    ]
    hits = f"{format_count(verdict.false_discoveries, 'false hit')} at {100 * record['config']['fdr']:g}% FDR"
    if verdict.false_discoveries:
        hits += f" ({'above' if verdict.has_excess_hits else 'within'} the range expected by chance)"
    sentences.append(hits + ".")

    variation = record.get("guide_variation") or {"sd": 0, "source": None}
    if has_random_groups:
        sentences.append(RANDOM_GROUP_LIMITATION)
    elif variation["sd"]:
        holdout = "" if variation["source"] == "given" else " Each group's SD was estimated without its own guides."
        sentences.append(f"The test allows for guide-to-guide variation with SD {variation['sd']:.2g}.{holdout}")
    for noun, medians in design["negative_control_sizes"].items():
        if max(medians.values()) > MAX_SIZE_RATIO * min(medians.values()):
            sentences.append(
                f"The controls do not allow a close match in the number of {noun}: its median is "
                f"{medians['groups']:,g} in the groups and {medians['targets']:,g} in the targets."
            )
    if verdict.outcome == "fail":
        sentences.append(FAILURE_ADVICE)
        if variation["source"] in ("disabled", "given"):
            sentences.append(DISABLED_VARIATION_ADVICE)
    return sentences


def add_table_verdicts(sentences: list[str], verdicts: Mapping[str, CalibrationVerdict]) -> list[str]:
    """Return `sentences` with one more for each additional table. A failure precedes them, as the headline."""
    for name, verdict in verdicts.items():
        details = [f"{rate.observed:.1%} have p ≤ {rate.level:g}" for rate in verdict.rates]
        details.append(format_count(verdict.false_discoveries, "false hit"))
        sentence = (
            f"{verdict.outcome.capitalize()} for the {name.replace('_', ' ')}, with "
            f"{format_count(verdict.pair_count, 'negative-control pair')}: {', '.join(details)}."
        )
        sentences = [sentence, *sentences] if verdict.outcome == "fail" else [*sentences, sentence]
    return sentences


def describe_target_verdict(targets: Mapping[str, Any]) -> str:
    """Return the sentence for `verdict.targets` of calibrate.json."""
    rate = targets["rates"][0]
    return (
        f"Target test ({targets['outcome']}): "
        f"{targets['false_discoveries']:,} of {format_count(targets['groups'], 'group')} significant "
        f"(limit: {targets['limit']:,}); {rate['observed']:.0%} have p ≤ {rate['level']:g}."
    )


def _format_headline(verdict: CalibrationVerdict, *, has_random_groups: bool) -> str:
    pairs = format_count(verdict.pair_count, "negative-control pair")
    if verdict.outcome == "fail":
        return f"Fail: the {pairs} have too many small p-values, so some hits of this analysis may be false."
    if verdict.outcome == "inconclusive":
        return f"Inconclusive: {pairs} could be tested, and a verdict needs {MIN_PAIRS}. Add responses."
    if has_random_groups:
        return f"Partial check: the {pairs} are calibrated, but confounding was not checked."
    return f"Pass: the {pairs} are calibrated."
