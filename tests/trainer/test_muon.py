import copy

import timm.optim
import torch
from torch import nn

from hf_roli.trainer.optim.muon import Muon
from tests import tiny


def test_matrices_follow_timms_muon_and_the_rest_adamw():
    torch.manual_seed(0)
    layers = {
        "conv": nn.Conv2d(4, 8, 3),
        "one": nn.Linear(8, 8),
        "two": nn.Linear(8, 8),
        "tall": nn.Linear(4, 16),
        "head": nn.Linear(8, 5),
    }
    ours = nn.ModuleDict(layers)
    theirs = copy.deepcopy(ours)
    start = tiny.clone_state_dict(ours)
    matrices = [theirs[name].weight for name in ("conv", "one", "two", "tall")]
    rest = [parameter for parameter in theirs.parameters() if not any(parameter is matrix for matrix in matrices)]
    optimizers = (
        Muon(ours, ["head.weight"], list(start), 0.1, lr=0.01),
        timm.optim.Muon(matrices, lr=0.01, weight_decay=0.1, nesterov=True, ns_coefficients="original"),
        torch.optim.AdamW(rest, lr=0.01, weight_decay=0.1),
    )
    for _ in range(3):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            mine.grad = other.grad = torch.randn_like(mine)
        for optimizer in optimizers:
            optimizer.step()
    for name, expected in theirs.state_dict().items():
        assert (ours.state_dict()[name] - expected).norm() < 0.05 * (expected - start[name]).norm()


def test_optim_chooses_between_muon_and_trainers_own(backbone, tmp_path):
    def kind(**settings):
        return type(tiny.make_trainer(backbone(), tmp_path, **settings).create_optimizer())

    assert kind() is kind(recipe="paper", optim="muon") is Muon
    assert kind(recipe="paper") is kind(optim="adamw_torch") is torch.optim.AdamW
