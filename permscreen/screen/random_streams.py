"""Random streams, keyed by name so that threads, shards and pair order change nothing."""

from hashlib import blake2b

import numpy as np


def derive_stream_key(seed: int, *names: str | int) -> np.uint64:
    """Return 64 bits that depend on the seed and the names alone."""
    digest = blake2b("\0".join(map(str, (seed, *names))).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


def create_generator(seed: int, *names: str | int) -> np.random.Generator:
    """Return the generator of the stream that `seed` and `names` identify."""
    return np.random.default_rng(derive_stream_key(seed, *names))
