"""The version of the numerical results. Shards and checkpoints of different versions are never combined."""

# `python -m tests.golden.regenerate` increments this when a golden table changes. Increment it by hand before that
# command for a change of results that no golden table covers, or of the columns of the result store.
ALGORITHM_VERSION = 12
