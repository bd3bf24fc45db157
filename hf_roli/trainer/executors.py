"""The two kinds of pass in a run: attacks on the surrogate model, and the training pass on the real one."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from accelerate.state import AcceleratorState
from accelerate.utils import DynamoBackend
from torch import nn

from hf_roli.acceleration.executor import ModelExecutor
from hf_roli.acceleration.kernels import has_strided_convolution_on_one_pixel
from hf_roli.acceleration.precision import select_surrogate_dtypes
from hf_roli.acceleration.surrogate import SurrogateModel, select_calibration_images
from hf_roli.acceleration.training_layers import build_training_forwards
from hf_roli.trainer.config import TrainingConfig
from hf_roli.trainer.data import TrainingData
from hf_roli.utils.devices import fork_seeded_rng
from hf_roli.utils.errors import RoliError
from hf_roli.utils.logging import logger


@dataclass(frozen=True)
class ComputeEstimate:
    """The forward and backward passes of one image that one process will run."""

    attack_passes: float
    training_passes: float

    def scale(self, attack_factor: float, training_factor: float) -> "ComputeEstimate":
        """Multiply the two counts by their factors."""
        return ComputeEstimate(self.attack_passes * attack_factor, self.training_passes * training_factor)


class ModelExecutors:
    """The surrogate and the real model of one attacked module.

    Args:
        model: Maps `[0, 1]` pixels to one row of logits or features per image.
        data: The source of calibration images.
        config: The run's config.
        use_cuda_graph: Whether the surrogate replays its own CUDA graph. A caller that captures whole steps needs none.

    Attributes:
        reference: The real model in the run's precision, never compiled.
    """

    def __init__(
        self, model: nn.Module, data: TrainingData, config: TrainingConfig, *, use_cuda_graph: bool = True
    ) -> None:
        self._config, device, bf16 = config, config.device, config.bf16
        images = select_calibration_images(data.train, data.spec).to(device)
        dtypes = select_surrogate_dtypes(config.requested_bf16 if config.fast_attacks else False, device)
        self._surrogate = SurrogateModel(
            model,
            images,
            config.train_batch_size,
            dtypes,
            bf16=bf16,
            use_cuda_graph=use_cuda_graph,
            defer_overflow_check=True,
        )
        dtype = torch.bfloat16 if bf16 else torch.float32
        self.reference, self._training = ModelExecutor(model, device, dtype), ModelExecutor(model, device, dtype)
        # On an accelerator, the kernels that pad the skipped tokens cost as much as the matmuls that they save.
        token_counts = self._surrogate.token_counts if images.is_cpu else {}
        if config.fast_attacks:
            self._training.layer_forwards = build_training_forwards(model, token_counts)
        # The block that skips tokens would need a graph of its own.
        self._training.blocks = [
            each for each in self._training.blocks if token_counts.keys().isdisjoint(each.modules())
        ]
        # Checkpointing recomputes a block outside of our context, and accelerate may compile the whole model.
        switches = ("gradient_checkpointing", "grad_checkpointing")
        checkpointing = any(vars(each).get(name) for each in (config, *model.modules()) for name in switches)
        self._is_unmanaged = checkpointing or AcceleratorState().dynamo_plugin.backend != DynamoBackend.NO
        if self._is_unmanaged and bf16 and images.is_cpu and has_strided_convolution_on_one_pixel(model, images[:1]):
            raise RoliError(
                f"At image_size={data.spec.input_size[0]}, a CPU computes wrong bf16 gradients for this model under "
                "gradient checkpointing or whole-model compilation. Disable those, or pass --bf16 false."
            )

    def get_surrogate(self, *, recalibrate: bool = False) -> SurrogateModel:
        """Get the model to attack, with the current weights.

        Args:
            recalibrate: Whether to check again that quantization does not weaken its gradient.

        Returns:
            The surrogate model.
        """
        (self._surrogate.recalibrate if recalibrate else self._surrogate.refresh)()
        return self._surrogate

    def check_surrogate(self) -> int:
        """Fall back to the real model if the surrogate has overflowed. In fp16, this synchronizes with the host.

        Returns:
            The surrogate's revision. When it changes, a CUDA graph that contains an attack must be captured again.
        """
        self._surrogate.check_overflow()
        return self._surrogate.revision

    def activate_training(self) -> AbstractContextManager[None]:
        """Run the real model with the faster kernels and its compiled blocks. Only the attacked output is valid."""
        return nullcontext() if self._is_unmanaged else self._training.activate()

    def should_compile(self, pass_count: float) -> bool:
        """Whether to compile for `pass_count` passes of one image."""
        return self._surrogate.should_compile(pass_count, self._config.torch_compile)

    def compile_for(self, estimate: ComputeEstimate) -> None:
        """Compile the passes whose count in `estimate` amortizes the compilation."""
        with fork_seeded_rng(self._config.seed, self._config.device):
            if self.should_compile(estimate.attack_passes):
                self._surrogate.compile()
        # If the surrogate failed to compile, the real model would fail too.
        can_compile = self._surrogate.compiled or not self._surrogate.is_accelerated
        # In fp32, a CPU spends the training pass in matmuls, and is no faster compiled.
        can_compile &= self._config.bf16 or self._config.device.type != "cpu"
        # The training pass takes longer to compile.
        if can_compile and self.should_compile(estimate.training_passes / 2) and not self._is_unmanaged:
            logger.info("The training pass is compiled in the first step.")
            self._training.compile()
