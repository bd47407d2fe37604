"""Notes and errors about pairs and cells that cannot be tested."""

from collections import Counter
from itertools import pairwise
from math import ceil, comb, log10

import numpy as np

from permscreen.config import Config
from permscreen.design import names
from permscreen.design.pairs.requested import NameResolver, RequestedPairs
from permscreen.design.plan import PlannedPairs
from permscreen.design.subsets import SubsetDesign
from permscreen.errors import InputError, format_name_list
from permscreen.screen.analysis import Analysis, Exposure
from permscreen.screen.methods.registry import get_side
from permscreen.screen.status import Status

LOG_ROUNDING_MARGIN = 1e-9


def describe_resolution(designs: list[SubsetDesign], pair_count: int, config: Config) -> list[str]:
    """Return a note if pseudobulk samples have too few arrangements for a single pair to be a discovery."""
    log_counts = [
        _count_log10_arrangements(design.subset.analysis, exposure)
        for design in designs
        if design.subset.unit is not None
        for exposure, status in zip(design.subset.analysis.exposures, design.statuses, strict=True)
        if exposure.dose is None and status == Status.TESTED
    ]
    side_count = 2 if get_side(config) == "both" else 1
    if not log_counts or np.median(log_counts) >= np.log10(side_count * pair_count / config.fdr):
        return []
    if max(log_counts) <= np.log10(side_count / config.fdr) + LOG_ROUNDING_MARGIN:
        max_count = round(10 ** max(log_counts))
        return [
            f"No discovery is possible: a target's samples can be arranged in at most {max_count:,} ways, so no "
            f"p-value can fall below {min(side_count / max_count, 1):.2g}, and `fdr` is {config.fdr:g}. Effects are "
            "still estimated. Testing needs more samples."
        ]
    median_count = round(10 ** np.quantile(log_counts, 0.5, method="higher"))
    min_p_value = min(side_count / median_count, 1)
    required_count = ceil(pair_count * min_p_value / config.fdr)
    consequence = "It can have no hit"
    if required_count <= pair_count:
        consequence = f"It has hits only if at least {required_count:,} of the {pair_count:,} pairs are hits"
    return [
        f"A typical target's samples can be arranged in only {median_count:,} ways, so its p-values cannot fall below "
        f"{min_p_value:.2g}. {consequence}. More samples would help."
    ]


def _count_log10_arrangements(analysis: Analysis, exposure: Exposure) -> float:
    samples = analysis.get_pair_samples(exposure)
    bounds = pairwise(samples.bounds.tolist())
    return sum(log10(comb(stop - start, int(samples.x[start:stop].sum()))) for start, stop in bounds)


def describe_uninformative_samples(designs: list[SubsetDesign]) -> list[str]:
    """Return a note that counts the treated samples in strata with no comparison sample."""
    counts: Counter[str] = Counter()
    for subset in (design.subset for design in designs):
        for exposure, informative_count in zip(subset.analysis.exposures, subset.treated_counts, strict=True):
            if exposure.dose is None:
                counts[exposure.name] += len(exposure.treated) - informative_count
    entries = [f"{name} ({count:,})" for name, count in counts.most_common() if count]
    if not entries:
        return []
    return [
        f"Treated cells or samples in a stratum ({designs[0].strata}) with no comparison add nothing to their tests: "
        f"{format_name_list(entries, 5)}."
    ]


def describe_unmatched_names(requested: RequestedPairs) -> list[str]:
    """Return notes that list the requested targets, guides and responses that are absent or ambiguous."""
    without_response = requested[requested.response_indices < 0]
    without_exposure = requested[requested.exposure_indices < 0]
    responses = without_response.labels["response"]
    exposures = without_exposure.labels["target"]
    if "guide" in requested.labels:
        guides = without_exposure.labels["guide"]
        exposures = names.to_text(np.where(guides.isna(), exposures, guides))
    is_ambiguous = without_response.is_ambiguous()
    unmatched = {
        "Targets or guides that the data lacks": exposures,
        "Responses that the data lacks": responses[~is_ambiguous],
        "Names that fit more than one gene, and need an id": responses[is_ambiguous],
    }
    return [f"{title}: {format_name_list(labels.unique(), 5)}." for title, labels in unmatched.items() if len(labels)]


def validate_any_testable(pairs: PlannedPairs, resolver: NameResolver, designs: list[SubsetDesign]) -> None:
    """Raise an InputError with the causes and their fixes if no pair can be tested."""
    counts = pairs.count_statuses()
    if counts.pop("to_test"):
        return
    targets = format_name_list(pairs.labels["target"].cat.categories[:3])
    responses = format_name_list(pairs.labels["response"].cat.categories[:3])
    known_targets = format_name_list(resolver.comparison.targets[:3])
    strata = designs[0].strata if designs else ""
    fixes = {
        "unknown_target": f"The pairs name {targets}, and the data {known_targets}.",
        "unknown_response": f"The pairs name {responses}, and the data {format_name_list(resolver.genes.ids[:3])}.",
        "too_few_cells": "Lower `min_cells`.",
        "no_information": f"No stratum ({strata}) holds both treated and comparison cells: "
        "check that no covariate or `by` column stands for the treatment itself. If one names the wells or samples "
        "that were treated, give it as `perturbations.unit`.",
    }
    causes = ", ".join(f"{count:,} {status}" for status, count in counts.items()) or "none is left"
    applicable_fixes = [fixes[status] for status in counts if status in fixes]
    raise InputError(" ".join([f"No pair can be tested: {causes}.", *applicable_fixes]))
