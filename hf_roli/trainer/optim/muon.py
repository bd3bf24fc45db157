"""Muon (Jordan et al., 2024) for the backbone's matrices, and AdamW for the rest."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor, nn
from torch.optim import AdamW

from hf_roli.acceleration.graph_cache import GraphCache
from hf_roli.utils.devices import get_native_half_precision

MUON = "muon"
_MOMENTUM = 0.95
_NEWTON_SCHULZ_STEPS, _COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)


def _is_matrix(name: str, parameter: Tensor) -> bool:
    """Not a table of tokens or positions, and not a depthwise convolution."""
    return name.endswith("weight") and parameter.ndim > 1 and min(parameter.shape[:2]) > 1


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Run the Newton-Schulz iteration on `matrices` of shape `(count, rows, columns)`."""
    rows, columns = matrices.shape[1:]
    has_bf16 = get_native_half_precision(matrices.device) == torch.bfloat16
    if has_bf16 or max(rows, columns) < 2 * min(rows, columns):
        dtype = torch.bfloat16 if has_bf16 else torch.float32
        updates: Tensor = zeropower_via_newtonschulz(matrices, _NEWTON_SCHULZ_STEPS, [_COEFFICIENTS], dtype=dtype)
        return updates.to(matrices.dtype)
    # For LoRA's thin factors, iterating on the small Gram matrix is several times as fast. It needs fp32.
    gram = matrices.mT @ matrices if rows > columns else matrices @ matrices.mT
    square_norms = gram.diagonal(dim1=1, dim2=2).sum(dim=1).clamp(min=1e-14)[:, None, None]
    identity = torch.eye(gram.shape[1], device=gram.device)
    gram, factor, (a, b, c) = gram / square_norms, identity * square_norms.rsqrt(), _COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c).add_(identity, alpha=a)
        gram, factor = polynomial @ gram @ polynomial, polynomial @ factor
    return matrices @ factor.mT if rows > columns else factor @ matrices


def list_stored_head_names(model: nn.Module, head: set[str], optimizer_file: Path) -> set[str]:
    """List the matrices that AdamW updated in a checkpoint, whose parameter groups a resumed run must have.

    Args:
        model: The model whose trainable parameters are optimized.
        head: The names of the classification head's parameters.
        optimizer_file: The checkpoint's optimizer state, which need not exist.

    Returns:
        `head`, plus the parameters of every module named `head` if the checkpoint left them to AdamW too. Earlier
        releases did that, which includes the heads of pretext tasks.
    """
    if not optimizer_file.exists():
        return head
    groups = torch.load(optimizer_file, "cpu", weights_only=True, mmap=True)["param_groups"]
    stored_count = sum(len(group["params"]) for group in groups if group.get("muon"))
    matrices = {name for name, each in model.named_parameters() if each.requires_grad and _is_matrix(name, each)} - head
    named_heads = {name for name in matrices if ".head." in name}
    return head | named_heads if stored_count == len(matrices - named_heads) else head


class Muon(AdamW):
    """Updates each matrix along its orthogonalized momentum.

    timm's and torch's versions take one matrix at a time, which is three times as slow for LoRA's many small ones.

    Args:
        model: The model whose trainable parameters are optimized.
        head: The names of the head's parameters, which AdamW updates.
        decayed: The names of the parameters that weight decay applies to.
        weight_decay: The decoupled weight decay.
        use_cuda_graph: Whether to replay the matrices' update as a CUDA graph.
        **adamw: Arguments of `AdamW`, including `lr`.
    """

    def __init__(
        self,
        model: nn.Module,
        head: Collection[str],
        decayed: Collection[str],
        weight_decay: float,
        use_cuda_graph: bool = False,
        **adamw: Any,
    ) -> None:
        groups = defaultdict(list)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                groups[_is_matrix(name, parameter) and name not in head, weight_decay * (name in decayed)].append(
                    parameter
                )
        super().__init__(
            [{"params": group, "muon": muon, "weight_decay": decay} for (muon, decay), group in groups.items()],
            foreach=True,
            **adamw,
        )
        device = self.param_groups[0]["params"][0].device
        self._rate = torch.zeros((), device=device)
        self._graphs = GraphCache(device, "Optimizer steps") if use_cuda_graph else None

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update all parameters."""
        for group in self.param_groups:
            if matrices := [each for each in group["params"] if group["muon"] and each.grad is not None]:
                self._rate.fill_(group["lr"])
                self._update_group(matrices, group["weight_decay"])
        super().step()

    def _update_group(self, matrices: list[Tensor], decay: float) -> None:
        gradients = [matrix.grad for matrix in matrices if matrix.grad is not None]
        for matrix in matrices:
            if not self.state[matrix]:
                # AdamW requires a step count when it loads its state.
                self.state[matrix].update(momentum=torch.zeros_like(matrix), step=torch.zeros(()))
            # So that AdamW skips it.
            matrix.grad = None
        momenta = [self.state[matrix]["momentum"] for matrix in matrices]
        update = partial(_update_matrices, matrices, momenta, self._rate, decay)
        if self._graphs is None:
            update(gradients)
        else:
            # Loading or clearing the state replaces the momenta, and moving the model replaces its memory.
            self._graphs.run(update, gradients, (decay, *(each.data_ptr() for each in (*matrices, *momenta))))


def _update_matrices(
    matrices: list[Tensor], momenta: list[Tensor], rate: Tensor, decay: float, gradients: Sequence[Tensor]
) -> list[Tensor]:
    """Take one step in place, with the matrices of one shape in one batch. There are no outputs."""
    torch._foreach_lerp_(momenta, list(gradients), 1 - _MOMENTUM)
    torch._foreach_mul_(matrices, 1 - rate * decay)
    by_shape = defaultdict(list)
    for matrix, nesterov in zip(matrices, torch._foreach_lerp(list(gradients), momenta, _MOMENTUM), strict=True):
        by_shape[matrix.shape].append((matrix, nesterov))
    for shape, pairs in by_shape.items():
        directions = torch.stack([nesterov for _, nesterov in pairs]).flatten(2)
        # This matches the RMS of AdamW's update, so that one learning rate serves both (Liu et al., 2025).
        updates = _orthogonalize(directions) * (rate * 0.2 * max(directions.shape[1:]) ** 0.5)
        torch._foreach_sub_([matrix for matrix, _ in pairs], updates.reshape(-1, *shape).contiguous().unbind())
    return []
