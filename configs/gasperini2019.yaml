# A high-MOI CRISPRi enhancer screen in K562 cells (Gasperini et al. 2019).
#   permscreen check configs/gasperini2019.yaml
#   permscreen run configs/gasperini2019.yaml
# Paths are relative to this file.
# The data is not in this repository: README.md in this directory says where to get it.
data:
  expression: ../../shared/data/gasperini2019/screen.h5ad

perturbations:
  matrix: obsm/targets                    # cells x targets, 0 or 1
  names: uns/target_names
  control_matrix: obsm/non_targeting      # the same for the non-targeting guides, which `calibrate` tests
  control_names: uns/non_targeting_names
  moi: high                               # each target's cells are compared with all other cells

# Cells with more guides are likelier to carry any given one, so the guide totals are covariates too.
covariates: [batch, log(n_umis), log(n_genes), log(n_guides), log(guide_n_umis), p_mito]

pairs: ../../shared/data/gasperini2019/pairs.csv
positive_controls: ../../shared/data/gasperini2019/positive_controls.csv

fdr: 0.1
output: ../results/gasperini2019
