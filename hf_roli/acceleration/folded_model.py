"""A frozen copy of a model, with adapters and BatchNorms folded into its weights."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from hf_roli.acceleration import layers
from hf_roli.acceleration.calibration import CalibrationStatistics
from hf_roli.acceleration.folding import ModuleReference, compute_folded_weights, is_foldable, iterate_folded_weights
from hf_roli.acceleration.layers import FrozenLayer, FrozenLinear, Int8Mode
from hf_roli.acceleration.precision import get_min_int8_width
from hf_roli.modeling.classifier import get_device
from hf_roli.tuners.base import OffsetLayer, copy_layer_attributes


class FoldedModel:
    """Builds and updates the frozen copy. Unfolded tensors, such as norms and prompts, share storage with `model`.

    Args:
        model: The reference model.
        references: All modules of `model`, children first.
        statistics: The calibration of `model`.
        trainable: The modules that `refresh` folds again.
        dtype: The floating-point type of the folded weights.

    Attributes:
        module: The frozen copy.
        int8_mode: The mode of its quantized layers.
    """

    def __init__(
        self,
        model: nn.Module,
        references: Sequence[ModuleReference],
        statistics: CalibrationStatistics,
        trainable: set[ModuleReference],
        dtype: torch.dtype,
    ) -> None:
        self.dtype, self._device = dtype, get_device(model)
        self._batch_norms, self._trainable = statistics.batch_norms, trainable
        self._layers: dict[ModuleReference, nn.Module] = {}
        self.int8_mode = Int8Mode.NONE
        # The quantized layers that have released their floating-point weights.
        self._int8_only: dict[ModuleReference, FrozenLinear] = {}
        # `deepcopy` substitutes `memo[id(x)]` for `x` instead of copying it.
        memo: dict[int, object] = {id(buffer): buffer for buffer in model.buffers()}
        self._shared_parameters = [(p, nn.Parameter(p.detach(), requires_grad=False)) for p in model.parameters()]
        memo |= {id(original): shared for original, shared in self._shared_parameters}
        folded_norms = set(statistics.batch_norms.values())
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            for reference in references:
                if reference in folded_norms:
                    memo[id(reference.module)] = nn.Identity()
                elif type(reference.layer) is nn.AdaptiveAvgPool2d and reference.layer.output_size in (1, (1, 1)):
                    memo[id(reference.module)] = layers.GlobalAveragePool()
                elif is_foldable(reference.layer):
                    memo[id(reference.module)] = self._layers[reference] = self._build_layer(reference, statistics)
                    copy_layer_attributes(reference.layer, self._layers[reference])
                elif reference.layer is not reference.module:
                    memo[id(reference.module)] = self._copy_base_layer(reference, memo)
        self.module = copy.deepcopy(model, memo).eval()

    def _build_layer(self, reference: ModuleReference, statistics: CalibrationStatistics) -> FrozenLayer:
        layer, (weight, bias) = reference.layer, compute_folded_weights(reference, self._batch_norms.get(reference))
        if layer is not reference.module:
            # These may be the base layer's own tensors, which `refresh` must not overwrite.
            weight, bias = weight.clone(), None if bias is None else bias.clone()
        if isinstance(layer, nn.Conv2d):
            is_unpadded = layer.padding in ((0, 0), "valid")
            if is_unpadded and (layer.stride, layer.dilation, layer.groups) == (layer.kernel_size, (1, 1), 1):
                return layers.FrozenPatchConv2d(weight, bias, self.dtype)
            return layers.FrozenConv2d(weight, bias, self.dtype, layer)
        if reference in statistics.pooled_layers:
            return layers.FrozenHead(weight, bias)
        token_count = statistics.token_counts.get(reference)
        return FrozenLinear(weight, bias, self.dtype, token_count, statistics.channel_statistics.get(reference))

    def _copy_base_layer(self, reference: ModuleReference, memo: dict[int, object]) -> nn.Module:
        layer = copy.deepcopy(reference.layer, memo)
        if isinstance(reference.module, OffsetLayer):
            parameter = nn.Parameter(reference.module.compute_parameter().clone(), requires_grad=False)
            setattr(layer, reference.module.parameter_name, parameter)
            self._layers[reference] = layer
        return layer

    def set_int8_mode(self, blocks: Sequence[nn.Module], mode: Int8Mode, *, compiled: bool) -> None:
        """Quantize the linear layers that are wide enough to gain from it.

        Args:
            blocks: The repeated blocks of `module`. Other layers stay in floating point.
            mode: Which matmuls run in int8.
            compiled: Whether the blocks are compiled, which makes quantization cheaper.
        """
        members, changed = set(chain.from_iterable(block.modules() for block in blocks)), {}
        min_width = get_min_int8_width(self.dtype, compiled=compiled) if mode else 0
        for reference, layer in self._layers.items():
            if isinstance(layer, FrozenLinear) and layer in members:
                layer_mode = mode if layer.width >= min_width else Int8Mode.NONE
                if layer_mode or layer.is_quantized:
                    layer.set_int8_mode(layer_mode)
                    changed[reference] = layer
        self.int8_mode = mode if any(layer.is_quantized for layer in changed.values()) else Int8Mode.NONE
        self._int8_only = {reference: layer for reference, layer in changed.items() if not layer.keep_float_weight}
        self._load_weights(changed)

    def restore_float_weights(self) -> None:
        """Reload the floating-point weights of quantized layers, which passes without a gradient need."""
        for layer in self._int8_only.values():
            layer.keep_float_weight = True
        self._load_weights(self._int8_only)
        self._int8_only = {}

    def refresh(self) -> bool:
        """Fold the reference model's trainable weights in again, in place and without host synchronization.

        Returns:
            `False`, with nothing updated, if a parameter's storage was replaced and so is no longer shared.
        """
        if any(original.data_ptr() != shared.data_ptr() for original, shared in self._shared_parameters):
            return False
        # A callback may unfreeze layers during a run.
        self._trainable |= {each for each in (*self._layers, *self._batch_norms.values()) if each.is_trainable()}
        self._load_weights(each for each in self._layers if self._trainable & {each, self._batch_norms.get(each)})
        return True

    @torch.no_grad()
    def _load_weights(self, references: Iterable[ModuleReference]) -> None:
        with torch.autocast(self._device.type, enabled=False):
            for batch in iterate_folded_weights(references, self._batch_norms):
                pairs: list[tuple[Tensor, Tensor]] = []
                for reference, (weight, bias) in batch.items():
                    if isinstance(layer := self._layers[reference], FrozenLayer):
                        pairs += layer.load_weights(weight, bias)
                    else:
                        sources = {"weight": weight, "bias": bias}
                        pairs += [(layer.get_parameter(key), each) for key, each in sources.items() if each is not None]
                _copy_tensors(pairs)


def _copy_tensors(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copy each source to its destination. `_foreach_copy_` takes one kernel if dtypes and layouts are uniform."""
    groups = defaultdict(list)
    for destination, source in pairs:
        # A copy onto shared storage would invalidate the tensors that autograd has saved.
        if destination.data_ptr() != source.data_ptr() or destination.is_meta:
            groups[destination.dtype, destination.stride() == source.stride()].append((destination, source))
    for group in groups.values():
        destinations, sources = zip(*group, strict=True)
        torch._foreach_copy_(destinations, sources)
