"""The immutable dataset that a config's `data` section specifies, whatever its format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from permscreen.config.schema import DataOptions
from permscreen.errors import InputError, format_name_list, suggest_names
from permscreen.io import names
from permscreen.io.barcodes import CellMatch, CellMatcher
from permscreen.io.categorical_responses import FACTOR_PATTERN, build_indicators, encode_levels, is_categorical
from permscreen.io.cell_table import join_cell_table
from permscreen.io.formats import open_stores
from permscreen.io.gene_symbols import read_gene_symbols
from permscreen.io.lane import Lane, is_per_cell
from permscreen.io.matrix_responses import MatrixResponses, make_domain_error
from permscreen.io.matrix_summary import MatrixSummary
from permscreen.io.modalities import open_lane
from permscreen.io.responses import ArrayResponses, Domain
from permscreen.io.store import Store, build_element_tree
from permscreen.io.tables import find_column, infer_column_types, parse_numbers, read_table, validate_no_total_row
from permscreen.io.totals import CellTotals

MAX_LISTED_FEATURES = 5


@dataclass(frozen=True, eq=False)
class Dataset:
    """The cells of a screen, or the samples of a table. Matrices stay in their files until they are read."""

    name: str
    obs: pd.DataFrame
    """A row for each cell or sample."""
    lanes: Mapping[str, Lane]
    """Empty for a table."""
    paths: tuple[Path, ...]
    """The input files."""
    var: pd.DataFrame = field(default_factory=pd.DataFrame)
    """A row for each response. A table has none until `with_column_responses` selects them."""
    responses: MatrixResponses | ArrayResponses = field(default_factory=lambda: ArrayResponses(np.empty((0, 0))))
    categorical_responses: Mapping[str, pd.Categorical] = field(default_factory=dict)
    """The columns of `obs` whose levels are responses."""
    expression_path: str = "X"
    """The matrix of all genes, from which totals are computed."""
    totals: CellTotals | None = None
    notes: tuple[str, ...] = ()
    """Messages for the user about choices made while opening the data."""

    @property
    def _first_lane(self) -> Lane:
        if not self.lanes:
            raise self._make_table_error()
        return next(iter(self.lanes.values()))

    def _make_table_error(self) -> InputError:
        return InputError(f"{self.name} is a plain table: it has no matrices or totals. Name its columns instead.")

    @property
    def symbols(self) -> pd.Series:
        """The symbol of each response, or an empty string."""
        return _get_symbols(self.var)

    @cached_property
    def moi(self) -> str | None:
        """`uns["moi"]` of a file or of one of its modalities, if it is `low` or `high`."""
        for lane in self.lanes.values():
            paths = ["uns/moi", *(f"mod/{name}/uns/moi" for name in lane.store.list_children("mod"))]
            for path in filter(lane.store.has_element, paths):
                value = " ".join(map(str, np.ravel(lane.store.read_element(path)))).strip().lower()
                if value in ("low", "high"):
                    return value
        return None

    @property
    def is_counts(self) -> bool:
        """Whether the responses are a matrix whose sampled values are counts."""
        return isinstance(self.responses, MatrixResponses) and all(lane.has_counts for lane in self.responses.lanes)

    @property
    def is_assay_matrix(self) -> bool:
        """Whether the responses are an assay's matrix, and not scores in `obs` or `obsm`."""
        return isinstance(self.responses, MatrixResponses) and "obsm/" not in self.responses.lanes[0].path

    @property
    def empty_droplets(self) -> NDArray[np.bool_]:
        """Whether each row is an empty droplet of an unfiltered matrix."""
        return np.zeros(len(self.obs), bool) if self.totals is None else self.totals.empty_droplets

    def get_totals(self) -> CellTotals:
        """Return the totals over all genes, even if the responses are proteins or scores."""
        if self.totals is None:
            raise self._make_table_error()
        return self.totals

    def has_element(self, path: str) -> bool:
        """Return whether the first lane has an element at `path`."""
        return bool(self.lanes) and self._first_lane.store.has_element(self._first_lane.resolve_path(path))

    def read_element(self, path: str) -> Any:
        """Read the element at `path`. A per-cell element is stacked over the lanes, and has the rows of `obs`."""
        if not is_per_cell(self._first_lane.resolve_path(path)):
            return self._first_lane.read_element(path)
        parts = [lane.read_element(path) for lane in self.lanes.values()]
        if isinstance(parts[0], pd.DataFrame):
            return pd.concat(parts).set_axis(self.obs.index)
        if len(parts) == 1:
            return parts[0]
        if np.ndim(parts[0]) == 2:
            self.read_features(path)  # Validates that the lanes have the same columns.
        if any(map(sparse.issparse, parts)):
            return sparse.vstack([sparse.csr_array(part) for part in parts], "csr")
        return np.concatenate(parts)

    def read_features(self, path: str) -> pd.DataFrame:
        """Return a row for each column of the matrix at `path`, which all lanes must share."""
        features = self._first_lane.read_features(path)
        for lane in list(self.lanes.values())[1:]:
            lane_features = lane.read_features(path).index
            if not lane_features.equals(features.index):
                unshared = features.index.symmetric_difference(lane_features)
                difference = format_name_list(unshared, MAX_LISTED_FEATURES) if len(unshared) else "their order"
                raise InputError(
                    f"{lane.store.name} and {self._first_lane.store.name} differ in the features of {path!r}: "
                    f"{difference}. Lanes need the same features, in one order."
                )
        return features

    def find_measured_cells(self, path: str) -> NDArray[np.bool_]:
        """Return whether each cell is in the modality that holds `path`."""
        return np.concatenate([lane.find_measured_cells(path) for lane in self.lanes.values()])

    def compute_response_means(self) -> NDArray[np.float64]:
        """Return the mean of each response over all rows."""
        if isinstance(self.responses, ArrayResponses):
            return np.nanmean(self.responses.values, axis=0)
        return np.sum([matrix.compute_column_sums() for matrix in self.responses.lanes], axis=0) / len(self.obs)

    @cached_property
    def cell_matcher(self) -> CellMatcher:
        """The matcher of barcodes to the rows of `obs`."""
        if len(self.lanes) < 2:
            return CellMatcher(self.obs.index, self.obs, None)
        first_barcodes, *other_barcodes = (lane.barcodes for lane in self.lanes.values())
        return CellMatcher(first_barcodes.append(other_barcodes), self.obs, self.obs["lane"])

    def match_cells(self, table: pd.DataFrame, source: object, lane: str | None = None) -> CellMatch:
        """Find the barcode column of `table`, and the cell of each row. `lane` restricts the table to one lane."""
        if lane is not None and len(self.lanes) > 1:
            if lane not in self.lanes:
                raise InputError(f"{source} is given for the unknown lane {lane!r}. {suggest_names(lane, self.lanes)}")
            table = table.assign(lane=lane)
        return self.cell_matcher.match_table(table, source)

    def with_matrix_responses(self, path: str) -> Self:
        """Return a copy whose responses are the columns of the matrix at `path`."""
        var = self.read_features(path)
        matrices = tuple(lane.open_matrix(path) for lane in self.lanes.values())
        return replace(self, var=var, responses=MatrixResponses(matrices, var.index))

    def with_column_responses(self, columns: Sequence[str]) -> Self:
        """Return a copy whose responses are these `columns` of `obs`, with NaN for missing values."""
        values = np.array([parse_numbers(self.obs[column], self.name).to_numpy() for column in columns]).T
        if np.isinf(values).any():
            row, column = np.argwhere(np.isinf(values))[0]
            raise InputError(f"{self.name}: {columns[column]!r} is infinite in row {self.obs.index[row]}. Remove it.")
        return replace(self, var=pd.DataFrame(index=pd.Index(columns, dtype=str)), responses=ArrayResponses(values))

    def with_level_responses(self, columns: Sequence[str]) -> Self:
        """Return a copy with a 0/1 response for each level of these `columns` of `obs`, after its array responses."""
        assert isinstance(self.responses, ArrayResponses)
        factors = {column: encode_levels(self.obs[column]) for column in columns}
        response_names = self.var.index.tolist()
        blocks: list[NDArray[Any]] = [self.responses.values.T] if response_names else []
        for column, levels in factors.items():
            level_names, indicators = build_indicators(column, levels)
            response_names += level_names
            blocks.append(indicators)
        var = pd.DataFrame(index=pd.Index(response_names, dtype=str))
        return replace(self, var=var, responses=ArrayResponses(np.concatenate(blocks).T), categorical_responses=factors)

    def with_gene_symbols(self, path: Path, *, is_required: bool) -> Self:
        """Return a copy in which responses with no symbol have the one that the annotation file `path` gives them.

        Unless `is_required`, only data with no symbols is changed, and a file that has none is not an error.
        """
        symbols = self.symbols
        if not is_required and (symbols != "").any():
            return self
        annotated = read_gene_symbols(path, self.var, is_required=is_required)
        if (annotated == "").all() and is_required:
            raise InputError(
                f"data.gene_symbols: {path} has a symbol for none of the data's genes, which are "
                f"{format_name_list(self.var.index[:3])}. Give the GTF that the data was aligned to."
            )
        if not is_required and ((annotated == "") | (annotated == self.var.index)).all():
            return self
        symbols = symbols.where((symbols != "") & (symbols != self.var.index), annotated.array)
        note = f"{path.name} has the symbols of {(annotated != '').sum():,} of the {len(symbols):,} genes."
        var = self.var.assign(symbol=symbols.array)
        return replace(self, var=var, paths=(*self.paths, path), notes=(*self.notes, note))

    def with_domain(self, domain: Domain) -> Self:
        """Return a copy whose responses must lie in `domain`. A matrix is sampled now and checked when loaded."""
        if isinstance(self.responses, MatrixResponses):
            for matrix in self.responses.lanes:
                is_valid = domain.contains(matrix.sampled_values)
                if not is_valid.all():
                    raise make_domain_error(matrix, float(matrix.sampled_values[is_valid.argmin()]), domain)
            return replace(self, responses=replace(self.responses, domain=domain))
        values = self.responses.values
        invalid_names = self.var.index[~(domain.contains(values) | np.isnan(values)).all(axis=0)]
        if len(invalid_names):
            raise InputError(
                f"{self.name}: {format_name_list(invalid_names)} must hold {domain.name}. "
                "Or set `test.family: gaussian`."
            )
        return self


