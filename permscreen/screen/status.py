"""Why a pair was or was not tested."""

from enum import IntEnum

from permscreen.kernels import status_codes


class Status(IntEnum):
    """Shards store these numbers, so only append."""

    TESTED = status_codes.TESTED
    TOO_FEW_COUNTS = status_codes.TOO_FEW_COUNTS
    NO_INFORMATION = status_codes.NO_INFORMATION
    NO_CELLS = 3
    TOO_FEW_CELLS = 4
    UNKNOWN_TARGET = 5
    UNKNOWN_RESPONSE = 6
    AMBIGUOUS_RESPONSE = 7


STATUS_LABELS = {
    Status.TESTED: "tested",
    Status.TOO_FEW_COUNTS: "too_few_counts",
    Status.NO_INFORMATION: "no_information",
    Status.NO_CELLS: "no_cells",
    Status.TOO_FEW_CELLS: "too_few_cells",
    Status.UNKNOWN_TARGET: "unknown_target",
    Status.UNKNOWN_RESPONSE: "unknown_response",
    Status.AMBIGUOUS_RESPONSE: "ambiguous_response",
}
"""The values of the `status` column, in the order of their numbers."""
