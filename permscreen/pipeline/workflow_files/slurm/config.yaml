# A Snakemake profile for SLURM: snakemake --profile workflow/slurm ...
executor: slurm
jobs: 100
retries: 2                # a job that is killed resumes from its checkpoints
rerun-incomplete: true
keep-going: true
latency-wait: 60          # seconds for a file to appear on a network file system
default-resources:
  runtime: 240            # minutes
  # slurm_account: my_account
  # slurm_partition: my_partition
