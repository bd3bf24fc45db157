"""Any peft config as a method, and the file of `--peft_config`."""

import json

import pytest
import torch
from peft import IA3Config, LoraConfig, PrefixTuningConfig, VeraConfig
from peft.tuners.tuners_utils import BaseTunerLayer

from hf_roli import AdversarialTrainingArguments, RoliError, load, prepare_model
from hf_roli.acceleration.surrogate import SurrogateModel
from hf_roli.modeling.classifier import Classifier
from hf_roli.modeling.loading import load_model, read_pixel_spec
from hf_roli.pipelines.training import configure_job, run_training
from hf_roli.tuners.config_file import read_peft_config
from hf_roli.tuners.methods import apply_method
from hf_roli.utils.modes import get_trainable_parameters
from tests import tiny
from tests.acceleration.test_precisions import OperationRecorder


def compute_logits_and_gradient(model):
    pixels = tiny.make_pixels().requires_grad_()
    logits = model(pixels)
    return logits, torch.autograd.grad(logits[:, 0].sum(), pixels)[0]


@pytest.mark.parametrize(("family", "method"), tiny.PEFT_CASES)
def test_surrogate_folds_the_current_adapter(backbone, family, method):
    model = apply_method(load_model(backbone(family), tiny.LABELS), tiny.PEFT_CONFIGS[method](), all_layers=True)
    classifier = Classifier(model, read_pixel_spec(model), tiny.LABELS).eval()
    surrogate = SurrogateModel(classifier, tiny.make_pixels(), 4, [torch.float32])
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.add_(0.05 * torch.randn_like(parameter))
    expected, weights = compute_logits_and_gradient(classifier), tiny.clone_state_dict(model)
    with OperationRecorder() as recorder:
        surrogate.refresh()
    # A CUDA graph cannot capture a read on the host, or a tensor that is created there.
    assert not {"_local_scalar_dense", "is_nonzero", "equal", "nonzero", "lift_fresh"} & set(recorder.names)
    assert not any(isinstance(module, BaseTunerLayer) for module in surrogate._folded.module.modules())
    torch.testing.assert_close(compute_logits_and_gradient(surrogate), expected, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    torch.testing.assert_close(compute_logits_and_gradient(classifier), expected, atol=0, rtol=0)


def test_config_keeps_its_targets_and_is_not_modified(backbone):
    config = LoraConfig(target_modules=["k_proj"], modules_to_save=["layernorm"])
    model = apply_method(load_model(backbone()), config)
    assert {name.rpartition(".")[2] for name in model.targeted_module_names} == {"k_proj"}
    assert model.active_peft_config.modules_to_save == ["classifier", "layernorm"]
    assert config.modules_to_save == ["layernorm"]


def test_ia3_scales_the_hidden_features_of_each_mlp(backbone):
    model = apply_method(load_model(backbone()), IA3Config(), all_layers=True)
    feedforward = [name for name, module in model.named_modules() if getattr(module, "is_feedforward", False)]
    assert [name.split("layers.")[1] for name in feedforward] == ["0.mlp.fc2", "1.mlp.fc2"]


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("resnet", VeraConfig(), "vera config does not fit ResNet"),
        ("vit", LoraConfig(target_modules=["absent"]), "lora config does not fit ViT: .*absent"),
        ("vit", LoraConfig(task_type="CAUSAL_LM"), "task_type='CAUSAL_LM' is for language models"),
        ("vit", PrefixTuningConfig(num_virtual_tokens=2), "PrefixTuningConfig .* is for language models"),
    ],
)
def test_unsuitable_config_raises(backbone, family, config, message):
    with pytest.raises(RoliError, match=message):
        apply_method(load_model(backbone(family)), config)


def test_file_is_yaml_or_a_saved_config(tmp_path):
    (tmp_path / "oft.yaml").write_text("peft_type: oft\neps: 1e-3\ncoft: true")
    config = read_peft_config(tmp_path / "oft.yaml")
    assert (config.peft_type, config.eps, config.coft) == ("OFT", 0.001, True)
    LoraConfig(r=3, inference_mode=True, base_model_name_or_path="other").save_pretrained(tmp_path)
    assert read_peft_config(tmp_path / "adapter_config.json") == LoraConfig(r=3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Cannot read --peft_config"),
        ("r: [", "Cannot read --peft_config"),
        ("r: 8", "has no `peft_type`"),
        ("peft_type: lorra", "must be one of .*LORA.*; got 'LORRA'"),
        ("peft_type: LORA\nrank: 8", "has rank, which LoraConfig does not accept"),
        ("peft_type: OFT\nr: 4\noft_block_size: 4", "is invalid: "),
    ],
)
def test_invalid_file_raises_before_the_run_starts(tmp_path, text, message):
    if text:
        (tmp_path / "config.yaml").write_text(text)
    values = {"model": str(tmp_path), "dataset": "absent", "peft_config": str(tmp_path / "config.yaml")}
    with pytest.raises(RoliError, match=message):
        configure_job("train", values | {"output_dir": str(tmp_path / "run")})


def test_job_trains_the_method_of_the_file(backbone, photos, tmp_path):
    (tmp_path / "dora.yaml").write_text("peft_type: DORA\nr: 2")
    values = {"model": str(backbone()), "dataset": str(photos), "peft_config": str(tmp_path / "dora.yaml")}
    values |= {"output_dir": str(tmp_path / "run"), "max_steps": 1, "level": "pgd", "head_init": "ranli"}
    with pytest.raises(RoliError, match="replaces --method vpt"):
        configure_job("train", values | {"method": "vpt"})
    run_training(*configure_job("train", values))
    assert json.loads((tmp_path / "run/roli_config.json").read_text())["method"] == "dora"
    config = load(tmp_path / "run").model.active_peft_config
    assert (config.r, config.use_dora) == (2, True)


@pytest.mark.parametrize("method", ["bias", "ia3"])
def test_resumed_run_trains_the_modules_of_its_checkpoint(backbone, tmp_path, method):
    first = tiny.make_trainer(backbone(), tmp_path / "first", method, recipe="paper")
    first.save_model()
    first.state.save_to_json(tmp_path / "first/trainer_state.json")
    args = AdversarialTrainingArguments(str(tmp_path / "second"), resume_from_checkpoint=str(tmp_path / "first"))
    model, _ = prepare_model(backbone(), tiny.LABELS, IA3Config() if method == "ia3" else method, args)
    assert list(get_trainable_parameters(model)) == list(get_trainable_parameters(first.model))


def test_long_run_decays_lora_but_not_the_scales_of_ia3(backbone, tmp_path):
    lora, ia3 = (tiny.make_trainer(backbone(), tmp_path, method, max_steps=1000).args for method in ("lora", "ia3"))
    assert (lora.weight_decay, ia3.weight_decay) == (0.5, 0.01) and ia3.learning_rate == lora.learning_rate
