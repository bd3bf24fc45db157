"""The surrogate against the reference model. The tests force bf16, so they also run where it is emulated."""

import peft
import pytest
import torch
import torchattacks
from torch import nn

from hf_roli import ZeroLoRAConfig
from hf_roli.acceleration import surrogate as surrogate_module
from hf_roli.acceleration.calibration import CalibrationStatistics
from hf_roli.acceleration.folding import iterate_module_references
from hf_roli.acceleration.precision import select_surrogate_dtypes
from hf_roli.acceleration.surrogate import SurrogateModel
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.modeling.blocks import find_blocks
from hf_roli.modeling.classifier import Classifier
from hf_roli.modeling.loading import load_model, load_processor
from hf_roli.tuners.methods import METHODS, apply_method
from tests import tiny

CASES = [(family, method) for family in tiny.CONFIGS for method in METHODS if not tiny.is_unsupported(family, method)]


def build_classifier(directory, method="full", config=None):
    torch.manual_seed(0)
    model = load_model(directory, tiny.LABELS)
    model = peft.get_peft_model(model, config) if config else apply_method(model, method, all_layers=True)
    return Classifier(model, PixelSpec.from_processor(load_processor(directory)), tiny.LABELS).eval()


@torch.no_grad()
def perturb_weights(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(0.05 * torch.randn_like(parameter))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d) and module.weight.requires_grad:
            module.running_mean.sub_(0.1)


def compute_gradient(model, images, scale=1.0):
    images = images.clone().requires_grad_()
    return torch.autograd.grad(scale * model(images).diff(dim=1)[:, 0].sum(), images)[0]


def measure_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def compute_wrong_matmul(rows, weight):
    return 9 * rows.float() @ weight.flip(0).float()


def assert_matches(surrogate, model, images):
    assert measure_error(surrogate(images), model(images)) < 0.05
    # Rounding may flip the sign of a ReLU input near zero.
    assert measure_error(compute_gradient(surrogate, images), compute_gradient(model, images)) < 0.3


@pytest.mark.parametrize(("family", "method"), CASES)
def test_refresh_loads_updated_weights(backbone, family, method):
    model = build_classifier(backbone(family), method)
    surrogate, images = SurrogateModel(model, tiny.make_pixels(), 4), tiny.make_pixels(7)[4:]
    exact = SurrogateModel(model, tiny.make_pixels(), 4, [torch.float32])
    assert surrogate.is_accelerated and exact.is_accelerated and surrogate.precision == "bf16"
    before = model(images)
    perturb_weights(model)
    assert measure_error(before, model(images)) > 0.1
    surrogate.refresh()
    assert_matches(surrogate, model, images)
    exact.refresh()
    assert measure_error(exact(images), model(images)) < 1e-4
    assert measure_error(compute_gradient(exact, images), compute_gradient(model, images)) < 1e-4


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}, {"use_rslora": True}, {"bias": "all"}])
def test_refresh_supports_lora_variants(backbone, options):
    model = build_classifier(backbone(), config=ZeroLoRAConfig(init_lora_weights=True, **options))
    surrogate = SurrogateModel(model, tiny.make_pixels(), 4)
    perturb_weights(model)
    surrogate.refresh()
    assert surrogate.is_accelerated
    assert_matches(surrogate, model, tiny.make_pixels())


def test_only_active_unmerged_adapters_are_folded(backbone):
    model = build_classifier(backbone(), config=ZeroLoRAConfig(modules_to_save=["classifier"]))
    perturb_weights(model)
    with model.model.disable_adapter():
        assert_matches(SurrogateModel(model, tiny.make_pixels(), 4), model, tiny.make_pixels())
    model.model.merge_adapter()
    surrogate = SurrogateModel(model, tiny.make_pixels(), 4)
    assert surrogate.is_accelerated
    assert_matches(surrogate, model, tiny.make_pixels())


@pytest.mark.parametrize("family", ["vit", "resnet"])
def test_attack_leaves_reference_model_unchanged(backbone, family):
    model = build_classifier(backbone(family), "lora").train()
    weights, trainable = tiny.clone_state_dict(model), [p.requires_grad for p in model.parameters()]
    torchattacks.PGD(SurrogateModel(model, tiny.make_pixels(), 4), steps=2)(tiny.make_pixels(), torch.arange(4) % 3)
    torch.testing.assert_close(tiny.clone_state_dict(model), weights, rtol=0, atol=0)
    assert [p.requires_grad for p in model.parameters()] == trainable
    assert all(p.grad is None for p in model.parameters())
    assert all(module.training and not module._forward_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("family", "tokens"), [("vit", {1}), ("timm_vit", {1}), ("deit_distilled", {2}), ("dinov2", set()), ("swin", set())]
)
def test_only_tokens_unused_by_head_are_skipped(backbone, family, tokens):
    model = build_classifier(backbone(family))
    statistics = CalibrationStatistics(model, list(iterate_module_references(model)), tiny.make_pixels())
    assert set(statistics.token_counts.values()) == tokens
    assert all(".1." in reference.name for reference in statistics.token_counts)


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_find_blocks_returns_every_block(backbone, family):
    expected = 4 if "swin" in family or family in ("timm_resnet", "timm_convnext") else 2
    assert len(find_blocks(build_classifier(backbone(family), "lora"))) == expected


