"""Training batches: uint8 until they are on the device, and never copied to it if the whole dataset fits there."""

import os
import sys

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset

from hf_roli.acceleration.fallbacks import log_fallback
from hf_roli.trainer.config import TrainingConfig
from hf_roli.trainer.data import Inputs, TrainingData
from hf_roli.utils.logging import create_progress_bar

UNLABELLED = -1
_DEVICE_MEMORY_FRACTION = 0.2
_DECODE_BATCH_SIZE = 256


class TrainingBatches(Dataset[Inputs]):
    """Maps the indices of a batch of labelled images to collated `indices`, `labels` and, unless resident, `images`.

    Indices from `len(data.train)` on are unlabelled images, whose label is `UNLABELLED`.

    Args:
        data: The images.
        config: The run's config.
    """

    def __init__(self, data: TrainingData, config: TrainingConfig) -> None:
        self._data, self._seed, self._is_uncropped = data, config.seed, config.augment != "none"
        self._labels = torch.tensor([*data.train.labels, *[UNLABELLED] * len(data.unlabelled or ())])
        self._is_deterministic = all(images.is_deterministic for images in data.training_sets)
        self.is_resident = False

    def __len__(self) -> int:
        return len(self._data.train)

    def __getitem__(self, index: int) -> Inputs:
        return self.__getitems__([index])

    def __getitems__(self, indices: list[int]) -> Inputs:
        if unlabelled := self._data.unlabelled:
            # Seeded by the shuffled batch, so that workers and a resumed run draw the same images.
            draws = np.random.default_rng([self._seed, *indices]).integers(
                len(unlabelled), size=self._data.count_unlabelled(len(indices))
            )
            indices = [*indices, *(draws + len(self)).tolist()]
        inputs = {"indices": torch.tensor(indices), "labels": self._labels[indices]}
        return inputs if self.is_resident else inputs | self._load_images(indices)

    def _load_images(self, indices: list[int]) -> Inputs:
        """Load `images`, and `soft_targets` if the labels are soft. The labelled `indices` come first."""
        parts = [i for i in indices if i < len(self)], [i - len(self) for i in indices if i >= len(self)]
        images, inputs, spec = list[Tensor](), Inputs(), self._data.spec
        for source, part in zip(self._data.training_sets, parts, strict=False):
            if self._is_deterministic:
                images += source.load_uint8_batch(part, spec, uncropped=self._is_uncropped)
            elif part:
                pixels, targets = source.load_training_batch(part, spec, uncropped=self._is_uncropped)
                images += pixels
                # The teacher fills the rows of the unlabelled images.
                inputs |= {} if targets is None else {"soft_targets": F.pad(targets, (0, 0, 0, len(parts[1])))}
        return inputs | {"images": torch.stack(images)}

    def move_to_device(self, config: TrainingConfig) -> Tensor | None:
        """Decode all images onto a CUDA device, if they take at most a fifth of its memory.

        Args:
            config: The run's config.

        Returns:
            The uint8 images by index, which batches then leave out; or `None`.
        """
        device, count = config.device, len(self._labels)
        if device.type != "cuda" or not self._is_deterministic:
            return None
        shape = self._load_images([0])["images"].shape[1:]
        if count * shape.numel() > _DEVICE_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory:
            log_fallback("The training images do not fit on the device, so they are loaded for each batch.")
            return None
        images = torch.empty(count, *shape, dtype=torch.uint8, device=device)
        with create_progress_bar("Decoding", count, disable=config.disable_tqdm, leave=False) as bar:
            for indices in torch.arange(count).split(_DECODE_BATCH_SIZE):
                images[indices[0] : indices[-1] + 1] = self._load_images(indices.tolist())["images"]
                bar.update(len(indices))
        self.is_resident = True
        return images


def keep_batch(inputs: Inputs) -> Inputs:
    """Collate nothing: `TrainingBatches` returns collated `inputs`."""
    return inputs


def get_worker_arguments(config: TrainingConfig) -> dict[str, object]:
    """Get the `TrainingArguments` of workers that prefetch for the GPU of `config`. Forked ones need no main guard."""
    if config.device.type != "cuda" or sys.platform != "linux":
        return {}
    return {
        "dataloader_num_workers": min(len(os.sched_getaffinity(0)) // 2, 8) or 1,
        "dataloader_multiprocessing_context": "fork",
    }
