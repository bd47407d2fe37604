"""The treated samples and the residuals that the summaries of one analysis share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from permscreen.kernels.glm import GlmFit
from permscreen.kernels.summaries import Indices, TreatedLayout, sum_segments
from permscreen.screen.analysis import Floats, Ints
from permscreen.screen.models.sample_order import SampleOrder


class ScaledResiduals(NamedTuple):
    """A response's null residuals, with a mean square of 1."""

    values: Floats
    segment_sums: Floats
    information: float
    """The information of one sample about a guide effect, which converts guide variances to squared residuals."""


def concatenate_indices(parts: Sequence[Ints]) -> tuple[Indices, Indices]:
    """Return the bounds of `parts` in their concatenation, and that concatenation."""
    return np.cumsum([0, *map(len, parts)]), np.concatenate([np.empty(0, np.int64), *parts])


def build_treated_layout(sample_order: SampleOrder, exposures: Ints) -> TreatedLayout:
    """Return the layout whose exposure i is `exposures[i]` of the analysis."""
    analysis = sample_order.analysis
    stratum_count = len(sample_order.group_of_stratum)
    pools = analysis.pool[sample_order.order].astype(np.int64)
    first_position = np.count_nonzero(pools < 0)
    keys = (pools * stratum_count + sample_order.strata)[first_position:]
    segment_bounds = first_position + np.searchsorted(keys, np.arange((pools.max() + 1) * stratum_count + 1))
    segment_sizes = np.diff(segment_bounds)
    entries = []
    guides = []
    for exposure in (analysis.exposures[index] for index in exposures):
        positions = sample_order.position[exposure.treated]
        segments = exposure.pool * stratum_count + sample_order.strata[positions]
        is_inside = pools[positions] == exposure.pool
        counts = segment_sizes[segments] - np.bincount(segments[is_inside], minlength=len(segment_sizes))[segments]
        order = np.argsort(segments, kind="stable")
        order = order[counts[order] > 0]
        entries.append(np.stack([positions, segments, is_inside, counts])[:, order])
        entry_of_sample = np.full(len(positions), -1)
        entry_of_sample[order] = np.arange(len(order))
        for samples in exposure.guides:
            members = entry_of_sample[np.searchsorted(exposure.treated, samples)]
            guides.append(members[members >= 0])
    positions, segments, is_inside, counts = np.ascontiguousarray(np.hstack(entries), np.int64)
    member_bounds, members = concatenate_indices(guides)
    return TreatedLayout(
        segment_bounds=segment_bounds,
        bounds=np.cumsum([0, *(part.shape[1] for part in entries)]),
        positions=positions,
        segments=segments,
        is_inside=is_inside.astype(bool),
        comparison_counts=counts,
        guide_bounds=np.cumsum([0, *(len(analysis.exposures[index].guides) for index in exposures)]),
        member_bounds=member_bounds,
        members=members,
    )


def sum_by_guide(layout: TreatedLayout, exposure: int, values: Floats) -> Floats:
    """Return each guide's sum of `values`, which has one element for each entry of `exposure`."""
    bounds = layout.member_bounds[layout.guide_bounds[exposure] : layout.guide_bounds[exposure + 1] + 1]
    guides = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    return np.bincount(guides, values[layout.members[bounds[0] : bounds[-1]]], len(bounds) - 1).astype(np.float64)


def scale_residuals(layout: TreatedLayout, fit: GlmFit, *, are_counts: bool) -> ScaledResiduals:
    """Return the residuals of a null fit, with their sums over the segments of `layout`."""
    mean_square = float(fit.residual @ fit.residual) / len(fit.residual) or 1.0
    values = fit.residual * mean_square**-0.5
    information = float(fit.weight.mean() ** 2 / mean_square) if are_counts else 1.0
    return ScaledResiduals(values, sum_segments(values, layout.segment_bounds), information)
