"""Calibration on the reference model: which work the surrogate may skip, and how strong its gradient must be."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from hf_roli.acceleration.folding import ModuleReference, is_foldable

# A class token, and DeiT's distillation token.
_MAX_HEAD_TOKENS = 2
# Small enough for a non-robust model to stay nearly linear.
_STEP_SIZE = 0.25 / 255
# Relative. Rounding stays well below it.
_MAX_LOGIT_ERROR = 0.25


@dataclass(frozen=True)
class ChannelStatistics:
    """What stops an outlier channel of a layer's input from taking the whole int8 range.

    Attributes:
        mean: Each channel's mean.
        smoothing: Each channel's SmoothQuant scale (Xiao et al., 2023), with alpha = 0.5: half of the imbalance between
            channels moves into the weights.
        is_normalized: Whether the input is the output of a LayerNorm.
    """

    mean: Tensor
    smoothing: Tensor
    is_normalized: bool


def _count_consumers(output: Tensor) -> Counter[Node | None]:
    """Count, for each node of the autograd graph, the operations that read its result."""
    counts: Counter[Node | None] = Counter()
    pending = [output.grad_fn]
    while pending:
        node = pending.pop()
        for producer, _ in node.next_functions if node else ():
            counts[producer] += 1
            if counts[producer] == 1:
                pending.append(producer)
    return counts


class CalibrationStatistics:
    """Statistics from one hooked forward and backward pass of the reference model.

    Args:
        model: The reference model, from `[0, 1]` pixels to logits.
        modules: The modules of `model` to record.
        images: Calibration images, `(batch, 3, height, width)`.

    Attributes:
        batch_norms: For a convolution, the BatchNorm that alone consumes its output.
        token_counts: For a linear layer, the number of leading tokens that the logits depend on, if not all.
        channel_statistics: For a linear layer, the statistics of its input.
        pooled_layers: The linear layers with one row per image, such as the head.
        max_gradient: The largest gradient element at any layer's output, for a logit gradient of 1.
        activation_count: Output elements of all convolutions and linear layers, per image.
    """

    def __init__(self, model: Callable[[Tensor], Tensor], modules: Sequence[ModuleReference], images: Tensor) -> None:
        self._model, self._images = model, images
        self.batch_norms: dict[ModuleReference, ModuleReference] = {}
        self.token_counts: dict[ModuleReference, int] = {}
        self.channel_statistics: dict[ModuleReference, ChannelStatistics] = {}
        self.pooled_layers: set[ModuleReference] = set()
        self.activation_count = self.max_gradient = 0.0
        self._call_counts: Counter[ModuleReference | None] = Counter()
        self._convolutions: dict[Node | None, ModuleReference] = {}
        self._last_layer_norm: Tensor | None = None

        with ExitStack() as hooks:
            for reference in modules:
                hooks.enter_context(reference.module.register_forward_hook(partial(self._record_output, reference)))
            direction = self._compute_reference_direction()
        self._reference_gain = self._measure_margin_gain(direction)
        self._last_layer_norm = None
        # A layer that runs twice may be used in two ways.
        repeated = {reference for reference, count in self._call_counts.items() if count > 1}
        self.token_counts = {each: count for each, count in self.token_counts.items() if each not in repeated}
        self.batch_norms = {each: norm for each, norm in self.batch_norms.items() if not repeated & {each, norm}}

    def update_reference_gain(self) -> None:
        """Measure the reference gradient's margin gain at the model's current weights."""
        self._reference_gain = self._measure_margin_gain(self._compute_reference_direction())

    def _compute_margin(self, logits: Tensor) -> Tensor:
        """Sum the runner-up logit minus the top logit. Unlike cross-entropy, its gradient does not saturate."""
        return logits.gather(1, self._top_classes).diff(dim=1).sum()

    @torch.enable_grad()
    def _compute_reference_direction(self) -> Tensor:
        images = self._images.clone().requires_grad_()
        logits = self._model(images)
        self._logits, self._top_classes = logits.detach(), logits.topk(2).indices
        # In a pre-activation ResNet, the shortcut also reads the convolution's output.
        consumer_counts = _count_consumers(logits) if self._convolutions else Counter()
        while self._convolutions:
            node, convolution = self._convolutions.popitem()
            if consumer_counts[node] != 1:
                self.batch_norms.pop(convolution, None)
        self._clean_margin = self._compute_margin(logits).item()
        return torch.autograd.grad(self._compute_margin(logits), images)[0].sign()

    @torch.no_grad()
    def _measure_margin_gain(self, direction: Tensor) -> float:
        return self._compute_margin(self._model(self._images + _STEP_SIZE * direction)).item() - self._clean_margin

    @torch.enable_grad()
    def measure_gain_ratio(self, surrogate: Callable[[Tensor], Tensor]) -> float:
        """Compare one signed-gradient step of `surrogate` with one of the reference model.

        Cosine similarity would mislead: rounding changes a non-robust model's gradient mostly in directions that do
        not change the margin.

        Args:
            surrogate: From `[0, 1]` pixels to logits.

        Returns:
            The reference model's margin gain from the surrogate's step, as a fraction of that from its own step.
            It is 0 if the gradient is not finite, or the logits are not those of the reference model.
        """
        images = self._images.clone().requires_grad_()
        logits = surrogate(images)
        (gradient,) = torch.autograd.grad(self._compute_margin(logits), images)
        is_valid = (
            logits - self._logits
        ).norm() <= _MAX_LOGIT_ERROR * self._logits.norm() and gradient.isfinite().all()
        if not is_valid or not self._reference_gain > 0:
            return 0.0
        return self._measure_margin_gain(gradient.sign()) / self._reference_gain

    def _record_output(self, reference: ModuleReference, _: nn.Module, args: Sequence[Tensor], output: Tensor) -> None:
        layer = reference.layer
        self._call_counts[reference] += 1
        if type(layer) in (nn.Conv2d, nn.Linear):
            self.activation_count += output.numel() / len(self._images)
            if output.shape[:-1] == (len(self._images),):
                self.pooled_layers.add(reference)
            if output.requires_grad:
                output.register_hook(partial(self._record_gradient, reference))
        if type(layer) is nn.Conv2d and is_foldable(layer) and output.grad_fn:
            self._convolutions[output.grad_fn] = reference
        elif type(layer) is nn.BatchNorm2d and layer.track_running_stats and args:
            if convolution := self._convolutions.get(args[0].grad_fn):
                self.batch_norms[convolution] = reference
        elif isinstance(layer, nn.LayerNorm):
            self._last_layer_norm = output
        elif type(layer) is nn.Linear and args:
            rows = args[0].detach().reshape(-1, layer.in_features)
            mean = rows.mean(dim=0)
            std = (rows - mean).square_().mean(dim=0).sqrt()
            smoothing = std.clamp(min=0.1 * std.mean() + 1e-12).rsqrt()
            self.channel_statistics[reference] = ChannelStatistics(mean, smoothing, self._last_layer_norm is args[0])

    def _record_gradient(self, reference: ModuleReference, gradient: Tensor) -> None:
        magnitude = gradient.abs().amax(dim=-1)
        self.max_gradient = max(self.max_gradient, magnitude.max().item())
        if gradient.ndim == 3 and len(gradient) == len(self._images):
            is_used = magnitude.ne(0)
            count = int(is_used[0].sum())
            if 0 < count <= _MAX_HEAD_TOKENS and is_used[:, :count].all() and not is_used[:, count:].any():
                self.token_counts[reference] = count
