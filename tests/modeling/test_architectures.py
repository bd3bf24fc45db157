"""A sample of `benchmarks/architectures.py`, and the models that differ from the families' assumptions."""

import pytest
import torch
import transformers as hf
from peft import IA3Config, LoKrConfig, VeraConfig, get_peft_model

from benchmarks import architectures
from hf_roli import VPTDeepConfig, ZeroLoRAConfig, load
from hf_roli.modeling.classifier import Classifier
from hf_roli.modeling.downsampling import fold_downsampling, set_input_size
from hf_roli.modeling.families import resize_model
from hf_roli.modeling.heads import find_head_paths, get_head_layers
from hf_roli.modeling.loading import load_model, read_pixel_spec
from hf_roli.runs.weights import save_weights
from hf_roli.tuners.methods import apply_method, get_method_name, is_mergeable
from tests import tiny


@pytest.mark.parametrize(
    "name",
    [
        "SiglipForImageClassification",
        "timm/eva02",
        "timm/resnet-grayscale",
        "timm/vit-wide-squash",
        "timm/resnetv2-padded",
    ],
)
def test_input_equals_the_processor_and_default_method_trains(name, tmp_path):
    architectures.save_model(name, tmp_path)
    assert architectures.compare_inputs(tmp_path) == ("equal", "0 levels")
    assert architectures.train_method(tmp_path)[0] == "trained"


@pytest.mark.parametrize("image_size", [None, 32])
def test_one_channel_model_that_is_not_square_trains(tmp_path, image_size):
    architectures.save_model("backbone/vit-grayscale-wide", tmp_path)
    assert architectures.train_method(tmp_path, image_size=image_size)[0] == "trained"
    assert load(tmp_path / "export").spec.attack_shape == ((1, 32, 32) if image_size else (1, 48, 80))


@pytest.mark.parametrize("name", ["SiglipForImageClassification", "timm/eva02"])
def test_resized_model_folds_its_downsampling(tmp_path, name):
    architectures.save_model(name, tmp_path)
    model, pixels = load_model(tmp_path), tiny.make_pixels(size=48)
    spec = set_input_size(model, read_pixel_spec(model).for_photos((48, 48)), 32)
    resize_model(model, 32)
    expected = Classifier(model, spec, tiny.LABELS)(pixels)
    folded_spec = fold_downsampling(model, spec)
    save_weights(model, tmp_path)
    assert folded_spec.input_size == (48, 48)
    torch.testing.assert_close(Classifier(load_model(tmp_path), folded_spec, tiny.LABELS)(pixels), expected)


def build_timm_model(architecture, **model_args):
    with torch.device("meta"):
        config = hf.TimmWrapperConfig(architecture=architecture, model_args=model_args, num_labels=3)
        return hf.TimmWrapperForImageClassification(config)


def test_head_is_found_from_the_model():
    # As many classes as features, so that the pooler's layers have the shape of a head.
    siglip = hf.SiglipForImageClassification(hf.SiglipConfig(**architectures.MODEL_OPTIONS["siglip"], num_labels=16))
    assert find_head_paths(siglip) == ["classifier"] and get_head_layers(siglip) == [siglip.classifier]
    senet = build_timm_model("legacy_seresnet18")
    assert get_head_layers(senet) == [senet.timm_model.last_linear]
    assert apply_method(senet, "linear").active_peft_config.modules_to_save == ["timm_model.last_linear"]


@pytest.mark.parametrize("method", ["lora", "bias"])
def test_siglip_pooler_is_not_trained(tmp_path, method):
    architectures.save_model("SiglipForImageClassification", tmp_path)
    model = apply_method(load_model(tmp_path), method)
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert any("q_proj" in name for name in trained) and not any(".head." in name for name in trained)


@pytest.mark.parametrize(
    ("config", "name", "expected"),
    [
        (IA3Config(target_modules=["v_proj"], feedforward_modules=[]), "ia3", True),
        (VeraConfig(r=2, target_modules=["v_proj"]), "vera", True),
        (LoKrConfig(target_modules=["v_proj"]), "lokr", True),
        (ZeroLoRAConfig(), "lora", True),
        (VPTDeepConfig(), "vpt", False),
    ],
)
def test_peft_method_has_its_name_and_is_mergeable_if_peft_merges_it(backbone, config, name, expected):
    model = get_peft_model(load_model(backbone()), config)
    before = tiny.clone_state_dict(model)
    assert (get_method_name(model), is_mergeable(model)) == (name, expected)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
