"""The `init` operation: infer a config, plan it, and write it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from permscreen.autoconfig import infer_config
from permscreen.autoconfig.template import ConfigTemplate
from permscreen.config import load_config
from permscreen.design.planner import build_plan
from permscreen.errors import InputError, format_name_list
from permscreen.io.dataset import Dataset
from permscreen.io.writers import write_atomically


def write_config(
    data_paths: Sequence[Path], tables: Mapping[str, Path], config_path: Path, overrides: Sequence[str] = ()
) -> ConfigTemplate:
    """Write the inferred config to `config_path`, and return it. See `infer_config` for the other parameters.

    The config is planned as `run` would plan it. A planning error becomes one of the template's warnings.
    """
    template, dataset = infer_config(data_paths, tables, overrides)
    template.set_value("fdr", 0.1, "The false discovery rate.")
    template.set_value("output", "results")
    _annotate_from_plan(template, dataset)
    with write_atomically(config_path) as temporary_path:
        temporary_path.write_text(template.render_yaml(config_path.parent), encoding="utf-8")
    return template


def _annotate_from_plan(template: ConfigTemplate, dataset: Dataset) -> None:
    # The output directory is relative to the config, and planning does not use it.
    config = load_config(template.to_document() | {"output": dataset.paths[0].parent / ".permscreen"})
    if template.values.get("pairs") == "all":  # One gene gives the same design as all of them.
        gene = dataset.var.index[int(dataset.var.index.duplicated(keep=False).argmin())]
        config = config.model_copy(update={"pairs": config.pairs.model_copy(update={"genes": [gene]})})
    try:
        design = build_plan(config, dataset).design
    except InputError as error:
        template.warnings.append(f"This config needs an edit before it runs. {error}")
        return
    if template.is_fixed("covariates"):
        return
    selection = format_name_list(design.covariates) if design.covariates else "no covariates"
    comment = f"This selects {selection}. {template.comments['covariates']}"
    if alternatives := list(design.alternative_covariates):
        comment += (
            f" Not adjusted for, because perturbations may change it: {format_name_list(alternatives)}. "
            "`auto` tests the total effect, and the alternative below the effect within its levels."
        )
        template.alternatives["covariates"] = [*config.covariates, *alternatives]
    template.comments["covariates"] = comment
