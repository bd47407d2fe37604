"""Regenerate the golden tables after an intended change of results: `python -m tests.golden.regenerate`.

The command rewrites the cases that differ, and increments ALGORITHM_VERSION if there are any, so that shards and
checkpoints of the earlier code are refused. Review `git diff tests/golden` before you commit. To resolve a merge
conflict, take the other branch's tables, manifest and algorithm_version.py, and run the command again.
"""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from permscreen.execution import algorithm_version
from tests.golden.cases import (
    CASES,
    GOLDEN_DIRECTORY,
    MANIFEST_PATH,
    assert_tables_match,
    read_tables,
    run_case,
    write_inputs,
)


def compute_tables_digest():
    digest = hashlib.sha256()
    for path in sorted(GOLDEN_DIRECTORY.rglob("*.tsv")):
        digest.update(path.relative_to(GOLDEN_DIRECTORY).as_posix().encode())
        digest.update(path.read_bytes())
    return digest.hexdigest()


def update_case(name, input_directory):
    tables = run_case(name, input_directory)
    case_directory = GOLDEN_DIRECTORY / name
    try:
        assert_tables_match(tables, read_tables(case_directory))
    except AssertionError:
        print(f"Changed: {name}")
        shutil.rmtree(case_directory, ignore_errors=True)
        case_directory.mkdir(parents=True)
        for file_name, contents in tables.items():
            (case_directory / file_name).write_bytes(contents)


def main():
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(Path(directory))
        for name in CASES:
            update_case(name, Path(directory))

    manifest = json.loads(MANIFEST_PATH.read_text())
    version = algorithm_version.ALGORITHM_VERSION
    if manifest["sha256"] != compute_tables_digest() and manifest["algorithm_version"] == version:
        source_path = Path(algorithm_version.__file__)
        source_path.write_text(source_path.read_text().replace(f"VERSION = {version}", f"VERSION = {version + 1}"))
        version += 1
    manifest = {"algorithm_version": version, "sha256": compute_tables_digest()}
    MANIFEST_PATH.write_text(json.dumps(manifest, indent=2) + "\n")
    print(f"ALGORITHM_VERSION is {version}.")


if __name__ == "__main__":
    main()
