"""Randomly initialized models, named `random:NAME`."""

from collections.abc import Mapping

import timm
from transformers import AutoConfig, AutoModel, AutoModelForImageClassification, PreTrainedModel, TimmWrapperConfig

from hf_roli.modeling.backbones import BackboneForImageClassification, convert_backbone_config, has_classification_class
from hf_roli.modeling.small_resnets import resnet18_32px, resnet50_32px

RANDOM_INIT_PREFIX = "random:"
SMALL_RESNETS = (resnet18_32px.__name__, resnet50_32px.__name__)


def build_random_model(name: str, label_maps: Mapping[str, object]) -> PreTrainedModel:
    """Build an architecture with random weights.

    Args:
        name: A model directory, a Hub id or one of `SMALL_RESNETS`.
        label_maps: The result of `build_label_maps`.

    Returns:
        An fp32 model in evaluation mode.
    """
    if name in SMALL_RESNETS:
        config = TimmWrapperConfig(architecture=name)
    else:
        config = convert_backbone_config(AutoConfig.from_pretrained(name, trust_remote_code=False))
    config.update(label_maps)
    if has_classification_class(config):
        model = AutoModelForImageClassification.from_config(config, dtype="float32", trust_remote_code=False)
    else:
        model = BackboneForImageClassification(AutoModel.from_config(config, dtype="float32", trust_remote_code=False))
    if hasattr(model, "timm_model"):
        # transformers overwrites timm's weight initialization with one intended for the head.
        options = {**(config.model_args or {}), "num_classes": config.num_labels}
        model.timm_model = timm.create_model(config.architecture, **options)
    model.config.name_or_path = f"{RANDOM_INIT_PREFIX}{name}"
    return model.eval()
