"""The steps that contrasts and interactions share. Both test a difference of effects."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import sparse

from permscreen.config import Config
from permscreen.design.additional_tables import TableDesign, TableInputs
from permscreen.design.assembly import assemble_subsets
from permscreen.design.pairs.requested import RequestedPairs
from permscreen.design.plan import Subset
from permscreen.design.shared import DesignSetup
from permscreen.errors import InputError
from permscreen.screen.analysis import MIN_GROUP_SAMPLES, DifferenceDesign, Floats, Ints
from permscreen.screen.status import Status

SUPPORTED_LINKS = {"negative_binomial": "log", "poisson": "log", "gamma": "log", "gaussian": "identity"}

type SubsetConverter = Callable[[Subset, Floats | None], tuple[Subset, list[Status]]]
"""Takes a subset and its `DifferenceDesign.depths`. Returns it with `differences`, and each exposure's status."""


def validate_difference_settings(config: Config, key: str) -> None:
    """Raise InputError if `config` does not support the config key `key`."""
    family = config.test.family
    if family not in SUPPORTED_LINKS or config.test.link not in (None, SUPPORTED_LINKS[family]):
        raise InputError(
            f"`{key}` needs counts or a gamma response with the log link, or a gaussian response with the identity "
            f"link, but `test.family` is {family} and `test.link` is {config.test.link or 'its default'}. "
            f"Change them, or remove `{key}`."
        )
    if config.perturbations is not None and config.perturbations.dose:
        raise InputError(f"`{key}` compares treated with untreated cells. Remove it, or `perturbations.dose`.")


def assemble_difference_table(
    name: str, inputs: TableInputs, setup: DesignSetup, requested: RequestedPairs, convert_subset: SubsetConverter
) -> TableDesign:
    """Return the table `name`, with an analysis of `requested` for each level of `setup.by`."""
    shared = setup.shared
    has_depth_bins = shared.strata_factors is None and shared.pseudobulk is None and shared.depth is not None
    # The test cuts bins of depth for each pair, because the sizes of its groups differ from those of the controls.
    designs, pairs = assemble_subsets(
        replace(setup, shared=replace(shared, depth=None)), requested, inputs.resolver.genes, notes=[]
    )
    subsets = []
    status = pairs.status.copy()
    for index, design in enumerate(designs):
        depths = shared.depth[design.subset.cells] if shared.depth is not None and has_depth_bins else None
        subset, statuses = convert_subset(design.subset, depths)
        subsets.append(subset)
        rows = np.flatnonzero((pairs.subset_index == index) & (pairs.status == Status.TESTED))
        status[rows] = np.array(statuses, np.uint8)[pairs.exposure_index[rows]]
    pairs = replace(pairs, status=status, subset_index=pairs.subset_index + len(inputs.plan.subsets))
    return TableDesign(name=name, pairs=pairs, subsets=tuple(subsets))


def attach_differences(subset: Subset, design: DifferenceDesign, guide_variances: Floats) -> Subset:
    """Return `subset` with `design`, and with the guide variance of each exposure."""
    exposures = tuple(
        replace(exposure, guide_variance=float(variance))
        for exposure, variance in zip(subset.analysis.exposures, guide_variances, strict=True)
    )
    return replace(subset, analysis=replace(subset.analysis, exposures=exposures, differences=design))


def get_group_status(subset: Subset, groups: list[Ints], min_cells: int) -> Status:
    """Return `TESTED` if each of the perturbed `groups` of samples is large enough."""
    cell_counts = subset.analysis.cell_counts
    for samples in groups:
        cell_count = len(samples) if cell_counts is None else cell_counts[samples].sum()
        if len(samples) < MIN_GROUP_SAMPLES or cell_count < min_cells:
            return Status.TOO_FEW_CELLS
    return Status.TESTED


def sum_guide_fractions(fractions: sparse.csr_array, samples: Ints) -> Floats:
    """Return the number of `samples` with each guide, given `fractions` of shape (samples, guides)."""
    return np.asarray(fractions[samples].sum(axis=0))
