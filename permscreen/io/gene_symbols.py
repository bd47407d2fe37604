"""Gene symbols from an annotation file, for data that has only gene ids."""

from pathlib import Path

import pandas as pd

from permscreen.io import names
from permscreen.io.gene_positions import SYMBOL_COLUMNS, is_annotation_file, read_annotation
from permscreen.io.tables import find_column, read_table, require_column


def read_gene_symbols(path: Path, var: pd.DataFrame, *, is_required: bool) -> pd.Series:
    """Return the symbol of each row of `var`, or an empty string. Ensembl ids match whatever their versions.

    Parameters
    ----------
    path
        A GTF, a GFF3, or a table with a column of ids and one of symbols.
    is_required
        Whether a table that lacks one of the two columns raises an InputError.
    """
    table = read_annotation(path) if is_annotation_file(path) else read_table(path, names.GENE_ID_COLUMNS)
    if not is_required and not (find_column(table, names.GENE_ID_COLUMNS) and find_column(table, SYMBOL_COLUMNS)):
        return pd.Series("", var.index, dtype=str)
    gene_ids = _remove_versions(pd.Index(table[require_column(table, names.GENE_ID_COLUMNS, path)]))
    symbols = pd.Series(table[require_column(table, SYMBOL_COLUMNS, path)].astype(str).fillna("").array, gene_ids)
    symbols = symbols[symbols != ""]
    symbols = symbols[~symbols.index.duplicated()]
    matched = symbols.reindex(_remove_versions(var.index)).set_axis(var.index)
    if id_column := find_column(var, names.GENE_ID_COLUMNS):
        matched = matched.where(matched.notna(), symbols.reindex(_remove_versions(pd.Index(var[id_column]))).array)
    return matched.fillna("")


def _remove_versions(gene_ids: pd.Index) -> pd.Index:
    return gene_ids.astype(str).str.strip().str.replace(f"^{names.VERSIONED_ID_PATTERN.pattern}$", r"\1", regex=True)
