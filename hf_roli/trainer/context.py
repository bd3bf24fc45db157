"""`TrainingContext`: the collaborators of one run."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from hf_roli.attacks.gradient import run_attack
from hf_roli.data.transforms import augment_batch
from hf_roli.trainer.adversary import Adversary
from hf_roli.trainer.config import TrainingConfig
from hf_roli.trainer.data import TrainingBatch, TrainingData
from hf_roli.trainer.executors import ModelExecutors
from hf_roli.trainer.loading import UNLABELLED
from hf_roli.trainer.teacher import Teacher
from hf_roli.utils.devices import fork_seeded_rng


@dataclass(frozen=True)
class TrainingContext:
    """What the step, stage 1 and the callbacks use in place of a reference to the trainer.

    Attributes:
        model: The module that `Trainer` trains.
        executors_by_module: The executors of each attacked module. The first module is the main one.
        resident_images: All training images as uint8, if they are kept on the device.
        teacher: The targets of distillation, if the run has any.
    """

    config: TrainingConfig
    model: nn.Module
    data: TrainingData
    adversary: Adversary
    executors_by_module: Mapping[nn.Module, ModelExecutors]
    accelerator: Accelerator
    resident_images: Tensor | None = None
    teacher: Teacher | None = None

    @property
    def executors(self) -> ModelExecutors:
        """The executors of the main attacked module."""
        return next(iter(self.executors_by_module.values()))

    def fork_rng(self, offset: int = 0) -> AbstractContextManager[None]:
        """Run a block on a random stream seeded with the run's seed plus `offset`."""
        return fork_seeded_rng(self.config.seed + offset, self.config.device)

    def prepare_batch(self, inputs: Mapping[str, Tensor]) -> TrainingBatch:
        """Turn the data loader's output into an augmented batch.

        Args:
            inputs: `labels`, with `images` (uint8 or `[0, 1]`), the processor's `pixel_values`, or only `indices`.

        Returns:
            The batch.
        """
        labels, indices, soft_targets = inputs["labels"], inputs.get("indices"), inputs.get("soft_targets")
        if "pixel_values" in inputs:
            images = self.data.spec.from_model_input(inputs["pixel_values"])
        else:
            images = (
                inputs["images"]
                if "images" in inputs or self.resident_images is None
                else self.resident_images[indices]
            )
            images = augment_batch(images, self.data.spec.attack_size, self.config.augment)
        if self.teacher and self.data.unlabelled and indices is not None:
            probabilities, is_unlabelled = self.teacher.predict(indices), labels == UNLABELLED
            one_hot = labels[:, None] == torch.arange(probabilities.shape[1], device=labels.device)
            known = one_hot if soft_targets is None else soft_targets
            soft_targets = torch.where(is_unlabelled[:, None], probabilities, known)
        labels, has_soft_labels = labels if soft_targets is None else soft_targets.argmax(1), "soft_targets" in inputs
        # A mixed image is not the one that the teacher embedded under its index.
        teacher = None if has_soft_labels else self.teacher
        embeddings = teacher.get_directions(indices) if teacher and indices is not None else None
        return TrainingBatch(images, labels, embeddings, soft_targets, has_soft_labels)

    def add_noise(self, images: Tensor) -> Tensor:
        """Add the Gaussian noise of a smoothing run to `images`, without clamping. Other runs add none."""
        return images + self.config.sigma * torch.randn_like(images) if self.config.sigma else images

    def generate_adversarial_examples(self, batch: TrainingBatch, *, maximize_divergence: bool = False) -> Tensor:
        """Run the training attack on the surrogate model.

        Args:
            batch: The clean batch.
            maximize_divergence: Whether to move away from the clean prediction instead of the label, as TRADES does.

        Returns:
            Adversarial `[0, 1]` pixels with the shape of `batch.images`.
        """
        attack = self.adversary.build_attack(maximize_divergence=maximize_divergence)
        if attack is None:
            return batch.images
        # torchattacks' own interface is class ids.
        targets = batch.labels if self.adversary.custom_attack else batch.given_targets
        return run_attack(self.executors.get_surrogate(), attack, batch.images, targets)