def test_backward_through_earlier_passes_recomputes_them(backbone):
    surrogate = SurrogateModel(build_classifier(backbone()), tiny.make_pixels(), 4)
    first, second = (images.requires_grad_() for images in tiny.make_pixels(8).clone().split(4))
    expected = [compute_gradient(surrogate, images.detach()) for images in (first, second)]
    losses = [surrogate(images).diff(dim=1)[:, 0].sum() for images in (first, second)]
    for _ in range(2):
        actual = torch.autograd.grad(sum(losses), [first, second], retain_graph=True)
        torch.testing.assert_close(list(actual), expected)


def test_second_derivatives_use_reference_model(backbone):
    model = build_classifier(backbone())

    def compute_curvature(module):
        images = tiny.make_pixels().requires_grad_()
        (gradient,) = torch.autograd.grad(module(images)[:, 0].sum(), images, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), images)[0]

    actual = compute_curvature(SurrogateModel(model, tiny.make_pixels(), 4))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        torch.testing.assert_close(actual, compute_curvature(model))


def test_small_gradient_does_not_underflow(backbone):
    surrogate = SurrogateModel(build_classifier(backbone()), tiny.make_pixels(), 4)
    tiny_scale, unit_scale = (compute_gradient(surrogate, tiny.make_pixels(), scale).sign() for scale in (1e-36, 1.0))
    assert (tiny_scale == unit_scale).float().mean() > 0.999


def test_failed_gradient_check_falls_back_to_reference_model(backbone, log):
    model = build_classifier(backbone(), "full")
    # The surrogate's layers do not inherit hooks.
    model.model.classifier.register_forward_hook(lambda module, inputs, logits: -logits)
    surrogate = SurrogateModel(model, tiny.make_pixels(), 4)
    assert not surrogate.is_accelerated and len(log.messages) == 2 and "of the margin gain" in log.text
    torch.testing.assert_close(
        compute_gradient(surrogate, tiny.make_pixels()), compute_gradient(model, tiny.make_pixels())
    )


def test_deepcopy_failure_falls_back_to_reference_model(backbone, log):
    model = build_classifier(backbone())
    model.model.generator = (number for number in range(3))
    surrogate = SurrogateModel(model, tiny.make_pixels(), 4)
    assert not surrogate.is_accelerated and len(log.messages) == 2 and "building the surrogate failed" in log.text
    torch.testing.assert_close(surrogate(tiny.make_pixels()), model(tiny.make_pixels()))


@pytest.mark.parametrize(
    ("bf16", "device", "native", "expected"),
    [
        (None, "cpu", None, [torch.float32]),
        (None, "cpu", torch.bfloat16, [torch.bfloat16, torch.float32]),
        (True, "cpu", None, [torch.bfloat16, torch.float32]),
        (False, "cpu", torch.bfloat16, []),
        (None, "cuda", torch.float16, [torch.float16, torch.float32]),
        (None, "mps", None, [torch.float16, torch.float32]),
    ],
)
def test_dtypes_follow_hardware_and_bf16_flag(monkeypatch, bf16, device, native, expected):
    monkeypatch.setattr("hf_roli.acceleration.precision.get_native_half_precision", lambda device: native)
    dtypes = select_surrogate_dtypes(bf16, torch.device(device))
    assert [dtype for dtype in dtypes if dtype.is_floating_point] == expected
    assert device == "cpu" or torch.int8 not in dtypes


def test_missing_compiler_falls_back_to_eager_execution(backbone, log, monkeypatch):
    def raise_compiler_error(*_, **__):
        raise RuntimeError("No working C++ compiler actual")

    monkeypatch.setattr("hf_roli.acceleration.precision._MIN_INT8_WIDTHS", {(torch.bfloat16, True): 4})
    monkeypatch.setattr(torch, "compile", lambda *_, **__: raise_compiler_error)
    model = build_classifier(backbone())
    surrogate = SurrogateModel(model, tiny.make_pixels(), 4)
    surrogate.compile()
    assert "uncompiled: No working C++ compiler" in log.text
    assert not surrogate.compiled and surrogate.precision == "bf16"
    assert_matches(surrogate, model, tiny.make_pixels())


