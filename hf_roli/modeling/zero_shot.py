"""CLIP and SigLIP as classifiers, whose head is the text tower's embedding of the class names."""

import copy
import re
from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import Self

import torch
from timm.data import ImageNetInfo
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_outputs import ImageClassifierOutput

from hf_roli.data.class_names import build_label_maps, build_placeholder_labels
from hf_roli.utils.errors import RoliError, format_truncated_list

DEFAULT_PROMPT_TEMPLATE = "a photo of a {}."
# The classes in transformers that have both towers.
ZERO_SHOT_ARCHITECTURES = ("CLIPModel", "SiglipModel")
_TEXT_BATCH_SIZE = 64


def check_prompt_template(prompt_template: str) -> None:
    """Raise a `RoliError` unless `prompt_template` has a placeholder for the class name."""
    if not isinstance(prompt_template, str) or "{}" not in prompt_template:
        raise RoliError(
            f"prompt_template={prompt_template!r} has no {{}} for the class name. "
            f"Use one such as {DEFAULT_PROMPT_TEMPLATE!r}."
        )


def build_prompts(labels: Sequence[str], prompt_template: str) -> list[str]:
    """Build the text of each class.

    Args:
        labels: The class names. Underscores become spaces, and a WordNet id of ImageNet-1k becomes its first synonym.
        prompt_template: A sentence with `{}` in place of the class name.

    Returns:
        One prompt per class.
    """
    check_prompt_template(prompt_template)
    if isinstance(labels, str) or len(labels) < 2 or list(labels) == build_placeholder_labels(len(labels)):
        raise RoliError(
            "A zero-shot model needs the names of two or more classes, and has none of its own. Use a dataset with "
            "class names, or pass a list of them as labels (--labels)."
        )
    has_wordnet_ids = any(re.fullmatch(r"n\d{8}", label) for label in labels)
    synonyms = ImageNetInfo().label_descriptions(as_dict=True) if has_wordnet_ids else {}
    names = [synonyms[label].partition(",")[0] if label in synonyms else label.replace("_", " ") for label in labels]
    return [prompt_template.replace("{}", name) for name in names]


