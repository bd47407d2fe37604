"""The values of `screen.status.Status` that kernels write."""

TESTED = 0
TOO_FEW_COUNTS = 1
NO_INFORMATION = 2
