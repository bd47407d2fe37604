"""Selection of the pairs that a config requests, in order and without duplicates."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from permscreen.config import Config
from permscreen.config.schema import PairColumns, PairOptions
from permscreen.design import names
from permscreen.design.factors import Mask
from permscreen.design.pairs.cis import find_cis_pairs, get_target_sites
from permscreen.design.pairs.pair_table import DISCOVERY, parse_pair_table, read_pair_table
from permscreen.design.pairs.requested import (
    IndexArray,
    NameResolver,
    RequestedPairs,
    make_constant_labels,
    transform_codes,
)
from permscreen.errors import InputError, format_name_list, suggest_names
from permscreen.io.dataset import Dataset
from permscreen.io.tables import find_column, find_name, open_text, read_table, require_column

POSITIVE_CONTROL = "positive_control"
NEGATIVE_CONTROL = "negative_control"
TARGET_GENE_COLUMNS = ("target_gene_id", "gene_name", "gene_id")
MAX_PAIRS = 2_000_000_000
ROW_BATCH_SIZE = 2**21
MIN_SAMPLED_RESPONSES = 20


class ResponseSample(NamedTuple):
    """A split of the responses of a targets x responses product into those that are planned and the rest."""

    planned_indices: IndexArray
    omitted_indices: IndexArray


def sample_responses(
    options: PairOptions, resolver: NameResolver, dataset: Dataset, max_pairs: int
) -> ResponseSample | None:
    """Return evenly spaced responses with about `max_pairs` pairs, or None unless `options` is a larger product."""
    is_product = options.file is None and options.inline is None and options.cis is None
    if not is_product or len(resolver.comparison.candidates) * len(resolver.genes.ids) <= max_pairs:
        return None
    response_count = max(max_pairs // max(len(_select_exposures(options, resolver)), 1), MIN_SAMPLED_RESPONSES)
    indices = _select_responses(options, resolver, dataset, [])[1]
    indices = indices[indices >= 0]
    if len(indices) <= response_count:
        return None
    planned_indices = indices[np.arange(response_count) * len(indices) // response_count]
    return ResponseSample(planned_indices, np.setdiff1d(indices, planned_indices))


def read_pairs(
    config: Config,
    resolver: NameResolver,
    dataset: Dataset,
    guide_table: pd.DataFrame | None,
    sample: ResponseSample | None = None,
) -> tuple[RequestedPairs, list[str]]:
    """Return the pairs of `config.pairs` and `config.positive_controls`, and notes on what was omitted.

    With `sample`, the pairs of its omitted responses are not listed.
    """
    options = config.pairs
    notes: list[str] = []
    listed_pairs = None
    if options.file is not None:
        listed_pairs, notes = read_pair_table(options.file, options.columns, resolver, dataset)
    elif options.inline is not None:
        table = pd.DataFrame(options.inline, index=range(1, len(options.inline) + 1))
        listed_pairs, notes = parse_pair_table(table, "pairs", options.columns, resolver)
    elif options.cis is not None:
        source = getattr(config.perturbations, "guide_table", None) or "The guides' `var`"
        sites = get_target_sites(guide_table, source)
        labels, notes = find_cis_pairs(options.cis, sites, _select_targets(options, resolver), resolver.genes)
        listed_pairs = resolver.resolve_pairs(labels).drop_duplicates()
    if options.file is None and options.inline is None and options.columns != PairColumns():
        notes.append("`pairs.columns` has no effect: it applies to `pairs.file` and `pairs.inline`.")

    if listed_pairs is None:
        pairs = _build_product(options, resolver, dataset, notes, sample)
    else:
        pairs = _filter_pairs(listed_pairs, options, resolver, dataset, notes)

    controls = None
    if config.positive_controls == "own_gene":
        controls = _build_target_gene_pairs(resolver, guide_table)
    elif config.positive_controls is not None:
        controls, control_notes = read_pair_table(config.positive_controls, PairColumns(), resolver, dataset)
        notes += control_notes
    if controls is not None:
        if sample is not None:  # A control among the omitted pairs is counted with them.
            is_omitted = np.isin(controls.response_indices, sample.omitted_indices)
            is_omitted &= np.isin(controls.exposure_indices, _select_exposures(options, resolver).exposure_indices)
            controls = controls[~is_omitted]
        pairs = _add_positive_controls(pairs, controls)
    if not len(pairs):
        raise InputError("pairs: no pair is asked for. Check `pairs`, and that there are targets besides the controls.")
    return pairs, notes


def validate_pair_count(pair_count: int) -> None:
    if pair_count > MAX_PAIRS:
        raise InputError(f"pairs: {pair_count:,} are asked for, and the limit is {MAX_PAIRS:,}. Set `pairs.min_mean`.")


def _read_patterns(source: list[str] | Path, header_names: tuple[str, ...]) -> list[str]:
    """Return the names in a config list, or in a file with one name a line or a column among `header_names`."""
    if not isinstance(source, Path):
        return source
    with open_text(source) as file:
        lines = [line.strip() for line in file if line.strip()]
    if not find_name(lines, header_names) and not any(character in line for line in lines for character in ',;\t"'):
        return lines
    table = read_table(source, header_names)
    return [name for name in table[require_column(table, header_names, source)] if name]


def _expand_globs(patterns: list[str], known_names: pd.Index, match: Callable[[str], Mask], key: str) -> pd.Categorical:
    """Replace each glob by its matches. Plain names are kept, so that an unknown one gets a row with a status."""
    expanded: list[str] = []
    for pattern in patterns:
        matches = known_names[match(pattern)].tolist() if names.is_glob(pattern) else [pattern]
        if not matches:
            raise InputError(f"{key}: {pattern!r} matches nothing. {suggest_names(pattern, known_names)}")
        expanded += matches
    return names.to_text(pd.Series(expanded, dtype=str))


def _select_targets(options: PairOptions, resolver: NameResolver) -> pd.Categorical:
    comparison = resolver.comparison
    if options.targets is None:
        return names.to_text(comparison.targets[~comparison.is_control[: comparison.target_count]])
    candidate_names = comparison.candidates.names
    is_target = np.arange(len(candidate_names)) < comparison.target_count

    def match_candidates(pattern: str) -> Mask:
        # A glob selects guides only if it matches no target, so that `STAT*` does not also select `STAT1g2`.
        is_match = names.match_pattern(pattern, candidate_names)
        return is_match & is_target if (is_match & is_target).any() else is_match

    patterns = _read_patterns(options.targets, names.TARGET_COLUMNS + names.GUIDE_COLUMNS)
    return _expand_globs(patterns, candidate_names, match_candidates, "pairs.targets")


def _select_exposures(options: PairOptions, resolver: NameResolver) -> RequestedPairs:
    targets = _select_targets(options, resolver)
    return resolver.resolve_exposures({"target": targets}, np.zeros(len(targets), np.int32)).drop_duplicates()


def _select_responses(
    options: PairOptions, resolver: NameResolver, dataset: Dataset, notes: list[str]
) -> tuple[pd.Categorical, IndexArray]:
    """Return the labels and indices of the distinct responses that pass `genes` and `min_mean`."""
    genes = resolver.genes
    if options.genes is None:
        labels = names.to_text(genes.ids)
        indices = np.arange(len(genes.ids), dtype=np.int32)
    else:
        patterns = _read_patterns(options.genes, names.GENE_COLUMNS)
        labels = _expand_globs(patterns, genes.ids, genes.match_pattern, "pairs.genes")
        indices = resolver.resolve_responses(labels)
    is_selected = ~pd.Index(indices).duplicated()
    if options.min_mean is not None:
        means = dataset.compute_response_means()[np.maximum(indices, 0)]
        is_low = is_selected & (indices >= 0) & (means < options.min_mean)
        notes.append(f"pairs.min_mean leaves out {is_low.sum():,} of {is_selected.sum():,} genes.")
        is_selected &= ~is_low
    return labels[is_selected], indices[is_selected]


def _build_product(
    options: PairOptions, resolver: NameResolver, dataset: Dataset, notes: list[str], sample: ResponseSample | None
) -> RequestedPairs:
    """Pair each selected exposure with each selected response."""
    exposures = _select_exposures(options, resolver)
    responses, response_indices = _select_responses(options, resolver, dataset, notes)
    validate_pair_count(len(exposures) * len(responses))
    if sample is not None:
        is_listed = ~np.isin(response_indices, sample.omitted_indices)
        responses = responses[is_listed]
        response_indices = response_indices[is_listed]
    repeat = partial(np.repeat, repeats=len(responses))
    tile = partial(np.tile, reps=len(exposures))
    labels = {name: transform_codes(values, repeat) for name, values in exposures.labels.items()}
    labels["response"] = transform_codes(responses, tile)
    ambiguous_names = resolver.find_ambiguous_names(responses[response_indices < 0].remove_unused_categories())
    return RequestedPairs(labels, repeat(exposures.exposure_indices), tile(response_indices), ambiguous_names)


def _filter_pairs(
    pairs: RequestedPairs, options: PairOptions, resolver: NameResolver, dataset: Dataset, notes: list[str]
) -> RequestedPairs:
    """Apply `targets`, `genes` and `min_mean` to listed pairs."""
    is_selected = np.ones(len(pairs), bool)
    if options.targets is not None:
        targets = _select_targets(options, resolver).categories
        exposures = _select_exposures(options, resolver)
        is_selected &= pairs.labels["target"].isin(targets) | np.isin(
            pairs.exposure_indices, exposures.exposure_indices
        )
        listed_targets = exposures.labels["target"][np.isin(exposures.exposure_indices, pairs.exposure_indices)]
        is_listed = targets.isin(listed_targets) | targets.isin(pairs.labels["target"].categories)
        notes += _describe_unlisted_names("targets", targets[~is_listed])
    if options.genes is not None or options.min_mean is not None:
        responses, response_indices = _select_responses(options, resolver, dataset, notes)
        is_unknown = (pairs.response_indices < 0) & (options.genes is None)
        is_selected &= is_unknown | np.isin(pairs.response_indices, response_indices)
        if options.genes is not None:
            is_listed = np.isin(response_indices, pairs.response_indices)
            notes += _describe_unlisted_names("genes", pd.Index(responses[~is_listed]))
    if is_selected.all():
        return pairs
    notes.append(f"pairs.targets, genes and min_mean leave {is_selected.sum():,} of the {len(pairs):,} pairs.")
    return pairs[is_selected]


def _describe_unlisted_names(key: str, unlisted: pd.Index) -> list[str]:
    if unlisted.empty:
        return []
    return [f"`pairs.{key}` only filters the listed pairs, and none of them has {format_name_list(unlisted, 5)}."]


def find_target_genes(targets: pd.Index, resolver: NameResolver, guide_table: pd.DataFrame | None) -> pd.Series:
    """Return the response index of each target's own gene, indexed by target. Targets without one are omitted.

    The gene is found by the target's name, or else by the first of `TARGET_GENE_COLUMNS` that identifies one.
    """
    indices = pd.Series(resolver.genes.find_by_target_name(targets), targets)
    if guide_table is not None:
        target_rows = guide_table.drop_duplicates("target").set_index("target")
        for column in filter(None, (find_column(target_rows, [name]) for name in TARGET_GENE_COLUMNS)):
            gene_names = target_rows[column].reindex(targets).astype(str).fillna("")
            indices = indices.where(indices >= 0, resolver.genes.find_indices(gene_names))
    return indices[indices >= 0]


def _build_target_gene_pairs(resolver: NameResolver, guide_table: pd.DataFrame | None) -> RequestedPairs:
    targets = _select_targets(PairOptions(), resolver).categories
    gene_indices = find_target_genes(targets, resolver, guide_table)
    gene_ids = resolver.genes.ids
    if gene_indices.empty:
        raise InputError(
            f"positive_controls: no target is named after a gene of the data. Targets are "
            f"{format_name_list(targets[:3])}, and genes {format_name_list(gene_ids[:3])}. List the pairs in a file."
        )
    labels = {"target": names.to_text(gene_indices.index), "response": names.to_text(gene_ids[gene_indices.to_numpy()])}
    return resolver.resolve_exposures(labels, gene_indices.to_numpy(np.int32)).drop_duplicates()


def _add_positive_controls(pairs: RequestedPairs, controls: RequestedPairs) -> RequestedPairs:
    """Append `controls`. One that is already in `pairs` keeps its row and changes its type, and so its BH group."""
    pair_types = pairs.labels.get("pair_type", make_constant_labels(DISCOVERY, len(pairs)))
    pair_types = pair_types.set_categories(pair_types.categories.union([POSITIVE_CONTROL]))
    control_keys = controls.pair_keys
    is_new = np.ones(len(controls), bool)
    for start in range(0, len(pairs), ROW_BATCH_SIZE):
        control_indices = control_keys.get_indexer(pairs[start : start + ROW_BATCH_SIZE].pair_keys)
        pair_types[start + np.flatnonzero(control_indices >= 0)] = POSITIVE_CONTROL
        is_new[control_indices[control_indices >= 0]] = False
    pairs = pairs.with_labels(pair_type=pair_types)
    if not is_new.any():
        return pairs
    return pairs + controls[is_new].with_labels(pair_type=make_constant_labels(POSITIVE_CONTROL, int(is_new.sum())))
