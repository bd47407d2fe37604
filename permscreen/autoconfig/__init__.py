"""Inference of a config from data, for `permscreen init`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from permscreen.autoconfig.perturbations import infer_perturbations
from permscreen.autoconfig.table import infer_table_config, is_labeled_count_table, validate_not_side_table
from permscreen.autoconfig.template import ConfigTemplate
from permscreen.config import load_config
from permscreen.errors import format_name_list
from permscreen.io.dataset import Dataset, open_dataset
from permscreen.io.discovery import DiscoveredInputs, discover_inputs
from permscreen.io.formats import is_table_file
from permscreen.io.tables import find_name

PROTEIN_MODALITIES = ("adt", "prot", "protein", "proteins")
STORED_PAIRS_PATH = "uns/pairs_to_test"


def infer_config(
    data_paths: Sequence[Path], tables: Mapping[str, Path], overrides: Sequence[str] = ()
) -> tuple[ConfigTemplate, Dataset]:
    """Infer a config, and return it with the opened data.

    Parameters
    ----------
    data_paths : sequence of Path
        One input, or the lanes of a screen.
    tables : mapping
        Any of the files `cell_table`, `calls` and `guide_table`.
    overrides : sequence of str
        `KEY.PATH=VALUE` settings that take precedence over inference.

    Raises
    ------
    InputError
        If the data does not determine a required key. The message lists the candidates.
    """
    template = ConfigTemplate.from_overrides(overrides)
    first_path = data_paths[0]
    if is_table_file(first_path) and not template.is_fixed("perturbations"):
        if not template.is_fixed("exposures"):
            validate_not_side_table(first_path)
        is_plain_table = template.is_fixed("exposures") or not is_labeled_count_table(first_path)
        is_only_input = not tables and len(data_paths) == 1
        if is_only_input and is_plain_table and (table := infer_table_config(template, first_path)) is not None:
            return template, table

    inputs = discover_inputs(data_paths, tables.get("cell_table"))
    _set_data_keys(template, inputs)
    data_config = load_config({"data": template.get_section("data"), "perturbations": {"column": "undetermined"}})
    dataset = open_dataset(data_config.data)
    pipeline_tables = {"calls": inputs.calls, "guide_table": inputs.guide_table}
    infer_perturbations(template, dataset, {key: path for key, path in pipeline_tables.items() if path} | dict(tables))
    template.set_value("covariates", "auto", "Or a list of terms, such as [batch, log(n_umis)].")
    if dataset.has_element(STORED_PAIRS_PATH):
        comment = "The file's own list. `all` tests every target against every gene."
        template.set_value("pairs", STORED_PAIRS_PATH, comment)
    else:
        comment = "Every target against every gene. Or a file with the columns `target` and `gene`."
        template.set_value("pairs", "all", comment)
    return template, dataset


def _set_data_keys(template: ConfigTemplate, inputs: DiscoveredInputs) -> None:
    options = inputs.options
    has_lanes = isinstance(options.expression, dict)
    template.set_value("data.expression", options.expression, "Each lane is a batch." if has_lanes else "")
    if options.modality:
        modalities = format_name_list(inputs.modalities)
        template.set_value("data.modality", options.modality, f"The genes. The file has {modalities}.")
        if proteins := find_name(inputs.modalities, PROTEIN_MODALITIES):
            template.suggest_value("data.responses", f"mod/{proteins}", "To test proteins in place of genes.")
    if options.layer:
        layers = format_name_list(inputs.count_layers)
        template.set_value("data.layer", options.layer, f"X does not hold counts. These do: {layers}.")
    if not inputs.has_counts:
        template.set_value("test.family", "gaussian", "For values that are not counts.")
        template.warnings.append("Neither X nor a layer holds counts, so X is tested as it is. Raw counts are better.")
    if options.cell_table:
        template.set_value("data.cell_table", options.cell_table, "Joined to the cells by barcode.")
