"""What identifies a job: the contents of its inputs and its settings, but not the paths of its files."""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from permscreen.config import Config
from permscreen.io.writers import to_json_value, write_atomically

# Config keys that change no value in the result store.
OUTPUT_KEYS = {"output", "format", "report", "power"}
# The digest of a larger input is cached, so that the shards of a run hash it once.
MIN_CACHED_DIGEST_BYTES = 10**9


class InputDescription(TypedDict):
    bytes: int
    sha256: str


class Fingerprint(TypedDict):
    version: str
    inputs: str
    config: str


def compute_digest(value: object) -> str:
    """Return the SHA-256 of JSON-like data, in which all paths count as equal."""
    text = json.dumps(value, default=lambda item: "path" if isinstance(item, Path) else to_json_value(item))
    return hashlib.sha256(text.encode()).hexdigest()


def compute_config_digest(config: Config) -> str:
    """Return the digest of the config keys that affect results."""
    return compute_digest(config.model_dump(exclude=OUTPUT_KEYS))


def compute_memory_digest(adata: Any) -> str:
    """Return a digest of the matrices and annotations of an AnnData or MuData."""
    import joblib

    elements: list[Any] = [adata.obs]
    for modality in adata.mod.values() if hasattr(adata, "mod") else [adata]:
        elements += [modality.obs, modality.var]
        raw_matrix: Any = None if modality.raw is None else modality.raw.X
        for matrix in (modality.X, raw_matrix, *modality.layers.values(), *modality.obsm.values()):
            # SciPy caches flags in a sparse matrix, which would change its pickle.
            elements.append((matrix.data, matrix.indices, matrix.indptr) if hasattr(matrix, "indptr") else matrix)
    return joblib.hash(elements, "sha1")


def describe_inputs(paths: Iterable[Path], cache_directory: Path) -> dict[str, InputDescription]:
    """Return the size and SHA-256 of each path. Those of a directory, such as a Zarr store, cover all its files."""
    return {str(path): _describe_input(path, cache_directory) for path in dict.fromkeys(paths)}


def _describe_input(path: Path, cache_directory: Path) -> InputDescription:
    files = sorted(filter(Path.is_file, path.rglob("*", recurse_symlinks=True))) if path.is_dir() else [path]
    statuses = [file.stat() for file in files]
    byte_count = sum(status.st_size for status in statuses)
    # Any write changes the ctime, even one that restores the size and the mtime.
    signatures = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
    cache_path = cache_directory / compute_digest([str(path), signatures])
    with suppress(OSError, UnicodeError):
        if re.fullmatch(r"[0-9a-f]{64}", cached_digest := cache_path.read_text()):
            return {"bytes": byte_count, "sha256": cached_digest}

    if path.is_dir():
        digest = compute_digest([(file.relative_to(path).as_posix(), compute_file_digest(file)) for file in files])
    else:
        digest = compute_file_digest(path)
    if byte_count > MIN_CACHED_DIGEST_BYTES:
        with suppress(OSError), write_atomically(cache_path) as temporary_path:
            temporary_path.write_text(digest)
    return {"bytes": byte_count, "sha256": digest}


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
