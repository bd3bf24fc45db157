"""Adversarial examples as 8-bit PNG files that stay adversarial through the model's own preprocessing."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.v2.functional import to_pil_image

from hf_roli.attacks.task import compute_margins
from hf_roli.attacks.threat_models import ThreatModel
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.modeling.classifier import Classifier
from hf_roli.modeling.loading import get_logits
from hf_roli.reporting.images import convert_to_uint8
from hf_roli.utils.files import compute_digest, write_file_atomically

_STEP_COUNT = 50
# Another batch size or device changes the logits by less than this fraction of their standard deviation.
_MIN_LOGIT_GAP = 1e-3


class SavedImage(TypedDict):
    """A verified PNG: its name in the staging directory, its predicted class, and whether rounding alone gave it."""

    file_name: str
    prediction: int
    survived_rounding: bool


@dataclass(frozen=True)
class AdversarialImageWriter:
    """Saves adversarial examples, and keeps only the files that are misclassified when they are read back.

    Args:
        directory: The staging directory, which every process writes to.
        module: The evaluated model.
        reference_model: The same model in fp32.
        images: The evaluated samples.
        spec: The preprocessing up to the attacked pixels.
        uses_gradients: False if the model must not be differentiated. A perturbation is then only rounded and scaled.
    """

    directory: Path
    module: nn.Module
    reference_model: nn.Module
    images: ImageDataset
    spec: PixelSpec
    uses_gradients: bool = True

    def save_batch(
        self, threat: ThreatModel, indices: Sequence[int], images: Tensor, labels: Tensor, adversarial: Tensor
    ) -> list[SavedImage | None]:
        """Round adversarial examples to 8 bits, and continue the attack through the rounding where it undoes them.

        Args:
            threat: The threat model that every file must satisfy.
            indices: The samples.
            images: Their clean pixels, of shape `(batch, channels, height, width)`.
            labels: Class ids of shape `(batch,)`.
            adversarial: Misclassified images under `threat`.

        Returns:
            For each sample, its file, or `None` if no 8-bit adversarial example was found.
        """
        saved: list[SavedImage | None] = [None] * len(indices)
        rows = torch.arange(len(indices), device=images.device)
        for step in range(_STEP_COUNT + 1 if self.uses_gradients else 2):
            if not len(rows):
                break
            clean = images[rows]
            rounded = _round_to_8_bits(threat, adversarial, clean, max_scale=4.0 if step else 1.0)
            with torch.set_grad_enabled(ascends := step > 0 and self.uses_gradients):
                margins = compute_margins(self.reference_model(rounded.requires_grad_(ascends)), labels[rows])[0]
                gradient = torch.autograd.grad(-margins.sum(), rounded)[0] if ascends else torch.zeros_like(rounded)
            is_misclassified = margins < 0
            candidates = rows[is_misclassified]
            files = [
                self._write_png(indices[row], pixels)
                for row, pixels in zip(candidates.tolist(), rounded[is_misclassified], strict=True)
            ]
            predictions = self._verify_files(threat, files, images[candidates], labels[candidates]) if files else []
            for row, file, prediction in zip(candidates.tolist(), files, predictions, strict=True):
                if prediction is not None:
                    saved[row] = SavedImage(file_name=file.name, prediction=prediction, survived_rounding=step == 0)
            # The unrounded image accumulates the steps that are too small to change an 8-bit value.
            step_size = 0.5 * (1 - step / _STEP_COUNT)
            adversarial = threat.sanitize(threat.ascend(adversarial, clean, gradient, step_size), clean)
            is_pending = torch.tensor([saved[row] is None for row in rows.tolist()], device=rows.device)
            rows, adversarial = rows[is_pending], adversarial[is_pending]
        return saved

    def _write_png(self, index: int, pixels: Tensor) -> Path:
        """Paste `pixels` into the resized original, a canvas that preprocessing crops but does not resample."""
        example, content = to_pil_image(convert_to_uint8(pixels)), io.BytesIO()
        source = example if self.images.is_normalized else self.images.get_image(index)
        canvas = self.spec.resize_and_crop(source, uncropped=True).convert(example.mode)
        top, left = self.spec.get_crop_offset((canvas.height, canvas.width), self.spec.attack_size)
        canvas.paste(example, (left, top))
        # The original's color profile or orientation would change the pixels that a decoder returns.
        canvas.info = {}
        canvas.save(content, "png")
        # Named by content, so that a resumed evaluation never finds another evaluation's image under a recorded name.
        file = self.directory / f"{index}-{compute_digest(content.getvalue())}.png"
        with write_file_atomically(file) as temporary:
            temporary.write_bytes(content.getvalue())
        return file

    def _verify_files(
        self, threat: ThreatModel, files: Sequence[Path], images: Tensor, labels: Tensor
    ) -> list[int | None]:
        """Return the incorrect class that every way of reading a file agrees on, or `None`."""
        pixels = torch.stack([self.spec.pixels(file) for file in files]).to(images.device)
        logits = torch.stack([self.reference_model(pixels), *self._compute_deployed_logits(files, pixels)])
        top_logits, top_classes = logits.topk(2)
        is_decisive = top_logits[..., 0] - top_logits[..., 1] > _MIN_LOGIT_GAP * logits.std(dim=2)
        predictions = top_classes[0, :, 0]
        is_valid = (is_decisive & (top_classes[..., 0] == predictions)).all(dim=0)
        is_valid &= (predictions != labels) & threat.contains(pixels, images)
        return [each if valid else None for each, valid in zip(predictions.tolist(), is_valid.tolist(), strict=True)]

    def _compute_deployed_logits(self, files: Sequence[Path], pixels: Tensor) -> list[Tensor]:
        """Return the logits of `predict` and of an export's pipeline, where their input differs from `pixels`."""
        if not isinstance(model := self.module, Classifier):
            return []
        predict_input = model.preprocess(torch.stack([model.spec.pixels(file) for file in files]).to(pixels.device))
        opened = [Image.open(io.BytesIO(file.read_bytes())) for file in files]
        pipeline_input = model.spec.to_processor()(opened, return_tensors="pt")["pixel_values"].to(pixels.device)
        evaluated_input = model.preprocess(pixels)
        return [
            get_logits(model.model(pixel_values=values)).float()
            for values in (predict_input, pipeline_input)
            if not torch.allclose(values, evaluated_input, atol=1e-5)
        ]


def _round_to_8_bits(threat: ThreatModel, adversarial: Tensor, clean: Tensor, max_scale: float) -> Tensor:
    """Round with the perturbation scaled by the largest factor up to `max_scale` that stays within `threat`.

    Rounding can exceed eps, and it erases a perturbation whose values are below half a level, as under L2.
    """

    def round_scaled(scales: Tensor) -> Tensor:
        return (threat.clip(clean + scales * (adversarial - clean)) * 255).round() / 255

    low = clean.new_zeros(len(clean), 1, 1, 1)
    high = scales = low + max_scale
    for _ in range(12):
        is_contained = threat.contains(round_scaled(scales), clean).view_as(scales)
        low, high = torch.where(is_contained, scales, low), torch.where(is_contained, high, scales)
        if torch.equal(low, high):
            break
        scales = (low + high) / 2
    return round_scaled(low)
