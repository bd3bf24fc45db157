from functools import partial

import pytest
import torch
import torchattacks
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from hf_roli import ThreatModel
from hf_roli.attacks.gradient import build_pgd, build_training_attack, run_attack
from hf_roli.attacks.task import compute_kl_divergence
from tests import tiny

LABELS = torch.tensor([0, 1, 2, 0])


def build_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(144, 3))


@given(st.sampled_from(["linf", "l2"]), st.floats(0.01, 0.5), st.integers(1, 8))
def test_pgd_increases_loss_within_eps(norm, eps, steps):
    model, images, threat = build_model().eval(), tiny.make_pixels(size=8), ThreatModel(norm, eps)
    adversarial = run_attack(model, build_pgd(threat, steps), images, LABELS)
    assert threat.contains(adversarial, images).all()
    assert (threat.compute_distance(adversarial, images) > 0.8 * eps).all()
    assert F.cross_entropy(model(adversarial), LABELS) > F.cross_entropy(model(images), LABELS)


def test_nfgsm_exceeds_eps_but_stays_in_pixel_range():
    threat, images = ThreatModel(), tiny.make_pixels(size=8)
    adversarial = run_attack(build_model(), build_training_attack(threat, 1, noisy=True), images, LABELS)
    assert not threat.scale_eps(2).contains(adversarial, images).any()
    assert threat.scale_eps(3).contains(adversarial, images).all()


@given(st.sampled_from(["linf", "l2"]), st.floats(0.05, 0.5), st.integers(2, 6))
def test_trades_attack_increases_kl_divergence_within_eps_and_ignores_labels(norm, eps, steps):
    model, images, threat = build_model().eval(), tiny.make_pixels(size=8), ThreatModel(norm, eps)
    outputs = []
    for labels in (LABELS, LABELS.roll(1)):
        torch.manual_seed(0)
        outputs.append(
            run_attack(model, build_training_attack(threat, steps, noisy=False, maximize_kl=True), images, labels)
        )
    assert torch.equal(outputs[0], outputs[1]) and threat.contains(outputs[0], images).all()
    noise = threat.project(images + torch.randn_like(images), images)
    assert (
        compute_kl_divergence(model(outputs[0]), model(images)).sum()
        > compute_kl_divergence(model(noise), model(images)).sum()
    )


@pytest.mark.parametrize("attack", [build_pgd(ThreatModel(), 2), partial(torchattacks.CW, steps=10), torchattacks.APGD])
def test_attack_preserves_model_and_random_state(attack):
    model = build_model()
    model[2].eval()
    model[0].bias.requires_grad_(False)

    def get_state():
        return [m.training for m in model.modules()], [(p.requires_grad, p.grad) for p in model.parameters()]

    before, weights = get_state(), tiny.clone_state_dict(model)
    draws = []
    for _ in range(2):
        run_attack(model, attack, tiny.make_pixels(size=8), LABELS)
        draws.append(torch.rand(1))
    assert get_state() == before
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    # APGD reseeds the global generator.
    assert draws[0] != draws[1]