def _get_symbols(var: pd.DataFrame) -> pd.Series:
    column = find_column(var, names.GENE_SYMBOL_COLUMNS)
    return pd.Series("", var.index) if column is None else var[column].astype(str).fillna("")


def open_dataset(data: DataOptions, adata: Any = None) -> Dataset:
    """Open the data of a config. Every command opens data through this function.

    Parameters
    ----------
    data
        The `data` section.
    adata
        An AnnData or MuData to use in place of `data.expression`. It is not modified.
    """
    if data.table is not None:
        table = infer_column_types(read_table(data.table), data.table)
        validate_no_total_row(table.iloc[:, 0], data.table)
        return Dataset(str(data.table), table, {}, (data.table,))
    cell_table = None if data.cell_table is None else read_table(data.cell_table, names.BARCODE_COLUMNS)
    if adata is not None:
        if not hasattr(adata, "obsm"):
            raise InputError(f"adata must be an AnnData or a MuData, not a {type(adata).__name__}.")
        stores = {"": Store(f"the {type(adata).__name__}", build_element_tree(adata))}
    elif data.expression is None:
        raise InputError("The config names no data. Set data.expression to a screen, or data.table to a table.")
    else:
        stores = open_stores(data.expression, cell_table)
    dataset = _stack_lanes(stores, data)
    if cell_table is not None and data.cell_table is not None:
        obs, notes = join_cell_table(dataset.cell_matcher, cell_table, data.cell_table)
        dataset = replace(dataset, obs=obs, paths=(*dataset.paths, data.cell_table), notes=(*dataset.notes, *notes))
    dataset = _select_responses(dataset, data.responses)
    if data.gene_symbols is not None and dataset.is_assay_matrix:
        dataset = dataset.with_gene_symbols(data.gene_symbols, is_required=data.responses is None)
    return _add_totals(dataset, data.library_size)


