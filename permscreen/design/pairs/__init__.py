"""Which pairs are tested."""
