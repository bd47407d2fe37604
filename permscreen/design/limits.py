"""Size limits of covariate matrices, checked before they are allocated."""

import psutil

from permscreen.errors import InputError

MAX_COVARIATE_BYTES = 16 * 2**30
"""Maximum total size of the covariate matrices of all analyses."""
WORKING_COPIES = 4
"""Copies of one matrix that exist at the same time while it is built and fitted."""
BYTES_PER_ENTRY = 8


def validate_matrix_size(description: str, row_count: int, column_count: int, allocated_bytes: int = 0) -> None:
    """Raise an InputError if a dense covariate matrix would exceed the limit or the machine's memory.

    Parameters
    ----------
    description
        Names the matrix in the error message.
    allocated_bytes
        The size of the covariate matrices of the analyses planned so far.
    """
    matrix_bytes = row_count * column_count * BYTES_PER_ENTRY
    limit = min(MAX_COVARIATE_BYTES, psutil.virtual_memory().total // WORKING_COPIES)
    if allocated_bytes + matrix_bytes <= limit:
        return
    message = (
        f"covariates: {description} needs a {row_count:,} x {column_count:,} matrix ({matrix_bytes / 2**30:.1f} GiB)"
    )
    fix = "Use fewer covariates, or list a factor with many levels under `resampling.strata`."
    if allocated_bytes:
        message += f" in addition to {allocated_bytes / 2**30:.1f} GiB for other analyses"
        fix = "Use fewer covariates, or test fewer pairs in one run."
    raise InputError(f"{message}, and the limit on this machine is {limit / 2**30:.1f} GiB. {fix}")
