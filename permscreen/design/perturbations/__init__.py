"""Which cell carries which perturbation, and what it is compared with."""
