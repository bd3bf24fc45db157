"""An adversarial training step written with transformers, peft and torchattacks."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torchattacks
from torch import Tensor, nn
from torch.nn import functional as F

from hf_roli.data.preprocessing import Size
from hf_roli.utils.devices import get_native_half_precision


class BaselineVariant(NamedTuple):
    """How the baseline runs.

    Attributes:
        autocast: In the device's native 16-bit type, if it has one.
        compiled: Through `torch.compile`.
        tuned: With channels-last weights, and with CUDA graphs on a GPU or unfused attention on a CPU.
    """

    autocast: bool = False
    compiled: bool = False
    tuned: bool = False


BASELINE_VARIANTS: Mapping[str, BaselineVariant] = {
    "fp32": BaselineVariant(),
    "autocast": BaselineVariant(autocast=True),
    "compiled": BaselineVariant(autocast=True, compiled=True),
    "tuned": BaselineVariant(autocast=True, compiled=True, tuned=True),
}


class _PixelModel(nn.Module):
    def __init__(self, model: nn.Module, input_size: Size, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.model, self.input_size, self.dtype = model, input_size, dtype

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.input_size:
            antialias = images.shape[2] > self.input_size[0]
            images = F.interpolate(images, self.input_size, mode="bilinear", antialias=antialias)
        with torch.autocast(images.device.type, self.dtype, enabled=self.dtype is not None):
            logits: Tensor = self.model(pixel_values=(images - 0.5) / 0.5).logits
        return logits.float()


class BaselineStep:
    """PGD and an AdamW update. It loads, augments and averages nothing, which favors it over hf_roli's step.

    Args:
        model: A transformers or peft classifier on `device`.
        input_size: The height and width to which images are resized for it.
        attack_steps: The iterations of PGD.
        variant: How it runs.
        device: The device of `model`.
    """

    def __init__(
        self, model: nn.Module, input_size: Size, attack_steps: int, variant: BaselineVariant, device: torch.device
    ) -> None:
        dtype = get_native_half_precision(device) if variant.autocast else None
        self._model = _PixelModel(model, input_size, dtype)
        if variant.tuned:
            _tune_model(model, device)
        if variant.compiled:
            self._model.compile(mode="reduce-overhead" if variant.tuned and device.type == "cuda" else None)
        self._trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(self._trainable, lr=1e-5, fused=True)
        self._scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
        self._attack = torchattacks.PGD(self._model, eps=8 / 255, alpha=2 / 255, steps=attack_steps)

    def attack(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return adversarial examples for `images`, `(batch, 3, height, width)` in `[0, 1]`, and their `labels`."""
        torch.compiler.cudagraph_mark_step_begin()
        # When compiled, every attack step would otherwise compute weight gradients too.
        for parameter in self._trainable:
            parameter.requires_grad_(False)
        adversarial: Tensor = self._attack(images, labels)
        for parameter in self._trainable:
            parameter.requires_grad_(True)
        return adversarial

    def update(self, images: Tensor, labels: Tensor) -> None:
        """Take one optimizer step on the cross-entropy of `images` and `labels`."""
        torch.autograd.backward(self._scaler.scale(F.cross_entropy(self._model.train()(images), labels)))
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()


def _tune_model(model: nn.Module, device: torch.device) -> None:
    model.to(memory_format=torch.channels_last)
    for module in model.modules() if device.type == "cpu" else ():
        if vars(module).get("fused_attn"):
            vars(module)["fused_attn"] = False
        if getattr(config := vars(module).get("config"), "_attn_implementation", None) == "sdpa" and config:
            config._attn_implementation = "eager"
