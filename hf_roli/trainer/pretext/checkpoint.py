"""The weights file of a pretraining checkpoint."""

from pathlib import Path

from safetensors import safe_open

CHECKPOINT_FILE = "pretext.safetensors"
_BACKBONE_PREFIX = "backbone."


def read_backbone_tensor_names(checkpoint: Path) -> list[str]:
    """Read the names of the backbone's tensors, without their values.

    Args:
        checkpoint: A checkpoint directory.

    Returns:
        The names within the backbone. Empty for a checkpoint of fine-tuning.
    """
    if not (checkpoint / CHECKPOINT_FILE).exists():
        return []
    with safe_open(checkpoint / CHECKPOINT_FILE, "pt") as file:
        names: list[str] = file.keys()
    return [name.removeprefix(_BACKBONE_PREFIX) for name in names if name.startswith(_BACKBONE_PREFIX)]
