"""`SurrogateModel`: the model that attacks differentiate. The reference model classifies what they return."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, cast

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_roli.acceleration.calibration import CalibrationStatistics
from hf_roli.acceleration.cuda_graphs import capture_cuda_graph
from hf_roli.acceleration.executor import ModelExecutor
from hf_roli.acceleration.fallbacks import log_fallback
from hf_roli.acceleration.folded_model import FoldedModel
from hf_roli.acceleration.folding import ModuleReference, iterate_module_references
from hf_roli.acceleration.kernels import AutogradContext
from hf_roli.acceleration.layers import Int8Mode
from hf_roli.acceleration.precision import DTYPE_NAMES
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.data.splits import subsample_evenly
from hf_roli.utils.devices import release_memory
from hf_roli.utils.errors import format_first_line
from hf_roli.utils.logging import logger
from hf_roli.utils.modes import PrecisionWrapper, freeze_model

# The gain ratio (see `CalibrationStatistics.measure_gain_ratio`) to reach, and how much int8 may lower it.
_MIN_GAIN_RATIO = 0.9
_INT8_TOLERANCE = 0.02
# In fp16, gradients are scaled so that the largest at calibration is near this: 64 times below the overflow.
_FP16_GRADIENT_TARGET = 2**10


def select_calibration_images(images: ImageDataset, spec: PixelSpec) -> Tensor:
    """Select images for the gradient check. It is noisiest on small inputs, where more images cost little.

    Args:
        images: The dataset to sample evenly.
        spec: The preprocessing of the model.

    Returns:
        `[0, 1]` pixels, `(count, 3, height, width)`: at most 16 images for inputs up to 112 px, else 4.
    """
    count = 4 if max(spec.input_size) > 112 else 16
    return torch.stack(images.load_batch(subsample_evenly(range(len(images)), count), spec))


class SurrogateModel(nn.Module):
    """Computes `model`'s logits and input gradient on a folded copy, or falls back to `model` itself.

    Args:
        model: The reference model, from `[0, 1]` pixels to logits.
        images: Calibration images for the gradient check, `(count, 3, height, width)`.
        batch_size: The largest expected batch size.
        dtypes: The result of `select_surrogate_dtypes`. The first that passes the gradient check is used.
        bf16: Whether the fallback runs `model` under bf16 autocast.
        use_cuda_graph: Whether to replay passes as a CUDA graph. A caller that captures its own graph needs none.
        defer_overflow_check: Whether the caller runs `check_overflow`. Otherwise each fp16 pass synchronizes for it.

    Attributes:
        revision: Changes when a pass would launch other kernels, which invalidates a CUDA graph that captured one.
    """

    def __init__(
        self,
        model: nn.Module,
        images: Tensor,
        batch_size: int,
        dtypes: Sequence[torch.dtype] = (torch.bfloat16, torch.float32, torch.int8),
        *,
        bf16: bool = False,
        use_cuda_graph: bool = True,
        defer_overflow_check: bool = False,
    ) -> None:
        super().__init__()
        # torchattacks takes the device from the first parameter.
        self.device_marker = nn.Parameter(images.new_zeros(()), requires_grad=False)
        self.training = False
        self.revision = 0
        self._sample_batch = images[torch.arange(batch_size) % len(images)]
        # Not registered as a submodule: torchattacks sets the mode of every submodule before and after each batch.
        self._reference: ModelExecutor
        vars(self)["_reference"] = ModelExecutor(model, images.device, torch.bfloat16 if bf16 else torch.float32)
        self._folded: FoldedModel | None = None
        self._cuda_graph: Callable[[Tensor], Tensor] | None = None
        self._last_pass: tuple[object, Tensor, Tensor] | None = None
        self._can_compile, self._can_quantize = True, torch.int8 in dtypes and images.is_cpu
        self._use_cuda_graph, self._defer_overflow_check = use_cuda_graph and images.is_cuda, defer_overflow_check
        self._has_overflowed, self._loss_scale = images.new_zeros((), dtype=torch.bool), 1.0
        float_dtypes = [dtype for dtype in dtypes if dtype.is_floating_point]
        if reason := self._build(model, images, float_dtypes) if dtypes else "`bf16` or `fast_attacks` is false":
            self._enable_fallback(reason)

    def _build(self, model: nn.Module, images: Tensor, dtypes: Sequence[torch.dtype]) -> str | None:
        """Return the reason to fall back, or `None` on success."""
        references, reason = list(iterate_module_references(model)), None
        trainable = {reference for reference in references if reference.is_trainable()}
        for dtype in dtypes:
            if reason:
                log_fallback(f"The surrogate tries {DTYPE_NAMES[dtype]}: {reason}.")
            try:
                with freeze_model(model):
                    if not hasattr(self, "_statistics"):
                        reference_model = PrecisionWrapper(model, bf16=False)
                        self._statistics = CalibrationStatistics(reference_model, references, images)
                    reason = self._build_folded_model(references, trainable, dtype)
            except Exception as error:  # A user's model may raise anything when it is deep-copied or run in 16 bits.
                reason = f"building the surrogate failed ({format_first_line(error)})"
            if reason is None:
                self._capture_cuda_graph()
                break
        return reason

    def _build_folded_model(
        self, references: Sequence[ModuleReference], trainable: set[ModuleReference], dtype: torch.dtype
    ) -> str | None:
        statistics, reference = self._statistics, self._reference
        folded = FoldedModel(reference.model, references, statistics, trainable, dtype)
        # Keyed by `torch.is_grad_enabled()`: the two modes are compiled separately.
        build_executor = partial(ModelExecutor, folded.module, reference.device, dtype, is_surrogate=True)
        self._executors = {True: build_executor(), False: build_executor()}
        exponent = math.floor(math.log2(_FP16_GRADIENT_TARGET / max(statistics.max_gradient, 1)))
        self._loss_scale = 2.0**exponent if dtype == torch.float16 else 1.0
        ratio = self._gain_ratio = self._measure_gain_ratio()
        # Under autocast the fallback has the same rounding error, and would be no stronger.
        is_accurate = ratio >= _MIN_GAIN_RATIO or (
            dtype == reference.dtype == torch.bfloat16
            and ratio >= _MIN_GAIN_RATIO * statistics.measure_gain_ratio(reference) > 0
        )
        if not is_accurate:
            return (
                f"its {DTYPE_NAMES[dtype]} gradient reaches {ratio:.0%} of the margin gain, below {_MIN_GAIN_RATIO:.0%}"
            )
        self._select_int8_mode(folded, self._gain_ratio - _INT8_TOLERANCE, compiled=False)
        self._folded = folded
        return None

    def _measure_gain_ratio(self) -> float:
        def compute_logits(images: Tensor) -> Tensor:
            logits: Tensor = self._executors[True](images)
            logits.register_hook(lambda gradient: gradient * self._loss_scale)
            return logits

        return self._statistics.measure_gain_ratio(compute_logits)

    def _select_int8_mode(
        self, folded: FoldedModel, min_ratio: float, *, compiled: bool, max_mode: Int8Mode = Int8Mode.ALL
    ) -> None:
        """Set the highest mode that passes the gradient check."""
        # Against bf16, int8 saves too little to quantize inputs that are not normalized.
        max_mode = min(max_mode, Int8Mode.ALL if folded.dtype == torch.float32 else Int8Mode.NORMALIZED)
        for mode in map(Int8Mode, range(max_mode, -1, -1)) if self._can_quantize else ():
            folded.set_int8_mode(self._executors[True].blocks, mode, compiled=compiled)
            if not folded.int8_mode or self._measure_gain_ratio() >= min_ratio:
                break

    @property
    def is_accelerated(self) -> bool:
        """Whether attacks run on the folded copy, and not on the fallback."""
        return self._folded is not None

    @property
    def compiled(self) -> bool:
        """Whether passes with a gradient are compiled."""
        return self._executors[True].compiled

    @property
    def precision(self) -> str:
        """The precision of passes with a gradient: `"fp32"`, `"bf16"` or `"fp16"`, and possibly `" and int8"`."""
        is_quantized = self._folded is not None and self._folded.int8_mode
        return DTYPE_NAMES[self._executors[True].dtype] + (" and int8" if is_quantized else "")

    @property
    def token_counts(self) -> dict[nn.Module, int]:
        """For a linear layer of the reference model, the number of leading tokens that the logits depend on."""
        return {each.module: count for each, count in self._statistics.token_counts.items()} if self._folded else {}

    def refresh(self) -> None:
        """Load the reference model's current weights, in place and without host synchronization."""
        if self._folded is not None and not self._folded.refresh():
            self._enable_fallback("the model's weights were replaced, not updated in place")

    def recalibrate(self) -> None:
        """Refresh, and use less int8, or no fp16, if that fails the gradient check at the current weights."""
        self.refresh()
        self.check_overflow()
        if (folded := self._folded) is None or not (folded.int8_mode or folded.dtype == torch.float16):
            return
        # In fp32, all of the loss is due to int8.
        min_ratio = 1 - 2 * _INT8_TOLERANCE if folded.dtype == torch.float32 else _MIN_GAIN_RATIO
        with freeze_model(self._reference):
            self._statistics.update_reference_gain()
            if self._measure_gain_ratio() >= min_ratio:
                return
            if not folded.int8_mode:
                self._enable_fallback("fp16 fails the gradient check at the current weights")
                return
            self._select_int8_mode(folded, min_ratio, compiled=self.compiled, max_mode=Int8Mode(folded.int8_mode - 1))
        log_fallback(f"Attacks continue in {self.precision}: int8 is reduced to pass the gradient check.")

    def check_overflow(self) -> bool:
        """Fall back to the reference model if an fp16 pass has overflowed. In fp16, this synchronizes with the host.

        Returns:
            Whether it fell back. The images that overflowed got a zero gradient.
        """
        if self._folded is None or self._folded.dtype != torch.float16 or not self._has_overflowed:
            return False
        self._enable_fallback("a value overflowed in fp16")
        return True

    def _enable_fallback(self, reason: str) -> None:
        log_fallback(f"Attacks run on the model itself, not on a surrogate: {reason}.")
        self._folded = self._cuda_graph = self._last_pass = None
        self._executors, self._loss_scale = {True: self._reference, False: self._reference}, 1.0
        self.revision += 1
        # Registered as a submodule, so that `freeze_model` on the surrogate freezes the reference model.
        self.fallback = self._reference

    def should_compile(self, pass_count: float, torch_compile: bool | None) -> bool:
        """Decide whether to compile for a workload.

        Args:
            pass_count: The expected number of single-image passes.
            torch_compile: The user's setting, which overrides the estimate.

        Returns:
            `torch_compile` if it is set, else whether compilation is expected to save time.
        """
        if torch_compile is not None:
            return torch_compile
        return self._folded is not None and self._reference.should_compile(
            pass_count * self._statistics.activation_count
        )

    def compile(self, *, gradient: bool = True) -> None:
        """Compile the folded copy, or log why it stays eager. The weights must be those of the last calibration.

        Args:
            gradient: Whether to compile the passes with a gradient, or those without.
        """
        executor = self._executors[gradient]
        if self._folded is None or executor.compiled or not (self._can_compile and executor.blocks):
            return
        if self._cuda_graph is not None and not gradient:
            return  # The CUDA graph also serves passes without a gradient.
        logger.info("Compiling the surrogate model.")
        try:
            with freeze_model(self._reference), torch.set_grad_enabled(gradient):
                self._compile_executor(self._folded, executor)
        except Exception as error:  # No C++ compiler, or a model that `torch.compile` cannot trace.
            log_fallback(f"Attacks run uncompiled: {format_first_line(error)}")
            self._can_compile = False
            executor.compile(enabled=False)
            if gradient:
                with freeze_model(self._reference):
                    self._select_int8_mode(self._folded, self._gain_ratio - _INT8_TOLERANCE, compiled=False)
        self.revision += 1
        if gradient:
            self._capture_cuda_graph()

    def _compile_executor(self, folded: FoldedModel, executor: ModelExecutor) -> None:
        if not torch.is_grad_enabled():
            folded.restore_float_weights()
            executor.compile()
            executor(self._sample_batch)
            return
        min_ratio = self._gain_ratio - _INT8_TOLERANCE
        self._select_int8_mode(folded, min_ratio, compiled=True)
        executor.compile()
        release_memory()
        # Inductor tunes its loops for the first batch size that it traces.
        images = self._sample_batch.clone().requires_grad_()
        torch.autograd.grad(executor(images).sum(), images)
        release_memory()
        # This detects miscompilation. The threshold is loose: different rounding alone moves the ratio several points.
        if not self._measure_gain_ratio() >= _MIN_GAIN_RATIO * min(min_ratio, 1):
            raise RuntimeError("the compiled surrogate fails the gradient check.")
        release_memory()

    def _capture_cuda_graph(self) -> None:
        if self._use_cuda_graph:
            self._cuda_graph = None
            try:
                self._cuda_graph = capture_cuda_graph(self._executors[True], self._sample_batch)
            except RuntimeError as error:
                log_fallback(f"Attacks run without CUDA graphs: {format_first_line(error)}")

    def forward(self, images: Tensor) -> Tensor:
        """Map `images`, `(batch, 3, height, width)`, to fp32 logits, `(batch, classes)`."""
        if self._folded is None:
            return cast(Tensor, self.fallback(images))
        if torch.is_grad_enabled() and images.requires_grad:
            logits: Tensor = _SurrogateFunction.apply(images, self)
        else:
            self._folded.restore_float_weights()
            with torch.no_grad():
                logits = self._compute_logits(images)
        return self(images) if self._detect_overflow(logits) else logits

    def _detect_overflow(self, values: Tensor) -> bool:
        """Record whether `values` overflowed, and return whether the pass must be repeated on the fallback."""
        if self._executors[True].dtype != torch.float16:
            return False
        self._has_overflowed.logical_or_(~values.detach().sum().isfinite())
        return not self._defer_overflow_check and self.check_overflow()

    def _compute_logits(self, images: Tensor) -> Tensor:
        # This pass overwrites the CUDA graph's buffers, or needs the memory of the cached pass.
        self._last_pass, max_batch_size = None, len(self._sample_batch)
        fits_graph = self._cuda_graph is not None and max_batch_size / 8 <= len(images) <= max_batch_size
        if self._cuda_graph is not None and fits_graph and not torch.cuda.is_current_stream_capturing():
            return self._cuda_graph(images)
        executor = self._executors[torch.is_grad_enabled()]
        # Dynamo specializes on a batch size of 1, and would recompile.
        needs_padding = executor.compiled and len(images) == 1 < max_batch_size
        return cast(Tensor, executor(images.repeat(2, 1, 1, 1))[:1] if needs_padding else executor(images))

    def _run_forward(self, pass_id: object, images: Tensor) -> Tensor:
        with torch.enable_grad():
            images = images.detach().contiguous().requires_grad_()
            logits = self._compute_logits(images)
        self._last_pass = pass_id, images, logits
        return logits.detach().clone()

    def _run_backward(self, pass_id: object, images: Tensor, gradient: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            # The caller needs second derivatives, which neither int8 nor a fused attention kernel implements.
            with freeze_model(self._reference), sdpa_kernel(SDPBackend.MATH):
                return torch.autograd.grad(self._reference(images), images, gradient, create_graph=True)[0]
        if self._last_pass is None or self._last_pass[0] is not pass_id:
            self._run_forward(pass_id, images)
        assert self._last_pass is not None
        (_, images, logits), self._last_pass = self._last_pass, None
        # Per-image gradient scaling: the gradient of a confident prediction would underflow.
        scale = gradient.abs().amax(dim=1, keepdim=True).clamp(min=torch.finfo(gradient.dtype).tiny)
        (result,) = torch.autograd.grad(logits, images, gradient / scale * self._loss_scale)
        if self._detect_overflow(result):
            with freeze_model(self._reference):
                return self._run_backward(pass_id, images, gradient)
        if self._executors[True].dtype == torch.float16:
            # Until a deferred check has run, no NaN may reach the weights.
            result = (result / self._loss_scale * scale[..., None, None]).nan_to_num_(0, 0, 0)
        else:
            # Not in place: the gradient may be a CUDA graph's output buffer, or an expanded view.
            result = result * scale[..., None, None]
        # A convolution returns channels-last gradients, and torchattacks flattens them with `view`.
        return result.contiguous()


class _SurrogateContext(AutogradContext, Protocol):
    surrogate: SurrogateModel
    pass_id: object


class _SurrogateFunction(torch.autograd.Function):
    """Caches only the last forward pass. A backward pass through an earlier one, or a repeated one, recomputes it."""

    @staticmethod
    def forward(ctx: _SurrogateContext, images: Tensor, surrogate: SurrogateModel) -> Tensor:
        ctx.save_for_backward(images)
        ctx.surrogate, ctx.pass_id = surrogate, object()
        return surrogate._run_forward(ctx.pass_id, images)

    @staticmethod
    def backward(ctx: _SurrogateContext, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.surrogate._run_backward(ctx.pass_id, ctx.saved_tensors[0], gradient), None
