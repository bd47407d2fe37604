"""Each config of docs/guide/recipes.md runs as written, and finds the effect that its question asks about."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from mudata import MuData
from scipy import sparse

from tests.cli.commands import invoke_cli

PAGE = (Path(__file__).parents[2] / "docs/guide/recipes.md").read_text()
RECIPES = dict(re.findall(r"^## ([^\n]+)\n\n```yaml\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
GENES = ["STAT1", "JAK2", "KLF1", *(f"G{index}" for index in range(3, 40))]
PATHWAY = GENES[3:11]
CELL_COUNT = 1600

# The question, then the table and the query of which some row must be found.
EXPECTED_ROWS = {
    "Which genes does each target change?": [
        ("hits", "target == 'STAT1' and response == 'G3' and log2_fold_change < -1"),
        ("targets", "target == 'STAT1' and significant and impact > 0"),
    ],
    "Which guides work, and does a hit rest on one of them?": [
        ("guides", "guide == 'STAT1_0' and efficacy > 0.7"),
        ("hits", "target == 'KLF1' and response == 'G20' and single_guide"),
    ],
    "What does each guide do alone?": [("hits", "guide == 'STAT1_1' and response == 'G3'")],
    "Which targets act alike, and how many cells respond?": [
        ("target_similarity", "target_a in ('JAK2', 'STAT1') and target_b in ('JAK2', 'STAT1') and correlation > 0.8"),
        ("targets", "target == 'JAK2' and responder_fraction > 0.7 and cluster >= 0"),
        ("responders", "target == 'JAK2'"),
    ],
    "What happens within each condition or cell type?": [
        ("hits", "target == 'JAK2' and response == 'G21' and condition == 'stimulated'")
    ],
    "Does an effect differ between two conditions?": [
        ("contrasts", "target == 'JAK2' and response == 'G21' and significant and log2_fold_change > 1")
    ],
    "Do two perturbations interact?": [("interactions", "response == 'G22' and significant and log2_fold_change > 1")],
    "Which pathways move?": [("gene_sets", "target == 'JAK2' and response == 'INTERFERON' and significant")],
    "Do cell states shift?": [("hits", "target == 'KLF1' and response == 'cell_type=erythroid' and effect < 0")],
    "What if whole wells or animals were treated?": [
        ("hits", "target == 'drug' and response == 'G3' and n_treated == 8")
    ],
    "Which enhancers regulate nearby genes?": [("hits", "target == 'E0' and response == 'G3' and distance == 1000")],
    "How do I favor pairs that are likely in advance?": [("hits", "response == 'G3' and weight > 1")],
    "Could the screen have detected a small effect?": [("power", "`power_at_0.5` > `power_at_0.85` + 0.2")],
    "Which mutations predict a drug response?": [("hits", "target == 'M0_MUT' and effect < -1")],
}


def simulate_screen(rng, obs, effects):
    """Return counts in which each (cell mask, genes, fold change) of `effects` is planted."""
    depths = rng.lognormal(0, 0.2, len(obs))
    means = np.outer(depths, rng.uniform(3, 8, len(GENES)))
    for is_affected, genes, fold_change in effects:
        means[np.ix_(is_affected, np.isin(GENES, genes))] *= fold_change
    obs = obs.assign(n_umis=(5000 * depths).astype(int)).rename(index="cell{}".format)
    counts = sparse.csr_matrix(rng.negative_binomial(10, 10 / (10 + means)))
    return AnnData(counts, obs, pd.DataFrame(index=GENES))


def write_pooled_screen(rng, directory):
    labels = ["STAT1", "JAK2", "KLF1", "STAT1+KLF1", "non-targeting"]
    targets = pd.Series(rng.choice(labels, CELL_COUNT, p=[0.15, 0.15, 0.15, 0.1, 0.45]))
    guide_numbers = rng.integers(np.where(targets == "non-targeting", 12, 3))
    guides = [
        "+".join(f"{name}_{number}" for name in label.split("+"))
        for label, number in zip(targets, guide_numbers, strict=True)
    ]
    obs = pd.DataFrame({"target": targets, "guide": guides})
    obs["condition"] = rng.choice(["stimulated", "unstimulated"], CELL_COUNT)
    obs["cell_type"] = np.where(rng.random(CELL_COUNT) < np.where(targets == "KLF1", 0.1, 0.5), "erythroid", "myeloid")
    effects = [(targets.str.contains(target), [target], 0.3) for target in labels[:3]]
    effects += [
        (targets.str.contains("STAT1|JAK2"), PATHWAY, 0.3),
        (obs["guide"].str.contains("KLF1_0"), ["G20"], 4),
        ((targets == "JAK2") & (obs["condition"] == "stimulated"), ["G21"], 3),
        (targets == "STAT1+KLF1", ["G22"], 3),
    ]
    simulate_screen(rng, obs, effects).write_h5ad(directory / "screen.h5ad")
    (directory / "hallmark.gmt").write_text("\t".join(["INTERFERON", "", *PATHWAY]) + "\n")
    (directory / "pairs.csv").write_text("target,gene,prior\nSTAT1,G3,5\nSTAT1,G30,1\nKLF1,G31,1\n")


def write_plates(rng, directory):
    wells = np.arange(CELL_COUNT) % 16
    obs = pd.DataFrame({"well": [f"A{well}" for well in wells], "drug": np.where(wells < 8, "drug", "DMSO")})
    simulate_screen(rng, obs, [(wells < 8, PATHWAY[:4], 0.5)]).write_h5ad(directory / "plates.h5ad")


def write_enhancer_screen(rng, directory):
    guides = pd.DataFrame(
        {"guide": [f"guide{index}" for index in range(12)], "target": np.repeat([f"E{index}" for index in range(6)], 2)}
    )
    guides["chr"] = "chr1"
    guides["start"] = guides["end"] = np.repeat(400_000 + 500_000 * np.arange(6), 2) - 1000
    guides.to_csv(directory / "guide_table.csv", index=False)
    lines = [
        f"chr1\ttest\tgene\t{100_000 * number}\t{100_000 * number + 500}\t.\t+\t.\t"
        f'gene_id "{gene}"; gene_name "{gene}";\n'
        for number, gene in enumerate(GENES, start=1)
    ]
    (directory / "genes.gtf").write_text("".join(lines))
    has_guide = rng.random((CELL_COUNT, len(guides))) < 0.2
    genes = simulate_screen(rng, pd.DataFrame(index=range(CELL_COUNT)), [(has_guide[:, :2].any(axis=1), ["G3"], 0.6)])
    umis = sparse.csr_matrix(rng.poisson(np.where(has_guide, 40, 0.05)))
    guide_counts = AnnData(umis, genes.obs[[]], pd.DataFrame(index=guides["guide"].tolist()))
    MuData({"gene": genes, "guide": guide_counts}).write_h5mu(directory / "enhancers.h5mu")


def write_cell_lines(rng, directory):
    table = pd.DataFrame((rng.random((200, 5)) < 0.3).astype(int), columns=[f"M{index}_MUT" for index in range(5)])
    table["tissue"] = rng.choice(["skin", "lung"], len(table))
    table["viability"] = rng.normal(-2 * table["M0_MUT"])
    table.to_csv(directory / "cell_lines.csv", index=False)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recipes")
    for write_inputs in (write_pooled_screen, write_plates, write_enhancer_screen, write_cell_lines):
        write_inputs(np.random.default_rng(0), directory)
    return directory


def test_every_recipe_has_expected_rows():
    assert list(RECIPES) == list(EXPECTED_ROWS) == re.findall(r"^## (.+)", PAGE, re.MULTILINE)


@pytest.mark.parametrize("question", RECIPES)
def test_recipe_finds_planted_effect(question, directory, tmp_path):
    config_path = directory / "config.yaml"
    config_path.write_text(RECIPES[question])
    options = ("--out", tmp_path, "--jobs", 1, "--set", "report=false", "--set", "improvement.pairs=none")
    for command in ("calibrate", "run", *(["power"] if "power:" in RECIPES[question] else [])):
        invoke_cli(command, config_path, *options)
    for table_name, query in EXPECTED_ROWS[question]:
        table = pd.read_csv(tmp_path / f"{table_name}.tsv", sep="\t")
        assert len(table.query(query)), f"{table_name}: {query}"
