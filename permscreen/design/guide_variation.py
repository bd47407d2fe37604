"""`perturbations.guide_variation`: estimate the SD of guide effects, and give each exposure the variance they add."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from permscreen.design.assembly import build_base_subset
from permscreen.design.factors import cross_factors
from permscreen.design.guide_index import GuideIndex
from permscreen.design.guide_selection import (
    CONTROL_GUIDES,
    MIN_GUIDE_FRACTION,
    TARGETING_GUIDES,
    TARGETS,
    GuideSelection,
    select_guides,
)
from permscreen.design.plan import Subset
from permscreen.design.shared import DesignSetup
from permscreen.screen.analysis import Analysis, Exposure, Floats, Ints, Response
from permscreen.screen.guide_information import fit_reference_model
from permscreen.screen.guide_variation import VarianceTerms, estimate_guide_effects, fit_variance_terms
from permscreen.screen.models.sample_order import get_sample_order

MAX_RESPONSES = 128
EXPOSURE_BATCH_SIZE = 256
MIN_NONZERO = 20
"""A response with fewer non-zero values among the selected samples is not used."""

GIVEN = "given"
DISABLED = "disabled"
NOT_ESTIMABLE = "not_estimable"
SOURCE_DESCRIPTIONS = {
    CONTROL_GUIDES: "control guides",
    TARGETING_GUIDES: "guides that share a target",
    TARGETS: "targets, assuming that most have no effect",
}


@dataclass(frozen=True, eq=False)
class GuideVariation:
    """The SD of guide effects that a run allows for, and its source."""

    sd: float
    source: str
    guides: Ints | None = None
    """The guides of the estimate, as indices in the `GuideIndex`."""
    terms: VarianceTerms | None = None
    response_count: int = 0

    def to_record(self) -> dict[str, Any]:
        """Return `guide_variation` of run.json."""
        guide_count = 0 if self.guides is None else len(self.guides)
        return {"sd": self.sd, "source": self.source, "guides": guide_count, "responses": self.response_count}

    def format_notes(self) -> list[str]:
        """Return the note for the user, if variation was detected."""
        if not self.sd or self.guides is None:
            return []
        return [
            f"Guide-to-guide variation has an SD of {self.sd:.2g}, estimated from {len(self.guides):,} "
            f"{SOURCE_DESCRIPTIONS[self.source]}. P-values and intervals allow for it "
            "(`perturbations.guide_variation`). A missing covariate, such as a batch, can cause it too."
        ]


def resolve_guide_variation(setup: DesignSetup, index: GuideIndex) -> GuideVariation:
    """Return the configured SD of a screen, or estimate it from the reference responses, whatever the pairs."""
    options = setup.config.perturbations
    assert options is not None
    if options.guide_variation == "none":
        return GuideVariation(0.0, DISABLED)
    if options.guide_variation != "auto":
        return GuideVariation(options.guide_variation, GIVEN)
    subset = build_base_subset(setup)
    fractions = compute_guide_fractions(index, subset)
    selection = select_guides(index, fractions)
    if selection is None and subset.unit is not None and (fractions.data < MIN_GUIDE_FRACTION).any():
        subset = _build_cell_subset(setup)
        selection = select_guides(index, compute_guide_fractions(index, subset))
    if selection is None:
        return GuideVariation(0.0, NOT_ESTIMABLE)
    columns = (setup.reference.columns[response] for response in setup.reference.indices[:MAX_RESPONSES].tolist())
    residuals, weights = _fit_responses(subset, selection, columns)
    if not len(residuals):
        return GuideVariation(0.0, NOT_ESTIMABLE)

    sample_counts = np.array([len(samples) for samples in selection.samples])
    are_counts = subset.analysis.library_size is not None
    effects = estimate_guide_effects(residuals, weights, sample_counts, selection.guide_sets, are_counts=are_counts)
    is_control = index.is_control[selection.guides]
    terms = fit_variance_terms(effects.exclude_active_sets(is_control), is_control)
    variance = terms.estimate_variances(np.ones((1, len(selection.guides)), bool))[0]
    return GuideVariation(float(_round_sd(variance)), selection.source, selection.guides, terms, len(residuals))


def apply_guide_variation(
    subset: Subset, index: GuideIndex, variation: GuideVariation, *, compares_with_controls: bool, holds_out: bool
) -> Subset:
    """Return `subset` with each exposure's `guide_variance` set.

    Parameters
    ----------
    compares_with_controls : bool
        Whether the comparison cells are control cells, and not all other cells.
    holds_out : bool
        Estimate each exposure's SD without its own guides. Negative controls need this, or they would be corrected
        by their own deviations, and could not fail.
    """
    exposures = subset.analysis.exposures
    if not variation.sd or not exposures:
        return subset
    own_guides = get_own_guides(index, exposures)
    sds = get_exposure_sds(variation, own_guides, holds_out=holds_out)
    contrasts = _sum_squared_contrasts(subset, index, own_guides, compares_with_controls=compares_with_controls)
    exposures = tuple(
        replace(exposure, guide_variance=float(variance) * _compute_dose_factor(exposure))
        for exposure, variance in zip(exposures, sds**2 * contrasts, strict=True)
    )
    return replace(subset, analysis=replace(subset.analysis, exposures=exposures))


def get_own_guides(index: GuideIndex, exposures: tuple[Exposure, ...]) -> sparse.csr_array:
    """Return the guides of each exposure, as exposures x guides."""
    candidate_of_name = {name: candidate for candidate, name in enumerate(index.candidate_guides.names)}
    candidates = [candidate_of_name[exposure.name] for exposure in exposures]
    return sparse.csr_array(index.candidate_guides.matrix[:, candidates].T)


def get_exposure_sds(variation: GuideVariation, own_guides: sparse.csr_array, *, holds_out: bool) -> Floats:
    """Return the SD for each row of `own_guides`. With `holds_out`, it is estimated without that row's guides."""
    if holds_out and variation.terms is not None and variation.guides is not None:
        return _round_sd(variation.terms.estimate_variances(~own_guides[:, variation.guides].toarray()))
    return np.full(own_guides.shape[0], variation.sd)


