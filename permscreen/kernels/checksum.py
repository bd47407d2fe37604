"""A fast checksum of a response, to key cached fits."""

import numpy as np
from numpy.typing import NDArray

from permscreen.kernels.jit import jit_kernel

INDEX_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
HALF_WORD_BITS = np.uint64(32)
HALF_WORD_MASK = np.uint64(2**32 - 1)


@jit_kernel
def compute_checksum(words: NDArray[np.uint64]) -> np.uint64:
    """Return 64 bits that depend on each element of `words` and on its index. It is not cryptographic."""
    checksum = np.uint64(0)
    key = np.uint64(0)
    for word in words:
        key += INDEX_MULTIPLIER
        mixed = word ^ key
        # Multiply 32-bit halves, which SIMD units can. The second product makes the sum nonlinear in the index.
        mixed ^= (mixed & HALF_WORD_MASK) * (mixed >> HALF_WORD_BITS)
        checksum += mixed + (mixed & HALF_WORD_MASK) * (mixed >> HALF_WORD_BITS)
    return checksum