def _stack_lanes(stores: Mapping[str, Store], data: DataOptions) -> Dataset:
    """Concatenate the cells. If lanes share barcodes, each cell's name is prefixed with its lane."""
    opened = {name: open_lane(store, data.modality, data.layer) for name, store in stores.items()}
    lanes = {name: lane for name, (lane, _) in opened.items()}
    first_lane, expression_path = next(iter(opened.values()))
    obs = first_lane.obs
    if len(lanes) > 1:
        obs = pd.concat([lane.obs for lane in lanes.values()]).rename(columns={"lane": "lane_in_file"})
        codes = np.repeat(np.arange(len(lanes)), [len(lane.obs) for lane in lanes.values()])
        obs["lane"] = pd.Categorical.from_codes(codes, pd.Index(lanes))
        if obs.index.has_duplicates:
            obs.index = pd.Index(obs["lane"].astype(str)).rename(None) + "_" + obs.index
    notes = tuple(
        f"The modality {modality!r} of {lane.store.name} is not used: its observations do not match the cells."
        for lane in lanes.values()
        for modality in lane.unrelated_modalities
    )
    name = ", ".join(str(store.name) for store in stores.values())
    paths = tuple(dict.fromkeys(file for store in stores.values() for file in store.files))
    return Dataset(name, obs, lanes, paths, expression_path=expression_path, notes=notes)


