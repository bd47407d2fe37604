"""Running tasks: partitioning, scheduling, the result store, checkpoints and resources."""
