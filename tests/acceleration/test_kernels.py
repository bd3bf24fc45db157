import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from hf_roli.acceleration import quantization
from hf_roli.acceleration.calibration import ChannelStatistics
from hf_roli.acceleration.kernels import CpuKernels, PolynomialGelu
from hf_roli.acceleration.layers import FrozenLinear, FrozenPatchConv2d, Int8Mode
from hf_roli.acceleration.quantization import get_max_weight_level, int8_matmul, quantize_rows_
from hf_roli.utils.devices import get_native_half_precision


def measure_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@given(st.integers(0, 1000), st.integers(-20, 20))
def test_int8_matmul_is_accurate_for_rows_of_any_scale(seed, exponent):
    generator = torch.Generator().manual_seed(seed)
    rows, weight = torch.randn(3, 64, generator=generator), torch.randn(64, 48, generator=generator)
    rows[0], rows[2] = rows[0] * 10.0**exponent, 0
    values, scale = quantize_rows_(weight.mT.contiguous(), get_max_weight_level())
    actual, expected = int8_matmul(rows.clone(), values.mT).double() * scale.mT, rows.double() @ weight.double()
    assert all(measure_error(actual[row], expected[row]) < 0.03 for row in (0, 1))
    assert not actual[2].any()


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs an x86 CPU")
@pytest.mark.parametrize("is_transposed", [False, True])
def test_int8_matmul_is_exact_for_extreme_values_without_avx512(monkeypatch, is_transposed):
    monkeypatch.setattr(quantization, "_has_avx512_vnni", lambda: False)
    torch.manual_seed(0)
    rows, weight = torch.randn(5, 64).sign() * 127, torch.randn(64, 48).sign() * get_max_weight_level()
    values = weight.mT.contiguous().to(torch.int8).mT if is_transposed else weight.to(torch.int8)
    assert torch.equal(int8_matmul(rows.clone(), values), rows @ weight)


def test_attention_mask_gives_zero_weights_instead_of_subnormal_ones():
    query, identity = torch.zeros(1, 1, 4, 4), torch.eye(4)[None, None]
    mask = torch.tensor([0.0, -1.0, -100.0, -100.0]).repeat(4, 1).index_fill(0, torch.tensor(3), -100.0)
    with CpuKernels(approximate=False), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        weights = F.scaled_dot_product_attention(query, query, identity, mask)[0, 0]
    torch.testing.assert_close(weights, mask.softmax(dim=1))
    assert mask.softmax(dim=1)[:3, 2:].all() and not weights[:3, 2:].any()


def test_polynomial_gelu_matches_gelu_including_large_inputs():
    x = torch.cat([torch.linspace(-6, 6, 2001), torch.tensor([-300.0, 300.0])]).requires_grad_()
    actual, expected = PolynomialGelu.apply(x), F.gelu(x)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-4)
    derivatives = [torch.autograd.grad(y.sum(), x)[0] for y in (actual, expected)]
    torch.testing.assert_close(*derivatives, atol=3e-3, rtol=0)


@pytest.mark.parametrize("mask", [None, "bias", "boolean"])
def test_unfused_attention_matches_scaled_dot_product_attention(mask):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 3, 5, 8).bfloat16().requires_grad_() for _ in range(3)]
    masks = {None: None, "bias": torch.randn(3, 5, 5).bfloat16(), "boolean": torch.ones(5, 5).tril().bool()}
    expected = F.scaled_dot_product_attention(*inputs, masks[mask], scale=0.2)
    with CpuKernels(approximate=False):
        actual = F.scaled_dot_product_attention(*inputs, masks[mask], scale=0.2)
    assert ("ScaledDotProduct" in type(actual.grad_fn).__name__) == (mask == "boolean")
    weights = torch.randn_like(actual)
    results = [(y, *torch.autograd.grad(y, inputs, weights)) for y in (actual, expected)]
    assert all(measure_error(a.float(), b.float()) < 0.02 for a, b in zip(*results, strict=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("mode", Int8Mode)
def test_frozen_linear_is_accurate_with_an_outlier_channel(mode, dtype):
    torch.manual_seed(0)
    weight, bias, inputs = torch.randn(32, 64), torch.randn(32), torch.randn(4, 9, 64)
    inputs[..., 0], weight[:, 0] = inputs[..., 0] * 30 + 200, weight[:, 0] / 100
    statistics = ChannelStatistics(inputs.mean((0, 1)), inputs.std((0, 1)).rsqrt(), is_normalized=True)
    layer = FrozenLinear(weight, bias, dtype, statistics=statistics)
    layer.set_int8_mode(mode)
    layer.load_weights(weight, bias)
    actual, upstream = layer(inputs.requires_grad_()).float(), torch.randn(4, 9, 32)
    assert measure_error(actual, F.linear(inputs, weight, bias)) < 0.03
    assert measure_error(torch.autograd.grad(actual, inputs, upstream)[0], upstream @ weight) < 0.02


@given(st.integers(1, 4), st.integers(1, 4), st.integers(4, 11), st.integers(4, 11))
def test_patch_convolution_matches_conv2d(kernel_height, kernel_width, height, width):
    torch.manual_seed(0)
    weight, bias, images = (
        torch.randn(5, 3, kernel_height, kernel_width),
        torch.randn(5),
        torch.randn(2, 3, height, width),
    )
    layer = FrozenPatchConv2d(weight, bias, torch.bfloat16)
    assert measure_error(layer(images), F.conv2d(images, weight, bias, stride=(kernel_height, kernel_width))) < 0.02


def test_strided_convolution_of_one_pixel_has_correct_gradient():
    # The oneDNN bug needs a large batch. Without native bf16, torch accumulates such a batch too imprecisely.
    batch_size = 512 if get_native_half_precision(torch.device("cpu")) else 8
    torch.manual_seed(0)
    layer, pixels = torch.nn.Conv2d(128, 256, 3, stride=2, padding=1), torch.randn(batch_size, 128, 1, 1)
    expected = torch.autograd.grad(layer(pixels.requires_grad_()).square().sum(), [pixels, layer.weight])
    with CpuKernels(approximate=False), torch.autocast("cpu", torch.bfloat16):
        actual = torch.autograd.grad(layer(pixels).float().square().sum(), [pixels, layer.weight])
    for gradient, reference in zip(actual, expected, strict=True):
        torch.testing.assert_close(gradient, reference, atol=0.02 * reference.abs().max().item(), rtol=0)
