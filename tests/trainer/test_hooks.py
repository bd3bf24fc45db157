"""The hooks of docs/extending.md: registered objectives, `compute_loss_func` and soft labels."""

import json
from dataclasses import replace

import pytest
import torch
from timm.data import Mixup
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate
from torchvision.transforms import v2

import hf_roli
from hf_roli import AdversarialTrainingArguments, Objective, RoliError
from hf_roli.cli.main import main
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.trainer.data import TrainingBatch
from hf_roli.trainer.objectives import OBJECTIVES, LossInputs
from tests import tiny

BUILTIN_NAMES = ["madry", "clean", "trades", "mart", "smoothing"]
PLUGIN = """
import hf_roli
calls = []
objective = hf_roli.Objective(lambda inputs: calls.append(1) or inputs.compute_cross_entropy(inputs.adversarial_logits))
"""


@pytest.fixture(autouse=True)
def restore_objectives():
    original = dict(OBJECTIVES)
    yield
    OBJECTIVES.clear()
    OBJECTIVES.update(original)


class ChannelImages(torch.utils.data.Dataset):
    """Each image is 1 in the channel of its class, so a mixed image's channel means are its soft label."""

    classes = tiny.LABELS

    def __len__(self):
        return 15

    def __getitem__(self, index):
        return torch.eye(3)[index % 3].view(3, 1, 1).repeat(1, 16, 16), index % 3


def collate_with(mix):
    return lambda rows: mix(*default_collate(rows))


def test_entry_point_gives_objective_a_command_line_name(backbone, photos, tmp_path, monkeypatch):
    (tmp_path / "loss_plugin.py").write_text(PLUGIN)
    (metadata := tmp_path / "loss_plugin-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: loss-plugin\nVersion: 1\n")
    entries = "[hf_roli.objectives]\nmine = loss_plugin:objective\nbroken = loss_plugin:missing\n"
    (metadata / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RoliError, match="smoothing, broken, mine; got 'other'"):
        AdversarialTrainingArguments(objective="other")
    with pytest.raises(RoliError, match="cannot be loaded from loss_plugin:missing"):
        AdversarialTrainingArguments(objective="broken")
    flags = "--objective mine --max_steps 2 --level pgd --max_eval_samples 3 --head_init ranli"
    main(f"train --model {backbone()} --dataset {photos} --output_dir {tmp_path / 'run'} {flags}".split())
    assert __import__("loss_plugin").calls == [1, 1]
    assert json.loads((tmp_path / "run" / "roli_config.json").read_text())["training"]["objective"] == "mine"
    del OBJECTIVES["mine"]
    assert hf_roli.load(tmp_path / "run").labels == tiny.LABELS


def test_invalid_registration_is_refused():
    with pytest.raises(RoliError, match="built-in objective"):
        hf_roli.register_objective("madry", Objective(F.cross_entropy))
    with pytest.raises(RoliError, match=r"Wrap its loss in hf_roli\.Objective"):
        hf_roli.register_objective("mine", F.cross_entropy)


@pytest.mark.parametrize("collator", [None, collate_with(v2.MixUp(num_classes=3))])
def test_compute_loss_func_receives_adversarial_logits_and_labels_as_given(backbone, tmp_path, collator):
    received, seen = [], []

    def compute_loss(outputs, labels, num_items_in_batch):
        received.append((outputs.logits.detach(), labels, num_items_in_batch))
        return F.cross_entropy(outputs.logits, labels)

    options = {"compute_loss_func": compute_loss, "data_collator": collator}
    trainer = tiny.make_trainer(backbone(), tmp_path, train=ChannelImages(), trainer=options, augment="none", eps=0.1)
    inputs = next(iter(trainer.get_train_dataloader()))
    trainer.model.register_forward_hook(lambda _, args, kwargs, output: seen.append(kwargs), with_kwargs=True)
    trainer.compute_loss(trainer.model.eval(), inputs)
    ((logits, labels, count),), adversarial = (
        received,
        trainer.classifier.spec.from_model_input(seen[-1]["pixel_values"]),
    )
    assert count == 8 and torch.equal(labels, inputs["soft_targets" if collator else "labels"])
    torch.testing.assert_close(logits, trainer.classifier(adversarial), atol=1e-4, rtol=0)
    assert F.cross_entropy(logits, labels) > F.cross_entropy(trainer.classifier(inputs["images"]), labels) + 1e-3


