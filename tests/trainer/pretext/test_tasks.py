import numpy as np
import pytest
import torch

from hf_roli import RoliError
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.modeling.encoders import permute_tiles, split_into_tiles
from hf_roli.modeling.loading import load_model
from hf_roli.trainer.pretext.diversity import compute_diversity
from hf_roli.trainer.pretext.model import EnsembleAttackLoss, PretextModel, TaskClassifier
from hf_roli.trainer.pretext.tasks import TASKS
from tests import tiny

SPEC = PixelSpec((32, 32), (32, 32), (0.5,) * 3, (0.25,) * 3)


def make_model(directory, task, spec=SPEC):
    torch.manual_seed(0)
    return PretextModel(load_model(directory, ["a", "b"]), spec, TASKS[task]).eval()


def test_labels_describe_the_transform(backbone):
    rotation, jigsaw, selfie = make_model(backbone(), "ensemble").tasks
    images = tiny.make_pixels(8)
    turned, turns, _ = rotation.build_batch(images, None)
    assert all(torch.equal(a.rot90(int(k), (1, 2)), b) for a, k, b in zip(images, turns, turned, strict=True))
    puzzle, choices, _ = jigsaw.build_batch(images, None)
    assert torch.equal(permute_tiles(puzzle, 4, jigsaw.orders[choices].argsort(dim=1)), images)
    assert (jigsaw.orders[:, None] != jigsaw.orders).sum(dim=2).fill_diagonal_(16).min() >= 12
    laid_out, _, order = selfie.build_batch(images, None)
    row, column = divmod(int(order[3, 2]), 4)
    assert torch.equal(
        split_into_tiles(laid_out, 4)[3, 2], images[3, :, 8 * row : 8 * row + 8, 8 * column : 8 * column + 8]
    )


@pytest.mark.parametrize("task", ["rotation", "jigsaw"])
@pytest.mark.parametrize("size", [32, 30])
def test_labels_do_not_leak_without_image_content(backbone, task, size):
    (instance,) = make_model(backbone("resnet"), task, SPEC.for_small_images((size, size))).tasks
    batches = [instance.build_batch(torch.full((8, 3, size, size), 0.3), torch.arange(8)) for _ in range(300)]
    # Blank images come out alike, and neither an image's number nor its index in the batch tells its label.
    assert all(q.head_input is None and (q.images == batches[0].images[0]).all() for q in batches)
    labels = torch.stack([batch.labels for batch in batches])
    assert max(column.bincount().max() for column in labels.T) / 300 < instance.chance + 0.1
    assert (labels[:, 1:] - labels[:, :-1]).remainder(round(1 / instance.chance)).flatten().bincount().max() < 2100 * (
        instance.chance + 0.05
    )


def test_selfie_cannot_tell_its_candidates_by_their_position(backbone):
    model = make_model(backbone(), "selfie")
    images, _, order = model.tasks[0].build_batch(tiny.make_pixels(), None)
    classifier = TaskClassifier(model.encoders[0], model.tasks[0], order)
    swap = torch.tensor([2, 0, 3, 1, *range(4, 16)])
    torch.testing.assert_close(classifier(permute_tiles(images, 4, swap.repeat(4, 1))), classifier(images)[:, swap[:4]])
    blank = classifier(torch.full_like(images, 0.3))
    torch.testing.assert_close(blank.softmax(dim=1), torch.full_like(blank, 0.25))


@pytest.mark.parametrize("family", ["vit", "swin", "timm_vit", "resnet"])
@pytest.mark.parametrize("training", [False, True])
def test_selfies_visible_tiles_cannot_see_the_hidden_ones(backbone, family, training):
    model = make_model(backbone(family), "selfie").train(training)
    images, _, order = model.tasks[0].build_batch(tiny.make_pixels(), None)
    queries, _ = model.tasks[0].compute_queries(model.encoders[0](images.requires_grad_()), order)
    gradient = (
        split_into_tiles(torch.autograd.grad((queries * torch.randn_like(queries)).sum(), images)[0], 4)
        .abs()
        .sum((2, 3, 4))
    )
    assert (gradient[:, :4] == 0).all() and (gradient[:, 4:] > 0).all()


def test_selfie_has_seven_tiles_a_side_at_224_px(backbone):
    model = make_model(backbone("resnet"), "selfie", SPEC.for_photos((224, 224)))
    images, _, order = model.tasks[0].build_batch(tiny.make_pixels(2, 224), None)
    assert TaskClassifier(model.encoders[0], model.tasks[0], order)(images).shape == (2, 7, 7)


def test_non_square_images_have_no_rotation_task(backbone):
    with pytest.raises(RoliError, match="reveal their rotation"):
        make_model(backbone(), "rotation", SPEC.for_small_images((16, 24)))


def test_the_diversity_term_and_its_gradient_match_float64():
    rng = np.random.default_rng(0)
    weights, points = rng.normal(size=(3, 5, 12)) / 3, rng.normal(size=(3, 2, 12))

    def reference(weights, points):
        """Task t's loss is sum(tanh(W_t x)), whose gradient is known in closed form."""
        gradients = np.einsum("tnk,tkd->ntd", 1 - np.tanh(np.einsum("tkd,tnd->tnk", weights, points)) ** 2, weights)
        units = gradients / np.linalg.norm(gradients, axis=2, keepdims=True)
        return np.log(np.linalg.det(units @ units.transpose(0, 2, 1) + 1e-5 * np.eye(3)))

    def compute_finite_differences(function, values):
        steps = 1e-6 * np.eye(values.size).reshape(-1, *values.shape)
        return np.reshape([(function(values + s) - function(values - s)).sum() / 2e-6 for s in steps], values.shape)

    w, x = (torch.tensor(values, dtype=torch.float32, requires_grad=True) for values in (weights, points))
    images = list(x)
    term = compute_diversity(
        [(image @ matrix.T).tanh().sum(dim=1) for image, matrix in zip(images, w, strict=True)], images
    )
    term.sum().backward()
    np.testing.assert_allclose(term.detach(), reference(weights, points), atol=1e-5)
    np.testing.assert_allclose(
        w.grad, compute_finite_differences(lambda each: reference(each, points), weights), atol=1e-4
    )
    np.testing.assert_allclose(
        x.grad, compute_finite_differences(lambda each: reference(weights, each), points), atol=1e-4
    )


def test_the_term_has_its_weight_in_the_attack_and_in_the_loss(backbone):
    model = make_model(backbone(), "ensemble")
    batches = [task.build_batch(tiny.make_pixels(), None) for task in model.tasks]
    images = [(batch.images * 0.9).requires_grad_() for batch in batches]
    plain = model.compute_losses(batches, images, 0.0)
    term = model.compute_losses(batches, images, 1.0) - plain
    assert (term < -1e-4).all()
    torch.testing.assert_close(EnsembleAttackLoss(model, batches, 0.1)(torch.cat(images)), 3 * plain + 0.1 * term)
    halves = (plain.mean() + model(batches, None)) / 2
    torch.testing.assert_close(model(batches, images), halves)
    torch.testing.assert_close(model(batches, images, 0.1), halves + 0.1 * term.mean())
