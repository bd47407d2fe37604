"""The last pass of a run, over the responses of its hits and of its significant targets.

It starts from the final decisions, and adds responses in their order, so its values depend on no job or shard.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from permscreen.design.multiple_testing import find_own_gene_pairs
from permscreen.design.plan import Plan, Subset
from permscreen.execution.backends import map_in_threads
from permscreen.execution.executor import TaskExecutor
from permscreen.execution.partition import iter_slices
from permscreen.execution.progress import track_progress
from permscreen.execution.result_store import ResultStore
from permscreen.execution.target_tracker import TargetTracker
from permscreen.execution.worker import Span
from permscreen.kernels.summaries import add_response, compare_guides
from permscreen.screen.analysis import Exposure, Floats, Ints, Response
from permscreen.screen.effects import is_fold_change
from permscreen.screen.methods.registry import get_side
from permscreen.screen.models.glm import fit_null_model, make_family
from permscreen.screen.models.sample_order import get_sample_order
from permscreen.screen.status import Status
from permscreen.screen.summaries import signatures
from permscreen.screen.summaries.guides import GuideAgreement, decide_agreement, estimate_guide_effects
from permscreen.screen.summaries.layout import ScaledResiduals, build_treated_layout, scale_residuals
from permscreen.screen.summaries.similarity import assign_clusters, estimate_correlations

type Mask = NDArray[np.bool_]

HIT = 1
OWN_GENE = 2
SIGNATURE = 4
"""Bit flags: the summaries that need a pair."""


class Similarity(NamedTuple):
    """The significant targets of one subset, and their correlations."""

    targets: Ints
    correlations: Floats


class CellScores(NamedTuple):
    """The scored cells of one target, as rows of the data."""

    target: int
    cells: Ints
    scores: Floats


@dataclass(eq=False, kw_only=True)
class Summaries:
    """Targets are numbered as in `MultipleTestingPlan`, and their guides consecutively. NaN marks a missing value."""

    has_guides: Mask
    """For each target, whether its guides can be compared."""
    first_guides: Ints
    hit_pairs: Ints
    """The main pairs that are significant, in increasing order."""
    comparisons: Floats
    """The row of `compare_guides` for each of `hit_pairs`."""
    guide_effects: Floats
    guide_efficacies: Floats
    guide_responder_fractions: Floats
    responder_fractions: Floats
    clusters: Floats
    similarities: list[Similarity] = field(default_factory=list)
    cell_scores: list[CellScores] = field(default_factory=list)

    def get_agreement(self, plan: Plan, pairs: Ints) -> GuideAgreement:
        """Return the guide agreement of `pairs`, which must be hits."""
        targets = plan.multiple_testing.get_targets(plan.pairs, pairs)
        guide_counts = np.where(self.has_guides, np.diff(self.first_guides), np.nan)[targets]
        comparisons = self.comparisons[np.searchsorted(self.hit_pairs, pairs)]
        return decide_agreement(comparisons, guide_counts, is_two_sided=get_side(plan.config) == "both")


def compute_summaries(
    executor: TaskExecutor, store: ResultStore, tracker: TargetTracker, is_hit: Mask, is_significant: Mask
) -> Summaries:
    """Summarize a complete `store`. `is_hit` has an entry for each pair, and `is_significant` for each target."""
    plan = executor.context.plan
    exposures = [(subset, exposure) for subset in plan.subsets for exposure in subset.analysis.exposures]
    first_guides = np.cumsum([0, *(len(exposure.guides) for _, exposure in exposures)])
    hit_pairs = np.flatnonzero(is_hit[plan.pairs.main_rows])
    summaries = Summaries(
        has_guides=find_targets_with_guides(plan),
        first_guides=first_guides,
        hit_pairs=hit_pairs,
        comparisons=np.full((len(hit_pairs), 3), np.nan),
        guide_effects=np.full(first_guides[-1], np.nan),
        guide_efficacies=np.full(first_guides[-1], np.nan),
        guide_responder_fractions=np.full(first_guides[-1], np.nan),
        responder_fractions=np.full(len(exposures), np.nan),
        clusters=np.full(len(exposures), np.nan),
    )
    pairs, roles = _select_pairs(plan, store, summaries, is_significant)
    if not len(pairs):
        return summaries
    executor.load_responses(pairs)
    subset_indices, starts = np.unique(plan.pairs.subset_index[pairs], return_index=True)
    parts = zip(subset_indices.tolist(), np.split(pairs, starts[1:]), np.split(roles, starts[1:]), strict=True)
    for subset_index, subset_pairs, subset_roles in parts:
        _visit_responses(executor, subset_index, subset_pairs, subset_roles, summaries)
        if len(signature_pairs := subset_pairs[subset_roles & SIGNATURE > 0]):
            similarity = _compare_targets(plan, store, tracker, subset_index, signature_pairs)
            first_cluster = np.nanmax(summaries.clusters, initial=0) + 1
            summaries.clusters[similarity.targets] = first_cluster + assign_clusters(similarity.correlations)
            summaries.similarities.append(similarity)
    return summaries


def find_targets_with_guides(plan: Plan) -> Mask:
    """Return, for each target of each subset, whether its guides get effects of their own."""
    entries = ((subset, exposure) for subset in plan.subsets for exposure in subset.analysis.exposures)
    return np.array([_has_comparable_guides(*entry) for entry in entries])


def _has_comparable_guides(subset: Subset, exposure: Exposure) -> bool:
    """Doses, and pseudobulk samples that mix guides, have no effect for each guide."""
    if not exposure.guides or exposure.dose is not None or subset.analysis.differences or subset.set_scoring:
        return False
    return subset.unit is None or sum(map(len, exposure.guides)) <= len(exposure.treated)


def _get_guide_sd(plan: Plan) -> float:
    return float(plan.guide_variation["sd"]) if plan.guide_variation else 0.0


def _select_pairs(plan: Plan, store: ResultStore, summaries: Summaries, is_significant: Mask) -> tuple[Ints, Ints]:
    """Return the pairs to visit, sorted by subset and response, and the flags of each."""
    testing = plan.multiple_testing
    roles = np.zeros(plan.pairs.main_rows.stop, np.uint8)
    own_pairs = find_own_gene_pairs(plan.pairs, plan.target_genes)
    own_pairs = own_pairs[plan.pairs.status[own_pairs] == Status.TESTED]
    own_pairs = own_pairs[store.states["status"][own_pairs] == Status.TESTED]
    for role, pairs in ((HIT, summaries.hit_pairs), (OWN_GENE, own_pairs)):
        roles[pairs[summaries.has_guides[testing.get_targets(plan.pairs, pairs)]]] |= role
    for rows in iter_slices(len(roles)) if is_significant.any() else ():
        pairs = rows.start + np.flatnonzero(testing.is_pooled[plan.pairs.main_rows][rows])
        pairs = pairs[is_significant[testing.get_targets(plan.pairs, pairs)]]
        roles[pairs[store.scores["information"][pairs] > 0]] |= SIGNATURE
    pairs = np.flatnonzero(roles).astype(np.uint32)
    pairs = pairs[np.lexsort((plan.pairs.response_index[pairs], plan.pairs.subset_index[pairs]))]
    return pairs, roles[pairs]


def _visit_responses(executor: TaskExecutor, subset_index: int, pairs: Ints, roles: Ints, out: Summaries) -> None:
    """Fill in all that needs the residuals of one subset."""
    plan = executor.context.plan
    subset = plan.subsets[subset_index]
    sample_order = get_sample_order(subset.analysis)
    family = make_family(executor.settings.test)
    exposures = np.flatnonzero(np.bincount(plan.pairs.exposure_index[pairs]))
    layout_indices = np.searchsorted(exposures, plan.pairs.exposure_index[pairs])
    targets = plan.multiple_testing.first_targets[subset_index] + exposures
    layout = build_treated_layout(sample_order, exposures)
    is_scored = (roles & SIGNATURE > 0) & (np.diff(layout.bounds) >= signatures.MIN_SCORED_CELLS)[layout_indices]
    scored_indices = np.flatnonzero(np.bincount(layout_indices[is_scored]))
    sums = signatures.create_signature_sums(layout, scored_indices)
    exposure_variances = np.array([subset.analysis.exposures[index].guide_variance for index in exposures])
    guide_variance = _get_guide_sd(plan) ** 2

    def get_guides(index: int) -> slice:
        return slice(*out.first_guides[targets[index] : targets[index] + 2])

    def visit_response(span: Span) -> tuple[slice, ScaledResiduals]:
        (y,) = executor.iter_responses([span])
        data, fit = fit_null_model(sample_order, family, Response(span.name, y))
        residuals = scale_residuals(layout, fit, are_counts=subset.analysis.library_size is not None)
        indices = layout_indices[span.rows]
        is_hit = roles[span.rows] & HIT > 0
        if is_hit.any():
            out.comparisons[np.searchsorted(out.hit_pairs, pairs[span.rows][is_hit])] = compare_guides(
                layout,
                indices[is_hit],
                residuals.values,
                residuals.segment_sums,
                exposure_variances[indices[is_hit]] * residuals.information,
                guide_variance * residuals.information,
            )
        for index in indices[roles[span.rows] & OWN_GENE > 0].tolist():
            out.guide_effects[get_guides(index)] = estimate_guide_effects(
                layout, index, data.y, fit, is_fold_change=is_fold_change(executor.settings)
            )
        return span.rows, residuals

    with track_progress("Summarizing", len(pairs)) as advance_progress:
        for rows, residuals in map_in_threads(visit_response, _iter_spans(executor, pairs), executor.budget.jobs):
            if len(indices := layout_indices[rows][is_scored[rows]]):
                scaled_variance = guide_variance * residuals.information
                add_response(layout, indices, residuals.values, residuals.segment_sums, scaled_variance, sums)
            advance_progress(rows.stop - rows.start)

    efficacies = signatures.compute_efficacies(sums)
    for index in scored_indices.tolist():
        responders = signatures.estimate_responders(layout, sums, index)
        out.responder_fractions[targets[index]] = responders.fraction
        out.guide_responder_fractions[get_guides(index)] = responders.guide_fractions
        out.guide_efficacies[get_guides(index)] = efficacies[slice(*layout.guide_bounds[index : index + 2])]
        cells = subset.cells[sample_order.order[layout.positions[slice(*layout.bounds[index : index + 2])]]]
        if subset.unit is None:
            out.cell_scores.append(CellScores(targets[index], np.sort(cells), responders.scores[np.argsort(cells)]))


def _iter_spans(executor: TaskExecutor, pairs: Ints) -> Iterator[Span]:
    """Yield one span for each response of `pairs`, which are of one subset."""
    plan = executor.context.plan
    names = plan.dataset.var.index.astype(str).tolist()
    subset_index = int(plan.pairs.subset_index[pairs[0]])
    responses, starts, counts = np.unique(plan.pairs.response_index[pairs], return_index=True, return_counts=True)
    for response, start, count in zip(responses.tolist(), starts.tolist(), counts.tolist(), strict=True):
        yield Span(subset_index, response, names[response], slice(start, start + count))


def _compare_targets(
    plan: Plan, store: ResultStore, tracker: TargetTracker, subset_index: int, pairs: Ints
) -> Similarity:
    exposures, rows = np.unique(plan.pairs.exposure_index[pairs], return_inverse=True)
    responses, columns = np.unique(plan.pairs.response_index[pairs], return_inverse=True)
    scores, information = np.zeros((2, len(exposures), len(responses)))
    scores[rows, columns] = store.scores["score"][pairs]
    information[rows, columns] = store.scores["information"][pairs]
    analysis = plan.subsets[subset_index].analysis
    correlations = estimate_correlations(
        analysis,
        [analysis.exposures[index] for index in exposures],
        scores,
        information,
        guide_sd=_get_guide_sd(plan),
        degrees_of_freedom=tracker.estimate_degrees_of_freedom(subset_index),
    )
    return Similarity(plan.multiple_testing.first_targets[subset_index] + exposures, correlations)
