"""The surrogate in fp32, int8 and fp16, on plain modules, and inside a captured step."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from hf_roli.acceleration.calibration import CalibrationStatistics
from hf_roli.acceleration.folded_model import FoldedModel
from hf_roli.acceleration.folding import iterate_module_references
from hf_roli.acceleration.surrogate import SurrogateModel
from tests import tiny
from tests.acceleration.test_surrogate import (
    build_classifier,
    compute_gradient,
    compute_wrong_matmul,
    measure_error,
    perturb_weights,
)

FP16 = (torch.float16, torch.float32)


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.append(operation.overloadpacket.__name__)
        return operation(*args, **(kwargs or {}))


class PreActivationNetwork(nn.Module):
    """The shortcut reads the first convolution's output too, so only the second BatchNorm may be folded."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.norms, self.linear = nn.ModuleList([nn.BatchNorm2d(8), nn.BatchNorm2d(8)]), nn.Linear(8, 3)

    def forward(self, images):
        shortcut = self.first(images)
        return self.linear((shortcut + self.norms[1](self.second(self.norms[0](shortcut).relu()))).mean(dim=(2, 3)))


class ScaledNetwork(nn.Module):
    def __init__(self, input_scale=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.input_scale, self.hidden, self.head = input_scale, nn.Conv2d(3, 8, 3), nn.Linear(8, 3)

    def forward(self, images):
        return self.head(self.hidden(images * self.input_scale).float().mean(dim=(2, 3)) / self.input_scale)


def test_plain_module_folds_only_a_batch_norm_that_is_the_sole_consumer():
    torch.manual_seed(0)
    model, images = PreActivationNetwork().eval(), tiny.make_pixels()
    perturb_weights(model)
    surrogate = SurrogateModel(model, images, 4, [torch.float32])
    with OperationRecorder() as recorder:
        logits = surrogate(images)
    assert surrogate.is_accelerated and sum("batch_norm" in name for name in recorder.names) == 1
    torch.testing.assert_close(logits, model(images))
    assert measure_error(compute_gradient(surrogate, images), compute_gradient(model, images)) < 1e-5


def test_fp32_shares_frozen_weights_with_the_model(backbone):
    model = build_classifier(backbone(), "linear")
    folded = SurrogateModel(model, tiny.make_pixels(), 4, [torch.float32])._folded.module
    addresses = {parameter.data_ptr() for parameter in model.parameters()}
    # Only the trained head has a weight and a bias of its own.
    assert sum(parameter.data_ptr() not in addresses for parameter in folded.parameters()) == 2


def test_int8_needs_no_compilation_and_recalibration_reduces_it(backbone, monkeypatch, log):
    monkeypatch.setattr("hf_roli.acceleration.precision._MIN_INT8_WIDTHS", {(torch.float32, False): 4})
    model, images = build_classifier(backbone(), "lora"), tiny.make_pixels()
    surrogate = SurrogateModel(model, images, 4, [torch.float32, torch.int8])
    perturb_weights(model)
    surrogate.recalibrate()
    assert surrogate.precision == "fp32 and int8" and not surrogate.compiled
    assert 1e-4 < measure_error(compute_gradient(surrogate, images), compute_gradient(model, images)) < 0.05
    assert measure_error(surrogate(images), model(images)) < 1e-5
    monkeypatch.setattr("hf_roli.acceleration.layers.int8_matmul", compute_wrong_matmul)
    surrogate.recalibrate()
    assert surrogate.precision == "fp32" and "int8 is reduced" in log.text
    assert measure_error(compute_gradient(surrogate, images), compute_gradient(model, images)) < 1e-4


@pytest.mark.parametrize("family", ["vit", "timm_swin", "resnet"])
def test_fp16_matches_reference_model(backbone, family):
    model, images = build_classifier(backbone(family), "lora"), tiny.make_pixels()
    surrogate = SurrogateModel(model, images, 4, FP16)
    perturb_weights(model)
    surrogate.refresh()
    assert 0 < measure_error(compute_gradient(surrogate, images), compute_gradient(model, images)) < 0.1
    assert surrogate.precision == "fp16"


def test_fp16_gradient_is_scaled_above_underflow():
    model, images = ScaledNetwork(input_scale=1e4), tiny.make_pixels()
    surrogate = SurrogateModel(model, images, 4, FP16)
    assert surrogate.precision == "fp16"
    assert measure_error(compute_gradient(surrogate, images), compute_gradient(model, images)) < 0.01


def test_model_that_overflows_fp16_gets_an_fp32_surrogate(log):
    surrogate = SurrogateModel(ScaledNetwork(input_scale=1e6), tiny.make_pixels(), 4, FP16)
    assert surrogate.is_accelerated and surrogate.precision == "fp32" and "The surrogate tries fp32" in log.text


@pytest.mark.parametrize("in_backward", [False, True])
def test_fp16_overflow_repeats_the_pass_on_the_reference_model(in_backward, log):
    model, images = ScaledNetwork(), tiny.make_pixels()
    surrogate = SurrogateModel(model, images, 4, FP16)
    with torch.no_grad():
        (model.head if in_backward else model.hidden).weight.mul_(1e7)
    surrogate.refresh()
    torch.testing.assert_close(compute_gradient(surrogate, images), compute_gradient(model, images))
    assert not surrogate.is_accelerated and "overflowed in fp16" in log.text


def test_deferred_overflow_gives_a_finite_gradient_until_it_is_checked():
    model, images = ScaledNetwork(), tiny.make_pixels()
    surrogate = SurrogateModel(model, images, 4, FP16, defer_overflow_check=True)
    compute_gradient(surrogate, images)
    assert not surrogate.check_overflow()
    with torch.no_grad():
        model.hidden.weight.mul_(1e7)
    surrogate.refresh()
    images.requires_grad_()
    (gradient,) = torch.autograd.grad(surrogate(images).logsumexp(dim=1).sum(), images)
    assert gradient.isfinite().all() and surrogate.revision == 0
    assert surrogate.check_overflow() and not surrogate.is_accelerated and surrogate.revision == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["vit", "timm_swin", "resnet"])
def test_refresh_and_passes_can_be_captured(backbone, family, dtype):
    model, images = build_classifier(backbone(family), "lora"), tiny.make_pixels()
    surrogate = SurrogateModel(model, images, 4, [dtype], defer_overflow_check=True)
    addresses = [parameter.data_ptr() for parameter in surrogate._folded.module.parameters()]
    with OperationRecorder() as recorder:
        surrogate.refresh()
        compute_gradient(surrogate, images)
    # These read a value on the host, or create a tensor there.
    assert not {"_local_scalar_dense", "is_nonzero", "equal", "nonzero", "lift_fresh"} & set(recorder.names)
    assert addresses == [parameter.data_ptr() for parameter in surrogate._folded.module.parameters()]


def test_accelerator_folds_lora_layers_of_one_shape_together(backbone, monkeypatch):
    model, images = build_classifier(backbone(), "lora"), tiny.make_pixels()
    references = list(iterate_module_references(model))
    folded = FoldedModel(model, references, CalibrationStatistics(model, references, images), set(), torch.float32)
    perturb_weights(model)
    with monkeypatch.context() as patches, OperationRecorder() as recorder:
        patches.setattr(nn.Parameter, "is_cpu", False, raising=False)
        folded.refresh()
    # Twelve layers: the attention's square ones, and the two shapes of the MLP.
    assert recorder.names.count("bmm") == 3 and "copy_" not in recorder.names
    assert measure_error(folded.module(images), model(images)) < 1e-5