def test_should_compile_only_for_large_workloads(backbone):
    surrogate = SurrogateModel(build_classifier(backbone()), tiny.make_pixels(), 4)
    assert surrogate.should_compile(1e12, None) and not surrogate.should_compile(1e4, None)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", ["vit", "swin", "timm_resnet"])
def test_cuda_graph_tracks_weights_at_any_batch_size(backbone, family, log):
    model, images = build_classifier(backbone(family), "lora").cuda(), tiny.make_pixels(8).cuda()
    surrogate = SurrogateModel(model, images[:4], 6)
    perturb_weights(model)
    surrogate.refresh()
    assert surrogate.is_accelerated and not log.messages
    for batch_size in (1, 6, 8):
        assert_matches(surrogate, model, images[:batch_size])


@pytest.mark.parametrize("family", ["vit", "timm_swin", "resnet", "convnext"])
def test_int8_tracks_weights_and_is_unused_without_gradient(backbone, family, monkeypatch):
    monkeypatch.setattr("hf_roli.acceleration.precision._MIN_INT8_WIDTHS", {(torch.bfloat16, True): 4})
    monkeypatch.setattr(surrogate_module, "_INT8_TOLERANCE", 0.5)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    model, images = build_classifier(backbone(family), "lora"), tiny.make_pixels()
    surrogate, unquantized = SurrogateModel(model, images, 4), SurrogateModel(model, images, 4)
    surrogate.compile()
    assert surrogate.compiled and surrogate.precision == "bf16 and int8"
    perturb_weights(model)
    for each in (surrogate, unquantized):
        each.refresh()
    assert 0 < measure_error(compute_gradient(surrogate, images), compute_gradient(unquantized, images)) < 0.3
    assert measure_error(surrogate(images), unquantized(images)) < (0.02 if family == "resnet" else 1e-6)


def test_int8_is_rejected_when_gradient_check_fails(backbone, monkeypatch):
    monkeypatch.setattr("hf_roli.acceleration.precision._MIN_INT8_WIDTHS", {(torch.bfloat16, True): 4})
    monkeypatch.setattr("hf_roli.acceleration.layers.int8_matmul", compute_wrong_matmul)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    surrogate = SurrogateModel(build_classifier(backbone()), tiny.make_pixels(), 4)
    surrogate.compile()
    assert surrogate.compiled and surrogate.precision == "bf16"


def test_recalibrate_disables_int8_when_gradient_check_fails(backbone, monkeypatch, log):
    monkeypatch.setattr("hf_roli.acceleration.precision._MIN_INT8_WIDTHS", {(torch.bfloat16, True): 4})
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    surrogate = SurrogateModel(build_classifier(backbone()), tiny.make_pixels(), 4)
    surrogate.compile()
    surrogate.recalibrate()
    assert surrogate.precision == "bf16 and int8"
    monkeypatch.setattr("hf_roli.acceleration.layers.int8_matmul", compute_wrong_matmul)
    surrogate.recalibrate()
    assert surrogate.precision == "bf16" and "continue in bf16" in log.text


def test_refresh_tracks_lora_on_unfoldable_layer(backbone):
    model = build_classifier(backbone("timm_resnet"))
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.padding_mode = "replicate"
    model.model = peft.get_peft_model(model.model, ZeroLoRAConfig(modules_to_save=None)).eval()
    surrogate, before = SurrogateModel(model, tiny.make_pixels(), 4), model(tiny.make_pixels())
    perturb_weights(model)
    surrogate.refresh()
    assert surrogate.is_accelerated and measure_error(before, model(tiny.make_pixels())) > 0.1
    assert_matches(surrogate, model, tiny.make_pixels())


def test_refresh_tracks_unfrozen_layers_and_falls_back_on_replaced_storage(backbone, log):
    model = build_classifier(backbone(), "linear")
    surrogate = SurrogateModel(model, tiny.make_pixels(), 4)
    perturb_weights(model.requires_grad_(True))
    surrogate.refresh()
    assert surrogate.is_accelerated
    assert_matches(surrogate, model, tiny.make_pixels())
    for parameter in model.parameters():
        parameter.data = -parameter.data
    surrogate.refresh()
    assert not surrogate.is_accelerated and "weights were replaced" in log.text
    torch.testing.assert_close(surrogate(tiny.make_pixels()), model(tiny.make_pixels()))
