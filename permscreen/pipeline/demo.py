"""`demo`: a small simulated CRISPRi screen with known effects."""

import json
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from permscreen.errors import InputError
from permscreen.execution.fingerprint import compute_file_digest
from permscreen.execution.locking import lock_output
from permscreen.io.writers import write_json, write_table
from permscreen.results.ownership import MALFORMED_JSON_ERRORS
from permscreen.results.publishing import stage_files
from permscreen.results.records import FORMAT_VERSION

GENE_COUNT = 200
TARGET_COUNT = 20
GUIDES_PER_TARGET = 3
CONTROL_GUIDE_COUNT = 36
CELLS_PER_GUIDE = 60
BATCH_COUNT = 3
PATHWAY_COUNT = 3
GENES_PER_PATHWAY = 12
TARGETS_PER_PATHWAY = 3
TYPICAL_UMI_COUNT = 10_000
TYPICAL_DETECTED_GENE_COUNT = 2_800
CONTROL_LABEL = "non-targeting"
DEMO_FILES = ("config.yaml", "screen.h5ad", "truth.tsv")
CONFIG_TEXT = f"""# Written by `permscreen demo`. truth.tsv lists the effects that were simulated.
data:
  expression: screen.h5ad       # raw counts, cells x genes
perturbations:
  column: target                # the obs column that says what each cell was given
  guide_column: guide           # lets `permscreen calibrate` test control guides as if they were targets
  control: {CONTROL_LABEL}
covariates: [batch, log(n_umis), log(n_genes)]
pairs: all
positive_controls: own_gene     # each target should lower the gene of its name
fdr: 0.1
output: results
"""


def write_demo(directory: Path, seed: int) -> Path:
    """Write screen.h5ad, truth.tsv, config.yaml and demo.json, and return the path of the config.

    Existing files are replaced only if they are the unedited files of an earlier demo.
    """
    from anndata import AnnData

    _validate_unedited(directory)
    rng = np.random.default_rng(seed)
    genes = np.array([f"GENE{index + 1:03}" for index in range(GENE_COUNT)])
    effects = _simulate_log2_effects(rng)
    cells, target_indices = _simulate_cells(rng, genes)
    counts = _simulate_counts(rng, cells, effects[target_indices])
    rows, columns = np.nonzero(effects)
    truth = pd.DataFrame(
        {"target": genes[rows], "response": genes[columns], "log2_fold_change": effects[rows, columns]}
    )

    with lock_output(directory, "demo", "demo"), stage_files(directory, "demo") as staging_directory:
        (staging_directory / "config.yaml").write_text(CONFIG_TEXT)
        screen = AnnData(sparse.csr_matrix(counts), cells, pd.DataFrame(index=genes))
        screen.write_h5ad(staging_directory / "screen.h5ad")
        write_table(truth, staging_directory / "truth.tsv")
        record = {
            "format_version": FORMAT_VERSION,
            "command": "demo",
            "versions": {"permscreen": version("permscreen")},
            "seed": seed,
            "files": {name: compute_file_digest(staging_directory / name) for name in DEMO_FILES},
        }
        write_json(record, staging_directory / "demo.json")
    return directory / "config.yaml"


def _validate_unedited(directory: Path) -> None:
    """Raise InputError unless each existing demo file has the SHA-256 that demo.json records."""
    digests = {}
    with suppress(*MALFORMED_JSON_ERRORS):
        digests = dict(json.loads((directory / "demo.json").read_bytes())["files"])
    paths = [directory / name for name in DEMO_FILES]
    if not digests:
        paths.append(directory / "results")  # The run would replace the results of another project.
    for path in paths:
        if path.exists() and not (path.is_file() and compute_file_digest(path) == digests.get(path.name)):
            raise InputError(
                f"{path} was edited, or is not from an earlier demo that demo.json records. Move or delete it, or "
                "choose another directory with --out."
            )


def _simulate_log2_effects(rng: np.random.Generator) -> np.ndarray:
    """Return effects of shape (targets + 1, genes). Target i lowers gene i, and the last row is the controls'."""
    effects = np.zeros((TARGET_COUNT + 1, GENE_COUNT))
    effects[range(TARGET_COUNT), range(TARGET_COUNT)] = rng.uniform(-2.5, -0.8, TARGET_COUNT)
    shape = (PATHWAY_COUNT, GENES_PER_PATHWAY)
    pathway_genes = rng.choice(np.arange(TARGET_COUNT, GENE_COUNT), shape, replace=False)
    pathway_effects = rng.choice([-1, 1], shape, p=[0.6, 0.4]) * rng.uniform(0.4, 1.2, shape)
    for index, target in enumerate(rng.choice(TARGET_COUNT, TARGETS_PER_PATHWAY * PATHWAY_COUNT, replace=False)):
        pathway = index % PATHWAY_COUNT
        effects[target, pathway_genes[pathway]] = rng.uniform(0.6, 1.2) * pathway_effects[pathway]
    return effects


def _simulate_cells(rng: np.random.Generator, genes: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    """Return obs, whose totals represent a whole transcriptome, and each cell's row of the effects."""
    targets = genes[:TARGET_COUNT]
    guides = [f"{target}_g{index + 1}" for target in targets for index in range(GUIDES_PER_TARGET)]
    guides += [f"NT_g{index + 1}" for index in range(CONTROL_GUIDE_COUNT)]
    batches = [f"batch{index + 1}" for index in range(BATCH_COUNT)]
    cell_count = CELLS_PER_GUIDE * len(guides)
    guide_indices = rng.integers(len(guides), size=cell_count)
    target_indices = np.minimum(guide_indices // GUIDES_PER_TARGET, TARGET_COUNT)
    batch_indices = rng.integers(BATCH_COUNT, size=cell_count)
    log_depth = rng.normal(0.15 * batch_indices, 0.35)
    columns = {
        "target": pd.Categorical.from_codes(target_indices, pd.Index([*targets, CONTROL_LABEL])),
        "guide": pd.Categorical.from_codes(guide_indices, pd.Index(guides)),
        "batch": pd.Categorical.from_codes(batch_indices, pd.Index(batches)),
        "n_umis": (TYPICAL_UMI_COUNT * np.exp(log_depth)).astype(int),
        "n_genes": (TYPICAL_DETECTED_GENE_COUNT * np.exp(rng.normal(0.6 * log_depth, 0.05))).astype(int),
    }
    return pd.DataFrame(columns, index=[f"cell{index + 1}" for index in range(cell_count)]), target_indices


def _simulate_counts(rng: np.random.Generator, cells: pd.DataFrame, log2_effects: np.ndarray) -> np.ndarray:
    """Return negative binomial counts of shape (cells, genes). Targeted genes are highly expressed."""
    log_means = np.r_[rng.uniform(0, 2, TARGET_COUNT), rng.uniform(-3, 2.5, GENE_COUNT - TARGET_COUNT)]
    batch_shifts = rng.normal(0, 0.2, (BATCH_COUNT, GENE_COUNT))[cells["batch"].cat.codes]
    means = np.exp(log_means + batch_shifts) * 2**log2_effects * cells[["n_umis"]].to_numpy() / TYPICAL_UMI_COUNT
    sizes = rng.uniform(1, 10, GENE_COUNT)
    return rng.negative_binomial(sizes, sizes / (sizes + means)).astype(np.int32)
