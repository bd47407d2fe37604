"""Cis pairs: each target with the genes whose transcription start is near its midpoint."""

import numpy as np
import pandas as pd

from permscreen.config.schema import CisOptions
from permscreen.design import names
from permscreen.design.pairs.genes import GeneIndex
from permscreen.errors import InputError, format_name_list
from permscreen.io.gene_positions import CHROMOSOME_COLUMNS, extract_gene_starts, parse_positions, read_gene_starts
from permscreen.io.tables import find_column

POSITION_PREFIXES = ("intended_target_", "target_", "guide_", "grna_", "")
MAX_PROMOTER_DISTANCE = 20_000
MIN_PROMOTER_TARGETS = 3
MIN_PROMOTER_FRACTION = 0.3
"""If a smaller fraction of the targets named after a gene is near its start, the genome builds differ."""


def find_cis_pairs(
    options: CisOptions, sites: pd.DataFrame, targets: pd.Categorical, genes: GeneIndex
) -> tuple[dict[str, pd.Categorical], list[str]]:
    """Find the genes that start within `options.distance` of each target.

    Parameters
    ----------
    options : CisOptions
    sites : DataFrame
        From `get_target_sites`.
    targets : Categorical
        The targets to pair, in output order.
    genes : GeneIndex

    Returns
    -------
    labels : dict
        The columns `target`, `response` and `distance`, which is the gene's start minus the target's midpoint.
    notes : list of str
    """
    target_names: pd.Index = pd.Index(targets.astype(str)).unique()
    starts = _get_gene_starts(options, genes)
    _validate_genome_build(sites, starts, genes)
    sites = sites[sites["target"].isin(target_names)]
    notes = []
    if len(unlocated_targets := target_names.difference(pd.Index(sites["target"]))):
        notes.append(f"Targets with no position have no cis pairs: {format_name_list(unlocated_targets, 5)}.")
    if unlocated_gene_count := len(genes.ids) - starts["response_index"].nunique():
        notes.append(f"{unlocated_gene_count:,} genes of the data have no position, and so no cis pairs.")

    starts_by_chromosome = dict(list(starts.sort_values("start", kind="stable").groupby("chromosome")))
    tables = [
        _find_nearby_genes(chromosome_sites, starts_by_chromosome[chromosome], options.distance)
        for chromosome, chromosome_sites in sites.groupby("chromosome")
        if chromosome in starts_by_chromosome
    ]
    if not sum(map(len, tables)):
        raise InputError(
            f"pairs.cis: no gene of the data starts within {options.distance:,} bases of a target. Targets lie on "
            f"{format_name_list(sites['chromosome'].unique(), 5)}, and genes on "
            f"{format_name_list(starts_by_chromosome, 5)}."
        )
    pairs = pd.concat(tables, ignore_index=True)
    pairs = pairs.iloc[np.argsort(target_names.get_indexer(pd.Index(pairs["target"])), kind="stable")]
    labels = {
        "target": names.to_text(pairs["target"]),
        "response": names.to_text(genes.ids[pairs["response_index"]]),
        "distance": names.to_text(pairs["distance"]),
    }
    return labels, notes


def _find_nearby_genes(sites: pd.DataFrame, starts: pd.DataFrame, max_distance: int) -> pd.DataFrame:
    """Pair the sites and genes of one chromosome. `starts` must be sorted by position."""
    midpoints = (sites["start"] + sites["end"]).to_numpy(np.int64) // 2
    positions = starts["start"].to_numpy()
    first_rows = np.searchsorted(positions, midpoints - max_distance)
    stop_rows = np.searchsorted(positions, midpoints + max_distance, side="right")
    site_rows = np.repeat(np.arange(len(sites)), stop_rows - first_rows)
    gene_rows = np.concatenate([np.arange(first, stop) for first, stop in zip(first_rows, stop_rows, strict=True)])
    return pd.DataFrame(
        {
            "target": sites["target"].array[site_rows],
            "response_index": starts["response_index"].array[gene_rows],
            "distance": positions[gene_rows] - midpoints[site_rows],
        }
    )


