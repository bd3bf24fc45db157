"""One backbone with the heads of its pretext tasks."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel

from hf_roli.data.preprocessing import PixelSpec
from hf_roli.modeling.encoders import Encoder
from hf_roli.trainer.pretext.diversity import compute_diversity
from hf_roli.trainer.pretext.tasks.base import PretextBatch, PretextTask


class TaskClassifier(nn.Module):
    """Maps pixels through `encoder` to the logits of one `task`, with the batch's `head_input` bound."""

    def __init__(self, encoder: nn.Module, task: PretextTask, head_input: Tensor | None) -> None:
        super().__init__()
        self.encoder, self.task, self.head_input = encoder, task, head_input

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.task(self.encoder(images), self.head_input)
        return logits.float()


class PretextModel(nn.Module):
    """The module that pretraining trains. Its attribute names are checkpoint keys.

    Args:
        backbone: A transformers image classifier, or a peft model around one.
        spec: The preprocessing.
        task_classes: One task, or those of the ensemble.

    Attributes:
        pairs: Each task with its encoder.
    """

    def __init__(self, backbone: PreTrainedModel, spec: PixelSpec, task_classes: Sequence[type[PretextTask]]) -> None:
        super().__init__()
        self.backbone = backbone
        encoder = Encoder(backbone, spec)
        tasks = [task_class(encoder, spec) for task_class in task_classes]
        self.pairs = [(task, task.build_encoder(encoder, spec)) for task in tasks]
        self.tasks, self.encoders = nn.ModuleList(tasks), nn.ModuleList(each for _, each in self.pairs)

    def gradient_checkpointing_enable(self, **options: object) -> None:
        """Pass `options` to the method of the same name of every encoder's model."""
        models: list[PreTrainedModel] = [each.wrapped.model for each in self.modules() if isinstance(each, Encoder)]
        for model in models:
            model.gradient_checkpointing_enable(**options)

    def compute_losses(self, batches: Sequence[PretextBatch], images: Sequence[Tensor], weight: float) -> Tensor:
        """Compute the tasks' mean loss plus the weighted diversity term.

        Args:
            batches: Each task's targets.
            images: Each task's input pixels.
            weight: The weight of the diversity term.

        Returns:
            Shape `(batch,)`.
        """
        # A fused attention kernel has no second derivative.
        with sdpa_kernel(SDPBackend.MATH) if weight else nullcontext():
            losses = [
                task.compute_losses(TaskClassifier(encoder, task, batch.head_input)(pixels), batch.labels)
                for (task, encoder), batch, pixels in zip(self.pairs, batches, images, strict=True)
            ]
            return torch.stack(losses).mean(dim=0) + (weight * compute_diversity(losses, images) if weight else 0)

    def forward(
        self, batches: Sequence[PretextBatch], adversarial: Sequence[Tensor] | None, weight: float = 0.0
    ) -> Tensor:
        """Compute the training loss. `adversarial` is `None` in clean pretraining."""
        clean = [batch.images for batch in batches]
        if adversarial is None or not self.pairs[0][0].trains_on_clean:
            return self.compute_losses(batches, adversarial or clean, 0.0).mean()
        if weight:
            # Doubled, so that the term keeps its weight after the mean of the two halves.
            losses = self.compute_losses(batches, [each.detach().requires_grad_() for each in adversarial], 2 * weight)
            return (losses.mean() + self.compute_losses(batches, clean, 0.0).mean()) / 2
        doubled = [PretextBatch._make(None if part is None else torch.cat([part, part]) for part in b) for b in batches]
        return self.compute_losses(
            doubled, [torch.cat(pair) for pair in zip(adversarial, clean, strict=True)], 0.0
        ).mean()


class EnsembleAttackLoss(nn.Module):
    """Maps the concatenated images of all `batches` to the per-image loss that the ensemble's attack maximizes."""

    def __init__(self, model: PretextModel, batches: Sequence[PretextBatch], weight: float) -> None:
        super().__init__()
        self.model, self.batches, self.weight = model, batches, weight

    def forward(self, images: Tensor) -> Tensor:
        count = len(self.batches)
        # A perturbation changes only its own task's loss, so in the sum each ascends that loss plus the term.
        return count * self.model.compute_losses(self.batches, images.chunk(count), self.weight / count)
