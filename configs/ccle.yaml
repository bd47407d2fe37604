# Which mutations tell something about a cell line's response to PLX4720, a BRAF inhibitor, beyond all the others?
# One row a cell line: 478 lines and 1,923 mutations, so there are more covariates than rows.
#   permscreen run configs/ccle.yaml
# The data is not in this repository: README.md in this directory says where to get it.
data:
  table: ../../shared/data/ccle/ccle_plx4720.csv
exposures: ["*_MUT"]            # column names or globs; binary or continuous
responses: [Amax]               # more negative is more sensitive
covariates: [other_exposures]   # each mutation is adjusted for the rest; add `tissue` to compare within tissues
test:
  method: gcm
  learner: lasso                # for both the response and the mutation: with this many columns, ridge misses confounders
output: ../results/ccle
