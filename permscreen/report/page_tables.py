"""The rows, columns and size limits of the page's interactive tables."""

import pandas as pd

from permscreen.report.data import ReportData
from permscreen.report.table_encoding import EncodedTable, PageColumn, encode_table

# The page is limited to 5 MB. These limits sum to 3.7 MB, which leaves 1.3 MB for the figures and the text.
MAX_HIT_BYTES = 1_600_000
MAX_TARGET_BYTES = 1_000_000
MAX_GUIDE_BYTES = 500_000
MAX_RESPONDER_BYTES = 300_000
MAX_ADDITIONAL_TABLE_BYTES = 100_000

KEY_COLUMN = {"name": PageColumn(None, "text")}
"""`name` links a row to its target."""
ADDITIONAL_TABLE_TITLES = {
    "contrasts": {"effect": "Difference"},
    "interactions": {"target": "Targets", "effect": "Observed − additive"},
    "gene_sets": {"response": "Gene set"},
}


def encode_page_tables(data: ReportData) -> dict[str, EncodedTable]:
    """Return the tables that have rows, by their names in the schema."""
    targets = data.targets
    pair_columns = _define_pair_columns(data)
    hits = data.top_hits.assign(name=data.tables.format_target_names(data.top_hits))
    tables = {"hits": encode_table(hits, pair_columns | _define_agreement_columns(hits) | KEY_COLUMN, MAX_HIT_BYTES)}
    if data.has_target_details:
        scores = targets.rows[["name"]].assign(counts=targets.rows["name"].map(targets.score_counts)).dropna()
        tables |= {
            "targets": encode_table(targets.rows, _define_target_columns(data), MAX_TARGET_BYTES),
            "guides": encode_table(targets.guides, _define_guide_columns(data), MAX_GUIDE_BYTES),
            "responders": encode_table(scores, KEY_COLUMN | {"counts": PageColumn(None, "text")}, MAX_RESPONDER_BYTES),
        }
    for name, rows in data.additional_rows.items():
        titles = ADDITIONAL_TABLE_TITLES[name]
        columns = pair_columns | {key: pair_columns[key]._replace(title=title) for key, title in titles.items()}
        tables[name] = encode_table(
            rows, columns | {"significant": PageColumn(None, "flag")}, MAX_ADDITIONAL_TABLE_BYTES
        )
    return {name: table for name, table in tables.items() if table.row_count}


def _define_pair_columns(data: ReportData) -> dict[str, PageColumn]:
    tables = data.tables
    titles = {
        "target": "Target" if data.record["config"]["perturbations"] else "Exposure",
        "guide": "Guide",
        "response": "Response",
        "response_name": "Name",
        "pair_type": "Type",
    }
    return {name: PageColumn(titles.get(name, name), "text") for name in tables.label_columns} | {
        "n_set_genes": PageColumn("Genes", "count"),
        "n_treated": PageColumn(f"{tables.sample_noun.capitalize()}s", "count", f"Treated {tables.sample_noun}s"),
        "effect": PageColumn(tables.effect_name, "effect", "With its 95% interval"),
        "effect_low": PageColumn(None, "number"),
        "effect_high": PageColumn(None, "number"),
        "p_value": PageColumn("p-value", "p"),
        "q_value": PageColumn("q-value", "p"),
    }


def _define_agreement_columns(hits: pd.DataFrame) -> dict[str, PageColumn]:
    if "n_guides" not in hits or not (hits["n_guides"] > 1).any():
        return {}
    return {
        "n_guides_concordant": PageColumn("Guides", "count", "Guides whose effect has the sign of the hit"),
        "n_guides": PageColumn(None, "count"),
        "single_guide": PageColumn(None, "flag"),
    }


def _define_target_columns(data: ReportData) -> dict[str, PageColumn]:
    tables = data.tables
    return {
        "name": PageColumn(tables.target_noun.capitalize(), "text"),
        "significant": PageColumn(None, "flag"),
        "impact": PageColumn("Impact", "number", f"Mean squared {tables.effect_noun}, with its 95% interval"),
        "impact_low": PageColumn(None, "number"),
        "impact_high": PageColumn(None, "number"),
        "q_value": PageColumn("q-value", "p", "Of the test over all responses"),
        "cluster": PageColumn("Cluster", "count"),
        "n_cells": PageColumn(f"{tables.sample_noun.capitalize()}s", "count"),
        "n_tested": PageColumn("Pairs", "count", "Tested pairs"),
        "n_hits": PageColumn("Hits", "count", "Including positive controls"),
        "n_hits_down": PageColumn(None, "count"),
        "n_hits_up": PageColumn(None, "count"),
    } | _define_knockdown_columns(data)


def _define_guide_columns(data: ReportData) -> dict[str, PageColumn]:
    return {
        **KEY_COLUMN,
        "guide": PageColumn("Guide", "text"),
        "n_cells": PageColumn(f"{data.tables.sample_noun.capitalize()}s", "count"),
        "efficacy": PageColumn("Efficacy", "number", "1 is as strong as the target's other guides, and 0 is inactive"),
    } | _define_knockdown_columns(data)


def _define_knockdown_columns(data: ReportData) -> dict[str, PageColumn]:
    return {
        "own_gene_effect": PageColumn("Own gene", "number", f"the {data.tables.effect_noun} of the target's own gene"),
        "responder_fraction": PageColumn("Responders", "fraction", "The estimated fraction of cells that respond"),
    }
