import sys

import numpy as np
import pytest
import torch
from torch import nn

from hf_roli import RoliError, evaluate_robustness
from hf_roli.data.class_names import CIFAR_CLASSES
from hf_roli.evaluation.corruptions import CORRUPTIONS
from tests import tiny

NO_ATTACK = {"level": "pgd", "eps": 0}


class BrightnessClassifier(nn.Module):
    """CIFAR-10's class k is the grey level 25 k. The model lists the classes in reverse order."""

    labels = CIFAR_CLASSES[10][::-1]

    def forward(self, images):
        return -(images.mean(dim=(1, 2, 3))[:, None] * 255 / 25 - torch.arange(9, -1, -1)).abs()


class ColorClassifier(nn.Module):
    labels = tiny.LABELS

    def __init__(self):
        super().__init__()
        self.inputs = []

    def forward(self, images):
        self.inputs.append(images.detach())
        return images.mean(dim=(2, 3)).flip(1)


@pytest.fixture
def cifar_c_directory(tmp_path):
    labels = np.tile(np.arange(20) % 10, 5).astype(np.uint8)
    np.save(tmp_path / "labels.npy", labels)
    for name in CORRUPTIONS:
        encoded_labels = labels.copy()
        if name == "fog":
            # Severity s turns the last s classes black.
            encoded_labels[labels >= 10 - np.repeat(np.arange(1, 6), 20)] = 0
        np.save(tmp_path / f"{name}.npy", np.broadcast_to(25 * encoded_labels[:, None, None, None], (100, 32, 32, 3)))
    return tmp_path


ROWS = [(torch.zeros(3, 32, 32), 9)] * 10


def test_published_corruptions_are_read_by_severity_and_class_name(cifar_c_directory):
    corruptions = evaluate_robustness(BrightnessClassifier(), ROWS, corruptions=cifar_c_directory, **NO_ATTACK)[
        "corruptions"
    ]
    assert corruptions["accuracy"].pop("fog") == pytest.approx([0.9, 0.8, 0.7, 0.6, 0.5])
    assert list(corruptions["accuracy"].values()) == [[1.0] * 5] * 18
    assert corruptions["mean_accuracy"] == pytest.approx(1 - 1.5 / 95)
    assert corruptions["num_samples"] == 10 and "published" in corruptions["source"]


def test_invalid_corruptions_directory_is_rejected(cifar_c_directory):
    with pytest.raises(RoliError, match="has 10 classes, but the model has 3"):
        evaluate_robustness(
            ColorClassifier(), tiny.make_color_dataset(3, 32), corruptions=cifar_c_directory, **NO_ATTACK
        )
    (cifar_c_directory / "snow.npy").write_bytes((cifar_c_directory / "snow.npy").read_bytes()[:999])
    with pytest.raises(RoliError, match="damaged"):
        evaluate_robustness(BrightnessClassifier(), ROWS, corruptions=cifar_c_directory, **NO_ATTACK)
    (cifar_c_directory / "snow.npy").unlink()
    with pytest.raises(RoliError, match=r"lacks snow\.npy"):
        evaluate_robustness(BrightnessClassifier(), ROWS, corruptions=cifar_c_directory, **NO_ATTACK)


def test_generated_corruptions_are_distinct_and_deterministic():
    inputs = []
    for seed in (1, 2):
        np.random.seed(seed)
        model = ColorClassifier()
        results = evaluate_robustness(model, tiny.make_color_dataset(3, 32), corruptions=True, **NO_ATTACK)
        assert np.random.random() == np.random.RandomState(seed).random()
        inputs.append(torch.stack(model.inputs[-95:]))
    assert torch.equal(*inputs) and len(inputs[0].unique(dim=0)) > 90
    assert results["corruptions"]["accuracy"]["jpeg_compression"] == [1.0] * 5
    assert len(results["corruptions"]["accuracy"]) == 19 and "ImageNet-C" in results["corruptions"]["source"]


def test_generated_corruptions_validate_size_and_dependency(monkeypatch):
    with pytest.raises(RoliError, match="32 px or more"):
        evaluate_robustness(ColorClassifier(), tiny.make_color_dataset(3, 16), corruptions=True)
    monkeypatch.setitem(sys.modules, "imagecorruptions", None)
    with pytest.raises(RoliError, match="corruptions extra"):
        evaluate_robustness(ColorClassifier(), tiny.make_color_dataset(3, 32), corruptions=True)
