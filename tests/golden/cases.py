"""The simulated screens and the configs behind the golden tables."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

import permscreen

GOLDEN_DIRECTORY = Path(__file__).parent / "tables"
MANIFEST_PATH = Path(__file__).parent / "manifest.json"
# Tables have six significant digits, of which the last can depend on the CPU's vector instructions.
RELATIVE_TOLERANCE = 2e-5
ABSOLUTE_TOLERANCE = 1e-9

GENES = [f"G{index}" for index in range(10)]
TARGETS = GENES[:3]
LOW_MOI = {
    "data": {"expression": "low.h5ad"},
    "perturbations": {"column": "target", "guide_column": "guide", "control": "NT"},
    "covariates": ["batch", "log(n_umis)"],
}
TABLE = {"data": {"table": "table.csv"}, "exposures": ["x*"], "responses": ["y*"], "covariates": ["z1", "z2"]}
NO_IMPROVEMENT = {"improvement": {"pairs": "none"}}
FEW_PAIRS = {"pairs": [["G0", "G0"], ["G0", "G5"], ["G1", "G6"], ["G2", "G7"]]}
PAPER_TABLE = TABLE | {"covariates": ["numeric(z1)", "numeric(z2)"]}
PAPER_TEST = {"null_fit": "pair", "side": "absolute", "min_nonzero": 0}
PAPER_RESAMPLING = {"strata": "none", "losses": 15}
# Cases whose names start with `paper_` use the settings of the published algorithms.
CASES = {
    "low_moi_score": LOW_MOI | {"positive_controls": "own_gene"},
    "low_moi_gcm": LOW_MOI | FEW_PAIRS | NO_IMPROVEMENT | {"test": {"method": "gcm"}},
    "high_moi_score": {
        "data": {"expression": "high.h5ad"},
        "perturbations": {"matrix": "obsm/targets", "names": "uns/target_names", "moi": "high"},
        "covariates": ["batch", "log(n_umis)"],
    }
    | NO_IMPROVEMENT,
    "unit_score": {
        "data": {"expression": "wells.h5ad"},
        "perturbations": {"column": "target", "control": "NT", "unit": "well"},
    }
    | NO_IMPROVEMENT,
    "table_score": TABLE,
    "table_gcm_lasso": TABLE | NO_IMPROVEMENT | {"test": {"method": "gcm", "learner": "lasso"}},
    "table_pcm": TABLE | NO_IMPROVEMENT | {"test": {"method": "pcm"}},
    "table_improvement": TABLE | {"responses": ["y1", "y2"], "test": {"method": "improvement"}},
    "paper_score": LOW_MOI | NO_IMPROVEMENT | {"test": PAPER_TEST, "resampling": PAPER_RESAMPLING},
    "paper_score_asymptotic": LOW_MOI
    | NO_IMPROVEMENT
    | {"test": PAPER_TEST | {"studentize": "information"}, "resampling": PAPER_RESAMPLING | {"method": "asymptotic"}},
    "paper_gcm": PAPER_TABLE
    | NO_IMPROVEMENT
    | {"test": PAPER_TEST | {"method": "gcm"}, "resampling": PAPER_RESAMPLING},
    "paper_improvement": PAPER_TABLE
    | {
        "responses": ["y1", "y2"],
        "improvement": {"pairs": "all", "interval": "paper", "null_draws": "multiplier", "roughness_cost": 1},
    },
}


def simulate_screen(rng, is_treated, obs):
    """Return negative binomial counts in which target i lowers gene i, and target 0 also raises gene 5."""
    cell_count = len(is_treated)
    depth = rng.lognormal(0, 0.3, cell_count)
    batch = rng.integers(2, size=cell_count)
    mean = depth[:, None] * np.geomspace(6, 0.3, len(GENES)) * 1.2 ** batch[:, None]
    mean[:, : len(TARGETS)] *= np.where(is_treated, 0.4, 1)
    mean[:, 5] *= np.where(is_treated[:, 0], 1.8, 1)
    counts = rng.negative_binomial(5, 5 / (5 + mean)).astype(np.int32)
    obs = obs | {"batch": np.array(["a", "b"])[batch], "n_umis": (5_000 * depth).astype(int)}
    barcodes = [f"cell{index}" for index in range(cell_count)]
    return AnnData(sparse.csr_matrix(counts), pd.DataFrame(obs, barcodes), pd.DataFrame(index=GENES))


def simulate_grouped_screen(rng, column, groups_per_target, control_group_count, cells_per_group):
    """Return a low-MOI screen whose cells come in groups (guides or wells) that `column` names."""
    group_targets = np.array([*np.repeat(TARGETS, groups_per_target), *["NT"] * control_group_count])
    groups = rng.permutation(np.repeat(np.arange(len(group_targets)), cells_per_group))
    labels = group_targets[groups]
    obs = {"target": labels, column: [f"{column}{index}" for index in groups]}
    return simulate_screen(rng, labels[:, None] == np.array(TARGETS), obs)


def write_inputs(directory):
    """Write the input files that CASES name."""
    rng = np.random.default_rng(0)
    simulate_grouped_screen(rng, "guide", 2, 8, 30).write_h5ad(directory / "low.h5ad")
    simulate_grouped_screen(rng, "well", 6, 12, 15).write_h5ad(directory / "wells.h5ad")

    is_treated = rng.random((400, len(TARGETS))) < 0.15
    high_moi = simulate_screen(rng, is_treated, {})
    high_moi.obsm["targets"] = sparse.csr_matrix(is_treated.astype(np.int8))
    high_moi.uns["target_names"] = TARGETS
    high_moi.write_h5ad(directory / "high.h5ad")

    table = pd.DataFrame(rng.normal(size=(120, 6)), columns=["z1", "z2", "x2", "y1", "y2", "y3"])
    table["x1"] = (table["z1"] + rng.logistic(size=len(table)) > 0).astype(int)
    table["x2"] += 0.5 * table["z2"]
    table["y1"] += table["z1"] + table["x1"]
    table["y2"] += table["z2"] + 0.6 * table["x2"]
    table.round(4).to_csv(directory / "table.csv", index=False)


def run_case(name, directory):
    """Run a case on the inputs in `directory`, and return the contents of its tables by file name."""
    config = CASES[name]
    data = {key: directory / file_name for key, file_name in config["data"].items()}
    permscreen.run(config | {"data": data, "output": directory / name, "report": False}, jobs=1)
    return read_tables(directory / name)


def read_tables(directory):
    return {path.name: path.read_bytes() for path in sorted(directory.glob("*.tsv"))}


def assert_tables_match(actual, expected):
    """Require equal file names, columns, text and integers, and equal floats up to the last printed digit."""
    assert list(actual) == list(expected)
    for name in expected:
        frames = [pd.read_csv(io.BytesIO(tables[name]), sep="\t") for tables in (actual, expected)]
        pd.testing.assert_frame_equal(*frames, rtol=RELATIVE_TOLERANCE, atol=ABSOLUTE_TOLERANCE, obj=name)
