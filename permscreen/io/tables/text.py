"""Open a text file, compressed or not, or a workbook as a stream of text."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import pandas as pd

from permscreen.errors import InputError, format_name_list

MAX_TEXT_BYTES = 8 * 2**30
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
ENCODING_SAMPLE_BYTES = 16 * 2**20
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


@contextmanager
def translate_file_errors(path: Path) -> Iterator[None]:
    """Convert any failure to read, decompress or decode `path` to an InputError that names the file."""
    try:
        yield
    except InputError, MemoryError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except UnicodeError as error:
        raise InputError(f"{path} is not valid text ({error}). Save it as 'CSV UTF-8'.") from None
    except Exception as error:  # Each decompressor and parser has exception classes of its own.
        raise InputError(f"Cannot read {path}: {error}. Check that the file is complete and readable.") from None


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open `path` as text in one of `ENCODINGS`. A workbook is presented as tab-separated text.

    Exceptions raised while the file is open become InputErrors that name it.
    """
    import chardet
    from xopen import xopen

    with translate_file_errors(path):
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} is over {MAX_TEXT_BYTES >> 30} GB, the limit for text. Split it, or use .h5ad.")
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            yield io.StringIO(_read_workbook(path))
            return
        with xopen(path, "rb", threads=0) as binary_file:
            sample = binary_file.read(ENCODING_SAMPLE_BYTES)
        encoding = chardet.detect(sample, include_encodings=ENCODINGS, max_bytes=ENCODING_SAMPLE_BYTES)["encoding"]
        if encoding is None:
            raise InputError(f"{path} is a binary file, not text. Save it as 'CSV UTF-8', or correct its suffix.")
        with xopen(path, "rt", threads=0, encoding=encoding) as file:
            yield file


def _read_workbook(path: Path) -> str:
    """Return the only non-empty sheet as tab-separated text."""
    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="calamine")
    sheets = {name: sheet for name, sheet in sheets.items() if not sheet.empty}
    if len(sheets) > 1:
        raise InputError(f"{path} has data in the sheets {format_name_list(sheets)}. Save one of them as its own file.")
    text = "".join(sheet.to_csv(sep="\t", header=False, index=False, lineterminator="\n") for sheet in sheets.values())
    return re.sub(r'(?m)^""$', "", text)  # pandas quotes an empty row of a single column.
