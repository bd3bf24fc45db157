"""Our methods behave like peft's own."""

import copy

import pytest
import torch
from peft import PeftModel, get_peft_model

from hf_roli import BiasOnlyConfig, RoliError, VPTDeepConfig, ZeroInitAdapterConfig, ZeroLoRAConfig
from hf_roli.modeling.loading import load_model
from tests import tiny

CONFIGS = [ZeroLoRAConfig, ZeroInitAdapterConfig, BiasOnlyConfig, VPTDeepConfig]
FAMILIES = ["vit", "swin", "timm_swin", "clip", "dinov2"]


@torch.no_grad()
def compute_logits(model):
    return model.eval()(tiny.make_pixels()).logits


def perturb_parameters(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("config", CONFIGS)
def test_disabling_switching_saving_and_unloading(backbone, tmp_path, family, config):
    base = load_model(backbone(family))
    baseline, keys = compute_logits(base), list(base.state_dict())
    model = perturb_parameters(get_peft_model(base, config()))
    first = compute_logits(model)
    with model.disable_adapter():
        assert torch.equal(compute_logits(model), baseline)

    model.add_adapter("second", config())
    assert torch.equal(compute_logits(model), first)
    model.set_adapter("second")
    second = compute_logits(perturb_parameters(model))
    assert not torch.allclose(first, baseline) and not torch.allclose(second, first)
    assert torch.equal(compute_logits(copy.deepcopy(model)), second)

    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(load_model(backbone(family)), tmp_path, strict_adapter_check="error")
    loaded.load_adapter(tmp_path / "second", "renamed", strict_adapter_check="error")
    assert torch.equal(compute_logits(loaded), first)
    loaded.set_adapter("renamed")
    assert torch.equal(compute_logits(loaded), second)

    model.set_adapter("default")
    model.delete_adapter("second")
    assert torch.equal(compute_logits(model), first)
    unloaded = model.unload()
    assert list(unloaded.state_dict()) == keys
    assert torch.equal(compute_logits(unloaded), baseline)


@pytest.mark.parametrize("family", tiny.CONFIGS)
@pytest.mark.parametrize("config", [ZeroLoRAConfig, ZeroLoRAConfig.all_layers, BiasOnlyConfig])
def test_merging_preserves_logits(backbone, family, config):
    base = load_model(backbone(family))
    baseline, keys = compute_logits(base), list(base.state_dict())
    model = perturb_parameters(get_peft_model(base, config()))
    tuned, tolerances = compute_logits(model), {"atol": 1e-3, "rtol": 1e-3}
    model.merge_adapter()
    torch.testing.assert_close(compute_logits(model), tuned, **tolerances)
    with model.disable_adapter():
        torch.testing.assert_close(compute_logits(model), baseline, **tolerances)
    merged = model.merge_and_unload()
    assert list(merged.state_dict()) == keys
    torch.testing.assert_close(compute_logits(merged), tuned, **tolerances)


@pytest.mark.parametrize("config", [ZeroInitAdapterConfig, VPTDeepConfig])
def test_merging_adapter_or_vpt_raises(backbone, config):
    with pytest.raises(RoliError, match="cannot be merged"):
        get_peft_model(load_model(backbone()), config()).merge_and_unload()


@pytest.mark.parametrize("family", ["vit", "resnet", "timm_convnext"])
def test_bias_tuning_targets_every_bias(backbone, family):
    base = load_model(backbone(family))
    biases = [name for name, _ in base.named_parameters() if name.endswith(".bias")]
    expected = {name.removesuffix(".bias") for name in biases if "classifier" not in name and ".head." not in name}
    assert set(get_peft_model(base, BiasOnlyConfig()).targeted_module_names) == expected


def test_lora_with_both_factors_zero_is_never_updated(backbone, tmp_path):
    trainer = tiny.make_trainer(backbone(), tmp_path, max_steps=6)
    factors = [parameter for name, parameter in trainer.model.named_parameters() if "lora_" in name]
    for factor in factors:
        torch.nn.init.zeros_(factor)
    head = trainer.model.classifier.weight.clone()
    trainer.train()
    assert factors and not any(factor.any() for factor in factors)
    assert not torch.equal(trainer.model.classifier.weight, head)


def test_vpt_matches_prepending_prompts_to_each_block(backbone):
    baseline = load_model(backbone("timm_vit")).timm_model
    model = perturb_parameters(get_peft_model(load_model(backbone("timm_vit")), VPTDeepConfig(modules_to_save=None)))
    tokens = baseline._pos_embed(baseline.patch_embed(tiny.make_pixels()))
    for block, tuned in zip(baseline.blocks, model.timm_model.blocks, strict=True):
        prompts = tuned.attn.vpt_prompts["default"].expand(len(tokens), -1, -1)
        tokens = block(torch.cat([prompts, tokens], dim=1))[:, 10:]
    torch.testing.assert_close(compute_logits(model), baseline.forward_head(baseline.norm(tokens)))


@pytest.mark.parametrize(("family", "path"), [("swin", "attention"), ("timm_swin", "attn")])
def test_every_shifted_swin_window_attends_to_the_prompts(backbone, family, path):
    model = get_peft_model(load_model(backbone(family)), VPTDeepConfig())
    shifted = next(module for name, module in model.named_modules() if name.endswith(f"layers.0.blocks.1.{path}"))
    outputs = []
    shifted.register_forward_hook(
        lambda _, __, output: outputs.append(output[0] if isinstance(output, tuple) else output)
    )
    compute_logits(model)
    shifted.vpt_prompts["default"].data.normal_()
    compute_logits(model)
    assert outputs[0].shape[:2] == (4 * 4, 16)
    assert (outputs[0] != outputs[1]).any(dim=-1).all()


def test_prompts_are_attended_to_under_a_boolean_mask(backbone):
    # transformers passes such a mask in place of `None` while a model is traced.
    model = perturb_parameters(get_peft_model(load_model(backbone()), VPTDeepConfig())).eval()
    attention, tokens = model.base_model.model.vit.layers[0].attention, torch.randn(2, 17, 16)
    actual = attention(tokens, torch.ones(2, 1, 17, 17, dtype=torch.bool))[0]
    torch.testing.assert_close(actual, attention(tokens, None)[0])
