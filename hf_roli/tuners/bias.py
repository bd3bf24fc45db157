"""Bias tuning (BitFit; Ben Zaken et al., 2022), stored as offsets so that the backbone is not modified."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_roli.modeling.families import ModelFamily
from hf_roli.tuners.base import OffsetLayer, Tuner, TunerConfig
from hf_roli.tuners.registry import TunerType, register
from hf_roli.tuners.targets import build_target_pattern


@dataclass
class BiasOnlyConfig(TunerConfig):
    """Config that trains every bias in the backbone: those of linear layers, convolutions and norms."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type = TunerType.BIAS


class BiasLayer(OffsetLayer):
    """Wraps a module and adds a trainable offset to its bias."""

    adapter_layer_names = ("bias_offset",)
    parameter_name = "bias"

    def __init__(self, base_layer: nn.Module, parent: nn.Module, family: ModelFamily) -> None:
        super().__init__(base_layer, parent, family)
        self.bias_offset = nn.ParameterDict()

    def add(self, name: str, config: BiasOnlyConfig) -> None:
        """Create a zero offset.

        Args:
            name: The adapter's name.
            config: Its config.
        """
        self.bias_offset[name] = nn.Parameter(torch.zeros_like(self.bias))

    def compute_offset(self, name: str) -> Tensor:
        """Get the offset of the adapter `name`."""
        offset: Tensor = self.bias_offset[name]
        return offset


class BiasTuner(Tuner):
    """Injects `BiasLayer`."""

    prefix = "bias_offset"
    tuner_layer_cls = BiasLayer

    def default_targets(self, family: ModelFamily) -> str:
        """Select every backbone module that has a bias and affects the logits.

        Args:
            family: The model's family.

        Returns:
            A regular expression for their paths.
        """
        return build_target_pattern(self.trace.find_owners("bias"), self.trace.model)


register(TunerType.BIAS, BiasOnlyConfig, BiasTuner)
