"""Kernel compilation and its cache. Each case needs a process of its own."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
from permscreen.kernels.jit import jit_inline, jit_kernel

@jit_inline
def add_values(first, second):
    return first + second

@jit_kernel
def double_value(value):
    return add_values(value, value)

print(double_value(2), double_value(0.25), sum(double_value.stats.cache_hits.values()))
"""
UNKNOWN_NUMBA = "import numba\nnumba.__version__ = '0.999.0'\n"
FULL_DISK = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"


def run_program(directory, cache_directory, prefix=""):
    """Return the number of cache hits, and stderr."""
    program = directory / "program.py"
    if not program.exists():
        program.write_text(prefix + PROGRAM)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)}
    process = subprocess.run([sys.executable, program], env=environment, capture_output=True, text=True, check=True)
    *values, hit_count = process.stdout.split()
    assert values == ["4", "0.5"]
    return int(hit_count), process.stderr


def swap_code_files(cache_directory):
    first, second = cache_directory.rglob("*.nbc")
    code = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(code)


def truncate_index_files(cache_directory):
    for path in cache_directory.rglob("*.nbi"):
        path.write_bytes(b"")


def overwrite_code_bytes(cache_directory):
    for path in cache_directory.rglob("*.nbc"):
        code = path.read_bytes()
        path.write_bytes(code[:1000] + b"\xff" * 100 + code[1100:])


def test_corrupt_cache_is_rebuilt(tmp_path):
    cache_directory = tmp_path / "cache"
    run_program(tmp_path, cache_directory)
    for corrupt_cache in (swap_code_files, truncate_index_files, overwrite_code_bytes):
        corrupt_cache(cache_directory)
        assert run_program(tmp_path, cache_directory) == (0, "")
    assert run_program(tmp_path, cache_directory) == (2, "")


@pytest.mark.parametrize(("cache_name", "prefix"), [("file/cache", ""), ("cache", FULL_DISK)])
def test_unwritable_cache_is_bypassed(tmp_path, cache_name, prefix):
    (tmp_path / "file").touch()
    _, stderr = run_program(tmp_path, tmp_path / cache_name, prefix)
    assert stderr.count("Set NUMBA_CACHE_DIR") == 1
    assert not list(tmp_path.rglob("*.nbc"))


def test_unknown_numba_version_compiles_and_caches_without_internals(tmp_path):
    prefix = UNKNOWN_NUMBA + "import sys\nsys.modules['permscreen.kernels.numba_internals'] = None\n"
    assert run_program(tmp_path, tmp_path / "cache", prefix) == (0, "")
    assert run_program(tmp_path, tmp_path / "cache") == (2, "")
