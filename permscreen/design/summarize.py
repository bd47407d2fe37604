"""Computation of the design summary."""

from dataclasses import replace

import numpy as np
import pandas as pd

from permscreen.design.covariates import CovariateTerm
from permscreen.design.factors import count_levels
from permscreen.design.pairs.selection import ResponseSample, validate_pair_count
from permscreen.design.plan import PlannedPairs
from permscreen.design.shared import DesignSetup
from permscreen.design.subsets import SubsetDesign
from permscreen.design.summary import DesignSummary, SizeRange
from permscreen.screen.methods import resolve_settings


def summarize_design(
    setup: DesignSetup, designs: list[SubsetDesign], pairs: PlannedPairs, negative_controls: str | None
) -> DesignSummary:
    """Summarize the planned analyses. `negative_controls` is their kind, if the pairs are negative controls."""
    config = setup.config
    options = config.perturbations
    comparison = setup.shared.comparison
    sample_ids = setup.shared.sample_ids
    analyses = [design.subset.analysis for design in designs]
    largest = max(designs, key=lambda design: design.subset.analysis.sample_count)

    exposure_names = list(dict.fromkeys(exposure.name for analysis in analyses for exposure in analysis.exposures))
    sizes = pd.Series(comparison.candidates.sizes, comparison.candidates.names).groupby(level=0).first()[exposure_names]
    tests_guides = "guide" in pairs.labels
    has_control_cells = options is not None and options.compare_with == "control"
    learners = (resolve_settings(analysis, config).test.learner for analysis in analyses)
    return DesignSummary(
        cell_count=int(setup.is_included.sum()),
        excluded_counts=setup.excluded_counts,
        moi=None if options is None else options.moi,
        control_cell_count=int((comparison.cell_pools >= 0).sum()) if has_control_cells else None,
        unit=None if options is None or sample_ids is None else " and ".join(options.unit),
        sample_count=None if sample_ids is None else len(np.unique(sample_ids[setup.is_included])),
        analysis_count=len(designs),
        comparison=comparison.description,
        target_count=len(pairs.labels["target"].cat.categories) if tests_guides else len(sizes),
        guide_count=len(sizes) if tests_guides else None,
        cells_per_exposure=SizeRange(int(sizes.min()), int(sizes.median()), int(sizes.max())),
        family=config.test.family,
        learners=tuple(dict.fromkeys(learner.name for learner in learners if learner is not None)),
        covariate_types={term.name: _describe_term(term) for term in largest.terms},
        alternative_covariates=setup.alternative_covariates,
        strata=str(largest.strata),
        stratum_count=count_levels(largest.strata.levels),
        pairs_by_status=pairs.count_statuses(),
        negative_controls=negative_controls,
    )


def add_unlisted_pairs(summary: DesignSummary, pairs: PlannedPairs, sample: ResponseSample) -> DesignSummary:
    """Add the pairs of the omitted responses. In a screen, their statuses are those of any planned response."""
    # Positive controls can add pairs to a response, so the one with the fewest is the template.
    pair_counts = np.bincount(pairs.response_index[pairs.response_index >= 0])
    template = sample.planned_indices[pair_counts[sample.planned_indices].argmin()]
    template_counts = replace(pairs, status=pairs.status[pairs.response_index == template]).count_statuses()
    added_counts = {status: count * len(sample.omitted_indices) for status, count in template_counts.items()}
    counts = {status: count + added_counts.get(status, 0) for status, count in summary.pairs_by_status.items()}
    validate_pair_count(sum(counts.values()))
    return replace(summary, pairs_by_status=counts, unlisted_pair_count=sum(added_counts.values()))


def _describe_term(term: CovariateTerm) -> str:
    if term.exposure_names:
        return f"{len(term.exposure_names):,} columns"
    level_count = 0 if term.levels is None else len(pd.unique(term.levels))
    levels = f"{level_count:,} level{'s' * (level_count > 1)}"
    if term.values is None:
        return f"factor, {levels}"
    numbers = "number" if term.values.shape[1] == 1 else f"{term.values.shape[1]:,} numbers"
    return f"{numbers} in each of {levels}" if level_count else numbers
