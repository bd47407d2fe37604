"""Summary and difference tables are byte-identical for one job, for merged shards and for a resumed run."""

import numpy as np
import pytest
import yaml

from simulation.guides import LABELS, make_config, simulate_low_moi
from tests.cli.commands import invoke_cli, read_table, read_table_bytes
from tests.cli.test_cluster import run_shards, run_until_disk_full

RESPONSE_COUNT = 40
COMMON_TABLES = ("results.tsv", "hits.tsv", "targets.tsv", "improvement.tsv")
SUMMARY_TABLES = ("guides.tsv", "responders.tsv", "target_similarity.tsv")
CASES = {
    "differences": (
        {"contrast": {"column": "condition", "levels": ["on", "off"]}, "interactions": "all"},
        (*SUMMARY_TABLES, "contrasts.tsv", "interactions.tsv"),
    ),
    "by": ({"by": "condition"}, SUMMARY_TABLES),
    # Pseudobulk samples have no target test, so they have no responders or similarities.
    "unit": ({"perturbations": LABELS | {"unit": ["animal", "sgrna"]}}, ("guides.tsv",)),
    "unit_with_mixed_guides": ({"perturbations": LABELS | {"unit": ["animal", "gene"]}}, ()),
}


def write_config(directory, options):
    """Write a screen in which K0, K1 and K0+K1 share effects and K2 has others, and return the path of its config."""
    effects = np.zeros((20, RESPONSE_COUNT))
    effects[8:14, :16] = np.tile([0.7, -0.7], 8)
    effects[14:17, 16:32] = np.tile([0.7, -0.7], 8)
    effects[17:, :16] = np.tile([0.7, -0.7], 8)
    adata = simulate_low_moi(0.05, targets=4, cells=120, genes=RESPONSE_COUNT, guide_effects=effects)
    if "interactions" in options:
        adata.obs["gene"] = adata.obs["gene"].replace("K3", "K0+K1")
    rng = np.random.default_rng(0)
    adata.obs["condition"] = rng.choice(["on", "off"], adata.n_obs)
    adata.obs["animal"] = rng.choice(list("abcdef"), adata.n_obs)
    adata.write_h5ad(directory / "screen.h5ad")
    config_path = directory / "config.yaml"
    config = make_config(data={"expression": "screen.h5ad"}, improvement={"pairs": "significant"}, **options)
    config_path.write_text(yaml.safe_dump(config))
    return config_path


@pytest.mark.parametrize(("options", "table_names"), CASES.values(), ids=CASES)
def test_tables_are_identical_after_merge_and_resume(tmp_path, monkeypatch, options, table_names):
    config_path = write_config(tmp_path, options)
    invoke_cli("run", config_path, "--out", tmp_path / "single", "--jobs", 1)
    expected_tables = read_table_bytes(tmp_path / "single")
    assert expected_tables.keys() == {*COMMON_TABLES, *table_names}
    for name in expected_tables:
        assert len(read_table(tmp_path / "single" / name)), name

    run_shards(config_path, tmp_path / "sharded", 3)
    invoke_cli("merge", config_path, "--out", tmp_path / "sharded", "--jobs", 1)
    assert read_table_bytes(tmp_path / "sharded") == expected_tables

    for task_count in (5, 32):
        output_directory = tmp_path / f"resumed_{task_count}"
        run_until_disk_full(config_path, output_directory, monkeypatch, task_count)
        assert "Resuming from checkpoints" in invoke_cli("run", config_path, "--out", output_directory, "--jobs", 2)
        assert read_table_bytes(output_directory) == expected_tables
