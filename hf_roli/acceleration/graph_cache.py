"""Replays a function of tensors as CUDA graphs, one for each kind of call."""

import gc
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_roli.acceleration.cuda_graphs import forbid_host_synchronization
from hf_roli.acceleration.fallbacks import log_fallback
from hf_roli.utils.errors import format_first_line

TensorFunction = Callable[[Sequence[Tensor]], list[Tensor]]


@dataclass(frozen=True)
class _Capture:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: list[Tensor]
    # Keeps the tensors that the graph reads and writes alive.
    function: TensorFunction


class GraphCache:
    """Captures a graph for each key at its third call, and replays it from then on.

    Args:
        device: A CUDA device.
        description: The plural subject of the message about a fallback, such as `"Training steps"`.
    """

    def __init__(self, device: torch.device, description: str) -> None:
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call,unused-ignore]
        self._pool, self._description = torch.cuda.graph_pool_handle(), description
        self._captures: dict[Hashable, _Capture] = {}
        self._counts = Counter[Hashable]()
        self._is_enabled = True

    def run(self, function: TensorFunction, inputs: Sequence[Tensor], key: Hashable) -> list[Tensor]:
        """Call a function, or replay its graph.

        Args:
            function: Any other value of it that changes between calls must be a tensor that is updated in place.
            inputs: Its argument, on the device.
            key: The Python values that it depends on.

        Returns:
            Its outputs, which the next call may overwrite.
        """
        key = key, tuple(tensor.shape for tensor in inputs)
        self._counts[key] += 1
        # The first call compiles and autotunes, which synchronizes.
        if not self._is_enabled or self._counts[key] == 1:
            return function(inputs)
        if key not in self._captures:
            try:
                if self._counts[key] == 2:
                    return self._warm_up(function, inputs)
                self._captures[key] = self._capture(function, inputs)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                log_fallback(f"{self._description} run without CUDA graphs: {format_first_line(error)}")
                self._is_enabled = False
                return function(inputs)
        capture = self._captures[key]
        torch._foreach_copy_(capture.inputs, list(inputs))
        capture.graph.replay()
        return capture.outputs

    def _warm_up(self, function: TensorFunction, inputs: Sequence[Tensor]) -> list[Tensor]:
        """A failed capture can leave CUDA unusable, so this looks for its usual cause on the capture's stream."""
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self._stream), forbid_host_synchronization():
                return function(inputs)
        finally:
            torch.cuda.synchronize()

    def _capture(self, function: TensorFunction, inputs: Sequence[Tensor]) -> _Capture:
        graph, static_inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
        # Collecting another graph during the capture would invalidate it.
        gc.collect()
        # A data loader's thread may pin memory meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            outputs = function(static_inputs)
        return _Capture(graph, static_inputs, outputs, function)
