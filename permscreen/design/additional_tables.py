"""Pairs that follow the main pairs of a plan, and go to output tables of their own.

The execution layer treats them as any other pairs, so they shard and resume with no further code. Each table is one
unweighted BH group, and enters neither the target test nor the improvement in fit.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from permscreen.design.negative_controls import NegativeControls
from permscreen.design.pairs.requested import NameResolver, RequestedPairs
from permscreen.design.pairs.selection import validate_pair_count
from permscreen.design.plan import AdditionalTable, Plan, PlannedPairs, Subset
from permscreen.design.shared import DesignSetup


@dataclass(frozen=True, eq=False, kw_only=True)
class TableInputs:
    """What a table is planned from. `setup`, `resolver` and `requested` describe the real targets in every command."""

    plan: Plan
    """The plan so far. Under `calibrate`, its main pairs are those of `controls`."""
    setup: DesignSetup
    resolver: NameResolver
    requested: RequestedPairs
    controls: NegativeControls | None
    """Set under `calibrate`, where a table must consist of negative controls."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TableDesign:
    """The pairs of one additional table."""

    name: str
    """A key of `results.schema.TABLES`."""
    pairs: PlannedPairs
    """`subset_index` counts the subsets of `TableInputs.plan`, then `subsets`. `fdr_group` is ignored."""
    subsets: tuple[Subset, ...] = ()
    notes: tuple[str, ...] = ()
    effect_name: str | None = None
    """`log2_fold_change` or `effect`, if it is not that of the main pairs."""


type TablePlanner = Callable[[TableInputs], TableDesign | None]
"""Returns None if the config does not request the table."""


def append_table(plan: Plan, design: TableDesign) -> Plan:
    """Return `plan` with the pairs and subsets of `design` after its own."""
    pairs = plan.pairs
    added = design.pairs
    validate_pair_count(len(pairs) + len(added))
    table = AdditionalTable(
        name=design.name,
        labels=added.labels,
        rows=slice(len(pairs), len(pairs) + len(added)),
        fdr_group=int(pairs.fdr_group.max()) + 1,
        effect_name=design.effect_name,
    )
    joined = PlannedPairs(
        labels=pairs.labels,
        subset_index=np.concatenate([pairs.subset_index, added.subset_index], dtype=np.int32),
        exposure_index=np.concatenate([pairs.exposure_index, added.exposure_index], dtype=np.int32),
        response_index=np.concatenate([pairs.response_index, added.response_index], dtype=np.int32),
        status=np.concatenate([pairs.status, added.status], dtype=np.uint8),
        fdr_group=_pad_array(pairs.fdr_group, len(added), table.fdr_group),
    )

    testing = plan.multiple_testing
    exposure_counts = np.array([len(subset.analysis.exposures) for subset in design.subsets], np.int32)
    first_targets = testing.first_targets[-1] + np.cumsum(exposure_counts)
    testing = replace(
        testing,
        first_targets=np.concatenate([testing.first_targets, first_targets], dtype=np.int32),
        is_pooled=_pad_array(testing.is_pooled, len(added), fill_value=False),
        is_target_tested=_pad_array(testing.is_target_tested, int(exposure_counts.sum()), fill_value=False),
        prior_weights=None if testing.prior_weights is None else _pad_array(testing.prior_weights, len(added), 1),
    )
    return replace(
        plan,
        subsets=plan.subsets + design.subsets,
        pairs=joined,
        additional_tables=(*plan.additional_tables, table),
        multiple_testing=testing,
        notes=tuple(dict.fromkeys([*plan.notes, *design.notes])),
    )


def _pad_array[T: np.generic](values: NDArray[T], count: int, fill_value: int) -> NDArray[T]:
    return np.pad(values, (0, count), constant_values=fill_value)
