"""Read a peft config from the file of `--peft_config`."""

import re
from dataclasses import fields
from pathlib import Path

import yaml
from peft import PeftConfig
from peft.mapping import PEFT_TYPE_TO_CONFIG_MAPPING

from hf_roli.utils.errors import RoliError, check_choice, format_first_line, format_truncated_list


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number, as JSON does. YAML 1.1 requires a decimal point."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


def read_peft_config(path: str | Path) -> PeftConfig:
    """Read a config, or raise a `RoliError`.

    Args:
        path: A YAML or JSON file with a `peft_type` and that method's arguments, such as an `adapter_config.json`.

    Returns:
        The config, for training.
    """
    try:
        values = yaml.load(Path(path).expanduser().read_bytes(), _Loader)
    except (OSError, yaml.YAMLError) as error:
        raise RoliError(f"Cannot read --peft_config {path}: {' '.join(str(error).split())}") from error
    if not isinstance(values, dict) or "peft_type" not in values:
        raise RoliError(f"--peft_config {path} has no `peft_type`. Add one, such as `peft_type: LORA`.")
    classes = {str(peft_type.value): each for peft_type, each in PEFT_TYPE_TO_CONFIG_MAPPING.items()}
    peft_type = str(values.pop("peft_type")).upper()
    if peft_type == "DORA":
        peft_type, values = "LORA", {**values, "use_dora": True}
    check_choice(f"peft_type in {path}", peft_type, sorted(classes))
    config_class = classes[peft_type]
    if unknown := sorted(map(str, values.keys() - {each.name for each in fields(config_class)})):
        raise RoliError(
            f"--peft_config {path} has {format_truncated_list(unknown)}, which {config_class.__name__} does not "
            "accept. Check the spelling."
        )
    try:
        # A saved adapter's config is in inference mode, and names the model that it was trained on.
        return config_class(**values | {"inference_mode": False, "base_model_name_or_path": None, "revision": None})
    except (TypeError, ValueError) as error:
        raise RoliError(f"--peft_config {path} is invalid: {format_first_line(error)}") from error
