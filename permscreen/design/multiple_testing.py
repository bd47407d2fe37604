"""Which statistic a run uses, which targets it tests, and where the weights of BH come from.

These choices depend on the config and the plan alone, so that every shard makes the same ones.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from permscreen.config import Config
from permscreen.design.plan import MultipleTestingPlan, PlannedPairs
from permscreen.errors import InputError, suggest_names
from permscreen.screen.analysis import Analysis, Ints
from permscreen.screen.methods.centered_choice import CENTERED_LOSSES, find_centering_obstacle, uses_centered_statistic
from permscreen.screen.status import Status

MIN_TARGET_RESPONSES = 30
"""With fewer, `target_test: auto` does not test a target, and no weights are learned for it."""
MIN_WEIGHTED_TARGETS = 5
MIN_WEIGHTED_RESPONSES = 50
MIN_WEIGHTED_DENSITY = 0.5
"""The fraction of the targets x responses matrix that must be requested. Cis pairs fill far less."""
MIN_RELATIVE_PRIOR = 1e-3
"""A pair's draws grow as the inverse of its weight."""
SLICE_PAIRS = 2**22


def resolve_statistic(config: Config, analyses: Sequence[Analysis]) -> Config:
    """Return `config` with `test.exposure_fit` resolved, and with the default `resampling.losses` of that choice."""
    exposure_fit = config.test.exposure_fit
    obstacles = [find_centering_obstacle(analysis, config) for analysis in analyses]
    if exposure_fit == "strata" and all(obstacles):
        raise InputError(f"test.exposure_fit: `strata` {obstacles[0]}. Use `test.exposure_fit: auto`.")
    if exposure_fit == "auto":
        options = config.perturbations
        is_cell_screen = options is not None and options.unit in ([], ["cell"])
        is_centered = is_cell_screen and config.resampling.strata != "none" and not all(obstacles)
        exposure_fit = "strata" if is_centered else "covariates"
    resampling = config.resampling
    if exposure_fit == "strata" and "losses" not in resampling.model_fields_set:
        resampling = resampling.model_copy(update={"losses": CENTERED_LOSSES})
    test = config.test.model_copy(update={"exposure_fit": exposure_fit})
    return config.model_copy(update={"test": test, "resampling": resampling})


def find_own_gene_pairs(pairs: PlannedPairs, target_genes: Mapping[str, str]) -> Ints:
    """Return the pairs of a target with the gene that it is named after."""
    if not target_genes:
        return np.empty(0, np.intp)
    targets = pairs.labels["target"].array
    responses = pairs.labels["response"].array
    assert isinstance(targets, pd.Categorical)
    assert isinstance(responses, pd.Categorical)
    own_codes = responses.categories.get_indexer(pd.Index(map(target_genes.get, targets.categories), dtype=str))
    return np.flatnonzero(
        (own_codes.astype(responses.codes.dtype)[targets.codes] == responses.codes) & (responses.codes >= 0)
    )


def plan_multiple_testing(
    config: Config, analyses: Sequence[Analysis], pairs: PlannedPairs, target_genes: Mapping[str, str]
) -> MultipleTestingPlan:
    """Resolve `target_test` and `multiple_testing.weights`. `config` must come from `resolve_statistic`."""
    first_targets = np.cumsum([0, *(len(analysis.exposures) for analysis in analyses)], dtype=np.int32)
    is_centered = np.array([uses_centered_statistic(analysis, config) for analysis in analyses])
    if config.target_test is True and not is_centered.any():
        raise InputError(
            "target_test: true needs the score test of treated against untreated cells, with `test.exposure_fit: "
            "strata`. Set `target_test: auto`."
        )
    is_pooled = (pairs.status == Status.TESTED) & is_centered[pairs.subset_index]
    is_pooled[find_own_gene_pairs(pairs, target_genes)] = False
    if "pair_type" in pairs.labels:
        is_pooled &= (pairs.labels["pair_type"] != "positive_control").to_numpy()

    pair_counts, has_response = _count_pooled_pairs(pairs, is_pooled, first_targets)
    min_responses = {"auto": MIN_TARGET_RESPONSES, True: 1, False: np.inf}[config.target_test]
    weights = config.multiple_testing.weights
    blocks = _find_learned_blocks(pair_counts, has_response, first_targets) if weights == "auto" else ()
    prior_weights = None if weights in ("auto", "none") else _read_prior_weights(pairs, weights)
    return MultipleTestingPlan(
        first_targets=first_targets,
        is_pooled=is_pooled,
        is_target_tested=pair_counts.sum(axis=0) >= min_responses,
        learned_blocks=blocks,
        prior_weights=prior_weights,
        weight_source="learned" if blocks else "none" if prior_weights is None else "prior",
        weight_reason=_describe_weights(weights, is_learned=bool(blocks), is_centered=bool(is_centered.any())),
    )


