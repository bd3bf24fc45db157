"""Which incorrect classes `strong` targets."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from hf_roli import ThreatModel, evaluate_robustness
from hf_roli.evaluation.attacks import LEVELS
from tests.evaluation.models import SHAPE, Linear

# Each allows the mean pixel to change by 8/255.
EPS = {"linf": 8 / 255, "l2": 8 / 255 * 192**0.5, "l1": 8 / 255 * 192}
ROWS = [(torch.full(SHAPE, 0.5), 0)]


class MeanPixelModel(nn.Module):
    """Class k trails class 0 by 1 + k / 10, and gains `gains[k]` when the mean pixel increases by 8/255."""

    def __init__(self, gains):
        super().__init__()
        self.gains = torch.tensor([gains.get(rank, 0.0) for rank in range(20)])
        self.offsets = torch.tensor([0.0] + [1 + rank / 10 for rank in range(1, 20)])

    def forward(self, images):
        return (images.flatten(1).mean(dim=1, keepdim=True) - 0.5) * 255 / 8 * self.gains - self.offsets


@pytest.mark.parametrize("norm", EPS)
@pytest.mark.parametrize("rank", [10, 19])
def test_class_below_the_top_nine_breaks_a_low_margin_sample(norm, rank):
    # The top nine classes lead every attack in the opposite direction.
    model = MeanPixelModel(dict.fromkeys(range(1, 10), 1.0) | {rank: -(1.05 + rank / 10)})
    results = evaluate_robustness(model, ROWS, norm=norm, eps=EPS[norm])
    assert [attack["name"] for attack in results["attacks"] if attack["broken"]] == [
        "targeted APGD on low-margin samples, ranks 10 to 19"
    ]


def test_refinement_targets_the_classes_with_the_smallest_margins(monkeypatch):
    def record_target(model, batch, steps):
        targets.append(batch.target_classes.item())
        return [batch.images]

    *stages, refinement = LEVELS["strong"].stages
    refinement = replace(refinement, runs=tuple(replace(run, search=record_target) for run in refinement.runs))
    monkeypatch.setitem(LEVELS, "strong", replace(LEVELS["strong"], stages=(*stages, refinement)))
    targets = []
    results = evaluate_robustness(MeanPixelModel({7: 1.6, 12: -2.15}), ROWS, eps=EPS["linf"])
    # The margins are 0.05, 0.1 and, for the clean runner-up, 1.1.
    assert results["num_robust"] == 1 and targets == [12, 7, 1]


@pytest.mark.parametrize(("class_count", "is_listed"), [(10, False), (11, True)])
def test_stage_is_listed_only_if_its_classes_exist(class_count, is_listed):
    model = Linear(class_count)
    results = evaluate_robustness(model, model.sample(4))
    assert any("ranks 10 to 19" in attack["name"] for attack in results["attacks"]) == is_listed


def test_low_margin_stages_count_as_their_longest_run_in_the_default_sample_count():
    assert LEVELS["strong"].count_passes(ThreatModel("linf", 8 / 255)) == 100 + 100
