"""The simulators, and the measurements on them, that tests and benchmarks share."""
