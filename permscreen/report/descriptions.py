"""English descriptions of a run's record, for the report and the terminal."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from permscreen.results.schema import ADDITIONAL_TABLES
from permscreen.screen.methods.registry import COMPARATOR_DESCRIPTIONS, get_method_spec

MAX_LIST_LENGTH = 30
DEFAULT_FIXED_PERMUTATIONS = 9999

STATUS_DESCRIPTIONS = {
    "too_few_counts": "too few non-zero counts",
    "no_information": "no variation within strata",
    "no_cells": "target has no cells",
    "too_few_cells": "target has too few cells",
    "unknown_target": "target not in the data",
    "unknown_response": "response not in the data",
    "ambiguous_response": "name matches several responses",
}
SIDE_DESCRIPTIONS = {
    "both": "Two-sided (equal-tailed)",
    "absolute": "Two-sided (on the absolute statistic)",
    "left": "Left-tailed",
    "right": "Right-tailed",
}
WEIGHT_DESCRIPTIONS = {
    "learned": ", with weights learned from the screen,",
    "prior": ", with prior weights from the table of pairs,",
}
ADDITIONAL_TABLE_DESCRIPTIONS = {
    "contrasts": "contrasts between conditions",
    "interactions": "interactions between targets",
    "gene_sets": "effects on gene sets",
}
GUIDE_SOURCE_DESCRIPTIONS = {
    "control_guides": "Estimated from {guides:,} control guides",
    "guides_of_each_target": "Estimated from {guides:,} guides, within targets",
    "targets": "Estimated from {guides:,} targets",
    "given": "Set in the config",
    "disabled": "Disabled in the config",
    "not_estimable": "No replicate guides to compare",
}


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_number(value: float, format_spec: str = "g") -> str:
    """Format `value` with a typographic minus sign."""
    return format(value, format_spec).replace("-", "−")


def format_value(value: object) -> str:
    """Format a JSON value, truncating lists to MAX_LIST_LENGTH items."""
    if isinstance(value, Mapping):
        value = [f"{key} ({format_value(item)})" for key, item in value.items()]
    if isinstance(value, list | tuple):
        suffix = f" and {len(value) - MAX_LIST_LENGTH:,} more" if len(value) > MAX_LIST_LENGTH else ""
        return ", ".join(map(format_value, value[:MAX_LIST_LENGTH])) + suffix if value else "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else str(value)


def format_data_name(record: Mapping[str, Any]) -> str:
    """Return the last two components of the input's path, or its number of lanes."""
    options = record["config"]["data"]
    source = options.get("table") or options.get("expression") or "AnnData"
    return format_count(len(source), "lane") if isinstance(source, Mapping) else "/".join(Path(source).parts[-2:])


def describe_untested_pairs(record: Mapping[str, Any]) -> list[str]:
    """Return one line for each status of untested pairs, most frequent first."""
    counts = [(count, status) for status, count in record["counts"]["status"].items() if status != "tested" and count]
    return [
        f"{format_count(count, 'pair')} not tested: "
        f"{STATUS_DESCRIPTIONS.get(status, status.replace('_', ' '))} ({status})"
        for count, status in sorted(counts, reverse=True)
    ]


def describe_guide_variation(variation: Mapping[str, Any]) -> tuple[str, str]:
    """Return the value and the source of `guide_variation` of a record."""
    source = variation["source"]
    zero_value = {"disabled": "Ignored", "not_estimable": "Unknown", "given": "SD 0"}.get(source, "Not detected")
    value = f"SD {variation['sd']:.2g}" if variation["sd"] else zero_value
    return value, GUIDE_SOURCE_DESCRIPTIONS[source].format_map(variation)


def describe_design(record: Mapping[str, Any]) -> dict[str, str]:
    """Return the rows of the design table, by title. Planned pair counts are omitted, since the run has final ones."""
    design = dict(record["design"])
    for key in ("pairs_by_status", *ADDITIONAL_TABLES):
        design.pop(key, None)
    types = design.pop("covariate_types", dict.fromkeys(design["covariates"], "number"))
    design["covariates"] = [term if kind == "number" else f"{term} ({kind})" for term, kind in types.items()]
    if "family" in design:
        design["family"] = _format_family(design["family"])
    for key in {"cells_per_target", "cells_per_guide"} & design.keys():
        template = "{min:,}" if design[key]["min"] == design[key]["max"] else "{min:,} to {max:,} (median {median:,})"
        design[key] = template.format_map(design[key])
    if "cells_left_out" in design:
        design["cells_left_out"] = [f"{count:,} {reason}" for reason, count in design["cells_left_out"].items()]
    if not record["config"]["perturbations"]:
        design = {key.replace("cells", "rows").replace("target", "exposure"): value for key, value in design.items()}
    return {
        key.replace("_", " ").capitalize().replace("Moi", "MOI"): format_value(value) for key, value in design.items()
    }


