"""The design that all analyses of a plan share, and the set-up steps common to screens and tables."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from permscreen.config import Config
from permscreen.design.columns import ColumnResolver
from permscreen.design.covariates import CovariateTerm, drop_response_terms, encode_factor, parse_terms
from permscreen.design.factors import Mask
from permscreen.design.pairs.requested import RequestedPairs
from permscreen.design.perturbations.comparison import Comparison
from permscreen.design.pseudobulk import PseudobulkSpec
from permscreen.design.reference_genes import ReferenceResponses
from permscreen.errors import InputError, format_name_list
from permscreen.io.dataset import Dataset
from permscreen.io.responses import COUNTS, NON_NEGATIVE, PROPORTIONS, ArrayResponses
from permscreen.screen.analysis import Floats, Ints

COUNT_FAMILIES = ("negative_binomial", "poisson")
FAMILY_DOMAINS = dict.fromkeys(COUNT_FAMILIES, COUNTS) | {"binomial": PROPORTIONS, "gamma": NON_NEGATIVE}


@dataclass(frozen=True, eq=False, kw_only=True)
class SharedDesign:
    """The inputs of every analysis. Arrays cover all rows of the data."""

    comparison: Comparison
    terms: list[CovariateTerm]
    strata_factors: list[CovariateTerm] | None
    """None for `resampling.strata: auto`."""
    has_counts: bool
    """Whether the family is a count family."""
    rows_are_cells: bool = False
    library_size: Floats | None = None
    depth: Floats | None = None
    """The measure of sequencing depth that automatic strata are binned by."""
    sample_ids: Ints | None = None
    """The pseudobulk sample of each row, if `perturbations.unit` is set."""
    pseudobulk: PseudobulkSpec | None = None


@dataclass(frozen=True, eq=False)
class PairGroup:
    """Requested pairs that share an analysis in each level of `by`."""

    pair_indices: Ints | slice
    usable_rows: Mask | None = None
    """The rows that the analysis may use; None for all."""
    build_terms: Callable[[], list[CovariateTerm]] = list
    """Returns covariates in addition to the shared ones, over all rows of the data."""


type PairGrouper = Callable[[Comparison, RequestedPairs], list[PairGroup]]


def group_all_pairs(comparison: Comparison, requested: RequestedPairs) -> list[PairGroup]:
    """Return a single group of all pairs."""
    return [PairGroup(slice(None))]


@dataclass(frozen=True, eq=False, kw_only=True)
class DesignSetup:
    """The part of a plan that does not depend on the requested pairs."""

    config: Config
    """With the family, the MOI and the comparison resolved."""
    columns: ColumnResolver
    shared: SharedDesign
    reference: ReferenceResponses
    is_included: Mask
    """The rows that pass all filters."""
    excluded_counts: dict[str, int]
    """The number of excluded rows, by reason."""
    by: dict[str, pd.Categorical]
    guide_table: pd.DataFrame | None = None
    group_pairs: PairGrouper = group_all_pairs
    alternative_covariates: tuple[str, ...] = ()
    """Columns that `auto` omits because they may be effects of the treatment."""


def resolve_family(config: Config, dataset: Dataset, *, default_to_gaussian: bool) -> tuple[Config, Dataset]:
    """Return `config` with `test.family` resolved, and `dataset` restricted to that family's domain."""
    if default_to_gaussian and "family" not in config.test.model_fields_set:
        family = "binomial" if _are_all_levels(dataset) else "gaussian"
        config = config.model_copy(update={"test": config.test.model_copy(update={"family": family})})
    if config.test.family in FAMILY_DOMAINS:
        dataset = dataset.with_domain(FAMILY_DOMAINS[config.test.family])
    return config, dataset


def _are_all_levels(dataset: Dataset) -> bool:
    """Return whether the responses are levels of categorical columns. Raise InputError if only some are."""
    level_count = sum(len(levels.categories) for levels in dataset.categorical_responses.values())
    if 0 < level_count < len(dataset.var):
        raise InputError(
            f"data.responses mixes the categorical {format_name_list(dataset.categorical_responses, 3)} with the "
            f"numeric {format_name_list(dataset.var.index[:-level_count], 3)}, whose effects have different units. "
            "Test them in separate runs, or set `test.family: gaussian` to report differences in shares."
        )
    return level_count > 0


def restrict_comparison(comparison: Comparison, is_included: Mask) -> Comparison:
    """Remove the excluded rows from the treated cells and the comparison pools."""
    return replace(
        comparison,
        candidates=comparison.candidates.filter_rows(is_included),
        cell_pools=np.where(is_included, comparison.cell_pools, -1),
    )


def get_response_sources(config: Config, dataset: Dataset) -> set[str]:
    """Return the responses under the names that a covariate term would use for them."""
    if isinstance(dataset.responses, ArrayResponses):
        return {*dataset.var.index, *dataset.categorical_responses}
    return {str(config.data.responses)}


def read_covariates(
    config: Config, texts: list[str], automatic_texts: list[str], columns: ColumnResolver, cells: Ints
) -> list[CovariateTerm]:
    """Parse `texts`, with `auto` expanded to `automatic_texts`, and drop automatic terms made of a response."""
    terms = parse_terms(texts, columns, automatic_texts, cells)
    return drop_response_terms(terms, get_response_sources(config, columns.dataset), columns.notes)


def read_strata_factors(config: Config, columns: ColumnResolver) -> list[CovariateTerm] | None:
    """Return the factors of `resampling.strata`, or None for `auto`."""
    strata = config.resampling.strata
    if isinstance(strata, str):
        return None if strata == "auto" else []
    return [CovariateTerm(name, levels=encode_factor(columns.get_column(name, "resampling.strata"))) for name in strata]
