"""Run a model with CPU kernel overrides and block-wise compilation, without modifying it permanently."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch._functorch.config
from torch import Tensor, nn

from hf_roli.acceleration.kernels import CpuKernels
from hf_roli.modeling.blocks import find_blocks, list_base_weights
from hf_roli.utils.modes import PrecisionWrapper

# Compilation speeds up the elementwise operations between matmuls, so its gain scales with the activation count.
# At these counts, compiling one block shape saves as much time as it takes.
_CPU_BREAK_EVEN, _GPU_BREAK_EVEN = 1.5e10, 1.5e12
_CPU_OPTIONS: dict[str, str | int | bool | Callable[..., object]] = {
    # The pattern matcher would restore the fused attention that `CpuKernels` replaces.
    "pattern_matcher": False,
    "cpp.enable_floating_point_contract_flag": "fast",
    # Materialize a row that is first reduced and then quantized, rather than compute it twice.
    "realize_opcount_threshold": 20,
}


def _compile_block(block: nn.Module, device: torch.device) -> Callable[..., object]:
    forward = torch.compile(block.forward, dynamic=False, options=_CPU_OPTIONS if device.type == "cpu" else None)

    def forward_with_dynamic_batch(*args: object, **kwargs: object) -> object:
        if args and isinstance(args[0], Tensor):
            torch._dynamo.maybe_mark_dynamic(args[0], 0)
        return forward(*args, **kwargs)

    return forward_with_dynamic_batch


class ModelExecutor(PrecisionWrapper):
    """Applies kernel overrides and compiled blocks to `model`, only during a call or inside `activate()`.

    Args:
        model: From `[0, 1]` pixels to logits.
        device: The device of `model`.
        dtype: The autocast dtype of calls, or `torch.float32` for none.
        is_surrogate: Whether `model` only serves attacks: activations may be approximated, and compile errors raise.

    Attributes:
        blocks: The units of compilation. Blocks of one shape share a graph, which cuts the compile time.
        layer_forwards: Replacements for the `forward` methods of layers.
    """

    def __init__(
        self, model: nn.Module, device: torch.device, dtype: torch.dtype, *, is_surrogate: bool = False
    ) -> None:
        super().__init__(model, bf16=False)
        self.dtype = dtype
        self.device, self._is_surrogate = device, is_surrogate
        self.blocks = list(find_blocks(model).values())
        self._compiled_forwards: dict[nn.Module, Callable[..., object]] = {}
        self.layer_forwards: dict[nn.Module, Callable[..., object]] = {}

    def forward(self, images: Tensor) -> Tensor:
        """Map `images`, `(batch, 3, height, width)`, to fp32 logits, `(batch, classes)`."""
        with self.activate():
            return super().forward(images)

    @property
    def compiled(self) -> bool:
        """Whether any block runs through `torch.compile`."""
        return bool(self._compiled_forwards)

    def should_compile(self, activation_count: float) -> bool:
        """Decide from a count, never from a timing, so that a command is reproducible.

        Args:
            activation_count: Output elements of convolutions and linear layers, summed over the whole workload.

        Returns:
            Whether compilation is expected to save more time than it takes.
        """
        shape_count = len({tuple(weight.shape for weight in list_base_weights(block)) for block in self.blocks})
        return activation_count > shape_count * (_CPU_BREAK_EVEN if self.device.type == "cpu" else _GPU_BREAK_EVEN) > 0

    def compile(self, *, enabled: bool = True) -> None:
        """Wrap each block in `torch.compile`, which compiles it on its first call.

        Args:
            enabled: `False` returns to eager execution.
        """
        # Skip a block whose `forward` another library has patched.
        blocks = [block for block in self.blocks if enabled and "forward" not in vars(block)]
        self._compiled_forwards = {block: _compile_block(block, self.device) for block in blocks}

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Apply the compiled blocks and kernel overrides to direct calls of the model, within the context."""
        with ExitStack() as stack:
            for module, forward in (self.layer_forwards | self._compiled_forwards).items():
                vars(module)["forward"] = forward
                stack.callback(vars(module).pop, "forward")
            if self.compiled:
                # `recompile_limit` counts the shapes of a class's `forward` across all models; Swin alone has seven.
                # `SurrogateModel` handles compile errors itself. A block of the trained model falls back to eager.
                suppress_errors = not self._is_surrogate
                stack.enter_context(torch._dynamo.config.patch(recompile_limit=256, suppress_errors=suppress_errors))
            if self.compiled and not self._is_surrogate:
                # Recompute the cheapest operations in the backward pass, above all the weight casts to bf16.
                stack.enter_context(torch._functorch.config.patch(activation_memory_budget=0.99))
            if self.device.type == "cpu":
                # A gradient-free attack compares losses, and in fp32 no rounding hides the approximation.
                approximate = self._is_surrogate and (self.dtype != torch.float32 or torch.is_grad_enabled())
                stack.enter_context(CpuKernels(approximate=approximate))
            yield
