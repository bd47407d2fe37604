"""A bounded cache of the fits that do not depend on the response."""

from collections import Counter
from collections.abc import Callable, Hashable
from threading import Lock
from typing import Any

DEFAULT_CAPACITY_BYTES = 2**28
MAX_OVERFLOW_ENTRIES = 4
_MISSING = object()


class FitCache:
    """A thread-safe cache of values that have `nbytes`, and of None.

    Every response requests the same entries in the same order, so least-recently-used eviction would drop each entry
    just before its next use. Instead, a full cache admits an entry only by evicting entries of a higher rank. The last
    `MAX_OVERFLOW_ENTRIES` entries of rank 0 that were not admitted are kept whatever their size.
    """

    def __init__(self, capacity_bytes: int = DEFAULT_CAPACITY_BYTES) -> None:
        self.capacity_bytes = capacity_bytes
        self.bytes_by_rank: Counter[int] = Counter()
        self._entries: dict[Hashable, Any] = {}
        self._keys_by_rank: dict[int, list[Hashable]] = {}
        self._overflow: dict[Hashable, Any] = {}
        self._lock = Lock()

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T], rank: int = 0) -> T:
        """Return the value of `key`, calling `compute` if it is absent. A higher `rank` is evicted sooner."""
        value = self._entries.get(key, _MISSING)
        if value is not _MISSING:
            return value
        value = self._overflow.get(key, _MISSING)
        if value is _MISSING:
            value = compute()
        with self._lock:
            if key not in self._entries and not self._admit_entry(key, value, rank) and rank == 0:
                self._overflow.pop(key, None)
                self._overflow[key] = value
                if len(self._overflow) > MAX_OVERFLOW_ENTRIES:
                    del self._overflow[next(iter(self._overflow))]
        return value

    def _admit_entry(self, key: Hashable, value: Any, rank: int) -> bool:
        size = _get_size(value)
        protected_bytes = sum(count for other_rank, count in self.bytes_by_rank.items() if other_rank <= rank)
        if size > self.capacity_bytes - protected_bytes:
            return False
        while size > self.capacity_bytes - self.bytes_by_rank.total():
            highest_rank = max(self._keys_by_rank)
            keys = self._keys_by_rank[highest_rank]
            self.bytes_by_rank[highest_rank] -= _get_size(self._entries.pop(keys.pop()))
            if not keys:
                del self._keys_by_rank[highest_rank]
                del self.bytes_by_rank[highest_rank]
        self.bytes_by_rank[rank] += size
        self._entries[key] = value
        self._keys_by_rank.setdefault(rank, []).append(key)
        return True


def _get_size(value: Any) -> int:
    return 0 if value is None else value.nbytes
