import re
from pathlib import Path
from typing import TypeAliasType, get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from permscreen.config import Config, load_config
from permscreen.config.validation_errors import iter_config_keys
from permscreen.errors import InputError

ROOT = Path(__file__).parents[3]
BASE = "data: {expression: screen.h5ad}\nperturbations: {column: target}\n"
MAPPING = {"perturbations": {"column": "target"}}


@pytest.fixture
def load_yaml(tmp_path):
    def load_text(text, *overrides):
        (tmp_path / "config.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return load_config(tmp_path / "config.yaml", overrides)

    return load_text


def test_labels_stay_strings_and_numeric_keys_are_parsed(load_yaml):
    config = load_yaml("perturbations: {column: on, control: [NO, 010, 1e5, 1.10, 2024-01-01]}\nfdr: 5e-2\nreport: no")
    assert config.perturbations.column == "on"
    assert config.perturbations.control == ["NO", "010", "1e5", "1.10", "2024-01-01"]
    assert (config.fdr, config.report) == (0.05, False)


def test_paths_are_relative_to_config_and_overrides_to_working_directory(load_yaml, tmp_path):
    config = load_yaml(BASE + "positive_controls: uns/controls", "pairs=pairs.csv")
    assert (config.data.expression, config.output) == (tmp_path / "screen.h5ad", tmp_path / "results")
    assert (config.pairs.file, config.positive_controls) == (Path.cwd() / "pairs.csv", "uns/controls")


def test_symlink_is_kept_only_if_target_has_another_suffix(load_yaml, tmp_path):
    for target_name, expected_name in (("4c1d7be0", "screen.h5ad"), ("v2.h5ad", "v2.h5ad")):
        (tmp_path / target_name).touch()
        (tmp_path / "screen.h5ad").unlink(missing_ok=True)
        (tmp_path / "screen.h5ad").symlink_to(target_name)
        assert load_yaml(BASE).data.expression == tmp_path / expected_name


def test_overrides_expand_short_forms_and_unset_keys(load_yaml, tmp_path):
    text = BASE + "pairs: p.csv\ntest: {method: gcm, learner: ridge}\nfdr: 0.2"
    config = load_yaml(text, "pairs.min_mean=0.5", "test.learner.alpha=1e-3", "fdr=null", "covariates=*_pc")
    assert (config.pairs.file, config.pairs.min_mean) == (tmp_path / "p.csv", 0.5)
    assert (config.test.learner.alpha, config.fdr, config.covariates) == (0.001, 0.1, ["*_pc"])


def test_dumped_config_round_trips(load_yaml):
    config = load_yaml(BASE + "pairs: {inline: [[A, B]], genes: genes.txt}\ncells: {keep: {type: T}}")
    assert load_config(config.model_dump(mode="json")) == config


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_mark_and_crlf_are_accepted(load_yaml, encoding):
    assert load_yaml(("---\n" + BASE + "test:\n  # side: left\n").replace("\n", "\r\n").encode(encoding)) == load_yaml(
        BASE
    )


def test_anchors_and_merges(load_yaml):
    config = load_yaml(BASE + "cells:\n  bounds:\n    a: &b {min: 1, max: 2}\n    c: {<<: *b, max: 3}")
    assert (config.cells.bounds["c"].min, config.cells.bounds["c"].max) == (1, 3)


def test_mapping_may_hold_regressor():
    from sklearn.linear_model import Ridge

    assert load_config(MAPPING | {"test": {"method": "gcm", "learner": Ridge(alpha=3)}}).test.learner is not None


NESTED_ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}, *a{i}]\n" for i in range(15))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "covariate: [a]", "`covariate` is not a key. Did you mean `covariates`"),
        (BASE + "test: {sides: left}", "`test.sides` is not a key. Did you mean `side`"),
        (BASE + "unit: well", "Did you mean `perturbations.unit`"),
        (BASE + "fdr: 0.1\nfdr: 0.2", "line 4: the key `fdr` is repeated"),
        (BASE + "fdr: 10", "`fdr` should be less than 1"),
        (BASE + "output: config.yaml/results", "`output` should be a directory"),
        (BASE + "test: score", "`test` should be a section"),
        (BASE + "pairs: [[A]]", "entry 1 should be"),
        (BASE + "pairs: {file: a.csv, cis: {}}", "only one of"),
        (BASE + "exposures: [*_MUT]", 'write "*_MUT"'),
        (BASE + "test:\n\tside: left", "not valid YAML"),
        (BASE + "seed: !!python/object:os.getcwd {}", "is not allowed"),
        (BASE + "---\nfdr: 0.2", "2 YAML documents"),
        ("data: {expression: a.h5ad}", "`perturbations` is required"),
        ("perturbations: {column: a, matrix: b}", "exactly one of"),
        ("data: {table: t.csv}\nexposures: x", "needs `exposures` and `responses`"),
        ("", "is not a config"),
        (b"\x89HDF\r\n\x1a\n\0", "not valid YAML"),
        pytest.param("a: " + "[" * 500 + "]" * 500, "nested over 20", id="deep"),
        pytest.param(NESTED_ALIASES, "with aliases expanded", id="aliases"),
        pytest.param("#" * 5_000_000, "too large for a config", id="large"),
    ],
)
def test_invalid_config_error_names_cause(load_yaml, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_yaml(text)


def test_data_file_as_config_suggests_init():
    with pytest.raises(InputError, match=r"is data, not a config\. `permscreen init`"):
        load_config("screen.h5ad")


KEYS = sorted({".".join(key) for key in iter_config_keys(Config)})
YAML_TOKENS = [
    *"[]{}:,-*&!|>'\"#~?% \n\t\0.=/\udcff",
    "a",
    "1",
    "1e999",
    "NaN",
    "null",
    "name",
    "auto",
    "<<",
    "ridge",
    "é",
]


@given(
    st.lists(
        st.tuples(st.sampled_from([*KEYS, "", "a..b", "fdr.x"]), st.lists(st.sampled_from(YAML_TOKENS))), min_size=1
    )
)
def test_fuzzed_override_returns_config_or_input_error(overrides):
    for key, tokens in overrides:
        try:
            assert isinstance(load_config(MAPPING, [f"{key}={''.join(tokens)}"]), Config)
        except InputError as error:
            assert str(error).startswith(("The config", "--set"))


def test_reference_lists_every_key_and_no_other():
    documented = set(re.findall(r"^\| `([a-z_.]+)` \|", (ROOT / "docs/reference/config.md").read_text(), re.MULTILINE))
    keys = set(iter_config_keys(Config))
    # Learners have a page of their own, and `cells.bounds` is described whole.
    nested_keys = {key for key in keys if any("learner" in step or step == "bounds" for step in key[:-1])}
    sections = {key[:-1] for key in keys - nested_keys}
    assert {".".join(key) for key in keys - nested_keys - sections} <= documented
    assert {name for name in documented if "." in name} <= {".".join(key) for key in keys}


def test_reference_gives_defaults_of_code():
    rows = re.findall(
        r"^\| `([a-z_.]+)` \| ([^|]*?) ?\|", (ROOT / "docs/reference/config.md").read_text(), re.MULTILINE
    )
    documented_defaults = {key: text.strip("`") for key, text in rows if re.fullmatch(r"`\w+`|[\d.]+", text)}
    documented_defaults = {
        key: text for key, text in documented_defaults.items() if not key.endswith(("layer", "learner"))
    }  # filled in at use
    base = {"perturbations": {"guides": "mod/guide", "assignment": {}}, "pairs": {"cis": {}}}
    assert len(documented_defaults) > 30
    for key, default in documented_defaults.items():
        assert load_config(base, [f"{key}={default}"]).model_dump() == load_config(base).model_dump(), key


def test_reference_names_every_choice():
    lines = (ROOT / "docs/reference/config.md").read_text().splitlines()
    for key in KEYS:
        for row in (line for line in lines if line.startswith(f"| `{key}` |")):
            annotation = Config
            for step in key.split("."):
                annotation = next(item for item in list_type_members(annotation) if hasattr(item, "model_fields"))
                annotation = annotation.model_fields[step].annotation
            assert [
                item for item in list_type_members(annotation) if isinstance(item, str) and f"`{item}`" not in row
            ] == [], key


def list_type_members(annotation):
    """The classes and the literal values in a type."""
    if isinstance(annotation, TypeAliasType):
        return list_type_members(annotation.__value__)
    return [item for member in get_args(annotation) for item in list_type_members(member)] or [annotation]


def test_examples_of_reference_load(load_yaml):
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/reference/config.md").read_text(), re.DOTALL)
    assert len(examples) >= 3
    for example in examples:
        load_yaml(example)
