"""The syntax of perturbation labels: control names, placeholders, and labels that join several perturbations."""

import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pandas as pd

from permscreen.design import names
from permscreen.design.factors import Mask
from permscreen.design.pairs.genes import GeneIndex
from permscreen.design.perturbations.membership import MembershipMatrix, build_incidence_matrix

_GUIDE_PREFIX = r"(?:(?:sg|sgrna|grna)[-_ ]?)?"
_GUIDE_SUFFIX = r"(?:[-_|.# ]?(?:sgrna|grna|guide|sg|g)?[-_]?\d++){0,3}"
_NON_TARGETING_STEM = r"non?[-_. ]?target(?:ing)?(?:[-_. ]?(?:control|ctrl))?(?:guidefor(?:human|mouse))?|ntc?"
_GENERIC_STEM = r"(?:neg(?:ative)?[-_. ]?)?(?:control|ctrl)"
NON_TARGETING_PATTERN = re.compile(f"{_GUIDE_PREFIX}(?:{_NON_TARGETING_STEM}){_GUIDE_SUFFIX}", re.IGNORECASE)
CONTROL_PATTERN = re.compile(f"{_GUIDE_PREFIX}(?:{_NON_TARGETING_STEM}|{_GENERIC_STEM}){_GUIDE_SUFFIX}", re.IGNORECASE)
NON_TARGETING_PREFIX = re.compile(r"non[-_ ]?targeting", re.IGNORECASE)
VEHICLE_PATTERN = re.compile(
    rf"(dmso|vehicle|untreated|mock|pbs|scrambled?|safe[-_ ]?harbou?r){_GUIDE_SUFFIX}", re.IGNORECASE
)
PLACEHOLDER_PATTERN = re.compile(
    r"[-*?.]+|n/a|null|multiplets?|doublets?|multi|multiple(?:[-_. ]?(?:guide|grna|sgrna|target)s?)?|negatives?"
    r"|ambiguous|unknown|undetermined|unidentified|undetected|uncalled|unlabell?ed"
    r"|not[-_. ]?(?:assigned|detected|called)|no[-_. ]?(?:guide|grna|sgrna|call|assignment)s?(?:[-_. ]detected)?",
    re.IGNORECASE,
)
"""Labels that guide callers and demultiplexers give to cells with an unknown perturbation."""

SEPARATORS = ("|", "+", ";", ",", "--", "__", "&")
WEAK_SEPARATORS = ("_", "/", ":", " ")
"""These also occur inside single names, so they need stronger evidence."""
MIN_KNOWN_PART_FRACTION = 0.5


def match_names(pattern: re.Pattern[str], labels: Iterable[str]) -> Mask:
    """Return a mask of the labels that match `pattern` in full."""
    return np.array([pattern.fullmatch(label) is not None for label in labels], bool)


def is_control_name(label: str) -> bool:
    """Return whether `label` is a conventional control name, with an optional guide prefix and number."""
    return CONTROL_PATTERN.fullmatch(label) is not None


def split_tokens(label: str) -> list[str]:
    """Return the alphanumeric runs of `label` that are not numbers."""
    return [token for token in re.findall(r"[^\W_]+", label) if not token.isdigit()]


def split_labels(labels: MembershipMatrix, separator: str | None, atomic_names: Collection[str]) -> MembershipMatrix:
    """Assign the cells of `A|B` to both `A` and `B`.

    Parameters
    ----------
    labels : MembershipMatrix, shape (cells, labels)
    separator : str or None
        None leaves the labels unchanged.
    atomic_names : collection of str
        Names that contain the separator and are not split. Neither are control names such as `non-targeting|3`.
    """
    if separator is None:
        return labels
    part_lists = [
        [label] if label in atomic_names or is_control_name(label) else label.split(separator) for label in labels.names
    ]
    parts = pd.Series(part_lists, dtype=object).explode()
    part_labels = names.to_labels(parts)
    shape = (len(labels), len(part_labels.categories))
    incidence = build_incidence_matrix(parts.index.to_numpy(), part_labels.codes, shape)
    return labels.merge_columns(MembershipMatrix(part_labels.categories, incidence))


def find_separator(labels: pd.Index, genes: GeneIndex) -> str | None:
    """Return the separator that splits most joined labels into other labels, controls or genes, if there is one."""
    label_set = set(labels)
    joined_labels = [label for label in labels if not is_control_name(label) and label not in genes]

    def is_target(part: str) -> bool:
        return not is_control_name(part) and (part in label_set or part in genes)

    for separator in SEPARATORS + WEAK_SEPARATORS:
        part_lists = [_split_parts(label, separator) for label in joined_labels if separator in label]
        is_known = [[is_target(part) or is_control_name(part) for part in parts] for parts in part_lists]
        if not part_lists:
            continue
        if separator in SEPARATORS:
            is_separator = bool(np.concatenate(is_known).mean() > MIN_KNOWN_PART_FRACTION)
        else:
            # `KLF1_ctrl` alone may denote a condition, so two targets must be joined somewhere.
            has_target_pair = any(sum(map(is_target, parts)) > 1 for parts in part_lists)
            is_separator = has_target_pair and float(np.mean([all(row) for row in is_known])) > MIN_KNOWN_PART_FRACTION
        if is_separator:
            return separator
    return None


def _split_parts(label: str, separator: str) -> list[str]:
    return [part.strip() for part in label.split(separator)]


def find_control_joins(labels: pd.Index, control_patterns: Sequence[str], genes: GeneIndex) -> dict[str, str]:
    """Map each label that joins a control to something else to the remainder: `A+ctrl` to `A`, `NT+NT` to `NT`.

    A label that `control_patterns` selects is left unchanged, unless its remainder is another label or a gene.
    """
    label_set = set(labels)
    remainders = {}
    for label in labels:
        separator = next((separator for separator in SEPARATORS if separator in label), None)
        if separator is None or is_control_name(label):
            continue
        parts = _split_parts(label, separator)
        target_parts = [part for part in parts if not is_control_name(part) and part not in control_patterns]
        remainder = separator.join(target_parts)
        if len(target_parts) == len(parts) or not all(map(split_tokens, target_parts)):
            continue
        is_selected = any(names.match_pattern(pattern, pd.Index([label]))[0] for pattern in control_patterns)
        if not is_selected or remainder in label_set or remainder in genes:
            remainders[label] = remainder or parts[0]
    return remainders


def find_placeholders(labels: pd.Index, configured: Sequence[str] | None, exempt_names: Collection[str]) -> Mask:
    """Return a mask of the labels that denote an unknown perturbation.

    Parameters
    ----------
    labels : Index
    configured : sequence of str or None
        `perturbations.placeholders`, as exact labels. None selects those that match `PLACEHOLDER_PATTERN`.
    exempt_names : collection of str
        Labels that the config or the guide table declares as controls, guides or targets.
    """
    if configured is not None:
        return np.asarray(labels.isin(configured))
    return match_names(PLACEHOLDER_PATTERN, labels) & ~labels.isin(list(exempt_names))
