"""Replay a forward and backward pass as CUDA graphs: a small model is otherwise bound by kernel launch overhead."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F


def capture_cuda_graph(model: Callable[[Tensor], Tensor], batch: Tensor) -> Callable[[Tensor], Tensor]:
    """Capture `model`'s logits and input gradient. Its weights may be updated in place between replays.

    Args:
        model: From `[0, 1]` pixels to logits.
        batch: Sample images on a CUDA device, `(max_batch_size, 3, height, width)`.

    Returns:
        A differentiable function that replays the graph on up to `max_batch_size` images.

    Raises:
        RuntimeError: If `model` synchronizes with the host, or the replay differs from eager execution.
    """
    # Garbage collection of an earlier graph during the capture would invalidate it.
    gc.collect()
    # The stream context selects its device, and restores the stream if the capture fails.
    stream = torch.cuda.stream(torch.cuda.current_stream(batch.device))
    with torch.cuda.device(batch.device), stream, torch.enable_grad(), torch.autocast("cuda", enabled=False):
        # These differ from `batch`, to detect a graph that ignores its input.
        test_images = (1 - batch).requires_grad_()
        model(test_images)
        # A failed capture can leave the CUDA context unusable, so check for its usual cause first.
        with forbid_host_synchronization():
            eager_outputs = _compute_logits_and_gradient(model, test_images)
        # A lambda, because `make_graphed_callables` would replace a module's `forward`.
        captured = torch.cuda.make_graphed_callables(lambda images: model(images), (batch.clone().requires_grad_(),))
        graphed = cast(Callable[[Tensor], Tensor], captured)
        for actual, expected in zip(_compute_logits_and_gradient(graphed, test_images), eager_outputs, strict=True):
            if not (actual - expected).norm() <= 0.1 * expected.norm():
                raise RuntimeError("the graph's logits or input gradient differ from eager execution by over 10%.")

    def replay_graph(images: Tensor) -> Tensor:
        # The graph has a static input shape and a static output buffer.
        with torch.cuda.device(batch.device):
            return graphed(F.pad(images, (0, 0, 0, 0, 0, 0, 0, len(batch) - len(images))))[: len(images)].clone()

    return replay_graph


def _compute_logits_and_gradient(model: Callable[[Tensor], Tensor], images: Tensor) -> tuple[Tensor, Tensor]:
    logits = model(images)
    return logits.detach(), torch.autograd.grad(logits[:, 0].sum(), images)[0]


@contextmanager
def forbid_host_synchronization() -> Iterator[None]:
    """Make a CUDA operation raise a `RuntimeError` within the context if it would wait for the device."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
