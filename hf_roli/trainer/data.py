"""The images of a run, and one batch of them."""

import math
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from hf_roli.data.dataset import ImageDataset
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.modeling.provenance import Splits
from hf_roli.utils.files import compute_digest

# A collated batch from the data loader.
Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class TrainingBatch:
    """One batch on the training device.

    Attributes:
        images: Augmented `[0, 1]` pixels of shape `(batch, channels, height, width)`.
        labels: Class ids of shape `(batch,)`.
        teacher_embeddings: The targets of the embedding loss, of shape `(batch, features)`, if the batch has any.
        soft_targets: Class probabilities of shape `(batch, classes)` that replace `labels` in the loss.
        has_soft_labels: Whether the dataset, the collator or CutMix gave `soft_targets`, and not only the teacher.
    """

    images: Tensor
    labels: Tensor
    teacher_embeddings: Tensor | None = None
    soft_targets: Tensor | None = None
    has_soft_labels: bool = False

    @property
    def given_targets(self) -> Tensor:
        """The targets in the form that the user gave them: probabilities for soft labels, and else class ids."""
        return self.targets if self.has_soft_labels else self.labels

    @property
    def targets(self) -> Tensor:
        """What the cross-entropy is computed against."""
        return self.labels if self.soft_targets is None else self.soft_targets


@dataclass(frozen=True)
class TrainingData:
    """The training, validation and unlabelled images, with the preprocessing that was resolved for them."""

    train: ImageDataset
    validation: ImageDataset | None
    spec: PixelSpec
    unlabelled: ImageDataset | None = None

    @property
    def training_sets(self) -> list[ImageDataset]:
        """The labelled and then any unlabelled training images, which is the order of a batch's `indices`."""
        return [self.train, self.unlabelled] if self.unlabelled else [self.train]

    def count_unlabelled(self, labelled_count: int) -> int:
        """Count the unlabelled images that join `labelled_count` labelled ones: as many, or fewer of a smaller set."""
        return math.ceil(labelled_count * min(len(self.unlabelled or ()) / len(self.train), 1))

    @property
    def splits(self) -> dict[str, ImageDataset]:
        """The splits that exist, by name."""
        return {"train": self.train} | ({"validation": self.validation} if self.validation else {})

    @property
    def image_digests(self) -> Splits:
        """The identity of every image, by split."""
        digests = {name: images.identities for name, images in self.splits.items()}
        if self.unlabelled and self.unlabelled.identities:
            digests["train"] = [*(digests["train"] or ()), *self.unlabelled.identities]
        return digests

    @cached_property
    def digest(self) -> str | None:
        """A digest of all images, labels and class names; `None` if the images are not stored files."""
        contents = [(images.digests, images.labels) for images in (*self.splits.values(), *self.training_sets[1:])]
        return compute_digest(contents, self.train.names) if all(digests for digests, _ in contents) else None
