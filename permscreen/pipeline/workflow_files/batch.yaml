# A batch of screens for the Snakefile beside this file. Paths are relative to where Snakemake runs.
screens:                  # name: permscreen config
  demo: permscreen-demo/config.yaml
out: results              # each screen's files go to OUT/NAME
shards: 4                 # jobs for each screen, and as many again for its calibration
threads: 4                # cores of each job
memory_mb: 16000          # memory of each job
calibrate: true
