"""Construction of a plan from a config and its data."""

from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path

import pandas as pd

from permscreen.config import Config
from permscreen.design.additional_tables import TableInputs, TablePlanner, append_table
from permscreen.design.assembly import assemble_subsets
from permscreen.design.cells import MAX_BY_LEVELS
from permscreen.design.contrasts import plan_contrasts
from permscreen.design.gene_sets import plan_gene_sets
from permscreen.design.guide_index import GuideIndex, build_guide_index
from permscreen.design.guide_variation import GuideVariation, apply_guide_variation, resolve_guide_variation
from permscreen.design.interactions import plan_interactions
from permscreen.design.multiple_testing import plan_multiple_testing, resolve_statistic
from permscreen.design.negative_controls import (
    RANDOM_GROUPS,
    NegativeControls,
    build_negative_controls,
    select_testable_pairs,
)
from permscreen.design.notes import (
    describe_resolution,
    describe_uninformative_samples,
    describe_unmatched_names,
    validate_any_testable,
)
from permscreen.design.pairs.genes import GeneIndex
from permscreen.design.pairs.requested import NameResolver, RequestedPairs
from permscreen.design.pairs.selection import find_target_genes, read_pairs, sample_responses
from permscreen.design.plan import Plan, Subset
from permscreen.design.screen_setup import set_up_screen
from permscreen.design.shared import DesignSetup
from permscreen.design.summarize import add_unlisted_pairs, summarize_design
from permscreen.design.table import set_up_table
from permscreen.io.dataset import Dataset

TABLE_PLANNERS: tuple[TablePlanner, ...] = (plan_contrasts, plan_interactions, plan_gene_sets)


