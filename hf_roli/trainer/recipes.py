"""Recipes: the value of every option that the user left unset."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch
from torch.optim import SGD, AdamW, Optimizer
from transformers import PreTrainedModel

from hf_roli.attacks.threat_models import ThreatModel
from hf_roli.data.preprocessing import Size
from hf_roli.data.presets import PRESETS, Preset
from hf_roli.modeling.families import get_family, get_patch_size
from hf_roli.modeling.heads import has_fixed_head, list_head_names
from hf_roli.modeling.loading import is_random_init
from hf_roli.options.training import TrainingOptions
from hf_roli.trainer.optim.muon import MUON
from hf_roli.tuners.methods import get_method_name

HEAD_INITS = ("roli", "ranli", "stdli", "regli")
RecipeValues = dict[str, object]

_PAPER_BATCH_SIZE, _PAPER_WARMUP_EPOCHS = 64, 10
_AUTO_RATES = {"lora": 2e-3, "adapter": 4e-3, "bias": 4e-3, "vpt": 4e-3, "linear": 2e-3, "partial": 1e-3, "full": 5e-4}
# The standard deviation of ViT's weights, for which those rates are tuned.
_REFERENCE_WEIGHT_STD = 0.06
_RANDOM_INIT_RATE = 2e-3
_FIXED_HEAD_RATE_FACTOR = 0.6
_MAX_RAISED_EPS = 8 / 255
_INPUT_SIDE, _SMALL_INPUT_SIDE = 112, 64
# With patches this small, as in Swin and ConvNeXt, the smaller input suffices. A ViT loses clean accuracy there.
_SMALL_PATCH_SIZE = 4
# A CPU affords a larger backbone too few steps at the larger input, after which its loss is not smooth.
_LARGE_BACKBONE_PARAMETER_COUNT = 50_000_000
# An input of at most this many patches per side makes a step cheap enough for a longer run.
_COARSE_GRID_SIDE = 4
_LONG_RUN_STEPS, _LONG_DOWNSAMPLED_RUN_STEPS, _SMALL_DATASET_SIZE = 750, 200, 2000


@dataclass(frozen=True)
class RecipeInputs:
    """What a recipe depends on besides the options.

    Attributes:
        preset: The dataset's preset, which also sets the epochs and the augmentation.
        hub_id: The dataset's Hub id, which selects only the paper's rates.
        is_downsampled: Whether the backbone's input is smaller than the attacked size.
        has_coarse_grid: Whether the backbone's input satisfies `is_coarse_grid`.
        has_larger_teacher: Whether the teacher's input is larger than the backbone's.
    """

    method: str
    head_init: str
    model: PreTrainedModel
    image_count: int
    world_size: int = 1
    preset: Preset | None = None
    hub_id: str | None = None
    is_downsampled: bool = False
    has_coarse_grid: bool = False
    has_larger_teacher: bool = False
    has_unlabelled: bool = False
    has_trained_head: bool = False
    has_custom_loss: bool = False
    is_on_cpu: bool = False


def get_paper_rate_scale(batch_size: int | None, batches_per_step: int) -> float:
    """Get the factor on the paper's base learning rates.

    Args:
        batch_size: The batch size per device, or `None` for the paper's.
        batches_per_step: Processes times gradient accumulation steps.

    Returns:
        The total batch size divided by 256.
    """
    return (batch_size or _PAPER_BATCH_SIZE) * batches_per_step / 256


def _get_paper_values(options: TrainingOptions, inputs: RecipeInputs) -> RecipeValues:
    """The protocol of Hua et al. (2024). A dataset that they did not use takes CIFAR-10's values."""
    candidates = (inputs.preset, *(each for each in PRESETS.values() if each.hub and each.hub == inputs.hub_id))
    preset = next((each for each in candidates if each and each.epochs), PRESETS["cifar10"])
    assert preset.epochs
    batch_size = options.per_device_train_batch_size
    scale = get_paper_rate_scale(batch_size, options.gradient_accumulation_steps * inputs.world_size)
    rates = preset.ranli | ({} if inputs.head_init == "ranli" else preset.roli)
    rate, decay = rates["full" if inputs.method == "partial" else inputs.method]
    probe_rate, probe_decay = rates["linear"]
    is_linear = inputs.method == "linear"
    return {
        "per_device_train_batch_size": batch_size or _PAPER_BATCH_SIZE,
        "num_train_epochs": preset.epochs,
        "learning_rate": rate * scale,
        "weight_decay": decay,
        "warmup_steps": _PAPER_WARMUP_EPOCHS / preset.epochs,
        "max_grad_norm": 0.0,
        **({"optim": "sgd", "optim_args": "momentum=0.9"} if is_linear else {}),
        "attack_steps": 7,
        "eps_ramp": 0.0,
        "eps_factor": 1.0,
        "average_weights": False,
        "embedding_weight": 0.0,
        "augment": "crop_flip",
        "cutmix_probability": 0.0,
        # `None` means as many steps as stage 2. The linear method is itself the probe, so it runs once.
        "probe_steps": 0 if is_linear and inputs.head_init == "roli" else None,
        "probe_learning_rate": probe_rate * scale,
        "probe_weight_decay": probe_decay,
        "max_validation_samples": None,
    }


