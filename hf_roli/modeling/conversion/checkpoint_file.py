"""Read the tensors of a PyTorch checkpoint without running any code in it."""

import argparse
import pickle
import re
import types
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from hf_roli.utils.errors import RoliError, format_first_line, format_truncated_list

Weights = dict[str, Tensor]

# The keys under which training scripts store the weights, next to the optimizer state and other data. In TeCoA's
# files, `state_dict` is the prompter.
_STATE_DICT_KEYS = ("vision_encoder_state_dict", "state_dict", "model")
_RESAVE_REMEDY = (
    "If you trust it, save its weights alone and import those: "
    'data = torch.load(FILE, "cpu", weights_only=False); torch.save(data.get("model", data), "weights.pt")'
)


def read_weights(path: Path) -> Weights:
    """Read a checkpoint's state dict.

    Args:
        path: A safetensors file, or a file written by `torch.save`.

    Returns:
        The tensors by key, on the CPU.
    """
    if not path.is_file():
        raise RoliError(f"The checkpoint {path} is not a file. Check the path.")
    checkpoint = _load_checkpoint(path)
    while isinstance(checkpoint, Mapping) and (
        key := next((key for key in _STATE_DICT_KEYS if key in checkpoint), None)
    ):
        checkpoint = checkpoint[key]
    if not isinstance(checkpoint, Mapping) or not checkpoint:
        raise RoliError(f"{path} contains no state dict.")
    if invalid_keys := [
        key for key, value in checkpoint.items() if not (isinstance(key, str) and isinstance(value, Tensor))
    ]:
        found, expected = format_truncated_list(invalid_keys), format_truncated_list(_STATE_DICT_KEYS)
        raise RoliError(f"{path} contains {found}, but no state dict at the top level or under {expected}.")
    return dict(checkpoint)


def _load_checkpoint(path: Path) -> object:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        # Scripts often store their arguments in these classes, which execute no code when unpickled.
        with torch.serialization.safe_globals([argparse.Namespace, types.SimpleNamespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # The errors for a malformed file share no base class.
        if _has_legacy_format(path):
            cause = "has the format of PyTorch before 1.6, which cannot be loaded without the risk of running code"
        elif isinstance(error, pickle.UnpicklingError):
            required = match[1] if (match := re.search(r"GLOBAL (\S+)", str(error))) else "more than tensors"
            cause = f"needs {required} to unpickle, which could run code"
        else:
            raise RoliError(f"Cannot read {path} as a checkpoint: {format_first_line(error)}") from error
        raise RoliError(f"{path} {cause}. {_RESAVE_REMEDY}") from error


def _has_legacy_format(path: Path) -> bool:
    """Such a file starts with the pickle of a magic number."""
    with path.open("rb") as file:
        return torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in file.read(32)
