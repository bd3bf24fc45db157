"""The baseline of Chen et al. (2020): no pretraining, and a pretext loss added to supervised training."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_model, save_model
from torch import nn
from torch.optim import Optimizer
from transformers import TrainerCallback

from hf_roli.attacks.gradient import run_attack
from hf_roli.modeling.encoders import Encoder
from hf_roli.trainer.adversarial import AdversarialTrainer
from hf_roli.trainer.base import LossOutput
from hf_roli.trainer.data import Inputs
from hf_roli.trainer.executors import ComputeEstimate
from hf_roli.trainer.pretext.model import TaskClassifier
from hf_roli.trainer.pretext.tasks import TASKS
from hf_roli.utils.devices import fork_seeded_rng
from hf_roli.utils.errors import check_choice

JOINT_TASKS = ("rotation", "jigsaw")
_HEAD_FILE = "pretext_head.safetensors"


class JointTrainer(AdversarialTrainer):
    """An `AdversarialTrainer` that adds a pretext task's loss, on that task's own adversarial examples.

    The task's head stays outside the model, so the result is saved like any other run.

    Args:
        *args: The arguments of `AdversarialTrainer`.
        pretext: `rotation` or `jigsaw`.
        pretext_weight: The weight of the task's loss.
        **kwargs: The keyword arguments of `AdversarialTrainer`.
    """

    def __init__(self, *args: Any, pretext: str, pretext_weight: float = 0.5, **kwargs: Any) -> None:
        check_choice("pretext", pretext, JOINT_TASKS)
        super().__init__(*args, **kwargs)
        self._encoder, self._weight = Encoder(self.model, self.data.spec), pretext_weight
        with fork_seeded_rng(self.config.seed, torch.device("cpu")):
            self.task = TASKS[pretext][0](self._encoder, self.data.spec).to(self.config.device)
        for parameter in self.task.parameters():
            parameter.register_hook(lambda gradient: self.accelerator.reduce(gradient, "mean"))
        self.add_callback(_ZeroGradientsCallback(self.task))

    def compute_loss(self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, **_: object) -> LossOutput:
        """Add the weighted pretext loss to that of `AdversarialTrainer.compute_loss`."""
        context = self.context
        images, labels, head_input = self.task.build_batch(context.prepare_batch(inputs).images, inputs["labels"])
        if self.config.objective.is_adversarial and (attack := self.adversary.build_attack()):
            surrogate = context.executors_by_module[self._encoder].get_surrogate()
            images = run_attack(TaskClassifier(surrogate, self.task, head_input), attack, images, labels)
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True)
        with self.accelerator.autocast(), context.executors.activate_training():
            logits = TaskClassifier(self._encoder, self.task, head_input)(images)
            loss = loss + self._weight * self.task.compute_losses(logits, labels).mean()
        return (loss, outputs) if return_outputs else loss

    def create_optimizer(self, *args: object, **kwargs: object) -> Optimizer:
        """Add the task's head to the optimizer."""
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new:
            optimizer.add_param_group({"params": list(self.task.parameters()), "weight_decay": 0.0, "muon": False})
        return optimizer

    def _get_attacked_modules(self) -> Iterable[nn.Module]:
        return [self.classifier, self._encoder]

    def _estimate_compute(self) -> ComputeEstimate:
        return super()._estimate_compute().scale(2, 2)

    def _prepare_execution(self, estimate: ComputeEstimate) -> None:
        super()._prepare_execution(estimate)
        self.context.executors_by_module[self._encoder].compile_for(estimate.scale(0.5, 0))

    def _get_training_settings(self) -> dict[str, object]:
        return {**super()._get_training_settings(), "pretext": self.task.name, "pretext_weight": self._weight}

    def _write_model(self, directory: Path, *, is_checkpoint: bool) -> None:
        super()._write_model(directory, is_checkpoint=is_checkpoint)
        if is_checkpoint:
            save_model(self.task, str(directory / _HEAD_FILE))

    def _read_model(self, checkpoint: Path) -> None:
        super()._read_model(checkpoint)
        load_model(self.task, checkpoint / _HEAD_FILE)


class _ZeroGradientsCallback(TrainerCallback):
    """`Trainer` clears only the model's gradients."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def on_optimizer_step(self, *args: object, **kwargs: object) -> None:
        self._module.zero_grad()
