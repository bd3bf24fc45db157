"""The sample images that a run stores for its report."""

from pathlib import Path

import torch
from safetensors.torch import load, save
from torch import Tensor

from hf_roli.utils.files import write_file_atomically

EXAMPLES_FILE, GRADIENTS_FILE = "examples.safetensors", "gradients.safetensors"
SAMPLE_IMAGE_COUNT = 6

# Batches of uint8 images and their per-image annotations, such as class ids, by name.
ImageTensors = dict[str, Tensor]


def convert_to_uint8(images: Tensor) -> Tensor:
    """Return `[0, 1]` `images` as uint8 on the CPU. NaN becomes gray."""
    return (images.detach().nan_to_num(0.5).clamp(0, 1) * 255).round().to("cpu", torch.uint8).contiguous()


def write_image_tensors(file: Path, tensors: ImageTensors) -> None:
    """Write `tensors` to `file` atomically, unless there are none."""
    if tensors:
        with write_file_atomically(file) as temporary:
            temporary.write_bytes(save(tensors))


def read_image_tensors(file: Path) -> ImageTensors:
    """Return the tensors in `file`, or an empty dictionary if it does not exist."""
    return load(file.read_bytes()) if file.exists() else {}
