"""The threat model of training: a larger eps, L1, patches and unions."""

import json

import pytest
import torch

import hf_roli
from hf_roli import RoliError, ThreatModel
from hf_roli.attacks.gradient import build_pgd, build_training_attack, run_attack
from hf_roli.cli.main import main
from hf_roli.modeling.provenance import get_provenance
from hf_roli.trainer.adversary import Adversary
from hf_roli.trainer.context import TrainingContext
from tests import tiny
from tests.evaluation.models import Linear


@pytest.mark.parametrize("maximize_kl", [False, True])
@pytest.mark.parametrize(("norm", "eps"), [("l1", 3.0), ("patch", 9 / 64)])
def test_training_attack_takes_eps_from_its_tensor_and_raises_the_loss(norm, eps, maximize_kl):
    torch.manual_seed(0)
    model, threat = Linear(2), ThreatModel(norm, eps)
    images, labels = (
        torch.stack([torch.as_tensor(each) for each in column]) for column in zip(*model.sample(), strict=True)
    )
    attack = build_training_attack(
        threat.scale_eps(0.1), 2, noisy=False, maximize_kl=maximize_kl, eps=torch.tensor(eps)
    )
    adversarial = run_attack(model, attack, images, labels)
    torch.testing.assert_close(threat.compute_distance(adversarial, images), torch.full((40,), eps), atol=1e-3, rtol=0)
    # On two classes, the margin's gradient is constant.
    gradient = (model.weight[0] - model.weight[1]).detach().view(1, 3, 8, 8).expand_as(images)
    best = (threat.geometry.maximize_linear(gradient, images, eps) - images) * gradient
    assert ((adversarial - images) * gradient).sum(dim=(1, 2, 3)).abs().mean() > 0.7 * best.sum(dim=(1, 2, 3)).mean()


def test_eps_factor_scales_only_the_attack_of_stage_2(backbone, tmp_path, monkeypatch, log):
    def record_distance(context, batch, **options):
        adversarial = generate(context, batch, **options)
        distances.append((adversarial - batch.images).abs().max().item() * 255)
        return adversarial

    distances, generate = [], TrainingContext.generate_adversarial_examples
    monkeypatch.setattr(TrainingContext, "generate_adversarial_examples", record_distance)
    settings = {"eps": "4/255", "eps_factor": 1.5, "eps_ramp": 0.5, "max_steps": 4}
    trainer = tiny.make_trainer(backbone(), tmp_path, **settings)
    trainer.train()
    trainer.save_model()
    assert distances == pytest.approx([3, 6, 6, 6], abs=1e-3) and "at L-inf 6/255" in log.text
    assert trainer.evaluate_robustness(tiny.make_color_dataset(3, seed=1), level="pgd")["eps"] == 4 / 255
    assert get_provenance(hf_roli.load(tmp_path).model).threat == ThreatModel("linf", 4 / 255)


def test_adaptive_recipe_trains_on_a_larger_patch():
    threat, images = ThreatModel("patch", 4 / 64), torch.full((2, 3, 8, 8), 0.5)
    attack = build_training_attack(threat, 2, noisy=True, eps=torch.tensor(threat.eps))
    adversarial = run_attack(Linear(), attack, images, torch.tensor([0, 1]))
    assert threat.compute_distance(adversarial, images).tolist() == [9 / 64] * 2


def test_pgd_under_a_union_keeps_the_worst_case_per_image():
    model, union = Linear(2), ThreatModel.parse("linf+l2", [0.04, 0.4])
    rows = model.sample()
    images, labels = torch.stack([image for image, _ in rows]), torch.tensor([label for _, label in rows])
    for threat, worst in ((union, union.members[0]), (ThreatModel.parse("linf+l2", [0.01, 0.4]), union.members[1])):
        adversarial = threat.sanitize(run_attack(model, build_pgd(threat, 20), images, labels), images)
        assert torch.equal(model(adversarial).argmax(dim=1) == labels, model.is_robust(rows, worst.norm, worst.eps))


@pytest.mark.parametrize(("l2_eps", "expected"), [(0.5, ["l1", "linf", "l1"]), (0.7, ["l2", "l1", "linf"])])
def test_steps_alternate_between_norms_and_omit_an_implied_l2(backbone, tmp_path, monkeypatch, l2_eps, expected):
    norms, build_attack = [], Adversary.build_attack
    monkeypatch.setattr(
        Adversary,
        "build_attack",
        lambda self, **options: norms.append(self.threat.norm) or build_attack(self, **options),
    )
    tiny.make_trainer(backbone(), tmp_path, norm=["linf", "l2", "l1"], eps=["8/255", l2_eps, 12], max_steps=3).train()
    assert norms[:3] == expected


def test_union_run_is_stored_evaluated_and_described(backbone, photos, tmp_path):
    flags = [
        "--norm",
        "patch",
        "linf",
        "--eps",
        "10%",
        "4/255",
        "--max_steps",
        "2",
        "--level",
        "pgd",
        "--method",
        "linear",
    ]
    main(["train", "--model", str(backbone()), "--dataset", str(photos), "--output_dir", str(tmp_path), *flags])
    union = ThreatModel.parse("linf+patch", [4 / 255, 0.1])
    assert get_provenance(hf_roli.load(tmp_path)).threat == union
    results = json.loads((tmp_path / "results.json").read_text())
    assert [(each["norm"], each["eps"]) for each in results["per_norm"]] == [("linf", 4 / 255), ("patch", 0.1)]
    card = (tmp_path / "README.md").read_text(encoding="utf-8")
    assert "trained against the union of L-inf 4/255 and patch 10% (5 x 5 px) at 16 x 16 px" in card
    assert card.count("type: robust_accuracy") == 3 and "| patch 10% (5 x 5 px) |" in card


def test_unusable_patch_options_are_rejected_before_training(backbone, photos, tmp_path, capsys):
    with pytest.raises(RoliError, match="less than one pixel"):
        tiny.make_trainer(backbone(), tmp_path, norm="patch", eps=0.001)
    with pytest.raises(SystemExit):
        main(
            ["train", "--model", str(backbone()), "--dataset", str(photos), "--norm", "patch", "--level", "autoattack"]
        )
    assert "no attack for norm='patch'" in capsys.readouterr().err