def choose_input_size(model: PreTrainedModel, native_side: int, device: torch.device, attack_size: Size) -> int:
    """Choose the backbone's input size. Below the attacked size, a step is cheaper and fine detail is not learned.

    Args:
        model: The backbone.
        native_side: Its processor's input size.
        device: The training device.
        attack_size: The size of the images that are attacked.

    Returns:
        The side of the input in pixels. It downsamples only if whole patches tile the attacked image, since only then
        can an export fold the downsampling into the patch embedding.
    """
    patch_size, is_cpu = get_patch_size(model), device.type == "cpu"
    if not get_family(model).has_patch_embedding or native_side <= _INPUT_SIDE:
        return native_side
    if max(attack_size) <= _SMALL_INPUT_SIDE:
        return patch_size * math.ceil(_SMALL_INPUT_SIDE / patch_size) if is_cpu else native_side
    counts = range(_COARSE_GRID_SIDE, min(_INPUT_SIDE, attack_size[0]) // patch_size + 1)
    sides = [patch_size * count for count in counts if attack_size[0] % count == 0]
    if is_cpu and (patch_size <= _SMALL_PATCH_SIZE or model.num_parameters() > _LARGE_BACKBONE_PARAMETER_COUNT):
        sides = [side for side in sides if side <= _SMALL_INPUT_SIDE] or sides
    return sides[-1] if sides and attack_size[0] == attack_size[1] else native_side


def is_coarse_grid(model: PreTrainedModel, input_size: Size) -> bool:
    """Return whether `model` divides an input of `input_size` into at most 4 x 4 patches."""
    return get_family(model).has_patch_embedding and max(input_size) <= _COARSE_GRID_SIDE * get_patch_size(model)


def _get_auto_learning_rate(method: str, model: PreTrainedModel) -> float:
    """Muon's update has a fixed norm, so the rate follows the weights' scale. Some ResNets' is four times ViT's."""
    rate = _AUTO_RATES[method]
    if method not in ("lora", "partial", "full"):
        return rate
    if is_random_init(model.config.name_or_path):
        return _RANDOM_INIT_RATE
    if has_fixed_head(model):
        # No head can follow the features as they drift.
        rate *= _FIXED_HEAD_RATE_FACTOR
    head = list_head_names(model)
    adapter_prefix = getattr(model.base_model, "prefix", "lora_")
    own = [p for name, p in model.named_parameters() if adapter_prefix not in name and name not in head]
    matrices = [parameter for parameter in own if parameter.ndim > 1 and parameter.numel() > 1]
    std = median(matrix.detach().flatten()[:4096].float().std().item() for matrix in matrices)
    return rate * math.pow(2, min(max(round(math.log2(std / _REFERENCE_WEIGHT_STD)), -2), 2) if std > 0 else 0)


def _choose_epoch_count(inputs: RecipeInputs) -> int:
    """Aim at a number of training images."""

    def count_epochs(image_total: int, minimum: int, maximum: int) -> int:
        return min(max(round(image_total / inputs.image_count), minimum), maximum)

    if not inputs.is_downsampled:
        # The teacher's pass over the images costs about as much as the 10,000 fewer.
        return count_epochs(170_000 if inputs.has_larger_teacher else 180_000, 5, 20)
    if inputs.is_on_cpu and inputs.has_coarse_grid:
        return count_epochs(20_000, 5, 60)
    if inputs.is_on_cpu:
        return count_epochs(14_000 if inputs.has_unlabelled else 7000, 5, 60)
    return count_epochs(180_000, 5, count_epochs(28_000, 20, 60))


def _is_small_linf_ball(options: TrainingOptions) -> bool:
    threat = ThreatModel.parse(options.norm or "linf", options.eps)
    return isinstance(threat, ThreatModel) and threat.norm == "linf" and threat.eps <= _MAX_RAISED_EPS


def _get_auto_values(options: TrainingOptions, inputs: RecipeInputs) -> RecipeValues:
    """A short probe at the backbone's max tolerated eps, an eps warmup from there, and a short attack."""
    image_count = inputs.image_count
    batch_size = options.per_device_train_batch_size or (64 if image_count >= 5000 else 32)
    total_batch_size = batch_size * options.gradient_accumulation_steps * inputs.world_size
    probe_steps = math.ceil(min(image_count, 4096) / total_batch_size)
    epochs = options.num_train_epochs or (inputs.preset and inputs.preset.epochs) or _choose_epoch_count(inputs)
    steps = options.max_steps if options.max_steps > 0 else epochs * math.ceil(image_count / total_batch_size)
    # A long run can overfit, and can spend more of its steps at the full eps.
    is_long = steps >= (_LONG_DOWNSAMPLED_RUN_STEPS if inputs.is_downsampled else _LONG_RUN_STEPS)
    is_prone = get_family(inputs.model).prone_to_catastrophic_overfitting
    is_pretrained = not is_random_init(inputs.model.config.name_or_path)
    # On small images, a larger teacher adds clean accuracy, and a larger training eps trades some for robustness.
    # Both were measured only with a long run's eps warmup, weight decay and averaging.
    distills_small_images = is_long and is_pretrained and inputs.has_larger_teacher and not inputs.is_downsampled
    has_informative_teacher = is_pretrained and (inputs.is_downsampled or inputs.has_unlabelled)
    distills = distills_small_images or has_informative_teacher or inputs.has_trained_head
    raises_eps = distills_small_images and inputs.method != "linear" and _is_small_linf_ball(options)
    # CutMix costs clean accuracy unless there are unlabelled images. A custom loss may not accept soft labels.
    uses_cutmix = inputs.is_downsampled and inputs.has_unlabelled and not inputs.has_custom_loss
    # StdLI starts from a random head, where RoLI starts from a fitted one.
    probes_random_head = inputs.head_init == "stdli"
    return {
        "per_device_train_batch_size": batch_size,
        "num_train_epochs": epochs,
        "learning_rate": _get_auto_learning_rate(inputs.method, inputs.model),
        # LoRA decays towards the backbone. Full weights, and the scales of DoRA and IA3, would decay towards zero.
        "weight_decay": 0.5 if is_long and get_method_name(inputs.model) == "lora" else 1e-2,
        "average_weights": is_long,
        "embedding_weight": 4.0 if distills else 0.0,
        "optim": MUON,
        "lr_scheduler_type": "linear",
        "warmup_steps": 0.1,
        "max_grad_norm": 1.0,
        # With Muon, single-step attacks (including N-FGSM) soon cause catastrophic overfitting.
        "attack_steps": 7 if is_prone and image_count < _SMALL_DATASET_SIZE else 2,
        "eps_ramp": (0.3 if inputs.is_downsampled else 0.5) if is_long else 0.75,
        "eps_factor": 1.25 if raises_eps else 1.0,
        # Nothing is mirrored, since a mirrored digit or letter is another class.
        "augment": "photo" if inputs.is_downsampled else "crop",
        "cutmix_probability": 0.5 if uses_cutmix else 0.0,
        "probe_steps": probe_steps * (4 if probes_random_head else 1),
        "probe_learning_rate": 1e-2 if probes_random_head else 5e-3,
        "probe_weight_decay": 0.0,
        "max_validation_samples": 512,
    }


@dataclass(frozen=True)
class Recipe:
    """Default option values, and the behaviors that go with them.

    Attributes:
        name: The value of `--recipe`.
        get_values: Gives the option values by field name.
        probe_optimizer: The optimizer class of stage 1.
        is_adaptive: Whether the departures from the paper's protocol apply: LoRA on every linear layer, N-FGSM as the
            single-step attack, a probe at the max tolerated eps, recovery from a collapse, and the later of two
            checkpoints that tie.
    """

    name: str
    get_values: Callable[[TrainingOptions, RecipeInputs], RecipeValues]
    probe_optimizer: Callable[..., Optimizer]
    is_adaptive: bool


RECIPES = {
    "auto": Recipe("auto", _get_auto_values, AdamW, is_adaptive=True),
    "paper": Recipe("paper", _get_paper_values, partial(SGD, momentum=0.9), is_adaptive=False),
}
