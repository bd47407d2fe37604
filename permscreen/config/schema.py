"""The config sections that specify the data and the comparisons. The config reference documents each key."""

from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from permscreen.config.assignment import AssignmentOptions
from permscreen.config.fields import FilePath, Name, Names, TableSource, resolve_path
from permscreen.config.power import PowerOptions
from permscreen.config.section import ConfigSection
from permscreen.config.settings import Settings

type Count = Annotated[int, Field(ge=0)]

PERTURBATION_SOURCE_KEYS = ("column", "matrix", "guides", "calls")
DEFAULT_MIN_CELLS_PER_UNIT = 10
MAX_GUIDE_SD = 10
LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".gz", ".xlsx")
"""A value of `pairs.targets` or `pairs.genes` with one of these suffixes is a file of names."""
PERTURBATION_KEY_DEPENDENCIES = {
    "guide_column": "column",
    "names": "matrix",
    "assignment": "guides",
    "control_matrix": "matrix",
    "control_names": "control_matrix",
}
"""For each key of `perturbations` that is valid only beside another, that other key."""


class DataOptions(ConfigSection):
    """The `data` section. `expression` is optional if the Python API is given an AnnData or MuData."""

    expression: FilePath | dict[Name, FilePath] | None = None
    table: FilePath | None = None
    modality: Name | None = None
    layer: Name | None = None
    responses: Name | list[Name] | None = None
    cell_table: FilePath | None = None
    gene_symbols: FilePath | None = None
    library_size: Name | None = None
    normalization: Literal["auto", "none"] = "auto"

    @model_validator(mode="after")
    def _validate_single_source(self) -> Self:
        other_keys = [key for key, value in self if key != "table" and value not in (None, "auto")]
        if self.table and other_keys:
            raise ValueError(f"has `table`, which holds all the data. Remove `{other_keys[0]}`")
        if self.expression == {}:
            raise ValueError("has an `expression` with no lanes")
        return self


class GuideColumns(ConfigSection):
    """The column names of a table of calls or guides, where they are not to be selected by content."""

    guide: Name | None = None
    target: Name | None = None


class PerturbationOptions(ConfigSection):
    """The `perturbations` section: the source of each cell's labels, the controls and the comparison group."""

    column: Name | None = None
    guide_column: Name | None = None
    matrix: Name | None = None
    names: Name | None = None
    guides: Name | None = None
    assignment: AssignmentOptions | None = None
    calls: FilePath | dict[Name, FilePath] | None = None
    calls_columns: GuideColumns = Field(default_factory=GuideColumns)
    guide_table: TableSource | None = None
    guide_table_columns: GuideColumns = Field(default_factory=GuideColumns)
    min_posterior: Annotated[float, Field(gt=0, le=1)] = 0.8
    placeholders: Names | None = None
    control: Names = Field(default_factory=list)
    control_matrix: Name | None = None
    control_names: Name | None = None
    moi: Literal["low", "high"] | None = None
    compare_with: Literal["control", "rest"] | None = None
    versus: Name | None = None
    separator: Annotated[Name, Field(min_length=1)] | None = None
    multiple: Literal["drop", "combine", "each"] = "drop"
    level: Literal["target", "guide"] = "target"
    dose: Name | None = None
    unit: Names = Field(default_factory=list)
    min_cells_per_unit: int = Field(default=DEFAULT_MIN_CELLS_PER_UNIT, ge=1)
    guide_variation: Literal["auto", "none"] | Annotated[float, Field(ge=0, le=MAX_GUIDE_SD)] = "auto"

    @property
    def source_key(self) -> str:
        """The one of `PERTURBATION_SOURCE_KEYS` that is set."""
        return next(key for key in PERTURBATION_SOURCE_KEYS if getattr(self, key))

    @property
    def assignment_options(self) -> AssignmentOptions:
        """`assignment`, or its defaults."""
        return self.assignment or AssignmentOptions()

    @model_validator(mode="after")
    def _validate_key_combination(self) -> Self:
        if sum(bool(getattr(self, key)) for key in PERTURBATION_SOURCE_KEYS) != 1:
            raise ValueError("needs exactly one of `column`, `matrix`, `guides` and `calls`")
        for key, required_key in PERTURBATION_KEY_DEPENDENCIES.items():
            if getattr(self, key) and not getattr(self, required_key):
                raise ValueError(f"has `{key}`, which goes only with `{required_key}`")
        if self.min_cells_per_unit != DEFAULT_MIN_CELLS_PER_UNIT and self.unit in ([], ["cell"]):
            raise ValueError("has `min_cells_per_unit`, which goes only with a `unit` that names samples")
        if self.versus and self.compare_with == "rest":
            raise ValueError("has both `versus` and `compare_with: rest`. Keep one")
        return self


class Bounds(ConfigSection):
    """The inclusive range of a numeric column."""

    min: float | None = None
    max: float | None = None


class CellOptions(ConfigSection):
    """The `cells` section: quality control filters."""

    keep: dict[Name, Names] = Field(default_factory=dict)
    drop: dict[Name, Names] = Field(default_factory=dict)
    bounds: dict[Name, Bounds] = Field(default_factory=dict)
    min_umis: Count | None = None
    max_umis: Count | None = None
    min_genes: Count | None = None
    max_genes: Count | None = None
    max_mito: Annotated[float, Field(ge=0, le=1)] | None = None


class CisOptions(ConfigSection):
    """The `pairs.cis` section: pairs by genomic distance, in base pairs."""

    distance: Count = 500_000
    genes: FilePath | None = None


