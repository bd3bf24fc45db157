"""Bottleneck adapters (Houlsby et al., 2019) after each block's MLP."""

from collections import OrderedDict
from dataclasses import dataclass

from torch import Tensor, nn

from hf_roli.modeling.families import ModelFamily
from hf_roli.tuners.base import Tuner, TunerConfig, TunerLayer, copy_layer_attributes
from hf_roli.tuners.registry import TunerType, register
from hf_roli.tuners.targets import build_suffix_pattern
from hf_roli.utils.errors import RoliError


@dataclass
class ZeroInitAdapterConfig(TunerConfig):
    """Config of a bottleneck (down-projection, GELU, up-projection) that is added to each MLP's output.

    The up-projection starts at zero, so the model's output is initially unchanged.

    Args:
        reduction_factor: The ratio of the MLP's output width to the bottleneck's width.
    """

    reduction_factor: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type = TunerType.ADAPTER


class AdapterLayer(TunerLayer):
    """Wraps an MLP and adds a residual bottleneck to its output."""

    adapter_layer_names = ("bottleneck_layers",)

    def __init__(self, base_layer: nn.Module, parent: nn.Module, family: ModelFamily) -> None:
        super().__init__(base_layer, parent, family)
        copy_layer_attributes(base_layer, self)
        self.bottleneck_layers = nn.ModuleDict()
        # Some of timm's ConvNeXts implement their MLP as 1x1 convolutions.
        self.channel_dim = 1 if isinstance(self._get_last_layer(), nn.Conv2d) else -1

    def _get_last_layer(self) -> nn.Linear | nn.Conv2d:
        return [module for module in self.base_layer.modules() if isinstance(module, nn.Linear | nn.Conv2d)][-1]

    def add(self, name: str, config: ZeroInitAdapterConfig) -> None:
        """Create a bottleneck whose output is zero.

        Args:
            name: The adapter's name.
            config: Its config.
        """
        weight = self._get_last_layer().weight
        width, bottleneck_width = len(weight), max(len(weight) // config.reduction_factor, 1)
        up = nn.Linear(bottleneck_width, width, device=weight.device)
        nn.init.zeros_(up.weight)
        nn.init.zeros_(up.bias)
        layers = OrderedDict(down=nn.Linear(width, bottleneck_width, device=weight.device), activation=nn.GELU(), up=up)
        self.bottleneck_layers[name] = nn.Sequential(layers)

    def forward(self, *args: object, **kwargs: object) -> Tensor:
        """Apply the MLP and the active bottlenecks.

        Args:
            *args: The MLP's arguments.
            **kwargs: Its keyword arguments.

        Returns:
            A tensor with the shape and dtype of the MLP's output.
        """
        output: Tensor = self.base_layer(*args, **kwargs)
        features = output.movedim(self.channel_dim, -1)
        for bottleneck in self.live():
            residual = bottleneck(features.to(bottleneck.down.weight.dtype))
            output = output + residual.movedim(-1, self.channel_dim).to(output.dtype)
        return output


class AdapterTuner(Tuner):
    """Injects `AdapterLayer`."""

    prefix = "bottleneck_"
    tuner_layer_cls = AdapterLayer

    def default_targets(self, family: ModelFamily) -> str:
        """Select each block's MLP.

        Args:
            family: The model's family.

        Returns:
            A regular expression for their paths.
        """
        if family.mlp is None:
            raise RoliError(f"The adapter method finds no MLP blocks in {family.name}. Use lora, bias, linear or full.")
        return build_suffix_pattern(family.mlp)

    @classmethod
    def _remove_adapter_name_from_key(cls, key: str, adapter_name: str) -> str:
        # peft looks for the name only in a key's last two parts.
        return key.replace(f".bottleneck_layers.{adapter_name}.", ".bottleneck_layers.")


register(TunerType.ADAPTER, ZeroInitAdapterConfig, AdapterTuner)
