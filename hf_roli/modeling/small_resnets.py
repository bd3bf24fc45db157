"""ResNets with a stem for 32 px images, registered with timm. This module imports neither transformers nor peft."""

import timm
from timm.models import ResNet, register_model
from torch import nn


def _build_with_small_stem(name: str, options: dict[str, object]) -> ResNet:
    """The stem is a 3 x 3 convolution with stride 1 and no pooling, as Chen et al. (2020) use on CIFAR."""
    model = timm.create_model(name, **options)
    model.conv1 = nn.Conv2d(model.conv1.in_channels, model.conv1.out_channels, 3, padding=1, bias=False)
    model.maxpool = nn.Identity()
    return model


def resnet18_32px(pretrained: bool = False, **options: object) -> ResNet:
    """Build a randomly initialized ResNet-18 for 32 px images.

    Args:
        pretrained: Ignored, because no pretrained weights exist.
        **options: Arguments of `timm.create_model`.

    Returns:
        The model.
    """
    return _build_with_small_stem("resnet18", options)


def resnet50_32px(pretrained: bool = False, **options: object) -> ResNet:
    """Build a randomly initialized ResNet-50 for 32 px images.

    Args:
        pretrained: Ignored, because no pretrained weights exist.
        **options: Arguments of `timm.create_model`.

    Returns:
        The model.
    """
    return _build_with_small_stem("resnet50", options)


register_model(resnet18_32px)
register_model(resnet50_32px)
