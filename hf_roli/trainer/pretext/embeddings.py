"""A frozen model's embeddings, computed once."""

from collections.abc import Sequence
from pathlib import Path

import torch
from accelerate.utils import broadcast_object_list, gather_object
from torch import Tensor, nn

from hf_roli.acceleration.precision import select_surrogate_dtypes
from hf_roli.acceleration.surrogate import SurrogateModel, select_calibration_images
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.results import get_library_versions
from hf_roli.trainer.config import TrainingConfig
from hf_roli.utils.devices import fork_seeded_rng
from hf_roli.utils.files import compute_digest, write_file_atomically
from hf_roli.utils.logging import create_progress_bar, logger
from hf_roli.utils.modes import freeze_model

_BATCH_SIZE = 16


def compute_embeddings(
    encoder: nn.Module, datasets: Sequence[ImageDataset], spec: PixelSpec, config: TrainingConfig
) -> Tensor:
    """Embed images, divided among the processes. A run with a probe cache stores them there, for its resumption.

    Args:
        encoder: Maps `[0, 1]` pixels to one row per image.
        datasets: The images, in the order of the result.
        spec: Converts them to pixels.
        config: The run's config.

    Returns:
        Shape `(images, features)`, on the CPU of every process.
    """
    dtypes = select_surrogate_dtypes(config.requested_bf16 if config.fast_attacks else False, config.device)
    # Passes without a gradient never use int8.
    dtypes = tuple(dtype for dtype in dtypes if dtype.is_floating_point)
    file = _get_cache_file(encoder, datasets, (spec, dtypes), config) if config.process_index == 0 else None
    # The main process reads for all, since others may have another disk.
    stored: Tensor | None = broadcast_object_list([torch.load(file) if file and file.exists() else None])[0]
    if stored is not None:
        return stored
    embeddings = _run_encoder(encoder, datasets, spec, dtypes, config)
    if file:
        with write_file_atomically(file) as temporary:
            torch.save(embeddings, temporary)
    return embeddings


def _get_cache_file(
    encoder: nn.Module, datasets: Sequence[ImageDataset], settings: object, config: TrainingConfig
) -> Path | None:
    if config.probe_directory is None or not all(digests := [images.digests for images in datasets]):
        return None
    specs = [vars(module)["spec"] for module in encoder.modules() if "spec" in vars(module)]
    key = compute_digest(*encoder.state_dict().values(), specs, digests, settings, get_library_versions())
    return config.probe_directory / f"probe-{key}.pt"


def _run_encoder(
    encoder: nn.Module,
    datasets: Sequence[ImageDataset],
    spec: PixelSpec,
    dtypes: Sequence[torch.dtype],
    config: TrainingConfig,
) -> Tensor:
    device, total, embeddings = config.device, sum(map(len, datasets)), []
    logger.info(f"Computing the original model's embeddings of {total:,} images.")
    with fork_seeded_rng(config.seed, device), freeze_model(encoder.to(device)):
        samples = select_calibration_images(datasets[0], spec).to(device)
        model = SurrogateModel(encoder, samples, _BATCH_SIZE, dtypes, bf16=config.bf16)
        if model.should_compile(total / config.world_size, config.torch_compile):
            model.compile(gradient=False)
        with torch.no_grad(), create_progress_bar("Embeddings", total, disable=config.disable_tqdm, leave=False) as bar:
            for images in datasets:
                indices, parts = torch.arange(len(images)).tensor_split(config.world_size)[config.process_index], []
                for batch in indices.split(_BATCH_SIZE) if len(indices) else ():
                    pixels = torch.stack(images.load_batch(batch.tolist(), spec))
                    parts.append(model(pixels.to(device)).to("cpu", copy=True))
                    bar.update(len(batch) * config.world_size)
                embeddings += gather_object(parts)
    return torch.cat(embeddings)
