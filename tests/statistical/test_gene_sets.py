"""Gene sets: the score, its test, and the table."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import yaml

import permscreen
from permscreen.errors import InputError
from permscreen.execution import responses
from permscreen.execution.memory import MemoryBudget
from permscreen.execution.responses import ResponseLoader
from permscreen.screen.set_scores import MIN_COUNT_VARIANCE
from simulation.guides import LABELS, make_config, plan_screen
from simulation.responses import SET_SIZE, simulate_pathways, write_pathways
from tests.cli.commands import invoke_cli, read_table_bytes

FEW_PAIRS = {"genes": ["G1"]}


@pytest.fixture
def gmt_path(tmp_path):
    return write_pathways(tmp_path / "sets.gmt")


def run_sets(adata, gmt_path, perturbations=LABELS, **keys):
    config = make_config(perturbations, gene_sets=gmt_path, pairs=FEW_PAIRS, **keys)
    return permscreen.run(config, adata, jobs=1, write=False)["gene_sets"].set_index(["target", "response"])


def compute_reference_score(adata, genes):
    """Return relative expression from one Poisson regression for each gene."""
    design = sm.add_constant(np.log(adata.obs["n_umis"].to_numpy()))
    total = np.zeros(adata.n_obs)
    sensitivity = 0.0
    for gene in genes:
        y = adata.X[:, gene].toarray().ravel()
        mean = sm.GLM(y, design, sm.families.Poisson()).fit().mu
        sd = np.sqrt(max(np.mean((y - mean) ** 2), MIN_COUNT_VARIANCE))
        total += (y - mean) / sd
        sensitivity += mean.mean() / sd
    return 1 + total / sensitivity


def test_scores_match_reference_without_own_gene(gmt_path):
    adata = simulate_pathways(0, knockdown=-2, means=(0.02, 5))
    plan = plan_screen(adata, gene_sets=gmt_path, test={"family": "poisson"})
    [table] = plan.additional_tables
    loader = ResponseLoader(plan, plan.config)
    loader.load_responses(np.arange(len(plan.pairs))[table.rows], MemoryBudget(1, 10**8, 0))
    for target, first_gene in (("G0", 1), ("K1", 0)):
        pair = table.rows.start + np.argmax((table.labels["target"] == target) & (table.labels["response"] == "P0"))
        span = loader.create_span(plan.pairs.subset_index[pair], plan.pairs.response_index[pair], slice(0))
        expected = compute_reference_score(adata, range(first_gene, SET_SIZE))
        assert loader.read_span(span) == pytest.approx(expected, abs=1e-3)


def test_p_values_match_plain_permutation_test(gmt_path):
    adata = simulate_pathways(1, effect=0.1)
    labels = LABELS | {"guide_variation": "none"}
    resampling = {"method": "fixed", "max_permutations": 4000, "strata": "none"}
    actual = run_sets(adata, gmt_path, labels, test={"family": "poisson"}, resampling=resampling).loc["G0"]
    is_used = adata.obs["gene"].isin(["safe", "G0"]).to_numpy()
    x = (adata.obs["gene"] == "G0").to_numpy(float)[is_used]
    draws = np.random.default_rng(0).permuted(np.tile(x, (4000, 1)), axis=1)
    for index in range(1, 6):
        score = compute_reference_score(adata, range(index * SET_SIZE, (index + 1) * SET_SIZE))[is_used]
        products = (np.vstack([x, draws]) - x.mean()) * (score - score.mean())
        statistics = products.mean(axis=1) / products.std(axis=1)
        expected = 2 * min(np.mean(statistics <= statistics[0]), np.mean(statistics >= statistics[0]))
        assert actual.loc[f"P{index}", "p_permutation"] == pytest.approx(expected, rel=0.2, abs=0.01)


@pytest.mark.parametrize("unit", [[], ["sgrna"]], ids=["cells", "samples"])
def test_shifted_set_is_found_and_own_knockdown_is_not(gmt_path, unit):
    adata = simulate_pathways(2, guides=5, controls=15, effect=-0.5, knockdown=-3)
    table = run_sets(adata, gmt_path, LABELS | {"unit": unit})
    hit = table.loc["G0", "P1"]
    assert hit["significant"]
    assert hit["log2_fold_change_low"] < -0.5 / np.log(2) < hit["log2_fold_change_high"] < -0.5
    assert table.loc[("G0", "P0"), "p_value"] > 0.01
    assert table.loc[[("G0", "P0"), ("K1", "P0")], "n_set_genes"].tolist() == [SET_SIZE - 1, SET_SIZE]


def test_guides_that_shift_pathways_give_no_false_sets(tmp_path):
    adata = simulate_pathways(3, sets=12, targets=25, controls=20, cells=60, pathway_sd=0.15)
    gmt_path = write_pathways(tmp_path / "sets.gmt", 12)
    uncorrected = run_sets(adata, gmt_path, LABELS | {"guide_variation": "none"})
    assert (uncorrected["p_value"] <= 0.05).mean() > 0.3
    assert (run_sets(adata, gmt_path)["p_value"] <= 0.05).mean() < 0.08


def test_statuses_ids_and_levels_of_by(tmp_path):
    adata = simulate_pathways(4, sets=1)
    adata.X = adata.X.multiply(np.arange(SET_SIZE) != 5).tocsr()
    adata.obs["line"] = np.tile(["a", "b"], adata.n_obs // 2)
    lines = [
        "symbols\t\tG2\tG3\tX",
        "ids\t\tENSG00000000002.7\tG2\tENSG00000000003",
        "absent\t\tX",
        "own\t\tG0",
        "off\t\tG5",
    ]
    (tmp_path / "sets.gmt").write_text("\n".join(lines))
    table = run_sets(adata, tmp_path / "sets.gmt", by=["line"])
    assert table["line"].value_counts().tolist() == [20, 20]
    rows = table[table["line"] == "b"].loc["G0"]
    assert rows["status"].tolist() == ["tested", "tested", "unknown_response", "no_information", "too_few_counts"]
    assert rows.loc["symbols", "statistic"] == rows.loc["ids", "statistic"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("mouse\tna\tStat1\tIrf1", "has none of the data's genes"), ("set\tG1\tG2\tG3", "holds genes, such as 'G1'")],
)
def test_file_that_does_not_fit_data_is_rejected(tmp_path, text, message):
    (tmp_path / "sets.gmt").write_text(text)
    with pytest.raises(InputError, match=message):
        plan_screen(simulate_pathways(5, sets=1), gene_sets=tmp_path / "sets.gmt")


def test_tables_are_identical_across_shards_jobs_and_memory(gmt_path, tmp_path, monkeypatch):
    simulate_pathways(6, effect=0.4, gene_sd=0.1).write_h5ad(tmp_path / "screen.h5ad")
    config = tmp_path / "config.yaml"
    keys = {"data": {"expression": "screen.h5ad"}, "pairs": FEW_PAIRS, "gene_sets": gmt_path.name}
    config.write_text(yaml.safe_dump(make_config(**keys)))
    invoke_cli("run", config, "--jobs", 2, "--out", tmp_path / "single")
    monkeypatch.setattr(responses, "SET_MEMORY_FRACTION", 0)  # One set a batch, and all of them on disk.
    for shard in ("1/3", "2/3", "3/3"):
        invoke_cli("run", config, "--jobs", 1, "--shard", shard)
    invoke_cli("merge", config, "--jobs", 1)
    assert "gene_sets.tsv" in read_table_bytes(tmp_path / "single")
    assert read_table_bytes(tmp_path / "results") == read_table_bytes(tmp_path / "single")

    assert "Gene sets" in invoke_cli("check", config, "--jobs", 1)
    assert "for the gene sets" in invoke_cli("calibrate", config, "--jobs", 1)
    controls = pd.read_csv(tmp_path / "results/calibration_gene_sets.tsv", sep="\t")
    assert set(controls["response"]) == {f"P{index}" for index in range(6)}
    assert not controls["target"].isin(["G0", "K1"]).any()
