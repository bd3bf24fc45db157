"""The inherited `Trainer` options that adversarial training cannot honor. Each is refused, never ignored."""

import os
from collections.abc import Mapping

from transformers import TrainingArguments

from hf_roli.utils.errors import RoliError

_SHARDING = "Every process attacks a whole copy of the model. Use DistributedDataParallel"
_TEXT_ONLY = "It applies to language models"
_FP32_EVALUATION = "Validation and evaluation classify in fp32"
_BLOCKING_UPLOAD = "Only the finished model is uploaded, and checkpoints never are"

# For each field of `TrainingArguments`: the accepted values besides `None`, and why others are refused.
UNSUPPORTED_ARGUMENTS: Mapping[str, tuple[tuple[object, ...], str]] = {
    "fsdp": ((False, "", []), _SHARDING),
    "fsdp_config": (({},), _SHARDING),
    "deepspeed": (("",), _SHARDING),
    "parallelism_config": ((), _SHARDING),
    "bf16_full_eval": ((False,), _FP32_EVALUATION),
    "fp16_full_eval": ((False,), _FP32_EVALUATION),
    "auto_find_batch_size": ((False,), "The recipe and the surrogate model depend on the batch size"),
    "logging_nan_inf_filter": ((False,), "A loss that is not finite stops the run"),
    "hub_strategy": (("every_save", "end"), _BLOCKING_UPLOAD),
    "hub_always_push": ((False,), _BLOCKING_UPLOAD),
    "label_names": ((["labels"], ["label"]), "The label column is detected"),
    "include_for_metrics": (([], ["loss"]), "Only the loss can be included"),
    "do_predict": ((False,), "Call predict() or hf-roli predict"),
    "train_sampling_strategy": (("random", "sequential"), _TEXT_ONLY),
    "length_column_name": (("length",), _TEXT_ONLY),
    "average_tokens_across_devices": ((True,), _TEXT_ONLY),
    "include_num_input_tokens_seen": (("no", False), _TEXT_ONLY),
    "neftune_noise_alpha": ((), _TEXT_ONLY),
    "use_cache": ((False,), _TEXT_ONLY),
    "use_liger_kernel": ((False,), _TEXT_ONLY),
    "liger_kernel_config": ((), _TEXT_ONLY),
}


def check_supported(args: TrainingArguments) -> None:
    """Raise `RoliError` if a field of `args`, or the launcher's configuration, requests something unsupported."""
    for name, (accepted, reason) in UNSUPPORTED_ARGUMENTS.items():
        if (value := getattr(args, name, None)) is not None and value not in accepted:
            raise RoliError(f"{name}={value!r} is not supported. {reason}; leave {name} unset.")
    for variable in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"):
        if os.getenv(variable, "").lower() == "true":
            raise RoliError(f"The launcher set {variable}, which is not supported. {_SHARDING}.")


def refuse_arguments(arguments: Mapping[str, object], names: tuple[str, ...], reason: str) -> None:
    """Raise `RoliError` with `reason` if one of `names` has a value among a constructor's keyword `arguments`."""
    for name in names:
        if arguments.get(name) is not None:
            raise RoliError(f"{name} is not supported. {reason}.")
