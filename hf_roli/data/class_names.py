"""Match a dataset's class names to a model's."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

from timm.data import ImageNetInfo

from hf_roli.utils.errors import RoliError, format_truncated_list
from hf_roli.utils.logging import logger

# In the order of class ids (Krizhevsky, 2009).
_CIFAR_10 = "airplane automobile bird cat deer dog frog horse ship truck"
_CIFAR_100 = """
apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel can castle
caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur dolphin elephant flatfish
forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle
mountain mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine
possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper snail snake spider squirrel streetcar
sunflower sweet_pepper table tank telephone television tiger tractor train trout tulip turtle wardrobe whale
willow_tree wolf woman worm
"""
CIFAR_CLASSES = {10: _CIFAR_10.split(), 100: _CIFAR_100.split()}


def build_placeholder_labels(count: int) -> list[str]:
    """Build transformers' default class names.

    Args:
        count: The number of classes.

    Returns:
        `LABEL_0`, `LABEL_1` and so on.
    """
    return [f"LABEL_{class_id}" for class_id in range(count)]


def build_label_maps(labels: Sequence[str], *, has_single_logit: bool = False) -> dict[str, object]:
    """Build the label fields of a model config.

    Args:
        labels: The class names.
        has_single_logit: Whether the model has one logit, that of the second of two classes.

    Returns:
        `num_labels`, `id2label` and `label2id`; for a single logit also `negative_label`.
    """
    if has_single_logit:
        return build_label_maps(labels[1:]) | {"negative_label": labels[0]}
    label2id = {name: index for index, name in enumerate(labels)}
    # A timm checkpoint keeps its own number of classes unless it is given num_labels.
    return {"num_labels": len(labels), "id2label": dict(enumerate(labels)), "label2id": label2id}


def build_binary_labels(positive: str, negative: str | None) -> list[str]:
    """Name the two classes of a model that has a single logit.

    Args:
        positive: The name of the logit in `id2label`.
        negative: The name of the other class, if it is recorded.

    Returns:
        The negative and the positive class.
    """
    if negative is None and [positive] == build_placeholder_labels(1):
        return build_placeholder_labels(2)
    return [f"not {positive}" if negative is None else negative, positive]


def normalize_numeric_label(name: str) -> str:
    """Strip the decimal point that pandas adds to an integer column with missing values.

    Args:
        name: A class name.

    Returns:
        `"1"` for `"1.0"`; any other name unchanged.
    """
    return re.sub(r"^(-?\d+)\.0+$", r"\1", name)


def sort_class_names(names: Sequence[str]) -> list[str]:
    """Order class names, which assigns their ids.

    Args:
        names: The class names.

    Returns:
        The names in numeric order if all are numbers, or else in text order.
    """
    are_numbers = all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in names)
    return sorted(sorted(names), key=float) if are_numbers else sorted(names)


def check_single_label(locations: Mapping[str, str]) -> None:
    """Refuse labels such as `blue|sky` that list several classes, and warn of those that may.

    Args:
        locations: Where each distinct label first occurs, for the message.
    """
    doubtful = []
    for label, location in locations.items():
        parts = [part for text in re.split(r"[|;,]", label) if (part := text.strip(" []'\""))]
        # A comma and a space also join synonyms, as in `tench, Tinca tinca`.
        is_list = re.search(r"[|;]|,(?! )|^\[", label) or all(part in locations for part in parts)
        if len(parts) > 1 and is_list:
            raise RoliError(
                f"{location} has the label {label!r}, which lists several classes. Multi-label data is not supported: "
                "keep one class per image, or rename a class whose name contains a separator."
            )
        if len(parts) > 1 or (" " in label and all(word in locations for word in label.split())):
            doubtful.append(repr(label))
    if doubtful:
        logger.warning(
            f"Each of these labels is read as one class, not as a list: {format_truncated_list(doubtful, 3)}."
        )


def match_unnamed_labels(labels: Sequence[int], classes: Sequence[str]) -> dict[int, int]:
    """Map the integer labels of a dataset without class names to a model's class ids.

    Args:
        labels: The distinct labels.
        classes: The model's class names.

    Returns:
        The class id for each label: the label itself, unless the classes are named by integers and those are meant.
    """
    names = [normalize_numeric_label(name) for name in classes]
    by_name = {int(name): class_id for class_id, name in enumerate(names) if name.isdecimal()}
    invalid = [label for label in labels if not 0 <= label < len(classes)]
    # Released runs have the classes 0, 1, 10, 11, 2 in this order.
    if len(by_name) == len(classes) and by_name.keys() >= set(labels) and (invalid or max(by_name) < len(classes)):
        return {label: by_name[label] for label in labels}
    if invalid:
        raise RoliError(f"The label {format_truncated_list(invalid)} is not a class id below {len(classes)}.")
    return {label: label for label in labels}


def match_class_ids(names: Sequence[str], used_ids: Sequence[int], classes: Sequence[str]) -> dict[int, int]:
    """Map a dataset's class ids to a model's, by class name.

    Args:
        names: The dataset's class names.
        used_ids: The dataset's class ids that need a match.
        classes: The model's class names.

    Returns:
        The model's class id for each of `used_ids`.
    """
    names, classes = ([normalize_numeric_label(name) for name in class_list] for class_list in (names, classes))
    if _is_same_class_list(names, classes):
        return {label: label for label in used_ids}
    if all(name.isdecimal() and int(name) < len(classes) for name in names) and not any(map(str.isdecimal, classes)):
        return {label: int(names[label]) for label in used_ids}
    if list(classes) == build_placeholder_labels(len(classes)) and not set(names) <= set(classes):
        if len(names) != len(classes):
            raise RoliError(
                f"The model's id2label does not name its {len(classes)} classes, so the dataset's "
                f"{len(names)} cannot be matched. Name the dataset's classes by the model's class ids."
            )
        return {label: label for label in used_ids}
    # A single-logit model may name only its positive class.
    if len(names) == 2 and classes == build_binary_labels(classes[-1], None) and classes[0] not in names:
        is_positive = [_normalize_name(name) == _normalize_name(classes[1]) for name in names]
        if sum(is_positive) == 1:
            return {label: int(is_positive[label]) for label in used_ids}
    # TensorFlow's ImageNet models, such as MobileNet, have an extra first class.
    if len(classes) == 1001 and "tench" in classes[1] and classes[0] not in names:
        return {label: class_id + 1 for label, class_id in match_class_ids(names, used_ids, classes[1:]).items()}
    if len(classes) == 1000 and "tench" in classes[0] and all(re.fullmatch(r"n\d{8}", name) for name in names):
        classes = ImageNetInfo().label_names()
    matches = _match_by_name([names[label] for label in used_ids], classes)
    return {label: matches[names[label]] for label in used_ids}


def _is_same_class_list(dataset_classes: Sequence[str], model_classes: Sequence[str]) -> bool:
    """Tolerate 1% of differing names: some copies of ImageNet name the second `crane` class `crane2`."""
    if len(dataset_classes) != len(model_classes):
        return False
    mismatches = [name for name, model_name in zip(dataset_classes, model_classes, strict=True) if name != model_name]
    return len(mismatches) <= len(model_classes) // 100 and set(model_classes).isdisjoint(mismatches)


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("_", " ").strip().casefold()


def _match_by_name(names: Sequence[str], classes: Sequence[str]) -> dict[str, int]:
    """Map names to class ids. Without an exact match, `Tinca_tinca` matches `tench, Tinca tinca`."""
    exact: dict[str, set[int]] = {}
    normalized: dict[str, set[int]] = {}
    for class_id, name in enumerate(classes):
        exact.setdefault(name, set()).add(class_id)
        for synonym in (name, *name.split(",")):
            normalized.setdefault(_normalize_name(synonym), set()).add(class_id)
    matches = {name: exact.get(name) or normalized.get(_normalize_name(name), set()) for name in names}
    if unknown := [repr(name) for name, class_ids in matches.items() if not class_ids]:
        missing, available = format_truncated_list(unknown), format_truncated_list([*map(repr, classes)])
        raise RoliError(f"The model has no class {missing}. Use its class names: {available}.")
    for name, class_ids in matches.items():
        if len(class_ids) > 1:
            candidates = format_truncated_list([f"{classes[i]!r} (class {i})" for i in sorted(class_ids)])
            raise RoliError(f"The class name {name!r} matches several model classes: {candidates}.")
    return {name: min(class_ids) for name, class_ids in matches.items()}
