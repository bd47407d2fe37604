"""The decorators that compile kernels, and the directory that caches their machine code.

On a numba release that `numba_internals` supports, helper functions are linked into a kernel before any machine code
is generated, which makes the first run about three times faster. Any other release uses plain `numba.njit`.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from hashlib import blake2b
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numba
from llvmlite import binding
from platformdirs import user_cache_path

type Function = Callable[..., Any]

SUPPORTED_NUMBA_VERSIONS = ("0.68.",)
USES_NUMBA_INTERNALS = numba.__version__.startswith(SUPPORTED_NUMBA_VERSIONS)
if USES_NUMBA_INTERNALS:
    from permscreen.kernels import numba_internals

# No fastmath: with IEEE arithmetic and fixed vector widths, every CPU gives the same bits.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}
NUMBA_CONFIG: Any = numba.config
# numba's default is the installation directory, which clusters often mount read-only.
CACHE_DIRECTORY = Path(NUMBA_CONFIG.CACHE_DIR or user_cache_path("permscreen"))
PLATFORM = f"{numba.__version__} {binding.get_host_cpu_name()} {binding.get_host_cpu_features().flatten()}"

log = logging.getLogger(__name__)


def jit_kernel(function: Function) -> Any:
    """Compile an entry point on first use. It releases the GIL, and its machine code is cached on disk."""
    options: dict[str, Any] = OPTIONS | {"nogil": True}
    with _select_cache_directory(function.__module__) as is_cached:
        if USES_NUMBA_INTERNALS:
            return numba_internals.create_kernel(function, options, is_cached=is_cached)
        return numba.njit(cache=is_cached, **options)(function)


def jit_allocating(function: Function) -> Any:
    """Compile a helper of other kernels that allocates arrays."""
    return _compile_helper(function, ("noinline", "optsize"), allocates=True)


def jit_no_alloc(function: Function) -> Any:
    """Compile a helper that allocates nothing, without reference counting."""
    return _compile_helper(function, ("noinline", "optsize"), allocates=False)


def jit_optimized(function: Function) -> Any:
    """Compile a helper that allocates nothing, with its loops vectorized and unrolled."""
    return _compile_helper(function, ("noinline",), allocates=False)


def jit_inline(function: Function) -> Any:
    """Compile a helper that allocates nothing, inlined into each caller."""
    return _compile_helper(function, ("alwaysinline",), allocates=False)


def _compile_helper(function: Function, llvm_attributes: tuple[str, ...], *, allocates: bool) -> Any:
    if USES_NUMBA_INTERNALS:
        return numba_internals.create_helper(function, OPTIONS, llvm_attributes, allocates=allocates)
    return numba.njit(**OPTIONS)(function)


@contextmanager
def _select_cache_directory(module: str) -> Iterator[bool]:
    """Point numba at the cache directory of `module`'s digest, and yield whether the cache is usable.

    numba itself would miss a change in a helper from another module, and jobs on different CPU models could
    overwrite each other's code.
    """
    previous_directory = NUMBA_CONFIG.CACHE_DIR
    NUMBA_CONFIG.CACHE_DIR = str(CACHE_DIRECTORY / _digest_module(module).hex())
    try:
        yield _is_cache_writable()
    finally:
        NUMBA_CONFIG.CACHE_DIR = previous_directory


@cache
def _digest_module(module: str) -> bytes:
    """Return a digest of the platform, the module's source, and the kernel modules that it imports from."""
    source = Path(str(sys.modules[module].__file__)).read_text(encoding="utf-8")
    imported = [line.split()[1] for line in source.splitlines() if line.startswith(f"from {__package__}.")]
    contents = [PLATFORM.encode(), source.encode(), *map(_digest_module, imported)]
    return blake2b(b"".join(contents), digest_size=8).digest()


@cache
def _is_cache_writable() -> bool:
    try:
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=CACHE_DIRECTORY).close()
    except OSError:
        log.warning(
            f"The kernel cache {CACHE_DIRECTORY} is not writable, so each run compiles again. "
            "Set NUMBA_CACHE_DIR to a writable directory."
        )
        return False
    return True
