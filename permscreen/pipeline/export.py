"""`export`: the tables of a run as an AnnData or a workbook."""

import logging
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from permscreen.io.workbook import split_into_sheets, write_workbook
from permscreen.io.writers import write_atomically
from permscreen.pipeline.destination import validate_destination
from permscreen.results.effect_anndata import build_effect_anndata
from permscreen.results.reading import count_label_columns
from permscreen.results.run_tables import RunSource, RunTables
from permscreen.results.schema import ADDITIONAL_TABLES, TABLES

EXPORT_SUFFIXES = (".h5ad", ".xlsx")
MAX_COMPRESSED_DENSITY = 0.25
"""A .h5ad with a smaller fraction of tested pairs is compressed. Denser matrices compress little, and slowly."""
GLOSSARY_SHEET = "columns"
USER_LABEL_DESCRIPTION = "A label from the data or the pairs table."

log = logging.getLogger(__name__)


def to_anndata(tables: RunSource) -> Any:
    """Return the results of a run as a targets x responses AnnData, as `permscreen export` writes it.

    Parameters
    ----------
    tables : dict of str to DataFrame, str or path
        The return value of `permscreen.run`, or the output directory of a run.

    Returns
    -------
    AnnData
        `X` has the log2 fold changes, or `effect` where the link is not the logarithm. The layers are `p_value`,
        `q_value`, `standard_error`, `significant` and `tested`. A pair that was not tested has 0 in `X`, NaN in
        the numeric layers and False in the others. `obs` is the `targets` table; its index is the target, joined by
        "/" to the guide and the `by` levels if the run has them. `var` has `n_tested`, `n_hits` and, if the data
        has symbols, `response_name`.

    Raises
    ------
    InputError
        If a table is missing or corrupt, or the matrices exceed the memory limit.

    Examples
    --------
    >>> effects = permscreen.to_anndata(permscreen.run(config, adata))
    >>> scanpy.pp.pca(effects)
    """
    return build_effect_anndata(RunTables.from_source(tables))


def export(tables: RunSource, path: str | PathLike[str], *, overwrite: bool = False) -> None:
    """Write the results of a run as an AnnData or a workbook, as `permscreen export` does.

    Parameters
    ----------
    tables : dict of str to DataFrame, str or path
        The return value of `permscreen.run`, or the output directory of a run.
    path : str or path
        A .h5ad file gets the result of `to_anndata`. A .xlsx file gets the tables `hits`, `targets` and `guides`, and
        the significant rows of `contrasts`, `interactions` and `gene_sets`, with names typed as text.
    overwrite : bool, default False
        Whether an existing file is replaced. An input of the run never is.

    Raises
    ------
    InputError
        If `path` exists or has another suffix, or a table is missing or corrupt. No file is then written.
    """
    path = Path(path)
    run_tables = RunTables.from_source(tables)
    validate_destination(path, EXPORT_SUFFIXES, overwrite=overwrite, input_paths=run_tables.record.get("inputs", ()))
    if path.suffix.lower() == ".xlsx":
        sheets = _collect_sheets(run_tables)
        with write_atomically(path) as temporary_path:
            write_workbook(sheets, temporary_path)
        return
    effects = build_effect_anndata(run_tables)
    is_sparse = effects.var["n_tested"].sum() < MAX_COMPRESSED_DENSITY * effects.n_obs * effects.n_vars
    with write_atomically(path) as temporary_path:
        effects.write_h5ad(temporary_path, compression="lzf" if is_sparse else None)


def _collect_sheets(run_tables: RunTables) -> dict[str, pd.DataFrame]:
    """Return the sheets of the workbook, by name."""
    tables = {name: run_tables.read_table(name) for name in ("hits", "targets")}
    if run_tables.has_table("guides"):
        tables["guides"] = run_tables.read_table("guides")
    for name in filter(run_tables.has_table, ADDITIONAL_TABLES):
        hits = pd.concat(batch[batch["significant"]] for batch in run_tables.iter_batches(name))
        tables[name] = hits.sort_values("p_value", kind="stable")
    sheets = split_into_sheets(tables | {GLOSSARY_SHEET: _build_glossary(tables)})
    if continuations := [name for name in sheets if name not in (*tables, GLOSSARY_SHEET)]:
        log.warning("A table exceeds the row limit of a sheet, and continues in: %s.", ", ".join(continuations))
    return sheets


def _build_glossary(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Return the description of each column of `tables`."""
    rows = []
    for table_name, table in tables.items():
        schema = TABLES[table_name]
        label_count = count_label_columns(table.columns.tolist())
        for index, name in enumerate(table.columns):
            candidates = schema.labels if index < label_count else schema.values
            description = next((column.description for column in candidates if column.name == name), None)
            rows.append((table_name, name, (description or USER_LABEL_DESCRIPTION).replace("`", "")))
    return pd.DataFrame(rows, columns=["sheet", "column", "description"])
