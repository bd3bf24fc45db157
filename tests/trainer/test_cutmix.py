"""The built-in CutMix, and when the recipe applies it."""

from dataclasses import replace

import pytest
import torch

from hf_roli import AdversarialTrainingArguments, PretrainingArguments, RoliError
from hf_roli.modeling.loading import load_model
from hf_roli.trainer.cutmix import apply_cutmix
from hf_roli.trainer.data import TrainingBatch
from hf_roli.trainer.objectives import OBJECTIVES
from hf_roli.trainer.recipes import RecipeInputs
from tests import tiny


def make_channel_batch(count, size):
    """An image is 1 in the channel of its class, so its channel means are its exact label."""
    labels = torch.arange(count) % 3
    one_hot = torch.eye(3)[labels]
    return TrainingBatch(one_hot[:, :, None, None].expand(-1, -1, *size), labels, -one_hot)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("count", "size"), [(1, (8, 8)), (9, (1, 1)), (30, (7, 20))])
def test_labels_and_embeddings_are_mixed_by_the_pasted_area(seed, count, size):
    torch.manual_seed(seed)
    mixed = apply_cutmix(make_channel_batch(count, size), 1.0, 3)
    areas = mixed.images.mean(dim=(2, 3))
    torch.testing.assert_close(mixed.given_targets, areas)
    torch.testing.assert_close(mixed.teacher_embeddings, -areas)
    assert torch.equal(mixed.labels, areas.argmax(dim=1))


def test_soft_labels_are_mixed_too():
    torch.manual_seed(0)
    batch = make_channel_batch(30, (16, 16))
    mixed = apply_cutmix(replace(batch, soft_targets=0.1 - 0.7 * batch.teacher_embeddings), 1.0, 3)
    torch.testing.assert_close(mixed.targets, 0.1 + 0.7 * mixed.images.mean(dim=(2, 3)))


@pytest.mark.parametrize("probability", [0.25, 1.0])
def test_probability_is_per_image_and_a_region_covers_at_most_half(probability):
    torch.manual_seed(0)
    batch = make_channel_batch(900, (64, 64))
    own_areas = apply_cutmix(batch, probability, 3).targets.gather(1, batch.labels[:, None])
    # A third of the source images have the same class.
    assert (own_areas < 1).float().mean() == pytest.approx(probability * 2 / 3, abs=0.05)
    assert 0.48 < own_areas.min() < 0.55


@pytest.mark.parametrize("probability", [0.0, 1.0])
def test_objective_receives_the_mixed_batch(backbone, tmp_path, monkeypatch, probability):
    batches, objective = [], OBJECTIVES["madry"]
    spy = replace(objective, compute_loss=lambda inputs: batches.append(inputs.batch) or objective.compute_loss(inputs))
    monkeypatch.setitem(OBJECTIVES, "madry", spy)
    tiny.make_trainer(backbone(), tmp_path, cutmix_probability=probability).train()
    assert {batch.targets.ndim == 2 and batch.targets.amax(dim=1).lt(1).any().item() for batch in batches} == {
        bool(probability)
    }


@pytest.mark.parametrize(
    ("changes", "probability", "epochs"),
    [
        ({}, 0.5, 20),
        ({"has_unlabelled": False}, 0.0, 10),
        ({"has_custom_loss": True}, 0.0, 20),
        ({"is_downsampled": False}, 0.0, 20),
    ],
)
def test_recipe_mixes_photos_if_there_are_unlabelled_images(backbone, tmp_path, changes, probability, epochs):
    inputs = RecipeInputs("bias", "roli", load_model(backbone()), 714, is_downsampled=True, is_on_cpu=True)
    inputs = replace(inputs, **{"has_unlabelled": True} | changes)
    values = AdversarialTrainingArguments(str(tmp_path)).get_recipe_values(inputs)
    assert (values["cutmix_probability"], values["num_train_epochs"]) == (probability, epochs)


@pytest.mark.parametrize(
    ("arguments_class", "probability", "message"),
    [(AdversarialTrainingArguments, 50, "must be a fraction"), (PretrainingArguments, 0.5, "applies to fine-tuning")],
)
def test_invalid_probability_is_refused(tmp_path, arguments_class, probability, message):
    with pytest.raises(RoliError, match=f"cutmix_probability {message}"):
        arguments_class(str(tmp_path), cutmix_probability=probability)
