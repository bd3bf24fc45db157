import pytest
import torch
from torch import nn

from hf_roli import ThreatModel
from hf_roli.attacks.gradient import run_attack
from hf_roli.attacks.margin import TargetedMarginAttack


@pytest.mark.parametrize("class_count", [2, 4, 7])
@pytest.mark.parametrize(("norm", "eps", "dual"), [("linf", 0.02, 1), ("l2", 0.1, 2)])
def test_attack_finds_the_exact_robust_set_of_a_linear_model_with_saturated_softmax(class_count, norm, eps, dual):
    torch.manual_seed(0)
    model, threat = nn.Sequential(nn.Flatten(), nn.Linear(48, class_count)), ThreatModel(norm, eps)
    for parameter in model.parameters():
        parameter.data *= 1e4
    images = 0.2 + 0.6 * torch.rand(200, 3, 4, 4)
    model[1].bias.data -= model(images).mean(dim=0).detach()
    logits, weight = model(images), model[1].weight
    labels = logits.argmax(dim=1)
    slack = logits.amax(dim=1, keepdim=True) - logits - eps * (weight[labels, None] - weight).norm(dual, dim=2)
    found = run_attack(model, lambda each: TargetedMarginAttack(each, threat), images, labels)
    robust = model(found).argmax(dim=1) == labels
    assert threat.contains(found, images).all() and 0 < robust.sum() < 200
    assert torch.equal(robust, (slack >= 0).all(dim=1))
