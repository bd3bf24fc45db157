"""Accuracy under the 19 common corruptions of Hendrycks and Dietterich (2019), at five severities."""

import inspect
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hf_roli.attacks.task import is_correct
from hf_roli.data.class_names import CIFAR_CLASSES, match_class_ids
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.data.splits import sample_stratified
from hf_roli.evaluation.context import EvaluationContext
from hf_roli.results import Corruptions
from hf_roli.utils.errors import RoliError, format_first_line, format_truncated_list

CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "speckle_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur", "gaussian_blur"),
    *("snow", "frost", "fog", "spatter", "brightness", "contrast", "saturate"),
    *("elastic_transform", "pixelate", "jpeg_compression"),
)
_SEVERITIES = (1, 2, 3, 4, 5)


class _PublishedCorruptions:
    """The extracted CIFAR-10-C or CIFAR-100-C: `labels.npy`, and `<name>.npy` with the five severities in order."""

    def __init__(self, directory: Path, classes: list[str]) -> None:
        files = {name: directory / f"{name}.npy" for name in ("labels", *CORRUPTIONS)}
        option = f"corruptions={str(directory)!r}"
        if missing := format_truncated_list([file.name for file in files.values() if not file.is_file()]):
            raise RoliError(f"{option} lacks {missing}. Pass the extracted CIFAR-10-C or CIFAR-100-C directory.")
        try:
            self._images = {name: np.load(file, mmap_mode="r") for name, file in files.items()}
        except (OSError, ValueError, EOFError) as error:
            raise RoliError(f"{option} has a damaged file ({format_first_line(error)}). Extract it again.") from error
        labels = self._images.pop("labels")
        for name, images in self._images.items():
            if images.dtype != np.uint8 or images.ndim != 4 or len(images) != len(labels) or len(images) % 5:
                raise RoliError(f"{files[name]} must contain five severities of uint8 images, one image per label.")
        self._severity_size, class_count = len(labels) // len(_SEVERITIES), int(labels.max()) + 1
        if class_count != len(classes):
            raise RoliError(f"{option} has {class_count} classes, but the model has {len(classes)}.")
        is_numbered = all(map(str.isdecimal, classes)) or class_count not in CIFAR_CLASSES
        names = [*map(str, range(class_count))] if is_numbered else CIFAR_CLASSES[class_count]
        class_ids = match_class_ids(names, range(class_count), classes)
        self._labels = [class_ids[label] for label in labels.tolist()]
        self.description = f"the published files in {directory.resolve().name}"

    def select_indices(self, count: int) -> Sequence[int]:
        return sample_stratified(self._labels[: self._severity_size], count)

    def load_batch(self, context: EvaluationContext, name: str, severity: int, batch: list[int]) -> tuple[Tensor, ...]:
        rows = [(severity - 1) * self._severity_size + index for index in batch]
        pixels = [context.spec.pixels(image) for image in np.asarray(self._images[name][rows])]
        return torch.stack(pixels), torch.tensor([self._labels[row] for row in rows])


class _GeneratedCorruptions:
    """The test images, corrupted at the attacked size."""

    description = "the imagecorruptions package, whose constants are ImageNet-C's and more severe than CIFAR-10-C's"

    def __init__(self, spec: PixelSpec) -> None:
        if min(spec.attack_size) < 32:
            raise RoliError(f"corruptions=True requires images of 32 px or more; got {min(spec.attack_size)} px.")
        try:
            import imagecorruptions
        except ImportError as error:
            raise RoliError(f"corruptions=True requires the corruptions extra ({format_first_line(error)}).") from error
        self._package = imagecorruptions

    def select_indices(self, count: int) -> Sequence[int]:
        return range(count)

    def load_batch(self, context: EvaluationContext, name: str, severity: int, batch: list[int]) -> tuple[Tensor, ...]:
        pixels, labels = context.load_batch(batch)
        # Two corruptions have their own generator; the others use NumPy's global one.
        takes_seed = "seed" in inspect.signature(self._package.corruption_dict[name]).parameters
        numpy_state, corrupted = np.random.get_state(), []
        try:
            for image in (pixels * 255).round().byte().permute(0, 2, 3, 1).contiguous().numpy():
                seed = int(torch.randint(2**31, ()))
                np.random.seed(seed)
                corrupted.append(self._package.corrupt(image, severity, name, **({"seed": seed} if takes_seed else {})))
        finally:
            np.random.set_state(numpy_state)
        return torch.from_numpy(np.stack(corrupted)).permute(0, 3, 1, 2).contiguous() / 255, labels


_Source = _PublishedCorruptions | _GeneratedCorruptions


def build_corruption_source(option: bool | str | Path | None, spec: PixelSpec, classes: list[str]) -> _Source | None:
    """Validate the `corruptions` option before any attack runs.

    Args:
        option: `True` to generate corruptions, or the directory of a published dataset.
        spec: Gives the attacked size.
        classes: The model's class names.

    Returns:
        The source of corrupted images, or `None` if `option` is false.
    """
    if not option:
        return None
    return _GeneratedCorruptions(spec) if option is True else _PublishedCorruptions(Path(option).expanduser(), classes)


def compute_corruption_accuracy(context: EvaluationContext, source: _Source) -> Corruptions:
    """Classify corrupted images with the reference model.

    Args:
        context: The models and samples.
        source: The result of `build_corruption_source`.

    Returns:
        The accuracy per corruption and severity, and their mean.
    """

    def classify_batch(images: Tensor, labels: Tensor) -> list[bool]:
        return is_correct(context.reference_model(images), labels).tolist()

    indices = source.select_indices(len(context.images))
    accuracy: dict[str, list[float]] = {name: [] for name in CORRUPTIONS}
    with context.open_progress_bar("Corruptions", len(CORRUPTIONS) * len(_SEVERITIES)) as bar:
        for name, severity in product(CORRUPTIONS, _SEVERITIES):
            seed_key, load_batch = f"{name} {severity}", partial(source.load_batch, context, name, severity)
            correct, _ = context.runner.map_batches(seed_key, indices, load_batch, classify_batch)
            accuracy[name].append(sum(correct) / len(correct))
            bar.update()
    mean = float(np.mean(list(accuracy.values())))
    return Corruptions(source=source.description, num_samples=len(indices), mean_accuracy=mean, accuracy=accuracy)