def _select_responses(dataset: Dataset, responses: str | Sequence[str] | None) -> Dataset:
    patterns = [responses] if isinstance(responses, str) else list(responses or [])
    if not patterns:
        return dataset.with_matrix_responses(dataset.expression_path)
    if len(patterns) == 1 and patterns[0] not in dataset.obs and "/" in patterns[0].removeprefix("obs/"):
        return dataset.with_matrix_responses(patterns[0])
    columns: list[str] = []
    factors: list[str] = []
    for text in patterns:
        factor_match = None if text in dataset.obs else FACTOR_PATTERN.fullmatch(text)
        pattern = (factor_match[1].strip() if factor_match else text).removeprefix("obs/")
        matches = [name for name in dataset.obs.columns if fnmatchcase(name, pattern)]
        if pattern in dataset.obs:
            matches = [pattern]
        if not matches:
            hint = suggest_names(pattern, dataset.obs.columns)
            raise InputError(f"data.responses: the cells have no column {pattern!r}. {hint}")
        for name in matches:
            (factors if factor_match or is_categorical(dataset.obs[name], dataset.name) else columns).append(name)
    if columns:
        dataset = dataset.with_column_responses(list(dict.fromkeys(columns)))
    assert isinstance(dataset.responses, ArrayResponses)
    incomplete_names = dataset.var.index[np.isnan(dataset.responses.values).any(axis=0)]
    if len(incomplete_names):
        raise InputError(
            f"data.responses: {format_name_list(incomplete_names)} is missing for some cells. "
            "Remove them, or fill it in."
        )
    return dataset.with_level_responses(factors) if factors else dataset


def _add_totals(dataset: Dataset, library_column: str | None) -> Dataset:
    """Attach the totals, after renaming library size columns that hold other counts, such as guide UMIs."""
    features = dataset.read_features(dataset.expression_path)
    symbols = _get_symbols(dataset.var if features.index.equals(dataset.var.index) else features)
    matrices = [lane.open_matrix(dataset.expression_path) for lane in dataset.lanes.values()]
    summary = MatrixSummary(matrices, symbols.where(symbols != "", symbols.index))
    obs = dataset.obs
    notes = list(dataset.notes)
    while library_column is None and dataset.is_assay_matrix:
        name = find_column(obs, names.LIBRARY_SIZE_COLUMNS)
        if name is None or not summary.is_partial_total(obs[name]):
            break
        obs = obs.rename(columns={name: f"partial_{name}"})
        notes.append(
            f"{name!r} is not used as the library size, because it has under half of the cells' counts. "
            f"It is renamed 'partial_{name}'. To use it anyway, set `data.library_size: {name}`."
        )
    return replace(dataset, obs=obs, totals=CellTotals(obs, summary, library_column), notes=tuple(notes))
