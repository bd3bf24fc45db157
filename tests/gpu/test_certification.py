"""Training for smoothing, certifying and serving on a GPU."""

import pytest
import torch

from hf_roli import certify, load
from hf_roli.acceleration.fallbacks import is_fallback
from tests import tiny
from tests.smoothing.test_certify import LinearModel, make_images

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_replayed_smoothing_step_draws_new_noise(backbone, tmp_path, log):
    images = [(torch.full((3, 32, 32), 0.5), 0)] * 7 + [(torch.full((3, 32, 32), 0.5), 1)]
    settings = {"use_cpu": False, "bf16": None, "max_steps": 8, "learning_rate": 0.0, "logging_steps": 1}
    settings |= {"train_sampling_strategy": "sequential", "save_strategy": "no"}
    trainer = tiny.make_trainer(backbone(), tmp_path, train=images, objective="smoothing", **settings)
    trainer.train()
    assert len({entry["loss"] for entry in trainer.state.log_history if "loss" in entry}) == 8
    assert not [record.message for record in log.records if is_fallback(record)]


@pytest.mark.parametrize("bf16", [False, True])
def test_certificate_is_served_in_its_precision(backbone, tmp_path, bf16):
    data, settings = tiny.make_color_dataset(9, seed=1), {"use_cpu": False, "bf16": None, "sigma": 0.1}
    trainer = tiny.make_trainer(
        backbone(), tmp_path, "lora", "roli", validation=data, objective="smoothing", **settings
    )
    trainer.train()
    trainer.save_model()
    certificate = trainer.certify(data, radius=0.05, bf16=bf16)
    assert certificate["device"] == "cuda" and certificate["num_certified"] > 4
    model = load(tmp_path).cuda()
    assert model.bf16 == bf16
    predictions = model.predict(data["image"])
    assert sum(each["label"] == tiny.LABELS[label] for each, label in zip(predictions, data["label"], strict=True)) > 4


def test_linear_model_is_certified_up_to_its_exact_radius():
    model = LinearModel()
    model.register_buffer("device_marker", torch.zeros(()))
    result = certify(model.cuda(), make_images([0.2, 0.24, 0.26, 0.5]), sigma=0.25)
    assert (result["device"], result["num_certified"]) == ("cuda", 2)
