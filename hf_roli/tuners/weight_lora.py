"""LoRA that updates a layer's weight before the call, for the convolutions that peft's LoRA cannot wrap.

peft adds a second branch to the layer's output. That differs from the merged layer if the layer standardizes its weight
(BiT, NFNet) or pads its input itself.
"""

from dataclasses import dataclass

from torch import Tensor, nn

from hf_roli.modeling.families import ModelFamily
from hf_roli.tuners.base import OffsetLayer, Tuner, TunerConfig
from hf_roli.tuners.registry import TunerType, register
from hf_roli.tuners.targets import build_target_pattern, find_layers


@dataclass
class WeightLoRAConfig(TunerConfig):
    """Config of LoRA in the form `layer(x; W + BA)`. A is Gaussian and B is zero, as in `ZeroLoRAConfig`.

    Args:
        r: The rank.
    """

    r: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type = TunerType.WEIGHT_LORA


class WeightLoRALayer(OffsetLayer):
    """Wraps a linear layer or a convolution, and adds a low-rank offset to its weight."""

    adapter_layer_names = ("lora_A", "lora_B")
    parameter_name = "weight"

    def __init__(self, base_layer: nn.Module, parent: nn.Module, family: ModelFamily) -> None:
        super().__init__(base_layer, parent, family)
        self.lora_A, self.lora_B = nn.ModuleDict(), nn.ModuleDict()

    def add(self, name: str, config: WeightLoRAConfig) -> None:
        """Create the factors.

        Args:
            name: The adapter's name.
            config: Its config.
        """
        weight = self.weight
        down = self.lora_A[name] = nn.Linear(weight[0].numel(), config.r, bias=False, device=weight.device)
        up = self.lora_B[name] = nn.Linear(config.r, len(weight), bias=False, device=weight.device)
        nn.init.normal_(down.weight, std=1 / config.r)
        nn.init.zeros_(up.weight)

    def compute_offset(self, name: str) -> Tensor:
        """Multiply the factors of the adapter `name`, and return the product in the weight's shape."""
        product: Tensor = self.lora_B[name].weight @ self.lora_A[name].weight  # type: ignore[operator]
        return product.view_as(self.weight)


class WeightLoRATuner(Tuner):
    """Injects `WeightLoRALayer`."""

    prefix = "lora_"
    tuner_layer_cls = WeightLoRALayer

    def default_targets(self, family: ModelFamily) -> str:
        """Select every linear layer and every convolution that is not depthwise.

        Args:
            family: The model's family.

        Returns:
            A regular expression for their paths.
        """
        return build_target_pattern(find_layers(self.trace), self.trace.model)


register(TunerType.WEIGHT_LORA, WeightLoRAConfig, WeightLoRATuner)
