"""`workflow`: a copy of the Snakemake workflow that is installed with the package."""

from importlib.resources import files
from pathlib import Path

from permscreen.errors import InputError
from permscreen.io.writers import write_atomically

WORKFLOW_FILES = ("Snakefile", "batch.yaml", "slurm/config.yaml")


def write_workflow(directory: Path) -> list[Path]:
    """Write WORKFLOW_FILES to `directory`, and return their paths. A file with other contents is never replaced."""
    source_directory = files("permscreen.pipeline") / "workflow_files"
    contents = {directory / name: source_directory.joinpath(name).read_bytes() for name in WORKFLOW_FILES}
    for path, content in contents.items():
        if path.exists(follow_symlinks=False) and not (path.is_file() and path.read_bytes() == content):
            raise InputError(f"{path} exists and differs from permscreen's. Move it, or name another directory.")
    for path, content in contents.items():
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
    return list(contents)