def describe_additional_table(record: Mapping[str, Any], name: str, effect_noun: str) -> str:
    """Return what the table `name` of ADDITIONAL_TABLES estimates, and its counts."""
    if name == "contrasts":
        contrast = record["config"]["contrast"]
        first, second = contrast["levels"]
        meaning = f"Each pair's {effect_noun} where {contrast['column']} is {first}, minus that where it is {second}."
    elif name == "interactions":
        meaning = f"The {effect_noun} of two targets together, minus the sum of their separate ones."
    else:
        meaning = "The effect on the score of each gene set, without the target's own gene."
    counts = record["counts"][name]
    return (
        f"{counts['significant']:,} significant of {counts['tested']:,} tested, at {100 * record['config']['fdr']:g}% "
        f"FDR within this table. {meaning}"
    )


def describe_methods(record: Mapping[str, Any], hit_count: int, *, has_improvement: bool) -> str:
    """Return a methods paragraph. `hit_count` excludes positive controls."""
    config = record["config"]
    design = record["design"]
    adjustment = f"adjusting for {format_value(design['covariates'])}" if design["covariates"] else "with no covariates"
    samples = format_count(design["cells"], "cell" if config["perturbations"] else "row")
    if "unit" in design:
        samples += f", aggregated into {format_count(design['samples'], 'sample')} by {design['unit']},"
    sentences = [
        f"We tested {format_count(record['counts']['tested'], 'target–response pair')} in {samples} with permscreen "
        f"{record['versions']['permscreen']}, using {_describe_test(config['test'])}, {adjustment}."
    ]
    if config["perturbations"]:
        sentences.append(f"Each perturbation was compared with {design['comparison']}.")
    if guide_sd := (record.get("guide_variation") or {}).get("sd"):
        sentences.append(f"Statistics and intervals were corrected for random guide effects with SD {guide_sd:.2g}.")
    sentences.append(_describe_p_values(config, design))
    scope = ", applied separately to each pair type," if len(record["thresholds"]) > 1 else ""
    exclusion = ", excluding positive controls" if hit_count < record["counts"]["significant"] else ""
    weighting = WEIGHT_DESCRIPTIONS.get(record.get("multiple_testing", {}).get("weights"), "")
    sentences.append(
        f"The Benjamini–Hochberg procedure{weighting} at a false discovery rate of {100 * config['fdr']:g}%{scope} "
        f"gave {format_count(hit_count, 'hit')}{exclusion}."
    )
    if targets := record["counts"].get("targets"):
        level = (config["perturbations"] or {}).get("level", "exposure")
        sentences.append(
            f"Each {level} was also tested over all its responses, by permutation of the weighted sum and the maximum "
            f"of its squared scores; {targets['significant']:,} of {format_count(targets['tested'], level)} were "
            "significant at the same false discovery rate."
        )
    sentences += [
        f"In a separate BH family, {counts['significant']:,} of {counts['tested']:,} {description} were significant."
        for name, description in ADDITIONAL_TABLE_DESCRIPTIONS.items()
        if (counts := record["counts"].get(name))
    ]
    if has_improvement:
        sentences.append("The improvement in fit was estimated, with 95% intervals, by the method of Hudson.")
    sentences.append(f"The random seed was {config['seed']}.")
    return " ".join(sentences)


def _format_family(name: str) -> str:
    return name.capitalize() if name in ("poisson", "gaussian") else name.replace("_", " ")


def _describe_test(test: Mapping[str, Any]) -> str:
    spec = get_method_spec(test["method"])
    if spec.has_likelihood:
        model = f"{_format_family(test['family'])} generalized linear model"
        link = f" with the {test['link']} link" if test.get("link") else ""
        centering = ", exposure centered within strata" if test.get("exposure_fit") == "strata" else ""
        return f"{spec.description} of a {model}{link} ({test['studentize']} studentization{centering})"
    learner = test.get("learner")
    learner_name = learner.get("name") if isinstance(learner, Mapping) else learner
    suffix = f" with the {str(learner_name).replace('_', ' ')} learner" if learner_name else ""
    return spec.description + suffix


def _describe_p_values(config: Mapping[str, Any], design: Mapping[str, Any]) -> str:
    spec = get_method_spec(config["test"]["method"])
    resampling = config["resampling"]
    side = SIDE_DESCRIPTIONS[spec.fixed_side or config["test"]["side"]]
    if resampling["method"] in COMPARATOR_DESCRIPTIONS:
        return f"{side} p-values were computed from {COMPARATOR_DESCRIPTIONS[resampling['method']]}."
    draws = spec.draw_description
    strata = "" if resampling["strata"] == "none" else f" (strata: {design['strata']})"
    if resampling["method"] == "fixed":
        limit = resampling["max_permutations"]
        draw_count = DEFAULT_FIXED_PERMUTATIONS if limit == "auto" else limit
        return f"{side} p-values were computed from {draw_count:,} {draws}{strata}."
    return (
        f"{side} p-values were computed from adaptive {draws}{strata}, which stop for a pair once "
        f"{resampling['losses']} draws are at least as extreme as its observed statistic (Ai and Niu). The p-values of "
        "hits were then refined by an estimate of the null tail, which does not change the set of hits."
    )
