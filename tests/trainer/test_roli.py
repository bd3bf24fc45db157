import pytest
import torch
import transformers as hf
from datasets import ClassLabel

from hf_roli import RoLICallback
from hf_roli.modeling.heads import list_head_names
from hf_roli.trainer.context import TrainingContext
from hf_roli.trainer.head_init import regression
from hf_roli.trainer.recipes import HEAD_INITS
from tests import tiny


def run_stage_1(trainer):
    class Stop(hf.TrainerCallback):
        def on_epoch_begin(self, *args, **kwargs):
            raise InterruptedError

    before = tiny.clone_state_dict(trainer.model)
    trainer.add_callback(Stop)
    with pytest.raises(InterruptedError):
        trainer.train()
    return {name for name, tensor in trainer.model.state_dict().items() if not torch.equal(tensor, before[name])}


@pytest.mark.parametrize("recipe", ["auto", "paper"])
@pytest.mark.parametrize("head_init", HEAD_INITS)
@pytest.mark.parametrize(("family", "method"), [("vit", "vpt"), ("resnet", "full"), ("deit_distilled", "lora")])
def test_stage_1_fits_the_head_and_nothing_else(backbone, tmp_path, family, method, head_init, recipe):
    settings = {"recipe": recipe, "attack_steps": 1, "probe_steps": 9, "probe_learning_rate": 0.02}
    trainer = tiny.make_trainer(
        backbone(family), tmp_path, method, head_init, validation=tiny.make_color_dataset(9, seed=1), **settings
    )
    loss = trainer.evaluate()["eval_loss"]
    changed = run_stage_1(trainer)
    assert changed <= list_head_names(trainer.model) and bool(changed) == (head_init != "ranli")
    assert all(parameter.grad is None for parameter in trainer.model.parameters())
    assert (trainer.evaluate()["eval_loss"] < loss) == (head_init != "ranli")


@pytest.mark.parametrize(("head_init", "attacked"), [("roli", 5), ("stdli", 0)])
def test_paper_probe_is_as_long_as_stage_2_and_attacks_at_full_eps(
    backbone, tmp_path, monkeypatch, head_init, attacked
):
    trainer = tiny.make_trainer(backbone(), tmp_path, "lora", head_init, recipe="paper", max_steps=5)
    eps_values, attack = [], TrainingContext.generate_adversarial_examples
    monkeypatch.setattr(
        TrainingContext,
        "generate_adversarial_examples",
        lambda *args: eps_values.append(args[0].adversary.threat.eps) or attack(*args),
    )
    run_stage_1(trainer)
    assert eps_values == [8 / 255] * attacked


@pytest.mark.parametrize(("eps", "fractions"), [(1 / 255, (1, 1)), (0.9, (1 / 16, 1 / 4))])
def test_eps_warmup_starts_at_max_tolerated_eps(backbone, tmp_path, eps, fractions):
    trainer = tiny.make_trainer(backbone(), tmp_path, "lora", "roli", eps=eps)
    run_stage_1(trainer)
    assert fractions[0] <= trainer.adversary.schedule.ramp_start <= fractions[1]


def test_both_stages_log_clean_and_robust_accuracy(backbone, tmp_path, log):
    trainer = tiny.make_trainer(
        backbone(), tmp_path, "lora", "roli", validation=tiny.make_color_dataset(9), max_steps=6
    )
    trainer.train()
    lines = [
        line
        for line in log.messages
        if "clean," in line and "robust (targeted margin attack, L-inf 8/255, 9 images)" in line
    ]
    assert [line.partition(":")[0] for line in lines] == ["Stage 1, step 3", "Epoch 1", "Epoch 2"]
    assert trainer.state.global_step == 6


def test_regression_with_two_of_three_classes_present(backbone, tmp_path):
    two = tiny.make_color_dataset(30).filter(lambda row: row["label"] != 1)
    trainer = tiny.make_trainer(backbone(), tmp_path, "linear", train=two)
    head = trainer.model.classifier.modules_to_save["default"]
    regression.fit_logistic_regression(trainer.context, [head], trainer.get_test_dataloader(two))
    assert trainer.evaluate(two)["eval_clean_accuracy"] == 1
    # Validation labels are matched by name.
    renumbered = two.map(lambda row: {"label": 2 - row["label"]}).cast_column(
        "label", ClassLabel(names=tiny.LABELS[::-1])
    )
    assert trainer.evaluate(renumbered)["eval_clean_accuracy"] == 1


def test_the_papers_rates_follow_head_init_and_batch_size(backbone, tmp_path):
    settings = {"recipe": "paper", "per_device_train_batch_size": None, "gradient_accumulation_steps": 2}
    trainer = tiny.make_trainer(backbone(), tmp_path, **settings)
    args = trainer.args
    assert (args.train_batch_size, args.attack_steps, args.num_train_epochs, args.warmup_steps) == (64, 7, 20, 0.5)
    assert (args.learning_rate, args.weight_decay) == (1e-2 * 128 / 256, 1e-4)
    trainer.add_callback(RoLICallback())
    args.weight_decay = 0.3
    run_stage_1(trainer)
    assert (args.learning_rate, args.weight_decay) == (1e-3 * 128 / 256, 0.3)


def test_recipe_keeps_explicit_arguments(backbone, tmp_path):
    # Several of these equal the defaults of TrainingArguments.
    settings = {"learning_rate": 5e-5, "weight_decay": 0.0, "warmup_steps": 0, "attack_steps": 3, "optim": "adafactor"}
    args = tiny.make_trainer(backbone(), tmp_path, "linear", recipe="paper", **settings).args
    assert {name: getattr(args, name) for name in settings} == settings
    assert args.optim_args is None


def test_the_papers_linear_method_uses_sgd_with_momentum(backbone, tmp_path):
    optimizer = tiny.make_trainer(backbone(), tmp_path, "linear", recipe="paper").create_optimizer()
    assert isinstance(optimizer, torch.optim.SGD) and optimizer.defaults["momentum"] == 0.9
