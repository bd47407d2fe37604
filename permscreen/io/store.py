"""Uniform access by path to a hierarchy with AnnData's layout, in an HDF5 file, a Zarr directory or memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import pandas as pd

from permscreen.errors import InputError, suggest_names
from permscreen.io.elements import get_group_members, is_frame, read_node

_open_files: ContextVar[ExitStack | None] = ContextVar("open_files", default=None)


@contextmanager
def close_inputs_on_exit() -> Iterator[None]:
    """Close the HDF5 files opened in this context. A notebook retains the last traceback, and so its open files."""
    with ExitStack() as files, _open_files.set(files):
        yield


class Store:
    """A read-only hierarchy of elements.

    Parameters
    ----------
    name
        The path of an HDF5 file or a Zarr directory, or a description of `tree`.
    tree
        Nested mappings whose leaves are values in memory or nodes of an open file. By default `name` is opened.
    files
        The files that the data comes from, if they differ from `name`.
    """

    def __init__(self, name: Path | str, tree: Mapping[str, Any] | None = None, files: Sequence[Path] = ()) -> None:
        self.name = name
        self.files = list(files) or ([name] if isinstance(name, Path) else [])
        self._tree = tree
        self._members_by_path: dict[str, Mapping[str, Any]] = {}
        self._frames_by_path: dict[str, pd.DataFrame] = {}

    @cached_property
    def root(self) -> Any:
        """The top-level group."""
        if self._tree is not None:
            return self._tree
        with self.translate_read_errors("its contents"):
            if Path(self.name).is_dir():
                import zarr

                return zarr.open_group(self.name, mode="r")
            import hdf5plugin  # noqa: F401  (registers the Zstandard, Blosc and LZ4 filters with HDF5)

            # Locks fail on some network file systems. With the default driver, HDF5 does not let a process open one
            # file both with and without locks, as happens if the caller holds it in anndata's backed mode.
            file = h5py.File(self.name, "r", driver="stdio", locking=False)
        open_files = _open_files.get()
        return file if open_files is None else open_files.enter_context(file)

    @contextmanager
    def translate_read_errors(self, description: str) -> Iterator[None]:
        """Convert a failure to read the element `description` to an InputError that names the file."""
        try:
            yield
        except InputError, MemoryError:
            raise
        except Exception as error:  # HDF5, Zarr, their codecs and anndata each have exception classes of their own.
            raise InputError(
                f"{self.name}: cannot read {description} ({error}). The file may be truncated, corrupt or still being "
                "written. Copy it again, or save it again."
            ) from None

    def get_members(self, path: str) -> Mapping[str, Any]:
        """Return the child nodes of `path` by name. Those of a data frame are its index and columns."""
        if path not in self._members_by_path:
            with self.translate_read_errors(repr(path)):
                members = self._find_members(path) if self.has_element(path) else {}
                self._members_by_path[path] = {str(key): members[key] for key in members}
        return self._members_by_path[path]

    def _find_members(self, path: str) -> Mapping[str, Any]:
        node = self.get_node(path)
        if not is_frame(node):
            return get_group_members(node, self.name)
        frame = self.read_element(path)
        return {frame.index.name or "_index": frame.index.values} | {key: data.values for key, data in frame.items()}

    def list_children(self, path: str) -> list[str]:
        """Return the sorted names of the children of `path`; none if `path` does not exist."""
        return sorted(self.get_members(path))

    def has_element(self, path: str) -> bool:
        """Return whether `path` exists."""
        parent, _, key = path.rstrip("/").rpartition("/")
        return not key or key in self.get_members(parent)

    def get_node(self, path: str) -> Any:
        """Return the node at `path` without reading it."""
        node = self.root
        parent = ""
        for key in filter(None, path.split("/")):
            members = self.get_members(parent)
            if key not in members:
                location = repr(parent) if parent else "the top level"
                hint = suggest_names(key, sorted(members))
                raise InputError(f"{self.name} has no {path!r}: {location} lacks {key!r}. {hint}")
            node = members[key]
            parent = f"{parent}/{key}".lstrip("/")
        return node

    def read_element(self, path: str) -> Any:
        """Read the element at `path` into memory. Data frames are cached."""
        if path not in self._frames_by_path:
            with self.translate_read_errors(repr(path)):
                value = read_node(self.get_node(path), self.name)
            if not isinstance(value, pd.DataFrame):
                return value
            self._frames_by_path[path] = value
        return self._frames_by_path[path].copy(deep=False)

    def read_frame(self, path: str) -> pd.DataFrame:
        """Read the data frame at `path`, with its index as strings."""
        frame = self.read_element(path)
        if not isinstance(frame, pd.DataFrame):
            raise InputError(f"{self.name}: {path!r} is not a table. Save the file again with a current anndata.")
        return frame.set_axis(frame.index.astype(str))


def build_element_tree(data: Any) -> dict[str, Any]:
    """Return the hierarchy that the file of an AnnData or MuData would hold, without copying its arrays."""
    tree = {"obs": data.obs, "var": data.var, "obsm": dict(data.obsm), "uns": dict(data.uns)}
    if hasattr(data, "mod"):
        return tree | {"mod": {name: build_element_tree(modality) for name, modality in data.mod.items()}}
    if data.isbacked:
        raise InputError("The AnnData is backed by a file. Name that file in data.expression, or call .to_memory().")
    tree["layers"] = {name: layer for name, layer in data.layers.items() if name is not None}
    if data.X is not None:
        tree["X"] = data.X
    if data.raw is not None:
        tree["raw"] = {"X": data.raw.X, "var": data.raw.var}
    return tree
