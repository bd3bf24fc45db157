"""A small fixed sample of images, on which a run measures its model between steps."""

import torch
from torch import Tensor

from hf_roli.attacks.gradient import AttackFactory, run_attack
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.splits import sample_balanced
from hf_roli.trainer.context import TrainingContext
from hf_roli.utils.modes import freeze_model


class SampleSet:
    """A class-balanced sample. Every process gets the same results, and keeps its random state.

    Args:
        context: The run.
        source: The images to sample from.
        count: The sample size.
    """

    def __init__(self, context: TrainingContext, source: ImageDataset, count: int) -> None:
        self._context, indices = context, sample_balanced(source.labels, count)
        with context.fork_rng():
            self.images = torch.stack(source.load_batch(indices, context.data.spec)).to(context.config.device)
        self.labels = torch.tensor([source.labels[index] for index in indices], device=context.config.device)

    def predict(self, attack: AttackFactory | None = None, mask: Tensor | None = None) -> Tensor:
        """Classify the images.

        Args:
            attack: An attack to apply first.
            mask: Which images to classify, of shape `(count,)`. Default: all.

        Returns:
            The predicted class of each image, or -1 where `mask` is false.
        """
        context, config = self._context, self._context.config
        model, surrogate = context.executors.reference, context.executors.get_surrogate()
        indices = torch.arange(len(self.labels), device=config.device)
        indices = (indices if mask is None else indices[mask])[config.process_index :: config.world_size]
        # Offset by one, so that the sum over processes leaves -1 for the skipped images.
        predictions = torch.zeros_like(self.labels)
        with freeze_model(model), context.fork_rng(), torch.no_grad():
            for batch in indices.split(config.train_batch_size) if len(indices) else ():
                images, labels = context.add_noise(self.images[batch]), self.labels[batch]
                predictions[batch] = 1 + model(
                    run_attack(surrogate, attack, images, labels) if attack else images
                ).argmax(1)
        return torch.as_tensor(context.accelerator.reduce(predictions, "sum")) - 1

    def find_correct(self, attack: AttackFactory | None = None, mask: Tensor | None = None) -> Tensor:
        """Get the mask of correctly classified images. The arguments are those of `predict`."""
        return self.predict(attack, mask) == self.labels
