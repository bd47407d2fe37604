"""The summary of a design, shown by `check` and stored in run records."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class SizeRange:
    minimum: int
    median: int
    maximum: int


@dataclass(frozen=True, kw_only=True)
class DesignSummary:
    """Covariates and strata are those of the largest analysis. None marks a value that does not apply."""

    cell_count: int
    excluded_counts: dict[str, int]
    moi: str | None
    control_cell_count: int | None
    unit: str | None
    sample_count: int | None
    analysis_count: int
    comparison: str
    target_count: int
    guide_count: int | None
    """Set if guides are tested instead of targets."""
    cells_per_exposure: SizeRange
    family: str
    learners: tuple[str, ...]
    """The learners that the analyses use, whether configured or selected automatically."""
    covariate_types: dict[str, str]
    alternative_covariates: tuple[str, ...]
    """Columns that `auto` omits because they may be effects of the treatment."""
    strata: str
    stratum_count: int
    pairs_by_status: dict[str, int]
    unlisted_pair_count: int = 0
    """Pairs that `pairs_by_status` counts but that a sampled plan does not list."""
    negative_controls: str | None = None
    """What the negative controls of `calibrate` are made of."""
    negative_control_sizes: dict[str, dict[str, float]] | None = None
    """See `NegativeControls.sizes`."""

    @property
    def covariates(self) -> list[str]:
        return list(self.covariate_types)

    def to_json(self) -> dict[str, Any]:
        """Return the `design` section of a run record. Its keys are part of the public interface."""
        sizes = self.cells_per_exposure
        size_key = "cells_per_target" if self.guide_count is None else "cells_per_guide"
        entries = {
            "cells": self.cell_count,
            "cells_left_out": self.excluded_counts,
            "moi": self.moi,
            "control_cells": self.control_cell_count,
            "unit": self.unit,
            "samples": self.sample_count,
            "analyses": self.analysis_count if self.analysis_count > 1 else None,
            "comparison": self.comparison,
            "targets": self.target_count,
            "guides": self.guide_count,
            size_key: {"min": sizes.minimum, "median": sizes.median, "max": sizes.maximum},
            "family": self.family,
            "learner": ", ".join(self.learners) or None,
            "covariates": self.covariates,
            "covariate_types": self.covariate_types,
            "not_adjusted_for": ", ".join(self.alternative_covariates) or None,
            "strata": self.strata,
            "number_of_strata": self.stratum_count,
            "pairs": sum(self.pairs_by_status.values()),
            "pairs_by_status": self.pairs_by_status,
            "negative_controls": self.negative_controls,
            "negative_control_sizes": self.negative_control_sizes,
        }
        return {key: value for key, value in entries.items() if value is not None}
