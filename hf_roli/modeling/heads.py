"""Find a model's classification head from its structure."""

import re

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_roli.modeling.torch_module import ModuleClassifier
from hf_roli.utils.errors import RoliError

# For a peft config, which never sees the model. Each name matches the end of a module's dotted path.
COMMON_HEAD_NAMES = (
    *("classifier", "cls_classifier", "distillation_classifier"),
    *("timm_model.head", "timm_model.head_dist", "timm_model.fc"),
)


def _find_transformers_model(model: nn.Module) -> tuple[str, PreTrainedModel]:
    """Return the outermost transformers model inside any wrappers, with the prefix of its modules' paths."""
    name, module = next(entry for entry in model.named_modules() if isinstance(entry[1], PreTrainedModel))
    return name and f"{name}.", module


def _has_logit_weight(module: nn.Module, model: PreTrainedModel) -> bool:
    """Test the weight's shape and not the class, since a surrogate model has linear layers of its own."""
    weight = None if isinstance(module, nn.Embedding) else module._parameters.get("weight")
    if weight is None or weight.ndim < 2:
        return False
    return len(weight) == model.config.num_labels and weight.shape[2:] in ((), (1, 1))


def _list_timm_classifiers(model: PreTrainedModel) -> list[str]:
    names = getattr(getattr(model, "timm_model", None), "pretrained_cfg", {}).get("classifier") or ()
    return [f"timm_model.{name}" for name in ([names] if isinstance(names, str) else names)]


def _remove_wrapper_names(path: str) -> str:
    return re.sub(r"\.(?:original_module|modules_to_save\.[^.]+|base_layer)", "", path)


def find_head_paths(model: nn.Module) -> list[str]:
    """Find the modules that make up the classification head.

    Args:
        model: A transformers image classification model, or a module that contains one.

    Returns:
        Their dotted paths within the transformers model. A distilled model has two.
    """
    _, inner = _find_transformers_model(model)
    if classifiers := _list_timm_classifiers(inner):
        # The classifier's parent may hold a norm too. peft cannot wrap a list of modules.
        parents = {path: ".".join(path.split(".")[:2]) for path in classifiers}
        lists = {parent for parent in parents.values() if isinstance(inner.get_submodule(parent), nn.ModuleList)}
        return list(dict.fromkeys(path if parent in lists else parent for path, parent in parents.items()))
    paths = [
        # Without the suffixes of peft's wrappers.
        re.split(r"\.(?:original_module|modules_to_save|base_layer|lora_)", name)[0]
        for name, module in inner.named_modules()
        if _has_logit_weight(module, inner)
    ]
    if isinstance(inner, ModuleClassifier):
        return paths[-1:]
    # A layer of the backbone may have as many outputs as there are classes.
    backbones = {
        name
        for name, child in inner.named_children()
        if any(isinstance(module, PreTrainedModel | nn.Conv2d) for module in child.modules())
    }
    children = dict.fromkeys(path.partition(".")[0] for path in paths)
    return [name for name in children if name not in backbones] or paths[-1:]


def list_head_names(model: nn.Module) -> set[str]:
    """List everything that belongs to the classification head.

    Args:
        model: A transformers image classification model, or a module that contains one.

    Returns:
        The dotted paths, within `model`, of the head's modules, parameters and buffers.
    """
    prefix, _ = _find_transformers_model(model)
    names: set[str] = set()
    for path in (prefix + path for path in find_head_paths(model)):
        head = model.get_submodule(path)
        for members in (head.named_modules(prefix=path), head.named_parameters(path), head.named_buffers(path)):
            names.update(name for name, _ in members)
    return names


def find_logit_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Find the layers that output logits, as opposed to a norm or a wrapper in the head.

    Args:
        model: A transformers image classification model, or a module that contains one.

    Returns:
        The head's linear layers and 1 x 1 convolutions that have one output per class, by dotted path within `model`.
    """
    prefix, inner = _find_transformers_model(model)
    # A hidden layer of a timm head may have as many outputs as there are classes.
    classifiers = tuple(prefix + path for path in _list_timm_classifiers(inner)) or ""
    return {
        name: module
        for path in find_head_paths(inner)
        for name, module in inner.get_submodule(path).named_modules(prefix=prefix + path)
        if _has_logit_weight(module, inner) and _remove_wrapper_names(name).startswith(classifiers)
    }


def pool_head_input(features: Tensor) -> Tensor:
    """Average the input of a head layer over its positions. SqueezeNet, for one, pools only after its head.

    Args:
        features: `(batch, features)`, `(batch, tokens, features)` or `(batch, features, height, width)`.

    Returns:
        Shape `(batch, features)`.
    """
    return features if features.ndim == 2 else features.mean(dim=1 if features.ndim == 3 else (2, 3))


def has_fixed_head(model: PreTrainedModel) -> bool:
    """Check whether the head of `model` must not be trained, as a zero-shot head that is made of text embeddings."""
    return getattr(model, "has_fixed_head", False)


def get_head_layers(model: PreTrainedModel) -> list[nn.Linear | nn.Conv2d]:
    """Find the trainable layers that output logits, and raise a `RoliError` if there is none.

    Args:
        model: A transformers or peft image classification model.

    Returns:
        One layer, or several for a distilled model. The layers of a model with `has_fixed_head` are frozen.
    """
    layers = [layer for layer in find_logit_layers(model).values() if isinstance(layer, nn.Linear | nn.Conv2d)]
    if has_fixed_head(model):
        return layers
    if trainable := [layer for layer in layers if layer.weight.requires_grad]:
        return trainable
    remedy = "With a custom PEFT config, list the head in modules_to_save" if layers else "Use another model"
    raise RoliError(f"The model has no trainable linear head ({', '.join(find_head_paths(model))}). {remedy}.")
