"""Register methods with peft, whose `register_peft_method` rejects names outside its own enum."""

from enum import StrEnum

from peft import mapping


class TunerType(StrEnum):
    """The `peft_type` values of this package's methods, as stored in `adapter_config.json`."""

    ADAPTER = "ROLI_ADAPTER"
    BIAS = "ROLI_BIAS"
    VPT = "ROLI_VPT"
    WEIGHT_LORA = "ROLI_WEIGHT_LORA"


def register(peft_type: StrEnum, config: type, tuner: type) -> None:
    """Register a method, so that `get_peft_model` and peft's loaders accept it.

    Args:
        peft_type: A member of the caller's own enum, which the config sets as its `peft_type`.
        config: The `TunerConfig` subclass.
        tuner: The `Tuner` subclass.
    """
    mapping.PEFT_TYPE_TO_CONFIG_MAPPING[peft_type] = config
    mapping.PEFT_TYPE_TO_TUNER_MAPPING[peft_type] = tuner
    mapping.PEFT_TYPE_TO_PREFIX_MAPPING[peft_type] = tuner.prefix  # type: ignore[attr-defined]
