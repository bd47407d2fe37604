"""The cores and the memory that a job may use."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from permscreen.errors import InputError

# Of SLURM (per task, and per node), SGE, PBS and LSF.
CORE_VARIABLES = ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NSLOTS", "NCPUS", "LSB_DJOB_NUMPROC")
MIN_MEMORY_BYTES = 10**8
CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
SIZE_PATTERN = r"\s*(?P<number>[0-9]{1,18}(?:\.[0-9]*)?)\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?\s*"
PREFIX_EXPONENTS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class Resources:
    """The limits of one job.

    Attributes
    ----------
    jobs
        The number of threads or processes.
    memory
        Bytes, summed over all processes.
    scheduler
        The address of a Dask scheduler, whose workers then compute the tests.
    """

    jobs: int
    memory: int
    scheduler: str | None = None

    @classmethod
    def from_limits(
        cls, jobs: int | None = None, memory: int | str | None = None, scheduler: str | None = None
    ) -> Self:
        """Return the requested resources, by default all that the machine, cgroup and batch scheduler allow."""
        if jobs is not None and jobs < 1:
            raise InputError(f"jobs is {jobs}. Give 1 or more, or omit it to use every allowed core.")
        return cls(jobs or get_core_limit(), get_memory_limit() if memory is None else parse_size(memory), scheduler)


def parse_size(size: str | int) -> int:
    """Return the bytes in `16GB` or `16G` (powers of 1,000), or in `16GiB` (powers of 1,024)."""
    match = re.fullmatch(SIZE_PATTERN, str(size).lower())
    if not match:
        raise InputError(f"{size!r} is not an amount of memory. Write it as 16GB or 500MB.")
    base = 1024 if match["binary"] else 1000
    byte_count = int(float(match["number"]) * base ** PREFIX_EXPONENTS[match["prefix"]])
    if byte_count < MIN_MEMORY_BYTES:
        raise InputError(f"{size!r} is under 100MB of memory. Give more, with its unit, such as 16GB.")
    return byte_count


def format_size(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.0f} MB"


def get_core_limit() -> int:
    """Return the minimum of the CPU affinity, the cgroup quotas and the batch scheduler's allocation."""
    scheduler_limits = filter(None, map(_read_integer_variable, CORE_VARIABLES))
    return min([os.process_cpu_count() or 1, *read_cgroup_core_limits(), *scheduler_limits])


def get_memory_limit() -> int:
    """Return the minimum of the machine's memory, the cgroup limits and SLURM's allocation, in bytes."""
    import psutil

    core_count = _read_integer_variable("SLURM_CPUS_ON_NODE") or _read_integer_variable("SLURM_CPUS_PER_TASK") or 1
    mebibytes = _read_integer_variable("SLURM_MEM_PER_NODE") or core_count * _read_integer_variable("SLURM_MEM_PER_CPU")
    return min(filter(None, [psutil.virtual_memory().total, mebibytes * 2**20, *read_cgroup_memory_limits()]))


def read_cgroup_memory_limits(membership_path: Path = CGROUP_MEMBERSHIP_PATH, root: Path = CGROUP_ROOT) -> list[int]:
    """Return the memory limits, in bytes, of this process's cgroup and its ancestors, in version 1 or 2."""
    limits = []
    for directory in _iter_cgroup_directories("memory", membership_path, root):
        limits += _read_integers(directory / "memory.max") + _read_integers(directory / "memory.limit_in_bytes")
    return limits


def read_cgroup_core_limits(membership_path: Path = CGROUP_MEMBERSHIP_PATH, root: Path = CGROUP_ROOT) -> list[int]:
    """Return the CPU quotas, rounded up to cores, of this process's cgroup and its ancestors, in version 1 or 2."""
    limits = []
    for directory in _iter_cgroup_directories("cpu", membership_path, root):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match [value for name in names for value in _read_integers(directory / name)]:
            case [quota, period] if quota and period:  # An unlimited quota is `max` or -1, which leaves one value.
                limits.append(math.ceil(quota / period))
    return limits


def _iter_cgroup_directories(controller: str, membership_path: Path, root: Path) -> Iterator[Path]:
    for line in membership_path.read_text().splitlines() if membership_path.exists() else ():
        _, controllers, group_name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount_point = root / controller if controllers else root
            group = Path(group_name.lstrip("/"))
            yield from (mount_point / ancestor for ancestor in (group, *group.parents))


def _read_integers(path: Path) -> list[int]:
    """Return the non-negative integers in a file, or none if it is not readable."""
    words = path.read_text().split() if os.access(path, os.R_OK) else []
    return [int(word) for word in words if word.isdecimal()]


def _read_integer_variable(name: str) -> int:
    """Return an environment variable as an integer, or 0 if it is not one."""
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0
