# Written by `permscreen init`. Paths are relative to this file.

data:
  expression: screen.h5mu
  # The genes. The file has 'gene', 'guide'.
  modality: gene

perturbations:
  # Raw guide UMIs.
  guides: mod/guide
  # How guides are called. Or: threshold, maximum.
  # assignment: mixture
  # In 240 cells. One label, a list or a glob.
  control: NT
  # As the file states. Each target is compared with control cells.
  moi: low

# Here `auto` means 'batch', 'log(n_umis)'. Or a list of terms, such as [batch, log(n_umis)].
covariates: auto

# Every target against every gene. Or a file with the columns `target` and `gene`.
pairs: all

# The false discovery rate.
fdr: 0.1

output: results
