# A low-MOI CRISPR knockout screen in THP-1 cells (Papalexi et al. 2021).
#   permscreen check configs/papalexi2021.yaml
#   permscreen run configs/papalexi2021.yaml
# Paths are relative to this file.
# The data is not in this repository: README.md in this directory says where to get it.
data:
  expression: ../../shared/data/papalexi2021/screen.h5ad

perturbations:
  column: target          # one label for each cell, so each target is compared with the control cells
  guide_column: guide     # lets `calibrate` group the non-targeting guides, and allows `level: guide`
  control: non-targeting

# The file holds 299 genes, so the totals come from its columns, which cover all genes.
covariates: [replicate, log(n_umis), log(n_genes), p_mito]

pairs: ../../shared/data/papalexi2021/pairs.csv
positive_controls: ../../shared/data/papalexi2021/positive_controls.csv   # they get a BH of their own

fdr: 0.1
output: ../results/papalexi2021