class _TextTower:
    """The rest of the original model. It is not a submodule, so it is never trained, copied or moved to a device."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model, self.tokenizer = _replace_vision_model(model, None), tokenizer

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @torch.no_grad()
    def encode_prompts(self, prompts: Sequence[str]) -> Tensor:
        """Get the unit-norm embeddings of `prompts`, with shape `(prompts, features)`."""
        config = self.model.config
        max_length, embeddings = config.text_config.max_position_embeddings, []
        # SigLIP pools the last position, so it needs the padding that it was trained with.
        padding = "max_length" if config.model_type == "siglip" else True
        for batch in batched(prompts, _TEXT_BATCH_SIZE):
            tokens = self.tokenizer([*batch], padding=padding, truncation=True, max_length=max_length)
            inputs = tokens.convert_to_tensors("pt").to(self.model.text_model.device)
            embeddings.append(self.model.get_text_features(**inputs).pooler_output.float())
        return F.normalize(torch.cat(embeddings), dim=1)


def _replace_vision_model(model: PreTrainedModel, vision_model: nn.Module | None) -> PreTrainedModel:
    """Return a shallow copy of `model` with another image tower."""
    result = copy.copy(model)
    result._modules = {**model._modules, "vision_model": vision_model}
    return result


class ZeroShotClassifier(PreTrainedModel):
    """The image tower of CLIP or SigLIP under a head that `set_classes` computes from text.

    Only the image tower can be trained. With the head and the projection fixed, the trained classifier is still a
    zero-shot model, and is saved as one.

    Args:
        model: A `CLIPModel` or a `SiglipModel`, whose image tower is shared.
        tokenizer: Its tokenizer.
    """

    main_input_name = "pixel_values"
    # Updates to the patch embedding move every feature, which risks the alignment with the text tower.
    has_fixed_head = has_fixed_stem = True
    supports_gradient_checkpointing = _supports_sdpa = _supports_flash_attn = True
    projection: Tensor | None

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(copy.copy(model.config))
        self.post_init()
        self._text_tower = _TextTower(model, tokenizer)
        self.vision_model = model.vision_model
        projection = model.visual_projection.weight.detach() if hasattr(model, "visual_projection") else None
        self.register_buffer("projection", projection)
        feature_count = model.config.vision_config.hidden_size if projection is None else len(projection)
        self._set_head(build_placeholder_labels(2), None, torch.eye(2, feature_count))
        self.eval()

    def _set_head(self, labels: Sequence[str], prompt_template: str | None, weight: Tensor) -> None:
        self.class_embeddings = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        self.class_embeddings.weight = nn.Parameter(weight.to(self.vision_model.device), requires_grad=False)
        self.config.update({**build_label_maps(labels), "prompt_template": prompt_template})

    def set_classes(self, labels: Sequence[str], prompt_template: str | None = None) -> None:
        """Replace the head.

        Args:
            labels: The class names.
            prompt_template: A sentence with `{}` for the class name. Default: the current one, or else
                `DEFAULT_PROMPT_TEMPLATE`.
        """
        if prompt_template is None:
            prompt_template = self.config.prompt_template or DEFAULT_PROMPT_TEMPLATE
        embeddings = self._text_tower.encode_prompts(build_prompts(labels, prompt_template))
        _check_distinct_embeddings(labels, embeddings)
        # SigLIP's logit bias is equal for all classes, so it changes neither the prediction nor the softmax.
        scale = self._text_tower.model.logit_scale.exp().item() / embeddings.shape[1] ** 0.5
        self._set_head(labels, prompt_template, embeddings * scale)

    def forward(self, pixel_values: Tensor, **kwargs: object) -> ImageClassifierOutput:
        """Compute the scaled cosine similarity of each image in `pixel_values` with each class."""
        features = self.vision_model(pixel_values=pixel_values, **kwargs).pooler_output
        features = features if self.projection is None else F.linear(features, self.projection)
        # Unit RMS, like the input of other heads, so that small gradients do not underflow in 16 bits.
        return ImageClassifierOutput(
            logits=self.class_embeddings(F.normalize(features.float(), dim=1) * features.shape[1] ** 0.5)
        )

    def save_pretrained(self, save_directory: str | Path, *, headless: bool = False) -> None:
        """Save both towers and the tokenizer, as transformers' zero-shot pipeline loads them.

        Args:
            save_directory: Where to write.
            headless: Omit the class names and the prompt template from the config.
        """
        whole = _replace_vision_model(self._text_tower.model, self.vision_model)
        whole.config = copy.deepcopy(self.config)
        if headless:
            whole.config.update(build_label_maps(build_placeholder_labels(2)))
            del whole.config.prompt_template
        whole.save_pretrained(save_directory)
        self._text_tower.tokenizer.save_pretrained(save_directory)


def _check_distinct_embeddings(labels: Sequence[str], embeddings: Tensor) -> None:
    """Two classes with one prompt are tolerated among many: ImageNet has two named `crane`."""
    if torch.allclose(embeddings, embeddings[:1], atol=1e-6):
        raise RoliError(
            f"The prompts of the classes {format_truncated_list(labels)} have equal embeddings. "
            "Use distinct class names, and a prompt_template that fits the text tower's context."
        )


def find_zero_shot_model(model: nn.Module) -> ZeroShotClassifier | None:
    """Find the zero-shot classifier inside any wrappers.

    Args:
        model: Any module.

    Returns:
        The first one, or `None`.
    """
    return next((module for module in model.modules() if isinstance(module, ZeroShotClassifier)), None)


def get_prompt_template(model: nn.Module) -> str | None:
    """Return the prompt template of the zero-shot classifier in `model`, or `None` if it has no classes."""
    zero_shot = find_zero_shot_model(model)
    return None if zero_shot is None else zero_shot.config.prompt_template