def _count_pooled_pairs(
    pairs: PlannedPairs, is_pooled: NDArray[np.bool_], first_targets: Ints
) -> tuple[Ints, NDArray[np.bool_]]:
    """Return the pooled pairs of each (BH group, target), and which (BH group, response) combinations have any."""
    group_count = int(pairs.fdr_group.max()) + 1
    pair_counts = np.zeros(group_count * int(first_targets[-1]), np.int64)
    has_response = np.zeros((group_count, int(pairs.response_index.max()) + 1), bool)
    for start in range(0, len(pairs), SLICE_PAIRS):
        indices = start + np.flatnonzero(is_pooled[start : start + SLICE_PAIRS])
        groups = pairs.fdr_group[indices]
        targets = first_targets[pairs.subset_index[indices]] + pairs.exposure_index[indices]
        pair_counts += np.bincount(groups * first_targets[-1] + targets, minlength=len(pair_counts))
        has_response[groups, pairs.response_index[indices]] = True
    return pair_counts.reshape(group_count, -1), has_response


def _find_learned_blocks(
    pair_counts: Ints, has_response: NDArray[np.bool_], first_targets: Ints
) -> tuple[tuple[int, int], ...]:
    blocks = []
    for subset_index in range(len(first_targets) - 1):
        for group, response_count in enumerate(has_response.sum(axis=1)):
            counts = pair_counts[group, first_targets[subset_index] : first_targets[subset_index + 1]]
            target_count = np.count_nonzero(counts)
            is_large = target_count >= MIN_WEIGHTED_TARGETS and response_count >= MIN_WEIGHTED_RESPONSES
            if is_large and counts.sum() >= MIN_WEIGHTED_DENSITY * target_count * response_count:
                blocks.append((subset_index, group))
    return tuple(blocks)


def _describe_weights(weights: str, *, is_learned: bool, is_centered: bool) -> str:
    if is_learned:
        return "BH is weighted by each pair's information, its target's activity and the effects of similar targets."
    if weights == "none":
        return "BH is unweighted, as `multiple_testing.weights` is `none`."
    if weights != "auto":
        return f"BH is weighted by the column {weights!r} of the pairs."
    if not is_centered:
        return "BH is unweighted: weights are learned only for the score test of cells, with `exposure_fit: strata`."
    return (
        f"BH is unweighted: learning weights needs at least {MIN_WEIGHTED_TARGETS} targets that are tested against "
        f"the same {MIN_WEIGHTED_RESPONSES} or more responses."
    )


def _read_prior_weights(pairs: PlannedPairs, name: str) -> NDArray[np.float32]:
    """Return the numbers in the pairs' column `name`, relative to the mean of their BH group."""
    key = "multiple_testing.weights"
    if name not in pairs.labels:
        choices = ["auto", "none", *pairs.labels.columns.drop(["target", "response"])]
        raise InputError(f"{key}: the pairs have no column {name!r}. {suggest_names(name, choices)}")
    column = pairs.labels[name].cat
    numbers = pd.to_numeric(pd.Series(column.categories), errors="coerce").to_numpy(np.float64)
    weights = np.append(numbers, np.nan)[column.codes]
    if "pair_type" in pairs.labels:  # `positive_controls` adds pairs that the pairs file lacks
        is_added = (pairs.labels["pair_type"] == "positive_control").to_numpy() & (column.codes < 0)
        weights[is_added] = np.nanmean(weights) if np.isfinite(weights).any() else np.nan
    is_valid = np.isfinite(weights) & (weights > 0)
    if is_valid.all():
        weights /= pd.Series(weights).groupby(pairs.fdr_group).transform("mean").to_numpy()
        is_valid = weights >= MIN_RELATIVE_PRIOR
    if not is_valid.all():
        row = pairs.labels.iloc[int(is_valid.argmin())]
        value = "empty" if pd.isna(row[name]) else repr(row[name])
        raise InputError(
            f"{key}: the column {name!r} is {value} for the pair {row['target']}, {row['response']}. Give every pair a "
            f"positive number that is at least {MIN_RELATIVE_PRIOR:g} times the mean, or remove the pair."
        )
    return weights.astype(np.float32)
