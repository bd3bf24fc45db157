"""Plain torch modules, and models with a single logit."""

import copy
import json
import shutil

import pytest
import torch
import transformers as hf
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_model
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from hf_roli import (
    AdversarialTrainer,
    AdversarialTrainingArguments,
    RoLICallback,
    RoliError,
    evaluate_robustness,
    load,
    prepare_model,
)
from hf_roli.runs.export import export_run
from tests import tiny
from tests.test_examples import run_example


class Network(nn.Module):
    """Its `base_model` collides with a property of transformers' models."""

    def __init__(self, logit_count=3, channel_count=3):
        super().__init__()
        layers = nn.Conv2d(channel_count, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU()
        self.base_model, self.output = nn.Sequential(*layers), nn.Linear(8, logit_count)
        self.register_buffer("mean", torch.tensor(0.5))

    def forward(self, images):
        return self.output(self.base_model(images - self.mean).mean(dim=(2, 3))).squeeze(1)


@pytest.fixture(autouse=True)
def seed_initialization():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def binary_photos(photos, tmp_path_factory):
    return shutil.copytree(photos, tmp_path_factory.mktemp("binary") / "photos", ignore=lambda *_: ["green"])


def make_arguments(directory, **settings):
    defaults = {"max_steps": 3, "per_device_train_batch_size": 8, "bf16": False, "disable_tqdm": True, "use_cpu": True}
    return AdversarialTrainingArguments(str(directory), **defaults | settings)


def train_and_save(model, args, images, **options):
    trainer = AdversarialTrainer(model, args, train_dataset=images, callbacks=[RoLICallback()], **options)
    trainer.train()
    trainer.save_model()
    return trainer


@pytest.mark.parametrize("method", ["lora", "own_peft_model", "full"])
def test_trained_weights_load_onto_the_module(photos, tmp_path, method):
    original, images, args = Network(), ImageFolder(photos, transforms.ToTensor()), make_arguments(tmp_path)
    model, state = copy.deepcopy(original), tiny.clone_state_dict(original)
    if method == "lora":
        model, _ = prepare_model(original, images.classes, "lora", args)
    elif method == "own_peft_model":
        model = get_peft_model(model, LoraConfig(target_modules=["base_model.3"], modules_to_save=["output"]))
    trainer = train_and_save(model, args, DataLoader(images), eval_dataset=Subset(images, [0, 20, 40]))
    pixels = tiny.make_pixels(size=16)
    expected, loaded = trainer.classifier.eval()(pixels), load(tmp_path, module=original)
    assert not torch.allclose(expected, original.eval()(pixels), atol=1e-3)
    torch.testing.assert_close(loaded(pixels), expected)
    assert loaded.labels == tiny.LABELS
    torch.testing.assert_close(original.state_dict(), state)
    assert "module=module" in (tmp_path / "README.md").read_text()
    if method != "lora":
        torch.testing.assert_close(model.eval()(pixels), expected)

    if method == "full":
        load_model(upstream := Network(), tmp_path / "model.safetensors")
    else:
        upstream = PeftModel.from_pretrained(copy.deepcopy(original), tmp_path)
        with pytest.raises(RoliError, match="base model Network have changed"):
            load(tmp_path, module=Network())
        with pytest.raises(RoliError, match="already has adapter layers"):
            load(tmp_path, module=upstream)
    torch.testing.assert_close(upstream.eval()(pixels), expected)
    assert evaluate_robustness(upstream, images, level="pgd", bf16=False)["clean_accuracy"] > 0.5
    with pytest.raises(RoliError, match=r"Build the Network in Python, and call hf_roli\.load"):
        export_run(tmp_path, tmp_path / "export")


def test_grayscale_single_logit_module_with_float_labels(tmp_path):
    labels = torch.arange(16.0).remainder(2)[:, None]
    images = TensorDataset(torch.rand(16, 1, 8, 12) / 4 + labels[..., None, None] * 0.7, labels)
    module, args = Network(1, channel_count=1), make_arguments(tmp_path, eps=1 / 255, learning_rate=1e-4)
    model, _ = prepare_model(module, ["0", "1"], "lora", args, image_shape=(1, 8, 12))
    results = train_and_save(model, args, images).evaluate_robustness(images, level="pgd")
    assert (results["robust_accuracy"], list(results["attack_size"])) == (1, [8, 12])
    pixels = images.tensors[0]
    probabilities = load(tmp_path, module=module)(pixels).softmax(dim=1)
    torch.testing.assert_close(
        probabilities[:, 1], PeftModel.from_pretrained(module, tmp_path).eval()(pixels).sigmoid()
    )


def test_robust_accuracy_of_a_single_logit_is_exact():
    module = nn.Sequential(nn.Flatten(), nn.Linear(48, 1), nn.Flatten(0))
    pixels, eps = torch.rand(40, 3, 4, 4) * 0.8 + 0.1, 0.02
    module[1].bias.data -= module(pixels).median().item() + 1e-3
    logits = module(pixels).detach()
    expected = (logits.abs() > eps * module[1].weight.abs().sum()).float().mean().item()
    results = evaluate_robustness(module, TensorDataset(pixels, (logits > 0).long()), eps=eps, bf16=False)
    assert 0 < expected < 1
    assert (results["clean_accuracy"], results["robust_accuracy"]) == (1, pytest.approx(expected))


@pytest.mark.parametrize(("family", "positive"), [("vit", "blue"), ("timm_vit", "LABEL_0")])
def test_transformers_model_keeps_its_single_logit(binary_photos, tmp_path, family, positive):
    config = tiny.CONFIGS[family]()
    config.update({"num_labels": 1, "id2label": {0: positive}})
    tiny.save_backbone(config, source := tmp_path / "source")
    images, pixels = ImageFolder(binary_photos), tiny.make_pixels(size=16)
    model = hf.AutoModelForImageClassification.from_pretrained(source)
    model = get_peft_model(model, LoraConfig(target_modules=["fc1"], modules_to_save=["classifier", "head"]))
    trainer = train_and_save(model, make_arguments(tmp_path / "run"), images)
    export_run(tmp_path / "run", tmp_path / "export")
    labels = ["not blue", "blue"] if positive == "blue" else ["blue", "red"]
    assert trainer.data.train.labels[0] == labels.index("blue")
    for name in ("run", "export"):
        loaded = load(tmp_path / name)
        assert loaded.labels == labels
        torch.testing.assert_close(loaded(pixels), trainer.classifier.eval()(pixels))
    (output,) = hf.pipeline("image-classification", str(tmp_path / "export"), device="cpu")(images.samples[0][0])
    expected = loaded(loaded.spec.pixels(images.samples[0][0])[None]).softmax(dim=1)[0, 1].item()
    assert output == {"label": labels[1], "score": pytest.approx(expected, abs=0.02)}


def test_mistakes_with_a_module_raise(photos, backbone, tmp_path):
    args, images = make_arguments(tmp_path), ImageFolder(photos, transforms.ToTensor())
    mixed_sizes = [(tiny.make_pixels(1, 8 + label)[0], label) for label in range(3)]
    normalized = [(pixels * 4 - 2, label) for label, pixels in enumerate(tiny.make_pixels(3))]
    for module, dataset, message in [
        (Network(5), images, "Give the module's last layer 3 outputs"),
        (Network(), mixed_sizes, "requires .* images of one size"),
        (Network(), normalized, r"must lie in \[0, 1\]"),
        (nn.Sequential(Network(3), nn.Sigmoid()), images, "multi-label models are not supported"),
        (nn.Sequential(Network(1), nn.Sigmoid()), images, "ends with a sigmoid, but its prediction is the sign"),
        (nn.Conv2d(3, 3, 1), images, "must return a tensor with one logit for each class"),
        (nn.Sequential(nn.Flatten(), nn.Linear(5, 3)), images, "fails on a batch of shape"),
    ]:
        with pytest.raises(RoliError, match=message):
            AdversarialTrainer(module, args, train_dataset=dataset).train()
    with pytest.raises(RoliError, match="module applies to a run that trained a plain torch module"):
        load(backbone(), module=Network())


def test_resnet_example(photos, tmp_path, monkeypatch, capsys):
    options = ["--weights=", "--size=16", "--epochs=1", "--level=pgd"]
    run_example(monkeypatch, "torchvision_resnet.py", photos, tmp_path, *options)
    assert json.loads((tmp_path / "results.json").read_text())["labels"] == tiny.LABELS
    assert (tmp_path / "adapter_model.safetensors").exists()
    assert "'label'" in capsys.readouterr().out


def test_single_logit_example(binary_photos, tmp_path, monkeypatch, capsys):
    run_example(monkeypatch, "single_logit.py", binary_photos, tmp_path)
    assert "clean 100%, robust 100%" in capsys.readouterr().out
