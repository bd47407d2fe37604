"""Lookup of responses by id or symbol."""

import re
from collections.abc import Iterable
from functools import cached_property

import numpy as np
import pandas as pd

from permscreen.design import names
from permscreen.design.factors import Mask
from permscreen.io.dataset import Dataset
from permscreen.io.names import GENE_ID_COLUMNS, VERSIONED_ID_PATTERN
from permscreen.io.tables import find_column
from permscreen.screen.analysis import Ints

UNKNOWN = -1
AMBIGUOUS = -2
PROMOTER_SUFFIX_PATTERN = re.compile(r"[_-](tss|promoter)$", re.IGNORECASE)


class GeneIndex:
    """Maps names to response indices.

    Precedence: the index of `var`, its id column, symbols, then ids without their version.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.var = dataset.var
        self.ids = pd.Index(dataset.var.index, dtype=str)
        self.symbols = pd.Index(dataset.symbols, dtype=str)

    def __contains__(self, name: str) -> bool:
        return self._find_index(name) != UNKNOWN

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        id_lists = [self.ids.tolist()]
        if id_column := find_column(self.var, GENE_ID_COLUMNS):
            id_lists.append(self.var[id_column].astype(str).fillna("").tolist())
        symbols = self.symbols.tolist() if (self.symbols != "").any() else []
        unversioned_lists = [map(_remove_version, ids) for ids in id_lists if "." in "".join(ids)]
        index_by_name: dict[str, int] = {}
        for name_list in [*id_lists, symbols, *unversioned_lists]:
            index_by_name = _index_names(name_list) | index_by_name
        return index_by_name | {"": UNKNOWN}

    def _find_index(self, name: str) -> int:
        return self._index_by_name.get(name if name in self._index_by_name else _remove_version(name), UNKNOWN)

    def find_indices(self, gene_names: Iterable[str]) -> Ints:
        """Return the index of each name, `UNKNOWN`, or `AMBIGUOUS` if it fits several genes."""
        return np.array([self._find_index(name) for name in gene_names], np.intp)

    def find_by_target_name(self, targets: Iterable[str]) -> Ints:
        """Like `find_indices`, but `STAT1_TSS` and `STAT1_promoter` also give the index of `STAT1`."""
        return self.find_indices(name if name in self else PROMOTER_SUFFIX_PATTERN.sub("", name) for name in targets)

    def match_pattern(self, pattern: str) -> Mask:
        """Return a mask of the genes whose id or symbol matches a name or glob."""
        matches_symbol = names.match_pattern(pattern, self.symbols) & (self.symbols != "")
        return names.match_pattern(pattern, self.ids) | matches_symbol


def _index_names(gene_names: Iterable[str]) -> dict[str, int]:
    index_by_name: dict[str, int] = {}
    for index, name in enumerate(map(names.format_label, gene_names)):
        index_by_name[name] = AMBIGUOUS if name in index_by_name else index
    return index_by_name


def _remove_version(name: str) -> str:
    match = VERSIONED_ID_PATTERN.fullmatch(name)
    return match[1] if match else name
