"""A classification head for backbones that transformers has no classification class for, such as DINOv3 and ViT-MAE."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    AutoModel,
    PreTrainedConfig,
    PreTrainedModel,
    ViTConfig,
)
from transformers.modeling_outputs import ImageClassifierOutput
from transformers.utils import SAFE_WEIGHTS_NAME, cached_file

from hf_roli.utils.errors import RoliError

_HEAD_PREFIX = "classifier."


def has_classification_class(config: PreTrainedConfig) -> bool:
    """Return whether `AutoModelForImageClassification` accepts `config`."""
    return type(config) in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING


def convert_backbone_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Describe ViT-MAE's encoder as the ViT that it is without masking.

    Args:
        config: Any model's config.

    Returns:
        A `ViTConfig` for ViT-MAE, and otherwise `config`.
    """
    if config.model_type != "vit_mae":
        return config
    names = {each.name for each in fields(ViTConfig)} - {each.name for each in fields(PreTrainedConfig)}
    return ViTConfig(**{name: getattr(config, name) for name in names if hasattr(config, name)})


class BackboneForImageClassification(PreTrainedModel):
    """A linear head on a backbone's pooled output or, if it has none, on the mean of its last hidden state.

    Args:
        backbone: A model of `AutoModel`, whose config has the class names.
    """

    main_input_name = "pixel_values"
    _supports_sdpa = _supports_flash_attn = True

    def __init__(self, backbone: PreTrainedModel) -> None:
        if backbone.main_input_name != "pixel_values":
            raise RoliError(
                f"The model has model_type={backbone.config.model_type!r}, whose input is {backbone.main_input_name}. "
                "Use an image model."
            )
        super().__init__(backbone.config)
        self.post_init()
        self.backbone, self.supports_gradient_checkpointing = backbone, backbone.supports_gradient_checkpointing
        size = getattr(self.config, "image_size", 224)
        shape = getattr(self.config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)
        with torch.no_grad():
            feature_count = self.eval()._compute_features(torch.zeros(1, *shape)).shape[1]
        self.classifier = nn.Linear(feature_count, self.config.num_labels)

    def _compute_features(self, pixel_values: Tensor, **kwargs: object) -> Tensor:
        output = self.backbone(pixel_values=pixel_values, **kwargs)
        pooled: Tensor | None = getattr(output, "pooler_output", None)
        if pooled is not None:
            return pooled.flatten(1)
        hidden: Tensor = output.last_hidden_state
        return hidden.mean(dim=1 if hidden.ndim == 3 else (2, 3))

    def forward(self, pixel_values: Tensor, **kwargs: object) -> ImageClassifierOutput:
        """Compute the logits of `pixel_values`."""
        return ImageClassifierOutput(logits=self.classifier(self._compute_features(pixel_values, **kwargs)))

    def save_pretrained(self, save_directory: str | Path, *, headless: bool = False) -> None:
        """Save the backbone as `AutoModel` loads it, with the head's weights as additional keys.

        Args:
            save_directory: Where to write.
            headless: Omit the head.
        """
        head = {} if headless else self.classifier.state_dict(prefix=_HEAD_PREFIX)
        self.backbone.save_pretrained(save_directory, state_dict=self.backbone.state_dict() | head)
        if not headless:
            self.config.architectures = [type(self).__name__]
            self.config.save_pretrained(save_directory)


def load_backbone_classifier(
    name: str | Path, config: PreTrainedConfig, label_maps: Mapping[str, object], revision: str | None
) -> tuple[BackboneForImageClassification, list[str]]:
    """Load a backbone, with the head that was saved with it or a new one.

    Args:
        name: A directory or a Hub id.
        config: Its config.
        label_maps: The result of `build_label_maps` for a new head. Empty for the saved head.
        revision: The Hub revision.

    Returns:
        The fp32 model, and the keys that the checkpoint has no weights for.
    """
    has_saved_head = not label_maps and config.architectures == [BackboneForImageClassification.__name__]
    config.update(label_maps)
    backbone, loading_info = AutoModel.from_pretrained(
        name, config=config, revision=revision, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    model = BackboneForImageClassification(backbone)
    missing_keys = [f"backbone.{key}" for key in loading_info["missing_keys"]]
    if not has_saved_head:
        return model, sorted([*missing_keys, *model.classifier.state_dict(prefix=_HEAD_PREFIX)])
    stored = load_file(cached_file(name, SAFE_WEIGHTS_NAME, revision=revision))
    model.classifier.load_state_dict({key: stored[_HEAD_PREFIX + key] for key in model.classifier.state_dict()})
    return model, sorted(missing_keys)
