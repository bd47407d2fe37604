"""`gene_sets`: each target of the main pairs against the score of each set in a GMT file."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from permscreen.design import names
from permscreen.design.additional_tables import TableDesign, TableInputs
from permscreen.design.guide_index import GuideIndex, build_guide_index
from permscreen.design.guide_selection import TARGETS, select_guides
from permscreen.design.guide_variation import (
    DISABLED,
    GIVEN,
    GuideVariation,
    apply_guide_variation,
    compute_guide_fractions,
)
from permscreen.design.negative_controls import RANDOM_GROUPS
from permscreen.design.pairs.genes import AMBIGUOUS, GeneIndex
from permscreen.design.pairs.requested import IndexArray
from permscreen.design.pairs.selection import find_target_genes, validate_pair_count
from permscreen.design.plan import Plan, PlannedPairs, SetResponse, SetScoring, Subset
from permscreen.errors import InputError, format_name_list
from permscreen.io.gene_sets import FORMAT_HINT, GeneSet, read_gene_sets
from permscreen.screen.analysis import Ints
from permscreen.screen.effects import is_fold_change
from permscreen.screen.set_scores import GuideSamples
from permscreen.screen.status import Status

SLICE_PAIRS = 2**22
MIN_CONTROL_GUIDES = 30
"""Each set has its own estimate of guide variation. With fewer controls, it also uses the guides of targets."""


def plan_gene_sets(inputs: TableInputs) -> TableDesign | None:
    """Return the table `gene_sets`. Sets use all their genes in the data, whichever the main pairs request."""
    plan = inputs.plan
    path = plan.config.gene_sets
    if path is None:
        return None
    genes_by_set, notes = _resolve_sets(path, inputs.resolver.genes)
    rows = _find_target_rows(plan)
    validate_pair_count(len(plan.pairs) + len(rows) * len(genes_by_set))
    label_columns = [name for name in ("target", "guide", *plan.config.by) if name in plan.pairs.labels]
    target_labels = plan.pairs.labels[label_columns].iloc[rows]
    own_genes = _find_own_genes(target_labels["target"], inputs)
    responses, response_index = _list_responses(genes_by_set, own_genes)

    gene_counts = np.array([len(response.genes) - len(response.excluded_genes) for response in responses])
    response_statuses = np.where(gene_counts > 0, Status.TESTED, Status.NO_INFORMATION).astype(np.uint8)
    response_statuses[[not len(response.genes) for response in responses]] = Status.UNKNOWN_RESPONSE
    set_count = len(genes_by_set)
    target_status = plan.pairs.status[rows].repeat(set_count)
    status = response_statuses[response_index]
    sources, subset_index = np.unique(plan.pairs.subset_index[rows], return_inverse=True)

    labels = {name: column.array.repeat(set_count) for name, column in target_labels.items()}
    labels = {
        "target": labels.pop("target"),
        "response": names.make_categorical(
            np.tile(np.arange(set_count, dtype=np.int32), len(rows)), list(genes_by_set)
        ),
        **labels,
        "n_set_genes": names.to_text(gene_counts)[response_index],
    }
    pairs = PlannedPairs(
        labels=pd.DataFrame(labels, copy=False),
        subset_index=(len(plan.subsets) + subset_index).astype(np.int32).repeat(set_count),
        exposure_index=plan.pairs.exposure_index[rows].repeat(set_count),
        response_index=len(plan.dataset.var) + response_index,
        status=np.where(status == Status.TESTED, target_status, status),
        fdr_group=np.zeros(len(status), np.int32),
    )
    subsets = _build_score_subsets(inputs, sources, responses)
    return TableDesign(name="gene_sets", pairs=pairs, subsets=subsets, notes=tuple(notes))


def _resolve_sets(path: Path, genes: GeneIndex) -> tuple[dict[str, Ints], list[str]]:
    """Return the sorted response indices of each set, and notes on the names that match no single response."""
    file_sets = read_gene_sets(path)
    _validate_descriptions(path, file_sets, genes)
    gene_sets = {name: gene_set.genes for name, gene_set in file_sets.items()}
    gene_names = pd.Index(dict.fromkeys(name for members in gene_sets.values() for name in members), dtype=str)
    indices = genes.find_indices(gene_names)
    if (indices < 0).all():
        raise InputError(
            f"gene_sets: {path} has none of the data's genes. It has {format_name_list(gene_names[:3])}, and the data "
            f"{format_name_list(genes.ids[:3])}. Check the species. If the data has only ids, set `data.gene_symbols`."
        )
    index_by_name = dict(zip(gene_names.tolist(), indices.tolist(), strict=True))
    genes_by_set: dict[str, Ints] = {
        name: np.array(sorted({index for member in members if (index := index_by_name[member]) >= 0}), np.intp)
        for name, members in gene_sets.items()
    }
    notes = [f"The data has {np.count_nonzero(indices >= 0):,} of the {len(indices):,} genes in {path.name}."]
    unmatched = {
        "Genes of the sets that the data lacks": gene_names[(indices < 0) & (indices != AMBIGUOUS)],
        "Names in the sets that fit more than one gene, and are left out": gene_names[indices == AMBIGUOUS],
        "Sets with no gene in the data": [name for name, members in genes_by_set.items() if not len(members)],
    }
    notes += [f"{title}: {format_name_list(labels, 5)}." for title, labels in unmatched.items() if len(labels)]
    return genes_by_set, notes


def _validate_descriptions(path: Path, gene_sets: dict[str, GeneSet], genes: GeneIndex) -> None:
    """Raise InputError if the descriptions are omitted, so that the first gene of each set would be lost."""
    lost_genes = [
        description
        for name, (description, members) in gene_sets.items()
        if description in genes and description not in members and description not in name
    ]
    member_count = sum(bool(members) and members[0] in genes for _, members in gene_sets.values())
    if 2 * len(set(lost_genes)) > member_count:
        raise InputError(
            f"gene_sets: the second field of {path} holds genes, such as {lost_genes[0]!r}. {FORMAT_HINT} "
            "Insert a description, such as `na`."
        )


def _find_target_rows(plan: Plan) -> Ints:
    """Return the first main pair of each exposure of each subset. Its status is that of the exposure."""
    pairs = plan.pairs
    pair_count = pairs.main_rows.stop
    first_rows = np.full(plan.multiple_testing.first_targets[-1], pair_count)
    for start in range(0, pair_count, SLICE_PAIRS):
        rows = slice(start, min(start + SLICE_PAIRS, pair_count))
        indices = start + np.flatnonzero((pairs.exposure_index[rows] >= 0) & (pairs.response_index[rows] >= 0))
        np.minimum.at(first_rows, plan.multiple_testing.get_targets(pairs, indices), indices)
    return np.sort(first_rows[first_rows < pair_count])


def _find_own_genes(targets: pd.Series, inputs: TableInputs) -> list[frozenset[int]]:
    """Return the genes that each of `targets` is named after. A combination has those of its parts."""
    if inputs.controls is not None:
        return [frozenset()] * len(targets)
    parts = {name: [name, *name.split(inputs.resolver.separator)] for name in targets.astype(str).unique()}
    all_parts = pd.Index(dict.fromkeys(part for each in parts.values() for part in each), dtype=str)
    gene_by_part = find_target_genes(all_parts, inputs.resolver, inputs.setup.guide_table).to_dict()
    return [frozenset(gene_by_part[part] for part in parts[name] if part in gene_by_part) for name in targets]


def _list_responses(
    genes_by_set: dict[str, Ints], own_genes: list[frozenset[int]]
) -> tuple[tuple[SetResponse, ...], IndexArray]:
    """Return the distinct scores, set by set, and the score of each (target, set), flattened by target."""
    targets_by_gene = defaultdict(list)
    for target, genes in enumerate(own_genes):
        for gene in genes:
            targets_by_gene[gene].append(target)
    responses: list[SetResponse] = []
    response_index = np.empty((len(own_genes), len(genes_by_set)), np.int32)
    for set_index, (name, members) in enumerate(genes_by_set.items()):
        member_set = frozenset(members.tolist())
        first_response = len(responses)
        response_index[:, set_index] = first_response
        variants = {frozenset[int](): 0}
        for target in sorted({target for gene in member_set for target in targets_by_gene.get(gene, ())}):
            response_index[target, set_index] += variants.setdefault(own_genes[target] & member_set, len(variants))
        responses += [SetResponse(name, members, tuple(sorted(excluded))) for excluded in variants]
    return tuple(responses), response_index.ravel()


def _build_score_subsets(inputs: TableInputs, sources: Ints, responses: tuple[SetResponse, ...]) -> tuple[Subset, ...]:
    """Return the analyses of the scores, on the samples, covariates and exposures of the subsets `sources`."""
    plan = inputs.plan
    options = plan.config.perturbations
    variation = plan.guide_variation
    controls = inputs.controls
    index = None
    has_guides = controls is None or controls.kind != RANDOM_GROUPS
    if options is not None and variation is not None and variation["source"] != DISABLED and has_guides:
        index = build_guide_index(inputs.setup.shared.comparison, is_low_moi=options.moi == "low")

    subsets = []
    for source in (plan.subsets[subset_index] for subset_index in sources):
        scoring = SetScoring(gene_analysis=source.analysis, responses=responses)
        subset = source
        if index is not None and options is not None and variation is not None:
            guides = None if variation["source"] == GIVEN else _select_guide_samples(index, source)
            scoring = replace(scoring, guide_sd=variation["sd"], guides=guides)
            # The variances are for an SD of 1. Each score has a factor of its own: `Response.guide_scale`.
            subset = apply_guide_variation(
                source,
                index if controls is None else controls.guide_index,
                GuideVariation(1.0, GIVEN),
                compares_with_controls=options.compare_with == "control",
                holds_out=False,
            )
        score_kind = "ratio" if is_fold_change(plan.config) else "difference"
        analysis = replace(subset.analysis, library_size=None, offset=None, set_score=score_kind)
        subsets.append(replace(subset, analysis=analysis, set_scoring=scoring))
    return tuple(subsets)


def _select_guide_samples(index: GuideIndex, subset: Subset) -> GuideSamples | None:
    """Return the guides of `subset` that can be compared with each other, or None if there are none."""
    fractions = compute_guide_fractions(index, subset)
    selection = select_guides(index, fractions, min_control_guides=MIN_CONTROL_GUIDES)
    if selection is None or selection.source == TARGETS or not len(selection.guides):
        return None
    return GuideSamples(
        samples=np.concatenate(selection.samples),
        sample_counts=np.array([len(samples) for samples in selection.samples]),
        groups=selection.guide_sets,
        is_control=np.bincount(selection.guide_sets, index.is_control[selection.guides]) > 0,
    )
