"""Blocks and target modules that are found from the model, for models without a row in the table of families."""

import pytest
import torch
import transformers as hf
from peft import PeftModel, get_peft_model
from torch import nn

from benchmarks import architectures
from hf_roli import RoliError, ZeroLoRAConfig
from hf_roli.acceleration.surrogate import SurrogateModel
from hf_roli.modeling.blocks import find_blocks, list_last_stage_parameters
from hf_roli.modeling.classifier import Classifier
from hf_roli.modeling.loading import load_model, read_pixel_spec
from hf_roli.modeling.torch_module import wrap_module
from hf_roli.tuners.methods import apply_method, get_method_name
from hf_roli.tuners.weight_lora import WeightLoRAConfig
from hf_roli.utils.modes import get_trainable_parameters
from tests import tiny
from tests.tuners.test_peft_api import perturb_parameters


def load_architecture(name, directory):
    architectures.save_model(name, directory)
    return load_model(directory, tiny.LABELS)


@pytest.mark.parametrize("family", ["vit", "deit_distilled", "clip", "dinov2", "timm_vit"])
def test_traced_lora_equals_the_config_that_never_sees_the_model(backbone, family):
    traced = apply_method(load_model(backbone(family)), "lora", all_layers=True)
    static = get_peft_model(load_model(backbone(family)), ZeroLoRAConfig.all_layers())
    assert list(get_trainable_parameters(traced)) == list(get_trainable_parameters(static))
    assert traced.active_peft_config.target_modules == static.active_peft_config.target_modules


@pytest.mark.parametrize("name", ["BitForImageClassification", "MobileNetV1ForImageClassification"])
def test_weight_lora_reloads_merges_and_is_folded_exactly(tmp_path, name):
    base, pixels = load_architecture(name, tmp_path), tiny.make_pixels(size=architectures.SIDE)
    initial = base(pixels).logits
    model = apply_method(base, "lora").eval()
    assert isinstance(model.active_peft_config, WeightLoRAConfig) and get_method_name(model) == "lora"
    assert torch.equal(model(pixels).logits, initial)
    classifier = Classifier(model, read_pixel_spec(model), tiny.LABELS)
    surrogate = SurrogateModel(classifier, pixels, len(pixels), [torch.float32])
    perturb_parameters(model.base_model.model.base_model)
    expected = model(pixels).logits
    assert not torch.allclose(expected, initial, rtol=1e-2)
    surrogate.refresh()
    assert surrogate.is_accelerated
    torch.testing.assert_close(surrogate(pixels), classifier(pixels), rtol=1e-3, atol=1e-4)
    model.save_pretrained(tmp_path / "adapter")
    reloaded = PeftModel.from_pretrained(load_model(tmp_path), tmp_path / "adapter", strict_adapter_check="error")
    torch.testing.assert_close(reloaded.merge_and_unload()(pixels).logits, expected)


class InspectingNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.inspected, self.wide = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 3), nn.Conv2d(4, 16, 3)
        self.uncalled, self.unused, self.output = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 3)

    def forward(self, images):
        padded = nn.functional.pad(self.stem(images), [self.inspected.kernel_size[0] // 2] * 4)
        features = self.wide(self.inspected(padded)).mean(dim=(2, 3))
        self.unused(features)
        return self.output(features @ self.uncalled.weight)


def test_lora_skips_layers_that_are_inspected_uncalled_or_unused():
    model = apply_method(wrap_module(InspectingNetwork(), (3, 8, 8)), "lora", all_layers=True)
    assert (model.targeted_module_names, model.active_peft_config.modules_to_save) == (["wide"], ["output", "stem"])


def test_numbered_head_that_is_the_suffix_of_a_block_trains():
    blocks = [nn.Sequential(nn.Conv2d(3, 3, 1), nn.Tanh(), nn.GroupNorm(1, 3)) for _ in range(3)]
    module = nn.Sequential(nn.Sequential(*blocks, nn.Flatten()), nn.Linear(3 * 4 * 4, 2))
    model = apply_method(wrap_module(module, (3, 4, 4)), "lora", all_layers=True)
    model(pixel_values=tiny.make_pixels(size=4)).logits.sum().backward()
    assert model.targeted_module_names == ["0.2.0"]
    assert all(parameter.grad is not None for parameter in get_trainable_parameters(model).values())


@pytest.mark.parametrize(("method", "suffix"), [("adapter", "mlp"), ("vpt", "self_attn")])
def test_mlp_and_attention_are_found_without_the_pooler(tmp_path, method, suffix):
    model = apply_method(load_architecture("SiglipForImageClassification", tmp_path), method)
    assert model.targeted_module_names == [f"vision_model.encoder.layers.0.{suffix}"]


@pytest.mark.parametrize("name", ["backbone/dinov3", "timm/swinv2"])
def test_vpt_refuses_attention_that_depends_on_positions(tmp_path, name):
    with pytest.raises(RoliError, match="vpt method cannot add tokens"):
        apply_method(load_architecture(name, tmp_path), "vpt")


def test_squeeze_and_excitation_is_not_a_block():
    with torch.device("meta"):
        model = hf.RegNetForImageClassification(hf.RegNetConfig(hidden_sizes=[64, 64], depths=[1, 2]))
    expected = [f"regnet.encoder.stages.{stage}.layers.{index}" for stage, index in ((0, 0), (1, 0), (1, 1))]
    assert list(find_blocks(model)) == expected


def test_partial_follows_the_groups_of_timm():
    with torch.device("meta"):
        model = hf.TimmWrapperForImageClassification(hf.TimmWrapperConfig(architecture="densenet121", num_labels=3))
    modules = {
        name.split(".")[-2] if "classifier" in name else name.split(".")[2]
        for name in list_last_stage_parameters(model)
    }
    assert modules == {"denseblock4", "norm5", "classifier"}


def test_convolutional_head_before_the_pooling_has_one_feature_row_per_image():
    module = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Tanh(), nn.Conv2d(5, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model = wrap_module(module, (3, 8, 8))
    logits, features = Classifier(model, read_pixel_spec(model), ["a", "b"]).forward_features(tiny.make_pixels(size=8))
    torch.testing.assert_close(features @ module[2].weight.flatten(1).T + module[2].bias, logits)
