"""Deep visual prompt tuning (Jia et al., 2022).

Each layer's prompt outputs are discarded, so prompts act only as extra keys and values. They are therefore appended to
the input of the attention module and skip the MLP. In Swin that module processes one window at a time, so every
window attends to the prompts.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_roli.modeling.families import ModelFamily
from hf_roli.tuners.base import Tuner, TunerConfig, TunerLayer
from hf_roli.tuners.registry import TunerType, register
from hf_roli.tuners.targets import build_suffix_pattern, find_attention_modules
from hf_roli.utils.devices import fork_seeded_rng
from hf_roli.utils.errors import RoliError


@dataclass
class VPTDeepConfig(TunerConfig):
    """Config of deep visual prompt tuning. The prompts are initialized uniformly, so they change the initial output.

    Args:
        num_prompts: The number of prompt tokens in each layer.
    """

    num_prompts: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type = TunerType.VPT


class PromptLayer(TunerLayer):
    """Wraps an attention module and appends prompt tokens to its input."""

    adapter_layer_names = ("vpt_prompts",)

    def __init__(self, base_layer: nn.Module, parent: nn.Module, family: ModelFamily) -> None:
        super().__init__(base_layer, parent, family)
        self.vpt_prompts = nn.ParameterDict()
        self.position_bias = family.position_bias
        # Prompts pass through the block's first norm, with its pretrained weights even if the adapter trains a copy.
        # The tuple keeps it from being registered twice.
        self._norm = (cast(nn.LayerNorm, next(child for name, child in parent.named_children() if "norm" in name)),)

    def add(self, name: str, config: VPTDeepConfig) -> None:
        """Create randomly initialized prompts.

        Args:
            name: The adapter's name.
            config: Its config.
        """
        weight = self._norm[0].weight
        # The Xavier uniform bound for a layer from a 16 px patch to a token.
        bound = math.sqrt(6 / (3 * 16 * 16 + len(weight)))
        self.vpt_prompts[name] = nn.Parameter(weight.new_empty(config.num_prompts, len(weight)).uniform_(-bound, bound))

    def set_window_size(self, window_size: tuple[int, int]) -> None:
        """Delegate to the base layer. timm's Swin calls this on its attention modules when it is resized.

        Args:
            window_size: The window's height and width.
        """
        self.base_layer.set_window_size(window_size)  # type: ignore[operator]

    def forward(self, hidden_states: Tensor, *args: object, **kwargs: object) -> object:
        """Attend over the tokens and the prompts.

        Args:
            hidden_states: Normalized tokens of shape `(batch, length, width)`.
            *args: The attention module's other arguments. Masks are padded for the prompts.
            **kwargs: Its keyword arguments, padded likewise.

        Returns:
            The attention module's output, without the prompt tokens.
        """
        if not (active_prompts := self.live()):
            return self.base_layer(hidden_states, *args, **kwargs)
        norm = self._norm[0]
        prompts = norm(torch.cat(active_prompts).to(norm.weight.dtype)).to(hidden_states.dtype)
        batch_size, length, _ = hidden_states.shape

        def pad(value: object) -> object:
            """Pad a `(..., length, length)` attention mask or bias, so that the prompt tokens are attended to."""
            if isinstance(value, Tensor) and value.shape[-2:] == (length, length):
                return F.pad(value, (0, len(prompts), 0, len(prompts)), value=float(value.dtype == torch.bool))
            return value

        tokens = torch.cat([hidden_states, prompts.expand(batch_size, -1, -1)], dim=1)
        with self._patch_position_bias(pad):
            output = self.base_layer(tokens, *map(pad, args), **{key: pad(value) for key, value in kwargs.items()})
        if isinstance(output, tuple):
            return output[0][:, :length].contiguous(), *output[1:]
        return output[:, :length].contiguous()

    @contextmanager
    def _patch_position_bias(self, pad: Callable[[object], object]) -> Iterator[None]:
        if self.position_bias is None:
            yield
            return
        path, _, method = f"base_layer.{self.position_bias}".rpartition(".")
        owner = attrgetter(path)(self)
        original = getattr(owner, method)
        setattr(owner, method, lambda: pad(original()))
        try:
            yield
        finally:
            delattr(owner, method)


class PromptTuner(Tuner):
    """Injects `PromptLayer`."""

    prefix = "vpt_"
    tuner_layer_cls = PromptLayer

    def default_targets(self, family: ModelFamily) -> str:
        """Select each block's attention module.

        Args:
            family: The model's family.

        Returns:
            A regular expression for their paths.
        """
        if family.attention is None:
            raise RoliError(f"The vpt method finds no attention in {family.name}. Use lora, bias, linear or full.")
        if not all(self._accepts_prompts(path, family) for path in find_attention_modules(self.trace)):
            raise RoliError(
                f"The vpt method cannot add tokens to the attention of {family.name}. Use lora, bias, linear or full."
            )
        return build_suffix_pattern(family.attention)

    @torch.no_grad()
    def _accepts_prompts(self, path: str, family: ModelFamily) -> bool:
        """Repeat the traced call of an attention module, with prompts."""
        module, args, kwargs = self.trace.calls[path]
        # Rotary embeddings, and the height and width of a feature map, would be applied to the wrong tokens.
        if any(isinstance(value, tuple | list) for value in (*args, *kwargs.values())):
            return False
        try:
            with fork_seeded_rng(0, self.trace.model.device):
                layer = PromptLayer(module, self.trace.model.get_submodule(path.rpartition(".")[0]), family)
                layer.add("default", VPTDeepConfig())
                layer(*args, **kwargs)
        except Exception:  # Models share no error class.
            return False
        return True


register(TunerType.VPT, VPTDeepConfig, PromptTuner)
