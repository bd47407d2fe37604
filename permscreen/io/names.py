"""Standard column names, in order of preference. They are matched ignoring letter case and punctuation."""

import re

BARCODE_COLUMNS = (
    "cell_barcode",
    "barcode",
    "barcodes",
    "cell",
    "cell_id",
    "cell_name",
    "cbc",
    "bc_wells",
    "obs_names",
    "index",
)
LANE_COLUMNS = ("lane", "gem_group", "sample", "batch")
BATCH_COLUMNS = (
    "batch",
    "replicate",
    "lane",
    "prep_batch",
    "gem_group",
    "gem_well",
    "batch_id",
    "rep",
    "plate",
    "orig.ident",
)
GUIDE_COUNT_COLUMNS = ("n_guides", "num_expressed_guides", "grna_n_nonzero")

LIBRARY_SIZE_COLUMNS = (
    "n_umis",
    "total_counts",
    "nCount_RNA",
    "ncounts",
    "UMI_count",
    "total_gene_umis",
    "response_n_umis",
    "n_counts",
    "nUMI",
    "tscp_count",
)
GENES_DETECTED_COLUMNS = (
    "n_genes",
    "n_genes_by_counts",
    "nFeature_RNA",
    "gene_count",
    "num_expressed_genes",
    "response_n_nonzero",
)
MITO_FRACTION_COLUMNS = (
    "p_mito",
    "response_p_mito",
    "pct_counts_mt",
    "percent_mt",
    "percent_mito",
    "mitopercent",
    "pct_counts_mito",
    "mito_frac",
    "frac_mito",
)
SAMPLE_COLUMNS = ("sample", "sample_id", "well", "donor", "donor_id", "dose", "time", "timepoint", "cluster", "leiden")
CELL_METADATA_COLUMNS = {
    *BATCH_COLUMNS,
    *GUIDE_COUNT_COLUMNS,
    *LIBRARY_SIZE_COLUMNS,
    *GENES_DETECTED_COLUMNS,
    *MITO_FRACTION_COLUMNS,
    *SAMPLE_COLUMNS,
    "target",
    "guide",
} - {"rep"}
"""In text counts, the names of numeric columns that are not genes. `Rep` is a Drosophila gene."""

GENE_SYMBOL_COLUMNS = ("symbol", "gene_symbol", "gene_symbols", "gene_name", "gene_names", "feature_name", "name")
GENE_ID_COLUMNS = ("gene_id", "gene_ids", "ensembl_id", "ensembl_gene_id", "gene_stable_id", "response_id", "id")
VERSIONED_ID_PATTERN = re.compile(r"(ENS[A-Z]*\d+)\.\d+(?:_\d+)?")
"""An Ensembl id with its version, and with the mapping version of GENCODE's lift37 files, as in `.5_2`."""

EXPRESSION_MODALITIES = ("gene", "rna", "gex", "genes", "expression")
