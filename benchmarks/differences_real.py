"""Contrasts and interactions of published screens, with their negative controls.

Run `python -m benchmarks.differences_real DATA_DIRECTORY [TEXT]`, where TEXT selects analyses by name.
"""

import sys
from pathlib import Path
from typing import Any

import anndata
import numpy as np

import permscreen

SIGNALING_TARGETS = ["LCK", "ZAP70", "LAT"]
ACTIVATION_GENE_COUNT = 30
MIN_ACTIVATION_GENE_UMIS = 2_000
"""In the stimulated cells that select the genes, so that a target's 8 wells have counts."""
SHOWN_COLUMNS = ["target", "response", "log2_fold_change", "log2_fold_change_low", "log2_fold_change_high", "q_value"]
SHOWN_ROW_COUNT = 12


def select_activation_genes(path: Path) -> list[str]:
    """Return the genes that stimulation raises most, in cells that are neither controls nor SIGNALING_TARGETS."""
    adata = anndata.read_h5ad(path)
    adata = adata[~adata.obs["target"].isin([*SIGNALING_TARGETS, "non-targeting"])]
    is_stimulated = (adata.obs["condition"] == "stimulated").to_numpy()
    stimulated = np.ravel(adata.X[is_stimulated].sum(axis=0))
    ratios = stimulated / (1 + np.ravel(adata.X[~is_stimulated].sum(axis=0)))
    order = np.argsort(-ratios * (stimulated >= MIN_ACTIVATION_GENE_UMIS))
    return adata.var_names[order[:ACTIVATION_GENE_COUNT]].tolist()


def create_configs(directory: Path) -> dict[str, dict[str, Any]]:
    """Return the config of each analysis. The first word of its name is the screen."""
    labels = {"column": "target", "guide_column": "guide"}
    wells = {
        "perturbations": labels | {"unit": "well"},
        "by": "condition",
        "contrast": {"column": "condition", "levels": ["stimulated", "unstimulated"]},
    }
    genes = select_activation_genes(directory / "datlinger2021/screen.h5ad")
    configs: dict[str, dict[str, Any]] = {
        "datlinger2021 all pairs": wells,
        "datlinger2021 activation genes": wells | {"pairs": {"targets": SIGNALING_TARGETS, "genes": genes}},
        "norman2019": {"perturbations": {"column": "target"}, "interactions": "all"},
        "papalexi2021": {
            "perturbations": labels,
            "by": "replicate",
            "contrast": {"column": "replicate", "levels": ["rep_1", "rep_2"]},
        },
    }
    return {
        name: config | {"data": {"expression": directory / name.split()[0] / "screen.h5ad"}}
        for name, config in configs.items()
    }


def describe_analysis(config: dict[str, Any]) -> None:
    """Print the differences that `config` finds, beside its main results, and the verdict of `calibrate`."""
    tables = permscreen.run(config | {"improvement": {"pairs": "none"}}, jobs=1, write=False)
    table_name = "contrasts" if "contrast" in config else "interactions"
    table = tables[table_name]
    results = tables["results"]
    hits = table[table["significant"]].sort_values("p_value")
    print(tables.record["counts"][table_name])
    print("Hits by target:", hits["target"].astype(str).value_counts().to_dict())
    print("Negative hits:", (hits["log2_fold_change"] < 0).sum())
    print(hits[SHOWN_COLUMNS].head(SHOWN_ROW_COUNT).to_string())
    if "contrast" in config:
        results = results[results[config["by"]].isin(config["contrast"]["levels"])]
        is_unique = ~results[results["significant"]].duplicated(["target", "response"], keep=False)
        print("Hits of the main results in one level only:", is_unique.sum())
    if "pairs" in config:
        summary = {"log2_fold_change": "median", "significant": "sum"}
        print(results.groupby(["target", config["by"]], observed=True).agg(summary))
        print(table.groupby("target", observed=True).agg(summary))
    if "interactions" in config:
        genes = hits.drop_duplicates("target")["response"].tolist()
        print(results[results["response"].isin(genes)].pivot_table("log2_fold_change", "target", "response"))
        print(hits.drop_duplicates("target")[SHOWN_COLUMNS].to_string())
    print(*permscreen.calibrate(config, jobs=1, write=False).record["verdict"]["sentences"], sep="\n")


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    name_filter = sys.argv[2] if len(sys.argv) > 2 else ""
    for name, config in create_configs(Path(sys.argv[1])).items():
        if name_filter in name:
            print(f"\n{name}")
            describe_analysis(config)


if __name__ == "__main__":
    main()