def build_plan(
    config: Config,
    dataset: Dataset,
    negative_controls: bool = False,
    *,
    with_additional_tables: bool = True,
    max_pairs: int | None = None,
) -> Plan:
    """Plan the analyses of a screen or a table. Neither `config` nor `dataset` is modified.

    Parameters
    ----------
    negative_controls
        Replace each requested target by a pseudo-target with no effect, in otherwise identical analyses.
    with_additional_tables
        Whether the tables of `TABLE_PLANNERS` are planned, if the config requests them.
    max_pairs
        If a screen's targets x responses product is larger, list only the pairs of a sample of the responses. The
        summary still counts all pairs. Such a plan serves cost estimates and must not be run.

    Returns
    -------
    Plan
        Its `config` and `dataset` are the resolved ones, which all later stages must use.
    """
    setup = set_up_design(config, dataset)
    config = setup.config
    dataset = setup.columns.dataset
    notes = setup.columns.notes

    resolver = create_name_resolver(setup)
    sample = None
    if max_pairs is not None and config.perturbations is not None:
        level_count = min(prod(len(values.categories) for values in setup.by.values()), MAX_BY_LEVELS)
        sample = sample_responses(config.pairs, resolver, dataset, max_pairs // level_count)
    requested, pair_notes = read_pairs(config, resolver, setup.columns.dataset, setup.guide_table, sample)
    notes += pair_notes
    notes += describe_unmatched_names(requested)
    target_genes = {} if negative_controls else _map_target_genes(requested, resolver, setup.guide_table)
    is_low_moi = config.perturbations is not None and config.perturbations.moi == "low"
    guide_index = build_guide_index(setup.shared.comparison, is_low_moi=is_low_moi)
    real_setup = setup
    real_pairs = requested
    controls = None
    # If no pair is testable, the real pairs are planned, so that validate_any_testable reports the cause.
    if negative_controls and len(testable := select_testable_pairs(setup.shared.comparison, requested)):
        shared = setup.shared
        controls = build_negative_controls(shared.comparison, guide_index, testable, shared.sample_ids, config.seed)
        setup = replace(setup, shared=replace(shared, comparison=controls.comparison))
        requested = controls.pairs
        if controls.kind == RANDOM_GROUPS:
            notes.append("The negative controls are random groups, which cannot detect confounding.")

    designs, pairs = assemble_subsets(setup, requested, resolver.genes, notes)
    validate_any_testable(pairs, resolver, designs)
    notes += describe_uninformative_samples(designs)
    subsets = tuple(design.subset for design in designs)
    subsets, variation = _allow_for_guide_variation(real_setup, guide_index, controls, subsets)
    if variation is not None:
        notes += variation.format_notes()
    summary = summarize_design(setup, designs, pairs, None if controls is None else controls.kind)
    if sample is not None:
        summary = add_unlisted_pairs(summary, pairs, sample)
    notes += describe_resolution(designs, len(pairs) + summary.unlisted_pair_count, config)
    analyses = [subset.analysis for subset in subsets]
    config = resolve_statistic(config, analyses)
    plan = Plan(
        config=config,
        dataset=dataset,
        subsets=subsets,
        pairs=pairs,
        target_genes=target_genes,
        multiple_testing=plan_multiple_testing(config, analyses, pairs, target_genes),
        design=summary if controls is None else replace(summary, negative_control_sizes=controls.sizes),
        notes=tuple(dict.fromkeys([*dataset.notes, *notes])),
        input_paths=_list_input_paths(config),
        guide_variation=None if variation is None else variation.to_record(),
    )
    for plan_table in TABLE_PLANNERS if with_additional_tables else ():
        inputs = TableInputs(plan=plan, setup=real_setup, resolver=resolver, requested=real_pairs, controls=controls)
        if (table := plan_table(inputs)) is not None:
            plan = append_table(plan, table)
    return plan


def set_up_design(config: Config, dataset: Dataset) -> DesignSetup:
    """Resolve everything about a screen or a table that does not depend on the requested pairs."""
    if config.pairs.cis and config.pairs.cis.genes and dataset.is_assay_matrix:
        dataset = dataset.with_gene_symbols(config.pairs.cis.genes, is_required=False)
    return set_up_screen(config, dataset) if config.data.table is None else set_up_table(config, dataset)


def create_name_resolver(setup: DesignSetup) -> NameResolver:
    """Return the resolver of the target, guide and response names of `setup`."""
    options = setup.config.perturbations
    return NameResolver(
        setup.shared.comparison,
        GeneIndex(setup.columns.dataset),
        per_guide=options is not None and options.level == "guide",
        separator=None if options is None else options.separator,
    )


def _allow_for_guide_variation(
    setup: DesignSetup, guide_index: GuideIndex, controls: NegativeControls | None, subsets: tuple[Subset, ...]
) -> tuple[tuple[Subset, ...], GuideVariation | None]:
    """Return `subsets` with their guide variances set. `setup` and `guide_index` are those of the real targets."""
    options = setup.config.perturbations
    if options is None:
        return subsets, None
    variation = resolve_guide_variation(setup, guide_index)
    if controls is not None and controls.kind == RANDOM_GROUPS:  # They have no guides of their own.
        return subsets, variation
    apply_variation = partial(
        apply_guide_variation,
        index=guide_index if controls is None else controls.guide_index,
        variation=variation,
        compares_with_controls=options.compare_with == "control",
        holds_out=controls is not None,
    )
    return tuple(map(apply_variation, subsets)), variation


def _map_target_genes(
    requested: RequestedPairs, resolver: NameResolver, guide_table: pd.DataFrame | None
) -> dict[str, str]:
    responses = requested.labels["response"].categories
    labels_by_index = dict(zip(resolver.genes.find_indices(responses).tolist(), responses.tolist(), strict=True))
    gene_indices = find_target_genes(requested.labels["target"].categories, resolver, guide_table)
    return {str(target): labels_by_index[index] for target, index in gene_indices.items() if index in labels_by_index}


def _list_input_paths(config: Config) -> tuple[Path, ...]:
    pairs = config.pairs
    sources = [pairs.file, pairs.targets, pairs.genes, pairs.cis and pairs.cis.genes, config.positive_controls]
    sources.append(config.gene_sets)
    if (options := config.perturbations) is not None:
        sources.append(options.guide_table)
        sources += options.calls.values() if isinstance(options.calls, dict) else [options.calls]
    return tuple(dict.fromkeys(source for source in sources if isinstance(source, Path)))
