"""Every inherited option either takes effect or is refused."""

import dataclasses
import inspect
import re
import sys

import pytest
import torch
from transformers import Trainer, TrainingArguments

from hf_roli import AdversarialTrainer, AdversarialTrainingArguments, RoliError
from hf_roli.trainer.unsupported import UNSUPPORTED_ARGUMENTS
from tests import tiny

# Read only by the feature that another option enables, or while the arguments are constructed.
CONDITIONAL = re.compile(
    r"(ddp|hub|trackio|torch_compile|(gradient|activation)_checkpointing)_\w+|project|run_name|tf32|local_rank"
    r"|do_train|do_eval|log_level_replica|log_on_each_node|restore_callback_states_from_checkpoint|ignore_data_skip"
)


def test_every_field_is_read_during_a_run_or_refused(backbone, tmp_path, monkeypatch):
    read = set()

    def record_access(args, name):
        # Serializing reads every field.
        if sys._getframe(1).f_code.co_name not in ("to_dict", "__post_init__", "check_supported", "_asdict_inner"):
            read.add(name)
        return object.__getattribute__(args, name)

    monkeypatch.setattr(AdversarialTrainingArguments, "__getattribute__", record_access, raising=False)
    options = {"validation": tiny.make_color_dataset(6, seed=1), "eval_steps": 2}
    tiny.make_trainer(backbone(), tmp_path, "lora", "roli", **options).train()
    names = {field.name for field in dataclasses.fields(TrainingArguments)}
    assert not {name for name in names - read - UNSUPPORTED_ARGUMENTS.keys() if not CONDITIONAL.fullmatch(name)}


@pytest.mark.parametrize("name", UNSUPPORTED_ARGUMENTS)
def test_unsupported_field_is_refused_and_documented(tmp_path, name):
    with pytest.raises(RoliError, match=f"{name}='other' is not supported"):
        AdversarialTrainingArguments(str(tmp_path), **{name: "other"})
    assert f"`{name}`" in (tiny.ROOT / "docs/training.md").read_text()


@pytest.mark.parametrize("variable", ["ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"])
def test_sharding_from_the_launcher_is_refused(tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, "true")
    with pytest.raises(RoliError, match=variable):
        AdversarialTrainingArguments(str(tmp_path))


def test_optimizer_arguments_that_muon_would_ignore_are_refused(backbone, tmp_path):
    with pytest.raises(RoliError, match="do not apply to optim='muon'"):
        tiny.make_trainer(backbone(), tmp_path, optim_args="momentum=0.5")


def test_every_constructor_argument_takes_effect_or_is_refused(backbone, tmp_path):
    calls = []
    hooks = {
        "compute_metrics": lambda prediction: calls.append("compute_metrics") or {},
        "preprocess_logits_for_metrics": lambda logits, _: calls.append("preprocess_logits_for_metrics") or logits,
        "optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.1}),
    }
    trainer = tiny.make_trainer(backbone(), tmp_path, validation=tiny.make_color_dataset(3, seed=1), trainer=hooks)
    trainer.train()
    assert len(set(calls)) == 2 and isinstance(trainer.optimizer.optimizer, torch.optim.SGD)
    with pytest.raises(RoliError, match="model_init is not supported"):
        tiny.make_trainer(backbone(), tmp_path, trainer={"model_init": lambda: None})
    optimizer, args = torch.optim.SGD(trainer.model.parameters()), AdversarialTrainingArguments(str(tmp_path))
    given = AdversarialTrainer(trainer.model, args, None, trainer.train_dataset, optimizers=(optimizer, None))
    assert given.create_optimizer() is optimizer
    covered_elsewhere = "self model args data_collator train_dataset eval_dataset processing_class callbacks"
    expected = {*covered_elsewhere.split(), *hooks, "model_init", "compute_loss_func", "optimizers"}
    assert set(inspect.signature(Trainer.__init__).parameters) <= expected


def test_custom_loss_receives_the_adversarial_logits(backbone, tmp_path):
    def compute_loss(outputs, labels, num_items_in_batch):
        assert outputs["logits"].shape == (num_items_in_batch, 3) == (len(labels), 3)
        return outputs.logits[:, 0].mean()

    settings = {"trainer": {"compute_loss_func": compute_loss}, "optim": "sgd", "learning_rate": 0.1}
    trainer = tiny.make_trainer(backbone(), tmp_path, "linear", **settings)
    trainer.train()
    bias = trainer.model.classifier.bias
    assert bias[0] < 0 and not bias[1:].any()
    with pytest.raises(RoliError, match="compute_loss_func replaces the loss"):
        tiny.make_trainer(backbone(), tmp_path, objective="trades", **settings)
