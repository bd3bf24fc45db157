"""BatchNorm statistics during training."""

import torch
from accelerate.utils import broadcast
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector


def get_running_statistics(model: nn.Module) -> dict[str, Tensor]:
    """Get the running means and variances of `model`, by buffer name."""
    return {name: buffer for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))}


def broadcast_running_statistics(model: nn.Module) -> None:
    """Give every process the statistics of the main process, since those are the ones that are saved."""
    if statistics := list(get_running_statistics(model).values()):
        flat = broadcast(parameters_to_vector(statistics))
        torch._foreach_copy_(statistics, flat.split([tensor.numel() for tensor in statistics]))


def freeze_batch_norm(model: nn.Module, batch_size: int) -> None:
    """Put BatchNorm in eval mode if it is frozen, since an adapter omits its statistics, or if `batch_size` is 1."""
    for module in model.modules():
        is_batch_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
        if is_batch_norm and (batch_size == 1 or not any(p.requires_grad for p in module.parameters())):
            module.eval()
