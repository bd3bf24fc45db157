"""The model, images and trainer that every variant starts from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import datasets
import torch
import transformers
from PIL import Image
from torch.nn import functional as F
from transformers import AutoModelForImageClassification, PretrainedConfig, TrainerCallback

from hf_roli.trainer.adversarial import AdversarialTrainer
from hf_roli.trainer.arguments import AdversarialTrainingArguments
from hf_roli.trainer.preparation import prepare_model
from hf_roli.utils.devices import fork_seeded_rng

LABELS = tuple(f"class {letter}" for letter in "abcdefghij")
# transformers' defaults are ViT-B/16, Swin-T, ConvNeXt-T and ResNet-50.
ARCHITECTURES: Mapping[str, Callable[[], PretrainedConfig]] = {
    "vit_b": transformers.ViTConfig,
    "vit_ti": partial(transformers.ViTConfig, hidden_size=192, num_attention_heads=3, intermediate_size=768),
    "swin_t": transformers.SwinConfig,
    "dinov2_s": partial(transformers.Dinov2Config, hidden_size=384, num_attention_heads=6),
    "convnext_t": partial(transformers.ConvNextConfig, layer_scale_init_value=0.1),
    "resnet_50": transformers.ResNetConfig,
}


@dataclass(frozen=True)
class Workload:
    """What one training step computes. `None` leaves a value to the recipe.

    Attributes:
        model: A key of `ARCHITECTURES`, a model directory or a Hub id.
        image_size: The backbone's input size.
        data_size: The side of the dataset's images.
        torch_compile: Whether hf_roli compiles its step.
    """

    model: str
    image_size: int | None
    data_size: int = 224
    method: str = "lora"
    recipe: str = "auto"
    batch_size: int | None = None
    attack_steps: int | None = None
    torch_compile: bool = True


def materialize_model(name: str, directory: Path) -> str:
    """Save an architecture with random weights.

    Args:
        name: A key of `ARCHITECTURES`, or any other model name.
        directory: The parent directory of the saved model.

    Returns:
        What `prepare_model` loads: the saved model's directory, or any other `name` unchanged.
    """
    if name not in ARCHITECTURES:
        return name
    if not (path := directory / name).exists():
        with fork_seeded_rng(0, torch.device("cpu")):
            AutoModelForImageClassification.from_config(ARCHITECTURES[name]()).save_pretrained(path)
        transformers.ViTImageProcessor().save_pretrained(path)
    return str(path)


def generate_images(count: int, side: int, seed: int = 0) -> datasets.Dataset:
    """Generate smooth random images.

    Args:
        count: The number of images.
        side: Their height and width.
        seed: The seed of the pixels.

    Returns:
        Encoded `image` files, as a user's dataset holds them, and a `label` that cycles through `LABELS`.
    """
    coarse = torch.rand(count, 1, 3, 8, 8, generator=torch.Generator().manual_seed(seed)) * 255
    pixels = (F.interpolate(each, side, mode="bilinear")[0].permute(1, 2, 0).byte() for each in coarse)
    images = [Image.fromarray(each.numpy()) for each in pixels]
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=list(LABELS)))
    return datasets.Dataset.from_dict({"image": images, "label": [i % len(LABELS) for i in range(count)]}, features)


def build_trainer(
    workload: Workload,
    images: datasets.Dataset,
    output_directory: Path,
    max_steps: int,
    callbacks: list[TrainerCallback] | None = None,
    validation: datasets.Dataset | None = None,
) -> AdversarialTrainer:
    """Build a trainer through the public interface, with the recipe's defaults and no checkpoints.

    Args:
        workload: The step. Its model must be the result of `materialize_model`.
        images: The training images.
        output_directory: The run directory.
        max_steps: The length of the run.
        callbacks: `Trainer` callbacks.
        validation: The validation images.

    Returns:
        The trainer.
    """
    args = AdversarialTrainingArguments(
        output_dir=str(output_directory),
        recipe=workload.recipe,
        image_size=workload.image_size,
        per_device_train_batch_size=workload.batch_size,
        attack_steps=workload.attack_steps,
        torch_compile=workload.torch_compile,
        max_steps=max_steps,
        save_strategy="no",
        disable_tqdm=True,
    )
    model, processor = prepare_model(workload.model, LABELS, workload.method, args)
    return AdversarialTrainer(model, args, None, images, validation, processor, callbacks=callbacks)
