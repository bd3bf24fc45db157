"""Logistic regression of the head on clean features."""

import torch
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import broadcast
from torch import Tensor, nn

from hf_roli.modeling.classifier import capture_head_inputs
from hf_roli.trainer.checks import check_finite
from hf_roli.trainer.context import TrainingContext
from hf_roli.trainer.optim.linear_head import fit_linear_head
from hf_roli.utils.logging import create_progress_bar
from hf_roli.utils.modes import freeze_model


def fit_logistic_regression(
    context: TrainingContext, layers: list[nn.Linear | nn.Conv2d], loader: DataLoaderShard
) -> None:
    """Fit each head layer to its input features, and write the result in place.

    Args:
        context: The run.
        layers: The head's linear layers, in the order in which they run.
        loader: The images to fit.
    """
    *features, labels = _extract_features(context, loader)
    check_finite(features, context.model, context.config, step=0)
    for layer, inputs in zip(layers, features, strict=True):
        weight, bias = fit_linear_head(inputs, labels, len(layer.weight))
        with torch.no_grad():
            for parameter, values in ((layer.weight, weight), (layer.bias, bias)):
                if parameter is not None:
                    parameter.copy_(broadcast(values.to(parameter).reshape_as(parameter).contiguous()))


def _extract_features(context: TrainingContext, loader: DataLoaderShard) -> list[Tensor]:
    """Get the input of each head layer, and last the labels, for all images on every process."""
    model, batches = context.executors.reference, []
    bar = create_progress_bar("Features", len(loader), disable=context.config.disable_tqdm, leave=False)
    with freeze_model(model), bar:
        for batch in loader:
            with capture_head_inputs(context.model) as features:
                model(context.add_noise(batch["images"]))
            # A class token is a view that would keep all other tokens in memory.
            columns = [*(each.float().clone() for each in features), batch["labels"]]
            batches.append([context.accelerator.gather_for_metrics(column).cpu() for column in columns])
            bar.update()
    return [torch.cat(column) for column in zip(*batches, strict=True)]