def get_target_sites(guide_table: pd.DataFrame | None, source: object) -> pd.DataFrame:
    """Return the span (`start`, `end`) of each `target` on each `chromosome`. `source` names the table in errors."""
    table = pd.DataFrame() if guide_table is None else guide_table
    if not table.index.is_unique:
        table = table.reset_index(drop=True)
    for prefix in POSITION_PREFIXES:
        chromosome_column = find_column(table, [prefix + name for name in ("chr", "chrom", "chromosome")])
        start_column = find_column(table, [prefix + "start", prefix + "position"])
        if chromosome_column and start_column:
            end_column = find_column(table, [prefix + "end", prefix + "stop"]) or start_column
            sites = table[["target"]].assign(
                chromosome=_normalize_chromosomes(table[chromosome_column]),
                start=parse_positions(table[start_column], source),
                end=parse_positions(table[end_column], source),
            )
            groups = sites.dropna().groupby(["target", "chromosome"], as_index=False)
            return groups.agg(start=("start", "min"), end=("end", "max"))
    raise InputError(
        "pairs.cis needs the targets' positions: a `perturbations.guide_table` with the columns chr, start and end "
        "(or intended_target_chr and so on, or guide_chr and so on)."
    )


def _get_gene_starts(options: CisOptions, genes: GeneIndex) -> pd.DataFrame:
    """Return `chromosome`, `start` and `response_index` for each gene of the data that has a position."""
    if options.genes is not None:
        starts = read_gene_starts(options.genes)
    elif find_column(genes.var, CHROMOSOME_COLUMNS):
        starts = extract_gene_starts(genes.var.assign(gene_id=genes.ids), "The data's `var`")
    else:
        raise InputError("pairs.cis.genes is needed: a GTF, or a table of genes with chromosome, start and strand.")
    id_indices = genes.find_indices(starts["gene_id"])
    symbol_indices = genes.find_indices(starts["symbol"])
    # A symbol may also belong to a gene that the data lacks, so it never locates a gene that was matched by id.
    symbol_indices[np.isin(symbol_indices, id_indices)] = -1
    indices = np.where(id_indices >= 0, id_indices, symbol_indices)
    if (indices < 0).all():
        raise InputError(
            f"{options.genes} has none of the data's genes. It has {format_name_list(starts['gene_id'].head(3))}, "
            f"and the data {format_name_list(genes.ids[:3])}."
        )
    return starts.assign(response_index=indices, chromosome=_normalize_chromosomes(starts["chromosome"]))[indices >= 0]


def _normalize_chromosomes(values: pd.Series) -> pd.Series:
    """Remove the `chr` prefix, and rename `MT` to `M`."""
    text = pd.Series(names.to_labels(values), values.index).astype(str)
    return text.str.upper().str.removeprefix("CHR").replace({"MT": "M"})


def _validate_genome_build(sites: pd.DataFrame, starts: pd.DataFrame, genes: GeneIndex) -> None:
    """Raise InputError if too few of the targets that are named after a gene lie near its start."""
    sites = sites.assign(response_index=genes.find_by_target_name(sites["target"]))
    promoters = sites.merge(starts, on="response_index", suffixes=("", "_gene"))
    is_site_near = promoters["chromosome"] == promoters["chromosome_gene"]
    is_site_near &= promoters["start_gene"] >= promoters["start"] - MAX_PROMOTER_DISTANCE
    is_site_near &= promoters["start_gene"] <= promoters["end"] + MAX_PROMOTER_DISTANCE
    is_near = is_site_near.groupby(promoters["target"]).any()
    if len(is_near) >= MIN_PROMOTER_TARGETS and is_near.mean() < MIN_PROMOTER_FRACTION:
        raise InputError(
            f"pairs.cis: only {is_near.sum():,} of the {len(is_near):,} targets that are named after a gene lie within "
            f"{MAX_PROMOTER_DISTANCE:,} bases of its start; {format_name_list(is_near.index[~is_near], 3)} do not. The "
            "guides and the genes seem to be on different genome builds. Give positions from one build."
        )