def _build_cell_subset(setup: DesignSetup) -> Subset:
    """Return the base subset over cells, with an intercept for each pseudobulk sample, to compare guides within it."""
    sample_ids = setup.shared.sample_ids
    assert sample_ids is not None
    subset = build_base_subset(replace(setup, shared=replace(setup.shared, sample_ids=None, pseudobulk=None)))
    group = cross_factors(sample_ids[subset.cells], subset.analysis.group)
    library_size = subset.analysis.library_size
    offset = None if library_size is None else np.log(np.maximum(library_size, 1))  # As the samples have.
    return replace(subset, analysis=replace(subset.analysis, group=group, offset=offset))


def _round_sd(variance: Floats) -> Floats:
    """Return the SD to 4 decimals, so that last-digit differences between machines' BLAS do not reach the tables."""
    return np.round(np.sqrt(variance), 4)


def compute_guide_fractions(index: GuideIndex, subset: Subset) -> sparse.csr_array:
    """Return the fraction of each sample's cells that carry each guide, as samples x guides."""
    samples = np.arange(len(subset.cells)) if subset.unit is None else subset.unit
    weights = 1 / np.bincount(samples)[samples]
    shape = subset.analysis.sample_count, index.cells.matrix.shape[0]
    return sparse.csr_array(sparse.csr_array((weights, (samples, subset.cells)), shape) @ index.cells.matrix)


