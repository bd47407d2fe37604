"""Arrays with an entry for each pair, in memory or, past the memory budget, mapped from temporary files."""

import mmap
import os
import time
import weakref
from math import prod
from pathlib import Path
from tempfile import TemporaryFile
from threading import Thread
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

RELEASE_INTERVAL_SECONDS = 0.25


class PairArrayAllocator:
    """Allocates arrays of zeros. With a `directory`, their contents live on disk and are paged in on access.

    The files have no name, so they vanish with the arrays or the process.
    """

    def __init__(self, directory: Path | None = None) -> None:
        self._directory = directory

    def allocate_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Return a C-ordered array of zeros."""
        byte_count = prod(shape) * np.dtype(dtype).itemsize
        if self._directory is None or not byte_count or np.dtype(dtype).hasobject:
            return np.zeros(shape, dtype)
        self._directory.mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=self._directory) as file:
            # Without reserved blocks, a full disk would end the process with SIGBUS on a later write.
            os.posix_fallocate(file.fileno(), 0, byte_count)
            mapping = mmap.mmap(file.fileno(), byte_count, trackfd=False)
        Thread(target=_release_pages, args=(weakref.ref(mapping),), daemon=True).start()
        return np.frombuffer(mapping, dtype).reshape(shape)

    def allocate_filled(self, length: int, value: float, dtype: DTypeLike = np.float64) -> NDArray[Any]:
        """Return a vector with `value` in every entry."""
        array = self.allocate_array((length,), dtype)
        array.fill(value)
        return array


def _release_pages(reference: weakref.ref[mmap.mmap]) -> None:
    """Keep a mapping out of the resident set, by which batch schedulers enforce limits. Its contents are unaffected."""
    while (mapping := reference()) is not None:
        mapping.madvise(mmap.MADV_DONTNEED)
        del mapping
        time.sleep(RELEASE_INTERVAL_SECONDS)
