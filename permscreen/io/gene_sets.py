"""Read gene sets from a GMT file: a line for each set, with its name, a description and its genes."""

import csv
import re
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from permscreen.errors import InputError
from permscreen.io.tables import open_text

FORMAT_HINT = "Each line of a GMT file has a set's name, a description and its genes, separated by tabs."
FIRST_GENE_FIELD = 2
GENE_WEIGHT_PATTERN = re.compile(r",\s*-?[\d.]+$")
"""Some of Enrichr's libraries give each gene a weight, as in `STAT1,1.0`."""
GENE_LIST_PATTERN = re.compile(r"[,;]|\s\S+\s")


class GeneSet(NamedTuple):
    description: str
    genes: list[str]
    """Distinct, in the file's order."""


def read_gene_sets(path: Path) -> dict[str, GeneSet]:
    """Return the sets by name, in the file's order. Blank lines and `#` comments are skipped."""
    if ".gmx" in path.name.lower():
        raise InputError(f"{path} is a GMX file, which has a column for each set. Transpose it. {FORMAT_HINT}")
    gene_sets: dict[str, GeneSet] = {}
    with open_text(path) as file:
        for line_number, line in enumerate(file, start=1):
            fields = _split_fields(line)
            if not any(fields) or fields[0].startswith("#"):
                continue
            location = f"{path}, line {line_number}"
            name = fields[0]
            if not name or len(fields) < FIRST_GENE_FIELD:
                raise InputError(f"{location}: the line has no {'tab' if name else 'set name'}. {FORMAT_HINT}")
            genes = [GENE_WEIGHT_PATTERN.sub("", field) for field in fields[FIRST_GENE_FIELD:] if field]
            if len(genes) == 1 and GENE_LIST_PATTERN.search(genes[0]):
                raise InputError(f"{location}: {genes[0][:40]!r} is a list of genes in one field. {FORMAT_HINT}")
            if name in gene_sets and set(gene_sets[name].genes) != set(genes):
                raise InputError(f"{location}: an earlier set with other genes is also named {name!r}. Rename one.")
            gene_sets.setdefault(name, GeneSet(fields[1], list(dict.fromkeys(genes))))
    if not any(gene_set.genes for gene_set in gene_sets.values()):
        raise InputError(f"{path} has no set with a gene. {FORMAT_HINT}")
    return gene_sets


def _split_fields(line: str) -> list[str]:
    """Split one line, so that an unmatched quote in a description cannot consume the lines after it."""
    fields = next(csv.reader([line], delimiter="\t"), [])
    if fields and "\t" in fields[-1] and line.count('"') % 2:
        fields = line.split("\t")
    return [normalize("NFC", field).strip() for field in fields]