def _fit_responses(subset: Subset, selection: GuideSelection, columns: Iterable[Floats]) -> tuple[Floats, Floats]:
    """Return ε and W (responses, selected samples) of null fits on the selected samples, with the run's covariates."""
    samples = np.concatenate(selection.samples)
    full = subset.analysis
    group = np.unique(full.group[samples], return_inverse=True)[1]
    analysis = Analysis(
        group=group,
        z=full.z[samples],
        strata=group,
        pool=np.zeros_like(group),
        exposures=(),
        library_size=None if full.library_size is None else full.library_size[samples],
        offset=None if full.offset is None else full.offset[samples],
    )
    position = get_sample_order(analysis).position
    residuals = []
    weights = []
    for column in columns:
        y = subset.extract_response(column)[samples]
        if np.ptp(y) > 0 and np.count_nonzero(y) >= min(MIN_NONZERO, len(y)):
            fit = fit_reference_model(analysis, Response("", y))
            residuals.append(fit.residual[position])
            weights.append(fit.weight[position])
    return np.array(residuals), np.array(weights)


def _sum_squared_contrasts(
    subset: Subset, index: GuideIndex, own_guides: sparse.csr_array, *, compares_with_controls: bool
) -> Floats:
    """Return Σ(s − c)² for each exposure, where s and c are a guide's fractions of the treated and comparison samples.

    At high MOI the other guides of a cell are independent of the exposure, so they are part of the sampling variance.
    There s covers only `own_guides` (exposures, guides), and c only the guides of control cells.
    """
    analysis = subset.analysis
    fractions = compute_guide_fractions(index, subset)
    sizes = np.array([len(exposure.treated) for exposure in analysis.exposures])
    pools = np.array([exposure.pool for exposure in analysis.exposures])
    rows = np.repeat(np.arange(len(sizes)), sizes)
    samples = np.concatenate([exposure.treated for exposure in analysis.exposures])
    own_totals = _sum_own_guides(fractions, own_guides, rows, samples)
    treated = sparse.csr_array(own_totals.multiply(1 / np.maximum(sizes, 1)[:, None]))
    contrasts = treated.power(2).sum(axis=1)
    if not (index.is_low_moi or compares_with_controls):
        return contrasts

    # The comparison samples are the pool minus the treated samples inside it.
    is_inside = analysis.pool[samples] == pools[rows]
    inside = _sum_own_guides(fractions, own_guides, rows[is_inside], samples[is_inside])
    inside_counts = np.bincount(rows[is_inside], minlength=len(sizes))
    for pool in np.unique(pools):
        selected = np.flatnonzero(pools == pool)
        is_member = analysis.pool == pool
        totals = (is_member @ fractions) * (index.is_low_moi | index.is_control)
        counts = np.maximum(np.count_nonzero(is_member) - inside_counts[selected], 1)
        squares = totals @ totals - 2 * (inside[selected] @ totals) + inside[selected].power(2).sum(axis=1)
        products = treated[selected] @ totals - treated[selected].multiply(inside[selected]).sum(axis=1)
        contrasts[selected] += squares / counts**2 - 2 * products / counts
    return np.maximum(contrasts, 0)


def _sum_own_guides(
    fractions: sparse.csr_array, own_guides: sparse.csr_array, rows: Ints, samples: Ints
) -> sparse.csr_array:
    """Return exposures x guides: the sum of `fractions` over each exposure's samples, for its own guides only."""
    membership = sparse.csr_array((np.ones(len(rows)), (rows, samples)), (own_guides.shape[0], fractions.shape[0]))
    blocks = []
    # At high MOI the full product is nearly dense, so it is computed in batches.
    for start in range(0, membership.shape[0], EXPOSURE_BATCH_SIZE):
        batch = slice(start, start + EXPOSURE_BATCH_SIZE)
        blocks.append((membership[batch] @ fractions).multiply(own_guides[batch]))
    return sparse.csr_array(sparse.vstack(blocks))


def _compute_dose_factor(exposure: Exposure) -> float:
    """Return the squared change in the slope on dose that a unit shift of all treated samples causes."""
    if exposure.dose is None or not exposure.dose.any():
        return 1.0
    return float(np.abs(exposure.dose).sum() / (exposure.dose @ exposure.dose)) ** 2
