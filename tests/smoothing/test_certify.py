"""`certify` on a linear model, whose exact radius is the distance to its decision boundary."""

import csv
import json

import pytest
import torch
from torch import nn

from hf_roli import RoliError, SmoothedClassifier, certify
from hf_roli.data.preprocessing import PixelSpec
from tests import tiny

SHAPE = (3, 2, 2)


class LinearModel(nn.Module):
    """Class 1 is the side of brighter images. The margin is the signed distance to the boundary."""

    def forward(self, images):
        distance = (images - 0.5).flatten(1).sum(dim=1) / 12**0.5
        return torch.stack([torch.zeros_like(distance), distance], dim=1)


def make_images(distances):
    return [(torch.full(SHAPE, 0.5 + distance / 12**0.5), 1) for distance in distances]


def read_rows(directory):
    return list(csv.DictReader((directory / "certificates.csv").read_text().splitlines()))


def test_radii_exceed_exact_radius_at_most_at_failure_rate_over_1000_trials(tmp_path):
    # Half of the images are just inside the radius, where early stopping has the most chances of a false certificate.
    distances = [0.2499] * 500 + torch.linspace(-0.1, 0.6, 500).tolist()
    options = {"failure_probability": 0.05, "max_passes": 2000, "batch_size": 4096, "max_samples": 1000}
    result = certify(LinearModel(), make_images(distances), sigma=0.25, output_dir=tmp_path, **options)
    pairs = [(row, distance) for row, distance in zip(read_rows(tmp_path), distances, strict=True) if row["radius"]]
    exact_radii = [distance if row["prediction"] == row["label"] else -distance for row, distance in pairs]
    excess_count = sum(float(row["radius"]) > exact for (row, _), exact in zip(pairs, exact_radii, strict=True))
    assert 0 < excess_count <= 0.05 * 1000
    assert all(row["certified"] == "True" for row, distance in pairs if distance > 0.32)
    assert result["num_certified"] == sum(row["certified"] == "True" for row, _ in pairs)
    assert result["num_abstained"] == 1000 - len(pairs) > 0


def test_curve_brackets_exact_accuracy_and_is_tight_at_requested_radii():
    distances = torch.linspace(-0.2, 0.8, 21).add(0.025).tolist()
    result = certify(LinearModel(), make_images(distances), sigma=0.25, curve_radii=[0.5], batch_size=1024)
    assert [point["radius"] for point in result["curve"] if point["targeted"]] == [0.25, 0.5]
    for point in result["curve"]:
        exact = sum(distance > point["radius"] for distance in distances) / 21
        assert point["certified_accuracy"] <= exact <= point["max_accuracy"]
        assert point["certified_accuracy"] == exact or not point["targeted"]


def test_every_pass_has_new_unclamped_noise_and_is_counted():
    model, inputs = LinearModel(), []
    model.register_forward_pre_hook(lambda _, args: inputs.extend(args[0].flatten(1)))
    state = torch.get_rng_state()
    result = certify(model, make_images([0.3] * 3), sigma=0.5, max_passes=830, early_stopping=False, batch_size=16)
    noise = torch.stack(inputs) - make_images([0.3])[0][0].flatten()
    noise = noise[noise.any(dim=1)]
    assert len(noise.unique(dim=0)) == len(noise) == result["num_passes"] == 3 * 880
    assert noise.std() == pytest.approx(0.5, rel=0.02)
    assert torch.equal(state, torch.get_rng_state())


def test_interrupted_certification_resumes_to_same_result(tmp_path):
    model, images, sizes, limit = LinearModel(), make_images([0.1, 0.27, 0.4]), [], [float("inf")]

    def count_passes(_, args):
        sizes.append(len(args[0]))
        if sum(sizes) > limit[0]:
            raise KeyboardInterrupt

    model.register_forward_pre_hook(count_passes)
    expected = certify(model, images, sigma=0.25)
    sizes[:], limit[0] = [], expected["num_passes"] * 0.7
    with pytest.raises(KeyboardInterrupt):
        certify(model, images, sigma=0.25, output_dir=tmp_path)
    sizes.clear()
    assert certify(model, images, sigma=0.25, output_dir=tmp_path) == expected
    assert sum(sizes) < expected["num_passes"] / 2
    assert json.loads((tmp_path / "results.json").read_text()) == expected
    with pytest.raises(RoliError, match="already holds results"):
        certify(model, images, sigma=0.25, output_dir=tmp_path)


def test_two_processes_share_passes_and_give_result_of_one(tmp_path):
    def run():
        model, sizes = LinearModel(), []
        model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
        result = certify(model, make_images([0.1, 0.27, 0.4]), sigma=0.25, output_dir=tmp_path)
        assert 0.2 < sum(sizes) / result["num_passes"] < 0.8

    expected = certify(LinearModel(), make_images([0.1, 0.27, 0.4]), sigma=0.25)
    tiny.run_in_two_processes(run)
    assert json.loads((tmp_path / "results.json").read_text()) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": None}, "sigma is required"),
        ({"sigma": 0}, "sigma must be a number above zero"),
        ({"radius": -1}, "radius must be an L2 distance"),
        ({"radius": 1.0}, "radius=1 cannot be certified"),
        ({"curve_radii": [2]}, "curve_radii=2 cannot be certified"),
        ({"failure_probability": 0.95}, "failure_probability must be"),
        ({"max_passes": 0}, "max_passes must be"),
        ({"max_samples": 0}, "max_samples must be"),
    ],
)
def test_invalid_option_is_refused(options, message):
    with pytest.raises(RoliError, match=message):
        certify(LinearModel(), make_images([0.1]), **{"sigma": 0.25} | options)


def test_smoothed_classifier_draws_unpredictable_noise_unless_seeded():
    model, images = SmoothedClassifier(LinearModel(), 0.25), torch.full((20, *SHAPE), 0.5)

    def compute_votes():
        torch.manual_seed(0)
        return model(images).exp()

    assert not torch.equal(compute_votes(), compute_votes())
    model.seed = 1
    assert torch.equal(compute_votes(), compute_votes())
    torch.testing.assert_close(compute_votes().sum(dim=1), torch.ones(20))


def test_smoothed_classifier_is_certified_with_its_own_labels_and_size():
    spec = PixelSpec((2, 2), (2, 2), (0.0,) * 3, (1.0,) * 3)
    model = SmoothedClassifier(LinearModel(), 0.1, spec=spec, labels=["dark", "bright"])
    images = [(torch.full((3, 8, 8), 200, dtype=torch.uint8), 1)]
    result = certify(model, images)
    assert (result["labels"], result["attack_size"], result["sigma"]) == (["dark", "bright"], [2, 2], 0.1)
    with pytest.raises(RoliError, match="labels has 3 names"):
        certify(SmoothedClassifier(LinearModel(), 0.1, spec=spec, labels=tiny.LABELS), images)


def test_nan_under_noise_is_refused():
    model = LinearModel()
    model.register_forward_pre_hook(lambda _, args: args[0].pow(2.2))
    with pytest.raises(RoliError, match="returns NaN under noise"):
        certify(model, make_images([0.1]), sigma=0.25)


def test_single_logit_votes_by_its_sign():
    network = LinearModel()
    network.register_forward_hook(lambda module, args, logits: logits[:, 1])
    images = torch.stack([image for image, _ in make_images([-1.0, 1.0])])
    assert SmoothedClassifier(network, 0.1)(images).argmax(dim=1).tolist() == [0, 1]