class PairColumns(ConfigSection):
    """The `pairs.columns` section: the column names of a pairs table."""

    target: Name | None = None
    gene: Name | None = None
    guide: Name | None = None
    pair_type: Name | None = None


class PairOptions(ConfigSection):
    """The `pairs` section: `file`, `inline`, `cis` or all pairs, filtered by `targets`, `genes` and `min_mean`."""

    file: TableSource | None = None
    columns: PairColumns = Field(default_factory=PairColumns)
    inline: Annotated[list[dict[Name, Name]], Field(min_length=1)] | None = None
    cis: CisOptions | None = None
    targets: Names | Path | None = None
    genes: Names | Path | None = None
    min_mean: Annotated[float, Field(ge=0)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_short_forms(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return {"inline": value}
        if isinstance(value, str | PathLike):
            return {} if value == "all" else {"file": value}
        return value

    @field_validator("inline", mode="before")
    @classmethod
    def _convert_rows_to_mappings(cls, rows: Any) -> Any:
        if not isinstance(rows, list | tuple):
            return rows
        for row_number, row in enumerate(rows, start=1):
            if not (isinstance(row, dict) or (isinstance(row, list | tuple) and len(row) == 2)):
                raise ValueError(f"entry {row_number} should be [TARGET, GENE] or {{target: TARGET, gene: GENE}}")
        return [row if isinstance(row, dict) else {"target": row[0], "gene": row[1]} for row in rows]

    @field_validator("targets", "genes", mode="before")
    @classmethod
    def _resolve_name_file(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, PathLike) or (isinstance(value, str) and value.lower().endswith(LIST_SUFFIXES)):
            return resolve_path(value, info)
        return None if value == "all" else value

    @model_validator(mode="after")
    def _validate_single_source(self) -> Self:
        if sum(source is not None for source in (self.file, self.inline, self.cis)) > 1:
            raise ValueError("takes only one of `file`, `inline` and `cis`")
        return self


class ContrastOptions(ConfigSection):
    """The `contrast` section: the effect in the first of `levels` of a cell column, minus that in the second."""

    column: Name
    levels: Names

    @field_validator("levels")
    @classmethod
    def _validate_level_count(cls, levels: list[str]) -> list[str]:
        if len(levels) != 2 or levels[0] == levels[1]:
            raise ValueError("should be two different values of the column, as in [stimulated, unstimulated]")
        return levels


class Config(Settings):
    """A validated config."""

    data: DataOptions = Field(default_factory=DataOptions)
    perturbations: PerturbationOptions | None = None
    exposures: Names = Field(default_factory=list)
    responses: Names = Field(default_factory=list)
    cells: CellOptions = Field(default_factory=CellOptions)
    covariates: Names = Field(default_factory=lambda: ["auto"])
    pairs: PairOptions = Field(default_factory=PairOptions)
    positive_controls: Literal["own_gene"] | TableSource | None = None
    by: Names = Field(default_factory=list)
    contrast: ContrastOptions | None = None
    interactions: Literal["all"] | list[list[Name]] | None = None
    gene_sets: FilePath | None = None
    min_cells: Annotated[int, Field(ge=1)] = 1
    power: PowerOptions = Field(default_factory=PowerOptions)
    report: bool = True
    format: Literal["tsv", "parquet"] = "tsv"
    output: FilePath = Field(default=Path("results"), validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_null_keys(cls, document: Any) -> Any:
        """Treat null as unset: YAML parses a section with no keys as null, and `--set key=null` unsets a key."""
        if not isinstance(document, dict):
            return document
        sections = {}
        for name, section in document.items():
            if isinstance(section, dict):
                sections[name] = {key: value for key, value in section.items() if value is not None}
            elif section is not None or name not in cls.model_fields:
                sections[name] = section
        return sections

    @field_validator("covariates")
    @classmethod
    def _parse_no_covariates(cls, terms: list[str]) -> list[str]:
        return [] if terms == ["none"] else terms

    @field_validator("interactions", mode="before")
    @classmethod
    def _validate_target_pairs(cls, value: Any) -> Any:
        if value in (None, "all"):
            return value
        if not isinstance(value, list | tuple) or not value:
            raise ValueError("should be `all`, or a list of pairs of targets, as in [[SET, KLF1]]")
        for number, pair in enumerate(value, start=1):
            if not isinstance(pair, list | tuple) or len(pair) != 2 or str(pair[0]) == str(pair[1]):
                raise ValueError(f"entry {number} should be two different targets, as in [[SET, KLF1]]")
        return value

    @field_validator("output")
    @classmethod
    def _validate_output_directory(cls, directory: Path) -> Path:
        for path in (directory, *directory.parents):
            if path.is_file():
                raise ValueError(f"should be a directory, but {path} is a file")
        return directory

    @model_validator(mode="after")
    def _validate_data_kind(self) -> Self:
        if self.data.table is None and self.perturbations is None:
            raise ValueError("`perturbations` is required: it specifies the perturbation labels of the cells")
        if self.data.table is None and (self.exposures or self.responses):
            raise ValueError("`exposures` and `responses` go with `data.table`. For a screen, see `data.responses`")
        if self.data.table and self.gene_sets:
            raise ValueError("`gene_sets` goes with a screen, and not with `data.table`")
        if self.data.table and (self.perturbations or not self.exposures or not self.responses):
            raise ValueError("`data.table` needs `exposures` and `responses`, and no `perturbations`")
        if self.data.table and (self.contrast or self.interactions):
            raise ValueError("`contrast` and `interactions` need a screen with `perturbations`, not `data.table`")
        return self
