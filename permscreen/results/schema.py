"""The output schema: every table, and the name, type and meaning of every column.

To add a column, add one `Column` to its table, and its values where that table is built (for pairs, in
`tables._build_test_columns`). To add a table, add one `TableSchema` to `TABLES`. Type conversion, reading, file
ownership and the prefix of clashing labels follow from these entries.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from permscreen.config import Config


class ColumnType(Enum):
    TEXT = "text"
    INTEGER = "integer"
    FLOAT = "float"
    BOOLEAN = "boolean"


TEXT = ColumnType.TEXT
INTEGER = ColumnType.INTEGER
FLOAT = ColumnType.FLOAT
BOOLEAN = ColumnType.BOOLEAN


class Column(NamedTuple):
    """One output column. A stored table that lacks a required column is corrupt."""

    name: str
    type: ColumnType
    description: str
    required: bool = False


@dataclass(frozen=True)
class TableSchema:
    """One output table.

    Attributes
    ----------
    name
        The file name without its suffix, and the table's key in the Python API.
    command
        The command that writes the table.
    labels
        The columns that identify a row. Labels from the user's data (`by`, the pairs file) follow them, as text.
    values
        The computed columns, which follow all labels.
    value_pattern
        A regular expression for further float columns, whose names depend on the config.
    row_count_key
        The key in the record's `counts` that equals the number of rows, if there is one.
    is_requested
        Whether a config can produce the table. If not, a user's file of that name does not block the command.
    """

    name: str
    command: str
    labels: tuple[Column, ...]
    values: tuple[Column, ...]
    value_pattern: str | None = None
    row_count_key: str | None = None
    is_requested: Callable[[Config], bool] = lambda config: True

    @cached_property
    def columns(self) -> dict[str, Column]:
        return {column.name: column for column in (*self.labels, *self.values)}

    def get_value_type(self, name: str) -> ColumnType | None:
        """Return the type of the computed column `name`, or None if the table has no such column."""
        if self.value_pattern and re.fullmatch(self.value_pattern, name):
            return FLOAT
        return next((column.type for column in self.values if column.name == name), None)


def _define_effect_columns(pattern: str, description: str) -> tuple[Column, ...]:
    """Return a column under both names of the effect: `log2_fold_change` with the log link, else `effect`."""
    return tuple(Column(pattern.format(effect), FLOAT, description) for effect in ("log2_fold_change", "effect"))


TARGET = Column("target", TEXT, "The perturbation target or exposure.", required=True)
GUIDE = Column("guide", TEXT, "The guide.")
STATUS = Column("status", TEXT, "`tested`, or the reason why the pair was not.", required=True)
TREATED_COUNT = Column("n_treated", INTEGER, "Treated cells, samples or table rows.", required=True)
CELL_COUNT = Column("n_cells", INTEGER, "Treated cells, or samples where `perturbations.unit` is set.")
OWN_GENE_EFFECT = _define_effect_columns("own_gene_{}", "The effect on the gene that the target is named after.")

PAIR_LABELS = (
    TARGET,
    GUIDE,
    Column("response", TEXT, "The gene or other response.", required=True),
    Column("response_name", TEXT, "The gene symbol."),
    Column("pair_type", TEXT, "The pair's BH group."),
    Column("distance", INTEGER, "Bases from the target to the gene start. Text if a pairs file has other values."),
    Column("n_set_genes", INTEGER, "The gene set's genes in the data, other than the target's own."),
)
TEST_VALUES = (
    STATUS,
    TREATED_COUNT,
    Column("n_comparison", INTEGER, "Comparison cells, samples or table rows."),
    Column("n_nonzero_treated", INTEGER, "Treated cells with a non-zero response."),
    Column("mean_comparison", FLOAT, "The mean response of the comparison cells."),
    Column("share_treated", FLOAT, "The treated side's share of a level of a categorical response."),
    Column("share_comparison", FLOAT, "The comparison side's share of that level."),
    *_define_effect_columns("{}", "The effect, adjusted for the covariates."),
    Column("standard_error", FLOAT, "The standard error of the effect."),
    *_define_effect_columns("{}_low", "The lower end of the effect's 95% interval."),
    *_define_effect_columns("{}_high", "The upper end of the effect's 95% interval."),
    Column("statistic", FLOAT, "The observed test statistic."),
    Column("p_value", FLOAT, "`p_permutation`, refined for discoveries.", required=True),
    Column("weight", FLOAT, "The pair's BH weight in the direction of its effect."),
    Column("q_value", FLOAT, "The BH-adjusted p-value.", required=True),
    Column("significant", BOOLEAN, "Whether `q_value` is at most `fdr`.", required=True),
    Column("p_permutation", FLOAT, "The finite-sample p-value at the stopping time."),
    Column("n_permutations", INTEGER, "The number of permutations behind `p_permutation`."),
)
HIT_VALUES = (
    *TEST_VALUES,
    Column("n_guides", INTEGER, "The target's guides."),
    Column("n_guides_concordant", INTEGER, "Guides whose effect has the sign of the target's."),
    Column("p_without_top_guide", FLOAT, "The p-value without the guide that contributes most."),
    Column("single_guide", BOOLEAN, "Whether the evidence rests on one of several guides."),
)
TARGET_VALUES = (
    CELL_COUNT,
    Column("n_tested", INTEGER, "The target's tested pairs."),
    Column("n_hits", INTEGER, "Its significant pairs."),
    Column("n_hits_up", INTEGER, "Its significant pairs with a positive effect."),
    Column("n_hits_down", INTEGER, "Its significant pairs with a negative effect."),
    *OWN_GENE_EFFECT,
    Column("own_gene_p_value", FLOAT, "The p-value of the target's own gene."),
    Column("total_improvement", FLOAT, "The sum of `improvement` over its hits."),
    Column("total_improvement_per_cell", FLOAT, "The sum of `improvement_per_cell` over its hits."),
    Column("p_value", FLOAT, "The p-value of the target-level test."),
    Column("q_value", FLOAT, "That p-value, BH-adjusted over the targets."),
    Column("significant", BOOLEAN, "Whether `q_value` is at most `fdr`."),
    Column("impact", FLOAT, "The mean squared log2 fold change over its responses, less the sampling variance."),
    Column("impact_low", FLOAT, "The lower end of its 95% interval."),
    Column("impact_high", FLOAT, "The upper end of its 95% interval."),
    Column("responder_fraction", FLOAT, "The fraction of its cells that respond."),
    Column("cluster", INTEGER, "Its cluster among the significant targets."),
)
GUIDE_VALUES = (
    CELL_COUNT,
    *OWN_GENE_EFFECT,
    Column("efficacy", FLOAT, "The effect along the signature of the target's other guides: 1 equal, 0 inactive."),
    Column("responder_fraction", FLOAT, "The fraction of its cells that respond."),
)
IMPROVEMENT_VALUES = (
    STATUS,
    Column("improvement", FLOAT, "The decrease in prediction error from the exposure.", required=True),
    Column("improvement_low", FLOAT, "The lower end of its 95% interval.", required=True),
    Column("improvement_high", FLOAT, "The upper end of its 95% interval.", required=True),
    Column("share_of_variance", FLOAT, "`improvement` over the error without the exposure.", required=True),
    Column("share_of_variance_low", FLOAT, "The lower end of its 95% interval."),
    Column("share_of_variance_high", FLOAT, "The upper end of its 95% interval."),
    Column("improvement_per_cell", FLOAT, "`improvement` over the variance of the exposure.", required=True),
    Column("p_value", FLOAT, "The p-value of the test of no improvement."),
)
POWER_VALUES = (
    STATUS,
    TREATED_COUNT,
    Column("p_threshold", FLOAT, "The p-value threshold of a hit."),
    Column("power_down", FLOAT, "The probability of a hit at the configured decrease."),
    Column("power_up", FLOAT, "The probability of a hit at the configured increase."),
    *_define_effect_columns("detectable_{}_down", "The smallest decrease that reaches `power.goal`."),
    *_define_effect_columns("detectable_{}_up", "The smallest increase that reaches `power.goal`."),
)

ADDITIONAL_TABLES: dict[str, Callable[[Config], bool]] = {
    "contrasts": lambda config: config.contrast is not None,
    "interactions": lambda config: config.interactions is not None,
    "gene_sets": lambda config: config.gene_sets is not None,
}
"""The tables of `Plan.additional_tables`, each with whether a config requests it."""
CALIBRATION_PREFIX = "calibration_"
"""Precedes the name of an additional table, in the name of the table of its negative controls."""

TABLES = {
    table.name: table
    for table in (
        TableSchema("results", "run", PAIR_LABELS, TEST_VALUES, row_count_key="pairs"),
        TableSchema("hits", "run", PAIR_LABELS, HIT_VALUES, row_count_key="significant"),
        TableSchema("targets", "run", (TARGET, GUIDE), TARGET_VALUES),
        TableSchema("guides", "run", (TARGET, GUIDE), GUIDE_VALUES),
        TableSchema(
            "improvement",
            "run",
            PAIR_LABELS,
            IMPROVEMENT_VALUES,
            is_requested=lambda config: config.improvement.pairs != "none",
        ),
        *(
            TableSchema(prefix + name, command, PAIR_LABELS, TEST_VALUES, is_requested=is_requested)
            for name, is_requested in ADDITIONAL_TABLES.items()
            for command, prefix in (("run", ""), ("calibrate", CALIBRATION_PREFIX))
        ),
        TableSchema(
            "target_similarity",
            "run",
            (Column("target_a", TEXT, "A significant target."), Column("target_b", TEXT, "Another one.")),
            (Column("correlation", FLOAT, "The correlation of their effects."),),
        ),
        TableSchema(
            "responders",
            "run",
            (Column("cell_barcode", TEXT, "A treated cell of a significant target.", required=True), TARGET, GUIDE),
            (Column("responder_score", FLOAT, "Its projection on the signature of the target's other cells."),),
        ),
        TableSchema("calibration", "calibrate", PAIR_LABELS, TEST_VALUES, row_count_key="pairs"),
        TableSchema("power", "power", PAIR_LABELS, POWER_VALUES, value_pattern=r"power_.+"),
        TableSchema(
            "assignments",
            "assign",
            (Column("cell_barcode", TEXT, "The cell.", required=True), GUIDE, TARGET._replace(required=False)),
            (Column("n_umis", INTEGER, "The guide's UMIs in the cell."),),
        ),
    )
}