@pytest.mark.parametrize(
    "mix",
    [v2.CutMix(num_classes=3), v2.MixUp(num_classes=3), Mixup(label_smoothing=0, num_classes=3)],
    ids=["cutmix", "mixup", "timm"],
)
def test_soft_labels_follow_model_class_order_and_only_training_mixes(mix):
    images = ImageDataset(DataLoader(ChannelImages(), collate_fn=collate_with(mix)))
    images, spec = images.match_classes(["green", "red", "blue"]), PixelSpec((16, 16), (16, 16), (0,) * 3, (1,) * 3)
    batches = [images.load_training_batch(range(5), spec) for _ in range(8)]
    for pixels, targets in batches:
        torch.testing.assert_close(targets, torch.stack(pixels).mean(dim=(2, 3))[:, [1, 2, 0]])
    assert any(targets.amax(dim=1).min() < 0.9 for _, targets in batches)
    assert images.labels[:3] == [2, 0, 1]
    torch.testing.assert_close(images.load_batch(range(3), spec), [ChannelImages()[index][0] for index in range(3)])


@pytest.mark.parametrize(
    "settings",
    [*({"objective": name} for name in BUILTIN_NAMES), {"norm": "patch", "eps": 0.1}, {"norm": "linf+l1"}],
    ids=str,
)
def test_cutmix_reaches_every_objective(backbone, tmp_path, settings, monkeypatch):
    name, batches = settings.get("objective", "madry"), []
    objective = OBJECTIVES[name]
    spy = replace(objective, compute_loss=lambda inputs: batches.append(inputs.batch) or objective.compute_loss(inputs))
    monkeypatch.setitem(OBJECTIVES, name, spy)
    options = {"data_collator": collate_with(v2.CutMix(num_classes=3))}
    options |= {"unlabelled_dataset": tiny.make_color_dataset(4)} if name == "trades" else {}
    trainer = tiny.make_trainer(
        backbone(), tmp_path, train=ChannelImages(), trainer=options, augment="none", save_strategy="no", **settings
    )
    trainer.train()
    for batch in batches:
        torch.testing.assert_close(batch.targets[:7], batch.images.mean(dim=(2, 3))[:7])
        torch.testing.assert_close(batch.targets.sum(dim=1), torch.ones(len(batch.labels)))
    assert any(batch.targets[:7].amax(dim=1).min() < 1 for batch in batches)


@pytest.mark.parametrize("name", BUILTIN_NAMES)
def test_loss_uses_soft_labels_and_one_hot_equals_class_ids(name):
    logits, labels = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0)), torch.arange(6) % 4
    one_hot = F.one_hot(labels).float()

    def compute_loss(targets):
        batch = TrainingBatch(None, labels, None, targets, targets is not None)
        return OBJECTIVES[name].compute_loss(LossInputs(*logits, batch, 0.0, 6.0)).item()

    assert compute_loss(one_hot) == pytest.approx(compute_loss(None))
    assert compute_loss(0.6 * one_hot + 0.4 * one_hot.roll(1, 1)) != pytest.approx(compute_loss(None))


def test_dataset_may_store_soft_labels_but_not_of_another_width(backbone, tmp_path):
    rows = [(image, 0.7 * torch.eye(3)[label] + 0.1) for image, label in map(ChannelImages().__getitem__, range(8))]
    batch = next(iter(tiny.make_trainer(backbone(), tmp_path, train=rows).get_train_dataloader()))
    torch.testing.assert_close(batch["soft_targets"], 0.7 * torch.eye(3)[batch["labels"]] + 0.1)
    options = {"data_collator": collate_with(v2.CutMix(num_classes=5))}
    with pytest.raises(RoliError, match="each of the 3 classes"):
        tiny.make_trainer(backbone(), tmp_path, train=ChannelImages(), trainer=options).train()
