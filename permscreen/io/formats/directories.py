"""Locate the matrices and CRISPR tables in the output directories of Cell Ranger and Parse, and in GEO downloads."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from natsort import natsorted

from permscreen.errors import InputError
from permscreen.io.formats.matrix_market import get_sample_name, is_matrix_market_file

MATRIX_LOCATIONS = (
    "filtered_feature_bc_matrix",  # cellranger count, from version 3
    "sample_filtered_feature_bc_matrix",  # cellranger multi, from version 7
    "sample_feature_bc_matrix",  # cellranger multi 6
    "filtered_gene_bc_matrices_h5",  # cellranger count 2
    "outs",
    "count",  # cellranger aggr, and a sample of cellranger multi before version 10
    "all-sample",  # Parse: the union of the sample directories beside it
    "all-well",
    "DGE_filtered",
)
"""Names of an .h5 file or a subdirectory that holds the matrix, in order of preference."""
H5_MATRIX_PATTERN = re.compile(r"(?!\.)(.*?)[_.-]?(raw|filtered)_(feature|gene)_bc_matri(x|ces_h5)\.h5")
UNFILTERED_PATTERN = re.compile(r"(?<![a-z])(raw|unfiltered)(?![a-z])", re.IGNORECASE)
SAMPLES_DIRECTORY = "per_sample_outs"
CALLS_LOCATIONS = ("crispr_analysis/protospacer_calls_per_cell.csv", "guide_RNAs_filtered/guide_assignment.csv")
FEATURE_REFERENCE_LOCATIONS = ("crispr_analysis/feature_reference.csv", "feature_reference.csv")


def is_zarr_directory(path: Path) -> bool:
    """Return whether `path` is the root of a Zarr store."""
    return any((path / marker).is_file() for marker in ("zarr.json", ".zgroup"))


def find_matrix(path: Path) -> Path | None:
    """Return the .h5 or .mtx file that `path` is, or the only one that the directory `path` holds."""
    if not path.is_dir():
        return path if path.is_file() and (path.suffix == ".h5" or is_matrix_market_file(path)) else None
    for name in MATRIX_LOCATIONS:
        for candidate in (path / f"{name}.h5", path / name):
            if matrix_path := find_matrix(candidate):
                return matrix_path
    matrices = _list_matrix_files(path)
    return next(iter(matrices.values())) if len(matrices) == 1 else None


def _list_directory(directory: Path) -> list[Path]:
    """Return the entries that are not hidden, with numbers in their names in numeric order."""
    try:
        return natsorted((path for path in directory.iterdir() if not path.name.startswith(".")), key=str)
    except OSError as error:
        raise InputError(f"Cannot read {directory}: {error.strerror}. Check its permissions.") from None


def _list_matrix_files(directory: Path) -> dict[str, Path]:
    """Return the matrix file of each sample in `directory`. A filtered matrix supersedes its unfiltered version."""
    matrices: dict[str, Path] = {}
    for path in sorted(_list_directory(directory), key=lambda path: bool(UNFILTERED_PATTERN.search(path.name))):
        if match := H5_MATRIX_PATTERN.fullmatch(path.name):
            matrices.setdefault(match[1], path)
        elif is_matrix_market_file(path):
            sample = re.sub(r"[_.-]?(raw|(un)?filtered)(_(feature|gene)_bc)?$", "", get_sample_name(path))
            matrices.setdefault(sample, path)
    return matrices


def _list_samples(directory: Path) -> dict[str, Path]:
    """Return the samples of a `cellranger multi` run or of a directory of runs, or nothing for a single matrix."""
    if not directory.is_dir() or is_zarr_directory(directory):
        return {}
    for samples_directory in (directory / "outs" / SAMPLES_DIRECTORY, directory / SAMPLES_DIRECTORY):
        if samples_directory.is_dir():  # From version 10, a pooled matrix lies beside it, and is not used.
            return {path.name: path for path in _list_directory(samples_directory) if path.is_dir()}
    if find_matrix(directory):
        return {}
    runs = {path.name: path for path in _list_directory(directory) if path.is_dir() and _is_run(path)}
    return _list_matrix_files(directory) or expand_lanes(runs)


def _is_run(directory: Path) -> bool:
    has_samples = any((directory / prefix / SAMPLES_DIRECTORY).is_dir() for prefix in ("", "outs"))
    return has_samples or find_matrix(directory) is not None


def expand_lanes(paths: Mapping[str, Path]) -> dict[str, Path]:
    """Replace each directory of several samples by a lane for each, named `NAME_SAMPLE`, or `SAMPLE` if alone."""
    lanes: dict[str, Path] = {}
    for name, path in paths.items():
        samples = _list_samples(path) or {name: path}
        prefix = "" if len(paths) == 1 else f"{name}_"
        for sample, sample_path in samples.items():
            lane = name if len(samples) == 1 else prefix + sample
            if lane in lanes:
                raise InputError(f"{lanes[lane]} and {sample_path} are both the lane {lane!r}. Rename one.")
            lanes[lane] = sample_path
    return lanes


def find_calls_file(lane_path: Path) -> Path | None:
    """Return the guide calls that Cell Ranger or Parse wrote for the matrix at `lane_path`."""
    return _find_first_file(_get_output_directories(lane_path)[:1], CALLS_LOCATIONS)


def find_feature_reference(lane_path: Path) -> Path | None:
    """Return Cell Ranger's copy of the feature reference for the matrix at `lane_path`."""
    return _find_first_file(_get_output_directories(lane_path), FEATURE_REFERENCE_LOCATIONS)


def _get_output_directories(lane_path: Path) -> list[Path]:
    """Return the directory that holds the matrix, then those of the whole run if it is a sample of `multi`."""
    matrix_path = find_matrix(lane_path)
    if matrix_path is None:
        return []
    directories = [matrix_path.parent.parent if is_matrix_market_file(matrix_path) else matrix_path.parent]
    for parent in matrix_path.parents:
        if parent.name == SAMPLES_DIRECTORY:
            directories += [parent.parent, parent.parent / "multi" / "count"]
    return directories


def _find_first_file(directories: Iterable[Path], relative_paths: tuple[str, ...]) -> Path | None:
    paths = (directory / relative_path for directory in directories for relative_path in relative_paths)
    return next((path for path in paths if path.is_file()), None)
