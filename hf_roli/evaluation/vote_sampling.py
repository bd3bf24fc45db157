"""Draws the votes of the sequential test: divided among processes, resumable, and with a progress bar."""

from collections.abc import Sequence

import numpy as np
import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor
from tqdm import tqdm

from hf_roli.data.dataset import ImageDataset
from hf_roli.evaluation.workers import BatchRunner
from hf_roli.smoothing.classifier import SmoothedClassifier
from hf_roli.smoothing.sequential import SELECTION_PASSES, ImageBounds, Integers, SequentialTest
from hf_roli.utils.files import compute_digest
from hf_roli.utils.logging import create_progress_bar

# The unit of work is this many passes of one image. A few images take most of the passes, so dividing the images among
# processes would leave most processes idle.
CHUNK_PASSES = 50
# The images whose pixels are in memory together.
_GROUP_SIZE = 500
_BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"


class _GroupSampler:
    """Counts the votes of a group of images. Its progress is the fraction of `max_passes` that is run or ruled out."""

    def __init__(self, model: SmoothedClassifier, pixels: Tensor, runner: BatchRunner, bar: tqdm, limit: int) -> None:
        self._model, self._pixels, self._runner, self._bar = model, pixels.to(runner.device), runner, bar
        self._pass_limit, self._digest, self._bar_start = SELECTION_PASSES + limit, compute_digest(pixels), bar.n

    def count_votes(self, indices: Integers, passes: range) -> Integers:
        """Return the votes of shape `(images, classes)` for the images at `indices`, in the numbered `passes`."""
        # A chunk is identified by its image and its first pass, so no two chunks share a seed.
        chunks = [index * self._pass_limit + start for index in indices.tolist() for start in passes[::CHUNK_PASSES]]

        def count_chunks(batch: Tensor) -> list[list[tuple[int, int]]]:
            draw_counts = (passes.stop - batch % self._pass_limit).clamp(max=CHUNK_PASSES).tolist()
            votes = self._model.count_votes(self._pixels[batch // self._pass_limit], draw_counts).tolist()
            return [[(class_id, count) for class_id, count in enumerate(row) if count] for row in votes]

        def advance_bar(chunk_count: int) -> None:
            self._bar.update(chunk_count / len(chunks) * len(indices) * len(passes) / self._pass_limit)

        self._bar.set_postfix_str(f"{len(indices)} images undecided after {passes.start:,} passes", refresh=False)
        self._bar.n = self._bar_start + len(self._pixels) - len(indices) * (1 - passes.start / self._pass_limit)
        seed_key = f"certify {self._digest} {passes.stop}"
        values, _ = self._runner.map_batches(
            seed_key, chunks, lambda batch: (torch.tensor(batch),), count_chunks, advance_bar
        )
        totals = np.zeros((len(self._pixels), len(self._model.labels)), dtype=np.int64)
        for chunk, pairs in zip(chunks, values, strict=True):
            for class_id, count in pairs:
                totals[chunk // self._pass_limit, class_id] += count
        return totals[indices]


def sample_bounds(
    model: SmoothedClassifier,
    images: ImageDataset,
    test: SequentialTest,
    radii: Sequence[float],
    runner: BatchRunner,
    *,
    disable_tqdm: bool,
) -> list[ImageBounds]:
    """Run the sequential test on every image. Every process must call this with the same arguments.

    Args:
        model: The smoothed classifier, with its `spec` and `labels`.
        images: The images, with the model's class ids.
        test: The parameters of the test.
        radii: The radii to decide.
        runner: Runs batches of chunks.
        disable_tqdm: Hide the progress bar.

    Returns:
        The bounds of each image, on every process.
    """
    assert model.spec is not None
    bounds: list[ImageBounds] = []
    with create_progress_bar(
        "Certifying", len(images), disable=disable_tqdm, leave=False, bar_format=_BAR_FORMAT, miniters=0
    ) as bar:
        for start in range(0, len(images), _GROUP_SIZE):
            indices, bar.n = range(start, min(start + _GROUP_SIZE, len(images))), start
            # All votes must be on the same pixels, even if the dataset has a random transform.
            pixels = torch.stack(images.load_batch(indices, model.spec))
            if runner.process_count > 1 and not images.is_deterministic:
                pixels = broadcast_object_list([pixels])[0]
            sampler = _GroupSampler(model, pixels, runner, bar, test.max_passes)
            bounds += test.run(sampler.count_votes, len(indices), radii, np.array(images.labels[start : indices.stop]))
    return bounds
